"""`gapfield evaluate` on a table: cross-validates methods on the same folds and hidden cells."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from gapfield.app.cli import inputs, outputs
from gapfield.app.cli.inputs import Flags
from gapfield.app.cli.outputs import format_score, format_scores, show_progress
from gapfield.app.service.requests import EvaluateRequest, FitRequest
from gapfield.core.arrays import Doubles
from gapfield.core.errors import InputError
from gapfield.core.json_model import JsonModel
from gapfield.core.methods import DEFAULT_METHOD
from gapfield.core.methods.protocol import MethodOptions
from gapfield.core.model.card import ModelCard
from gapfield.core.model.fitting import fit_inputs, parse_method_options
from gapfield.core.model.predictor import fit_predictor
from gapfield.core.samples import Samples
from gapfield.core.table.dataset import Dataset
from gapfield.core.validation import related_rows
from gapfield.core.validation.cross_validation import (
    HeldOutPredictions,
    PredictFunction,
    ValidationPlan,
    cross_validate,
)
from gapfield.core.validation.metrics import (
    LevelScores,
    Validation,
    ValidationSplit,
    compute_ranking_scores,
    summarize_validation,
)
from gapfield.core.validation.missingness import Deficiency, Scenario

COMPARISON_FLAGS = ("methods", "levels", "mechanism", "scenario", "folds", "seed", "plot")
DEFAULT_LEVELS = (0, 0.25, 0.5, 0.75, 1)
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
SCENARIO_DESCRIPTIONS = {
    1: "queries",
    2: "training rows",
    3: "queries, training rows and labels",
    4: "queries and training rows",
}


class CurvePoint(LevelScores):
    roc_auc: float | None
    average_precision: float | None


class MethodComparison(JsonModel):
    """The output of `--json`."""

    file: str
    target: str
    rows: int
    scenario: int
    mechanism: str
    folds: int
    split: ValidationSplit
    majority_accuracy: float
    methods: dict[str, list[CurvePoint]]
    validation: dict[str, Validation]
    """Each method's scores, in the format of a model card."""

    @property
    def title(self) -> str:
        return f"{self.target!r} in {self.file}: {self.rows:,} rows, {self.folds} folds"

    @property
    def scenario_description(self) -> str:
        return f"{SCENARIO_DESCRIPTIONS[self.scenario]} ({self.mechanism})"


def run_comparison(table_path: Path, as_json: bool, flags: Flags) -> None:
    applicable_names = [*FitRequest.model_fields, *COMPARISON_FLAGS]
    inputs.check_applicable_flags(flags, applicable_names, "without a model file")
    if plot_path := flags["plot"]:
        outputs.select_suffix(plot_path, PLOT_SUFFIXES, [table_path])
        if not find_spec("matplotlib"):
            raise InputError("--plot requires matplotlib: pip install matplotlib")
    comparison = _compare_methods(table_path, flags, _build_plan(flags))
    outputs.print_report(comparison, _print_comparison, as_json)
    if plot_path:
        _plot_comparison(comparison, plot_path)


def _build_plan(flags: Flags) -> ValidationPlan:
    request = inputs.parse_flags(EvaluateRequest, flags)
    levels = tuple(sorted(set(request.levels))) or DEFAULT_LEVELS
    deficiency = Deficiency(Scenario(flags["scenario"] or 1), request.mechanism)
    return ValidationPlan(levels, deficiency, flags["folds"] or 3, seed=flags["seed"] or 0)


def _compare_methods(table_path: Path, flags: Flags, plan: ValidationPlan) -> MethodComparison:
    request = inputs.parse_flags(FitRequest, flags)
    methods = flags["methods"] or [DEFAULT_METHOD]
    options_by_method = {
        method: parse_method_options(method, request.options) for method in methods
    }
    with show_progress("Reading"):
        job = inputs.read_fit_job(table_path, {**flags, "options": None}, inputs.load_limits())
        card, prepared = job.card, related_rows.prepare_samples(job.dataset)
    options_by_method = {
        method: options.resolve_names(job.dataset.schema)
        for method, options in options_by_method.items()
    }
    outputs.print_ignored_columns(card)
    outputs.print_warnings([*card.warnings, *prepared.notices])
    samples, curves, validations = prepared.samples, {}, {}
    for method, options in options_by_method.items():
        with show_progress(f"Evaluating {method}") as progress:
            held_out = cross_validate(
                samples, partial(_fit_fold, job.dataset, method, options), plan, progress
            )
        held_out = prepared.apply_scoring_weights(held_out)
        validation = summarize_validation(
            held_out, card.classes, samples.class_counts, prepared.split
        )
        curves[method] = [
            _build_curve_point(scores, held_out, card, samples) for scores in validation.levels
        ]
        validations[method] = validation
    return MethodComparison(
        file=table_path.name,
        target=card.target,
        rows=card.rows,
        scenario=plan.deficiency.scenario,
        mechanism=plan.deficiency.mechanism,
        folds=plan.fold_count,
        split=prepared.split,
        majority_accuracy=validation.majority_accuracy,
        methods=curves,
        validation=validations,
    )


def _fit_fold(
    dataset: Dataset, method: str, options: MethodOptions, samples: Samples
) -> PredictFunction:
    if np.count_nonzero(samples.class_counts) == 1:  # A fold of a tiny table may have one class.
        return lambda queries: np.tile(samples.class_prior, (len(queries), 1))
    mapping, samples, texts = fit_inputs(dataset, samples, method)
    predictor = fit_predictor(samples, method, options, inputs=mapping, texts=texts).predictor

    def predict_memberships(queries: Doubles) -> Doubles:
        values = queries.copy()
        return predictor.predict_memberships(values, mapping.encode_texts(values, dataset.texts))

    return predict_memberships


def _build_curve_point(
    scores: LevelScores, held_out: HeldOutPredictions, card: ModelCard, samples: Samples
) -> CurvePoint:
    mask = held_out.levels == scores.level
    results = held_out.memberships[mask], held_out.labels[mask], held_out.weights[mask]
    ranking = compute_ranking_scores(*results, card.classes, samples.class_counts)
    return CurvePoint(
        **vars(scores), roc_auc=ranking.roc_auc, average_precision=ranking.average_precision
    )


def _print_comparison(comparison: MethodComparison) -> None:
    print(f"{comparison.title}, with cells hidden in {comparison.scenario_description}")
    print(outputs.describe_split(comparison.split))
    rows = (
        (method, f"{point.level * 100:g}%", *format_scores(point), format_score(point.roc_auc))
        for method, curve in comparison.methods.items()
        for point in curve
    )
    outputs.print_table(("method", "hidden", *outputs.SCORE_HEADINGS, "ROC AUC"), rows)
    print(f"Always predicting the majority class scores {comparison.majority_accuracy:.1%}.")


def _plot_comparison(comparison: MethodComparison, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(10, 4.2), dpi=150, layout="constrained")
    accuracy_axes, loss_axes = figure.subplots(1, 2, sharex=True)
    for method, curve in comparison.methods.items():
        levels = [point.level for point in curve]
        accuracy_axes.plot(levels, [point.accuracy for point in curve], marker="o", label=method)
        loss_axes.plot(levels, [point.log_loss for point in curve], marker="o")
    baseline = comparison.majority_accuracy
    accuracy_axes.axhline(baseline, color="gray", linestyle="--", label="majority class")
    accuracy_axes.set_ylabel("Accuracy")
    accuracy_axes.yaxis.set_major_formatter(PercentFormatter(1))
    accuracy_axes.legend(frameon=False)
    loss_axes.set_ylabel("Log loss (lower is better)")
    for axes in (accuracy_axes, loss_axes):
        axes.set_xlabel(f"Cells hidden in {comparison.scenario_description}")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(comparison.title, parse_math=False)
    with outputs.open_output(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")
