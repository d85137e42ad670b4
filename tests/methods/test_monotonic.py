"""`options.monotonic` of `auto`."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gapfield import GapfieldClassifier
from gapfield.core.methods.auto import Auto
from gapfield.core.methods.auto.monotonic import expand_directions, list_ordered_leaves
from gapfield.core.methods.auto.options import AutoOptions
from gapfield.core.methods.auto.trees import FIRST_LEAF
from gapfield.core.progress import ignore_progress
from gapfield.core.samples import FeatureSpace, Lineage
from gapfield.core.validation.metrics import compute_log_loss
from tests.blobs import make_samples

ROUNDING_ERROR = 1e-5
MONOTONIC = {"class": "bad", "increasing": ["debt"], "decreasing": ["income"]}


def make_table(row_count, wave_height, seed=0):
    """Feature 0 raises the second class and feature 1 lowers it, apart from the waves."""
    rng = np.random.default_rng(seed)
    values = np.column_stack([rng.normal(size=(row_count, 3)), rng.integers(12, size=row_count)])
    x, y, z, codes = values.T
    logits = x * (1 + (z > 0)) - np.maximum(y, 0) + z**2 - codes % 3
    logits += wave_height * (np.sin(3 * x) + y * z)
    samples = make_samples(values, logits + rng.logistic(size=row_count) > 0, [0, 0, 0, 12])
    samples.values[rng.random(values.shape) < 0.15] = np.nan
    return samples


def fit_constrained(samples, directions):
    options = AutoOptions()
    options._directions = directions
    return Auto.fit(samples, options, ignore_progress).classifier


@cache
def get_classifier(row_count, reverse):
    sign = -1 if reverse else 1
    return fit_constrained(make_table(row_count, 2), {0: sign, 1: -sign})


def assert_monotonic(predict, query, feature, direction, extra_values=()):
    values = np.sort([*np.linspace(-4, 4, 200), *extra_values])
    queries = np.tile(query, (len(values), 1))
    queries[:, feature] = values
    memberships = direction * predict(queries)[:, 1]
    assert (np.maximum.accumulate(memberships) - memberships).max() < ROUNDING_ERROR


numbers = st.floats(allow_nan=False, allow_infinity=False) | st.floats(-3, 3)
cells = numbers | st.just(np.nan)


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("row_count", [40, 1500])
@settings(deadline=None, derandomize=True)
@given(st.tuples(cells, cells, cells, st.sampled_from([np.nan, *range(12)])), st.lists(numbers))
def test_membership_is_monotonic_for_any_values_and_gaps(row_count, reverse, query, values):
    predict, sign = get_classifier(row_count, reverse).predict_memberships, -1 if reverse else 1
    assert_monotonic(predict, query, 0, sign, values)
    assert_monotonic(predict, query, 1, -sign, values)


def test_every_feature_can_be_constrained():
    samples = make_table(300, 2)
    samples = make_samples(samples.values[:, :2], samples.labels)
    predict = fit_constrained(samples, {0: 1, 1: 1}).predict_memberships
    for other_value in (np.nan, -1.0, 0.5):
        for feature in range(2):
            assert_monotonic(predict, [other_value] * 2, feature, 1)


@pytest.mark.slow
def test_true_constraints_cost_little_log_loss():
    training, test = make_table(2000, 0), make_table(5000, 0, seed=1)
    constrained_loss, free_loss = (
        compute_log_loss(
            fit_constrained(training, directions).predict_memberships(test.values), test.labels
        )
        for directions in ({0: 1, 1: -1}, {})
    )
    assert constrained_loss < 1.02 * free_loss


def test_only_leaves_that_share_the_other_values_are_ordered():
    # Column 0 splits at 5. Column 1 then splits both halves at 3, and sends gaps to the lower leaf.
    leaves = FIRST_LEAF + np.arange(4)
    nodes = np.int32([[0, 1, 4, 1, 2], [1, 0, 3, *leaves[:2]], [1, 0, 3, *leaves[2:]]])
    for directions, expected in (([1, 0], {(0, 2), (1, 3)}), ([0, -1], {(1, 0), (3, 2)})):
        assert set(zip(*list_ordered_leaves(nodes, np.array(directions)), strict=True)) == expected


def test_direction_applies_to_the_input_derived_from_that_feature_alone():
    lineage = Lineage(np.array([[0, 0, 1, 0], [0, 0, 1, 1]]), np.arange(2))
    space = replace(FeatureSpace(np.zeros(4, np.int32), 2), lineage=lineage)
    assert_array_equal(expand_directions(space, {1: -1}), [0, 0, -1, 0])


def make_loans(class_names=("bad", "good")):
    samples = make_table(200, 2)
    frame = pd.DataFrame(samples.values[:, :3], columns=["debt", "income", "age"])
    labels = np.array(class_names)[(1 - samples.labels) * np.arange(200) % len(class_names)]
    return frame.assign(job=["clerk", "cook"] * 100, source="web"), labels


@pytest.mark.parametrize(
    ("label", "class_names"), [("bad", ("bad", "good")), (np.int64(1), (0, 1))]
)
def test_estimator_resolves_names_and_reports_the_option(label, class_names):
    frame, labels = make_loans(class_names)
    options = {"monotonic": MONOTONIC | {"class": label}}
    model = GapfieldClassifier(options=options).fit(frame, labels)
    assert model.card_["options"] == options
    for name, direction in (("debt", 1), ("income", -1)):
        queries = frame.iloc[[0] * 50].assign(**{name: np.linspace(-2, 2, 50)})
        memberships = direction * model.predict_proba(queries)[:, class_names.index(label)]
        assert np.diff(memberships).min() > -ROUNDING_ERROR


@pytest.mark.parametrize(
    ("monotonic", "message"),
    [
        (MONOTONIC | {"class": "ugly"}, "one of the classes 'bad', 'good', got 'ugly'"),
        (MONOTONIC | {"increasing": ["job"]}, "got 'job', which is categorical"),
        (MONOTONIC | {"increasing": ["source"]}, "got 'source', which is not a feature"),
        (MONOTONIC | {"increasing": ["dept"]}, "Did you mean 'debt'"),
        (MONOTONIC | {"increasing": ["Income"]}, "got both for 'income'"),
        (MONOTONIC | {"increasing": "debt"}, "valid list"),
        (MONOTONIC | {"rising": ["age"]}, "expected an object with 'class'"),
        ({"increasing": ["debt"]}, "expected an object with 'class'"),
        (True, "expected an object with 'class'"),
    ],
)
def test_invalid_constraints_are_rejected(monotonic, message):
    with pytest.raises(ValueError, match=message):
        GapfieldClassifier(options={"monotonic": monotonic}).fit(*make_loans())


def test_three_classes_are_rejected():
    with pytest.raises(ValueError, match="expected a target with 2 classes, got 3"):
        GapfieldClassifier(options={"monotonic": MONOTONIC}).fit(*make_loans(("bad", "ok", "good")))
