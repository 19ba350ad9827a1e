"""Churns pods, gangs, resizes and suspensions on a sandbox whose parts are killed, paused and cut off.

It needs root. A seed fixes the jobs and the faults, but not how they interleave. Logs and every event are
kept in --output.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks import chaos_node, chaos_soak, failover
from benchmarks.report import Report
from e2e.chaos.census import CONTROLLER, OURS
from e2e.chaos.checker.findings import Kind
from e2e.chaos.jobs import SETTINGS
from e2e.chaos.run import Outcome, Script, run
from gpuslice.api.errors import GpusliceError
from gpuslice.sandbox import lifecycle
from gpuslice.sandbox.state import State

PARTS = ("faults", "soak", "timings")
PODS, FAULTS, CONTESTS = 2000, 200, 4
FLAT = 2.0
"""Megabytes for a thousand pods."""
FEWEST_PODS_FOR_A_TREND = 500


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pods", type=int, default=PODS)
    parser.add_argument("--faults", type=int, default=FAULTS)
    parser.add_argument("--contests", type=int, default=CONTESTS, help="reclaims of a full cluster")
    parser.add_argument("--soak-pods", type=int, default=chaos_soak.SERVED)
    parser.add_argument(
        "--patience", type=float, default=Script.patience, help="seconds until a pod is stuck"
    )
    parser.add_argument("--output", type=Path, default=Path("build/chaos"))
    parser.add_argument("--state-dir", type=Path, help="use this running sandbox, of the default shape")
    parser.add_argument("--part", choices=PARTS, help="run only this part")
    parser.add_argument("--traces", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.pods, options.soak_pods) < 1 or min(options.faults, options.contests) < 0:
        parser.error("--pods and --soak-pods must be 1 or more, and --faults and --contests 0 or more")

    report = Report(f"Chaos: seed {options.seed}")
    parts = [options.part] if options.part else PARTS
    if "faults" in parts:
        counts = options.pods, options.faults, options.faults // 2, options.contests
        script = Script(options.seed, *counts, patience=options.patience)
        _chaos(report, script, options.state_dir, options.output)
    if "soak" in parts:
        chaos_soak.measure(report, options.seed, options.soak_pods, options.output / "soak")
    if "timings" in parts:
        chaos_node.measure(report)
        failover.measure(report)
    return report.finish()


def _chaos(report: Report, script: Script, running: Path | None, output: Path) -> None:
    with ExitStack() as stack:
        if running:
            sandbox = State(running.resolve())
        else:
            os.environ.setdefault("GOGC", "300")  # Kubernetes then takes more memory, and less of the CPU.
            print("Starting a sandbox", flush=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuslice-chaos-")))
            sandbox = stack.enter_context(lifecycle.running(folder, lifecycle.Shape(settings=SETTINGS)))
        began = time.monotonic()
        outcome = run(sandbox, script, output)
        report.note(f"The run took {(time.monotonic() - began) / 60:.1f} minutes. Its logs are in {output}.")
    print(outcome.explanation, flush=True)
    _what_happened(report, script, outcome)
    found = Counter(each.kind for each in outcome.checker.findings.violations)
    for kind in Kind:
        report.add(f"Violations: {kind}", str(found[kind]), target="0", met=not found[kind])
    _memory(report, script, outcome)


def _what_happened(report: Report, script: Script, outcome: Outcome) -> None:
    checker = outcome.checker
    lives = list(checker.pods.lives.values())
    harms = ", ".join(f"{count} {harm}" for harm, count in Counter(f.harm for f in outcome.faults).items())
    waits = sorted(life.started - life.created for life in lives if life.started)
    stall = max(checker.nodes.longest_gap[name] for name in outcome.witnesses)
    report.add("Pods", str(len(lives)), target=str(script.pods), met=len(lives) >= script.pods)
    report.add("  that ran kernels", str(len({pod for pod, _ in checker.nodes.uses})))
    report.add("  evicted", str(sum(life.evicted for life in lives)))
    report.add("  whose start kubelet's death spoiled", str(sum(life.start_failed for life in lives)))
    report.add("  that kubelet could not end, having no claim", str(outcome.stranded))
    chaos_soak.add_evictions(report, checker.evictions.reasons, checker.evictions.results)
    owed = f"{checker.line.longest_owed:.0f} s"
    report.add("Longest wait for a guarantee, outside faults", owed, target=f"{checker.deadline:g} s")
    report.add("Gangs that started", str(len({life.gang for life in lives if life.gang and life.started})))
    report.add("Slices resized", str(len(checker.claims.resized)))
    suspensions = checker.suspensions
    report.add("Suspensions", str(suspensions.count), target="some", met=suspensions.count > 0)
    report.add("  by cause", ", ".join(f"{count} {cause}" for cause, count in suspensions.causes.items()))
    wakes = f"{suspensions.wakes}, {suspensions.wakes_by_node} of them by the node alone"
    report.add("Wakes", wakes, target="some", met=suspensions.wakes > 0)
    accounts = ("Held", checker.hours, ""), ("Saved", checker.saved_hours, " of held and saved time")
    for name, hours, of in accounts:
        counted, own = (f"{sum(each.values()):.0f} GPU s" for each in (hours.reported, hours.held))
        figure, agrees = f"{counted}, {hours.error:.2%}{of} out", hours.error <= 0.01
        report.add(f"{name} time in `gpuslice usage`", figure, own, "within 1%", agrees)
    done = len(outcome.faults)
    report.add("Faults", f"{done}: {harms}", target=str(script.faults), met=done >= script.faults)
    report.add(
        "Events checked", f"{outcome.watch.seen}, {outcome.watch.recovered} of them from old revisions"
    )
    report.add("Wait to start: median, longest", f"{waits[len(waits) // 2]:.1f} s, {waits[-1]:.0f} s")
    report.add("Longest stall of a witness's kernels", f"{stall:.2f} s", "0.1 s, its own rest")


def _memory(report: Report, script: Script, outcome: Outcome) -> None:
    is_long = script.pods * 0.4 >= FEWEST_PODS_FOR_A_TREND
    for program in OURS:
        measure, target = f"Memory of the {program}, for 1,000 pods", f"under +{FLAT:g} MB"
        # Faults end a leader's term long before its caches have filled.
        judged = is_long and program != CONTROLLER
        target, least = (target, script.pods * 0.4) if program != CONTROLLER else ("see the soak", 100)
        if trend := outcome.checker.memory.worst(program, int(least)):
            growth = trend.growth / 1e3
            figure = f"{growth:+.1f} MB; {trend.last / 1e6:.1f} MB after {trend.pods} pods"
            report.add(
                measure, figure, f"{trend.first / 1e6:.1f} MB warm", target, growth < FLAT if judged else None
            )
        else:
            report.add(measure, "none lived long enough", "", target, False if judged else None)
    if not is_long:
        report.note("Memory is not judged: in so short a run, warming up looks like growth.")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GpusliceError as error:
        sys.exit(f"chaos: {error}")
