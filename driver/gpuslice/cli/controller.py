"""Defines the command `gpuslice controller`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.api.chart import DEFAULT_NAMESPACE
from gpuslice.api.errors import BadInput
from gpuslice.api.names import DRIVER
from gpuslice.cli import daemon_options, options
from gpuslice.scheduling.config import ORDERINGS, SchedulerConfig
from gpuslice.scheduling.placement.policies import DEFAULT_POLICY, POLICIES

if TYPE_CHECKING:
    from gpuslice.api.usage import Price

app = typer.Typer()

_RULES = SchedulerConfig()


@app.command("controller", rich_help_panel="Run by the chart")
def controller(
    namespace: Annotated[
        str, typer.Option(help="The namespace in which the chart is installed.")
    ] = DEFAULT_NAMESPACE,
    placement: Annotated[
        str, typer.Option(help=f"The policy that chooses a GPU: {', '.join(POLICIES)}.")
    ] = DEFAULT_POLICY,
    ordering: Annotated[
        str, typer.Option(help=f"The policy that orders a queue's workloads: {', '.join(ORDERINGS)}.")
    ] = _RULES.ordering,
    small_job_gpus: Annotated[
        float, typer.Option(min=0, help="Under multi-queue, a workload of up to this many GPUs is small.")
    ] = _RULES.small_job_gpus,
    topology_label: Annotated[
        list[str] | None,
        typer.Option(help="The node label of a topology level. Repeat it for each level, the widest first."),
    ] = None,
    gang_timeout: Annotated[
        str, typer.Option(help="Evict a gang that stays only partly bound for this long.")
    ] = f"{_RULES.gang_timeout:g}s",
    min_run_time: Annotated[
        str,
        typer.Option(help="Let a workload run this long before the GPUs that it borrows can be reclaimed."),
    ] = f"{_RULES.min_run_time:g}s",
    budget_deadline: Annotated[
        str,
        typer.Option(
            help="Delete a pod once a PodDisruptionBudget has delayed its eviction for this long, or never."
        ),
    ] = f"{_RULES.budget_deadline:g}s",
    max_grace_period: Annotated[
        str,
        typer.Option(help="Cut the grace period of an evicted borrower to this length, or never."),
    ] = f"{_RULES.max_grace_period:g}s",
    fair_sharing: Annotated[
        bool, typer.Option(help="Evict a borrower for a queue that borrows less for its weight.")
    ] = _RULES.fair_sharing,
    half_life: Annotated[
        str,
        typer.Option(help="Let what a queue has borrowed count half after this long. 0s ignores the past."),
    ] = f"{_RULES.half_life / 86_400:g}d",
    consolidation: Annotated[
        bool, typer.Option(help="Move movable pods for a workload that would then fit.")
    ] = _RULES.consolidation,
    exit_timeout: Annotated[
        str,
        typer.Option(help="Wait this long past an evicted pod's grace period before looking for other room."),
    ] = f"{_RULES.exit_timeout:g}s",
    other_driver: Annotated[
        list[str] | None,
        typer.Option(help="Also allocate this DRA driver's claims. Repeat it for each driver."),
    ] = None,
    usage_interval: Annotated[
        str, typer.Option(help="Ask the plugins what is in use, and save the figures, this often.")
    ] = "30s",
    price: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL=PRICE", help="The price of a GPU hour. Repeat it for each model, or default."
        ),
    ] = None,
    kubeconfig: Annotated[
        Path | None, typer.Option(help="The kubeconfig to use. The default is the pod's service account.")
    ] = None,
    webhook_port: Annotated[
        int, typer.Option(min=1, max=65535, help="Serve the webhook and the probes on this port.")
    ] = 9443,
    # For the rootless sandbox, whose API server is on the same machine.
    webhook_url: Annotated[str | None, typer.Option(hidden=True)] = None,
    metrics_port: daemon_options.MetricsPort = 0,
    log_format: daemon_options.LogFormat = daemon_options.Format.TEXT,
    log_level: daemon_options.LogLevel = daemon_options.Level.INFO,
) -> None:
    """Run the controller, which decides which GPU each pod gets.

    It gives each GPU pod a scheduling gate, allocates the pod's claims, and then removes the gate.
    """
    from gpuslice.api.topology import read_levels
    from gpuslice.cli.daemon import run_daemon
    from gpuslice.controller.main import Endpoint, run
    from gpuslice.controller.usage.accountant import UsageConfig

    if placement not in POLICIES:
        raise BadInput(f"there is no placement policy {placement!r}: choose one of {', '.join(POLICIES)}")
    if ordering not in ORDERINGS:
        raise BadInput(f"there is no ordering policy {ordering!r}: choose one of {', '.join(ORDERINGS)}")
    rules = SchedulerConfig(
        placement=placement,
        drivers=frozenset([DRIVER, *(other_driver or ())]),
        ordering=ordering,
        small_job_gpus=small_job_gpus,
        topology_labels=read_levels(topology_label or ()),
        gang_timeout=options.seconds("--gang-timeout", gang_timeout),
        min_run_time=options.seconds("--min-run-time", min_run_time),
        budget_deadline=_seconds_or_never("--budget-deadline", budget_deadline),
        max_grace_period=_seconds_or_never("--max-grace-period", max_grace_period),
        fair_sharing=fair_sharing,
        half_life=options.seconds("--half-life", half_life),
        consolidation=consolidation,
        exit_timeout=options.seconds("--exit-timeout", exit_timeout),
    )
    usage = UsageConfig(options.seconds("--usage-interval", usage_interval), tuple(map(_price, price or ())))
    if not 1 <= usage.interval <= 30:
        raise BadInput(f"--usage-interval is {usage_interval}: give one from 1s to 30s")
    run_daemon(
        run(kubeconfig, namespace, Endpoint(webhook_port, webhook_url, metrics_port), rules, usage),
        log_format,
        log_level,
    )


def _seconds_or_never(flag: str, text: str) -> float | None:
    return None if text == "never" else options.seconds(flag, text)


def _price(text: str) -> "Price":
    from gpuslice.api.usage import Price

    model, _, amount = text.partition("=")
    with suppress(ValueError):
        if model and 0 <= float(amount) <= 1e9:
            return Price(model="" if model == "default" else model, per_gpu_hour=float(amount))
    raise BadInput(f"--price {text[:80]!r} is not a model and its price: write one such as H100=4.2")
