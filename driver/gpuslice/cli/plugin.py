"""Defines the command `gpuslice plugin`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli import daemon_options

app = typer.Typer()


@app.command("plugin", rich_help_panel="Run by the chart")
def plugin(
    node_name: Annotated[str, typer.Option(help="The name of this Node.")],
    kubelet_dir: Annotated[
        Path, typer.Option(help="The directory that kubelet has as its --root-dir.")
    ] = Path("/var/lib/kubelet"),
    cdi_dir: Annotated[
        Path, typer.Option(help="The directory from which the container runtime reads CDI specs.")
    ] = Path("/var/run/cdi"),
    driver_root: Annotated[
        Path, typer.Option(help="The root under which NVIDIA's driver is installed on the host.")
    ] = Path("/"),
    host_root: Annotated[
        Path, typer.Option(help="The directory in which this process sees the host's root.")
    ] = Path("/"),
    mock_state: Annotated[
        Path | None,
        typer.Option(help="Offer the agent's mock GPUs from this directory, instead of real ones."),
    ] = None,
    evict_escaped: Annotated[
        bool,
        typer.Option("--evict-escaped", help="Evict pods that bypass the shim or exceed their slice."),
    ] = False,
    evict_unclaimed: Annotated[
        bool, typer.Option("--evict-unclaimed", help="Evict pods that use a GPU without a claim to it.")
    ] = False,
    allow_unclaimed_gpus: Annotated[
        bool,
        typer.Option(
            "--allow-unclaimed-gpus",
            help="Offer GPUs even if the container runtime gives them to containers that have no claim.",
        ),
    ] = False,
    selinux_context: Annotated[
        str | None,
        typer.Option(
            metavar="CONTEXT",
            help="The SELinux label for the files of slices. If it is empty, they keep their labels.",
            show_default="the type container_file_t",
        ),
    ] = None,
    recovery_time: Annotated[
        str,
        typer.Option(
            metavar="DURATION",
            help="Return an unhealthy GPU to service once it has had no fault for this long.",
        ),
    ] = "10s",
    ignore_xid: Annotated[
        list[int] | None,
        typer.Option(
            metavar="XID", min=0, help="Keep a GPU in service after this Xid error. Repeat it for each Xid."
        ),
    ] = None,
    pod_uid: Annotated[str, typer.Option(hidden=True)] = "",
    probe_port: Annotated[int, typer.Option(hidden=True, min=0, max=65535)] = 0,
    join_by_label: Annotated[bool, typer.Option("--join-by-label", hidden=True)] = False,
    namespace: Annotated[str, typer.Option(hidden=True)] = "",
    alive_file: Annotated[Path | None, typer.Option(hidden=True)] = None,
    kubeconfig: Annotated[
        Path | None, typer.Option(help="The kubeconfig to use. The default is the pod's service account.")
    ] = None,
    metrics_port: daemon_options.MetricsPort = 0,
    log_format: daemon_options.LogFormat = daemon_options.Format.TEXT,
    log_level: daemon_options.LogLevel = daemon_options.Level.INFO,
) -> None:
    """Run the node plugin, which offers this node's GPUs to Kubernetes and prepares claims for kubelet."""
    from gpuslice.agent.control import Violation
    from gpuslice.cli.daemon import collecting_garbage, run_daemon
    from gpuslice.cli.options import seconds
    from gpuslice.metrics.endpoint import Address
    from gpuslice.plugin.health.monitor import HealthSettings
    from gpuslice.plugin.host.selinux import CONTAINER_FILE
    from gpuslice.plugin.main import run
    from gpuslice.plugin.settings import Settings

    evict = {
        Violation.BYPASSED: evict_escaped,
        Violation.EXCESS: evict_escaped,
        Violation.UNCLAIMED: evict_unclaimed,
    }
    settings = Settings(
        node_name=node_name,
        kubelet_directory=kubelet_dir.absolute(),
        cdi_directory=cdi_dir.absolute(),
        mock_state=mock_state and mock_state.absolute(),
        kubeconfig=kubeconfig,
        host_root=host_root.absolute(),
        driver_root=driver_root,
        evict=frozenset(violation for violation, asked in evict.items() if asked),
        allow_unclaimed=allow_unclaimed_gpus,
        selinux_context=CONTAINER_FILE if selinux_context is None else selinux_context,
        health=HealthSettings(
            recovery=seconds("--recovery-time", recovery_time), ignored_xids=frozenset(ignore_xid or ())
        ),
        pod_uid=pod_uid,
        probe_port=probe_port,
        metrics=Address(port=metrics_port),
        join_by_label=join_by_label,
        namespace=namespace,
        alive_file=alive_file,
    )
    run_daemon(collecting_garbage(run(settings)), log_format, log_level)
