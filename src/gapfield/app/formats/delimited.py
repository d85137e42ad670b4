"""Reader for CSV, TSV and other delimited text in UTF-8."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gapfield.app.formats.layout import (
    NumberedRow,
    Row,
    TableLayout,
    TextColumns,
    build_table,
    compute_modal_width,
    detect_layout,
    read_head,
    reject_totals_row,
    transpose_rows,
)
from gapfield.app.formats.reading import ReadOptions, UnreadableFileError
from gapfield.core.table.limits import Bounds
from gapfield.core.table.parsing.numerals import infer_decimal_mark
from gapfield.core.table.raw_table import DecimalMark, DecimalSource, RawTable

MAX_LINE_LENGTH = 2**22
# In order of preference on a tie: commas also occur in numbers and text.
_SEPARATORS = "\t;|,"
_DECIMAL_COMMA_OR_EMPTY = re.compile(rb"(-?\d+(,\d+)?)?")
_STANDARD_QUOTED_CELL = re.compile(rb'"[^"]*+(?:""[^"]*+)*+"')
_BACKSLASH_QUOTED_CELL = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_SINGLE_QUOTED_CELL = re.compile(rb"(?m)(?:^|[,;\t|] ?)'[^'\n]*'(?:[,;\t|]|\r?$)")
_SAMPLE_LINE_COUNT = 50
_SAMPLE_BYTE_COUNT = 2**16

csv.field_size_limit(MAX_LINE_LENGTH)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quote: str

    def parse_rows(
        self, data: bytes, strict: bool = False, line_offset: int = 0
    ) -> Iterator[NumberedRow]:
        reader = csv.reader(
            _iter_lines(data),
            delimiter=self.separator,
            quotechar=self.quote,
            skipinitialspace=True,
            strict=strict,
        )
        line_number = line_offset + 1
        try:
            for row in reader:
                yield line_number, row
                line_number = line_offset + reader.line_num + 1
        except csv.Error:
            raise UnreadableFileError(
                f"A quoted value on line {line_number:,} is not closed at the end of its field. "
                "Close it, and double each quote inside a value."
            ) from None

    def normalize_escapes(self, data: bytes) -> bytes:
        """Replace Spark's `\\"` by `""` on each line that is valid only with backslash escapes."""
        if self.quote != '"' or not _has_substring(data, b'\\"'):
            return data
        separator = re.escape(self.separator).encode()

        def compile_line_pattern(quoted_cell: re.Pattern[bytes]) -> re.Pattern[bytes]:
            cell = rb'\x20*+(?:%s|[^"%s\r\n]*+)' % (quoted_cell.pattern, separator)
            return re.compile(rb"%s(?:%s%s)*+[\r\n]*+" % (cell, separator, cell))

        standard_line = compile_line_pattern(_STANDARD_QUOTED_CELL)
        backslash_line = compile_line_pattern(_BACKSLASH_QUOTED_CELL)
        return b"".join(
            _BACKSLASH_QUOTED_CELL.sub(_replace_backslash_escapes, line)
            if b'\\"' in line
            and not standard_line.fullmatch(line)
            and backslash_line.fullmatch(line)
            else line
            for line in io.BytesIO(data)
        )

    def has_open_quote(self, data: bytes) -> bool:
        """Whether some line ends inside quotes."""
        pattern = rb'[^"]*+(?:"[^"\r\n]*+"[^"]*+)*+'.replace(b'"', self.quote.encode())
        return re.fullmatch(pattern, data) is None

    def find_last_record_end(self, data: bytes) -> int:
        """Return the offset after the last complete record. `data` ends at a line break."""
        if not self.has_open_quote(data):
            return len(data)
        # A quote inside an unquoted value, as in `15" screen`, is a literal character.
        pattern = r"""(?:(?:[^"\n]++|(?<=[^SEPARATOR\n ])"|"[^"]*+(?:""[^"]*+)*+")*+\n)*+"""
        pattern = pattern.replace("SEPARATOR", self.separator).replace('"', self.quote)
        match = re.match(pattern.encode(), data)
        return (match and match.end()) or len(data)


def _has_substring(data: bytes, substring: bytes) -> bool:
    # Single-byte searches are 30 times as fast, which saves a sixth of the time to read a CSV file.
    return all(byte in data for byte in substring) and substring in data


def _replace_backslash_escapes(cell: re.Match[bytes]) -> bytes:
    return re.sub(rb'\\([\\"])', lambda escape: b'""' if escape[1] == b'"' else b"\\", cell[0])


def read_csv(data: bytes, options: ReadOptions) -> RawTable:
    return next(read_csv_blocks([data], options))


def read_csv_blocks(blocks: Iterable[bytes], options: ReadOptions) -> Iterator[RawTable]:
    """Yield a table per block of complete lines, in the dialect and layout of the first block."""
    blocks = iter(blocks)
    first_block = next(blocks)
    sample = first_block[:_SAMPLE_BYTE_COUNT]
    if sample.count(b"\0") > len(sample) / 4:
        raise UnreadableFileError("The file is binary, or is UTF-16 without a byte-order mark.")
    dialect = _detect_dialect(first_block, options)
    first_block = dialect.normalize_escapes(first_block)
    blocks = chain([first_block], map(dialect.normalize_escapes, blocks), [b""])
    head = read_head((row for _, row in dialect.parse_rows(first_block)), options.bounds)
    layout = detect_layout(head, options)
    decimal = options.decimal or _detect_decimal_mark(dialect, head[layout.first_record_index :])
    source: DecimalSource = "format" if dialect.separator == "," else "cells"
    source = "declared" if options.decimal else source
    preamble, remainder, line_offset, row_offset = head[: layout.first_record_index], b"", 0, 0
    for block, next_block in pairwise(blocks):
        data = remainder + block
        end = dialect.find_last_record_end(data) if next_block else len(data)
        data, remainder = data[:end], data[end:]
        records = _read_records(
            data, dialect, layout, options.bounds, preamble, line_offset, row_offset
        )
        table = build_table(records, layout, decimal, source, row_offset)
        if not next_block:
            reject_totals_row(table)
        yield table
        preamble = []
        line_offset += data.count(b"\n")
        row_offset += len(table)


def _read_records(
    data: bytes,
    dialect: _Dialect,
    layout: TableLayout,
    bounds: Bounds,
    preamble: list[Row],
    line_offset: int,
    row_offset: int,
) -> TextColumns:
    """`preamble` holds the rows of `data` that precede its first record."""
    if dialect.quote.encode() not in data:
        # Every separator then ends a cell, so the cell limit can be checked before parsing.
        separator_count = data.count(dialect.separator.encode()) - sum(map(len, preamble))
        bounds.limits.check_limit("max_cells", separator_count)
    first_line, _ = next(islice(dialect.parse_rows(data), len(preamble), None), (0, []))
    # Only `csv` reports line numbers, which blank, multiline and ragged rows need. pyarrow is ten
    # times as fast (12 ms against 121 ms for 20,000 x 11 cells), so it reads all other files.
    if first_line and (columns := _read_with_arrow(data, dialect, layout, first_line - 1, bounds)):
        first_line += line_offset
        return TextColumns(columns, range(first_line, first_line + len(columns[0])))
    # A stray quote would consume the following lines, so multiline values are parsed strictly.
    rows = dialect.parse_rows(data, dialect.has_open_quote(data), line_offset)
    return transpose_rows(islice(rows, len(preamble), None), layout, bounds, row_offset)


def _iter_lines(data: bytes) -> Iterator[str]:
    stream = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")
    while line := stream.readline(MAX_LINE_LENGTH):
        check_line_length(line)
        yield line


def check_line_length(line: str) -> None:
    if len(line) >= MAX_LINE_LENGTH:
        raise UnreadableFileError(
            f"A line is longer than {MAX_LINE_LENGTH:,} characters. Put each record on a line "
            "of its own, within GAPFIELD_MAX_COLUMNS columns."
        )


def _detect_dialect(data: bytes, options: ReadOptions) -> _Dialect:
    """Choose the separator that gives the most rows the same number of fields."""
    sample = data[:_SAMPLE_BYTE_COUNT]
    has_single_quotes = b"'" in sample and b'"' not in sample and _SINGLE_QUOTED_CELL.search(sample)
    quote = "'" if has_single_quotes else '"'

    first_line, *other_lines = sample.splitlines()[:_SAMPLE_LINE_COUNT] or [b""]
    is_single_column = options.is_expected_name(first_line.decode(errors="ignore"))
    if is_single_column and all(map(_DECIMAL_COMMA_OR_EMPTY.fullmatch, other_lines)):
        return _Dialect(";", quote)  # The commas are decimal marks.

    def count_regular_rows(dialect: _Dialect) -> int:
        text = dialect.normalize_escapes(sample) if b'\\"' in sample else data
        rows = [row for _, row in islice(dialect.parse_rows(text), _SAMPLE_LINE_COUNT)]
        width = compute_modal_width(rows)
        return sum(len(row) == width for row in rows) if width > 1 else 0

    candidates = [
        _Dialect(separator, quote) for separator in _SEPARATORS if separator.encode() in sample
    ]
    if len(candidates) > 1:
        return max(candidates, key=count_regular_rows)
    return candidates[0] if candidates else _Dialect(",", quote)


def _detect_decimal_mark(dialect: _Dialect, rows: list[Row]) -> DecimalMark | None:
    cells = [cell for row in rows for cell in row if "," in cell or "." in cell]
    if dialect.separator != ",":
        return infer_decimal_mark(cells[:1_000])
    return (any("," in cell for cell in cells) and infer_decimal_mark(cells[:1_000])) or "."


def _read_with_arrow(
    data: bytes, dialect: _Dialect, layout: TableLayout, skipped_line_count: int, bounds: Bounds
) -> list[pa.ChunkedArray] | None:
    """Return the columns if every line holds exactly one record, and otherwise `None`."""
    width = len(layout.names)
    space_before_quote = f"{dialect.separator} {dialect.quote}".encode()
    is_header_aligned = layout.header is None or len(layout.header) == width
    if not is_header_aligned or width == 1 or _has_substring(data, space_before_quote):
        return None
    names = [str(index) for index in range(width)]
    batches, row_count = [], 0
    try:
        for batch in pyarrow.csv.open_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=skipped_line_count,
                block_size=2**23,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator, quote_char=dialect.quote, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        ):
            row_count += len(batch)
            bounds.check_shape(row_count, width)
            batches.append(batch)
    except pa.ArrowInvalid:
        return None
    tail_start = max(len(data) - 1_000, 0)  # Stripping only the tail avoids copying `data`.
    line_count = data.count(b"\n", 0, tail_start + len(data[tail_start:].rstrip(b"\r\n"))) + 1
    if line_count != skipped_line_count + row_count or not row_count:
        return None
    columns: list[pa.ChunkedArray] = pa.Table.from_batches(batches).columns
    has_repeated_header = layout.header and pc.index(columns[-1], layout.header[-1]).as_py() >= 0
    return None if has_repeated_header else columns
