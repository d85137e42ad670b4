"""The columns that `keep` copies from queries into their predictions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from gapfield.core.errors import BadCell, InputError
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import NameIndex, format_value
from gapfield.core.table.parsing.category_normalization import format_cell
from gapfield.core.table.raw_table import Cells, RawTable, count_text_bytes, to_list
from gapfield.core.table.read_report import CellProblem
from gapfield.core.table.schema import WRITABLE_INTEGERS


class KeptColumns(NamedTuple):
    cells: dict[str, Cells]
    """As numbers, booleans and strings."""
    originals: dict[str, pa.Array | pa.ChunkedArray]
    """The columns of an Arrow table, in their own types."""


def extract_kept_columns(
    table: RawTable, keep: Sequence[str], known: NameIndex, bounds: Bounds | None
) -> KeptColumns:
    """A record may lack a kept field, but a file with a header must have the column."""
    kept, byte_count = KeptColumns({}, {}), 0
    if not keep:
        return kept
    kept_names = NameIndex(keep)
    matches = {
        column: known.find_name(column) or kept_names.find_name(column) for column in table.columns
    }
    for name in keep:
        if not table.typed or table.originals:
            NameIndex(table.columns).require_name(name, "keep")
        canonical_name = known.find_name(name) or name
        variants = {column: name for column, match in matches.items() if match == canonical_name}
        selected = table.rename_columns(variants)
        if bounds:  # A reply repeats each entry of a dictionary.
            byte_count += count_text_bytes(selected.get_cells(name))
            bounds.check_bytes(byte_count)
        kept.cells[name] = make_writable(name, selected.get_cells(name))
        if name in selected.originals and len(variants) == 1:
            original = selected.originals[name]
            # The Parquet reader returns every column of strings or bytes as a dictionary.
            is_categorical = name in selected.formats and selected.formats[name].categorical
            kept.originals[name] = original if is_categorical else _decode_dictionary(original)
    return kept


def check_kept_names(keep: Sequence[str], record_count: int, bounds: Bounds) -> None:
    """A JSON reply repeats the name of each kept field in every record."""
    bounds.check_bytes(record_count * sum(map(len, keep)))


def extract_kept_fields(
    records: Sequence[Mapping[str, object]], keep: Sequence[str]
) -> dict[str, Cells]:
    return {name: make_writable(name, [record.get(name) for record in records]) for name in keep}


def _decode_dictionary(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells


def make_writable(name: str, cells: Cells) -> Cells:
    """Convert cells to types that every reply format supports."""
    if not isinstance(cells, list):
        cells = _decode_dictionary(cells)
        if not (pa.types.is_floating(cells.type) or pa.types.is_nested(cells.type)):
            return cells
        cells = to_list(cells)
    if {str, bool, type(None)}.issuperset(map(type, cells)):
        return cells
    bad_cells = [
        BadCell(row, name, problem.format_message(cell))
        for row, cell in enumerate(cells)
        if cell is not None and isinstance(problem := format_cell(cell), CellProblem)
    ]
    if bad_cells:
        message = f"{format_value(name)} cannot be kept: {bad_cells[0].message}."
        raise InputError(message, bad_cells, parameter="keep")
    cells = [None if cell != cell else cell for cell in cells]
    return [
        str(cell) if isinstance(cell, int) and cell not in WRITABLE_INTEGERS else cell
        for cell in cells
    ]
