"""Requests that exceed each limit, on a server with a memory limit."""

import gzip
import io
import json
import select
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_metric,
    list_model_ids,
    make_patients,
    post_fit,
    post_predict,
    request_predictions,
)
from tests.redis_servers import wait_until
from tests.servers import Server

pytestmark = pytest.mark.slow

MIB = 1 << 20
MEMORY_LIMIT_PREFIX = ("prlimit", f"--data={1536 * MIB}")


@pytest.fixture(scope="module")
def memory_limited_server(tmp_path_factory):
    """The default limits."""
    with Server(
        tmp_path_factory.mktemp("memory_limited_server"), prefix=MEMORY_LIMIT_PREFIX
    ) as server:
        yield server
        assert not server.get_events("worker_ended")


@pytest.fixture(scope="module")
def low_limit_server(tmp_path_factory):
    limits = {"max_fit_bytes": "64KiB", "max_predict_bytes": 2000, "max_bytes_in_flight": "64KiB"}
    with Server(
        tmp_path_factory.mktemp("low_limit_server"), upload_pause_seconds=3, **limits
    ) as server:
        yield server


@pytest.fixture(scope="module")
def low_reply_limit_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("low_reply_limit"), max_reply_bytes="8MiB") as server:
        yield server


def make_gzip_bomb(header, filler, size):
    """Concatenate identical gzip members, which avoids compressing `size` bytes."""
    block = gzip.compress(filler * (MIB // len(filler)))
    return gzip.compress(header) + block * (size // MIB)


def make_workbook_bomb():
    original, padded = io.BytesIO(), io.BytesIO()
    pd.DataFrame(make_patients()).to_excel(original, index=False, engine="xlsxwriter")
    with (
        zipfile.ZipFile(original) as source,
        zipfile.ZipFile(padded, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name) + b" " * 65 * MIB * ("worksheets/" in name))
    return padded.getvalue()


def make_parquet(row_count, column_count):
    return pd.DataFrame(
        {f"x{n}": pd.Series(True, range(row_count)) for n in range(column_count)}
    ).to_parquet()


def make_wide_csv(column_count):
    names = ",".join(f"x{n}" for n in range(column_count))
    return f"outcome,{names}\n" + "".join(f"{label}{',1' * column_count}\n" for label in "ab")


@pytest.mark.parametrize(
    ("operation", "make_body", "setting"),
    [
        ("fit", lambda: make_gzip_bomb(b"x,outcome\n", b"1,a\n", 4096 * MIB), "MAX_FIT_BYTES"),
        ("fit", lambda: make_gzip_bomb(b"x,outcome\n", b"1,a\n", 8 * MIB), "MAX_ROWS"),
        ("fit", lambda: make_gzip_bomb(b"[", b"{},", 32 * MIB), "MAX_ROWS"),
        ("fit", lambda: make_wide_csv(5000), "MAX_COLUMNS"),
        ("fit", lambda: make_parquet(1_000_000, 101), "MAX_CELLS"),
        (
            "fit",
            lambda: "x,outcome\n" + "".join(f"{n % 7},c{n % 1001}\n" for n in range(9000)),
            "MAX_CLASSES",
        ),
        ("predict", lambda: make_gzip_bomb(b"age\n", b"1\n", 4096 * MIB), "MAX_PREDICT_BYTES"),
        ("predict", make_workbook_bomb, "MAX_PREDICT_BYTES"),
        ("predict", lambda: make_parquet(200_001, 1), "MAX_RECORDS"),
        ("evaluate", lambda: "age,outcome\n" + "1,c1\n" * 200_001, "MAX_RECORDS"),
        ("predict", lambda: "age\n" + "1\n" * 100_001, "MAX_MEMBERSHIPS"),
        ("explain", lambda: "age\n" + "1\n" * 1001, "MAX_EXPLAIN_RECORDS"),
    ],
)
def test_exceeded_limit_returns_413_with_setting_name(
    memory_limited_server, operation, make_body, setting
):
    client = memory_limited_server.client
    rows = [{"age": n / 2, "outcome": f"c{n // 5}"} for n in range(500)]
    card = fit_records(client, rows, method="fwpd")
    path = "/models?target=outcome" if operation == "fit" else f"/models/{card['id']}/{operation}"
    assert (
        f"GAPFIELD_{setting}"
        in assert_problem(client.post(path, content=make_body()), 413)["detail"]
    )
    assert list_model_ids(client) == [card["id"]]


def begin_upload(server, content_length, sent_size):
    return server.begin_post("/models", content_length, b"x" * sent_size)


def test_oversized_content_length_returns_413_before_body(memory_limited_server):
    with begin_upload(memory_limited_server, 512 * MIB + 1, 0) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_size_limit_applies_to_streamed_bodies_and_fast_path(low_limit_server):
    client = low_limit_server.client
    response = client.post("/models", content=(b"x" * 1024 for _ in range(65)))
    assert "GAPFIELD_MAX_FIT_BYTES" in assert_problem(response, 413)["detail"]
    assert_problem(client.post("/models", files={"file": b"x" * 66_000}), 413)
    card = fit_records(client, make_patients())
    request_predictions(client, card, make_patients(row_count=20))
    assert_problem(post_predict(client, card, make_patients(row_count=50)), 413)


def test_bytes_in_flight_are_bounded_and_released_on_timeout(low_limit_server):
    client, table = (
        low_limit_server.client,
        {"records": make_patients(row_count=200), "target": "outcome"},
    )
    card = fit_records(client, make_patients())
    with (
        begin_upload(low_limit_server, 65_000, 60_000) as stalled_connection,
        low_limit_server.begin_post("/models/any/predict", 50, b"{") as small_connection,
    ):
        wait_until(lambda: get_metric(client, "bytes_in_flight") >= 60_000)
        response = client.post("/models", json=table)
        assert "GAPFIELD_MAX_BYTES_IN_FLIGHT" in assert_problem(response, 503)["detail"]
        assert response.headers["retry-after"] == "1"
        request_predictions(
            client, card, make_patients(row_count=20)
        )  # queries have a separate budget
        assert stalled_connection.recv(4096).startswith(b"HTTP/1.1 408")
        assert small_connection.recv(4096).startswith(b"HTTP/1.1 408")
    assert_success(client.post("/models", json=table), 201)


def send_slowly(connection):
    """Send one byte at a time until a response arrives, and return the response."""
    for _ in range(300):
        if select.select([connection], [], [], 0.1)[0]:
            return connection.recv(4096)
        connection.sendall(b" ")
    raise AssertionError("No response within 30 s")


def test_slow_or_absent_body_returns_408(low_limit_server):
    with (
        begin_upload(low_limit_server, 65_000, 100) as slow_connection,
        low_limit_server.begin_post("/models/any/predict", 50, b"") as empty_connection,
    ):
        assert send_slowly(slow_connection).startswith(b"HTTP/1.1 408")
        assert empty_connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_slow_upload_is_aborted_when_budget_is_full(tmp_path):
    sizes = dict.fromkeys(("max_fit_bytes", "max_bytes_in_flight"), "64KiB")
    with (
        Server(tmp_path, upload_pause_seconds=3600, **sizes) as server,
        begin_upload(server, 65_000, 60_000) as slow_connection,
        ThreadPoolExecutor() as executor,
    ):
        response = executor.submit(send_slowly, slow_connection)
        wait_until(lambda: get_metric(server.client, "bytes_in_flight") >= 60_000)
        wait_until(lambda: post_fit(server.client, make_patients(row_count=200)).status_code == 201)
        assert response.result().startswith(b"HTTP/1.1 408")


def test_spool_failure_returns_503(memory_limited_server):
    def set_file_size_limit(size):
        subprocess.run(
            ["prlimit", "--pid", str(memory_limited_server.pid), f"--fsize={size}:"], check=True
        )

    set_file_size_limit(2 * MIB)
    for body in ({"content": b"x" * 9 * MIB}, {"files": {"file": b"x" * 9 * MIB}}):
        assert (
            "to disk"
            in assert_problem(memory_limited_server.client.post("/models", **body), 503)["detail"]
        )
    set_file_size_limit("unlimited")


def test_disconnect_releases_bytes_in_flight(low_limit_server):
    with begin_upload(low_limit_server, 5000, 100):
        wait_until(lambda: get_metric(low_limit_server.client, "bytes_in_flight") == 100)
    wait_until(lambda: get_metric(low_limit_server.client, "bytes_in_flight") == 0)
    assert not low_limit_server.get_events("fault")


def test_unread_responses_count_as_bytes_in_flight(tmp_path):
    with Server(tmp_path, max_bytes_in_flight="32MiB") as server, ExitStack() as stack:
        client, card = server.client, fit_records(server.client, make_patients())
        path, name = f"/models/{card['id']}/predict", "n" * 2000
        content = {"records": [{name: 1}] + [{}] * 10_000, "keep": [name]}
        body = json.dumps(content).encode()
        response_size = len(client.post(path, content=body).raise_for_status().content)
        assert 16 * MIB < response_size < 32 * MIB

        def begin_reading():
            connection = stack.enter_context(server.begin_post(path, len(body), body))
            return int(connection.recv(12)[-3:])

        assert begin_reading() == 200
        initial_memory = psutil.Process(server.pid).memory_info().rss
        assert get_metric(client, "bytes_in_flight") == response_size
        assert {begin_reading() for _ in range(12)} <= {200, 503}
        assert get_metric(client, "bytes_in_flight") == response_size
        assert psutil.Process(server.pid).memory_info().rss - initial_memory < 4 * response_size
        request_predictions(client, card, [{}])

        # A stalled client is disconnected in favour of a new response.
        wait_until(lambda: client.post(path, content=body).is_success)
        wait_until(lambda: get_metric(client, "bytes_in_flight") == 0)
        assert begin_reading() == 200
        stack.close()
        wait_until(lambda: get_metric(client, "bytes_in_flight") == 0)
        assert not server.get_events("fault")


@pytest.mark.parametrize("key", ["keep", "k\\u0065ep"])
def test_repeated_field_name_counts_towards_reply_limit(low_reply_limit_server, key):
    client, name = low_reply_limit_server.client, "n" * 10_000
    card = fit_records(client, make_patients())
    body = json.dumps({"records": [{name: 1}] + [{}] * 1000, "keep": [name]}).replace("keep", key)
    problem = assert_problem(client.post(f"/models/{card['id']}/predict", content=body), 413)
    assert "GAPFIELD_MAX_REPLY_BYTES" in problem["detail"]


@pytest.mark.parametrize("operation", ["predict", "explain"])
def test_repeated_class_names_count_towards_reply_limit(low_reply_limit_server, operation):
    client = low_reply_limit_server.client
    records = [record | {"outcome": record["outcome"] * 2000} for record in make_patients()]
    card = fit_records(client, records)
    request_predictions(client, card, [{}] * 20, operation)
    problem = assert_problem(post_predict(client, card, [{}] * 1000, operation), 413)
    assert "GAPFIELD_MAX_REPLY_BYTES" in problem["detail"]


def make_repeated_text_file(file_format, row_count):
    """Return a small file whose `note` column repeats one text of 20 KB."""
    text, sink = "worn bearing noise " * 1050, io.BytesIO()
    indices = pa.array([0] * row_count, pa.int32())
    notes = pa.DictionaryArray.from_arrays(indices, [text])
    table = pa.table({"note": notes, "outcome": ["ill"] * row_count})
    if file_format == "arrow":
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
    elif file_format == "xlsx":
        table.to_pandas().to_excel(sink, index=False, engine="xlsxwriter")
    else:
        pq.write_table(table, sink, store_schema=file_format == "parquet_dictionary")
    return sink.getvalue()


@pytest.fixture(scope="module")
def text_card(memory_limited_server):
    words = {"ill": "worn bearing noise", "well": "smooth quiet running"}
    records = [
        record | {"note": f"{words[record['outcome']]} seen at visit {index} by the crew"}
        for index, record in enumerate(make_patients())
    ]
    card = fit_records(memory_limited_server.client, records, text=["note"])
    assert "text" in {feature["kind"] for feature in card["features"]}
    return card


@pytest.mark.parametrize("file_format", ["parquet", "parquet_dictionary", "arrow", "xlsx"])
def test_repeated_text_counts_at_its_expanded_size(memory_limited_server, text_card, file_format):
    client, model_path = memory_limited_server.client, f"/models/{text_card['id']}"
    content = make_repeated_text_file(file_format, 30_000)
    assert len(content) < MIB
    for operation in ("predict?keep=note", "predict", "evaluate", "drift"):
        problem = assert_problem(client.post(f"{model_path}/{operation}", content=content), 413)
        assert "GAPFIELD_MAX_PREDICT_BYTES" in problem["detail"]
    problem = assert_problem(client.post("/models?target=outcome&text=note", content=content), 413)
    assert "GAPFIELD_MAX_FIT_BYTES" in problem["detail"]


def test_repeated_text_within_limit_is_predicted(memory_limited_server, text_card):
    content = make_repeated_text_file("parquet", 3000)
    path = f"/models/{text_card['id']}/predict?keep=note"
    body = assert_success(memory_limited_server.client.post(path, content=content))
    assert [prediction["label"] for prediction in body["predictions"]] == ["ill"] * 3000
