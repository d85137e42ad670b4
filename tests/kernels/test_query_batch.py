import numpy as np
import pytest

from gapfield.core.kernels.query_batch import (
    count_observed_cells,
    list_nonempty_rows,
    transpose_columns,
)


@pytest.mark.parametrize("seed", range(20))
def test_observed_counts_and_flagged_rows_match_numpy(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((3, 4)) < 0.5, np.nan, rng.normal(size=(3, 4)))
    low, high = np.full(4, -1.5), np.full(4, 1.5)
    observed_counts, indices = np.empty(3, np.int32), np.empty(3, np.int64)
    flagged_indices = indices[: count_observed_cells(values, low, high, observed_counts, indices)]
    expected_counts = (~np.isnan(values)).sum(axis=1)
    assert observed_counts.tolist() == expected_counts.tolist()
    expected_mask = (np.abs(values) > 1.5).any(axis=1) | (expected_counts == 0)
    assert flagged_indices.tolist() == np.flatnonzero(expected_mask).tolist()
    nonempty_indices = indices[: list_nonempty_rows(values, indices)]
    assert nonempty_indices.tolist() == np.flatnonzero(expected_counts).tolist()


def test_transpose_matches_numpy():
    columns, rows = np.arange(12.0).reshape(3, 4), np.empty((4, 3))
    transpose_columns(columns, rows)
    assert rows.tolist() == columns.T.tolist()
