"""Classification metrics as scikit-learn defines them, and the scores of a card or evaluation."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Ints
from gapfield.core.json_model import JsonModel, Label
from gapfield.core.validation.cross_validation import HeldOutPredictions

MIN_MEMBERSHIP = 1e-15
CALIBRATION_BIN_COUNT = 10
THRESHOLDS = np.array(
    [0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, *np.arange(2, 20) / 20, 0.98, 0.99]
)
"""Denser near 0, where the memberships of a rare class lie."""

Weights = Doubles | None


class Scores(JsonModel):
    accuracy: float
    balanced_accuracy: float
    log_loss: float
    calibration_error: float


class LevelScores(Scores):
    level: float
    """The share of cells that were hidden; 1 leaves one feature in each record."""


class ClassScores(JsonModel):
    label: Label
    rows: int
    """How many of the scored rows are of this class."""
    precision: float
    recall: float


class ThresholdScores(JsonModel):
    """What comes of flagging each record whose `positive` membership reaches the threshold."""

    threshold: float
    precision: float
    recall: float
    flagged: float
    """The share of records that are flagged."""


class RankingScores(JsonModel):
    """How well the memberships tell the classes apart, whichever label wins."""

    positive: Label | None = None
    """Of two classes, the one that was rarer in training."""
    roc_auc: float | None = None
    average_precision: float | None = None
    per_class: list[ClassScores] | None = None
    thresholds: list[ThresholdScores] | None = None
    """With two classes. A threshold that flags no record is left out."""


class ValidationSplit(JsonModel):
    """What kept the scored rows apart from those that the model learned from."""

    by: Literal["rows", "group", "time", "similar_rows"]
    column: str | None = None
    """The column of subjects or times, whether named or detected."""


class Validation(RankingScores):
    """How the model did on rows that it was not fitted on."""

    split: ValidationSplit | None = None
    accuracy: float
    log_loss: float
    majority_accuracy: float
    """What always naming the commonest class would score."""
    levels: list[LevelScores]


def compute_accuracy(memberships: Doubles, labels: Ints, weights: Weights = None) -> float:
    return float(np.average(memberships.argmax(axis=1) == labels, weights=weights))


def compute_balanced_accuracy(memberships: Doubles, labels: Ints, weights: Weights = None) -> float:
    """Return the mean recall of the classes that occur in `labels`."""
    _, recall = _compute_precision_recall(memberships, labels, weights)
    return float(recall[np.unique(labels)].mean())


def _compute_precision_recall(
    memberships: Doubles, labels: Ints, weights: Weights
) -> tuple[Doubles, Doubles]:
    """Return both for each class, with 0 where the denominator is 0."""
    predicted, class_count = memberships.argmax(axis=1), memberships.shape[1]
    correct_weights = (predicted == labels) * (1 if weights is None else weights)
    true_positives = np.bincount(labels, correct_weights, class_count)
    precision, recall = (
        np.divide(true_positives, totals, out=np.zeros(class_count), where=totals > 0)
        for totals in (np.bincount(codes, weights, class_count) for codes in (predicted, labels))
    )
    return precision, recall


def compute_row_log_losses(memberships: Doubles, labels: Ints) -> Doubles:
    """Return -ln(membership of the true class) for each row."""
    true_memberships = memberships[np.arange(len(labels)), labels]
    losses: Doubles = np.log(1 / np.maximum(true_memberships, MIN_MEMBERSHIP))
    return losses


def compute_log_loss(memberships: Doubles, labels: Ints, weights: Weights = None) -> float:
    return float(np.average(compute_row_log_losses(memberships, labels), weights=weights))


def compute_calibration_error(memberships: Doubles, labels: Ints, weights: Weights = None) -> float:
    """Return the expected calibration error: the mean |confidence - accuracy| over bins."""
    weights = np.ones(len(labels)) if weights is None else weights
    confidence = memberships.max(axis=1)
    bins = np.minimum((confidence * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    errors = np.bincount(bins, weights * (confidence - (memberships.argmax(axis=1) == labels)))
    return float(np.abs(errors).sum() / weights.sum())


def compute_confusion_matrix(memberships: Doubles, labels: Ints) -> Indices:
    """Return row counts as true classes x predicted classes."""
    class_count = memberships.shape[1]
    cell_indices = labels * class_count + memberships.argmax(axis=1)
    return np.bincount(cell_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_curve_areas(
    memberships: Doubles, labels: Ints, weights: Weights = None, positive: int | None = None
) -> tuple[float, float] | tuple[None, None]:
    """Return ROC AUC and average precision, or `None` twice if `labels` has only one class.

    They are those of class `positive`, or else the one-vs-rest means over the observed classes.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    observed_classes = np.unique(labels)
    if len(observed_classes) < 2:
        return None, None
    areas = [
        _compute_binary_areas(memberships[:, label], labels == label, weights)
        for label in (observed_classes if positive is None else [positive])
    ]
    roc_auc, average_precision = np.mean(areas, axis=0)
    return float(roc_auc), float(average_precision)


def _compute_binary_areas(
    scores: Doubles, positive_mask: Bools, weights: Doubles
) -> tuple[float, float]:
    # Recall changes only at the scores of positive rows, so no other threshold is needed.
    thresholds = np.unique(scores[positive_mask])
    negative_scores, negative_weights = scores[~positive_mask], weights[~positive_mask]
    true_positives = _sum_weights_above(thresholds, scores[positive_mask], weights[positive_mask])
    false_positives, untied_false_positives = (
        _sum_weights_above(cutoffs, negative_scores, negative_weights)
        for cutoffs in (thresholds, np.nextafter(thresholds, np.inf))
    )
    recall_steps = -np.diff(true_positives, append=0) / true_positives[0]
    misranked = recall_steps @ (false_positives + untied_false_positives)
    precisions = true_positives / (true_positives + false_positives)
    return 1 - misranked / (2 * negative_weights.sum()), recall_steps @ precisions


def _sum_weights_above(thresholds: Doubles, scores: Doubles, weights: Doubles) -> Doubles:
    """Return the total weight of the rows at or above each of the ascending `thresholds`."""
    totals = np.bincount(np.searchsorted(thresholds, scores, "right"), weights, len(thresholds) + 1)
    return np.cumsum(totals[::-1], dtype=np.float64)[-2::-1]


def compute_scores(memberships: Doubles, labels: Ints, weights: Weights = None) -> Scores:
    return Scores(
        accuracy=compute_accuracy(memberships, labels, weights),
        balanced_accuracy=compute_balanced_accuracy(memberships, labels, weights),
        log_loss=compute_log_loss(memberships, labels, weights),
        calibration_error=compute_calibration_error(memberships, labels, weights),
    )


def compute_level_scores(held_out: HeldOutPredictions) -> dict[float, Scores]:
    """Score out-of-fold predictions at each deficiency level, in ascending order."""
    masks = {float(level): held_out.levels == level for level in np.unique(held_out.levels)}
    return {
        level: compute_scores(
            held_out.memberships[mask], held_out.labels[mask], held_out.weights[mask]
        )
        for level, mask in masks.items()
    }


def summarize_validation(
    held_out: HeldOutPredictions,
    classes: Sequence[Label],
    class_counts: Indices,
    split: ValidationSplit | None = None,
) -> Validation:
    """All fields but `levels` describe the lowest level. `class_counts` count training rows."""
    levels = [
        LevelScores(level=level, **vars(scores))
        for level, scores in compute_level_scores(held_out).items()
    ]
    mask = held_out.levels == levels[0].level
    labels, weights = held_out.labels[mask], held_out.weights[mask]
    # A small table's rows are queried more than once.
    unique_indices = np.unique(held_out.row_indices[mask], return_index=True)[1]
    memberships = held_out.memberships[mask]
    return Validation(
        **vars(
            compute_ranking_scores(
                memberships, labels, weights, classes, class_counts, unique_indices
            )
        ),
        split=split,
        accuracy=levels[0].accuracy,
        log_loss=levels[0].log_loss,
        majority_accuracy=np.bincount(labels, weights).max() / weights.sum(),
        levels=levels,
    )


def compute_ranking_scores(
    memberships: Doubles,
    labels: Ints,
    weights: Doubles,
    classes: Sequence[Label],
    class_counts: Indices,
    unique_indices: Indices | slice = slice(None),
) -> RankingScores:
    """`unique_indices` selects the queries that are counted in `ClassScores.rows`."""
    positive = int(class_counts[1] <= class_counts[0]) if len(classes) == 2 else None
    roc_auc, average_precision = compute_curve_areas(memberships, labels, weights, positive)
    row_counts = np.bincount(labels[unique_indices], minlength=len(classes)).tolist()
    precisions, recalls = _compute_precision_recall(memberships, labels, weights)
    per_class = [
        ClassScores(label=label, rows=row_counts[k], precision=precisions[k], recall=recalls[k])
        for k, label in enumerate(classes)
    ]
    binary_fields: dict[str, Any] = {}
    if positive is not None:
        thresholds = _score_thresholds(memberships[:, positive], labels == positive, weights)
        binary_fields = {"positive": classes[positive], "thresholds": thresholds}
    return RankingScores(
        roc_auc=roc_auc, average_precision=average_precision, per_class=per_class, **binary_fields
    )


def _score_thresholds(
    scores: Doubles, positive_mask: Bools, weights: Doubles
) -> list[ThresholdScores]:
    positive_weights = weights * positive_mask
    flagged = _sum_weights_above(THRESHOLDS, scores, weights)
    true_positives = _sum_weights_above(THRESHOLDS, scores, positive_weights)
    recalls = true_positives / (positive_weights.sum() or 1)
    return [
        ThresholdScores(
            threshold=THRESHOLDS[index],
            precision=true_positives[index] / flagged[index],
            recall=min(recalls[index], 1),
            flagged=min(flagged[index] / weights.sum(), 1),
        )
        for index in np.flatnonzero(flagged)
    ]
