"""Pins the documented keys of the commands' JSON, which must survive any renaming of the fields."""

import msgspec
import pytest

from gpuslice.api.queue import BudgetStatus, Standing
from gpuslice.api.usage import Policies
from gpuslice.api.waiting import RejectionCount
from gpuslice.commands import queues
from gpuslice.commands.defrag import outcome as defrag
from gpuslice.commands.diagnosis.suspension import SuspensionState
from gpuslice.commands.doctor.finding import Finding
from gpuslice.commands.drain.outcome import GpuState, Outcome
from gpuslice.commands.selftest.checks import Check
from gpuslice.commands.top import snapshot
from gpuslice.commands.why.answer import AllocatedDevice, Answer, QueueFigures

DOCUMENTED = {
    "why": (
        Answer,
        "namespace pod node state ok reason summary message mend notes turnedDown placeInLine expectedStart "
        "devices owner queue",
    ),
    "why: turnedDown": (RejectionCount, "reason nodes devices request"),
    "why: devices": (
        AllocatedDevice,
        "claim request device product memory compute limit memoryUsed computeUsed suspension obstacle "
        "inLentRoom",
    ),
    "why: queue": (QueueFigures, "name guarantee limit used borrowed"),
    "doctor": (Finding, "check result message mend nodes"),
    "queues": (queues.Report, "queues waiting notes unqueued ownOnly"),
    "queues: unqueued": (queues.Unqueued, "used waiting namespaces"),
    "queues: queues": (
        queues.Queue,
        "name parent depth weight guarantee limit used borrowed waiting models problem standing budget "
        "maxRunTime policies suspended",
    ),
    "queues: standing": (Standing, "pastBorrowed score turn reason"),
    "queues: budget": (BudgetStatus, "gpuHours period spentGpuHours renews exhausted"),
    "queues: policies": (
        Policies,
        "idleAction idleAfterSeconds oversubscription turnSeconds reclaimAction evictAfterSeconds",
    ),
    "suspension": (SuspensionState, "phase cause since keepsRoom waitingSince hostMemory"),
    "top: suspended": (snapshot.Suspended, "slices memory gpus"),
    "queues: models": (queues.Model, "name guarantee limit"),
    "queues: waiting": (
        queues.Workload,
        "queue namespace name gang pods reason placeInLine expectedStart created",
    ),
    "top: nodes": (snapshot.Node, "name plugin agent gpus"),
    "top: gpus": (
        snapshot.Gpu,
        "name uuid product state reason message memory compute slices otherSlices suspended",
    ),
    "top: slices": (
        snapshot.Slice,
        "namespace claim request pods memory compute idleSeconds suspension obstacle inLentRoom",
    ),
    "top: memory and compute": (snapshot.Amount, "guaranteed limit used"),
    "drain": (Outcome, "node result gpus evicted remaining suspended message"),
    "drain: gpus": (GpuState, "name uuid state message"),
    "defrag": (defrag.Outcome, "result forPod moves freed message notes"),
    "defrag: moves": (defrag.Move, "namespace pod fromNode fromGpus toNode toGpus state successor"),
    "selftest": (Check, "name result message"),
}


@pytest.mark.parametrize(("struct", "keys"), DOCUMENTED.values(), ids=DOCUMENTED)
def test_the_json_has_exactly_the_documented_keys(struct, keys):
    assert {field.encode_name for field in msgspec.structs.fields(struct)} == set(keys.split())
