"""The sharing benchmark's rows about what enforcement costs: on each launch, and in the agent."""

import json
import os
import re
import subprocess
from pathlib import Path

from benchmarks.report import Report
from benchmarks.sharing_rig import KUBESHARE, OURS, ROOT, SYSTEMS, Rig, Steps, System, Tenant, rigs, run
from benchmarks.sharing_shares import compare

GPUS, CLIENTS, SECONDS = 8, 64, 8


def gate(report: Report) -> None:
    subprocess.run(["make", "-s", "-C", ROOT / "driver/native/shim", "token-cost"], check=True)
    with rigs([OURS], []) as (rig,):
        cost = json.loads(rig.in_slice(Tenant("timer", 100), ROOT / "build/token-cost").stdout.read())
    report.add(
        "The gate check on a launch: ns", f"{cost['token_ns']:.0f}", "", "under 100", cost["token_ns"] < 100
    )
    tracking = cost["launch_ns"] - cost["bare_launch_ns"] - cost["token_ns"]
    baseline = f"a bare launch on the mock {cost['bare_launch_ns']:.0f}"
    report.add("  tracking work in flight, on top of that: ns", f"{tracking:.0f}", baseline)


def footprint(report: Report) -> None:
    """One system at a time, since together they would compete for the cores."""
    tenants = [Tenant(f"t{index}", 100 * GPUS // CLIENTS, gpu=index % GPUS) for index in range(CLIENTS)]
    kinds = {"busy": Steps(5), "gappy (2 ms of work, 20 of rest)": Steps(1, work=2, gap=20)}
    figures: dict[tuple[str, str], dict[System, float]] = {}
    for system in SYSTEMS:
        with rigs([system], tenants) as (rig,):
            for kind, steps in reversed(kinds.items()):  # the busy run leaves work behind, so it goes last
                for name, figure in _measure(rig, {tenant.name: steps for tenant in tenants}).items():
                    figures.setdefault((kind, name), {})[system] = figure
    for kind in kinds:
        cores, memory, judged = figures[kind, "agent"], figures[kind, "memory"], kind == "busy"
        measure = f"Agent with {GPUS} GPUs and {CLIENTS} {kind} clients: % of a core"
        compare(report, measure, cores, *(("under 10", cores[OURS] < 10) if judged else ()))
        compare(report, "  its peak memory: MB", memory, *(("under 60", memory[OURS] < 60) if judged else ()))
        compare(
            report, "  all clients together, shim and mock included: % of a core", figures[kind, "clients"]
        )
        compare(report, "  the GPUs were busy: %", figures[kind, "busy"])


def _measure(rig: Rig, plan: dict[str, Steps]) -> dict[str, float]:
    groups = {"clients": [process.pid for process in rig.tenants.values()]}
    if rig.system in (OURS, KUBESHARE):
        groups["agent"] = [rig.agent.pid]
    before = {name: sum(map(_cpu_seconds, pids)) for name, pids in groups.items()}
    outcome = run([rig], plan, SECONDS)[rig.system]
    figures = {
        name: 100 * (sum(map(_cpu_seconds, pids)) - before[name]) / SECONDS for name, pids in groups.items()
    }
    figures["busy"] = sum(sum(outcome.shares(gpu).values()) for gpu in range(GPUS)) / GPUS
    if "agent" in groups:
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{rig.agent.pid}/status").read_text())
        figures["memory"] = int(peak[1]) * 1024 / 1e6
    return figures


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
