"""Measures what one row, unlabeled rows and monotonic constraints do to `auto` on real tables."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer
from threadpoolctl import threadpool_limits

from benchmarks.peers import fit_tuned_lightgbm
from benchmarks.report import print_header, print_row
from benchmarks.tables import BenchmarkTable, DataOption, read_table
from gapfield import GapfieldClassifier
from gapfield.core.arrays import Doubles
from gapfield.core.samples import UNLABELED, Samples
from gapfield.core.validation.metrics import compute_log_loss

MAX_ROWS = 4000
"""The row limit of the stability tables, and of the sample that loses its labels."""
REMOVED_ROW_COUNT = 3
LABELED_SHARE = 1 / 8
CONSTRAINTS = {
    "churn": (["number_customer_service_calls", "total_intl_minutes"], []),
    "credit": (["Income", "Assets", "Seniority"], ["Amount", "Debt", "Expenses"]),
    "liver": (["age", "bili", "protime", "stage"], ["albumin"]),
    "nhefs": (["age", "sbp", "smokeyrs", "smokeintensity"], ["income"]),
    "support": (["age", "scoma", "sps", "num_co", "bili"], []),
}
"""The features that should raise, and lower, the membership of a table's second class."""


class Experiment(NamedTuple):
    table: BenchmarkTable
    training: Samples
    test: Samples

    def predict_test_set(self, training: Samples, **options: Any) -> Doubles:
        labels = np.where(training.labels == UNLABELED, np.nan, training.labels)
        model = GapfieldClassifier(options=options)
        model.fit(self.table.to_frame(training.values), labels, groups=training.groups)
        memberships = np.zeros((len(self.test), training.space.class_count))
        columns = model.classes_.astype(int)
        memberships[:, columns] = model.predict_proba(self.table.to_frame(self.test.values))
        return memberships

    def compute_loss(self, training: Samples, **options: Any) -> float:
        return compute_log_loss(self.predict_test_set(training, **options), self.test.labels)


def read_experiment(path: Path) -> Experiment:
    table = read_table(path)
    return Experiment(table, *map(table.samples.take, (~table.test_mask, table.test_mask)))


def measure_stability(experiment: Experiment) -> list[float]:
    training = experiment.training
    expected = experiment.predict_test_set(training)
    moves = [
        np.abs(
            experiment.predict_test_set(training.take(np.arange(len(training)) != row)) - expected
        )
        for row in np.random.default_rng(0).integers(len(training), size=REMOVED_ROW_COUNT)
    ]
    return [np.quantile(np.max(moves, axis=2), 0.99), np.max(moves)]


def measure_unlabeled_rows(experiment: Experiment) -> list[float]:
    rng = np.random.default_rng(0)
    rows = experiment.training.take(np.sort(rng.permutation(len(experiment.training))[:MAX_ROWS]))
    rows.labels[rng.random(len(rows)) > LABELED_SHARE] = UNLABELED
    return [experiment.compute_loss(rows) / experiment.compute_loss(rows.take(rows.labeled_mask))]


def measure_constraints(
    experiment: Experiment, rising: list[str], falling: list[str]
) -> list[float]:
    table, training, test = experiment
    monotonic = {"class": 1, "increasing": rising, "decreasing": falling}
    loss = experiment.compute_loss(training, monotonic=monotonic)
    directions = [(name in rising) - (name in falling) for name in table.categories]
    peer_memberships = fit_tuned_lightgbm(training, monotone_constraints=directions)(test.values)
    peer_loss = compute_log_loss(peer_memberships, test.labels)
    return [loss / experiment.compute_loss(training), loss / peer_loss]


def print_results(title: str, columns: list[str], results: dict[str, list[float]]) -> None:
    print_header(title, columns)
    values = np.array(list(results.values()))
    for name, row in (results | {"mean": values.mean(axis=0), "max": values.max(axis=0)}).items():
        print_row(name, [f"{value:.3f}" for value in row])


def main(data: DataOption) -> None:
    threadpool_limits(1)
    warnings.filterwarnings("ignore", module="gapfield|benchmarks|__main__")
    experiments = {path.stem: read_experiment(path) for path in sorted(data.glob("*.parquet"))}
    small = {name: item for name, item in experiments.items() if len(item.training) < MAX_ROWS}
    print_results(
        "A membership's move without one row",
        ["99th percentile", "max"],
        {name: measure_stability(experiment) for name, experiment in small.items()},
    )
    print_results(
        "Log loss with unlabeled rows",
        ["over that without"],
        {name: measure_unlabeled_rows(experiment) for name, experiment in experiments.items()},
    )
    print_results(
        "Log loss with constraints",
        ["over that without", "over constrained LightGBM's"],
        {
            name: measure_constraints(experiments[name], *names)
            for name, names in CONSTRAINTS.items()
        },
    )


if __name__ == "__main__":
    typer.run(main)
