"""The times of a queueing trace, as spreadsheets write them."""

from datetime import UTC, datetime

import pytest

from gpuslice.api.errors import BadInput
from gpuslice.commands.simulate.queue_trace import read_jobs
from tests.cli.running import gpuslice


def at(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


@pytest.fixture
def trace(tmp_path):
    def trace(*times, duration="60"):
        rows = (f'job-{number},"{time}","{duration}",1\n' for number, time in enumerate(times))
        (tmp_path / "jobs.csv").write_text("job_id,submit_time,duration,gpu_num\n" + "".join(rows))
        return tmp_path / "jobs.csv"

    return trace


def submitted(path, form=None):
    return [job.submitted for job in read_jobs(path, 8, form)]


@pytest.mark.parametrize(
    "text",
    [
        "2021/03/04 15:20:00",
        "2021-3-4 15:20",
        "2021.03.04 15:20",
        "2021-03-04 15:20:00 UTC",
        "2021/03/04 10:20:00 -05:00",
        "4-Mar-21 3:20 PM",
        "4 March 2021 15:20",
        "Mar 4, 2021, 3:20:00\u202fPM",
        "Thursday, March 4, 2021 3:20 PM",
        "44259.6388888889",
        "44259,6388888889",
    ],
)
def test_a_date_with_one_meaning_is_read(trace, text):
    assert submitted(trace(text)) == [at(2021, 3, 4, 15, 20)]


@pytest.mark.parametrize(
    ("times", "first"),
    [
        (["04/03/2021", "25/03/2021"], at(2021, 3, 4)),
        (["04/03/2021", "4/25/2021 12:05 AM"], at(2021, 4, 3)),
        (["4/3/21 12:05 AM", "4/25/21"], at(2021, 4, 3, 0, 5)),
        (["03.03.2021", "04.04.2021"], at(2021, 3, 3)),
        (["44259", "44259.6388888889"], at(2021, 3, 4)),
        (["44259", "100"], 44259),
        (["44259.6388888889", "100"], 44259.6388888889),
    ],
)
def test_one_row_settles_the_form_of_the_others(trace, times, first):
    assert submitted(trace(*times))[0] == first


@pytest.mark.parametrize(
    ("text", "meanings"),
    [
        ("04/03/2021", {"dmy": at(2021, 3, 4), "mdy": at(2021, 4, 3)}),
        ("21/03/04", {"dmy": at(2004, 3, 21), "ymd": at(2021, 3, 4)}),
        ("44259.5", {"seconds": 44259.5, "days": at(2021, 3, 4, 12)}),
        ("20210304", {"seconds": 20210304, "ymd": at(2021, 3, 4)}),
    ],
)
def test_what_has_two_meanings_is_not_guessed(trace, text, meanings):
    with pytest.raises(BadInput, match=f"line 2: .*{text}.* give --time-format {' or '.join(meanings)}$"):
        submitted(trace(text))
    assert {form: submitted(trace(text), form)[0] for form in meanings} == meanings


@pytest.mark.parametrize(
    ("times", "form", "words"),
    [
        (["25/03/2021", "03/25/2021"], None, "line 3: .* in another order than the rows above"),
        (["03/25/2021"], "dmy", "line 2: .* in the order dmy"),
        (["31/02/2021"], None, "a date such as 2020-09-01 14:30:00"),
        (["4 Mar 2021 15:20 PM"], None, "a date such as"),
        (["4 Mar 2021 15:20 CET"], None, "a date such as"),
        (["15:20:00"], None, "a date such as"),
        (["########"], None, "a date such as"),
        (["60"], "days", "no day since 1970"),
        (["60"], "dmy", "no date"),
    ],
)
def test_a_time_that_cannot_be_read_is_named(trace, times, form, words):
    with pytest.raises(BadInput, match=words):
        submitted(trace(*times), form)


def test_a_duration_may_be_hours_minutes_and_seconds_but_not_days(trace):
    assert read_jobs(trace("0", duration="26:01:30"), 8)[0].duration == 93_690
    with pytest.raises(BadInput, match="as in 1:30:00"):
        submitted(trace("0", duration="1:30"))
    with pytest.raises(BadInput, match=r"line 2: duration is 0\.0833333333, which looks like days"):
        submitted(trace("44259.6388888889", duration="0.0833333333"))


def test_the_command_says_that_it_read_day_numbers_and_takes_the_format(trace):
    ran = gpuslice("simulate", "queue", "--node-count=1", "--jobs", trace("44259.6388888889"))
    assert (ran.status, "dates, from 2021-03-04T15:20:00Z" in ran.err) == (0, True)
    ambiguous = ("simulate", "queue", "--node-count=1", "--jobs", trace("04/03/2021"))
    assert (gpuslice(*ambiguous).status, gpuslice(*ambiguous, "--time-format=mdy").status) == (2, 0)
