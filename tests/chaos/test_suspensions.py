"""A suspended slice leaves its room, and what breaks the rules of suspension is caught."""

import pytest

from e2e.chaos.checker.findings import Kind
from e2e.chaos.checker.troubles import RECOVERY
from tests.chaos.scene import GIB, GPU, OTHER_GPU, PATIENCE, Scene, records

OVERBOOKED = {(Kind.OVERBOOKED_IN_API, str(GPU)), (Kind.OVER_QUOTA, "small")}


@pytest.fixture
def scene():
    return Scene()


def run(scene, name, namespace="team", gpu=GPU, memory=80, **fields):
    scene.create(name, namespace, **fields)
    scene.allocate(name, gpu=gpu, memory=memory)
    scene.bind(name)
    scene.report(name)


def lend(scene):
    """The GPU's time and the queue's quota are enough for one of the two."""
    scene.start("owner", "small", compute=50)
    scene.start("other", compute=50)
    scene.suspend("owner")
    scene.start("borrower", "small", compute=50)


def evicted(scene, name, reason, *others):
    scene.evict(name, reason)
    scene.vanish(name)
    scene.free(name)
    scene.delete(*others)
    return scene.finish()


@pytest.mark.parametrize(
    ("grant", "is_free"),
    [
        ({"cause": "Idle", "suspended": True}, True),
        ({"cause": "Reclaimed", "before": "Idle", "applied": "", "suspended": True}, True),
        ({"before": "Idle", "applied": "False", "suspended": True}, True),
        ({"cause": "Idle", "applied": "", "suspended": True}, False),
        ({"cause": "Idle", "applied": "False"}, False),
        ({"cause": "Idle"}, False),
        ({"before": "Idle", "applied": "", "suspended": True}, False),
    ],
    ids=str,
)
def test_room_and_quota_are_free_only_while_the_node_has_confirmed_a_suspension(scene, grant, is_free):
    scene.start("owner", "small", compute=50)
    scene.start("other", compute=50)
    scene.grant("owner", **grant)
    scene.start("borrower", "small", compute=50)
    assert scene.found() == (set() if is_free else OVERBOOKED)


@pytest.mark.parametrize("gives_way", [True, False])
def test_a_slice_may_be_told_to_resume_only_once_its_borrower_has_given_way(scene, gives_way):
    lend(scene)
    if gives_way:
        scene.suspend("borrower", "Displaced")
    scene.resume("owner")
    assert scene.found() == (set() if gives_way else OVERBOOKED)
    suspensions = scene.checker.suspensions
    assert (suspensions.count, suspensions.wakes, suspensions.causes["Idle"]) == (1 + gives_way, 1, 1)


@pytest.mark.parametrize("trouble", [True, False])
def test_a_node_may_resume_a_slice_by_itself_only_in_trouble(scene, trouble):
    lend(scene)
    if trouble:
        scene.checker.troubles.begin("fault", scene.now)
    scene.grant("owner", "Idle")
    scene.grant("borrower")
    assert scene.found() == (set() if trouble else OVERBOOKED)
    scene.start("more", "small", compute=1)
    assert scene.found() == OVERBOOKED


@pytest.mark.parametrize("keepers", [("checkpoint", "agent"), ("checkpoint",), ("agent",)])
def test_a_node_may_book_the_room_of_a_slice_that_each_of_its_records_calls_suspended(scene, keepers):
    both = {"a": (50, 10), "b": (50, 10)}
    scene.checker.nodes.see_records(records(both, both, suspended=((e, "a-gpu") for e in keepers)), 0)
    assert scene.found() == (set() if len(keepers) == 2 else {(Kind.OVERBOOKED_ON_NODE, str(GPU))})


@pytest.mark.parametrize(("again", "overlaps"), [(21, False), (15, True)])
def test_a_borrower_may_run_only_between_a_suspended_slices_kernels(scene, again, overlaps):
    lend(scene)
    scene.use("other", 0, 30)
    scene.use("borrower", 10, 20)
    scene.use("owner", 0, 5)
    scene.use("owner", again, 30)
    scene.delete("owner", "other", "borrower")
    assert scene.finish() == ({(Kind.OVERBOOKED_ON_NODE, str(GPU))} if overlaps else set())


@pytest.mark.parametrize(
    ("cause", "generation", "held", "recorded", "trouble", "is_caught"),
    [
        ("Idle", 1, 0, True, False, False),
        ("Idle", 1, GIB, True, False, True),
        ("Idle", 3, GIB, True, False, False),  # It ran between the two listings.
        ("Idle", 1, GIB, False, True, False),  # Its node has resumed it.
        ("Idle", 1, GIB, False, False, True),
        ("Idle", 1, GIB, True, True, True),
        ("Held", 1, GIB, False, True, True),
        ("Displaced", 1, GIB, False, True, True),
    ],
)
def test_a_suspended_slice_holds_no_gpu_memory(scene, cause, generation, held, recorded, trouble, is_caught):
    scene.start("a")
    scene.suspend("a", cause)
    before = [scene.claims["a"]]
    scene.grant("a", cause, generation=generation, suspended=True)
    if trouble:
        scene.checker.troubles.begin("fault", 0)
    after, uids = [scene.claims["a"]], ["a-gpu"] * recorded
    scene.checker.suspensions.check_freed(before, {"a": held}, uids, after, scene.now)
    assert scene.found() == ({(Kind.NOT_FREED, "a")} if is_caught else set())


@pytest.mark.parametrize(("code", "kind"), [(3, Kind.STATE_LOST), (4, Kind.OUT_OF_MEMORY)])
@pytest.mark.parametrize("restarted", [True, False])
def test_a_tenant_that_loses_its_data_or_is_refused_its_memory_is_caught(scene, code, kind, restarted):
    scene.start("a")
    end = {"terminated": {"exitCode": code}}
    scene.report("a", **({"restarts": 1, "last": end} if restarted else {"state": end, "phase": "Failed"}))
    assert scene.found() == {(kind, "a")}


@pytest.mark.parametrize(
    ("kernels", "is_stuck"), [((10, 100, 190), False), ((190,), False), ((10, 190), True), ((10,), True)]
)
def test_a_call_that_waits_beyond_the_patience_is_caught_whether_or_not_it_returns(scene, kernels, is_stuck):
    scene.start("a")
    for at in kernels:
        scene.use("a", at, at + 0.001)
    scene.now = 2 * PATIENCE
    scene.delete("a")
    assert scene.finish() == ({(Kind.STUCK_CALL, "a")} if is_stuck else set())


@pytest.mark.parametrize(
    ("namespace", "cause", "memory", "is_lent"),
    [
        ("team", "Idle", 50, True),
        ("team", "Idle", 40, False),
        ("team", "Displaced", 50, False),
        ("guests", "Idle", 50, False),
    ],
)
def test_protected_work_gets_no_room_to_which_another_keeps_a_right(scene, namespace, cause, memory, is_lent):
    run(scene, "owner", namespace, memory=40)
    scene.suspend("owner", cause)
    run(scene, "p", memory=memory, protected=True)
    assert scene.found() == ({(Kind.PROTECTED_BORROWER, "p-gpu")} if is_lent else set())


@pytest.mark.parametrize("cause", ["Idle", "Held", "TakingTurns", "Displaced", "Reclaimed"])
def test_protected_work_never_gives_way(scene, cause):
    run(scene, "p", protected=True)
    scene.suspend("p", cause)
    assert scene.found() == (set() if cause in ("Idle", "Held") else {(Kind.PROTECTED_BORROWER, "p-gpu")})


@pytest.mark.parametrize(
    ("cause", "waits", "namespace", "gpu", "is_right"),
    [
        ("Idle", True, "guests", GPU, True),
        ("Idle", True, "team", OTHER_GPU, True),
        ("Idle", True, "guests", OTHER_GPU, False),
        ("Idle", False, "guests", GPU, False),
        ("Held", True, "guests", GPU, False),
        ("Reclaimed", True, "guests", GPU, False),
    ],
)
def test_only_a_wake_with_a_right_displaces_and_only_from_its_room_or_quota(
    scene, cause, waits, namespace, gpu, is_right
):
    run(scene, "owner")
    scene.suspend("owner", cause)
    run(scene, "victim", namespace, gpu)
    scene.suspend("owner", cause, waits)
    assert evicted(scene, "victim", "Displaced", "owner") == (
        set() if is_right else {(Kind.KILLED, "victim")}
    )
    assert scene.checker.evictions.reasons["Displaced"] == is_right


def test_a_slice_that_owns_its_room_is_not_displaced(scene):
    run(scene, "victim", memory=40)
    run(scene, "waking", memory=40)
    scene.suspend("waking", waits=True)
    assert evicted(scene, "victim", "Displaced", "waking") == {(Kind.KILLED, "victim")}


def test_a_wake_of_long_ago_displaces_no_one(scene):
    run(scene, "owner")
    scene.suspend("owner", waits=True)
    run(scene, "victim", "guests")
    scene.delete("owner")
    scene.wait(RECOVERY)
    assert evicted(scene, "victim", "Displaced") == {(Kind.KILLED, "victim")}


@pytest.mark.parametrize(
    ("namespace", "cause", "waits", "seconds", "is_right"),
    [
        ("guests", "Reclaimed", True, 30, True),
        ("guests", "Reclaimed", True, 20, False),
        ("guests", "Reclaimed", False, 30, False),
        ("guests", "Idle", True, 30, False),
        ("borrowers", "Reclaimed", True, 30, False),
    ],
)
def test_only_a_slice_without_room_of_its_own_is_evicted_after_its_call_has_waited(
    scene, namespace, cause, waits, seconds, is_right
):
    run(scene, "a", namespace)
    scene.suspend("a", cause, waits)
    scene.wait(seconds)
    assert evicted(scene, "a", "SuspendedTooLong") == (set() if is_right else {(Kind.KILLED, "a")})


@pytest.mark.parametrize(
    ("namespace", "busy_for", "is_right"),
    [("guests", 5, True), ("guests", 20, False), ("borrowers", 5, False)],
)
def test_only_a_slice_that_was_idle_is_evicted_for_that_and_only_if_its_queue_says_so(
    scene, namespace, busy_for, is_right
):
    run(scene, "a", namespace)
    scene.use("a", scene.now, scene.now + busy_for)
    scene.wait(30)
    assert evicted(scene, "a", "EvictedIdle") == (set() if is_right else {(Kind.KILLED, "a")})


@pytest.mark.parametrize(
    ("waits", "protected", "is_stuck"), [(False, False, True), (True, False, False), (False, True, False)]
)
def test_lent_room_is_room_for_a_waiting_pod_unless_it_is_wanted_back_or_the_pod_is_protected(
    scene, waits, protected, is_stuck
):
    run(scene, "a", "guests")
    run(scene, "b", "guests", OTHER_GPU)
    scene.suspend("a", waits=waits)
    scene.create("late", protected=protected)
    scene.free("late", memory="80Gi")
    scene.wait(PATIENCE + 5)
    scene.delete("late", "a", "b")
    assert scene.finish() == ({(Kind.STUCK, "late")} if is_stuck else set())
