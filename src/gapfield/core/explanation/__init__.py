"""Each feature's contribution to a prediction, and the information gain of each missing feature.

The number of predictions depends only on the model, so an explanation is deterministic, has a
bounded cost, and is independent of the other records in its batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Doubles
from gapfield.core.density import Completions
from gapfield.core.explanation import ask_next, screening, shapley
from gapfield.core.model.predictor import Predictor


class Contribution(NamedTuple):
    """One feature's effect, relative to the background records."""

    feature_index: int
    is_missing: bool
    log_odds: float
    """The change in the log odds of the explained class."""
    membership_changes: Doubles


@dataclass(frozen=True)
class Explanation:
    base_log_odds: float
    """The mean over the background. Adding the evidence gives the query's log odds."""
    evidence: list[Contribution]
    """For every feature, by descending magnitude."""
    gains: dict[int, float]
    """The expected information gain in bits, by index of missing feature or panel, best first."""
    values: dict[int, float]
    """With panels and costs: the expected fall in the cost of the decision, for each of those."""
    completions: Completions | None
    """`None` if no feature is missing."""


def explain_query(
    predictor: Predictor,
    query: Doubles,
    class_code: int,
    panels: Sequence[ask_next.Panel] | None = None,
    class_costs: Doubles | None = None,
) -> Explanation:
    """Explain the membership of one query in one class."""
    prediction_seconds = _estimate_prediction_seconds(predictor)
    plan = shapley.SamplingPlan.from_cost(predictor, prediction_seconds)
    get_screening = cache(partial(screening.screen_features, predictor, query, class_code))
    base_log_odds, log_odds, changes = shapley.compute_contributions(
        predictor, query, class_code, plan, lambda: get_screening().log_odds
    )
    missing_mask = np.isnan(query)
    evidence = [
        Contribution(index, bool(missing_mask[index]), float(log_odds[index]), changes[index])
        for index in np.argsort(-np.abs(log_odds), kind="stable").tolist()
    ]
    if not missing_mask.any():
        return Explanation(base_log_odds, evidence, {}, {}, None)
    completions = predictor.density.complete_query(query)
    candidates = ask_next.rank_candidates(
        predictor,
        query,
        completions,
        prediction_seconds,
        lambda: get_screening().association,
        panels,
        class_costs,
    )
    gains = {key: gain for key, gain, _ in candidates}
    values = {key: value for key, _, value in candidates if value is not None}
    return Explanation(base_log_odds, evidence, gains, values, completions)


def estimate_explanation_seconds(predictor: Predictor) -> float:
    """Estimate the CPU time to explain one record with many missing features."""
    prediction_seconds = _estimate_prediction_seconds(predictor)
    feature_count = predictor.space.feature_count
    plan = shapley.SamplingPlan.from_cost(predictor, prediction_seconds)
    candidate_count, draw_count = ask_next.plan_draws(
        feature_count, feature_count, prediction_seconds, ask_next.MAX_PRICED_DRAWS
    )
    prediction_count = plan.prediction_count + candidate_count * draw_count + 1
    seconds = 1.5e-3 + 3e-5 * feature_count + prediction_count * prediction_seconds
    needs_screening = min(plan.player_count, candidate_count) < feature_count
    return seconds + needs_screening * screening.estimate_seconds(predictor)


def _estimate_prediction_seconds(predictor: Predictor) -> float:
    """Add the cost of building a query and reading its memberships to the classifier's."""
    space = predictor.space
    return (
        predictor.classifier.seconds_per_query
        + 4e-9 * space.feature_count
        + 4e-8 * space.class_count
    )
