"""Detection of duplicates, subjects and temporal shift, and its false positives."""

from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_iris, load_wine, make_blobs, make_classification

from benchmarks.panels import Panel, WagePanel, repeat_rows
from gapfield.core.validation.related_rows import prepare_samples, ward
from gapfield.core.validation.related_rows.counters import find_counter_runs
from gapfield.core.validation.related_rows.statistics import RankedColumns
from gapfield.core.validation.related_rows.subjects import find_subjects
from tests.blobs import make_samples
from tests.validation.related_rows.tables import make_dataset, make_independent_table, make_table

PANELS = {
    "jittered": Panel(within_subject_std=0.03),
    "jittered twice": Panel(within_subject_std=0.05, mean_visit_count=2),
    "jittered in three features": Panel(within_subject_std=0.02, varying_count=3),
    "varying": Panel(within_subject_std=0.25),
    "varying, many visits": Panel(mean_visit_count=15),
    "varying, random labels": Panel(within_subject_std=0.25, signal=0),
    "varying, five classes": Panel(within_subject_std=0.25, class_count=5),
    "one constant": Panel(within_subject_std=1, constants=(0,)),
    "one constant, varying labels": Panel(within_subject_std=1, constants=(0,), label_varies=True),
    "coarse constants": Panel(varying_count=0, noise_count=4, constants=(50, 30, -2)),
    "categories": Panel(varying_count=0, noise_count=4, constants=(-5, -4, -3, -6, -4)),
}


def extract_samples_and_subjects(table):
    columns = [table[name].dictionary_encode().combine_chunks() for name in table.column_names]
    *features, subjects, labels = (column.indices.to_numpy() for column in columns)
    category_counts = [
        len(column.dictionary) * (column.type.value_type == pa.string()) for column in columns[:-2]
    ]
    values = [
        codes if category_counts[n] else table[n].to_numpy() for n, codes in enumerate(features)
    ]
    return make_samples(np.column_stack(values), labels, category_counts), subjects


def compute_pair_recall(actual, expected):
    """Return the fraction of pair_mask-subject row pairs that are in one group."""
    pair_mask = (expected[:, None] == expected) & ~np.eye(len(expected), dtype=bool)
    return (actual[:, None] == actual)[pair_mask].mean()


@pytest.mark.parametrize("name", PANELS)
def test_subjects_are_detected_without_id(name):
    samples, subjects = extract_samples_and_subjects(PANELS[name].generate_table(200, seed=3))
    groups = find_subjects(samples, [f"x{n}" for n in range(20)]).groups
    assert compute_pair_recall(groups, subjects) > 0.9
    assert len(np.unique(groups)) > 100


def test_near_duplicates_are_linked_across_blocks(monkeypatch):
    monkeypatch.setattr(ward, "MAX_PAIRS", 1_000_000)
    samples, subjects = extract_samples_and_subjects(
        Panel(within_subject_std=0.1).generate_table(800, seed=0)
    )
    groups = find_subjects(samples, range(10)).groups
    assert compute_pair_recall(groups, subjects) > 0.97
    assert len(np.unique(groups)) > 500


def test_near_duplicates_of_one_class_are_detected():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(800, 8))
    labels = (values[:, 0] + rng.logistic(size=800) > 2).astype(int)
    subjects = rng.permutation(np.repeat(np.arange(800), 1 + 4 * labels))
    jittered = values[subjects] + 0.03 * rng.normal(size=(len(subjects), 8))
    groups = find_subjects(make_samples(jittered, labels[subjects]), range(8)).groups
    assert compute_pair_recall(groups, subjects) > 0.95


def test_key_is_detected_with_very_unequal_subject_sizes():
    rng = np.random.default_rng(0)
    sizes = np.ceil(rng.lognormal(1, 1.4, 400)).astype(int).clip(max=150)
    subjects = rng.permutation(np.repeat(np.arange(400), sizes))
    values = np.column_stack([rng.normal(size=400)[subjects], rng.normal(size=(len(subjects), 3))])
    samples = make_samples(values, rng.integers(2, size=400)[subjects])
    assert find_subjects(samples, "abcd").key == ("a",)


def find_runs(samples):
    feature_indices = np.arange(samples.space.feature_count)
    return find_counter_runs(samples, RankedColumns.from_samples(samples, feature_indices))


def extract_wage_samples(table):
    frame = table.to_pandas()
    labels, subjects = (frame.pop(name).factorize()[0] for name in ("class", "subject_id"))
    return make_samples(frame.to_numpy(float), labels), subjects


@pytest.mark.parametrize(
    ("panel", "min_recall"),
    [
        (WagePanel(), 0.75),
        (WagePanel(has_year=True), 0.75),
        (WagePanel(mean_visit_count=3), 0.75),
        (WagePanel(missing_share=0.05), 0.5),
    ],
)
def test_counter_runs_contain_most_pairs_of_a_subject(panel, min_recall):
    samples, subjects = extract_wage_samples(panel.generate_table(400, seed=1))
    groups = find_runs(samples)
    assert compute_pair_recall(groups, subjects) > min_recall
    assert len(np.unique(groups)) > 150


@pytest.mark.parametrize("row_count", [100, 400, 3000])
def test_independent_rows_have_no_counter(row_count):
    tables = [WagePanel(mean_visit_count=1).generate_table(row_count, seed) for seed in range(10)]
    assert all(find_runs(extract_wage_samples(table)[0]) is None for table in tables)


@pytest.mark.parametrize("kept_fraction", [1, 0.7])
def test_grid_has_no_counter(kept_fraction):
    grid = np.array(list(product(range(24), range(14), range(4), range(3))))
    grid = grid[np.random.default_rng(0).random(len(grid)) < kept_fraction]
    assert find_runs(make_samples(grid, grid[:, 1] * grid[:, 2] % 2)) is None


def test_month_and_day_form_one_key():
    rng = np.random.default_rng(0)
    days = rng.integers(336, size=8000)
    signal = rng.normal(size=8000)
    labels = signal + rng.normal(size=336)[days] + rng.logistic(size=8000) > 0
    prepared = prepare_samples(
        make_dataset(make_table(labels, month=days // 28, day=days % 28, x=signal))
    )
    assert len(np.unique(prepared.samples.groups)) == 336
    assert prepared.split.by == "similar_rows"
    assert "'month'" in prepared.notices[0].message
    assert "'day'" in prepared.notices[0].message


def test_numeric_key_is_reported_and_kept_as_feature():
    table = PANELS["one constant"].generate_table(150, seed=0).drop_columns("subject_id")
    prepared = prepare_samples(make_dataset(table))
    assert (prepared.split.by, prepared.split.column) == ("group", "x10")
    assert [(notice.code, notice.field) for notice in prepared.notices] == [("related_rows", "x10")]
    assert prepared.samples.id_feature_index is None


def test_categorical_id_is_detected_under_any_name():
    table = (
        Panel(within_subject_std=1)
        .generate_table(150, seed=0)
        .rename_columns({"subject_id": "who"})
    )
    prepared = prepare_samples(make_dataset(table, categorical=["who"]))
    assert (prepared.split.by, prepared.split.column) == ("group", "who")
    assert prepared.samples.id_feature_index is not None


def test_unrelated_id_column_does_not_prevent_detection():
    table = PANELS["one constant"].generate_table(150, seed=0).drop_columns("subject_id")
    doctors = np.random.default_rng(0).integers(20, size=len(table))
    table = table.append_column("doctor_id", [[f"D{doctor}" for doctor in doctors]])
    assert prepare_samples(make_dataset(table)).split.column == "x10"


def generate_independent_tables():
    rng = np.random.default_rng(0)
    for load in (load_iris, load_wine, load_digits):
        yield load.__name__, *load(return_X_y=True)
    yield "clusters", *make_classification(1500, 12, n_informative=6, n_classes=4, random_state=0)
    yield "blobs", *make_blobs(600, 5, centers=30, random_state=0)
    codes = rng.integers(3, size=(2000, 5))
    yield "few values", codes, codes[:, 0] * codes[:, 1] + rng.logistic(size=2000) > 1
    yield "one-hot", np.eye(3)[codes].reshape(2000, -1), codes[:, 0] + rng.logistic(size=2000) > 1
    yield "a rule on few values", codes, codes[:, 0] * codes[:, 1] > codes[:, 2]
    grid = np.array(list(product(range(5), repeat=4)))
    yield "a full grid", grid, grid[:, 0] * grid[:, 1] > grid[:, 2] * grid[:, 3]
    rounded = rng.normal(size=(3000, 4)).round(1)
    yield "rounded", rounded, np.sin(2 * rounded[:, 0]) * rounded[:, 1] > 0


@pytest.mark.parametrize("case", list(generate_independent_tables()), ids=lambda case: case[0])
def test_independent_rows_are_unchanged(case):
    _, values, labels = case
    dataset = make_dataset(
        make_table(labels, **{f"x{n}": column for n, column in enumerate(values.T)})
    )
    prepared = prepare_samples(dataset)
    assert (prepared.split.by, prepared.notices) == ("rows", ())
    assert len(prepared.samples) == len(dataset)
    assert prepared.samples.groups is None
    assert prepared.samples.weights is None


@pytest.mark.parametrize("cell_type", [str, int])
def test_high_cardinality_category_is_not_a_subject(cell_type):
    rng = np.random.default_rng(0)
    airports = rng.integers(100, size=4000)
    labels = rng.normal(size=100)[airports] + rng.logistic(size=4000) > 0
    columns = {"airport": [f"A{n}" if cell_type is str else n for n in airports.tolist()]}
    columns |= {f"x{n}": rng.normal(size=4000) for n in range(6)}
    if cell_type is str:
        columns["latitude"] = rng.random(100)[airports]
    assert prepare_samples(make_dataset(make_table(labels, **columns))).split.by == "rows"


@pytest.mark.parametrize("decimals", [3, 0])
def test_self_appended_table_is_deduplicated(decimals):
    table = make_independent_table(400, seed=0, decimals=decimals, feature_count=3)
    once, twice = (prepare_samples(make_dataset(pa.concat_tables([table] * n))) for n in (1, 2))
    assert_array_equal(twice.samples.values, once.samples.values)
    assert twice.samples.weights is None
    assert [notice.code for notice in twice.notices] == ["copied_rows"]


def test_randomly_repeated_rows_are_deduplicated():
    table = make_independent_table(400, seed=0)
    original, duplicated = (
        prepare_samples(make_dataset(table)),
        prepare_samples(make_dataset(repeat_rows(table, 3, seed=0))),
    )
    assert_array_equal(duplicated.samples.values, original.samples.values)
    assert duplicated.samples.weights is None
    assert duplicated.split.by == "similar_rows"


def test_class_duplicates_weight_fitting_but_not_scoring():
    table = make_independent_table(400, seed=0)
    positive = table.filter(pa.compute.equal(table["class"], 1))
    dataset = make_dataset(pa.concat_tables([table, repeat_rows(positive, 2, seed=0)]))
    prepared = prepare_samples(dataset)
    assert len(prepared.samples) == 400
    assert_allclose(prepared.samples.class_prior, dataset.to_samples().class_prior)
    assert_array_equal(prepared.scoring_weights, 1)


@pytest.mark.parametrize("has_shift", [True, False])
def test_date_column_is_reported_only_with_temporal_shift(has_shift):
    rng = np.random.default_rng(0)
    days, values = rng.integers(700, size=1500), rng.normal(size=(2, 1500))
    labels = 2 * values[(days > 450) & has_shift | 0, np.arange(1500)] + rng.logistic(size=1500) > 0
    dates = (np.datetime64("2024-01-01") + days).astype(str)
    prepared = prepare_samples(
        make_dataset(make_table(labels, a=values[0], b=values[1], opened=dates))
    )
    notices = prepared.notices
    assert [(notice.code, notice.field) for notice in notices] == [
        ("changes_over_time", "opened")
    ] * has_shift
    assert prepared.split.by == ("time" if has_shift else "rows")
    assert (prepared.samples.times is not None) == has_shift


def test_extreme_and_missing_values_raise_no_floating_point_error():
    rng = np.random.default_rng(0)
    values = rng.choice([-1.7e308, 0, 1e-300, 1.7e308, np.nan], (300, 4)) * rng.random((300, 4))
    values[:, 0], values[1:, 1], values[:40] = np.nan, np.nan, np.nan
    samples = make_samples(values, rng.integers(-1, 2, 300))
    with np.errstate(all="raise", under="ignore"):
        assert find_subjects(samples, "abcd") is None
