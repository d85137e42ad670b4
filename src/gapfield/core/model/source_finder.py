"""Finds the training rows that pull hardest on a query, for an explanation's `sources`."""

from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Doubles
from gapfield.core.json_model import Label, Record
from gapfield.core.model.card import ModelCard
from gapfield.core.model.predictor import Predictor
from gapfield.core.model.sources import SourceRows
from gapfield.core.samples import UNLABELED
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.schema import Schema

MAX_SOURCES = 5
MAX_CELLS = 4_000_000
"""A larger table is searched in its first rows, which are a random sample."""
CELLS_PER_TEXT = 200
MISMATCH_DISTANCE = 2.0
"""For another category or a missing cell: the mean squared difference of two random scores."""
MIN_DISTANCE = 0.01
FALLOFF = 2
MIN_IMPORTANCE_SHARE = 0.05


class SourceRow(NamedTuple):
    pull: float
    record: Record
    label: Label | None


class SourceFinder:
    """Searches the method's own sources or, if it has none, the training table `dataset`."""

    def __init__(
        self, card: ModelCard, schema: Schema, predictor: Predictor, dataset: Dataset | None
    ) -> None:
        self._marginals = predictor.prototypes.marginals
        self._texts = {} if dataset is None else dataset.texts
        self._schema = schema if dataset is None else dataset.schema
        if dataset is None:
            assert predictor.sources is not None
            self._rows = predictor.sources
            return
        row_count = (
            MAX_CELLS // (len(schema.features) + CELLS_PER_TEXT * len(schema.find_features("text")))
            + 1
        )
        self._rows = SourceRows(dataset.values[:row_count], dataset.labels[:row_count])
        values = self._rows.values.copy()
        predictor.inputs.encode_texts(values, dataset.texts)
        self._scores = self._marginals.compute_scores(values)
        importance = {feature.name: max(feature.importance or 0, 0) for feature in card.features}
        weights = np.array([importance[feature.name] for feature in schema.features])
        weights += MIN_IMPORTANCE_SHARE * weights.mean() + 1e-9
        # An id is no measure of similarity.
        self._weights = weights * [feature.is_monitored for feature in schema.features]

    def find_sources(self, predictor: Predictor, query: Doubles) -> list[SourceRow]:
        """Return the rows with the largest shares of the pull, in descending order."""
        pulls = predictor.compute_pulls(query) if predictor.sources else self._compute_pulls(query)
        count = min(MAX_SOURCES, len(pulls))
        candidates = np.flatnonzero((pulls >= np.partition(pulls, -count)[-count]) & (pulls > 0))
        indices = candidates[np.argsort(-pulls[candidates], kind="stable")[:count]]
        return [self._decode_row(index, float(pulls[index])) for index in indices.tolist()]

    def _compute_pulls(self, query: Doubles) -> Doubles:
        """An inverse power of the distance over the query's observed features, by importance."""
        marginals = self._marginals
        scores = marginals.compute_scores(query[None])[0]
        mask = ~np.isnan(scores) & (self._weights > 0)
        squares = (self._scores[:, mask] - scores[mask]) ** 2
        mismatch_mask = np.isnan(squares) | (marginals.categorical_mask[mask] & (squares > 0))
        squares[mismatch_mask] = MISMATCH_DISTANCE
        distances = squares @ (self._weights[mask] / (self._weights[mask].sum() or 1))
        pulls: Doubles = (distances + MIN_DISTANCE) ** -FALLOFF
        return pulls / float(pulls.sum())

    def _decode_row(self, index: int, pull: float) -> SourceRow:
        cells = zip(self._schema.features, self._rows.values[index].tolist(), strict=True)
        record: Record = {
            feature.name: self._texts.get(value)
            if feature.kind == "text"
            else feature.decode(value)
            for feature, value in cells
            if feature.kind != "text" or self._texts  # A method's own sources have no texts.
        }
        code = self._rows.labels[index]
        return SourceRow(pull, record, None if code == UNLABELED else self._schema.classes[code])
