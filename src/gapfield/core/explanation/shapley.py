"""Each feature's Shapley value, estimated from sampled permutations.

A path starts at a background record and substitutes the query's values one player at a time, in
random order. A player is a feature or a group of features. Each step's change is attributed to its
player, so the contributions sum exactly to the total change for any number of paths.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Doubles, Indices
from gapfield.core.explanation.background import build_background, count_background_records
from gapfield.core.model.predictor import Predictor

TARGET_SECONDS = 0.08
"""The time budget for using more than `SUFFICIENT_RECORDS` background records."""
MAX_SECONDS = 0.13
MIN_RECORDS, PREFERRED_MIN_RECORDS, SUFFICIENT_RECORDS = 2, 4, 8
MAX_UNGROUPED_FEATURES = 32
"""Up to this feature count, features are never grouped, whatever the model's cost."""
MIN_PLAYERS, PREFERRED_MIN_PLAYERS = 4, 12
MIN_PLAYERS_FOR_TWO_ROUNDS = 64
SINGLETON_SHARE = 0.6
"""When features are grouped, this share of the players are single features."""
MAX_BATCH_CELLS = 1_000_000
ZERO_ODDS = 1e-3
"""The odds substituted for a membership of exactly 0, such as a unanimous vote produces."""


class SamplingPlan(NamedTuple):
    record_count: int
    """Two paths start at each of this many background records."""
    player_count: int
    """The steps in a path. With fewer players than features, the weakest features are grouped."""
    round_count: int
    """A second round regroups the features by the results of the first."""

    @classmethod
    def from_cost(cls, predictor: Predictor, prediction_seconds: float) -> Self:
        feature_count = predictor.space.feature_count
        max_records = count_background_records(predictor.prototypes)
        step_count = int(MAX_SECONDS / prediction_seconds / 2)
        record_count = step_count // feature_count
        if feature_count <= MAX_UNGROUPED_FEATURES or record_count >= PREFERRED_MIN_RECORDS:
            target_count = max(int(record_count * TARGET_SECONDS / MAX_SECONDS), SUFFICIENT_RECORDS)
            record_count = min(max(record_count, MIN_RECORDS), target_count, max_records)
            return cls(record_count, feature_count, 1)
        record_count = min(max(step_count // PREFERRED_MIN_PLAYERS, 1), SUFFICIENT_RECORDS)
        player_count = max(step_count // record_count, MIN_PLAYERS)
        round_count = 2 if player_count >= MIN_PLAYERS_FOR_TWO_ROUNDS else 1
        return cls(min(record_count, max_records), player_count // round_count, round_count)

    @property
    def prediction_count(self) -> int:
        return (self.record_count * (2 * self.player_count - 1) + 1) * self.round_count


def compute_contributions(
    predictor: Predictor,
    query: Doubles,
    class_code: int,
    plan: SamplingPlan,
    estimate_log_odds: Callable[[], Doubles],
) -> tuple[float, Doubles, Doubles]:
    """Return the base log odds, and each feature's contribution to log odds and to memberships.

    `estimate_log_odds` approximates the contributions, and is called only to group features.
    """
    background = build_background(predictor.prototypes, plan.record_count)
    if plan.player_count == len(query):
        players = np.arange(len(query))
        base, values = _compute_shapley_values(predictor, query, class_code, background, players)
        return base, values[:, 0], values[:, 1:]
    estimates = estimate_log_odds()
    for _ in range(plan.round_count):
        players = _assign_players(estimates, plan.player_count)
        base, values = _compute_shapley_values(predictor, query, class_code, background, players)
        values = values[players] * _compute_group_shares(estimates, players)[:, np.newaxis]
        estimates = values[:, 0]
    return base, values[:, 0], values[:, 1:]


def _compute_shapley_values(
    predictor: Predictor, query: Doubles, class_code: int, background: Doubles, players: Indices
) -> tuple[float, Doubles]:
    """Return the base log odds, and a row for each player: log odds, then memberships."""
    player_count = int(players.max()) + 1
    ranks = np.tile(np.arange(player_count), (len(background), 1))
    ranks = np.random.default_rng(0).permuted(ranks, axis=1)
    # Adding each reversed permutation splits every pairwise interaction evenly.
    ranks, starts = np.vstack([ranks, player_count - 1 - ranks]), np.vstack([background] * 2)
    steps = np.arange(1, player_count)[:, np.newaxis]
    batch_size = max(MAX_BATCH_CELLS // (player_count * len(query)), 1)

    def predict_outputs(rows: Doubles) -> Doubles:
        memberships = predictor.predict_memberships(rows.reshape(-1, len(query)))
        outputs = np.column_stack([compute_log_odds(memberships, class_code), memberships])
        return outputs.reshape(*rows.shape[:-1], outputs.shape[1])

    batches = (slice(start, start + batch_size) for start in range(0, len(ranks), batch_size))
    step_outputs = [
        predict_outputs(np.where(ranks[batch, None, players] < steps, query, starts[batch, None]))
        for batch in batches
    ]
    start_outputs = np.tile(predict_outputs(background[:, np.newaxis]), (2, 1, 1))
    end_outputs = np.broadcast_to(predict_outputs(query), start_outputs.shape)
    changes = np.diff(
        np.concatenate(step_outputs), axis=1, prepend=start_outputs, append=end_outputs
    )
    player_changes = changes[np.arange(len(ranks))[:, np.newaxis], ranks]
    return float(start_outputs[:, 0, 0].mean()), player_changes.mean(axis=0)


def compute_log_odds(memberships: Doubles, class_code: int) -> Doubles:
    membership = memberships[:, class_code]
    # 1 - membership would round to 0 for a confident prediction.
    complement = np.delete(memberships, class_code, axis=1).sum(axis=1)
    log_membership: Doubles = np.log(np.where(membership > 0, membership, ZERO_ODDS))
    return log_membership - np.log(np.where(complement > 0, complement, ZERO_ODDS))


def _assign_players(estimates: Doubles, player_count: int) -> Indices:
    """Return each feature's player: the strongest are singletons, the rest grouped by estimate."""
    singleton_count = int(SINGLETON_SHARE * player_count)
    singletons, grouped = np.split(np.argsort(-np.abs(estimates), kind="stable"), [singleton_count])
    # Sorted by signed value, so that the features in a group do not cancel.
    grouped = grouped[np.argsort(estimates[grouped], kind="stable")]
    group_count = player_count - singleton_count
    players = np.empty(len(estimates), np.int64)
    players[singletons] = np.arange(singleton_count)
    players[grouped] = singleton_count + np.arange(len(grouped)) * group_count // len(grouped)
    return players


def _compute_group_shares(estimates: Doubles, players: Indices) -> Doubles:
    """Apportion half of a group's value by the estimates, which may be wrong, and half evenly."""
    magnitudes = np.abs(estimates) + 1e-12
    shares: Doubles = magnitudes / np.bincount(players, magnitudes)[players]
    return (shares + 1 / np.bincount(players)[players]) / 2
