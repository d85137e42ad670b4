"""The worker lifecycle: start-up, cancellation, timeouts and exit."""

import json
import os
import resource
from functools import cache, partial

import psutil
import pytest

from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_metric,
    make_patients,
    post_fit,
    request_predictions,
    to_csv,
    wait_for_fit,
)
from tests.redis_servers import wait_until
from tests.servers import GAPFIELD_COMMAND, Server

pytestmark = pytest.mark.slow

BATCH = make_patients(row_count=1000)
make_large_table = cache(partial(make_patients, 911, row_count=50_000))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with one worker per pool."""
    with Server(tmp_path_factory.mktemp("store"), spare_processes=1) as server:
        yield server
        assert not server.get_events("fault")


@pytest.fixture(scope="module")
def short_timeout_server(server):
    """A replica of `server` with short timeouts."""
    with Server(server.store, request_seconds=3, fit_seconds=3) as server:
        yield server


def fit_slow_model(server):
    """Fit a model that takes many seconds to explain `BATCH`."""
    return fit_records(server.client, make_large_table(), method="efc", options={"p": 0.5})


def begin_explain_request(server, card):
    body = json.dumps({"records": BATCH}).encode()
    connection = server.begin_post(f"/models/{card['id']}/explain", len(body), body)
    wait_until(lambda: get_metric(server.client, "waiting_requests") == 1)
    return connection


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_start_on_demand_at_low_priority_and_exit_when_idle(server):
    wait_until(lambda: not server.list_worker_pids())
    fit_records(server.client, make_patients(910))
    (pid,) = server.list_worker_pids()
    assert os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, server.pid)
    wait_until(lambda: not server.list_worker_pids())


def test_slow_task_blocks_no_other_pool_and_stops_on_disconnect(server):
    client, card = server.client, fit_slow_model(server)
    count_disconnects = partial(
        get_metric, client, "requests_total", operation="explain", status="499"
    )
    disconnect_count = count_disconnects()
    with begin_explain_request(server, card):
        worker = server.pause_busy_worker()
        other_card = fit_records(client, make_patients(912))
        assert_success(client.post(f"/models/{other_card['id']}/predict", content=to_csv(BATCH)))
        client.get(f"/models/{card['id']}/export").raise_for_status()
    wait_until(lambda: has_exited(worker))
    assert get_metric(client, "waiting_requests") == get_metric(client, "bytes_in_flight") == 0
    assert count_disconnects() == disconnect_count + 1


def test_batch_stops_on_disconnect(server):
    card, body = fit_slow_model(server), json.dumps({"records": BATCH * 100}).encode()
    with server.begin_post(f"/models/{card['id']}/predict", len(body), body):
        wait_until(lambda: get_metric(server.client, "waiting_requests") == 1)
        worker = server.pause_busy_worker()
    wait_until(lambda: has_exited(worker))


def test_task_stops_when_model_is_deleted(server):
    card = fit_slow_model(server)
    with begin_explain_request(server, card) as connection:
        worker = server.pause_busy_worker()
        server.client.delete(f"/models/{card['id']}").raise_for_status()
        assert connection.recv(4096).startswith(b"HTTP/1.1 404")
    wait_until(lambda: has_exited(worker))


def test_fit_does_not_block_predictions(server):
    client, card = server.client, fit_records(server.client, make_patients(912))
    paused_fit = assert_success(post_fit(client, make_large_table(), wait=False), 202)
    worker = server.pause_busy_worker()
    assert_success(client.post(f"/models/{card['id']}/predict", content=to_csv(BATCH)))
    request_predictions(client, card, BATCH[:200], "explain")
    client.delete(f"/models/{paused_fit['id']}").raise_for_status()
    wait_until(lambda: has_exited(worker))


def test_out_of_memory_fit_does_not_advise_retry(server):
    client = server.client
    card = assert_success(post_fit(client, make_large_table(), wait=False), 202)
    worker = server.pause_busy_worker()
    worker.rlimit(resource.RLIMIT_DATA, (1, 1))
    worker.resume()
    reason = wait_for_fit(client, card)["reason"]
    assert "memory" in reason
    assert "again" not in reason
    wait_until(lambda: has_exited(worker))


@pytest.mark.parametrize(
    ("path", "repeat_count"), [("explain", 1), ("evaluate?levels=" + ",".join(["0.1"] * 20), 100)]
)
def test_task_estimated_over_timeout_returns_413(server, short_timeout_server, path, repeat_count):
    card = fit_slow_model(server)
    reply = short_timeout_server.client.post(
        f"/models/{card['id']}/{path}", content=to_csv(BATCH * repeat_count)
    )
    detail = assert_problem(reply, 413)["detail"]
    assert "would take about" in detail
    assert "GAPFIELD_REQUEST_SECONDS" in detail
    request_predictions(short_timeout_server.client, card, BATCH[:2], "explain")


def test_task_is_stopped_at_timeout(server, short_timeout_server):
    client, card = short_timeout_server.client, fit_records(server.client, make_patients(912))
    queued_fit = assert_success(
        post_fit(client, make_patients(915, row_count=5_000), wait=False), 202
    )
    with short_timeout_server.pause_workers():
        reply = client.post(f"/models/{card['id']}/predict", content=to_csv(BATCH))
        assert "after 3 s" in assert_problem(reply, 413)["detail"]
        assert "GAPFIELD_FIT_SECONDS" in wait_for_fit(client, queued_fit)["reason"]


NO_FORK_SCRIPT = (
    f"import gapfield.app.service.workers as w; w.CAN_FORK = False; {GAPFIELD_COMMAND[-1]}"
)


@pytest.mark.parametrize(
    "script", [GAPFIELD_COMMAND[-1], NO_FORK_SCRIPT], ids=["forked", "spawned"]
)
def test_busy_worker_exits_with_server(tmp_path, script):
    with (
        Server(tmp_path, command=(*GAPFIELD_COMMAND[:-1], script)) as server,
        begin_explain_request(server, fit_slow_model(server)),
    ):
        processes = list(map(psutil.Process, server.list_child_pids()))
        server.kill_main_process()
        wait_until(lambda: all(map(has_exited, processes)), 10)  # much less than its task needs


def test_workers_are_spawned_after_fork_server_exits(tmp_path):
    with Server(tmp_path) as server:
        (fork_server,) = map(psutil.Process, server.list_child_pids())
        fork_server.kill()
        wait_until(lambda: has_exited(fork_server))
        fit_records(server.client, make_patients(916))
        assert server.get_events("fork_server_ended")
