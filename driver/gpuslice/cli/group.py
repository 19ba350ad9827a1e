"""Gives every command the same handling of kubectl's flags, of errors and of exit statuses."""

import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.text import printable
from gpuslice.cli import impersonation
from gpuslice.cli.terminal import note

_WITH_VALUE = (
    "--kubeconfig",
    "--context",
    "--namespace",
    "-n",
    "--as",
    "--as-group",
    "--as-uid",
    "--as-user-extra",
)
_ALONE = ("--all-namespaces", "-A", "--json")
# Their standard error is a log, where a traceback belongs.
_DAEMONS = ("agent", "controller", "plugin")
# Not 1, which a script would take for an answer.
_INTERNAL_ERROR = 70


class Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        _summarise(self)
        impersonation.add_flags(self)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        groups = [name for name, each in self.commands.items() if isinstance(each, TyperGroup)]
        return super().parse_args(ctx, _flags_after_command(args, groups))

    def invoke(self, ctx: Any) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                if sys.stdout:
                    sys.stdout.flush()
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except Exception as caught:
            error = _first(caught)
            if isinstance(error, BrokenPipeError):
                _discard_output()
                sys.exit(128 + signal.SIGPIPE)
            if isinstance(error, GpusliceError):
                lines = "\n".join(map(printable, str(error).split("\n")))
                typer.echo(f"gpuslice: {lines}", err=True)
                sys.exit(2 if isinstance(error, BadInput) else 1)
            if _is_typers(error) or ctx.invoked_subcommand in _DAEMONS or os.environ.get("GPUSLICE_DEBUG"):
                raise
            if isinstance(error, OSError):
                _discard_output()
                note(str(error))
                sys.exit(1)
            place = traceback.extract_tb(error.__traceback__)[-1]
            note(
                f"a bug in gpuslice ({type(error).__name__}: {error}, at {place.filename}:{place.lineno}): "
                "please report it, with the traceback that GPUSLICE_DEBUG=1 adds"
            )
            sys.exit(_INTERNAL_ERROR)


def name_as_typed() -> str | None:
    """Returns the program's name for help texts, or None to leave it to typer.

    Completion that was set up under kubectl's name would displace kubectl's own.
    """
    completing = "_KUBECTL_GPUSLICE_COMPLETE" in os.environ or any("-completion" in each for each in sys.argv)
    return "kubectl gpuslice" if Path(sys.argv[0]).name == "kubectl-gpuslice" and not completing else None


def _summarise(group: TyperGroup) -> None:
    """Sets each command's short help to its whole first sentence, which typer would cut to one line."""
    for command in group.commands.values():
        command.short_help = " ".join((command.help or "").split()).partition(". ")[0].rstrip(".") + "."
        if isinstance(command, TyperGroup):
            _summarise(command)


def _flags_after_command(args: list[str], groups: list[str]) -> list[str]:
    """Moves kubectl's flags behind the command, so that `-n team why pod` means `why -n team pod`."""
    at = 0
    while at < len(args):
        if args[at] in _WITH_VALUE:
            at += 2
        elif args[at] in _ALONE or args[at].partition("=")[0] in _WITH_VALUE or args[at].startswith("-n"):
            at += 1
        else:
            break
    if at >= len(args):
        return []
    rest = at + 1 + (args[at] in groups)
    moved = [*args[at:rest], *args[:at], *args[rest:]]
    # kubectl also takes -n=team. What follows `run` is another program's.
    end = 0 if args[at] == "run" else moved.index("--") if "--" in moved else len(moved)
    ours = [f"--namespace{each[2:]}" if each.startswith("-n=") else each for each in moved[:end]]
    return ours + moved[end:]


def _first(error: BaseException) -> BaseException:
    """Returns the one error to report from a group: an unexpected one, if there is any."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    unexpected = error.split(GpusliceError)[1]
    return _first((unexpected or error).exceptions[0])


def _is_typers(error: BaseException) -> bool:
    """Returns whether this is typer's exit or usage error. Older releases of typer raise click's classes."""
    return type(error).__module__.partition(".")[0] in ("typer", "click")


def _discard_output() -> None:
    """Discards buffered output, which Python would otherwise try to write again at exit, and fail."""
    out = sys.stdout
    if out is sys.__stdout__ and out:
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())
