"""Reads a column of times, as seconds or as the dates that spreadsheets write.

One cell rarely shows its form: 03/09/2020 has two meanings, and 44075 is a number of seconds or a
spreadsheet's day. So every form is tried on the whole column, and if several are left the user must choose.
"""

import calendar
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

from gpuslice.api.errors import BadInput
from gpuslice.api.times import format_instant
from gpuslice.commands.simulate.table import Row

MOST_SECONDS = 10**11  # well short of a date in milliseconds

_COLUMN = "submit_time"
_ORDERS = ("dmy", "mdy", "ymd")
_DAY = 86_400
_DAY_OF_1970 = 25_569  # as spreadsheets number the days
_LIKELY_DAYS = (36_526, 54_789)  # the years 2000 to 2049
_MONTHS = [name.lower() for name in calendar.month_name[1:]]  # In English, since no locale is set.
_ISO = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<date>(?:\d{1,4}|[a-z]{3,9})(?:[-/., ]{1,2}(?:\d{1,4}|[a-z]{3,9})){2})\.?"
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d{1,9})?))? ?(?P<half>[ap]m)?)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?)?",
    re.ASCII,
)


class SubmitTimes:
    """Collects the column row by row. `form` is seconds, days, dmy, mdy or ymd, or None to work it out."""

    def __init__(self, form: str | None) -> None:
        self.are_days = False
        self._form = form
        self._rows: list[tuple[int, str]] = []
        self._readings: dict[str, list[float]] = {}
        """The times so far, in each form that every row has."""
        self._dated = False

    def add(self, row: Row) -> None:
        text = row.name(_COLUMN)
        dates = _as_date(text, self._form)
        found = dates or self._as_number(row)
        if not self._rows:
            self._readings, self._dated = {form: [] for form in found}, bool(dates)
        if self._dated != bool(dates):
            raise BadInput(f"{_COLUMN} mixes dates and seconds: write every row as the first")
        if self._readings.keys().isdisjoint(found):
            raise BadInput(
                f"{_COLUMN} is {text[:40]!r}, with its day and month in another order than the rows above: "
                "write every row alike"
            )
        self._readings = {form: times for form, times in self._readings.items() if form in found}
        for form, times in self._readings.items():
            times.append(found[form])
        self._rows.append((row.line, text))
        if "days" in found and not self.are_days:
            self.are_days = is_time_of_day(row.number(_COLUMN))

    def seconds(self, path: Path) -> list[float]:
        """Returns each row's time. Raises `BadInput` if the column as a whole still has several meanings."""
        readings = self._readings
        self.are_days = "days" in readings and (self.are_days or len(readings) == 1)
        if self.are_days:
            return readings["days"]
        for index, (line, text) in enumerate(self._rows if len(readings) > 1 else ()):
            if len({times[index] for times in readings.values()}) > 1:
                meanings = " or ".join(
                    f"{text} seconds" if form == "seconds" else format_instant(times[index])[:10]
                    for form, times in readings.items()
                )
                numbered = ", as a spreadsheet numbers its days" * ("days" in readings)
                raise BadInput(
                    f"{path}, line {line}: {_COLUMN} is {text[:40]!r}, which could be {meanings}{numbered}: "
                    f"give --time-format {' or '.join(readings)}"
                )
        return next(iter(readings.values()))

    def _as_number(self, row: Row) -> dict[str, float]:
        text = row.text(_COLUMN)
        try:
            number = row.number(_COLUMN)
        except BadInput as error:
            if not str(error).endswith("write a number"):
                raise
            order = f", in the order {self._form}" * (self._form in _ORDERS)
            raise BadInput(
                f"{_COLUMN} is {text[:40]!r}: write seconds, or a date such as 2020-09-01 14:30:00{order}"
            ) from None
        seconds = (number - _DAY_OF_1970) * _DAY if self._form == "days" else number
        if not 0 <= seconds <= MOST_SECONDS:
            cause = "no day since 1970" if self._form == "days" else "thousands of years"
            raise BadInput(f"{_COLUMN} is {text}, which is {cause}: write seconds")
        found = {"seconds": abs(float(number))}
        if self._form == "days" or _LIKELY_DAYS[0] <= number < _LIKELY_DAYS[1]:
            found["days"] = round(float((number - _DAY_OF_1970) * _DAY), 3)
        elif re.fullmatch("20[0-9]{6}", text):
            with suppress(ValueError):
                found["ymd"] = _iso(text)
        if self._form is None:
            return found
        if self._form not in found:
            raise BadInput(f"{_COLUMN} is {text}, which is no date: correct it, or --time-format")
        return {self._form: found[self._form]}


def is_time_of_day(number: Decimal) -> bool:
    """Returns whether this is a whole number of seconds, written to many places as a fraction of a day."""
    seconds, places = number * _DAY, -int(number.normalize().as_tuple().exponent)
    return places >= 8 and abs(seconds - round(seconds)) <= _DAY * Decimal(10) ** -min(places, 10)


def _as_date(text: str, form: str | None) -> dict[str, float]:
    """Returns the time in each order that makes the text a date. A plain date is the same in every order."""
    if _ISO.match(text):
        with suppress(ValueError):
            return dict.fromkeys(_ORDERS, _iso(text))
    if not (match := _DATE.fullmatch(" ".join(text.lower().split()))):
        return {}
    found, parts = {}, re.findall(r"\w+", match["date"])
    for order in _ORDERS:
        with suppress(ValueError, OverflowError):
            found[order] = (_midnight(dict(zip(order, parts, strict=True))) + _time(match)).timestamp()
    if any(map(str.isalpha, parts)) and "dmy" in found:  # No spreadsheet writes 20-Sep-01 for the year 2020.
        found = {"dmy": found["dmy"]}
    if len(found) == 1 and (len(parts[0]) == 4 or any(map(str.isalpha, parts))):
        return dict.fromkeys(_ORDERS, *found.values())
    return {order: time for order, time in found.items() if form not in _ORDERS or order == form}


def _iso(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _midnight(parts: dict[str, str]) -> datetime:
    year, month, day = parts["y"], parts["m"], parts["d"]
    if len(year) not in (2, 4) or len(day) > 2:
        raise ValueError(year)
    number = next((n for n, name in enumerate(_MONTHS, 1) if name.startswith(month)), None) or int(month)
    return datetime(int(year) + 2000 * (len(year) == 2), number, int(day), tzinfo=UTC)


def _time(match: re.Match[str]) -> timedelta:
    """Returns the time since midnight, in UTC."""
    hour = int(match["hour"] or 0)
    if hour > (12 if match["half"] else 23):
        raise ValueError(hour)
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    offset = timedelta(hours=int(match["hours"] or 0), minutes=int(match["minutes"] or 0))
    seconds = float((match["second"] or "0").replace(",", "."))
    local = timedelta(hours=hour, minutes=int(match["minute"] or 0), seconds=seconds)
    return local + offset if match["sign"] == "-" else local - offset
