"""The notation of a numeric column: plain numbers, numbers with a unit, or durations."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, Self

from gapfield.core.arrays import Bools, Doubles
from gapfield.core.table.names import normalize_width
from gapfield.core.table.parsing.numerals import (
    SECONDS_PER_UNIT,
    has_unit,
    infer_decimal_mark,
    is_common_unit,
    normalize_units,
    parse_number,
    split_numeral,
)
from gapfield.core.table.raw_table import DecimalMark
from gapfield.core.table.read_report import CellProblem

ClockFormat = Literal["h:mm", "m:ss", "h:mm:ss"]
"""The meaning of a two-part duration such as `12:30`. Under `h:mm:ss` it is ambiguous."""

_DECIMAL_SAMPLE_SIZE = 1_000
_POINT_GROUP = re.compile(r"(?<![\d.])[1-9]\d{0,2}\.\d{3}(?!\d)")
_NUMBER = r"\d{1,12}(?:[.,]\d{1,9})?"
_CLOCK_DURATION = re.compile(
    r"""(?: (?P<days>-?\d{1,6}) (?:\ ?d(?:ays?)?,?\ \+?|[.:-](?=\d\d:\d\d:))
      | (?P<minus>-) | \+ )?
    (?P<first>\d{1,6}) : (?P<second>[0-5]\d|\d(?=:)) (?: : (?P<third>[0-5]?\d) )?
    (?: [.,] (?P<fraction>\d{1,9}) )?
    (?: \ ? (?: (?P<meridiem>[ap])\.?m\.? | (?P<hours>h|hrs?) | (?P<minutes>mins?) ) )?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ISO_UNITS = ("yr", "mo", "w", "d", "h", "m", "s")
_ISO_DURATION = re.compile(
    r"-?P(?=T?\d)(?:(N)Y)?(?:(N)M)?(?:(N)W)?(?:(N)D)?(?:T(?:(N)H)?(?:(N)M)?(?:(N)S)?)?".replace(
        "N", _NUMBER
    )
)
_TIME_UNIT = "|".join(sorted(SECONDS_PER_UNIT, key=len, reverse=True))
_DURATION_TERM = re.compile(rf"({_NUMBER}) ?({_TIME_UNIT})\.?", re.IGNORECASE)
# In `1h20`, the last number is in the next smaller unit.
_DURATION_TERMS = re.compile(
    rf"-?(?:{_DURATION_TERM.pattern}(?:[,:]? ?(?:and )?(?=\d))?){{1,7}}"
    r"(?:(?<=[hm]) ?(?P<remainder>[0-5]\d))?",
    re.IGNORECASE,
)
# These scale or negate a number, so they are not an implicit unit of the column's plain numbers.
_MODIFIERS = frozenset({"k", "K", "M", "B", "bn", "mn", "million", "billion", "CR", "DR"})
# A seat, an address, a day or a postcode: 12a, 12 Main St, 12 Feb, 1234 AB.
_ALPHANUMERIC_CODE = re.compile(r"\d+([A-Za-z]| ?[A-Z].+| [A-E])")


@dataclass(frozen=True)
class Notation:
    unit: str | None = None
    duration: ClockFormat | None = None
    decimal_comma: bool = False
    """Whether the column has decimal commas that hold in every file, as `1.250 €` and `1.250,5`
    do. In bare numbers such as `1,5`, the comma belongs to the file."""
    percent: bool = False
    """Whether the column has percentages. They are read as fractions."""

    @classmethod
    def from_text_counts(
        cls, text_counts: Mapping[str, int], cell_count: int, decimal: DecimalMark | None = "."
    ) -> Self:
        """Infer the notation of `cell_count` cells, of which `text_counts` are not plain."""
        unit_counts: Counter[tuple[str, ...]] = Counter()
        durations: list[str] = []
        all_codes = True
        for text, count in text_counts.items():
            if _is_duration(text):
                durations.append(text)
            if numeral := split_numeral(text):
                digits, affixes = numeral
                # `pH 7.4` is a measurement, and `Room 12` is not.
                if not affixes.has_label or not digits.isdigit():
                    unit_counts[affixes.units] += count
                    if affixes.units and not _ALPHANUMERIC_CODE.fullmatch(text.strip()):
                        all_codes = False
        duration_count = sum(map(text_counts.__getitem__, durations))
        if 2 * duration_count > cell_count and not _has_single_unit(durations):
            return cls(duration=_infer_column_clock(durations))
        unitless_count = cell_count - sum(text_counts.values()) + unit_counts.pop((), 0)
        all_codes &= not any(map(is_common_unit, chain.from_iterable(unit_counts)))
        if all_codes and len({*map(normalize_units, unit_counts)}) > 1:
            return cls()
        unit = _select_unit(unit_counts, unitless_count, cell_count)
        decimal = infer_decimal_mark(islice(text_counts, _DECIMAL_SAMPLE_SIZE)) or decimal
        if unit is not None:
            return cls(unit, decimal_comma=decimal == ",")
        has_groups = decimal == "," and any(map(_POINT_GROUP.search, text_counts))
        return cls(decimal_comma=has_groups, percent=("%",) in unit_counts)

    @property
    def seconds_per_unit(self) -> float | None:
        """`None` unless the column measures time."""
        if self.duration or self.unit in (None, "m", "M"):
            return 1.0 if self.duration else None
        return SECONDS_PER_UNIT.get(str(self.unit).lower().rstrip("."))

    def parse_cell(self, value: object, decimal: DecimalMark | None) -> float | CellProblem:
        if self.decimal_comma and self.unit and has_unit(value):
            decimal = ","
        number = parse_number(value, decimal, "s" if self.duration else self.unit)
        if isinstance(number, float) or not isinstance(value, str):
            return number
        if self.duration and number in (CellProblem.NOT_A_NUMBER, CellProblem.UNIT_MISMATCH):
            return _parse_duration(value, self.duration, decimal)
        return number


@dataclass(frozen=True)
class Scale:
    """The range of a fitted column, which shows when a query's notation has another meaning."""

    rounded_range: tuple[float, float]
    expected_range: tuple[float, float]
    has_percent: bool
    is_recorded: bool
    """False before format 4, when a column without a unit recorded nothing of its notation."""

    def accepts_percentage(self, fraction: float) -> bool:
        """Whether `27.5%` can only be meant as 0.275, and not as a plain 27.5 of this column."""
        if self.has_percent or fraction == 0:
            return True
        magnitude = max(map(abs, self.rounded_range))
        if not self.is_recorded:
            return magnitude <= 1 or 100 * abs(fraction) > 2 * magnitude
        return magnitude <= 1 and 100 * abs(fraction) > magnitude

    def prefers_number(self, number: float, other_number: float) -> bool:
        """Whether `number` is in the training range, and `other_number` far outside it."""
        (low, high), (far_low, far_high) = self.rounded_range, self.expected_range
        is_other_far = not far_low <= other_number <= far_high
        return self.is_recorded and low <= number <= high and is_other_far

    def detect_missing_percent(self, numbers: Doubles) -> Bools:
        """Mask the plain numbers that are too large to be fractions, as `42` for `42%` is."""
        low, high = self.expected_range
        return (numbers < min(low, 0)) | (numbers > max(high, 0))


def _select_unit(
    unit_counts: Counter[tuple[str, ...]], unitless_count: int, cell_count: int
) -> str | None:
    """Return the most frequent unit, or `None` if cells with units are rare enough to be typos."""
    key_counts: Counter[frozenset[str]] = Counter()
    for units, count in unit_counts.items():
        key_counts[normalize_units(units)] += count
    if not key_counts:
        return None
    top_units = max(
        unit_counts,
        key=lambda units: (key_counts[normalize_units(units)], unit_counts[units], units),
    )
    unit = " ".join(top_units)
    min_share = 0.1
    # An occasional one-letter suffix, as in the house number `12a` or the engine `2.0T`, is a code.
    if len(unit) == 1 and unit.isalpha() and unitless_count:
        min_share = 0.9 if unit.isupper() else 0.5
    is_modifier = unit == "%" or (unitless_count and top_units[-1] in _MODIFIERS)
    return None if is_modifier or key_counts.total() < min_share * cell_count else unit


def _is_duration(text: str) -> bool:
    text = _normalize_duration(text)
    # A number with one capital letter is a code, such as the seat `12D` or the tenor `3M`.
    has_terms = _DURATION_TERMS.fullmatch(text) and not re.fullmatch(r"[\d.]+ ?[A-Z]", text)
    return bool(has_terms or _CLOCK_DURATION.fullmatch(text) or _ISO_DURATION.fullmatch(text))


def _has_single_unit(durations: list[str]) -> bool:
    """Whether all are like `45 min`, so that a plain `45` in a query is in the same unit."""
    numerals = map(split_numeral, durations)
    keys = {numeral and normalize_units(numeral[1].units) for numeral in numerals}
    return len(keys) == 1 and None not in keys


def _infer_column_clock(durations: list[str]) -> ClockFormat:
    texts = map(_normalize_duration, durations)
    matches = [match for text in texts if (match := _CLOCK_DURATION.fullmatch(text))]
    ambiguous_parts = [int(match["first"]) for match in matches if _infer_cell_clock(match) is None]
    if not ambiguous_parts:
        return "h:mm:ss"
    # Media players and stopwatches omit the hours when they are zero.
    has_seconds = any(match["third"] for match in matches)
    return "m:ss" if max(ambiguous_parts) > 24 or has_seconds else "h:mm"


def _infer_cell_clock(match: re.Match[str]) -> ClockFormat | None:
    """Return the meaning of a cell's first two parts, or `None` if it is ambiguous."""
    if any(match[group] for group in ("third", "days", "meridiem", "hours")):
        return "h:mm"
    return "m:ss" if match["fraction"] or match["minutes"] else None


def _normalize_duration(text: str) -> str:
    return (text if text.isascii() else normalize_width(text)).strip()


def _parse_duration(
    text: str, clock: ClockFormat, decimal: DecimalMark | None
) -> float | CellProblem:
    text = _normalize_duration(text)
    if match := _CLOCK_DURATION.fullmatch(text):
        return _parse_clock(match, _infer_cell_clock(match) or clock)
    if match := _ISO_DURATION.fullmatch(text):
        amounts = (amount and amount.replace(",", ".") for amount in match.groups())
        terms, decimal = [*zip(amounts, _ISO_UNITS, strict=True)], "."
    elif match := _DURATION_TERMS.fullmatch(text):
        terms = _DURATION_TERM.findall(text)
        terms.append((match["remainder"], "m" if terms[-1][1] in "hH" else "s"))
    else:
        return CellProblem.NOT_A_DURATION
    seconds = 0.0
    for amount, unit in terms:
        if not isinstance(number := parse_number(amount or 0, decimal), float):
            return number
        seconds += number * SECONDS_PER_UNIT.get(unit.lower(), math.nan)
    return -seconds if text.startswith("-") else seconds


def _parse_clock(match: re.Match[str], clock: ClockFormat) -> float | CellProblem:
    if clock == "h:mm:ss":
        return CellProblem.AMBIGUOUS_DURATION
    first_part, second_part = int(match["first"]), int(match["second"])
    if match["meridiem"]:
        first_part = first_part % 12 + 12 * (match["meridiem"] in "pP")
    scale = 60 if clock == "h:mm" else 1
    whole_seconds = (60 * first_part + second_part) * scale + int(match["third"] or 0)
    seconds = float(f"{whole_seconds}.{match['fraction'] or 0}")
    if match["minus"]:
        return -seconds
    # Python and pandas format minus one hour as `-1 days +23:00:00`.
    return seconds + int(match["days"] or 0) * SECONDS_PER_UNIT["d"]
