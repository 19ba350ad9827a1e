"""Does a slice keep its promise? Real processes on the mock GPU, beside KubeShare's policy and no gating.

python -m benchmarks.sharing [--only ROW]...
"""

import argparse
import sys
import time

from benchmarks import (
    sharing_changes,
    sharing_costs,
    sharing_late,
    sharing_launches,
    sharing_mishaps,
    sharing_shares,
)
from benchmarks.report import Report

ROWS = {
    row.__name__: row
    for row in (
        sharing_shares.guarantees,
        sharing_shares.limit,
        sharing_shares.lending,
        sharing_shares.work,
        sharing_shares.latency,
        sharing_shares.peers,
        sharing_late.late_rank,
        sharing_late.always_late,
        sharing_launches.launch_bound,
        sharing_launches.blocking,
        sharing_mishaps.mishaps,
        sharing_costs.gate,
        sharing_costs.footprint,
        sharing_changes.changes,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", action="append", choices=ROWS, help="run these rows alone")
    parser.add_argument("--traces", help="not used: this benchmark makes its own workloads")
    report = Report("Sharing one GPU, on the mock")
    for name in parser.parse_args().only or ROWS:
        start = time.monotonic()
        ROWS[name](report)
        print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    report.note("Shares are percents of wall-clock time from the first launch on, by the mock's own record.")
    report.note("The systems run at the same time, each on mock GPUs of its own, unless a row needs a core.")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
