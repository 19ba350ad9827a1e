"""Serves one slice: its socket, the processes that connect to it, and its ledger.

Whoever can reach the socket is the slice's. Nothing that a process says or fails to say here can touch
another slice's ledger, or take more than a bounded part of the agent's time.
"""

import asyncio
import itertools
import logging
import select
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuslice.agent import processes, wire
from gpuslice.agent.control import Slice, socket_address
from gpuslice.agent.holds import Holds
from gpuslice.agent.pages import Page, Word
from gpuslice.agent.processes import Process
from gpuslice.agent.store import SLICE_SOCKET, HeldMemory, Record, Store
from gpuslice.agent.token_scheduler import TokenScheduler
from gpuslice.agent.wire import Answer, Kind, Message
from gpuslice.sharing.demand import Demand
from gpuslice.sharing.ledger import Ledger

log = logging.getLogger(__name__)

MOST_PROCESSES = 128
# After a restart, how long growth waits for the slice's other processes to say what they hold.
_REJOIN_SECONDS = 2.0
# A slice may keep the agent busy for this long at a stretch, and then for this part of the time.
_LONGEST_STRETCH = 0.01
_PART_OF_AGENT = 0.25
_BATCH = 32
_BATCHES_IN_A_SOCKET = 16

_holders = itertools.count()


@dataclass(eq=False)
class Client:
    """Describes a process of the slice. With no link, an earlier agent knew it, and it has not yet called."""

    link: socket.socket | None
    process: Process | None
    holder: int = field(default_factory=lambda: next(_holders))
    page: Page | None = None
    muted: bool = False


class Tenant:
    def __init__(
        self,
        record: Record,
        store: Store,
        scheduler: TokenScheduler,
        measure: Callable[["Tenant", Client, Message], None],
        replan: Callable[[], None],
        notify: Callable[[], None],
    ) -> None:
        self.record = record
        self.ledger = Ledger(record.slice.memory)
        self.demand = Demand()
        self.holds = Holds(notify, self._publish)
        self.clients: list[Client] = []
        self.scheduler = scheduler
        self._store = store
        self._measure = measure
        self._replan = replan
        self._loop = asyncio.get_running_loop()
        self._listener: socket.socket | None = None
        self._context_cost = 0
        self._unseen: dict[int, int] = {}
        self._saved = store.held_memory(self.slice.id)
        self._rejoin_until = time.monotonic() + _REJOIN_SECONDS
        self._paid_up_at = 0.0
        self._pause: asyncio.TimerHandle | None = None
        self._complained = False
        self._counting = False
        for process, held in self._saved.held:
            if process.alive:
                self.clients.append(Client(None, process))
                self.ledger.keep(self.clients[-1].holder, held)

    @property
    def slice(self) -> Slice:
        return self.record.slice

    def apply(self, record: Record) -> None:
        """Holds the slice to this record from now on, and makes sure that its socket is there."""
        self.record = record
        self.ledger.size = self.slice.memory
        self.scheduler.set_share(self.slice.id, self.slice.compute, self.slice.limit or 100)
        self._publish()
        directory = self._store.directory(self.slice.id)
        if self.slice.shim and not (self._listener and (directory / SLICE_SOCKET).is_socket()):
            self._stop_listening()
            (directory / SLICE_SOCKET).unlink(missing_ok=True)
            self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
            with socket_address(directory, SLICE_SOCKET) as address:
                self._listener.bind(address)
            (directory / SLICE_SOCKET).chmod(0o666)  # A container may run as any user.
            self._listener.listen(MOST_PROCESSES)
            self._loop.add_reader(self._listener, self._metered, self._accept)

    def close(self) -> None:
        """Hangs up, and leaves the stored memory of its processes as it is, for the next agent."""
        if self._pause:
            self._pause.cancel()
        self._stop_listening()
        for client in list(self.clients):
            self._drop(client)
        self.scheduler.remove(self.slice.id)

    def refresh(self, but: Client | None = None) -> None:
        """Takes in frees and deaths that have happened but that we have not yet heard of."""
        for client in list(self.clients):
            if client is but or client not in self.clients:
                continue
            if client.link is None or client.muted:
                if _has_ended(client):
                    self._drop(client)
                    self._publish()
            else:
                self._hear(client, statements_only=True)

    def can_shrink_to(self, memory: int) -> bool:
        """Says whether the slice can shrink.

        If it can, no process may take more without asking until `apply`, which must follow at once.

        A process that finds the agent slow allocates from its ceiling, and says so afterwards. So the
        ceilings come down first, and then we hear all that has been said.
        """
        self._counting = True
        try:
            self._publish()
            self.refresh()
            for client in self.clients * _BATCHES_IN_A_SOCKET:
                self._hear(client)
        finally:
            self._counting = False
        if self.ledger.used > memory:
            self._publish()
        return self.ledger.used <= memory

    def accounts_for(self, pid: int) -> int | None:
        """Returns the most that NVML may have counted for a process's bookings since `reset_peaks`.

        That leaves out managed memory, as NVML does. None for a process that is no client.
        """
        clients = self._clients_of(pid)
        booked = sum(self.ledger.peak(client.holder) for client in clients)
        managed = sum(client.page.words[Word.MANAGED] for client in clients if client.page)
        return booked - min(managed, booked) if clients else None

    def tell_measured(self, pid: int, memory: int) -> None:
        """Tells a process what NVML counts, so that it measures again if it has booked more."""
        for client in self._clients_of(pid):
            if client.page:
                client.page.words[Word.MEASURED] = memory

    def held_by_process(self) -> dict[Process, int]:
        return {each.process: self.ledger.held(each.holder) for each in self.clients if each.process}

    def tells_of_calls(self, pid: int) -> bool:
        return any(client.page and client.page.words[Word.LAST_CALL] for client in self._clients_of(pid))

    def _clients_of(self, pid: int) -> list[Client]:
        return [client for client in self.clients if client.process and client.process.pid == pid]

    def set_unseen(self, unseen: dict[int, int]) -> None:
        """Records by pid the memory that no hook saw: modules, or whatever got round the shim."""
        if unseen != self._unseen:
            self._unseen = unseen
            self._publish()

    def measured(self, client: Client, question: Message, memory: int) -> None:
        """Answers a MEASURE. The shim will book the difference itself."""
        if client in self.clients:
            if memory and not question.a:  # Only a process with nothing else shows what a context costs.
                self._context_cost = min(self._context_cost or memory, memory)
            if client.process:
                self._unseen.pop(client.process.pid, None)
            self._publish()
            self._answer(client, Answer.GRANTED, question.serial, memory)

    def _stop_listening(self) -> None:
        if self._listener:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _metered(self, serve: Callable[..., None], *arguments: object) -> None:
        """Serves, and stops listening to the whole slice for a moment if it has had more than its part."""
        began = time.thread_time()
        serve(*arguments)
        now = time.monotonic()
        self._paid_up_at = max(self._paid_up_at, now) + (time.thread_time() - began) / _PART_OF_AGENT
        if self._paid_up_at - now > _LONGEST_STRETCH / _PART_OF_AGENT:
            self._stop_hearing()

    def _stop_hearing(self) -> None:
        if self._pause:
            self._pause.cancel()
        for link in (self._listener, *(client.link for client in self.clients)):
            if link:
                self._loop.remove_reader(link)
        self._pause = self._loop.call_later(_LONGEST_STRETCH, self._hear_again)

    def _hear_again(self) -> None:
        if self._listener:
            self._loop.add_reader(self._listener, self._metered, self._accept)
        for client in self.clients:
            if client.link and not client.muted:
                self._loop.add_reader(client.link, self._metered, self._hear, client)

    def _accept(self) -> None:
        assert self._listener
        try:
            link, _ = self._listener.accept()
        except OSError:
            return
        if len(self.clients) >= MOST_PROCESSES:
            self.refresh()
        if sum(client.link is not None for client in self.clients) >= MOST_PROCESSES:
            self._complain(f"it has {MOST_PROCESSES} processes on the GPU already, so another is turned away")
            link.close()
            return
        link.setblocking(False)
        self.clients.append(Client(link, processes.peer(link)))
        self._loop.add_reader(link, self._metered, self._hear, self.clients[-1])

    def _hear(self, client: Client, statements_only: bool = False) -> None:
        for _ in range(_BATCH):
            if client.link is None or client.muted or client not in self.clients:
                return
            try:
                packet = client.link.recv(wire.SIZE + 1, socket.MSG_PEEK if statements_only else 0)
                if not packet and _has_ended(client):
                    raise ConnectionResetError
                message = wire.parse(packet)
                if statements_only:
                    if message.kind != Kind.KEEP:
                        return
                    client.link.recv(wire.SIZE)
                self._handle(client, message)
            except BlockingIOError:
                return
            except OSError:
                self._drop(client)
                self._publish()
            except wire.ProtocolError as error:
                self._mute(client, str(error))

    def _handle(self, client: Client, message: Message) -> None:
        if (message.kind == Kind.JOIN) != (client.page is None):
            raise wire.ProtocolError("JOIN must come first, and once")
        match message.kind:
            case Kind.JOIN:
                self._join(client, message)
            case Kind.ASK:
                self._ask(client, message)
            case Kind.KEEP:
                self.ledger.keep(client.holder, message.a)
                self._publish()
            case Kind.MEASURE:
                self._measure(self, client, message)
            case Kind.RING:
                self.holds.rang()
                if self.scheduler.policy.wants_requests:
                    self.scheduler.step()
                    self._replan()

    def _join(self, client: Client, message: Message) -> None:
        assert client.link
        for earlier in [
            other for other in self.clients if not other.link and other.process == client.process
        ]:
            self._drop(earlier)
        client.page = Page()
        self.holds.join(client.page)
        self.ledger.keep(client.holder, message.a)
        self._publish()
        self.scheduler.seat(self.slice.id, client.page)
        self._replan()
        files = [client.page.file, self.scheduler.lights.file]
        socket.send_fds(client.link, [wire.pack(Answer.GRANTED, message.serial)], files)

    def _ask(self, client: Client, message: Message) -> None:
        self.refresh(but=client)
        now, held = time.monotonic(), self.ledger.held(client.holder)
        rejoining = now < self._rejoin_until and not all(other.link for other in self.clients)
        if message.b > held and client.page and (self.holds.defer(client.page) or rejoining):
            self._answer(client, Answer.LATER, message.serial)
            return
        granted = self.ledger.ask(client.holder, message.a, message.b)
        if granted is None:
            self.demand.refused(now, client.holder, message.a - held, self.ledger.used)
        else:
            self.demand.granted(now, client.holder, granted - held)
        self._publish()  # Before the answer, or our death could leave two processes promised the same bytes.
        answer = Answer.REFUSED if granted is None else Answer.GRANTED
        self._answer(client, answer, message.serial, granted or 0, self.ledger.free)

    def _answer(self, client: Client, answer: Answer, serial: int, a: int = 0, b: int = 0) -> None:
        assert client.link
        try:
            client.link.send(wire.pack(answer, serial, a, b))
        except OSError:
            self._mute(client, "it does not read its answers")

    def _mute(self, client: Client, cause: str) -> None:
        """Stops listening to a process without hanging up, which would say that its memory is free.

        One that has not joined holds nothing here. It may be a later shim, which must learn at once that
        we do not speak its protocol.
        """
        assert client.link
        if client.page is None:
            self._complain(f"a process is turned away: {cause}")
        if client.page is None or _has_ended(client):
            self._drop(client)
            self._publish()
            return
        self._complain(f"a process is no longer listened to, and keeps what it holds: {cause}")
        client.muted = True
        self._loop.remove_reader(client.link)

    def _drop(self, client: Client) -> None:
        self.clients.remove(client)
        self.ledger.release(client.holder)
        self.demand.ended(client.holder)
        if client.process:
            self._unseen.pop(client.process.pid, None)
        if client.link:
            self._loop.remove_reader(client.link)
            client.link.close()
        if client.page:
            self.holds.leave(client.page)
            self.scheduler.unseat(client.page)
            client.page.close()

    def _publish(self) -> None:
        """Tells each process how it stands should the agent vanish, and saves what the next must know."""
        self.ledger.unseen = sum(self._unseen.values())
        self.demand.note_used(time.monotonic(), self.ledger.used)
        ceilings = self.ledger.ceilings()
        limit = self.slice.limit or 100
        for client in self.clients:
            if client.page:
                words, deferred = client.page.words, self.holds.defers(client.page)
                words[Word.MEMORY] = self.slice.memory
                words[Word.CONTEXT_COST] = self._context_cost or deferred  # So that even the first must ask.
                words[Word.LONE_MEMORY] = 0 if self._counting or deferred else ceilings[client.holder]
                words[Word.LONE_RATE] = 10_000 * limit // (1 if limit == 100 else len(ceilings))
        held_memory = HeldMemory(
            held=tuple(
                (client.process, self.ledger.held(client.holder))
                for client in self.clients
                if client.process and client.holder in ceilings
            )
        )
        if held_memory != self._saved:
            self._store.save_held_memory(self.slice.id, held_memory)
            self._saved = held_memory

    def _complain(self, text: str) -> None:
        """Warns only once, so that a tenant cannot fill the node's log."""
        log.log(logging.DEBUG if self._complained else logging.WARNING, "slice %s: %s", self.slice.id, text)
        self._complained = True


def _has_ended(client: Client) -> bool:
    if client.link is None:
        return not (client.process and client.process.alive)
    poll = select.poll()
    poll.register(client.link, select.POLLRDHUP)
    return bool(poll.poll(0))
