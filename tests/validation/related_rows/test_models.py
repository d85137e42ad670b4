"""Models fitted to related rows: their cards, and their accuracy on unseen and known subjects."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.panels import Panel, WagePanel
from gapfield.core.errors import DamagedModelError
from gapfield.core.methods import METHODS
from gapfield.core.model.fitted_model import Model
from gapfield.core.model.predictor import Predictor
from gapfield.core.validation.metrics import compute_accuracy, compute_log_loss
from tests.validation.related_rows.tables import (
    fit_model,
    make_independent_table,
    make_table,
    predict_table,
)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("id_role", ["group", "id", "absent"])
def test_repeated_random_labels_are_not_learned(method, id_role):
    panel = Panel(within_subject_std=0.05, varying_count=5, mean_visit_count=4, signal=0)
    table = panel.generate_table(200, seed=0)
    table = table.drop_columns("subject_id") if id_role == "absent" else table
    model = fit_model(table, method, group="subject_id" if id_role == "group" else None)
    assert model.card.validation.accuracy < 0.62
    split = model.card.validation.split
    expected = ("similar_rows", None) if id_role == "absent" else ("group", "subject_id")
    assert (split.by, split.column) == expected
    if method == "auto":
        assert compute_log_loss(*predict_table(model, panel.generate_table(500, seed=1))) < 0.73


@pytest.mark.slow
def test_panel_with_counter_gives_model_of_declared_group():
    table = WagePanel().generate_table(420, seed=1)
    queries = WagePanel(mean_visit_count=1).generate_table(3000, seed=2)
    detected = fit_model(table.drop_columns("subject_id"))
    declared = fit_model(table, group="subject_id")
    losses = [compute_log_loss(*predict_table(model, queries)) for model in (detected, declared)]
    assert losses[0] < 1.03 * losses[1]
    accuracy = compute_accuracy(*predict_table(detected, queries))
    assert detected.card.validation.accuracy == pytest.approx(accuracy, abs=0.05)
    assert "related_rows" in [notice.code for notice in detected.card.warnings]


@pytest.mark.parametrize("method", METHODS)
def test_self_appended_table_gives_same_model(method):
    table, queries = make_independent_table(200, seed=0), make_independent_table(50, seed=1)
    once, twice = (fit_model(pa.concat_tables([table] * n), method) for n in (1, 2))
    assert_array_equal(predict_table(twice, queries)[0], predict_table(once, queries)[0])
    assert twice.card.validation.accuracy == once.card.validation.accuracy


def test_weights_shift_memberships_and_zero_weights_are_ignored():
    table, queries = make_independent_table(400, seed=0), make_independent_table(300, seed=1)
    weighted = table.append_column("w", [1 + 3.0 * table["class"].to_numpy()])
    zero_weighted = make_independent_table(100, seed=2).append_column("w", [np.zeros(100)])
    model = fit_model(weighted, weight="w")
    assert (
        predict_table(model, queries)[0][:, 1].mean()
        > predict_table(fit_model(table), queries)[0][:, 1].mean() + 0.2
    )
    assert model.card.validation.majority_accuracy == pytest.approx(0.8, abs=0.04)
    padded = fit_model(pa.concat_tables([weighted, zero_weighted]), weight="w")
    assert_allclose(predict_table(padded, queries)[0], predict_table(model, queries)[0])


def test_time_split_detects_concept_drift():
    rng = np.random.default_rng(0)
    week, x = np.arange(900) // 10, rng.normal(size=900)
    table = make_table(np.where(week < 54, x, rng.normal(size=900)) > 0, x=x, week=week)
    assert fit_model(table, ignore=["week"]).card.validation.accuracy > 0.75
    validation = fit_model(table, time="week").card.validation
    assert (validation.split.by, validation.split.column) == ("time", "week")
    assert validation.accuracy < 0.58


def make_shop_table(row_count, seed, first_id=0, class_count=2):
    rng = np.random.default_rng(seed)
    shop_ids = first_id + rng.integers(100, size=row_count)
    labels = np.where(
        rng.random(row_count) < 0.8,
        shop_ids % class_count,
        rng.integers(class_count, size=row_count),
    )
    return make_table(
        labels, store_id=[f"S{shop_id}" for shop_id in shop_ids], noise=rng.normal(size=row_count)
    )


@pytest.fixture(scope="module", params=METHODS)
def shop_model(request):
    return fit_model(make_shop_table(1000, seed=0), request.param)


def test_known_id_improves_accuracy_but_not_card(shop_model):
    assert compute_accuracy(*predict_table(shop_model, make_shop_table(1000, seed=1))) > 0.85
    assert shop_model.card.validation.accuracy < 0.6
    assert [feature.name for feature in shop_model.card.features if feature.importance > 0.2] == [
        "store_id"
    ]


def test_unseen_id_equals_missing_id(shop_model):
    queries = make_shop_table(50, seed=1, first_id=100)
    with_ids, without_ids = (
        predict_table(shop_model, table)[0] for table in (queries, queries.drop_columns("store_id"))
    )
    assert_array_equal(with_ids, without_ids)


def test_subject_effects_are_stored_and_validated(shop_model):
    queries, predictor = make_shop_table(50, seed=1), shop_model.predictor
    restored = Model.from_file(shop_model.to_file())
    assert_array_equal(predict_table(restored, queries)[0], predict_table(shop_model, queries)[0])
    assert np.isnan(predictor.prototypes.values[:, predictor.subject_effects.id_index]).all()
    damaged = {**predictor.arrays, "subjects.classes": predictor.subject_effects.classes + 2}
    with pytest.raises(DamagedModelError):
        Predictor.from_arrays(
            predictor.method, predictor.space, predictor.classifier.parameters, damaged
        )


def test_subject_effects_size_is_independent_of_class_count():
    model = fit_model(make_shop_table(1500, seed=0, class_count=40), "fwpd", categorical=["class"])
    assert model.predictor.subject_effects.counts.shape == (100, 6)
