"""A fitted classifier, with the parts that all methods share: prior, sets and subject effects."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, validate_array
from gapfield.core.density import Density
from gapfield.core.errors import DamagedModelError
from gapfield.core.inputs.mapping import InputMapping, TextColumns
from gapfield.core.methods import METHODS, auto
from gapfield.core.methods.protocol import Classifier, MethodOptions, Parameters, RowClassifier
from gapfield.core.model.prototypes import Prototypes
from gapfield.core.model.sources import SourceRows
from gapfield.core.model.subject_effects import SubjectEffects, drop_id_categories, mask_ids
from gapfield.core.progress import ProgressCallback, ignore_progress
from gapfield.core.samples import UNLABELED, FeatureSpace, Samples
from gapfield.core.table.names import format_value, format_values
from gapfield.core.threads import map_rows
from gapfield.core.validation.cross_validation import HeldOutPredictions, add_prior_fallback
from gapfield.core.validation.prediction_sets import PredictionSets
from gapfield.core.validation.related_rows.subjects import find_subjects


@dataclass(frozen=True)
class Predictor:
    method: str
    space: FeatureSpace
    inputs: InputMapping
    classifier: Classifier
    class_shares: Doubles
    prediction_sets: PredictionSets
    prototypes: Prototypes
    density: Density
    sources: SourceRows | None
    """The training row of each source of a `RowClassifier`."""
    subject_effects: SubjectEffects | None = None

    @classmethod
    def from_arrays(
        cls,
        method: str,
        space: FeatureSpace,
        parameters: Parameters,
        arrays: Arrays,
        inputs: InputMapping | None = None,
    ) -> Self:
        if method not in METHODS:
            raise DamagedModelError(
                f"The model's method is unknown: expected one of {format_values(METHODS)}, "
                f"got {format_value(method)}."
            )
        inputs = inputs or InputMapping.from_space(space)
        effects = SubjectEffects.from_arrays(space, arrays)
        masked_space = space if effects is None else drop_id_categories(space, effects.id_index)
        classifier = METHODS[method].restore(inputs.map_space(masked_space), parameters, arrays)
        shares = validate_array(
            arrays, "class_shares", np.float64, (space.class_count,), bounds=(0, 1)
        )
        prototypes, sources = Prototypes.from_arrays(space, arrays), None
        if isinstance(classifier, RowClassifier):
            sources = SourceRows.from_arrays(space, arrays, len(classifier.source_row_indices))
        sets = PredictionSets.restore(space, arrays)
        density = Density.from_arrays(space, arrays, prototypes.marginals, inputs.dates.parents)
        return cls(
            method, space, inputs, classifier, shares, sets, prototypes, density, sources, effects
        )

    @property
    def arrays(self) -> Arrays:
        return {
            **self.inputs.arrays,
            **self.classifier.arrays,
            **self.prediction_sets.arrays,
            **(self.subject_effects.arrays if self.subject_effects else {}),
            "class_shares": self.class_shares,
            **self.prototypes.arrays,
            **self.density.arrays,
            **(self.sources.arrays if self.sources else {}),
        }

    @cached_property
    def prior(self) -> Doubles:
        """The memberships of a query with no observed feature."""
        return _get_prior(self.classifier, self.class_shares)

    def predict_memberships(self, queries: Doubles, texts: TextColumns | None = None) -> Doubles:
        """Predict in parallel. A query may have no observed feature."""
        inputs = self.inputs.map_values(self._mask_ids(queries), texts)
        predict = add_prior_fallback(self.classifier.predict_memberships, self.prior)
        if len(inputs) == 1:
            memberships = predict(inputs)
        else:
            memberships = map_rows(predict, inputs, self.classifier.seconds_per_query)
        if self.subject_effects is None:
            return memberships
        return self.subject_effects.adjust_memberships(
            queries, memberships, self.prior, self.class_shares
        )

    def pin_query(self, values: Doubles, texts: TextColumns, row: int) -> tuple[Self, Doubles]:
        """Return one query, and a predictor that needs no `texts` for it or for its variants."""
        if not texts:
            return self, values[row]
        inputs, query = self.inputs.pin_query(values[row], texts, row)
        return replace(self, inputs=inputs), query

    def compute_pulls(self, query: Doubles) -> Doubles:
        """Return each source's share of the pull on one query. Requires `sources`."""
        (inputs,) = self.inputs.map_values(self._mask_ids(query[None]))
        return cast(RowClassifier, self.classifier).compute_pulls(inputs)

    def predict_sets(self, queries: Doubles, memberships: Doubles, coverage: float) -> Bools:
        """Return a mask of queries x classes: the prediction set of each query."""
        observed_counts = np.count_nonzero(~np.isnan(self._mask_ids(queries)), axis=1)
        return self.prediction_sets.compute_plausible_mask(observed_counts, memberships, coverage)

    def _mask_ids(self, queries: Doubles) -> Doubles:
        return mask_ids(queries, self.subject_effects.id_index) if self.subject_effects else queries


class PredictorFit(NamedTuple):
    predictor: Predictor
    held_out: HeldOutPredictions
    """The out-of-fold predictions. With groups, they are predictions for new subjects."""
    importance: Doubles | None


def fit_predictor(
    samples: Samples,
    method: str,
    options: MethodOptions,
    progress: ProgressCallback = ignore_progress,
    inputs: InputMapping | None = None,
    texts: TextColumns | None = None,
) -> PredictorFit:
    inputs = inputs or InputMapping.from_space(samples.space)
    masked_samples, id_index = samples, samples.id_feature_index
    if id_index is not None:
        masked_samples = replace(
            samples,
            values=mask_ids(samples.values, id_index),
            space=drop_id_categories(samples.space, id_index),
            id_feature_index=None,
        )
    input_samples = replace(
        masked_samples,
        values=inputs.map_values(masked_samples.values, texts),
        space=inputs.map_space(masked_samples.space),
    )
    fit = METHODS[method].fit(input_samples, options, progress)
    sources = None
    if isinstance(fit.classifier, RowClassifier):
        rows = masked_samples.take(fit.classifier.source_row_indices)
        sources = SourceRows(rows.values, rows.labels)
    prior = _get_prior(fit.classifier, samples.class_prior)
    prototypes = Prototypes.fit(masked_samples)
    density_samples = replace(masked_samples, space=samples.space)
    predictor = Predictor(
        method,
        samples.space,
        inputs,
        fit.classifier,
        samples.class_prior,
        PredictionSets.calibrate(fit.held_out, samples, prior),
        prototypes,
        Density.fit(density_samples, prototypes.marginals, inputs.dates.parents),
        sources,
    )
    importance = fit.importance
    if id_index is not None:
        effects, gain = SubjectEffects.fit(samples, id_index, fit.held_out, prior)
        predictor = replace(predictor, subject_effects=effects)
        if importance is not None:
            importance = np.where(np.arange(len(importance)) == id_index, gain, importance)
    return PredictorFit(predictor, fit.held_out, importance)


def _get_prior(classifier: Classifier, class_shares: Doubles) -> Doubles:
    """Return the classifier's own prior, which a balanced one has, or else the class shares."""
    return getattr(classifier, "prior", class_shares)


def warm_up_kernels() -> None:
    """Compile or load every kernel, by running each method on a small table."""
    indices = np.arange(60)
    values = np.column_stack([np.sin(indices), np.where(indices % 5, indices % 3, np.nan)])
    labels = np.where(indices > 0, indices % 2, UNLABELED).astype(np.int32)
    samples = Samples(values, labels, FeatureSpace(np.array([0, 3], np.int32), 2))
    find_subjects(samples, ["number", "category"])
    auto.warm_up(samples)
    for name, method in METHODS.items():
        predictor = fit_predictor(samples.take(indices[:12]), name, method.options()).predictor
        predictor.predict_memberships(values)
        if predictor.sources:
            predictor.compute_pulls(values[0])
