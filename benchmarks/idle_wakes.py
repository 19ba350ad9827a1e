"""How long a call waits for a suspended slice whose room is free, beyond the driver's own copy."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.idle_cluster import printed, team
from benchmarks.report import Report
from e2e.tenant import workload
from gpuslice.commands.selftest import rig, round_trip
from gpuslice.gpu import discovery
from gpuslice.sandbox.cluster import Cluster
from gpuslice.sandbox.processes import wait_for

WAKES, SIZE, FILL = 100, 64 << 20, 2 << 20
_PODS, _REST = 5, 6


@contextmanager
def _mock_gpu() -> Iterator[rig.Rig]:
    with rig.driver("1xA100", "build the mock") as environment:
        yield rig.Rig(discovery.discover()[0], environment, seconds=1)


@functools.cache
def _drivers_copy() -> float:
    """Returns the seconds of Restore and Unlock with no gpuslice, as the least of five."""
    with _mock_gpu() as bare:
        return min(round_trip.by_driver(bare, round_trip.driver_state(SIZE, FILL)).back for _ in range(5))


def in_cluster(report: Report, cluster: Cluster) -> None:
    with team(cluster, idle={"after": "2s", "action": "suspend"}) as tenant:
        pods = [f"n{number}" for number in range(_PODS)]
        for number, name in enumerate(pods):
            command = workload("notebook", f"{SIZE}", f"--fill={FILL}", f"--every={_REST + number / 5}")
            tenant.start(name, command, memory="20Gi", compute=10)

        def wakes() -> list[float]:
            """A burst that came before its slice was suspended is no wake."""
            time.sleep(_REST * 3)
            waits = [each["waited"] for pod in pods for each in printed(tenant, pod, "burst")]
            found = [each for each in waits if each > copy / 2]
            return found if len(found) >= WAKES else []

        copy = _drivers_copy()
        _add(report, "in a cluster", wait_for(wakes, f"{WAKES} wakes", 600), 1.0)


def standalone(report: Report) -> None:
    _drivers_copy()
    with (
        _mock_gpu() as bare,
        bare.with_agent() as ours,
        round_trip.suspendable(ours, round_trip.driver_state(SIZE, FILL)) as probe,
    ):
        wakes = [round_trip.wake(ours, probe) for _ in range(WAKES)]
    if not all(each.intact and not each.stuck for each in wakes):
        raise RuntimeError(f"a wake lost data or did not start: {wakes}")
    _add(report, "standalone", [each.waited for each in wakes], 0.1)


def _add(report: Report, where: str, waits: list[float], target: float) -> None:
    median, p99 = np.percentile(np.array(waits) - _drivers_copy(), [50, 99])
    report.add(
        f"A wake beyond the driver's copy, {where}, of {len(waits)}",
        f"p99 {p99 * 1000:.0f} ms; median {median * 1000:.0f}",
        f"the copy takes {_drivers_copy() * 1000:.0f} ms",
        f"p99 under {target * 1000:.0f} ms",
        bool(p99 < target),
    )
