"""What a saved file, a pickle and a card contain, through Python and the commands."""

import json
import pickle
import stat

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gapfield import GapfieldClassifier, GapfieldWarning, load
from gapfield.app.cli import commands
from gapfield.core.model.fitted_model import Model
from gapfield.core.model.model_file import ModelFile
from gapfield.core.table.disclosure import HashedVocabulary, hash_categories, round_range
from gapfield.core.table.parsing.category_normalization import Vocabulary
from tests.applicants import bind_queries, fit_model
from tests.privacy.planted import find_planted_values, find_row_arrays, generate_loans

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::gapfield.GapfieldWarning")]

LOANS = generate_loans()
FRAME = pd.DataFrame(LOANS)
QUERIES = FRAME.drop(columns="outcome")[10:14]


@pytest.fixture(scope="module")
def model():
    return GapfieldClassifier().fit(FRAME, "outcome")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def run_command(*arguments):
    commands([*map(str, arguments)], standalone_mode=False)


def test_search_finds_values_in_file_with_rows(tmp_path):
    model = GapfieldClassifier("fwpd", options={"k": 5, "alpha": 0.25}).fit(FRAME, "outcome")
    with pytest.warns(GapfieldWarning, match="contains training rows"):
        model.save(path := tmp_path / "fwpd.gapfield")
    assert (model.card_["contains_rows"], get_mode(path)) == (True, 0o600)
    assert len(find_planted_values(path.read_bytes())) == 4
    assert "sources" in find_row_arrays(path.read_bytes(), LOANS)
    assert len(load(path).explain(QUERIES, sources=True)[0]["sources"]) == 5


def test_loaded_model_has_no_table_and_same_results(model, tmp_path):
    model.save(path := tmp_path / "model.gapfield")
    for restored in (load(path), pickle.loads(pickle.dumps(model))):
        assert_array_equal(restored.predict_proba(QUERIES), model.predict_proba(QUERIES))
        assert restored.explain(QUERIES) == model.explain(QUERIES)
        assert restored.drift(QUERIES) == model.drift(QUERIES)
        with pytest.raises(ValueError, match="'include_rows' requires the training table"):
            restored.save(path, include_rows=True)


def test_file_with_rows_is_private_and_has_sources(model, tmp_path):
    (path := tmp_path / "model.gapfield").touch(0o644)
    model.save(path, include_rows=True)
    assert get_mode(path) == 0o600
    source = load(path).explain(QUERIES, sources=True)[0]["sources"][0]
    assert (source["record"]["income"], source["label"]) == (
        LOANS[10]["income"],
        LOANS[10]["outcome"],
    )


def test_schema_and_card_quote_no_cell(model):
    file = model._model.export_file(include_rows=False)
    assert not find_planted_values(json.dumps([file.metadata, model.card_]).encode())


def test_commands_write_rows_only_on_request(tmp_path):
    table, path, output = (tmp_path / name for name in ("t.csv", "m.gapfield", "out.json"))
    FRAME[:60].to_csv(table, index=False)
    run_command("fit", table, "--target", "outcome", "--output", path)
    assert ModelFile.from_bytes(path.read_bytes()).dataset is None
    run_command("explain", path, table, "--output", output)
    assert "sources" not in output.read_text()
    run_command("fit", table, "--target", "outcome", "--output", path, "--include-rows")
    run_command("explain", path, table, "--output", output, "--sources")
    assert "sources" in output.read_text()
    assert get_mode(path) == get_mode(output) == 0o600


def test_hashed_ids_keep_subject_effects(model):
    known = QUERIES.assign(client_id="client-0030")
    new = QUERIES.assign(client_id="client-9999")
    assert not np.allclose(model.predict_proba(known), model.predict_proba(new), atol=0.01)
    records = known.to_dict("records")
    for _ in range(2):  # The second pass reads the typed route's cache.
        assert not np.isnan(bind_queries(model._model, records).values).any()


def test_category_that_names_each_subject_is_hashed():
    records = [
        {"debt": record["debt"], "outcome": record["outcome"], "who": index // 8}
        | {"mailbox": f"box{index // 8}@example.org"}
        for index, record in enumerate(LOANS)
    ]
    model = fit_model(records, "fwpd", group="who", categorical=["mailbox"])
    data = model.export_file(include_rows=False).to_bytes()
    assert b"example.org" not in data
    restored = Model.from_file(ModelFile.from_bytes(data))
    assert_array_equal(bind_queries(restored, records[:9]).observed, 2)


@pytest.mark.parametrize("exact", [False, True])
def test_hashed_vocabulary_matches_like_plain_one(exact):
    categories = ["007", "7", "0012", "1.50", "Ann", "true", "10" * 19]
    plain = Vocabulary(categories, exact)
    hashed = HashedVocabulary(hash_categories(categories, exact, "salt"), exact, (), "salt")
    for text in [*categories, "07", "12", "12.0", "120", "1.5", "ANN", "TRUE", "10" * 18 + "11"]:
        assert hashed.find_code(text) == plain.find_code(text), text


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([20, 33, 47, 80], (10, 90)),
        ([1, 1, 1, 3, 5, 5], (1, 6)),
        ([0, 0, 0, 1, 1, 1], (0, 1)),
        ([5], (0, 10)),
    ],
)
def test_range_ends_at_no_rare_cell(values, expected):
    assert round_range(min(values), max(values), np.array(values, float)) == expected


def test_card_says_which_ignored_columns_are_stored():
    records = [
        record | {"client_id": f"c{index // 2}", "opened": f"2024-01-{1 + index % 28:02}"}
        for index, record in enumerate(LOANS[:100])
    ]
    model = fit_model(records, "fwpd", key="loan", time="day", ignore=["opened"])
    stored = {column.name for column in model.card.ignored if column.stored}
    assert stored == {"loan", "day", "client_id"}
    assert stored == {model.schema.key, *model.schema.metadata_columns.values()}
