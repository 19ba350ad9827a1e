"""Gives kubectl's --as flags to every command that has --context, so that no command can overlook them."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from gpuslice.api.errors import BadInput

if TYPE_CHECKING:
    from gpuslice.kube.impersonation import Impersonation

_running: ContextVar[Mapping[str, Any]] = ContextVar("flags")
_template = typer.Typer(add_completion=False)


@_template.command()
def _flags(
    as_user: Annotated[
        str | None,
        typer.Option("--as", metavar="USER", help="Act as this user or service account, with its rights."),
    ] = None,
    as_group: Annotated[
        list[str] | None,
        typer.Option(metavar="GROUP", help="With --as, act as a member of this group. It may be repeated."),
    ] = None,
    as_uid: Annotated[str | None, typer.Option(metavar="UID", help="With --as, act with this uid.")] = None,
    as_user_extra: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="With --as, act with this extra field. It may be repeated."),
    ] = None,
) -> None:
    pass


def add_flags(group: TyperGroup) -> None:
    flags = typer.main.get_command(_template).params
    for command in group.commands.values():
        if isinstance(command, TyperGroup):
            add_flags(command)
        elif command.callback and any("--context" in each.opts for each in command.params):
            command.params += flags
            command.callback = _keeping([str(each.name) for each in flags], command.callback)


def asked_for(flags: Mapping[str, Any] | None = None) -> "Impersonation":
    """Returns the impersonation in these parsed flags, or else in those of the command that is running."""
    from gpuslice.kube.impersonation import Impersonation

    flags = _running.get({}) if flags is None else flags
    # This is what --as "$UNSET" gives, and it must not run with the user's own rights.
    if flags.get("as_user") == "":
        raise BadInput("--as is empty: name a user, or leave it out")
    extra: dict[str, list[str]] = {}
    for pair in flags.get("as_user_extra") or ():
        key, _, value = pair.partition("=")
        if not (key and value):
            raise BadInput(f"--as-user-extra is {pair[:80]!r}: write KEY=VALUE")
        extra.setdefault(key, []).append(value)
    return Impersonation(
        flags.get("as_user") or "", flags.get("as_uid") or "", flags.get("as_group") or (), extra
    )


def _keeping(names: list[str], run: Callable[..., Any]) -> Callable[..., Any]:
    def run_with_flags(**parameters: Any) -> Any:
        token = _running.set({name: parameters.pop(name) for name in names})
        try:
            return run(**parameters)
        finally:
            _running.reset(token)

    return run_with_flags
