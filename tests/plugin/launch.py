"""Runs the plugin with the `Settings` given as JSON, and lets a test choose the step at which it dies.

While the file `fuse` in its directory holds N, it dies right after the Nth write, to disk or to the agent,
of the next call from kubelet or the next grant. With -N, it dies in the middle of a write: at the Nth fsync.
"""

import os
import signal
import sys
from contextvars import ContextVar
from pathlib import Path

import msgspec

from gpuslice.agent import control
from gpuslice.cli.daemon import run_daemon
from gpuslice.plugin import main
from gpuslice.plugin.claims.state import DeviceState
from gpuslice.plugin.claims.store import Store
from gpuslice.plugin.settings import Settings

steps_left = ContextVar("steps_left", default=0)
syncs_left = 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lighting(call, fuse):
    async def wrapper(*arguments):
        if fuse.exists():
            global syncs_left
            steps_left.set(int(fuse.read_text()))
            syncs_left = -steps_left.get()
            fuse.unlink()
        return await call(*arguments)

    return wrapper


def burning(call):
    async def wrapper(*arguments):
        result = await call(*arguments)
        if steps_left.get() == 1:
            die()
        steps_left.set(steps_left.get() - 1)
        return result

    return wrapper


def tearing(fsync):
    def wrapper(descriptor):
        global syncs_left
        if (syncs_left := syncs_left - 1) == 0:
            die()
        fsync(descriptor)

    return wrapper


if __name__ == "__main__":
    settings = msgspec.json.decode(sys.argv[1], type=Settings, dec_hook=lambda _, text: Path(text))
    for name in ("prepare", "unprepare", "resize", "suspend", "resume"):
        setattr(DeviceState, name, lighting(getattr(DeviceState, name), settings.directory / "fuse"))
    for name in ("save", "write_spec", "remove_spec"):
        setattr(Store, name, burning(getattr(Store, name)))
    for name in ("add_slice", "remove_slice", "suspend", "resume"):
        setattr(control, name, burning(getattr(control, name)))
    os.fsync = tearing(os.fsync)
    run_daemon(main.run(settings))
