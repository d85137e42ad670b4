"""The size and coverage of prediction sets, for many patterns of observed fields.

The reference sets are calibrated for each class on the test rows themselves, with the same pattern.
Both kinds of set include the label. A case is one class with enough test rows, in one pattern.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import typer

from benchmarks.related_rows import ID_COLUMN, bind_test_table, create_job, load_split
from benchmarks.report import print_header, print_row
from benchmarks.tables import DataOption
from gapfield.core.arrays import Doubles
from gapfield.core.model.fitted_model import Model

COVERAGE, MIN_COVERAGE = 0.9, 0.85
MIN_CLASS_ROWS = 100
RANDOM_PATTERN_COUNT = 20


class PatternResult(NamedTuple):
    size_ratio: float
    coverage: float
    class_coverages: Doubles


def create_patterns(fields: list[str]) -> list[list[str]]:
    """Return all fields, three outages of a third, the first four, and random subsets."""
    rng = np.random.default_rng(0)
    thirds = rng.permutation(len(fields)) % 3
    outages = [np.compress(thirds != third, fields).tolist() for third in range(3)]
    sizes = np.linspace(1, len(fields) - 1, RANDOM_PATTERN_COUNT).round().astype(int)
    subsets = [rng.permutation(fields)[:size].tolist() for size in sizes]
    return [fields, *outages, fields[:4], *subsets]


def measure_pattern(model: Model, test_table: pa.Table, fields: list[str]) -> PatternResult:
    queries = bind_test_table(model, test_table.select([*fields, "class"]))
    batch, labels = model.predict(queries, COVERAGE), queries.labels
    memberships, thresholds = batch.memberships, np.ones(len(model.card.classes))
    for label in np.unique(labels):
        thresholds[label] = np.quantile(
            memberships[labels == label, label], 1 - COVERAGE, method="lower"
        )
    reference_mask = memberships >= np.minimum(thresholds, memberships.max(axis=1)[:, None])
    covered_mask, counts = batch.plausible[np.arange(len(labels)), labels], np.bincount(labels)
    large_mask = counts >= MIN_CLASS_ROWS
    return PatternResult(
        batch.plausible.sum() / reference_mask.sum(),
        covered_mask.mean(),
        np.bincount(labels, covered_mask)[large_mask] / counts[large_mask],
    )


def print_results(name: str, tables: list[list[PatternResult]]) -> None:
    results = [result for table in tables for result in table]
    cases = np.concatenate([result.class_coverages for result in results])
    cells = [
        f"{np.mean([table[0].size_ratio for table in tables]):.3f}",
        f"{np.mean([result.size_ratio for result in results]):.3f}",
        f"{np.mean([result.coverage for result in results]):.1%}",
        f"{cases.min(initial=1):.1%}",
        f"{np.count_nonzero(cases < MIN_COVERAGE)} of {len(cases)}",
    ]
    print_row(name, cells)


def main(data: DataOption, method: str = "auto") -> None:
    """Read the Parquet tables in the subdirectory `real`."""
    headings = ["Size, all fields", "Size, all patterns", "Coverage", "Worst case"]
    print_header("Table", [*headings, f"Cases under {MIN_COVERAGE:.0%}"])
    tables = []
    for path in sorted((data / "real").glob("*.parquet")):
        table, test_table = load_split(data, path.stem)
        group = ID_COLUMN if ID_COLUMN in table.column_names else None
        model = create_job(table, method, group).run()
        fields = [field for field in table.column_names if field not in ("class", ID_COLUMN)]
        patterns = create_patterns(fields)
        tables.append([measure_pattern(model, test_table, pattern) for pattern in patterns])
        print_results(path.stem, tables[-1:])
    print_results("**All**", tables)


if __name__ == "__main__":
    typer.run(main)
