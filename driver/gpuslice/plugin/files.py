"""Writes files that a crash cannot leave half done, and that never change under a reader."""

import hashlib
import os
from pathlib import Path


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    """After a crash or a power cut, `path` holds all of `data` or all of what it held before.

    A directory has one draft, so that crashes leave no more than one behind: write to it from one thread.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Container runtimes read every *.json in a CDI directory, so the draft ends otherwise.
    draft = path.with_name(".gpuslice.draft")
    try:
        with draft.open("wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def ensure(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Writes only if need be: every write to a CDI directory makes the runtime read all of it again."""
    try:
        if path.read_bytes() == data:
            return
    except FileNotFoundError:
        pass
    write_atomically(path, data, mode)


def install(program: Path, directory: Path) -> Path:
    """Copies a program or library from our image to the host, under a name that follows from its content.

    So an upgrade adds a file, and leaves alone the one that running containers have mapped.
    """
    data = program.read_bytes()
    copy = directory / hashlib.sha256(data).hexdigest()[:16] / program.name
    ensure(copy, data, 0o755)
    return copy
