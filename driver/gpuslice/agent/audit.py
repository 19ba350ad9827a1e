"""Compares the ledgers with what NVML says each process holds.

The two are read at different moments, and the driver frees a dead process's memory a little late. So only
what two audits running agree on is charged or reported.
"""

import logging
import time
from collections.abc import Mapping, Sequence

from gpuslice.agent import processes
from gpuslice.agent.control import Finding, Violation
from gpuslice.agent.store import SLICES_IN_CONTAINER
from gpuslice.agent.tenant import Tenant
from gpuslice.agent.time_audit import TimeAudit
from gpuslice.api.quantity import MIB
from gpuslice.gpu.usage import Utilisation

log = logging.getLogger(__name__)

# Code and the driver's own pages load after the last allocation that we could refuse. That is no violation.
TOLERANCE = 128 * MIB


class Audit:
    """Audits the slices of one GPU."""

    def __init__(self, gpu: str) -> None:
        self.gpu = gpu
        self.findings: tuple[Finding, ...] = ()
        # By slice, its processes that hold memory and have booked none, and what they hold.
        self.strays: dict[str, dict[int, int]] = {}
        self.memory: Mapping[int, int] = {}  # By pid, as of `compared_at`.
        self.compared_at = 0.0
        self.time = TimeAudit(gpu)
        self._unbooked: dict[int, int] = {}
        self._suspected: set[tuple[Violation, str | None, int]] = set()

    def compare(self, tenants: Sequence[Tenant], memory: Mapping[int, int], seen: Utilisation) -> None:
        """Charges slices for what NVML counts and their ledgers lack, and notes violations."""
        owners: dict[int, list[Tenant]] = {}
        unbooked: dict[int, int] = {}
        unseen: dict[Tenant, dict[int, int]] = {tenant: {} for tenant in tenants}
        self.strays = {}
        for pid, held in memory.items():
            booked = {tenant: part for tenant in tenants if (part := tenant.accounts_for(pid)) is not None}
            owners[pid] = list(booked) or owners_of(pid, tenants)
            unbooked[pid] = max(held - sum(booked.values()), 0)
            for tenant in booked:
                if not tenant.holds.suspended:  # Or else the driver may be halfway through a copy.
                    tenant.tell_measured(pid, held)
            if owners[pid]:
                owner = owners[pid][0]
                if confirmed := min(unbooked[pid], self._unbooked.get(pid, 0)):
                    unseen[owner][pid] = confirmed
                # A process becomes a client at cuInit, and may still make its context behind the shim.
                books_nothing = confirmed and not any(booked.values()) and not owner.holds.suspended
                if not booked or books_nothing:
                    self.strays.setdefault(owner.slice.id, {})[pid] = held
        self._unbooked = unbooked
        for tenant, amounts in unseen.items():
            tenant.set_unseen(amounts)
        self._confirm(self._violations(tenants, memory, owners))
        self.time.compare(tenants, owners, seen, time.monotonic_ns())
        self._note_work(tenants, memory, owners, seen)

    def _note_work(
        self,
        tenants: Sequence[Tenant],
        memory: Mapping[int, int],
        owners: Mapping[int, list[Tenant]],
        seen: Utilisation,
    ) -> None:
        """Keeps a slice from counting as idle while NVML shows work of which no shim tells."""
        now = time.monotonic()
        for pid, slices in owners.items():
            working = seen.compute.get(pid) or memory[pid] != self.memory.get(pid)
            for tenant in slices:
                if seen.video.get(pid) or (working and not tenant.tells_of_calls(pid)):
                    tenant.holds.note_active(now)
        for tenant in tenants:
            # In doubt, a bare GPU with a process on it is at work.
            bare_and_busy = not tenant.slice.shim and memory and seen.whole != 0
            if bare_and_busy or tenant.slice.id in self.time.ungated:
                tenant.holds.note_active(now)
        self.memory, self.compared_at = memory, now

    def forget(self, pid: int) -> None:
        """Drops what was seen of a process, which is about to report its memory itself."""
        self._unbooked.pop(pid, None)

    def _violations(
        self, tenants: Sequence[Tenant], memory: Mapping[int, int], owners: Mapping[int, list[Tenant]]
    ) -> list[Finding]:
        found = []

        def note(violation: Violation, slice_id: str | None, pids: list[int], message: str) -> None:
            held = sum(memory[pid] for pid in pids)
            text = message.format(held=f"{held // MIB} MiB of {self.gpu}")
            found.append(
                Finding(
                    violation=violation,
                    gpu=self.gpu,
                    slice_id=slice_id,
                    pids=tuple(pids),
                    memory=held,
                    message=text,
                )
            )

        for pid in sorted(pid for pid, tenants in owners.items() if not tenants):
            note(
                Violation.UNCLAIMED,
                None,
                [pid],
                f"process {pid} holds {{held}} and has no claim on it: stop it",
            )
        for tenant in tenants:
            if not tenant.slice.shim:
                continue
            name = tenant.slice.id
            for pid in sorted(self.strays.get(name, ())):
                note(
                    Violation.BYPASSED,
                    name,
                    [pid],
                    f"process {pid} of slice {name} holds {{held}} without the shim, so nothing limits it: "
                    "give it a whole GPU",
                )
            pids = sorted(pid for pid, tenants in owners.items() if tenants and tenants[0] is tenant)
            size = sum(other.slice.memory for other in {other for pid in pids for other in owners[pid]})
            if sum(memory[pid] for pid in pids) > size + TOLERANCE:
                note(
                    Violation.EXCESS,
                    name,
                    pids,
                    f"slice {name} holds {{held}} and may hold {size // MIB} MiB: claim more, or use less",
                )
        return found

    def _confirm(self, found: list[Finding]) -> None:
        known = {_key(finding) for finding in self.findings}
        self.findings = tuple(finding for finding in found if _key(finding) in self._suspected)
        self._suspected = {_key(finding) for finding in found}
        for finding in self.findings:
            if _key(finding) not in known:
                log.warning("%s", finding.message)


def _key(finding: Finding) -> tuple[Violation, str | None, int]:
    return (
        finding.violation,
        finding.slice_id,
        0 if finding.violation == Violation.EXCESS else finding.pids[0],
    )


def owners_of(pid: int, tenants: Sequence[Tenant]) -> list[Tenant]:
    """Returns the slices given to a process that never called: by its mounts, or by its ancestors."""
    bare = [tenant for tenant in tenants if not tenant.slice.shim]
    if bare or not tenants:
        return bare
    mounted = processes.mounted_under(pid, SLICES_IN_CONTAINER)
    return [
        tenant
        for tenant in tenants
        if tenant.slice.id in mounted
        or (tenant.record.owner and processes.descends_from(pid, tenant.record.owner))
    ]
