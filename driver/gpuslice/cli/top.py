"""Defines the command `gpuslice top`."""

import os
import shutil
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.chart import DEFAULT_NAMESPACE
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.text import printable
from gpuslice.cli import completion, options, terminal
from gpuslice.cli.interrupts import run_async

if TYPE_CHECKING:
    from gpuslice.commands.top.cluster_watch import ClusterWatch
    from gpuslice.commands.top.layout import Layout

app = typer.Typer()

_COLUMNS_IN_A_PIPE = 100
_IN_ASCII = str.maketrans("■□·├└…↑↓", "#-.|`~^v")


class By(StrEnum):
    NODE = "node"
    GPU = "gpu"
    SLICE = "slice"


@app.command("top")
def top(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NODE | KIND/NAME",
            help="Show only these nodes, whose names may have wildcards as in 'a100-*', or only the "
            "slices of, say, pod/notebook, job/train or deploy/web.",
            autocompletion=completion.nodes_or_targets,
            show_default=False,
        ),
    ] = None,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
    by: Annotated[By, typer.Option(help="Show one line for each node, each GPU or each slice.")] = By.SLICE,
    once: Annotated[bool, typer.Option("--once", help="Print once and exit, even on a terminal.")] = False,
    interval: Annotated[str, typer.Option(metavar="DURATION", help="Read the usage this often.")] = "2s",
    idle_after: Annotated[
        str,
        typer.Option(metavar="DURATION", help="Mark a slice as idle once it has run nothing for this long."),
    ] = "30m",
    as_json: options.AsJson = False,
    gpuslice_namespace: options.GpusliceNamespace = DEFAULT_NAMESPACE,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Show what each node, GPU and slice is guaranteed, and what it uses.

    On a terminal the view stays current until you press q. In a pipe it is printed once.
    """

    from gpuslice.commands.top.cluster_watch import ClusterWatch
    from gpuslice.commands.top.layout import Layout

    if (pause := options.seconds("--interval", interval)) < 0.5:
        raise BadInput(
            f"--interval is {interval}: give 0.5s or more, since each reading asks every plugin in view"
        )
    options.check_gpuslice_namespace(gpuslice_namespace)
    columns = shutil.get_terminal_size((_COLUMNS_IN_A_PIPE, 24)).columns
    idle_seconds = options.seconds("--idle-after", idle_after)

    async def show() -> None:
        async with options.connect_to_cluster(kubeconfig, context, namespace, all_namespaces) as (
            client,
            where,
        ):
            cluster = ClusterWatch(client, gpuslice_namespace, where)
            await cluster.open(names or ())
            patterns, of = cluster.selection.patterns, str(cluster.selection)
            if patterns and not of and not cluster.nodes():
                raise GpusliceError(
                    f"no node called {' or '.join(patterns)[:200]} offers GPUs through gpuslice: "
                    "`gpuslice top --by node` lists those that do. For a pod, write pod/NAME"
                )
            layout = Layout(columns, by.value, idle_seconds, of)
            if once or as_json or not _is_interactive():
                await cluster.measure()
                _print(cluster, None if as_json else layout)
            else:
                from gpuslice.cli.top_screen import watch

                await watch(cluster, layout, pause, lambda text: printable(_encodable(text)))

    run_async(show())


def _is_interactive() -> bool:
    return (
        sys.stdout.isatty() and sys.stdin.isatty() and os.name == "posix" and os.environ.get("TERM") != "dumb"
    )


def _encodable(text: str) -> str:
    return text if (sys.stdout.encoding or "utf-8").lower().startswith("utf") else text.translate(_IN_ASCII)


def _print(cluster: "ClusterWatch", layout: "Layout | None") -> None:
    """Prints the nodes once, as JSON if there is no `layout`."""
    import msgspec

    from gpuslice.commands.top.layout import in_display_order, with_own_totals

    nodes, missing = cluster.nodes(), list(cluster.missing())
    if layout is None:
        terminal.say_json({"nodes": msgspec.to_builtins(nodes), "missing": missing})
        return
    nodes = [with_own_totals(node) for node in nodes]
    body = (line for node in in_display_order(nodes) for line in layout.body(node))
    for line in (*layout.heading(nodes, cluster.namespace), *body, *layout.footer(())):
        terminal.say(
            *(
                terminal.Styled(_encodable(text), None if style in ("", "bold") else style, style == "bold")
                for text, style in line
            )
        )
    for each in missing:
        terminal.note(each)
