"""Dates and times, as days since 1970 in UTC.

`inputs/datetimes.py` derives a method's inputs from a `datetime` feature. A date that is declared
`numeric` is a plain quantity.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from gapfield.core.arrays import Doubles
from gapfield.core.table.column import Column
from gapfield.core.table.encoders.base import EncodedFeature, Encoder, IgnoreReason, split_name
from gapfield.core.table.encoders.numeric import QuantityFeature, round_to_15_digits
from gapfield.core.table.parsed_column import ParsedColumn
from gapfield.core.table.parsing.dates import format_date, is_date, parse_serial_dates
from gapfield.core.table.read_report import CellProblem, ReadReport

_WRITABLE_DAYS = (-400_000, 400_000)
_MAX_AMBIGUOUS_FRACTION = 0.1
_INFERRED_SERIAL_DAYS = (-25_567, 36_525)
"""From 1900 to 2070: where a column of numbers must lie to be taken for dates."""
_DATE_NAME = re.compile(r"(.+ )?(date|datetime|timestamp|at)|(date|timestamp) .+|dob|ts")


class _DaysFeature(QuantityFeature):
    def format_value(self, value: float) -> str:
        return format_date(np.clip(value, *_WRITABLE_DAYS))


class DatetimeFeature(_DaysFeature):
    kind: Literal["datetime"]
    day_first: bool | None = None
    """Whether the day precedes the month in the training data; `None` if unknown."""
    declared: bool = False
    """If not, an unreadable date counts as missing, whatever `bad_values` says."""

    @property
    def expected_range(self) -> tuple[float, float]:
        return -sys.float_info.max, sys.float_info.max


class DatetimeEncoder(Encoder[DatetimeFeature]):
    feature_class = DatetimeFeature

    @classmethod
    def from_column(cls, column: Column, declared: bool = True) -> Self:
        day_first = None if column.iso_dates is not None else column.day_first
        name = column.name
        return cls(
            [DatetimeFeature(name=name, kind="datetime", day_first=day_first, declared=declared)]
        )

    @classmethod
    def infer(cls, column: Column) -> Self | IgnoreReason | None:
        if not (has_dates(column) or _has_serial_dates(column)):
            return None
        encoder = cls.from_column(column, declared=False)
        if column.iso_dates is None and encoder.feature.day_first is None:
            problems = [problem for _, problem in encoder._parse_column(column).problems]
            ambiguous_count = problems.count(CellProblem.AMBIGUOUS_DATE)
            if ambiguous_count > _MAX_AMBIGUOUS_FRACTION * len(column.value_counts):
                return IgnoreReason.AMBIGUOUS_DATE
        return encoder

    def transform(self, column: Column, report: ReadReport) -> Sequence[Doubles]:
        parsed = self._parse_column(column)
        problems = {problem for _, problem in parsed.problems}
        is_strict = self.feature.declared or CellProblem.CONFLICTING_DATE_ORDER in problems
        return [parsed.collect_values(report, lenient=not is_strict)]

    def fit(self, column: Column, report: ReadReport) -> list[EncodedFeature]:
        parsed = column.read_dates(False, self.feature.day_first, serial=True)
        days = parsed.collect_values(report, not self.feature.declared)
        # A spreadsheet stores a time to about a millisecond, so whole seconds are canonical.
        return [EncodedFeature(self.feature, np.rint(days * 86_400) / 86_400)]

    def _parse_column(self, column: Column) -> ParsedColumn:
        return column.read_dates(column.typed, self.feature.day_first, serial=True, strict=True)


class DayCountFeature(_DaysFeature):
    kind: Literal["numeric"]
    date: Literal[True]

    @property
    def signature(self) -> list[object]:
        return [self.name, self.kind, True, ()]

    @property
    def note(self) -> str:
        return "dates"

    def describe(self, values: Doubles) -> dict[str, Any]:
        return super().describe(values) | {"date": True}


class DayCountEncoder(Encoder[DayCountFeature]):
    feature_class = DayCountFeature

    @classmethod
    def from_column(cls, column: Column) -> Self:
        return cls([DayCountFeature(name=column.name, kind="numeric", date=True)])

    @classmethod
    def infer(cls, column: Column) -> None:
        return None

    def transform(self, column: Column, report: ReadReport) -> Sequence[Doubles]:
        return [column.read_dates(per_cell=column.typed).collect_values(report)]

    def fit(self, column: Column, report: ReadReport) -> list[EncodedFeature]:
        days = column.read_dates(per_cell=False).collect_values(report)
        return [EncodedFeature(self.feature, round_to_15_digits(days))]


def has_dates(column: Column) -> bool:
    if column.iso_dates is not None:
        return True
    if not column.numbers.problems:
        return False
    date_count = sum(count for value, count in column.value_counts if is_date(value))
    return 2 * date_count > column.distinct_and_total_counts[1]


def _has_serial_dates(column: Column) -> bool:
    """Return whether a column that is named like a date has only numbers that encode dates."""
    if not _DATE_NAME.fullmatch(split_name(column.name)) or column.formatted_text_counts:
        return False
    numbers = column.numbers.values
    days, (first, last) = parse_serial_dates(numbers[~np.isnan(numbers)]), _INFERRED_SERIAL_DAYS
    return bool(len(days) and ((days >= first) & (days < last)).all())
