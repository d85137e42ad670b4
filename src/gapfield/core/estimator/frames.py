"""Conversion of data frames, arrays, records and vectors to columns of cells."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.utils.validation import check_array, column_or_1d

from gapfield.core.errors import InputError
from gapfield.core.table.arrow import format_object, from_arrow
from gapfield.core.table.limits import Limits
from gapfield.core.table.names import NameIndex, format_values
from gapfield.core.table.raw_table import Cells, RawTable
from gapfield.core.table.schema import Schema

_JSON_TYPES = (str, int, float, bool, list, dict, type(None))
MAX_SPARSE_COLUMNS, MAX_SPARSE_CELLS = Limits.max_columns, Limits.max_cells
"""A sparse matrix is made dense, which takes 8 bytes for each cell."""


@dataclass(frozen=True)
class Frame:
    columns: dict[str, Cells]
    row_count: int
    has_names: bool
    """If false, the column names are generated: x0, x1 and so on."""
    is_records: bool = False
    labels: Sequence[Any] = ()
    """The caller's label of each column. An array has none."""

    @property
    def is_numbered(self) -> bool:
        return not self.has_names or all(map(_is_integer, self.labels))

    def get_column_name(self, column: Any) -> str:
        """Return the name of a column that is specified by label or by index.

        An integer is an index, as in scikit-learn, unless no label could be mistaken for one.
        """
        if not _is_integer(column):
            return format_column_label(column)
        indices = range(len(self.columns))
        if column in indices:
            return list(self.columns)[int(column)]
        numbers = list(filter(_is_integer, self.labels))
        if column in numbers and not any(number in indices for number in numbers):
            return str(column)
        advice = f" For the column with that label, pass '{column}'." if column in numbers else ""
        raise InputError(f"Expected a column index in [0, {len(indices)}), got {column}.{advice}")

    def get_vector_name(self, values: Any) -> str:
        """Return the name of a series, or an empty string if it has none."""
        label = getattr(values, "name", None)
        name = "" if label is None else format_column_label(label)
        return name if isinstance(label, str) or name in self.columns else ""

    def match_columns(self, columns: Sequence[str], has_names: bool, schema: Schema) -> Self | None:
        """Give the columns the names of a model's `columns`, or return `None` if they differ.

        Labels are matched if the training table had them too, and otherwise indices.
        """
        if self.has_names and (has_names or not self.columns or set(self.columns) <= set(columns)):
            return self
        numbers = [str(label) for label in self.labels if _is_integer(label)]
        if has_names and numbers and set(numbers) <= set(schema.names):
            names: Sequence[str] = numbers
        elif len(self.columns) != len(columns):
            return None
        elif {f"x{number}" for number in numbers} == set(columns):
            names = [f"x{number}" for number in numbers]
        else:
            names = columns
        return replace(self, columns=dict(zip(names, self.columns.values(), strict=True)))

    def to_table(self) -> RawTable:
        arrays = {name: cells for name, cells in self.columns.items() if type(cells) is not list}
        table = from_arrow(pa.table(arrays))
        columns = {name: table.columns.get(name, cells) for name, cells in self.columns.items()}
        return replace(
            table, columns=columns, row_count=self.row_count, has_header=not self.is_records
        )


def _is_integer(label: object) -> bool:
    return isinstance(label, int | np.integer) and not isinstance(label, bool)


def format_column_label(label: object) -> str:
    """Return a column's name. A tuple is written as pandas writes it to Parquet."""
    return str(tuple(map(str, label)) if isinstance(label, tuple) else label)


def generate_column_names(column_count: int) -> list[str]:
    return [f"x{index}" for index in range(column_count)]


def read_frame(X: Any) -> Frame:
    """Read a pandas, polars or Arrow table, a list of records, a dict of columns, or an array."""
    labels, columns, row_count = _split_columns(X)
    has_names = not columns or any(
        not (_is_integer(label) and label == index) for index, label in enumerate(labels)
    )
    names = (
        [*map(format_column_label, labels)] if has_names else generate_column_names(len(columns))
    )
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"X has more than one column named {format_values(duplicates)}.")
    cells_by_name = dict(zip(names, map(_to_cells, columns), strict=True))
    return Frame(cells_by_name, row_count, has_names, _is_records(X), labels)


def _is_records(X: Any) -> bool:
    return isinstance(X, list | tuple) and all(isinstance(record, Mapping) for record in X)


def _split_columns(X: Any) -> tuple[list[Any], list[Any], int]:
    """Return the column labels, if there are any, the columns and the row count."""
    if is_instance(X, "pandas", "DataFrame"):
        # Attribute lookups on a series are slow, so float columns are passed as arrays.
        columns = [
            series.to_numpy() if series.dtype == np.float64 else series for _, series in X.items()
        ]
        return X.columns.tolist(), columns, len(X)
    if is_instance(X, "polars", "LazyFrame"):
        raise TypeError("X must be a DataFrame, got a LazyFrame. Call collect() on it first.")
    if hasattr(X, "__arrow_c_stream__") and len(getattr(X, "shape", (0, 0))) == 2:
        table = pa.table(_cast_wide_integers(X) if is_instance(X, "polars", "DataFrame") else X)
        return table.column_names, table.columns, table.num_rows
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(X):
        X = _densify_matrix(X)
    if isinstance(X, Mapping):
        lengths = {len(cells) if np.ndim(cells) == 1 else None for cells in X.values()}
        if len(lengths) != 1 or (row_count := lengths.pop()) is None:
            raise InputError(
                "A dict X must contain columns of equal length. Put a record in a list."
            )
        return list(X), list(X.values()), row_count
    if _is_records(X):
        names = list(dict.fromkeys(chain.from_iterable(X)))
        return names, [[record.get(name) for record in X] for name in names], len(X)
    if isinstance(X, list | tuple):
        X = np.array(X, object)  # An inferred dtype would convert numbers to strings in mixed rows.
        if X.ndim == 1 and isinstance(X[0], list | tuple):
            raise InputError("The rows of X differ in length.")
    array = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=0)
    if isinstance(X, np.ma.MaskedArray):
        array = X
    return [], list(array.T), len(array)


def _densify_matrix(matrix: Any) -> Any:
    """Return an array with contiguous columns. An absent entry is 0, and only NaN is missing."""
    if matrix.ndim != 2:
        raise InputError(f"Expected a 2D sparse matrix, got shape {matrix.shape}.")
    row_count, column_count = matrix.shape
    if column_count > MAX_SPARSE_COLUMNS or row_count * column_count > MAX_SPARSE_CELLS:
        raise InputError(
            f"A sparse X is made dense, so it is limited to {MAX_SPARSE_COLUMNS:,} columns and "
            f"{MAX_SPARSE_CELLS:,} cells, got {row_count:,} x {column_count:,}. Pass categories "
            "and text without encoding them, or predict in batches."
        )
    return matrix.tocsc().toarray(order="F")


def _cast_wide_integers(X: Any) -> Any:
    """Arrow has no 128-bit integers, so those of a polars frame become their digits."""
    names = [name for name, dtype in X.schema.items() if str(dtype).endswith("Int128")]
    return X.cast(dict.fromkeys(names, str)) if names else X


def list_role_vectors(y: Any, weights: Any, groups: Any) -> list[tuple[str, str, Any]]:
    """Return the role, argument name and values of each vector that is not None."""
    vectors = ("target", "y", y), ("weight", "sample_weight", weights), ("group", "groups", groups)
    return [vector for vector in vectors if vector[-1] is not None]


def read_vector(values: Any, argument: str, frame: Frame) -> Cells:
    """Read labels, weights or groups: one value per row, or the name of a column."""
    if isinstance(values, str):
        return frame.columns[NameIndex(frame.columns).require_name(values, argument)]
    if not (hasattr(values, "dtype") or isinstance(values, pa.Array | pa.ChunkedArray)):
        values = np.array(values, object if isinstance(values, list | tuple) else None)
    if isinstance(values, np.ndarray) and values.ndim != 1:
        if values.shape[1:] != (1,):
            raise InputError(f"{argument} should be a 1d array, got shape {values.shape}.")
        values = column_or_1d(values, warn=argument == "y")
    if len(values) != frame.row_count:
        raise InputError(f"X has {frame.row_count:,} rows, but {argument} has {len(values):,}.")
    cells = _to_cells(values)
    is_mask = argument == "sample_weight" and getattr(cells, "type", None) == pa.bool_()
    return pc.cast(cells, pa.int8()) if is_mask else cells


def _to_cells(values: Any) -> Cells:
    """Return an Arrow array, or a list if the values have no common type."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if is_instance(values, "polars", "Series"):
        return values.to_list() if str(values.dtype).endswith("Int128") else values.to_arrow()
    dtype = getattr(values, "dtype", None)
    if not isinstance(dtype, np.dtype) and is_instance(dtype, "pandas", "SparseDtype"):
        return _to_cells(np.asarray(values))
    if isinstance(dtype, np.dtype) and dtype.kind == "c":
        raise InputError("Complex data not supported.")  # scikit-learn's checks match this text.
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu" and not np.ma.is_masked(values):
        # NaN is not converted to null, so that a contiguous column is not copied.
        native_dtype = np.float64 if dtype.itemsize > 8 else dtype.newbyteorder("=")
        return pa.array(np.ascontiguousarray(values, native_dtype))
    if is_instance(getattr(dtype, "categories", values), "pandas", "IntervalIndex"):
        values = values.map(str, na_action="ignore")  # `pandas.cut` returns intervals.
    try:
        if is_instance(getattr(values, "dtype", None), "pandas", "CategoricalDtype"):
            return _to_dictionary_array(getattr(values, "array", values))
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        return [cell if type(cell) in _JSON_TYPES else _to_json_value(cell) for cell in values]


def _to_dictionary_array(categorical: Any) -> pa.DictionaryArray:
    """Equivalent to `pa.array`, which takes 750 µs for 100,000 rows where this takes 70 µs."""
    codes = categorical.codes.astype(np.int32)
    buffers = [pa.py_buffer(np.packbits(codes >= 0, bitorder="little")), pa.py_buffer(codes)]
    indices = pa.Array.from_buffers(pa.int32(), len(codes), buffers)
    categories = pa.array(categorical.categories, from_pandas=True)
    if isinstance(categories, pa.ChunkedArray):
        categories = categories.combine_chunks()
    return pa.DictionaryArray.from_arrays(
        indices, categories, ordered=bool(categorical.ordered), safe=False
    )


def _to_json_value(cell: Any) -> Any:
    """Convert a numpy or pandas scalar, a date or a decimal to a JSON type."""
    if isinstance(cell, np.floating):
        return float(str(cell))  # The shortest decimal: float32 5.1 becomes 5.1.
    try:
        value = pa.scalar(cell, from_pandas=True).as_py()
    except pa.ArrowException:
        return [cell]  # The table reader reports a list as a bad value, with its row.
    return value if type(value) in _JSON_TYPES else format_object(value)


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """`isinstance` that does not import the module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
