"""Maps the memory that the agent shares with shims, whose layout is in native/shim/protocol.h.

A client can write anything anywhere in it, at any time. So the files are sealed against shrinking, what we
wrote is never read back, and what we read is forced into a shape that can misstate only that client's use.
"""

import ctypes
import enum
import fcntl
import mmap
import os
import platform
import time
from collections.abc import Iterable

from gpuslice.agent.wire import PROTOCOL
from gpuslice.sharing.load import Load
from gpuslice.sharing.meter import BUSY, IDLE, Edge, Use
from gpuslice.sharing.policy import Permit

SEATS = 256
ROWS = 64
EDGES = 512
ROW_SIZE = 320


class Word(enum.IntEnum):
    """Says where each field of a page is, in 64-bit words."""

    PROTOCOL = 0
    ROW = 1
    SEAT = 2
    LEASE_UNTIL = 3
    OPEN_UNTIL = 4
    DEPTH = 5
    MUST_RING = 6
    RESCUE_ROWS = 7
    MEMORY = 8
    CONTEXT_COST = 9
    LONE_MEMORY = 10
    LONE_RATE = 11
    YIELD_WORDS = 12
    MEET_AFTER = 13
    DEBT = 14
    DEBT_AT = 15
    DEBT_RATE = 16
    MEASURED = 17
    HOLD = 18
    HELD = 19
    LAST_CALL = 20
    WAITING_SINCE = 21
    OBSTACLES = 22
    KNOCK = 23
    SPARSE_TIME = 28
    SPARSE_WORK = 29
    SPARSE_GAPS = 30
    COLLECTIVES = 31
    YIELD_TO = 32
    HEARTBEAT = 64
    EDGE_COUNT = 65
    MEETING_TIME = 66
    SPIN_FROM = 67
    SPIN_UNTIL = 68
    MANAGED = 69
    MISSED_TIME = 70
    EDGES = 72


# As plain numbers, for the calls made on every step.
_LEASE_UNTIL, _OPEN_UNTIL, _DEPTH, _RESCUE_ROWS, _HEARTBEAT, _EDGE_COUNT, _EDGES = map(
    int,
    (
        Word.LEASE_UNTIL,
        Word.OPEN_UNTIL,
        Word.DEPTH,
        Word.RESCUE_ROWS,
        Word.HEARTBEAT,
        Word.EDGE_COUNT,
        Word.EDGES,
    ),
)
_REPORTS = slice(8 * Word.SPARSE_TIME, 8 * Word.YIELD_TO)
_MORE_REPORTS = slice(8 * Word.MEETING_TIME, 8 * Word.EDGES)
_FUTEX = 98 if platform.machine() == "aarch64" else 202
_FUTEX_WAKE = 1
_syscall = ctypes.CDLL(None, use_errno=True).syscall
# The kernel's own numbers, since conda's Python is built without `os.memfd_create` and the seals.
_MEMFD_CREATE = 279 if platform.machine() == "aarch64" else 319
_CLOEXEC_AND_SEALABLE = 3
_ADD_SEALS = 1033
_NO_SHRINK_GROW_OR_SEAL = 7


def _sealed(name: str, size: int) -> tuple[int, mmap.mmap]:
    if (file := _syscall(_MEMFD_CREATE, name.encode(), _CLOEXEC_AND_SEALABLE)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(file, size)
        fcntl.fcntl(file, _ADD_SEALS, _NO_SHRINK_GROW_OR_SEAL)
        return file, mmap.mmap(file, size)
    except OSError:
        os.close(file)
        raise


class Page:
    """Maps one process's page. Each word is stored whole, so the shim never sees half of a number."""

    def __init__(self) -> None:
        self.file, self._memory = _sealed("gpuslice-page", 8 * (Word.EDGES + EDGES))
        self.words = memoryview(self._memory).cast("Q")
        self.words[Word.PROTOCOL] = PROTOCOL
        self.state = IDLE  # As the meter has been told.
        self._edges_read = 0
        self._meeting_time = self._collectives = self._spin_until = self._sparse_time = 0
        self._sparse_work = self._sparse_gaps = self._missed_time = 0
        self._made_at = time.monotonic_ns()
        self._has_debt = False
        self._reports = b"", b""

    def close(self) -> None:
        self.words.release()
        self._memory.close()
        os.close(self.file)

    def set_permit(self, now: int, lease_until: int, permit: Permit, rescue_rows: int) -> None:
        words = self.words
        words[_OPEN_UNTIL] = permit.open_until
        words[_DEPTH] = permit.depth
        words[_RESCUE_ROWS] = permit.rescue and rescue_rows
        if permit.debt or self._has_debt:
            debt, rate = permit.debt or (0, 0)
            words[Word.DEBT], words[Word.DEBT_AT], words[Word.DEBT_RATE] = debt % (1 << 64), now, rate
            self._has_debt = bool(permit.debt)
        words[_LEASE_UNTIL] = lease_until

    def set_hold(self, value: int) -> None:
        """Holds the process's CUDA calls, or with 0 lets them go, and wakes the threads that wait."""
        self.words[Word.HOLD] = value
        self.words[Word.KNOCK] = time.monotonic_ns()
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory, 8 * Word.KNOCK))
        _syscall(_FUTEX, ctypes.c_void_p(address), _FUTEX_WAKE, 0x7FFFFFFF, None, None, 0)

    def yield_to(self, mask: list[int]) -> None:
        for index, word in enumerate(mask, Word.YIELD_TO):
            self.words[index] = word
        self.words[Word.YIELD_WORDS] = len(mask)

    def read(self, name: str, since: int, now: int, patience: int, edges: list[Edge]) -> int:
        """Adds the changes of state since the last call to `edges`, in order and within the interval.

        Returns for how long a process that says it has work has been silent. Beyond `patience` it is idle.
        """
        words, state, at = self.words, self.state, since
        count = words[_EDGE_COUNT]
        if count != self._edges_read:
            if not 0 < count - self._edges_read <= EDGES:
                # It outran the ring, or lies. What we missed is charged.
                self._edges_read = count - 1
                edges.append((since, name, state, BUSY))
                state = BUSY
            for index in range(self._edges_read, count):
                edge = words[_EDGES + index % EDGES]
                if edge > at:
                    at = edge if edge < now else now
                edges.append((at, name, state, state := min(edge & 3, BUSY)))
            self._edges_read = count
        silence = now - words[_HEARTBEAT]
        said = min(words[_EDGES + (count - 1) % EDGES] & 3, BUSY)
        believed = IDLE if silence > patience else said
        if believed != state:
            edges.append((now, name, state, believed))
        self.state = believed
        return silence if said else 0

    def has_reports(self) -> bool:
        """Says whether any of the `read_` methods below has news. For most processes none ever has."""
        reports = self._memory[_REPORTS], self._memory[_MORE_REPORTS]
        before, self._reports = self._reports, reports
        return reports != before

    def read_collectives(self, use: Use, load: Load, now: int) -> None:
        """Adds what the process has said about collectives since the last call."""
        words = self.words
        if words[Word.MEETING_TIME] != self._meeting_time:
            before, self._meeting_time = self._meeting_time, words[Word.MEETING_TIME]
            load.meeting += max(self._meeting_time - before, 0)
        if words[Word.COLLECTIVES] != self._collectives:
            self._collectives, use.collectives = words[Word.COLLECTIVES], True
        if words[Word.SPIN_UNTIL] != self._spin_until:
            self._spin_until = words[Word.SPIN_UNTIL]
            until = min(self._spin_until, now)
            use.spin = min(words[Word.SPIN_FROM], until), until

    @property
    def has_collectives(self) -> bool:
        return self._collectives > 0

    def read_missed(self, now: int) -> int:
        """Returns the busy time that the shim has learned of since the last call, too late for an edge."""
        if self.words[Word.MISSED_TIME] <= self._missed_time:
            return 0
        before, self._missed_time = self._missed_time, min(self.words[Word.MISSED_TIME], now - self._made_at)
        return self._missed_time - before

    def read_sparse(self) -> tuple[int, int, int] | None:
        """Returns the time among short kernels since the last call, their work and their gaps, if any."""
        words = self.words
        if words[Word.SPARSE_TIME] == self._sparse_time:
            return None
        before = self._sparse_time, self._sparse_work, self._sparse_gaps
        after = words[Word.SPARSE_TIME], words[Word.SPARSE_WORK], words[Word.SPARSE_GAPS]
        self._sparse_time, self._sparse_work, self._sparse_gaps = after
        span, work, gaps = (max(new - old, 0) for new, old in zip(after, before, strict=True))
        return span, work, gaps


def seat_mask(seats: Iterable[int]) -> list[int]:
    """Returns the words of `yield_to` that pick out these seats' lights."""
    bits = sum(1 << 8 * seat for seat in seats)
    return [bits >> shift & (1 << 64) - 1 for shift in range(0, bits.bit_length(), 64)]


class Lights:
    """Maps the node's lights, the flags by which processes show one another that they have work.

    The agent only puts one out, and wakes those who sleep on them.
    """

    DIMMED, OPENED = SEATS, SEATS + 4

    def __init__(self) -> None:
        self.file, self._memory = _sealed("gpuslice-lights", ROWS * ROW_SIZE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._futexes = memoryview(self._memory).cast("I")

    def close(self) -> None:
        self._futexes.release()
        self._memory.close()
        os.close(self.file)

    def put_out(self, row: int, seat: int) -> None:
        self._memory[row * ROW_SIZE + seat] = 0

    def wake(self, row: int, futex: int) -> None:
        """Wakes the processes that sleep on a futex.

        Write the permits first: a process makes the word odd and looks at its permit again, then sleeps.
        """
        offset = row * ROW_SIZE + futex
        word = self._futexes[offset // 4]
        if not word & 1:
            return
        # Not atomic, and need not be: any new value sends a late sleeper to look again.
        self._futexes[offset // 4] = (word + 1) & 0xFFFFFFFF
        _syscall(_FUTEX, ctypes.c_void_p(self._address + offset), _FUTEX_WAKE, 0x7FFFFFFF, None, None, 0)
