"""Condenses the kernel density's rows into prototypes, so that a model holds no training row.

A prototype is the mean of neighboring rows of at least `MIN_SUBJECTS` subjects. It takes their
total charge, as in the charge redistribution of the EFC paper.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Ints, Singles
from gapfield.core.kernels.compiler import kernel
from gapfield.core.methods.auto.kernel_density import (
    KernelDensity,
    Sources,
    compute_class_starts,
    tile_sources,
)
from gapfield.core.table.disclosure import MIN_SUBJECTS


@kernel
def partition_rows(columns: Singles, subjects: Indices, seeds: Indices) -> Indices:
    """Return each row's part. `columns` is columns x rows, with at least `MIN_SUBJECTS` subjects.

    Each seed without a part takes its nearest free rows, until they span `MIN_SUBJECTS` subjects.
    The rows that are left over join the part of their nearest row.
    """
    row_count = len(subjects)
    parts, distances = np.full(row_count, -1), np.empty(row_count, np.float32)
    members, part_count = np.empty(row_count, np.int64), 0
    for seed in seeds:
        if parts[seed] >= 0:
            continue
        for row in range(row_count):
            distances[row] = 0
        for column in range(len(columns)):
            for row in range(row_count):
                distances[row] += abs(columns[column, row] - columns[column, seed])
        member_count = subject_count = nearest = 0
        while subject_count < MIN_SUBJECTS and nearest >= 0:
            nearest, min_distance = -1, np.float32(np.inf)
            for row in range(row_count):
                if distances[row] < min_distance and parts[row] < 0:
                    nearest, min_distance = row, distances[row]
            if nearest >= 0:
                is_new = True
                for i in range(member_count):
                    is_new &= subjects[members[i]] != subjects[nearest]
                members[member_count], parts[nearest] = nearest, part_count
                member_count, subject_count = member_count + 1, subject_count + is_new
        if subject_count == MIN_SUBJECTS:
            part_count += 1
            continue
        part, min_distance = 0, np.float32(np.inf)
        for row in range(row_count):
            if distances[row] < min_distance and parts[row] < part_count:
                part, min_distance = parts[row], distances[row]
        for i in range(member_count):
            parts[members[i]] = part
    return parts


def group_neighbors(points: Doubles, subjects: Indices) -> Indices:
    """Return each row's part. Outliers are the first seeds, as they have the fewest neighbors."""
    seeds = np.argsort(-np.abs(points - points.mean(axis=0)).sum(axis=1), kind="stable")
    return partition_rows(points.T.astype(np.float32, "C"), subjects, seeds)


def select_neighbors(points: Doubles, subjects: Indices, own_mask: Bools) -> Indices:
    """Return a row of each of `MIN_SUBJECTS` subjects: those in `own_mask`, then the nearest."""
    distances = np.abs(points - points[own_mask].mean(axis=0)).sum(axis=1)
    order = np.argsort(np.where(own_mask, -1, distances), kind="stable")
    first_indices = np.sort(np.unique(subjects[order], return_index=True)[1])[:MIN_SUBJECTS]
    return order[first_indices]


def condense_density(
    density: KernelDensity, rows: Sources, subjects: Indices, numeric_mask: Bools
) -> KernelDensity:
    """Replace `rows`, to which `density` was fitted, by prototypes under its learned distance."""
    rows = rows._replace(charges=density.charges[density.masses > 0].astype(np.float64))
    parts = _condense_classes(rows, subjects, density.weights, numeric_mask)
    prototypes = Sources(*map(np.concatenate, zip(*parts, strict=True)))
    return tile_sources(prototypes, density.weights, density.offsets, density.betas)


def _condense_classes(
    rows: Sources, subjects: Indices, weights: Singles, numeric_mask: Bools
) -> Iterator[Sources]:
    for label, (start, end) in enumerate(pairwise(compute_class_starts(rows.labels, len(weights)))):
        if start == end:
            continue
        if len(np.unique(subjects[start:end])) >= MIN_SUBJECTS:
            parts = group_neighbors(rows.positions[start:end] * weights[label], subjects[start:end])
            members, member_parts = start + np.argsort(parts, kind="stable"), np.sort(parts)
        else:  # the class borrows rows for the position, but not their charge
            own_mask = rows.labels == label
            members = select_neighbors(rows.positions * weights[label], subjects, own_mask)
            parts, member_parts = np.zeros(end - start, int), np.zeros(len(members), int)
        moments = _compute_moments(rows, members, member_parts, subjects[members])
        labels: Ints = np.full(parts.max() + 1, label, np.int32)
        masses = np.bincount(parts, rows.masses[start:end]).astype(np.float64)
        charges = np.log(np.bincount(parts, np.exp(rows.charges[start:end])))
        yield Sources(labels, moments[0], moments[1] * numeric_mask, masses, charges)


def _compute_moments(
    rows: Sources, members: Indices, parts: Indices, subjects: Indices
) -> tuple[Doubles, Doubles]:
    """Return the mean and variance of each sorted part. All its subjects have equal weight."""
    _, pairs, counts = np.unique(parts << 32 | subjects, return_inverse=True, return_counts=True)
    shares = (1 / counts[pairs] / np.bincount(parts, 1 / counts[pairs])[parts])[:, None]
    starts, positions = np.flatnonzero(np.diff(parts, prepend=-1)), rows.positions[members]
    means = np.add.reduceat(shares * positions, starts)
    squares = (positions - means[parts]) ** 2 + rows.variances[members]
    return means, np.add.reduceat(shares * squares, starts)
