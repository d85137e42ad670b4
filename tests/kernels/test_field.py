import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.kernels.simd import WIDTH
from gapfield.core.kernels.tiles import to_tiles
from gapfield.core.methods.field.kernels import (
    GRAVITY,
    PotentialField,
    apply_powers,
    compute_forces,
    compute_log_pulls,
    compute_memberships,
    redistribute_charges,
    walk_queries,
)
from tests import naive

LAWS = [(2, 1, 1e-3), (1, 3, 0.1), (0.5, 6, 0.01), (0.1, 2, 0.01), (3, 4, 0.05), (200, 30, 1e-3)]
WALK_LAWS = [(2, 1, 1e-3), (1, 3, 0.02), (0.5, 6, 0.01), (3, 4, 0.01)]


def make_fields(law, row_count=150):
    """Return a field, its naive version and queries. Class 1 is empty; the last tile is partial."""
    rng = np.random.default_rng(0)
    categorical_mask, shape = np.array([False, True, False, False, False]), (row_count + 30, 5)
    values = np.where(categorical_mask, rng.integers(3, size=shape), rng.random(shape))
    positions, queries = np.split(values.astype(np.float32), [row_count])
    queries[:, 1:][rng.random((30, 4)) < 0.3] = np.nan
    starts = np.array(
        [0, row_count // 3, row_count // 3, row_count * 2 // 3, row_count * 9 // 10, row_count]
    )
    labels = np.repeat([0, 1, 2, 3, naive.UNLABELED], np.diff(starts))
    charges = rng.uniform(1, 3, row_count).astype(np.float32)
    padded = np.pad(charges, (0, -row_count % WIDTH))
    field = PotentialField(to_tiles(positions), padded, starts, categorical_mask, *map(float, law))
    return field, naive.Field(positions, labels, charges, categorical_mask, 4, law), queries


@pytest.mark.parametrize("row_count", [5, 64, 150])
@pytest.mark.parametrize("law", LAWS)
def test_memberships_match_equation_5(law, row_count):
    field, reference, queries = make_fields(law, row_count)
    actual = compute_memberships(field, queries, np.array([[9.0, 0.5], law[1:]]))[1]
    assert_allclose(actual, [reference.compute_memberships(query) for query in queries], atol=2e-5)


@pytest.mark.parametrize("law", LAWS)
def test_log_pulls_match_reference(law):
    field, reference, queries = make_fields(law)
    for query in queries:
        assert_allclose(
            compute_log_pulls(field, query), np.log2(reference.compute_pulls(query)), atol=1e-4
        )


def test_redistribution_is_proportional_to_pulls():
    field, reference, queries = make_fields(LAWS[0])
    charges = np.linspace(0.5, 3, len(queries))
    expected = charges @ [
        reference.compute_pulls(query) / reference.compute_pulls(query).sum() for query in queries
    ]
    assert_allclose(redistribute_charges(field, queries, charges), expected, rtol=1e-4)


def normalize_vector(force):
    return force / np.sqrt(force @ force)


@pytest.mark.parametrize("q", [None, 3.0])
@pytest.mark.parametrize("law", WALK_LAWS)
def test_forces_match_equations_4_and_7(law, q):
    field, reference, queries = make_fields(law)
    for query, force in zip(queries, compute_forces(field, queries, q or GRAVITY), strict=True):
        assert_allclose(
            normalize_vector(force), normalize_vector(reference.compute_force(query, q)), atol=2e-4
        )


@pytest.mark.parametrize("max_steps", [0, 1, 8])
@pytest.mark.parametrize("q", [None, 3.0])
@pytest.mark.parametrize("law", WALK_LAWS)
def test_walks_match_reference(law, q, max_steps):
    field, reference, queries = make_fields(law)
    positions = queries.copy()
    memberships, _ = walk_queries(field, positions, q or GRAVITY, max_steps)
    assert_allclose(
        positions, [reference.walk_query(query, q, max_steps) for query in queries], atol=1e-3
    )
    assert_allclose(
        memberships, [reference.compute_memberships(position) for position in positions], atol=1e-4
    )


def test_walk_moves_only_observed_numeric_features():
    field, _, queries = make_fields(WALK_LAWS[1])
    positions = queries.copy()
    walk_queries(field, positions, 3.0, 30)
    assert_array_equal(np.isnan(positions), np.isnan(queries))
    assert_array_equal(positions[:, 1], queries[:, 1])
    assert (positions[:, 0] != queries[:, 0]).mean() > 0.8


def test_repelled_query_stays_in_unit_box():
    field, _, queries = make_fields(WALK_LAWS[0])
    walk_queries(field, queries, 0.01, 1000)
    assert 0 <= np.nanmin(queries[:, 2:]) < np.nanmax(queries[:, 2:]) <= 1


def test_apply_powers_renormalizes_rows():
    calibrated = apply_powers(np.array([[0.9, 0.1, 0.0], [0.9, 0.1, 0.0]]), np.array([0.5, 1.0]))
    assert_allclose(calibrated, [[0.75, 0.25, 0], [0.9, 0.1, 0]])
