"""Measures what suspension gains and costs, beside no suspension. The parts on a cluster need root."""

import argparse
import sys
from contextlib import ExitStack

from benchmarks import idle_cluster, idle_wakes, sharing_calls
from benchmarks.report import Report

ON_A_CLUSTER = {
    "notebooks": idle_cluster.notebooks,
    "reclaim": idle_cluster.reclaim,
    "wake": idle_wakes.in_cluster,
}
ON_ONE_MACHINE = {"standalone": idle_wakes.standalone, "cost": sharing_calls.never_sleeping}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=[*ON_A_CLUSTER, *ON_ONE_MACHINE], help="run only this part")
    parser.add_argument("--traces", help=argparse.SUPPRESS)
    part = parser.parse_args().part

    report = Report("Idle slices")
    with ExitStack() as stack:
        cluster = None
        for name, measure in ON_A_CLUSTER.items():
            if part in (None, name):
                cluster = cluster or stack.enter_context(idle_cluster.sandbox())
                print(f"Measuring: {name}", flush=True)
                measure(report, cluster)
    for name, measure in ON_ONE_MACHINE.items():
        if part in (None, name):
            print(f"Measuring: {name}", flush=True)
            measure(report)
    report.note("The wake of PyTorch's state needs a real GPU: `make bench NAME=hardware PART=suspension`.")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
