"""Parsing of one raw column as numbers, dates or categories, for training and queries alike."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from gapfield.core.arrays import Bools, Doubles
from gapfield.core.table.parsed_column import CellParser, DistinctValues, ParsedColumn
from gapfield.core.table.parsing.category_normalization import (
    UNSEEN,
    Vocabulary,
    format_cell,
    parse_flag,
)
from gapfield.core.table.parsing.dates import (
    infer_day_first,
    parse_date,
    parse_iso_dates,
    parse_serial_dates,
)
from gapfield.core.table.parsing.missing_markers import (
    MissingMarkers,
    infer_category_markers,
    is_dot_marker,
)
from gapfield.core.table.parsing.notation import Notation, Scale
from gapfield.core.table.parsing.numerals import (
    count_decimal_marks,
    has_unit,
    may_have_ambiguous_marks,
    parse_plain_numbers,
    select_decimal_mark,
)
from gapfield.core.table.raw_table import (
    ColumnFormat,
    DecimalMark,
    RawTable,
    contains_text,
    take_cells,
)
from gapfield.core.table.read_report import CellProblem

_DECIMAL_SAMPLE_SIZE = 200
_THREE_DIGIT_GROUP = re.compile(r"\d\W\d{3}(?!\d)")
_FLOAT = re.compile(r"-?\d+\.\d\d[1-9]")
_FRACTION = re.compile(r"\s*-?\d+[.,](\d\d?|\d{4,})\s*")


class Column:
    def __init__(
        self,
        table: RawTable,
        name: str,
        missing_markers: MissingMarkers,
        known_categories: Sequence[str] = (),
    ) -> None:
        """`known_categories` are the column's categories in the dataset being revised."""
        self.name = name
        self.typed = table.typed
        self.format = table.formats.get(name) or ColumnFormat()
        self.cells = table.get_cells(name)
        if self.format.decimal_source:
            table = replace(
                table, decimal=self.format.decimal, decimal_source=self.format.decimal_source
            )
        self._table = table
        self._markers = missing_markers
        self._known_categories = known_categories
        self._plain_numbers_by_mark: dict[DecimalMark | None, Doubles] = {}

    @cached_property
    def _distinct(self) -> DistinctValues:
        return DistinctValues(self.cells)

    @cached_property
    def value_counts(self) -> list[tuple[Any, int]]:
        """`(value, count)` for each distinct value that is not missing as a category."""
        return [
            (value, count)
            for _, value, count in self._distinct.iter_nonempty()
            if not self._is_missing_category(value)
        ]

    @property
    def distinct_and_total_counts(self) -> tuple[int, int]:
        """The number of distinct non-missing values, and the number of non-missing cells."""
        return len(self.value_counts), sum(count for _, count in self.value_counts)

    @property
    def rows_per_value(self) -> float:
        """The mean count per distinct value. For speed, missing markers count as values."""
        counts = self._distinct.counts[[value is not None for value in self._distinct.values]]
        return float(counts.sum() / max(np.count_nonzero(counts), 1))

    def sample_rows(self, sample_size: int) -> "Column":
        """Return a column of about `sample_size` evenly spaced cells."""
        row_indices = np.arange(0, len(self.cells), len(self.cells) // sample_size)
        columns = {self.name: take_cells(self.cells, row_indices)}
        table = replace(self._table, columns=columns, row_count=len(row_indices))
        return Column(table, self.name, self._markers)

    def format_cell(self, value: object) -> str | CellProblem:
        return format_cell(value, self._table.decimal)

    def _parse_plain_numbers(self, decimal: DecimalMark | None) -> Doubles:
        if decimal not in self._plain_numbers_by_mark:
            self._plain_numbers_by_mark[decimal] = parse_plain_numbers(self.cells, decimal)
        return self._plain_numbers_by_mark[decimal]

    @cached_property
    def _shown_decimal(self) -> DecimalMark | None:
        """The mark that the column's unambiguous cells show, if an ambiguous cell may need it."""
        table, cells = self._table, self.cells
        if self.format.decimal_source:
            return table.decimal
        if not may_have_ambiguous_marks(cells):
            return None
        sample_mark = select_decimal_mark(count_decimal_marks(cells[:_DECIMAL_SAMPLE_SIZE]))
        if sample_mark and sample_mark == table.decimal and table.decimal_source != "format":
            return sample_mark
        if self.format.infer_decimal:
            return self.format.infer_decimal()
        return select_decimal_mark(count_decimal_marks(cells))

    @cached_property
    def _decimal(self) -> DecimalMark | None:
        """The mark for an ambiguous cell: that of the column, or else that of the file."""
        decimal, source = self._table.decimal, self._table.decimal_source
        if decimal == "." and source != "cells":
            if source == "declared":
                return decimal
            # Only a cell that is not a plain number under the point can show a comma.
            plain_count = np.count_nonzero(~np.isnan(self._parse_plain_numbers(decimal)))
            if plain_count + getattr(self.cells, "null_count", 0) == len(self.cells):
                return decimal
        return self._shown_decimal or decimal

    @cached_property
    def _plain_numbers(self) -> Doubles:
        """The result of vectorized parsing, with NaN for the cells that it does not handle."""
        values = self._parse_plain_numbers(self._decimal if self._has_strings else ".")
        sentinels = self._markers.numbers
        return np.where(np.isin(values, sentinels), math.nan, values) if sentinels else values

    @cached_property
    def _has_strings(self) -> bool:
        if isinstance(self.cells, list):
            return str in set(map(type, self.cells))
        return bool(pa.types.is_string(self.cells.type) or pa.types.is_dictionary(self.cells.type))

    @cached_property
    def _unparsed(self) -> DistinctValues | None:
        """The cells that need per-value number parsing, or `None` if there are none."""
        values = self._plain_numbers
        is_float = not isinstance(self.cells, list) and pa.types.is_floating(self.cells.type)
        if is_float and not (self._markers.numbers or np.isinf(values).any()):
            return None
        row_indices = np.flatnonzero(~np.isfinite(values))
        if len(row_indices) == getattr(self.cells, "null_count", 0):
            return None
        if len(row_indices) == len(values):
            return self._distinct
        return DistinctValues(self.cells, row_indices)

    @cached_property
    def formatted_text_counts(self) -> dict[str, int]:
        """The count of each string that is neither a plain number nor a missing marker."""
        return {
            value: count
            for _, value, count in (self._unparsed.iter_nonempty() if self._unparsed else ())
            if type(value) is str and not self._markers.is_missing_number(value)
        }

    @cached_property
    def notation(self) -> Notation:
        if self.format.ticks_per_second:
            return Notation(duration="h:mm:ss")
        plain_count = int(np.count_nonzero(np.isfinite(self._plain_numbers)))
        text_counts = self.formatted_text_counts
        cell_count = plain_count + sum(text_counts.values())
        decimal = self._decimal if self._has_strings else "."
        return Notation.from_text_counts(text_counts, cell_count, decimal)

    @cached_property
    def numbers(self) -> ParsedColumn:
        """The column parsed as numbers in its inferred notation."""
        notation = self.notation
        parse_cell = partial(self._parse_number, notation)
        if notation.percent and self._has_plain_number_above_1():
            # Beside a plain 25, `30%` may mean either 30 or 0.3.
            def parse_unless_percent(value: object) -> float | CellProblem:
                number = parse_cell(value)
                is_percent = isinstance(number, float) and _has_percent_sign(value)
                return CellProblem.AMBIGUOUS_PERCENT if is_percent else number

            return self._read_numbers(notation, parse_unless_percent)
        return self._read_numbers(notation, parse_cell)

    def _has_plain_number_above_1(self) -> bool:
        cells = self._unparsed.iter_nonempty() if self._unparsed else ()
        numbers = (
            self._parse_number(Notation(), value)
            for _, value, _ in cells
            if not (_has_percent_sign(value) or self._markers.is_missing_number(value))
        )
        return bool((np.abs(self._plain_numbers) > 1).any()) or any(
            isinstance(number, float) and abs(number) > 1 for number in numbers
        )

    def _parse_number(self, notation: Notation, value: object) -> float | CellProblem:
        return notation.parse_cell(value, self._decimal if isinstance(value, str) else ".")

    def read_numbers(self, notation: Notation, scale: Scale, is_flag: bool = False) -> ParsedColumn:
        """Parse the column in the `notation` and `scale` of a fitted feature.

        A cell's value does not depend on the other cells, though they may make it unreadable.
        """
        if self.format.ticks_per_second and not notation.seconds_per_unit:
            return self.map_values(lambda _: CellProblem.UNEXPECTED_DURATION)

        def parse_cell(value: object) -> float | CellProblem:
            number = self._parse_fitted_number(notation, scale, value)
            if isinstance(number, CellProblem):
                flag = parse_flag(str(self.format_cell(value))) if is_flag else None
                return number if flag is None else flag
            if _has_percent_sign(value):
                return (
                    number if scale.accepts_percentage(number) else CellProblem.UNEXPECTED_PERCENT
                )
            is_too_large = notation.percent and scale.detect_missing_percent(np.array(number))
            return CellProblem.MISSING_PERCENT if is_too_large else number

        # Vectorized parsing knows only the file's decimal mark, and not the feature's.
        reparse_mask = None
        if notation.percent:
            reparse_mask = scale.detect_missing_percent(self._plain_numbers)
        if self._has_strings and self._may_differ_in_mark(notation):
            reparse_mask = np.ones(len(self.cells), bool)
        return self._read_numbers(notation, parse_cell, reparse_mask)

    def _may_differ_in_mark(self, notation: Notation) -> bool:
        """Whether a cell that is a plain number under the file's mark may be read otherwise."""
        source = self._table.decimal_source
        if notation.decimal_comma:
            may_differ = self._decimal == "."
        else:
            may_differ = self._decimal == "," and source == "format"
        return may_differ and source != "declared" and may_have_ambiguous_marks(self.cells)

    def _parse_fitted_number(
        self, notation: Notation, scale: Scale, value: object
    ) -> float | CellProblem:
        """An ambiguous number takes the feature's mark, unless the file shows the other mark."""
        table = self._table
        if not isinstance(value, str) or table.decimal_source == "declared":
            return self._parse_number(notation, value)
        if notation.decimal_comma:
            expected: DecimalMark = ","
            file_mark = table.decimal if table.decimal_source == "cells" else None
            is_conflict = not has_unit(value) and (self._shown_decimal or file_mark) == "."
        elif table.decimal_source == "format":
            expected, is_conflict = ".", self._decimal == ","
        else:
            return self._parse_number(notation, value)
        number = notation.parse_cell(value, expected)
        if not _THREE_DIGIT_GROUP.search(value):
            return number
        other_number = notation.parse_cell(value, "," if expected == "." else ".")
        if number == other_number or not (
            isinstance(number, float) and isinstance(other_number, float)
        ):
            return number
        if expected == "." and "," in value and scale.prefers_number(other_number, number):
            return other_number if is_conflict else CellProblem.AMBIGUOUS_DECIMAL_MARK
        if is_conflict:
            is_refused = scale.is_recorded or table.typed
            return CellProblem.CONFLICTING_DECIMAL_MARK if is_refused else other_number
        # A program writes the number 7.125 as this text too, though never 1.25 as `1.250`.
        if expected == "," and self._decimal != "," and not table.typed and _FLOAT.fullmatch(value):
            return CellProblem.AMBIGUOUS_DECIMAL_MARK if scale.is_recorded else other_number
        return number

    def _read_numbers(
        self, notation: Notation, parse_cell: CellParser, reparse_mask: Bools | None = None
    ) -> ParsedColumn:
        """Apply `parse_cell` to the cells that are not plain numbers, or are in `reparse_mask`."""
        values, cells = self._plain_numbers, self._unparsed
        if self.format.ticks_per_second and notation.seconds_per_unit:
            values = values / notation.seconds_per_unit
        if reparse_mask is not None and reparse_mask.any():
            cells = DistinctValues(self.cells, np.flatnonzero(reparse_mask | ~np.isfinite(values)))
        if cells is None:
            return ParsedColumn(self.name, values)
        markers = self._markers

        def is_missing(value: object) -> bool:
            return markers.is_missing_number(value) or (
                bool(markers.numbers) and self._parse_number(notation, value) in markers.numbers
            )

        return cells.parse_cells(self.name, parse_cell, is_missing, values, notation.unit)

    def add_number_markers(self, numbers: Sequence[float]) -> "Column":
        """Return the column with `numbers` as further missing markers."""
        return (
            Column(self._table, self.name, self._markers.add_numbers(numbers)) if numbers else self
        )

    @cached_property
    def iso_dates(self) -> Doubles | None:
        """Days since the epoch if every cell is an ISO 8601 date, and otherwise `None`."""
        return None if self._markers.is_explicit else parse_iso_dates(self.cells)

    def read_dates(
        self,
        per_cell: bool,
        day_first: bool | None = None,
        serial: bool = False,
        strict: bool = False,
    ) -> ParsedColumn:
        """Read dates, and with `serial` also the numbers that encode them.

        An ambiguous date follows the column's other cells, unless `per_cell`, or else `day_first`.
        With `strict`, it is unreadable if the other cells contradict `day_first`.
        """
        if self.iso_dates is not None:
            return ParsedColumn(self.name, self.iso_dates)

        def parse_cell(value: object) -> float | CellProblem:
            days = parse_date(value, None)
            if days is CellProblem.AMBIGUOUS_DATE:
                if strict and day_first is not None and self.day_first not in (None, day_first):
                    return CellProblem.CONFLICTING_DATE_ORDER
                own_order = None if per_cell else self.day_first
                return parse_date(value, day_first if own_order is None else own_order)
            if days is CellProblem.NOT_A_DATE and serial:
                return self._serial_dates.get(value, days) if np.isscalar(value) else days
            return days

        return self._distinct.parse_cells(self.name, parse_cell, self._markers.is_missing_number)

    @cached_property
    def _serial_dates(self) -> dict[object, float]:
        values = [value for value, _ in self.value_counts if np.isscalar(value)]
        results = (self._parse_number(Notation(), value) for value in values)
        numbers = [result if isinstance(result, float) else math.nan for result in results]
        days = parse_serial_dates(np.array(numbers, np.float64)).tolist()
        return {value: day for value, day in zip(values, days, strict=True) if not math.isnan(day)}

    @cached_property
    def day_first(self) -> bool | None:
        if self.format.infer_day_first:
            return self.format.infer_day_first()
        return infer_day_first(value for value, _ in self.value_counts)

    def encode_categories(self, encode_text: Callable[[str], float]) -> ParsedColumn:
        """Encode training categories. `encode_text` must accept every normalized value."""
        parse_cell = partial(encode_cell, encode_text, decimal=self._table.decimal)
        return self._distinct.parse_cells(self.name, parse_cell, self._is_missing_category)

    def lookup_categories(self, vocabulary: Vocabulary) -> ParsedColumn:
        """Encode query categories. A value that is not in `vocabulary` becomes `UNSEEN`."""

        def is_missing(value: object) -> bool:
            is_dot = self.has_default_markers and vocabulary.is_numeric and is_dot_marker(value)
            is_marker = is_dot or self._is_missing_marker(value)
            return is_marker and vocabulary.find_code(str(value).strip()) is None

        decimal = self._table.decimal
        parse_cell = partial(lookup_cell, vocabulary, decimal=decimal)
        exact_codes = vocabulary.get_exact_codes(decimal)
        return self._distinct.parse_cells(
            self.name, parse_cell, is_missing, exact_codes=exact_codes
        )

    def map_values(self, parse_cell: CellParser) -> ParsedColumn:
        """Apply `parse_cell` to each distinct non-missing value."""
        return self._distinct.parse_cells(self.name, parse_cell, self._is_missing_marker)

    @property
    def has_default_markers(self) -> bool:
        return self._markers.has_defaults

    def _is_missing_marker(self, value: object) -> bool:
        return self._markers.is_missing(value)

    def _is_missing_category(self, value: object) -> bool:
        """In training, whether `NA` and `.` are missing depends on the column's other values."""
        if self.has_default_markers and isinstance(value, str) and value in self._category_markers:
            return True
        return self._markers.is_explicit and self._markers.is_declared(value)

    @cached_property
    def _category_markers(self) -> set[str]:
        def is_in_other_column(text: str) -> bool:
            columns = self._table.columns
            return any(contains_text(columns[name], text) for name in columns if name != self.name)

        values = [value for _, value, _ in self._distinct.iter_nonempty()]
        if self._markers.is_explicit:
            values = [value for value in values if not self._markers.is_declared(value)]
        return infer_category_markers(values, self._known_categories, is_in_other_column)


def _has_percent_sign(value: object) -> bool:
    return isinstance(value, str) and ("%" in value or "\N{FULLWIDTH PERCENT SIGN}" in value)


def lookup_cell(
    vocabulary: Vocabulary, value: object, decimal: DecimalMark | None = "."
) -> float | CellProblem:
    """Return a query cell's code. `1,5` is the same category whatever its file's decimal mark."""
    code = encode_cell(vocabulary.encode_text, value, decimal)
    if code == UNSEEN and isinstance(value, str) and _FRACTION.fullmatch(value):
        codes = (vocabulary.find_code(str(format_cell(value, mark))) for mark in (".", ","))
        return next((code for code in codes if code is not None), UNSEEN)
    return code


def encode_cell(
    encode_text: Callable[[str], float], value: object, decimal: DecimalMark | None = "."
) -> float | CellProblem:
    """Normalize a cell to text and pass it to `encode_text`."""
    text = format_cell(value, decimal)
    return text if isinstance(text, CellProblem) else encode_text(text)
