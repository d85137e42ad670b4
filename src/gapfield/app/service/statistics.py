"""One process's counters and per-alias input statistics, which the metrics export."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Bools, Doubles
from gapfield.core.model import drift
from gapfield.core.model.fitted_model import Model, PredictionBatch
from gapfield.core.table.queries import Queries

SeriesKey = tuple[str, ...]
"""A metric name followed by its label values."""
MAX_PENDING_BATCHES = 64


class FeatureSeries(NamedTuple):
    """One metric of one alias, with a value for each feature."""

    metric: str
    alias: str
    features: Sequence[str]
    values: Doubles


@dataclass(frozen=True)
class InputCounts:
    """A summary of query records. The arrays are set only for queries sent to an alias."""

    record_count: int
    histograms: Doubles | None = None
    out_of_range_counts: Doubles | None = None

    @classmethod
    def from_queries(
        cls, model: Model, batches: Sequence[Queries], histograms: Doubles | None = None
    ) -> Self:
        unseen_counts: Counter[str] = Counter()
        out_of_range_counts = np.zeros(len(model.feature_indices))
        for queries in batches:
            if queries.notices:
                unseen_counts.update(queries.unseen)
                for name, count in queries.out_of_range.items():
                    out_of_range_counts[model.feature_indices[name]] += count
        if histograms is None:
            values = np.concatenate([queries.values for queries in batches])
            by_index = {model.feature_indices[name]: count for name, count in unseen_counts.items()}
            histograms = model.baseline.compute_histograms(values, by_index)
        return cls(sum(map(len, batches)), histograms, out_of_range_counts)


@dataclass(frozen=True)
class AliasStatistics:
    """The inputs that an alias received. Immutable, so that other threads can read it."""

    alias: str
    model_id: str
    features: Sequence[str]
    baseline: drift.Baseline
    counts: Doubles
    """Three rows: each feature's count of missing, unseen and out-of-range values."""
    recent_histograms: Doubles

    def iter_series(self, current_model_id: str | None) -> Iterator[FeatureSeries]:
        """Drift is reported only while the alias refers to the model that it was measured for."""
        missing_counts, unseen_counts, out_of_range_counts = self.counts
        categorical_mask = self.baseline.categorical
        yield FeatureSeries("missing_values", self.alias, self.features, missing_counts)
        yield self._select_series("unseen_values", unseen_counts, categorical_mask)
        yield self._select_series("out_of_range_values", out_of_range_counts, ~categorical_mask)
        recent_record_count = self.recent_histograms[0].sum()
        if current_model_id == self.model_id and recent_record_count >= drift.MIN_RECORDS:
            shifts = self.baseline.compute_shifts(self.recent_histograms)
            yield FeatureSeries("feature_drift", self.alias, self.features, shifts)

    def _select_series(self, metric: str, values: Doubles, feature_mask: Bools) -> FeatureSeries:
        names = [*compress(self.features, feature_mask.tolist())]
        return FeatureSeries(metric, self.alias, names, values[feature_mask])


class Statistics:
    """Not thread-safe: use it only on the event loop."""

    def __init__(self) -> None:
        self.counts: defaultdict[SeriesKey, float] = defaultdict(float)
        # Keyed by alias and features, so counts continue when an alias moves to a compatible model.
        self._by_alias: dict[tuple[str, tuple[str, ...], bytes], AliasStatistics] = {}
        self._pending: defaultdict[tuple[str, Model], list[Queries]] = defaultdict(list)

    def add_predictions(self, reference: str, batch: PredictionBatch) -> None:
        """Count a small batch. Its cells are counted later with other batches, which is faster."""
        model = batch.model
        if reference == model.card.id:  # an id label would have unbounded cardinality
            self.counts["records",] += len(batch.memberships)
            return
        pending = self._pending[reference, model]
        pending.append(batch.queries)
        if len(pending) >= MAX_PENDING_BATCHES:
            del self._pending[reference, model]
            self.add_counts(reference, model, InputCounts.from_queries(model, pending))

    def add_counts(self, alias: str, model: Model, inputs: InputCounts) -> None:
        self.counts["records",] += inputs.record_count
        histograms = inputs.histograms
        if histograms is None or inputs.out_of_range_counts is None:
            return
        self.counts["alias_records", alias] += inputs.record_count
        features = tuple(model.feature_indices)
        key = alias, features, model.baseline.categorical.tobytes()
        missing_counts, unseen_counts = histograms.T[[drift.MISSING_BIN, drift.UNSEEN_BIN]]
        counts = np.array([missing_counts, unseen_counts, inputs.out_of_range_counts])
        if previous := self._by_alias.get(key):
            counts += previous.counts
            if previous.model_id == model.card.id:
                histograms = drift.update_recent_histograms(previous.recent_histograms, histograms)
        self._by_alias[key] = AliasStatistics(
            alias, model.card.id, features, model.baseline, counts, histograms
        )

    def flush_pending(self, aliases: Container[str]) -> list[AliasStatistics]:
        """Count the pending batches, discard deleted aliases, and return the remaining ones."""
        while self._pending:
            alias, model = key = next(iter(self._pending))
            self.add_counts(alias, model, InputCounts.from_queries(model, self._pending.pop(key)))
        for deleted_key in [key for key in self._by_alias if key[0] not in aliases]:
            del self._by_alias[deleted_key]
            self.counts.pop(("alias_records", deleted_key[0]), None)
        return list(self._by_alias.values())
