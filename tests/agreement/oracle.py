"""Asks a real API server and kube-scheduler what they make of objects.

GPUSLICE_AGREEMENT_ROUNDS makes the tests longer, and GPUSLICE_AGREEMENT_SEED gives them other cases.
"""

import asyncio
import os
import uuid
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import msgspec

from gpuslice.api.core import Pod
from gpuslice.api.decode import convert
from gpuslice.api.meta import Object
from gpuslice.kube import kinds
from gpuslice.kube.client import connect
from gpuslice.kube.errors import ApiError, NotFound

ROUNDS = int(os.environ.get("GPUSLICE_AGREEMENT_ROUNDS", "1"))
_FIRST_SEED = int(os.environ.get("GPUSLICE_AGREEMENT_SEED", "0"))
SEEDS = range(_FIRST_SEED, _FIRST_SEED + ROUNDS)
PLANE_OPTIONS = {
    "scheduler_qps": 5000,
    "feature_gates": {"DRADeviceTaints": True, "DRAPartitionableDevices": True},
}

KINDS = {kind.name: kind for kind in vars(kinds).values() if isinstance(kind, kinds.Kind)}
KINDS["ServiceAccount"] = kinds.Kind("v1", "ServiceAccount", "serviceaccounts", Object)
KINDS["RuntimeClass"] = kinds.Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", Object)


class Verdict(NamedTuple):
    result: str  # fits, no-fit or error
    message: str = ""
    pod: Pod | None = None  # as stored, with its defaults


def typed(stored):
    return convert(stored, KINDS[stored["kind"]].struct)


def manifest(kind, name, namespace="", *, labels=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {}) | {"labels": labels or {}}
    return {"apiVersion": KINDS[kind].api_version, "kind": kind, "metadata": metadata, **fields}


def node(name, *, labels=None, spec=None, **allocatable):
    room = {"cpu": "64", "memory": "64Gi", "pods": "10000"} | allocatable
    status = {"allocatable": room, "capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}
    labels = {"kubernetes.io/hostname": name} | (labels or {})
    return manifest("Node", name, labels=labels, spec=spec or {}, status=status)


def pod(name, namespace, claims=(), *, labels=None, **spec):
    named = [{"name": f"claim-{at}", "resourceClaimName": claim} for at, claim in enumerate(claims)]
    spec = {"containers": [{"name": "main", "image": "none"}], "resourceClaims": named} | spec
    return manifest("Pod", name, namespace, labels=labels, spec=spec)


def claim(name, namespace, device_class, *expressions):
    selectors = [{"cel": {"expression": expression}} for expression in expressions]
    request = {"name": "gpu", "exactly": {"deviceClassName": device_class, "selectors": selectors}}
    return manifest("ResourceClaim", name, namespace, spec={"devices": {"requests": [request]}})


def resource_slice(name, driver, devices, **spec):
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    return manifest("ResourceSlice", name, spec={"driver": driver, "pool": pool, "devices": devices} | spec)


@asynccontextmanager
async def consult(plane):
    """An `Oracle`, whose objects are deleted when the block ends."""
    async with connect(plane.kubeconfig) as client:
        oracle = Oracle(client, plane.processes)
        try:
            yield oracle
        finally:
            await oracle.clear()


class Oracle:
    def __init__(self, client, processes):
        self.client, self._processes = client, processes
        self._slots = asyncio.Semaphore(8)
        self._made = []

    async def _send(self, method, item, body, *, named=False, subresource="", **options):
        meta = item["metadata"]
        path = KINDS[item["kind"]].path(meta.get("namespace", ""), meta["name"] if named else "", subresource)
        async with self._slots:
            return msgspec.json.decode(await self.client.request(method, path, body, **options))

    async def namespace(self, labels=None):
        """A new one, in which claims may ask for admin access."""
        name = f"agree-{uuid.uuid4().hex[:8]}"
        labels = {"resource.kubernetes.io/admin-access": "true"} | (labels or {})
        await self.client.create(kinds.NAMESPACES, manifest("Namespace", name, labels=labels))
        with suppress(ApiError):  # The controller manager may get there first.
            await self.client.create(KINDS["ServiceAccount"], manifest("ServiceAccount", "default"), name)
        return name

    async def refusal(self, item):
        """Why the API server would not take an object, or None if it would."""
        try:
            await self._send("POST", item, item, query={"dryRun": "All", "fieldValidation": "Strict"})
        except ApiError as error:
            if error.status not in (400, 422):
                raise
            return str(error)
        return None

    async def stored(self, item):
        return await self._send("GET", item, None, named=True)

    async def write_status(self, item, status, **query):
        style = "application/merge-patch+json"
        return await self._send(
            "PATCH",
            item,
            {"status": status},
            named=True,
            subresource="status",
            content_type=style,
            query=query,
        )

    async def create(self, items):
        """Returns the objects as stored, with their defaults. A claim's or a pod's status is written too."""
        return await asyncio.gather(*map(self._create, items))

    async def _create(self, item):
        stored = await self._send("POST", item, item, query={"fieldValidation": "Strict"})
        self._made.append(item)
        if item["kind"] != "Node" and "status" in item:
            return await self.write_status(item, item["status"])
        return stored

    async def _until(self, item, ready):
        async with asyncio.timeout(120):
            while not ready(stored := await self.stored(item)):
                await asyncio.sleep(0.05)
        return stored

    async def bound_volume(self, name, namespace, *, labels=None, mode="ReadWriteMany", **spec):
        """Makes a PersistentVolume and a claim of the same name, and returns them once they are bound."""
        common = {"accessModes": [mode], "storageClassName": ""}
        spec |= {"capacity": {"storage": "1Gi"}, "csi": {"driver": "disk.example.com", "volumeHandle": name}}
        wanted = {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
        stored = []
        for item, phase in (
            (manifest("PersistentVolume", name, labels=labels, spec=common | spec), "Available"),
            (manifest("PersistentVolumeClaim", name, namespace, spec=common | wanted), "Bound"),
        ):
            await self._create(item)
            stored.append(await self._until(item, lambda seen, phase=phase: seen["status"]["phase"] == phase))
        return stored

    async def settle(self, namespace):
        """Returns once the scheduler has seen all that was created so far.

        Each of its watches delivers in order, so it is enough that it binds a pod which needs one more
        object of every kind. The node is tainted, and stays until `clear`.
        """
        name = f"sentinel-{uuid.uuid4().hex[:8]}"
        request = claim(name, namespace, name, f'device.driver == "{name}"')
        await self.create(
            [
                node(name, spec={"taints": [{"key": name, "effect": "NoSchedule"}]}, pods="1"),
                manifest("DeviceClass", name, spec={}),
                resource_slice(name, name, [{"name": "one"}], nodeName=name),
                request,
            ]
        )
        await self.bound_volume(name, namespace)
        volumes = [{"name": "disk", "persistentVolumeClaim": {"claimName": name}}]
        sentinel = pod(
            name, namespace, [name], tolerations=[{"key": name, "operator": "Exists"}], volumes=volumes
        )
        sentinel["spec"]["nodeSelector"] = {"kubernetes.io/hostname": name}
        await self.create([sentinel])
        await self._until(sentinel, lambda seen: seen["spec"].get("nodeName"))

    async def schedule(self, pods):
        """The scheduler's first verdict on each pod. Those it does not bind are deleted at once."""
        version = (await self.client.list(kinds.PODS, fields="metadata.name=none")).version
        keys = [f"{each['metadata']['namespace']}/{each['metadata']['name']}" for each in pods]
        waiting, verdicts = dict(zip(keys, pods, strict=True)), {}
        async with asyncio.timeout(280), asyncio.TaskGroup() as tasks:
            tasks.create_task(self.create(pods))
            tasks.create_task(self._fail_on_a_crash(waiting))
            while waiting:
                watch = self.client.watch(kinds.PODS, version)
                async for _, version, seen in watch:  # noqa: B007
                    if seen and seen.key in waiting and (verdict := _verdict(seen)):
                        verdicts[seen.key], item = verdict, waiting.pop(seen.key)
                        if verdict.result != "fits":
                            tasks.create_task(self.delete(item))
                    if not waiting:
                        break
                await watch.aclose()
        return [verdicts[key] for key in keys]

    async def _fail_on_a_crash(self, waiting):
        while waiting:
            self._processes.check()
            await asyncio.sleep(0.1)

    async def delete(self, item, grace_seconds=0):
        """With a grace period a bound pod stays terminating, as there is no kubelet."""
        with suppress(NotFound):
            await self._send("DELETE", item, {"gracePeriodSeconds": grace_seconds}, named=True)

    async def clear(self):
        made, self._made = self._made, []
        await asyncio.gather(*(self.delete(item) for item in made if item["kind"] == "Pod"))
        await asyncio.gather(*(self.delete(item) for item in made if item["kind"] != "Pod"))


def _verdict(seen):
    if seen.spec.node_name:
        return Verdict("fits", "", seen)
    for condition in seen.status.conditions:
        if condition.type == "PodScheduled" and condition.status == "False":
            result = "no-fit" if condition.reason == "Unschedulable" else "error"
            return Verdict(result, condition.message, seen)
    return None
