"""Fit time and memory by row count, prediction latency during a fit, and startup time."""

import os
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import numpy as np
import typer

from benchmarks.http.synthetic import generate_table, to_csv, to_json
from benchmarks.report import print_header, print_row
from tests.redis_servers import wait_until
from tests.servers import Server

ROW_COUNTS = (10_000, 100_000, 1_000_000)


def measure_fit_under_load(server: Server, csv: bytes, predict_path: str) -> list[str]:
    """One client fits `csv`, while another predicts a record every 5 ms."""
    wait_until(lambda: not server.list_worker_pids())
    body, idle_bytes = to_json(generate_table(1)), server.measure_memory()
    fit_client, fit_results, latencies, peak_bytes = server.create_client(""), [], [], idle_bytes

    def upload_table() -> None:
        start = perf_counter()
        response = fit_client.post("/models?target=class", content=csv)
        fit_results.append((response, perf_counter() - start))

    threading.Thread(target=upload_table).start()
    while not fit_results:
        start = perf_counter()
        response = server.client.post(
            predict_path, content=body, headers={"Content-Type": "application/json"}
        )
        latencies.append(1000 * (perf_counter() - start))
        response.raise_for_status()
        if len(latencies) % 20 == 1:  # reading a process's memory map blocks the process
            peak_bytes = max(peak_bytes, server.measure_memory())
        sleep(0.005)
    ((response, seconds),) = fit_results
    response.raise_for_status()
    return [
        f"{seconds:.1f}",
        f"{peak_bytes / 2**20:,.0f}",
        f"{(peak_bytes - idle_bytes) / 2**20:,.0f}",
        f"{np.percentile(latencies, 99):.1f}",
    ]


def main() -> None:
    with TemporaryDirectory() as directory, Server(Path(directory)) as server:
        small_csv = to_csv(generate_table(2_000))
        card = (
            server.client.post("/models?target=class", content=small_csv).raise_for_status().json()
        )
        print_header(
            "Rows x 20 features",
            ["Fit: seconds", "Peak MiB", "Over resting", "p99 of one record: ms"],
        )
        for row_count in ROW_COUNTS:
            csv = to_csv(generate_table(row_count))
            print_row(
                f"{row_count:,}",
                measure_fit_under_load(server, csv, f"/models/{card['id']}/predict"),
            )
        startup_seconds = []
        for _ in range(3):
            server.stop()
            start = perf_counter()
            server.start()
            startup_seconds.append(perf_counter() - start)
        core_count = len(os.sched_getaffinity(0))
        print(f"\nWarm startup time: {min(startup_seconds):.1f} s, on {core_count} cores.")


if __name__ == "__main__":
    typer.run(main)
