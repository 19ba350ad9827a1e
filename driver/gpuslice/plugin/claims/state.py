"""Holds the node's prepared claims, and makes every change to them.

Each change has three steps. `config` and `capacity` work out what a claim gets, with no I/O. `DeviceState`
records that in the checkpoint. `apply` then gives it to the agent and the container runtime.

Room is recorded before anything is made for it, and leaves the checkpoint only after that has been undone. So
after a crash at any step the checkpoint covers all that may exist, and repeating the call, or `reconcile`,
finishes the change. Likewise a suspended claim's room is freed only once the agent says that it holds
nothing, and is recorded again before the agent is asked to resume it.

Locks are by claim: one that is stalled holds up no other.
"""

import asyncio
import logging
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from weakref import WeakValueDictionary

from msgspec.structs import replace

from gpuslice.agent import control
from gpuslice.agent.control import Phase
from gpuslice.api.core import Pod
from gpuslice.api.errors import BadInput, GpusliceError
from gpuslice.api.grant import SliceSize
from gpuslice.api.node_events import NodeEvent
from gpuslice.api.resource import ResourceClaim
from gpuslice.backoff import Backoff
from gpuslice.kube.client import Client
from gpuslice.kube.errors import NotFound, Unavailable
from gpuslice.kube.kinds import CLAIMS
from gpuslice.plugin.claims import capacity, checkpoint, config
from gpuslice.plugin.claims.apply import Applier, agent_slices
from gpuslice.plugin.claims.prepared import PreparedClaim, PreparedDevice, claim_uid, our_results, phase_of
from gpuslice.plugin.claims.rebuild import find_live_claims
from gpuslice.plugin.claims.store import Store
from gpuslice.plugin.devices.node import ThisNode
from gpuslice.plugin.errors import NODE_TROUBLE, GrantRefused, NoRoomYet, NotYet
from gpuslice.plugin.host.selinux import Labeller

log = logging.getLogger(__name__)

_UID = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,127}")  # It becomes part of file names.
_API_SECONDS = 5
_RETRY = Backoff(0.05, 1.0)


class DeviceState:
    """Makes every change to the prepared claims. Everything else only reads `claims`.

    A prepare waits for up to `patience` seconds. `agent` is the agent's directory.
    """

    def __init__(
        self, client: Client, node: ThisNode, store: Store, agent: Path, labeller: Labeller, patience: float
    ) -> None:
        self._claims: dict[str, PreparedClaim] = {}
        self.claims: Mapping[str, PreparedClaim] = MappingProxyType(self._claims)  # By UID.
        # Each event is for one reader, which waits on it and clears it.
        self.changed = asyncio.Event()  # `claims` may have changed.
        self.out_of_room = asyncio.Event()  # A claim has found its room taken.

        self._client, self._node, self._store = client, node, store
        self._agent, self._patience = agent, patience
        self._applier = Applier(node, store, agent, labeller, self.claims)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._complete = False
        # Claims unprepared while `claims` was incomplete, which a rebuild under way must not bring back.
        self._released: set[str] = set()
        self._unsaved = False  # The checkpoint lags behind `claims`, because a write has failed.

    @property
    def complete(self) -> bool:
        """Says whether `claims` is known to lack nothing, and so can show that there is room."""
        return self._complete

    def load(self) -> None:
        """Reads the checkpoint. Without a usable one, the state is incomplete until `rebuild`."""
        try:
            stored = self._store.load()
        except checkpoint.Unreadable as error:
            message = f"{error}: gpuslice is rebuilding it from this node's live claims"
            self._node.warn(NodeEvent.CHECKPOINT_UNREADABLE, message)
            return
        if stored is not None:
            self._claims.update((claim.uid, claim) for claim in stored)
            self._complete = True

    async def prepare(self, namespace: str, name: str, uid: str) -> PreparedClaim:
        """Makes a claim ready for its containers. It is idempotent, and puts back any missing file.

        Kubelet takes a minute or more to try again, so trouble that may pass is waited out here.
        """
        if not _UID.fullmatch(uid):
            raise BadInput(f"{uid[:80]!r} is not a UID")
        clock = asyncio.get_running_loop().time
        deadline, failures = clock() + self._patience, 0
        async with self._lock(uid):
            while True:
                try:
                    prepared = await self._record(namespace, name, uid)
                    await self._applier.apply(prepared)
                    return prepared
                except (NotYet, Unavailable, control.AgentUnavailable) as error:
                    failures += 1
                    if isinstance(error, NoRoomYet):
                        self.out_of_room.set()
                    if clock() + _RETRY.delay(failures) > deadline:
                        raise
                    if failures == 1:
                        log.info("claim %s/%s waits: %s", namespace, name, error)
                await asyncio.sleep(_RETRY.delay(failures))

    async def unprepare(self, uid: str) -> None:
        """Undoes `prepare`, and frees the claim's room. It is idempotent.

        A pod cannot end until this succeeds, so it needs neither the API server nor the agent.
        """
        if _UID.fullmatch(uid):
            async with self._lock(uid):
                await self._release(uid)

    async def unprepare_vanished(self, prepared: PreparedClaim) -> None:
        """Unprepares a claim that kubelet has lost track of, unless it has changed since it was read."""
        async with self._lock(prepared.uid):
            if self._claims.get(prepared.uid) is prepared:
                log.warning("claim %s (%s) has vanished without being unprepared", prepared.key, prepared.uid)
                await self._release(prepared.uid)

    async def resize(self, device_id: str, size: SliceSize) -> bool:
        """Gives a prepared slice a new size, or returns False if it has been unprepared.

        It is idempotent, and waits out no trouble. It raises `GrantRefused`, and may then leave more room
        recorded than before, until it next succeeds, with the new size or the old.
        """
        uid = claim_uid(device_id)
        async with self._lock(uid):
            old = self._claims[uid].device(device_id) if uid in self._claims else None
            if old is None:
                return False
            new = config.resized(old, size, self._node.offers)
            if new.kind == "slice":
                await self._reserve_growth(old, new)
                await self._applier.resize(new, self._claims[uid].suspended)
                self._replace_device(new)
                log.info("slice %s has %s", new.id, capacity.in_words(new.memory, new.compute))
                await self._save_freed_room()
            return True

    async def suspend(self, uid: str, cause: str, if_idle_for: float = 0) -> None:
        """Has the agent begin to suspend a running claim, or records a suspended one's new cause.

        The claim keeps its room until `follow` finds it suspended. Raises the agent's errors.
        """
        async with self._lock(uid):
            if (prepared := self._claims.get(uid)) is None or prepared.phase is Phase.RESUMING:
                return
            if prepared.phase is Phase.RUNNING:
                await self._applier.suspend(prepared, if_idle_for)
                prepared = replace(prepared, phase=Phase.SUSPENDING)
            await self._note(replace(prepared, cause=cause))

    async def resume(self, uid: str) -> None:
        """Takes a suspended claim's room again, saves that, and has the agent begin to resume it.

        It raises `GrantRefused` if the room cannot be taken yet. Once it is taken, the resume cannot be
        undone: if the agent's errors are raised, or the plugin dies, `follow` asks the agent again.
        """
        async with self._lock(uid):
            if (prepared := self._claims.get(uid)) is None or not prepared.suspended:
                return
            self._node.require_healthy(device.uuid for device in prepared.devices)
            try:
                capacity.require_room_to_resume(prepared, self._claims.values(), self._node.offers)
            except GrantRefused:
                self.out_of_room.set()
                raise
            await self._reserve(replace(prepared, phase=Phase.RESUMING))
            log.info("claim %s is resuming", prepared.key)
            await self._applier.resume(prepared)

    async def follow(self, uid: str, watched: tuple[tuple[str, ...], ...]) -> control.Status:
        """Records the phase that the agent now gives a claim, and returns the agent's status.

        That is read under the claim's lock, so a reading from before a resume cannot free its room.
        """
        async with self._lock(uid):
            status = await control.next_status(self._agent, None, watched)
            if (prepared := self._claims.get(uid)) is None:
                return status
            phases = [use.activity.phase for use in status.slices if use.slice.id in prepared.slice_ids]
            if len(phases) < len(prepared.slice_ids):
                return status  # `reconcile` gives the agent the slices that it lacks.
            phase = phase_of(phases)
            if phase is Phase.RUNNING:
                resumed = prepared.phase in (Phase.SUSPENDED, Phase.RESUMING)
                since = int(time.time()) if resumed else prepared.running_since
                await self._note(replace(prepared, phase=phase, cause="", running_since=since))
            elif Phase.RESUMING in (phase, prepared.phase):
                await self._note(replace(prepared, phase=Phase.RESUMING))
                if Phase.SUSPENDED in phases:
                    await self._applier.resume(prepared)
            else:
                await self._note(replace(prepared, phase=phase))
            return status

    async def rebuild(self, pods: Sequence[Pod]) -> None:
        """Completes the state after a reboot or a lost checkpoint. If it raises, it can be repeated."""
        slices = (await control.status(self._agent)).slices
        found = await find_live_claims(
            self._client, self._node, pods, self._store.claims_with_specs(), slices
        )
        # Allocations go by name, and after a reboot a name may mean another card. The agent moves no slice.
        cards = {device.id: device.uuid for claim in found.values() for device in claim.devices}
        moved = {use.slice.id for use in slices if cards.get(use.slice.id, use.slice.gpu) != use.slice.gpu}
        # Nor does it suspend a known slice as it is added, and a reboot has left nothing in that slice.
        suspended = {each for claim in found.values() if claim.suspended for each in claim.slice_ids}
        running = {use.slice.id for use in slices if use.activity.phase is Phase.RUNNING}
        await self._applier.remove_slices(moved | (suspended & running))
        self._claims.update((uid, claim) for uid, claim in found.items() if uid not in self._released)
        self._complete = True
        log.info("rebuilt the checkpoint, with %d claims", len(self._claims))
        await self._save()

    async def reconcile(self, *, reapply: bool) -> None:
        """Brings the agent's slices, the CDI specs and the checkpoint into line with a complete state.

        With `reapply`, even claims that seem in order are applied again. A claim that is busy is passed over.
        """
        at_agent = {use.slice.id: use.slice for use in (await control.status(self._agent)).slices}
        with_specs = self._store.claims_with_specs()
        for uid in {*self._claims, *with_specs, *map(claim_uid, at_agent)}:
            lock = self._lock(uid)
            if lock.locked():
                continue
            async with lock:
                prepared = self._claims.get(uid)
                wanted = agent_slices(prepared) if prepared else {}
                found = {key: each for key, each in at_agent.items() if claim_uid(key) == uid}
                try:
                    await self._applier.remove_slices(found.keys() - wanted.keys())
                    if prepared is None:
                        await self._store.remove_spec(uid)
                    elif reapply or wanted != found or uid not in with_specs:
                        await self._applier.apply(prepared)
                except (GpusliceError, OSError) as error:
                    log.warning("cannot reconcile claim %s yet: %s", uid, error)
        if self._unsaved:
            await self._save()

    def _lock(self, uid: str) -> asyncio.Lock:
        return self._locks.setdefault(uid, asyncio.Lock())

    async def _record(self, namespace: str, name: str, uid: str) -> PreparedClaim:
        """Puts a claim in the checkpoint as it is allocated now. One that is there needs no API server."""
        if not self._complete:
            raise NotYet(
                "the plugin is still finding its GPUs and what runs on them: if this lasts, see its log"
            )
        prepared = before = self._claims.get(uid)
        try:
            claim = await self._fetch(namespace, name, uid)
        except Unavailable:
            if prepared is None or not prepared.name:
                raise
        else:
            if prepared is None or not prepared.matches(claim):
                await self._release(uid)
                prepared = self._admit(claim)
        try:
            await self._save()
        except OSError:
            # If it stayed, it would hold room, and `reconcile` would apply what the checkpoint lacks.
            if prepared is not before:
                del self._claims[uid]
            raise
        return prepared

    async def _fetch(self, namespace: str, name: str, uid: str) -> ResourceClaim:
        try:
            async with asyncio.timeout(_API_SECONDS):
                claim = await self._client.get(CLAIMS, name, namespace)
        except TimeoutError:
            raise Unavailable(f"the API server did not answer in {_API_SECONDS} s") from None
        except NotFound:
            raise BadInput("it has been deleted: create it and its pod again") from None
        if claim.metadata.uid != uid:
            raise BadInput("it has been replaced by another of the same name: create its pod again")
        return claim

    def _admit(self, claim: ResourceClaim) -> PreparedClaim:
        """Checks and takes a claim's room in one step of the event loop, so only one gets the last room."""
        config.require_on_node(claim, self._node.name)
        self._node.require_in_service(our_results(claim))
        prepared = config.at_start(claim, self._claims.values(), self._node.offers)
        self._claims[prepared.uid] = prepared = replace(prepared, running_since=int(time.time()))
        log.info("preparing claim %s (%s): %s", prepared.key, prepared.uid, prepared.devices)
        for device in prepared.devices:
            if device.kind == "mig" and device.limit is not None:
                message = f"computeLimit has no effect on {device.name}, a MIG instance, which it holds whole"
                self._node.events.warn(CLAIMS, claim, NodeEvent.LIMIT_IGNORED, message)
        return prepared

    async def _release(self, uid: str) -> None:
        if not self._complete:
            self._released.add(uid)
        await self._store.remove_spec(uid)
        if prepared := self._claims.get(uid):
            await self._applier.end_slices(prepared)
            del self._claims[uid]
            log.info("unprepared claim %s (%s)", prepared.key, uid)
            await self._save_freed_room()

    async def _reserve_growth(self, old: PreparedDevice, new: PreparedDevice) -> None:
        """Checks and takes the room to grow in one step of the event loop, as `_admit` does, and saves it."""
        prepared = self._claims[claim_uid(old.id)]
        if not prepared.suspended:  # Or else its room is checked as it resumes.
            capacity.require_room_to_grow(old, new, self._claims.values(), self._node.offers[old.name])
        if (both := config.larger(old, new)) != old:
            await self._reserve(prepared.with_device(both))

    async def _reserve(self, prepared: PreparedClaim) -> None:
        """Records that a claim has more room, or raises `GrantRefused` and leaves it as it was."""
        before, self._claims[prepared.uid] = self._claims[prepared.uid], prepared
        try:
            await self._save()
        except OSError as error:
            self._claims[prepared.uid] = before
            message = f"the node cannot save its checkpoint ({error.strerror}): have its disk checked"
            raise GrantRefused(NODE_TROUBLE, message, retryable=True) from error

    async def _note(self, prepared: PreparedClaim) -> None:
        """Records what has become of a claim at the agent. It is so even if it cannot be saved."""
        before, self._claims[prepared.uid] = self._claims[prepared.uid], prepared
        if prepared.phase is not before.phase:
            log.info("claim %s is %s", prepared.key, prepared.phase)
        if prepared != before:
            await self._save_freed_room()

    def _replace_device(self, device: PreparedDevice) -> None:
        uid = claim_uid(device.id)
        self._claims[uid] = self._claims[uid].with_device(device)

    async def _save(self) -> None:
        """Writes the checkpoint. Only a complete state gets here, so a crash in a rebuild repeats it."""
        self.changed.set()
        try:
            await self._store.save(self._claims.values())
        except OSError:
            self._unsaved = True
            raise
        self._unsaved = False

    async def _save_freed_room(self) -> None:
        """Writes the checkpoint if it can, since a full disk must not keep pods from ending.

        The old checkpoint holds more room than need be, which is safe until `reconcile` saves again.
        """
        try:
            await self._save()
        except OSError as error:
            log.error("cannot save the checkpoint: %s", error)
