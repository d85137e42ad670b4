"""Serialization of predictions as JSON, CSV or Parquet."""

import io
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Literal

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from gapfield.core.arrays import Bools, Indices
from gapfield.core.errors import InputError
from gapfield.core.explanation.prices import PriceEntries
from gapfield.core.kernels.compiler import inlined, kernel
from gapfield.core.model.fitted_model import PredictionBatch
from gapfield.core.model.predictions import (
    ExplainedPrediction,
    Prediction,
    build_explanations,
    build_predictions,
)
from gapfield.core.notices import Notice
from gapfield.core.table.raw_table import Cells
from gapfield.core.table.schema import ClassLabel, format_label

ReplyFormat = Literal["json", "csv", "parquet"]
_ByteArray = NDArray[np.uint8]

_MIN_KERNEL_MEMBERSHIPS = 100
_COMMA = ord(",")
_NOTICES_ADAPTER = TypeAdapter(tuple[Notice, ...])
# A spreadsheet evaluates text with this prefix as a formula, unless it is a sign or a number.
_FORMULA_PREFIX = r"^([\s\pZ\pC]*[=+\-@]|[\t\r])"
_SIGN_OR_NUMBER = r"^[+-](\d+(\.\d+)?([eE][+-]?\d+)?)?$"


class Predictions(TypedDict):
    model_id: str
    predictions: list[Prediction]
    warnings: list[Notice]


class Explanations(TypedDict):
    model_id: str
    predictions: list[ExplainedPrediction]
    warnings: list[Notice]


def serialize_predictions(batch: PredictionBatch, reply_format: ReplyFormat) -> bytes:
    if reply_format == "json":
        return _serialize_reply(batch, _build_json_predictions(batch))
    write_tables, sink = write_csv if reply_format == "csv" else write_parquet, io.BytesIO()
    write_tables([build_prediction_table(batch, keep_types=reply_format == "parquet")], sink)
    return sink.getvalue()


def serialize_explanations(
    batch: PredictionBatch,
    with_sources: bool,
    about: ClassLabel | None,
    prices: PriceEntries | None,
) -> bytes:
    return _serialize_reply(batch, build_explanations(batch, with_sources, about, prices))


def serialize_prediction_list(batch: PredictionBatch) -> bytes:
    """Serialize only the list of predictions."""
    return orjson.dumps(_build_json_predictions(batch))


def serialize_notices(notices: tuple[Notice, ...]) -> bytes:
    return _NOTICES_ADAPTER.dump_json(notices, exclude_none=True)


def _serialize_reply(batch: PredictionBatch, predictions: object) -> bytes:
    warnings = orjson.Fragment(serialize_notices(batch.notices)) if batch.notices else ()
    model_id = batch.model.card.id
    return orjson.dumps({"model_id": model_id, "predictions": predictions, "warnings": warnings})


def _build_json_predictions(batch: PredictionBatch) -> list[Prediction] | orjson.Fragment:
    if (
        batch.memberships.size < _MIN_KERNEL_MEMBERSHIPS
        or batch.queries.kept
        or batch.plausible is not None
        or batch.decisions is not None
        or batch.novelty is not None
    ):
        return build_predictions(batch)
    # With orjson alone, a 2,000-record prediction takes 18% longer from request body to reply
    # body with 2 classes, and 29% longer with 7 (`fwpd`, 300 rows of 10 features).
    return orjson.Fragment(_serialize_with_kernel(batch))


def _serialize_with_kernel(batch: PredictionBatch) -> bytes:
    """Serialize the equivalent of `build_predictions`, without a Python object per number."""
    schema, memberships = batch.model.schema, batch.memberships
    observed_counts, class_count = batch.queries.observed, len(schema.classes)
    min_observed = int(observed_counts.min())
    keys = [orjson.dumps(name) + b":" for name in schema.class_names]
    # The separators between memberships, then a record prefix per label, then a suffix per count.
    fragments = [b"," + key for key in keys[1:]]
    for label in schema.classes:
        fragments.append(b'{"label":%s,"memberships":{%s' % (orjson.dumps(label), keys[0]))
    for count in range(min_observed, observed_counts.max() + 1):
        fragments.append(b'},"observed":%d},' % count)
    prefix_indices = memberships.argmax(axis=1) + (class_count - 1)
    suffix_indices = observed_counts.astype(np.int64) + (2 * class_count - 1 - min_observed)
    numbers = orjson.dumps(memberships.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
    sizes = np.array([*map(len, fragments)])
    separator_size = len(memberships) * sizes[: class_count - 1].sum()
    markup_size = sizes[prefix_indices].sum() + separator_size + sizes[suffix_indices].sum()
    output = np.empty(markup_size + len(numbers) - memberships.size, np.uint8)
    _interleave_fragments(
        np.frombuffer(b"".join(fragments), np.uint8),
        np.concatenate(([0], sizes.cumsum())),
        prefix_indices,
        suffix_indices,
        class_count,
        np.frombuffer(numbers, np.uint8),
        output,
    )
    output[0], output[-1] = b"[]"
    return output.tobytes()


@kernel
def _interleave_fragments(
    fragments: _ByteArray,
    offsets: Indices,
    prefix_indices: Indices,
    suffix_indices: Indices,
    class_count: int,
    numbers: _ByteArray,
    output: _ByteArray,
) -> None:
    """Copy the JSON list `numbers` to `output`, with each record's prefix, keys and suffix."""
    input_offset = output_offset = 1
    for row in range(len(prefix_indices)):
        for column in range(class_count):
            index = column - 1 if column else prefix_indices[row]
            output_offset = _copy_fragment(fragments, offsets, index, output, output_offset)
            while input_offset < len(numbers) - 1 and numbers[np.uint64(input_offset)] != _COMMA:
                output[np.uint64(output_offset)] = numbers[np.uint64(input_offset)]
                output_offset += 1
                input_offset += 1
            input_offset += 1
        index = suffix_indices[row]
        output_offset = _copy_fragment(fragments, offsets, index, output, output_offset)


@inlined
def _copy_fragment(
    fragments: _ByteArray, offsets: Indices, index: int, output: _ByteArray, output_offset: int
) -> int:
    start, size = offsets[index], int(offsets[index + 1] - offsets[index])
    for offset in range(size):
        output[np.uint64(output_offset + offset)] = fragments[np.uint64(start + offset)]
    return output_offset + size


def build_prediction_table(batch: PredictionBatch, keep_types: bool = False) -> pa.Table:
    """Build a table of the kept fields, `label`, `membership_CLASS` per class and `observed`.

    With `keep_types`, a kept column of an Arrow table has its own type, such as a date or decimal.
    """
    schema, queries, memberships = batch.model.schema, batch.queries, batch.memberships
    classes = _to_arrow(list(schema.classes))
    columns = {"label": classes.take(memberships.argmax(axis=1))}
    for name, class_memberships in zip(schema.class_names, memberships.T, strict=True):
        columns[f"membership_{name}"] = pa.array(class_memberships)
    columns["observed"] = pa.array(queries.observed)
    if batch.plausible is not None:
        columns["plausible"] = _format_label_lists(schema.classes, batch.plausible)
    if batch.decisions is not None:
        columns["decision"] = classes.take(batch.decisions)
    if batch.novelty is not None:
        columns["novelty"] = pa.array(batch.novelty)
    kept_columns: dict[str, pa.Array] = {}
    for name, cells in queries.kept.items():
        original = queries.kept_originals.get(name) if keep_types else None
        while name in columns or name in kept_columns:
            name = f"kept_{name}"
        kept_columns[name] = _to_arrow(cells) if original is None else original
    return pa.table(kept_columns | columns)


def _to_arrow(cells: Cells) -> pa.Array:
    """Convert cells to one type. Mixed types and integers beyond int64 become strings."""
    if not isinstance(cells, list):
        return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
    types = set(map(type, cells)) - {type(None)}
    if len(types) <= 1 or types == {int, float}:
        with suppress(OverflowError, pa.ArrowInvalid):
            return pa.array(cells)
    return pa.array([None if cell is None else format_label(cell) for cell in cells], pa.string())


def _format_label_lists(classes: Iterable[ClassLabel], class_mask: Bools) -> pa.Array:
    """Format the classes that each row of `class_mask` selects as a JSON list."""
    labels = pa.array([json.dumps(label, ensure_ascii=False) for label in classes])
    offsets = np.concatenate(([0], class_mask.sum(axis=1).cumsum()))
    lists = pa.LargeListArray.from_arrays(offsets, labels.take(class_mask.nonzero()[1]))
    return pc.binary_join_element_wise("[", pc.binary_join(lists, ", "), "]", "")


def write_csv(tables: Iterable[pa.Table], sink: IO[bytes]) -> None:
    """Write UTF-8, with an apostrophe before any text that a spreadsheet would evaluate."""
    for index, table in enumerate(tables):
        names = _escape_formulas(pa.array(table.column_names)).to_pylist()
        escaped = pa.table([*map(_escape_formulas, table.columns)], names=names)
        pyarrow.csv.write_csv(escaped, sink, pyarrow.csv.WriteOptions(include_header=index == 0))


def _escape_formulas(cells: pa.Array) -> pa.Array:
    if not pa.types.is_string(cells.type):
        return cells
    formula_mask = pc.match_substring_regex(cells, _FORMULA_PREFIX)
    if not pc.any(formula_mask).as_py():
        return cells
    formula_mask = pc.and_not(formula_mask, pc.match_substring_regex(cells, _SIGN_OR_NUMBER))
    return pc.if_else(formula_mask, pc.binary_join_element_wise("'", cells, ""), cells)


def write_parquet(tables: Iterable[pa.Table], sink: IO[bytes]) -> None:
    """Write one or more tables with a common schema. `sink` must be readable and seekable.

    If a kept JSON field changes type in a later table, the output is rewritten in a wider type.
    """
    tables = iter(tables)
    first_table = next(tables)
    _write_parquet(chain([first_table], tables), first_table.schema, sink)


def _write_parquet(tables: Iterator[pa.Table], schema: pa.Schema, sink: IO[bytes]) -> None:
    import pyarrow.parquet as pq  # Imported lazily, because it costs 11 MB.

    # Few readers support the null type, and dictionary encoding of floats only costs time.
    file_schema = pa.schema(
        (field.name, pa.string() if field.type == pa.null() else field.type) for field in schema
    )
    dictionary_names = [field.name for field in file_schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(sink, file_schema, use_dictionary=dictionary_names) as writer:
        for table in tables:
            types = map(_promote_types, schema.types, table.schema.types)
            if (promoted_schema := pa.schema(zip(schema.names, types, strict=True))) != schema:
                break
            try:
                writer.write_table(table.cast(file_schema))
            except pa.ArrowInvalid:
                raise InputError(
                    "A kept field mixes floats with integers beyond 2^53, which one Parquet "
                    "column cannot store exactly. Write CSV or JSON Lines."
                ) from None
        else:
            return
    with tempfile.TemporaryFile() as previous_output:
        sink.seek(0)
        shutil.copyfileobj(sink, previous_output)
        sink.seek(0)
        sink.truncate()
        previous_tables = map(_restore_null_types, pq.ParquetFile(previous_output).iter_batches())
        _write_parquet(chain(previous_tables, [table], tables), promoted_schema, sink)


def _promote_types(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    if left == right or pa.null() in (left, right):
        return right if left == pa.null() else left
    return pa.float64() if {left, right} == {pa.int64(), pa.float64()} else pa.string()


def _restore_null_types(batch: pa.RecordBatch) -> pa.Table:
    columns = [
        pa.nulls(len(column)) if column.null_count == len(column) else column
        for column in batch.columns
    ]
    return pa.table(columns, names=batch.schema.names)
