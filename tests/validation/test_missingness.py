from typing import get_args

import numpy as np
import pytest

from gapfield.core.validation.missingness import (
    Deficiency,
    Mechanism,
    Scenario,
    mask_cells,
)
from tests.blobs import make_blob_samples

VALUES = np.random.default_rng(0).normal(size=(4000, 6))
parametrize_mechanisms = pytest.mark.parametrize("mechanism", get_args(Mechanism))


def compute_mask(mechanism, level, values=VALUES):
    return np.isnan(mask_cells(values, level, np.random.default_rng(1), None, mechanism))


def measure_dependence(missing_mask, values):
    """Return the range of the masking rate over eight bins of |values|."""
    return np.ptp(
        [missing_mask[indices].mean() for indices in np.split(np.argsort(np.abs(values)), 8)]
    )


@parametrize_mechanisms
@pytest.mark.parametrize("level", [0, 0.3, 1])
def test_level_is_masked_fraction_excluding_one_cell_per_row(mechanism, level):
    missing_mask = compute_mask(mechanism, level)
    assert missing_mask.sum() / (4000 * 5) == pytest.approx(level, abs=0.01)
    assert not missing_mask.all(axis=1).any()


@pytest.mark.parametrize(
    ("mechanism", "is_self_dependent", "is_cross_dependent"),
    [("mcar", False, False), ("mar", False, True), ("mnar1", True, False), ("mnar2", True, True)],
)
def test_mechanism_determines_dependence(mechanism, is_self_dependent, is_cross_dependent):
    missing_mask = compute_mask(mechanism, 0.2)
    min_index, *_, max_index = np.argsort(missing_mask.sum(axis=0))
    assert (
        measure_dependence(missing_mask[:, max_index], VALUES[:, max_index]) > 0.15
    ) == is_self_dependent
    assert (
        measure_dependence(missing_mask[:, max_index], VALUES[:, min_index]) > 0.15
    ) == is_cross_dependent
    assert missing_mask[:, min_index].any() != is_cross_dependent


@parametrize_mechanisms
@pytest.mark.filterwarnings("error")
def test_masking_handles_degenerate_columns_and_tables(mechanism):
    values = np.column_stack([VALUES[:9, 0] * 1e300, np.zeros(9), np.full(9, np.nan)])
    assert compute_mask(mechanism, 1, values).sum(axis=1).min() == 2
    assert compute_mask(mechanism, 1, VALUES[:1]).sum() == 5
    assert compute_mask(mechanism, 1, VALUES[:0]).shape == (0, 6)


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (1, [False, False, True]),
        (2, [True, False, False]),
        (3, [True] * 3),
        (4, [True, False, True]),
    ],
)
def test_scenario_determines_masked_parts(scenario, expected):
    deficiency = Deficiency(Scenario(scenario))
    training, queries = deficiency.mask_fold(
        make_blob_samples(), make_blob_samples().values, 1.0, np.random.default_rng(0)
    )
    masks = (np.isnan(training.values), ~training.labeled_mask, np.isnan(queries))
    assert [mask.any() for mask in masks] == expected
    assert training.class_counts.all()
