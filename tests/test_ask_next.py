"""`likely` and `prices` in an explanation."""

import numpy as np
import pytest

from gapfield.core.errors import InputError
from gapfield.core.explanation import estimate_explanation_seconds, explain_query
from gapfield.core.explanation.ask_next import Panel
from gapfield.core.explanation.prices import Price
from gapfield.core.model.predictions import build_explanations
from tests.applicants import bind_queries, fit_model


def generate_patients(row_count, seed):
    """`scan` nearly decides the outcome, and `ast` and `alt` do so only together."""
    rng = np.random.default_rng(seed)
    ill_mask, liver = rng.random(row_count) < 0.3, 5 * rng.normal(size=row_count)
    columns = {
        "scan": 4 * ill_mask + rng.normal(size=row_count),
        "ast": liver + 2 * ill_mask + 0.5 * rng.normal(size=row_count),
        "alt": liver + 0.5 * rng.normal(size=row_count),
        "noise": rng.normal(size=row_count),
        "ward": np.where(liver > 0, "east", "west"),
        "signs": rng.choice(["cough", "rash;cough", "fever;rash", "fever", "rash"], row_count),
        "seen": (np.datetime64("2024-01-01") + rng.integers(300, size=row_count)).astype(str),
        "outcome": np.where(ill_mask, "ill", "well"),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


@pytest.fixture(scope="module")
def model():
    return fit_model(generate_patients(800, 0))


def get_questions(model, record, prices=None, costs=None):
    batch = model.predict(bind_queries(model, [record]), costs=costs)
    entries = prices and [Price(features=names.split(), price=prices[names]) for names in prices]
    return build_explanations(batch, prices=entries)[0]["ask_next"]


def test_likely_values_of_each_kind(model):
    likely = {item["feature"]: item["likely"] for item in get_questions(model, {"ast": 6})}
    assert likely["alt"]["median"] == pytest.approx(5.4, abs=0.7)
    assert 2 < likely["alt"]["high"] - likely["alt"]["low"] < 4
    assert likely["ward"]["categories"]["east"] > 0.9
    assert "2024-01-10" < likely["seen"]["low"] < likely["seen"]["high"] < "2024-10-20"
    assert len(likely["seen"]["median"]) == len("2024-01-01")


def test_interval_covers_four_in_five(model):
    covered = [
        item["likely"]["low"] <= record[item["feature"]] <= item["likely"]["high"]
        for record in generate_patients(100, 1)
        for item in get_questions(model, {"ast": record["ast"]}, {"alt": 1, "scan": 1, "noise": 1})
    ]
    assert 0.75 <= np.mean(covered) <= 0.86


def test_panel_has_joint_gain(model):
    questions = get_questions(model, {"noise": 0}, {"ast": 1, "alt": 1, "ast alt": 2})
    assert questions[0].keys() == {"features", "price", "gain"}
    assert questions[0]["features"] == ["ast", "alt"]
    assert questions[0]["gain"] > 3 * (questions[1]["gain"] + questions[2]["gain"])


def test_order_is_by_gain_for_the_price(model):
    prices = {"scan": 100, "ast alt": 1, "ward": 0, "noise": 1}
    questions = get_questions(model, {"noise": 0}, prices)
    assert [item["features"] for item in questions] == [["ward"], ["ast", "alt"], ["scan"]]


def test_only_panels_worth_their_price_are_listed(model):
    costs, prices = {"ill": 100, "well": 50}, {"scan": 5, "ast alt": 40, "ward": 3}
    [question] = get_questions(model, {"noise": 0}, prices, costs)
    assert (question["feature"], question["price"]) == ("scan", 5)
    assert 22 < question["value"] < 35  # Deciding now costs 30, and 2 with the scan.
    assert get_questions(model, {"noise": 0, "scan": 6}, prices, costs) == []


def test_costs_without_prices_change_no_question(model):
    assert get_questions(model, {"ast": 1}, costs={"ill": 9}) == get_questions(model, {"ast": 1})


def test_empty_price_list_has_no_question(model):
    assert get_questions(model, {"ast": 1}, []) == []


def test_multi_select_column_stands_for_its_options(model):
    assert get_questions(model, {"ast": 1}, {"Signs": 1})[0]["features"] == ["Signs"]
    assert get_questions(model, {"signs": "rash"}, {"signs": 1}) == []


def test_unknown_feature_is_rejected(model):
    with pytest.raises(InputError, match=r"'scam'.* closest is 'scan'") as error:
        get_questions(model, {"ast": 1}, {"scam": 1})
    assert error.value.parameter == "prices"


def test_many_panels_stay_within_the_estimate(model, monkeypatch):
    predictor, counts = model.predictor, []
    predict = type(predictor).predict_memberships

    def count_predictions(self, queries):
        counts.append(len(queries))
        return predict(self, queries)

    monkeypatch.setattr(type(predictor), "predict_memberships", count_predictions)
    count, rng = predictor.space.feature_count, np.random.default_rng(0)
    panels = [Panel(np.sort(rng.choice(count, 3, replace=False)), 1) for _ in range(1_000)]
    assert explain_query(predictor, np.full(count, np.nan), 0, panels).gains
    seconds = sum(counts) * predictor.classifier.seconds_per_query
    assert seconds <= estimate_explanation_seconds(predictor)
