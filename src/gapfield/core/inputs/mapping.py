"""From a table's features, with one slot each, to the inputs of a method.

A number or a category is its own input. A datetime's slot holds days, from which its inputs are
computed. A text's slot holds its rank among the typical texts of its column. That lets typical
records and likely values treat a text as any number, while a query uses its exact inputs.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Indices, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.inputs.datetimes import INTERVAL, DateInputs, fill_date_inputs, plan_date_inputs
from gapfield.core.inputs.text.model import EncodedTexts, Folds, TextModel
from gapfield.core.samples import FeatureSpace, Lineage, Samples
from gapfield.core.table.schema import Schema
from gapfield.core.validation.significance import has_informative_missingness

QUERY_RANK_OFFSET = 1e-3
"""Added to a query's rank, so that it differs from that of every typical record."""


class TextColumn(NamedTuple):
    """The encoding of one text feature, with a row for each record."""

    hashes: Doubles
    inputs: Doubles
    rarities: Doubles


TextColumns = Mapping[int, TextColumn]
"""By the index of the feature."""


def concatenate_texts(batches: Sequence[TextColumns]) -> TextColumns:
    return {
        index: TextColumn(
            *map(np.concatenate, zip(*(texts[index] for texts in batches), strict=True))
        )
        for index in batches[0]
    }


def take_texts(texts: TextColumns, rows: Indices | Bools) -> TextColumns:
    return {
        index: TextColumn(*(array[rows] for array in column)) for index, column in texts.items()
    }


@dataclass(frozen=True)
class InputMapping:
    plain_indices: Indices
    """The features that are their own inputs."""
    dates: DateInputs
    text_models: Mapping[int, TextModel]
    used_text_indices: Indices
    """The texts that give inputs. A column of noise gives none, and so changes nothing."""
    pinned_texts: Mapping[int, tuple[float, Doubles]] = field(default_factory=dict)
    """The slot and the exact inputs of each text of the query that is being explained."""

    @classmethod
    def fit(
        cls, schema: Schema, samples: Samples, strings: Mapping[float, str], screen_dates: bool
    ) -> tuple[Self, Samples, TextColumns]:
        """Return the mapping, the samples with ranks in place of hashes, and their texts.

        `screen_dates` is for a method whose distance weighs all inputs alike, noise included.
        """
        text_indices, plain_indices = schema.find_features("text"), _find_plain_features(schema)
        screening_labels = samples.labels if screen_dates else None
        dates = plan_date_inputs(samples.values, schema.find_features("datetime"), screening_labels)
        if not text_indices:
            return cls(plain_indices, dates, {}, np.empty(0, np.int64)), samples, {}
        folds, values = Folds.from_samples(samples), samples.values.copy()
        models, columns, used_indices = {}, {}, []
        for index in text_indices:
            rows, texts = _look_up_texts(values[:, index], strings)
            models[index], encoded = TextModel.fit(texts, samples.take(rows), folds.take(rows))
            columns[index] = _store_texts(models[index], encoded, rows, values[:, index])
            missing_mask = np.isnan(values[samples.labeled_mask, index])
            labels = samples.labels[samples.labeled_mask]
            if models[index].is_informative or has_informative_missingness(missing_mask, labels):
                used_indices.append(index)
        if not (used_indices or len(plain_indices) or len(dates.operations)):
            used_indices = text_indices
        mapping = cls(plain_indices, dates, models, np.array(used_indices, np.int64))
        return mapping, replace(samples, values=values), columns

    def encode_texts(self, values: Doubles, strings: Mapping[float, str]) -> TextColumns:
        """Score the texts whose hashes are in `values`, and replace those by ranks in place."""
        columns = {}
        for index, model in self.text_models.items():
            rows, texts = _look_up_texts(values[:, index], strings)
            columns[index] = _store_texts(model, model.encode_texts(texts), rows, values[:, index])
        return columns

    def pin_query(self, query: Doubles, texts: TextColumns, row: int) -> tuple[Self, Doubles]:
        """Return a mapping that has the exact inputs of one query, however its slots are mixed."""
        query = query.copy()
        query[[*texts]] += QUERY_RANK_OFFSET
        pinned = {index: (query[index], column.inputs[row]) for index, column in texts.items()}
        return replace(self, pinned_texts=pinned), query

    @cached_property
    def is_identity(self) -> bool:
        return not (self.text_models or len(self.dates.operations))

    @cached_property
    def parents(self) -> Indices:
        """2 x inputs: the features that each input derives from."""
        counts = [self.text_models[index].input_count for index in self.used_text_indices.tolist()]
        others = np.concatenate([np.repeat(self.used_text_indices, counts), self.plain_indices])
        return np.hstack([self.dates.parents, [others, others]])

    def map_space(self, space: FeatureSpace) -> FeatureSpace:
        if space.ordered_indices:
            counts = space.category_counts.copy()
            counts[[*space.ordered_indices]] = 0
            space = replace(space, category_counts=counts, ordered_indices=())
        if self.is_identity:
            return space
        columns = space.lineage.columns if space.lineage else np.arange(space.feature_count)
        category_counts = space.category_counts[self.parents[0]]
        return FeatureSpace(category_counts, space.class_count, Lineage(self.parents, columns))

    def map_values(self, values: Doubles, texts: TextColumns | None = None) -> Doubles:
        """Return rows x inputs. Without `texts`, a rank stands for its typical text."""
        if self.is_identity:
            return values
        inputs = np.empty((len(values), self.parents.shape[1]))
        fill_date_inputs(np.ascontiguousarray(values), self.dates, inputs)
        start = len(self.dates.operations)
        for index in self.used_text_indices.tolist():
            ranks = values[:, index, None]
            block = texts[index].inputs if texts else self._look_up_ranks(index, ranks)
            inputs[:, start : start + block.shape[1]] = block + 0 * ranks  # NaN where masked
            start += block.shape[1]
        inputs[:, start:] = values.take(self.plain_indices, axis=1)
        return inputs

    def _look_up_ranks(self, index: int, ranks: Doubles) -> Doubles:
        typical_inputs = self.text_models[index].typical_inputs
        rows = np.nan_to_num(ranks[:, 0]).round().astype(np.int64)
        inputs: Doubles = typical_inputs.take(rows, axis=0, mode="clip")
        if index in self.pinned_texts:
            rank, exact_inputs = self.pinned_texts[index]
            return np.where(ranks == rank, exact_inputs, inputs)
        return inputs

    def iter_leak_candidates(
        self, values: Doubles, texts: TextColumns
    ) -> Iterator[tuple[list[int], Doubles]]:
        """Yield the features and values of the inputs that a check of single columns misses."""
        for later, earlier in self.dates.parents.T[self.dates.operations == INTERVAL].tolist():
            yield [later, earlier], values[:, later] - values[:, earlier]
        for index, model in self.text_models.items():
            scores = texts[index].inputs[:, : model.score_count]
            top_classes = (scores @ model.projection.T).argmax(axis=1) + 0 * scores[:, 0]
            yield [index], scores[:, 0] if model.score_count == 1 else top_classes

    @property
    def arrays(self) -> Arrays:
        arrays = {f"dates.{name}": array for name, array in self.dates._asdict().items()}
        for index, model in self.text_models.items():
            arrays |= {f"text.{index}.{name}": array for name, array in model.arrays.items()}
        return {} if self.is_identity else arrays | {"text.used": self.used_text_indices}

    @classmethod
    def from_arrays(cls, schema: Schema, arrays: Arrays) -> Self:
        plain_indices, feature_count = _find_plain_features(schema), len(schema.features)
        if len(plain_indices) == feature_count:
            return cls.from_space(schema.space)
        operations = validate_array(
            arrays, "dates.operations", np.int64, (None,), bounds=(0, INTERVAL)
        )
        count, bounds = len(operations), (0, feature_count - 1)
        dates = DateInputs(
            operations,
            validate_array(arrays, "dates.parents", np.int64, (2, count), bounds=bounds),
            validate_array(arrays, "dates.bounds", np.float64, (count, 2)),
        )
        models = {
            index: TextModel.from_arrays(arrays, f"text.{index}.", len(schema.classes))
            for index in schema.find_features("text")
        }
        used_indices = validate_array(arrays, "text.used", np.int64, (None,))
        date_indices = set(dates.parents.ravel().tolist())
        if not set(used_indices) <= set(models) or date_indices != {
            *schema.find_features("datetime")
        }:
            raise DamagedModelError("The model's text and date arrays do not match its features.")
        return cls(plain_indices, dates, models, used_indices)

    @classmethod
    def from_space(cls, space: FeatureSpace) -> Self:
        """Return the identity."""
        no_indices = np.empty(0, np.int64)
        dates = DateInputs(no_indices, np.empty((2, 0), np.int64), np.empty((0, 2)))
        return cls(np.arange(space.feature_count), dates, {}, no_indices)


def _find_plain_features(schema: Schema) -> Indices:
    return np.array(schema.find_features("numeric", "categorical"), np.int64)


def _look_up_texts(hashes: Doubles, strings: Mapping[float, str]) -> tuple[Indices, list[str]]:
    rows = np.flatnonzero(hashes == hashes)
    return rows, [*map(strings.__getitem__, hashes[rows].tolist())]


def _store_texts(
    model: TextModel, encoded: EncodedTexts, rows: Indices, slots: Doubles
) -> TextColumn:
    """Scatter the encoding of `rows` over all rows, and write their ranks to `slots`."""
    inputs = np.full((len(slots), model.input_count), np.nan)
    column = TextColumn(slots.copy(), inputs, slots.copy())
    column.inputs[rows], column.rarities[rows] = encoded
    slots[rows] = model.find_typical_ranks(encoded.inputs)
    return column
