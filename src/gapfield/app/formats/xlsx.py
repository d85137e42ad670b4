"""Reader for Excel workbooks. Sheet sizes are checked in the XML before calamine loads them."""

import io
import re
import zipfile
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from itertools import islice, pairwise
from typing import Any

import python_calamine as calamine

from gapfield.app.formats.layout import (
    Row,
    build_table,
    detect_layout,
    read_head,
    reject_totals_row,
    transpose_rows,
)
from gapfield.app.formats.reading import (
    ZIP_ERRORS,
    ReadOptions,
    UnreadableFileError,
    extract_zip_members,
    translate_errors,
)
from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import NameIndex, format_unnamed_column, format_value, format_values
from gapfield.core.table.parsing.category_normalization import format_number
from gapfield.core.table.parsing.numerals import has_ambiguous_mark, infer_decimal_mark
from gapfield.core.table.raw_table import (
    ColumnFormat,
    DecimalMark,
    DecimalSource,
    RawTable,
    contains_text,
)

# Self-closing cells are excluded: they have a style but no value.
_CELL = re.compile(rb"<(?:\w+:)?c\s[^<>]*?\br\s*=\s*.([A-Za-z]{1,7})(\d{1,10})[^<>]*+(?<!/)>")
_CELL_WITHOUT_ADDRESS = re.compile(rb"<(?:\w+:)?c(?=[\s>/])(?![^<>]*\br\s*=)")
_ROW = re.compile(rb"<(?:\w+:)?row\b(?:[^<>]*?\br\s*=\s*.(\d{1,10}))?")
_SHARED_STRING = re.compile(rb"<(?:\w+:)?si[\s>/]")
_SHARED_STRING_CELL = re.compile(rb"""\bt\s*=\s*["']s["'][^>]*+>\s*<(?:\w+:)?v>(\d{1,9})""")
_ERROR_CELL = re.compile(rb"""(<(?:\w+:)?c\s[^<>]*?)\bt\s*=\s*["']e["']""")
_TYPE_ATTRIBUTE = re.compile(rb"""\st\s*=\s*["']\w*["']""")
_FORMULA_CELL = re.compile(
    rb"""<(?:\w+:)?c (?P<attributes>(?:\s[^<>]*+)?) > \s*+
    <(?:\w+:)?f\b [^<>]*+ > (?:[^<]*+ </(?:\w+:)?f>)? \s*+
    (?: <(?:\w+:)?v\b [^<>]*+ > (?P<value>[^<]*+) (?:</(?:\w+:)?v>)? \s*+ )? </(?:\w+:)?c>""",
    re.VERBOSE,
)
_RECALCULATION_FLAG = re.compile(rb"""fullCalcOnLoad\s*=\s*["'](1|true)""")
_THREE_DIGIT_GROUP = re.compile(r"\d[.,]\d{3}(?!\d)")
_UNCALCULATED_MARKER = "#UNCALCULATED!"
_CORRUPT_MESSAGE = "The file is a corrupt workbook, or not a workbook. Save it as xlsx or CSV."
# Allows title rows above a table that is just within the row limit.
_ROW_LIMIT_MARGIN = 200
_HEADER_SEARCH_ROW_COUNT = 20
_DECIMAL_SAMPLE_SIZE = 200


def read_xlsx(data: bytes, options: ReadOptions) -> RawTable:
    with translate_errors((calamine.CalamineError, *ZIP_ERRORS), _CORRUPT_MESSAGE):
        workbook = calamine.CalamineWorkbook.from_filelike(_prepare_workbook(data, options.bounds))
        candidate_names, visible_names = _list_sheets(workbook, options.sheet)
        candidates = (
            workbook.get_sheet_by_name(name, load_merged_cells=False) for name in candidate_names
        )
        sheet = max(candidates, key=lambda sheet: _rank_sheet(sheet, options))
        rows = sheet.to_python()
    formats = _infer_text_number_formats(rows, options.decimal)
    layout = detect_layout(read_head(map(_format_row, rows), options.bounds), options)
    numbered_rows = enumerate(map(_format_row, rows), sheet.start[0] + 1 if sheet.start else 1)
    body = islice(numbered_rows, layout.first_record_index, None)
    table = build_table(transpose_rows(body, layout, options.bounds), layout, ".", "declared")
    _reject_uncalculated_formulas(table)
    reject_totals_row(table)
    notices = table.notices
    if len(candidate_names) > 1:
        message = (
            f"Only the sheet {format_value(sheet.name)} was read. Set 'sheet' to read another."
        )
        notices += (Notice(WarningCode.OTHER_SHEETS, message),)
    names = {index: name or format_unnamed_column(index) for index, name in enumerate(layout.names)}
    table = replace(
        table, formats={names[index]: formats[index] for index in formats.keys() & names}
    )
    return replace(table, notices=notices, sheets=tuple(visible_names), sheet=sheet.name)


def _reject_uncalculated_formulas(table: RawTable) -> None:
    for name, cells in table.columns.items():
        if name == _UNCALCULATED_MARKER or contains_text(cells, _UNCALCULATED_MARKER):
            raise UnreadableFileError(
                f"The column {format_value(name)} has formulas that were never calculated. "
                "Open the workbook in a spreadsheet program and save it first."
            )


def _list_sheets(
    workbook: calamine.CalamineWorkbook, requested: str | None
) -> tuple[list[str], list[str]]:
    """Return the candidate and the visible sheet names. `requested` is a name or a tab number."""
    sheets = [
        sheet for sheet in workbook.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    visible_names = [
        sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible
    ]
    if requested is None:
        return visible_names, visible_names
    names_by_number = {str(number): name for number, name in enumerate(visible_names, 1)}
    name_index = NameIndex(sheet.name for sheet in sheets)
    name = name_index.find_name(requested) or names_by_number.get(requested)
    if name is None:
        raise InputError(
            f"There is no sheet {format_value(requested)}; the sheets are "
            f"{format_values(visible_names)}. Set 'sheet' to one of them.",
            code=ErrorCode.UNKNOWN_SHEET,
            parameter="sheet",
        )
    return [name], visible_names


def _rank_sheet(sheet: calamine.CalamineSheet, options: ReadOptions) -> tuple[int, ...]:
    """Rank a table above a cover sheet, and one with an expected column above a codebook."""
    rows = sheet.to_python(nrows=_HEADER_SEARCH_ROW_COUNT)
    header: list[Any] = next((row for row in rows if 2 * row.count("") < len(row)), [])
    is_table = sheet.height > 1 and sheet.width > 1
    has_expected_name = any(map(options.is_expected_name, header))
    size_rank = sheet.width > 2 if has_expected_name else sheet.height * sheet.width
    return is_table, has_expected_name, size_rank


def _format_row(cells: list[Any]) -> Row:
    return [format_number(cell) if type(cell) is float else str(cell) for cell in cells]


def _infer_text_number_formats(
    rows: list[list[Any]], decimal: DecimalMark | None
) -> dict[int, ColumnFormat]:
    """Return the decimal mark of each column with a text such as `1.234`, by column index.

    In those columns, a numeric cell that would look the same gets a fourth decimal, in place.
    """
    texts_by_column: dict[int, list[str]] = defaultdict(list)
    for row in rows:
        for index, cell in enumerate(row):
            if type(cell) is str and ("." in cell or "," in cell):
                texts_by_column[index].append(cell)
    formats = {}
    sample = [text for texts in texts_by_column.values() for text in texts[:_DECIMAL_SAMPLE_SIZE]]
    infer_sheet_mark = cache(partial(infer_decimal_mark, sample))
    for index, texts in texts_by_column.items():
        if not any(map(has_ambiguous_mark, filter(_THREE_DIGIT_GROUP.search, set(texts)))):
            continue
        mark = decimal or infer_decimal_mark(texts) or infer_sheet_mark()
        source: DecimalSource = "declared" if decimal else "format" if mark else "cells"
        formats[index] = ColumnFormat(decimal=mark, decimal_source=source)
        for row in rows:
            if type(row[index]) is float and has_ambiguous_mark(text := format_number(row[index])):
                row[index] = f"{text}0"
    return formats


def _prepare_workbook(data: bytes, bounds: Bounds) -> io.BytesIO:
    """Check each sheet's size, and return the workbook with its invalid cells marked."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = extract_zip_members(archive, archive.infolist(), bounds)
    if "xl/workbook.xml" not in map(str.lower, parts):
        raise UnreadableFileError(_CORRUPT_MESSAGE)
    string_parts = (
        xml for name, xml in parts.items() if name.lower().endswith("sharedstrings.xml")
    )
    string_sizes = [len(entry) for xml in string_parts for entry in _SHARED_STRING.split(xml)[1:]]
    for xml in parts.values():
        _check_sheet_size(xml, string_sizes, bounds)
    needs_recalculation = any(
        _RECALCULATION_FLAG.search(xml) for name, xml in parts.items() if "workbook" in name
    )
    marked_parts = {name: _mark_invalid_cells(parts[name], needs_recalculation) for name in parts}
    if marked_parts == parts:
        return io.BytesIO(data)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, xml in marked_parts.items():
            archive.writestr(name, xml)
    buffer.seek(0)
    return buffer


def _mark_invalid_cells(xml: bytes, needs_recalculation: bool) -> bytes:
    """Convert errors and uncalculated formulas, which calamine reads as empty, to text cells.

    A program that sets `needs_recalculation` may have written 0 as each formula's value.
    """
    if b't="e"' in xml or b"t='e'" in xml:
        xml = _ERROR_CELL.sub(rb'\1t="str"', xml)
    if b"f>" not in xml and b"f " not in xml:
        return xml
    has_placeholder_values = needs_recalculation and all(
        cell["value"] == b"0" for cell in _FORMULA_CELL.finditer(xml)
    )

    def mark_formula(cell: re.Match[bytes]) -> bytes:
        has_text_value = cell["value"] is not None and b"str" in cell["attributes"]
        if (cell["value"] or has_text_value) and not has_placeholder_values:
            return cell[0]
        attributes = _TYPE_ATTRIBUTE.sub(b"", cell["attributes"])
        return b'<c%s t="str"><v>%s</v></c>' % (attributes, _UNCALCULATED_MARKER.encode())

    return _FORMULA_CELL.sub(mark_formula, xml)


def _check_sheet_size(xml: bytes, string_sizes: list[int], bounds: Bounds) -> None:
    column_labels, row_labels = set(), set()
    for cell in _CELL.finditer(xml):
        column_labels.add(cell[1])
        row_labels.add(cell[2])
    row_count = max(map(int, row_labels), default=0)
    column_count = max(map(_parse_column_label, column_labels), default=0)
    if _CELL_WITHOUT_ADDRESS.search(xml):
        # Such a cell follows the previous one, and its row's number is optional too.
        row_number = 0
        for row in _ROW.finditer(xml):
            row_number = max(row_number + 1, int(row[1] or 0))
            bounds.check_shape(row_number - _ROW_LIMIT_MARGIN, 0)
        row_count = max(row_count, row_number)
        row_spans = pairwise([0, *(row.end() for row in _ROW.finditer(xml)), len(xml)])
        column_count += max(len(_CELL_WITHOUT_ADDRESS.findall(xml, *span)) for span in row_spans)
    bounds.check_shape(max(row_count - _ROW_LIMIT_MARGIN, 0), column_count)
    if max(string_sizes, default=0) * row_count * column_count > bounds.max_bytes:
        indices = (int(cell[1]) for cell in _SHARED_STRING_CELL.finditer(xml))
        bounds.check_bytes(
            sum(string_sizes[index] for index in indices if index < len(string_sizes))
        )


def _parse_column_label(label: bytes) -> int:
    """Convert `A` to 1, `AA` to 27 and so on."""
    number = 0
    for letter in label.upper():
        number = number * 26 + letter - ord("A") + 1
    return number
