"""Tables of counts give the model of the counted rows, and survey weights stay weights."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.methods import METHODS
from gapfield.core.table import counts
from gapfield.core.validation.related_rows import prepare_samples
from tests.validation.related_rows.tables import (
    fit_model,
    make_dataset,
    make_independent_table,
    make_table,
    predict_table,
)


def make_coarse_table(row_count, seed=0, region_count=4):
    rng = np.random.default_rng(seed)
    regions, sizes = rng.integers(region_count, size=row_count), rng.integers(3, size=row_count)
    labels = 2 * np.sin(2 * regions) + sizes - 1 + rng.logistic(size=row_count) > 0
    size = pa.array(sizes, mask=rng.random(row_count) < 0.1)
    return make_table(labels, region=np.char.add("area ", regions.astype(str)), size=size)


def count_rows(table):
    counted = table.group_by(table.column_names).aggregate([([], "count_all")])
    return counted.rename_columns({"count_all": "w"})


def replace_weights(table, weights):
    return table.drop_columns("w").append_column("w", [weights])


@pytest.mark.parametrize("method", METHODS)
def test_counts_give_model_of_counted_rows(method):
    table, queries = make_coarse_table(600), make_coarse_table(50, seed=1)
    actual, expected = fit_model(count_rows(table), method, weight="w"), fit_model(table, method)
    assert_array_equal(predict_table(actual, queries)[0], predict_table(expected, queries)[0])
    assert actual.card.validation == expected.card.validation
    assert_array_equal(actual.baseline.class_counts, expected.baseline.class_counts)
    assert [notice.code for notice in actual.card.warnings] == ["counted_rows"]


def test_category_with_two_rows_of_large_counts_is_not_rare():
    table = make_coarse_table(2000, region_count=30).drop_columns("size")
    actual, expected = fit_model(count_rows(table), weight="w"), fit_model(table)
    assert_array_equal(predict_table(actual, table)[0], predict_table(expected, table)[0])
    assert actual.card.features == expected.card.features
    assert [notice.code for notice in actual.card.warnings] == ["counted_rows"]


def test_two_by_two_table_with_zero_and_unlabeled_counts_is_expanded():
    columns = {"arm": list("aabbca"), "class": [0, 1, 0, 1, 1, None], "w": [90, 10, 30, 70, 0, 5]}
    model = fit_model(pa.table(columns), weight="w")
    memberships, _ = predict_table(model, make_table([0, 0], arm=["a", "b"]))
    assert_allclose(memberships[:, 1], [0.1, 0.7], atol=0.05)


@pytest.mark.parametrize("factor", [1e6, 1e300])
def test_large_total_is_bounded_and_keeps_its_ratios(factor):
    table = count_rows(make_coarse_table(600))
    table = replace_weights(table, table["w"].to_numpy() * factor)
    samples = prepare_samples(make_dataset(table, weight="w")).samples
    assert counts.MAX_ROWS <= len(samples) <= counts.MAX_ROWS + len(table)
    assert_allclose(
        samples.class_prior, make_dataset(make_coarse_table(600)).to_samples().class_prior
    )


def generate_weighted_tables():
    regions, years = np.divmod(np.arange(120), 10)
    yield "fine survey", make_independent_table(500, seed=0)
    yield "rounded survey", make_independent_table(500, seed=0, decimals=0)
    yield "coarse survey", make_coarse_table(500)
    yield "small coarse survey", make_coarse_table(30)
    yield "populations", make_table((regions + years) % 3 == 0, region=regions, year=years)


@pytest.mark.parametrize("case", list(generate_weighted_tables()), ids=lambda case: case[0])
@pytest.mark.parametrize("max_weight", [4, 20_000])
def test_whole_survey_weights_are_not_counts(case, max_weight):
    _, table = case
    weights = np.random.default_rng(0).integers(1, max_weight, len(table))
    dataset = make_dataset(table.append_column("w", [weights]), weight="w")
    assert counts.expand_counts(dataset) is dataset


def test_fractional_weights_are_not_counts():
    table = count_rows(make_coarse_table(600))
    dataset = make_dataset(replace_weights(table, table["w"].to_numpy() + 0.5), weight="w")
    assert counts.expand_counts(dataset) is dataset
