"""Applies a cell parser to a column, once for each distinct value."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gapfield.core.arrays import Doubles, Indices
from gapfield.core.errors import MAX_LISTED
from gapfield.core.notices import WarningCode
from gapfield.core.table.parsing.category_normalization import format_number
from gapfield.core.table.parsing.missing_markers import is_empty
from gapfield.core.table.parsing.numerals import CensoredFloat
from gapfield.core.table.raw_table import Cells, factorize_cells, take_cells
from gapfield.core.table.read_report import BadCells, CellProblem, ReadReport

CellParser = Callable[[Any], float | CellProblem]


@dataclass
class ParsedColumn:
    """A column as numbers or codes, with NaN for missing and unreadable cells."""

    name: str
    values: Doubles
    """May be a read-only view of the table's buffer."""
    marker_counts: Counter[str] = field(default_factory=Counter)
    problems: list[tuple[Any, CellProblem]] = field(default_factory=list)
    """Each distinct unreadable value, with its problem."""
    bad_cells: BadCells | None = None
    censored_rows: Indices | None = None
    """The rows with a censored value, such as `<0.5`."""

    def collect_values(self, report: ReadReport, lenient: bool = False) -> Doubles:
        """Add the bad, censored and missing cells to `report`, and return the values."""
        if self.bad_cells:
            report.add_bad_cells(self.bad_cells, lenient)
        if self.censored_rows is not None:
            report.add_warning_rows(WarningCode.CENSORED_VALUES, self.name, self.censored_rows)
        if self.marker_counts:
            report.marker_counts.update(self.marker_counts)
            report.markers_by_field.setdefault(self.name, set()).update(self.marker_counts)
        if report.include_empty_cells:
            nan_count = int(np.count_nonzero(np.isnan(self.values)))
            bad_count = len(self.bad_cells.row_indices) if self.bad_cells else 0
            report.empty_count += nan_count - bad_count - self.marker_counts.total()
        return self.values


class DistinctValues:
    """The distinct values of a column, or of the subset `row_indices`."""

    def __init__(self, cells: Cells, row_indices: Indices | None = None) -> None:
        self.row_indices = row_indices
        self.values, self.value_indices, self.counts = factorize_cells(
            cells if row_indices is None else take_cells(cells, row_indices)
        )

    def iter_nonempty(self) -> Iterator[tuple[int, Any, int]]:
        """Yield `(index, value, count)` for each non-empty value."""
        for index, (value, count) in enumerate(zip(self.values, self.counts.tolist(), strict=True)):
            if count and not is_empty(value):
                yield index, value, count

    def find_rows(self, value_indices: Collection[int]) -> tuple[Indices, Indices]:
        """Return the rows whose value is in `value_indices`, and each such row's value index."""
        value_mask = np.zeros(len(self.values), bool)
        value_mask[list(value_indices)] = True
        matches = np.flatnonzero(value_mask.take(self.value_indices))
        row_indices = matches if self.row_indices is None else self.row_indices[matches]
        return row_indices, self.value_indices[matches]

    def parse_cells(
        self,
        name: str,
        parse_cell: CellParser,
        is_missing: Callable[[Any], bool],
        base_values: Doubles | None = None,
        unit: str | None = None,
        exact_codes: Mapping[str, int] | None = None,
    ) -> ParsedColumn:
        """Parse the column `name`. The rows outside a subset are taken from `base_values`.

        Strings in `exact_codes` bypass both `is_missing` and `parse_cell`.
        """
        numbers = [math.nan] * len(self.values)
        marker_counts: Counter[str] = Counter()
        problems: dict[int, CellProblem] = {}
        for index, cell, count in self.iter_nonempty():
            if exact_codes and type(cell) is str and cell in exact_codes:
                numbers[index] = exact_codes[cell]
            elif is_missing(cell):
                marker = cell.strip() if isinstance(cell, str) else format_number(cell)
                marker_counts[marker] += count
            elif isinstance(result := parse_cell(cell), CellProblem):
                problems[index] = result
            else:
                numbers[index] = result
        values = np.array(numbers, np.float64).take(self.value_indices)
        if base_values is not None and self.row_indices is not None:
            subset_values, values = values, base_values.copy()
            values[self.row_indices] = subset_values
        parsed = ParsedColumn(name, values, marker_counts)
        censored_indices = [
            index for index, value in enumerate(numbers) if type(value) is CensoredFloat
        ]
        if censored_indices:
            parsed.censored_rows = self.find_rows(censored_indices)[0]
        if problems:
            row_indices, value_indices = self.find_rows(problems)
            parsed.problems = [(self.values[index], problems[index]) for index in problems]
            causes = [
                (self.values[index], problems[index])
                for index in value_indices[:MAX_LISTED].tolist()
            ]
            parsed.bad_cells = BadCells(name, row_indices, causes, unit)
        return parsed
