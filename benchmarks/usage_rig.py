"""A large cluster for the usage benchmark: its pods, and a plugin on loopback for each node."""

import asyncio
import random
import resource
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing import get_context
from multiprocessing.synchronize import Event
from typing import Any

import msgspec

from gpuslice.accounting.pages import HOUR, Figures, Page, Rows, Series
from gpuslice.api.names import DRIVER
from gpuslice.api.receipt import VERSION, ChargedDevice, Receipt, with_receipt
from gpuslice.api.resource import Allocation, only_node
from gpuslice.api.usage import NodeUsage, SliceTotals, SliceUsage, Usage, slice_id_of
from gpuslice.scheduling.cluster.resources import UNIT

NODES, SLICES, NAMESPACES, QUEUES = 5000, 50_000, 500, 100
PODS_AN_HOUR = 1_000_000 // (30 * 24)
PODS_IN_A_WORKLOAD = 4
MODELS = ("NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA L4")
Plain = dict[str, Any]
_versions = count(1)


@dataclass(frozen=True)
class Slice:
    """Every four pods make a Job, whose name and run id are as random as people's tools make them."""

    number: int

    def _dice(self) -> random.Random:
        return random.Random(self.number // PODS_IN_A_WORKLOAD)

    @property
    def node(self) -> str:
        return f"node-{self.number % NODES}"

    @property
    def device(self) -> str:
        return f"gpu-{self.number // NODES % 8}"

    def uid(self, of: str) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{of}-{self.number}"))

    def facts(self) -> tuple[Series, int]:
        """Returns its series, and its compute."""
        dice = self._dice()
        team = int(NAMESPACES * dice.random() ** 2)  # A few teams are much larger than the rest.
        kind = dice.choice(("train", "tune", "eval", "serve"))
        labels = f"app={kind},cost-center=cc-{team % 40},run={dice.getrandbits(32):x},team=team-{team}"
        workload = f"job/{kind}-{dice.getrandbits(40):x}"
        series = Series(f"queue-{team % QUEUES}", f"team-{team}", workload, dice.choice(MODELS), labels)
        return series, dice.choice((10, 25, 40, 50))

    def claim_and_pod(self) -> tuple[Plain, Plain]:
        series, compute = self.facts()
        result = {"request": "gpu", "driver": DRIVER, "pool": self.node, "device": self.device}
        amounts = {"memory": "8Gi", "compute": str(compute)}
        receipt = Receipt(
            version=VERSION, devices=(ChargedDevice(self.device, series.model, UNIT, 80 << 30),)
        )
        devices = {
            "results": [{**result, "shareID": self.uid("share"), "consumedCapacity": amounts}],
            "config": with_receipt(Allocation(), receipt).devices.config,
        }
        name, job = f"pod-{self.number}", series.workload.partition("/")[2]
        claim = {
            "metadata": metadata(name, namespace=series.namespace, uid=self.uid("claim")),
            "status": {"allocation": {"devices": devices, "nodeSelector": only_node(self.node)}},
        }
        labels = dict(pair.split("=") for pair in series.labels.split(","))
        owners = [{"kind": "Job", "name": job, "uid": job, "controller": True}]
        pod = {
            "metadata": metadata(
                name, namespace=series.namespace, uid=self.uid("pod"), labels=labels, ownerReferences=owners
            ),
            "spec": {"nodeName": self.node, "resourceClaims": [{"name": "gpu", "resourceClaimName": name}]},
            "status": {"phase": "Running"},
        }
        return claim, pod


def metadata(name: str, **fields: object) -> Plain:
    stamps = {"resourceVersion": str(next(_versions)), "creationTimestamp": "2026-01-01T00:00:00Z"}
    return {"name": name, "uid": name, **stamps, **fields}


def address_of(node: int) -> str:
    return f"127.1.{node // 250}.{node % 250 + 1}"


def hours(start: int, how_many: int) -> Iterator[Page]:
    """Yields the pages that the ledger would close, as the oldest pods give way to new ones."""
    dice, last = random.Random(1), SLICES + how_many * PODS_AN_HOUR
    facts = [Slice(number).facts() for number in range(0, last + PODS_AN_HOUR, PODS_IN_A_WORKLOAD)]
    for hour in range(how_many):
        first, rows = hour * PODS_AN_HOUR // PODS_IN_A_WORKLOAD, Rows()
        for series, compute in facts[first:][: (SLICES + PODS_AN_HOUR) // PODS_IN_A_WORKLOAD]:
            held = HOUR * PODS_IN_A_WORKLOAD * compute // 100
            measured = held - dice.randrange(500)
            used, peaks = dice.randrange(measured), (dice.randrange(8192), dice.randrange(100), 8192, compute)
            sums = (
                held,
                dice.randrange(held),
                measured,
                used,
                measured - used,
                0,
                0,
                measured * 100 // compute,
            )
            rows[series] = Figures(*sums, *peaks)
        yield Page(period="hour", start=start + hour * HOUR, through=start + (hour + 1) * HOUR).with_rows(
            rows
        )


@contextmanager
def plugins(port: int) -> Iterator[None]:
    context = get_context("spawn")
    ready = context.Event()
    process = context.Process(target=_serve, args=(port, ready))
    process.start()
    try:
        if not ready.wait(300):
            raise TimeoutError("the plugins did not start")
        yield
    finally:
        process.terminate()
        process.join()


def _serve(port: int, ready: Event) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    began, dice = time.time() - 86_400, random.Random(2)

    async def answer(
        slices: list[SliceUsage], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        await reader.read(4096)
        age, totals = int((time.time() - began) * 1000), []
        for each in slices:
            slice_id, memory = (
                slice_id_of(each.claim_uid, "gpu", each.device, each.share_id),
                each.use.memory or 0,
            )
            used = int(age * (each.use.compute or 0) / 100)
            totals.append(SliceTotals(slice_id, age - dice.randrange(2000), used, memory, memory, 50))
        body = msgspec.json.encode(NodeUsage(gpus={}, slices=tuple(slices), totals=tuple(totals)))
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)
        writer.close()

    def present(held: Slice) -> SliceUsage:
        use = Usage(memory=dice.randrange(8192) << 20, compute=dice.randrange(500) / 10, idle_seconds=0)
        return SliceUsage(
            claim_uid=held.uid("claim"),
            request="gpu",
            device=held.device,
            share_id=held.uid("share"),
            use=use,
        )

    async def serve() -> None:
        for node in range(NODES):
            slices = [present(Slice(number)) for number in range(node, SLICES, NODES)]
            await asyncio.start_server(partial(answer, slices), address_of(node), port)
        ready.set()
        await asyncio.Future()

    asyncio.run(serve())
