"""Tables of counts, in which a row's weight is the number of equal rows that it stands for.

The size of the weights cannot distinguish them from survey weights, but the rows can. In a sample,
rows with equal features have equal labels at least as often as by chance. A table of counts has
rows that differ only in their label, and no equal rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.samples import UNLABELED
from gapfield.core.table.dataset import Dataset, hash_rows
from gapfield.core.table.encoders.base import EncodedFeature
from gapfield.core.table.schema import Schema

MAX_ROWS, MAX_CELLS = 100_000, 2_000_000
"""Larger totals are scaled down, and weights keep the exact ratios."""
MIN_MIXED_SHARE = 0.2
"""Of the total weight, in rows whose features also occur with another label."""
MAX_P_VALUE = 0.01
MAX_DUPLICATE_RATIO = 0.05
"""Of equal rows to those that chance would give. Merged spellings can make a few rows equal."""


def _compute_repeats(
    columns: Sequence[Doubles], labels: Ints, metadata: Mapping[str, Doubles]
) -> Indices | None:
    """Return how often to repeat each row, or `None` unless the weights are counts."""
    weights = metadata.get("weight")
    if weights is None or (weights % 1).any() or weights.max(initial=0) <= 1:
        return None
    roles = [metadata[role] for role in ("group", "time") if role in metadata]
    mask = (weights > 0) & (labels != UNLABELED)
    hashes = hash_rows([*columns, *roles], np.zeros_like(labels))
    weights = weights / weights.max()
    if not mask.any() or not _is_aggregated(hashes[mask], labels[mask], weights[mask]):
        return None
    max_rows = min(MAX_ROWS, MAX_CELLS // len(columns))
    max_repeats = np.ceil(weights * (max_rows / weights.sum()))
    repeats: Indices = np.minimum(metadata["weight"], max_repeats).astype(np.int64)
    return repeats


def _is_aggregated(hashes: NDArray[np.uint64], labels: Ints, weights: Doubles) -> bool:
    _, cells = np.unique(hashes, return_inverse=True)
    class_count = int(labels.max()) + 1
    pairs = np.unique(cells * class_count + labels)
    label_counts = np.bincount(pairs // class_count)
    mixed_mask = label_counts[cells] > 1
    if weights[mixed_mask].sum() < MIN_MIXED_SHARE * weights.sum():
        return False
    conflict_count, duplicate_count = len(pairs) - len(label_counts), len(labels) - len(pairs)
    chance = 1 / len(np.unique(labels))
    if duplicate_count > MAX_DUPLICATE_RATIO * chance * conflict_count:
        return False
    # A complete cross-tabulation needs no test, which a small one could not pass.
    return bool(mixed_mask.all() or (1 - chance) ** conflict_count < MAX_P_VALUE)


def expand_counts(dataset: Dataset) -> Dataset:
    """Return the rows that `dataset` counts, or `dataset` itself if it is no table of counts."""
    repeats = _compute_repeats(list(dataset.values.T), dataset.labels, dataset.metadata)
    if repeats is None:
        return dataset
    indices = np.repeat(np.arange(len(dataset)), repeats)
    metadata = {role: values[indices] for role, values in dataset.metadata.items()}
    metadata["weight"] /= repeats[indices]
    return replace(
        dataset,
        values=dataset.values[indices],
        labels=dataset.labels[indices],
        keys=[dataset.keys[index] for index in indices.tolist()] if dataset.keys else (),
        metadata=metadata,
    )


def summarize_counted_features(dataset: Dataset, counted: Dataset) -> Schema:
    """Return the schema in which a category is rare only if few rows of `counted` have it."""
    # Rows with a count of 0 are included, so that every category keeps its code.
    values = np.vstack([counted.values, dataset.values[dataset.metadata["weight"] == 0]])
    features = [
        EncodedFeature(feature, column).summarize().feature if feature.category_names else feature
        for feature, column in zip(dataset.schema.features, values.T.copy(), strict=True)
    ]
    return dataset.schema.model_copy(update={"features": tuple(features)})
