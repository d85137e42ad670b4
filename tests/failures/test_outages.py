"""A store that is stopped, unresponsive or full."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.api_helpers import (
    FAST_FIT,
    assert_problem,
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
)
from tests.redis_servers import RedisCluster, RedisSentinel, RedisServer, wait_until
from tests.servers import Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[RedisServer, RedisCluster])
def deployment(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("redis")) as redis, Server(redis.url) as server:
        model_id = fit_fast_model(server.client, make_patients(0))
        move_alias(server.client, "live", model_id).raise_for_status()
        yield redis, server


@contextmanager
def run_between(setup, teardown):
    setup()
    try:
        yield
    finally:
        teardown()


@pytest.mark.parametrize(("setup", "teardown"), [("kill", "start"), ("pause", "resume")])
def test_outage_serves_cached_models_and_rejects_writes(deployment, setup, teardown):
    redis, server = deployment
    expected = query_memberships(server.client, "live")
    model_id = fit_fast_model(server.client, make_patients(0))

    with run_between(getattr(redis, setup), getattr(redis, teardown)):
        wait_until(lambda: is_stale(server.client, "live"))
        assert query_memberships(server.client, "live") == expected
        server.client.get("/health/ready").raise_for_status()
        for response in (
            post_fast_fit(server.client, make_patients(1)),
            move_alias(server.client, "other", model_id),
            server.client.delete("/aliases/live"),
            post_queries(server.client, f"{'0' * 20}-{'0' * 12}"),
        ):
            assert response.status_code == 503
            assert "Retry-After" in response.headers

    wait_until(lambda: not is_stale(server.client, "live"))
    assert list_statuses(server.client) == {model_id: "ready"}
    fit_response = wait_until(
        lambda: (response := post_fast_fit(server.client, make_patients(1))).is_success and response
    )
    server.client.delete(fit_response.headers["Location"]).raise_for_status()


def test_queued_requests_return_503_when_store_hangs(deployment):
    redis, server = deployment

    with ThreadPoolExecutor() as executor, server.pause_workers():
        futures = [
            executor.submit(post_fast_fit, server.client, make_patients(0)),
            executor.submit(server.client.get, "/models/live/export"),
            executor.submit(server.client.post, "/models/import", content=b"any"),
        ]
        wait_until(lambda: get_metric(server.client, "waiting_requests") == 3)
        with run_between(redis.pause, redis.resume):
            assert [future.result(60).status_code for future in futures] == [503] * 3

    wait_until(lambda: not is_stale(server.client, "live"))


def test_full_redis_returns_507_without_corruption(deployment):
    redis, server = deployment
    deletable_model_id = fit_fast_model(server.client, make_patients(2))
    statuses_before = list_statuses(server.client)

    def make_limit_setter(size):
        return lambda: [node.client.config_set("maxmemory", size) for node in redis.nodes]

    with run_between(make_limit_setter(1), make_limit_setter(0)):
        response = post_fast_fit(server.client, make_patients(3))
        assert response.status_code == 507
        assert "maxmemory" in response.json()["detail"]
        assert_problem(post_fit(server.client, make_patients(3), wait=False, **FAST_FIT), 507)
        assert list_statuses(server.client) == statuses_before
        server.client.get("/models/live/export").raise_for_status()
        server.client.delete(f"/models/{deletable_model_id}").raise_for_status()

    server.client.delete(
        f"/models/{fit_fast_model(server.client, make_patients(3))}"
    ).raise_for_status()


def test_redis_that_becomes_volatile_accepts_no_models(deployment):
    redis, server = deployment

    def make_persistence_setter(value):
        return lambda: [node.client.config_set("appendonly", value) for node in redis.nodes]

    with run_between(make_persistence_setter("no"), make_persistence_setter("yes")):
        export = server.client.get("/models/live/export").raise_for_status().content
        for response in (
            post_fast_fit(server.client, make_patients(4)),
            post_import(server.client, export),
        ):
            assert "CONFIG SET appendonly yes" in assert_problem(response, 503)["detail"]


def test_volatile_redis_is_refused_unless_allowed(tmp_path):
    with RedisServer(tmp_path, appendonly="no") as redis:
        server = Server(redis.url)
        with run_between(lambda: server.start(wait=False), server.__exit__):
            assert server.process.wait(60) != 0
            assert "CONFIG SET appendonly yes" in server.log

        with Server(redis.url, allow_volatile_store=True) as server:
            model_id = fit_fast_model(server.client, make_patients(0))
            export = server.client.get(f"/models/{model_id}/export").content
            post_import(server.client, export).raise_for_status()
            assert server.get_events("store_unsafe")


def test_new_workers_reach_primary_while_sentinel_is_down(tmp_path):
    with (
        RedisServer(tmp_path / "redis") as redis,
        RedisSentinel(tmp_path / "sentinel", redis.port, "word") as sentinel,
        Server(sentinel.url) as server,
    ):
        sentinel.kill()
        redis.client.client_kill_filter(_type="normal")
        wait_until(lambda: server.client.get("/models").is_success)

        response = wait_until(
            lambda: (reply := post_fast_fit(server.client, make_patients(0))).is_success and reply
        )
        server.client.get(f"/models/{response.json()['id']}/export").raise_for_status()


def test_service_becomes_ready_when_store_starts(tmp_path):
    redis = RedisServer(tmp_path)
    server = Server(redis.url)
    with run_between(lambda: server.start(wait=False), server.__exit__):
        wait_until(lambda: server.get_events("store_away"))
        assert not server.is_ready()
        with redis:
            wait_until(server.is_ready)
            fit_fast_model(server.client, make_patients(0))


def test_disk_write_failure_causes_no_corruption(tmp_path):
    def make_limit_setter(size):
        sizes = (size, resource.RLIM_INFINITY)
        pids = [server.pid, *server.list_child_pids()]
        return lambda: [resource.prlimit(pid, resource.RLIMIT_FSIZE, sizes) for pid in pids]

    with Server(tmp_path) as server:
        model_id, large_table = (
            fit_fast_model(server.client, make_patients(0)),
            make_patients(1, row_count=20_000),
        )
        max_file_size = max(path.stat().st_size for path in tmp_path.glob("*.db")) + 150_000

        with run_between(
            make_limit_setter(max_file_size), make_limit_setter(resource.RLIM_INFINITY)
        ):
            response = post_fast_fit(server.client, large_table)
            assert response.status_code in (503, 507)
            assert "disk" in response.json()["detail"]
            server.client.get(f"/models/{model_id}/export").raise_for_status()

        statuses = list_statuses(server.client)
        assert [key for key, status in statuses.items() if status == "ready"] == [model_id]
        fit_fast_model(server.client, make_patients(2))
