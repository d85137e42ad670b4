"""The latency of each endpoint by method, table shape and file format, on synthetic tables."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import httpx
import pyarrow as pa
import typer

from benchmarks.http.synthetic import SERIALIZERS, generate_table, to_csv, to_json
from benchmarks.report import print_header, print_row
from gapfield.core.methods import METHODS
from tests.redis_servers import RedisServer
from tests.servers import Server

SHAPES = [(1_000, 20, 5), (100_000, 20, 5), (5_000, 2_000, 5), (20_000, 20, 500)]
"""Row, feature and class counts."""
QUERY_COUNT = 1_000
TIME_BUDGET_MS = 2_000
"""A call is not repeated after this total time."""
FORMAT_ROW_COUNTS = (1_000, 50_000)


def time_call(function: Callable[[], object], round_count: int = 1) -> str:
    """Return the minimum duration, formatted in milliseconds."""
    durations = []
    while len(durations) < round_count and sum(durations) < TIME_BUDGET_MS:
        start = perf_counter()
        function()
        durations.append(1000 * (perf_counter() - start))
    return f"{min(durations):,.{int(min(durations) < 10)}f}"


def post_body(server: Server, path: str, body: bytes) -> httpx.Response:
    headers = {"Content-Type": "application/json"} if body.startswith(b'{"records"') else {}
    return server.client.post(path, content=body, headers=headers).raise_for_status()


def time_post(server: Server, path: str, body: bytes, round_count: int = 2) -> str:
    return time_call(partial(post_body, server, path, body), round_count)


def time_fit(server: Server, body: bytes, method: str = "auto") -> tuple[str, str]:
    """Return the new model's URL path, and the duration."""
    responses, path = [], f"/models?target=class&method={method}"
    duration = time_call(lambda: responses.append(post_body(server, path, body)))
    return responses[0].headers["location"], duration


def report_methods(
    server: Server, replica: Server, training_table: pa.Table, queries: pa.Table
) -> None:
    fit_body, single_body, batch_body = (
        to_csv(training_table),
        to_json(queries[:1]),
        to_json(queries),
    )
    requests = [("predict", single_body), ("predict", batch_body), ("explain", single_body)]
    requests += [("evaluate", batch_body), ("drift", batch_body)]
    for method in METHODS:
        path, fit_duration = time_fit(server, fit_body, method)
        cold_duration = time_post(replica, f"{path}/predict", single_body, round_count=1)
        durations = [time_post(server, f"{path}/{endpoint}", body) for endpoint, body in requests]
        print_row(f"`{method}`", [fit_duration, cold_duration, *durations])
        server.client.delete(path).raise_for_status()


def report_formats(server: Server) -> None:
    headings = [f"{name} {count:,}" for count in FORMAT_ROW_COUNTS for name in ("Fit", "Predict")]
    print_header("Rows of 20 features: ms", headings)
    for name, serialize in SERIALIZERS.items():
        durations = []
        for row_count in FORMAT_ROW_COUNTS:
            body = serialize(generate_table(row_count))
            path, fit_duration = time_fit(server, body)
            durations += [fit_duration, time_post(server, f"{path}/predict", body)]
            server.client.delete(path).raise_for_status()
        print_row(name, durations)


def main() -> None:
    with (
        TemporaryDirectory() as directory,
        RedisServer(Path(directory)) as redis,
        Server(redis.url) as server,
        Server(redis.url) as replica,
    ):
        time_fit(server, to_csv(generate_table(100)))
        headings = ["Fit", "First on a replica", "One record", f"{QUERY_COUNT:,} records"]
        headings += ["Explain one", f"Evaluate {QUERY_COUNT:,}", f"Drift {QUERY_COUNT:,}"]
        for row_count, feature_count, class_count in SHAPES:
            print_header(f"{row_count:,} x {feature_count:,}, {class_count} classes: ms", headings)
            training_table = generate_table(row_count, feature_count, class_count)
            queries = generate_table(QUERY_COUNT, feature_count, class_count, seed=1)
            report_methods(server, replica, training_table, queries)
        report_formats(server)


if __name__ == "__main__":
    typer.run(main)
