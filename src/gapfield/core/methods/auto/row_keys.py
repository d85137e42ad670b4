"""Random numbers that depend on a row's content, and not on its index.

Adding or removing a row then leaves the others' folds, masks and training order as they were, so
a refit differs by what that row teaches, and not by a new seed.
"""

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Doubles, Indices, Singles
from gapfield.core.samples import Samples

Keys = NDArray[np.uint64]

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MAX_BATCH_CELLS = 500_000
RUN_LENGTH = 32
"""Removing a row shifts only the runs of this many samples that contain it."""


def _mix_bits(keys: Keys) -> Keys:
    """The finalizer of SplitMix64."""
    keys = (keys ^ keys >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(keys ^ keys >> 31, np.uint64)


def compute_row_keys(samples: Samples) -> Keys:
    """Hash each row's cells, its label, and the number of its earlier duplicates."""
    salts = _mix_bits(np.arange(1, samples.space.feature_count + 1, dtype=np.uint64))
    batches = np.array_split(samples.values, 1 + samples.values.size // MAX_BATCH_CELLS)
    words = (np.where(np.isnan(batch), np.inf, batch).view(np.uint64) for batch in batches)
    keys: Keys = np.concatenate([_mix_bits(batch ^ salts).sum(axis=1) for batch in words])
    keys = _mix_bits(keys + samples.labels.astype(np.uint64))
    order = np.argsort(keys, kind="stable")
    keys[order] += compute_ranks(keys[order]).astype(np.uint64)
    return _mix_bits(keys)


def compute_ranks(sorted_values: NDArray[np.integer]) -> Indices:
    """Return the number of earlier equal values."""
    return np.arange(len(sorted_values)) - np.searchsorted(sorted_values, sorted_values)


def compute_subject_keys(keys: Keys, subjects: NDArray[np.integer]) -> Keys:
    """Return the key of each row's subject."""
    minima = np.full(subjects.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(minima, subjects, keys)
    return _mix_bits(minima[subjects])


def draw_uniform(keys: Keys, seed: int) -> Doubles:
    """Return a number in [0, 1) for each key."""
    bits = _mix_bits(keys + np.uint64((seed + 1) * GOLDEN_GAMMA % 2**64)) >> 11
    return np.asarray(bits.view(np.int64) * 2.0**-53, np.float64)


def round_row_count(row_count: int) -> int:
    """Round to a geometric grid, so that an array size derived from it seldom changes."""
    return int(2 ** (round(4 * np.log2(row_count)) / 4))


def sample_indices(keys: Keys, weights: Singles, sample_size: int, seed: int) -> Indices:
    """Return shuffled row indices, with evenly spread repeats. `weights` have a mean of 1."""
    rates = weights.astype(np.float64) * sample_size / round_row_count(len(keys))
    counts = np.ceil(rates).astype(np.int64)
    indices = np.arange(len(keys)).repeat(counts)
    repeats = np.arange(len(indices)) - (np.cumsum(counts) - counts).repeat(counts)
    offsets = draw_uniform(keys.repeat(counts) + repeats.view(np.uint64), seed)
    positions = (repeats + offsets) / rates.repeat(counts)
    mask = positions < 1
    packed = np.sort((positions[mask] * 2**30).astype(np.int64) << 32 | indices[mask])
    run_positions = np.arange(0, sample_size, RUN_LENGTH) * 2**30 // sample_size
    runs = np.searchsorted(packed, run_positions << 32)[:, None] + np.arange(RUN_LENGTH)
    sample: Indices = packed.take(runs.ravel()[:sample_size], mode="wrap") & 0xFFFFFFFF
    return sample
