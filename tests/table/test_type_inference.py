import numpy as np
import pandas as pd
import pytest

from gapfield.core.errors import InputError
from tests.tables import (
    bind_queries,
    get_column_kinds,
    get_error_cells,
    get_feature_values,
    make_column_dataset,
    make_dataset,
    write_to_bytes,
)

MEASUREMENTS = [round(1.37 * row, 2) for row in range(40)]
SHUFFLED = np.random.default_rng(0).permutation(40).tolist()
SAMPLED_IDS = np.random.default_rng(0).choice(3_000, 400, replace=False).tolist()


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", [None] * 4, "all missing"),
        ("x", [3, 3.0, "3", 3], "constant"),
        ("x", ["a"] * 36 + [None] * 4, "constant"),
        ("x", ["ticked", None] * 20, "categorical"),
        ("x", ["41", 7, "NA", 2.5], "numeric"),
        ("x", [True, False, None, True], "categorical"),
        ("x", [1, 2, "3+", 1, 2, "3+"], "categorical"),
        ("x", [12, 24, 36, "48+"] * 5, "categorical"),
        ("x", ["10-14", "5-9", "0-4"] * 5, "categorical"),
        ("id", [7, 7, 9, 12], "identifier"),
        ("PatientID", ["a", "b", "c"], "identifier"),
        ("Sample Number", [*range(20)] * 2, "identifier"),
        ("visit number", [1, 2, 3] * 10, "numeric"),
        ("ID (mm)", [*range(18, 38)] * 2, "numeric"),
        ("id", MEASUREMENTS, "numeric"),
        ("ID", ["inner", "outer"] * 20, "categorical"),
        ("seqn", [row * row for row in SHUFFLED], "identifier"),
        ("PID", [row * row for row in SHUFFLED], "identifier"),
        ("paid", [row * row for row in SHUFFLED], "numeric"),
        ("policy_number", [row * row for row in SHUFFLED], "row number or identifier"),
        ("x", SAMPLED_IDS, "row number or identifier"),
        ("x", [*SAMPLED_IDS, *SAMPLED_IDS[:15]], "numeric"),
        ("region_id", [1, 2, 3, 4] * 10, "categorical"),
        (
            "diagnosis",
            ["401", "427", "038", "250.83", "599", "715", "820"] * 9 + ["V58"],
            "categorical",
        ),
        ("x", [*range(400, 430)] * 4 + ["V58", "E849", "V58"], "categorical"),
        ("x", [*range(99201, 99216)] * 4 + ["0001F"] * 3, "categorical"),
        ("lipid", MEASUREMENTS, "numeric"),
        ("body mass index", [21, 22, 23], "numeric"),
        ("x", [1000 + row + row // 10 for row in SHUFFLED], "row number or identifier"),
        ("age_at_entry", [20 + row for row in SHUFFLED], "numeric"),
        ("x", [f"K-{row}" for row in range(8)], "identifier or text: most values differ"),
        ("Name", ["Ann", "Bob", "Cy"], "identifier or text: most values differ"),
        ("x", [*range(10), "10+"] * 3, "categorical"),
        ("x", [row * row for row in SHUFFLED], "numeric"),
        ("x", [f"K-{row}" for row in SHUFFLED], "identifier or text: most values differ"),
        ("x", [f"seen again on visit {row}" for row in SHUFFLED], "text"),
        ("x", ["neither agree nor disagree", "agree"] * 20, "categorical"),
        ("description", ["as good as new", "worn at the rim"] * 20, "categorical"),
        (
            "comments",
            ["no blood was drawn"] * 9 + ["the nest was empty", "seen with one egg"],
            "text",
        ),
        ("x", ["None", None] * 20, "categorical"),
        ("x", ["01", "02", "11", "12"] * 5, "numeric"),
        ("uniqueid", [row * row for row in SHUFFLED], "row number or identifier"),
        ("size", ["0", "00", "1", "2"] * 5, "categorical"),
        ("month", ["01", "1", "02", "12"] * 5, "numeric"),
        ("x", [*map(str, MEASUREMENTS), *map("{:07.2f}".format, MEASUREMENTS)], "numeric"),
        ("ID", [f"{width} mm" for width in SHUFFLED], "numeric"),
        ("ID_mm", [*range(18, 38)] * 2, "numeric"),
        ("patient_nbr", [row * row for row in SHUFFLED], "identifier"),
        ("x", [f"CAD{1000 + row}" for row in SHUFFLED], "row number or identifier"),
        ("merchant_id", [*range(30), *[101, 102, 103, 104] * 10], "categorical"),
        ("x", ["2024-01-31", "3 Feb 2024", None], "datetime"),
    ],
)
def test_inferred_kind(name, cells, expected):
    assert get_column_kinds(make_column_dataset(cells, name))[name] == expected


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_tiny_table_keeps_its_columns(rows):
    records = [{"x": row, "colour": f"shade {row}", "y": "ab"[row % 2]} for row in range(rows)]
    assert get_column_kinds(make_dataset(records)) == {"x": "numeric", "colour": "categorical"}


def test_row_number_is_used_as_only_feature():
    assert get_column_kinds(make_dataset({"x": SHUFFLED, "y": [0, 1] * 20})) == {"x": "numeric"}


def test_no_features_error_lists_reasons():
    with pytest.raises(InputError, match=r"'id' \(identifier\), 'x' \(constant\)"):
        make_dataset({"id": [1, 2], "x": [5, 5], "y": [0, 1]})


@pytest.mark.parametrize("kind", ["numeric", "categorical"])
def test_declared_kind_overrides_identifier(kind):
    assert get_column_kinds(make_column_dataset(SHUFFLED, "id", **{kind: ["id"]}))["id"] == kind


@pytest.mark.parametrize(
    "invalid_cell", ["~0.5", "n.d.", True, float("inf"), "1e999", 10**400, [1], {"a": 1}, "#DIV/0!"]
)
def test_invalid_cell_among_numbers_is_reported_or_missing(invalid_cell):
    cells = [*MEASUREMENTS, invalid_cell]
    with pytest.raises(InputError) as exc_info:
        make_column_dataset(cells)
    assert get_error_cells(exc_info) == [(40, "x")]
    assert get_feature_values(make_column_dataset(cells, bad_values="missing"), "x") == MEASUREMENTS


@pytest.mark.parametrize("cells", [[63, 41, "old"], ["a", "b", ["c"]], ["a", "b", float("inf")]])
def test_bad_cell_is_reported_in_small_table(cells):
    with pytest.raises(InputError) as exc_info:
        make_column_dataset(cells)
    assert get_error_cells(exc_info) == [(2, "x")]


@pytest.mark.parametrize("numbers", [list(range(1, 10)), MEASUREMENTS[:8] * 5])
def test_text_among_measurements_is_rejected(numbers):
    with pytest.raises(InputError, match=r"'n\.d\.' is not a number"):
        make_column_dataset([*numbers, "n.d."])


def test_approximate_numbers_keep_column_numeric():
    with pytest.raises(InputError, match="15 cells in 'x'"):
        make_column_dataset([*MEASUREMENTS, *(f"~0.{digit}" for digit in range(15))])


@pytest.mark.parametrize("name", ["store_id", "patient", "CustomerNo"])
@pytest.mark.parametrize("format_id", [int, "S{}".format])
def test_repeating_id_accepts_new_values_without_warning(name, format_id):
    dataset = make_column_dataset([format_id(row % 20) for row in range(80)], name)
    feature = dataset.schema.features[-1]
    assert (feature.name, feature.kind, feature.identifier) == (name, "categorical", True)
    assert (dataset.schema.id_column, len(set(dataset.ids))) == (name, 20)
    queries = bind_queries(
        dataset.schema, [{name: format_id(7), "other": 1}, {name: format_id(99), "other": 1}]
    )
    assert [feature.decode(code) for code in queries.values[:, -1]] == [str(format_id(7)), None]
    assert (queries.notices, queries.unseen) == ((), {})


@pytest.mark.parametrize(
    ("name", "row_count", "is_subject"),
    [
        ("discharge_type_id", 80, False),
        ("CustomerStatusID", 80, False),
        ("ward_id", 400, False),
        ("ward_id", 80, True),
        ("patient_id", 400, True),
    ],
)
def test_lookup_code_is_a_category_and_no_subject(name, row_count, is_subject):
    schema = make_column_dataset([row % 20 for row in range(row_count)], name).schema
    assert schema.features[-1].kind == "categorical"
    assert (schema.features[-1].is_monitored, schema.id_column == name) == (
        not is_subject,
        is_subject,
    )


def test_words_in_subject_column_are_not_ids():
    schema = make_column_dataset(list("abcdefghijklmnopqrst") * 4, "family").schema
    assert schema.features[-1].is_monitored


@pytest.mark.parametrize("write", ["to_csv", "to_excel", "to_parquet", "to_json"])
def test_zero_padded_codes_stay_distinct(write):
    frame = pd.DataFrame({"x": ["0042", "042", "42", "17"] * 5, "y": [0, 1] * 10})
    dataset = make_dataset(write_to_bytes(getattr(frame, write)))
    assert dataset.schema.features[0].categories == ("17", "0042", "042", "42")
    assert bind_queries(dataset.schema, "x\n042\n0042\n42\n").values[:, 0].tolist() == [2, 1, 3]


@pytest.mark.parametrize("write", ["to_parquet", "to_feather"])
@pytest.mark.parametrize("cells", [["10", "20", "30"], [10, 20, 30]])
def test_dictionary_column_is_categorical(write, cells):
    frame = pd.DataFrame({"x": pd.Categorical(cells * 4), "y": [0, 1] * 6})
    assert get_column_kinds(make_dataset(write_to_bytes(getattr(frame, write)))) == {
        "x": "categorical"
    }


def test_sampled_inference_matches_full_inference():
    rows = range(9_000)
    columns = {
        "id": [f"K-{row}" for row in rows],
        "shop_id": [row // 3 for row in rows],
        "street": [f"K-{row // 3}" for row in rows],
        "price": [f"{row / 8} EUR" for row in rows],
        "y": [row % 2 for row in rows],
    }
    kinds = {"id": "identifier", "shop_id": "categorical", "street": "categorical"}
    assert get_column_kinds(make_dataset(columns)) == kinds | {"price": "numeric"}
