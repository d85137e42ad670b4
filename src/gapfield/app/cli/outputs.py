"""A command's output: atomic files, results on stdout, and progress and warnings on stderr."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

import msgspec
import orjson

from gapfield.app.formats.replies import serialize_notices
from gapfield.core.errors import InputError
from gapfield.core.files import write_atomically
from gapfield.core.json_model import JsonModel
from gapfield.core.model.card import ModelCard
from gapfield.core.model.reports import DriftReport, Evaluation, Subgroup
from gapfield.core.notices import Notice
from gapfield.core.progress import ProgressCallback, ignore_progress
from gapfield.core.table.names import format_value
from gapfield.core.validation.metrics import RankingScores, Scores, ValidationSplit

ReportT = TypeVar("ReportT", bound=JsonModel)

SCORE_HEADINGS = ("accuracy", "balanced", "log loss", "calibration")


def select_suffix(path: Path | None, suffixes: Sequence[str], input_paths: Iterable[Path]) -> str:
    """Validate the output path, and return its suffix. The first of `suffixes` is the default."""
    if path is None:
        return suffixes[0]
    check_output_path(path, input_paths)
    suffix = path.suffix.lower() or suffixes[0]
    if suffix not in suffixes:
        raise InputError(f"{path}: The output must end in {', '.join(suffixes)}, got {suffix}.")
    return suffix


def check_output_path(path: Path, input_paths: Iterable[Path]) -> None:
    if not path.parent.is_dir():
        raise InputError(f"{path}: The output directory does not exist.")
    if path.is_dir():
        raise InputError(f"{path}: Expected an output file, got a directory.")
    if path.exists() and any(map(path.samefile, input_paths)):
        raise InputError(f"{path}: The output would overwrite an input.")


@contextmanager
def open_output(path: Path | None, private: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which goes to `path` or stdout if the block raises no exception."""
    if path is None:
        with tempfile.TemporaryFile() as buffer:
            yield buffer
            buffer.seek(0)
            shutil.copyfileobj(buffer, sys.stdout.buffer)
        return

    def handle_signal(signal_number: int, _: object) -> None:
        # An exception raised here does not always propagate through a running kernel.
        if Path(file.name) != path:
            Path(file.name).unlink(missing_ok=True)
        os._exit(128 + signal_number)

    with write_atomically(path, private) as file:
        previous_handler = signal.signal(signal.SIGTERM, handle_signal)
        try:
            yield file
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


def write_json(
    arrays: Iterable[bytes],
    file: IO[bytes],
    model_id: str,
    get_warnings: Callable[[], tuple[Notice, ...]],
) -> None:
    """Write the service's response from a JSON array per batch. `get_warnings` is called last."""
    file.write(b'{"model_id":%s,"predictions":[' % orjson.dumps(model_id))
    for index, items in enumerate(array[1:-1] for array in arrays if array != b"[]"):
        file.write(b"," * bool(index) + items)
    file.write(b'],"warnings":%s}' % serialize_notices(get_warnings()))


def write_json_lines(arrays: Iterable[bytes], file: IO[bytes]) -> None:
    for array in arrays:
        if items := msgspec.json.decode(array, type=list[msgspec.Raw]):
            file.write(b"\n".join([*items, b""]))


@contextmanager
def show_progress(description: str) -> Iterator[ProgressCallback]:
    """Show a progress bar while the block runs, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task_id = bar.add_task(description, total=None)
        yield lambda fraction: bar.update(task_id, total=1, completed=fraction)


def print_ignored_columns(card: ModelCard) -> None:
    for column in card.ignored:
        print(f"note: {column.name!r} is ignored: {column.reason}", file=sys.stderr)


def print_warnings(warnings: Iterable[Notice]) -> None:
    for warning in warnings:
        print(f"warning: {warning.message}", file=sys.stderr)


def print_report(report: ReportT, print_text: Callable[[ReportT], None], as_json: bool) -> None:
    if as_json:
        text = report.model_dump_json(indent=2, exclude_none=True)
        sys.stdout.buffer.write(text.encode() + b"\n")
    else:
        print_text(report)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    import rich.box
    import rich.console
    import rich.table

    table = rich.table.Table(box=rich.box.SIMPLE)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*map(str, row))
    # Markup is disabled, because column names and labels are user input.
    rich.console.Console(markup=False, emoji=False, highlight=False).print(table)


def format_scores(scores: Scores) -> list[str]:
    accuracies = f"{scores.accuracy:.1%}", f"{scores.balanced_accuracy:.1%}"
    return [*accuracies, format_score(scores.log_loss), format_score(scores.calibration_error)]


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"


def describe_split(split: ValidationSplit) -> str:
    column = format_value(split.column)
    return {
        "rows": "Rows were held out at random.",
        "group": f"Whole subjects were held out, by {column}.",
        "time": f"Later rows were held out, by {column}.",
        "similar_rows": "Copies and similar rows were held out together.",
    }[split.by]


def print_card(card: ModelCard) -> None:
    print(f"Model {card.id}: {card.method}, {card.rows:,} rows, {len(card.features):,} features.")
    if (validation := card.validation) is None:
        return
    if validation.split:
        print(describe_split(validation.split))
    print(
        f"On those rows, accuracy is {validation.accuracy:.1%} and log loss "
        f"{validation.log_loss:.3f}. The majority class is {validation.majority_accuracy:.1%}."
    )
    _print_ranking_scores(validation)


def _print_ranking_scores(scores: RankingScores) -> None:
    if scores.roc_auc is not None:
        positive = "" if scores.positive is None else f", for {format_value(scores.positive)}"
        precision = format_score(scores.average_precision)
        print(f"ROC AUC is {scores.roc_auc:.3f} and average precision {precision}{positive}.")
    rows = (
        (entry.label, f"{entry.rows:,}", f"{entry.precision:.1%}", f"{entry.recall:.1%}")
        for entry in scores.per_class or ()
    )
    print_table(("class", "rows", "precision", "recall"), rows)


def print_evaluation(report: Evaluation) -> None:
    print(f"Model {report.model_id} on {report.rows:,} labelled records.")
    curve = [(f"{point.level * 100:g}%", *format_scores(point)) for point in report.curve]
    print_table(("hidden", *SCORE_HEADINGS), [("as given", *format_scores(report)), *curve])
    _print_ranking_scores(report)
    if report.mean_cost is not None:
        print(f"A decision costs {report.mean_cost:.4g} on average.")
    if report.subgroups:
        _print_subgroups(report.subgroups)
    if comparison := report.comparison:
        low, high = comparison.low, comparison.high
        verdict = "Better than" if high < 0 else "Worse than" if low > 0 else None
        print(
            f"{verdict or 'Not clearly different from'} {comparison.model_id}, on the "
            f"{comparison.rows:,} rows that neither learned from.\nLog loss differs by "
            f"{comparison.log_loss_difference:+.4f} (95% interval {low:+.4f} to {high:+.4f}), "
            f"and accuracy by {comparison.accuracy_difference * 100:+.1f} points."
        )


def _print_subgroups(subgroups: Sequence[Subgroup]) -> None:
    headings = ["subgroup", "rows", "accuracy", "95% interval", "log loss", "ROC AUC"]
    rows = [
        [
            "(missing)" if subgroup.value is None else subgroup.value,
            f"{subgroup.rows:,}",
            f"{subgroup.accuracy:.1%}",
            f"{subgroup.low:.0%}-{subgroup.high:.0%}",
            format_score(subgroup.log_loss),
            format_score(subgroup.roc_auc),
            *([] if subgroup.flagged is None else [f"{subgroup.flagged:.1%}"]),
        ]
        for subgroup in subgroups
    ]
    print_table([*headings, "flagged"][: len(rows[0])], rows)


def print_drift(report: DriftReport) -> None:
    drifted = ", ".join(map(format_value, report.drifted))
    print(f"In {report.rows:,} records, {drifted or 'no feature'} drifted.")
    feature_rows = (
        (
            feature.name,
            format_score(feature.shift),
            f"{feature.missing_share:.1%}",
            f"{feature.training_missing_share:.1%}",
        )
        for feature in sorted(report.features, key=lambda feature: -feature.shift)
    )
    print_table(("feature", "shift", "missing", "missing in training"), feature_rows)
    class_rows = (
        (name, f"{share:.1%}", f"{report.training_class_shares[name]:.1%}")
        for name, share in report.class_shares.items()
    )
    print_table(("class", "predicted share", "in training"), class_rows)
