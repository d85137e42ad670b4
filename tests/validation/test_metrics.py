import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from gapfield.core.validation.metrics import (
    compute_calibration_error,
    compute_confusion_matrix,
    compute_log_loss,
    compute_ranking_scores,
    compute_scores,
)


def make_predictions(class_count, is_weighted, row_count=400):
    """Return quantized memberships with many ties, labels and weights."""
    rng = np.random.default_rng(class_count)
    probabilities = rng.dirichlet(np.ones(class_count), row_count)
    labels = rng.multinomial(1, probabilities).argmax(axis=1).astype(np.int32)
    memberships = (rng.multinomial(8, probabilities) + 1) / (8 + class_count)
    return (
        memberships,
        labels,
        rng.exponential(size=row_count) if is_weighted else np.ones(row_count),
    )


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("class_count", [2, 4])
def test_scores_match_scikit_learn(class_count, is_weighted):
    memberships, labels, weights = make_predictions(class_count, is_weighted)
    scores, predicted = compute_scores(memberships, labels, weights), memberships.argmax(axis=1)
    ranking = compute_ranking_scores(
        memberships, labels, weights, range(class_count), np.ones(class_count)
    )
    kwargs = {"sample_weight": weights}
    targets, probabilities = np.eye(class_count)[labels], memberships
    if class_count == 2:
        targets, probabilities = labels, memberships[:, 1]

    assert scores.accuracy == pytest.approx(
        sklearn_metrics.accuracy_score(labels, predicted, **kwargs)
    )
    balanced = sklearn_metrics.balanced_accuracy_score(labels, predicted, **kwargs)
    assert scores.balanced_accuracy == pytest.approx(balanced)
    assert scores.log_loss == pytest.approx(sklearn_metrics.log_loss(labels, memberships, **kwargs))
    assert (
        compute_confusion_matrix(memberships, labels)
        == sklearn_metrics.confusion_matrix(labels, predicted)
    ).all()
    assert ranking.roc_auc == pytest.approx(
        sklearn_metrics.roc_auc_score(targets, probabilities, **kwargs)
    )
    precision = sklearn_metrics.average_precision_score(targets, probabilities, **kwargs)
    assert ranking.average_precision == pytest.approx(precision)
    precisions, recalls, _, _ = sklearn_metrics.precision_recall_fscore_support(
        labels, predicted, **kwargs
    )
    assert [class_scores.precision for class_scores in ranking.per_class] == pytest.approx(
        precisions
    )
    assert [class_scores.recall for class_scores in ranking.per_class] == pytest.approx(recalls)
    assert [class_scores.rows for class_scores in ranking.per_class] == np.bincount(labels).tolist()


def test_thresholds_flag_minority_class():
    memberships, labels, weights = make_predictions(2, is_weighted=True)
    ranking = compute_ranking_scores(
        memberships, labels, weights, ["bad", "good"], np.array([10, 90])
    )
    assert ranking.positive == "bad"
    assert ranking.thresholds[-1].threshold == 0.9
    kwargs = {"sample_weight": weights}
    for point in ranking.thresholds:
        targets, flagged_mask = labels == 0, memberships[:, 0] >= point.threshold
        assert point.precision == pytest.approx(
            sklearn_metrics.precision_score(targets, flagged_mask, **kwargs)
        )
        assert point.recall == pytest.approx(
            sklearn_metrics.recall_score(targets, flagged_mask, **kwargs)
        )
        assert point.flagged == pytest.approx(np.average(flagged_mask, weights=weights))


def test_ranking_scores_are_none_for_one_class():
    ranking = compute_ranking_scores(
        np.array([[0.2, 0.8]]), np.array([0]), np.ones(1), "ab", np.ones(2)
    )
    assert (ranking.roc_auc, ranking.average_precision) == (None, None)


def test_balanced_accuracy_skips_absent_classes():
    assert compute_scores(np.eye(3)[[0, 0, 2]], np.array([0, 2, 2])).balanced_accuracy == 0.75


def test_log_loss_is_finite_for_zero_membership():
    assert compute_log_loss(np.array([[1.0, 0.0]]), np.array([1])) == pytest.approx(34.54, abs=0.01)


def test_calibration_error_compares_confidence_with_accuracy_per_bin():
    memberships = np.array([[0.75, 0.25]] * 4 + [[1.0, 0.0]] * 4)
    assert compute_calibration_error(memberships, np.array([0, 0, 0, 1, 0, 0, 1, 1])) == 0.25
