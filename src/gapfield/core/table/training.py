"""From a raw table and a request's rules to a dataset, and from a dataset to its next version."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gapfield.core.arrays import Doubles
from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.options import TableRules
from gapfield.core.samples import UNLABELED
from gapfield.core.table.arrow import convert_durations_to_ticks
from gapfield.core.table.column import Column
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.encoded_table import EncodedTable
from gapfield.core.table.encoders import build_encoders, declare_encoder, infer_encoder
from gapfield.core.table.encoders.base import (
    MIN_ROWS_TO_INFER,
    EncodedFeature,
    Encoder,
    Feature,
    IgnoreReason,
    Kind,
    has_variation,
)
from gapfield.core.table.leaks import detect_informative_columns
from gapfield.core.table.limits import Limits
from gapfield.core.table.metadata import append_metadata, check_metadata, read_metadata
from gapfield.core.table.names import format_value, format_values
from gapfield.core.table.parsing.category_normalization import format_cell
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.read_report import ReadReport, format_count
from gapfield.core.table.roles import ColumnRoles, assign_roles
from gapfield.core.table.schema import ClassLabel, IgnoredRecord, Schema
from gapfield.core.table.target import check_classes, encode_labels
from gapfield.core.table.updates import restore_unsent_cells
from gapfield.core.validation.significance import has_informative_missingness

_NON_NUMERIC_ADVICE = (
    "'missing_values' adds texts that mean missing, and 'categorical' or 'ignore' takes a "
    "column that does not hold numbers"
)


class TableColumns(NamedTuple):
    features: list[Feature]
    """In the order of the table's columns."""
    ignored: Sequence[IgnoredRecord]
    notices: tuple[Notice, ...]


def read_columns(table: RawTable, rules: TableRules, limits: Limits) -> TableColumns:
    """Read a table as a fit would, but without requiring a target, classes or a feature."""
    limits.training.check_shape(table.row_count, len(table.columns))
    report = ReadReport(rules.bad_values)
    with table.locate_errors():
        encoded = _encode_table(assign_roles(table, rules, None), report, limits).drop_empty_rows()
    features = [column.summarize().feature for column in encoded.columns]
    return TableColumns(features, encoded.ignored, report.notices)


def build_dataset(
    table: RawTable, rules: TableRules, limits: Limits, like: Schema | None = None
) -> Dataset:
    """Encode a table. What `rules` leave open is taken from the schema `like`, or inferred."""
    if not table.row_count:
        raise InputError("The table has no rows to fit.")
    limits.training.check_shape(table.row_count, len(table.columns))
    report = ReadReport(rules.bad_values)
    with table.locate_errors():
        roles = assign_roles(table, rules, like)
        if (target := roles.target) is None:
            raise InputError(
                f"'target' is required, and must be one of {format_values(roles.table.columns)}.",
                code=ErrorCode.INVALID_PARAMETER,
                parameter="target",
            )
        if like:
            _check_required_columns(roles, like)
        encoded = _encode_table(roles, report, limits, like).drop_empty_rows()
    declared = bool(like) or target in roles.declared
    check_classes(target, encoded.classes, encoded.labels, limits, declared)
    check_metadata(encoded.metadata, encoded.labels)
    if not encoded.columns:
        reasons = ", ".join(
            f"{format_value(item.name)} ({item.reason})" for item in encoded.ignored[:20]
        )
        raise InputError(
            f"No column is left to predict {format_value(target)} from. Ignored: "
            f"{reasons or 'none'}. Add columns, or list some in 'numeric', 'categorical' or "
            "'text'.",
            code=ErrorCode.NO_FEATURES,
        )
    return encoded.to_dataset(target, report.notices)


def _check_required_columns(roles: ColumnRoles, like: Schema) -> None:
    required = [like.target, *(feature.column_name for feature in like.posted_features)]
    required += [name for name in (roles.group, roles.time, roles.weight) if name is not None]
    if absent := [name for name in dict.fromkeys(required) if name not in roles.table.columns]:
        raise InputError(
            f"The table lacks {format_values(absent)}, which the model in 'like' has.",
            code=ErrorCode.SCHEMA_MISMATCH,
            parameter="like",
        )


def revise_dataset(
    stored: Dataset,
    table: RawTable | None,
    remove: Sequence[object],
    rules: TableRules,
    limits: Limits,
) -> Dataset:
    """Delete the keys in `remove`, then add the table's rows, or update those with their keys."""
    schema, table = stored.schema, table or RawTable({}, 0)
    if not schema.durations_in_seconds:
        table = convert_durations_to_ticks(table)
    report = ReadReport(rules.bad_values)
    with table.locate_errors():
        roles = assign_roles(table, rules, schema)
        if roles.key != schema.key or (remove and schema.key is None):
            actual = "no key" if schema.key is None else f"the key {format_value(schema.key)}"
            raise InputError(
                f"The stored rows have {actual}. Post the whole table with its 'key'.",
                code=ErrorCode.SCHEMA_MISMATCH,
                parameter="key",
            )
        removed_keys = {str(format_cell(key)) for key in remove}
        added = _encode_table(roles, report, limits, schema, appending=True)
        added = restore_unsent_cells(added, stored, removed_keys, report).drop_empty_rows()
    if unknown_keys := removed_keys.difference(stored.keys):
        message = f"{format_count(len(unknown_keys), 'key')} in 'remove' matched no row."
        report.add_notices(Notice(WarningCode.UNKNOWN_KEYS, message, schema.key))
    dropped_keys = removed_keys.union(added.keys)
    keep_flags = [key not in dropped_keys for key in stored.keys] or [True] * len(stored)
    keep_mask = np.array(keep_flags, bool)
    limits.training.check_shape(int(keep_mask.sum()) + len(added), len(schema.features) + 1)
    labels = np.where(stored.labels == UNLABELED, np.nan, stored.labels)
    encoded = replace(
        added,
        columns=[
            column._replace(values=np.concatenate((stored.values[keep_mask, index], column.values)))
            for index, column in zip(schema.posted_order, added.columns, strict=True)
        ],
        labels=np.concatenate((labels[keep_mask], added.labels)),
        keys=[*(key for key in stored.keys if key not in dropped_keys), *added.keys],
        metadata=append_metadata(stored, keep_mask, added.metadata),
        texts={**stored.texts, **added.texts},
    )
    check_classes(schema.target, encoded.classes, encoded.labels, limits, declared=True)
    check_metadata(encoded.metadata, encoded.labels)
    return encoded.to_dataset(schema.target, report.notices, schema.durations_in_seconds)


def _encode_table(
    roles: ColumnRoles,
    report: ReadReport,
    limits: Limits,
    schema: Schema | None = None,
    appending: bool = False,
) -> EncodedTable:
    """Encode with the features of `schema`, if there is one. `appending` extends its dataset."""
    table = roles.table
    if schema:
        limits.training.check_shape(len(table), len(schema.features))
    report.add_notices(*table.notices)
    report.include_empty_cells = not table.typed
    classes: list[ClassLabel] = []
    labels = np.full(len(table), math.nan)
    if roles.target is not None:
        target = roles.get_column(roles.target, schema.class_names if schema else ())
        known_classes, exact = schema.classes if schema else (), roles.target in roles.declared
        classes, labels = encode_labels(target, known_classes, report, exact)
    if schema:
        columns, ignored = _encode_known_features(roles, schema, report), dict(roles.ignored)
    else:
        columns, ignored = _encode_new_features(roles, labels, report, limits)
    keys = [] if roles.key is None else _read_keys(roles.get_column(roles.key), report)
    features = [column.feature for column in columns]
    metadata = read_metadata(roles, features, ignored, schema if appending else None, report)
    report.raise_for_bad_cells(table, "" if schema else _NON_NUMERIC_ADVICE)
    report.add_missing_notice()
    report.add_notices(*roles.detect_unmatched_markers(report))
    reasons = [IgnoredRecord(name=name, reason=reason.value) for name, reason in ignored.items()]
    return EncodedTable(roles, columns, classes, labels, keys, metadata, reasons, report.texts)


def _read_keys(column: Column, report: ReadReport) -> list[str | None]:
    code_by_key: dict[str, int] = {}
    codes = column.encode_categories(
        lambda key: code_by_key.setdefault(key, len(code_by_key))
    ).collect_values(report)
    keys = list(code_by_key)
    return [None if math.isnan(code) else keys[int(code)] for code in codes.tolist()]


def _encode_known_features(
    roles: ColumnRoles, schema: Schema, report: ReadReport
) -> list[EncodedFeature]:
    columns = []
    for name, encoder in build_encoders(schema.posted_features).items():
        known = encoder.feature.category_names if encoder.feature.name == name else ()
        columns += encoder.fit(roles.get_column(name, known), report)
    return columns


def _encode_new_features(
    roles: ColumnRoles, labels: Doubles, report: ReadReport, limits: Limits
) -> tuple[list[EncodedFeature], dict[str, IgnoreReason]]:
    """Return the encoded features, and the reason for each ignored column."""
    columns: list[EncodedFeature] = []
    ignored, used_names = {}, set(roles.table.columns)
    for name in roles.table.columns:
        if name == roles.target:
            continue
        column = roles.get_column(name)
        encoder = _select_encoder(roles, column)
        if isinstance(encoder, IgnoreReason):
            ignored[name] = encoder
            if encoder is IgnoreReason.AMBIGUOUS_DATE and name not in roles.ignored:
                message = (
                    f"{format_value(name)} is ignored, because its dates do not show whether the "
                    "day or the month comes first. Write them as YYYY-MM-DD."
                )
                report.add_notices(Notice(WarningCode.AMBIGUOUS_DATES, message, name))
            continue
        if new_names := {feature.name for feature in encoder.features} - {name}:
            if conflicts := used_names & new_names:
                raise InputError(
                    f"The options in {format_value(name)} become features, and "
                    f"{format_values(conflicts)} is "
                    "already a name. Rename a column, or list it in 'categorical'."
                )
            used_names |= new_names
            limits.training.check_shape(len(labels), len(used_names))
        encoded = encoder.fit(column, report)
        if not new_names and (reason := _detect_uninformative(encoded[0].values, labels)):
            ignored[name] = reason
        else:
            columns += encoded
    row_numbers = [name for name, reason in ignored.items() if reason is IgnoreReason.ROW_NUMBER]
    if row_numbers and not columns:
        # With nothing else to learn from, consecutive numbers must be meant as a feature.
        declared: dict[str, Kind] = {**roles.declared, **dict.fromkeys(row_numbers, "numeric")}
        return _encode_new_features(replace(roles, declared=declared), labels, report, limits)
    report.add_notices(*detect_informative_columns(roles, ignored, labels))
    return columns, ignored


def _select_encoder(roles: ColumnRoles, column: Column) -> Encoder[Any] | IgnoreReason:
    if column.name in roles.ignored:
        return roles.ignored[column.name]
    if column.name in roles.declared:
        return declare_encoder(column, roles.declared[column.name], column.name == roles.group)
    return infer_encoder(column)


def _detect_uninformative(values: Doubles, labels: Doubles) -> IgnoreReason | None:
    if np.isnan(values).all():
        return IgnoreReason.EMPTY
    # A constant column may be a checkbox, whose presence depends on the class.
    labeled_mask = ~np.isnan(labels) | np.isnan(labels).all()
    missing_mask = np.isnan(values[labeled_mask])
    is_uncertain = len(missing_mask) < MIN_ROWS_TO_INFER or np.isnan(labels).all()
    if has_variation(values) or (is_uncertain and has_variation(missing_mask * 1.0)):
        return None
    is_checkbox = has_informative_missingness(missing_mask, labels[labeled_mask])
    return None if is_checkbox else IgnoreReason.CONSTANT
