"""An encoded training table that can still gain and lose rows, and its conversion to a dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices
from gapfield.core.errors import BadCell, ErrorCode, InputError
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.samples import UNLABELED
from gapfield.core.table.counts import expand_counts, summarize_counted_features
from gapfield.core.table.dataset import Dataset, compute_row_order
from gapfield.core.table.encoders.base import EncodedFeature, canonicalize_floats
from gapfield.core.table.encoders.categorical import sort_codes
from gapfield.core.table.leaks import detect_leaks
from gapfield.core.table.metadata import Metadata, check_required_values
from gapfield.core.table.names import format_value
from gapfield.core.table.roles import ColumnRoles
from gapfield.core.table.schema import ClassLabel, IgnoredRecord, Schema, format_label


@dataclass(frozen=True)
class EncodedTable:
    roles: ColumnRoles
    columns: list[EncodedFeature]
    """In the order of the table's columns."""
    classes: list[ClassLabel]
    labels: Doubles
    keys: Sequence[str | None]
    metadata: Metadata
    ignored: Sequence[IgnoredRecord]
    texts: Mapping[float, str]

    def __len__(self) -> int:
        return len(self.labels)

    def drop_empty_rows(self) -> Self:
        """Drop the rows without any value, and validate the others' key, time and weight."""
        row_mask = ~np.isnan(self.labels)
        for column in self.columns:
            row_mask |= ~np.isnan(column.values)
        if self.roles.key is not None:
            row_mask |= np.array([key is not None for key in self.keys], bool)
            self._check_keys(self.roles.key, np.flatnonzero(row_mask).tolist())
        for role, (name, values, _) in self.metadata.items():
            check_required_values(role, name, values, row_mask)
        return self if row_mask.all() else self._filter_rows(row_mask)

    def _filter_rows(self, row_mask: Bools) -> Self:
        return replace(
            self,
            columns=[column._replace(values=column.values[row_mask]) for column in self.columns],
            labels=self.labels[row_mask],
            keys=list(compress(self.keys, row_mask)),
            metadata={
                role: column._replace(values=column.values[row_mask])
                for role, column in self.metadata.items()
            },
        )

    def _check_keys(self, name: str, rows: list[int]) -> None:
        counts = Counter(self.keys)
        cells = [
            BadCell(
                row, name, "the key is missing" if key is None else f"{format_value(key)} recurs"
            )
            for row in rows
            if (key := self.keys[row]) is None or counts[key] > 1
        ]
        if cells:
            raise InputError(
                f"Each row needs a unique value in the key column {format_value(name)}, and "
                f"{len(cells):,} lack one.",
                cells,
                code=ErrorCode.INVALID_ROLE_COLUMN,
                parameter="key",
            )

    def to_dataset(
        self, target: str, notices: Sequence[Notice], durations_in_seconds: bool = True
    ) -> Dataset:
        """Sort columns, categories, classes and rows, so that equal content gets one version."""
        posted = [column.summarize() for column in self.columns]
        order = sorted(range(len(posted)), key=lambda index: posted[index].feature.sort_key)
        class_codes, codes = sort_codes(
            [format_label(label) for label in self.classes], self.labels
        )
        labels = np.nan_to_num(codes, nan=UNLABELED).astype(np.int32)
        role_columns: dict[str, Any] = {role: item.name for role, item in self.metadata.items()}
        schema = Schema(
            features=tuple(posted[index].feature for index in order),
            target=target,
            classes=tuple(self.classes[code] for code in class_codes),
            ignored=tuple(self.ignored),
            key=self.roles.key,
            missing_values=self.roles.missing_values,
            default_missing_values=self.roles.default_missing_values,
            split=self.roles.split,
            durations_in_seconds=durations_in_seconds,
            time_in_dates=any(column.has_dates for column in self.metadata.values()),
            posted_order=tuple(np.argsort(order).tolist()),
            **role_columns,
        )
        columns = [posted[index].values for index in order]
        keys = [str(key) for key in self.keys]
        metadata = {
            role: canonicalize_floats(self.metadata[role].values.copy())
            for role in schema.metadata_columns
        }
        # Texts only break ties, so that a column of noise changes neither the folds nor the model.
        text_columns = [columns[index] for index in schema.find_features("text")]
        other_columns = [
            column for column in columns if all(column is not text for text in text_columns)
        ]
        rows = compute_row_order(other_columns, labels, keys, [*metadata.values(), *text_columns])
        hashes = np.unique(text_columns)
        dataset = Dataset(
            schema,
            _stack_columns(columns, rows),
            labels[rows],
            [keys[row] for row in rows.tolist()] if keys else [],
            metadata={role: values[rows] for role, values in metadata.items()},
            texts={key: self.texts[key] for key in hashes[~np.isnan(hashes)].tolist()},
        )
        notices = list(notices)
        if unlabelled_count := np.count_nonzero(labels == UNLABELED):
            message = f"{unlabelled_count:,} of {len(self):,} rows have no {target}."
            notices.append(Notice(WarningCode.UNLABELLED_ROWS, message, target))
        if (counted := expand_counts(dataset)) is not dataset:
            schema = summarize_counted_features(dataset, counted)
            dataset = replace(dataset, schema=schema)
            posted = [*map(EncodedFeature, schema.features, counted.values.T)]
            message = (
                f"The weights in {format_value(schema.weight)} are read as counts of equal rows, "
                "because they are whole numbers and each combination of values has one row."
            )
            notices.append(Notice(WarningCode.COUNTED_ROWS, message, schema.weight))
        for column in posted:
            notices += column.feature.check_values(column.values)
        return replace(dataset, notices=(*notices, *detect_leaks(dataset)))


def _stack_columns(columns: Sequence[Doubles], rows: Indices) -> Doubles:
    values = np.empty((len(rows), len(columns)))
    for index, column in enumerate(columns):
        values[:, index] = column[rows]
    return values
