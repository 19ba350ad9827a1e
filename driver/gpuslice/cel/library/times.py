"""Durations and timestamps. A selector has no clock, so these come only from literals and attributes."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from fractions import Fraction
from zoneinfo import ZoneInfo

from gpuslice.cel.errors import Failure, shown
from gpuslice.cel.library.overloads import declare, function
from gpuslice.cel.values import Duration, Timestamp, to_int

SECOND = 10**9

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FIRST_SECOND, _LAST_SECOND = -62135596800, 253402300799
_UNITS = {"ns": 1, "us": 10**3, "\u00b5s": 10**3, "\u03bcs": 10**3, "ms": 10**6, "s": SECOND}
_UNITS |= {"m": 60 * SECOND, "h": 3600 * SECOND}
_SPAN = re.compile(rf"([0-9]{{1,30}}(?:\.[0-9]{{0,30}})?|\.[0-9]{{1,30}})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_SPAN.pattern})+)")
_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:[.,](\d+))?(Z|[+-]\d\d:\d\d)", re.ASCII)


@function("duration", "string -> duration", cost=lambda text: 10 * len(text))
def _read_duration(text: str) -> Duration:
    if not _DURATION.fullmatch(text):
        raise Failure(f'{shown(text)} is not a duration: write it as in "1h30m"')
    nanos = sum(int(Fraction(number) * _UNITS[unit]) for number, unit in _SPAN.findall(text))
    return Duration(to_int(-nanos if text.startswith("-") else nanos))


def _instant(nanos: int) -> Timestamp:
    if not _FIRST_SECOND <= nanos // SECOND <= _LAST_SECOND:
        raise Failure("timestamp overflow: the year must be from 1 to 9999")
    return Timestamp(nanos)


@function("timestamp", "string -> timestamp")
def read_timestamp(text: str) -> Timestamp:
    if form := _RFC_3339.fullmatch(text):
        with suppress(ValueError):
            seconds = (datetime.fromisoformat(form[1] + form[3]) - _EPOCH) // timedelta(seconds=1)
            return _instant(seconds * SECOND + int((form[2] or "")[:9].ljust(9, "0")))
    raise Failure(f'{shown(text)} is not a timestamp: write it as in "2026-01-31T12:00:00Z"')


def _decimals(nanos: int) -> str:
    return f".{nanos % SECOND:09d}".rstrip("0").rstrip(".")


@function("string", "duration -> string")
def write_duration(duration: Duration) -> str:
    nanos = abs(duration.nanos)
    return f"{'-' if duration.nanos < 0 else ''}{nanos // SECOND}{_decimals(nanos)}s"


@function("string", "timestamp -> string")
def write_timestamp(instant: Timestamp) -> str:
    return f"{_local(instant, 'UTC').isoformat()[:19]}{_decimals(instant.nanos)}Z"


def _zone(name: str) -> tzinfo:
    if name in ("", "UTC"):
        return UTC
    if offset := re.fullmatch(r"([+-]?)([0-9]{1,2}):([0-9]{1,2})", name):
        span = timedelta(hours=int(offset[2]), minutes=int(offset[3]))
        return timezone(-span if offset[1] == "-" else span)
    if not re.fullmatch(r"[A-Za-z0-9_+/-]{1,64}", name):
        raise ValueError(name)
    return ZoneInfo(name)


def _local(instant: Timestamp, zone: str) -> datetime:
    try:
        return (_EPOCH + timedelta(microseconds=instant.nanos // 1000)).astimezone(_zone(zone))
    except (ValueError, KeyError, OSError, OverflowError):
        raise Failure(f'no time in zone {shown(zone)}: write a zone as "Europe/Oslo" or "+01:00"') from None


def _declare_field(name: str, read: Callable[[datetime], int], unit: str = "") -> None:
    declare(name, "timestamp -> int", lambda instant: read(_local(instant, "UTC")), cost=lambda _: 10)
    declare(name, "timestamp, string -> int", lambda *both: read(_local(*both)), cost=lambda *_: 1000)
    if unit:
        declare(name, "duration -> int", lambda duration: int(Fraction(duration.nanos, _UNITS[unit])))


_declare_field(".getFullYear", lambda moment: moment.year)
_declare_field(".getMonth", lambda moment: moment.month - 1)
_declare_field(".getDate", lambda moment: moment.day)
_declare_field(".getDayOfMonth", lambda moment: moment.day - 1)
_declare_field(".getDayOfYear", lambda moment: moment.timetuple().tm_yday - 1)
_declare_field(".getDayOfWeek", lambda moment: moment.isoweekday() % 7)
_declare_field(".getHours", lambda moment: moment.hour, "h")
_declare_field(".getMinutes", lambda moment: moment.minute, "m")
_declare_field(".getSeconds", lambda moment: moment.second, "s")
_declare_field(".getMilliseconds", lambda moment: moment.microsecond // 1000, "ms")

declare("timestamp", "int -> timestamp", lambda seconds: _instant(seconds * SECOND))
declare("int", "timestamp -> int", lambda instant: instant.nanos // SECOND)
declare("int", "duration -> int", lambda duration: duration.nanos)
declare("+", "duration, duration -> duration", lambda a, b: Duration(to_int(a.nanos + b.nanos)))
declare(
    "+",
    "timestamp, duration -> timestamp; duration, timestamp -> timestamp",
    lambda a, b: _instant(a.nanos + b.nanos),
)
declare(
    "-",
    "duration, duration -> duration; timestamp, timestamp -> duration",
    lambda a, b: Duration(to_int(a.nanos - b.nanos)),
)
declare("-", "timestamp, duration -> timestamp", lambda a, b: _instant(a.nanos - b.nanos))
