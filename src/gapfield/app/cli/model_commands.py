"""The commands that write or read a model file: fit, predict, explain, drift and evaluate."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
import orjson

from gapfield.app.cli import inputs, outputs
from gapfield.app.cli.inputs import Flags, prefix_errors
from gapfield.app.cli.outputs import show_progress
from gapfield.app.formats.replies import (
    build_prediction_table,
    serialize_prediction_list,
    write_csv,
    write_parquet,
)
from gapfield.app.formats.streaming import Batches
from gapfield.app.service.requests import EvaluateRequest, PredictRequest, QueryRequest
from gapfield.core.errors import InputError
from gapfield.core.model import reports
from gapfield.core.model.drift import MIN_RECORDS
from gapfield.core.model.fitted_model import Model, PredictionBatch
from gapfield.core.model.fitting import FitJob
from gapfield.core.model.predictions import build_explanations
from gapfield.core.notices import Notice
from gapfield.core.progress import ProgressCallback
from gapfield.core.table.queries import Queries
from gapfield.core.table.raw_table import RawTable

T = TypeVar("T")

EXPLANATION_BATCH_CELLS = 20_000
"""Explanations are slow and large, so their batches are small."""


def run_fit(
    table_path: Path,
    output_path: Path,
    like_path: Path | None,
    include_rows: bool,
    as_json: bool,
    flags: Flags,
) -> None:
    outputs.check_output_path(output_path, [table_path])
    limits = inputs.load_limits()
    like = inputs.read_model(like_path, limits) if like_path else None
    with show_progress("Reading"):
        job = inputs.read_fit_job(table_path, flags, limits, like)
    with outputs.open_output(output_path, include_rows or job.card.contains_rows) as file:
        model = _fit_model(job)
        file.write(model.export_file(include_rows).to_bytes())
    outputs.print_warnings(model.build_export_notices(include_rows))
    outputs.print_report(model.card, outputs.print_card, as_json)


def run_predict(model_path: Path, query_path: Path, output_path: Path | None, flags: Flags) -> None:
    suffixes = (".csv", ".json", ".jsonl", ".parquet")
    suffix = outputs.select_suffix(output_path, suffixes, [model_path, query_path])
    stream = _open_stream(model_path, query_path, flags)
    with _open_results(output_path, query_path, "Predicting") as (file, progress):
        batches = _prefetch_items(stream.predict_batches(progress))
        if suffix in (".csv", ".parquet"):
            write_tables = write_csv if suffix == ".csv" else write_parquet
            build_table = partial(build_prediction_table, keep_types=suffix == ".parquet")
            write_tables(map(build_table, batches), file)
        else:
            stream.write_json(map(serialize_prediction_list, batches), file, suffix)
    outputs.print_warnings(stream.get_warnings())


def run_explain(model_path: Path, query_path: Path, output_path: Path | None, flags: Flags) -> None:
    suffix = outputs.select_suffix(output_path, (".json", ".jsonl"), [model_path, query_path])
    stream = _open_stream(model_path, query_path, flags)
    batch_size = 1 + EXPLANATION_BATCH_CELLS // stream.model.binder.typed_reader.slot_count
    stream.batches = _split_batches(stream.batches, batch_size)
    with_sources = stream.request.sources
    with _open_results(output_path, query_path, "Explaining", with_sources) as (file, progress):
        explanations = (
            build_explanations(
                batch, with_sources, about=stream.request.about, prices=stream.request.prices
            )
            for batch in stream.predict_batches(progress)
        )
        stream.write_json(map(orjson.dumps, explanations), file, suffix)
    outputs.print_warnings(stream.get_warnings())


def run_drift(model_path: Path, query_path: Path, as_json: bool, flags: Flags) -> None:
    limits = inputs.load_limits()
    model = inputs.read_model(model_path, limits)
    request, batches = inputs.read_queries(query_path, QueryRequest, flags, limits, model.schema)
    with show_progress("Comparing") as progress, prefix_errors(query_path):
        report = reports.build_drift_report(model, _bind_batches(model, request, batches, progress))
    outputs.print_warnings(report.warnings)
    outputs.print_report(report, outputs.print_drift, as_json)


def run_evaluate(model_path: Path, table_path: Path, as_json: bool, flags: Flags) -> None:
    inputs.check_applicable_flags(flags, EvaluateRequest.model_fields, "with a model file")
    limits = inputs.load_limits()
    model = inputs.read_model(model_path, limits)
    against = inputs.read_model(flags["against"], limits) if flags["against"] else None
    request, records = inputs.read_table(
        table_path, EvaluateRequest, {**flags, "against": None}, limits.queries, model.binder.names
    )
    with prefix_errors(table_path):
        report = reports.evaluate_model(
            model,
            records,
            request.rules,
            limits,
            levels=request.levels,
            mechanism=request.mechanism,
            costs=request.costs,
            against=against,
            by=request.by,
        )
    outputs.print_warnings(report.warnings)
    outputs.print_report(report, outputs.print_evaluation, as_json)


class _PredictionStream:
    """Predicts the batches of a file, and accumulates one set of warnings for all of them."""

    def __init__(self, model: Model, request: PredictRequest, batches: Batches) -> None:
        self.model, self.request, self.batches = model, request, batches
        self._notices: tuple[Notice, ...] = ()
        self._histograms = np.zeros_like(model.baseline.counts)
        self._row_count = 0

    def predict_batches(self, progress: ProgressCallback) -> Iterator[PredictionBatch]:
        model, request = self.model, self.request
        for queries in _bind_batches(model, request, self.batches, progress):
            self._notices = queries.notices  # The binder's notices are cumulative.
            self._histograms += model.compute_histograms(queries)
            self._row_count += len(queries)
            yield model.predict(
                queries, request.coverage, request.costs, check_drift=False, novelty=request.novelty
            )

    def get_warnings(self) -> tuple[Notice, ...]:
        if self._row_count < MIN_RECORDS:
            return self._notices
        return self._notices + self.model.build_drift_notices(self._histograms)

    def write_json(self, arrays: Iterable[bytes], file: IO[bytes], suffix: str) -> None:
        if suffix == ".jsonl":
            outputs.write_json_lines(arrays, file)
        else:
            outputs.write_json(arrays, file, self.model.card.id, self.get_warnings)


def _open_stream(model_path: Path, query_path: Path, flags: Flags) -> _PredictionStream:
    """`model_path` is a model file, or a table that is fitted if the queries are readable."""
    limits = inputs.load_limits()
    read_queries = partial(inputs.read_queries, query_path, PredictRequest, flags, limits)
    is_model_file = inputs.is_model_file(model_path)
    if flags["target"] is None or is_model_file:
        if model_path.is_file() and not is_model_file:
            raise InputError(f"{model_path}: Expected a model file. To fit a table, set --target.")
        inputs.check_applicable_flags(flags, PredictRequest.model_fields, "with a model file")
        model = inputs.read_model(model_path, limits, bool(flags.get("sources")))
        return _PredictionStream(model, *read_queries(model.schema))
    with show_progress("Reading"):
        job = inputs.read_fit_job(model_path, flags, limits)
    request, batches = read_queries(job.dataset.schema)
    return _PredictionStream(_fit_model(job), request, batches)


def _fit_model(job: FitJob) -> Model:
    with show_progress("Fitting") as progress:
        model = job.run(progress)
    outputs.print_ignored_columns(model.card)
    outputs.print_warnings(model.card.warnings)
    return model


def _bind_batches(
    model: Model, request: QueryRequest, batches: Batches, progress: ProgressCallback
) -> Iterator[Queries]:
    def iterate_tables() -> Iterator[RawTable]:
        for table, fraction in batches:
            yield table
            progress(fraction)

    return _prefetch_items(model.binder.bind_batches(iterate_tables(), request.rules))


def _prefetch_items(items: Iterator[T]) -> Iterator[T]:
    """Compute the next item on another thread, so that reading, scoring and writing overlap."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


@contextmanager
def _open_results(
    output_path: Path | None, query_path: Path, description: str, private: bool = False
) -> Iterator[tuple[IO[bytes], ProgressCallback]]:
    with (
        outputs.open_output(output_path, private) as file,
        prefix_errors(query_path),
        show_progress(description) as progress,
    ):
        yield file, progress


def _split_batches(batches: Batches, batch_size: int) -> Batches:
    """Split each batch, and interpolate the fraction of the file that has been read."""
    start = 0.0
    for table, end in batches:
        tables = list(table.iter_batches(batch_size))
        yield from zip(tables, np.linspace(start, end, len(tables) + 1)[1:].tolist(), strict=True)
        start = end
