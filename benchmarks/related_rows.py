"""The skill of models of related rows on new subjects.

A cell is the skill on new subjects and, in parentheses, card accuracy minus test accuracy.
"Random folds" fits the same table as if its rows were independent.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import typer

from benchmarks.panels import Panel, WagePanel, repeat_rows
from benchmarks.report import print_header, print_row
from benchmarks.tables import DataOption
from gapfield.core.model.fitted_model import Model
from gapfield.core.model.fitting import FitJob, parse_method_options, prepare_fit
from gapfield.core.model.predictor import fit_predictor
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.table.arrow import from_arrow
from gapfield.core.table.limits import Limits
from gapfield.core.table.queries import Queries
from gapfield.core.validation.metrics import (
    compute_accuracy,
    compute_log_loss,
    summarize_validation,
)

ID_COLUMN = "subject_id"
PANELS: dict[str, tuple[Panel | WagePanel, int]] = {
    "jittered copies": (Panel(within_subject_std=0.05), 400),
    "coin flips, jittered": (Panel(within_subject_std=0.05, signal=0), 400),
    "values move by 0.3": (Panel(), 400),
    "values move by 0.5": (Panel(within_subject_std=0.5), 400),
    "two visits": (Panel(mean_visit_count=2), 800),
    "twenty visits": (Panel(mean_visit_count=20), 150),
    "labels move too": (Panel(label_varies=True), 400),
    "a fifth of cells missing": (Panel(missing_share=0.2), 400),
    "one constant fraction": (Panel(within_subject_std=1, constants=(0,)), 400),
    "coarse constants": (
        Panel(within_subject_std=1, varying_count=5, constants=(50, 30, -2, -4)),
        400,
    ),
    "a join": (Panel(3, 0, constants=(0, 0, 20, -3), noise_count=3, label_varies=True), 800),
    "experience counts up": (WagePanel(), 420),
}
"""A panel and its subject count, by the row's name in the report."""
SEED_COUNT = 3
DUPLICATION_TABLES = ["credit", "churn", "placement", "titanic"]
INDEPENDENT_TABLES = ["letter", "sonar", "vowel", "segment", "spambase", "titanic", "stops"]


class Result(NamedTuple):
    skill: float
    accuracy_bias: float

    def __str__(self) -> str:
        return f"{self.skill:.1f} ({self.accuracy_bias:+.1f})"


def load_split(directory: Path, name: str) -> tuple[pa.Table, pa.Table]:
    """Return the training and test rows. The test rows of a CSV table are a random third."""
    if (path := directory / "real" / f"{name}.parquet").exists():
        table = pyarrow.parquet.read_table(path)
        test_mask = pc.equal(table["part"], "test").to_numpy()
        table = table.drop_columns("part")
    else:
        options = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
        table = pyarrow.csv.read_csv(directory / f"{name}.csv", convert_options=options)
        test_mask = np.random.default_rng(0).permutation(len(table)) < len(table) / 3
    return table.filter(~test_mask), table.filter(test_mask)


def create_job(table: pa.Table, method: str, group: str | None = None) -> FitJob:
    rules = TableRules(target="class", group=group)
    return prepare_fit(from_arrow(table), rules, Limits(), method=method)


def bind_test_table(model: Model, table: pa.Table) -> Queries:
    rules = QueryRules(unknown_fields="ignore", labelled=True)
    return model.bind_queries(from_arrow(table), rules, Limits())


def refit_with_random_folds(job: FitJob, model: Model) -> Model:
    """Return the model that `job` would produce without the detection of related rows."""
    samples, card = job.dataset.to_samples(), job.card
    predictor, held_out, _ = fit_predictor(
        samples, card.method, parse_method_options(card.method, {})
    )
    validation = summarize_validation(held_out, card.classes, samples.class_counts)
    return replace(
        model, card=card.model_copy(update={"validation": validation}), predictor=predictor
    )


def score_model(model: Model, test_table: pa.Table) -> Result:
    queries = bind_test_table(model, test_table)
    memberships, labels = model.predict_memberships(queries), queries.labels
    priors = np.tile(model.predictor.class_shares, (len(labels), 1))
    skill = 1 - compute_log_loss(memberships, labels) / compute_log_loss(priors, labels)
    accuracy_bias = model.card.validation.accuracy - compute_accuracy(memberships, labels)
    return Result(100 * skill, 100 * accuracy_bias)


def compare_splits(
    training_table: pa.Table, test_table: pa.Table, method: str
) -> tuple[Result, Result, str]:
    """Return the results of the detected split and of random folds, and the detected split."""
    job = create_job(training_table, method)
    model = job.run()
    split = model.card.validation.split
    split_name = f"`{split.by}`" + (f", {split.column}" if split.column else "")
    baseline = refit_with_random_folds(job, model)
    return score_model(model, test_table), score_model(baseline, test_table), split_name


def iter_grouped_tables(directory: Path) -> Iterator[tuple[str, list[pa.Table], pa.Table]]:
    """Yield a name, one training table per seed, and a test table of new subjects."""
    for path in sorted((directory / "real").glob("*.parquet")):
        if ID_COLUMN in pyarrow.parquet.read_schema(path).names:
            training_table, test_table = load_split(directory, path.stem)
            yield path.stem, [training_table], test_table
    for name, (panel, subject_count) in PANELS.items():
        tables = [
            panel.generate_table(subject_count, seed) for seed in range(100, 100 + SEED_COUNT)
        ]
        yield name, tables, replace(panel, mean_visit_count=1).generate_table(5000, seed=99)


def report_subjects(directory: Path, method: str) -> None:
    headings = ["`group`", "The id, unnamed", "No id", "Random folds", "Found without id"]
    print_header("Table", headings)
    for name, training_tables, test_table in iter_grouped_tables(directory):
        results, split_names = [], []
        for table in training_tables:
            models = (create_job(table, method, group).run() for group in (ID_COLUMN, None))
            results_with_id = [score_model(model, test_table) for model in models]
            *results_without_id, split_name = compare_splits(
                table.drop_columns(ID_COLUMN), test_table, method
            )
            results.append(results_with_id + results_without_id)
            split_names.append(split_name)
        cells = [str(Result(*means)) for means in np.mean(results, axis=0)]
        print_row(name, [*cells, "; ".join(dict.fromkeys(split_names))])


def report_copies(directory: Path, method: str) -> None:
    print_header(
        "Table", ["As it is", "Twice", "Rows repeated at random", "The same, random folds"]
    )
    for name in DUPLICATION_TABLES:
        table, test_table = load_split(directory, name)
        models = (create_job(pa.concat_tables([table] * count), method).run() for count in (1, 2))
        results = [score_model(model, test_table) for model in models]
        results += compare_splits(repeat_rows(table, 3, seed=0), test_table, method)[:2]
        print_row(name, [*map(str, results)])


def report_independent_rows(directory: Path, method: str) -> None:
    print_header("Table", ["By default", "Random folds", "Found"])
    for name in INDEPENDENT_TABLES:
        print_row(name, [*map(str, compare_splits(*load_split(directory, name), method))])


PARTS = {
    "subjects": report_subjects,
    "copies": report_copies,
    "independent": report_independent_rows,
}


def main(
    data: DataOption,
    part: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(PARTS)}.")] = None,
    method: str = "auto",
) -> None:
    """Read CSV tables, and the Parquet tables in the subdirectory `real`."""
    for name in part or PARTS:
        PARTS[name](data, method)


if __name__ == "__main__":
    typer.run(main)
