import json

import numpy as np
import pytest
from scipy import stats

from gapfield.core.errors import InputError
from gapfield.core.model.reports import evaluate_model
from gapfield.core.model.subgroups import compute_accuracy_interval
from gapfield.core.options import QueryRules
from gapfield.core.table.limits import Limits
from tests.applicants import fit_model, generate_applicants

RECORDS = generate_applicants(600, 2)


@pytest.fixture(scope="module")
def model():
    return fit_model(generate_applicants(400, 0), "fwpd")


def evaluate_records(model, records, **fields):
    return json.loads(evaluate_model(model, records, QueryRules(), Limits(), **fields).to_json())


def add_column(name, cells):
    return [{**record, name: cells[index % len(cells)]} for index, record in enumerate(RECORDS)]


def test_subgroup_equals_its_own_evaluation(model):
    subgroups = evaluate_records(model, RECORDS, by="Region", costs={"bad": 9})["subgroups"]
    assert [subgroup["value"] for subgroup in subgroups] == ["east", "isles", "north", "south"]
    for subgroup in subgroups:
        records = [record for record in RECORDS if record["region"] == subgroup["value"]]
        expected = evaluate_records(model, records, costs={"bad": 9})
        names = subgroup.keys() - {"value", "low", "high"}
        assert names >= {"rows", "accuracy", "log_loss", "per_class", "mean_cost", "flagged"}
        assert {name: subgroup[name] for name in names} == {name: expected[name] for name in names}
        correct_count = round(subgroup["accuracy"] * len(records))
        interval = stats.binomtest(correct_count, len(records)).proportion_ci(method="wilson")
        assert (subgroup["low"], subgroup["high"]) == pytest.approx(interval, abs=1e-6)


def test_flagged_is_the_share_of_rare_class_decisions(model):
    batch = model.predict(model.bind_queries(RECORDS, QueryRules(), Limits()), costs={"bad": 9})
    report = evaluate_records(model, RECORDS, costs={"bad": 9})
    assert report["flagged"] == pytest.approx(np.mean(batch.decisions == 0))
    assert "flagged" not in evaluate_records(model, RECORDS, by="region")["subgroups"][0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([10, 9, None], {9: 200, 10: 200, None: 200}),
        ([True, False], {False: 300, True: 300}),
        (["web", "web", "Web ", "shop"], {"shop": 150, "web": 450}),
        (["2024-12-31T23:59", "2025-01-01", "2024-12-01"], {"2024-12": 400, "2025-01": 200}),
        (["13/02/2024", "01/03/2024", None], {"2024-02": 200, "2024-03": 200, None: 200}),
        ([None], {None: 600}),
    ],
)
def test_unknown_column_is_grouped(model, cells, expected):
    report = evaluate_records(model, add_column("extra", cells), by="extra", against=model)
    assert [(item["value"], item["rows"]) for item in report["subgroups"]] == [*expected.items()]


def test_unlabeled_subgroup_is_omitted(model):
    records = [*RECORDS, {"debt": 0.1, "region": "abroad"}]
    assert len(evaluate_records(model, records, by="region")["subgroups"]) == 4


@pytest.mark.parametrize(
    ("by", "message"), [("debt", "at most 500 .* got 600"), ("regoin", "Did you mean 'region'")]
)
def test_invalid_column_is_rejected(model, by, message):
    with pytest.raises(InputError, match=message) as error:
        evaluate_records(model, RECORDS, by=by)
    assert error.value.parameter == "by"


@pytest.mark.parametrize("correct_count", [30, 40])
def test_repeated_subjects_do_not_narrow_the_interval(correct_count):
    mask, subjects = np.arange(40) < correct_count, np.arange(40)
    expected = compute_accuracy_interval(mask, np.ones(40), subjects)
    actual = compute_accuracy_interval(mask.repeat(5), np.ones(200), subjects.repeat(5))
    assert actual == pytest.approx(expected)
