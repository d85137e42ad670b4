"""Compares gapfield's default method with CatBoost and LightGBM behind FastAPI.

The servers run on one core and the client on another. A rate is the maximum of interleaved rounds.
"""

import io
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import numpy as np
import orjson
import pandas as pd
from catboost import CatBoostClassifier

from benchmarks.http import servers
from benchmarks.http.servers import Endpoint, get_cpu_seconds
from benchmarks.http.wrk import run_wrk
from benchmarks.peers import MASKED_LEVELS, train_lightgbm
from benchmarks.report import print_header, print_row
from gapfield.core.samples import FeatureSpace, Samples
from tests.redis_servers import wait_until
from tests.servers import Server, measure_process_memory

CSV_TABLES = ["segment", "sonar", "soybean", "adult", "letter"]
PARQUET_TABLES = ["credit", "loan-grade", "support", "crash", "diamonds"]
TABLES = CSV_TABLES + PARQUET_TABLES
MIB = 2**20
MISSING_SHARE = 0.3
BATCH_SIZE = 2_000
CONNECTION_COUNT = 16
ROUND_COUNT = 3
ROUND_SECONDS = 1
CATBOOST_TREE_COUNT = 300
MAX_CATBOOST_ROWS = 5_000
"""Its trees have a fixed size, so more rows would only lengthen the run."""
TRAINING_BUDGET_SECONDS = 3


class Workload:
    """A training table, and queries sampled from its rows, in each server's request format."""

    def __init__(self, directory: Path, name: str) -> None:
        if (path := directory / "real" / f"{name}.parquet").exists():
            training_frame = pd.read_parquet(path).query("part == 'train'").drop(columns="part")
            self.csv = training_frame.to_csv(index=False).encode()
        else:
            self.csv = (directory / f"{name}.csv").read_bytes()
        frame = pd.read_csv(io.BytesIO(self.csv), keep_default_na=False, na_values="")
        self.query_string = "target=class" + "&group=subject_id" * ("subject_id" in frame)
        labels, classes = pd.factorize(frame["class"].astype(str), sort=True)
        frame = frame.drop(columns=["class", "subject_id"], errors="ignore")
        self.features, self.classes, self.codes = [*frame], [*classes], {}
        values = np.empty(frame.shape)
        for index, (_, cells) in enumerate(frame.items()):
            if cells.dtype.kind not in "iuf":
                codes, categories = pd.factorize(cells, sort=True)
                self.codes[index] = {
                    category: code for code, category in enumerate(categories.tolist())
                }
                cells = np.where(codes < 0, np.nan, codes)
            values[:, index] = cells
        category_counts = [len(self.codes.get(index, ())) for index in range(frame.shape[1])]
        space = FeatureSpace(np.array(category_counts, np.int32), len(classes))
        self.samples = Samples(values, labels.astype(np.int32), space)

        rng = np.random.default_rng(0)
        row_indices, uniform_draws = (
            rng.integers(len(frame), size=BATCH_SIZE),
            rng.random((BATCH_SIZE, len(category_counts))),
        )
        self.queries = np.where(uniform_draws < MISSING_SHARE, np.nan, values[row_indices])
        cells = frame.iloc[row_indices].convert_dtypes().astype(object)
        self.records = cells.where(~np.isnan(self.queries), None).to_dict("records")
        self.title = f"{name} ({len(self.features)}, {len(classes)})"

    def build_bodies(self, size: int) -> list[bytes]:
        starts = range(0, BATCH_SIZE, size)
        return [orjson.dumps({"records": self.records[start : start + size]}) for start in starts]

    def build_tensor_bodies(self) -> list[bytes]:
        tensor = {"name": "x", "datatype": "FP64", "shape": [1, len(self.features)]}
        outputs = {"outputs": [{"name": "predict_proba"}]}
        requests = ({"inputs": [tensor | {"data": query}]} for query in self.queries.tolist())
        return [orjson.dumps(request | outputs) for request in requests]


def train_catboost(samples: Samples) -> CatBoostClassifier:
    indices = np.random.default_rng(0).permutation(len(samples.labels))[:MAX_CATBOOST_ROWS]
    model = CatBoostClassifier(
        CATBOOST_TREE_COUNT, thread_count=1, verbose=0, allow_writing_files=False
    )
    return model.fit(samples.values[indices], samples.labels[indices])


def measure_idle_memory(server: Server) -> float:
    """Return the server's memory in MiB, after its idle workers have exited."""
    wait_until(lambda: not server.list_worker_pids())
    return server.measure_memory() / MIB


def measure_max_rates(measurements: list[Callable[[], float]]) -> list[float]:
    """Return the maximum of each measurement."""
    return np.max(
        [[measure() for measure in measurements] for _ in range(ROUND_COUNT)], axis=0
    ).tolist()


def format_speedup(gapfield_rate: float, catboost_rate: float, lightgbm_rate: float) -> str:
    ratio = gapfield_rate / max(catboost_rate, lightgbm_rate)
    return f"**{ratio:.1f}x** ({gapfield_rate:,.0f} / {catboost_rate:,.0f} / {lightgbm_rate:,.0f})"


@dataclass
class Comparison:
    """`by_cpu_time` measures the servers' CPU time, which is insensitive to other load."""

    by_cpu_time: bool
    with_mlserver: bool

    def measure_workload(self, workload: Workload) -> list[str]:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(TemporaryDirectory()))
            server = stack.enter_context(servers.create_minimal_server(directory))
            gapfield_endpoint, fit_seconds = self.time_fit(server, workload)
            lightgbm, training_seconds = self.time_lightgbm_fit(workload)
            columns = workload.features, workload.codes, workload.classes
            endpoints = [gapfield_endpoint] + [
                stack.enter_context(servers.run_baseline(directory, model, *columns))
                for model in (train_catboost(workload.samples), lightgbm)
            ]
            batch_bodies, single_bodies = (
                workload.build_bodies(BATCH_SIZE),
                workload.build_bodies(1),
            )
            batch_rates = measure_max_rates(
                [partial(self.measure_rate, endpoint, batch_bodies, 1) for endpoint in endpoints]
            )
            single_rates = measure_max_rates(
                [
                    partial(self.measure_rate, endpoint, single_bodies, CONNECTION_COUNT)
                    for endpoint in endpoints
                ]
            )
            memory_mib = [
                measure_idle_memory(server),
                *(measure_process_memory(endpoint.pid) / MIB for endpoint in endpoints[1:]),
            ]
            cells = [
                format_speedup(*single_rates),
                format_speedup(*(BATCH_SIZE * rate for rate in batch_rates)),
                f"**{training_seconds / fit_seconds:.1f}x** "
                f"({fit_seconds:.2f} / {training_seconds:.2f})",
                " / ".join(f"{size:.0f}" for size in memory_mib),
            ]
            if self.with_mlserver:
                mlserver = stack.enter_context(servers.run_mlserver(directory, workload.samples))
                (rate,) = measure_max_rates(
                    [
                        partial(
                            self.measure_rate,
                            mlserver,
                            workload.build_tensor_bodies(),
                            CONNECTION_COUNT,
                        )
                    ]
                )
                cells.append(f"**{single_rates[0] / rate:.0f}x** ({rate:,.0f})")
            return cells

    def time_fit(self, server: Server, workload: Workload) -> tuple[Endpoint, float]:
        clock = partial(get_cpu_seconds, server.pid) if self.by_cpu_time else perf_counter
        path, durations = None, []
        for _ in range(ROUND_COUNT):
            if path:
                server.client.delete(path).raise_for_status()
            start = clock()
            response = server.client.post(f"/models?{workload.query_string}", content=workload.csv)
            durations.append(clock() - start)
            assert response.status_code == 201, response.text
            path = response.headers["location"]
        return Endpoint(f"{server.url}{path}/predict", server.pid), min(durations)

    def time_lightgbm_fit(self, workload: Workload) -> tuple[object, float]:
        clock, durations = process_time if self.by_cpu_time else perf_counter, []
        while len(durations) < ROUND_COUNT and sum(durations) < TRAINING_BUDGET_SECONDS:
            start = clock()
            model = train_lightgbm(workload.samples, MASKED_LEVELS)
            durations.append(clock() - start)
        return model.booster_, min(durations)

    def measure_rate(self, endpoint: Endpoint, bodies: list[bytes], connection_count: int) -> float:
        start_cpu_seconds = get_cpu_seconds(endpoint.pid)
        request_count, seconds = run_wrk(endpoint.url, bodies, connection_count, ROUND_SECONDS)
        return request_count / (
            get_cpu_seconds(endpoint.pid) - start_cpu_seconds if self.by_cpu_time else seconds
        )


def report_tables(
    directory: Path, tables: list[str], by_cpu_time: bool, with_mlserver: bool
) -> None:
    headings = ["One record: requests/s", f"{BATCH_SIZE:,} records: records/s", "Fit: seconds"]
    headings += ["At rest: MiB", *["Beside MLServer"] * with_mlserver]
    print_header("Table (features, classes)", headings)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {servers.CLIENT_CORE})
    comparison = Comparison(by_cpu_time, with_mlserver)
    for workload in map(partial(Workload, directory), tables):
        print_row(workload.title, comparison.measure_workload(workload))
    with (
        TemporaryDirectory() as store_directory,
        Server(Path(store_directory), servers.TASKSET_PREFIX) as server,
    ):
        endpoint, _ = comparison.time_fit(server, workload)
        comparison.measure_rate(endpoint, workload.build_bodies(1), CONNECTION_COUNT)
        print(f"\nIdle memory with pandas and SciPy: {measure_idle_memory(server):.0f} MiB.")
    os.sched_setaffinity(0, cores)
