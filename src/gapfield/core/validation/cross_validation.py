"""Cross-validation, shared by the model card, the command and the benchmarks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.kernels.query_batch import list_nonempty_rows
from gapfield.core.progress import ProgressCallback, ignore_progress
from gapfield.core.samples import Samples
from gapfield.core.validation.missingness import Deficiency
from gapfield.core.validation.splits import Split, create_splits, draw_stratified_sample

CARD_LEVELS = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)

PredictFunction = Callable[[Doubles], Doubles]
"""Maps queries, including empty ones, to memberships."""
FitFunction = Callable[[Samples], PredictFunction]


def add_prior_fallback(predict: PredictFunction, prior: Doubles) -> PredictFunction:
    """Wrap `predict` so that a query with no observed feature gets `prior`."""

    def predict_or_use_prior(queries: Doubles) -> Doubles:
        indices = np.empty(len(queries), np.int64)
        count = list_nonempty_rows(np.ascontiguousarray(queries), indices)
        if 0 < count == len(queries):
            return predict(queries)
        memberships = np.tile(prior, (len(queries), 1))
        if count:
            memberships[indices[:count]] = predict(queries.take(indices[:count], axis=0))
        return memberships

    return predict_or_use_prior


@dataclass(frozen=True)
class HeldOutPredictions:
    """Out-of-fold predictions, one per query. A row is queried at least once at each level."""

    memberships: Doubles
    labels: Ints
    levels: Doubles
    """The deficiency level at which each query was masked."""
    observed_counts: Ints
    """The number of observed features of each query, after masking."""
    weights: Doubles
    row_indices: Indices
    """The index in the samples of each query's row."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class ValidationPlan:
    """An experiment's settings. Equal plans give equal folds and equal masks."""

    levels: tuple[float, ...] = CARD_LEVELS
    deficiency: Deficiency = field(default_factory=Deficiency)
    fold_count: int = 3
    min_queries: int = 400
    """A smaller table's rows are queried repeatedly, with different masks."""
    max_queries: int = 2_000
    """A larger table holds out only this many rows, and so needs fewer folds."""
    max_rows: int = 100_000
    """A larger training set is subsampled."""
    seed: int = 0

    def create_splits(self, samples: Samples) -> list[Split]:
        rng = np.random.default_rng(self.seed)
        return create_splits(samples, self.fold_count, rng, self.max_queries)


@dataclass(frozen=True)
class Trial:
    """One fold at one deficiency level."""

    training: Samples
    training_indices: Indices
    level: float
    queries: Doubles
    labels: Ints
    weights: Doubles
    row_indices: Indices
    """The index in the samples of each query's row."""

    def to_predictions(self, memberships: Doubles) -> HeldOutPredictions:
        """Combine the queries with their predicted `memberships`."""
        observed_counts = self.training.space.count_observed(self.queries)
        levels = np.full(len(observed_counts), self.level)
        return HeldOutPredictions(
            memberships, self.labels, levels, observed_counts, self.weights, self.row_indices
        )


def cross_validate(
    samples: Samples,
    fit: FitFunction,
    plan: ValidationPlan | None = None,
    progress: ProgressCallback = ignore_progress,
) -> HeldOutPredictions:
    """Return the out-of-fold predictions of `fit`. Requires at least two labeled rows."""
    plan = plan or ValidationPlan()
    trial_count = len(plan.create_splits(samples)) * len(plan.levels)
    parts, training = [], None
    for trial in generate_trials(samples, plan):
        if trial.training is not training:
            predict, training = fit(trial.training), trial.training
        parts.append(trial.to_predictions(predict(trial.queries)))
        progress(len(parts) / trial_count)
    return HeldOutPredictions.concatenate(parts)


def generate_trials(samples: Samples, plan: ValidationPlan) -> Iterator[Trial]:
    """Yield each fold at each level."""
    splits = plan.create_splits(samples)
    repeat_count = max(1, round(plan.min_queries / sum(len(split.test) for split in splits)))
    rng = np.random.default_rng([plan.seed, 1])
    for train, test in splits:
        train = train[draw_stratified_sample(samples.labels[train], plan.max_rows, rng)]
        test = np.tile(test, repeat_count)
        training_set, test_set = samples.take(train), samples.take(test)
        for level in plan.levels:
            masked, queries = plan.deficiency.mask_fold(training_set, test_set.values, level, rng)
            yield Trial(masked, train, level, queries, test_set.labels, test_set.row_weights, test)
