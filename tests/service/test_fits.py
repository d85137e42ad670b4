"""The fit queue. These tests pause its workers with SIGSTOP."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gapfield.app.store import open_store
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_metric,
    get_warnings_by_code,
    list_model_ids,
    make_patients,
    post_fit,
    post_predict,
    request_predictions,
    to_csv,
    wait_for_fit,
)
from tests.redis_servers import wait_until
from tests.servers import Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with small queues."""
    with Server(
        tmp_path_factory.mktemp("store"), max_queued_fits=2, max_waiting_requests=1
    ) as server:
        yield server


def start_paused_fit(server, seed):
    """Return the card of a fit whose worker is paused."""
    card = assert_success(
        post_fit(server.client, make_patients(seed, row_count=20_000), wait=False), 202
    )
    server.pause_busy_worker()
    return card


def test_fit_queue_is_bounded_and_delete_stops_fit(server):
    client = server.client
    existing_card = fit_records(client, make_patients(900))
    existing_ids, stopped_count = (
        list_model_ids(client),
        get_metric(client, "fits_total", outcome="stopped"),
    )
    queued_cards = (
        start_paused_fit(server, 901),
        post_fit(client, make_patients(902), wait=False).json(),
    )
    assert (
        "GAPFIELD_MAX_QUEUED_FITS"
        in assert_problem(post_fit(client, make_patients(903)), 503)["detail"]
    )
    assert fit_records(client, make_patients(900)) == existing_card
    assert (
        "being fitted" in assert_problem(post_predict(client, queued_cards[0], []), 409)["detail"]
    )
    for card in reversed(queued_cards):
        client.delete(f"/models/{card['id']}").raise_for_status()
    wait_until(lambda: get_metric(client, "queued_fits") == 0)
    assert list_model_ids(client) == existing_ids
    assert get_metric(client, "fits_total", outcome="stopped") == stopped_count + 2
    assert 'gapfield_fits_total{outcome="failed"} 0.0' in client.get("/metrics").text
    assert_success(post_fit(client, make_patients(903)), 201)


@pytest.mark.parametrize("stays_connected", [True, False])
def test_waiting_duplicate_ends_on_delete_or_disconnect(server, stays_connected):
    client, card = server.client, start_paused_fit(server, 907)
    table = to_csv(make_patients(907, row_count=20_000)).encode()
    with server.begin_post("/models?target=outcome", len(table), table, "text/csv") as duplicate:
        wait_until(lambda: len(server.list_worker_pids()) > 1)
        wait_until(lambda: get_metric(client, "waiting_requests") == 1)
        if not stays_connected:
            duplicate.close()
            wait_until(lambda: get_metric(client, "waiting_requests") == 0)
            assert get_metric(client, "bytes_in_flight") == 0
        client.delete(f"/models/{card['id']}").raise_for_status()
        assert not stays_connected or duplicate.recv(4096).startswith(b"HTTP/1.1 409")
    wait_until(lambda: get_metric(client, "queued_fits") == 0)
    assert card["id"] not in list_model_ids(client)


def test_existing_model_card_describes_current_request(server):
    first_records = [record | {"site": "north"} for record in make_patients(908)]
    second_records = [record | {"site": None} for record in make_patients(908)]
    first_records[0]["age"], second_records[0]["age"] = "?", "unreadable"
    stored_card = assert_success(post_fit(server.client, first_records), 201)
    second_card = assert_success(post_fit(server.client, second_records, bad_values="missing"), 200)
    assert second_card["id"] == stored_card["id"]
    assert [card["ignored"][0]["reason"] for card in (stored_card, second_card)] == [
        "constant",
        "all missing",
    ]
    assert get_warnings_by_code(second_card).keys() ^ get_warnings_by_code(stored_card).keys() == {
        "bad_values",
        "missing_values",
    }


def test_small_predictions_succeed_while_large_requests_get_503(server):
    client = server.client
    card = fit_records(client, make_patients(900))
    path, table = f"/models/{card['id']}/predict", to_csv(make_patients())
    with ThreadPoolExecutor() as executor:
        with server.pause_workers():
            future = executor.submit(client.post, path, content=table)
            wait_until(lambda: get_metric(client, "waiting_requests") == 1)
            assert (
                "WAITING_REQUESTS"
                in assert_problem(client.post(path, content=table), 503)["detail"]
            )
            request_predictions(client, card, [{"age": 50}])
        assert_success(future.result())


def test_single_record_is_explained_without_worker(server):
    client, record = server.client, {"age": 50}
    card = fit_records(client, make_patients(900))
    batch_predictions = request_predictions(client, card, [record] * 200, "explain")["predictions"]
    with server.pause_workers():
        assert (
            request_predictions(client, card, [record], "explain")["predictions"]
            == batch_predictions[:1]
        )


def test_disconnected_client_leaves_queue(server):
    client, table = server.client, to_csv(make_patients()).encode()
    path = f"/models/{fit_records(client, make_patients(900))['id']}/predict"
    with server.pause_workers():
        for _ in range(3):
            with server.begin_post(path, len(table), table, "text/csv"):
                wait_until(lambda: get_metric(client, "waiting_requests") == 1)
            wait_until(lambda: get_metric(client, "waiting_requests") == 0)
    assert len(assert_success(client.post(path, content=table))["predictions"]) == len(
        make_patients()
    )
    assert not server.get_events("fault")


def test_shutdown_drains_fits_until_timeout(tmp_path):
    with Server(tmp_path, shutdown_seconds=600) as server:
        client = server.client
        short_fit = assert_success(
            post_fit(client, make_patients(905, row_count=2000), wait=False), 202
        )
        assert server.stop() == 0
        server.settings["shutdown_seconds"] = 1
        server.start()
        assert wait_for_fit(client, short_fit)["status"] == "ready"

        with server.begin_post(f"/models/{short_fit['id']}/predict", 50, b"{") as connection:
            paused_fit = start_paused_fit(server, 906)
            assert server.stop() == 0
            assert connection.recv(4096).startswith(b"HTTP/1.1 503")
    with closing(open_store(server.store)) as store:
        assert "shut down" in store.models.get_entry(paused_fit["id"]).failure["detail"]
