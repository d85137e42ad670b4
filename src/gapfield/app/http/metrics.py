"""Prometheus metrics. Each process keeps plain counters, and a scrape sums their snapshots.

prometheus-client's multiprocess mode would add 8 microseconds per request, a fifth of a
one-record prediction, and it cannot remove the series of a deleted alias.
"""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, product

import orjson
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from gapfield.app.http.supervisor import Snapshot, SnapshotExchange
from gapfield.app.service.service import Service
from gapfield.app.service.statistics import AliasStatistics, SeriesKey

LATENCY_BUCKETS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0)
LATENCY_VALUE_COUNT = len(LATENCY_BUCKETS) + 2
"""A count for each bucket, a count for +Inf, and the sum of the durations."""
PUBLISH_INTERVAL_SECONDS = 0.5
MAX_IN_PROCESS_BYTES = 32 << 10
"""Larger snapshots are rendered by a worker, because rendering holds the GIL."""

FEATURE_LABELS = ("alias", "feature")
COUNTERS = {
    "requests": ("Completed requests.", ("operation", "status")),
    "records": ("Records predicted or explained.", ()),
    "alias_records": ("Records sent through an alias.", ("alias",)),
    "missing_values": ("Missing values.", FEATURE_LABELS),
    "unseen_values": ("Categories absent from the training data.", FEATURE_LABELS),
    "out_of_range_values": ("Numbers far outside the training range.", FEATURE_LABELS),
    "cache_hits": ("Requests whose model was in memory.", ()),
    "cache_misses": ("Requests whose model was not in memory.", ()),
    "cache_evictions": ("Models evicted from the cache.", ()),
    "fits": ("Fits by outcome: ready, existing, stopped or failed.", ("outcome",)),
    "fit_seconds": ("Total duration of successful fits.", ()),
}
GAUGES = {
    "cache_bytes": ("Size of the models in memory.", ()),
    "cache_models": ("Models in memory.", ()),
    "queued_fits": ("Fits that are running or queued.", ()),
    "waiting_requests": ("Large requests that are running or queued.", ()),
    "bytes_in_flight": ("Size of the bodies being received, processed or sent.", ()),
    "stale_workers": ("Server processes that cannot reach the store.", ()),
    "store_replaced": ("Server processes whose store was emptied, replaced or rolled back.", ()),
    "feature_drift": ("Drift of recent records from the training data, 0 to 1.", FEATURE_LABELS),
}


class Metrics:
    """`exchange` is `None` if the replica has one server process."""

    def __init__(
        self,
        service: Service,
        count_bytes_in_flight: Callable[[], int],
        exchange: SnapshotExchange | None,
    ) -> None:
        self._service = service
        self._count_bytes_in_flight = count_bytes_in_flight
        self._exchange = exchange
        self._worker_pool = service.add_pool()
        self._publish_lock = asyncio.Lock()
        self._latencies: defaultdict[tuple[str, int], list[float]] = defaultdict(
            lambda: [0.0] * LATENCY_VALUE_COUNT
        )
        # Start the failure series at 0: Prometheus reports no increase for one that starts at 1.
        for key in [*product(("predict", "fit_model"), (500, 503)), ("fit_model", 507)]:
            self._latencies[key]
        self._process_registry = CollectorRegistry()
        if exchange is None:
            ProcessCollector(registry=self._process_registry)

    def observe_request(self, operation: str, status: int, seconds: float) -> None:
        histogram = self._latencies[operation, status]
        histogram[bisect_left(LATENCY_BUCKETS, seconds)] += 1
        histogram[-1] += seconds

    async def render_text(self) -> bytes:
        snapshots = await self._publish_snapshot(is_scrape=True)
        collector = SnapshotCollector(snapshots)
        if sum(len(snapshot.data) for snapshot in snapshots) > MAX_IN_PROCESS_BYTES:
            text = await self._worker_pool.run_task(generate_latest, collector)
        else:
            text = await asyncio.to_thread(generate_latest, collector)
        return generate_latest(self._process_registry) + text

    async def publish_periodically(self) -> None:
        while True:
            await asyncio.sleep(PUBLISH_INTERVAL_SECONDS)
            self._service.statistics.flush_pending(self._service.view.aliases)
            if self._exchange:
                await self._publish_snapshot(is_scrape=False)

    async def _take_snapshot(self) -> bytes:
        service = self._service
        alias_statistics = service.statistics.flush_pending(service.view.aliases)
        values = defaultdict(float, service.get_metric_values())
        values["bytes_in_flight",] = self._count_bytes_in_flight()
        for (operation, status), histogram in self._latencies.items():
            values["requests", operation, str(status)] = sum(histogram[:-1])
            for index, value in enumerate(histogram):
                values["latency", operation, str(index)] += value
        aliases = service.view.aliases
        return await asyncio.to_thread(_encode_snapshot, values, alias_statistics, aliases)

    async def _publish_snapshot(self, is_scrape: bool) -> list[Snapshot]:
        """Publish in order, so that counters are monotonic whichever process is scraped."""
        async with self._publish_lock:
            data = await self._take_snapshot()
            if self._exchange:
                return await asyncio.to_thread(self._exchange.publish_snapshot, data, is_scrape)
        return [Snapshot(data, is_alive=True)]


class SnapshotCollector(Collector):
    """Sums the snapshots. A process that has exited contributes only its counters."""

    def __init__(self, snapshots: list[Snapshot]) -> None:
        self._snapshots = snapshots

    def collect(self) -> Iterator[Metric]:
        totals: defaultdict[str, dict[SeriesKey, float]] = defaultdict(dict)
        for snapshot in self._snapshots:
            for name, labels, value in _decode_snapshot(snapshot.data):
                if snapshot.is_alive or name not in GAUGES:
                    total, is_drift = totals[name].get(labels, 0), name == "feature_drift"
                    totals[name][labels] = max(total, value) if is_drift else total + value
        for family_type, metrics in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, (description, label_names) in metrics.items():
                family = family_type(f"gapfield_{name}", description, labels=label_names)
                for labels, value in (totals[name] or ({} if label_names else {(): 0})).items():
                    family.add_metric(labels, value)
                yield family
        yield _build_latency_histogram(totals["latency"])


def _encode_snapshot(
    values: dict[SeriesKey, float], alias_statistics: list[AliasStatistics], aliases: dict[str, str]
) -> bytes:
    feature_series = [
        tuple(series)
        for statistics in alias_statistics
        for series in statistics.iter_series(current_model_id=aliases.get(statistics.alias))
    ]
    return orjson.dumps([[*values.items()], feature_series], option=orjson.OPT_SERIALIZE_NUMPY)


def _decode_snapshot(data: bytes) -> Iterator[tuple[str, SeriesKey, float]]:
    values, feature_series = orjson.loads(data)
    for (name, *labels), value in values:
        yield name, tuple(labels), value
    for name, alias, features, feature_values in feature_series:
        for feature, value in zip(features, feature_values, strict=True):
            yield name, (alias, feature), value


def _build_latency_histogram(values: dict[SeriesKey, float]) -> Metric:
    description = "Time from a request's headers to the end of its response."
    family = HistogramMetricFamily("gapfield_request_seconds", description, labels=["operation"])
    for operation in dict.fromkeys(labels[0] for labels in values):
        *counts, seconds = (values[operation, str(index)] for index in range(LATENCY_VALUE_COUNT))
        buckets = zip([*map(str, LATENCY_BUCKETS), "+Inf"], accumulate(counts), strict=True)
        family.add_metric([operation], [*buckets], seconds)
    return family
