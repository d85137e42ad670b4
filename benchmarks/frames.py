"""Compares the Python API and `gapfield predict` with CatBoost and LightGBM on the same cores.

Each table is a Parquet file with the label in `class`, and `train` or `test` in `part`.
"""

import os
import subprocess
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier

from benchmarks.report import print_header, print_row
from gapfield import GapfieldClassifier

TABLES = ["credit", "crash", "flights", "diamonds", "loan-grade"]
FRAME_ROW_COUNT = 100_000
MISSING_SHARE = 0.3
TREE_COUNT = 300

LOAD_SCRIPTS = {
    "gapfield": "import gapfield; model = gapfield.load('model.gapfield')",
    "CatBoost": "import catboost; model = catboost.CatBoostClassifier().load_model('model.cbm')",
}
PREDICT_SCRIPT = "; import pandas; model.predict_proba(pandas.read_parquet('{}.first'))"
GAPFIELD_SCRIPT = "from gapfield.app.cli import main; main()"
CATBOOST_SCRIPT = """
import sys, catboost, pandas
source, output = sys.argv[1:]
model = catboost.CatBoostClassifier().load_model("model.cbm")
frame = pandas.read_csv(source) if source.endswith("csv") else pandas.read_parquet(source)
for index in model.get_cat_feature_indices():
    name = frame.columns[index]
    frame[name] = frame[name].fillna("").astype("category")
probabilities = model.predict_proba(frame)
scored = pandas.DataFrame(probabilities, columns=model.classes_.astype(str))
scored.insert(0, "label", model.classes_[probabilities.argmax(axis=1)])
(scored.to_csv if output.endswith("csv") else scored.to_parquet)(output, index=False)
"""


class FittedModels:
    """The three models of one table, and its test rows."""

    def __init__(self, path: Path) -> None:
        table = pd.read_parquet(path)
        X, y = table.drop(columns=["class", "part", "subject_id"], errors="ignore"), table["class"]
        training_mask = table["part"] == "train"
        self.gapfield = GapfieldClassifier().fit(X[training_mask], y[training_mask])
        X = X[[feature["name"] for feature in self.gapfield.card_["features"]]]
        self.categorical_names = list(X.select_dtypes(exclude="number"))
        X = X.astype(dict.fromkeys(self.categorical_names, "category"))
        self.lightgbm = LGBMClassifier(n_estimators=TREE_COUNT, verbose=-1).fit(
            X[training_mask], y[training_mask]
        )
        self.catboost = CatBoostClassifier(TREE_COUNT, verbose=False, allow_writing_files=False)
        self.catboost.fit(
            self.to_catboost_frame(X[training_mask]),
            y[training_mask],
            cat_features=self.categorical_names,
        )
        self.test_frame = X[~training_mask]

    def to_catboost_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """CatBoost rejects missing values in categorical features."""
        columns = {
            name: frame[name].cat.add_categories("").fillna("") for name in self.categorical_names
        }
        return frame.assign(**columns)

    def sample_queries(self, row_count: int) -> pd.DataFrame:
        rng = np.random.default_rng(0)
        frame = self.test_frame.sample(row_count, replace=True, random_state=rng).reset_index(
            drop=True
        )
        return frame.mask(rng.random(frame.shape, np.float32) < MISSING_SHARE)


def time_prediction(model, frame: pd.DataFrame) -> float:
    durations = []
    for _ in range(4):
        start = time.perf_counter()
        model.predict_proba(frame)
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_script(directory: Path, script: str, *arguments: str) -> tuple[float, float]:
    """Return the seconds and peak MB of the fastest of three runs. The first has a cold cache."""
    return min(measure_process(directory, script, *arguments) for _ in range(3))


def measure_process(directory: Path, script: str, *arguments: str) -> tuple[float, float]:
    # A child's ru_maxrss includes its parent's memory at the fork, so a small launcher starts it.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-Sc", launcher, sys.executable, "-c", script, *arguments]
    start = time.perf_counter()
    result = subprocess.run(command, cwd=directory, check=True, capture_output=True)
    peak_mb = int(result.stdout.split()[-1]) / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - start, peak_mb


def report_processes(models: FittedModels, row_count: int, directory: Path) -> None:
    models.gapfield.save(directory / "model.gapfield")
    models.catboost.save_model(os.fspath(directory / "model.cbm"))
    queries = models.sample_queries(row_count)
    queries[:1].to_parquet(directory / "gapfield.first")
    models.to_catboost_frame(queries[:1]).to_parquet(directory / "CatBoost.first")
    queries = queries.astype(dict.fromkeys(models.categorical_names, "str"))
    queries.to_parquet(directory / "in.parquet", index=False)
    queries.to_csv(directory / "in.csv", index=False)

    def print_comparison(
        name: str, gapfield_usage: tuple[float, float], catboost_usage: tuple[float, float]
    ) -> None:
        cells = [
            f"{seconds:.1f} s, {peak_mb:,.0f} MB"
            for seconds, peak_mb in (gapfield_usage, catboost_usage)
        ]
        print_row(name, [*cells, f"{catboost_usage[0] / gapfield_usage[0]:.1f}x"])

    print_header("In a fresh process", ["gapfield", "pandas and CatBoost", "Ratio"])
    usages = [
        measure_script(directory, script + PREDICT_SCRIPT.format(name))
        for name, script in LOAD_SCRIPTS.items()
    ]
    print_comparison("Import, load, and score one record", *usages)
    for suffix in ("parquet", "csv"):
        source, output = f"in.{suffix}", f"out.{suffix}"
        gapfield_usage = measure_script(
            directory, GAPFIELD_SCRIPT, "predict", "model.gapfield", source, "--output", output
        )
        print_comparison(
            f"{row_count:,} rows, {suffix} to {suffix}",
            gapfield_usage,
            measure_script(directory, CATBOOST_SCRIPT, source, output),
        )


def main(
    data: Annotated[Path, typer.Option(help="The directory of Parquet tables.")],
    table: Annotated[list[str], typer.Option(help="Repeatable.")] = TABLES,
    rows: Annotated[int, typer.Option(help="Rows of the first table for the CLI.")] = 3_000_000,
) -> None:
    warnings.simplefilter("ignore")
    models_by_table = {name: FittedModels(data / f"{name}.parquet") for name in table}
    print_header(
        f"predict_proba, {FRAME_ROW_COUNT:,} rows", ["gapfield", "CatBoost", "LightGBM", "Ratio"]
    )
    for name, models in models_by_table.items():
        frame = models.sample_queries(FRAME_ROW_COUNT)
        seconds = [
            time_prediction(models.gapfield, frame),
            time_prediction(models.catboost, models.to_catboost_frame(frame)),
            time_prediction(models.lightgbm, frame),
        ]
        ratio = min(seconds[1:]) / seconds[0]
        print_row(name, [*(f"{duration * 1e3:,.0f} ms" for duration in seconds), f"{ratio:.1f}x"])
    with TemporaryDirectory() as directory:
        report_processes(models_by_table[table[0]], rows, Path(directory))


if __name__ == "__main__":
    typer.run(main)
