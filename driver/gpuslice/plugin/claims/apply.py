"""Applies what `DeviceState` has recorded: gives the agent its slices, and the runtime its CDI specs."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from gpuslice.agent import control
from gpuslice.api.quantity import format_quantity, up_to_mib
from gpuslice.plugin.claims.prepared import PreparedClaim, PreparedDevice, claim_uid
from gpuslice.plugin.claims.store import Store
from gpuslice.plugin.devices import cdi
from gpuslice.plugin.devices.node import ThisNode
from gpuslice.plugin.errors import MEMORY_IN_USE, NODE_TROUBLE, GrantRefused
from gpuslice.plugin.host.selinux import Labeller


class Applier:
    """Carries out changes, and decides none. `claims` is a live view of the prepared claims.

    The caller holds the claim's lock, and has recorded at least the room that it applies.
    """

    def __init__(
        self,
        node: ThisNode,
        store: Store,
        agent: Path,
        labeller: Labeller,
        claims: Mapping[str, PreparedClaim],
    ) -> None:
        self._node, self._store, self._agent = node, store, agent
        self._labeller, self._claims = labeller, claims
        # How often the agent could not be told of a slice's end. An earlier plugin counts as once.
        self._removals_missed, self._removals_caught_up = 1, 0

    async def apply(self, prepared: PreparedClaim) -> None:
        """Makes a claim's slices and its CDI spec exist. It is idempotent."""
        held = self._node.devices(device.uuid for device in prepared.devices)
        driver = await asyncio.to_thread(self._node.driver.driver_files, held)
        edits = {}
        for device in prepared.devices:
            # The shim goes with the device, not the claim: a container may name only a whole GPU's request.
            given = await self._add_slice(device, prepared.suspended)
            await asyncio.to_thread(self._labeller.label, [Path(each.host) for each in given])
            mounts = [cdi.mount(Path(each.host), Path(each.container)) for each in given]
            edits[device.id] = cdi.with_mounts(driver.by_uuid[device.uuid], mounts)
        if edits:
            await self._store.write_spec(prepared.uid, cdi.encode(driver, edits))

    async def resize(self, device: PreparedDevice, suspended: bool) -> None:
        """Has the agent hold a slice to its new size, or raises `GrantRefused`."""
        try:
            try:
                await self._add_slice(device, suspended)
            except control.AgentRefused:
                await self._require_unused(device)
                raise
        except control.AgentRefused as error:
            raise GrantRefused(NODE_TROUBLE, str(error), retryable=True) from error
        except control.AgentUnavailable as error:
            message = f"{error}: check the gpuslice-node pod on {self._node.name}, and ask again"
            raise GrantRefused(NODE_TROUBLE, message, retryable=True) from error

    async def suspend(self, prepared: PreparedClaim, if_idle_for: float) -> None:
        await control.suspend(self._agent, prepared.slice_ids, if_idle_for)

    async def resume(self, prepared: PreparedClaim) -> None:
        await self._catch_up_on_removals()
        await control.resume(self._agent, prepared.slice_ids)

    async def end_slices(self, prepared: PreparedClaim) -> None:
        """Tells the agent that a claim's slices have ended: now, or else before it gets another slice."""
        try:
            await self.remove_slices(device.id for device in prepared.devices)
        except (control.AgentUnavailable, control.AgentRefused):
            self._removals_missed += 1

    async def remove_slices(self, slice_ids: Iterable[str]) -> None:
        """Removes slices from the agent, and raises if that cannot be done now."""
        for slice_id in slice_ids:
            await control.remove_slice(self._agent, slice_id)

    async def _add_slice(self, device: PreparedDevice, suspended: bool) -> tuple[control.Mount, ...]:
        if not device.known_to_agent:
            return ()
        wanted = _agent_slice(device)
        try:
            await self._catch_up_on_removals()
            return await control.add_slice(self._agent, wanted, suspended)
        except control.AgentUnavailable:
            if wanted.shim:
                raise
            return ()  # A whole GPU runs without the agent. The reconciler tells it when it is back.

    async def _catch_up_on_removals(self) -> None:
        """Removes ended slices, of which the agent must hear before it hears who has their room now."""
        if (missed := self._removals_missed) == self._removals_caught_up:
            return
        for use in (await control.status(self._agent)).slices:
            claim = self._claims.get(claim_uid(use.slice.id))
            if claim is None or claim.device(use.slice.id) is None:
                with suppress(control.AgentRefused):  # The reconciler tries again.
                    await control.remove_slice(self._agent, use.slice.id)
        self._removals_caught_up = missed

    async def _require_unused(self, device: PreparedDevice) -> None:
        for use in (await control.status(self._agent)).slices:
            suspended = use.activity.phase is control.Phase.SUSPENDED
            needed = max(use.memory, use.activity.host_memory * suspended)
            if use.slice.id == device.id and device.memory < min(needed, use.slice.memory):
                used = format_quantity(up_to_mib(needed))
                raise GrantRefused(
                    MEMORY_IN_USE,
                    f"its slice of {device.name} has {used} in use, so it cannot shrink to "
                    f"{format_quantity(device.memory)}: free some and ask again, or ask for {used} or more",
                )


def agent_slices(prepared: PreparedClaim) -> dict[str, control.Slice]:
    """Returns the slices that the agent should have for a claim, by id."""
    return {device.id: _agent_slice(device) for device in prepared.devices if device.known_to_agent}


def _agent_slice(device: PreparedDevice) -> control.Slice:
    return control.Slice(
        id=device.id,
        gpu=device.uuid,
        memory=device.memory,
        # A whole GPU counts as all the compute, but cannot be guaranteed more than its limit.
        compute=min(device.compute, device.limit or device.compute),
        limit=device.limit,
        shim=device.kind == "slice",
    )
