"""Detection of missing-value markers."""

import copy
import re
import string
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Self

import numpy as np

from gapfield.core.arrays import Doubles
from gapfield.core.table.parsing.numerals import parse_number

MissingValues = tuple[str, ...] | dict[str, tuple[str, ...]] | None

_DEFAULT_MARKERS = frozenset({"na", "n/a", "nan", "null", "?", "#n/a", "<na>", "#nv", "\\n"})
# The markers of SAS, Stata and the World Bank.
_DOT_MARKERS = frozenset(f".{letter}" for letter in ("", ".", "_", *string.ascii_lowercase))
_CATEGORY_MARKERS = _DEFAULT_MARKERS | _DOT_MARKERS
_NUMERIC_MARKERS = _CATEGORY_MARKERS | {"none", "nat"}
_REGION_CODE = re.compile("EU|EUW|EUROPE|EMEA|APAC|APJ|ASIA|LATAM|ANZ|OCE|MEA|MENA|INTL|ROW")
_NON_CODE_WORDS = frozenset({"YES", "SI", "JA", "OK", "ON", "UP", "HI", "LO"})
# `NA` is neither a genotype nor a US state.
_GENOTYPE_OR_STATE = re.compile(
    "[ACGT]{2}|A[KLRZ]|C[AOT]|D[CE]|FL|GA|HI|I[ADLN]|K[SY]|LA|M[ADEINOST]|N[CDEHJMVY]|O[HKR]|P[AR]"
    "|RI|S[CD]|T[NX]|UT|V[AT]|W[AIVY]"
)
# Surveys and instruments write -9, 99, 997, 8888 or -999.9 for a missing answer or reading.
_SENTINELS = frozenset(
    {-9.0, 99.9, -99.9, 999.9, -999.9, 9999.9, -9999.9, -99.99, -999.99, -999.25, -32768.0}
    | {
        sign * float(digits * length + last)
        for sign in (1, -1)
        for length in range(1, 10)
        for digits, last in ("99", "98", "97", "88", "77")
    }
)
_SENTINEL_GAP = 3
"""A sentinel lies this many times the other values' range beyond that range."""
_MIN_NEGATIVE_SENTINEL = 50
_MIN_SENTINEL_ROWS = 2
_MIN_OTHER_ROWS = 20


def is_empty(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value != value


class MissingMarkers:
    """The missing-value markers of one column."""

    def __init__(self, markers: Sequence[str] | None, use_defaults: bool | None = None) -> None:
        """Without `use_defaults`, the default markers apply only if `markers` is `None`."""
        self.is_explicit = markers is not None
        self.has_defaults = markers is None if use_defaults is None else use_defaults
        self._texts = {text.strip().lower() for text in markers or ()}
        numbers = (parse_number(text, ".") for text in markers or ())
        # The exact type excludes censored values: the marker `<5` must not match the number 5.
        self.numbers = [number for number in numbers if type(number) is float]

    @classmethod
    def from_missing_values(
        cls, column_name: str, missing_values: MissingValues, use_defaults: bool | None = None
    ) -> Self:
        if isinstance(missing_values, dict):
            return cls(missing_values.get(column_name), use_defaults)
        return cls(missing_values, use_defaults)

    def add_numbers(self, numbers: Sequence[float]) -> Self:
        markers = copy.copy(self)
        markers.is_explicit, markers.numbers = True, [*self.numbers, *numbers]
        return markers

    def is_missing(self, value: object) -> bool:
        if self.has_defaults and isinstance(value, str) and _is_among(value, _DEFAULT_MARKERS):
            return True
        return self.is_explicit and self.is_declared(value)

    def is_declared(self, value: object) -> bool:
        """Test a cell against the markers that the request lists."""
        if isinstance(value, str):
            if _is_among(value, self._texts):
                return True
            return bool(self.numbers) and parse_number(value, ".") in self.numbers
        return not isinstance(value, bool) and value in self.numbers

    def is_missing_number(self, value: object) -> bool:
        """Test a cell of a number, date or duration column, which has more default markers."""
        if self.has_defaults and isinstance(value, str) and _is_among(value, _NUMERIC_MARKERS):
            return True
        return self.is_explicit and self.is_declared(value)


def _is_among(text: str, markers: Container[str]) -> bool:
    return text.strip().lower() in markers


def is_dot_marker(value: object) -> bool:
    return isinstance(value, str) and _is_among(value, _DOT_MARKERS)


def infer_category_markers(
    values: Sequence[object],
    known_categories: Sequence[str],
    is_in_other_column: Callable[[str], bool],
) -> set[str]:
    """Return the strings among a categorical column's `values` that are missing markers."""
    texts = {value for value in values if isinstance(value, str)}
    markers = {text for text in texts if text.strip().lower() in _CATEGORY_MARKERS}
    if not markers:
        return markers
    markers = {text for text in markers if text.strip() not in known_categories}
    categories = [*known_categories, *filter(str.strip, texts - markers)]
    categories += [
        str(value) for value in values if not (isinstance(value, str) or is_empty(value))
    ]
    dot_markers = set(filter(is_dot_marker, markers))
    markers -= dot_markers
    if (
        dot_markers
        and categories
        and all(isinstance(parse_number(category, "."), float) for category in categories)
    ):
        markers |= dot_markers
    na_variants = {text for text in markers if text.strip().lower() == "na"}
    if na_variants and (
        "na" in map(str.lower, known_categories)
        or _is_na_category(min(map(str.strip, na_variants)), categories, is_in_other_column)
    ):
        return markers - na_variants
    return markers


def _is_na_category(
    na_text: str, categories: Iterable[str], is_in_other_column: Callable[[str], bool]
) -> bool:
    """Whether the other `categories` suggest that `NA` is North America, Namibia or sodium."""
    codes = {text.strip() for text in categories}
    if any(_REGION_CODE.fullmatch(code if na_text == "NA" else code.upper()) for code in codes):
        return True
    if all(map(_GENOTYPE_OR_STATE.fullmatch, codes)):
        return False
    code_pattern = "[A-Z]{2}" if na_text == "NA" else "[A-Z][a-z]"
    return (
        na_text in ("NA", "Na")
        and all(len(code) <= 4 and code.upper() not in _NON_CODE_WORDS for code in codes)
        and sum(bool(re.fullmatch(code_pattern, code)) for code in codes) >= max(2, len(codes) / 2)
        and not is_in_other_column(na_text)
    )


def find_sentinels(values: Doubles) -> tuple[float, ...]:
    """Return the recurring numbers like -999 that cannot belong to the column's other values."""
    if len(values) < _MIN_OTHER_ROWS:
        return ()
    ends = np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
    if _SENTINELS.isdisjoint(ends.tolist()):
        return ()
    candidate_mask = np.isin(values, [*_SENTINELS])
    others = values[~(candidate_mask | np.isnan(values))]
    if len(others) < _MIN_OTHER_ROWS or (low := float(others.min())) == (
        high := float(others.max())
    ):
        return ()
    candidates, counts = np.unique(values[candidate_mask], return_counts=True)
    gap = _SENTINEL_GAP * (high - low)
    # Among amounts that are never negative, -999 stands out however wide their range is.
    lower_bound = max(low - gap, -_MIN_NEGATIVE_SENTINEL) if low >= 0 else low - gap
    outside_mask = (candidates < lower_bound) | (candidates > high + gap)
    if counts[outside_mask].sum() < _MIN_SENTINEL_ROWS:
        return ()
    return tuple(candidates[outside_mask].tolist())
