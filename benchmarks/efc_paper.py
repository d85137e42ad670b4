"""Tables 1-4 and Fig. 2 of Budka and Gabrys, "Electrostatic Field Classifier for deficient data".

`--data` contains the four tables and `efc-paper-results.tsv`, the published accuracies.
"""

import csv
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure

from benchmarks.tables import DataOption, load_samples
from gapfield.core.arrays import Doubles
from gapfield.core.methods.field import Efc
from gapfield.core.methods.field.options import EfcOptions
from gapfield.core.samples import Samples
from gapfield.core.validation.cross_validation import ValidationPlan, cross_validate
from gapfield.core.validation.metrics import compute_level_scores
from gapfield.core.validation.missingness import Deficiency, Scenario

TABLES = ["iris", "wine", "ionosphere", "segment"]
LEVELS = tuple(tenths / 10 for tenths in range(11))
FOLD_COUNT = 10

PublishedAccuracies = dict[tuple[str, int, str], Doubles]

DEFAULT_OPTIONS = EfcOptions()
STRATEGIES = {
    (1, "local dim reduction"): DEFAULT_OPTIONS,
    (1, "mean imputation"): EfcOptions(missing_queries="mean"),
    (2, "charge redistribution"): EfcOptions(missing_features="redistribute"),
    (2, "mean imputation"): DEFAULT_OPTIONS,
    (2, "casewise deletion"): EfcOptions(missing_features="drop"),
    (3, "best methods"): DEFAULT_OPTIONS,
    (3, "casewise deletion"): EfcOptions(missing_features="drop", missing_labels="drop"),
}
FIGURE_STRATEGIES = {
    "class means, local reduction": DEFAULT_OPTIONS,
    "charge redistribution, local reduction": EfcOptions(missing_features="redistribute"),
    "casewise deletion, local reduction": EfcOptions(missing_features="drop"),
    "class means, mean imputation": EfcOptions(missing_queries="mean"),
}


def measure_accuracies(
    samples: Samples, scenario: int, options: EfcOptions, run_count: int
) -> Doubles:
    """Return the accuracy in percent at each level, averaged over `run_count` random seeds."""
    options = options.model_copy(update={"calibrate": False})  # never changes a label
    curves = []
    for seed in range(run_count):
        deficiency = Deficiency(Scenario(scenario))
        plan = ValidationPlan(LEVELS, deficiency, FOLD_COUNT, max_queries=len(samples), seed=seed)
        held_out = cross_validate(
            samples, lambda fold: Efc.train(fold, options).predict_memberships, plan
        )
        curves.append([scores.accuracy for scores in compute_level_scores(held_out).values()])
    return 100 * np.mean(curves, axis=0)


def format_line(name: str, percentages: Doubles) -> str:
    return f"{name:<28}" + "".join(f"{value:6.1f}" for value in [*percentages, percentages.mean()])


def read_published_accuracies(path: Path) -> PublishedAccuracies:
    with path.open(newline="") as file:
        _, *rows = csv.reader(file, delimiter="\t")
    return {
        (table, int(scenario), strategy): np.array(percentages, float)
        for table, scenario, strategy, *percentages in rows
    }


def report_table(
    name: str, samples: Samples, published: PublishedAccuracies, run_count: int
) -> None:
    print(f"\n{name:<28}" + "".join(f"{level:6.1f}" for level in LEVELS) + "  mean  lead")
    for (scenario, strategy), options in STRATEGIES.items():
        measured = measure_accuracies(samples, scenario, options, run_count)
        expected = published[name, scenario, strategy]
        lead = measured.mean() - expected.mean()
        print(format_line(f"({scenario}) {strategy}", measured) + f"{lead:+6.1f}")
        print(format_line("    published", expected), flush=True)


def plot_accuracies(tables: dict[str, Samples], run_count: int) -> Figure:
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    axes_grid = figure.subplots(2, 2, sharex=True).flat
    for axes, (name, samples) in zip(axes_grid, tables.items(), strict=True):
        for marker, (label, options) in zip("os^x", FIGURE_STRATEGIES.items(), strict=True):
            curve = measure_accuracies(samples, Scenario.BOTH, options, run_count)
            axes.plot(LEVELS, curve, marker=marker, markersize=4, label=label)
        axes.set_title(name)
        axes.grid(alpha=0.3)
    figure.supxlabel("Deficiency level of training rows and queries")
    figure.supylabel("Accuracy, %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def main(
    data: DataOption,
    runs: int = 10,
    plot: Annotated[Path | None, typer.Option(help="Plot scenario 4 to this file.")] = None,
) -> None:
    published = read_published_accuracies(data / "efc-paper-results.tsv")
    tables = {name: load_samples(data, name) for name in TABLES}
    for name, samples in tables.items():
        report_table(name, samples, published, runs)
    if plot:
        plot_accuracies(tables, runs).savefig(plot, dpi=110)


if __name__ == "__main__":
    typer.run(main)
