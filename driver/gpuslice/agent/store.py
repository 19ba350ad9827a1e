"""Keeps the agent's directory: what it needs to carry on after a restart, and the files containers mount.

    lib/                  every shim ever installed, named by its content
    slices/ID/            given to the slice's containers: its socket, and a file that names its GPU
    records/ID.json       the slice's GPU and size
    records/ID.held       what each of its processes holds
    records/ID.suspension how far the suspension of a claim has got, under the id of one of its slices
    records/round-trip    the boot and the driver in which a trial of suspension has passed
    records/lock          held by the agent at work; see `handover`
    hands-off             there while the driver is being replaced; see `nvml_pause`

Nothing is synced to disk: whatever loses the page cache also ends every process that the files describe.
"""

import errno
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from gpuslice import files
from gpuslice.agent.control import Mount, Slice
from gpuslice.agent.processes import Process
from gpuslice.api.errors import BadInput, GpusliceError

log = logging.getLogger(__name__)

FORMAT = 1
SLICE_SOCKET = "agent.sock"
# The shim looks here; see native/shim/slices.c.
IN_CONTAINER = "/run/gpuslice.dev"
SLICES_IN_CONTAINER = f"{IN_CONTAINER}/slices"

_BUILT = Path(__file__).parent.parent / "lib"


class Record(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    slice: Slice
    owner: Process | None = None  # Of a slice that `gpuslice run` asked for.
    admitted: float = 0  # In seconds since the epoch. This and the rest are of such a slice too.
    suspend_after: float | None = None
    preemptible: bool = False
    was_suspended: bool = False


class HeldMemory(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    held: tuple[tuple[Process, int], ...] = ()


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def directory(self, slice_id: str) -> Path:
        return self.root / "slices" / slice_id

    def install(self, library: str) -> Path:
        """Installs a library under a name made from its content, so that a mapped one never changes."""
        try:
            content = (_BUILT / f"{library}.so").read_bytes()
        except FileNotFoundError:
            raise GpusliceError(
                f"{library}.so is not built: it needs Linux, and `make` in the checkout"
            ) from None
        path = self.root / "lib" / f"{library}-{hashlib.sha256(content).hexdigest()[:12]}.so"
        files.ensure(path, content, mode=0o755)
        return path

    def mounts(self, slice_id: str) -> tuple[Mount, ...]:
        """Returns what a slice's containers must mount.

        The shim is preloaded by a file, since LD_PRELOAD would replace the user's own and be lost with the
        environment.
        """
        shim = self.install("libgpuslice")
        preload = shim.with_suffix(".preload")
        files.ensure(preload, f"{IN_CONTAINER}/{shim.name}\n".encode())
        return (
            Mount(str(shim), f"{IN_CONTAINER}/{shim.name}"),
            Mount(str(preload), "/etc/ld.so.preload"),
            Mount(str(self.directory(slice_id)), f"{SLICES_IN_CONTAINER}/{slice_id}"),
        )

    def save(self, record: Record) -> None:
        """Stores a slice's record and files. Its directory is never replaced: containers have it mounted."""
        files.ensure(self._record(record.slice.id, "json"), msgspec.json.encode(record), mode=0o600)
        if record.slice.shim:
            directory = self.directory(record.slice.id)
            _ensure_directory(directory, 0o755)
            files.ensure(directory / "gpu", f"{record.slice.gpu}\n".encode())

    def delete(self, slice_id: str) -> None:
        if self.directory(slice_id).exists():
            shutil.rmtree(self.directory(slice_id))
        for suffix in ("held", "damaged", "json"):
            self._record(slice_id, suffix).unlink(missing_ok=True)

    def records(self) -> Iterator[Record]:
        """Yields the stored records, and sets aside any that cannot be read.

        Its slice is served again once it is added again.
        """
        for path in sorted((self.root / "records").glob("*.json")):
            try:
                record = msgspec.json.decode(path.read_bytes(), type=Record)
                if record.format > FORMAT or record.slice.id != path.stem:
                    raise ValueError(f"it has format {record.format} and id {record.slice.id}")
            except (ValueError, msgspec.DecodeError) as error:
                log.error("%s cannot be used, and is set aside: %s", path, error)
                path.replace(path.with_suffix(".damaged"))
            else:
                yield record

    def save_held_memory(self, slice_id: str, held_memory: HeldMemory) -> None:
        """Stores what processes hold.

        Every allocation calls this, so it is one write in place, padded over what was there.
        """
        try:
            file = os.open(self._record(slice_id, "held"), os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(file, msgspec.json.encode(held_memory).ljust(os.fstat(file).st_size))
            finally:
                os.close(file)
        except OSError as error:
            # Processes that are running will say what they hold anyway.
            log.debug("cannot save what slice %s holds: %s", slice_id, error)

    def held_memory(self, slice_id: str) -> HeldMemory:
        try:
            return msgspec.json.decode(self._record(slice_id, "held").read_bytes(), type=HeldMemory)
        except (OSError, ValueError, msgspec.DecodeError):
            return HeldMemory()

    def has(self, slice_id: str) -> bool:
        return any(self._record(slice_id, suffix).exists() for suffix in ("json", "damaged"))

    def save_suspension(self, key: str, content: bytes | None) -> None:
        if content is None:
            self._record(key, "suspension").unlink(missing_ok=True)
        else:
            files.ensure(self._record(key, "suspension"), content, mode=0o600)

    def suspensions(self) -> list[tuple[str, bytes]]:
        return [(path.stem, path.read_bytes()) for path in sorted(self.root.glob("records/*.suspension"))]

    def save_round_trip(self, stamp: str) -> None:
        files.ensure(self.root / "records" / "round-trip", stamp.encode(), mode=0o600)

    def round_trip(self) -> str:
        try:
            return (self.root / "records" / "round-trip").read_text(errors="replace")
        except OSError:
            return ""

    def _record(self, slice_id: str, suffix: str) -> Path:
        return self.root / "records" / f"{slice_id}.{suffix}"


def open_lock(root: Path) -> IO[str]:
    """Makes the directory ready. Only the agent that has locked this file may use it."""
    try:
        if not root.is_dir():
            _ensure_directory(root, 0o755)
        if os.statvfs(root).f_flag & os.ST_NOEXEC:
            raise OSError(errno.EACCES, "it is mounted noexec, and the shim is loaded from it")
        # Others may reach a slice whose id they were given, but not list the ids.
        for name, mode in (("lib", 0o755), ("slices", 0o711), ("records", 0o700)):
            _ensure_directory(root / name, mode)
        return (root / "records" / "lock").open("w")
    except OSError as error:
        raise BadInput(f"cannot keep state in {root}: {error.strerror}; choose another --state-dir") from None


def _ensure_directory(path: Path, mode: int) -> None:
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(mode)
