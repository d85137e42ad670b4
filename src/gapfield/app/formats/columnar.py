"""Readers for Parquet and Feather. Both check sizes in the metadata before decompressing."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapfield.app.formats.reading import ReadOptions, UnreadableFileError, translate_errors
from gapfield.core.table.arrow import from_arrow
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import format_unnamed_column
from gapfield.core.table.raw_table import Cells, RawTable, check_unique_names, measure_cells

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

_ARROW_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError, struct.error)
_METADATA_ERRORS = (ValueError, TypeError, KeyError, OverflowError, RecursionError)
_CORRUPT_PARQUET_MESSAGE = "The Parquet file is corrupt or truncated. Send it again."
_CORRUPT_FEATHER_MESSAGE = "The Feather file is corrupt or truncated. Send it again."
_MAX_ITEMS_PER_ROW = 100
_BATCH_ROW_COUNT = 16_384
_MAX_STREAM_BATCH_ROWS = 65_536
_MAX_STREAM_BATCH_CELLS = 2**21
_MAX_STREAM_BATCH_BYTES = 2**25
_MIN_BATCH_ROW_COUNT = 64
_STREAM_OPTIONS = {"buffer_size": 2**16, "pre_buffer": False}
_UNCOUNTED_BYTES_PER_CELL = 64
"""`max_cells` bounds the expansion of a dictionary whose entries are no longer than this."""
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_PANDAS_INDEX_PREFIX = "__index_level_"
_PANDAS_INDEX_NAME = f"{_PANDAS_INDEX_PREFIX}0__"


@contextmanager
def _translate_arrow_errors(corrupt_message: str) -> Iterator[None]:
    with translate_errors(_ARROW_ERRORS, corrupt_message):
        try:
            yield
        except pa.ArrowNotImplementedError as error:
            if "more than 64 bits" not in str(error):
                raise
            raise UnreadableFileError(
                "The file has a column of 128-bit integers, such as polars' Int128, which Arrow "
                "does not define. Cast it to Int64, Decimal or String."
            ) from None


def read_parquet(data: bytes, options: ReadOptions) -> RawTable:
    bounds = options.bounds
    with _translate_arrow_errors(_CORRUPT_PARQUET_MESSAGE):
        file = _open_parquet(pa.BufferReader(data))
        footer, schema = file.metadata, file.schema_arrow
        bounds.check_shape(footer.num_rows, footer.num_columns)
        row_groups = map(footer.row_group, range(footer.num_row_groups))
        bounds.check_bytes(sum(group.total_byte_size for group in row_groups))
        names = _select_parquet_columns(file, bounds)
        widths = (_get_fixed_width(schema.field(name).type) for name in names)
        bounds.check_bytes(footer.num_rows * sum(widths))
        batches, row_count, byte_count = [], 0, 0
        for batch in _iter_parquet_batches(
            pa.BufferReader(data), file, names, _BATCH_ROW_COUNT, bounds.max_bytes
        ):
            row_count += len(batch)
            byte_count += sum(map(_count_expanded_bytes, batch.columns))
            bounds.check_shape(row_count, batch.num_columns)
            bounds.check_bytes(byte_count)
            batches.append(batch)
        if batches and batches[0].schema != batches[-1].schema:
            batches = [_decode_dictionaries(batch, schema) for batch in batches]
        table = pa.Table.from_batches(batches) if batches else schema.empty_table().select(names)
        table.validate(full=True)
        for index, name in enumerate(table.column_names):
            if pa.types.is_dictionary((field := schema.field(name)).type):
                table = table.set_column(index, field, table[index].cast(field.type))
        return _to_raw_table(schema, table, footer.num_rows)


def read_parquet_batches(
    source: BinaryIO, options: ReadOptions
) -> Iterator[tuple[RawTable, float]]:
    """Yield the batches of a file of any length, each with the fraction of rows read so far."""
    with _translate_arrow_errors(_CORRUPT_PARQUET_MESSAGE):
        file = _open_parquet(source, **_STREAM_OPTIONS)
        options.bounds.check_shape(0, file.metadata.num_columns)
        schema, names = file.schema_arrow, _select_parquet_columns(file, options.bounds)
        batch_size = min(_MAX_STREAM_BATCH_CELLS // max(len(names), 1), _MAX_STREAM_BATCH_ROWS)
        row_count, total = 0, file.metadata.num_rows
        for batch in _iter_parquet_batches(
            source, file, names, batch_size, _MAX_STREAM_BATCH_BYTES, **_STREAM_OPTIONS
        ):
            batch.validate(full=True)
            for part in _split_batch(batch):
                table = _to_raw_table(schema, _decode_dictionaries(part, schema), total, row_count)
                row_count += len(table)
                yield table, row_count / max(total, row_count, 1)
        if not row_count:
            yield _to_raw_table(schema, schema.empty_table().select(names), 0), 1.0


def _iter_parquet_batches(
    source: Any,
    file: "ParquetFile",
    names: list[str],
    batch_size: int,
    max_bytes: int,
    **options: Any,
) -> Iterator[pa.RecordBatch]:
    """Read strings as dictionaries, which hold a repeated string once."""
    footer, row_count = file.metadata, 0
    try:
        dictionary_file = _open_parquet(
            source, metadata=footer, read_dictionary=range(footer.num_columns), **options
        )
        for batch in _iter_columns(dictionary_file, names, batch_size):
            row_count += len(batch)
            yield batch
    except OSError:
        # pyarrow cannot read delta-encoded strings as dictionaries, and looking up the encoding
        # of a corrupt column beforehand aborts the process. No row is larger than its row group.
        sizes = (footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))
        safe_size = max(max_bytes // max(1, 1, *sizes), _MIN_BATCH_ROW_COUNT)
        for batch in _iter_columns(file, names, min(batch_size, safe_size)):
            if row_count < len(batch):
                yield batch[row_count:]
            row_count = max(row_count - len(batch), 0)


def _iter_columns(
    file: "ParquetFile", names: list[str], batch_size: int
) -> Iterator[pa.RecordBatch]:
    """Select by index, because the name `a.b` also selects the field `b` of a struct `a`."""
    selected = set(names)
    indices = [index for index, path in enumerate(file.reader.column_paths) if path[0] in selected]
    batches: Iterator[pa.RecordBatch] = file.reader.iter_batches(
        batch_size, range(file.num_row_groups), column_indices=indices, use_threads=False
    )
    return batches


def _split_batch(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Halve a batch until the expansion of its dictionaries fits `_MAX_STREAM_BATCH_BYTES`."""
    if len(batch) < 2 or sum(map(_count_expanded_bytes, batch.columns)) <= _MAX_STREAM_BATCH_BYTES:
        yield batch
    else:
        yield from _split_batch(batch[: len(batch) // 2])
        yield from _split_batch(batch[len(batch) // 2 :])


def _decode_dictionaries(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Give each column the type that it has in `schema`."""
    return batch.cast(pa.schema(map(schema.field, batch.schema.names)))


def _open_parquet(source: Any, **options: Any) -> "ParquetFile":
    # Imported lazily, because it loads 11 MB of cloud storage clients.
    from pyarrow.parquet import ParquetFile

    return ParquetFile(source, **options)


def _select_parquet_columns(file: "ParquetFile", bounds: Bounds) -> list[str]:
    """Exclude nested columns, whose cells may expand to any size, except short string lists."""
    footer, names, total_item_count = file.metadata, [], 0
    leaf_indices = {path[0]: index for index, path in enumerate(file.reader.column_paths)}
    for field in _select_data_fields(file.schema_arrow):
        if _is_string_list(field.type):
            if (leaf_index := leaf_indices.get(field.name)) is None:
                continue
            # The metadata of a corrupt column aborts the process, whereas a scan raises an error.
            file.reader.scan_contents([leaf_index])
            row_groups = map(footer.row_group, range(footer.num_row_groups))
            item_count = sum(group.column(leaf_index).num_values for group in row_groups)
            remaining_cell_count = bounds.limits.max_cells - total_item_count
            if item_count > min(_MAX_ITEMS_PER_ROW * footer.num_rows, remaining_cell_count):
                continue
            total_item_count += item_count
        elif pa.types.is_nested(field.type):
            continue
        names.append(field.name)
    return names


def read_feather(data: bytes, options: ReadOptions) -> RawTable:
    bounds = options.bounds
    with _translate_arrow_errors(_CORRUPT_FEATHER_MESSAGE):
        for byte_count in accumulate(_iter_buffer_sizes(data)):
            bounds.check_bytes(byte_count)
        file = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        bounds.check_shape(0, len(file.schema))
        table = file.read_all()
        bounds.check_shape(table.num_rows, table.num_columns)
        table.validate(full=True)
        names = [field.name for field in _select_data_fields(table.schema)]
        selected = table.select([name for name in names if _is_readable_column(table[name])])
        chunks = (chunk for column in selected for chunk in column.chunks)
        bounds.check_bytes(sum(map(_count_expanded_bytes, chunks)))
        return _to_raw_table(table.schema, selected, table.num_rows)


def _is_readable_column(column: pa.ChunkedArray) -> bool:
    if _is_string_list(column.type):
        return sum(len(chunk.values) for chunk in column.chunks) <= _MAX_ITEMS_PER_ROW * len(column)
    return not pa.types.is_nested(column.type)


def _iter_buffer_sizes(data: bytes) -> Iterator[int]:
    """Yield the uncompressed size of each Feather buffer, which pyarrow does not expose.

    The field ids are those of Arrow's File.fbs and Message.fbs.
    """
    footer_end = len(data) - 10
    footer = _FlatBufferTable(data, footer_end - _unpack_integer("<i", data, footer_end))
    for field_id, is_dictionary in ((2, True), (3, False)):
        for start, header_size, _ in footer.iter_structs(field_id, "<qi4xq"):
            prefix_size = 8 if _unpack_integer("<i", data, start) == -1 else 4
            batch = _FlatBufferTable(data, start + prefix_size).get_table(2)
            batch = batch.get_table(1) if is_dictionary else batch
            yield max(header_size, 16)
            for offset, size in batch.iter_structs(2, "<qq"):
                if size > 0 and batch.get_offset(3):  # Compressed: the full size is a prefix.
                    size = max(size, _unpack_integer("<q", data, start + header_size + offset))
                yield max(size, 16)


def _unpack_integer(struct_format: str, data: bytes, offset: int) -> int:
    if offset < 0:
        raise ValueError(f"expected a non-negative offset, got {offset}")
    return int(struct.unpack_from(struct_format, data, offset)[0])


class _FlatBufferTable:
    """A table in FlatBuffers, the encoding of Arrow's metadata."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._start = pointer + _unpack_integer("<I", data, pointer)

    def get_offset(self, field_id: int) -> int:
        """Return a field's offset in the file, or 0 if the field is absent."""
        vtable = self._start - _unpack_integer("<i", self._data, self._start)
        entry = 4 + 2 * field_id
        is_present = entry < _unpack_integer("<H", self._data, vtable)
        offset = _unpack_integer("<H", self._data, vtable + entry) if is_present else 0
        return offset and self._start + offset

    def get_table(self, field_id: int) -> "_FlatBufferTable":
        return _FlatBufferTable(self._data, self.get_offset(field_id))

    def iter_structs(self, field_id: int, struct_format: str) -> Iterator[tuple[int, ...]]:
        if pointer := self.get_offset(field_id):
            start = pointer + _unpack_integer("<I", self._data, pointer) + 4
            size = _unpack_integer("<I", self._data, start - 4) * struct.calcsize(struct_format)
            vector = memoryview(self._data)[start : start + size]
            yield from struct.iter_unpack(struct_format, vector)


def _select_data_fields(schema: pa.Schema) -> list[pa.Field]:
    """Drop pandas' unnamed index levels except the first, which serves as row names."""
    index_name = _PANDAS_INDEX_NAME if format_unnamed_column(0) not in schema.names else None
    fields = [
        field
        for field in schema
        if field.name == index_name or not field.name.startswith(_PANDAS_INDEX_PREFIX)
    ]
    check_unique_names([field.name for field in fields])
    return fields


def _to_raw_table(
    schema: pa.Schema, table: pa.Table | pa.RecordBatch, file_row_count: int, row_offset: int = 0
) -> RawTable:
    """Fill the columns of `schema` that `table` lacks with objects, which count as bad cells."""
    categorical = _find_categorical_types(schema)
    raw_table = from_arrow(table, categorical)
    formats = dict(raw_table.formats)
    for name, is_ordered in categorical.items():
        if is_ordered and name in raw_table.columns and formats[name].levels is None:
            formats[name] = replace(formats[name], levels=_infer_levels(raw_table.columns[name]))
    placeholder: list[object] = [{}] * len(raw_table)
    columns = {
        field.name: raw_table.columns.get(field.name, placeholder)
        for field in _select_data_fields(schema)
    }
    names = {
        name: format_unnamed_column(0) if name == _PANDAS_INDEX_NAME else name for name in columns
    }
    rows = slice(row_offset, row_offset + len(raw_table))
    return replace(
        raw_table,
        columns=columns,
        formats=formats,
        first_row_index=row_offset,
        index_columns=_read_range_index(schema, file_row_count, rows),
    ).rename_columns(names)


def _find_categorical_types(schema: pa.Schema) -> dict[str, bool]:
    """Return whether each categorical column is ordered.

    Parquet preserves only string categoricals; pandas lists the others in its metadata.
    """
    types = {
        field.name: field.type.ordered for field in schema if pa.types.is_dictionary(field.type)
    }
    with suppress(*_METADATA_ERRORS):
        return {
            column["field_name"]: bool(column["metadata"]["ordered"])
            for column in schema.pandas_metadata["columns"]
            if column["pandas_type"] == "categorical"
        } | types
    return types


def _infer_levels(cells: pa.Array | pa.ChunkedArray) -> pa.Array | None:
    """Return the order of an ordered column whose dictionary Parquet has not kept as a type."""
    if pa.types.is_dictionary(cells.type):
        return cells.dictionary if isinstance(cells, pa.Array) else None
    is_number = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
    return pc.unique(cells).drop_null().sort() if is_number else None


def _read_range_index(schema: pa.Schema, row_count: int, rows: slice) -> dict[str, Cells]:
    """Return `rows` of a pandas index that is stored only as its start, stop and step."""
    with suppress(*_METADATA_ERRORS):
        (index,) = schema.pandas_metadata["index_columns"]
        keys = range(index["start"], index["stop"], index["step"])
        name = format_unnamed_column(0) if index["name"] is None else str(index["name"])
        # A tool that filters the rows may leave the metadata as it was.
        if len(keys) == row_count and name not in schema.names:
            keys = keys[rows]
            return {name: pa.array(np.arange(keys.start, keys.stop, keys.step, dtype=np.int64))}
    return {}


def _get_fixed_width(data_type: pa.DataType) -> int:
    return int(data_type.byte_width) if pa.types.is_fixed_size_binary(data_type) else 0


def _is_string_list(data_type: pa.DataType) -> bool:
    is_list = pa.types.is_list(data_type) or pa.types.is_large_list(data_type)
    return is_list and data_type.value_type in (pa.string(), pa.large_string(), pa.string_view())


def _count_expanded_bytes(array: pa.Array) -> int:
    """Return the bytes that `array` will need beyond those that `max_cells` already bounds."""
    if pa.types.is_primitive(array.type):
        return 0
    if pa.types.is_dictionary(array.type):
        lengths = measure_cells(array.dictionary)
        entry_bytes = int(lengths.sum()) if array.type.value_type in _VIEW_TYPES else 0
        if lengths.max(initial=0) <= _UNCOUNTED_BYTES_PER_CELL:
            return entry_bytes
        array.validate(full=True)  # The indices are not yet known to be in range.
        return entry_bytes + int((measure_cells(array) - _UNCOUNTED_BYTES_PER_CELL).clip(0).sum())
    if pa.types.is_nested(array.type):
        array.validate(full=True)
        return int(measure_cells(array.flatten()).sum())  # Each item becomes a separate string.
    return int(measure_cells(array).sum() if array.type in _VIEW_TYPES else array.nbytes)
