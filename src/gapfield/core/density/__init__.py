"""The joint distribution of the features: how unusual a record is, and what its gaps may hold.

It is the same for every method, and consists of statistics of several subjects each.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Indices, Singles
from gapfield.core.density.fitting import fit_mixture
from gapfield.core.density.mixture import MAX_RANK, OTHER_CATEGORIES, Mixture, Posterior
from gapfield.core.density.novelty import NoveltyCalibration
from gapfield.core.density.scaling import DensityScale
from gapfield.core.model.marginals import QUANTILE_COUNT, Marginals, sample_systematically
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.table.disclosure import get_subjects
from gapfield.core.threads import map_rows
from gapfield.core.validation.splits import create_splits, draw_stratified_sample

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 500, 5_000, 250_000
FOLD_COUNT = 5
MIN_HELD_OUT_ROWS, PREFERRED_HELD_OUT_ROWS, MAX_HELD_OUT_CELLS = 100, 600, 100_000
MIN_DRAWS, MAX_DRAWS, MAX_DRAWN_CELLS = 96, 384, 40_000


class Completions(NamedTuple):
    """What the missing features of one query probably hold."""

    feature_indices: Indices
    draws: Doubles
    """Equally likely joint draws x `feature_indices`. NaN if too few subjects have a feature."""
    category_shares: dict[int, dict[int, float]]
    """By feature index and code: the probabilities of the frequent categories."""


@dataclass(frozen=True)
class Density:
    scale: DensityScale
    mixture: Mixture
    calibration: NoveltyCalibration
    date_indices: Indices
    """Never conditioned on, because a date after the training period is ordinary."""

    @classmethod
    def fit(cls, samples: Samples, marginals: Marginals, date_indices: Indices) -> Self:
        rng, feature_count = np.random.default_rng(0), samples.space.feature_count
        max_rows = min(max(MAX_SAMPLE_CELLS // feature_count, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
        samples = samples.take(draw_stratified_sample(samples.labels, max_rows, rng))
        scale = DensityScale(marginals.quantiles, samples.space.categorical_mask)
        scores = scale.compute_scores(samples.values)
        samples = replace(samples, values=scores.astype(np.float64))
        subjects = get_subjects(samples.groups, len(samples))
        scores[:, date_indices] = np.nan
        test_count = max(int(samples.labeled_mask.sum()) // FOLD_COUNT, PREFERRED_HELD_OUT_ROWS)
        test_count = min(test_count, max(MAX_HELD_OUT_CELLS // feature_count, MIN_HELD_OUT_ROWS))
        folds = [
            (
                fit_mixture(samples.take(train), subjects[train]),
                scores[test],
                samples.row_weights[test],
            )
            for train, test in create_splits(samples, FOLD_COUNT, rng, test_count)
            if len(train)
        ]
        # One fold of a large table is as good as all rows, unless it lacks the latest ones.
        is_sufficient = len(folds) == 1 and len(samples) > 2 * test_count and samples.times is None
        mixture = folds[0][0] if is_sufficient else fit_mixture(samples, subjects)
        # Rounded as in a model file, so that a loaded model gives the same results.
        mixture = Mixture.from_arrays(samples.space, mixture.arrays)
        return cls(scale, mixture, NoveltyCalibration.fit(folds), date_indices)

    @classmethod
    def from_arrays(
        cls, space: FeatureSpace, arrays: Arrays, marginals: Marginals, date_indices: Indices
    ) -> Self:
        scale = DensityScale(marginals.quantiles, space.categorical_mask)
        mixture = Mixture.from_arrays(space, arrays)
        return cls(scale, mixture, NoveltyCalibration.from_arrays(arrays), date_indices)

    @property
    def arrays(self) -> Arrays:
        return {**self.mixture.arrays, **self.calibration.arrays}

    def score_novelty(self, queries: Doubles) -> Doubles:
        """Return the share of held-out rows that are more typical than each query."""

        def score_chunk(chunk: Doubles) -> Doubles:
            scores = self._compute_scores(chunk)
            surprise = self.mixture.compute_surprise(scores)
            return self.calibration.compute_novelty(surprise, np.isfinite(scores).sum(axis=1))

        return map_rows(score_chunk, queries, self.mixture.seconds_per_query)

    def complete_query(self, query: Doubles) -> Completions:
        """Draw the query's missing features from their distribution given the others."""
        posterior = self.mixture.compute_posterior(self._compute_scores(query[None])[0])
        missing_mask, categorical_mask = np.isnan(query), self.mixture.categorical_mask
        draw_count = min(max(MAX_DRAWN_CELLS // len(query), MIN_DRAWS), MAX_DRAWS)
        uniforms, normals = _build_latin_hypercube(draw_count, len(query) + MAX_RANK)
        # Shuffled, so that any leading subset of the draws covers the components.
        order = np.argsort(np.arange(draw_count) * (5**0.5 - 1) / 2 % 1).argsort()
        components = sample_systematically(posterior.weights, draw_count)[order]
        draws = np.full((draw_count, len(query)), np.nan)
        numeric = np.flatnonzero(missing_mask & ~categorical_mask)
        scores = _draw_scores(posterior, components, missing_mask[~categorical_mask], normals)
        draws[:, numeric] = self.scale.compute_numbers(scores, numeric)

        bins, shares, category_shares = self.mixture.bins, self.mixture.bin_shares, {}
        starts = np.append(np.flatnonzero(bins.codes == OTHER_CATEGORIES), len(bins.codes))
        for position, index in enumerate(np.flatnonzero(categorical_mask).tolist()):
            if missing_mask[index]:
                span = slice(starts[position], starts[position + 1])
                codes, block = bins.codes[span], shares[:, span]
                pairs = zip(codes.tolist(), (posterior.weights @ block).tolist(), strict=True)
                category_shares[index] = dict([*pairs][1:])
                draws[:, index] = self._draw_codes(
                    index, codes, block[components], uniforms[:, index]
                )
        return Completions(np.flatnonzero(missing_mask), draws[:, missing_mask], category_shares)

    def _draw_codes(
        self, index: int, codes: Indices, shares: Doubles, uniforms: Singles
    ) -> Doubles:
        """`shares` is draws x bins. The first bin's categories follow the table's distribution."""
        chosen = (shares.cumsum(axis=1)[:, :-1] < uniforms[:, None]).sum(axis=1)
        quantiles = self.scale.quantiles[index]
        others = quantiles[~np.isin(quantiles, codes)]
        others = others if len(others) else quantiles
        steps = np.arange(len(chosen)) * (QUANTILE_COUNT + 1) // 3
        drawn: Doubles = np.where(chosen > 0, codes[chosen], others[steps % len(others)])
        return drawn

    def _compute_scores(self, queries: Doubles) -> Singles:
        scores = self.scale.compute_scores(queries)
        scores[:, self.date_indices] = np.nan
        return scores


def _draw_scores(
    posterior: Posterior, components: Indices, mask: Bools, normals: Singles
) -> Doubles:
    """Return draws x the numeric features in `mask`."""
    loadings, deviations = posterior.loadings[:, mask], np.sqrt(posterior.noise[:, mask])
    factors, errors = normals[:, : loadings.shape[2], None], normals[:, MAX_RANK:]
    scores: Doubles = posterior.means[:, mask][components]
    scores += (loadings[components] @ factors)[..., 0]
    scores += deviations[components] * errors[:, : scores.shape[1]]
    return scores


@lru_cache(maxsize=8)
def _build_latin_hypercube(draw_count: int, dimension_count: int) -> tuple[Singles, Singles]:
    """Return draws x dimensions of uniform and of standard normal numbers, in opposite pairs."""
    probabilities = ((np.arange(draw_count) + 0.5) / draw_count).astype(np.float32)
    normals = np.array([*map(NormalDist().inv_cdf, probabilities.tolist())], np.float32)
    rng, pair_count = np.random.default_rng(0), (draw_count + 1) // 2
    ranks = rng.permuted(np.tile(np.arange(pair_count)[:, None], dimension_count), axis=0)
    ranks = np.where(rng.random(ranks.shape) < 0.5, ranks, draw_count - 1 - ranks)
    ranks = np.stack([ranks, draw_count - 1 - ranks], axis=1).reshape(-1, dimension_count)
    return probabilities[ranks[:draw_count]], normals[ranks[:draw_count]]
