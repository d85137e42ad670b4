"""Readers for JSON and JSON Lines: a general one, and a typed one for a model's own records."""

import codecs
import io
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from pydantic_core import from_json

from gapfield.app.formats.reading import ReadOptions, UnreadableFileError
from gapfield.core.errors import BadCell, InputError
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import format_unnamed_column
from gapfield.core.table.raw_table import RawTable, check_unique_names
from gapfield.core.table.typed_records import TypedReader, TypedRecords

# Smaller documents cannot use much memory, so their limits are checked after parsing.
_MAX_UNCHECKED_BYTES = 2**22
_MAX_UNCHECKED_SLOTS = 2**20
_BLOCK_SIZE = 2**22
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_TYPED_OPTIONS = {
    "coverage": float | None,
    "costs": dict[str, float] | None,
    "novelty": bool | None,
}
"""The request options that do not affect how records are read."""

_Decoder = msgspec.json.Decoder[Any]
_decoder_cache: WeakKeyDictionary[TypedReader, tuple[_Decoder, _Decoder]] = WeakKeyDictionary()


def parse_json(data: bytes, bounds: Bounds | None = None) -> Any:
    """Parse UTF-8. `NaN` and infinities are accepted, so that errors can name their cells."""
    if bounds and len(data) > _MAX_UNCHECKED_BYTES:
        _check_document_size(data, bounds)
    try:
        return from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=True)
    except ValueError as error:
        raise UnreadableFileError(f"The JSON cannot be read: {error}.") from None


def _check_document_size(data: bytes, bounds: Bounds) -> None:
    """Count records and cells before parsing, because objects take 30 times their text's size."""
    try:
        _check_delimiter_counts(data, bounds)
    except InputError:
        # Delimiters inside strings do not count, but removing the strings is slow.
        _check_delimiter_counts(_remove_strings(data), bounds)


def _check_delimiter_counts(data: bytes, bounds: Bounds) -> None:
    # A table has one container per row or column, and a request has a few more.
    margin = bounds.limits.max_columns + 100
    container_count = data.count(b"{") + data.count(b"[")
    bounds.check_rows(container_count - margin)
    bounds.limits.check_limit("max_cells", data.count(b",") - container_count - margin)


def _remove_strings(data: bytes) -> bytes:
    """Work in blocks, because each segment between two quotes becomes an object."""
    blocks, is_in_string = [], False
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    for start in range(0, len(data), _BLOCK_SIZE):
        segments = data[start : start + _BLOCK_SIZE].split(b'"')
        blocks.append(b"".join(segments[is_in_string::2]))
        is_in_string ^= len(segments) % 2 == 0
    return b"".join(blocks)


def read_json(data: bytes, options: ReadOptions) -> RawTable | dict[str, Any]:
    """Return a table for pandas' other orientations, and otherwise a request object."""
    document = parse_json(data, options.bounds)
    if isinstance(document, dict):
        return _read_object(document, options)
    if not isinstance(document, list):
        raise UnreadableFileError(
            f"The JSON must be an object or a list of records, got {type(document).__name__}."
        )
    if options.header is False and _has_only_type(document, list):
        return _read_rows(range(1, len(document[0]) + 1), document, options.bounds)
    return {"records": document}


def _read_object(document: dict[str, Any], options: ReadOptions) -> RawTable | dict[str, Any]:
    if isinstance(document.get("records"), list):
        return document
    rows, bounds = document.get("data"), options.bounds
    if isinstance(rows, list):
        if isinstance(document.get("columns"), list) and len(document) <= 3:
            if not rows or _has_only_type(rows, list):
                return _add_index(
                    _read_rows(document["columns"], rows, bounds), document.get("index")
                )
        elif document.keys() == {"schema", "data"} or (
            len(document) == 1 and _has_only_type(rows, dict)
        ):
            return _extract_index(RawTable.from_records(rows, bounds), document.get("schema"))
    if document.keys() != {"records"} and _has_only_type(document.values(), dict):
        return _read_nested_objects(document, options)
    if _has_only_type(document.values(), list):
        return _read_columns(document, bounds)
    return document


def _has_only_type(values: Iterable[object], expected_type: type) -> bool:
    return set(map(type, values)) == {expected_type}


def _extract_index(table: RawTable, schema: object) -> RawTable:
    """Take out the column `index`, in which pandas' `orient="table"` writes an unnamed index."""
    if not (isinstance(schema, dict) and schema.get("primaryKey") == ["index"]):
        return table
    row_keys = table.get_cells("index")
    table = table.rename_columns({name: name for name in table.columns if name != "index"})
    return _add_index(table, row_keys, "index")


def _add_index(table: RawTable, row_keys: object, *aliases: str) -> RawTable:
    if not (isinstance(row_keys, list) and len(row_keys) == len(table)):
        return table
    names = [name for name in (format_unnamed_column(0), *aliases) if name not in table.columns]
    return replace(table, index_columns=dict.fromkeys(names, row_keys))


def _parse_row_keys(keys: Collection[str]) -> list[int] | list[str]:
    """JSON writes the keys of an integer index as strings."""
    return [*map(int, keys)] if all(map(_INTEGER.fullmatch, keys)) else list(keys)


def _read_rows(header: Iterable[object], rows: list[list[Any]], bounds: Bounds) -> RawTable:
    names = [str(name) for name in header]
    bounds.check_shape(len(rows), len(names))
    check_unique_names(names)
    ragged_rows = [
        BadCell(index, None, f"expected {len(names)} values, got {len(row)}")
        for index, row in enumerate(rows)
        if len(row) != len(names)
    ]
    if ragged_rows:
        raise UnreadableFileError(
            f"The rows have different lengths: {ragged_rows[0].message}.", ragged_rows
        )
    columns = {name: [row[index] for row in rows] for index, name in enumerate(names)}
    return RawTable(columns, len(rows))


def _read_columns(columns: dict[str, list[Any]], bounds: Bounds) -> RawTable:
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        raise UnreadableFileError(
            "The JSON has no 'records', and as columns its lists differ in length: from "
            f"{min(lengths):,} to {max(lengths):,} values."
        )
    bounds.check_shape(max(lengths), len(columns))
    return RawTable(columns, max(lengths))


def _read_nested_objects(document: dict[str, dict[str, Any]], options: ReadOptions) -> RawTable:
    """Read pandas' default `{column: {row: value}}`, unless the outer keys look like row names."""
    inner_keys = dict.fromkeys(chain.from_iterable(document.values()))
    if _rank_column_names(inner_keys, options) > _rank_column_names(document, options):
        table = RawTable.from_records(list(document.values()), options.bounds)
        return _add_index(table, _parse_row_keys(document))
    options.bounds.check_shape(len(inner_keys), len(document))
    columns = {name: [*map(cells.get, inner_keys)] for name, cells in document.items()}
    return _add_index(RawTable(columns, len(inner_keys)), _parse_row_keys(inner_keys))


def _rank_column_names(keys: Collection[str], options: ReadOptions) -> tuple[bool, bool]:
    return any(map(options.is_expected_name, keys)), not all(map(str.isdigit, keys))


def read_json_lines(data: bytes, options: ReadOptions) -> RawTable:
    return next(read_json_line_blocks([data], options))


def read_json_line_blocks(blocks: Iterable[bytes], options: ReadOptions) -> Iterator[RawTable]:
    """Yield a table per block of complete lines."""
    bounds, row_offset, line_offset = options.bounds, 0, 0
    for block in blocks:
        # Errors and blank lines need a call per line, which takes 75 ms instead of 59 ms for
        # 20,000 records of 11 fields.
        if records := _parse_lines_as_array(block, bounds):
            line_numbers: Sequence[int] = range(line_offset + 1, line_offset + 1 + len(records))
        else:
            records, line_numbers = _parse_lines(block, bounds, line_offset, row_offset)
        table = RawTable.from_records(records, bounds)
        yield replace(table, first_row_index=row_offset, line_numbers=line_numbers)
        row_offset += len(records)
        line_offset += block.count(b"\n")


def _parse_lines_as_array(block: bytes, bounds: Bounds) -> list[Any] | None:
    """Return the records if every line holds exactly one object, and otherwise `None`."""
    block = block.rstrip()
    line_count = block.count(b"\n") + 1
    try:
        bounds.check_rows(line_count)
        records: list[Any] = parse_json(b"[%b]" % block.replace(b"\n", b",\n"), bounds)
    except InputError:
        return None
    return records if len(records) == line_count and _has_only_type(records, dict) else None


def _parse_lines(
    block: bytes, bounds: Bounds, line_offset: int, row_offset: int
) -> tuple[list[Any], Sequence[int]]:
    """Return the records and their line numbers."""
    records: list[Any] = []
    line_numbers = array("q")
    lines = io.TextIOWrapper(io.BytesIO(block), "utf-8")
    for line_number, line in enumerate(lines, line_offset + 1):
        if line.isspace():
            bounds.check_rows(line_number - line_offset - len(records))
            continue
        try:
            record = parse_json(line.rstrip().encode(), bounds)
            if not isinstance(record, dict):
                raise UnreadableFileError(f"Expected an object, got {type(record).__name__}.")
        except InputError as error:
            detail = f"Line {line_number}: {error.detail.replace('at line 1 ', 'at ')}"
            message = f"line {line_number} is not one JSON object"
            raise type(error)(detail, [BadCell(row_offset + len(records), None, message)]) from None
        records.append(record)
        line_numbers.append(line_number)
        bounds.check_shape(len(records), len(record))
    return records, line_numbers


def parse_typed_records(
    data: bytes, reader: TypedReader, bounds: Bounds
) -> tuple[TypedRecords, dict[str, Any]] | None:
    """Parse a request or JSON Lines directly into a model's record structs, with its options.

    Return `None` if the body needs the general reader.
    """
    if reader.record_type is None:
        return None
    if len(data) * reader.slot_count > _MAX_UNCHECKED_SLOTS:
        # A struct allocates a slot for every column, however few fields its record has.
        record_count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("{")))
        max_slots = min(4 * len(data), bounds.limits.max_cells)
        if (
            record_count > bounds.limits.max_records + 1
            or record_count * reader.slot_count > max_slots
        ):
            return None
    if (decoders := _decoder_cache.get(reader)) is None:
        decoders = _decoder_cache[reader] = _build_decoders(reader.record_type)
    request_decoder, record_decoder = decoders
    try:
        body = request_decoder.decode(data)
    except _DECODE_ERRORS:
        return _parse_typed_lines(data, record_decoder)
    options = {name: value for name in _TYPED_OPTIONS if (value := getattr(body, name)) is not None}
    return TypedRecords(body.records), options


def _build_decoders(record_type: Any) -> tuple[_Decoder, _Decoder]:
    option_fields = [(name, option_type, None) for name, option_type in _TYPED_OPTIONS.items()]
    fields: list[Any] = [("records", list[record_type]), *option_fields]
    request_type = msgspec.defstruct("Request", fields, forbid_unknown_fields=True)
    return msgspec.json.Decoder(request_type), msgspec.json.Decoder(record_type)


def _parse_typed_lines(
    data: bytes, decoder: _Decoder
) -> tuple[TypedRecords, dict[str, Any]] | None:
    """Accept two or more lines with one record each. A single object is a request."""
    try:
        records = TypedRecords(decoder.decode_lines(data))
    except _DECODE_ERRORS:
        return None
    records.line_numbers = range(1, len(records) + 1)
    return (records, {}) if 1 < len(records) == data.rstrip().count(b"\n") + 1 else None
