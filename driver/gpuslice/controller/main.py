"""Runs one replica, which always serves the webhook, and allocates while it holds the Lease."""

import asyncio
import socket
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path

from gpuslice.api.chart import CONTROLLER
from gpuslice.api.names import CONVERT
from gpuslice.controller.leader import Leader
from gpuslice.controller.metrics import ReplicaMetrics
from gpuslice.controller.process import heap
from gpuslice.controller.process.term import in_term
from gpuslice.controller.process.watchdog import Watchdog
from gpuslice.controller.state.history import HistoryStore
from gpuslice.controller.usage.accountant import UsageConfig
from gpuslice.controller.usage.witness import Witness
from gpuslice.controller.webhook import server as webhook
from gpuslice.controller.webhook.certificate import Certificate
from gpuslice.controller.webhook.convert import Converter
from gpuslice.controller.webhook.gate import GateInjector
from gpuslice.controller.webhook.gpu_models import GpuModels
from gpuslice.controller.webhook.templates import TemplateReconciler
from gpuslice.controller.webhook.warnings import ClaimChecker
from gpuslice.kube.client import connect
from gpuslice.kube.clock import Clock
from gpuslice.kube.informer import Informer
from gpuslice.kube.kinds import CLASSES, NAMESPACES, TEMPLATES
from gpuslice.kube.lease import Election
from gpuslice.metrics.endpoint import Address
from gpuslice.scheduling.config import SchedulerConfig

LEASE = CONTROLLER
_WATCH_SECONDS = 30


@dataclass(frozen=True)
class Endpoint:
    """Says where the replica listens. With a `url` it runs beside the API server, not behind a Service."""

    port: int
    url: str | None
    metrics_port: int = 0


async def run(
    kubeconfig: Path | None, namespace: str, endpoint: Endpoint, config: SchedulerConfig, usage: UsageConfig
) -> None:
    async with connect(kubeconfig, watch_seconds=_WATCH_SECONDS) as client, client.apart() as elector:
        election, watchdog = Election(elector, namespace, LEASE, socket.gethostname()), Watchdog()
        certificate = Certificate(client, namespace, endpoint.url)
        metrics, witness = ReplicaMetrics(certificate), Witness(Clock().now)
        classes, templates = Informer(client, CLASSES), Informer(client, TEMPLATES)
        converting = Informer(client, NAMESPACES, labels=f"{CONVERT}=true")
        opted_out = Informer(client, NAMESPACES, labels=f"{CONVERT}=false")
        injector = GateInjector(classes.objects, templates.objects, config.drivers, converting.objects)
        labelled = ChainMap(converting.objects, opted_out.objects)
        checker, models = ClaimChecker(client, classes.objects, config.drivers, labelled), GpuModels(client)
        converter = Converter(converting.objects, models.known, injector)
        handlers = webhook.ReviewHandlers(injector, converter, checker)
        informers = (classes, templates, converting, opted_out, models.informer)

        def ready() -> bool:
            return certificate.loaded.is_set() and all(each.synced.is_set() for each in informers)

        async def lead(term: str) -> None:
            # A leader does everything through `own`, which holds its writes to its term.
            async with (
                in_term(client, namespace, term, election.leads) as own,
                asyncio.TaskGroup() as leading,
            ):
                history = HistoryStore(own, namespace)
                await history.load()
                leader = Leader(own, term, namespace, config, history.predictor, Clock(), usage, witness.seen)
                leading.create_task(witness.rest(leader.informers.claims.synced))
                leading.create_task(history.run())
                leading.create_task(watchdog.watch(leader.scheduler.pulse))
                leading.create_task(TemplateReconciler(own, templates.objects).run())
                with metrics.leading(leader):
                    await leader.run()

        host = "127.0.0.1" if endpoint.url else None
        async with (
            webhook.serve(
                handlers, ready, host, endpoint.port, certificate.tls, liveness_error=watchdog.error
            ),
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(certificate.run())
            tasks.create_task(metrics.serve(client, Address(host, endpoint.metrics_port), witness))
            tasks.create_task(witness.run(client))
            for informer in informers:
                tasks.create_task(informer.run())
            tasks.create_task(checker.run())
            tasks.create_task(heap.keep_trimmed())
            tasks.create_task(election.run(lead))
