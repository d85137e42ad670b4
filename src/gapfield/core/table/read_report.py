"""Cell parsing problems, and the errors and warnings that result from reading a table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from gapfield.core.arrays import Indices
from gapfield.core.errors import MAX_LISTED, BadCell, ErrorCode, InputError
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.options import BadValues
from gapfield.core.table.names import format_value, format_values
from gapfield.core.table.raw_table import RawTable

# For each warning that counts rows: the noun of `{count}`, and the message template.
_ROW_WARNING_TEMPLATES = {
    WarningCode.BAD_VALUES: ("unreadable cell", "Counted as missing: {count} in {field}."),
    WarningCode.CENSORED_VALUES: (
        "cell",
        "{field} has an upper or lower bound in {count}. The bound is used as the value.",
    ),
    WarningCode.UNSEEN_CATEGORY: (
        "record",
        "{field} in {count} has a category that is absent or too rare in the training data. "
        "It is counted as missing.",
    ),
    WarningCode.UNSEEN_OPTION: (
        "record",
        "{field} in {count} lists an option that the model does not use.",
    ),
    WarningCode.OUT_OF_RANGE: ("record", "{field} in {count} is far outside the training range."),
    WarningCode.NOTHING_OBSERVED: (
        "record",
        "No feature is observed in {count}, so the memberships are the training class shares.",
    ),
}
_MAX_LISTED_MARKERS = 8


class CellProblem(Enum):
    """Why a cell is unreadable. Each value is a message template that follows the cell's value."""

    NOT_A_NUMBER = "is not a number"
    NOT_A_DATE = "is not a date"
    NOT_A_DURATION = "is not a duration"
    UNIT_MISMATCH = "does not have the expected unit {unit}"
    NOT_A_LIST = "is not a list of options"
    NOT_FINITE = "is not a finite number"
    BOOLEAN = "is a boolean, not a number"
    NESTED = "is a list or an object, not a single value"
    FORMULA_ERROR = "is a spreadsheet error"
    AMBIGUOUS_DECIMAL_MARK = "may have either a decimal mark or a thousands separator"
    AMBIGUOUS_PERCENT = "is a percentage among plain numbers, so its scale is ambiguous"
    CONFLICTING_DECIMAL_MARK = (
        "may have either a decimal mark or a thousands separator, and the numbers that came with "
        "it have another decimal mark than the model expects"
    )
    UNEXPECTED_PERCENT = (
        "is a percentage, but the training column has plain numbers, so its scale is ambiguous "
        "(expected a plain number)"
    )
    MISSING_PERCENT = (
        "is too large for a fraction, and the training column has percentages (expected a percent "
        "sign, as in 42%, or a fraction, as in 0.42)"
    )
    UNEXPECTED_DURATION = (
        "seconds is a duration, but the training column has numbers with no unit of time "
        "(expected a plain number)"
    )
    AMBIGUOUS_DATE = "has an ambiguous day and month order (expected YYYY-MM-DD)"
    CONFLICTING_DATE_ORDER = (
        "has an ambiguous day and month order, and the dates that came with it have another order "
        "than the training column (expected YYYY-MM-DD)"
    )
    AMBIGUOUS_DURATION = "may be hours and minutes, or minutes and seconds (expected H:MM:SS)"

    def format_message(self, value: object, unit: str | None = None) -> str:
        return f"{format_value(value)} {self.value.format(unit=format_value(unit))}"


_DECIMAL_PROBLEMS = (CellProblem.AMBIGUOUS_DECIMAL_MARK, CellProblem.CONFLICTING_DECIMAL_MARK)


@dataclass(frozen=True)
class BadCells:
    """The unreadable cells of one column."""

    field: str
    row_indices: Indices
    causes: Sequence[tuple[object, CellProblem]]
    """The value and the problem in each of the first `MAX_LISTED` rows."""
    unit: str | None = None
    """The column's expected unit."""


class ReadReport:
    """Accumulates the bad cells and warnings of a table across its batches."""

    def __init__(self, bad_values: BadValues = "error") -> None:
        self._bad_values = bad_values
        self._bad_columns: list[BadCells] = []
        self._notices: dict[tuple[str, str | None], Notice] = {}
        self._row_counts: Counter[tuple[str, str | None]] = Counter()
        self.marker_counts: Counter[str] = Counter()
        self.markers_by_field: dict[str, set[str]] = {}
        self.include_empty_cells = False
        """Whether to count empty cells for the missing-values warning, which costs a pass."""
        self.empty_count = 0
        self.texts: dict[float, str] = {}
        """The text behind each hash in the current batch."""
        self.first_row_index = 0
        """The index of the current batch's first record in the whole file."""

    @property
    def notices(self) -> tuple[Notice, ...]:
        return tuple(self._notices.values())

    @property
    def has_bad_cells(self) -> bool:
        return bool(self._bad_columns)

    def add_notices(self, *notices: Notice) -> None:
        """Add notices, replacing any with the same code and field."""
        self._notices |= {(notice.code, notice.field): notice for notice in notices}

    def add_warning_rows(self, code: WarningCode, field: str | None, row_indices: Indices) -> None:
        """Add rows of the current batch to the warning for `code` and `field`."""
        key = (code, field)
        self._row_counts[key] += len(row_indices)
        noun, template = _ROW_WARNING_TEMPLATES[code]
        message = template.format(
            count=format_count(self._row_counts[key], noun), field=format_value(field)
        )
        previous_rows = (self._notices[key].rows or ()) if key in self._notices else ()
        rows = previous_rows + truncate_rows(row_indices[:MAX_LISTED] + self.first_row_index)
        self.add_notices(Notice(code, message, field, rows[:MAX_LISTED]))

    def add_bad_cells(self, bad_cells: BadCells, lenient: bool = False) -> None:
        """`lenient` counts the cells as missing, whatever the request says."""
        if self._bad_values == "error" and not lenient:
            self._bad_columns.append(bad_cells)
        else:
            self.add_warning_rows(WarningCode.BAD_VALUES, bad_cells.field, bad_cells.row_indices)

    def raise_for_bad_cells(self, table: RawTable, advice: str = "") -> None:
        """Raise `InputError` if any cell is unreadable. `advice` is its closing clause."""
        if not self._bad_columns:
            return
        problems = {
            BadCell(row, column.field, problem.format_message(value, column.unit)): problem
            for column in self._bad_columns
            for row, (value, problem) in zip(
                truncate_rows(column.row_indices), column.causes, strict=True
            )
        }
        cells = sorted(problems, key=lambda cell: cell.row or 0)
        # `decimal` only applies to text files and sheets.
        if problems[cells[0]] in _DECIMAL_PROBLEMS and not table.typed:
            code, parameter = ErrorCode.AMBIGUOUS_DECIMAL_MARK, "decimal"
            remedy = "Set 'decimal' to '.' or ','"
        else:
            code, parameter = ErrorCode.BAD_VALUES, "bad_values"
            remedy = "Correct the cells"
        cell_count = sum(len(column.row_indices) for column in self._bad_columns)
        fields = format_values([column.field for column in self._bad_columns])
        closing_clause = f"; {advice}" if advice else ""
        raise InputError(
            f"{format_count(cell_count, 'cell')} in {fields} cannot be read. "
            f"In {table.format_location(cells[0].row or 0)}, {cells[0].message}. "
            f"{remedy}, or set 'bad_values' to 'missing' to count unreadable cells as missing"
            f"{closing_clause}.",
            cells,
            code=code,
            parameter=parameter,
        )

    def add_missing_notice(self) -> None:
        """Add a warning with the number of missing cells, by marker."""
        details = [f"{self.empty_count:,} empty"] if self.empty_count else []
        details += [
            f"{count:,} written as {format_value(marker)}"
            for marker, count in self.marker_counts.most_common(_MAX_LISTED_MARKERS)
        ]
        if details:
            cell_count = self.empty_count + self.marker_counts.total()
            message = (
                f"{format_count(cell_count, 'cell')} counted as missing: {', '.join(details)}."
            )
            self.add_notices(Notice(WarningCode.MISSING_VALUES, message))


def truncate_rows(row_indices: Indices) -> tuple[int, ...]:
    """Return the first `MAX_LISTED` indices, for an error or a warning."""
    return tuple(row_indices[:MAX_LISTED].tolist())


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
