"""Holds all the slices of one machine, and the timer that steps their GPUs' policies."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuslice.agent.control import AgentRefused
from gpuslice.agent.pages import ROWS, Lights
from gpuslice.agent.processes import has_descendants
from gpuslice.agent.store import Record, Store
from gpuslice.agent.tenant import Client, Tenant
from gpuslice.agent.token_scheduler import TokenScheduler
from gpuslice.agent.wire import Message
from gpuslice.sharing.policy import NEVER, SECOND, Policy

log = logging.getLogger(__name__)


class Node:
    def __init__(self, store: Store, make_policy: Callable[[int], Policy]) -> None:
        self.store = store
        self.tenants: dict[str, Tenant] = {}
        # The latest MEASURE of each process that is waiting for NVML's answer.
        self.questions: dict[Client, tuple[Tenant, Message]] = {}
        self.asked = asyncio.Event()
        # Set, and replaced, whenever something that bears on suspension has happened.
        self.changed = asyncio.Event()
        self.after_removal: Callable[[str], None] = lambda _: None
        self._pauses: Counter[str] = Counter()
        self._make_policy = make_policy
        self._lights = Lights()
        self._schedulers: dict[str, TokenScheduler] = {}
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        for tenant in self.tenants.values():
            tenant.close()
        if self._timer:
            self._timer.cancel()
        self._lights.close()

    def add(self, record: Record) -> None:
        """Serves a slice, or gives its new size to one that is here already. It is idempotent."""
        wanted = record.slice
        if wanted.limit is not None and wanted.limit < wanted.compute:
            raise AgentRefused(
                f"a limit of {wanted.limit} is below the guarantee of {wanted.compute}: raise the first or "
                "lower the second"
            )
        tenant = self.tenants.get(wanted.id)
        if tenant:
            tenant.refresh()
            if wanted.gpu != tenant.slice.gpu:
                raise AgentRefused(f"slice {wanted.id} is on {tenant.slice.gpu}: remove it before moving it")
            if wanted.memory < tenant.slice.memory:
                _require_unused(tenant, wanted.memory)
        scheduler = self._scheduler(wanted.gpu)
        self.store.save(record)
        if not tenant:
            tenant = Tenant(record, self.store, scheduler, self._note_question, self._replan, self.notify)
            self.tenants[wanted.id] = tenant
            tenant.holds.set(paused=self._pauses[wanted.gpu] > 0)
        tenant.apply(record)

    def remove(self, slice_id: str) -> None:
        """Deletes its record first, or the next agent could take a suspended slice for one that runs."""
        if slice_id in self.tenants:
            self.tenants.pop(slice_id).close()
        self.store.delete(slice_id)
        self.after_removal(slice_id)

    def on(self, gpu: str) -> list[Tenant]:
        return [tenant for tenant in self.tenants.values() if tenant.slice.gpu == gpu]

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    @contextmanager
    def paused(self, gpu: str) -> Iterator[None]:
        """Holds the calls of every slice of a GPU, and of any that is added meanwhile."""
        self._pause(gpu, +1)
        try:
            yield
        finally:
            self._pause(gpu, -1)

    def _pause(self, gpu: str, change: int) -> None:
        self._pauses[gpu] += change
        for tenant in self.on(gpu):
            tenant.holds.set(paused=self._pauses[gpu] > 0)

    def sweep(self) -> None:
        """Notes every death, and ends each lease whose command, with all its descendants, has gone."""
        for tenant in list(self.tenants.values()):
            tenant.refresh()
            owner = tenant.record.owner
            if owner and not (tenant.clients or owner.alive or has_descendants(owner)):
                self.remove(tenant.slice.id)

    def _scheduler(self, gpu: str) -> TokenScheduler:
        if gpu not in self._schedulers:
            row = len(self._schedulers)
            if row == ROWS:
                raise AgentRefused(f"the agent serves at most {ROWS} GPUs, and {gpu} would be one more")
            self._schedulers[gpu] = TokenScheduler(self._make_policy(time.monotonic_ns()), self._lights, row)
            for scheduler in self._schedulers.values():
                scheduler.rescue_rows = row + 1 if row else 0
        return self._schedulers[gpu]

    def _note_question(self, tenant: Tenant, client: Client, question: Message) -> None:
        self.questions[client] = tenant, question
        self.asked.set()

    def _replan(self) -> None:
        """Sets the timer for the next step that is due. With no process on any GPU, the agent sleeps."""
        if self._timer:
            self._timer.cancel()
        due = min((each.policy.due for each in self._schedulers.values() if each.seated), default=NEVER)
        # The loop's clock is the monotonic one.
        self._timer = None if due == NEVER else asyncio.get_running_loop().call_at(due / SECOND, self._step)

    def _step(self) -> None:
        try:
            now = time.monotonic_ns()
            for scheduler in self._schedulers.values():
                if scheduler.seated and scheduler.policy.due <= now:
                    scheduler.step()
        finally:
            self._replan()


def _require_unused(tenant: Tenant, memory: int) -> None:
    name = tenant.slice.id
    if not all(client.link for client in tenant.clients):
        raise AgentRefused(
            f"slice {name} cannot shrink until all its processes have told the restarted agent what they "
            "hold: continue any that is stopped"
        )
    if not tenant.can_shrink_to(memory):
        raise AgentRefused(
            f"slice {name} has {tenant.ledger.used} bytes in use, so it cannot shrink to {memory}: "
            "free some first"
        )
