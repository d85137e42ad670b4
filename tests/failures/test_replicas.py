"""Two replicas on one store, the second with two server processes."""

import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api_helpers import (
    assert_success,
    fit_fast_model,
    fit_records,
    get_card,
    get_metric,
    list_statuses,
    make_patients,
    move_alias,
    post_fit,
    post_import,
    post_queries,
    query_memberships,
    query_model,
)
from tests.redis_servers import wait_until
from tests.servers import Server
from tests.store.backends import BACKEND_TYPES, find_files_containing
from tests.store.helpers import run_concurrently

pytestmark = pytest.mark.slow

# Long enough that a fit is still running when the next request arrives.
SLOW_FIT_ROWS, SLOW_FIT = 3000, {"method": "efc"}


@pytest.fixture(scope="module", params=BACKEND_TYPES)
def backend(request, tmp_path_factory):
    with BACKEND_TYPES[request.param](tmp_path_factory.mktemp(request.param)) as backend:
        yield backend


@pytest.fixture(scope="module")
def killable_server(backend):
    with Server(backend.url, claim_seconds=3) as server:
        yield server


@pytest.fixture
def first_replica(killable_server):
    if killable_server.process.poll() is not None:
        killable_server.start()
    return killable_server


@pytest.fixture(scope="module")
def second_replica(backend):
    with Server(backend.url, workers=2) as server:
        wait_until(lambda: len(server.get_events("ready")) == 2)
        server.client.headers["Connection"] = "close"  # so that requests reach both processes
        yield server


def make_marked_patients(marker, *arguments):
    """Return a table in which `marker` is a category."""
    return [
        record | {"sex": marker} if record["sex"] == "f" else record
        for record in make_patients(*arguments)
    ]


def start_slow_fit(server, records):
    return assert_success(post_fit(server.client, records, wait=False, **SLOW_FIT), 202)["id"]


def assert_all_requests_return(expected, send_request, *arguments):
    """Send enough concurrent requests to reach both server processes."""
    assert run_concurrently(lambda _: send_request(*arguments)) == [expected] * 8


def get_query_status(client, reference):
    return post_queries(client, reference).status_code


def test_alias_move_is_visible_on_all_replicas(first_replica, second_replica):
    writer, reader = first_replica.client, second_replica.client
    model_ids = [fit_fast_model(writer, make_patients(seed)) for seed in (0, 1)]

    for model_id in model_ids * 3:
        move_alias(writer, "live", model_id).raise_for_status()
        assert_all_requests_return(model_id, lambda: query_model(reader, "live")["model_id"])

    writer.delete("/aliases/live").raise_for_status()
    assert_all_requests_return(404, get_query_status, reader, "live")


def test_rename_is_visible_on_all_replicas(first_replica, second_replica):
    writer, reader = first_replica.client, second_replica.client
    model_id = fit_fast_model(writer, make_patients(7))
    assert_all_requests_return(200, get_query_status, reader, model_id)  # populates the caches

    for name in ("Pumps, March", "Pumps, April"):
        writer.patch(f"/models/{model_id}", json={"name": name}).raise_for_status()
        assert_all_requests_return(name, lambda: get_card(reader, model_id)["name"])


def test_delete_is_visible_on_all_replicas(first_replica, second_replica):
    writer, reader = first_replica.client, second_replica.client
    for _ in range(3):
        model_id = fit_fast_model(writer, make_patients(2))
        expected = query_memberships(writer, model_id)
        assert_all_requests_return(expected, query_memberships, reader, model_id)

        writer.delete(f"/models/{model_id}").raise_for_status()

        assert_all_requests_return(404, get_query_status, reader, model_id)


def test_delete_purges_store_files(first_replica, second_replica, backend):
    marker = secrets.token_hex(12)
    records = make_marked_patients(marker, 3)
    model_ids = [
        fit_fast_model(first_replica.client, records),
        fit_records(second_replica.client, records, method="efc")["id"],
    ]

    second_replica.client.delete(f"/models/{model_ids[0]}").raise_for_status()
    assert find_files_containing(backend, marker)
    second_replica.client.delete(f"/models/{model_ids[1]}").raise_for_status()

    assert find_files_containing(backend, marker) == []
    assert marker not in first_replica.log + second_replica.log


def test_duplicate_fit_on_two_replicas_runs_once(first_replica, second_replica):
    records = make_patients(4, SLOW_FIT_ROWS)
    clients = [first_replica.client, second_replica.client] * 2

    responses = run_concurrently(lambda index: post_fit(clients[index], records, **SLOW_FIT), 4)

    assert sorted(response.status_code for response in responses) == [200, 200, 200, 201]
    assert all(response.json() == responses[0].json() for response in responses)
    events = [
        event
        for server in (first_replica, second_replica)
        for event in server.get_events("fit_ready") + server.get_events("fit_failed")
    ]
    assert [event["model_id"] for event in events].count(responses[0].json()["id"]) == 1


def test_duplicate_fit_does_not_undo_delete(first_replica, second_replica, backend):
    marker = secrets.token_hex(12)
    records = make_marked_patients(marker, 8, SLOW_FIT_ROWS)
    model_id = start_slow_fit(first_replica, records)

    with ThreadPoolExecutor() as executor, first_replica.pause_workers():
        duplicate = executor.submit(post_fit, second_replica.client, records, **SLOW_FIT)
        wait_until(lambda: get_metric(second_replica.client, "waiting_requests"))
        first_replica.client.delete(f"/models/{model_id}").raise_for_status()
        assert duplicate.result().status_code == 409

    assert model_id not in list_statuses(second_replica.client)
    assert find_files_containing(backend, marker) == []


def test_import_during_delete_succeeds(first_replica, second_replica):
    model_id = fit_fast_model(first_replica.client, make_patients(9))
    export = first_replica.client.get(f"/models/{model_id}/export").raise_for_status().content

    with ThreadPoolExecutor() as executor:
        deletions = executor.submit(
            lambda: [second_replica.client.delete(f"/models/{model_id}") for _ in range(5)]
        )
        while not deletions.done():
            post_import(first_replica.client, export).raise_for_status()


def kill_workers(server):
    for pid in server.list_child_pids():
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("seed", "kill_processes"), [(5, kill_workers), (6, Server.kill_main_process)]
)
def test_killed_fit_shows_as_failed_and_can_be_retried(
    first_replica, second_replica, seed, kill_processes
):
    records = make_patients(seed, SLOW_FIT_ROWS)
    model_id = start_slow_fit(first_replica, records)
    kill_processes(first_replica)

    wait_until(lambda: get_card(second_replica.client, model_id)["status"] != "fitting")
    assert get_card(second_replica.client, model_id)["status"] == "failed"
    assert fit_records(second_replica.client, records, **SLOW_FIT)["id"] == model_id
    assert query_memberships(second_replica.client, model_id)
