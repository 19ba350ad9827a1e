"""Brings a whole sandbox up, and takes it down."""

import importlib.util
import os
import platform
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.gpu import mock_spec
from gpuslice.sandbox import cgroups, chart, containerd, image, programs
from gpuslice.sandbox.processes import tail, wait_for
from gpuslice.sandbox.programs import Unavailable
from gpuslice.sandbox.state import Plan, State

Step = Callable[[str], AbstractContextManager[object]]
"""A context manager that shows the user what its block is doing."""

_START_TIMEOUT = 600


@dataclass(frozen=True)
class Shape:
    nodes: int = 2
    hollow_nodes: int = 0
    gpus: str = "2xA100,2xL4"
    kubernetes: str = programs.KUBERNETES_VERSION
    containerd: str | None = None
    """The version of containerd, `2` or `1.7`. By default it is the first that this machine can run."""
    settings: tuple[str, ...] = ()
    """The chart's values, each as helm's --set takes it."""
    image: Path | None = None
    """An archive of an image to run, in place of one assembled from this machine."""
    node_memory: int | None = None
    """The bytes that each kubelet is told its node has. A real GPU node has more memory than its GPUs do."""


def why_no_real_nodes() -> str | None:
    """Returns why this user cannot run real nodes on this machine, or None if they can."""
    try:
        _check_real_nodes()
        containerd.find()
    except Unavailable as reason:
        return str(reason)
    return None


def _check_real_nodes() -> None:
    if platform.system() != "Linux":
        raise Unavailable("real nodes need Linux.")
    if os.geteuid() != 0:
        raise Unavailable("real nodes need root.")
    if not all(importlib.util.find_spec(name) for name in ("pyroute2", "packaging")):
        raise Unavailable("real nodes need gpuslice to be installed with its `sandbox` extra.")
    if missing := [name for name in ("unshare", "mount", "umount", "ldd") if not shutil.which(name)]:
        raise Unavailable(f"real nodes need {' and '.join(missing)}, from util-linux and glibc.")
    trial = ["unshare", "--net", "--mount", "--pid", "--cgroup", "--fork", "--mount-proc", "true"]
    if subprocess.run(trial, capture_output=True, check=False).returncode:
        raise Unavailable("real nodes need to make namespaces. In a container, make it a privileged one.")
    cgroups.parents()


@contextmanager
def running(
    directory: Path, shape: Shape, step: Step = nullcontext, *, keep: bool = False
) -> Iterator[State]:
    """Yields when the sandbox is ready, with gpuslice installed, and takes it down when the block ends.

    With `keep` it stays up, if the block raises nothing. Until then it goes down even if we are killed.
    """
    state = State(directory.resolve())
    plan = _plan(shape)
    with _reserved(state, plan) as lock:
        try:
            _populate(state, plan)
            supervisor = _start_supervisor(state, plan, lock)
        except BaseException:
            state.erase()
            raise
    assert supervisor.stdin
    try:
        _wait_until_ready(state, plan, supervisor, step, shape.image)
        yield state
        if keep:
            os.write(supervisor.stdin.fileno(), b"k")
    except BaseException:
        keep = False
        raise
    finally:
        supervisor.stdin.close()
        if not keep:
            with step("Taking the sandbox down"):
                supervisor.wait()
                down(state.directory)


def down(directory: Path) -> bool:
    """Removes the sandbox completely, and returns whether there was one, running or not."""
    state = State(directory.resolve())

    def erase_if_ended() -> bool:
        with suppress(FileNotFoundError), state.lock() as lock:
            if lock is None:
                state.wanted.unlink(missing_ok=True)
                return False
            if state.plan_file.exists():
                state.erase()
        return True

    try:
        if not state.plan_file.exists():
            return False
        _check_owner(state)
        state.read()
        wait_for(erase_if_ended, f"the sandbox in {directory} to end; see {state.log}")
    except OSError as error:
        raise GpusliceError(f"cannot remove {error.filename}: {error.strerror}") from error
    return True


def _plan(shape: Shape) -> Plan:
    """Refuses what is wrong, and fetches what is needed, before anything is made."""
    mock_spec.parse(shape.gpus)
    containerd.check_version(shape.containerd)
    if not shape.nodes + shape.hollow_nodes:
        raise BadInput("a sandbox needs a node: raise --nodes or --hollow-nodes")
    if shape.image:
        if not shape.nodes:
            raise BadInput("--image needs a node that runs containers: run as root, or raise --nodes")
        image.check_archive(shape.image)
    folders = {"kubernetes": programs.kubernetes(shape.kubernetes)}
    chart.check_settings(folders["kubernetes"] / "helm", shape.kubernetes, shape.settings)
    if shape.nodes:
        _check_real_nodes()
        folders |= {"runtime": programs.runtime(), "containerd": containerd.find(shape.containerd)}
    return Plan(
        format="gpuslice-sandbox-1",
        id=secrets.token_hex(4),
        kubernetes=shape.kubernetes,
        gpus=shape.gpus,
        nodes=shape.nodes,
        hollow_nodes=shape.hollow_nodes,
        settings=shape.settings,
        node_memory=shape.node_memory,
        programs={name: str(folder) for name, folder in folders.items()},
        cgroup_parents=cgroups.parents() if shape.nodes else (),
    )


@contextmanager
def _reserved(state: State, plan: Plan) -> Iterator[int]:
    """Takes the folder for `plan`, and yields its lock. A sandbox that died there is cleared away."""
    try:
        if not state.directory.exists():
            state.directory.mkdir(parents=True, exist_ok=True)
            state.directory.chmod(0o755)
        _check_owner(state)
    except OSError as error:
        raise BadInput(
            f"cannot use {state.directory}: {error.strerror}. Name another with --state-dir."
        ) from error
    with state.lock() as lock:
        if lock is None:
            raise GpusliceError(
                f"a sandbox is already running in {state.directory}. "
                "End it with `gpuslice sandbox down`, or give this one another --state-dir."
            )
        if state.plan_file.exists():
            state.clear()
        if any(state.directory.iterdir()):
            raise BadInput(f"{state.directory} holds other files. Give --state-dir a new or empty folder.")
        state.plan_file.write_bytes(msgspec.json.encode(plan))
        yield lock


def _check_owner(state: State) -> None:
    """Refuses a folder of another user, because what it names is run and removed with our rights."""
    if not state.directory.is_dir():
        raise BadInput(f"{state.directory} is not a folder. Name another with --state-dir.")
    status = state.directory.stat()
    if status.st_uid != os.geteuid():
        raise BadInput(f"{state.directory} belongs to another user. Run as that user, or name a new folder.")


def _populate(state: State, plan: Plan) -> None:
    state.private.mkdir(mode=0o700)
    state.wanted.touch()
    state.cluster.programs.mkdir()
    state.cluster.programs.chmod(0o755)
    for name in ("kubectl", "helm"):  # Root's cache is closed to whoever ran sudo.
        source, copy = Path(plan.programs["kubernetes"], name), state.cluster.programs / name
        try:
            copy.hardlink_to(source)
        except OSError:
            shutil.copy(source, copy)


def _start_supervisor(state: State, plan: Plan, lock: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "gpuslice.sandbox.supervisor", str(state.directory), str(lock)]
    with state.log.open("ab") as log:
        return subprocess.Popen(
            [*cgroups.launcher(plan.cgroup_parents), *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd="/",
            pass_fds=(lock,),
            start_new_session=True,
            umask=0o022,
        )


def _wait_until_ready(
    state: State, plan: Plan, supervisor: subprocess.Popen[bytes], step: Step, built: Path | None
) -> None:
    def wait(condition: Callable[[], object], what: str) -> None:
        def checked() -> object:
            if supervisor.poll() is not None:
                raise GpusliceError(f"the sandbox ended while waiting for {what}:\n{tail(state.log, 30)}")
            return condition()

        wait_for(checked, what, _START_TIMEOUT)

    cluster = state.cluster
    if plan.nodes:
        with step("Packing gpuslice into an image"):
            image.write_archive(state.image, built)
    with step(f"Starting Kubernetes {plan.kubernetes}"):
        wait(cluster.kubeconfig.exists, "the control plane")
    if os.geteuid() == 0 and os.environ.get("SUDO_UID", "").isdecimal():
        os.chown(cluster.kubeconfig, int(os.environ["SUDO_UID"]), -1)
    runtime = containerd.version_of(Path(plan.programs["containerd"])) if plan.nodes else ""
    kinds = {f"with kubelet and containerd {runtime}": plan.nodes, "hollow": plan.hollow_nodes}
    with step("Starting nodes: " + ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count)):
        wait(state.started.exists, "the nodes")
    if plan.nodes:
        with step("Installing the Helm chart"):
            chart.install(cluster, plan.gpus, plan.settings)
            chart.wait_until_serving(cluster, plan.node_names)
