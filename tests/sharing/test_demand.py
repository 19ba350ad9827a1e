import pytest

from gpuslice.sharing.demand import PEAK_SECONDS, RECOVERY_SECONDS, Demand


@pytest.mark.parametrize(
    ("asks", "counted"),
    [
        pytest.param([-8, 8], 0, id="a caching allocator frees its cache and asks again"),
        pytest.param([-16, -8, -4, 2], 0, id="a library backs off until it fits"),
        pytest.param([-8, -8], 1, id="the second try is refused too"),
        pytest.param([-8, -8, 1], 1, id="it goes on with something small"),
        pytest.param([-8, 0], 1, id="it only asks how much is free"),
    ],
)
def test_only_a_refusal_with_no_recovery_counts(asks, counted):
    demand = Demand()
    for size in asks:
        demand.refused(0, 1, -size, used=10) if size < 0 else demand.granted(0, 1, size)
    demand.settle(RECOVERY_SECONDS)
    assert (demand.refusals, demand.wanted) == (counted, 18 * counted)


def test_neither_a_late_grant_nor_another_process_is_a_recovery():
    demand = Demand()
    demand.refused(0, 1, 8, used=0)
    demand.granted(0, 2, 8)
    demand.granted(RECOVERY_SECONDS, 1, 8)
    assert demand.refusals == 1


def test_a_peak_outlasts_the_next_reading_and_is_then_forgotten():
    demand = Demand()
    demand.note_used(PEAK_SECONDS - 1, 9)
    assert [demand.peak(n * PEAK_SECONDS, 2) for n in (1, 2)] == [9, 2]
