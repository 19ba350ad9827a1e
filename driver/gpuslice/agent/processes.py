"""What /proc says about a process. It may end at any moment, so nothing here raises when it has."""

import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

_CREDENTIALS = struct.Struct("=iII")
_DEEPEST = 256


class Process(Struct, frozen=True):
    """Pids are used again; with its start time, one names a process for good."""

    pid: int
    started: int

    @property
    def alive(self) -> bool:
        return identify(self.pid) == self


def identify(pid: int) -> Process | None:
    fields = _stat(pid)
    # A zombie with other threads left is a live process whose first thread has ended.
    ended = not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1)
    return None if ended else Process(pid, int(fields[19]))


def peer(connection: socket.socket) -> Process | None:
    """Who connected, by the kernel's word. None if that process is outside our pid namespace, or gone."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return identify(_CREDENTIALS.unpack(credentials)[0])


def lineage(pid: int) -> Iterator[int]:
    """The process, its parent, and so on."""
    for _ in range(_DEEPEST):
        fields = _stat(pid)
        if not fields:
            return
        yield pid
        pid = int(fields[1])


def mounted_under(pid: int, directory: str) -> set[str]:
    """The names of the mounts directly under `directory`, as the process sees them."""
    pattern = rf"^(?:\S+ ){{4}}{re.escape(directory)}/([^/ ]+) "
    return set(re.findall(pattern, _read(pid, "mountinfo").decode(errors="replace"), re.MULTILINE))


def _stat(pid: int) -> list[bytes]:
    """The fields after the command's name, which may itself hold spaces and brackets."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
