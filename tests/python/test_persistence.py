"""What `load`, pickle and skops restore."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import skops.io
from numpy.testing import assert_array_equal
from sklearn.base import clone

from gapfield import GapfieldClassifier, load
from gapfield.core.model.model_file import ModelFile
from tests.api_helpers import assert_success, parametrize_methods
from tests.python.helpers import build_classifier, generate_data

pytestmark = pytest.mark.filterwarnings("ignore::gapfield.GapfieldWarning")


@pytest.fixture
def records(table):
    rows = np.arange(len(table))
    return table.assign(
        pump=rows // 4, day=rows // 8, share=1 + rows % 3, serial=rows, stage=rows % 5
    ).fillna({"pressure": -999})


def save_and_load(model, directory):
    model.save(directory / "model")
    return load(directory / "model")


def test_load_restores_parameters(records, tmp_path):
    model = build_classifier(
        options={"k": 5},
        numeric=["serial"],
        categorical=["stage"],
        ignore=["oil", 0],
        group="pump",
        time="day",
        weight="share",
        missing_values={"pressure": [-999, "none"]},
        default_missing_values=False,
        bad_values="missing",
        name="pumps",
    ).fit(records, "condition")
    expected = model.set_params(unknown_fields="ignore").get_params()
    model.set_params(ignore=None)  # Without a refit, this does not describe the model.
    loaded = save_and_load(save_and_load(model, tmp_path), tmp_path)
    assert loaded.get_params() == expected
    assert clone(loaded).fit(records, "condition").card_["id"] == model.card_["id"]


def test_vectors_do_not_become_parameters(tmp_path):
    X, y = generate_data()
    vectors = {"sample_weight": 1 + y, "groups": np.arange(len(y)) // 3}
    model = build_classifier(ignore=np.array([1]), missing_values=np.nan).fit(X, y, **vectors)
    loaded = save_and_load(model, tmp_path)
    assert (loaded.ignore, loaded.group, loaded.weight) == ([1], None, None)
    assert clone(loaded).fit(X, y, **vectors).card_["id"] == model.card_["id"]


@pytest.mark.parametrize(
    "query",
    [
        "ignore=oil&numeric=serial&categorical=stage&group=pump&time=day&weight=share",
        "ignore=serial&group=pump&categorical=pump&missing_values=-999",
        "split=rows",
    ],
)
def test_clone_of_exported_model_refits_same_model(query, client, records, tmp_path):
    url = f"/models?target=condition&method=fwpd&{query}"
    model_id = assert_success(client.post(url, content=records.to_csv(index=False)), 200, 201)["id"]
    (tmp_path / "export").write_bytes(client.get(f"/models/{model_id}/export").content)
    assert clone(load(tmp_path / "export")).fit(records, "condition").card_["id"] == model_id


@pytest.mark.parametrize(
    "record",
    [[], {"parameters": {"options__k": 1}}, {"parameters": {}, "literal_values": ["a", "a", "b"]}],
)
def test_load_rejects_invalid_fit_record(record, model, tmp_path):
    model.save(path := tmp_path / "model")
    file = ModelFile.from_bytes(path.read_bytes())
    path.write_bytes(replace(file, metadata=file.metadata | {"estimator": record}).to_bytes())
    with pytest.raises(ValueError, match="are invalid"):
        load(path)


@parametrize_methods
def test_skops_round_trip_after_prediction(method, X, y):
    model = GapfieldClassifier(method, ignore=["site"]).fit(X, y)
    expected = model.predict_proba(X), model.explain(X[:1])
    data = skops.io.dumps(model)
    assert skops.io.get_untrusted_types(data=data) == ["gapfield.GapfieldClassifier"]
    loaded = skops.io.loads(data, trusted=["gapfield.GapfieldClassifier"])
    assert_array_equal(loaded.predict_proba(X), expected[0])
    assert loaded.explain(X[:1]) == expected[1]
    assert (loaded.get_params(), loaded.card_) == (model.get_params(), model.card_)
    assert loaded.score(X, y) == model.score(X, y)


def test_unfitted_estimator_pickles():
    assert pickle.loads(pickle.dumps(build_classifier(ignore=["a"]))).ignore == ["a"]
