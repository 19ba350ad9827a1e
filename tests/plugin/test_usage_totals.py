from pathlib import Path

from gpuslice.api.usage import SliceTotals
from gpuslice.plugin.usage_totals import ENDED_SECONDS, MAX_ENDED, Meter, Totals


def test_the_agents_count_covers_the_time_for_which_the_plugin_was_away():
    totals = Totals()
    totals.of(1, 0).read_total(2, total=1, agent_uptime=500)
    meter = Totals.load(totals.dump()).of(1, 100)
    meter.read_total(100, total=41, agent_uptime=598)
    assert (meter.measured, meter.used) == (100, 41)


def test_the_time_for_which_the_agent_was_away_is_not_measured_even_if_the_slice_was_idle():
    meter = Meter(0)
    meter.read_total(10, total=0, agent_uptime=500)
    meter.read_total(70, total=3, agent_uptime=5)
    assert (meter.measured, meter.used) == (15, 3)


def test_samples_say_nothing_of_a_long_gap_or_of_a_mig_instance():
    meter = Meter(0)
    for now, busy in ((2, 50), (100, 100), (102, None)):
        meter.read_percent(now, busy)
    assert (meter.measured, meter.used) == (2, 1)


def test_an_old_peak_is_no_longer_recent():
    totals = Totals()
    for now, memory in ((0, 9), (200, 4), (250, 2)):
        totals.of(1, now).read_percent(now, 0)
        totals.of(1, now).note_peaks(memory, memory)
    assert [(e.peak_memory, e.recent_memory, e.recent_compute) for e in totals.report(250)] == [(9, 4, 4)]


def test_slices_that_have_ended_are_remembered_within_bounds():
    totals = Totals()
    totals.keep_up({0}, 0)
    totals.keep_up(range(1, MAX_ENDED + 1), 5)
    assert totals.report(7)[0] == SliceTotals(0, age=2000, ended=True)
    totals.keep_up((), 10)
    assert set(totals.meters) == set(range(1, MAX_ENDED + 1))
    totals.keep_up((), 11 + ENDED_SECONDS)
    assert totals.meters == {}


def test_the_totals_of_version_1_are_read():
    totals = Totals.load((Path(__file__).parent / "samples/totals-v1.json").read_bytes())
    assert totals.report(1_800_000_001) == (SliceTotals(7, 90_000, 45_500, 4096, 2048, 50, 1000),)
