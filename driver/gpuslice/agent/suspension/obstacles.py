"""Finds what in a claim's processes the driver cannot checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuslice.agent.audit import TOLERANCE, Audit, owners_of
from gpuslice.agent.node import Node
from gpuslice.agent.pages import Word
from gpuslice.agent.tenant import Tenant
from gpuslice.api.suspension import Obstacle


class Refusal(NamedTuple):
    obstacle: Obstacle
    message: str


# By the bits of `enum obstacle` in native/shim/protocol.h.
_REPORTED = {
    4: (Obstacle.NCCL, "is one of several in an NCCL communicator", "let it finish"),
    1: (Obstacle.MANAGED_MEMORY, "has managed memory", "allocate with cudaMalloc instead"),
    2: (Obstacle.SHARED_HANDLES, "shares GPU memory with another process", "free what it shares"),
}


def in_processes(node: Node, audits: Mapping[str, Audit], tenants: Sequence[Tenant]) -> Refusal | None:
    """Returns the first obstacle that the shims have reported, or the last audit has seen."""
    pids = set()
    for tenant in tenants:
        if not tenant.slice.shim:
            return Refusal(
                Obstacle.NO_SHIM,
                "it has a whole GPU that runs without the shim: start it again in a queue that suspends",
            )
        audit = audits.get(tenant.slice.gpu)
        for pid in audit.strays.get(tenant.slice.id, ()) if audit else ():
            return _without_shim(pid)
        for client in tenant.clients:
            if client.process is None:
                return Refusal(Obstacle.FAILED, "the agent cannot see a process: use one pid namespace")
            pid = client.process.pid
            pids.add(pid)
            if client.page and tenant.holds.is_old(client.page):
                return Refusal(Obstacle.NO_SHIM, f"process {pid} has an earlier release's shim: restart it")
            if client.page and (bits := client.page.words[Word.OBSTACLES]):
                unknown = Obstacle.FAILED, "has something", "upgrade the agent"
                obstacle, cause, fix = next((each for bit, each in _REPORTED.items() if bits & bit), unknown)
                return Refusal(obstacle, f"process {pid} {cause}, which the driver cannot checkpoint: {fix}")
    gpus = {tenant.slice.gpu for tenant in tenants}
    elsewhere = {pid for gpu, audit in audits.items() if gpu not in gpus for pid in audit.memory}
    for other in node.tenants.values():
        if other not in tenants:
            elsewhere.update(client.process.pid for client in other.clients if client.process)
    for pid in sorted(pids & elsewhere):
        return Refusal(
            Obstacle.OTHER_CLAIM,
            f"process {pid} also uses a GPU of another claim, and the driver checkpoints whole processes: "
            "ask for both in one claim",
        )
    return None


def on_gpus(tenants: Iterable[Tenant], node: Node, memory: Mapping[str, Mapping[int, int]]) -> Refusal | None:
    """Returns an obstacle that a fresh reading of NVML shows, and the last audit may have missed."""
    ours = set(tenants)
    for gpu, by_pid in memory.items():
        held = 0
        for pid, size in by_pid.items():
            if any(tenant.accounts_for(pid) is not None for tenant in ours):
                held += size
            elif ours.intersection(owners_of(pid, node.on(gpu))):
                return _without_shim(pid)
        if held > sum(tenant.slice.memory for tenant in ours if tenant.slice.gpu == gpu) + TOLERANCE:
            return Refusal(
                Obstacle.FAILED,
                f"it holds more of {gpu} than its slice has, so there might be no room to restore it: claim "
                "more memory",
            )
    return None


def _without_shim(pid: int) -> Refusal:
    return Refusal(Obstacle.NO_SHIM, f"process {pid} uses the GPU without the shim: end that process")
