"""Selects and weights the base learners on the folds' held-out rows."""

from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Doubles, Ints, Singles
from gapfield.core.methods.auto.folds import Fold, fit_folds, predict_held_out
from gapfield.core.methods.auto.learners import estimate_learner_seconds
from gapfield.core.methods.auto.stacking import OutOfFoldLogits, Stacker, compute_feature_points
from gapfield.core.methods.auto.training import TrainingConfig
from gapfield.core.progress import ProgressCallback
from gapfield.core.samples import Samples
from gapfield.core.validation.cross_validation import HeldOutPredictions


class Stack(NamedTuple):
    folds: list[Fold]
    points: Ints
    weights: Singles
    """Completeness levels x learners."""
    log_prior: Doubles
    held_out: HeldOutPredictions


def fit_stack(
    samples: Samples,
    config: TrainingConfig,
    size_gates: Doubles,
    balanced: bool,
    progress: ProgressCallback,
) -> Stack:
    """Weight the learners on the folds of the labeled `samples`."""
    prior = np.ones(samples.space.class_count) if balanced else samples.class_prior
    log_prior, folds = np.log(np.maximum(prior, 1e-9)), []
    for fold in fit_folds(samples, config):
        folds.append(fold)
        progress(1 - 0.65 ** len(folds))
    fill_rates = 1 - np.isnan(samples.values).mean(axis=0)
    feature_gains = np.sum([fold.feature_gains for fold in folds], axis=0)
    points = compute_feature_points(feature_gains, fill_rates)
    fold_logits = (fold.predict_logits(samples, points, balanced) for fold in folds)
    logits = OutOfFoldLogits(*map(np.concatenate, zip(*fold_logits, strict=True)))
    stacker = Stacker(points, fill_rates, log_prior, len(samples), bool(config.directions.any()))
    seconds = estimate_learner_seconds(folds[0].learners)
    gates, knot_weights = stacker.select_learners(logits, size_gates, seconds)
    # The selected gates depend on the latest period.
    held_out_gates = gates if samples.times is None else size_gates
    held_out = predict_held_out(
        samples, folds, logits, stacker, held_out_gates, prior / prior.sum()
    )
    return Stack(folds, points, stacker.interpolate_weights(knot_weights), log_prior, held_out)
