"""Batch reading of files of any length, with the same results as reading the whole file."""

import gzip
import io
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from charset_normalizer.utils import identify_sig_or_bom

from gapfield.app.formats import registry
from gapfield.app.formats.columnar import read_parquet_batches
from gapfield.app.formats.delimited import MAX_LINE_LENGTH, check_line_length
from gapfield.app.formats.reading import (
    ReadOptions,
    UnreadableFileError,
    transcode_to_utf8,
    translate_errors,
)
from gapfield.core.table.limits import Bounds
from gapfield.core.table.parsing.dates import infer_day_first
from gapfield.core.table.parsing.numerals import count_decimal_marks, select_decimal_mark
from gapfield.core.table.raw_table import ColumnFormat, DecimalMark, RawTable, factorize_cells

Batches = Iterator[tuple[RawTable, float]]
"""Tables, each with the fraction of the file read so far."""

BLOCK_CHARACTERS = 2**22


def read_batches(path: Path, bounds: Bounds, **read_options: Any) -> Batches:
    """Yield at least one batch. Only the column limit applies to CSV, JSON Lines and Parquet.

    Other formats and pipes yield a single batch, to which all limits apply.
    """
    read_options.setdefault("file_name", path.name)
    open_batches = partial(_iter_batches, path, bounds, read_options)
    formats = None
    for table, progress in open_batches():
        if table.typed or not path.is_file():
            yield table, progress
            continue
        formats = formats or _build_column_formats(table.columns, open_batches)
        yield replace(table, formats={**formats, **table.formats}), progress


def _build_column_formats(
    names: Iterable[str], open_batches: Callable[[], Batches]
) -> dict[str, ColumnFormat]:
    """Let each batch infer a column's decimal mark and date order from the whole file.

    That takes a second pass, which only runs for an ambiguous cell such as 1,250 or 03/02/2024.
    """

    @cache
    def count_marks() -> dict[str, Counter[DecimalMark]]:
        counts: dict[str, Counter[DecimalMark]] = defaultdict(Counter)
        for table, _ in open_batches():
            for name, cells in table.columns.items():
                counts[name].update(count_decimal_marks(cells))
        return counts

    def infer_decimal(name: str) -> DecimalMark | None:
        return select_decimal_mark(count_marks()[name])

    @cache
    def is_day_first(name: str) -> bool | None:
        return infer_day_first(
            value
            for table, _ in open_batches()
            for value in factorize_cells(table.get_cells(name))[0]
        )

    return {
        name: ColumnFormat(
            infer_decimal=partial(infer_decimal, name), infer_day_first=partial(is_day_first, name)
        )
        for name in names
    }


def _iter_batches(path: Path, bounds: Bounds, read_options: dict[str, Any]) -> Batches:
    overrides: dict[str, Any] = dict.fromkeys([bounds.row_limit_name, "max_cells"], sys.maxsize)
    stream_bounds = replace(bounds, limits=replace(bounds.limits, **overrides))
    options = ReadOptions(stream_bounds, **read_options)
    file_size = path.stat().st_size
    with (
        path.open("rb") as file,
        translate_errors(registry.GZIP_ERRORS, registry.CORRUPT_GZIP_MESSAGE),
    ):
        if path.is_file():
            is_gzip = file.peek().startswith(registry.GZIP_SIGNATURE)
            stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
            sample = stream.read(BLOCK_CHARACTERS)
            stream.seek(0)
            bom_encoding, _ = identify_sig_or_bom(sample)
            file_format = registry.detect_format(sample, bom_encoding or "utf-8", options)
            if file_format is registry.PARQUET and not is_gzip:
                yield from read_parquet_batches(file, options)
                return
            if file_format.read_blocks:
                # Latin-1 passes the bytes through unchanged, for `transcode_to_utf8` to decode.
                text_stream = io.TextIOWrapper(stream, bom_encoding or "latin-1")
                blocks = _iter_blocks(text_stream, "utf-8" if bom_encoding else "latin-1")
                for table in file_format.read_blocks(blocks, options):
                    yield table, file.tell() / file_size
                return
            file.seek(0)
        bounds.check_bytes(file_size)
        yield _to_table(registry.read_body(file.read(), bounds, **read_options), bounds), 1.0


def _iter_blocks(stream: io.TextIOWrapper, block_encoding: str) -> Iterator[bytes]:
    """Yield blocks of complete lines in UTF-8."""
    message = f"The file is not valid {stream.encoding}, which its byte-order mark declares."
    with translate_errors((UnicodeError,), message):
        while block := stream.read(BLOCK_CHARACTERS):
            check_line_length(line_end := stream.readline(MAX_LINE_LENGTH))
            yield transcode_to_utf8((block + line_end).encode(block_encoding))


def _to_table(body: registry.ParsedBody, bounds: Bounds) -> RawTable:
    if isinstance(body, RawTable):
        return body
    if body.keys() != {"records"}:
        raise UnreadableFileError('The file must hold a table, or only {"records": [...]}.')
    return RawTable.from_records(body["records"], bounds)
