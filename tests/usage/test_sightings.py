"""A claim is charged for as long as it is stored as allocated, whenever the leader decides or learns that."""

import asyncio

import pytest

from gpuslice.api.resource import ResourceClaim


def unallocated(claim):
    return ResourceClaim(metadata=claim.metadata, spec=claim.spec)


@pytest.mark.parametrize(("is_written", "held"), [(True, {"pod/p": 20}), (False, {})])
def test_a_decision_costs_nothing_until_it_is_written(rig, is_written, held):
    rig.start("p")
    rig.show(unallocated(claim := rig.claim("p")))
    rig.cache.assume_claim(claim)
    rig.run(10)
    rig.cache.confirm_claim(claim, claim if is_written else None)
    rig.sync()
    rig.run(20)
    assert {name: each for name, each in rig.seconds().items() if each} == held
    assert not rig.accountant._feed._unwritten


def test_growth_costs_nothing_until_it_is_written(rig):
    rig.start("p", compute=20)
    rig.cache.assume_claim(grown := rig.granted("p", 60))
    rig.run(10)
    rig.cache.confirm_claim(grown, grown)
    rig.sync()
    rig.run(20)
    assert rig.seconds() == {"pod/p": 10 * 0.2 + 20 * 0.6}


@pytest.mark.parametrize("round_in_between", [False, True])
def test_a_release_that_the_leader_sees_late_dates_from_when_another_replica_saw_it(rig, round_in_between):
    rig.start("p")
    rig.pass_time(10)
    rig.other.see(rig.claim("p"), None)
    rig.pass_time(4)
    if round_in_between:
        rig.round()
    rig.pass_time(4)
    rig.stop("p")
    rig.run(30)
    assert rig.seconds() == {"pod/p": 10}


def test_a_leader_that_reaches_no_other_replica_does_not_count_what_it_may_have_missed(rig):
    rig.start("p")
    rig.pass_time(20)
    rig.other.see(rig.claim("p"), None)
    rig.other_answers = False
    rig.run(9)
    rig.other_answers = True
    rig.stop("p")
    rig.run(30)
    assert rig.seconds() == {"pod/p": 20}


def test_a_write_whose_reply_is_late_dates_from_when_another_replica_saw_it(rig):
    rig.start("p")
    rig.show(unallocated(claim := rig.claim("p")))
    rig.cache.assume_claim(claim)
    rig.run(3)
    rig.other.see(unallocated(claim), claim)
    rig.run(7)
    rig.cache.confirm_claim(claim, claim)
    rig.sync()
    rig.run(20)
    assert rig.seconds() == {"pod/p": 27}


def test_a_replica_that_is_late_or_stuck_changes_nothing_and_delays_nothing_for_long(rig):
    rig.start("p")
    claim = rig.claim("p")
    rig.run(10)
    rig.stop("p")
    rig.run(5)
    rig.other.see(None, claim)
    rig.start("q", "a1")
    rig.run(60)
    rig.other.see(claim, None)
    rig.run(30)
    assert rig.seconds() == {"pod/p": 10, "pod/q": 90}


def test_a_new_leader_ends_a_claim_when_it_saw_it_go_whatever_the_node_and_the_journal_say(rig):
    for name, on in (("unprepared", "a0"), ("never-prepared", "b0"), ("seen-late", "a1")):
        rig.start(name, on)
    rig.silent.add("b")
    rig.run(30)
    claims = {name: rig.claim(name) for name in ("unprepared", "never-prepared", "seen-late")}
    rig.pass_time(2)
    rig.own.see(claims["seen-late"], None)
    rig.pass_time(3)
    rig.stop("seen-late")
    rig.write_journal()
    rig.pass_time(3)
    rig.stop("unprepared")
    rig.stop("never-prepared")
    rig.pass_time(2)
    rig.own.see(claims["unprepared"], None)
    rig.own.see(claims["never-prepared"], None)
    rig.pass_time(10)
    rig.fail_over()
    rig.round()
    assert rig.seconds() == {"pod/unprepared": 40, "pod/never-prepared": 40, "pod/seen-late": 32}


def test_a_long_outage_is_not_charged_to_a_pod_that_had_ended_on_its_node(rig):
    rig.start("p")
    rig.run(30)
    claim = rig.claim("p")
    rig.stop("p")
    rig.pass_time(3000)
    rig.own.see(claim, None)
    rig.fail_over()
    rig.round()
    assert rig.seconds() == {"pod/p": 30}


def test_a_claim_that_came_and_went_with_no_leader_recording_it_is_charged_once(rig):
    rig.pass_time(5)
    rig.start("p", compute=50)
    claim = rig.claim("p")
    for each in (rig.own, rig.other):
        each.see(None, claim)
    rig.pass_time(8)
    for each in (rig.own, rig.other):
        each.see(claim, None)
    rig.stop("p")
    rig.pass_time(5)
    rig.fail_over()
    rig.run(60)
    assert (rig.seconds(), rig.seconds(by="queue")) == ({"claim/p": 4}, {"team": 4})


def test_a_new_leader_dates_a_start_and_a_suspension_from_when_it_saw_them(rig):
    rig.start("old", compute=50)
    rig.run(30)
    rig.pass_time(2)
    rig.start("new", "a1")
    rig.now -= 1
    rig.own.see(None, rig.claim("new"))
    rig.pass_time(9)
    rig.own.see(rig.claim("old"), suspended := rig.granted("old", 50, suspended=True))
    rig.show(suspended)
    rig.pass_time(10)
    rig.fail_over()
    rig.round()
    assert rig.seconds() == {"pod/old": 20, "pod/new": 19}


def test_a_resize_that_no_replica_remembers_dates_from_the_nodes_answer(rig):
    rig.start("p", compute=60)
    rig.run(30)
    rig.pass_time(20)
    rig.show(rig.granted("p", 20, before=60))
    rig.pass_time(10)
    rig.fail_over()
    rig.round()
    assert rig.seconds() == {"pod/p": 50 * 0.6 + 10 * 0.2}


def test_a_refused_suspension_does_not_date_a_slice_that_no_replica_remembers(rig):
    rig.run(30)
    rig.start("p", compute=50)
    rig.pass_time(20)
    rig.show(rig.granted("p", 50, suspended=True, refused=True))
    rig.pass_time(10)
    rig.fail_over()
    rig.round()
    assert rig.seconds() == {"pod/p": 30 * 0.5}


def test_a_size_that_a_slice_had_only_between_two_leaders_is_charged_once(rig):
    rig.start("p", compute=20)
    rig.run(30)
    before, grown, shrunk = rig.claim("p"), rig.granted("p", 80), rig.granted("p", 40)
    for change in ((before, grown), (grown, shrunk)):
        rig.pass_time(10)
        rig.own.see(*change)
        rig.other.see(*change)
    rig.show(shrunk)
    rig.pass_time(10)
    rig.fail_over()
    rig.run(30)
    assert rig.seconds() == {"pod/p": 40 * 0.2 + 10 * 0.8 + 40 * 0.4}


def test_a_new_leader_reads_the_checkpoint_once(rig, monkeypatch):
    rig.fail_over()
    asked, get = [], rig.api.get
    monkeypatch.setattr(rig.api, "get", lambda kind, name: asked.append(name) or get(kind, name))
    asyncio.run(rig.accountant.load_past())
    rig.round()
    assert asked == ["current"]
