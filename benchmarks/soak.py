"""A soak test with more models than the cache holds, followed by an overload test.

Starts its own Redis and service. Fails if a request fails, if memory grows, or if overload
produces a status other than 202 or 503.
"""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx
import typer

from tests.api_helpers import (
    fit_fast_model,
    get_metric,
    make_patients,
    move_alias,
    post_fit,
    post_queries,
)
from tests.redis_servers import RedisServer
from tests.servers import Server

MODEL_COUNT = 60
ROW_COUNT = 2_000
CACHE_SIZE = "4MiB"
CLIENT_COUNT = 4
PERIOD_COUNT = 10
MAX_MEMORY_GROWTH = 1.05
BURST_SIZE = 100


class Workload:
    """A weighted random mix of requests."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.client = server.client
        self.seeds = itertools.count()
        self.model_ids = [
            fit_fast_model(self.client, make_patients(next(self.seeds), ROW_COUNT))
            for _ in range(MODEL_COUNT)
        ]
        self.batch = {"records": make_patients(0, 3_000)}
        self.outcomes: list[tuple[str, int]] = []
        self.weights = {
            self.predict_by_id: 70,
            self.predict_by_alias: 20,
            self.predict_batch: 2,
            self.explain_record: 3,
            self.list_models: 2,
            self.export_model: 1,
            self.move_alias: 1,
            self.fit_and_delete: 1,
        }
        self.move_alias().raise_for_status()

    def send_requests(self, deadline: float, rate: float) -> None:
        next_request_time = time.monotonic()
        while time.monotonic() < deadline:
            [send_request] = random.choices([*self.weights], [*self.weights.values()])
            self.outcomes.append((send_request.__name__, send_request().status_code))
            next_request_time += 1 / rate
            time.sleep(max(0.0, next_request_time - time.monotonic()))

    def predict_by_id(self) -> httpx.Response:
        return post_queries(self.client, random.choice(self.model_ids))

    def predict_by_alias(self) -> httpx.Response:
        return post_queries(self.client, "live")

    def predict_batch(self) -> httpx.Response:
        return self.client.post(f"{self._choose_model_path()}/predict", json=self.batch)

    def explain_record(self) -> httpx.Response:
        body = {"records": [{"age": random.uniform(20, 80)}]}
        return self.client.post(f"{self._choose_model_path()}/explain", json=body)

    def list_models(self) -> httpx.Response:
        return self.client.get("/models")

    def export_model(self) -> httpx.Response:
        return self.client.get(f"{self._choose_model_path()}/export")

    def move_alias(self) -> httpx.Response:
        return move_alias(self.client, "live", random.choice(self.model_ids))

    def fit_and_delete(self) -> httpx.Response:
        model_id = fit_fast_model(self.client, make_patients(next(self.seeds), ROW_COUNT))
        post_queries(self.client, model_id).raise_for_status()
        return self.client.delete(f"/models/{model_id}")

    def queue_fit(self) -> httpx.Response:
        records = make_patients(next(self.seeds), ROW_COUNT)
        return post_fit(self.client, records, method="efc", wait=False)

    def _choose_model_path(self) -> str:
        return f"/models/{random.choice(self.model_ids)}"


def run_soak_test(workload: Workload, seconds: float, rate: float) -> dict[str, bool]:
    server, memory_mib = workload.server, []
    print("period  PSS MiB  requests  in cache  evictions")
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        deadline = time.monotonic() + seconds
        futures = [
            pool.submit(workload.send_requests, deadline, rate / CLIENT_COUNT)
            for _ in range(CLIENT_COUNT)
        ]
        for period in range(1, PERIOD_COUNT + 1):
            time.sleep(seconds / PERIOD_COUNT)
            memory_mib.append(server.measure_memory() / 2**20)
            cached_count = get_metric(server.client, "cache_models")
            eviction_count = get_metric(server.client, "cache_evictions_total")
            print(
                f"{period:6} {memory_mib[-1]:8.0f} {len(workload.outcomes):9} "
                f"{cached_count:9.0f} {eviction_count:10.0f}",
                flush=True,
            )
        for future in futures:
            future.result()
    print(dict(Counter(workload.outcomes)))
    return {
        "every request succeeded": all(status < 300 for _, status in workload.outcomes),
        "the cache evicted models": get_metric(server.client, "cache_evictions_total")
        > MODEL_COUNT,
        "memory did not grow": median(memory_mib[-3:])
        <= MAX_MEMORY_GROWTH * median(memory_mib[1:4]),
    }


def run_overload_test(workload: Workload) -> dict[str, bool]:
    with ThreadPoolExecutor(BURST_SIZE) as pool:
        statuses = Counter(pool.map(lambda _: workload.queue_fit().status_code, range(BURST_SIZE)))
    print(f"{BURST_SIZE} concurrent fits: {dict(statuses)}")
    return {
        "overload returned 503": statuses.keys() == {202, 503},
        "predictions succeeded during overload": workload.predict_by_alias().is_success,
    }


def main(minutes: float = 10, requests_per_second: float = 30) -> None:
    with (
        TemporaryDirectory() as directory,
        RedisServer(Path(directory)) as redis,
        Server(redis.url, cache_bytes=CACHE_SIZE) as server,
    ):
        workload = Workload(server)
        checks = run_soak_test(workload, 60 * minutes, requests_per_second) | run_overload_test(
            workload
        )
    for description, has_passed in checks.items():
        print(f"{'yes' if has_passed else 'NO ':4}{description}")
    raise typer.Exit(not all(checks.values()))


if __name__ == "__main__":
    typer.run(main)
