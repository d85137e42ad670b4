import json
import re
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from itertools import cycle

import numpy as np
import psutil
import pytest

from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_metric,
    make_patients,
    request_predictions,
)
from tests.http.raw_requests import open_connection
from tests.redis_servers import HOST, wait_until
from tests.servers import Server

UPGRADE_HEADERS = {"Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}


@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "upgrade, close"])
@pytest.mark.parametrize("record_count", [1, 20_000])
@pytest.mark.parametrize("chunked", [False, True])
def test_upgrade_header_preserves_body(client, pumps, connection, record_count, chunked):
    records = [{"vibration": 7.7}] * record_count
    body = json.dumps({"records": records}).encode()
    response = client.post(
        f"/models/{pumps['id']}/predict",
        content=iter([body[:9], body[9:]]) if chunked else body,
        headers=UPGRADE_HEADERS | {"Connection": connection},
    )
    assert assert_success(response) == request_predictions(client, pumps, records)


@pytest.fixture(scope="module")
def short_timeout_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("short_timeout_server"), upload_pause_seconds=1) as server:
        yield server


def is_closed(connection):
    try:
        return not connection.recv(1)
    except ConnectionError:
        return True


@pytest.mark.parametrize("data", [b"", b"GET /health/live HTTP/1.1\r\nHost: lo"])
@pytest.mark.slow
def test_incomplete_headers_time_out(short_timeout_server, data):
    with open_connection(short_timeout_server, data) as connection:
        assert is_closed(connection)


@pytest.mark.slow
def test_unread_response_times_out(short_timeout_server):
    card, process = (
        fit_records(short_timeout_server.client, make_patients()),
        psutil.Process(short_timeout_server.pid),
    )
    body = json.dumps({"records": [{"age": 50}] * 200_000}).encode()
    with short_timeout_server.begin_post(
        f"/models/{card['id']}/predict", len(body), body
    ) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        address = connection.getsockname()
        wait_until(lambda: address not in [peer.raddr for peer in process.net_connections()])


@pytest.mark.parametrize("size", [70_000, 300_000])
def test_oversized_headers_return_431(client, size):
    assert_success(client.get("/health/live", headers={"X-Large": "x" * 60_000}))
    assert_problem(client.get("/health/live", headers={"X-Large": "x" * size}), 431)


@pytest.mark.slow
def test_idle_connections_are_evicted_at_file_limit(tmp_path):
    incomplete_request = (
        b"POST /models/any/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
    )
    with Server(tmp_path, prefix=("prlimit", "--nofile=256")) as server, ExitStack() as stack:
        payloads = [b"", b"GET / HT", incomplete_request] * 120
        oldest, *_ = [stack.enter_context(open_connection(server, data)) for data in payloads]
        assert is_closed(oldest)
        with server.create_client("") as client:
            request_predictions(
                client, fit_records(client, make_patients()), make_patients(row_count=5000)
            )
        assert not server.get_events("fault")


@pytest.mark.parametrize("query", ["", "?coverage=0.9&keep=vibration"])
@pytest.mark.parametrize(
    ("records", "status"),
    [([{"vibration": 7.7}], 200), ([{"vibrato": 1}], 422), ([{}] * 5000, 200)],
    ids=["valid", "invalid", "too_expensive_for_inline"],
)
def test_fast_path_matches_asgi_response_and_metrics(client, pumps, records, status, query):
    path, body = f"/models/{pumps['id']}/predict{query}", {"records": records}
    request_predictions(client, pumps, [{}])  # the fast path requires a cached model

    def read_counters():
        request_count = get_metric(
            client, "requests_total", operation="predict", status=str(status)
        )
        return np.array(
            [
                request_count,
                *(get_metric(client, f"{name}_total") for name in ("records", "cache_hits")),
            ]
        )

    responses, increases = [], []
    for headers in ({}, {"Content-Encoding": "identity"}):  # the second bypasses the fast path
        before = read_counters()
        responses.append(client.post(path, json=body, headers=headers | {"X-Request-ID": "custom"}))
        increases.append((read_counters() - before).tolist())
        del responses[-1].headers["date"]
    fast_response, asgi_response = responses
    assert (fast_response.status_code, fast_response.content) == (status, asgi_response.content)
    assert fast_response.headers == asgi_response.headers
    assert fast_response.headers["x-content-type-options"] == "nosniff"
    assert increases == [[1, len(records) if status == 200 else 0, 1]] * 2


def test_pipelined_predictions_preserve_order_and_connection_close(server, pumps):
    request_predictions(server.client, pumps, [{}])

    def build_request(index, connection):
        body = json.dumps({"records": [{"vibration": index}] * (3000 if index == 2 else 1)})
        lines = [f"POST /models/{pumps['id']}/predict HTTP/1.1", "Host: localhost"]
        lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
        lines += [f"X-Request-ID: n{index}", f"Connection: {connection}"]
        return "\r\n".join([*lines, "", body]).encode()

    for count in (1, 5):
        data = [build_request(index, "keep-alive") for index in range(count - 1)]
        data.append(build_request(count - 1, "close"))
        with (
            open_connection(server, b"".join(data)) as connection,
            connection.makefile("rb") as stream,
        ):
            responses = stream.read()
        assert re.findall(rb"x-request-id: n(\d)", responses) == [b"%d" % n for n in range(count)]
        assert responses.count(b"HTTP/1.1 200") == count


@pytest.mark.parametrize("with_bad_records", [False, True])
def test_batched_predictions_match_individual_responses(server, pumps, with_bad_records):
    other_card = fit_records(server.client, make_patients())
    bodies = [
        (pumps, {"records": [{"vibration": 7.7}]}),
        (pumps, {"records": []}),
        (other_card, {"records": [{"age": 50}, {}]}),
        (pumps, {"records": [{"vibration": 1e9}, {"vibration": "2.5"}], "coverage": 0.9}),
        (pumps, {"records": [{"vibration": 3, "tag": "x"}], "keep": ["tag"]}),
        (pumps, {"records": [{"vibrato" if with_bad_records else "vibration": 1}]}),
    ]
    requests = [(f"/models/{card['id']}/predict", json.dumps(body)) for card, body in bodies]
    expected_responses = [server.client.post(path, content=body) for path, body in requests]
    assert (expected_responses[-1].status_code == 422) == with_bad_records

    process = psutil.Process(server.pid)
    with ExitStack() as stack:
        connections = [
            stack.enter_context(closing(HTTPConnection(HOST, server.port))) for _ in range(60)
        ]
        for connection in connections:
            connection.request("GET", "/health/live")
            connection.getresponse().read()
        process.suspend()  # so that all requests arrive in one event loop iteration
        try:
            for connection, (path, body) in zip(connections, cycle(requests)):
                connection.request("POST", path, body, {"Content-Type": "application/json"})
        finally:
            process.resume()
        for connection, expected in zip(connections, cycle(expected_responses)):
            response = connection.getresponse()
            assert (response.status, response.read()) == (expected.status_code, expected.content)
