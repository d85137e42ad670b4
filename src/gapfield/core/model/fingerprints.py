"""Recognition of a model's training rows among the records of an evaluation.

A row is identified by its key, or else by its values and time, or else by its values. Exact hashes
confirm a single guessed row, so they stay with the training table. A model without the table has
filters instead, which one in five of all other records pass too: they show overlap only in bulk.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Arrays, Bools, Bytes, Doubles, Ints, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.samples import UNLABELED, Samples
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.disclosure import round_range
from gapfield.core.table.encoders.base import hash_text

Hashes = NDArray[np.uint64]
BLOCK_CELLS = 1 << 20
MIN_Z_SCORE = 4
FALSE_POSITIVE_RATE = 0.2
MIN_FILTERED_ROWS = 10
"""A filter reports no overlap in fewer distinct records."""
PREFIXES = ("fingerprints", "fingerprints.identity")
"""Of the arrays for the rows' values, and for their keys or times."""


class Overlap(NamedTuple):
    mask: Bools
    """Every training row and, unless `is_exact`, a random fifth of the other records."""
    row_count: int
    """The number of training rows, which is an estimate unless `is_exact`."""
    is_exact: bool


@dataclass(frozen=True)
class ExactIndex:
    hashes: Hashes
    """Sorted, one for each distinct row."""
    collision_rate: float
    """The probability that a new row equals a training row, as with a few coarse columns."""

    @classmethod
    def from_hashes(cls, hashes: Hashes, groups: Ints | None) -> Self:
        if groups is not None:  # Duplicates within a subject are not random collisions.
            hashes = hashes[np.unique(hashes + groups.astype(np.uint64), return_index=True)[1]]
        distinct_hashes, counts = np.unique(hashes, return_counts=True)
        # The Good-Turing estimate: the share of rows that equal another row.
        return cls(distinct_hashes, 1 - np.count_nonzero(counts == 1) / len(hashes))

    def match_hashes(self, hashes: Hashes) -> Overlap:
        """Nothing matches if collisions explain the matches."""
        starts, ends = (np.searchsorted(self.hashes, hashes, side) for side in ("left", "right"))
        mask: Bools = ends > starts
        variance = _compute_collision_variance(self.collision_rate, len(hashes), len(self.hashes))
        mask &= bool(mask.mean() > self.collision_rate + MIN_Z_SCORE * math.sqrt(variance))
        return Overlap(mask, int(mask.sum()), True)


@dataclass(frozen=True)
class CoarseFilter:
    """A Bloom filter with one hash function, and about 4.5 bits for each row."""

    bits: Bytes
    collision_rate: float

    @classmethod
    def from_index(cls, index: ExactIndex) -> Self:
        byte_count = math.ceil(len(index.hashes) / -math.log1p(-FALSE_POSITIVE_RATE) / 8)
        flags = np.zeros(8 * byte_count, bool)
        flags[_mix_bits(index.hashes) % np.uint64(len(flags))] = True
        return cls(np.packbits(flags), index.collision_rate)

    def match_hashes(self, hashes: Hashes) -> Overlap:
        """Nothing matches if false positives and collisions explain the matches."""
        flags = np.unpackbits(self.bits).view(bool)
        mask: Bools = flags[_mix_bits(hashes) % np.uint64(len(flags))]
        fill, counts = float(flags.mean()), np.unique(hashes, return_counts=True)[1]
        expected = fill + (1 - fill) * self.collision_rate
        variance = fill * (1 - fill) * float(counts @ counts) / len(hashes) ** 2
        variance += _compute_collision_variance(self.collision_rate, len(hashes), int(flags.sum()))
        excess = mask.mean() - expected
        if len(counts) < MIN_FILTERED_ROWS or excess <= MIN_Z_SCORE * math.sqrt(variance):
            return Overlap(np.zeros_like(mask), 0, False)
        return Overlap(mask, round(len(hashes) * excess / (1 - expected)), False)


@dataclass(frozen=True)
class Fingerprints:
    indexes: Mapping[str, ExactIndex]
    """By prefix. Their hashes of values cover the label too."""
    filters: Mapping[str, CoarseFilter]
    """By prefix. No hash covers the label, which a filter would otherwise reveal."""
    max_time: float = math.inf
    """A round number at or after the time of every training row."""

    @classmethod
    def fit(cls, dataset: Dataset, samples: Samples) -> Self:
        """`samples` are the rows of `dataset` that were fitted, with their subjects."""
        samples = samples.take(samples.labeled_mask)
        hashes = _hash_values(samples.values)
        indexes = {
            PREFIXES[0]: ExactIndex.from_hashes(
                hashes + _hash_labels(samples.labels, samples.values), samples.groups
            )
        }
        filters = {
            PREFIXES[0]: CoarseFilter.from_index(ExactIndex.from_hashes(hashes, samples.groups))
        }
        schema, mask, max_time = dataset.schema, dataset.labels != UNLABELED, math.inf
        if dataset.weights is not None:
            mask &= dataset.weights > 0
        identities = None
        if (times := samples.times) is not None:
            max_time = round_range(float(times.min()), float(times.max()), times, 2)[1]
            identities = _hash_identities(samples.values, None, times)
        if schema.key:
            identities = np.fromiter(map(hash_text, dataset.keys), float)[mask].astype(np.uint64)
        if identities is not None:
            groups = None if schema.key else samples.groups
            indexes[PREFIXES[1]] = index = ExactIndex.from_hashes(identities, groups)
            filters[PREFIXES[1]] = CoarseFilter.from_index(index)
        return cls(indexes, filters, max_time)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        def read_rate(name: str) -> float:
            return float(validate_array(arrays, name, np.float64, (1,), bounds=(0, 1))[0])

        indexes, filters, max_time = {}, {}, math.inf
        for prefix in PREFIXES:
            if arrays.keys() & {f"{prefix}.hashes", f"{prefix}.chance"}:
                hashes = validate_array(arrays, f"{prefix}.hashes", np.uint64, (None,))
                indexes[prefix] = ExactIndex(hashes, read_rate(f"{prefix}.chance"))
            if arrays.keys() & {f"{prefix}.filter", f"{prefix}.filter_chance"}:
                if not len(bits := validate_array(arrays, f"{prefix}.filter", np.uint8, (None,))):
                    raise DamagedModelError(f"The array '{prefix}.filter' is empty.")
                filters[prefix] = CoarseFilter(bits, read_rate(f"{prefix}.filter_chance"))
        if PREFIXES[0] not in {*indexes, *filters}:
            raise DamagedModelError("Required array 'fingerprints.filter' is missing.")
        if "fingerprints.max_time" in arrays:
            max_time = float(validate_array(arrays, "fingerprints.max_time", np.float64, (1,))[0])
        return cls(indexes, filters, max_time)

    @property
    def arrays(self) -> Arrays:
        arrays: dict[str, NDArray[np.generic]] = {}
        for prefix, index in self.indexes.items():
            arrays[f"{prefix}.hashes"] = index.hashes
            arrays[f"{prefix}.chance"] = np.array([index.collision_rate])
        for prefix, coarse_filter in self.filters.items():
            arrays[f"{prefix}.filter"] = coarse_filter.bits
            arrays[f"{prefix}.filter_chance"] = np.array([coarse_filter.collision_rate])
        if self.max_time < math.inf:
            arrays["fingerprints.max_time"] = np.array([self.max_time])
        return arrays

    def drop_indexes(self) -> Self:
        """Keep only the filters. Formats 1 to 3 have none, and contain rows in any case."""
        return replace(self, indexes={}) if self.filters else self

    def find_overlap(
        self, values: Doubles, labels: Ints, keys: Doubles | None, times: Doubles | None
    ) -> Overlap:
        """Find the training rows among the labeled records.

        `keys` are the records' key hashes if the model has a key, and `None` otherwise. A
        record whose key or time is NaN is identified by its values alone.
        """
        remaining_mask = labels != UNLABELED
        if times is not None:
            remaining_mask &= ~(times > self.max_time)
        tables: dict[str, ExactIndex | CoarseFilter] = {**self.filters, **self.indexes}
        mask, row_count = np.zeros(len(labels), bool), 0
        column = times if keys is None else keys
        if PREFIXES[1] in tables and column is not None:
            identified_mask = remaining_mask & ~np.isnan(column)
            if identified_mask.any():
                hashes = _hash_identities(values, keys, times)[identified_mask]
                mask[identified_mask], row_count, _ = tables[PREFIXES[1]].match_hashes(hashes)
            remaining_mask &= ~identified_mask
        if remaining_mask.any():
            hashes = _hash_values(values[remaining_mask])
            if self.indexes:
                hashes += _hash_labels(labels[remaining_mask], values)
            mask[remaining_mask], count, _ = tables[PREFIXES[0]].match_hashes(hashes)
            row_count += count
        return Overlap(mask, row_count, bool(self.indexes))


def _compute_collision_variance(rate: float, record_count: int, row_count: int) -> float:
    return 2 * rate * (1 - rate) * (1 / record_count + 1 / (row_count + 1))


# Model files contain these hashes, so the formulas below are part of the file format.


def _get_factors(values: Doubles) -> Hashes:
    factors: Hashes = np.random.PCG64(0).random_raw(values.shape[1] + 1) | np.uint64(1)
    return factors


def _hash_labels(labels: Ints, values: Doubles) -> Hashes:
    hashes: Hashes = labels.astype(np.uint64) * _get_factors(values)[-1]
    return hashes


def _hash_values(values: Doubles) -> Hashes:
    """Hash in single precision, because only training rows are rounded to 15 digits."""
    factors, hashes = _get_factors(values), np.zeros(len(values), np.uint64)
    block_size = BLOCK_CELLS // values.shape[1] + 1
    for start in range(0, len(values), block_size):
        block = slice(start, start + block_size)
        with np.errstate(over="ignore"):
            cells = values[block].astype(np.float32) + np.float32(0)  # -0 becomes 0.
        bits = np.where(np.isnan(cells), np.float32(np.nan), cells).view(np.uint32)
        products = bits * factors[:-1]
        hashes[block] = (products ^ products >> np.uint64(29)) @ factors[1:]
    return hashes


def _hash_identities(values: Doubles, keys: Doubles | None, times: Doubles | None) -> Hashes:
    if keys is not None:
        return np.nan_to_num(keys).astype(np.uint64)
    assert times is not None
    # Dropping the last bits makes times equal that a file's 15 digits do not distinguish.
    time_bits = (times + 0.0).view(np.uint64) + np.uint64(1 << 9) >> np.uint64(10)
    hashes: Hashes = _hash_values(values) + _mix_bits(time_bits)
    return hashes


def _mix_bits(hashes: Hashes) -> Hashes:
    """The finalizer of splitmix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(factor)
    return hashes
