"""Rows that are sent with a stored key: only the fields that were sent replace stored cells."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from gapfield.core.arrays import Bools, Doubles
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.samples import UNLABELED
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.encoded_table import EncodedTable
from gapfield.core.table.encoders.base import EncodedFeature
from gapfield.core.table.metadata import append_metadata
from gapfield.core.table.names import NameIndex, normalize_text
from gapfield.core.table.read_report import ReadReport, format_count, truncate_rows


def restore_unsent_cells(
    added: EncodedTable, stored: Dataset, removed_keys: Container[str], report: ReadReport
) -> EncodedTable:
    """Complete the rows of `added` that have a stored key. A removed key starts a new row."""
    schema, table = stored.schema, added.roles.table
    if schema.key is None:
        return added
    indices = {key: index for index, key in enumerate(stored.keys) if key not in removed_keys}
    stored_rows = np.array([indices.get(key or "", -1) for key in added.keys], np.int64)
    names, (patterns, pattern_codes) = NameIndex(schema.names), table.record_fields or ([], None)
    fields = [{names.find_name(name) or normalize_text(name) for name in item} for item in patterns]
    all_fields = set().union(*fields)

    def get_sent_mask(name: str) -> Bools:
        if name not in all_fields:
            return np.full(len(added), name in table.columns)
        return np.array([name in item for item in fields]).take(np.asarray(pattern_codes))

    def restore_column(name: str, values: Doubles, stored_values: Doubles) -> Doubles:
        return np.where(get_sent_mask(name) | (stored_rows < 0), values, stored_values[stored_rows])

    metadata = dict(added.metadata)
    for role, column in added.metadata.items():
        if (mask := ~get_sent_mask(column.name) & (stored_rows >= 0)).any():
            row_mask = np.isin(np.arange(len(stored)), stored_rows[mask])
            old = append_metadata(stored, row_mask, {role: column})[role]
            values = restore_column(column.name, column.values, old.values[row_mask.cumsum() - 1])
            metadata[role] = old._replace(values=values)
    columns, featureless_mask = (
        [],
        (stored_rows < 0) & np.array([key is not None for key in added.keys], bool),
    )
    for index, (feature, values) in zip(schema.posted_order, added.columns, strict=True):
        name = feature.column_name
        featureless_mask &= ~get_sent_mask(name)
        columns.append(
            EncodedFeature(feature, restore_column(name, values, stored.values[:, index]))
        )
    if len(rows := np.flatnonzero(featureless_mask)):
        message = (
            f"{format_count(len(rows), 'key')} matched no stored row, and came with no feature."
        )
        report.add_notices(
            Notice(WarningCode.UNKNOWN_KEYS, message, schema.key, truncate_rows(rows))
        )
    stored_labels = np.where(stored.labels == UNLABELED, np.nan, stored.labels)
    labels = restore_column(schema.target, added.labels, stored_labels)
    return replace(added, columns=columns, labels=labels, metadata=metadata)
