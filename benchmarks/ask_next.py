"""The accuracy gain from revealing two features: random, by importance, or by `ask_next`.

Held-out rows are masked to `DEFICIENCY_LEVEL`. `ask_next` is called once for both features, and
also once per feature. The fixed order ranks features by the accuracy that each adds to masked
training rows.
"""

from collections.abc import Callable

import numpy as np
import typer

from benchmarks.report import print_header, print_row
from benchmarks.tables import DataOption, load_samples
from gapfield.core.arrays import Doubles
from gapfield.core.explanation import ask_next
from gapfield.core.explanation.screening import screen_features
from gapfield.core.methods import METHODS
from gapfield.core.model.predictor import Predictor, fit_predictor
from gapfield.core.samples import Samples
from gapfield.core.validation.metrics import compute_accuracy
from gapfield.core.validation.missingness import mask_cells
from gapfield.core.validation.splits import draw_stratified_sample

TABLES = [
    *("credit-a", "glass", "ionosphere", "letter", "pendigits", "satimage"),
    *("segment", "soybean", "spambase", "vehicle", "vowel", "wine"),
]
MAX_ROWS = 3_000
QUERY_COUNT = 600
DEFICIENCY_LEVEL = 0.8

FeatureRanker = Callable[[Doubles], list[int]]
"""Returns feature indices for one query, best first."""


def reveal_features(
    queries: Doubles, true_values: Doubles, rank_features: FeatureRanker, feature_count: int
) -> Doubles:
    revealed = queries.copy()
    for query, true_row in zip(revealed, true_values, strict=True):
        indices = [index for index in rank_features(query) if np.isnan(query[index])][
            :feature_count
        ]
        query[indices] = true_row[indices]
    return revealed


def rank_by_importance(
    model: Predictor, training_set: Samples, rng: np.random.Generator
) -> list[int]:
    masked = mask_cells(training_set.values, DEFICIENCY_LEVEL, rng)
    indices = np.arange(training_set.space.feature_count)
    batches = (np.where(indices == index, training_set.values, masked) for index in indices)
    return np.argsort(
        [
            -compute_accuracy(model.predict_memberships(batch), training_set.labels)
            for batch in batches
        ]
    )


def measure_accuracy_gains(samples: Samples, method: str) -> list[float]:
    """Return the gain of each strategy, in percentage points."""
    rng = np.random.default_rng(0)
    row_indices = rng.permutation(draw_stratified_sample(samples.labels, MAX_ROWS, rng))
    test_count = len(row_indices) // 3
    training_set = samples.take(row_indices[test_count:])
    test_set = samples.take(np.resize(row_indices[:test_count], QUERY_COUNT))
    model, *_ = fit_predictor(training_set, method, METHODS[method].options())
    queries, true_values = mask_cells(test_set.values, DEFICIENCY_LEVEL, rng), test_set.values
    fixed_order = rank_by_importance(model, training_set, rng)

    def rank_by_gain(query: Doubles) -> list[int]:
        draws, seconds = model.density.complete_query(query), model.classifier.seconds_per_query
        candidates = ask_next.rank_candidates(
            model, query, draws, seconds, lambda: screen_features(model, query, 0).association
        )
        return [candidate.key for candidate in candidates]

    first_revealed = reveal_features(queries, true_values, rank_by_gain, 1)
    batches = [
        queries,
        reveal_features(queries, true_values, lambda query: rng.permutation(len(query)), 2),
        reveal_features(queries, true_values, lambda query: fixed_order, 2),
        reveal_features(queries, true_values, rank_by_gain, 2),
        reveal_features(first_revealed, true_values, rank_by_gain, 1),
    ]
    baseline, *scores = (
        compute_accuracy(model.predict_memberships(batch), test_set.labels) for batch in batches
    )
    return list(100 * (np.array(scores) - baseline))


def main(data: DataOption, method: str = "auto") -> None:
    print_header("Points gained", ["random", "fixed order", "at once", "one by one"])
    results = []
    for name in TABLES:
        results.append(measure_accuracy_gains(load_samples(data, name), method))
        print_row(name, [f"{gain:.1f}" for gain in results[-1]])
    print_row("mean", [f"{gain:.1f}" for gain in np.mean(results, axis=0)])


if __name__ == "__main__":
    typer.run(main)
