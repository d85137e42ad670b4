"""A mixture model of the features, which is exact for any subset of them.

In each component, the numbers' scores follow a multivariate t distribution whose scale matrix is
`loadings @ loadings.T + diag(noise)`, and the categories are independent. By the Woodbury
identity, a pattern of missing cells costs one elimination of a rank x rank matrix.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Indices, Singles, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.samples import FeatureSpace

DEGREES_OF_FREEDOM = 8
MAX_RANK = 8
MAX_BATCH_CELLS = 400_000
OTHER_CATEGORIES = -1
"""The code of the bin for a feature's infrequent categories."""


class CategoryBins(NamedTuple):
    """The bins of all categorical features, sorted by feature and then by code."""

    features: Indices
    """Indices among the categorical features."""
    codes: Indices

    def find_bins(self, codes: Singles) -> Indices:
        """Convert rows x categorical features to bins. A missing cell gets the bin count."""
        keys = self.features << 32 | self.codes + 1
        first_keys = np.arange(codes.shape[1]) << 32
        cell_keys = first_keys + np.nan_to_num(codes).astype(np.int64) + 1
        bins = np.searchsorted(keys, cell_keys).clip(0, len(keys) - 1)
        bins = np.where(keys[bins] == cell_keys, bins, np.searchsorted(keys, first_keys))
        return np.where(np.isnan(codes), len(keys), bins)


class Posterior(NamedTuple):
    """The normal approximation of each component, given the observed cells of one query."""

    weights: Doubles
    means: Doubles
    """Components x numeric features."""
    loadings: Doubles
    noise: Doubles


class _Terms(NamedTuple):
    """Components x rows, after any axes of the rank."""

    precisions: Doubles
    projections: Doubles
    squares: Doubles
    log_determinants: Doubles


@dataclass(frozen=True)
class Mixture:
    categorical_mask: Bools
    weights: Doubles
    means: Doubles
    """Components x numeric features."""
    loadings: Doubles
    """Components x numeric features x rank."""
    noise: Doubles
    bins: CategoryBins
    bin_shares: Doubles
    """Components x bins. The shares of one feature's bins sum to 1."""

    @classmethod
    def from_arrays(cls, space: FeatureSpace, arrays: Arrays) -> Self:
        read, mask = partial(validate_array, arrays), space.categorical_mask
        weights = read("joint.weights", np.float32, (None,), bounds=(1e-30, 1))
        shape = (len(weights), int(np.count_nonzero(~mask)))
        loadings = read("joint.loadings", np.float32, (*shape, None), bounds=(-1e3, 1e3))
        features, codes = read("joint.bins", np.int64, (2, None), bounds=(-1, 2**31 - 2))
        if not (
            len(weights)
            and loadings.shape[2] <= MAX_RANK
            and (np.diff(features << 32 | codes + 1) > 0).all()
            and np.array_equal(np.unique(features), np.arange(mask.sum()))
            and np.array_equal(features[codes == OTHER_CATEGORIES], np.arange(mask.sum()))
            and (codes < space.category_counts[mask][features]).all()
        ):
            raise DamagedModelError("The density's components or bins do not match the features.")
        shares = read("joint.bin_shares", np.float32, (shape[0], len(codes)), bounds=(1e-30, 1))
        return cls(
            mask,
            weights.astype(np.float64),
            read("joint.means", np.float32, shape, bounds=(-1e3, 1e3)).astype(np.float64),
            loadings.astype(np.float64),
            read("joint.noise", np.float32, shape, bounds=(1e-4, 1e6)).astype(np.float64),
            CategoryBins(features, codes),
            shares.astype(np.float64),
        )

    @property
    def arrays(self) -> Arrays:
        names = ("weights", "means", "loadings", "noise", "bin_shares")
        arrays = {f"joint.{name}": getattr(self, name).astype(np.float32, "C") for name in names}
        return {**arrays, "joint.bins": np.array(self.bins)}

    @property
    def seconds_per_query(self) -> float:
        component_count, numeric_count, rank = self.loadings.shape
        operations = (rank + 1) ** 2 * (rank + numeric_count / 8) + 8 * self.categorical_mask.sum()
        return float(1e-9 * component_count * operations + 1e-7 * len(self.categorical_mask))

    def compute_surprise(self, scores: Singles) -> Doubles:
        """Return each row's negative log density, less what is typical of its observed features.

        The difference makes rows comparable that have equally many features, but not the same.
        """
        component_count, _, rank = self.loadings.shape
        width = component_count * max((rank + 1) ** 2, int(self.categorical_mask.sum()))
        batch_size = max(MAX_BATCH_CELLS // width, 16)
        surprise = np.empty(len(scores))
        for start in range(0, len(scores), batch_size):
            batch = scores[start : start + batch_size]
            terms = _eliminate_factors(self._compute_terms(batch))
            logs = self._compute_log_joints(batch, terms)
            peaks = logs.max(axis=0)
            expected = self.weights @ terms.log_determinants / 2
            expected += ~np.isnan(batch[:, self.categorical_mask]) @ self._entropies
            counts = np.isfinite(batch[:, ~self.categorical_mask]).sum(axis=1)
            expected += (DEGREES_OF_FREEDOM + counts) / 2 * np.log1p(counts / DEGREES_OF_FREEDOM)
            log_density = peaks + np.log(np.exp(logs - peaks).sum(axis=0))
            surprise[start : start + batch_size] = -log_density - expected
        return surprise

    def compute_posterior(self, scores: Singles) -> Posterior:
        """Condition on the observed cells of one row."""
        terms = self._compute_terms(scores[None])
        covariances = np.linalg.inv(terms.precisions[..., 0].T)
        factors = covariances @ terms.projections[..., 0].T[..., None]
        terms = _eliminate_factors(terms)
        logs = self._compute_log_joints(scores[None], terms)[:, 0]
        weights = np.exp(logs - logs.max())
        degrees = DEGREES_OF_FREEDOM + int(np.isfinite(scores[~self.categorical_mask]).sum())
        scales = (DEGREES_OF_FREEDOM + terms.squares) / degrees
        return Posterior(
            weights / weights.sum(),
            self.means + (self.loadings @ factors)[..., 0],
            self.loadings @ np.linalg.cholesky(covariances * scales[..., None]),
            self.noise * scales,
        )

    @cached_property
    def _coefficients(self) -> tuple[Doubles, Doubles, Doubles]:
        """The matrices that map a row's mask, scores and squared scores to its `_Terms`."""
        loadings, precisions = self.loadings.transpose(2, 0, 1), 1 / self.noise
        weighted, rank = loadings * precisions, len(loadings)
        products = (weighted[:, None] * loadings).reshape(rank * rank, *self.noise.shape)
        constants = [self.means**2 * precisions, np.log(self.noise)]
        return (
            np.concatenate(np.concatenate([products, -weighted * self.means, constants])),
            np.concatenate(np.concatenate([weighted, [-2 * self.means * precisions]])),
            precisions,
        )

    def _compute_terms(self, scores: Singles) -> _Terms:
        numbers = scores[:, ~self.categorical_mask].T.astype(self.means.dtype)
        observed_mask, numbers = ~np.isnan(numbers), np.nan_to_num(numbers)
        rank, shape = self.loadings.shape[2], (len(self.weights), len(scores))
        of_mask, of_numbers, of_squares = self._coefficients
        constant = (of_mask @ observed_mask.astype(numbers.dtype)).reshape(-1, *shape)
        linear = (of_numbers @ numbers).reshape(-1, *shape)
        precisions = constant[: rank * rank].reshape(rank, rank, *shape)
        precisions[np.arange(rank), np.arange(rank)] += 1
        squares = constant[-2] + linear[-1] + of_squares @ numbers**2
        return _Terms(precisions, constant[rank * rank : -2] + linear[:-1], squares, constant[-1])

    def _compute_log_joints(self, scores: Singles, terms: _Terms) -> Doubles:
        """Return components x rows, up to a constant for each number of observed features."""
        counts = np.count_nonzero(~np.isnan(scores[:, ~self.categorical_mask]), axis=1)
        exponents = (DEGREES_OF_FREEDOM + counts) / 2
        logs: Doubles = np.log(self.weights)[:, None] - terms.log_determinants / 2
        logs -= exponents * np.log1p(terms.squares / DEGREES_OF_FREEDOM)
        if len(self.bins.codes):
            bins = self.bins.find_bins(scores[:, self.categorical_mask])
            logs += self._log_bin_shares[bins].sum(axis=1).T
        return logs

    @cached_property
    def _log_bin_shares(self) -> Doubles:
        """Bins x components, with a last row of zeros for missing cells."""
        return np.pad(np.log(self.bin_shares).T, ((0, 1), (0, 0)))

    @cached_property
    def _entropies(self) -> Doubles:
        """Each categorical feature's mean entropy within a component."""
        terms = -self.weights @ (self.bin_shares * np.log(self.bin_shares))
        return np.bincount(self.bins.features, terms).astype(np.float64)


def _eliminate_factors(terms: _Terms) -> _Terms:
    """Integrate out the factors, in place. `squares` become squared Mahalanobis distances."""
    precisions, projections, squares, log_determinants = terms
    determinants = np.ones(squares.shape)
    for index in range(len(projections)):
        pivots = np.maximum(precisions[index, index], 1)  # Only rounding could make one smaller.
        ratios = precisions[index, index:] / pivots
        for offset, row in enumerate(range(index + 1, len(projections)), 1):
            precisions[row, row:] -= ratios[offset] * precisions[index, row:]
        projections[index + 1 :] -= ratios[1:] * projections[index]
        squares -= projections[index] ** 2 / pivots
        determinants *= pivots
    log_determinants += np.log(determinants)
    np.maximum(squares, 0, out=squares)
    return terms
