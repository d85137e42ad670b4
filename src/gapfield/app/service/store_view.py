"""One process's cached view of the store, and the lease that bounds its staleness."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cache
from time import monotonic
from typing import NamedTuple, TypeVar

import structlog

from gapfield.app.errors import (
    ConflictError,
    NotFoundError,
    StoreError,
    StoreReplacedError,
    StoreUnavailableError,
    UnreadableModelError,
)
from gapfield.app.service.model_cache import CachedModel, ModelCache, measure_model_size
from gapfield.app.service.statistics import Statistics
from gapfield.app.service.workers import interrupt_on_error
from gapfield.app.settings import Settings
from gapfield.app.store import ModelEntry, Store, open_store
from gapfield.core.errors import DamagedModelError, GapfieldError
from gapfield.core.model.card import ModelCard
from gapfield.core.model.fitted_model import Model, build_missing_rows_error
from gapfield.core.model.model_file import ModelFile

T = TypeVar("T")
DATASET_VERSION_PATTERN = re.compile(r"[0-9a-f]{20}")
MODEL_ID_PATTERN = re.compile(rf"{DATASET_VERSION_PATTERN.pattern}-[0-9a-f]{{12}}")
ALIAS_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
STORE_THREAD_COUNT = 16
RENEWALS_PER_LEASE = 3
RENEWAL_TIMEOUT_SECONDS = 0.5
log = structlog.get_logger()


def is_model_id(reference: str) -> bool:
    return bool(MODEL_ID_PATTERN.fullmatch(reference))


def is_alias(reference: str) -> bool:
    is_reserved = is_model_id(reference) or reference == "import"
    return bool(ALIAS_PATTERN.fullmatch(reference)) and not is_reserved


@cache
def get_worker_store(url: str) -> Store:
    """Return this worker process's own connection to the store."""
    return open_store(url, create=False)


def load_model(store: Store, model_id: str) -> tuple[Model, str]:
    """Return a stored model and the digest of its bytes."""
    try:
        data, digest = store.models.read_model(model_id)
        file = ModelFile.from_bytes(data, f"The stored model '{model_id}'")
        if file.version == 1:
            file = replace(file, dataset=store.models.read_dataset(model_id.partition("-")[0]))
        return Model.from_file(file), digest
    except DamagedModelError as error:
        raise UnreadableModelError(error.detail) from None


def load_dataset(store: Store, version: str, parameter: str) -> bytes:
    """Return a stored dataset, or raise an error if its models were imported without it."""
    if data := store.models.read_dataset(version):
        return data
    raise build_missing_rows_error(version, parameter)


def build_card(entry: ModelEntry) -> ModelCard:
    status_fields = {
        "status": entry.status,
        "progress": entry.progress if entry.status == "fitting" else None,
        "reason": entry.failure and entry.failure["detail"],
    }
    return ModelCard.model_validate(entry.card | status_fields)


class Lease:
    """The period during which a process may serve cached state without polling the store.

    A process renews its lease by reading the store's revision. Every alias update, rename and
    deletion waits for one lease duration, after which no connected process has the old state.
    """

    def __init__(self, duration: float) -> None:
        self.expiry_time = 0.0
        self.is_stale = False
        """Whether renewal failed or is overdue. Requests then use the cache without waiting."""
        self.error: StoreError | None = None
        """The error of the latest renewal, if it failed."""
        self._duration = duration
        self._renewal_attempted = asyncio.Event()

    @property
    def is_store_replaced(self) -> bool:
        return isinstance(self.error, StoreReplacedError)

    async def run_renewal_loop(self, refresh_state: Callable[[], Awaitable[None]]) -> None:
        """Renew the lease until cancelled. `refresh_state` synchronizes the cached state."""
        while True:
            start_time = monotonic()
            try:
                await refresh_state()
            except StoreError as error:
                if isinstance(error, StoreReplacedError):
                    if not self.is_store_replaced:
                        log.error("store_replaced", detail=error.detail)
                elif not self.error:
                    log.warning("store_away", detail=error.detail)
                self.error, self.is_stale = error, True
            else:
                if self.error:
                    log.info("store_back")
                self.error, self.expiry_time = None, start_time + self._duration
                self.is_stale = self.is_stale and monotonic() > self.expiry_time
            self._renewal_attempted.set()
            self._renewal_attempted.clear()
            await asyncio.sleep(start_time + self._duration / RENEWALS_PER_LEASE - monotonic())

    async def wait_for_renewal(self) -> None:
        """Wait until the lease covers the time of this call, or is stale."""
        now = monotonic()
        if now < self.expiry_time or self.is_stale:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(RENEWAL_TIMEOUT_SECONDS):
                while self.expiry_time <= now and not self.is_stale:
                    await self._renewal_attempted.wait()
        self.is_stale = self.is_stale or self.expiry_time <= now

    async def wait_for_error(self) -> StoreError:
        """Wait until a renewal fails, and return an error that describes the failure."""
        while not self.error:
            await self._renewal_attempted.wait()
        return StoreUnavailableError(self.error.detail)

    async def wait_for_expiry(self) -> None:
        """Wait until every lease granted before this call has expired."""
        deadline = monotonic() + self._duration
        while (remaining_seconds := deadline - monotonic()) > 0:  # timers may fire slightly early
            await asyncio.sleep(remaining_seconds)


class _StoreState(NamedTuple):
    revision: str
    aliases: dict[str, str]
    digests: dict[str, str]
    names: dict[str, str]


class StoreView:
    """A `reference` argument is a model id or an alias."""

    def __init__(self, store: Store, settings: Settings, statistics: Statistics) -> None:
        self.store = store
        self.lease = Lease(settings.lease_seconds)
        self.cache = ModelCache(settings.cache_bytes)
        self.aliases: dict[str, str] = {}
        self.aliases_refreshed = asyncio.Event()
        self.kernels_compiled = asyncio.Event()
        """Model loading waits for this, or a model's first use would compile on the event loop."""
        self._counts = statistics.counts
        self._revision: str | None = None
        self._names: dict[str, str] = {}
        self._load_tasks: dict[str, asyncio.Task[Model]] = {}
        self._store_executor = ThreadPoolExecutor(STORE_THREAD_COUNT, thread_name_prefix="store")
        self._lease_executor = ThreadPoolExecutor(1, thread_name_prefix="lease")

    def get_cached_model(self, reference: str) -> Model | None:
        """Return the model if it is cached and the lease is valid."""
        if monotonic() < self.lease.expiry_time and (
            model := self.cache.get(self.aliases.get(reference, reference))
        ):
            self._counts["cache_hits",] += 1
            return model
        return None

    def get_cached_card(self, model_id: str) -> ModelCard | None:
        """Return the card of a cached model, with its current name."""
        model = self.cache.get(model_id)
        return model.card.model_copy(update={"name": self._names.get(model_id)}) if model else None

    async def get_model(self, reference: str, version: str | None = None) -> Model:
        """Return the model, loading it if necessary. Its id must equal `version`, if set."""
        model_id = await self.resolve_reference(reference)
        if version not in (None, model_id):
            raise NotFoundError(f"The only version of '{reference}' is '{model_id}'.")
        model = self.cache.get(model_id)
        self._counts["cache_hits" if model else "cache_misses",] += 1
        return model or await self._join_or_start_load(model_id)

    async def resolve_reference(self, reference: str) -> str:
        """Return the model id of `reference`, without checking that the model exists."""
        await self.lease.wait_for_renewal()
        if is_model_id(reference):
            return reference
        if reference in self.aliases:
            return self.aliases[reference]
        if is_alias(reference) and self.lease.is_stale:
            self._raise_if_unavailable()
            raise StoreUnavailableError(f"Timed out looking up alias '{reference}' in the store.")
        raise NotFoundError(f"Model or alias {reference[:80]!r} does not exist.")

    async def run_store_call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a store method in a thread. Fail fast if the latest lease renewal failed."""

        def call_if_available() -> T:
            self._raise_if_unavailable()
            return function(*arguments)

        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._store_executor, call_if_available)

    async def verify_store(self) -> None:
        """Raise `StoreError` if the store is unavailable or was replaced.

        A worker's connection may never have observed the previous identity, so a worker's writes
        are acknowledged only after this check.
        """
        await self.run_store_call(self.store.read_revision)

    @asynccontextmanager
    async def require_store(self) -> AsyncIterator[None]:
        """Verify the store around a worker task, and cancel the task if the store fails."""
        await self.verify_store()
        async with self.verify_store_on_exit(), interrupt_on_error(self.lease.wait_for_error):
            yield

    @asynccontextmanager
    async def verify_store_on_exit(self) -> AsyncIterator[None]:
        """Verify the store after a worker task succeeds, or fails as on an emptied store."""
        try:
            yield
        except (ConflictError, NotFoundError, DamagedModelError, UnreadableModelError):
            await self.verify_store()
            raise
        await self.verify_store()

    async def poll_store(self) -> None:
        """Keep this view synchronized with the store until cancelled."""
        await self.lease.run_renewal_loop(self._refresh_state)

    async def load_aliased_models(self) -> bool:
        """Load every aliased model; return false if the store could not be read."""
        for model_id in set(self.aliases.values()).difference(self.cache.model_ids):
            try:
                await self._join_or_start_load(model_id)
            except StoreError:
                return False
            except GapfieldError as error:
                log.error("model_not_loaded", model_id=model_id, detail=error.detail)
        return True

    def _raise_if_unavailable(self) -> None:
        if error := self.lease.error:
            raise StoreUnavailableError(error.detail)

    async def _refresh_state(self) -> None:
        state = await asyncio.get_running_loop().run_in_executor(
            self._lease_executor, self._read_state_if_changed, self.cache.model_ids
        )
        if state:
            self._revision, self.aliases, self._names = state.revision, state.aliases, state.names
            self.cache.remove_stale_entries(state.digests)
            self.cache.enforce_capacity(self.aliases.values())
            self.aliases_refreshed.set()

    def _read_state_if_changed(self, model_ids: list[str]) -> _StoreState | None:
        revision = self.store.read_revision()
        if revision == self._revision:
            return None
        aliases = {alias.name: alias.model_id for alias in self.store.aliases.list_aliases()}
        models = self.store.models
        return _StoreState(
            revision, aliases, models.get_digests(model_ids), models.get_names(model_ids)
        )

    def _read_model(self, model_id: str) -> CachedModel:
        model, digest = load_model(self.store, model_id)
        return CachedModel(model, digest, measure_model_size(model))

    async def _join_or_start_load(self, model_id: str) -> Model:
        if model_id not in self._load_tasks:
            self._load_tasks[model_id] = asyncio.create_task(self._load_into_cache(model_id))
        return await asyncio.shield(self._load_tasks[model_id])

    async def _load_into_cache(self, model_id: str) -> Model:
        models = self.store.models
        try:
            await self.kernels_compiled.wait()
            revision = self._revision
            entry = await self.run_store_call(self._read_model, model_id)
            names = await self.run_store_call(models.get_names, [model_id])
            while revision != self._revision:  # the model may have been deleted or renamed
                revision = self._revision
                digests = await self.run_store_call(models.get_digests, [model_id])
                if digests.get(model_id) != entry.digest:
                    entry = await self.run_store_call(self._read_model, model_id)
                names = await self.run_store_call(models.get_names, [model_id])
            self._names.pop(model_id, None)
            self._names |= names
            self.cache.put(model_id, entry, self.aliases.values())
            return entry.model
        finally:
            del self._load_tasks[model_id]
