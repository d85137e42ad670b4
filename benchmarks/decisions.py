"""The error rates of drift detection, and the coverage of model comparison intervals."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
import typer

from benchmarks.report import print_header, print_row
from benchmarks.tables import DataOption
from gapfield import GapfieldClassifier, GapfieldWarning

BATCH_SIZES = (20, 200, 1_000)
BATCH_COUNT = 40
PERTURBED_ROW_COUNT = 500
COMPARED_ROW_COUNT = 300


def iter_perturbations(batch: pd.DataFrame, card: dict) -> Iterator[tuple[str, str, pd.Series]]:
    """Yield the perturbation's name, the feature's name and the perturbed column."""
    for feature in card["features"]:
        name, column = feature["name"], batch[feature["name"]]
        yield "missing", name, column.where(column != column)
        if feature["kind"] == "numeric":
            yield "unit", name, (column.astype(float) - 32) / 1.8
            yield "unit", name, column.astype(float) * 2.2046
        else:
            strings = column.astype("str")
            yield "renamed", name, strings.where(strings != strings.mode()[0], "renamed")


def measure_drift_detection(model: GapfieldClassifier, test_set: pd.DataFrame) -> list[str]:
    control_batches = [
        test_set.sample(min(size, len(test_set)), random_state=seed)
        for size in BATCH_SIZES
        for seed in range(BATCH_COUNT)
    ]
    false_alarms = [bool(model.drift(batch)["drifted"]) for batch in [*control_batches, test_set]]
    detections: dict[str, list[bool]] = {"unit": [], "missing": [], "renamed": []}
    batch = test_set.sample(min(PERTURBED_ROW_COUNT, len(test_set)), random_state=0)
    for perturbation, name, column in iter_perturbations(batch, model.card_):
        drifted_names = model.drift(batch.assign(**{name: column}))["drifted"]
        detections[perturbation].append(drifted_names == [name])
    return [f"{sum(flags)} / {len(flags)}" for flags in (false_alarms, *detections.values())]


def measure_interval_coverage(training_set: pd.DataFrame, test_set: pd.DataFrame) -> list[str]:
    """Compare the models of two halves. The true difference is that on all test rows."""
    shuffled = training_set.sample(frac=1, random_state=0)
    model, baseline = (GapfieldClassifier().fit(shuffled[start::2], "class") for start in (0, 1))

    def compare_models(batch: pd.DataFrame) -> dict:
        X, y = batch.drop(columns="class"), batch["class"]
        return model.evaluate(X, y, against=baseline)["comparison"]

    true_difference = compare_models(test_set)["log_loss_difference"]
    comparisons = (
        compare_models(test_set.sample(COMPARED_ROW_COUNT, replace=True, random_state=seed))
        for seed in range(BATCH_COUNT)
    )
    low, high = np.array([(comparison["low"], comparison["high"]) for comparison in comparisons]).T
    coverages = (np.mean((low <= value) & (value <= high)) for value in (true_difference, 0))
    return [f"{true_difference:+.4f}", *(f"{coverage:.0%}" for coverage in coverages)]


def main(data: DataOption) -> None:
    """Read the Parquet tables in the subdirectory `real`."""
    warnings.simplefilter("ignore", GapfieldWarning)
    headings = ["False alarms", "Unit", "Missing", "Renamed", "Difference", "Covers it", "Covers 0"]
    print_header("Table", headings)
    for path in sorted((data / "real").glob("*.parquet")):
        table = pd.read_parquet(path)
        if "subject_id" not in table:
            part = table.pop("part")
            training_set, test_set = table[part == "train"], table[part == "test"]
            model = GapfieldClassifier().fit(training_set, "class")
            cells = measure_drift_detection(model, test_set.drop(columns="class"))
            print_row(path.stem, cells + measure_interval_coverage(training_set, test_set))


if __name__ == "__main__":
    typer.run(main)
