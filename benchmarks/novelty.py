"""`novelty`, `likely` and `prices` on the numeric tables, each beside its alternatives.

A quarter of each table is the test part. With `--validation`, those rows are left out and the next
quarter is scored instead, which is for choosing between designs.
"""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import typer
from sklearn.ensemble import IsolationForest
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.report import print_header, print_row
from benchmarks.tables import DataOption, load_samples
from gapfield.core.arrays import Bools, Doubles
from gapfield.core.density import Density
from gapfield.core.explanation.ask_next import Panel, rank_candidates
from gapfield.core.explanation.likely import summarize_completions
from gapfield.core.explanation.screening import screen_features
from gapfield.core.methods import METHODS
from gapfield.core.model.predictor import fit_predictor
from gapfield.core.model.prototypes import Prototypes
from gapfield.core.samples import Samples
from gapfield.core.table.encoders.numeric import NumericFeature
from gapfield.core.validation.missingness import mask_cells

TABLES = [
    *("banknote", "breast-w", "ecoli", "glass", "ionosphere", "iris", "letter", "pendigits"),
    *("phoneme", "pima", "satimage", "seeds", "segment", "shuttle", "sonar", "spambase"),
    *("vehicle", "vowel", "waveform", "wdbc", "wine", "yeast"),
]
MAX_TRAINING_ROWS, MAX_TEST_ROWS, MAX_IMPUTED_ROWS, MAX_PRICED_ROWS = 3_000, 500, 100, 40
ERROR_COST, PRICE_RANGE = 100.0, (0.5, 5.0)
CASES = ("all fields", "half missing")
NUMBER = NumericFeature(name="", kind="numeric")

Scorer = Callable[[Doubles], Doubles]


def split_table(directory: Path, name: str, validation: bool) -> tuple[Samples, Samples]:
    samples = load_samples(directory, name)
    order = np.random.default_rng(0).permutation(len(samples))
    order = order[len(order) // 4 :] if validation else order
    test, training = np.split(order, [len(order) // 4])
    return samples.take(training[:MAX_TRAINING_ROWS]), samples.take(test[:MAX_TEST_ROWS])


def fit_density(training: Samples) -> Density:
    return Density.fit(training, Prototypes.fit(training).marginals, np.empty(0, np.int64))


def fit_scaler(values: Doubles) -> Scorer:
    medians, deviations = np.nanmedian(values, axis=0), np.nanstd(values, axis=0)
    return lambda rows: (rows - medians) / np.where(deviations > 0, deviations, 1)


def fit_detectors(training: Samples) -> list[Scorer]:
    scale = fit_scaler(training.values)
    rows = np.nan_to_num(scale(training.values))
    forest, neighbors = IsolationForest(random_state=0).fit(rows), NearestNeighbors().fit(rows)
    return [
        fit_density(training).score_novelty,
        lambda queries: -forest.score_samples(np.nan_to_num(scale(queries))),
        lambda queries: neighbors.kneighbors(np.nan_to_num(scale(queries)))[0].mean(axis=1),
    ]


def measure_novelty(training: Samples, test: Samples) -> Iterator[float]:
    """Yield the AUC of each task, case and detector, and then the false alarms of each case."""
    rng, detectors = np.random.default_rng(1), fit_detectors(training)
    left_out = rng.choice(np.flatnonzero(test.class_counts >= 5))
    other_detectors = fit_detectors(training.take(training.labels != left_out))
    shuffled = np.vstack([test.values, rng.permuted(test.values, axis=0)])
    for scorers, values, novel_mask in (
        (detectors, shuffled, np.arange(len(shuffled)) >= len(test)),
        (other_detectors, test.values, test.labels == left_out),
    ):
        for queries in (values, mask_cells(values, 0.5, rng)):
            yield from (roc_auc_score(novel_mask, score(queries)) for score in scorers)
    for queries in (test.values, mask_cells(test.values, 0.5, rng)):
        yield float(np.mean(detectors[0](queries) > 0.95))


def measure_likely(training: Samples, test: Samples) -> Iterator[float]:
    """Yield three errors and the coverage: with all other fields, then with half missing."""
    rng, values = np.random.default_rng(2), test.values[:MAX_IMPUTED_ROWS]
    density, scale = fit_density(training), fit_scaler(training.values)
    imputers = [KNNImputer(), IterativeImputer(random_state=0)]
    imputers = [imputer.fit(scale(training.values)) for imputer in imputers]
    one_mask = rng.integers(values.shape[1], size=(len(values), 1)) == np.arange(values.shape[1])
    for queries in (np.where(one_mask, np.nan, values), mask_cells(values, 0.5, rng)):
        mask = np.isnan(queries) & ~np.isnan(values)
        median, low, high = results = np.full((3, *values.shape), np.nan)
        for row, query in enumerate(queries):
            completions = density.complete_query(query)
            for index in np.flatnonzero(mask[row]):
                likely = summarize_completions(completions, index, NUMBER)
                results[:, row, index] = likely["median"], likely["low"], likely["high"]
        estimates = [scale(median), *(imputer.transform(scale(queries)) for imputer in imputers)]
        yield from (np.abs(estimate - scale(values))[mask].mean() for estimate in estimates)
        yield ((low <= values) & (values <= high))[mask].mean()


def measure_prices(training: Samples, test: Samples) -> Iterator[float]:
    """Yield the total cost of each policy: starting with no field, then with half missing."""
    rng, feature_count = np.random.default_rng(3), training.space.feature_count
    predictor, _, importance = fit_predictor(training, "auto", METHODS["auto"].options())
    prices = rng.uniform(*PRICE_RANGE, feature_count)
    panels = [Panel(np.array([index]), price) for index, price in enumerate(prices)]
    costs, ranks = np.full(test.space.class_count, ERROR_COST), (-importance).argsort().argsort()
    seconds = predictor.classifier.seconds_per_query

    def compute_cost(samples: Samples, missing_mask: Bools, fetched_mask: Bools) -> float:
        queries = np.where(missing_mask & ~fetched_mask, np.nan, samples.values)
        error_mask = predictor.predict_memberships(queries).argmax(axis=1) != samples.labels
        return np.mean(ERROR_COST * error_mask + (missing_mask & fetched_mask) @ prices)

    def follow_questions(row: Doubles, missing_mask: Bools) -> Bools:
        fetched_mask = np.zeros(feature_count, bool)
        while True:
            query = np.where(missing_mask & ~fetched_mask, np.nan, row)
            keys = np.flatnonzero(missing_mask & ~fetched_mask)
            candidates = rank_candidates(
                predictor,
                query,
                predictor.density.complete_query(query),
                seconds,
                lambda query=query: screen_features(predictor, query, 0).association,
                [panels[key] for key in keys],
                costs,
            )
            if not candidates:
                return fetched_mask
            fetched_mask[keys[candidates[0].key]] = True

    test = test.take(np.arange(min(len(test), MAX_PRICED_ROWS)))
    for level in (1, 0.5):
        missing_mask = rng.random(test.values.shape) < level
        fetched_mask = np.array([*map(follow_questions, test.values, missing_mask)])
        yield compute_cost(test, missing_mask, fetched_mask)
        # The fixed order fetches as many features as is cheapest on training rows.
        sample = training.take(np.arange(min(len(training), 300)))
        sample_mask = rng.random(sample.values.shape) < level
        best_count = np.argmin(
            [compute_cost(sample, sample_mask, ranks < count) for count in range(len(ranks) + 1)]
        )
        for count in (0, feature_count, best_count):
            yield compute_cost(test, missing_mask, ranks < count)


def main(data: DataOption, validation: bool = False) -> None:
    warnings.filterwarnings("ignore", module="sklearn")
    parts = [split_table(data, name, validation) for name in TABLES]

    means = np.mean([[*measure_novelty(*part)] for part in parts], axis=0)
    print_header("ROC AUC", ["`novelty`", "`IsolationForest`", "5 nearest rows"])
    names = [f"{task}, {case}" for task in ("Shuffled columns", "A new class") for case in CASES]
    for name, row in zip(names, means[:-2].reshape(-1, 3), strict=True):
        print_row(name, [f"{value:.3f}" for value in row])
    print_header("Ordinary records", ["`novelty` above 0.95"])
    for case, share in zip(CASES, means[-2:], strict=True):
        print_row(case, [f"{share:.1%}"])

    means = np.mean([[*measure_likely(*part)] for part in parts], axis=0).reshape(2, -1)
    print_header(
        "Mean absolute error", ["`median`", "`KNNImputer`", "`IterativeImputer`", "Inside"]
    )
    for case, row in zip(("One field missing", "Half missing"), means, strict=True):
        print_row(case, [*(f"{value:.3f}" for value in row[:3]), f"{row[3]:.1%}"])

    means = np.mean([[*measure_prices(*part)] for part in parts], axis=0).reshape(2, -1)
    print_header("Cost and prices", ["`ask_next`", "Nothing", "Everything", "By importance"])
    for case, row in zip(("All fields missing", "Half missing"), means, strict=True):
        print_row(case, [f"{value:.1f}" for value in row])


if __name__ == "__main__":
    typer.run(main)
