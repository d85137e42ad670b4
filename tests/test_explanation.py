"""Explanations, on generated loans whose true contributions are known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.explanation import estimate_explanation_seconds, explain_query
from gapfield.core.explanation.background import build_background
from gapfield.core.explanation.shapley import compute_log_odds
from gapfield.core.methods import METHODS
from gapfield.core.model import migrations
from gapfield.core.model.predictor import fit_predictor
from gapfield.core.model.prototypes import Prototypes
from gapfield.core.model.sources import SourceRows
from tests.blobs import make_samples

_ = np.nan
INCOME, DEBT, REGION, NOISE = range(4)
APPROVE, REFUSE = 0, 1


def compute_true_terms(values):
    """Each feature's term in the true log odds of refusal. Missing income or debt is a risk."""
    income, debt, region, noise = values.T
    return np.column_stack(
        [
            np.where(np.isnan(income), 3, -1.5 * income),
            np.where(np.isnan(debt), 3, debt),
            np.array([-1.0, 0, 1])[region.astype(int)],
            0 * noise,
        ]
    )


def generate_loans(row_count, seed=0, missing_rates=(0.15, 0.4, 0, 0)):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 4))
    values[:, REGION] = rng.integers(3, size=row_count)
    values[rng.random(values.shape) < missing_rates] = np.nan
    refused = rng.logistic(size=row_count) < compute_true_terms(values).sum(axis=1) - 1
    return make_samples(values, refused, [0, 0, 3, 0])


def fit_method(method, samples, **options):
    return fit_predictor(samples, method, METHODS[method].options(**options)).predictor


def stub_classifier(model, logit, seconds=1e-6):
    """Replace the classifier with one that has known log odds for class 1 and counts queries."""

    def predict_memberships(queries):
        classifier.prediction_count += len(queries)
        return 1 / (1 + np.exp(np.outer(logit(queries), [1, -1])))

    classifier = SimpleNamespace(
        predict_memberships=predict_memberships,
        seconds_per_query=seconds,
        prediction_count=0,
    )
    return replace(model, classifier=classifier)


def explain_log_odds(model, query, about=REFUSE):
    evidence = explain_query(model, np.array(query, float), about).evidence
    return np.array(
        [item.log_odds for item in sorted(evidence, key=lambda item: item.feature_index)]
    )


@pytest.fixture(scope="module", params=METHODS)
def model(request):
    return fit_method(request.param, generate_loans(3_000))


@pytest.fixture(scope="module")
def auto_model():
    return fit_method("auto", generate_loans(6_000))


@pytest.mark.parametrize("about", [APPROVE, REFUSE])
def test_evidence_sums_to_log_odds_and_memberships(model, about):
    queries, background = np.vstack([generate_loans(12, 1).values, [_] * 4]), []
    for query, memberships in zip(queries, model.predict_memberships(queries), strict=True):
        explanation = explain_query(model, query, about)
        total = explanation.base_log_odds + sum(item.log_odds for item in explanation.evidence)
        if memberships.min() > 0:
            assert total == pytest.approx(
                np.log(memberships[about] / memberships[1 - about]), abs=1e-9
            )
        else:
            assert abs(total) == pytest.approx(np.log(1_000))
        background.append(
            [
                explanation.base_log_odds,
                *memberships - sum(item.membership_changes for item in explanation.evidence),
            ]
        )
        assert {item.feature_index: item.is_missing for item in explanation.evidence} == dict(
            enumerate(np.isnan(query))
        )
        assert (np.diff([abs(item.log_odds) for item in explanation.evidence]) <= 0).all()
    assert_allclose(background, [background[0]] * len(queries), atol=1e-9)


def test_explanation_is_deterministic(model):
    first, other = generate_loans(2, 1).values
    before = explain_log_odds(model, first)
    explain_log_odds(model, other)
    assert_array_equal(explain_log_odds(model, first), before)


def test_additive_model_recovers_true_terms(auto_model):
    stub = stub_classifier(auto_model, lambda queries: compute_true_terms(queries).sum(axis=1))
    queries = generate_loans(30, 1).values
    assert_allclose(
        [explain_log_odds(stub, query) for query in queries], compute_true_terms(queries), atol=0.08
    )


def test_interaction_is_split_evenly(auto_model):
    product = stub_classifier(auto_model, lambda queries: queries[:, INCOME] * queries[:, NOISE])
    assert_allclose(explain_log_odds(product, [2, 0, 0, 2]), [2, 0, 0, 2], atol=0.2)


def test_fitted_model_approximates_true_terms(model):
    queries = generate_loans(60, 1, missing_rates=0).values
    actual, expected = (
        np.array([explain_log_odds(model, query) for query in queries]),
        compute_true_terms(queries),
    )
    for feature in (INCOME, DEBT, REGION):
        assert np.corrcoef(actual[:, feature], expected[:, feature])[0, 1] > 0.8
    assert np.abs(actual[:, NOISE]).mean() < np.abs(actual[:, INCOME]).mean() / 3


def test_missing_income_is_top_evidence(auto_model):
    top = explain_query(auto_model, np.array([_, 0.3, 1, 0]), REFUSE).evidence[0]
    assert (top.feature_index, top.is_missing) == (INCOME, True)
    incomes = np.column_stack([[_, *np.linspace(-1.5, 1.5, 31)], np.tile([0.3, 1, 0], (32, 1))])
    if_missing, *if_observed = compute_log_odds(auto_model.predict_memberships(incomes), REFUSE)
    assert top.log_odds == pytest.approx(if_missing - np.mean(if_observed), abs=0.4)
    assert top.log_odds > 1


def test_presence_of_common_feature_contributes_nothing(model):
    """A missing debt ratio is common and far worse, which must not make a high one favorable."""
    assert explain_log_odds(model, [1, 1, 1, 0], APPROVE)[DEBT] < 0


def test_presence_of_rare_feature_is_evidence():
    samples = generate_loans(600, missing_rates=(0, 0, 0, 0.9))
    stub = stub_classifier(
        fit_method("fwpd", samples), lambda rows: 2.0 * ~np.isnan(rows[:, NOISE])
    )
    assert explain_log_odds(stub, [0, 0, 0, 0.5])[NOISE] == pytest.approx(1.8, abs=0.1)


def test_evidence_persists_for_confident_prediction(model):
    assert explain_log_odds(model, [-3, 3, 2, 0])[[INCOME, DEBT]].min() > 0.7


def test_log_odds_precision_near_1():
    assert_allclose(compute_log_odds(np.array([[1.0, 1e-40, 1e-40]]), 0), np.log(5e39))


@pytest.fixture(scope="module")
def wide_case():
    """Of 2,000 features, 700 acts through its square, and 1,500 through its missingness."""

    def compute_logit(values):
        linear = np.nan_to_num(values[:, [5, 700, 1_999]])
        missing_mask = np.isnan(values[:, 1_500])
        return 2 * linear[:, 0] + linear[:, 1] ** 2 - 1.5 * linear[:, 2] + 4 * missing_mask - 1.5

    rng = np.random.default_rng(0)
    values = rng.normal(size=(1_000, 2_000))
    values[rng.random(1_000) < 0.15, 1_500] = np.nan
    samples = make_samples(values, rng.logistic(size=1_000) < compute_logit(values))
    query = np.where(np.arange(2_000) % 2, rng.normal(size=2_000), np.nan)
    query[[5, 700, 1_999]] = 1.5, 2, 1.5
    return fit_method("fwpd", samples, k=5, alpha=0.25), compute_logit, query


@pytest.mark.parametrize(
    ("seconds", "max_predictions"), [(1e-5, 14_000), (1e-4, 2_500), (3e-3, 64)]
)
def test_wide_model_recovers_terms_within_budget(wide_case, seconds, max_predictions):
    model, logit, query = wide_case
    stub = stub_classifier(model, logit, seconds)
    explanation = explain_query(stub, query, 1)
    assert stub.classifier.prediction_count <= max_predictions
    assert stub.classifier.prediction_count * seconds <= estimate_explanation_seconds(stub)
    top = {item.feature_index: item.log_odds for item in explanation.evidence[:4]}
    assert top == pytest.approx(
        {5: 3, 700: 3, 1_999: -2.25, 1_500: 4}, abs=0.7 if max_predictions > 64 else 1.1
    )
    total = explanation.base_log_odds + sum(item.log_odds for item in explanation.evidence)
    assert total == pytest.approx(logit(query[None])[0])


def test_second_round_finds_feature_missed_by_screening(wide_case):
    model, _, query = wide_case
    stub = stub_classifier(model, lambda rows: 3.0 * np.isnan(rows[:, 1_000]), 2e-5)
    top = explain_query(stub, query, 1).evidence[0]
    assert (top.feature_index, top.log_odds) == (1_000, pytest.approx(3))


def test_wide_model_ranks_informative_feature_first(wide_case):
    model, logit, query = wide_case
    query = np.where(np.arange(2_000) % 5, query, np.nan)
    assert next(iter(explain_query(stub_classifier(model, logit, 1e-2), query, 1).gains)) in (
        5,
        700,
    )


def test_background_is_unbiased_and_copies_no_row():
    samples = generate_loans(3_000, missing_rates=0)
    weighted = replace(samples, weights=np.where(samples.labels == REFUSE, 3, 0.3))
    balanced = samples.take(np.argsort(samples.labels, kind="stable")[np.r_[:500, -500:0]])
    arrays = {
        **SourceRows(balanced.values, balanced.labels).arrays,
        "class_shares": samples.class_prior,
    }
    migrated = Prototypes.from_arrays(
        samples.space, migrations.derive_prototypes(samples.space, arrays)
    )
    for background, weights in [
        (build_background(Prototypes.fit(samples)), None),
        (build_background(Prototypes.fit(weighted)), weighted.weights),
        (build_background(migrated), None),
    ]:
        assert_allclose(background.mean(axis=0), np.average(samples.values, 0, weights), atol=0.07)
        assert not (background[:, np.newaxis] == samples.values).all(axis=2).any()


def test_background_keeps_correlations_and_omits_extremes():
    values = np.random.default_rng(0).normal(size=(30, 1)) * [1, -2]
    background = build_background(Prototypes.fit(make_samples(values, np.arange(30) % 2)), 10)
    assert np.corrcoef(background.T)[0, 1] < -0.9
    assert (background.min(axis=0) > values.min(axis=0)).all()
    assert (background.max(axis=0) < values.max(axis=0)).all()


@pytest.mark.parametrize("method", METHODS)
def test_explain_with_two_rows_and_empty_feature(method):
    tiny = fit_method(method, make_samples([[0, _, 1], [1, _, _]], [0, 1]))
    explanation = explain_query(tiny, np.array([0.0, _, _]), 0)
    assert np.isfinite(
        [explanation.base_log_odds, *(item.log_odds for item in explanation.evidence)]
    ).all()
    assert explanation.gains[1] == pytest.approx(0, abs=1e-12)


@pytest.fixture(scope="module", params=METHODS)
def redundant_model(request):
    """Feature 0 is strong, 1 is its near duplicate, 2 is weak and 3 is noise."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, size=900, p=[0.5, 0.3, 0.2])
    values = rng.normal(size=(900, 4)) + np.outer(labels, [1.5, 0, 0.9, 0])
    values[:, 1] = values[:, 0] + 0.05 * values[:, 1]
    return fit_method(request.param, make_samples(values, labels))


def test_strongest_feature_has_largest_gain(redundant_model):
    gains = explain_query(redundant_model, np.array([_, _, _, 0.0]), 0).gains
    assert next(iter(gains)) in (0, 1)
    assert set(gains) == {0, 1, 2}


def test_redundant_feature_has_small_gain(redundant_model):
    gains = [
        explain_query(redundant_model, np.array([x, _, _, _]), 0).gains
        for x in np.linspace(0.5, 2.5, 9)
    ]
    assert np.mean([item[2] - item[1] for item in gains]) > 0.03
