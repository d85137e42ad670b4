"""The bounded fit queue. A claim in the store ensures that only one replica runs a fit."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PureWindowsPath
from time import monotonic

import structlog

from gapfield.app.errors import ClaimLostError, NotFoundError, StoreError
from gapfield.app.logs import format_traceback
from gapfield.app.service.model_management import find_model
from gapfield.app.service.requests import FitRequest
from gapfield.app.service.statistics import Statistics
from gapfield.app.service.store_view import (
    DATASET_VERSION_PATTERN,
    StoreView,
    build_card,
    get_worker_store,
    load_dataset,
)
from gapfield.app.service.uploads import Spool, Upload, spool_large_content
from gapfield.app.service.workers import Capacity, WorkerFactory, WorkerPool, interrupt_on_error
from gapfield.app.settings import Settings
from gapfield.app.store import ModelEntry, Store
from gapfield.core.errors import GapfieldError, InputError, LimitError
from gapfield.core.model.card import ModelCard
from gapfield.core.model.fitting import FitJob, prepare_fit
from gapfield.core.notices import WarningCode
from gapfield.core.progress import ProgressCallback
from gapfield.core.table.dataset import Dataset

MAX_HEARTBEAT_SECONDS = 0.5
POLL_SECONDS = 0.05
MAX_NAME_LENGTH = 200
FIT_WARNINGS = (
    WarningCode.COPIED_ROWS,
    WarningCode.RELATED_ROWS,
    WarningCode.CHANGES_OVER_TIME,
    WarningCode.POSSIBLE_LEAK,
)
"""The warnings produced by fitting. All others are produced by reading the table."""
FIT_OUTCOMES = ("ready", "existing", "stopped", "failed")
FitTask = asyncio.Task[tuple[ModelEntry, bool]]
log = structlog.get_logger()


@dataclass
class SerializedFitJob:
    """A fit job in transit from the worker that read the table to the worker that fits it."""

    card: ModelCard
    dataset: bytes | Spool
    wait: bool


@dataclass
class ClaimedFit:
    """A fit whose claim this process owns."""

    job: SerializedFitJob
    claim: str
    progress: float = 0.0

    def set_progress(self, progress: float) -> None:
        self.progress = progress


class FitService:
    """Tables are read in `reader_pool`, so an invalid one fails without waiting for other fits."""

    def __init__(
        self,
        view: StoreView,
        reader_pool: WorkerPool,
        factory: WorkerFactory,
        statistics: Statistics,
        settings: Settings,
    ) -> None:
        self.queue = Capacity(settings.max_queued_fits, "fits", "GAPFIELD_MAX_QUEUED_FITS")
        self._view = view
        self._reader_pool = reader_pool
        self._fit_pool = WorkerPool(
            factory,
            settings.concurrent_fits,
            self.queue,
            settings.fit_seconds,
            "GAPFIELD_FIT_SECONDS",
        )
        self._counts = statistics.counts
        self._counts.update({("fits", outcome): 0 for outcome in FIT_OUTCOMES})
        self._settings = settings
        self._tasks: set[FitTask] = set()

    async def fit_model(self, upload: Upload) -> tuple[ModelCard, bool]:
        """Return the card (ready, unless `wait` is false) and whether the model was created.

        Cancellation does not stop a fit that has been accepted, so a client that timed out can
        retry and join it.
        """
        async with self._view.require_store():
            job = await self._reader_pool.run_task(_prepare_job, self._settings, upload)
        upload.content = b""
        job.dataset = await spool_large_content(bytes(job.dataset))
        with self._reader_pool.capacity.hold_slot():
            entry_or_task = await self._join_or_start_fit(job, upload.arrival_time)
        if isinstance(entry_or_task, ModelEntry):
            return await asyncio.to_thread(_merge_cards, job.card, entry_or_task), False
        if not job.wait:
            return job.card, True
        entry, created = await asyncio.shield(entry_or_task)
        return await asyncio.to_thread(build_card, entry), created

    async def drain_queue(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the fits to finish, then cancel the rest."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _join_or_start_fit(
        self, job: SerializedFitJob, received_at: float | None
    ) -> ModelEntry | FitTask:
        """Start the fit unless it is ready or running. Restart one that fails while waiting."""
        view = self._view
        while True:
            entry = await view.run_store_call(view.store.models.get_entry, job.card.id)
            if entry is None or entry.status == "failed":
                # Without the shield, a cancellation here would orphan the claim.
                if task := await asyncio.shield(self._start_fit(job, received_at)):
                    return task
            elif entry.status == "ready" or not job.wait:
                if entry.status == "ready":  # an earlier request may have timed out waiting
                    await view.run_store_call(view.store.wait_for_replica)
                self._counts["fits", "existing"] += 1
                return entry
            await asyncio.sleep(POLL_SECONDS)

    async def _start_fit(self, job: SerializedFitJob, received_at: float | None) -> FitTask | None:
        claim = None
        self.queue.acquire()
        try:
            claim = await self._view.run_store_call(self._acquire_claim, job.card, received_at)
        finally:
            if not claim:
                self.queue.release()
        if not claim:
            return None
        task = asyncio.create_task(self._run_fit(ClaimedFit(job, claim)))
        self._tasks.add(task)
        task.add_done_callback(self._remove_task)
        return task

    def _acquire_claim(self, card: ModelCard, received_at: float | None) -> str | None:
        """Claim a fit, unless the store would reject or lose its model."""
        store, settings = self._view.store, self._settings
        if not settings.allow_volatile_store:
            store.require_durability(card.dataset_version)
        store.require_capacity(card.dataset_version)
        return store.fits.acquire_claim(
            card.id, card.to_dict(), settings.claim_seconds, received_at
        )

    def _remove_task(self, task: FitTask) -> None:
        self._tasks.remove(task)
        self.queue.release()
        if not task.cancelled():
            task.exception()  # marks it as retrieved; `_handle_failure` has logged it

    async def _run_fit(self, fit: ClaimedFit) -> tuple[ModelEntry, bool]:
        try:
            send_heartbeats = partial(self._send_heartbeats, fit)
            async with self._view.verify_store_on_exit(), interrupt_on_error(send_heartbeats):
                entry, created, seconds = await self._fit_pool.run_admitted_task(
                    _fit_and_store_model, self._settings, (fit.job, fit.claim), fit.set_progress
                )
        except BaseException as error:
            await self._handle_failure(fit, error)
            raise
        self._counts["fits", "ready"] += 1
        self._counts["fit_seconds",] += seconds
        log.info("fit_ready", model_id=entry.id, rows=fit.job.card.rows, seconds=round(seconds, 3))
        return entry, created

    async def _send_heartbeats(self, fit: ClaimedFit) -> ClaimLostError:
        """Renew the claim until it is lost, then return the error that stops the fit."""
        view, model_id, claim_seconds = self._view, fit.job.card.id, self._settings.claim_seconds
        renew_claim = partial(view.store.fits.renew_claim, model_id, fit.claim)
        get_digests = view.store.models.get_digests
        while True:
            await asyncio.sleep(min(MAX_HEARTBEAT_SECONDS, claim_seconds / 3))
            with suppress(StoreError):
                is_claimed = await view.run_store_call(renew_claim, fit.progress, claim_seconds)
                # The claim also ends when the worker stores the model, just before it returns.
                if not is_claimed and not await view.run_store_call(get_digests, [model_id]):
                    return ClaimLostError.from_model_id(model_id)

    async def _handle_failure(self, fit: ClaimedFit, error: BaseException) -> None:
        model_id, fits = fit.job.card.id, self._view.store.fits
        if isinstance(error, ClaimLostError | asyncio.CancelledError):
            self._counts["fits", "stopped"] += 1
            log.info("fit_stopped", model_id=model_id)
        else:
            self._counts["fits", "failed"] += 1
            log.warning("fit_failed", model_id=model_id, trace=format_traceback(error))
        rejected = isinstance(error, InputError | StoreError) and not isinstance(error, LimitError)
        with suppress(StoreError):  # the claim then expires, which also reads as a failure
            if fit.job.wait and rejected:
                await self._view.run_store_call(fits.release_claim, model_id, fit.claim)
            else:
                failure = {"detail": _describe_failure(error)}
                await self._view.run_store_call(fits.record_failure, model_id, fit.claim, failure)


def _merge_cards(request_card: ModelCard, entry: ModelEntry) -> ModelCard:
    """Return the stored card with the ignored columns and table warnings of this request."""
    card = build_card(entry)
    fit_warnings = [warning for warning in card.warnings if warning.code in FIT_WARNINGS]
    warnings = list(dict.fromkeys(request_card.warnings + fit_warnings))
    return card.model_copy(update={"ignored": request_card.ignored, "warnings": warnings})


def _prepare_job(settings: Settings, upload: Upload) -> SerializedFitJob:
    store, limits = get_worker_store(settings.store), settings.limits
    request, records = upload.read(FitRequest, limits.training)
    upload.content = b""  # reduces peak memory
    version = request.dataset_version
    file_name = PureWindowsPath(upload.file_name or "").name  # splits at both separators
    job = prepare_fit(
        records,
        request.rules,
        limits,
        name=request.name or file_name[:MAX_NAME_LENGTH] or None,
        method=request.method,
        options=request.options,
        like=None if request.like is None else find_model(store, request.like, "like"),
        stored_dataset=None if version is None else _load_dataset(store, version),
        remove=request.remove,
    )
    del records
    dataset = job.dataset.to_bytes()
    store.models.attach_dataset(job.card.dataset_version, dataset)
    return SerializedFitJob(job.card, dataset, request.wait)


def _fit_and_store_model(
    settings: Settings, job: SerializedFitJob, claim: str, progress: ProgressCallback
) -> tuple[ModelEntry, bool, float]:
    """Return the model's entry, whether it was created, and the elapsed seconds."""
    start_time, dataset = monotonic(), bytes(job.dataset)
    model = FitJob(job.card, Dataset.from_bytes(dataset)).run(progress)
    card, data = model.card, model.replace_name(None).to_file().to_bytes()
    entry, created = get_worker_store(settings.store).models.add_model(
        card.id, card.to_dict(), data, card.dataset_version, dataset, claim
    )
    return entry, created, monotonic() - start_time


def _load_dataset(store: Store, version: str) -> Dataset:
    with suppress(NotFoundError):
        if DATASET_VERSION_PATTERN.fullmatch(version):
            return Dataset.from_bytes(load_dataset(store, version, "dataset_version"))
    raise NotFoundError(
        f"Dataset version {version[:80]!r} does not exist.", parameter="dataset_version"
    )


def _describe_failure(error: BaseException) -> str:
    if isinstance(error, GapfieldError):
        return error.detail
    if isinstance(error, asyncio.CancelledError):
        return "The service shut down during the fit. Send the fit again."
    return "The fit failed with an internal error. The service's log has the traceback."
