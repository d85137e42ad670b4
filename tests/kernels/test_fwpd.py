import numpy as np
import pytest
from numpy.testing import assert_allclose

from gapfield.core.kernels.tiles import to_tiles
from gapfield.core.methods.fwpd.kernels import (
    Neighbors,
    compute_diameter,
    compute_memberships,
    compute_row_votes,
)
from tests import naive
from tests.blobs import make_blob_samples

TABLES = {
    "complete": {"numeric_count": 5},
    "incomplete": {"numeric_count": 5, "missing_rate": 0.5},
    "mixed": {"numeric_count": 3, "categorical_count": 2, "missing_rate": 0.2},
    "all ties": {"numeric_count": 0, "categorical_count": 3, "missing_rate": 0.3},
}


def build_neighbors(samples, is_distance_weighted=False):
    values, categorical_mask = samples.values.astype(np.float32), samples.space.categorical_mask
    w = np.isfinite(values).sum(axis=0).astype(np.float32)
    is_dense_numeric = not (categorical_mask.any() or np.isnan(values).any())
    constants = (float(w.sum()), float(naive.compute_d_max(values, categorical_mask)), 0.3)
    return Neighbors(
        to_tiles(values),
        samples.labels,
        np.ones(len(samples), np.float32),
        3,
        categorical_mask,
        is_dense_numeric,
        w,
        *constants,
        is_distance_weighted,
    )


@pytest.mark.parametrize("is_distance_weighted", [False, True])
@pytest.mark.parametrize("row_count", [9, 64, 200])
@pytest.mark.parametrize("table", TABLES)
def test_votes_match_reference(table, row_count, is_distance_weighted):
    samples = make_blob_samples(row_count, **TABLES[table])
    queries = make_blob_samples(35, **TABLES[table] | {"missing_rate": 0.3}, seed=1).values.astype(
        np.float32
    )
    neighbors, categorical_mask = (
        build_neighbors(samples, is_distance_weighted),
        samples.space.categorical_mask,
    )
    values = samples.values.astype(np.float32)
    memberships = compute_memberships(neighbors, queries, np.array([1, 2, 9]))
    assert_allclose(compute_memberships(neighbors, queries, np.array([2]))[0], memberships[1])
    for k_index, k in enumerate([1, 2, 9]):
        for index in range(k_index, len(queries), 3):
            expected = naive.compute_votes(
                values, queries[index], categorical_mask, 0.3, k, is_distance_weighted
            )
            _, votes = compute_row_votes(neighbors, queries[index : index + 1], k)
            assert_allclose(votes / votes.sum(), expected, atol=1e-5)
            assert_allclose(
                memberships[k_index, index], np.bincount(samples.labels, expected), atol=1e-5
            )


def test_large_k_votes_match_reference():
    samples, queries = (
        make_blob_samples(400, missing_rate=0.2),
        make_blob_samples(3, seed=1).values.astype(np.float32),
    )
    values, k_values = samples.values.astype(np.float32), np.array([3, 130, 399])
    for k, memberships in zip(
        k_values, compute_memberships(build_neighbors(samples), queries, k_values), strict=True
    ):
        votes = [naive.compute_votes(values, query, False, 0.3, k, False) for query in queries]
        assert_allclose(memberships, votes @ np.eye(3)[samples.labels], atol=1e-5)


@pytest.mark.parametrize("table", TABLES)
def test_diameter_is_maximum_distance_over_common_features(table):
    samples = make_blob_samples(200, **TABLES[table])
    neighbors = build_neighbors(samples)
    assert compute_diameter(neighbors, samples.values.astype(np.float32)) == pytest.approx(
        neighbors.d_max
    )
