"""Parsing and formatting of dates, represented as days since the Unix epoch."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, time, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapfield.core.arrays import Doubles
from gapfield.core.table.raw_table import Cells, to_doubles
from gapfield.core.table.read_report import CellProblem

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_YEAR = r"(?:[12]\d{3}|\d\d)"
_ISO_DATE = re.compile(
    r"^(19|20)\d\d-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(?P<zone>Z|[+-]\d\d:\d\d)?)?$"
)
# A group's name lists the parts of the date in it: year, month and day. `ab` is either order.
_DATE = re.compile(
    rf"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{{0,6}},?\ )?
    (?: (?P<ymd> [12]\d{{3}} (?: (?P<dash>[-/.]) \d\d? (?P=dash) {_DAY} | 年 \d\d? 月 {_DAY} 日 ) )
      | (?P<aby> (?P<first>{_DAY}) (?P<separator>[-/.]) (?P<second>{_DAY}) (?P=separator) {_YEAR} )
      | (?P<dmy> {_DAY} (?:st|nd|rd|th|\.)? [-/\ ]? {_MONTH} ,? [-/\ ]? {_YEAR} )
      | (?P<mdy> {_MONTH} \ {_DAY} (?:st|nd|rd|th)? ,? \ {_YEAR} )
      | (?P<my> {_MONTH} [-\ ] [12]\d{{3}} )
      | (?P<ym> (?:19|20)\d\d - (?:0[1-9]|1[0-2]) )
    )
    (?: (?:T|,?\ ) (?P<hour>\d\d?) : (?P<minute>\d\d) (?: : (?P<seconds>\d\d(?:[.,]\d{{1,9}})?) )?
        (?: \ ?(?P<half>[ap])m )?
        (?: \ ?(?:Z|UTC|GMT|(?P<zone_hours>[+-]\d\d) (?: :?(?P<zone_minutes>\d\d) )? ) )? )?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LAYOUTS = ("ymd", "aby", "dmy", "mdy", "my", "ym")
_PART = re.compile(rf"\d+|{'|'.join(_MONTHS)}")
_CENTURY_PIVOT = 50
"""A two-digit year from this one on is in the 20th century."""
_EXCEL_EPOCH = -25_569
_EXCEL_SERIALS = (10_000, 80_000)
"""From 1927 to 2119. A smaller number is more likely a year or a count."""
_TICKS_PER_DAY = {4.2e9: 86_400, 1e14: 86_400e3, 1e17: 86_400e6, 1e19: 86_400e9}
"""By the maximum magnitude of a Unix time in seconds, milli-, micro- and nanoseconds."""
_MIN_UNIX_TIME = 1e8
# Arrow's fixed cost per column equals that of parsing about this many cells individually.
_MIN_CELLS_TO_VECTORIZE = 20


def is_date(value: object) -> bool:
    return _match_date(value) is not None


def infer_day_first(values: Iterable[object]) -> bool | None:
    """Return whether the day precedes the month, or `None` if that is unknown or inconsistent."""
    matches = map(_match_date, values)
    orders = {_infer_cell_day_first(match) for match in matches if match and match["first"]}
    orders.discard(None)
    return orders.pop() if len(orders) == 1 else None


def parse_date(value: object, day_first: bool | None) -> float | CellProblem:
    """Parse one cell. `day_first` applies only if both orders give a valid date."""
    match = _match_date(value)
    if match is None:
        return CellProblem.NOT_A_DATE
    if not match["first"] or int(match["first"]) == int(match["second"]):
        day_first = False
    elif (cell_day_first := _infer_cell_day_first(match)) is not None:
        day_first = cell_day_first
    if day_first is None:
        return CellProblem.AMBIGUOUS_DATE
    try:
        return (_build_datetime(match, day_first) - _EPOCH) / timedelta(days=1)
    except (ValueError, OverflowError):
        return CellProblem.NOT_A_DATE


def _build_datetime(match: re.Match[str], day_first: bool) -> datetime:
    """Assemble the parts that the pattern has found. A general parser takes 60 µs for a cell."""
    layout = next(filter(match.__getitem__, _LAYOUTS))
    order = layout.replace("ab", "dm" if day_first else "md")
    parts = dict(zip(order, _PART.findall(match[layout].lower()), strict=True))
    year, month = int(parts["y"]), parts["m"]
    if len(parts["y"]) == 2:
        year += 1900 if year >= _CENTURY_PIVOT else 2000
    month_number = int(month) if month.isdigit() else _MONTHS.index(month) + 1
    day = datetime(year, month_number, int(parts.get("d", 1)), tzinfo=UTC)
    if match["hour"] is None:
        return day
    hour, zone = int(match["hour"]), UTC
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] in "pP") if hour <= 12 else 24
    if offset := match["zone_hours"]:
        minutes = int(offset[0] + (match["zone_minutes"] or "0"))
        zone = timezone(timedelta(hours=int(offset), minutes=minutes))
    seconds, _, fraction = (match["seconds"] or "0").replace(",", ".").partition(".")
    microseconds = int(fraction[:6].ljust(6, "0"))
    clock = time(hour, int(match["minute"]), int(seconds), microseconds, zone)
    return datetime.combine(day, clock)


def parse_serial_dates(numbers: Doubles) -> Doubles:
    """Read Excel serials, YYYYMMDD and Unix times by magnitude. Other numbers give NaN."""
    magnitudes, days = np.abs(numbers), np.full(len(numbers), np.nan)
    for max_magnitude, ticks_per_day in reversed(_TICKS_PER_DAY.items()):
        days = np.where(magnitudes < max_magnitude, numbers / ticks_per_day, days)
    days[magnitudes < _MIN_UNIX_TIME] = np.nan
    if ((magnitudes > 1e11) & (magnitudes < 1e13)).any():
        # Among milliseconds, the midnights around 1970 are as small as times in seconds.
        midnight_mask = (magnitudes < min(_TICKS_PER_DAY)) & (numbers % 86_400e3 == 0)
        days[midnight_mask] = numbers[midnight_mask] / 86_400e3
    excel_mask = (numbers >= _EXCEL_SERIALS[0]) & (numbers < _EXCEL_SERIALS[1])
    days[excel_mask] = numbers[excel_mask] + _EXCEL_EPOCH
    compact_mask = (numbers >= 19e6) & (numbers < 22e6) & (numbers % 1 == 0)
    values, inverse = np.unique(numbers[compact_mask].astype(np.int64), return_inverse=True)
    parsed = [parse_date(f"{n // 10_000}-{n // 100 % 100}-{n % 100}", False) for n in values]
    days[compact_mask] = np.array([n if isinstance(n, float) else np.nan for n in parsed])[inverse]
    return days


def parse_iso_dates(cells: Cells) -> Doubles | None:
    """Vectorized `parse_date`. Return `None` unless all non-null cells are ISO 8601 dates."""
    if isinstance(cells, list):
        if len(cells) < _MIN_CELLS_TO_VECTORIZE:
            return None
        first_cell = next((cell for cell in cells if cell is not None and cell == cell), None)
    elif pa.types.is_string(cells.type) and cells.null_count < len(cells):
        first_cell = (cells if cells[0].is_valid else cells.drop_null())[0].as_py()
    else:
        return None
    if not (isinstance(first_cell, str) and (match := _ISO_DATE.match(first_cell))):
        return None
    try:
        texts = pa.array(cells, pa.string(), from_pandas=True) if isinstance(cells, list) else cells
        if not pc.all(pc.match_substring_regex(texts, _ISO_DATE.pattern)).as_py():
            return None
        nanoseconds = texts.cast(pa.timestamp("ns", match["zone"] and "UTC")).cast(pa.int64())
    except (pa.ArrowException, UnicodeError):
        return None
    return to_doubles(pc.divide(nanoseconds, 1_000)) / 86_400e6


def format_date(days: float) -> str:
    timestamp = _EPOCH + timedelta(seconds=round(days * 86_400, 3))
    return timestamp.replace(tzinfo=None).isoformat().removesuffix("T00:00:00")


def _match_date(value: object) -> re.Match[str] | None:
    return _DATE.fullmatch(value.strip()) if isinstance(value, str) else None


def _infer_cell_day_first(match: re.Match[str]) -> bool | None:
    if int(match["second"]) > 12:
        return False
    # Locales that separate with periods put the day first.
    return True if int(match["first"]) > 12 or match["separator"] == "." else None
