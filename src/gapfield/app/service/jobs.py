"""Query jobs. Each parses a request body, calls a model and serializes the response body."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

import orjson

from gapfield.app.errors import ForbiddenError
from gapfield.app.formats.json_reader import parse_typed_records
from gapfield.app.formats.replies import ReplyFormat, serialize_explanations, serialize_predictions
from gapfield.app.service.model_management import find_model
from gapfield.app.service.requests import EvaluateRequest, PredictRequest
from gapfield.app.service.store_view import get_worker_store, load_dataset
from gapfield.app.service.uploads import Upload
from gapfield.core.arrays import Doubles
from gapfield.core.errors import LimitError
from gapfield.core.explanation import estimate_explanation_seconds, explain_query
from gapfield.core.json_model import parse_request
from gapfield.core.model.fitted_model import Model, PredictionBatch, Records
from gapfield.core.model.reports import build_drift_report, evaluate_model
from gapfield.core.notices import Notice
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.limits import Limits
from gapfield.core.table.queries import Queries

CELLS_PER_EXPLAINED_FEATURE = 20
TYPICAL_LEVEL_COUNT = 5
PARSE_SECONDS_PER_BYTE = 2e-8
MIN_BYTES_PER_RECORD = 8
TRIAL_THRESHOLD_FRACTION = 0.01
"""A job gets a timed trial run if its estimated duration exceeds this fraction of its timeout."""
OPTION_BYTES = 1_024
"""Options are looked for in this many bytes at each end of a body, around the records."""
MIN_TRIAL_SECONDS = 0.1
MAX_TRIAL_ROW_FRACTION = 0.1
BYTES_PER_NUMBER = 20
KEEP_PATTERN = re.compile(rb'"keep"\s*:\s*\[(?:[^"\]]|"(?:[^"\\]|\\.)*+")*+')
DEFAULT_REQUEST = PredictRequest.model_validate({})
Notices = tuple[Notice, ...]


@dataclass(slots=True)
class QueryResult:
    body: bytes
    model_id: str
    notices: Notices
    predictions: PredictionBatch | None = None
    """Set if the records count in the input statistics."""
    json_length: int | None = None
    """The length of the JSON, if binary tensors follow it in `body`."""


@dataclass(slots=True)
class QueryJob:
    """A request with an unparsed body. It runs in the server process or in a worker."""

    upload: Upload
    timeout_seconds: float = field(default=math.inf, kw_only=True)
    max_reply_bytes: int | None = field(default=None, kw_only=True)

    def run(self, model: Model, limits: Limits, notices: Notices) -> QueryResult:
        """`notices` are appended to the warnings that the records cause."""
        raise NotImplementedError

    def estimate_max_records(self) -> float:
        return self.upload.max_records

    def estimate_seconds_per_record(self, model: Model) -> float:
        seconds = model.predictor.classifier.seconds_per_query
        if self._mentions_novelty():
            seconds += model.predictor.density.mixture.seconds_per_query
        return seconds

    def _mentions_novelty(self) -> bool:
        """Return whether the request probably sets `novelty`, without parsing its body."""
        content, fields = self.upload.content, self.upload.fields
        if fields and "novelty" in fields:
            return True
        return isinstance(content, bytes) and (
            b"novelty" in content[:OPTION_BYTES] or b"novelty" in content[-OPTION_BYTES:]
        )

    def estimate_max_cost(self, model: Model) -> tuple[float, float]:
        """Return upper bounds on the cells to parse or serialize, and on the compute seconds."""
        record_count = self.estimate_max_records()
        column_count = max(model.binder.typed_reader.slot_count, len(model.schema.classes))
        return record_count * column_count, record_count * self.estimate_seconds_per_record(model)

    def estimate_reply_bytes_per_record(self, model: Model) -> int:
        """Count the memberships and the names that a reply repeats, which no input limit bounds."""
        names = model.schema.class_names
        return len(orjson.dumps(names)) + BYTES_PER_NUMBER * len(names)

    def estimate_max_reply_bytes(self, model: Model) -> float:
        """Estimate without parsing. The body must be small enough to have a finite record count."""
        content, fields = bytes(self.upload.content), self.upload.fields
        name_bytes = len(str(fields["keep"])) if fields and "keep" in fields else 0
        if b"\\u006" in content or b"\\u0070" in content:  # an escape could hide the key "keep"
            name_bytes += len(content)
        elif b'"keep"' in content:
            name_bytes += sum(map(len, KEEP_PATTERN.findall(content)))
        record_bytes = self.estimate_reply_bytes_per_record(model) + name_bytes
        return self.estimate_max_records() * record_bytes

    def estimate_seconds(self, model: Model) -> float:
        """Estimate the duration from the body's size. It only selects the worker pool."""
        size = len(self.upload.content)
        bytes_per_record = max(MIN_BYTES_PER_RECORD, len(model.schema.features))
        record_count = min(size / bytes_per_record, self.estimate_max_records())
        return (
            record_count * self.estimate_seconds_per_record(model) + size * PARSE_SECONDS_PER_BYTE
        )

    def parse_body(self, model: Model, limits: Limits) -> tuple[PredictRequest, Records]:
        """Decode well-typed JSON records directly; use the general reader for any other body."""
        upload = self.upload
        if not upload.fields:
            upload.content = content = bytes(upload.content)
            if parsed := parse_typed_records(content, model.binder.typed_reader, limits.queries):
                records, options = parsed
                return parse_request(
                    PredictRequest, options
                ) if options else DEFAULT_REQUEST, records
        return upload.read(PredictRequest, limits.queries, model.binder.names)

    @staticmethod
    def predict_queries(
        model: Model,
        queries: Queries,
        request: PredictRequest,
        notices: Notices,
        memberships: Doubles | None = None,
    ) -> PredictionBatch:
        batch = model.predict(
            queries,
            request.coverage,
            request.costs,
            memberships=memberships,
            novelty=request.novelty,
        )
        batch.notices += notices
        return batch

    def check_reply_size(self, model: Model, queries: Queries) -> None:
        """Raise `LimitError` before a reply that would exceed `max_reply_bytes` is built."""
        if self.max_reply_bytes is None:
            return
        name_bytes = len(orjson.dumps([*queries.kept]))
        record_bytes = self.estimate_reply_bytes_per_record(model) + name_bytes
        if (size := len(queries) * record_bytes) > self.max_reply_bytes:
            raise LimitError(
                f"The reply would have about {size:,} bytes, and the limit is "
                f"{self.max_reply_bytes:,} (GAPFIELD_MAX_REPLY_BYTES). Send at most "
                f"{self.max_reply_bytes // record_bytes:,} records at a time, or raise that "
                "setting."
            )

    def check_deadline(self, model: Model, queries: Queries) -> None:
        """Raise `LimitError` if the job would exceed its timeout."""
        if self._needs_trial(model, len(queries)):
            self._check_trial_duration(model, queries.values)

    def _needs_trial(self, model: Model, record_count: int) -> bool:
        estimated_seconds = record_count * self.estimate_seconds_per_record(model)
        return estimated_seconds > TRIAL_THRESHOLD_FRACTION * self.timeout_seconds

    def _run_trial(self, model: Model, rows: Doubles) -> None:
        """Run the expensive part of the job on sample rows."""
        model.predictor.predict_memberships(rows)
        if self._mentions_novelty():
            model.predictor.density.score_novelty(rows)

    def _check_trial_duration(self, model: Model, rows: Doubles, pass_count: int = 1) -> None:
        sample_size, total_seconds = 1, 0.0
        while sample_size <= len(rows) * MAX_TRIAL_ROW_FRACTION:
            sample = rows[:: len(rows) // sample_size][:sample_size].copy()
            start_time = perf_counter()
            self._run_trial(model, sample)
            trial_seconds = perf_counter() - start_time
            total_seconds = trial_seconds * pass_count * len(rows) / sample_size
            # Fixed overhead dominates a small sample, which then overestimates the total.
            is_reliable = sample_size > 1 and trial_seconds > MIN_TRIAL_SECONDS
            if total_seconds <= self.timeout_seconds or is_reliable:
                break
            sample_size *= 4
        if total_seconds > self.timeout_seconds:
            max_rows = int(len(rows) * self.timeout_seconds / total_seconds)
            raise LimitError(
                f"The request would take about {total_seconds:,.0f} s, and the limit is "
                f"{self.timeout_seconds:g} s (GAPFIELD_REQUEST_SECONDS). Send fewer than "
                f"{max_rows:,} records at a time, or raise that setting."
            )


@dataclass(slots=True)
class PredictJob(QueryJob):
    response_format: ReplyFormat = "json"

    def estimate_max_records(self) -> float:
        return self.upload.max_records if self.response_format == "json" else math.inf

    def run(self, model: Model, limits: Limits, notices: Notices) -> QueryResult:
        return self.run_batch([self], model, limits, notices)[0]

    @staticmethod
    def run_batch(
        jobs: Sequence["PredictJob"], model: Model, limits: Limits, notices: Notices
    ) -> list[QueryResult]:
        """Run each step for all jobs before the next step, for instruction cache locality."""
        bodies = [job.parse_body(model, limits) for job in jobs]
        job_queries = [
            model.bind_queries(records, request.rules, limits) for request, records in bodies
        ]
        requests = [request for request, _ in bodies]
        del bodies  # free the parsed records
        for job, queries in zip(jobs, job_queries, strict=True):
            job.check_reply_size(model, queries)
            job.check_deadline(model, queries)
        results, job_memberships = [], model.predict_batch_memberships(job_queries)
        for job, request, queries, memberships in zip(
            jobs, requests, job_queries, job_memberships, strict=True
        ):
            batch = job.predict_queries(model, queries, request, notices, memberships)
            body = serialize_predictions(batch, job.response_format)
            results.append(QueryResult(body, model.card.id, batch.notices, batch))
        return results


@dataclass(slots=True)
class ExplainJob(QueryJob):
    store_url: str
    is_admin: bool

    def estimate_seconds_per_record(self, model: Model) -> float:
        return estimate_explanation_seconds(model.predictor)

    def estimate_max_cost(self, model: Model) -> tuple[float, float]:
        cell_count, seconds = QueryJob.estimate_max_cost(self, model)
        if self.is_admin and not model.predictor.sources and self._may_request_sources():
            seconds = math.inf  # Only a worker reads the training table from the store.
        return cell_count * CELLS_PER_EXPLAINED_FEATURE, seconds

    def estimate_reply_bytes_per_record(self, model: Model) -> int:
        names = [feature.name for feature in model.schema.features]
        membership_bytes = QueryJob.estimate_reply_bytes_per_record(self, model)
        return (1 + len(names)) * membership_bytes + len(orjson.dumps(names))

    def _may_request_sources(self) -> bool:
        content = self.upload.content
        in_body = not isinstance(content, bytes) or b'"sources"' in content
        return in_body or "sources" in (self.upload.fields or ())

    def _attach_dataset(self, model: Model) -> Model:
        if not self.is_admin:
            raise ForbiddenError("'sources' requires an admin key.", parameter="sources")
        if model.predictor.sources:
            return model
        store, version = get_worker_store(self.store_url), model.card.dataset_version
        return replace(model, dataset=Dataset.from_bytes(load_dataset(store, version, "sources")))

    def run(self, model: Model, limits: Limits, notices: Notices) -> QueryResult:
        request, records = self.parse_body(model, limits)
        if request.sources:
            model = self._attach_dataset(model)
        limits.check_limit("max_explain_records", len(records or ()))
        queries = model.bind_queries(records, request.rules, limits)
        # An explanation has one membership per cell and class.
        limits.check_limit("max_memberships", queries.values.size * len(model.schema.classes))
        self.check_reply_size(model, queries)
        self.check_deadline(model, queries)
        batch = self.predict_queries(model, queries, request, notices)
        body = serialize_explanations(batch, request.sources, request.about, request.prices)
        return QueryResult(body, model.card.id, batch.notices, batch)

    def _run_trial(self, model: Model, rows: Doubles) -> None:
        for row in rows:
            explain_query(model.predictor, row, 0)


@dataclass(slots=True)
class EvaluateJob(QueryJob):
    store_url: str
    is_admin: bool

    def estimate_max_records(self) -> float:
        return math.inf

    def estimate_seconds_per_record(self, model: Model) -> float:
        return TYPICAL_LEVEL_COUNT * QueryJob.estimate_seconds_per_record(self, model)

    def run(self, model: Model, limits: Limits, notices: Notices) -> QueryResult:
        request, records = self.upload.read(EvaluateRequest, limits.queries, model.binder.names)
        if self._needs_trial(model, len(records or ())):
            rules = replace(request.rules, unknown_fields="ignore")  # the evaluation rejects them
            rows = model.bind_queries(records, rules, limits).values
            self._check_trial_duration(model, rows, pass_count=1 + len(request.levels))
        other_model = None
        if request.against is not None:
            if not self.is_admin:  # the compared row count reveals which rows were in training
                raise ForbiddenError("'against' requires an admin key.", parameter="against")
            other_model = find_model(get_worker_store(self.store_url), request.against, "against")
        report = evaluate_model(
            model,
            records,
            request.rules,
            limits,
            levels=request.levels,
            mechanism=request.mechanism,
            costs=request.costs,
            against=other_model,
            by=request.by,
            redact_rows=not self.is_admin,
        )
        report.warnings.extend(notices)
        return QueryResult(report.to_json(), model.card.id, notices)


class DriftJob(QueryJob):
    def estimate_max_records(self) -> float:
        return math.inf

    def run(self, model: Model, limits: Limits, notices: Notices) -> QueryResult:
        request, records = self.parse_body(model, limits)
        queries = model.bind_queries(records, request.rules, limits)
        self.check_deadline(model, queries)
        report = build_drift_report(model, [queries])
        report.warnings.extend(notices)
        return QueryResult(report.to_json(), model.card.id, notices)
