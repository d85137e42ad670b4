"""Detection of rows that belong to one subject, when no `group` is declared."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.samples import Samples
from gapfield.core.validation.related_rows.counters import find_counter_runs
from gapfield.core.validation.related_rows.duplicates import hash_rows
from gapfield.core.validation.related_rows.keys import MIN_COVERAGE, MIN_Z_SCORE, find_key
from gapfield.core.validation.related_rows.near_duplicates import find_near_duplicates
from gapfield.core.validation.related_rows.statistics import (
    MIN_SUBJECTS,
    RankedColumns,
    compute_agreement,
    compute_feature_agreement,
    compute_oversized_mask,
    compute_repeated_fraction,
    compute_residuals,
    encode_labels,
    factorize_ids,
    factorize_rows,
    select_high_cardinality_features,
)

MIN_SAMPLED_ROWS = 4_000
SUFFICIENT_AGREEMENT = 0.3
"""An id column that explains this fraction of the label's variance ends the search."""
MIN_ID_AGREEMENT = 0.1
MIN_FEATURE_AGREEMENT = 0.2
MAX_ROWS_PER_ID = 100


class Subjects(NamedTuple):
    groups: Ints
    key: tuple[str, ...] = ()
    """The columns that are constant within a subject. Empty for near-duplicates and counters."""


def find_subjects(
    samples: Samples, names: Sequence[str], id_columns: Sequence[Subjects] = ()
) -> Subjects | None:
    """Return the first of `id_columns`, unless another grouping explains the labels much better.

    Without `id_columns`, return a grouping derived from the features, if its labels agree.
    """
    best = next(iter(id_columns), None)
    labeled_indices = np.flatnonzero(samples.labeled_mask)
    if len(labeled_indices) < 2 * MIN_SUBJECTS or np.count_nonzero(samples.class_counts) < 2:
        return best
    # A sample of k * sqrt(n) rows contains at least k^2 / 2 same-subject pairs.
    sample_size = max(MIN_SAMPLED_ROWS, int(25 * len(labeled_indices) ** 0.5))
    indices = np.random.default_rng(0).permutation(labeled_indices)[:sample_size]
    sample = samples.take(indices)
    columns = RankedColumns.from_samples(sample, select_high_cardinality_features(sample))
    residuals = compute_residuals(columns, encode_labels(sample.labels))

    def score_subjects(subjects: Subjects) -> float:
        mean, z_score, _ = compute_agreement(subjects.groups[indices], residuals)
        return mean * compute_repeated_fraction(subjects.groups) if z_score > MIN_Z_SCORE / 2 else 0

    for id_column in id_columns[1:]:
        if best and score_subjects(id_column) > 2 * score_subjects(best):
            best = id_column
    if best and score_subjects(best) > SUFFICIENT_AGREEMENT:
        return best
    candidates = _find_candidates(
        samples, names, columns, residuals, len(indices) / len(labeled_indices)
    )
    # A key is exact and can be reported, so near-duplicates must score clearly higher.
    detected = max(
        candidates,
        key=lambda candidate: score_subjects(candidate) * (1.1 if candidate.key else 1),
        default=None,
    )
    if detected is None and (runs := find_counter_runs(samples, columns)) is not None:
        detected = Subjects(runs) if score_subjects(Subjects(runs)) > 0 else None
    if not best or (detected and score_subjects(detected) > 2 * score_subjects(best)):
        return detected
    return best


def _find_candidates(
    samples: Samples,
    names: Sequence[str],
    columns: RankedColumns,
    residuals: Doubles,
    sampled_fraction: float,
) -> list[Subjects]:
    """Return the grouping by a key and the grouping by near-duplicates, where they exist."""
    key = _find_categorical_id(columns, residuals, sampled_fraction)
    if key is None:
        key = find_key(columns, residuals, sampled_fraction)
        if key is not None and _is_plain_category(key, columns):
            key = None
    candidates = []
    if key is not None:
        feature_indices = columns.feature_indices[key]
        values = samples.values[:, feature_indices]
        groups = factorize_ids(hash_rows(list(values.T)))
        groups = factorize_ids(
            groups, compute_oversized_mask(groups) | np.isnan(values).all(axis=1)
        )
        if compute_repeated_fraction(groups) > MIN_COVERAGE:
            candidates.append(Subjects(groups, tuple(names[index] for index in feature_indices)))
            if len(key) == 1 and not np.isnan(values).any():
                return candidates
    # A missing or changed cell separates a row from its key, but not from its near-duplicates.
    if (clusters := find_near_duplicates(samples, columns.feature_indices)) is not None:
        candidates.append(Subjects(factorize_ids(clusters)))
    return candidates


def _find_categorical_id(
    columns: RankedColumns, residuals: Doubles, sampled_fraction: float
) -> Indices | None:
    """Return a column with few rows per value, which agree in both label and features.

    A patient code qualifies. An airport does not: it is a category that recurs in new queries.
    """
    best_score, key = MIN_ID_AGREEMENT, None
    for index in np.flatnonzero(columns.high_cardinality_mask).tolist():
        codes = columns.codes[index]
        mean, z_score, coverage = compute_agreement(codes, residuals)
        score = mean * min(1, coverage / sampled_fraction)
        if (
            z_score > MIN_Z_SCORE
            and score > best_score
            and np.count_nonzero(codes >= 0) / columns.distinct_counts[index] < MAX_ROWS_PER_ID
            and _compute_agreement_excluding(codes, columns, index) > MIN_FEATURE_AGREEMENT
        ):
            best_score, key = score, np.array([index])
    return key


def _compute_agreement_excluding(groups: Ints, columns: RankedColumns, column_index: int) -> float:
    indices = np.flatnonzero(columns.distinct_counts > 1)
    return compute_feature_agreement(groups, columns, indices[indices != column_index])


def _is_plain_category(key: Indices, columns: RankedColumns) -> bool:
    """Whether `key` only encodes a category, as a shop number or an airport's latitude does."""
    groups = factorize_rows(columns.codes[key])
    for codes in columns.codes[columns.high_cardinality_mask]:
        pair_count = len(np.unique(factorize_rows(np.stack([codes, groups]))))
        if pair_count < 1.2 * (codes.max() + 1) < 3 * groups.max():
            return True
    return bool(columns.consecutive_mask[key[0]] and len(key) == 1) and (
        _compute_agreement_excluding(groups, columns, key[0]) < MIN_FEATURE_AGREEMENT / 2
    )
