from collections import Counter
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from gpuslice.sharing.meter import BUSY, IDLE, WAITING, Meter
from gpuslice.sharing.policy import MS

OWNERS = "aabc"  # The slice of each of four processes.
TICK = 12 * MS  # Divisible by any number of them.


def meter_of(*names):
    meter = Meter(0)
    for name in names:
        meter.add(name)
    return meter


@given(st.lists(st.tuples(st.tuples(*[st.sampled_from([IDLE, WAITING, BUSY])] * 4), st.booleans())))
def test_time_shared_by_k_processes_counts_a_kth_for_each_however_often_it_is_read(ticks):
    meter, edges, states = meter_of(*OWNERS), [], [IDLE] * 4
    expected, charged = Counter(), Counter()
    for tick, (after, read) in enumerate([*ticks, ((IDLE,) * 4, True)]):
        edges += [(tick * TICK, *change) for change in zip(OWNERS, states, after, strict=True)]
        states = after
        for owner, state in zip(OWNERS, states, strict=True):
            expected[owner] += Fraction(TICK, states.count(BUSY)) if state == BUSY else 0
        if read:
            meter.read((tick + 1) * TICK, edges)
            edges = []
            charged.update({name: use.charge for name, use in meter.uses.items()})
    assert charged == expected


def test_a_burst_spans_waits_and_short_pauses_and_ends_at_a_long_one():
    meter = meter_of("a")
    story = [(0, BUSY), (3, IDLE), (4, WAITING), (20, BUSY), (22, IDLE), (30, BUSY)]
    before = [IDLE] + [state for _, state in story]
    meter.read(31 * MS, [(ms * MS, "a", was, state) for (ms, state), was in zip(story, before, strict=False)])
    assert (meter.uses["a"].bursts, meter.uses["a"].burst) == ([5 * MS], 1 * MS)
