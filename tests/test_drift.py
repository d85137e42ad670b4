import numpy as np
import pytest

from gapfield.core.model import drift
from gapfield.core.model.reports import build_drift_report
from tests.applicants import bind_queries, fit_model, generate_applicants

TRAINING = generate_applicants(3000, 0)
CHANGES = {
    "another unit": ("income", lambda value: value and value / 12),
    "another unit, in a column of mostly zeros": ("arrears", lambda value: value * 100),
    "a lost column": ("debt", lambda _: None),
    "gaps filled with zeros": ("income", lambda value: value or 0),
    "a common category renamed": ("region", lambda value: value.replace("north", "N")),
    "a rare category renamed": ("region", lambda value: value.replace("isles", "islands")),
}


@pytest.fixture(scope="module")
def model():
    return fit_model(TRAINING)


def transform_field(records, field, change):
    return [record | {field: change(record[field])} for record in records]


def compute_naive_histograms(values, edges, categorical):
    counts = np.zeros((len(edges), drift.BIN_COUNT))
    for row in values:
        for feature, value in enumerate(row):
            feature_edges = list(edges[feature])
            if np.isnan(value):
                bin_index = drift.MISSING_BIN
            elif categorical[feature]:
                bin_index = (
                    feature_edges.index(value) if value in feature_edges else drift.EDGE_COUNT
                )
            else:
                bin_index = np.searchsorted(feature_edges, value)
            counts[feature, bin_index] += 1
    return counts


def test_histograms_match_naive_reference(model):
    baseline, values = model.baseline, bind_queries(model, generate_applicants(300, 1)).values
    expected = compute_naive_histograms(values, baseline.edges, baseline.categorical)
    assert (baseline.compute_histograms(values, {}) == expected).all()


@pytest.mark.parametrize("scenario", CHANGES)
def test_drift_is_flagged_on_changed_field_only(model, scenario):
    field, change = CHANGES[scenario]
    queries = bind_queries(model, transform_field(generate_applicants(1000, 2), field, change))
    assert build_drift_report(model, [queries]).drifted == [field]
    assert [
        notice.field for notice in model.predict(queries).notices if notice.code == "drift"
    ] == [field]


@pytest.mark.parametrize("rows", [1, 10, 200, 3000])
def test_training_distribution_is_not_flagged(model, rows):
    batches = (bind_queries(model, generate_applicants(rows, seed)) for seed in range(10, 60))
    assert not any(
        model.find_drifted_features(model.compute_histograms(queries)) for queries in batches
    )


def test_small_shift_is_not_flagged_in_large_batch(model):
    records = transform_field(generate_applicants(20_000, 3), "debt", lambda value: value * 1.05)
    report = build_drift_report(model, [bind_queries(model, records)])
    assert report.drifted == []
    assert 0.02 < report.features[0].shift < drift.MIN_SHIFT


def test_report_compares_missing_and_class_shares(model):
    records = transform_field(generate_applicants(400, 4), "income", lambda _: None)
    records = transform_field(records, "region", lambda _: "abroad")
    report = build_drift_report(model, [bind_queries(model, records)])
    _, income, _, region = report.features
    assert (income.missing_share, region.missing_share, region.shift) == (1, 0, pytest.approx(1))
    assert income.shift == pytest.approx(1 - income.training_missing_share)
    assert report.drifted == ["income", "region"]
    assert report.class_shares["bad"] > report.training_class_shares["bad"]


def test_small_batch_gets_no_warning(model):
    queries = bind_queries(
        model, transform_field(generate_applicants(199, 5), "debt", lambda _: None)
    )
    assert model.predict(queries).notices == ()


def test_edges_reveal_no_training_value(model):
    debts = np.array([record["debt"] for record in TRAINING])
    edges = model.baseline.edges[[item.name for item in model.schema.features].index("debt")]
    assert np.abs(debts[:, None] - edges).min() > 1e-9


def test_recent_histograms_decay(model):
    drifted_counts = model.compute_histograms(bind_queries(model, [{"income": 1}] * 1000))
    recent = drift.update_recent_histograms(None, drifted_counts)
    assert model.baseline.compute_shifts(recent).max() > 0.9
    for seed in range(5):
        recent = drift.update_recent_histograms(
            recent, model.compute_histograms(bind_queries(model, generate_applicants(1000, seed)))
        )
    assert model.baseline.compute_shifts(recent).max() < 0.05


def test_long_tail_drifts_only_when_renamed():
    def generate_records(rows, seed, prefix="town"):
        towns = np.random.default_rng(seed).integers(600, size=rows)
        return [
            item | {"town": f"{prefix} {value}"}
            for item, value in zip(generate_applicants(rows, seed), towns, strict=True)
        ]

    model = fit_model(generate_records(2000, 0), categorical=["town"])
    for prefix, expected in [("town", []), ("city", ["town"])]:
        queries = bind_queries(model, generate_records(2000, 1, prefix))
        assert build_drift_report(model, [queries]).drifted == expected
