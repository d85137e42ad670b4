"""Detection of column sets that act as an id, such as an exact age, or a month and a day.

Rows with equal keys have correlated labels, but near matches do not. A real effect of the columns
would also correlate the near matches.
"""

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.kernels.compiler import inlined, kernel
from gapfield.core.validation.related_rows.statistics import (
    MAX_LOW_CARDINALITY,
    RankedColumns,
    compute_agreement,
    compute_oversized_mask,
    factorize_rows,
)

MAX_KEY_FEATURES = 8
MAX_START_COLUMNS = 12
MAX_CANDIDATES = 6
MIN_AGREEMENT = 0.025
"""The minimum fraction of the label's variance that the subjects must explain."""
STRONG_AGREEMENT = 0.15
MIN_Z_SCORE = 6.0
"""High, because the best of many column sets is tested."""
MIN_COVERAGE = 0.3
"""The minimum fraction of rows whose key also occurs in another row."""
MAX_SIZE_VARIATION = 1.3
MAX_NEAR_AGREEMENT = 0.35
"""The maximum agreement of near matches, relative to that of equal rows."""
MAX_PERIOD_NEAR_AGREEMENT = 0.6
"""Groups of equal size are probably periods, such as days, which resemble their neighbors."""


def find_key(columns: RankedColumns, residuals: Doubles, sampled_fraction: float) -> Indices | None:
    """Return the columns that act as an id. The rows are `sampled_fraction` of the table."""
    distinct_counts = columns.distinct_counts
    repeat_counts = (columns.codes >= 0).sum(axis=1) - distinct_counts
    usable_mask = ~columns.high_cardinality_mask & (distinct_counts > 1) & (repeat_counts >= 10)
    indices = np.flatnonzero(usable_mask)
    codes = np.ascontiguousarray(columns.codes[indices])
    start_indices = np.argsort(-distinct_counts[indices], kind="stable")[:MAX_START_COLUMNS]
    min_total = MIN_AGREEMENT / 2 * len(residuals) * sampled_fraction
    results = {_grow_key(codes, residuals, index) for index in start_indices.tolist()}
    candidates = [
        (total, z_score, bitset)
        for total, z_score, bitset in sorted(results, reverse=True)
        if total > min_total and z_score > MIN_Z_SCORE - 1
    ]
    # Real interactions score high with large groups, and must not displace keys with small groups.
    half = MAX_CANDIDATES // 2
    candidates[half:] = sorted(candidates[half:], key=lambda candidate: candidate[1])
    for *_, bitset in candidates[:MAX_CANDIDATES]:
        key = _prune_key(indices[(bitset >> np.arange(len(indices))) & 1 == 1], columns, residuals)
        if len(key) and _is_subject_key(key, columns, residuals, sampled_fraction):
            return _coarsen_key(key, columns, residuals, sampled_fraction)
    return None


def _coarsen_key(
    key: Indices, columns: RankedColumns, residuals: Doubles, sampled_fraction: float
) -> Indices:
    """Drop each column that is redundant, or that subdivides a larger subject."""
    for column_index in key[np.argsort(columns.distinct_counts[key], kind="stable")]:
        if len(key) > 1:
            subkey = key[key != column_index]
            fine, coarse = (
                compute_agreement(factorize_rows(columns.codes[indices]), residuals).mean
                for indices in (key, subkey)
            )
            near, z_score = _compute_near_agreement(key, column_index, columns, residuals)
            is_redundant = coarse > 0.95 * fine or (near > fine / 6 and z_score > 2.5)
            if is_redundant and _is_subject_key(subkey, columns, residuals, sampled_fraction):
                key = subkey
    return key


def _prune_key(key: Indices, columns: RankedColumns, residuals: Doubles) -> Indices:
    """Drop each column whose near matches also agree, because it does not separate subjects."""
    while len(key):
        agreements = [_compute_near_agreement(key, index, columns, residuals)[0] for index in key]
        groups = factorize_rows(columns.codes[key])
        sizes = np.bincount(groups + 1, minlength=2)[1:]
        is_periodic = sizes.std() < 0.3 * sizes.mean() and sizes.mean() > 10
        max_ratio = MAX_PERIOD_NEAR_AGREEMENT if is_periodic else MAX_NEAR_AGREEMENT
        if max(agreements) <= max_ratio * compute_agreement(groups, residuals).mean:
            break
        key = np.delete(key, np.argmax(agreements))
    return key


def _compute_near_agreement(
    key: Indices, column_index: int, columns: RankedColumns, residuals: Doubles
) -> tuple[float, float]:
    """Return the agreement and z-score of rows adjacent in one column and equal in the others."""
    codes = columns.codes[[*key[key != column_index], column_index]]
    groups = factorize_rows(codes)
    row_indices = np.flatnonzero(groups >= 0)
    groups, residuals = groups[row_indices], residuals.take(row_indices, axis=0)
    group_indices = np.flatnonzero(counts := np.bincount(groups))
    sizes, representatives = counts[group_indices], np.empty(len(counts), np.int64)
    representatives[groups] = row_indices
    sums = [np.bincount(groups, component)[group_indices] for component in residuals.T]
    means = np.column_stack(sums) / sizes[:, None]
    max_step = max(1, columns.distinct_counts[column_index] // 50)
    steps = np.diff(codes.take(representatives[group_indices], axis=1))
    near_mask = columns.categorical_mask[column_index] | (steps[-1] <= max_step)
    weights = (~steps[:-1].any(axis=0) & near_mask) * 2 / (1 / sizes[1:] + 1 / sizes[:-1])
    products = weights * (means[1:] * means[:-1]).sum(axis=1)
    # Shrunk toward 0: a few near matches among many rows do not indicate a smooth effect.
    mean = products.sum() / (weights.sum() + len(row_indices) / 20 + 1)
    return float(mean), float(products.sum() / (np.linalg.norm(products) + 1e-9))


def _is_subject_key(
    key: Indices, columns: RankedColumns, residuals: Doubles, sampled_fraction: float
) -> bool:
    codes = columns.codes[key]
    groups = factorize_rows(codes)
    groups[compute_oversized_mask(groups)] = -1
    sizes = np.bincount(groups + 1)[1:]
    agreement, z_score, coverage = compute_agreement(groups, residuals)
    coverage = min(1, coverage / sampled_fraction, float(np.mean(groups >= 0)))
    if coverage < MIN_COVERAGE or agreement * coverage < MIN_AGREEMENT:
        return False
    if z_score < (MIN_Z_SCORE if agreement > STRONG_AGREEMENT else 1.5 * MIN_Z_SCORE):
        return False
    # In most tables, some of the many large column sets select a few related rows.
    if len(key) > 2 and coverage < 0.75 and z_score < 2 * MIN_Z_SCORE:
        return False
    # Subjects tend to have similar row counts, whereas a feature has frequent and rare values.
    repeated_sizes = sizes[sizes > 1]
    is_uniform = repeated_sizes.std() <= MAX_SIZE_VARIATION * repeated_sizes.mean()
    is_very_strong = agreement > 2 * STRONG_AGREEMENT
    if len(repeated_sizes) < columns.min_subjects or not (is_uniform or is_very_strong):
        return False
    if (columns.distinct_counts[key] <= MAX_LOW_CARDINALITY).all():
        # A few categories may interact arbitrarily. Subjects repeat a combination beyond chance.
        distributions = [np.bincount(column + 1) / len(column) for column in codes]
        expected_pair_count = len(groups) ** 2 * np.prod([p @ p for p in distributions])
        return bool(sizes @ (sizes - 1) > 1.5 * expected_pair_count)
    return True


@kernel
def _grow_key(codes: Ints, residuals: Doubles, start_index: int) -> tuple[float, float, int]:
    """From one column, greedily add the column that maximizes the agreement of equal rows.

    Return the lower bound of the total agreement, its z-score, and the columns as a bitset.
    `rows` holds the rows in groups of two or more, and `offsets` delimits the groups.
    """
    rows, offsets = np.arange(codes.shape[1]), np.array([0, codes.shape[1]])
    counts = np.zeros(codes.max() + 1, np.int64)
    sums = np.zeros((len(counts), residuals.shape[1]))
    squares = np.zeros(len(counts))
    best = _sum_agreement(codes[start_index], residuals, rows, offsets, counts, sums, squares)
    next_index, bitset = start_index, 0
    for _ in range(MAX_KEY_FEATURES):
        bitset |= 1 << next_index
        rows, offsets = _refine_groups(codes[next_index], rows, offsets, counts)
        next_index, next_best = -1, (-np.inf, 0.0)
        for index in range(len(codes)):
            if not bitset >> index & 1:
                score = _sum_agreement(
                    codes[index], residuals, rows, offsets, counts, sums, squares
                )
                if score[0] > next_best[0]:
                    next_index, next_best = index, score
        if next_best[0] <= best[0] + 0.02 * abs(best[0]):
            break
        best = next_best
    return best[0], best[1], bitset


@inlined
def _sum_agreement(
    codes: Ints,
    residuals: Doubles,
    rows: Indices,
    offsets: Indices,
    counts: Indices,
    sums: Doubles,
    squares: Doubles,
) -> tuple[float, float]:
    """Split by `codes`; return the total agreement minus two standard errors, and its z-score."""
    total = variance = 0.0
    for group in range(len(offsets) - 1):
        for index in range(offsets[group], offsets[group + 1]):
            row = rows[index]
            code = codes[row]
            if code >= 0:
                counts[code] += 1
                for component in range(residuals.shape[1]):
                    sums[code, component] += residuals[row, component]
                    squares[code] += residuals[row, component] ** 2
        for index in range(offsets[group], offsets[group + 1]):
            code = codes[rows[index]]
            if code >= 0 and counts[code] > 0:
                size, products = counts[code], -squares[code]
                for component in range(residuals.shape[1]):
                    products += sums[code, component] ** 2
                    sums[code, component] = 0
                if size > 1:
                    total += products / (size - 1)
                    variance += 2 * squares[code] ** 2 / (size * (size - 1))
                counts[code], squares[code] = 0, 0
    return total - 2 * variance**0.5, total / (variance**0.5 + 1e-9)


@inlined
def _refine_groups(
    codes: Ints, rows: Indices, offsets: Indices, counts: Indices
) -> tuple[Indices, Indices]:
    """Split each group by `codes`, and drop the singletons."""
    new_rows, new_offsets = np.empty_like(rows), np.zeros(len(rows) + 1, np.int64)
    write_indices = np.empty_like(counts)
    group_count = 0
    for group in range(len(offsets) - 1):
        members = rows[offsets[group] : offsets[group + 1]]
        for row in members:
            if codes[row] >= 0:
                counts[codes[row]] += 1
                write_indices[codes[row]] = -1
        for row in members:
            code = codes[row]
            if code >= 0:
                if counts[code] > 1:
                    write_indices[code] = new_offsets[group_count]
                    new_offsets[group_count + 1] = new_offsets[group_count] + counts[code]
                    group_count += 1
                counts[code] = 0
                if write_indices[code] >= 0:
                    new_rows[write_indices[code]] = row
                    write_indices[code] += 1
    return new_rows[: new_offsets[group_count]], new_offsets[: group_count + 1]
