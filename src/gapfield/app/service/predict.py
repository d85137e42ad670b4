"""Runs each query job inline on the event loop, in a thread or in a worker, by estimated cost."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Literal

from gapfield.app.errors import NotFoundError, StoreError
from gapfield.app.service.jobs import Notices, PredictJob, QueryJob, QueryResult
from gapfield.app.service.statistics import InputCounts, Statistics
from gapfield.app.service.store_view import StoreView
from gapfield.app.service.workers import WorkerPool, interrupt_on_error
from gapfield.app.settings import Settings
from gapfield.core.model.fitted_model import Model
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.table.limits import Limits

MAX_INLINE_SECONDS = 0.002
MAX_INLINE_BYTES = 32 << 10
MAX_INLINE_FEATURES = 500
MAX_INLINE_REPLY_BYTES = 512 << 10
MAX_THREAD_REPLY_BYTES = 4 << 20
MAX_THREAD_CELLS = 10_000
"""Parsing or serializing more cells would hold the server's GIL for milliseconds."""
MAX_THREAD_SECONDS = 0.25
"""A thread cannot be cancelled, so it runs only short jobs."""
MAX_FAST_POOL_SECONDS = 1.0
THREAD_COUNT = 4
DELETION_POLL_SECONDS = 0.25
STALE_NOTICE = Notice(
    WarningCode.STALE, "The store is unreachable, so this model may have been replaced or deleted."
)


class QueryService:
    """Slow jobs have a separate worker pool, so that they cannot delay fast ones."""

    def __init__(
        self,
        view: StoreView,
        fast_pool: WorkerPool,
        slow_pool: WorkerPool,
        statistics: Statistics,
        settings: Settings,
    ) -> None:
        self._view = view
        self._fast_pool = fast_pool
        self._slow_pool = slow_pool
        self._statistics = statistics
        self._limits = settings.limits
        self._timeout_seconds = settings.request_seconds
        self._max_reply_bytes = settings.max_reply_bytes
        self._thread_pool = ThreadPoolExecutor(THREAD_COUNT, thread_name_prefix="query")

    async def run_job(
        self, reference: str, job: QueryJob, version: str | None = None
    ) -> QueryResult:
        model = await self._view.get_model(reference, version)
        executor, notices = _select_executor(job, model), self._get_notices()
        if executor == "worker":
            return await self._run_in_worker(reference, model, job, notices)
        if executor == "inline":
            return self._record_result(reference, job.run(model, self._limits, notices))
        with self._fast_pool.capacity.hold_slot():
            result = await asyncio.get_running_loop().run_in_executor(
                self._thread_pool, job.run, model, self._limits, notices
            )
        return self._record_result(reference, result)

    def get_inline_model(self, reference: str, job: PredictJob) -> Model | None:
        """Return the model if the job can run inline at once. Only then count a cache hit."""
        view = self._view
        model = view.cache.get(view.aliases.get(reference, reference))
        is_inline = model and _select_executor(job, model) == "inline"
        return view.get_cached_model(reference) if is_inline else None

    def run_inline_batch(
        self, reference: str, model: Model, jobs: Sequence[PredictJob]
    ) -> Sequence[QueryResult | Exception]:
        """Return, for each job, the result or exception that `run_job` would produce."""
        try:
            results = PredictJob.run_batch(jobs, model, self._limits, self._get_notices())
        except Exception as error:
            if len(jobs) == 1:
                return [error]
            return [self.run_inline_batch(reference, model, [job])[0] for job in jobs]
        return [self._record_result(reference, result) for result in results]

    def _get_notices(self) -> Notices:
        return (STALE_NOTICE,) if self._view.lease.is_stale else ()

    def _record_result(self, reference: str, result: QueryResult) -> QueryResult:
        if result.predictions:
            self._statistics.add_predictions(reference, result.predictions)
        return result

    async def _run_in_worker(
        self, reference: str, model: Model, job: QueryJob, notices: Notices
    ) -> QueryResult:
        is_slow = job.estimate_seconds(model) > MAX_FAST_POOL_SECONDS
        pool = self._slow_pool if is_slow else self._fast_pool
        job.timeout_seconds, job.max_reply_bytes = self._timeout_seconds, self._max_reply_bytes
        is_alias = reference != model.card.id
        async with interrupt_on_error(partial(self._wait_for_deletion, model.card.id)):
            result, counts = await pool.run_task(
                _run_worker_job, model, job, self._limits, notices, is_alias
            )
        self._statistics.add_counts(reference, model, counts)
        return result

    async def _wait_for_deletion(self, model_id: str) -> NotFoundError:
        """Return the error to raise once any replica has deleted the model."""
        view = self._view
        while True:
            await asyncio.sleep(DELETION_POLL_SECONDS)
            if view.cache.get(model_id) is None:  # deleted, or only evicted
                with suppress(StoreError):
                    if not await view.run_store_call(view.store.models.get_digests, [model_id]):
                        return NotFoundError(f"The model '{model_id}' has been deleted.")


def _select_executor(job: QueryJob, model: Model) -> Literal["inline", "thread", "worker"]:
    cell_count, seconds = job.estimate_max_cost(model)
    if cell_count > MAX_THREAD_CELLS or seconds > MAX_THREAD_SECONDS:
        return "worker"
    if (reply_bytes := job.estimate_max_reply_bytes(model)) > MAX_THREAD_REPLY_BYTES:
        return "worker"
    if (
        seconds > MAX_INLINE_SECONDS
        or reply_bytes > MAX_INLINE_REPLY_BYTES
        or len(job.upload.content) > MAX_INLINE_BYTES
        or len(model.schema.features) > MAX_INLINE_FEATURES
    ):
        return "thread"
    return "inline"


def _run_worker_job(
    model: Model, job: QueryJob, limits: Limits, notices: Notices, is_alias: bool
) -> tuple[QueryResult, InputCounts]:
    """Return input counts instead of the predictions, which are much larger to pickle."""
    result = job.run(model, limits, notices)
    batch, result.predictions = result.predictions, None
    if batch and is_alias:
        return result, InputCounts.from_queries(model, [batch.queries], batch.histograms)
    return result, InputCounts(len(batch.queries) if batch else 0)
