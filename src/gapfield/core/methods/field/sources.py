"""Conversion of training rows, with missing features and labels, to complete charged sources."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Indices, Ints, Singles, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.kernels.simd import WIDTH
from gapfield.core.kernels.tiles import from_tiles, to_tiles
from gapfield.core.methods.field.kernels import PotentialField, redistribute_charges
from gapfield.core.methods.field.options import GfcOptions
from gapfield.core.methods.model_selection import MAX_WEIGHT, MIN_WEIGHT, clip_weights
from gapfield.core.methods.scaling import MAX_SCALED, Scaling
from gapfield.core.samples import UNLABELED, FeatureSpace, Samples

MAX_RECIPIENTS = 2_048
"""A row's charge is divided among at most this many sources, which keeps the cost linear."""


class PotentialLaw(NamedTuple):
    """How the potential depends on distance."""

    p: float
    falloff: float
    step: float


INVERSE_DISTANCE = PotentialLaw(p=2.0, falloff=1.0, step=1e-3)


@dataclass(frozen=True)
class Sources:
    tiles: Singles
    charges: Singles
    starts: Indices
    """The offset of each class, then of the unlabeled sources, then the source count."""
    row_indices: Indices
    """The training row of each source."""
    means: Singles
    """Each feature's mean, or modal category, over all training rows."""
    categorical_mask: Bools

    @classmethod
    def fit(cls, samples: Samples, scaling: Scaling, options: GfcOptions) -> Self:
        """Handle incomplete rows according to `missing_features` and `missing_labels`."""
        space, categorical_mask = samples.space, samples.space.categorical_mask
        # Unlabeled rows form one more class, after the others.
        labels = np.where(samples.labels == UNLABELED, space.class_count, samples.labels)
        indices = np.argsort(labels, kind="stable")
        if options.missing_labels == "drop":
            indices = indices[samples.labeled_mask[indices]]
        values, labels = scaling.transform(samples.values)[indices], labels[indices]
        weights = clip_weights(samples)[indices]
        means = _compute_class_means(values, weights, labels, space)

        source_mask = _select_sources(values, labels, space, options)
        positions = values[source_mask]
        np.copyto(positions, means[labels[source_mask]], where=np.isnan(positions))
        starts = np.searchsorted(labels[source_mask], np.arange(space.class_count + 2))

        initial_charges, charges = weights[source_mask], weights[source_mask]
        for label in np.unique(labels[~source_mask]):
            if recipients := _select_recipients(label, starts, options):
                donor_mask = (labels == label) & ~source_mask
                charges[recipients] += _redistribute_in_batches(
                    values[donor_mask],
                    weights[donor_mask],
                    positions[recipients],
                    initial_charges[recipients],
                    categorical_mask,
                )
        tiles, indices = to_tiles(positions), indices[source_mask]
        return cls(tiles, _pad_charges(charges), starts, indices, means[-1], categorical_mask)

    @classmethod
    def restore(cls, space: FeatureSpace, arrays: Arrays) -> Self:
        bounds = (-MAX_SCALED, MAX_SCALED)
        positions = validate_array(
            arrays, "sources", np.float32, (None, space.feature_count), bounds=bounds
        )
        count = len(positions)
        starts = validate_array(
            arrays, "starts", np.int64, (space.class_count + 2,), bounds=(0, count)
        )
        if starts[0] != 0 or starts[-2] == 0 or starts[-1] != count or (np.diff(starts) < 0).any():
            raise DamagedModelError(
                f"Invalid array 'starts': expected ascending offsets from 0 to {count} with at "
                f"least one labeled source, got {np.array2string(starts, threshold=20)}."
            )
        charges = validate_array(
            arrays, "charges", np.float32, (count,), bounds=(MIN_WEIGHT, MAX_WEIGHT)
        )
        return cls(
            to_tiles(positions),
            _pad_charges(charges),
            starts,
            validate_array(arrays, "source_rows", np.int64, (count,), bounds=(0, np.inf)),
            validate_array(arrays, "means", np.float32, (space.feature_count,), bounds=bounds),
            space.categorical_mask,
        )

    @property
    def arrays(self) -> Arrays:
        return {
            "sources": from_tiles(self.tiles, np.arange(len(self.row_indices))),
            "charges": self.charges[: len(self.row_indices)],
            "starts": self.starts,
            "source_rows": self.row_indices,
            "means": self.means,
        }

    def to_field(self, law: PotentialLaw) -> PotentialField:
        return PotentialField(self.tiles, self.charges, self.starts, self.categorical_mask, *law)

    def impute_queries(self, queries: Singles, options: GfcOptions) -> Singles:
        """Apply `missing_queries` to scaled queries. A remaining NaN excludes its feature."""
        if options.missing_queries == "mean":
            return np.where(np.isnan(queries), self.means, queries)
        return queries


def _pad_charges(charges: Doubles | Singles) -> Singles:
    return np.concatenate([charges, np.zeros(-len(charges) % WIDTH)], dtype=np.float32)


def _compute_class_means(
    values: Singles, weights: Doubles, labels: Ints, space: FeatureSpace
) -> Singles:
    """Return each class's means and modes, then the overall ones, which replace undefined ones."""
    classes, starts = np.unique(labels, return_index=True)
    observed_mask = ~np.isnan(values)
    sums, total_weights = np.zeros((2, space.class_count + 1, space.feature_count))
    cell_weights = observed_mask * weights.astype(np.float32)[:, np.newaxis]
    weighted_values = np.where(observed_mask, values, 0) * cell_weights
    sums[classes] = np.add.reduceat(weighted_values, starts, dtype=np.float64)
    total_weights[classes] = np.add.reduceat(cell_weights, starts, dtype=np.float64)
    sums[-1], total_weights[-1] = sums.sum(axis=0), total_weights.sum(axis=0)
    means = sums / total_weights.clip(MIN_WEIGHT)
    for feature_index in np.flatnonzero(space.categorical_mask):
        if (mask := observed_mask[:, feature_index]).any():
            codes = values[mask, feature_index].astype(np.int64)
            observed_classes, modes = _compute_class_modes(labels[mask], codes, weights[mask])
            means[observed_classes, feature_index] = modes
            means[-1, feature_index] = np.bincount(codes, weights[mask]).argmax()
    return np.asarray(np.where(total_weights > 0, means, means[-1]), np.float32)


def _compute_class_modes(labels: Ints, codes: Indices, weights: Doubles) -> tuple[Indices, Indices]:
    """Return the classes that occur, and the weighted modal code of each."""
    code_count = codes.max() + 1
    pairs, inverse = np.unique(labels * code_count + codes, return_inverse=True)
    order = np.argsort(-np.bincount(inverse, weights), kind="stable")
    pair_labels, pair_codes = np.divmod(pairs[order], code_count)
    classes, first_indices = np.unique(pair_labels, return_index=True)
    return classes, pair_codes[first_indices]


def _select_sources(
    values: Singles, labels: Ints, space: FeatureSpace, options: GfcOptions
) -> Bools:
    """Mark the rows that become sources. Each class keeps at least its most complete row."""
    mask = np.ones(len(values), bool)
    if options.missing_features != "class_mean":
        missing_counts = np.isnan(values).sum(axis=1)
        mask = missing_counts == 0
        order = np.lexsort((missing_counts, labels))
        mask[order[np.unique(labels, return_index=True)[1]]] = True
    if options.missing_labels == "redistribute":
        mask &= labels < space.class_count
    return mask


def _select_recipients(label: int, starts: Indices, options: GfcOptions) -> slice | None:
    """Return the sources that receive the charge of a class's other rows, or `None` to drop it."""
    class_count = len(starts) - 2
    if label == class_count and options.missing_labels == "redistribute":
        return slice(0, starts[class_count])
    if options.missing_features == "redistribute":
        return slice(starts[label], starts[label + 1])
    return None


def _redistribute_in_batches(
    donors: Singles,
    donor_charges: Doubles,
    recipients: Singles,
    recipient_charges: Doubles,
    categorical_mask: Bools,
) -> Doubles:
    """Divide the donors' charges among the recipients, in proportion to charge / distance."""
    gains = np.zeros(len(recipients))
    rng, batch_count = np.random.default_rng(0), math.ceil(len(recipients) / MAX_RECIPIENTS)
    donor_batches = np.array_split(rng.permutation(len(donors)), batch_count)
    recipient_batches = np.array_split(rng.permutation(len(recipients)), batch_count)
    for donor_batch, batch in zip(donor_batches, recipient_batches, strict=True):
        tiles, charges = to_tiles(recipients[batch]), _pad_charges(recipient_charges[batch])
        starts = np.array([0, len(batch), len(batch)])
        field = PotentialField(tiles, charges, starts, categorical_mask, *INVERSE_DISTANCE)
        gains[batch] = redistribute_charges(field, donors[donor_batch], donor_charges[donor_batch])
    return gains
