"""Reads the jobs of a queueing trace, in the columns of SenseTime's Helios or of Microsoft's ITP."""

import random
import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path

import msgspec

from gpuslice.api.errors import BadInput
from gpuslice.api.times import format_instant
from gpuslice.commands.simulate.submit_times import MOST_SECONDS, SubmitTimes, is_time_of_day
from gpuslice.commands.simulate.table import Row, read_table

_COLUMNS = ("job_id", "submit_time", "duration", "gpu_num")
_OTHER_NAMES = {"submit_time": "submission_time", "gpu_num": "num_gpu", "team": "vc"}
_CLOCK = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d{1,9})?)", re.ASCII)
_MOST_GPUS = 10**9


class TraceJob(msgspec.Struct, frozen=True):
    """One job of a trace, with its times in seconds. `user` and `cpus` serve only to find similar jobs."""

    name: str
    submitted: float
    duration: float
    gpus: int
    user: str = ""
    cpus: str = ""
    team: str = ""


def read_jobs(
    path: Path,
    cluster_gpus: int,
    time_format: str | None = None,
    note: Callable[[str], None] = lambda _: None,
    *,
    teams: bool = False,
) -> list[TraceJob]:
    """Returns the jobs in the order of the rows. A job that the empty cluster could not hold is a bad row.

    With `teams`, each must name its team.
    """
    names: set[str] = set()
    times, in_days = SubmitTimes(time_format), list[Row]()

    def read(row: Row) -> TraceJob:
        name, gpus = row.name("job_id"), row.whole("gpu_num", _MOST_GPUS)
        if name in names:
            raise BadInput(f"job {name} is listed twice: rename or remove one")
        names.add(name)
        if gpus > cluster_gpus:
            raise BadInput(
                f"job {name} needs {gpus} GPUs, and the cluster has {cluster_gpus}: raise --node-count"
            )
        times.add(row)
        cpus = str(row.number("cpu_num").normalize()) if row.text("cpu_num") else ""
        duration = _duration(row)
        if not in_days and not duration.is_integer() and is_time_of_day(Decimal(str(duration))):
            in_days.append(row)
        return TraceJob(
            name, 0, duration, gpus, row.text("user"), cpus, team_name(row.name("team")) if teams else ""
        )

    jobs = read_table(path, (*_COLUMNS, "team") if teams else _COLUMNS, read, _OTHER_NAMES)
    submitted = times.seconds(path)
    if times.are_days and in_days:  # That is what a spreadsheet gives for one date less another.
        raise BadInput(
            f"{path}, line {in_days[0].line}: duration is {in_days[0].text('duration')}, which looks like "
            "days, as submit_time is: multiply it by 86400, to give seconds"
        )
    if times.are_days and not time_format:
        note(f"submit_time is read as a spreadsheet's dates, from {format_instant(min(submitted))} on")
    return [msgspec.structs.replace(job, submitted=at) for job, at in zip(jobs, submitted, strict=True)]


def team_name(text: str) -> str:
    """Returns one spelling for names that differ only in case or in Unicode's forms."""
    if not (name := unicodedata.normalize("NFKC", text).casefold()).isprintable():
        raise BadInput(f"the team {text[:40]!r} has a character that cannot be shown: remove it")
    return name


def jittered(jobs: Sequence[TraceJob], seed: int) -> list[TraceJob]:
    """Returns the jobs, each delayed by under a minute.

    That moves a mean wait by up to a third, so average a few runs.
    """
    chance = random.Random(seed)
    return [msgspec.structs.replace(job, submitted=job.submitted + chance.randrange(60)) for job in jobs]


def _duration(row: Row) -> float:
    text = row.text("duration")
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if ":" in text:
        raise BadInput(
            f"duration is {text[:40]!r}: write seconds, or hours, minutes and seconds as in 1:30:00"
        )
    if (seconds := row.number("duration")) > MOST_SECONDS:
        raise BadInput(f"duration is {text}, which is thousands of years: write seconds")
    return abs(float(seconds))
