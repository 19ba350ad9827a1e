"""What a seed stands for, and that the checker misses nothing while the API server is away."""

import pytest

from e2e.chaos import faults, jobs
from e2e.chaos.census import OURS, Census
from e2e.chaos.checker.watch import changes_between
from gpuslice.api.errors import GpusliceError

NODES = ["node-1", "node-2"]


def test_a_seed_fixes_the_jobs_and_the_faults():
    for draw in (lambda seed: jobs.draw(seed, 100, NODES), lambda seed: faults.draw(seed, 40, NODES, 20)):
        assert draw(1) == draw(1) != draw(2)


def test_every_fault_comes_before_any_comes_again_and_ours_are_spared_later():
    drawn = [(each.harm, each.program) for burst in faults.draw(1, 200, NODES, 100) for each in burst]
    assert len(drawn) == 200
    assert set(drawn[: len(faults.EVERY_FAULT)]) == set(faults.EVERY_FAULT)
    assert set(faults.EVERY_FAULT) - set(drawn[100:]) == {(faults.KILL, program) for program in OURS}


def test_a_short_run_has_tenants_that_rest_are_asked_and_are_protected():
    drawn = jobs.draw(22, 50, NODES)
    assert {job.team for job in drawn} >= set(jobs.POLICIES) - {jobs.SLEEPERS}
    assert all(any(getattr(job, trait) for job in drawn) for trait in ("rest", "requests", "protected"))


def test_without_a_sandbox_there_is_nothing_to_hit(tmp_path):
    with pytest.raises(GpusliceError, match="no sandbox is running"):
        Census(tmp_path)


async def test_changes_that_no_watch_can_replay_are_found_in_old_revisions():
    def stored(uid, revision):
        return {"metadata": {"uid": uid, "resourceVersion": str(revision)}}

    story = [
        (5, False, "a"),
        (20, False, "a"),
        (21, False, "b"),
        (22, False, "a"),
        (40, True, "b"),
        (90, False, "a"),
    ]

    async def as_of(revision):
        last = {uid: (at, deleted) for at, deleted, uid in story if at <= revision}
        return {uid: stored(uid, at) for uid, (at, deleted) in last.items() if not deleted}

    found = await changes_between((10, await as_of(10)), (1000, await as_of(1000)), as_of)
    assert [(at, deleted, each["metadata"]["uid"]) for at, deleted, each in found] == story[1:]
