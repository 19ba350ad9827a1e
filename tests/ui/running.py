"""Runs `gpuslice ui` as a user does."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path


@contextmanager
def ui(kubeconfig, *words):
    """Yields the address that it prints. Ctrl-C must then end it, with nothing but its one note."""
    command = [Path(sys.executable).parent / "gpuslice", "ui", f"--kubeconfig={kubeconfig}", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell that runs the tests in the background has them ignore Ctrl-C, and their children would too.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, **pipes, preexec_fn=heed) as process:
        try:
            address = process.stdout.readline().strip()
            assert address, process.stderr.read()
            yield address
        finally:
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=30)[1]
            print(said)
    assert (process.returncode, said.strip().count("\n")) == (130, 0)


@contextmanager
def dead_cluster(folder, *, silent=False):
    """Yields a kubeconfig whose server is a port of our own, which refuses connections or never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if silent:
            held.listen()
        config = {
            "current-context": "dead",
            "clusters": [
                {"name": "dead", "cluster": {"server": f"https://127.0.0.1:{held.getsockname()[1]}"}}
            ],
            "users": [{"name": "dead", "user": {"token": "none"}}],
            "contexts": [{"name": "dead", "context": {"cluster": "dead", "user": "dead"}}],
        }
        (path := folder / "dead-kubeconfig").write_text(json.dumps(config))
        yield path
