"""SIGKILL at random times. `KILLS=100 pytest tests/failures/test_kills.py` is the long run."""

import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import httpx
import pytest

from gapfield.app.store import open_store
from gapfield.core.methods import METHODS
from gapfield.core.model.model_file import ModelFile
from tests.api_helpers import (
    fit_records,
    list_statuses,
    make_patients,
    post_fit,
    post_queries,
    query_memberships,
)
from tests.redis_servers import wait_until
from tests.servers import COMPILE_TIMEOUT_SECONDS, Server
from tests.store.backends import BACKEND_TYPES, read_chunks
from tests.store.helpers import collect_garbage_after_retention, list_record_keys

pytestmark = pytest.mark.slow

CASES = [("sqlite", "service"), ("redis", "service"), ("redis", "store"), ("cluster", "store")]
KILLS_PER_CASE = int(os.environ.get("KILLS", 4)) // len(CASES)
CLIENT_COUNT = 3


class LoadGenerator:
    """Fits and deletes models continuously, and records the acknowledged operations."""

    def __init__(self, server):
        self.server = server
        self.kept_ids = set()
        self.deleted_ids = set()
        self.seeds = itertools.count(1)
        self.stop_event = threading.Event()

    def run_client(self, rng):
        with suppress(httpx.TransportError):
            while not self.stop_event.is_set():
                records = make_patients(next(self.seeds))
                # Two models of one dataset, so that deletes also cover shared datasets.
                for k in (3, 5):
                    model_id = self._fit_model(records, k)
                    if model_id and rng.random() < 0.6:
                        self._delete_model(model_id)

    def _fit_model(self, records, k):
        options = {"k": k, "alpha": 0.25}
        response = post_fit(self.server.client, records, method="fwpd", options=options)
        assert response.status_code in (201, 503), response.text
        if response.is_success:
            self.kept_ids.add(model_id := response.json()["id"])
            return model_id
        time.sleep(0.05)
        return None

    def _delete_model(self, model_id):
        self.kept_ids.remove(model_id)  # without a response, either outcome is valid
        response = self.server.client.delete(f"/models/{model_id}")
        assert response.status_code in (204, 503), response.text
        if response.is_success:
            self.deleted_ids.add(model_id)


def kill_under_load(load, target, rng):
    load.stop_event.clear()
    deleted_count = len(load.deleted_ids)
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        futures = [executor.submit(load.run_client, rng) for _ in range(CLIENT_COUNT)]
        try:
            wait_until(lambda: len(load.deleted_ids) > deleted_count, COMPILE_TIMEOUT_SECONDS)
            time.sleep(rng.uniform(0, 0.5))
            target.kill()
        finally:
            load.stop_event.set()
            for future in futures:
                future.result()
    target.start()


def assert_consistent(server, load):
    wait_until(lambda: server.client.get("/models").is_success)
    ready_ids = {
        model_id for model_id, status in list_statuses(server.client).items() if status == "ready"
    }
    assert load.kept_ids <= ready_ids
    assert not load.deleted_ids & ready_ids
    for model_id in ready_ids:
        # An export reads the store, whereas a prediction could use the cache.
        export = wait_until(partial(try_export, server, model_id))
        assert ModelFile.from_bytes(export).dataset
        post_queries(server.client, model_id).raise_for_status()


def try_export(server, model_id):
    response = server.client.get(f"/models/{model_id}/export")
    return None if response.status_code == 503 else response.raise_for_status().content


@pytest.mark.parametrize(("backend_name", "target_name"), CASES)
def test_kill_loses_no_acknowledged_write_and_exposes_no_partial_write(
    tmp_path, backend_name, target_name
):
    rng = random.Random(0)
    with BACKEND_TYPES[backend_name](tmp_path) as backend:
        with Server(backend.url) as server:
            load = LoadGenerator(server)
            for _ in range(KILLS_PER_CASE):
                target = server if target_name == "service" else rng.choice(backend.nodes)
                kill_under_load(load, target, rng)
                if backend_name == "cluster":
                    wait_until(backend.is_up)
                assert_consistent(server, load)
        print(f"{len(load.kept_ids)} models kept, {len(load.deleted_ids)} deleted")

        with closing(open_store(backend.url)) as store:
            store.models.expire_models(-1)
            store.fits.delete_expired_records(-3600)
            collect_garbage_after_retention(store)
            assert list_record_keys(store) == []
        assert read_chunks(backend) == {}


@pytest.mark.parametrize("backend_name", ["sqlite", "redis"])
def test_memberships_are_unchanged_after_kill_and_restart(tmp_path, backend_name):
    with BACKEND_TYPES[backend_name](tmp_path) as backend, Server(backend.url) as server:
        model_ids = [
            fit_records(server.client, make_patients(0), method=method)["id"] for method in METHODS
        ]
        expected = [query_memberships(server.client, model_id) for model_id in model_ids]

        server.kill()
        if backend_name == "redis":
            backend.kill()
            backend.start()
        server.start()

        assert [query_memberships(server.client, model_id) for model_id in model_ids] == expected
