"""When a node takes the controller's silence for its absence."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from gpuslice.agent.control import Phase, SliceActivity
from gpuslice.api.grant import SUSPENSION_GRANTED, Grant, GrantStatus, SliceSize
from gpuslice.api.meta import Condition
from gpuslice.api.times import format_instant
from gpuslice.plugin.claims.prepared import PreparedClaim, PreparedDevice
from gpuslice.plugin.grants import suspension
from gpuslice.plugin.grants.activity import Reading


def test_a_node_counts_the_silence_from_when_the_controller_last_said_that_a_call_must_wait(monkeypatch):
    device = PreparedDevice(id="a", kind="slice", request="gpu", name="gpu-0", uuid="u", memory=1, compute=1)
    claim = PreparedClaim(uid="a", namespace="n", name="a", devices=(device,), phase=Phase.SUSPENDED)
    state = SimpleNamespace(claims={"a": claim}, resume=AsyncMock())
    node = SimpleNamespace(offers={"gpu-0": SimpleNamespace(uuid="u", memory=1)})
    suspender = suspension.Suspender(Mock(state=state, node=node, wake_after=10), claim, lambda: None)
    suspender.notice(Reading(0, {"a": SliceActivity(phase=Phase.SUSPENDED, waiting_for=0)}))
    grant = Grant(figures=(size := SliceSize(memory=1, compute=1)), before=size)

    def has_resumed(now, said_at):
        when = format_instant(said_at)
        said = Condition(type=SUSPENSION_GRANTED, reason="WaitingForRoom", last_transition_time=when)
        suspender.statuses = [GrantStatus(grant=grant, conditions=(said,))]
        monkeypatch.setattr(suspension, "time", SimpleNamespace(monotonic=lambda: now))
        asyncio.run(suspender._resume_if_unattended())
        return state.resume.called

    assert not any(has_resumed(now, said_at=now) for now in range(20, 220, 20))
    assert not has_resumed(259, said_at=200) and has_resumed(260, said_at=200)
