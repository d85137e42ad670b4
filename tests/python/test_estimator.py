"""The estimator's parity with the service, scikit-learn compatibility and process state."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import joblib
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info, threadpool_limits

from gapfield import GapfieldClassifier, load
from gapfield.app.store import open_store
from gapfield.core.methods import METHODS
from gapfield.core.model.model_file import ModelFile
from tests.api_helpers import assert_success, parametrize_methods
from tests.failures.snapshots import QUERIES, SNAPSHOTS, restore_snapshot
from tests.pumps import PUMPS
from tests.store.backends import BACKEND_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::gapfield.GapfieldWarning")

EXPECTED_FAILURES = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")],
    "Repeating a row deliberately differs from weighting it: duplicates count once, because "
    "they mostly result from a join or an append and would bias the validation.",
)


@parametrize_with_checks(
    [*map(GapfieldClassifier, METHODS)], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
@pytest.mark.slow
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def post_records(client, model_id, operation, records, **fields):
    body = {"records": json.loads(records.to_json(orient="records")), **fields}
    return assert_success(client.post(f"/models/{model_id}/{operation}", json=body))


def get_memberships(response, classes):
    return [[item["memberships"][label] for label in classes] for item in response["predictions"]]


@parametrize_methods
def test_fit_matches_service(client, method, table, X, tmp_path):
    model = GapfieldClassifier(method).fit(table.drop(columns="condition"), table["condition"])
    response = client.post(f"/models?target=condition&method={method}", content=PUMPS.read_bytes())
    model_id = assert_success(response, 200, 201)["id"]
    assert model.card_["id"] == model_id
    expected = get_memberships(post_records(client, model_id, "predict", X), model.classes_)
    assert_array_equal(model.predict_proba(X), expected)

    (tmp_path / "export").write_bytes(client.get(f"/models/{model_id}/export").content)
    assert_array_equal(load(tmp_path / "export").predict_proba(X), expected)


def test_saved_model_matches_service(client, X, y, tmp_path):
    model = GapfieldClassifier(name="from Python").fit(X[:290], y[:290])
    other = GapfieldClassifier("fwpd").fit(X[:190], y[:190])
    for estimator in (other, model):
        pickle.loads(pickle.dumps(estimator)).save(tmp_path / "model")
        response = client.post("/models/import", content=(tmp_path / "model").read_bytes())
        card = assert_success(response, 201)
    assert card == model.card_ == load(tmp_path / "model").card_
    assert card["name"] == "from Python"

    queries, labels, costs = X[290:], y[290:], {"failing": 10}
    response = post_records(client, card["id"], "predict", queries, coverage=0.8, costs=costs)
    predictions = response["predictions"]
    assert model.predict(queries).tolist() == [item["label"] for item in predictions]
    assert model.predict_set(queries, 0.8) == [item["plausible"] for item in predictions]
    assert model.decide(queries, costs).tolist() == [item["decision"] for item in predictions]
    assert (model.decide(queries, costs) != model.predict(queries)).any()

    explanations = post_records(client, card["id"], "explain", queries[:3], about="worn")[
        "predictions"
    ]
    assert model.explain(queries[:3], about="worn") == explanations
    assert model.drift(queries) == post_records(client, card["id"], "drift", queries)
    parameters = {"levels": [0.5], "costs": costs}
    labeled_records = queries.assign(condition=labels)
    report = post_records(
        client, card["id"], "evaluate", labeled_records, against=other.card_["id"], **parameters
    )
    assert model.evaluate(queries, labels, against=other, **parameters) == report
    assert model.evaluate(labeled_records, against=other, **parameters) == report


def test_group_weight_and_time_match_service(client, table, X, y):
    indices = np.arange(len(X))
    records = X.assign(pump=indices // 4, day=indices // 8, share=1.0 + indices % 3, condition=y)
    query = "/models?target=condition&group=pump&time=day&weight=share"
    card = assert_success(client.post(query, content=records.to_csv(index=False)), 200, 201)
    by_name = GapfieldClassifier(group="pump", time="day", weight="share").fit(records, "condition")
    by_vector = GapfieldClassifier(time="day").fit(
        records.drop(columns="share"), y, records["share"], records["pump"].to_numpy()
    )
    assert by_name.card_["id"] == by_vector.card_["id"] == card["id"]
    assert card["validation"]["split"] == {"by": "time", "column": "day"}


@parametrize_methods
def test_format_1_export_keeps_memberships(method, tmp_path):
    with BACKEND_TYPES["sqlite"](tmp_path) as backend:
        recorded = restore_snapshot(SNAPSHOTS / "layout-1-format-1", backend)[method]
        with closing(open_store(backend.url)) as store:
            model_id = store.aliases.get_alias(method).model_id
            file = ModelFile.from_bytes(store.models.read_model(model_id)[0])
            file = replace(file, dataset=store.models.read_dataset(model_id.partition("-")[0]))
    assert file.version == 1
    (tmp_path / "export").write_bytes(file.to_bytes())
    load(tmp_path / "export").save(tmp_path / "saved")
    expected = [[row["no"], row["yes"]] for row in recorded]
    for name in ("export", "saved"):
        assert_allclose(load(tmp_path / name).predict_proba(QUERIES), expected, atol=1e-4)


def test_evaluate_uses_sample_weight(model, X, y):
    weights = np.where(y == "failing", 5.0, 1.0)
    weighted = GapfieldClassifier().fit(X[:200], y[:200], weights[:200])
    queries = X[200:], y[200:], weights[200:]
    assert weighted.evaluate(*queries)["accuracy"] == pytest.approx(weighted.score(*queries))
    assert weighted.score(*queries) != weighted.score(*queries[:2])
    with pytest.raises(ValueError, match="fitted without sample_weight"):
        model.evaluate(*queries)


def test_load_rejects_truncated_file(model, tmp_path):
    model.save(path := tmp_path / "model.gapfield")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.gapfield is truncated"):
        load(path)


@pytest.mark.parametrize("backend", ["loky", "threading"])
@pytest.mark.slow
def test_parallel_cross_validation_matches_serial(backend, X, y):
    def compute_scores(job_count):
        return cross_val_score(
            GapfieldClassifier(), X, y, cv=2, scoring="neg_log_loss", n_jobs=job_count
        )

    with joblib.parallel_config(backend):
        assert_array_equal(compute_scores(2), compute_scores(1))


def test_grid_search_over_pipeline(X, y):
    pipeline = make_pipeline(StandardScaler(), GapfieldClassifier("fwpd"))
    grid = {"gapfieldclassifier__options": [{"k": k} for k in np.array([1, 15])]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", error_score="raise")
    search.fit(X.select_dtypes("number"), y)
    assert search.best_estimator_[-1].card_["options"] == {"k": 15}


def test_metadata_routing_passes_groups_and_weights(X, y):
    indices = np.arange(len(X))
    metadata = {"groups": indices // 4, "sample_weight": np.where(y == "failing", 20.0, 1.0)}
    with sklearn.config_context(enable_metadata_routing=True):
        model = GapfieldClassifier().set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=False)
        results = cross_validate(
            model, X, y, cv=GroupKFold(2), params=metadata, return_estimator=True
        )
    fitted = results["estimator"][0]
    assert fitted.card_["validation"]["split"]["by"] == "group"
    assert (fitted.predict(X) == "failing").mean() > (y == "failing").mean() + 0.05


def test_blas_thread_limit_is_restored(model, X, y):
    with threadpool_limits(4, "blas"), ThreadPoolExecutor(2) as executor:
        before = threadpool_info()
        fitted = list(executor.map(lambda _: clone(model).fit(X, y), range(2)))
        assert threadpool_info() == before
    for estimator in fitted:
        assert_array_equal(estimator.predict_proba(X), model.predict_proba(X))


def run_python(source):
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    return subprocess.run(
        [sys.executable, "-c", source], env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
def test_fit_leaves_process_state_unchanged():
    process = run_python(
        """if True:
        import gc, logging, os, signal, sys, warnings
        import gapfield
        assert "numpy" not in sys.modules
        import numba, numpy, pyarrow.compute, sklearn.base

        def get_state():
            signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
            hooks = [type(hook) for hook in sys.meta_path if "gapfield" in repr(hook)]
            settings = numba.config.CACHE_DIR, numpy.geterr(), logging.root.handlers[:]
            return dict(os.environ), gc.isenabled(), gc.get_freeze_count(), signals, hooks, settings

        before = get_state()
        gapfield.GapfieldClassifier().fit([[1], [2], [8], [9]], [0, 0, 1, 1]).predict([[3]])
        assert get_state() == before
        assert not [name for name in sys.modules if name.startswith("gapfield.app")]
        """
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_missing_scikit_learn_error_names_extra():
    process = run_python("import sys; sys.modules['sklearn'] = None; from gapfield import load")
    assert "Install gapfield[sklearn]" in process.stderr.splitlines()[-1]
