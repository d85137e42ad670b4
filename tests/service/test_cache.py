import gc
import tracemalloc

import numpy as np
import pytest

from gapfield.app.service.model_cache import CachedModel, ModelCache, measure_model_size
from gapfield.core.model.fitted_model import Model
from gapfield.core.model.fitting import prepare_fit
from gapfield.core.model.model_file import ModelFile
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.table.limits import Limits


def make_cache(*model_ids, pinned_ids=()):
    cache = ModelCache(capacity=30)
    for model_id in model_ids:
        cache.put(model_id, CachedModel(f"model {model_id}", f"digest {model_id}", 10), pinned_ids)
    return cache


def test_least_recently_used_model_is_evicted():
    cache = make_cache("a", "b", "c")
    assert cache.get("a") == "model a"
    cache.put("d", CachedModel("model d", "", 10), ())
    assert (cache.model_ids, cache.size, cache.eviction_count) == (["c", "a", "d"], 30, 1)


def test_pinned_model_is_not_evicted():
    cache = make_cache("a", "b", "c", "d", pinned_ids="abcd")
    assert cache.size == 40
    cache.enforce_capacity("acd")
    assert cache.model_ids == ["a", "c", "d"]


def test_oversized_model_is_not_cached():
    cache = make_cache("a", "b")
    cache.put("c", CachedModel("model c", "", 31), ())
    assert cache.model_ids == ["a", "b"]


def test_stale_entries_are_removed():
    cache = make_cache("a", "b", "c")
    cache.remove_stale_entries({"a": "digest a", "b": "another"})
    assert (cache.model_ids, cache.size) == (["a"], 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "row_count", "column_count", "make_cell"),
    [("gfc", 2000, 30, float), ("fwpd", 20, 500, float), ("auto", 600, 8, "word{}".format)],
)
def test_measured_size_matches_traced_memory(method, row_count, column_count, make_cell):
    cells = np.random.default_rng(0).integers(100, size=(row_count, column_count)).tolist()
    records = [
        {f"x{index}": make_cell(value) for index, value in enumerate(row)} | {"y": row[0] % 2}
        for row in cells
    ]
    fitted_model = prepare_fit(records, TableRules(target="y"), Limits(), method=method).run()
    data = fitted_model.to_file().to_bytes()

    def load_and_predict():
        model = Model.from_file(ModelFile.from_bytes(data))
        size = measure_model_size(model)
        model.predict(model.bind_queries(records[:200], QueryRules(), Limits()), coverage=0.9)
        return model, size

    load_and_predict()  # loads the kernels
    tracemalloc.start()
    _model, size = load_and_predict()
    gc.collect()
    traced_size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.9 * traced_size < size < 1.5 * traced_size
