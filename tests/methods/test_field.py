from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.methods.field import Efc, Gfc
from gapfield.core.methods.field.options import EfcOptions, GfcOptions
from gapfield.core.methods.field.sources import MAX_RECIPIENTS
from gapfield.core.validation.metrics import compute_accuracy, compute_log_loss
from tests import naive
from tests.blobs import fit_classifier, make_blob_samples, make_samples

NAN = np.nan
EQUATION_5_OPTIONS = {"p": 2, "falloff": 1, "step": 1e-3, "max_steps": 0, "calibrate": False}
PAPER_OPTIONS = {"p": 2, "falloff": 1, "step": 1e-3, "calibrate": False}


def build_reference(model):
    arrays, settings = model.arrays, model.settings
    class_count = len(arrays["starts"]) - 2
    labels = np.repeat([*range(class_count), naive.UNLABELED], np.diff(arrays["starts"]))
    law = (settings.p, settings.falloff, settings.step)
    return naive.Field(
        arrays["sources"], labels, arrays["charges"], model.field.categorical_mask, class_count, law
    )


@pytest.mark.parametrize("method", ["efc", "gfc"])
def test_zero_steps_match_equation_5(method):
    model = fit_classifier(
        method, make_samples([[0, 0], [10, 0], [10, 2]], [0, 1, 1]), **EQUATION_5_OPTIONS
    )
    near, far = 1 / 0.25, 1 / 0.75 + 1 / 1.25
    actual = model.predict_memberships(np.array([[2.5, 0], [2.5, NAN]]))
    assert_allclose(actual[:, 0], [near / (near + far), 0.6], rtol=1e-5)


def test_mean_queries_are_imputed_from_training_rows():
    samples = make_samples([[0, 0, 1], [1, 3, 1], [2, 9, 0]], [0, 1, 1], [0, 0, 2])
    model = fit_classifier("efc", samples, missing_queries="mean", **EQUATION_5_OPTIONS)
    incomplete, imputed = model.predict_memberships(np.array([[0.2, NAN, NAN], [0.2, 4, 1]]))
    assert_allclose(incomplete, imputed, rtol=1e-6)


def test_sources_are_imputed_with_class_mean_or_overall_mean():
    rows = [[0, 0, 2], [4, 1, 2], [NAN, 0.5, NAN], [8, NAN, 0], [NAN, NAN, 0], [4, NAN, 0]]
    model = fit_classifier("efc", make_samples(rows, [0, 0, 0, 1, 1, 1], [0, 0, 3]))
    assert_allclose(model.arrays["sources"][[2, 4]], [[0.25, 0.5, 2], [0.75, 0.5, 0]])


@pytest.mark.parametrize(
    ("options", "indices", "charges"),
    [
        ({"missing_features": "drop", "missing_labels": "drop"}, [0, 1, 3], [1, 1, 1]),
        (
            {"missing_features": "redistribute", "missing_labels": "drop"},
            [0, 1, 3],
            [1.75, 1.25, 1],
        ),
        (
            {"missing_features": "drop", "missing_labels": "redistribute"},
            [0, 1, 3],
            [1.4, 1.4, 1.2],
        ),
        ({"missing_features": "drop", "missing_labels": "gravity"}, [0, 1, 3, 4], [1, 1, 1, 1]),
    ],
)
def test_missing_options_determine_sources_and_charges(options, indices, charges):
    samples = make_samples([[0, 0], [4, 0], [1, NAN], [6, 0], [2, 0]], [0, 0, 0, 1, -1])
    model = fit_classifier("efc", samples, **options)
    assert_array_equal(model.source_row_indices, indices)
    assert_allclose(model.arrays["charges"], charges, rtol=1e-5)


@pytest.mark.parametrize("missing_labels", ["redistribute", "gravity"])
@pytest.mark.parametrize("row_count", [40, 4 * MAX_RECIPIENTS])
def test_redistribution_conserves_charge(row_count, missing_labels):
    samples = make_blob_samples(
        row_count, categorical_count=1, missing_rate=0.1, unlabeled_rate=0.2
    )
    options = {"missing_features": "redistribute", "missing_labels": missing_labels}
    charges = fit_classifier("gfc", samples, **options, **EQUATION_5_OPTIONS).arrays["charges"]
    assert len(charges) < row_count
    assert charges.sum() == pytest.approx(row_count, rel=1e-5)


@pytest.mark.parametrize("missing_features", ["redistribute", "drop"])
def test_class_without_complete_rows_keeps_most_complete_row(missing_features):
    samples = make_samples([[0, 0, 0], [NAN, NAN, 8], [9, 8, NAN], [NAN, NAN, 10]], [0, 1, 1, 1])
    model = fit_classifier("efc", samples, missing_features=missing_features)
    assert_array_equal(model.source_row_indices, [0, 2])
    assert_allclose(model.arrays["sources"][1], [1, 1, 0.9])


def test_corner_q_is_minimum_for_inward_forces():
    model = fit_classifier("efc", make_blob_samples(numeric_count=3), **EQUATION_5_OPTIONS)
    reference, q = build_reference(model), model.parameters["q"]
    corners = np.array(list(product([0.0, 1.0], repeat=3)))

    def compute_outward_force(q):
        return max(reference.compute_force(corner, q) @ (corner - 0.5) for corner in corners)

    assert compute_outward_force(q) < 0 < compute_outward_force(q / 1.02)


def test_balance_q_solves_equation_8_and_is_at_least_2():
    model = fit_classifier(
        "efc", make_blob_samples(class_count=6), q="balance", **EQUATION_5_OPTIONS
    )
    assert model.parameters["q"] == pytest.approx(
        build_reference(model).solve_balance_q(), rel=1e-4
    )
    assert model.parameters["q"] > 2
    assert fit_classifier("efc", make_blob_samples(), q="balance", falloff=30).parameters["q"] == 2


def test_efc_and_gfc_differ_and_gfc_has_no_q():
    options = EQUATION_5_OPTIONS | {"max_steps": 30}
    efc, gfc = (
        fit_classifier("efc", make_blob_samples(), q=3, **options),
        fit_classifier("gfc", make_blob_samples(), **options),
    )
    queries = make_blob_samples(seed=1).values
    assert np.abs(efc.predict_memberships(queries) - gfc.predict_memberships(queries)).max() > 0.1
    assert efc.parameters["q"] == 3
    assert "q" not in gfc.parameters


def test_calibration_lowers_log_loss_and_preserves_labels():
    samples, queries = (
        make_blob_samples(300, class_count=8),
        make_blob_samples(600, class_count=8, missing_rate=0.3, seed=1),
    )
    calibrated, raw = (
        fit_classifier(
            "efc", samples, falloff=8, step=0.01, calibrate=calibrate
        ).predict_memberships(queries.values)
        for calibrate in (True, False)
    )
    assert_array_equal(calibrated.argmax(axis=1), raw.argmax(axis=1))
    assert compute_log_loss(calibrated, queries.labels) < compute_log_loss(raw, queries.labels) / 2


def test_law_tuned_on_sparse_rows_suits_complete_queries():
    rng = np.random.default_rng(0)
    labels = (np.arange(600) % 3 == 0).astype(int)
    values = rng.normal(size=(600, 40)) + labels[:, None]
    values[:300][rng.random((300, 40)) < 0.9] = np.nan
    model = fit_classifier("efc", make_samples(values[:300], labels[:300]))
    assert compute_accuracy(model.predict_memberships(values[300:]), labels[300:]) > 0.9


def test_default_max_steps_decreases_with_table_size():
    samples = make_blob_samples(60_000, numeric_count=50)
    law = {"p": 2, "falloff": 16, "step": 0.1, "calibrate": False}
    assert Gfc.train(samples, GfcOptions(**law)).parameters["max_steps"] == 10
    assert Gfc.train(samples, GfcOptions(**law, max_steps=20)).parameters["max_steps"] == 20


def make_rare_cluster(seed):
    rng, labels = np.random.default_rng(seed), np.arange(2_040) < 40
    return make_samples(rng.normal(size=(2_040, 4)) + 10 * labels[:, None], labels)


@pytest.mark.parametrize("method", ["efc", "gfc"])
def test_paper_options_predict_nearest_source_label(method):
    samples = make_rare_cluster(0)
    model = fit_classifier(method, samples, **PAPER_OPTIONS)
    assert model.parameters["answer"] == "source"
    assert_array_equal(model.predict_memberships(samples.values), np.eye(2)[samples.labels])


def test_source_answer_beats_potential_on_rare_cluster():
    samples, queries = make_rare_cluster(0), make_rare_cluster(1).values[:40]
    assert (
        fit_classifier("gfc", samples, **PAPER_OPTIONS).predict_memberships(queries)[:, 1].mean()
        > 0.8
    )
    by_potential = fit_classifier(
        "gfc", samples, **PAPER_OPTIONS, answer="potential"
    ).predict_memberships(queries)
    assert by_potential[:, 1].mean() < 0.6


@pytest.mark.parametrize("method", ["efc", "gfc"])
def test_paper_options_match_fixed_step_walk(method):
    model = fit_classifier(
        method, make_blob_samples(90, numeric_count=2), **PAPER_OPTIONS | {"step": 0.01}
    )
    reference, queries, labels = (
        build_reference(model),
        make_blob_samples(60, numeric_count=2, seed=1).values,
        [],
    )
    for position in model.scaling.transform(queries).astype(float):
        for _ in range(300):
            if reference.compute_r(position).min() <= reference.step:
                break
            force = reference.compute_force(position, model.parameters.get("q"))
            position += reference.step * force / np.sqrt(force @ force)
        labels.append(reference.labels[reference.compute_r(position).argmin()])
    assert compute_accuracy(model.predict_memberships(queries), np.array(labels)) > 0.9


def test_incomplete_query_uses_equation_5_with_paper_options():
    queries = make_blob_samples(seed=1).values
    queries[:, 0] = NAN
    by_source, by_potential = (
        fit_classifier("efc", make_blob_samples(), **PAPER_OPTIONS, answer=answer)
        for answer in ("source", "potential")
    )
    assert_array_equal(
        by_source.predict_memberships(queries), by_potential.predict_memberships(queries)
    )


@pytest.mark.parametrize("missing_features", ["class_mean", "redistribute"])
def test_weight_equals_duplicate_count(missing_features):
    samples = make_blob_samples(40, categorical_count=1, missing_rate=0.1, unlabeled_rate=0.1)
    weights, queries = (
        1.0 + np.arange(40) % 4,
        make_blob_samples(categorical_count=1, seed=1).values,
    )
    copies = samples.take(np.repeat(np.arange(40), weights.astype(int)))
    weighted, copied = (
        fit_classifier(
            "efc", training, missing_features=missing_features, **EQUATION_5_OPTIONS
        ).predict_memberships(queries)
        for training in (replace(samples, weights=weights), copies)
    )
    assert_allclose(weighted, copied, atol=1e-5)


def test_balance_q_excludes_own_group():
    samples, indices = make_blob_samples(60, class_count=6), np.repeat(np.arange(60), 4)
    copies = replace(samples.take(indices), groups=indices.astype(np.int32))
    once, grouped = (
        fit_classifier("efc", training, q="balance", **EQUATION_5_OPTIONS).q
        for training in (samples, copies)
    )
    assert grouped == pytest.approx(once, rel=1e-4)
    assert once > 2


def test_nonconverging_walks_reduce_max_steps():
    rng = np.random.default_rng(0)
    noise = make_samples(rng.normal(size=(200, 60)), np.arange(200) % 3)
    tiny_step = {"falloff": 1, "step": 1e-9, "max_steps": 1000}
    assert Efc.train(noise, EfcOptions(p=0.7, **tiny_step)).parameters["max_steps"] == 30
    assert (
        Gfc.train(make_blob_samples(), GfcOptions(p=2, **tiny_step)).parameters["max_steps"] == 1000
    )


def test_estimated_cost_increases_with_walk_length():
    short, long = (
        fit_classifier("efc", make_blob_samples(), p=2, falloff=4, step=step)
        for step in (0.2, 1e-9)
    )
    assert long.seconds_per_query > 5 * short.seconds_per_query
