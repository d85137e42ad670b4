"""`fwpd` against kNN after five imputation methods, under the four missingness mechanisms.

Both training rows and queries are masked. All learners use the same folds, masks, standardization
and k, so that only the treatment of missing values differs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import typer
from sklearn.impute import KNNImputer

from benchmarks.tables import DataOption, load_samples
from gapfield.core.arrays import Doubles
from gapfield.core.methods.fwpd import Fwpd, FwpdOptions
from gapfield.core.methods.scaling import Scaling
from gapfield.core.samples import Samples
from gapfield.core.validation.cross_validation import (
    FitFunction,
    PredictFunction,
    ValidationPlan,
    cross_validate,
)
from gapfield.core.validation.metrics import compute_accuracy
from gapfield.core.validation.missingness import Deficiency, Mechanism, Scenario
from gapfield.core.validation.splits import draw_stratified_sample

TABLES = [
    *("banknote", "ecoli", "glass", "ionosphere", "iris", "seeds"),
    *("segment", "sonar", "vehicle", "vowel", "wdbc", "wine"),
]
LEVELS = (0.1, 0.25, 0.5)
MAX_ROWS = 1_000
NEIGHBOR_COUNT = 5
SVD_RANK_SHARE = 0.2
SVD_ITERATION_COUNT = 20

QueryImputer = Callable[[Doubles], Doubles]
Imputer = Callable[[Samples, Scaling], tuple[Doubles, QueryImputer]]
"""Takes standardized samples. Returns their imputed values, and the imputer for queries."""


def fill_missing(values: Doubles, fill_values: Doubles | float = 0.0) -> Doubles:
    return np.where(np.isnan(values), fill_values, values)


def impute_zero(samples: Samples, scaling: Scaling) -> tuple[Doubles, QueryImputer]:
    impute_queries = partial(fill_missing, fill_values=-scaling.center / scaling.unit)
    return impute_queries(samples.values), impute_queries


def impute_mean(samples: Samples, scaling: Scaling) -> tuple[Doubles, QueryImputer]:
    return fill_missing(samples.values), fill_missing


def impute_class_mean(samples: Samples, scaling: Scaling) -> tuple[Doubles, QueryImputer]:
    """A query's class is unknown, so it is imputed with the overall means."""
    class_indicators = np.eye(samples.space.class_count)[samples.labels].T
    means = (
        class_indicators
        @ fill_missing(samples.values)
        / (class_indicators @ np.isfinite(samples.values)).clip(1)
    )
    return fill_missing(samples.values, means[samples.labels]), fill_missing


def impute_knn(samples: Samples, scaling: Scaling) -> tuple[Doubles, QueryImputer]:
    imputer = KNNImputer(n_neighbors=NEIGHBOR_COUNT, keep_empty_features=True)
    return imputer.fit_transform(samples.values), imputer.transform


def impute_svd(samples: Samples, scaling: Scaling) -> tuple[Doubles, QueryImputer]:
    """Impute iteratively from a projection on the leading singular vectors."""
    rank = int(np.ceil(SVD_RANK_SHARE * samples.space.feature_count))
    imputed = fill_missing(samples.values)
    for _ in range(SVD_ITERATION_COUNT):
        basis = np.linalg.svd(imputed, full_matrices=False).Vh[:rank]
        imputed = fill_missing(samples.values, imputed @ basis.T @ basis)

    def impute_queries(queries: Doubles) -> Doubles:
        estimate = fill_missing(queries)
        for _ in range(SVD_ITERATION_COUNT):
            estimate = fill_missing(queries, estimate @ basis.T @ basis)
        return estimate

    return imputed, impute_queries


def fit_imputed_knn(impute: Imputer, samples: Samples) -> PredictFunction:
    """On complete rows `fwpd` is plain kNN, so all learners break ties in the same way."""
    scaling = Scaling.fit(samples, "standard")
    standardized = replace(samples, values=scaling.transform(samples.values).astype(np.float64))
    imputed, impute_queries = impute(standardized, scaling)
    knn = Fwpd.train(
        replace(samples, values=imputed), FwpdOptions(k=NEIGHBOR_COUNT, alpha=0, scale="none")
    )
    return lambda queries: knn.predict_memberships(
        impute_queries(scaling.transform(queries).astype(np.float64))
    )


LEARNERS: dict[str, FitFunction] = {
    "fwpd": lambda samples: Fwpd.train(samples, FwpdOptions(k=NEIGHBOR_COUNT)).predict_memberships,
    "zero": partial(fit_imputed_knn, impute_zero),
    "mean": partial(fit_imputed_knn, impute_mean),
    "class mean": partial(fit_imputed_knn, impute_class_mean),
    "kNN": partial(fit_imputed_knn, impute_knn),
    "SVD": partial(fit_imputed_knn, impute_svd),
}


def measure_accuracy(
    samples: Samples, learner: FitFunction, mechanism: Mechanism, run_count: int
) -> float:
    deficiency = Deficiency(Scenario.BOTH, mechanism)
    plans = (
        ValidationPlan(LEVELS, deficiency, fold_count=5, seed=seed) for seed in range(run_count)
    )
    results = (cross_validate(samples, learner, plan) for plan in plans)
    return 100 * float(
        np.mean([compute_accuracy(result.memberships, result.labels) for result in results])
    )


def format_line(name: str, values: Doubles, decimals: int = 1) -> str:
    return f"{name:<12}" + "".join(f"{value:12.{decimals}f}" for value in values)


def main(data: DataOption, runs: int = 5) -> None:
    tables = {name: load_samples(data, name) for name in TABLES}
    for mechanism in get_args(Mechanism):
        print(f"\n{mechanism:<12}" + "".join(f"{name:>12}" for name in LEARNERS))
        results = []
        for name, all_samples in tables.items():
            samples = all_samples.take(
                draw_stratified_sample(all_samples.labels, MAX_ROWS, np.random.default_rng(0))
            )
            accuracies = [
                measure_accuracy(samples, learner, mechanism, runs) for learner in LEARNERS.values()
            ]
            results.append(accuracies)
            print(format_line(name, np.array(accuracies)), flush=True)
        print(format_line("mean", np.mean(results, axis=0)))
        print(
            format_line(
                "tables won", np.bincount(np.argmax(results, axis=1), minlength=len(accuracies)), 0
            )
        )


if __name__ == "__main__":
    typer.run(main)
