"""Reads what /proc says about a process, which may end at any moment: nothing here raises when it has.

A process whose parent has ended no longer shows where it came from. So `gpuslice run` marks its command with
a number, as its soft RLIMIT_LOCKS. Linux has not enforced that limit since 2.4, and every descendant inherits
it, whatever becomes of its session, its files, its environment or its user.
"""

import os
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

_CREDENTIALS = struct.Struct("=iII")
_DEEPEST = 256
_MOST_LISTINGS = 16
_LOCKS = re.compile(rb"^Max file locks +(\S+)", re.MULTILINE)

RLIMIT_LOCKS = 10  # Python's `resource` has no name for it.
MARK_VARIABLE = "GPUSLICE_MARK"  # In a lease, the mark that `gpuslice run` is to set.


class Process(Struct, frozen=True):
    """Names a process for good, by its start time as well as its pid, which is used again."""

    pid: int
    started: int

    @property
    def alive(self) -> bool:
        return identify(self.pid) == self

    @property
    def mark(self) -> int:
        """Returns a number that is this process's alone, as a pid has 22 bits, and too large to limit."""
        return 1 << 62 | self.started << 22 | self.pid


def identify(pid: int) -> Process | None:
    fields = _stat(pid)
    # A zombie with other threads left is a live process whose first thread has ended.
    ended = not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1)
    return None if ended else Process(pid, int(fields[19]))


def peer(connection: socket.socket) -> Process | None:
    """Returns who the kernel says connected, or None if it is outside our pid namespace, or gone."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return identify(_CREDENTIALS.unpack(credentials)[0])


def lineage(pid: int) -> Iterator[int]:
    """Yields the process, its parent, and so on."""
    for _ in range(_DEEPEST):
        fields = _stat(pid)
        if not fields:
            return
        yield pid
        pid = int(fields[1])


def descends_from(pid: int, owner: Process) -> bool:
    """Says whether a process is the command `owner` of `gpuslice run` or a descendant, even an orphan."""
    return _soft_lock_limit(pid) == b"%d" % owner.mark or (owner.pid in lineage(pid) and owner.alive)


def has_descendants(owner: Process) -> bool:
    """Says whether any live process has the mark of `owner`. In doubt it says yes, so ask again later.

    A process that ends after /proc was listed may leave a child that the list lacks, so we then list again.
    """
    mark = b"%d" % owner.mark
    examined: set[int] = set()
    for _ in range(_MOST_LISTINGS):
        pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()} - examined  # noqa: PTH208
        examined |= pids
        complete = True
        for pid in sorted(pids, reverse=True):  # The newest are the likeliest.
            limit = _soft_lock_limit(pid)
            if limit == mark and identify(pid):
                return True
            if limit in (mark, None):
                complete = False
        if complete:
            return False
    return True


def descendants(owner: Process) -> list[int]:
    """Returns the command `owner` of `gpuslice run`, if it still runs, and its descendants."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())  # noqa: PTH208
    return [pid for pid in pids if descends_from(pid, owner)]


def mounted_under(pid: int, directory: str) -> set[str]:
    """Returns the names of the mounts directly under `directory`, as the process sees them."""
    pattern = rf"^(?:\S+ ){{4}}{re.escape(directory)}/([^/ ]+) "
    return set(re.findall(pattern, _read(pid, "mountinfo").decode(errors="replace"), re.MULTILINE))


def _soft_lock_limit(pid: int) -> bytes | None:
    found = _LOCKS.search(_read(pid, "limits"))
    return found[1] if found else None


def _stat(pid: int) -> list[bytes]:
    """Returns the fields after the command's name, which may itself hold spaces and brackets."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
