"""Header detection in the rows of a text file or sheet, and their conversion to a `RawTable`."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gapfield.app.formats.reading import ReadOptions, UnreadableFileError
from gapfield.core.errors import MAX_LISTED, BadCell, ErrorCode, InputError
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import (
    format_unnamed_column,
    format_value,
    format_values,
    normalize_text,
    normalize_width,
)
from gapfield.core.table.parsing.category_normalization import compute_natural_sort_key
from gapfield.core.table.parsing.missing_markers import MissingMarkers
from gapfield.core.table.parsing.numerals import parse_number, split_numeral
from gapfield.core.table.raw_table import (
    DecimalMark,
    DecimalSource,
    RawTable,
    check_unique_names,
    to_list,
)
from gapfield.core.table.read_report import format_count

Row = list[str]
NumberedRow = tuple[int, Row]
"""The number of the line on which a row starts, and the row."""

_DEFAULT_MISSING_MARKERS = MissingMarkers(None)
_UNDERLINE = re.compile(r"\s*+(:?[-=]{2}[-=+:]*+\s*+)?")
_QUALTRICS_IMPORT_ID = re.compile(r"""\{\s*["']ImportId["']""")
_PHRASE_OR_UNIT = re.compile(r"\w \w|^[^#].*\?$|^[(\[].+[)\]]$")
_TOTAL_LABELS = frozenset({"total", "totals", "grand total", "sum", "summe", "gesamt"})
_MIN_HEAD_ROWS = 12
_MAX_HEAD_ROWS = 200
_MAX_HEAD_CELLS = 20_000
_MIN_BODY_ROWS = 4
_SAMPLE_ROW_COUNT = 30
_SAMPLE_COLUMN_COUNT = 100
_BATCH_CELL_COUNT = 50_000


@dataclass(frozen=True)
class TableLayout:
    names: Row
    """One name per field; empty where the header has none."""
    header: Row | None
    """The verbatim header row, used to skip its repetitions."""
    first_record_index: int
    title_count: int
    """Non-blank rows above the header."""
    trailing_field_count: int = 0
    """Fields at the end of each row that lie beyond the header and must be empty."""
    subheader_count: int = 0
    """Rows of questions or labels between the header and the records."""


class TextColumns(NamedTuple):
    """The records of a file or batch, as string columns."""

    columns: list[pa.ChunkedArray]
    line_numbers: Sequence[int]


def read_head(rows: Iterable[Row], bounds: Bounds) -> list[Row]:
    """Return enough leading rows for `detect_layout`."""
    head: list[Row] = []
    cell_count = 0
    for row in islice(rows, _MAX_HEAD_ROWS):
        bounds.check_shape(0, len(row))
        head.append(row)
        cell_count += len(row)
        if cell_count > _MAX_HEAD_CELLS and len(head) >= _MIN_HEAD_ROWS:
            break
    return head


def detect_layout(head: Sequence[Row], options: ReadOptions) -> TableLayout:
    row_indices = [index for index, row in enumerate(head) if _count_nonblank(row)]
    if not row_indices:
        raise UnreadableFileError("The table is empty.")
    rows = [head[index] for index in row_indices]
    width = compute_modal_width(rows)
    if options.header is False:
        title_count = next(index for index, row in enumerate(rows) if len(row) > 1 or width == 1)
        start = row_indices[title_count - 1] + 1 if title_count else 0
        return TableLayout([str(index + 1) for index in range(width)], None, start, title_count)
    title_count = _count_titles(rows, width)
    header, body = rows[title_count], rows[title_count + 1 :]
    if body and _is_underline(body[0]):
        body = body[1:]
    subheader_count = _count_subheaders(header, body)
    subheaders, body = body[:subheader_count], body[subheader_count:]
    if options.header is None and not subheaders and _is_data_row(header, body, options):
        raise InputError(
            f"The file seems to have no header row: it starts with {format_values(header)}. Set "
            "header=false to name the columns 1, 2, 3 and so on, or header=true if that row is "
            "the header.",
            code=ErrorCode.AMBIGUOUS_HEADER,
            parameter="header",
        )
    names, trailing_field_count = _align_names(_build_names(header, subheaders), body, width)
    check_unique_names([name for name in names if name])
    start = row_indices[-len(body) - 1] + 1
    return TableLayout(names, header, start, title_count, trailing_field_count, subheader_count)


def compute_modal_width(rows: Sequence[Row]) -> int:
    """Return the most frequent field count, ignoring single-field rows such as titles."""
    width_counts = Counter(len(row) for row in rows if len(row) > 1)
    return max(width_counts, key=lambda width: (width_counts[width], width), default=1)


def _count_nonblank(row: Row) -> int:
    return len(row) - [*map(str.strip, row)].count("")


def _count_titles(rows: Sequence[Row], width: int) -> int:
    """Count the rows above the header. A spreadsheet pads them to the width of the table."""
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    used_column_count = sum(any(map(str.strip, cells)) for cells in columns)
    for index, (row, next_row) in enumerate(pairwise(rows)):
        cell_count = _count_nonblank(row)
        if len(row) == width and cell_count > 1 and _is_survey_header(next_row):
            return index
        # The header of one column with row names is also half empty.
        is_sparse = 2 * cell_count <= used_column_count and not (len(row) == 2 and not row[0])
        may_be_title = cell_count < _count_nonblank(next_row) or row[0].startswith("#")
        if not (is_sparse or (may_be_title and _is_header_of_numbers(next_row, rows[index + 2 :]))):
            return index
    return len(rows) - 1 if 2 * _count_nonblank(rows[-1]) > used_column_count else 0


def _is_survey_header(row: Row) -> bool:
    """Whether `row` is the last header row of a Qualtrics or SurveyMonkey export."""
    cells = [cell.strip() for cell in row]
    if any(map(_QUALTRICS_IMPORT_ID.match, cells)) or "Open-Ended Response" in cells:
        return True
    return cells.count("Response") > (1 if cells[0] else 0) and not any(map(_is_number, cells))


def _count_subheaders(header: Row, rows: Sequence[Row]) -> int:
    """Count the leading `rows` that hold each column's question or label."""
    for count in (2, 1):
        candidates, body = rows[:count], rows[count:]
        if len(rows) < count or any(len(row) != len(header) or row == header for row in candidates):
            continue
        if _is_survey_header(candidates[-1]) and not any(map(_is_survey_header, body)):
            return count
        if all(_is_description_row(row, body) for row in candidates):
            return count
    return 0


def _is_description_row(row: Row, body: Sequence[Row]) -> bool:
    """Whether `row` has no data values, and at least two questions or labels."""
    descriptions, has_categorical_column = set(), False
    for heading, cells in _sample_columns(row, body):
        heading, is_phrase = normalize_width(heading), heading.count(" ") >= 2
        is_missing = _DEFAULT_MISSING_MARKERS.is_missing_number(heading)
        if (
            is_missing
            or heading in map(normalize_width, cells)
            or (split_numeral(heading) and not is_phrase)
        ):
            return False
        has_enough_cells = len(cells) >= _MIN_BODY_ROWS
        is_numeric = has_enough_cells and _is_numeric_column(cells)
        is_categorical = has_enough_cells and 2 * len(set(cells)) <= len(cells) and not is_numeric
        is_question = heading.endswith("?") and not any(cell.endswith("?") for cell in cells)
        if is_numeric or (is_categorical and is_phrase) or (cells and is_question):
            descriptions.add(heading)
        has_categorical_column |= is_categorical
    # Single words above numeric columns only may be a record's bad cells, which must be reported.
    return len(descriptions) > 1 and (
        has_categorical_column or any(map(_PHRASE_OR_UNIT.search, descriptions))
    )


def _build_names(header: Row, subheaders: Sequence[Row]) -> Row:
    """SurveyMonkey names only a question's first column, and lists its parts in the next row."""
    names, question = [normalize_text(name) for name in header], ""
    for index, part in enumerate(map(normalize_text, subheaders[0]) if subheaders else ()):
        question = names[index] or question
        if question and part and not names[index]:
            names[index] = f"{question}: {part}"
    return names


def _is_underline(row: Row) -> bool:
    """Whether `row` underlines a header, as in Markdown and the output of SQL shells."""
    # A row with only `--` cells may be a record in which every value is missing.
    return all(map(_UNDERLINE.fullmatch, row)) and any(len(cell.strip()) > 2 for cell in row)


def _is_number(cell: str) -> bool:
    return isinstance(parse_number(cell, "."), float)


def _is_numeric_column(cells: list[str]) -> bool:
    return bool(cells) and all(map(_is_number, cells[:_SAMPLE_ROW_COUNT]))


def _drop_missing(cells: Sequence[str]) -> list[str]:
    stripped = [*map(str.strip, cells)]
    missing_texts = {"", *filter(_DEFAULT_MISSING_MARKERS.is_missing, set(stripped))}
    return [cell for cell in stripped if cell not in missing_texts]


def _sample_columns(header: Row, body: Sequence[Row]) -> Iterator[tuple[str, list[str]]]:
    """Yield the heading and non-missing cells of the leading columns and of the last five."""
    rows = [row for row in body if len(row) == len(header) and row != header]
    indices = list(range(len(header)))
    indices[_SAMPLE_COLUMN_COUNT:-5] = []
    for index in indices:
        if _drop_missing([header[index]]):
            yield header[index].strip(), _drop_missing([row[index] for row in rows])


def _is_header_of_numbers(row: Row, body: Sequence[Row]) -> bool:
    """Whether `row` has no numbers although some column of `body` is numeric."""
    return not any(_is_number(heading) for heading, _ in _sample_columns(row, ())) and any(
        _is_numeric_column(cells) for _, cells in _sample_columns(row, body[:_SAMPLE_ROW_COUNT])
    )


def _is_data_row(row: Row, body: Sequence[Row], options: ReadOptions) -> bool:
    """Whether the first `row` resembles the records in `body` more than a header."""
    if _is_header_of_numbers(row, body):
        return False
    ordinals = [str(number) for number in range(len(row) + 1)]
    if len(row) > 2 and row in (ordinals[:-1], ordinals[1:], ["", *ordinals[:-2]]):
        return False
    score, has_number = 0, False
    for heading, cells in _sample_columns(row, body):
        if _is_number(heading):
            has_number = True
        elif heading in cells:
            score += 1
        elif options.is_expected_name(heading) or _is_numeric_column(cells):
            return False
        elif len(set(cells)) < len(cells) / 2:
            score -= 1
    return score > 0 or (score == 0 and has_number)


def _align_names(names: Row, body: Sequence[Row], width: int) -> tuple[Row, int]:
    """Adjust `names` to rows with trailing separators or R's row names; count trailing fields."""
    if not body or any(len(row) != width for row in body):
        return names, 0
    if len(names) > width:
        return names if _count_nonblank(names[width:]) else names[:width], 0
    if not any(_count_nonblank(row[len(names) :]) for row in body):
        trailing_field_count = width - len(names)
        return names + [""] * trailing_field_count, trailing_field_count
    has_row_names = width == len(names) + 1 and _is_row_name_column([row[0] for row in body])
    return ["", *names] if has_row_names else names, 0


def _is_row_name_column(cells: list[str]) -> bool:
    if len(set(cells)) < max(len(cells), 3):
        return False
    if all(map(str.isdecimal, cells)):
        return cells == sorted(cells, key=compute_natural_sort_key)
    return not any(map(_is_number, cells))


def transpose_rows(
    rows: Iterable[NumberedRow], layout: TableLayout, bounds: Bounds, row_offset: int = 0
) -> TextColumns:
    """Convert the rows below the header to columns, in batches to bound the live `str` objects."""
    width = len(layout.names)
    records = _iter_records(_skip_blank_lines(rows, width, bounds), layout, row_offset)
    column_chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    line_numbers = array("q")
    while batch := list(islice(records, max(_BATCH_CELL_COUNT // width, 200))):
        line_numbers.extend(line_number for line_number, _ in batch)
        bounds.check_shape(len(line_numbers), width)
        columns = zip(*(row for _, row in batch), strict=True)
        for chunks, cells in zip(column_chunks, columns, strict=True):
            chunks.append(pa.array([cell or None for cell in cells], pa.string()))
    return TextColumns(
        [pa.chunked_array(chunks, pa.string()) for chunks in column_chunks], line_numbers
    )


def _skip_blank_lines(
    rows: Iterable[NumberedRow], width: int, bounds: Bounds
) -> Iterator[NumberedRow]:
    """The row limit also applies to the number of blank lines."""
    blank_line_count = 0
    for line_number, row in rows:
        if len(row) == width or _count_nonblank(row):
            yield line_number, row
        else:
            blank_line_count += 1
            bounds.check_rows(blank_line_count)


def _iter_records(
    rows: Iterable[NumberedRow], layout: TableLayout, row_offset: int
) -> Iterator[NumberedRow]:
    """Skip repeated headers and their titles, and reject rows of the wrong length."""
    width, header, trailing_count = len(layout.names), layout.header, layout.trailing_field_count
    ragged_rows: list[BadCell] = []
    row_index = row_offset
    for (line_number, row), (_, next_row) in pairwise(chain(rows, [(0, [])])):
        # A padded title looks like a sparse record, so it counts only if the file starts with one.
        may_be_title = next_row == header and (
            len(row) < width or (layout.title_count and width > 2)
        )
        if row == header or (may_be_title and _count_nonblank(row) == 1 and row[0]):
            continue
        if len(row) == width and not (trailing_count and _count_nonblank(row[-trailing_count:])):
            yield line_number, row
        else:
            actual, expected = format_count(len(row), "field"), width - trailing_count
            message = f"line {line_number:,} has {actual}, expected {expected}"
            ragged_rows.append(BadCell(row_index, None, message))
            if len(ragged_rows) == MAX_LISTED:
                break
        row_index += 1
    if ragged_rows:
        raise UnreadableFileError(
            f"The rows have different lengths: {ragged_rows[0].message}. Check for a missing "
            "separator, an unquoted value that contains one, or a comment among the rows.",
            ragged_rows,
        )


def build_table(
    records: TextColumns,
    layout: TableLayout,
    decimal: DecimalMark | None,
    decimal_source: DecimalSource,
    row_offset: int = 0,
) -> RawTable:
    """Name the columns, and drop those with neither a name nor a value."""
    columns = {
        name or format_unnamed_column(index): column
        for index, (name, column) in enumerate(zip(layout.names, records.columns, strict=True))
        if name or pc.any(pc.not_equal(pc.utf8_trim_whitespace(column), "")).as_py()
    }
    skipped = []
    if layout.title_count:
        skipped.append(f"{format_count(layout.title_count, 'line')} above the table")
    if layout.subheader_count:
        skipped.append(
            format_count(layout.subheader_count, "extra header row") + " below the names"
        )
    message = f"Skipped {' and '.join(skipped)}."
    return RawTable(
        columns,
        len(records.line_numbers),
        typed=False,
        decimal=decimal,
        decimal_source=decimal_source,
        notices=(Notice(WarningCode.SKIPPED_LINES, message),) if skipped else (),
        first_row_index=row_offset,
        line_numbers=records.line_numbers,
    )


def reject_totals_row(table: RawTable) -> None:
    """Raise if `table`, the last batch of a file, ends in a row of totals."""
    row_count = table.first_row_index + len(table)
    first_column = next(iter(table.columns.values()), [])
    label = to_list(first_column[-1:])[0] if len(first_column) and row_count > 2 else None
    is_total_label = label and label.lower().strip(" :") in _TOTAL_LABELS
    if is_total_label and pc.sum(pc.equal(first_column, label)).as_py() == 1:
        raise UnreadableFileError(
            f"The last row starts with {format_value(label)}, so it seems to be a row of totals. "
            "Remove it.",
            [BadCell(row_count - 1, None, "a row of totals is not a record")],
        )
