"""A launch-bound slice is charged for its kernels, and not for the gaps between them."""

from hypothesis import given
from hypothesis import strategies as st

from gpuslice.sharing import sparse
from gpuslice.sharing.adaptive import Adaptive
from gpuslice.sharing.meter import BUSY, IDLE, Meter
from gpuslice.sharing.policy import MS, NEVER, Settings


def metered(*busy):
    """20 ms in which each name is one busy process of that slice."""
    meter = Meter(0)
    for name in busy:
        meter.add(name)
    meter.read(20 * MS, [(0, name, IDLE, BUSY) for name in busy])
    return meter.uses


def corrected(uses, time, work, gaps):
    report = sparse.Sparse()
    report.add(time, work, gaps)
    sparse.correct(uses, {"sparse": report})
    return {name: use.charge / MS for name, use in uses.items()}


def test_alone_it_pays_for_its_kernels():
    assert corrected(metered("sparse"), 20 * MS, 3 * MS, 17 * MS) == {"sparse": 3}


def test_a_busy_neighbour_pays_for_the_turns_that_it_left():
    assert corrected(metered("sparse", "busy"), 20 * MS, 3 * MS, 17 * MS) == {"sparse": 3, "busy": 17}


def test_one_process_does_not_excuse_another_of_the_same_slice():
    assert corrected(metered("sparse", "sparse"), 20 * MS, 3 * MS, 17 * MS) == {"sparse": 13}


def test_a_report_that_comes_late_is_kept_but_no_more_than_a_few_milliseconds_of_it():
    report = sparse.Sparse()
    report.add(1000 * MS, 0, 1000 * MS)
    charges = []
    for _ in range(3):
        uses = metered("sparse")
        sparse.correct(uses, {"sparse": report})
        charges.append(uses["sparse"].charge / MS)
    assert charges == [0, 10, 20]


@given(st.tuples(*[st.integers(0, 1 << 64)] * 3), st.integers(0, 4))
def test_no_report_makes_a_charge_negative_or_more_than_the_time_that_passed(report, neighbours):
    charges = corrected(metered("sparse", *map(str, range(neighbours))), *report)
    assert min(charges.values()) >= 0 and sum(charges.values()) <= 20


def gate_beside_training(gaps):
    policy = Adaptive(Settings(), 0)
    policy.set_share("sparse", 75, 100)
    policy.set_share("busy", 25, 100)
    for step in range(1, 10):
        uses = metered("sparse", "busy")
        corrected(uses, 20 * MS, 2 * MS, gaps)
        gates = policy.step(step * 20 * MS, uses)
    return gates["sparse"]


def test_others_yield_to_it_only_while_waiting_for_its_turns_costs_it_its_guarantee():
    assert not gate_beside_training(gaps=16 * MS).heeded
    assert gate_beside_training(gaps=8 * MS).heeded


def test_only_a_slice_with_no_neighbour_and_no_limit_has_an_unbounded_queue():
    def depth(*limits):
        policy = Adaptive(Settings(), 0)
        for name, limit in enumerate(limits):
            policy.set_share(str(name), 10, limit)
        return policy.step(20 * MS, metered(*map(str, range(len(limits)))))["0"].depth

    assert depth(100) == NEVER
    assert max(depth(50), depth(100, 100)) <= 15 * MS
