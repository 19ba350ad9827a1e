"""Installs gpuslice's own Helm chart, with or without nodes that can run its pods."""

import json
import ssl
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from gpuslice.sandbox.cluster import Cluster, Manifest
from gpuslice.sandbox.control_plane import ControlPlane, answers
from gpuslice.sandbox.processes import Processes, free_port

RELEASE = "gpuslice"
NAMESPACE = "gpuslice-system"
CONTROLLER = "gpuslice-controller"


def chart_directory() -> Path:
    """A wheel has the chart beside this file; a checkout has it under deploy/."""
    here = Path(__file__).parent
    return here / "chart" if (here / "chart").is_dir() else here.parents[2] / "deploy" / "helm" / "gpuslice"


def install(cluster: Cluster, values: Manifest) -> None:
    """As an administrator would. Does not wait for the pods."""
    cluster.helm("upgrade", "--install", "--create-namespace", *_release(values))


def install_without_pods(cluster: Cluster, values: Manifest | None = None) -> None:
    """The chart's accounts, rules, webhook, fence and class, for a cluster whose nodes run nothing."""
    objects = filter(
        None, yaml.safe_load_all(cluster.helm("template", "--validate", *_release(values or {})))
    )
    cluster.create_namespace(NAMESPACE)
    kept = [each for each in objects if each["kind"] not in ("Deployment", "DaemonSet", "Job", "Pod")]
    cluster.apply(*kept, namespace=NAMESPACE)


@contextmanager
def local_controller(
    plane: ControlPlane, *, values: Manifest | None = None, flags: Sequence[str] = ()
) -> Iterator[Processes]:
    """Installs the chart without its pods, and runs the controller here, under its own service account.

    Yields when it is ready, with its process named `CONTROLLER`. The chart's objects stay afterwards,
    so entering again is a restart.
    """
    install_without_pods(plane, values)
    port = free_port()
    url = f"https://127.0.0.1:{port}"
    command: list[str | Path] = [sys.executable, "-m", "gpuslice", "controller"]
    command += ["--kubeconfig", plane.kubeconfig_for(NAMESPACE, CONTROLLER), "--namespace", NAMESPACE]
    command += ["--webhook-port", str(port), "--webhook-url", url, *flags]
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It makes its own certificate; we send nothing.
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    with Processes(plane.directory / "logs") as processes:
        processes.start(CONTROLLER, command, grace=5)
        processes.wait_for(lambda: answers(f"{url}/readyz", unverified), "the controller")
        yield processes


def _release(values: Manifest) -> list[str | Path]:
    settings = [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]
    return [RELEASE, chart_directory(), "--namespace", NAMESPACE, *settings]
