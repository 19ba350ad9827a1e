from hypothesis import given
from hypothesis import strategies as st

from gpuslice.sharing.ledger import Ledger


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 120), st.integers(0, 50), st.booleans())))
def test_neither_grants_nor_ceilings_ever_pass_the_size(orders):
    ledger, model = Ledger(100), {}
    for holder, least, extra, dies in orders:
        room = 100 - sum(held for other, held in model.items() if other != holder)
        granted = ledger.ask(holder, least, least + extra)
        assert granted == (min(least + extra, room) if least <= room else None)
        if granted is not None:
            model[holder] = granted
        if dies:
            ledger.release(holder)
            model.pop(holder, None)
        assert ledger.used == sum(model.values()) <= sum(ledger.ceilings().values()) <= 100


def test_an_overdrawn_slice_may_keep_and_free_but_not_grow():
    ledger = Ledger(100)
    ledger.ask(1, 60, 60)
    ledger.unseen = 70
    assert (ledger.free, ledger.ask(1, 61, 61), ledger.ask(1, 60, 60), ledger.ask(1, 10, 10)) == (
        0,
        None,
        60,
        10,
    )
    assert ledger.free == 20


def test_the_peak_remembers_what_was_freed_since_it_was_reset():
    ledger = Ledger(100)
    ledger.keep(1, 90)
    ledger.keep(1, 60)
    ledger.reset_peaks()
    ledger.ask(1, 70, 70)
    ledger.keep(1, 10)
    assert (ledger.peak(1), ledger.held(1)) == (70, 10)
