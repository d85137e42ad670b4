"""HTTP/1.1 rules on every path to a prediction: headers, pipelining, invalid input and shutdown."""

import json
import socket
import struct
from contextlib import suppress
from itertools import product

import pytest

from tests.api_helpers import fit_fast_model, get_metric, make_patients, request_predictions
from tests.http.raw_requests import (
    HOST_LINE,
    SMALL_BODY,
    build_post,
    exchange_messages,
    open_connection,
    read_response,
)
from tests.redis_servers import wait_until
from tests.servers import Server

MIB = 1 << 20
HEALTH_REQUEST = f"GET /health/live HTTP/1.1\r\n{HOST_LINE}\r\n\r\n".encode()
HEADER_VARIANTS = [
    [],
    ["Accept: text/csv", "Accept: application/json"],
    ["Accept: application/json", "Accept: text/csv"],
    ["Accept: application/json;q=0.1", "accept: text/csv"],
    ["Content-Type: text/csv", "Content-Type: application/json"],
    ["Content-Type: application/json", "Content-Type: multipart/form-data"],
    ["Content-Type: application/json; charset=utf-16"],
    ["Origin: http://localhost", "Origin: http://other.invalid"],
    ["Origin: http://other.invalid"],
    ["Connection: close"],
    ["Connection: keep-alive"],
    ["Transfer-Encoding: chunked"],
    ["Content-Length: 3"],
]
QUERY_VARIANTS = ["", "?", "?coverage=0.9", "?coverage=2", "?unknown=1", "?keep=%E9", "?keep=\xe9"]
BODY_VARIANTS = [SMALL_BODY, b"{", b"[]", b"vibration\n7.7\n", b'{"records": [{"other": 1}]}']


@pytest.fixture
def predict_path(client, pumps):
    request_predictions(client, pumps, [{}])  # the fast path requires a cached model
    return f"/models/{pumps['id']}/predict"


def exchange_on_each_path(server, path, query="", body=SMALL_BODY, lines=(), version="1.1"):
    """Return the responses of the fast path, the direct route call and FastAPI's router."""
    lines, asgi_line = [*lines, "X-Request-ID: same"], "Content-Encoding: identity"
    requests = [
        build_post(path + query, body, lines, version),
        build_post(path + query, body, [*lines, asgi_line], version),
        build_post(path.replace("/predict", "/%70redict") + query, body, lines, version),
    ]
    responses = [exchange_messages(server, request, 1)[0] for request in requests]
    for response in responses:
        if response.status == 400:
            del response.headers["x-request-id"]  # generated, because the headers were rejected
    return responses


def test_all_paths_send_the_same_response(server, predict_path):
    cases = [
        *product([""], [SMALL_BODY], HEADER_VARIANTS, ["1.1", "1.0"]),
        *product(QUERY_VARIANTS, BODY_VARIANTS[::2], [[]], ["1.1"]),
        *product([""], BODY_VARIANTS, HEADER_VARIANTS[4:7], ["1.1"]),
    ]
    statuses = set()
    for query, body, lines, version in cases:
        fast, direct, routed = exchange_on_each_path(
            server, predict_path, query, body, [HOST_LINE, *lines], version
        )
        assert fast == direct == routed, (query, body, lines, version)
        statuses.add(fast.status)
    assert statuses == {200, 400, 403, 422}


@pytest.mark.parametrize(
    ("lines", "version", "expected_status"),
    [
        ([], "1.1", 400),
        ([], "1.0", 200),
        ([HOST_LINE, HOST_LINE], "1.1", 400),
        ([HOST_LINE, "host: other.invalid"], "1.0", 400),
        (["Host: localhost/path"], "1.1", 400),
        (["Host: [::1]:8000"], "1.1", 200),
    ],
)
def test_host_header_is_validated(server, predict_path, lines, version, expected_status):
    for response in exchange_on_each_path(server, predict_path, lines=lines, version=version):
        assert response.status == expected_status
        assert expected_status == 200 or "Host header" in json.loads(response.body)["detail"]


def test_repeated_accept_lines_are_one_list(server, predict_path):
    lines = [HOST_LINE, "Accept: text/html", "Accept: text/csv", "Accept: application/json;q=0.5"]
    for response in exchange_on_each_path(server, predict_path, lines=lines):
        assert response.headers["content-type"].startswith("text/csv")


@pytest.mark.parametrize("valid_count", [0, 1, 40])
@pytest.mark.parametrize("is_prediction", [False, True])
@pytest.mark.parametrize("kind", ["junk", "no_host", "bad_chunk"])
def test_invalid_input_is_rejected_after_preceding_responses(
    server, predict_path, valid_count, is_prediction, kind
):
    chunked_head = f"POST {predict_path} HTTP/1.1\r\n{HOST_LINE}\r\nTransfer-Encoding: chunked"
    invalid_input = {
        "junk": b"\x00junk\r\n\r\n",
        "no_host": build_post(predict_path, lines=[]),
        "bad_chunk": f"{chunked_head}\r\n\r\n1\r\n{{\r\nnot a size\r\n".encode(),
    }[kind]
    request = build_post(predict_path) if is_prediction else HEALTH_REQUEST
    responses = exchange_messages(server, request * valid_count + invalid_input, valid_count + 2)
    assert [response.status for response in responses] == [200] * valid_count + [400]


def test_long_pipeline_is_answered_in_order(server, predict_path):
    bodies = [SMALL_BODY + b" " * 70_000 * (index % 100 == 50) for index in range(300)]
    data = b"".join(
        build_post(predict_path, body, [HOST_LINE, f"X-Request-ID: {index}"])
        for index, body in enumerate(bodies)
    )
    responses = exchange_messages(server, data, len(bodies))
    actual = [(response.status, int(response.headers["x-request-id"])) for response in responses]
    assert actual == [(200, index) for index in range(len(bodies))]


@pytest.mark.slow
def test_pipelining_pauses_reading_and_disconnect_logs_no_fault(server, predict_path):
    fault_count, initial_memory = len(server.get_events("fault")), server.measure_memory()
    initial_count = get_metric(server.client, "records_total")
    with open_connection(server) as connection:
        connection.settimeout(2)
        with pytest.raises(TimeoutError):
            connection.sendall(build_post(predict_path) * 200_000)
        assert server.measure_memory() - initial_memory < 30 * MIB
        assert 0 < get_metric(server.client, "records_total") - initial_count < 200_000
    for request in [build_post(predict_path), HEALTH_REQUEST] * 5:
        with open_connection(server, request * 500) as connection:
            connection.recv(1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_until(lambda: get_metric(server.client, "bytes_in_flight") == 0)
    assert len(server.get_events("fault")) == fault_count


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_shutdown_refuses_connections_and_finishes_requests(tmp_path, workers):
    def is_refused():
        with suppress(ConnectionResetError):
            try:
                open_connection(server).close()
            except ConnectionRefusedError:
                return True
        return False

    with Server(tmp_path, workers=workers, shutdown_seconds=120) as server:
        wait_until(lambda: len(server.get_events("ready")) == workers, 300)
        path = f"/models/{fit_fast_model(server.client, make_patients())}/predict"
        body = b'{"records": [{"age": 50}]}'
        request = build_post(path, body)
        with (
            open_connection(server, build_post(path, body, lines=[])[:-5]) as invalid_connection,
            open_connection(server, request + request[:-5]) as connection,
            connection.makefile("rb") as stream,
        ):
            assert read_response(stream).status == 200
            server.process.terminate()
            wait_until(is_refused)
            connection.sendall(request[-5:])
            response = read_response(stream)
            assert (response.status, response.headers["connection"]) == (200, "close")
            assert invalid_connection.recv(12) == b"HTTP/1.1 400"
        assert server.process.wait(60) == 0
        assert not server.get_events("fault")
