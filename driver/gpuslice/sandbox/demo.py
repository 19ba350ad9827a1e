"""Runs the demo, which packs pods onto one GPU and shows that their memory and time are enforced.

Every figure is read from the cluster or from the mock GPU's own record. If one is not what gpuslice
promises, the demo fails.
"""

import json
import platform
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from gpuslice.api.errors import GpusliceError
from gpuslice.sandbox import lifecycle, manifests, report, runners
from gpuslice.sandbox.processes import wait_for
from gpuslice.sandbox.programs import Unavailable
from gpuslice.sandbox.runners import PodRunner, Runner, Tenant
from gpuslice.sandbox.state import State

_NEIGHBOURS = [Tenant(name, "5Gi", 25, ("busy", "--memory=2Gi")) for name in ("ash", "birch", "cedar")]
_GREEDY = Tenant("greedy", "5Gi", 25, ("allocate", "3Gi", "3Gi", "--hold=inf"))
_COMPETITORS = [Tenant("small", "5Gi", 25, ("busy",)), Tenant("large", "5Gi", 75, ("busy",))]
_SECONDS = 10
_TOLERANCE = 5

_console = Console(markup=False, highlight=False, emoji=False)


def run(directory: Path, *, keep: bool) -> None:
    _say("gpuslice lets pods share GPUs. This demo needs none: it runs on a mock of NVIDIA's driver.")
    obstacle = lifecycle.why_no_real_nodes()
    shape = lifecycle.Shape(nodes=0, hollow_nodes=2) if obstacle else lifecycle.Shape()
    left_out = [f"Pods in real containers, because {obstacle}"] if obstacle else []
    with ExitStack() as stack:
        state: State | None = None
        try:
            state = stack.enter_context(lifecycle.running(directory, shape, report.step, keep=keep))
        except Unavailable as reason:
            left_out.append(f"Kubernetes, because {reason}")

        if state:
            show_packing(PodRunner(state.cluster), hollow=bool(obstacle))
        else:
            _heading("1. Slices are packed onto GPUs")
            why = "With no cluster, here is the same placement code on a made-up workload."
            _simulate(why, "pack", "--policy=all")

        if state and not obstacle:
            show_limits(PodRunner(state.cluster))
        elif platform.system() == "Linux":
            _say("\nThe rest uses `gpuslice agent --standalone` and `gpuslice run`, on one mock A100.")
            with runners.standalone() as runner:
                runner.start([*_NEIGHBOURS, _GREEDY])
                show_limits(runner)
        else:
            left_out.append(
                "Enforcing the memory and time of real processes, because the mock GPU needs Linux."
            )
            _heading("2. Time is shared as guaranteed")
            tenants = [f"--tenant=name={each.name},compute={each.compute}" for each in _COMPETITORS]
            _simulate("With no mock GPU, here is the same policy in simulated time.", "share", *tenants)

        if left_out:
            _heading("Left out")
            _say("\n".join(f"- {part}" for part in left_out))
        _say("")
    if state and keep:
        _say("The sandbox is still up, with the demo's pods. To look around:")
        print(f"{report.exports(state)}\nkubectl get pods,resourceclaims\n")
        print(
            f"For the web page, run this and open the address that it prints:\n{report.ui_command(state)}\n"
        )
        print(
            "The demo's pods keep a GPU busy, and the guides need all eight. Before you follow them:\n"
            "kubectl delete pods,resourceclaimtemplates --all\n"
        )
        print(f"To remove the sandbox: {report.down_command(state)}")
    else:
        _say("Done. Nothing is left running." + (" With --keep, the cluster stays up." if state else ""))


def show_packing(runner: PodRunner, *, hollow: bool) -> None:
    _heading("1. Four pods on one GPU")
    _say("Each pod claims a slice: 5Gi of memory, and 25% of a GPU's time.")
    if hollow:
        _say(
            "The control plane and gpuslice's controller are real. The nodes are hollow: they only pretend "
            "to run pods."
        )
    with report.step("Starting four pods"):
        runner.start([*_NEIGHBOURS, _GREEDY])
    placed = manifests.placements(runner.cluster, runner.namespace)
    gpus = manifests.gpus(runner.cluster)
    pods = {gpu: sorted(name for name, slices in placed.items() if gpu in slices) for gpu in sorted(gpus)}
    rows = [(*gpu, gpus[gpu], ", ".join(names) or "(empty)") for gpu, names in pods.items()]
    _table(("Node", "GPU", "Model", "Pods"), rows)
    _expect(sum(map(bool, pods.values())) == 1, "the four pods are not all on one GPU")
    _say(f"They fill one GPU, so the other {len(gpus) - 1} stay free for pods that need a whole one.")


def show_limits(runner: Runner) -> None:
    """Shows memory and time being enforced. The four tenants of `show_packing` must be running."""
    _show_memory(runner)
    _show_time(runner)


def _show_memory(runner: Runner) -> None:
    _heading(f"2. A {runner.noun} is refused memory beyond its slice")
    _say("`greedy` asks CUDA for 3Gi, twice. The GPU has room for both, but its slice does not.")
    with report.step("Reading the GPU's record"):
        events = _events(runner, _GREEDY, until="holding")
        for tenant in _NEIGHBOURS:
            _events(runner, tenant, until="busy")
        uses = runner.uses(2)
    device, *answers = events[:-1]
    rows = [("cuMemGetInfo", f"a GPU with {_gibibytes(device['total'])}")]
    rows += [(f"cuMemAlloc {_gibibytes(each['bytes'])}", each.get("error", "granted")) for each in answers]
    _table(("greedy calls", "and gets"), rows)
    _expect(
        [each["event"] for each in answers] == ["allocated", "refused"], "greedy was not held to its slice"
    )
    _say(
        "The other three keep running, and borrow the time that it leaves idle. Just afterwards, the GPU "
        "recorded:"
    )
    held = [(name, _gibibytes(use.memory), f"{use.time:.0f}%") for name, use in uses.items()]
    _table((runner.noun.title(), "Memory held", "GPU time"), held)
    _expect(all(each.name in uses and uses[each.name].time for each in _NEIGHBOURS), "a neighbour stopped")


def _show_time(runner: Runner) -> None:
    _heading("3. Time is shared as guaranteed")
    _say("Two others take their place. Both try to use all of the GPU; without gpuslice, each gets half.")
    with report.step(f"Starting them, and measuring for {_SECONDS} s"):
        runner.start(_COMPETITORS)
        for tenant in _COMPETITORS:
            _events(runner, tenant, until="progress")
        uses = runner.uses(_SECONDS)
    got = {each: uses[each.name].time if each.name in uses else 0 for each in _COMPETITORS}
    rows = [
        (each.name, f"{each.compute}%", f"{time:.1f}%", "#" * round(time / 3)) for each, time in got.items()
    ]
    _table((runner.noun.title(), "Guaranteed", "The GPU recorded", ""), rows)
    busy = sum(got.values())
    _expect(
        busy > 0 and all(abs(100 * time / busy - each.compute) <= _TOLERANCE for each, time in got.items()),
        f"a share of the GPU's work is more than {_TOLERANCE} points from its guarantee",
    )
    if busy < 100 - _TOLERANCE:
        _say(f"The other {100 - busy:.0f}% went unused, as it does when this machine is short of CPU.")


def _simulate(why: str, *command: str) -> None:
    _say(f"{why}\n$ gpuslice simulate {' '.join(command)}")
    _expect(not subprocess.call([*runners.GPUSLICE, "simulate", *command]), "the simulation failed")


def _events(runner: Runner, tenant: Tenant, *, until: str) -> list[dict[str, Any]]:
    def read() -> list[dict[str, Any]]:
        text = runner.output(tenant)
        events = [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]
        kinds = [each["event"] for each in events]
        _expect("failed" not in kinds, f"{tenant.name} could not use its GPU:\n{text}")
        return events if until in kinds else []

    return wait_for(read, f"{tenant.name} to start using its GPU")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise GpusliceError(f"the demo did not go as it should: {otherwise}")


def _gibibytes(size: int) -> str:
    return f"{round(size / 2**30, 1):g}Gi"


def _say(text: str) -> None:
    _console.print(text, soft_wrap=True)


def _heading(text: str) -> None:
    _console.print(f"\n{text}", style="bold")


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    _console.print(Padding(table, (1, 0, 1, 1), expand=False))
