"""Prediction sets: the classes that cannot be excluded at a given coverage.

A class is in the set if its membership reaches a quantile of the memberships of its held-out rows
(class-conditional conformal prediction, Vovk 2012), among queries with a similar number of observed
features. Incomplete queries of one bin differ in which features they have, so their threshold is
shrunk toward that of the least favorable pattern.

Thresholds are computed as log likelihood ratios: logit(membership) - logit(prior).
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Indices, Ints, validate_array
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.validation.cross_validation import HeldOutPredictions

COVERAGES_PER_MILLE = np.array([*range(0, 700, 50), *range(700, 1000, 10), 995, 998, 999, 1000])
COVERAGES = COVERAGES_PER_MILLE / 1000
"""The coverages with stored thresholds. Any other coverage is rounded up."""
Z_SCORES = np.array([NormalDist().inv_cdf(value) for value in COVERAGES.clip(0.5, 1 - 1e-12)])
WORST_LOG_RATIOS = -(Z_SCORES**2) / 2
"""A normal log likelihood ratio has mean d^2 / 2 and standard deviation d, where d depends on the
pattern. Its quantile d^2 / 2 - z d has this minimum, at d = z."""
MAX_BINS = 8
MIN_QUERIES_PER_BIN = 60
MIN_CLASS_ROWS = 10
"""A class with fewer held-out rows uses the pooled quantile of all classes."""
POOLED_PSEUDOCOUNT = 10
"""The weight, in rows, of the pooled distribution in each class's distribution."""
MARGIN_STANDARD_ERRORS = 1.0
"""Lowers the quantiles of complete queries, which have no other margin."""
QUANTILE_WEIGHT = 0.5
"""The weight of a bin's quantile, where it exceeds `WORST_LOG_RATIOS`."""
DISCRETENESS_MARGIN = 0.25
"""In log odds per z-score, for one feature. Few features give few distinct memberships, so a
threshold that is slightly too high can exclude a large part of a class."""
MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class PredictionSets:
    bins: Ints
    """Maps a query's number of observed features to its bin."""
    thresholds: Doubles
    """Coverages x bins x classes: the minimum plausible membership."""

    @classmethod
    def calibrate(cls, held_out: HeldOutPredictions, samples: Samples, prior: Doubles) -> Self:
        feature_count = samples.space.feature_count
        complete_count = feature_count - (samples.id_feature_index is not None)
        query_counts = np.bincount(held_out.observed_counts, minlength=feature_count + 1)
        bins = _assign_bins(query_counts, complete_count)
        labels, rows = held_out.labels, held_out.row_indices
        subjects = rows if samples.groups is None else samples.groups[rows]
        prior_logits = _compute_logits(prior)
        ratios = _compute_logits(held_out.memberships[np.arange(len(labels)), labels])
        ratios -= prior_logits[labels]
        order = np.argsort(ratios, kind="stable")
        sorted_bins = bins[held_out.observed_counts[order]]
        # Bin 0 holds the empty queries, which exclude no class.
        log_ratios = np.full((len(COVERAGES), bins[-1] + 1, len(prior)), -np.inf)
        for bin_index in np.unique(sorted_bins[sorted_bins > 0]):
            indices = order.compress(sorted_bins == bin_index)
            is_complete = np.argmax(bins == bin_index) == complete_count
            quantiles, estimated_mask = _compute_class_quantiles(
                ratios[indices],
                labels[indices],
                held_out.weights[indices],
                subjects[indices],
                len(prior),
                MARGIN_STANDARD_ERRORS if is_complete else 0,
            )
            shrunk = _shrink_quantiles(quantiles, held_out.observed_counts[indices])
            log_ratios[:, bin_index] = np.where(estimated_mask & is_complete, quantiles, shrunk)
        thresholds = np.exp(-np.logaddexp(0, -log_ratios - prior_logits))
        # Slightly below the quantile, so that rounding cannot exclude an equal membership.
        return cls(bins, (thresholds * (1 - 1e-9) - MIN_PROBABILITY).clip(0))

    @classmethod
    def restore(cls, space: FeatureSpace, arrays: Arrays) -> Self:
        shape = (len(COVERAGES), None, space.class_count)
        thresholds = validate_array(arrays, "sets.thresholds", np.float64, shape)
        bounds = (0, thresholds.shape[1] - 1)
        bins = validate_array(
            arrays, "sets.bins", np.int32, (space.feature_count + 1,), bounds=bounds
        )
        return cls(bins, thresholds)

    @property
    def arrays(self) -> Arrays:
        return {"sets.bins": self.bins, "sets.thresholds": self.thresholds}

    def compute_plausible_mask(
        self, observed_counts: Indices, memberships: Doubles, coverage: float
    ) -> Bools:
        """Return queries x classes. The most likely class is always plausible."""
        coverage_index = np.searchsorted(COVERAGES, coverage)
        thresholds = self.thresholds[coverage_index][self.bins[observed_counts]]
        mask: Bools = memberships >= np.minimum(thresholds, memberships.max(axis=1)[:, None])
        return mask


def _compute_logits(probabilities: Doubles) -> Doubles:
    clipped = probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    logits: Doubles = np.log(clipped) - np.log1p(-clipped)
    return logits


def _assign_bins(query_counts: Indices, complete_count: int) -> Ints:
    """Merge adjacent observed-feature counts into bins that are large enough to calibrate.

    Empty queries have bin 0, and complete queries have a bin of their own if they are frequent.
    """
    remaining_count = int(query_counts[1:].sum())
    min_size = max(MIN_QUERIES_PER_BIN, remaining_count // MAX_BINS)
    bins = np.zeros(len(query_counts), np.int32)
    bin_index, size = 1, 0
    for observed_count, query_count in enumerate(query_counts[1:], start=1):
        is_complete = observed_count == complete_count and size and query_count >= min_size
        if is_complete or (size >= min_size and remaining_count >= min_size):
            bin_index, size = bin_index + 1, 0
        bins[observed_count] = bin_index
        size += query_count
        remaining_count -= query_count
    return bins


def _shrink_quantiles(quantiles: Doubles, observed_counts: Ints) -> Doubles:
    """Lower coverages x classes, so that they hold for each pattern of a bin.

    They stay well below 0, because without its key feature a query leaves a class near its prior.
    """
    worst = WORST_LOG_RATIOS[:, None]
    shrunk = np.minimum(
        quantiles, worst + QUANTILE_WEIGHT * (quantiles.clip(max=worst / 2) - worst)
    )
    margins: Doubles = DISCRETENESS_MARGIN * Z_SCORES[:, None] * np.mean(1 / observed_counts)
    return np.where(COVERAGES[:, None] > 0.5, shrunk - margins, quantiles)


def _compute_class_quantiles(
    ratios: Doubles,
    labels: Ints,
    weights: Doubles,
    subjects: Ints | Indices,
    class_count: int,
    standard_errors: float,
) -> tuple[Doubles, Bools]:
    """Return coverages x classes, and the classes that have enough rows for their own quantiles.

    `ratios` are the sorted log likelihood ratios of the true classes.
    """
    error_rates, pooled = 1 - COVERAGES, weights / weights.sum()

    def compute_quantiles(distribution: Doubles, probabilities: Doubles) -> Doubles:
        return ratios[np.searchsorted(np.cumsum(distribution)[:-1], probabilities)]

    quantiles = np.tile(compute_quantiles(pooled, error_rates)[:, None], class_count)
    estimated_mask = np.zeros(class_count, bool)
    for label in np.flatnonzero(np.bincount(labels) >= MIN_CLASS_ROWS):
        class_mask = labels == label
        if (subject_count := _count_distinct(subjects.compress(class_mask))) >= MIN_CLASS_ROWS:
            sample_size = subject_count + POOLED_PSEUDOCOUNT
            class_weights = subject_count * class_mask * pooled / pooled[class_mask].sum()
            distribution = (class_weights + POOLED_PSEUDOCOUNT * pooled) / sample_size
            margin = standard_errors * np.sqrt(error_rates * COVERAGES / sample_size)
            probabilities = np.maximum(error_rates - margin, error_rates / 4)
            quantiles[:, label] = compute_quantiles(distribution, probabilities)
            estimated_mask[label] = True
    # n subjects cannot guarantee a coverage above n / (n + 1).
    quantiles[error_rates * (_count_distinct(subjects) + 1) < 1] = -np.inf
    return quantiles, estimated_mask


def _count_distinct(subjects: Ints | Indices) -> int:
    return int(np.count_nonzero(np.diff(np.sort(subjects), prepend=-1)))
