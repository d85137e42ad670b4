"""A store that is emptied, restored or replaced while the service runs."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gapfield.app.store import open_store
from gapfield.app.store.redis import RECORDS_KEY
from tests.api_helpers import (
    fit_fast_model,
    get_metric,
    is_stale,
    list_statuses,
    make_patients,
    move_alias,
    post_fast_fit,
    post_fit,
    post_import,
    post_queries,
    query_memberships,
    query_model,
)
from tests.redis_servers import RedisServer, wait_until
from tests.servers import GAPFIELD_COMMAND, Server, build_environment
from tests.store.backends import create_backup, restore_backup

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis, Server(redis.url) as server:
        yield redis, server


def accept_store(server):
    subprocess.run(
        [*GAPFIELD_COMMAND, "accept-store"], env=build_environment(store=server.store), check=True
    )
    wait_until(lambda: get_metric(server.client, "stale_workers") == 0)
    assert get_metric(server.client, "store_replaced") == 0


def assert_replacement_is_reported(server, replace_store):
    model_id, expected = (
        query_model(server.client, "live")["model_id"],
        query_memberships(server.client, "live"),
    )
    export = server.client.get("/models/live/export").raise_for_status().content
    event_count = len(server.get_events("store_replaced"))

    replace_store()

    # The first request may arrive before the server polls the store again.
    for response in (
        move_alias(server.client, "other", model_id),
        post_import(server.client, export),
        post_fast_fit(server.client, make_patients(9)),
        server.client.delete("/aliases/live"),
        server.client.get("/models"),
    ):
        assert response.status_code == 503
    wait_until(lambda: get_metric(server.client, "store_replaced") == 1)
    assert len(server.get_events("store_replaced")) == event_count + 1
    assert is_stale(server.client, "live")
    assert query_memberships(server.client, "live") == expected
    server.client.get("/health/ready").raise_for_status()


def restart_without_data(redis):
    redis.kill()
    shutil.rmtree(redis.directory)
    redis.start()


@pytest.mark.parametrize("empty_store", [RedisServer.flush, restart_without_data])
def test_emptied_redis_is_rejected_until_accepted(deployment, empty_store):
    redis, server = deployment
    move_alias(
        server.client, "live", fit_fast_model(server.client, make_patients(0))
    ).raise_for_status()

    assert_replacement_is_reported(server, lambda: empty_store(redis))

    assert redis.client.dbsize() == 0
    accept_store(server)
    assert list_statuses(server.client) == {}
    assert post_queries(server.client, "live").status_code == 404


def test_redis_emptied_during_fit_returns_503(deployment):
    redis, server = deployment
    wait_until(lambda: not server.list_worker_pids())  # a new worker has observed no identity

    with ThreadPoolExecutor() as executor:
        future = executor.submit(post_fit, server.client, make_patients(5, row_count=3000))
        wait_until(lambda: redis.client.hscan(RECORDS_KEY, match="fit/*", count=999)[1])
        redis.flush()
        response = future.result()

    accept_store(server)
    assert response.status_code == 503
    assert "was emptied" in response.json()["detail"]


def test_older_backup_moves_no_alias_until_accepted(deployment):
    redis, server = deployment
    old_id, new_id = (
        fit_fast_model(server.client, make_patients(0)),
        fit_fast_model(server.client, make_patients(1)),
    )
    move_alias(server.client, "live", old_id).raise_for_status()
    backup = create_backup(redis)
    move_alias(server.client, "live", new_id).raise_for_status()

    assert_replacement_is_reported(server, lambda: restore_backup(redis, backup))

    accept_store(server)
    assert query_model(server.client, "live")["model_id"] == old_id
    fit_fast_model(server.client, make_patients(2))


def test_deleted_sqlite_file_is_reported_and_not_recreated(tmp_path):
    with Server(tmp_path) as server:
        move_alias(
            server.client, "live", fit_fast_model(server.client, make_patients(0))
        ).raise_for_status()

        assert_replacement_is_reported(server, (tmp_path / "models.db").unlink)

        assert not (tmp_path / "models.db").exists()
    with closing(open_store(server.store)) as restarted_store:
        assert restarted_store.aliases.list_aliases() == []
