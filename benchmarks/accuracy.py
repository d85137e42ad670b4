"""Compares `auto` with peer classifiers, on the same splits and the same missing cells.

Parquet tables have a predefined split, and are scored by skill against four tuned peers. CSV tables
are cross-validated, and scored by accuracy against five untuned peers.
"""

import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import typer
from threadpoolctl import threadpool_limits

from benchmarks.peers import TUNED_PEERS, UNTUNED_PEERS
from benchmarks.report import print_header, print_row
from benchmarks.tables import BenchmarkTable, DataOption, read_table
from gapfield import GapfieldClassifier
from gapfield.core.arrays import Doubles, Ints
from gapfield.core.samples import Samples
from gapfield.core.validation.cross_validation import (
    FitFunction,
    PredictFunction,
    ValidationPlan,
    generate_trials,
)
from gapfield.core.validation.metrics import compute_accuracy, compute_curve_areas, compute_log_loss
from gapfield.core.validation.missingness import Deficiency, Scenario
from gapfield.core.validation.splits import draw_stratified_sample

MAX_CROSS_VALIDATED_ROWS = 3_000
EXCLUDED_TABLES = {"shuttle"}
"""Nearly every method has an accuracy of 100% on it."""
MASK_REPEAT_COUNT = 5
"""The number of random masks of each type, for a table with a predefined split."""


class QuerySet(NamedTuple):
    scenario: str
    values: Doubles
    labels: Ints


Experiment = tuple[Samples, list[QuerySet]]
"""A training set, and the query sets that evaluate its model."""


def iter_predefined_split(table: BenchmarkTable, seed: int) -> Iterator[Experiment]:
    rng, test_set = np.random.default_rng(seed), table.samples.take(table.test_mask)
    masks = [("as_is", False)]
    for _ in range(MASK_REPEAT_COUNT):
        feature_groups = rng.permutation(test_set.space.feature_count) % 3
        masks += [("outage", feature_groups == group) for group in range(3)]
        masks += [("query50", rng.random(test_set.values.shape) < 0.5)]
    query_sets = [
        QuerySet(name, np.where(missing_mask, np.nan, test_set.values), test_set.labels)
        for name, missing_mask in masks
    ]
    yield table.samples.take(~table.test_mask), query_sets


def iter_folds(table: BenchmarkTable, seed: int) -> Iterator[Experiment]:
    rng, max_rows = np.random.default_rng(seed), MAX_CROSS_VALIDATED_ROWS
    samples = table.samples.take(draw_stratified_sample(table.samples.labels, max_rows, rng))
    for scenario, names_by_level in (
        (Scenario.QUERIES, {0.0: "as_is", 0.5: "query50"}),
        (Scenario.BOTH, {0.5: "both50"}),
    ):
        levels = tuple(names_by_level)
        plan = ValidationPlan(
            levels, Deficiency(scenario), min_queries=1200, max_queries=max_rows, seed=seed
        )
        for _, group in groupby(generate_trials(samples, plan), lambda trial: id(trial.training)):
            fold = list(group)
            query_sets = [
                QuerySet(names_by_level[trial.level], trial.queries, trial.labels) for trial in fold
            ]
            yield fold[0].training, query_sets


class Suite(NamedTuple):
    iter_experiments: Callable[[BenchmarkTable, int], Iterator[Experiment]]
    peers: dict[str, FitFunction]
    metric: str


SUITES = {
    ".parquet": Suite(iter_predefined_split, TUNED_PEERS, "skill"),
    ".csv": Suite(iter_folds, UNTUNED_PEERS, "accuracy"),
}


def fit_auto(table: BenchmarkTable, training_set: Samples) -> tuple[PredictFunction, float]:
    """Fit through the public estimator. Return its predict function and its card's accuracy."""
    model = GapfieldClassifier().fit(
        table.to_frame(training_set.values), training_set.labels, groups=training_set.groups
    )

    def predict_proba(queries: Doubles) -> Doubles:
        probabilities = np.zeros((len(queries), training_set.space.class_count))
        probabilities[:, model.classes_] = model.predict_proba(table.to_frame(queries))
        return probabilities

    return predict_proba, model.card_["validation"]["accuracy"]


def score_query_set(
    predict_proba: PredictFunction, training_set: Samples, query_set: QuerySet
) -> dict[str, float | str]:
    """Return percentages. Skill is the relative reduction in log loss from the class priors."""
    probabilities, labels = predict_proba(query_set.values), query_set.labels
    prior_loss = compute_log_loss(np.tile(training_set.class_prior, (len(labels), 1)), labels)
    return {
        "scenario": query_set.scenario,
        "skill": 100 * (1 - compute_log_loss(probabilities, labels) / prior_loss),
        "accuracy": 100 * compute_accuracy(probabilities, labels),
        "roc_auc": 100 * (compute_curve_areas(probabilities, labels)[0] or np.nan),
    }


def evaluate_table(path: Path, suite: Suite, peers: list[str], seed: int) -> pd.DataFrame:
    """Return the mean scores of each classifier in each scenario."""
    table, records = read_table(path), []
    for training_set, query_sets in suite.iter_experiments(table, seed):
        predict_auto, card_accuracy = fit_auto(table, training_set)
        predictors = {"auto": predict_auto} | {
            name: suite.peers[name](training_set) for name in peers
        }
        records += [
            {"table": path.stem, "card": 100 * card_accuracy, "classifier": name}
            | score_query_set(predict_proba, training_set, query_set)
            for name, predict_proba in predictors.items()
            for query_set in query_sets
        ]
    return pd.DataFrame(records).groupby(["table", "scenario", "classifier"], sort=False).mean()


def print_summary(results: pd.DataFrame, scores: pd.DataFrame, metric: str) -> None:
    """`scores` holds the values of `metric`, with one column per classifier."""
    leads = _compute_leads(scores).unstack(sort=False)
    scenarios = list(leads.columns)

    def print_series(name: str, series: pd.Series, format_spec: str = ".1f") -> None:
        print_row(name, [format(series[scenario], format_spec) for scenario in scenarios])

    print_header(f"Mean {metric}", scenarios)
    for name, column in scores.items():
        print_series(str(name), column.groupby("scenario").mean())
    print_series("best peer", scores.drop(columns="auto").max(axis=1).groupby("scenario").mean())
    print_series("lead", leads.mean(), "+.2f")
    print_row("worst table", [f"{lead.min():+.1f} ({lead.idxmin()})" for _, lead in leads.items()])
    print_series("tables ahead", (leads > 0).sum(), "d")
    for other_metric in ("skill", "accuracy", "roc_auc"):
        if other_metric != metric:
            print_header(f"Mean {other_metric}", scenarios)
            for name, column in results[other_metric].groupby("classifier", sort=False):
                print_series(str(name), column.groupby("scenario").mean())
    auto_results = results.xs(("as_is", "auto"), level=("scenario", "classifier"))
    bias = auto_results["card"] - auto_results["accuracy"]
    bias_range = f"{bias.min():+.1f} to {bias.max():+.1f}"
    print(f"\nCard accuracy minus test accuracy: {bias.mean():+.1f} ({bias_range})")


def _compute_leads(scores: pd.DataFrame) -> pd.Series:
    return scores["auto"] - scores.drop(columns="auto").max(axis=1)


def main(
    data: DataOption,
    table: Annotated[list[str] | None, typer.Option(help="Only this table; repeatable.")] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(help="Fit this peer, or 'all', instead of reading peers.tsv; repeatable."),
    ] = None,
    seed: int = 0,
) -> None:
    threadpool_limits(1)
    warnings.filterwarnings("ignore", module="gapfield|benchmarks|__main__")
    paths = sorted(data.glob("*.parquet")) or sorted(data.glob("*.csv"))
    paths = [path for path in paths if path.stem in (table or {path.stem} - EXCLUDED_TABLES)]
    if not paths:
        raise typer.BadParameter(f"No Parquet or CSV file in {data} matches table={table}.")
    suite, peers_path = SUITES[paths[0].suffix], data / "peers.tsv"
    if peer or not peers_path.exists():
        recorded_scores, peers = None, peer if peer and "all" not in peer else [*suite.peers]
    else:
        recorded_scores, peers = pd.read_csv(peers_path, sep="\t", index_col=[0, 1]), []
    all_results, all_scores = [], []
    for path in paths:
        results = evaluate_table(path, suite, peers, seed)
        scores = results[suite.metric].unstack(sort=False)
        if recorded_scores is not None:
            scores = scores.join(recorded_scores[list(suite.peers)])
        if not all_results:
            scenarios = list(scores.index.unique("scenario"))
            print_header(f"{suite.metric} (lead over the best peer)", scenarios)
        pairs = zip(scores["auto"], _compute_leads(scores), strict=True)
        print_row(path.stem, [f"{score:.1f} ({lead:+.1f})" for score, lead in pairs])
        all_results.append(results)
        all_scores.append(scores)
    print_summary(pd.concat(all_results), pd.concat(all_scores), suite.metric)


if __name__ == "__main__":
    typer.run(main)
