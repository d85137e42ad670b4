"""Binding records and tables to a model's features, by name and in the model's types."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from gapfield.core.arrays import Doubles, Ints
from gapfield.core.errors import MAX_LISTED, BadCell, ErrorCode, InputError
from gapfield.core.inputs.mapping import InputMapping
from gapfield.core.kernels.query_batch import SECONDS_PER_CELL, transpose_columns
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.options import QueryRules
from gapfield.core.samples import UNLABELED
from gapfield.core.table.arrow import convert_durations_to_ticks, from_arrow
from gapfield.core.table.column import Column
from gapfield.core.table.encoders import build_encoders
from gapfield.core.table.encoders.base import Encoder, Feature
from gapfield.core.table.encoders.categorical import CategoricalEncoder, CategoricalFeature
from gapfield.core.table.encoders.numeric import NumericFeature
from gapfield.core.table.kept import check_kept_names, extract_kept_columns, extract_kept_fields
from gapfield.core.table.limits import Bounds
from gapfield.core.table.metadata import read_query_metadata, validate_query_weights
from gapfield.core.table.names import INDEX_COLUMN_NAMES, NameIndex, format_value, format_values
from gapfield.core.table.parsing.category_normalization import UNSEEN
from gapfield.core.table.queries import Queries, QueryBuilder
from gapfield.core.table.raw_table import (
    Cells,
    RawTable,
    check_records,
    to_dictionary_array,
    to_list,
)
from gapfield.core.table.read_report import ReadReport, truncate_rows
from gapfield.core.table.schema import Schema, build_class_vocabulary
from gapfield.core.table.typed_records import TypedReader, TypedRecords
from gapfield.core.threads import map_chunks

_BATCH_CELLS = 2**21
_BLOCK_CELLS = 2**18
_SECONDS_PER_TEXT = 1e-8


def warm_up() -> None:
    """Compile or load the kernels that reading and binding use."""
    from_arrow(pa.table({"": pa.array([1, None], pa.float32())}))
    QueryBuilder([NumericFeature(name="", kind="numeric")]).build_queries(np.zeros((1, 1)), {})


class Binder:
    """Built once for each model, and safe to share between threads."""

    def __init__(self, schema: Schema, inputs: InputMapping | None = None) -> None:
        self._schema = schema
        self.names = NameIndex(schema.names)
        self._markers = {name: schema.get_markers(name) for name in schema.names}
        self._query_builder = QueryBuilder(schema.features, inputs)
        self._feature_indices = {item.name: index for index, item in enumerate(schema.features)}
        # An option of a multi-select column can also be sent under its own feature name. It
        # comes first, so that it takes precedence over the list.
        self._encoders: dict[str, Encoder[Any]] = {
            feature.name: CategoricalEncoder([feature])
            for feature in schema.features
            if isinstance(feature, CategoricalFeature) and feature.name != feature.column_name
        }
        self._encoders |= build_encoders(schema.features)
        self.typed_reader = TypedReader(schema, self._encoders, self._markers)

    def find_feature(self, name: str) -> Feature | None:
        """Return the feature that a field of this name binds to."""
        column_name = self.names.find_name(name)
        if column_name not in self._feature_indices:
            return None
        return self._schema.features[self._feature_indices[column_name]]

    def bind_records(self, records: Any, rules: QueryRules, bounds: Bounds) -> Queries:
        """Take the typed route if the records allow it, and the general one otherwise."""
        is_typed = isinstance(records, TypedRecords)
        if is_typed:
            bounds.check_rows(len(records))
        else:
            check_records(records, bounds)
        self._check_size(len(records), rules, bounds)
        typed = records if is_typed else self._convert_records(records, rules)
        if typed is not None:
            kept = {} if is_typed else extract_kept_fields(records, rules.keep)
            if (queries := self._bind_typed(typed, kept)) is not None:
                return queries
        if not is_typed:
            return self.bind_table(RawTable.from_records(records, bounds), rules, bounds)
        table = RawTable.from_records(msgspec.to_builtins(list(records)), bounds)
        return self.bind_table(replace(table, line_numbers=records.line_numbers), rules, bounds)

    def _convert_records(self, records: Any, rules: QueryRules) -> TypedRecords | None:
        extra_names = set().union(*records) - self._markers.keys()
        if rules.labelled or (
            (extra_names or rules.keep) and not self._can_skip(extra_names, rules)
        ):
            return None
        return self.typed_reader.convert_records(records)

    def _can_skip(self, extra_names: set[str], rules: QueryRules) -> bool:
        """Return whether no extra field is an error, or a variant of a known name."""
        if any(
            self.names.find_name(name) not in (None, name) for name in extra_names.union(rules.keep)
        ):
            return False
        if not (unknown := extra_names.difference(rules.keep)):
            return True
        return rules.unknown_fields == "ignore" and not any(
            map(NameIndex(rules.keep).find_name, unknown)
        )

    def _bind_typed(self, records: TypedRecords, kept: dict[str, Cells]) -> Queries | None:
        if (encoded := self.typed_reader.encode_records(records)) is None:
            return None
        values, deferred = encoded
        if not deferred:
            return self._query_builder.build_queries(values, kept)
        report = ReadReport()
        for index, column in self._transform_columns(RawTable(deferred, len(records)), report):
            values[:, index] = _coalesce(values[:, index], column)
        if report.has_bad_cells or report.marker_counts:
            return None
        return self._query_builder.build_queries(values, kept, report)

    def _check_size(self, record_count: int, rules: QueryRules, bounds: Bounds) -> None:
        # However few fields a record has, it gets a cell for each column.
        bounds.limits.check_limit(
            "max_cells", record_count * (self.typed_reader.slot_count + len(rules.keep))
        )
        if rules.keep:
            check_kept_names(rules.keep, record_count, bounds)

    def bind_table(self, table: RawTable, rules: QueryRules, bounds: Bounds) -> Queries:
        self._check_size(len(table), rules, bounds)
        with table.locate_errors():
            return self._bind_batch(table, rules, ReadReport(rules.bad_values), bounds)

    def bind_batches(self, tables: Iterable[RawTable], rules: QueryRules) -> Iterator[Queries]:
        """Bind a table of any length, in batches of bounded size.

        The notices of each batch cover all the rows so far.
        """
        report = ReadReport(rules.bad_values)
        batch_size = _BATCH_CELLS // (self.typed_reader.slot_count + len(self._schema.classes)) + 1
        for table in tables:
            for batch in table.iter_batches(batch_size):
                with batch.locate_errors():
                    queries = self._bind_batch(batch, rules, report)
                yield queries

    def _bind_batch(
        self, table: RawTable, rules: QueryRules, report: ReadReport, bounds: Bounds | None = None
    ) -> Queries:
        report.first_row_index = table.first_row_index
        report.add_notices(*table.notices)
        if table.has_header:
            report.add_notices(*build_absence_notices(self._schema, table.columns))
        table = table.add_index_columns(chain(rules.keep, self._markers))
        kept, kept_originals = extract_kept_columns(table, rules.keep, self.names, bounds)
        matches = {name: self.names.find_name(name) for name in table.columns}
        if rules.unknown_fields == "error":
            self._reject_unknown(table, [name for name in matches if matches[name] is None], rules)
        table = table.rename_columns(
            {name: match for name, match in matches.items() if match is not None}
        )
        if not self._schema.durations_in_seconds:
            table = convert_durations_to_ticks(table)
        categorical = [item.name for item in self._schema.features if item.category_names]
        table = _dictionary_encode(table, categorical)
        columns: list[Doubles | None] = [None] * len(self._schema.features)
        for index, column in self._transform_columns(table, report):
            columns[index] = _coalesce(columns[index], column)
        values = _stack_columns(columns, len(table))
        labels = self._read_labels(table, report) if rules.labelled else None
        weights = self._read_weights(table, report) if rules.labelled else None
        report.raise_for_bad_cells(table)
        report.add_missing_notice()
        queries = self._query_builder.build_queries(values, kept, report)
        assert queries is not None, "the encoders report infinite values"
        queries.labels, queries.kept_originals = labels, kept_originals
        if weights is not None and labels is not None:
            weight_name = str(self._schema.weight)
            queries.weights = validate_query_weights(weight_name, weights, labels != UNLABELED)
        return queries

    def _transform_columns(
        self, table: RawTable, report: ReadReport
    ) -> Iterator[tuple[int, Doubles]]:
        """Yield the index and values of each feature whose column the table has."""
        for name, encoder in self._encoders.items():
            if name in table.columns:
                columns = encoder.transform(self._get_column(table, name), report)
                for feature, column in zip(encoder.features, columns, strict=True):
                    yield self._feature_indices[feature.name], column

    def _get_column(self, table: RawTable, name: str) -> Column:
        return Column(table, name, self._markers[name])

    def read_metadata(self, table: RawTable, name: str, role: str) -> Doubles:
        """Read the column `name`, which has the role `key` or `time` and may be absent."""
        variants = {item: name for item in table.columns if self.names.find_name(item) == name}
        if not variants:
            return np.full(len(table), math.nan)
        return read_query_metadata(role, self._get_column(table.rename_columns(variants), name))

    def _read_weights(self, table: RawTable, report: ReadReport) -> Doubles | None:
        if (name := self._schema.weight) is None or name not in table.columns:
            return None
        return self._get_column(table, name).numbers.collect_values(report)

    def _read_labels(self, table: RawTable, report: ReadReport) -> Ints:
        target, classes = self._schema.target, self._schema.classes
        codes = (
            self._get_column(table, target)
            .lookup_categories(build_class_vocabulary(classes))
            .collect_values(report)
        )
        if len(rows := np.flatnonzero(codes == UNSEEN)):
            cells = to_list(table.get_cells(target))
            raise InputError(
                f"{format_value(target)} has labels that the model does not know; expected one of "
                f"{format_values(classes)}.",
                [
                    BadCell(row, target, f"{format_value(cells[row])} is not a class")
                    for row in truncate_rows(rows)
                ],
            )
        labels: Ints = np.nan_to_num(codes, nan=UNLABELED).astype(np.int32)
        return labels

    def _reject_unknown(self, table: RawTable, names: list[str], rules: QueryRules) -> None:
        keep = NameIndex(rules.keep)
        unknown = [
            name
            for name in names
            if name not in INDEX_COLUMN_NAMES and keep.find_name(name) is None
        ]
        if not unknown:
            return
        features = NameIndex(self._encoders)
        cells = [
            BadCell(
                _find_first_value(to_list(table.columns[name])),
                name,
                f"{format_value(name)} is not a feature; the closest is "
                f"{format_value(features.find_closest_name(name))}",
            )
            for name in unknown[:MAX_LISTED]
        ]
        raise InputError(
            f"The model does not know {format_values(unknown)}: {cells[0].message}. Correct the "
            "name, set 'unknown_fields' to 'ignore' or, with predict, list it in 'keep'.",
            cells,
            code=ErrorCode.UNKNOWN_FIELDS,
            parameter="unknown_fields",
        )


def build_absence_notices(schema: Schema, column_names: Collection[str]) -> list[Notice]:
    """Warn about the features that a table has no column for. Ids are optional."""
    expected = {feature.column_name for feature in schema.features if feature.is_monitored}
    if expected.issubset(column_names):  # The usual case needs no normalization of names.
        return []
    absent = [name for name in schema.find_absent_columns(column_names) if name in expected]
    message = f"The table lacks {format_values(absent)}, treated as missing in every record."
    return [Notice(WarningCode.ABSENT_COLUMNS, message)] if absent else []


def _coalesce(preferred: Doubles | None, fallback: Doubles) -> Doubles:
    return fallback if preferred is None else np.where(np.isnan(preferred), fallback, preferred)


def _dictionary_encode(table: RawTable, names: Iterable[str]) -> RawTable:
    """Dictionary-encode the named string columns on all cores, which is most of reading them."""
    columns = dict(table.columns)
    names = [name for name in names if getattr(columns.get(name), "type", None) == pa.string()]

    def encode_chunk(chunk: slice) -> None:
        for name in names[chunk]:
            columns[name] = to_dictionary_array(columns[name])

    map_chunks(encode_chunk, len(names), len(table) * _SECONDS_PER_TEXT)
    return replace(table, columns=columns)


def _stack_columns(columns: Sequence[Doubles | None], row_count: int) -> Doubles:
    """Transpose columns into rows, in blocks that fit in the CPU cache."""
    values = np.empty((row_count, len(columns)))
    all_missing = np.broadcast_to(math.nan, row_count)
    block_size = max(_BLOCK_CELLS // len(columns), 1_000)

    def fill_chunk(chunk: slice) -> None:
        for start in range(chunk.start, chunk.stop, block_size):
            block = slice(start, min(start + block_size, chunk.stop))
            parts = [(all_missing if column is None else column)[block] for column in columns]
            transpose_columns(np.array(parts), values[block])

    map_chunks(fill_chunk, row_count, len(columns) * SECONDS_PER_CELL)
    return values


def _find_first_value(cells: Iterable[object]) -> int | None:
    return next((row for row, cell in enumerate(cells) if cell is not None), None)
