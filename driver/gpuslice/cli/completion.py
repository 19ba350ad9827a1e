"""Completes names from the cluster, and answers kubectl when it completes `kubectl gpuslice`.

Completion is optional, so on any error it offers nothing and prints nothing.
"""

import contextlib
import io
import os
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import typer

from gpuslice.api.errors import GpusliceError
from gpuslice.cli import impersonation

if TYPE_CHECKING:
    from gpuslice.api.meta import Object
    from gpuslice.kube.kinds import Kind

_TIMEOUT_SECONDS = 3
# The last line of an answer to kubectl says whether the shell may offer file names instead.
_OR_FILES, _NO_FILES = ":0", ":4"
_TAKE_FILES = frozenset(["check", "convert", "simulate", "run", "agent", "sandbox"])


def contexts(ctx: typer.Context) -> list[str]:
    from gpuslice.kube.credentials import context_names

    try:
        return context_names(_given(ctx, "kubeconfig"))
    except GpusliceError:
        return []


def namespaces(ctx: typer.Context) -> list[str]:
    from gpuslice.kube.kinds import NAMESPACES

    return _names(ctx, NAMESPACES, namespaced=False)


def nodes(ctx: typer.Context) -> list[str]:
    from gpuslice.kube.kinds import NODES

    return _names(ctx, NODES, namespaced=False)


def queues(ctx: typer.Context) -> list[str]:
    from gpuslice.kube.kinds import QUEUES

    return _names(ctx, QUEUES, namespaced=False)


def pods(ctx: typer.Context) -> list[str]:
    from gpuslice.kube.kinds import PODS

    return _names(ctx, PODS, namespaced=True)


def targets(ctx: typer.Context, incomplete: str) -> list[str]:
    """Offers pods or, after `KIND/`, the objects of that kind."""
    word, slash, _ = incomplete.partition("/")
    return [f"{word}/{name}" for name in _names(ctx, word.lower(), namespaced=True)] if slash else pods(ctx)


def nodes_or_targets(ctx: typer.Context, incomplete: str) -> list[str]:
    return targets(ctx, incomplete) if "/" in incomplete else nodes(ctx)


def answer_kubectl(app: Callable[..., object]) -> None:
    """Prints one candidate a line for the words that kubectl passes, of which the last is unfinished."""
    words = sys.argv[1:] or [""]
    # This is how Bash asks typer, which is the one way in that typer keeps the same between releases.
    os.environ.update(COMP_WORDS=shlex.join(["gpuslice", *words]), COMP_CWORD=str(len(words)))
    os.environ["_GPUSLICE_COMPLETE"] = "complete_bash"
    with contextlib.redirect_stdout(io.StringIO()) as found, contextlib.suppress(SystemExit):
        app(prog_name="gpuslice")
    wants_file = _TAKE_FILES.intersection(words[:-1]) or words[-2:-1] == ["--kubeconfig"]
    print(*filter(None, found.getvalue().splitlines()), _OR_FILES if wants_file else _NO_FILES, sep="\n")


def _given(ctx: typer.Context, option: str) -> str | None:
    value = ctx.params.get(option)
    return str(value) if value else None


def _names(ctx: typer.Context, kind: "Kind[Object] | str", *, namespaced: bool) -> list[str]:
    import asyncio
    import logging

    from gpuslice.commands.targets.discovery import discover
    from gpuslice.kube.client import connect
    from gpuslice.kube.credentials import default_namespace

    kubeconfig, context = _given(ctx, "kubeconfig"), _given(ctx, "context")

    async def fetch() -> list[str]:
        acting_as = impersonation.asked_for(ctx.params)
        async with asyncio.timeout(_TIMEOUT_SECONDS), connect(kubeconfig, context, acting_as) as client:
            where = _given(ctx, "namespace") or default_namespace(kubeconfig, context) if namespaced else ""
            served = (await discover(client)).named(kind).kind if isinstance(kind, str) else kind
            return [each.metadata.name for each in (await client.list(served, where)).items]

    logging.disable()
    try:
        return asyncio.run(fetch())
    except (GpusliceError, TimeoutError, ValueError):
        return []
    finally:
        logging.disable(logging.NOTSET)
