"""The format-independent input table: named columns of unparsed cells."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapfield.core.arrays import Doubles, Indices
from gapfield.core.errors import BadCell, InputError
from gapfield.core.notices import Notice
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import NameIndex, format_value, format_values

Cells: TypeAlias = "list[Any] | pa.Array | pa.ChunkedArray"
"""One column. A list may mix types, as JSON does."""
DecimalMark = Literal[".", ","]
DecimalSource = Literal["format", "cells", "declared"]
"""What gives a table's decimal mark: a format that has the point unless its cells show otherwise,
as JSON and comma-separated files do; only the cells; or the request or a workbook's cell types."""


@dataclass(frozen=True)
class ColumnFormat:
    """Column metadata from the file that cannot be inferred from the cells."""

    categorical: bool = False
    """Stored with a categorical type, so numeric values are categories too."""
    levels: pa.Array | None = None
    """For an ordered categorical type: its categories, from the lowest."""
    classes: tuple[bool | int | float | str, ...] | None = None
    """For a target that the caller has encoded: the classes that its cells index."""
    ticks_per_second: float | None = None
    """The resolution of a stored duration type. The cells are converted to seconds."""
    decimal: DecimalMark | None = None
    decimal_source: DecimalSource | None = None
    """For a sheet's numbers that are stored as text: it and `decimal` replace the table's."""
    infer_decimal: Callable[[], DecimalMark | None] | None = None
    """For a batch of a streamed file: infers the decimal mark of the whole column."""
    infer_day_first: Callable[[], bool | None] | None = None
    """For a batch of a streamed file: infers the day and month order of the whole column."""


@dataclass(frozen=True)
class RawTable:
    columns: Mapping[str, Cells]
    row_count: int
    typed: bool = True
    """Whether the format has native types, so that `1` and `"1"` are different cells."""
    decimal: DecimalMark | None = "."
    """The decimal mark for ambiguous numbers such as `1,234`, or `None` if it is unknown."""
    decimal_source: DecimalSource = "format"
    notices: tuple[Notice, ...] = ()
    formats: Mapping[str, ColumnFormat] = field(default_factory=dict)
    first_row_index: int = 0
    """For a batch: the index of its first record in the whole file."""
    line_numbers: Sequence[int] | Indices | None = None
    """The file line or sheet row on which each record starts."""
    sheets: tuple[str, ...] = ()
    """The visible sheets, if the source is a workbook."""
    sheet: str | None = None
    """The sheet that was read."""
    record_fields: tuple[list[tuple[str, ...]], Indices] | None = None
    """For training records whose fields differ: each list of fields, and each record's index."""
    has_header: bool = True
    """False for records, which omit a field to mean that it is missing."""
    originals: Mapping[str, pa.Array | pa.ChunkedArray] = field(default_factory=dict)
    """For an Arrow table: the columns before their conversion to numbers and strings."""
    index_columns: Mapping[str, Cells] = field(default_factory=dict)
    """A pandas index that the file does not store as a column. See `add_index_columns`."""

    def __len__(self) -> int:
        return self.row_count

    @classmethod
    def from_records(cls, records: Any, bounds: Bounds) -> Self:
        check_records(records, bounds)
        names = dict.fromkeys(chain.from_iterable(records))
        bounds.check_shape(len(records), len(names))
        # Row-major traversal loads each record into the CPU cache once.
        cells = [*chain.from_iterable(map(record.get, names) for record in records)]
        columns = {name: cells[index :: len(names)] for index, name in enumerate(names)}
        table = cls(columns, len(records), has_header=False)
        # An update of stored rows must tell an absent field from a null.
        if bounds != bounds.limits.training or sum(map(len, records)) == len(cells):
            return table
        codes: dict[tuple[str, ...], int] = {}
        indices = [codes.setdefault(tuple(record), len(codes)) for record in records]
        return replace(table, record_fields=([*codes], np.array(indices)))

    def rename_columns(self, new_names: Mapping[str, str]) -> Self:
        """Select and rename the columns in `new_names`. Columns given one name are coalesced."""
        columns: dict[str, Cells] = {}
        for old_name, new_name in new_names.items():
            cells = self.columns[old_name]
            if new_name in columns:
                cells = _coalesce_cells(columns[new_name], cells, old_name, new_name)
            columns[new_name] = cells
        formats, originals = (
            {new_names[name]: value for name, value in by_name.items() if name in new_names}
            for by_name in (self.formats, self.originals)
        )
        return replace(self, columns=columns, formats=formats, originals=originals)

    def add_index_columns(self, names: Iterable[str]) -> Self:
        """Turn the index columns that `names` refer to into ordinary columns."""
        if not self.index_columns:
            return self
        matches = set(map(NameIndex([*self.columns, *self.index_columns]).find_name, names))
        added = {name: cells for name, cells in self.index_columns.items() if name in matches}
        return replace(self, columns=added | dict(self.columns), index_columns={})

    def iter_batches(self, batch_size: int) -> Iterator[Self]:
        """Yield batches of up to `batch_size` rows. An empty table yields one empty batch."""
        for start in range(0, max(len(self), 1), batch_size):
            row_slice = slice(start, start + batch_size)
            columns, originals, index_columns = (
                {name: cells[row_slice] for name, cells in by_name.items()}
                for by_name in (self.columns, self.originals, self.index_columns)
            )
            yield replace(
                self,
                columns=columns,
                originals=originals,
                index_columns=index_columns,
                row_count=min(batch_size, len(self) - start),
                first_row_index=self.first_row_index + start,
                line_numbers=None if self.line_numbers is None else self.line_numbers[row_slice],
            )

    def get_cells(self, name: str) -> Cells:
        """Return a column's cells, or all `None` if the column is absent."""
        return self.columns[name] if name in self.columns else [None] * len(self)

    def format_location(self, row: int) -> str:
        """Return a record's line number if it is known, and otherwise its row index."""
        if self.line_numbers is None:
            return f"row {self.first_row_index + row}"
        return f"line {self.line_numbers[row]}"

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Add the batch offset and the line number to each cell of a raised `InputError`."""
        try:
            yield
        except InputError as error:
            error.cells = tuple(map(self._locate_cell, error.cells))
            raise

    def _locate_cell(self, cell: BadCell) -> BadCell:
        if cell.row is None:
            return cell
        suffix = "" if self.line_numbers is None else f" ({self.format_location(cell.row)})"
        return BadCell(self.first_row_index + cell.row, cell.field, cell.message + suffix)


def check_records(records: Any, bounds: Bounds) -> None:
    if not isinstance(records, list):
        raise InputError(
            f"'records' must be a list of objects, got {format_value(records)}.",
            parameter="records",
        )
    bounds.check_rows(len(records))
    if not {dict}.issuperset(map(type, records)):
        raise InputError(
            "Each record must be an object that maps field names to values.",
            (
                BadCell(row, None, f"{format_value(record)} is not an object")
                for row, record in enumerate(records)
                if not isinstance(record, dict)
            ),
            parameter="records",
        )


def check_unique_names(names: Sequence[str]) -> None:
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"Two columns have the same name: {format_values(duplicates)}. Rename or remove one.",
            [BadCell(None, name, "duplicate column name") for name in duplicates],
        )


def to_list(cells: Cells) -> list[Any]:
    if isinstance(cells, list):
        return cells
    if pa.types.is_dictionary(cells.type):  # Equal cells share one object, however long it is.
        values, indices, _ = factorize_cells(cells)
        return [*map(values.__getitem__, indices.tolist())]
    return list(cells.to_pylist())


def measure_cells(cells: pa.Array | pa.ChunkedArray) -> Indices:
    """Return the length of each string or binary cell, without expanding a dictionary."""
    if isinstance(cells, pa.ChunkedArray):
        return np.concatenate([np.zeros(0, np.int64), *map(measure_cells, cells.chunks)])
    if pa.types.is_dictionary(cells.type):
        return np.append(measure_cells(cells.dictionary), 0).take(get_dictionary_indices(cells))
    if cells.type in (pa.string_view(), pa.binary_view()) and len(cells):
        # Views may share bytes. The first 4 of a view's 16 bytes hold its length.
        words = np.frombuffer(cells.buffers()[1], "<u4", 4 * len(cells), 16 * cells.offset)
        return words[::4].astype(np.int64)
    if cells.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return np.asarray(pc.binary_length(cells).fill_null(0).to_numpy(), np.int64)
    is_binary = pa.types.is_fixed_size_binary(cells.type)
    return np.full(len(cells), cells.type.byte_width if is_binary else 0, np.int64)


def count_text_bytes(cells: Cells) -> int:
    """Return the total length of a column's strings. In a list, a character counts as a byte."""
    if isinstance(cells, list):
        return sum(len(cell) for cell in cells if type(cell) is str)
    return int(measure_cells(cells).sum())


def to_doubles(array: pa.Array | pa.ChunkedArray) -> Doubles:
    """Cast numbers or plain numerals to float64, with NaN for null. May return a read-only view."""
    doubles = array if array.type == pa.float64() else array.cast(pa.float64(), safe=False)
    return np.asarray(doubles.to_numpy(zero_copy_only=False))


def to_dictionary_array(array: pa.Array | pa.ChunkedArray) -> pa.DictionaryArray:
    encoded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
    return encoded if isinstance(encoded, pa.Array) else encoded.combine_chunks()


def get_dictionary_indices(array: pa.DictionaryArray) -> Indices:
    """Return each cell's dictionary index. A null has the index `len(array.dictionary)`."""
    indices = array.indices if array.indices.type.bit_width >= 32 else array.indices.cast("int32")
    return np.asarray(indices.fill_null(len(array.dictionary)).to_numpy(), np.int64)


def contains_text(cells: Cells, text: str) -> bool:
    if isinstance(cells, list):
        return text in cells
    if pa.types.is_dictionary(cells.type):
        encoded = to_dictionary_array(cells)
        return contains_text(encoded.dictionary.take(encoded.indices.unique()), text)
    return bool(pa.types.is_string(cells.type) and pc.index(cells, text).as_py() >= 0)


def take_cells(cells: Cells, row_indices: Indices) -> Cells:
    """Select cells by `row_indices`, which must be strictly increasing."""
    if len(row_indices) == len(cells):
        return cells
    if isinstance(cells, list):
        return [cells[row] for row in row_indices.tolist()]
    return cells.take(row_indices)


def factorize_cells(cells: Cells) -> tuple[list[Any], Indices, Indices]:
    """Return the distinct values, each cell's index into them, and each value's count."""
    if isinstance(cells, list) or pa.types.is_nested(cells.type):
        values, indices = _factorize_objects(to_list(cells))
    else:
        encoded = to_dictionary_array(cells)
        values, indices = [*encoded.dictionary.to_pylist(), None], get_dictionary_indices(encoded)
    return values, indices, np.bincount(indices, minlength=len(values))


def _factorize_objects(cells: list[Any]) -> tuple[list[Any], Indices]:
    keys: Iterable[Any] = cells
    if not {str, int, float, type(None)}.issuperset(map(type, cells)):
        # True equals 1, and lists and dicts are unhashable.
        keys = [(id(cell),) if isinstance(cell, bool | list | dict) else cell for cell in cells]
    values = dict(zip(keys, cells, strict=True))
    indices = {key: index for index, key in enumerate(values)}
    return [*values.values()], np.fromiter(map(indices.__getitem__, keys), np.int64, len(cells))


def _coalesce_cells(left: Cells, right: Cells, right_name: str, name: str) -> Cells:
    """Merge two columns that both map to `name`. No row may have a value in both."""
    pairs = list(zip(to_list(left), to_list(right), strict=True))
    for row, (left_cell, right_cell) in enumerate(pairs):
        if left_cell is not None and right_cell is not None:
            raise InputError(
                f"Two columns match the name {format_value(name)}. Rename or remove one.",
                [BadCell(row, right_name, f"{format_value(name)} is given twice")],
            )
    return [right_cell if left_cell is None else left_cell for left_cell, right_cell in pairs]
