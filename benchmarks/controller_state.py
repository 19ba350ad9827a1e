"""The controller's memory, and the cost of pods that cannot fit, on a large cluster fed in process.

Objects go in as JSON through the informers' own decoding and callbacks. Each figure has a process to itself.
"""

import asyncio
import json
import resource
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context
from typing import Any, cast

import msgspec

from benchmarks.report import Report
from gpuslice.api.decode import decode
from gpuslice.api.names import CLAIM_FINALIZER, DRIVER, GATE
from gpuslice.api.receipt import VERSION, ChargedDevice, Receipt, with_receipt
from gpuslice.api.resource import Allocation, only_node
from gpuslice.controller.leader import Leader
from gpuslice.kube import kinds
from gpuslice.kube.clock import Clock
from gpuslice.plugin.devices.inventory import resource_slice
from gpuslice.sandbox.hollow import as_discovered
from gpuslice.scheduling.cluster.resources import UNIT
from gpuslice.scheduling.config import SchedulerConfig
from gpuslice.scheduling.prediction.predictor import Predictor

NODES, CLAIMS, WAITING, UPDATES = 5000, 50_000, 2000, 10_000
Plain = dict[str, Any]
_versions = count(1)


def measure(report: Report) -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        plain = fresh.submit(_as_dicts).result()
        memory, one_round, idle, freed = fresh.submit(_as_controller).result()
    report.add(
        f"Peak memory, {NODES} nodes and {CLAIMS} claims with their pods",
        f"{memory} MiB",
        f"as parsed JSON {plain} MiB",
        "700 MiB",
        memory <= 700,
    )
    report.add(
        f"Decisions on {WAITING} pods that cannot fit, over {UPDATES} irrelevant updates",
        str(idle),
        f"taking them all in takes {one_round:.1f} s",
        "0",
        idle == 0,
    )
    report.add("Decisions on them when one slice is freed", str(freed))


def _as_dicts() -> int:
    kept = [json.loads(msgspec.json.encode(plain)) for _, plain in _cluster()]
    assert kept
    return _peak_mib()


def _as_controller() -> tuple[int, float, int, int]:
    return asyncio.run(_feed_controller())


async def _feed_controller() -> tuple[int, float, int, int]:
    leader = Leader(cast(Any, None), "term", "gpuslice-system", SchedulerConfig(), Predictor(), Clock())
    view = leader.informers
    informers: dict[kinds.Kind[Any], Any] = {
        kinds.CLASSES: view.classes,
        kinds.NODES: view.nodes,
        kinds.SLICES: view.slices,
        kinds.CLAIMS: view.claims,
        kinds.PODS: view.pods,
    }

    def feed(kind: kinds.Kind[Any], plain: Plain) -> None:
        informers[kind].observe(decode(msgspec.json.encode(plain), kind.struct))

    def searches() -> int:
        samples = (sample for metric in leader.guard.durations.collect() for sample in metric.samples)
        return round(
            sum(s.value for s in samples if s.name.endswith("_count") and s.labels["step"] == "place")
        )

    def throttled() -> bool:
        return any(leader.guard.throttled_until([state.pod]) for state in leader.pods.states.values())

    async def decisions() -> int:
        before = searches()
        await leader.scheduler.run_until_idle()
        while throttled():  # Its pods' decisions are only put off, and must be counted.
            await asyncio.sleep(0.1)
        await leader.scheduler.run_until_idle()
        return searches() - before

    for kind, plain in _cluster():
        feed(kind, plain)
    await decisions()
    for number in range(CLAIMS, CLAIMS + WAITING):  # Whole GPUs, of which none is free.
        feed(kinds.CLAIMS, _claim(number, allocated=False))
        feed(kinds.PODS, _pod(number, running=False))
    started = time.process_time()
    await decisions()
    assert len(leader.queue) == WAITING
    one_round = time.process_time() - started

    idle = 0
    for number in range(UPDATES // 2):  # Node heartbeats, and status updates of running pods.
        feed(kinds.NODES, _node(number % NODES))
        feed(kinds.PODS, _pod(number, running=True))
        if number % 500 == 0:
            idle += await decisions()
    idle += await decisions()
    feed(kinds.CLAIMS, _claim(0, allocated=False))
    return _peak_mib(), one_round, idle, await decisions()


def _cluster() -> Iterator[tuple[kinds.Kind[Any], Plain]]:
    selector = {"cel": {"expression": f'device.driver == "{DRIVER}"'}}
    yield kinds.CLASSES, {"metadata": _metadata(DRIVER), "spec": {"selectors": [selector]}}
    for number in range(NODES):
        name = f"node-{number}"
        yield kinds.NODES, _node(number)
        yield (
            kinds.SLICES,
            {"metadata": _metadata(name), "spec": resource_slice(name, as_discovered("8xA100", name)).spec},
        )
    for number in range(CLAIMS):
        yield kinds.CLAIMS, _claim(number, allocated=True)
        yield kinds.PODS, _pod(number, running=True)


def _uid(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def _metadata(name: str, **fields: object) -> Plain:
    stamps = {"resourceVersion": str(next(_versions)), "creationTimestamp": "2026-01-01T00:00:00Z"}
    return {"name": name, "uid": _uid(name), **stamps, **fields}


def _node(number: int) -> Plain:
    name = f"node-{number}"
    labels = {
        "kubernetes.io/hostname": name,
        **{f"example.com/label-{n}": str(number % (n + 1)) for n in range(20)},
    }
    allocatable = {"cpu": "96", "memory": "768Gi", "pods": "110"}
    return {"metadata": _metadata(name, labels=labels), "status": {"allocatable": allocatable}}


def _claim(number: int, *, allocated: bool) -> Plain:
    node, pod = f"node-{number % NODES}", f"pod-{number}"
    amounts = {"memory": "32Gi", "compute": "50"} if number < CLAIMS else {}
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER, "capacity": {"requests": amounts}}}
    result = {"request": "gpu", "driver": DRIVER, "pool": node, "device": f"gpu-{number // NODES % 8}"}
    result |= {"shareID": _uid(f"share-{number}"), "consumedCapacity": amounts}
    receipt = Receipt(
        version=VERSION, devices=(ChargedDevice(result["device"], "NVIDIA A100-SXM4-80GB", UNIT, 80 << 30),)
    )
    devices = {"results": [result], "config": with_receipt(Allocation(), receipt).devices.config}
    status = {
        "allocation": {"devices": devices, "nodeSelector": only_node(node)},
        "reservedFor": [{"resource": "pods", "name": pod, "uid": _uid(pod)}],
    }
    metadata = _metadata(
        f"claim-{number}",
        namespace=f"team-{number % 50}",
        finalizers=[CLAIM_FINALIZER],
        annotations={"resource.kubernetes.io/pod-claim-name": "gpu"},
        ownerReferences=[{"kind": "Pod", "name": pod, "uid": _uid(pod), "controller": True}],
    )
    return {
        "metadata": metadata,
        "spec": {"devices": {"requests": [request]}},
        "status": status if allocated else {},
    }


def _pod(number: int, *, running: bool) -> Plain:
    job, resources = f"job-{number % 50}", {"requests": {"cpu": "4", "memory": "16Gi"}}
    metadata = _metadata(
        f"pod-{number}",
        namespace=f"team-{number % 50}",
        labels={"app": job, "job-name": job, "controller-uid": _uid(job)},
        ownerReferences=[{"kind": "Job", "name": job, "uid": _uid(job), "controller": True}],
    )
    tolerated = [f"node.kubernetes.io/{state}" for state in ("not-ready", "unreachable")]
    spec = {
        "containers": [{"name": "main", "image": "trainer:1", "resources": resources}],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}],
        "tolerations": [{"key": key, "operator": "Exists", "effect": "NoExecute"} for key in tolerated],
        "volumes": [{"name": f"kube-api-access-{number}"}],
        **({"nodeName": f"node-{number % NODES}"} if running else {"schedulingGates": [{"name": GATE}]}),
    }
    status: Plain = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": f"claim-{number}"}]}
    if running:
        conditions = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
        since = "2026-01-01T00:00:00Z"
        status |= {
            "phase": "Running",
            "conditions": [
                {"type": each, "status": "True", "lastTransitionTime": since} for each in conditions
            ],
            "containerStatuses": [{"name": "main", "resources": resources}],
        }
    return {"metadata": metadata, "spec": spec, "status": status}


def _peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
