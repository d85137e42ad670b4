"""Conversion of Arrow tables to `RawTable`, for Parquet, Feather, data frames and arrays."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapfield.core.errors import InputError
from gapfield.core.kernels.decimals import widen_floats
from gapfield.core.table.names import format_value
from gapfield.core.table.raw_table import ColumnFormat, RawTable, check_unique_names, to_doubles

_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_PERIOD_NAME = "pandas.period"
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTHS_PER_PERIOD = {"M": 1, "Q": 3, "Y": 12, "A": 12}
# By pandas' name of the frequency, which version 2.2 changed.
_PERIOD_UNITS = {"D": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"} | {
    "H": "h",
    "T": "m",
    "S": "s",
    "L": "ms",
    "U": "us",
    "N": "ns",
}


class _PeriodType(pa.ExtensionType):  # type: ignore[misc]
    """pandas' period type, for a process in which pandas has not registered its own."""

    def __init__(self, metadata: bytes) -> None:
        self._metadata = metadata
        super().__init__(pa.int64(), _PERIOD_NAME)

    def __arrow_ext_serialize__(self) -> bytes:
        return self._metadata

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, metadata: bytes) -> Self:
        return cls(metadata)


def from_arrow(
    table: pa.Table | pa.RecordBatch, categorical: Collection[str] | None = None
) -> RawTable:
    """Convert each column to numbers, booleans or strings. Durations become seconds.

    `categorical` names the columns with a categorical type. It defaults to the dictionary columns.
    """
    schema = table.schema
    check_unique_names(schema.names)
    if categorical is None:
        categorical = [field.name for field in schema if pa.types.is_dictionary(field.type)]
    formats = dict.fromkeys(categorical, ColumnFormat(categorical=True))
    columns, originals = {}, {}
    for field, original in zip(schema, table.columns, strict=True):
        name, dtype = field.name, field.type
        if field.metadata and dtype == pa.int64():
            original = _restore_period_type(field, original)
        originals[name] = original
        columns[name] = cells = _convert_column(original)
        if pa.types.is_duration(dtype):
            formats[name] = ColumnFormat(ticks_per_second=_TICKS_PER_SECOND[dtype.unit])
        elif pa.types.is_dictionary(dtype) and dtype.ordered and len(cells):
            formats[name] = ColumnFormat(categorical=True, levels=cells.dictionary)
    return RawTable(columns, table.num_rows, formats=formats, originals=originals)


def convert_durations_to_ticks(table: RawTable) -> RawTable:
    """Convert durations back to the file's unit, for a model that was fitted on raw ticks."""
    columns, formats = dict(table.columns), dict(table.formats)
    for name, column_format in table.formats.items():
        if column_format.ticks_per_second:
            columns[name] = pc.round(pc.multiply(columns[name], column_format.ticks_per_second))
            del formats[name]
    return replace(table, columns=columns, formats=formats)


def _restore_period_type(
    field: pa.Field, column: pa.Array | pa.ChunkedArray
) -> pa.Array | pa.ChunkedArray:
    """Arrow reads an unregistered extension type as its storage type, with field metadata."""
    if field.metadata.get(b"ARROW:extension:name") != _PERIOD_NAME.encode():
        return column
    return _PeriodType(field.metadata.get(b"ARROW:extension:metadata", b"")).wrap_array(column)


def _convert_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array):
        return _convert_array(column)
    if column.num_chunks == 1:
        return _convert_array(column.chunk(0))
    chunks = [_convert_array(chunk) for chunk in column.chunks] or [pa.array([], pa.string())]
    if pa.types.is_dictionary(column.type):
        return pa.chunked_array(chunks).combine_chunks()  # Unifies the dictionaries.
    return pa.chunked_array(chunks)


def _convert_array(array: pa.Array) -> pa.Array:
    dtype = array.type
    if pa.types.is_dictionary(dtype):
        # A unified dictionary could overflow narrower indices. `from_arrays` checks their bounds.
        indices = array.indices.cast(pa.int32())
        return pa.DictionaryArray.from_arrays(indices, _convert_array(array.dictionary))
    if pa.types.is_integer(dtype) or pa.types.is_boolean(dtype) or pa.types.is_float64(dtype):
        return array
    if pa.types.is_floating(dtype):
        return _widen_float32(array.cast(pa.float32()))
    if pa.types.is_duration(dtype):
        ticks = array.cast(pa.int64()).to_numpy(zero_copy_only=False)
        return pa.array(ticks / _TICKS_PER_SECOND[dtype.unit], from_pandas=True)
    if pa.types.is_nested(dtype):
        return array
    if getattr(dtype, "extension_name", None) == _PERIOD_NAME:
        return _convert_periods(array).cast(pa.string())
    try:
        return array.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Binary data and extension types.
        return pa.array([*map(format_object, array.to_pylist())], pa.string())


def format_object(cell: object) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return None if cell is None else str(cell)


def _widen_float32(array: pa.Array) -> pa.Array:
    """Convert via the shortest round-trip decimal, so that float32 5.1 equals 5.1 in a CSV file."""
    singles = array.to_numpy(zero_copy_only=False)
    doubles, inexact_mask = widen_floats(singles)
    if inexact_mask.any():  # Arrow's cast via strings is exact, but takes 30 times as long.
        doubles[inexact_mask] = to_doubles(pa.array(singles[inexact_mask]).cast(pa.string()))
    return pa.array(doubles)


def _convert_periods(periods: pa.ExtensionArray) -> pa.Array:
    """Return the start of each period. pandas stores the number of periods since 1970."""
    metadata = periods.type.__arrow_ext_serialize__()
    ordinals = periods.storage.fill_null(0).to_numpy()
    try:
        # An anchor names the period's last month or weekday, as in `Q-MAR` and `W-SUN`.
        unit, _, anchor = json.loads(metadata)["freq"].lstrip("0123456789").partition("-")
        if unit in _MONTHS_PER_PERIOD:
            months = ordinals * _MONTHS_PER_PERIOD[unit] + _MONTHS.index(anchor or "DEC") - 11
            starts = months.astype("M8[M]").astype("M8[D]")
        elif unit == "W":
            starts = (7 * ordinals - 10 + _WEEKDAYS.index(anchor)).astype("M8[D]")
        elif unit == "B":
            starts = np.busday_offset(np.datetime64("1970-01-01"), ordinals)
        else:
            starts = ordinals.astype(f"M8[{_PERIOD_UNITS[unit]}]")
            starts = starts.astype("M8[s]") if _PERIOD_UNITS[unit] in ("h", "m") else starts
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"A column of periods has an unknown frequency: {format_value(metadata)}. Convert it "
            "with `to_timestamp()`."
        ) from None
    return pa.array(starts, mask=periods.is_null().to_numpy(zero_copy_only=False))
