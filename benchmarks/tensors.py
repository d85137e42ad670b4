"""Batch latency of the native JSON endpoint, and of /v2 with JSON and binary tensors.

Starts its own service. A duration is the median round trip of an encoded body. It excludes
client-side encoding, which is also slower for JSON.
"""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import httpx
import numpy as np
import orjson
import typer
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import np_to_triton_dtype

from benchmarks.report import print_header, print_row
from gapfield.app.http.v2.request import JSON_LENGTH_HEADER
from tests.servers import Server

NUMERIC_COUNT = 16
CATEGORICAL_COUNT = 4
MISSING_SHARE = 0.2
TRAINING_ROW_COUNT = 1_000
BATCH_SIZES = (1, 100, 1_000, 10_000, 100_000)
CATEGORIES = np.array(["north", "south", "east", "west", "harbour"], object)

Columns = dict[str, np.ndarray]
Request = tuple[str, bytes, dict[str, str]]


def generate_columns(row_count: int, seed: int) -> tuple[Columns, np.ndarray]:
    """Return informative features with missing values, and labels of three classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=row_count)
    columns = {
        f"x{index}": rng.normal(labels * (index % 3), 2).round(3) for index in range(NUMERIC_COUNT)
    }
    columns |= {
        f"c{index}": CATEGORIES[labels + rng.integers(3, size=row_count)]
        for index in range(CATEGORICAL_COUNT)
    }
    for values in columns.values():
        values[rng.random(row_count) < MISSING_SHARE] = None
    return columns, labels


def to_records(columns: Columns) -> list[dict[str, object]]:
    row_cells = zip(*(values.tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, cells, strict=True)) for cells in row_cells]


def build_native_request(model_id: str, columns: Columns) -> Request:
    body = orjson.dumps({"records": to_records(columns)})
    return f"/models/{model_id}/predict", body, {"Content-Type": "application/json"}


def build_tensor_request(
    model_id: str, columns: Columns, float_type: type, binary: bool
) -> Request:
    inputs = []
    for name, column in columns.items():
        values = column if column.dtype == object else column.astype(float_type)
        inputs.append(InferInput(name, [len(values)], np_to_triton_dtype(values.dtype)))
        inputs[-1].set_data_from_numpy(values, binary)
    outputs = [InferRequestedOutput(name, binary) for name in ("label", "memberships")]
    body, length = InferenceServerClient.generate_request_body(inputs, outputs)
    return f"/v2/models/{model_id}/infer", body, {JSON_LENGTH_HEADER: str(length or len(body))}


def time_request(client: httpx.Client, request: Request) -> float:
    path, body, headers = request
    start = perf_counter()
    client.post(path, content=body, headers=headers).raise_for_status()
    return perf_counter() - start


def main(method: str = "auto", repeats: int = 9) -> None:
    headings = ["Native JSON", "`/v2` JSON", "`/v2` binary FP64", "`/v2` binary FP32"]
    print_header(f"Records of {NUMERIC_COUNT + CATEGORICAL_COUNT} features: ms", headings)
    with TemporaryDirectory() as directory, Server(Path(directory)) as server:
        client = server.client
        columns, labels = generate_columns(TRAINING_ROW_COUNT, 0)
        fit_body = {"records": to_records(columns | {"y": labels}), "target": "y", "method": method}
        model_id = (
            client.post("/models", content=orjson.dumps(fit_body)).raise_for_status().json()["id"]
        )
        for row_count in BATCH_SIZES:
            columns, _ = generate_columns(row_count, row_count)
            requests = [
                build_native_request(model_id, columns),
                build_tensor_request(model_id, columns, np.float64, binary=False),
                build_tensor_request(model_id, columns, np.float64, binary=True),
                build_tensor_request(model_id, columns, np.float32, binary=True),
            ]
            durations = [
                median(time_request(client, request) for _ in range(repeats))
                for request in requests
            ]
            print_row(f"{row_count:,}", [f"{duration * 1000:,.1f}" for duration in durations])


if __name__ == "__main__":
    typer.run(main)
