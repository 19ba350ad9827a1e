"""Whether images fit in host memory, on made-up /proc trees of both versions of cgroups."""

import asyncio
import os
from unittest.mock import Mock

import pytest

from gpuslice.agent import processes
from gpuslice.agent.processes import Process
from gpuslice.agent.suspension.host_memory import NODE_MARGIN, POD_MARGIN, HostMemory
from gpuslice.agent.suspension.round_trip import RoundTrip
from gpuslice.api.suspension import Obstacle

GIB = 1 << 30
OURS, SIBLING = processes.identify(os.getppid()), Process(1 << 23, 1)
POD = "kubepods/burstable/pod-a"


class Host:
    """Is seen from a container of another pod, which with v2 has a cgroup namespace of its own."""

    def __init__(self, proc, v1):
        self.proc, self.v1, self.top = proc, v1, proc / "1/root/sys/fs/cgroup"
        mount = (
            "/ /sys/fs/cgroup rw - cgroup cgroup rw,memory"
            if v1
            else "/../../../.. /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
        )
        self.write(proc / "1/mountinfo", f"1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {mount}\n")
        self.write(proc / "meminfo", f"MemTotal: 99999999999 kB\nMemAvailable: {64 * GIB // 1024} kB\n")
        self.write(self.top / "kubepods/besteffort/pod-a/main/cgroup.procs", "7\n")
        for process, name in (OURS, "main"), (SIBLING, "side"):
            line = f"4:memory:/{POD}/{name}\n0::/\n" if v1 else f"0::/../../pod-a/{name}\n"
            self.write(proc / f"{process.pid}/cgroup", line)
            self.write(self.top / POD / name / "cgroup.procs", f"{process.pid}\n")

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def limit(self, cgroup, limit, used, cache=0, mapped=0):
        if self.v1:
            stat = f"total_active_file 0\ntotal_inactive_file {cache}\ntotal_mapped_file {mapped}"
            files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
        else:
            stat = f"active_file 0\ninactive_file {cache}\nfile_mapped {mapped}"
            files = {"max": limit, "high": "max", "current": used, "stat": stat}
        for name, text in files.items():
            self.write(self.top / cgroup / f"memory.{name}", f"{text}\n")

    def obstacle(self, size, in_flight=0):
        found = HostMemory(proc=self.proc).shortage({OURS: size}, {SIBLING: in_flight}, 0)
        return found and found.obstacle


@pytest.fixture(params=["v1", "v2"])
def host(tmp_path, request):
    return Host(tmp_path, request.param == "v1")


@pytest.mark.parametrize(
    ("cgroup", "obstacle"),
    [(f"{POD}/main", Obstacle.POD_MEMORY), (POD, Obstacle.POD_MEMORY), ("kubepods", Obstacle.NODE_MEMORY)],
)
def test_an_image_must_fit_under_every_limit_once_the_page_cache_is_dropped(host, cgroup, obstacle):
    host.limit(cgroup, 10 * GIB, used=9 * GIB, cache=5 * GIB, mapped=GIB)
    assert host.obstacle(5 * GIB - POD_MARGIN) is None
    assert host.obstacle(5 * GIB - POD_MARGIN + 1) == obstacle


def test_the_cgroups_of_ended_processes_are_forgotten_and_a_failed_look_is_repeated(host):
    memory, listed = HostMemory(proc=host.proc), host.top / POD / "main/cgroup.procs"
    host.write(listed, "")
    assert memory.shortage({SIBLING: GIB, OURS: GIB}, {}, 0).obstacle == Obstacle.POD_MEMORY
    host.write(listed, f"{OURS.pid}\n")
    assert memory.shortage({OURS: GIB}, {}, 0) is None
    assert OURS in memory._known and SIBLING not in memory._known


def test_an_image_in_flight_counts_only_under_the_limits_that_it_shares(host):
    host.limit(f"{POD}/main", 4 * GIB, used=0)
    assert host.obstacle(3 * GIB, in_flight=3 * GIB) is None
    host.limit(POD, 5 * GIB, used=0)
    assert host.obstacle(3 * GIB, in_flight=3 * GIB) == Obstacle.POD_MEMORY


def test_with_no_limit_an_image_must_fit_in_what_the_node_has_available(host):
    assert host.obstacle(60 * GIB - NODE_MARGIN, in_flight=4 * GIB) is None
    assert host.obstacle(60 * GIB, in_flight=4 * GIB) == Obstacle.NODE_MEMORY


def test_a_limit_that_cannot_be_read_is_an_obstacle(host):
    (host.proc / "1/mountinfo").unlink()
    assert host.obstacle(GIB) == Obstacle.POD_MEMORY


def test_the_cgroup_of_a_real_process_is_found():
    assert HostMemory().shortage({OURS: 1}, {}, 0) is None


def test_the_drivers_trial_is_not_begun_under_a_limit_that_it_would_have_the_agent_killed_by(host):
    host.write(host.proc / f"{os.getpid()}/cgroup", (host.proc / f"{OURS.pid}/cgroup").read_text())
    host.write(host.top / POD / "main/cgroup.procs", f"{os.getpid()}\n")
    host.limit(f"{POD}/main", GIB // 2, used=0)

    async def refusal():
        async with asyncio.TaskGroup() as tasks:
            trial = RoundTrip(
                Mock(), Mock(gpus=()), Mock(), HostMemory(proc=host.proc), Mock(), Mock(), tasks
            )
            await trial.finish()
        return trial.refusal

    assert "agent's own memory limit: raise that by at least 1024 MiB" in asyncio.run(refusal()).message
