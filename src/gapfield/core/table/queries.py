"""Records that are bound to a model's features, and the warnings about their values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.inputs.mapping import InputMapping, TextColumns
from gapfield.core.kernels.query_batch import count_observed_cells
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.table.encoders.base import Feature
from gapfield.core.table.raw_table import Cells
from gapfield.core.table.read_report import ReadReport


@dataclass(slots=True)
class Queries:
    values: Doubles
    observed: Ints
    """The number of columns that each record has a usable value for."""
    kept: Mapping[str, Cells]
    labels: Ints | None = None
    weights: Doubles | None = None
    """With `labels`: the rows' weights, if the model has a weight column and they include it."""
    notices: tuple[Notice, ...] = ()
    unseen: dict[str, int] = field(default_factory=dict)
    """By feature, the number of cells with a category that training did not have."""
    out_of_range: dict[str, int] = field(default_factory=dict)
    strings: Mapping[float, str] = field(default_factory=dict)
    """The text behind each hash."""
    texts: TextColumns = field(default_factory=dict)
    """From a model's binder, which also replaces the hashes in `values` by ranks."""
    kept_originals: Mapping[str, Cells] = field(default_factory=dict)
    """The kept columns of an Arrow table, in their own types."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def hashed_values(self) -> Doubles:
        """`values` as a dataset has them, with the hash of each text."""
        values = self.values.copy() if self.texts else self.values
        for index, column in self.texts.items():
            values[:, index] = column.hashes
        return values


class QueryBuilder:
    """Compares encoded records with the features' expected ranges, and scores their texts."""

    def __init__(self, features: Sequence[Feature], inputs: InputMapping | None = None) -> None:
        self._inputs = inputs
        self._features = features
        self._low, self._high = np.array([item.expected_range for item in features]).T.copy()
        indices_by_column: dict[str, list[int]] = {}
        for index, feature in enumerate(features):
            indices_by_column.setdefault(feature.column_name, []).append(index)
        self._shared_columns = [item for item in indices_by_column.values() if len(item) > 1]

    def build_queries(
        self, values: Doubles, kept: Mapping[str, Cells], report: ReadReport | None = None
    ) -> Queries | None:
        """Return None if a value is infinite, since the error must quote the raw cell."""
        queries = Queries(values, np.empty(len(values), np.int32), kept)
        rows = np.empty(len(values), np.int64)
        if count := count_observed_cells(values, self._low, self._high, queries.observed, rows):
            flagged_rows = rows[:count]
            flagged_values = values.take(flagged_rows, axis=0)
            if np.isinf(flagged_values).any():
                return None
            report = report or ReadReport()
            self._report_rows(queries, flagged_rows, flagged_values, report)
        for indices in self._shared_columns:  # A column counts once, however many features it has.
            feature_counts = np.count_nonzero(~np.isnan(values[:, indices]), axis=1)
            queries.observed -= np.maximum(feature_counts - 1, 0).astype(np.int32)
        if report:
            queries.notices = report.notices
            queries.strings, report.texts = report.texts, {}
        if self._inputs and self._inputs.text_models:
            queries.texts = self._inputs.encode_texts(values, queries.strings)
        return queries

    def _report_rows(
        self, queries: Queries, flagged_rows: Indices, flagged_values: Doubles, report: ReadReport
    ) -> None:
        outside_mask = (flagged_values < self._low) | (flagged_values > self._high)
        for index in np.flatnonzero(outside_mask.any(axis=0)).tolist():
            feature, rows = self._features[index], flagged_rows.compress(outside_mask[:, index])
            if feature.kind == "categorical":
                queries.values[rows, index] = math.nan
                queries.observed[rows] -= 1
                if feature.is_monitored:
                    queries.unseen[feature.name] = len(rows)
                    report.add_warning_rows(WarningCode.UNSEEN_CATEGORY, feature.name, rows)
            else:
                queries.out_of_range[feature.name] = len(rows)
                report.add_warning_rows(WarningCode.OUT_OF_RANGE, feature.name, rows)
        if len(rows := flagged_rows[queries.observed[flagged_rows] == 0]):
            report.add_warning_rows(WarningCode.NOTHING_OBSERVED, None, rows)
