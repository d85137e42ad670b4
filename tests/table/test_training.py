import pytest

from gapfield.core.errors import InputError, LimitError
from gapfield.core.options import TableRules
from gapfield.core.table.limits import Limits
from gapfield.core.table.training import build_dataset, revise_dataset
from tests.tables import (
    LIMITS,
    get_column_kinds,
    get_error_cells,
    get_feature_values,
    get_warning_codes,
    make_dataset,
    make_raw_table,
)

ROWS = [
    {"visit": 1, "zip": "01234", "age": 63, "y": "ill"},
    {"visit": 2, "zip": "98101", "age": 41, "y": "well"},
    {"visit": 3, "zip": "55555", "age": 50, "y": "other"},
]


def build_keyed_dataset(rows):
    return make_dataset(rows, key="visit", categorical=["zip"])


def revise_rows(stored, rows=None, remove=(), limits=LIMITS, **rules):
    return revise_dataset(
        stored, rows and make_raw_table(rows), remove, TableRules(**rules), limits
    )


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"target": None}, "'target' is required"),
        ({"target": "agee"}, "Did you mean 'age'"),
        ({"ignore": ["nothing"]}, "'ignore' names 'nothing'"),
        ({"numeric": ["age"], "categorical": ["Age"]}, "roles numeric and categorical"),
        ({"ignore": ["y"]}, "roles ignore and target"),
    ],
)
def test_invalid_rules_are_rejected(rules, cause):
    with pytest.raises(InputError, match=cause):
        make_dataset(ROWS, **rules)


def test_field_name_variants_are_merged():
    records = [{"age": 1, "y": 0}, {"Age": 2, "y": 1}, {"age": 3, "y": 1}]
    assert get_feature_values(make_dataset(records), "age") == [1, 2, 3]
    assert set(get_column_kinds(make_dataset({"t": [1, 2], "T": [5, 3], "y": [0, 1]}))) == {
        "t",
        "T",
    }


def test_class_limit_is_enforced():
    with pytest.raises(LimitError, match=r"limit is .* classes"):
        build_dataset(make_raw_table(ROWS), TableRules("y"), Limits(max_classes=2))


def test_like_keeps_kinds_categories_and_constant_features():
    text = "Visit,ZIP,Age ,y\n7,1234,50,ILL\n8,98101,50,WELL\n"
    dataset = make_dataset(text, target=None, like=build_keyed_dataset(ROWS).schema)
    assert get_column_kinds(dataset) == {"age": "numeric", "zip": "categorical", "visit": "key"}
    assert get_feature_values(dataset, "zip") == ["01234", "98101"]
    assert dataset.schema.classes == ("ill", "well")


def test_like_with_same_table_keeps_version():
    assert (
        make_dataset(ROWS, like=build_keyed_dataset(ROWS).schema).version
        == build_keyed_dataset(ROWS).version
    )


@pytest.mark.parametrize(
    ("rows", "rules", "cause"),
    [
        ([{"visit": 1, "zip": "1", "y": "ill"}], {}, "lacks 'age'"),
        ([row | {"height": 2} for row in ROWS], {}, "no column 'height'"),
        ([row | {"age": "old"} for row in ROWS], {}, "'old' is not a number"),
        (ROWS, {"categorical": ["age"]}, "another role"),
        (ROWS, {"ignore": ["age"]}, "another role"),
    ],
)
def test_like_rejects_changed_schema(rows, rules, cause):
    with pytest.raises(InputError, match=cause):
        make_dataset(rows, like=build_keyed_dataset(ROWS).schema, **rules)


def test_refit_keeps_version():
    assert revise_rows(build_keyed_dataset(ROWS)).version == build_keyed_dataset(ROWS).version


def test_append_equals_full_table():
    added_rows = [{"zip": "00001", "visit": 9, "y": "new"}, ROWS[0]]
    stored = make_dataset(ROWS, categorical=["zip"])
    assert (
        revise_rows(stored, added_rows).version
        == make_dataset(ROWS + added_rows, categorical=["zip"]).version
    )


def test_replace_and_remove_by_key():
    new = {"visit": "2", "zip": "77777", "age": 42, "y": "well"}
    dataset = revise_rows(build_keyed_dataset(ROWS), [new], remove=[3.0, 99])
    assert dataset.version == build_keyed_dataset([ROWS[0], new]).version
    assert get_warning_codes(dataset) == ["unknown_keys"]
    assert b"55555" not in dataset.to_bytes()


def test_keys_must_be_present_and_unique():
    with pytest.raises(InputError) as exc_info:
        build_keyed_dataset([*ROWS, ROWS[0], ROWS[1] | {"visit": None}])
    assert get_error_cells(exc_info) == [(0, "visit"), (3, "visit"), (4, "visit")]


def test_invalid_revision_is_rejected():
    with pytest.raises(InputError, match="no key"):
        revise_rows(make_dataset(ROWS), remove=[1])
    with pytest.raises(InputError, match="no label in any row"):
        revise_rows(build_keyed_dataset(ROWS), remove=[1, 2, 3])
    with pytest.raises(LimitError, match="training rows"):
        revise_rows(make_dataset(ROWS), ROWS, limits=Limits(max_rows=5))
