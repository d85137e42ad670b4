"""The composition root and background tasks of one server process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import structlog

from gapfield.app.errors import StoreError
from gapfield.app.service.fit import FitService
from gapfield.app.service.model_management import AliasService, ModelService
from gapfield.app.service.predict import QueryService
from gapfield.app.service.statistics import SeriesKey, Statistics
from gapfield.app.service.store_view import StoreView
from gapfield.app.service.warm_up import warm_up_from_cache
from gapfield.app.service.workers import Capacity, WorkerFactory, WorkerPool
from gapfield.app.settings import Settings
from gapfield.app.store import open_store

SWEEP_INTERVAL_SECONDS = 30.0
RETRY_SECONDS = 0.2
SECONDS_PER_DAY = 86_400
log = structlog.get_logger()


class Service:
    """`warm_up` loads every kernel. The constructor forks, so call it before starting threads."""

    def __init__(self, settings: Settings, warm_up: Callable[[], None]) -> None:
        store = open_store(settings.store)  # imports the driver before the fork, without connecting
        # With all kernels cached this takes under a second, and the workers share the result.
        self._is_warm = warm_up_from_cache(warm_up)
        self._warm_up = warm_up
        self._factory = WorkerFactory(None if self._is_warm else warm_up)
        self._pools: list[WorkerPool] = []
        self.settings = settings
        self.is_ready = False
        """Whether the kernels are compiled and the aliased models are loaded."""
        self.statistics = statistics = Statistics()
        self.view = view = StoreView(store, settings, statistics)
        self.general_pool = self.add_pool()
        """The pool for imports, exports and previews."""
        self.queries = QueryService(view, self.add_pool(), self.add_pool(), statistics, settings)
        reader_pool = self.add_pool("fit_seconds")
        self.fits = FitService(view, reader_pool, self._factory, statistics, settings)
        self.models = ModelService(view, self.general_pool, settings)
        self.aliases = AliasService(view, self.models)

    def add_pool(self, timeout_setting: str = "request_seconds") -> WorkerPool:
        """Create a worker pool whose timeout is the setting named `timeout_setting`."""
        settings = self.settings
        capacity = Capacity(
            settings.max_waiting_requests,
            "large requests of one type",
            "GAPFIELD_MAX_WAITING_REQUESTS",
        )
        timeout = getattr(settings, timeout_setting)
        variable = f"GAPFIELD_{timeout_setting.upper()}"
        pool = WorkerPool(
            self._factory, settings.spare_processes, capacity, timeout, variable, timeout
        )
        self._pools.append(pool)
        return pool

    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Run the background tasks during the block. An exception in one cancels the block."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self.view.poll_store()),
                    group.create_task(self._prepare_kernels()),
                    group.create_task(self._preload_aliased_models()),
                    group.create_task(self._sweep_store()),
                ]
                yield
                await self.fits.drain_queue(self.settings.shutdown_seconds)
                for task in tasks:
                    task.cancel()
        finally:
            self.view.store.close()

    def get_metric_values(self) -> dict[SeriesKey, float]:
        view = self.view
        return self.statistics.counts | {
            ("cache_evictions",): view.cache.eviction_count,
            ("cache_bytes",): view.cache.size,
            ("cache_models",): len(view.cache.model_ids),
            ("queued_fits",): self.fits.queue.used,
            ("waiting_requests",): sum(pool.capacity.used for pool in self._pools),
            ("stale_workers",): int(view.lease.is_stale),
            ("store_replaced",): int(view.lease.is_store_replaced),
        }

    async def _prepare_kernels(self) -> None:
        await self._factory.wait_until_warm(self._warm_up)
        if not self._is_warm:
            await asyncio.to_thread(self._warm_up)
        self._factory.started.set()
        self.view.kernels_compiled.set()

    async def _preload_aliased_models(self) -> None:
        view = self.view
        await view.kernels_compiled.wait()
        while await view.aliases_refreshed.wait():
            view.aliases_refreshed.clear()
            while not await view.load_aliased_models():
                await asyncio.sleep(RETRY_SECONDS)
            if not self.is_ready:
                self.is_ready = True
                log.info("ready", store=view.store.name)

    async def _sweep_store(self) -> None:
        """Periodically expire idle models and collect garbage."""
        view, expire_days = self.view, self.settings.expire_days
        max_idle_seconds = expire_days * SECONDS_PER_DAY if expire_days else None
        interval = min(SWEEP_INTERVAL_SECONDS, max_idle_seconds or SWEEP_INTERVAL_SECONDS)
        expire_models = view.store.models.expire_models
        while True:
            await asyncio.sleep(interval)
            with suppress(StoreError):  # the lease logs store outages
                if max_idle_seconds:
                    for model_id in await view.run_store_call(expire_models, max_idle_seconds):
                        log.info("model_expired", model_id=model_id)
                await view.run_store_call(view.store.collect_garbage)
