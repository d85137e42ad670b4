"""Simulated missingness, for evaluating a classifier on incomplete data."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.random import Generator

from gapfield.core.arrays import Bools, Doubles, Ints
from gapfield.core.samples import UNLABELED, FeatureSpace, Samples

Mechanism = Literal["mcar", "mar", "mnar1", "mnar2"]
"""What a cell's masking probability depends on: nothing, another feature, its value, or either."""

PROBABILITY_CENTERS = (0.0, 1.0, 2.0)
PROBABILITY_WIDTH = 0.35


def mask_cells(
    values: Doubles,
    level: float | Doubles,
    rng: Generator,
    space: FeatureSpace | None = None,
    mechanism: Mechanism = "mcar",
) -> Doubles:
    """Keep one column in each row, and set the fraction `level` of the others to NaN.

    With a `space`, the features of one column are masked together.
    """
    if space is None or space.lineage is None:
        return np.where(_draw_mask(values, level, rng, mechanism), np.nan, values)
    column_values = values[:, np.unique(space.parent_columns[0], return_index=True)[1]]
    mask = space.expand_mask(_draw_mask(column_values, level, rng, mechanism))
    return np.where(mask, np.nan, values)


def _draw_mask(
    values: Doubles, level: float | Doubles, rng: Generator, mechanism: Mechanism
) -> Bools:
    row_count, feature_count = values.shape
    if mechanism == "mcar" or not row_count:
        mask = rng.random(values.shape) < level
        mask[np.arange(row_count), rng.integers(feature_count, size=row_count)] = False
        return mask
    z_scores = _compute_z_scores(values)
    if mechanism == "mnar1":
        kept_indices = rng.integers(0, feature_count, (row_count,))
    else:
        # The control feature is never masked. It is random, and not constant if possible.
        control_index = np.argmax(np.ptp(z_scores, axis=0).astype(bool) + rng.random(feature_count))
        kept_indices = np.full(row_count, control_index)
        self_dependent_mask = rng.random(values.shape) < (0.5 if mechanism == "mnar2" else 0.0)
        z_scores = np.where(self_dependent_mask, z_scores, z_scores[:, [control_index]])

    offsets = np.abs(z_scores) - rng.choice(PROBABILITY_CENTERS, feature_count)
    log_probabilities = -((offsets / PROBABILITY_WIDTH) ** 2) / 2
    # Gumbel top-k: weighted sampling without replacement.
    priorities = log_probabilities + rng.gumbel(size=values.shape)
    priorities[np.arange(row_count), kept_indices] = -np.inf
    mask = np.zeros(values.shape, bool)
    masked_count = round(float(level) * row_count * (feature_count - 1))
    mask.flat[np.argsort(-priorities, axis=None)[:masked_count]] = True
    return mask


def _compute_z_scores(values: Doubles) -> Doubles:
    """Standardize each column. An undefined z-score is 0."""
    cells = np.ma.masked_invalid(values)
    cells = cells / np.abs(cells).max(axis=0)  # Squares of 1e300 would overflow.
    z_scores: Doubles = ((cells - cells.mean(axis=0)) / cells.std(axis=0)).filled(0.0)
    return z_scores


class Scenario(IntEnum):
    """The four scenarios of the EFC paper: which parts of an experiment are masked."""

    QUERIES = 1
    TRAINING = 2
    BOTH_AND_LABELS = 3
    BOTH = 4


@dataclass(frozen=True)
class Deficiency:
    """Which data are masked, and by which mechanism."""

    scenario: Scenario = Scenario.QUERIES
    mechanism: Mechanism = "mcar"

    def mask_fold(
        self, training: Samples, queries: Doubles, level: float, rng: Generator
    ) -> tuple[Samples, Doubles]:
        """Return both, masked at `level`. An unmasked training set keeps its identity."""
        if level == 0:
            return training, queries
        if self.scenario is Scenario.QUERIES:
            return training, mask_cells(queries, level, rng, training.space, self.mechanism)
        # Masked as one table, so that both parts have the same masking probabilities.
        table = np.vstack([training.values, queries])
        table = mask_cells(table, level, rng, training.space, self.mechanism)
        training = replace(training, values=table[: len(training)])
        if self.scenario is Scenario.BOTH_AND_LABELS:
            # Labels are masked at the overall rate of cells, of which each row keeps one.
            fraction = level * (1 - 1 / training.space.column_count)
            training = replace(training, labels=_mask_labels(training.labels, fraction, rng))
        return training, queries if self.scenario is Scenario.TRAINING else table[len(training) :]


def _mask_labels(labels: Ints, fraction: float, rng: Generator) -> Ints:
    """Keep one random label of each class, and mask `fraction` of the others."""
    mask = rng.random(len(labels)) < fraction
    order = rng.permutation(len(labels))
    _, first_indices = np.unique(labels[order], return_index=True)
    mask[order[first_indices]] = False
    return np.where(mask, np.int32(UNLABELED), labels)
