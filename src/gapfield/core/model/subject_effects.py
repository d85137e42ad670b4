"""A random intercept for each subject that has training rows.

The classifier never receives the id, so a new subject gets its unadjusted memberships. For a known
subject, they are multiplied by the ratio of the subject's class shares, shrunk towards the
table's, to the table's class shares.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from gapfield.core.arrays import Arrays, Doubles, Indices, Ints, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.validation.cross_validation import HeldOutPredictions

MAX_CLASSES = 6
"""Only a subject's most frequent classes are stored, so the size is linear in the id count."""
PRIOR_WEIGHTS = 2.0 ** np.arange(-5, 13)
"""Candidate weights, in rows, of the table's class shares."""
POWERS = (1.0, 0.75, 0.5, 0.25)
"""Candidate exponents of the memberships, because the features may be redundant with the id."""
MAX_TUNING_CELLS = 100_000
MIN_TUNING_ROWS = 500
EPSILON = 1e-12


def mask_ids(values: Doubles, id_index: int) -> Doubles:
    masked_values = values.copy()
    masked_values[..., id_index] = np.nan
    return masked_values


def drop_id_categories(space: FeatureSpace, id_index: int) -> FeatureSpace:
    """Make the id a numeric feature, which keeps its index and is always missing."""
    category_counts = space.category_counts.copy()
    category_counts[id_index] = 0
    return replace(space, category_counts=category_counts)


@dataclass(frozen=True)
class SubjectEffects:
    id_index: int
    classes: Ints
    """Subjects x at most `MAX_CLASSES`: each subject's most frequent classes."""
    counts: Doubles
    """The total weight of the subject's rows in each of `classes`."""
    prior_weight: float
    power: float

    @classmethod
    def fit(
        cls, samples: Samples, id_index: int, held_out: HeldOutPredictions, prior: Doubles
    ) -> tuple[Self, float]:
        """Return the effects, and the reduction in held-out log loss that they achieve."""
        ids, class_count = samples.values[:, id_index], samples.space.class_count
        known_mask = samples.labeled_mask & ~np.isnan(ids)
        classes, counts = _count_top_classes(
            ids[known_mask].astype(np.int64),
            samples.labels[known_mask],
            samples.row_weights[known_mask],
            (samples.space.category_counts[id_index], min(MAX_CLASSES, class_count)),
        )
        neutral = cls(id_index, classes, counts, PRIOR_WEIGHTS[-1], 1.0)

        # Each held-out row is predicted from the other rows of its subject.
        tuning_mask = (held_out.levels == held_out.levels.min()) & known_mask[held_out.row_indices]
        max_rows = max(MAX_TUNING_CELLS // class_count, MIN_TUNING_ROWS)
        tuning_indices = np.flatnonzero(tuning_mask)[:max_rows]
        if not len(tuning_indices):
            return neutral, 0.0
        row_indices, memberships = (
            held_out.row_indices[tuning_indices],
            held_out.memberships[tuning_indices],
        )
        label_indices = np.arange(len(row_indices)), samples.labels[row_indices]
        weights, shares = samples.row_weights[row_indices], samples.class_prior
        other_counts = neutral._get_class_counts(ids[row_indices].astype(np.int64), class_count)
        other_counts[label_indices] = np.maximum(other_counts[label_indices] - weights, 0)

        def compute_loss(effects: SubjectEffects) -> float:
            posterior = effects._compute_posterior(memberships, other_counts, prior, shares)
            return -float(np.average(np.log(posterior[label_indices] + EPSILON), weights=weights))

        candidates = [
            replace(neutral, prior_weight=prior_weight, power=power)
            for prior_weight, power in product(PRIOR_WEIGHTS, POWERS)
        ]
        best = min(candidates, key=compute_loss)
        known_share = float(known_mask.sum() / samples.labeled_mask.sum())
        return best, (compute_loss(neutral) - compute_loss(best)) * known_share

    @classmethod
    def from_arrays(cls, space: FeatureSpace, arrays: Arrays) -> Self | None:
        if "subjects.feature" not in arrays:
            return None
        index_range = (0, space.feature_count - 1)
        id_index = int(
            validate_array(arrays, "subjects.feature", np.int32, (1,), bounds=index_range)[0]
        )
        shape, code_range = (space.category_counts[id_index], None), (0, space.class_count - 1)
        classes = validate_array(arrays, "subjects.classes", np.int32, shape, bounds=code_range)
        if not classes.size:
            raise DamagedModelError("The array 'subjects.classes' is empty.")
        counts = validate_array(
            arrays, "subjects.counts", np.float64, classes.shape, bounds=(0, 1e15)
        )
        weight = validate_array(arrays, "subjects.prior_rows", np.float64, (1,), bounds=(1e-6, 1e6))
        power = validate_array(arrays, "subjects.power", np.float64, (1,), bounds=(0, 1))
        return cls(id_index, classes, counts, float(weight[0]), float(power[0]))

    @property
    def arrays(self) -> Arrays:
        return {
            "subjects.feature": np.array([self.id_index], np.int32),
            "subjects.classes": self.classes,
            "subjects.counts": self.counts,
            "subjects.prior_rows": np.array([self.prior_weight]),
            "subjects.power": np.array([self.power]),
        }

    def adjust_memberships(
        self, queries: Doubles, memberships: Doubles, prior: Doubles, class_shares: Doubles
    ) -> Doubles:
        """Update, in place, the memberships of the queries that have a known subject."""
        ids = queries[:, self.id_index]
        indices = np.flatnonzero((ids >= 0) & (ids < len(self.classes)))
        if len(indices):
            counts = self._get_class_counts(ids[indices].astype(np.int64), len(class_shares))
            memberships[indices] = self._compute_posterior(
                memberships[indices], counts, prior, class_shares
            )
        return memberships

    def _get_class_counts(self, ids: Indices, class_count: int) -> Doubles:
        flat_indices = np.arange(len(ids))[:, None] * class_count + self.classes[ids]
        counts = np.bincount(flat_indices.ravel(), self.counts[ids].ravel(), len(ids) * class_count)
        return counts.reshape(-1, class_count).astype(np.float64)

    def _compute_posterior(
        self, memberships: Doubles, counts: Doubles, prior: Doubles, class_shares: Doubles
    ) -> Doubles:
        tempered = memberships**self.power * prior ** (1 - self.power)
        posterior = tempered * (self.prior_weight + counts / (class_shares + EPSILON))
        posterior /= posterior.sum(axis=1, keepdims=True)
        return np.where(counts.any(axis=1, keepdims=True), posterior, memberships)


def _count_top_classes(
    ids: Indices, labels: Ints, weights: Doubles, shape: tuple[int, int]
) -> tuple[Ints, Doubles]:
    """Return the classes with the largest total weights for each id, and those weights."""
    pairs, pair_indices = np.unique(ids << 32 | labels, return_inverse=True)
    totals = np.bincount(pair_indices, weights)
    order = np.lexsort((-totals, pairs >> 32))
    sorted_ids = pairs[order] >> 32
    ranks = np.arange(len(sorted_ids)) - np.searchsorted(sorted_ids, sorted_ids)
    top_mask = ranks < shape[1]
    classes, counts = np.zeros(shape, np.int32), np.zeros(shape)
    classes[sorted_ids[top_mask], ranks[top_mask]] = pairs[order[top_mask]] & 0xFFFFFFFF
    counts[sorted_ids[top_mask], ranks[top_mask]] = totals[order[top_mask]]
    return classes, counts
