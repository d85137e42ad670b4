"""What fetching a query's missing features is expected to bring, in bits and in decision cost."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Doubles, Indices
from gapfield.core.density import Completions
from gapfield.core.explanation.shapley import MAX_UNGROUPED_FEATURES
from gapfield.core.model.predictor import Predictor

MAX_SECONDS = 0.04
MIN_DRAWS, PREFERRED_MIN_DRAWS, MAX_DRAWS = 2, 4, 24
MAX_PRICED_DRAWS = 96
"""A decision may turn on a rare value, which fewer draws would miss."""
MIN_CANDIDATES = 3
MAX_BATCH_CELLS = 4_000_000
MIN_VALUE = 1e-9
"""Relative to the largest cost. A smaller value is a rounding error."""


class Panel(NamedTuple):
    """Features that are fetched together, for one price."""

    feature_indices: Indices
    price: float


class Candidate(NamedTuple):
    key: int
    """The index of the feature or, with prices, of the panel."""
    gain: float
    """The mutual information with the class, in bits."""
    value: float | None
    """With prices and costs: the expected fall in the cost of the decision."""


def plan_draws(
    feature_count: int, candidate_count: int, prediction_seconds: float, max_draws: int
) -> tuple[int, int]:
    """Return how many candidates fit the time budget, and the draw count for each."""
    prediction_count = min(int(MAX_SECONDS / prediction_seconds), max_draws * feature_count)
    draw_count = min(max(prediction_count // candidate_count, PREFERRED_MIN_DRAWS), max_draws)
    if candidate_count <= feature_count <= MAX_UNGROUPED_FEATURES:
        return candidate_count, draw_count
    if prediction_count < MIN_CANDIDATES * PREFERRED_MIN_DRAWS:
        draw_count = MIN_DRAWS
    return min(candidate_count, max(prediction_count // draw_count, MIN_CANDIDATES)), draw_count


def rank_candidates(
    predictor: Predictor,
    query: Doubles,
    completions: Completions,
    prediction_seconds: float,
    estimate_relevance: Callable[[], Doubles],
    panels: Sequence[Panel] | None = None,
    class_costs: Doubles | None = None,
) -> list[Candidate]:
    """Rank the missing features by gain, or the `panels` that have one by gain for the price.

    With `panels` and `class_costs`, only those whose value exceeds their price are returned.
    If the time budget is too small for all candidates, `estimate_relevance` selects a subset.
    """
    missing_mask, is_priced = np.isnan(query), panels is not None
    if panels is None:
        panels = [Panel(indices, 1.0) for indices in np.arange(len(query))[:, None]]
        class_costs = None
    gaps = [panel.feature_indices[missing_mask[panel.feature_indices]] for panel in panels]
    prices = np.array([panel.price for panel in panels])
    open_mask = np.array([len(indices) > 0 for indices in gaps], bool)
    if class_costs is not None:
        (current,) = predictor.predict_memberships(query[None])
        # No value can exceed the expected cost of deciding now.
        open_mask &= prices < current @ class_costs - (current * class_costs).max()
    if not len(keys := np.flatnonzero(open_mask)):
        return []
    max_draws = MAX_PRICED_DRAWS if is_priced else MAX_DRAWS
    count, draw_count = plan_draws(len(query), len(keys), prediction_seconds, max_draws)
    if count < len(keys):
        relevance = estimate_relevance()
        totals = np.array([relevance[gaps[key]].sum() for key in keys])
        keys = keys[_sort_by_ratio(totals, prices[keys])[:count]]

    gains, values = np.empty(len(keys)), np.empty(len(keys))
    batch_size = max(MAX_BATCH_CELLS // (draw_count * len(query)), 1)
    for start in range(0, len(keys), batch_size):
        batch = slice(start, start + batch_size)
        batch_gaps = [gaps[key] for key in keys[batch]]
        memberships = _predict_draws(predictor, query, completions, batch_gaps, draw_count)
        gains[batch] = _compute_mutual_information(memberships)
        if class_costs is not None:
            values[batch] = _compute_values(memberships, current, class_costs)
    order = _sort_by_ratio(gains, prices[keys]).tolist()
    if class_costs is None:
        return [Candidate(int(keys[index]), float(gains[index]), None) for index in order]
    return [
        Candidate(int(keys[index]), float(gains[index]), float(values[index]))
        for index in order
        if values[index] > max(prices[keys[index]], MIN_VALUE * class_costs.max())
    ]


def _sort_by_ratio(gains: Doubles, prices: Doubles) -> Indices:
    """Order by descending gain for the price. Free candidates come first, by descending gain."""
    ratios = gains / np.where(prices > 0, prices.clip(1e-100), 1)
    order: Indices = np.lexsort((-ratios, prices > 0))
    return order


def _predict_draws(
    predictor: Predictor,
    query: Doubles,
    completions: Completions,
    gaps: Sequence[Indices],
    draw_count: int,
) -> Doubles:
    """Return candidates x draws x classes: the memberships with each candidate's `gaps` filled."""
    draws = completions.draws
    ranks = ((np.arange(draw_count) + 0.5) / draw_count * len(draws)).astype(np.int64)
    queries = np.tile(query, (len(gaps), draw_count, 1))
    distinct_mask = np.ones((len(gaps), draw_count), bool)
    for rows, mask, indices in zip(queries, distinct_mask, gaps, strict=True):
        columns = draws[:, np.searchsorted(completions.feature_indices, indices)]
        if len(indices) > 1:
            rows[:, indices] = columns[:draw_count]
            continue
        # One feature takes evenly spaced quantiles, and equal ones share a prediction.
        rows[:, indices[0]] = quantiles = np.sort(columns[:, 0])[ranks]
        mask[1:] = quantiles[1:] > quantiles[:-1]
    memberships = predictor.predict_memberships(queries[distinct_mask])
    expanded: Doubles = memberships[np.cumsum(distinct_mask).reshape(distinct_mask.shape) - 1]
    return expanded


def _compute_mutual_information(memberships: Doubles) -> Doubles:
    conditional_entropy = _compute_entropy(memberships).mean(axis=1)
    bits: Doubles = _compute_entropy(memberships.mean(axis=1)) - conditional_entropy
    return bits.clip(0)


def _compute_entropy(memberships: Doubles) -> Doubles:
    bits: Doubles = -(memberships * np.log2(np.maximum(memberships, 1e-300))).sum(axis=-1)
    return bits


def _compute_values(memberships: Doubles, current: Doubles, class_costs: Doubles) -> Doubles:
    """Return each candidate's expected value of information.

    The draws give the likelihood of each class, and the `current` memberships its prior. So a
    value lies between 0 and the expected cost of deciding now, whatever the draws' mean.
    """
    likelihoods = memberships + 1e-12
    likelihoods /= likelihoods.sum(axis=1, keepdims=True)
    # A decision avoids the expected cost of missing its class.
    avoided_costs = (likelihoods * current * class_costs).max(axis=2).sum(axis=1)
    values: Doubles = avoided_costs - (current * class_costs).max()
    return values
