"""Leader election on a Lease.

A leader that is paused cannot know that it has been replaced, so two can overlap. Each spell of
leadership therefore has a term, `<the Lease's uid>/<its count of transitions>`: writes carry it, and the
API server refuses one that the Lease has left behind.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from gpuslice.api.meta import Object, Struct
from gpuslice.kube.client import Client
from gpuslice.kube.clock import timestamp
from gpuslice.kube.errors import ApiError, Conflict, NotFound
from gpuslice.kube.kinds import Kind

log = logging.getLogger(__name__)


class LeaseSpec(Struct, frozen=True, kw_only=True):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    lease_transitions: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None


class Lease(Object, frozen=True, kw_only=True):
    spec: LeaseSpec = LeaseSpec()


LEASES = Kind("coordination.k8s.io/v1", "Lease", "leases", Lease)


class _Deposed(Exception):
    pass


class Election:
    """Expiry is judged by how long we have seen the Lease unchanged, so clocks need not agree."""

    def __init__(self, client: Client, namespace: str, name: str, candidate: str, seconds: int = 15) -> None:
        self._client = client
        self._namespace = namespace
        self._name = name
        self._candidate = candidate
        self._seconds = seconds
        self._interval = seconds / 10

    async def run(self, lead: Callable[[str], Coroutine[Any, Any, None]]) -> NoReturn:
        """Runs `lead(term)` whenever we hold the Lease, and cancels it when we lose it.

        When cancelled, or if `lead` fails, gives the Lease up so that the next leader need not wait.
        """
        while True:
            name = f"{self._candidate}_{secrets.token_hex(4)}"
            lease = await self._acquire(name)
            term = f"{lease.metadata.uid}/{lease.spec.lease_transitions}"
            log.info("leading, as %s, in term %s", name, term)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(lead(term))
                    await self._keep(name)
            except* _Deposed:
                log.warning("no longer leading: the Lease could not be renewed")
            finally:
                with suppress(ApiError, TimeoutError):
                    async with asyncio.timeout(2):
                        await self._renew(name, holder="")

    async def _acquire(self, name: str) -> Lease:
        clock = asyncio.get_running_loop().time
        seen, since = "", clock()
        while True:
            try:
                lease = await self._read()
                if lease.metadata.resource_version != seen:
                    seen, since = lease.metadata.resource_version, clock()
                expired = clock() - since >= lease.spec.lease_duration_seconds
                if expired or lease.spec.holder_identity in ("", name):
                    spec = {
                        "holderIdentity": name,
                        "leaseDurationSeconds": self._seconds,
                        "leaseTransitions": lease.spec.lease_transitions + 1,
                        "acquireTime": timestamp(),
                    }
                    return await self._write(lease, spec)
            except Conflict:
                pass  # Another candidate was quicker.
            except ApiError as error:
                log.warning("campaigning: %s", error)
            await asyncio.sleep(self._interval)

    async def _keep(self, name: str) -> NoReturn:
        clock = asyncio.get_running_loop().time
        patience = self._seconds * 2 / 3  # We stop well before anyone else may start.
        with suppress(TimeoutError):
            async with asyncio.timeout(patience) as deadline:
                while True:
                    await asyncio.sleep(self._interval)
                    started = clock()
                    try:
                        if not await self._renew(name, holder=name):
                            break
                        deadline.reschedule(started + patience)
                    except ApiError as error:
                        log.warning("renewing the Lease: %s", error)
        raise _Deposed

    async def _renew(self, name: str, holder: str) -> bool:
        lease = await self._read()
        if lease.spec.holder_identity != name:
            return False
        await self._write(lease, {"holderIdentity": holder})
        return True

    async def _read(self) -> Lease:
        try:
            return await self._client.get(LEASES, self._name, self._namespace)
        except NotFound:
            return await self._client.create(LEASES, {"metadata": {"name": self._name}}, self._namespace)

    async def _write(self, lease: Lease, spec: dict[str, Any]) -> Lease:
        change = {
            "metadata": {"resourceVersion": lease.metadata.resource_version},
            "spec": {**spec, "renewTime": timestamp()},
        }
        return await self._client.patch(LEASES, self._name, change, self._namespace)
