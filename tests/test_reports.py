import numpy as np
import pytest
from scipy import stats

from gapfield.core.errors import InputError
from gapfield.core.model.reports import evaluate_model
from gapfield.core.options import QueryRules
from gapfield.core.table.limits import Limits
from gapfield.core.validation.metrics import compute_row_log_losses
from tests.applicants import bind_queries, fit_model, generate_applicants

TRAINING, OTHER_TRAINING, UNSEEN = (
    generate_applicants(1000, 0),
    generate_applicants(300, 1),
    generate_applicants(500, 2),
)


@pytest.fixture(scope="module")
def model():
    return fit_model(TRAINING)


def evaluate_records(model, records, **fields):
    return evaluate_model(model, records, QueryRules(), Limits(), **fields)


def get_training_row_warnings(report):
    return [notice for notice in report.warnings if notice.code == "training_rows"]


def test_training_rows_are_reported(model):
    assert not get_training_row_warnings(evaluate_records(model, UNSEEN))
    [notice] = get_training_row_warnings(evaluate_records(model, UNSEEN + TRAINING[:2]))
    assert notice.rows == (500, 501)


def test_redacted_warning_identifies_no_row(model):
    assert not get_training_row_warnings(
        evaluate_records(model, UNSEEN + TRAINING[:1] * 50, redact_rows=True)
    )
    [notice] = get_training_row_warnings(evaluate_records(model, TRAINING, redact_rows=True))
    assert notice.rows is None


def test_random_collisions_are_not_training_rows():
    def coarsen_records(records):
        return [{**record, "debt": round(record["debt"], 1), "income": None} for record in records]

    model = fit_model(coarsen_records(TRAINING), ignore=["arrears", "income"])
    report = evaluate_records(model, coarsen_records(UNSEEN), against=model)
    assert not get_training_row_warnings(report)
    assert report.comparison.rows == len(UNSEEN)


def test_costs_change_decisions_only(model):
    queries = bind_queries(model, UNSEEN)
    default, with_costs = model.predict(queries), model.predict(queries, costs={"bad": 9})
    assert (with_costs.memberships == default.memberships).all()
    rejected_mask = default.memberships[:, 0] > 0.1
    assert ((with_costs.decisions == 0) == rejected_mask).all()
    bad_mask = np.array([record["outcome"] == "bad" for record in UNSEEN])
    expected = np.mean(9 * (bad_mask & ~rejected_mask) + (~bad_mask & rejected_mask))
    assert evaluate_records(model, UNSEEN, costs={"bad": 9}).mean_cost == pytest.approx(expected)


@pytest.mark.parametrize("costs", [{"ugly": 2}, {"bad": -1}, {"bad": 0, "good": 0}])
def test_invalid_costs_are_rejected(model, costs):
    with pytest.raises(InputError, match="'costs'") as caught:
        evaluate_records(model, UNSEEN, costs=costs)
    assert (caught.value.code, caught.value.parameter) == ("invalid_parameter", "costs")


def test_log_loss_rises_with_deficiency(model):
    curve = evaluate_records(model, generate_applicants(3000, 3), levels=[1, 0, 0.5]).curve
    assert [point.level for point in curve] == [0, 0.5, 1]
    assert curve[0].log_loss < curve[1].log_loss < curve[2].log_loss


def test_comparison_is_paired_t_interval_on_unseen_rows(model):
    noisy_records = [
        {**record, "debt": np.sin(index).item()} for index, record in enumerate(OTHER_TRAINING)
    ]
    weaker = fit_model(noisy_records)
    comparison = evaluate_records(
        model, TRAINING + noisy_records + UNSEEN, against=weaker
    ).comparison
    labels = np.array([record["outcome"] == "good" for record in UNSEEN], np.int32)
    losses = [
        compute_row_log_losses(fitted.predict_memberships(bind_queries(fitted, UNSEEN)), labels)
        for fitted in (model, weaker)
    ]
    interval = stats.ttest_rel(*losses).confidence_interval()
    assert (comparison.model_id, comparison.rows) == (weaker.card.id, len(UNSEEN))
    assert (comparison.low, comparison.high) == pytest.approx(interval, abs=1e-5)
    assert comparison.low < comparison.log_loss_difference < comparison.high < 0


def test_comparison_accepts_field_of_one_model(model):
    wider = fit_model(
        [{**record, "age": 20 + index % 37} for index, record in enumerate(OTHER_TRAINING)]
    )
    records = [{**record, "age": 30} for record in UNSEEN]
    assert evaluate_records(model, records, against=wider).comparison.rows == len(UNSEEN)
    with pytest.raises(InputError, match="'agee'"):
        evaluate_records(model, [{**record, "agee": 30} for record in UNSEEN], against=wider)


def test_comparison_on_training_rows_is_rejected(model):
    with pytest.raises(InputError, match="neither model learned from"):
        evaluate_records(model, TRAINING, against=model)


def test_comparison_clusters_rows_by_subject():
    def add_client_ids(records, first_id):
        return [{**record, "client": first_id + index} for index, record in enumerate(records)]

    def compute_interval_width(records):
        comparison = evaluate_records(model, records, against=other).comparison
        return comparison.high - comparison.low

    model, other = (
        fit_model(add_client_ids(rows, 0), group="client") for rows in (TRAINING, OTHER_TRAINING)
    )
    assert compute_interval_width(add_client_ids(UNSEEN, 5000) * 4) == pytest.approx(
        compute_interval_width(add_client_ids(UNSEEN, 5000))
    )


def test_scores_are_weighted():
    model = fit_model(
        [{**record, "w": 1 + index % 2} for index, record in enumerate(TRAINING)], weight="w"
    )
    weighted = evaluate_records(
        model, [{**record, "w": index % 3} for index, record in enumerate(UNSEEN)]
    )
    repeated = evaluate_records(
        model, [record for index, record in enumerate(UNSEEN) for _ in range(index % 3)]
    )
    assert (weighted.log_loss, weighted.roc_auc) == pytest.approx(
        (repeated.log_loss, repeated.roc_auc)
    )
