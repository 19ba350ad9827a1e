"""The sharing benchmark's rows about what a stopped or killed client costs its neighbour."""

import signal
import time

from benchmarks.report import Report
from benchmarks.sharing_rig import OURS, SYSTEMS, Steps, System, Tenant, rigs, run
from benchmarks.sharing_shares import compare
from gpuslice.sharing.policy import MS, Settings

TOKEN = Settings().max_quota // MS
AFTERWARDS = 0.5  # seconds


def mishaps(report: Report) -> None:
    """The neighbour always has work, so the GPU's idle time after the mishap is what it has lost."""
    lost: dict[signal.Signals, dict[System, float]] = {}
    with rigs(SYSTEMS, [Tenant("owner", 90), Tenant("neighbour", 10)]) as built:
        run(built, {"owner": Steps(1, until=60), "neighbour": Steps(1, until=60)}, 0)
        for mishap in (*[signal.SIGSTOP] * 5, signal.SIGKILL):
            time.sleep(1.013)
            moment = time.monotonic()
            for rig in built:
                rig.tenants["owner"].send_signal(mishap)
            time.sleep(AFTERWARDS)
            worst = lost.setdefault(mishap, {})
            for rig in built:
                busy = sum(rig.record(0).shares(moment, moment + AFTERWARDS).values()) / 100
                worst[rig.system] = max(worst.get(rig.system, 0), 1000 * AFTERWARDS * (1 - busy))
                rig.tenants["owner"].send_signal(signal.SIGCONT)
    for mishap, what in ((signal.SIGSTOP, "stopped, worst of 5"), (signal.SIGKILL, "killed")):
        measure = f"The GPU idles beside a busy neighbour after guarantee 90 is {what}: ms"
        met = lost[mishap][OURS] <= TOKEN
        compare(report, measure, lost[mishap], f"{TOKEN} at most (a token)", met, "{:.0f}".format)
