import numpy as np
import pytest
from sklearn.datasets import load_diabetes

from gapfield.core.errors import InputError
from tests.tables import (
    bind_queries,
    get_feature_values,
    get_warning_codes,
    make_column_dataset,
    make_dataset,
)


def infer_categories(cells, **rules):
    return make_column_dataset(cells, **rules).schema.features[-1].categories


def infer_classes(labels, **rules):
    return make_dataset(
        {"x": [row + 0.5 for row in range(len(labels))], "y": labels}, **rules
    ).schema.classes


def test_case_variants_are_merged_and_reported():
    dataset = make_column_dataset(["Male", "male ", "MALE", "Male", "f"])
    assert get_feature_values(dataset, "x") == ["Male"] * 4 + ["f"]
    assert get_warning_codes(dataset) == ["merged_spellings"]


def test_significant_case_is_kept():
    assert infer_categories(["hAd", "had", "hid"]) == ("hAd", "had", "hid")
    assert infer_categories(["AA", "Aa", "aa"]) == ("AA", "Aa", "aa")
    assert infer_categories(["M", "m", "f"], categorical=["x"]) == ("M", "f", "m")


def test_numeric_categories_are_normalized():
    cells = [7, 7.0, "7.0", "007", "1e+05", 100_000]
    assert infer_categories(cells, categorical=["x"]) == ("007", "7", "100000")


@pytest.mark.parametrize(
    "labels",
    [
        (2, 10),
        (False, True),
        ("001", "1"),
        ("1.0", "2.0"),
        ("False", "True"),
        ("WAHR", "maybe", "true"),
        (2**53, 2**53 + 1),
        (0.5, 1),
        (1, "other", True),
    ],
)
def test_label_types_round_trip(labels):
    assert repr(infer_classes([*labels, *labels])) == repr(labels)


def test_equal_labels_are_one_class():
    assert repr(infer_classes([1, 1.0, "1", 2])) == "(1, 2)"
    assert infer_classes(["Ill", "ill", "ill ", "ill.", "well"]) == ("ill", "well")


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        ("1 1.0 2", (1, 2)),
        ("TRUE FALSE", (False, True)),
        ("001 002", ("001", "002")),
        ("1 2 3+", ("1", "2", "3+")),
        ("9007199254740993 9007199254740992", (2**53, 2**53 + 1)),
    ],
)
def test_text_labels_get_json_types(written, labels):
    text = "x,y\n" + "".join(f"{row}.5,{label}\n" for row, label in enumerate(written.split()))
    assert repr(make_dataset(text).schema.classes) == repr(labels)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["a", "a", None], "only one class"),
        ([None, None], "no label in any row"),
        ([1.5, 2.25, 3.1, 4.7], "a measurement"),
        (list(range(100, 130)), "a measurement"),
        ([310_000, 125_500, 98_000, 410_000, 275_000], "a measurement"),
        (load_diabetes().target.tolist(), "a measurement"),
        ([f"case {row}" for row in range(30)], "an identifier"),
    ],
)
def test_non_class_target_is_rejected(labels, cause):
    with pytest.raises(InputError, match=cause):
        infer_classes(labels)


@pytest.mark.parametrize(
    "labels", [[200, 404, 500], list(range(10)), [*range(40), *range(20)], [*range(0, 90, 3)] * 2]
)
def test_numbered_classes_may_be_small(labels):
    assert set(infer_classes(labels)) == set(labels)


def test_declared_target_skips_measurement_check():
    assert infer_classes([1.5, 2.25, 3.1], categorical=["y"]) == (1.5, 2.25, 3.1)


def test_default_markers_are_missing_in_text_files():
    cells = ["", " na ", "N/A", "nan", "NULL", "?", "#n/a", "None", "red"]
    dataset = make_dataset(
        "x,y\n" + "".join(f"{cell},{row % 2}\n" for row, cell in enumerate(cells))
    )
    assert get_feature_values(dataset, "x") == ["None", "red"]
    assert dataset.notices[0].message.startswith("7 cells counted as missing: 1 empty")


def test_typed_format_keeps_na_as_category():
    assert infer_categories(["NA", "EU", None, ""]) == ("EU", "NA")


def test_missing_values_apply_to_all_columns_or_one():
    text = "area,x,y\nNA,-999.0,a\nEU,1,b\n-,2,a\nAS,NA,b\n"
    by_column = make_dataset(text, missing_values={"area": ["-"]})
    assert (get_feature_values(by_column, "area"), get_feature_values(by_column, "x")) == (
        ["AS", "EU", "NA"],
        [-999, 1, 2],
    )
    for_all = make_dataset(text, missing_values=["-999", "na"])
    assert (get_feature_values(for_all, "area"), get_feature_values(for_all, "x")) == (
        ["-", "AS", "EU"],
        [1, 2],
    )


def test_numbers_are_rounded_to_15_digits():
    rng = np.random.default_rng(0)
    numbers = rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-7.9, 8.9, 20_000)
    expected = sorted(float(f"{number:.15g}") for number in numbers)
    assert get_feature_values(make_column_dataset(numbers.tolist()), "x") == expected


def test_extreme_numbers_keep_all_digits():
    numbers = [-1.7e308, 1e-300, 1.7e12 + 0.001, 1.7e12 + 0.002, 1.7e308]
    assert get_feature_values(make_column_dataset(numbers), "x") == numbers


def build_csv(labels, other="1"):
    rows = (f"{row}.5,{other},{label}\n" for row, label in enumerate(labels.split() * 3))
    return "x,z,y\n" + "".join(rows)


@pytest.mark.parametrize(
    "labels", ["EU APAC NA", "eu na", "ASIA EUROPE NA", "ZA BW NA USA", "K Cl Mg Na"]
)
def test_na_among_codes_is_a_category(labels):
    dataset = make_dataset(build_csv(labels))
    assert set(dataset.schema.classes) == set(labels.split())
    assert bind_queries(dataset.schema, build_csv(labels), labelled=True).labels.min() == 0
    as_feature = make_dataset(build_csv(labels).replace("x,z,y", "y,z,x"), categorical=["y"])
    assert set(get_feature_values(as_feature, "x")) == set(labels.split())


@pytest.mark.parametrize(
    ("labels", "other"),
    [
        ("yes no NA", "1"),
        ("M F NA", "1"),
        ("YES NO NA", "1"),
        ("CA NY NA", "NA"),
        ("ZA BW NA", "NA"),
        ("CA NY NA", "1"),
        ("AA AG NA", "1"),
        ("1 2 .", "1"),
    ],
)
def test_na_and_dot_are_otherwise_missing(labels, other):
    schema = make_dataset(build_csv(labels, other)).schema
    assert set(schema.class_names) == set(labels.split()[:2])
    assert bind_queries(schema, build_csv(labels), labelled=True).labels[2] == -1


def test_na_category_persists_in_refit():
    schema = make_dataset(build_csv("EU AS NA")).schema
    assert make_dataset(build_csv("AS NA"), like=schema).schema.classes == ("AS", "NA")
    assert make_dataset(build_csv("EU AS NA"), missing_values=["NA"]).schema.classes == ("AS", "EU")


@pytest.mark.parametrize(
    "labels",
    [
        np.random.default_rng(0).normal(50, 12, 1_500).round().astype(int).tolist(),
        np.random.default_rng(0).binomial(200, 0.1, 3_000).tolist(),
        [*range(18, 80)] * 10,
        [f"{mass} kg" for mass in range(50, 99)] * 10,
        [*map(str, range(18, 90)), "90+"] * 10,
    ],
)
def test_quantity_target_is_rejected_unless_declared(labels):
    with pytest.raises(InputError, match="a measurement"):
        infer_classes(labels)
    assert len(infer_classes(labels, categorical=["y"])) == len(set(labels))


@pytest.mark.parametrize("first", [0, 1, 2, 1_000])
def test_many_numbered_classes_are_accepted(first):
    sizes = 200 // np.arange(1, 61)
    assert len(infer_classes(np.repeat(np.arange(first, first + 60), sizes).tolist())) == 60


def test_rare_category_binds_as_unseen():
    dataset = make_column_dataset(["red", "blue"] * 20 + ["secret", "Pair", "Pair"])
    assert dataset.schema.features[-1].rare == ("Pair", "secret")
    assert np.isnan(dataset.to_samples().values).sum() == 3
    assert "secret" in get_feature_values(dataset, "x")
    for build_source in (lambda category: [{"x": category}], "x\n{}\n".format):
        queries = [
            bind_queries(dataset.schema, build_source(category))
            for category in ("absent", "secret", "pair")
        ]
        assert len({repr(result) for result in queries}) == 1


@pytest.mark.parametrize("cells", [["m", "m", "m", "f"], [*"abcdefgh"] * 2])
def test_small_table_keeps_rare_categories(cells):
    assert make_column_dataset(cells).schema.features[-1].rare == ()


def test_mostly_rare_categories_warn():
    assert get_warning_codes(make_column_dataset([f"k{row // 2}" for row in range(60)])) == [
        "rare_categories"
    ]
    assert get_warning_codes(make_column_dataset(["red", "red", "blue"] * 20 + ["tan"])) == []
