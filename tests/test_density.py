"""The density behind `novelty` and `likely`."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from gapfield.core.density import Density
from gapfield.core.density.mixture import DEGREES_OF_FREEDOM
from gapfield.core.errors import DamagedModelError
from gapfield.core.model.prototypes import Prototypes
from tests.blobs import make_blob_samples, make_samples

_ = np.nan
NO_DATES = np.empty(0, np.int64)


def fit_density(samples, date_indices=NO_DATES):
    return Density.fit(samples, Prototypes.fit(samples).marginals, date_indices)


def generate_patients(row_count, seed):
    """Ten correlated labs, of which the second is skewed, and a category that follows the first."""
    rng = np.random.default_rng(seed)
    labs = rng.normal(size=(row_count, 1)) + 0.3 * rng.normal(size=(row_count, 10))
    labs[:, 1] = np.exp(labs[:, 1])
    return make_samples(
        np.column_stack([labs, labs[:, 0] > 0]), np.arange(row_count) % 2, [0] * 10 + [2]
    )


@pytest.fixture(scope="module")
def density():
    return fit_density(generate_patients(5_000, 0))


def test_surprise_matches_naive_density():
    samples = make_blob_samples(300, 5, 0, missing_rate=0.2)
    mixture = fit_density(samples).mixture
    scores = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
    scores[:, [1, 3]] = np.nan
    logs, kept = [], [0, 2, 4]
    for mean, loadings, noise in zip(mixture.means, mixture.loadings, mixture.noise, strict=True):
        shape = (loadings @ loadings.T + np.diag(noise))[np.ix_(kept, kept)]
        logs.append(
            stats.multivariate_t(mean[kept], shape, DEGREES_OF_FREEDOM).logpdf(scores[:, kept])
        )
    sums = mixture.compute_surprise(scores) + special.logsumexp(logs, 0, mixture.weights[:, None])
    assert_allclose(sums, sums[0], atol=1e-8)


@pytest.mark.parametrize("count", [1, 2, 4, 7, 11])
def test_novelty_is_calibrated_for_each_field_count(density, count):
    values = generate_patients(3_000, 1).values
    ranks = np.random.default_rng(0).random(values.shape).argsort(axis=1)
    novelty = density.score_novelty(np.where(ranks < count, values, np.nan))
    assert 0.03 <= np.mean(novelty > 0.95) <= 0.07
    assert 0.002 <= np.mean(novelty > 0.99) <= 0.02


def test_unusual_combination_of_ordinary_values_is_novel(density):
    queries = np.full((5, 11), np.nan)
    queries[:4, [0, 2]] = [[1, _], [_, -1], [1, 1], [1, -1]]
    *ordinary, unusual, empty = density.score_novelty(queries)
    assert max(ordinary) < 0.85
    assert unusual > 0.99
    assert empty == 0


def test_extreme_values_are_novel(density):
    assert density.score_novelty(np.array([[1e300] * 10 + [1], [-9] + [_] * 10])).min() > 0.99


def test_novelty_is_independent_of_the_batch(density):
    values = generate_patients(200, 1).values
    values[np.random.default_rng(0).random(values.shape) < 0.5] = np.nan
    alone = [density.score_novelty(row[None])[0] for row in values]
    assert_array_equal(density.score_novelty(values), alone)
    assert density.score_novelty(values[:0]).shape == (0,)


def test_later_date_is_ordinary():
    density = fit_density(generate_patients(300, 0), np.array([2]))
    values = generate_patients(20, 1).values
    later = values + 1_000 * (np.arange(11) == 2)
    assert_array_equal(density.score_novelty(later), density.score_novelty(values))


def test_draws_follow_the_observed_features():
    rng = np.random.default_rng(0)
    first = rng.normal(size=2_000)
    values = np.column_stack([first, np.exp(first + 0.3 * rng.normal(size=2_000)), first > 0])
    density = fit_density(make_samples(values, np.arange(2_000) % 2, [0, 0, 2]))
    _indices, draws, shares = density.complete_query(np.array([1.0, _, _]))
    assert_allclose(np.log(np.quantile(draws[:, 0], [0.1, 0.5, 0.9])), [0.62, 1, 1.38], atol=0.15)
    assert draws[:, 1].mean() == pytest.approx(shares[2][1], abs=0.02)
    assert shares[2][1] > 0.9


def test_draws_are_correlated_like_the_rows(density):
    draws = density.complete_query(np.full(11, np.nan)).draws
    assert np.corrcoef(draws[:96, [0, 2]].T)[0, 1] == pytest.approx(0.92, abs=0.05)


def test_draws_of_a_discrete_feature_are_its_values():
    values = np.random.default_rng(0).integers(1, 5, (400, 3)).astype(float)
    density = fit_density(make_samples(values, np.arange(400) % 2))
    assert set(density.complete_query(np.array([2, _, _])).draws.ravel()) == {1, 2, 3, 4}


def test_density_holds_only_statistics_of_several_subjects():
    samples = make_blob_samples(60)
    samples.values[4:, 0] = np.nan
    groups = np.repeat(np.arange(60, dtype=np.int32), 20)
    density = fit_density(replace(samples.take(groups), groups=groups))
    assert density.mixture.weights.min() >= 10 / 60 - 1e-6
    draws = density.complete_query(np.full(samples.space.feature_count, np.nan)).draws
    assert np.isnan(draws[:, 0]).all()
    assert not np.isin(draws[:, ~samples.space.categorical_mask], samples.values).any()


@pytest.mark.parametrize(
    ("values", "category_counts"),
    [
        ([[0.0], [1.0]], [0]),
        ([[index % 3, index % 2] for index in range(40)], [3, 2]),
        ([[1.0, _, index] for index in range(40)], [0, 0, 40]),
        ([[(-1) ** index * 1.7e308, index * 1e-300] for index in range(40)], [0, 0]),
    ],
)
def test_degenerate_tables(values, category_counts):
    samples = make_samples(values, np.arange(len(values)) % 2, category_counts)
    density = fit_density(samples)
    novelty = density.score_novelty(samples.values)
    assert ((novelty >= 0) & (novelty <= 1)).all()
    assert not np.isinf(density.complete_query(np.full(len(category_counts), _)).draws).any()


def test_arrays_are_restored_and_validated(density):
    samples = generate_patients(50, 1)

    def restore_density(**changes):
        return Density.from_arrays(samples.space, density.arrays | changes, density.scale, NO_DATES)

    expected = density.score_novelty(samples.values)
    assert_array_equal(restore_density().score_novelty(samples.values), expected)
    for name in ("joint.bins", "novelty.quantiles", "joint.noise"):
        with pytest.raises(DamagedModelError):
            restore_density(**{name: -density.arrays[name]})
