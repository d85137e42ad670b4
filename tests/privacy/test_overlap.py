"""`training_rows` and `against`, with and without the training table."""

import re

import numpy as np
import pytest

from gapfield.core.model.reports import evaluate_model
from gapfield.core.options import QueryRules
from gapfield.core.table.limits import Limits
from tests.applicants import bind_queries, fit_model, generate_applicants

pytestmark = pytest.mark.slow
TRAINING, UNSEEN = generate_applicants(600, 0), generate_applicants(600, 1)


@pytest.fixture(scope="module")
def model():
    return fit_model(TRAINING, "fwpd").drop_rows()


def evaluate_records(model, records, **fields):
    report = evaluate_model(model, records, QueryRules(), Limits(), **fields)
    return report, next((item for item in report.warnings if item.code == "training_rows"), None)


def test_filter_finds_overlap_in_bulk(model):
    assert evaluate_records(model, UNSEEN)[1] is None
    report, notice = evaluate_records(model, UNSEEN + TRAINING[:300], against=model)
    assert int(re.search(r"about (\d+)", notice.message)[1]) == pytest.approx(300, abs=40)
    assert notice.rows is None
    assert report.comparison.rows == pytest.approx(0.8 * len(UNSEEN), rel=0.08)


def test_filter_confirms_no_record_and_no_label(model):
    assert evaluate_records(model, TRAINING[:1] * 50)[1] is None
    values = bind_queries(model, TRAINING + UNSEEN).values
    masks = [
        model.fingerprints.find_overlap(values, np.full(len(values), code), None, None).mask
        for code in (0, 1)
    ]
    assert (masks[0] == masks[1]).all()
    assert masks[0][: len(TRAINING)].all()
    assert 0.15 < masks[0][len(TRAINING) :].mean() < 0.25


@pytest.mark.parametrize("roles", [{"key": "n"}, {"time": "n"}, {"key": "n", "time": "n"}])
@pytest.mark.parametrize("has_rows", [True, False])
def test_equal_records_with_new_key_or_time_are_new(roles, has_rows):
    def number_records(start):
        return [record | {"n": start + index} for index, record in enumerate(TRAINING[:200])]

    model = fit_model(number_records(0), "fwpd", **roles)
    model = model if has_rows else model.drop_rows()
    report, notice = evaluate_records(model, number_records(200), against=model)
    assert (notice, report.comparison.rows) == (None, 200)
    assert evaluate_records(model, number_records(0))[1]
    assert evaluate_records(model, TRAINING[:200])[1]


def test_edited_record_with_training_key_is_training_row():
    records = [record | {"n": index} for index, record in enumerate(TRAINING[:100])]
    model = fit_model(records, "fwpd", key="n")
    assert evaluate_records(model, [records[5] | {"debt": 0.5}])[1].rows == (0,)


def test_feature_that_only_the_other_model_has_is_reported_absent(model):
    wider = fit_model(
        [record | {"age": index % 37} for index, record in enumerate(TRAINING[:100])], "fwpd"
    )
    [notice] = evaluate_records(model, UNSEEN, against=wider)[0].warnings
    assert notice.code == "absent_columns"
    assert "'against'" in notice.message
