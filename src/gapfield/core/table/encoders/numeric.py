"""Quantities: bare numbers, numbers with a unit, and durations."""

import re
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from gapfield.core.arrays import Doubles
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.table.column import Column
from gapfield.core.table.disclosure import round_range
from gapfield.core.table.encoders.base import (
    MAX_SCALE_STEPS,
    MIN_ROWS_PER_CATEGORY,
    MIN_ROWS_TO_INFER,
    EncodedFeature,
    Encoder,
    Feature,
    IgnoreReason,
    split_name,
)
from gapfield.core.table.names import format_value
from gapfield.core.table.parsing.category_normalization import format_number
from gapfield.core.table.parsing.missing_markers import find_sentinels
from gapfield.core.table.parsing.notation import ClockFormat, Notation, Scale
from gapfield.core.table.parsing.numerals import (
    is_common_unit,
    may_have_leading_zeros,
    split_numeral,
)
from gapfield.core.table.read_report import CellProblem, ReadReport

_SHORT_SCALE_STEPS = 5
_MIN_OTHER_UNIT_SHARE = 0.02
_MIN_ADJACENT_PAIRS = 30
"""With this many pairs of numbers that differ by 1, a measurement would also have ties."""
_MIN_LETTERED_CODES = 3
_MIN_ROWS_PER_TYPE = 3
_MIN_ROWS_PER_CODE = 20
"""With this many rows for each value, an id is a category unless it names a subject."""
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])

# These patterns match a column's name, as `split_name` returns it.
QUANTITY_NAME = re.compile(
    r"(.+ )?(age|height|weight|length|width|size|score|price|income|salary|amount|temp|temperature"
    r"|pressure|rate|dose|bmi|hours|days|months|years)( .+)?"
)
_COUNTER_NAME = re.compile(
    r"index|idx|row|record|encounter|no|nr"
    r"|(.+ )?(seq|seqno|sequence|serial|key|pk|ref|reference)"
)
# The last alternative matches `uniqueid`, but not `lipid`, `acid` or `paid`.
_NUMBERING_NAME = re.compile(r".+ (number|nbr|no|nr|code)|.*nummer|subj|.*[^abcilmopruv]id")
SUBJECT_NOUNS = (
    "patient|subject|participant|respondent|person|individual|customer|client|user|member|employee"
    "|student|passenger|account|household|family|case"
)
_SUBJECT_NAME = re.compile(
    rf"(.+ )?({SUBJECT_NOUNS}|animal|speaker|writer|author|driver|player|device|machine) id"
)
_LOOKUP_NAME = re.compile(r".+ id")
_TYPE_NAME = re.compile(
    r"(.+ )?(type|status|category|class|kind|reason|source|disposition|level|method|mode|region"
    r"|country|state|language|currency) id"
)
_CODE_NAME = re.compile(r"(.+ )?(code|diag|diagnosis|dx|icd|procedure|cpt)s? ?\d*")
_ZERO_PADDED_NAME = re.compile(
    r"(.+ )?(age|height|weight|score|amount|month|week|day|hour|minute)s?"
)

_APPROXIMATE_NUMBER = re.compile(r"([<>≤≥~=]+|ca\.|approx\.|about)? ?-?[\d.,]+ ?[^\d]{0,8}")
_LETTERED_CODE = re.compile(r"[A-Z]{1,3}-?\d[\dA-Z]*(\.[\dA-Z]+)?|\d{4}[A-Z]|\d+[A-Z]+\d[\dA-Z]*")
_RATIO = re.compile(r"\d:\d:\d")
_NUMBER_LIST = re.compile(r"\d+(,\d+){2,}")
_UNIT_PROBLEMS = (CellProblem.NOT_A_DURATION, CellProblem.UNIT_MISMATCH)
_TEXT_PROBLEMS = (CellProblem.NOT_A_NUMBER, *_UNIT_PROBLEMS)


class QuantityFeature(Feature):
    """A feature whose values are ordered, and range from `low` to `high` in training."""

    low: float = 0.0
    high: float = 0.0
    rounded: bool = False
    """False in formats 1 to 3, where `low` and `high` are cells of training rows."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"expected low <= high, got {self.low} and {self.high}")
        return self

    @property
    def rounded_range(self) -> tuple[float, float]:
        return (self.low, self.high) if self.rounded else round_range(self.low, self.high)

    @property
    def expected_range(self) -> tuple[float, float]:
        # With the exact range, a caller could find its ends by probing for the warning.
        low, high = self.rounded_range
        width, max_float = high - low, sys.float_info.max
        return max(low - width, -max_float), min(high + width, max_float)

    def summarize(self, values: Doubles) -> tuple[Self, Doubles]:
        exact_range = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        low, high = round_range(*exact_range, values)
        return self.model_copy(update={"low": low, "high": high, "rounded": True}), values

    def describe(self, values: Doubles) -> dict[str, Any]:
        return dict(zip(("low", "high"), self.rounded_range, strict=True))

    def format_value(self, value: float) -> float | str:
        return float(value)


class NumericFeature(QuantityFeature):
    kind: Literal["numeric"]
    unit: str | None = None
    """The unit that the numbers were written with. A query may include or omit it."""
    decimal_comma: bool = False
    """Set if the numbers were written like `7,5 €` or `1.234,5`."""
    duration: ClockFormat | None = None
    """Set if the values are durations in seconds. It defines how `12:30` is parsed."""
    percent: bool | None = None
    """Whether the values are fractions that were written like `42%`. `None` before format 4."""
    flag: bool = False
    """Set if every value is 0 or 1, so that a query may also say `true` or `N`."""
    sentinels: tuple[float, ...] = ()
    """Numbers such as -999 that were inferred to mean missing."""

    @property
    def notation(self) -> Notation:
        return Notation(self.unit, self.duration, self.decimal_comma, bool(self.percent))

    @property
    def scale(self) -> Scale:
        return Scale(
            self.rounded_range, self.expected_range, bool(self.percent), self.percent is not None
        )

    @property
    def parse_settings(self) -> dict[str, Any]:
        settings = super().parse_settings.items()
        return {name: value for name, value in settings if value and name != "flag"}

    @property
    def note(self) -> str | None:
        if self.percent:
            return "percentages, as fractions"
        return "durations, in seconds" if self.duration else self.unit and f"in {self.unit}"

    def summarize(self, values: Doubles) -> tuple[Self, Doubles]:
        feature, values = super().summarize(values)
        is_flag = (feature.low, feature.high) == (0, 1) and not (values % 1 > 0).any()
        return feature.model_copy(update={"flag": is_flag}), values

    def describe(self, values: Doubles) -> dict[str, Any]:
        return super().describe(values) | {"unit": self.unit, "duration": self.duration and True}


class NumericEncoder(Encoder[NumericFeature]):
    feature_class = NumericFeature
    json_type = float | None

    @classmethod
    def from_column(cls, column: Column, sentinels: tuple[float, ...] = ()) -> Self:
        notation = vars(column.notation)
        return cls(
            [NumericFeature(name=column.name, kind="numeric", sentinels=sentinels, **notation)]
        )

    @classmethod
    def infer(cls, column: Column) -> Self | IgnoreReason | None:
        if column.format.categorical or not _is_numeric(column) or _has_codes(column):
            return None
        if _is_row_number(column):
            return IgnoreReason.ROW_NUMBER
        may_have_sentinels = column.has_default_markers and not column.notation.duration
        sentinels = find_sentinels(column.numbers.values) if may_have_sentinels else ()
        return cls.from_column(column, sentinels)

    @cached_property
    def _parse_state(self) -> tuple[Notation, Scale, bool]:
        return self.feature.notation, self.feature.scale, self.feature.flag

    def transform(self, column: Column, report: ReadReport) -> Sequence[Doubles]:
        parsed = column.add_number_markers(self.feature.sentinels).read_numbers(*self._parse_state)
        return [parsed.collect_values(report)]

    def fit(self, column: Column, report: ReadReport) -> list[EncodedFeature]:
        feature = self.feature
        if feature.duration in ("h:mm", "m:ss"):
            parts = "hours and minutes" if feature.duration == "h:mm" else "minutes and seconds"
            message = f"In {format_value(column.name)}, a duration like 12:30 is read as {parts}."
            report.add_notices(Notice(WarningCode.SHORT_DURATIONS, message, column.name))
        if feature.sentinels:
            numbers = ", ".join(map(format_number, feature.sentinels))
            message = (
                f"{format_value(column.name)} has {numbers} far from its other values. That counts "
                "as missing, in queries too. If it is a real value, list the column in 'numeric'."
            )
            report.add_notices(Notice(WarningCode.POSSIBLE_SENTINEL, message, column.name))
        if feature.notation == column.notation and not feature.flag:
            # Without sentinels, inference has cached the numbers.
            values = column.add_number_markers(feature.sentinels).numbers.collect_values(report)
        else:
            (values,) = self.transform(column, report)
        return [EncodedFeature(feature, round_to_15_digits(values))]


def round_to_15_digits(values: Doubles) -> Doubles:
    """Return a copy rounded as Excel and R round on saving, so that their files equal pandas'.

    Numbers from a billion up keep all their digits, which a timestamp may need.
    """
    values, magnitudes = values.copy(), np.abs(values)
    rows = np.flatnonzero((magnitudes >= 1e-8) & (magnitudes < 1e9))
    rows = rows[np.round(values[rows], 6) != values[rows]]
    if len(rows):
        exponents = np.searchsorted(_POWERS_OF_TEN, magnitudes[rows] * 1e8, side="right") - 1
        scales = _POWERS_OF_TEN[22 - exponents]
        scaled = values[rows] * scales
        # The product is itself rounded, which only matters where it is a tie.
        tie_rows = rows[np.abs(scaled) % 1 == 0.5]
        tie_values = [float(f"{value:.15g}") for value in values[tie_rows].tolist()]
        values[rows] = np.rint(scaled) / scales
        values[tie_rows] = tie_values
    return values


def _is_numeric(column: Column) -> bool:
    """Return whether the column is meant as numbers, so that any other cell is an error."""
    parsed = column.numbers
    text_groups = {
        _group_text(text, problem) for text, problem in parsed.problems if problem in _TEXT_PROBLEMS
    }
    if not text_groups and np.isnan(parsed.values).all():
        # The remaining cells are empty or invalid, or are lists, booleans or words like `None`.
        problems = {problem for _, problem in parsed.problems}
        return bool(problems) and problems.isdisjoint({CellProblem.BOOLEAN, CellProblem.NESTED})
    if not text_groups and not _may_be_scale_labels(column):
        return True
    if has_mixed_units(column):
        return False
    exact = (
        parsed.values
        if parsed.censored_rows is None
        else np.delete(parsed.values, parsed.censored_rows)
    )
    distinct = np.unique(exact[~np.isnan(exact)])
    if len(distinct) < 2 or len(text_groups) > max(5, len(distinct) / 5):
        return False
    if len(distinct) > MAX_SCALE_STEPS:
        return True
    if not text_groups and len(distinct) > 2 and _has_unambiguous_unit(column):
        return True
    # The steps of a scale are few or are small integers, and each of them recurs.
    are_small = np.isin(np.abs(distinct), np.arange(MAX_SCALE_STEPS + 1)).all()
    are_few = len(distinct) <= _SHORT_SCALE_STEPS
    number_count = np.count_nonzero(~np.isnan(parsed.values))
    text_count = len(parsed.bad_cells.row_indices) if text_groups and parsed.bad_cells else 0
    if 2 * len(distinct) > number_count:
        return not (are_small and are_few) and bool(number_count >= text_count)
    return not (are_small or are_few) and bool(number_count >= 10 * text_count)


def has_mixed_units(column: Column) -> bool:
    """Return whether too many numbers have another unit than the others to be typing errors."""
    if not (column.notation.unit or column.notation.duration):
        return False
    texts = {text for text, problem in column.numbers.problems if problem in _UNIT_PROBLEMS}
    texts = {text for text in texts if (numeral := split_numeral(text)) and numeral[1].units}
    cell_count = sum(column.formatted_text_counts.get(text, 0) for text in texts)
    number_count = np.count_nonzero(~np.isnan(column.numbers.values))
    return bool(cell_count >= max(MIN_ROWS_PER_CATEGORY, _MIN_OTHER_UNIT_SHARE * number_count))


def _group_text(text: str, problem: CellProblem) -> object:
    """Return a key that is equal for `~0.1` and `~0.2`, and for `150 lb` and `160 lb`."""
    if problem is CellProblem.UNIT_MISMATCH and (numeral := split_numeral(text)):
        units = numeral[1].units
        return text if numeral[1].has_label and not is_common_unit(units[0]) else units
    return "" if _APPROXIMATE_NUMBER.fullmatch(text) and not _NUMBER_LIST.fullmatch(text) else text


def _has_unambiguous_unit(column: Column) -> bool:
    """Return whether the unit is a common one, and no cell is a step like `None` or `10+ years`."""
    if column.numbers.censored_rows is not None or "None" in column.numbers.marker_counts:
        return False
    if column.notation.duration == "h:mm:ss":
        return not all(map(_RATIO.fullmatch, column.formatted_text_counts))
    return is_common_unit(column.notation.unit or "")


def _may_be_scale_labels(column: Column) -> bool:
    """Return whether a cell could name a step on a scale, like `3+`, `2-` or `36 months`."""
    texts = column.formatted_text_counts
    if column.notation.duration:
        return bool(texts)
    if any("(" in text for text in texts) and not (column.numbers.values >= 0).any():
        return True  # Without other numbers, parentheses may enclose codes like `(212)`.
    return not all(numeral[1].is_plain for numeral in map(split_numeral, texts) if numeral)


def _has_codes(column: Column) -> bool:
    """Return whether the numbers name things, and measure nothing."""
    return _has_padded_codes(column) or _has_lettered_codes(column) or has_lookup_codes(column)


def _has_lettered_codes(column: Column) -> bool:
    """Return whether the other cells are codes too, as `V58` and `E849` are beside `401`."""
    parsed = column.numbers
    texts = [text for text, problem in parsed.problems if problem in _TEXT_PROBLEMS]
    if not texts:
        return False
    codes = [text for text in texts if _LETTERED_CODE.fullmatch(text.strip())]
    code_count = sum(column.formatted_text_counts[text] for text in codes)
    if 2 * len(codes) <= len(texts):
        return False
    if _CODE_NAME.fullmatch(split_name(column.name)):
        return True
    # A typing error such as `O5` is rare, and a measurement's values seldom recur.
    distinct_count, cell_count = column.distinct_and_total_counts
    return code_count >= _MIN_LETTERED_CODES and 2 * distinct_count <= cell_count


def has_lookup_codes(column: Column) -> bool:
    """Return whether the cells are keys of a lookup table, as in `discharge_type_id`."""
    name = split_name(column.name)
    if not _LOOKUP_NAME.fullmatch(name) or _SUBJECT_NAME.fullmatch(name):
        return False
    if column.notation.unit or (column.numbers.values % 1 > 0).any():
        return False
    distinct_count, cell_count = column.distinct_and_total_counts
    is_small_set = _TYPE_NAME.fullmatch(name) or distinct_count <= MAX_SCALE_STEPS
    rows_per_code = _MIN_ROWS_PER_TYPE if is_small_set else _MIN_ROWS_PER_CODE
    return distinct_count > 2 and cell_count >= rows_per_code * distinct_count


def _has_padded_codes(column: Column) -> bool:
    """Return whether two values differ only by leading zeros, like the codes `0042` and `042`."""
    if not may_have_leading_zeros(column.cells):
        return False
    # Concatenated files may pad a measurement or a month differently.
    if (column.numbers.values % 1 > 0).any() and len(column.value_counts) > 2 * MIN_ROWS_TO_INFER:
        return False
    if _ZERO_PADDED_NAME.fullmatch(split_name(column.name)):
        return False
    texts = {str(column.format_cell(value)) for value, _ in column.value_counts}
    return len({re.sub(r"^0+(?=\d)", "", text) for text in texts}) < len(texts)


def _is_row_number(column: Column) -> bool:
    """Return whether the numbers are distinct integers where a measurement would have ties."""
    unit, duration = column.notation.unit, column.notation.duration
    # A unit indicates a measurement, unless it may be part of a code like `1001AB`.
    if column.numbers.problems or duration or (unit and not re.fullmatch("[A-Z]{1,3}", unit)):
        return False
    name, numbers = split_name(column.name), column.numbers.values
    numbers = numbers[~np.isnan(numbers)]
    is_named_counter = bool(_COUNTER_NAME.fullmatch(name))
    min_count = 2 if is_named_counter else MIN_ROWS_TO_INFER
    if QUANTITY_NAME.fullmatch(name) or len(numbers) < min_count:
        return False
    if (numbers != np.floor(numbers)).any():
        return False
    with np.errstate(over="ignore"):
        steps = np.diff(np.sort(numbers))
        is_dense = steps.sum() < 1.5 * len(numbers)
    # Among measurements, ties are half as common as values that differ by 1.
    expects_ties = np.count_nonzero(steps == 1) >= _MIN_ADJACENT_PAIRS
    is_counter = is_named_counter or is_dense or expects_ties or _NUMBERING_NAME.fullmatch(name)
    return bool(steps.all() and is_counter)
