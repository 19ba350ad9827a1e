"""Defines the command `gpuslice simulate pack`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuslice.api.errors import BadInput
from gpuslice.cli.replays import (
    check_outputs,
    csv_input,
    policy_option,
    print_table,
    progress_bar,
    read_policies,
)
from gpuslice.commands.diagnosis.words import pluralize
from gpuslice.scheduling.placement.policies import DEFAULT_POLICY, POLICIES

if TYPE_CHECKING:
    from gpuslice.commands.simulate.pack import Packing
    from gpuslice.commands.simulate.pack_trace import TraceNode, TracePod

app = typer.Typer()

_LOAD = 1.3
_MOST_LOAD = 10


@app.command("pack")
def simulate_pack(
    nodes: Annotated[
        Path | None,
        csv_input(
            "Read the nodes from this file, which has the columns sn, cpu_milli, memory_mib, gpu and model."
        ),
    ] = None,
    pods: Annotated[
        Path | None,
        csv_input(
            "Read the pods from this file, which has the columns name, cpu_milli, memory_mib, num_gpu, "
            "gpu_milli and optionally gpu_spec."
        ),
    ] = None,
    policy: Annotated[list[str] | None, policy_option(POLICIES, DEFAULT_POLICY)] = None,
    load: Annotated[
        float | None,
        typer.Option(
            help="Sample pods until they ask for this many times the cluster's GPUs.", show_default=str(_LOAD)
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(help="The random seed for shuffling and sampling the pods.", show_default="0"),
    ] = None,
    in_order: Annotated[
        bool, typer.Option("--in-order", help="Submit each pod once, in the order of the file.")
    ] = False,
    placements: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV",
            help="Write where each pod was placed to this file, with the columns name, node and gpus.",
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Plot allocation against load in this .png, .svg or .pdf file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Fill a cluster with pods, one at a time, and show how much of its GPUs each policy allocates."""
    import json

    from gpuslice.commands.simulate import figures, pack_plot
    from gpuslice.commands.simulate.pack import write_placements
    from gpuslice.commands.simulate.pack_synthetic import Workload, synthetic_nodes, synthetic_pods
    from gpuslice.commands.simulate.pack_trace import arrivals, read_nodes, read_pods

    policies = read_policies(policy or [DEFAULT_POLICY], POLICIES)
    if in_order and (load is not None or seed is not None):
        raise BadInput("--in-order submits the pods in the order of the file: leave out --load and --seed")
    if load is not None and not 0 < load <= _MOST_LOAD:
        raise BadInput(f"--load is {load:g}: give a factor up to {_MOST_LOAD}, such as 1.3 for 130%")
    if placements and len(policies) > 1:
        raise BadInput("--placements holds one run: give one --policy")
    check_outputs([placements, plot], [nodes, pods])
    if plot:
        figures.check_can_plot(plot)

    cluster = read_nodes(nodes) if nodes else synthetic_nodes()
    workload = read_pods(pods) if pods else synthetic_pods(cluster, Workload())
    _warn_of_misfits(cluster, workload)
    offered = workload if in_order else arrivals(workload, cluster, load or _LOAD, seed or 0)
    packings = _run(cluster, offered, policies)

    if placements:
        write_placements(packings[policies[0]].placements, placements)
    if plot:
        pack_plot.plot(packings, plot)
    report = _report(cluster, offered, packings)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        _print_table(report, "" if pods else " synthetic")


def _warn_of_misfits(nodes: Sequence["TraceNode"], pods: Sequence["TracePod"]) -> None:
    from gpuslice.commands.simulate.pack_trace import misfits

    if names := [pod.name for pod in misfits(pods, nodes)]:
        shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        typer.echo(f"gpuslice: not even an empty node has the size and model for {shown}", err=True)


def _run(
    nodes: Sequence["TraceNode"], pods: Sequence["TracePod"], policies: list[str]
) -> dict[str, "Packing"]:
    from gpuslice.commands.simulate.pack import Packing, pack

    packings = {}
    for policy in policies:
        with progress_bar() as progress:
            arriving = progress.track(pods, description=f"{policy:13}")
            packings[policy] = Packing(nodes, pack(nodes, arriving, policy))
    return packings


def _report(
    nodes: Sequence["TraceNode"], pods: Sequence["TracePod"], packings: Mapping[str, "Packing"]
) -> dict[str, Any]:
    from gpuslice.commands.simulate.pack_trace import supply

    def rounded(percent: float | None) -> float | None:
        return None if percent is None else round(percent, 2)

    return {
        "nodes": len(nodes),
        "gpus": sum(node.gpus for node in nodes),
        "pods": len(pods),
        "load_percent": rounded(100 * sum(pod.demand for pod in pods) / supply(nodes)),
        "policies": [
            {
                "policy": policy,
                "allocated_percent": rounded(packing.allocated),
                "allocated_percent_at_full_load": rounded(packing.allocated_at(100)),
                "first_drop_load_percent": rounded(packing.first_drop),
                "placed": len(pods) - packing.dropped,
                "dropped": packing.dropped,
            }
            for policy, packing in packings.items()
        ],
    }


def _print_table(report: dict[str, Any], adjective: str) -> None:
    typer.echo(
        f"{report['pods']:,}{adjective} pods asked for {report['load_percent']:.0f}% "
        f"of {pluralize(report['gpus'], 'GPU')} on {pluralize(report['nodes'], 'node')}."
    )
    print_table(
        ("Allocated", "At 100% load", "First drop at", "Placed", "Dropped"),
        (
            [f"{each:.2f}%" if isinstance(each, float) else each for each in row.values()]
            for row in report["policies"]
        ),
    )
