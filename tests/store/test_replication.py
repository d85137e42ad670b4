"""Redis replication: failovers, and purging deleted rows from every replica."""

import secrets
from contextlib import ExitStack, closing, suppress

import pytest
from structlog.testing import capture_logs

from gapfield.app.errors import StoreReplacedError, StoreUnavailableError
from gapfield.app.store import open_store, redis, redis_connection
from tests.redis_servers import (
    HOST,
    RedisCluster,
    RedisSentinel,
    RedisServer,
    TcpProxy,
    wait_until,
)
from tests.store.backends import VALKEY_PARAM, find_files_containing, read_chunks
from tests.store.helpers import add_model, list_record_keys, run_concurrently

pytestmark = pytest.mark.slow


@pytest.fixture(params=[RedisServer, VALKEY_PARAM])
def server_pair(request, tmp_path):
    with (
        request.param(tmp_path / "old") as old_primary,
        request.param(tmp_path / "new") as new_primary,
    ):
        new_primary.replicate_from(old_primary)
        yield old_primary, new_primary


@pytest.fixture
def sentinel(tmp_path, server_pair):
    with RedisSentinel(tmp_path / "sentinel", server_pair[0].port, "sentinel-secret") as sentinel:
        list_replicas = sentinel.client.sentinel_slaves
        wait_until(
            lambda: [
                replica
                for replica in list_replicas("models")
                if replica["master-link-status"] == "ok"
            ]
        )
        yield sentinel


def try_add_model(store, model_id):
    with suppress(StoreUnavailableError):
        return add_model(store, model_id, model=model_id.encode())


def test_calls_succeed_after_failover_behind_proxy(server_pair, monkeypatch):
    old_primary, new_primary = server_pair
    monkeypatch.setattr(redis_connection, "RECONNECT_SECONDS", 3600)
    with TcpProxy(old_primary) as proxy, closing(open_store(proxy.url)) as store:
        run_concurrently(
            lambda index: add_model(store, f"m{index}")
        )  # so that there are several connections
        new_primary.wait_for_replication(old_primary)
        new_primary.client.replicaof("NO", "ONE")
        old_primary.replicate_from(new_primary)
        proxy.target = new_primary

        assert add_model(store, "after", model=b"after")[1]
        assert len(store.models.list_entries(None, 20).entries) == 9


def test_client_leaves_primary_that_was_not_demoted(server_pair):
    old_primary, new_primary = server_pair
    with TcpProxy(old_primary) as proxy, closing(open_store(proxy.url)) as store:
        add_model(store, "m")
        new_primary.wait_for_replication(old_primary)
        new_primary.client.replicaof("NO", "ONE")
        with closing(open_store(new_primary.url)) as other_store:
            add_model(other_store, "after")
        proxy.target = new_primary

        assert wait_until(lambda: store.models.get_entry("after"))


def test_failover_with_lost_write_is_reported(server_pair):
    old_primary, new_primary = server_pair
    with TcpProxy(old_primary) as proxy, closing(open_store(proxy.url)) as store:
        add_model(store, "m")
        new_primary.wait_for_replication(old_primary)
        new_primary.client.replicaof("NO", "ONE")
        add_model(store, "lost")
        old_primary.replicate_from(new_primary)
        proxy.target = new_primary

        with pytest.raises(StoreReplacedError, match="rolled back"):
            store.read_revision()


def test_writes_are_not_acknowledged_without_replica(server_pair, monkeypatch):
    primary, replica = server_pair
    with closing(open_store(primary.url)) as store:
        add_model(store, "m")
        add_model(store, "spare")
        assert read_chunks(replica) == read_chunks(primary)
        monkeypatch.setattr(redis, "REPLICA_TIMEOUT_SECONDS", 0)
        replica.pause()

        for operation in (
            lambda: add_model(store, "new"),
            lambda: add_model(store, "m"),
            lambda: store.models.rename_model("m", "name"),
            lambda: store.aliases.move_alias("live", "m", None),
            lambda: store.aliases.move_alias("live", "m", "m"),  # a retry, which writes nothing
            lambda: store.aliases.delete_alias("live"),
            lambda: store.models.delete_model("spare"),
        ):
            with pytest.raises(StoreUnavailableError, match="waiting for a Redis replica"):
                operation()
        assert store.models.read_model("m")[0] == b"model"
        assert store.models.get_entry("new") is None

        monkeypatch.undo()
        replica.resume()
        primary.client.config_set("maxmemory", 1)
        store.aliases.move_alias("live", "m", None)
        assert replica.client.hexists(redis.RECORDS_KEY, "alias/live")


def test_cluster_waits_for_replica_of_chunk_node(tmp_path, monkeypatch):
    with RedisCluster(tmp_path) as cluster, closing(open_store(cluster.url)) as store:
        add_model(store, "m", "v2")
        [primary] = [node for node in cluster.nodes if node.client.keys("*{v2}*")]
        assert not primary.client.keys("*catalog*")
        with cluster.add_replica(primary) as replica:
            add_model(store, "second", "v2")
            assert replica.client.dbsize() == primary.client.dbsize()
            monkeypatch.setattr(redis, "REPLICA_TIMEOUT_SECONDS", 0)
            replica.pause()

            with pytest.raises(StoreUnavailableError, match=f"replica of {HOST}:{primary.port}"):
                add_model(store, "third", "v2")


def test_user_without_wait_permission_writes_with_warning(server_pair):
    server_pair[0].client.execute_command("ACL", "SETUSER", "default", "-wait")
    with closing(open_store(server_pair[0].url)) as store:
        [risk] = store.check_configuration()
        assert "allow the command WAIT" in risk
        assert add_model(store, "m")[1]


@pytest.mark.parametrize(("stop", "restart"), [("kill", "start"), ("pause", "resume")])
def test_store_works_while_sentinel_is_down(server_pair, sentinel, monkeypatch, stop, restart):
    marker = secrets.token_hex(16)
    monkeypatch.setattr(redis_connection, "RECONNECT_SECONDS", 0)
    with closing(open_store(sentinel.url)) as store:
        add_model(store, "m", dataset=marker.encode())
        getattr(sentinel, stop)()

        assert store.models.read_model("m")[0] == b"model"
        assert add_model(store, "new", "v2")[1]
        with capture_logs() as logs:
            store.models.delete_model("m")
        assert [line["event"] for line in logs] == ["erasure_pending"]
        assert find_files_containing(server_pair[0], marker) == []

        getattr(sentinel, restart)()
        wait_until(lambda: store.collect_garbage() or "loose" not in str(list_record_keys(store)))
        assert find_files_containing(server_pair[1], marker) == []


def test_demoted_primary_is_not_read_while_sentinel_is_down(server_pair, sentinel):
    old_primary, new_primary = server_pair
    with closing(open_store(sentinel.url)) as store:
        add_model(store, "m")
        sentinel.kill()
        new_primary.client.replicaof("NO", "ONE")
        old_primary.replicate_from(new_primary)

        with pytest.raises(StoreUnavailableError, match="replica"):
            store.read_revision()


def test_redis_replica_is_never_read(server_pair):
    with (
        closing(open_store(server_pair[1].url)) as store,
        pytest.raises(StoreUnavailableError, match="replica"),
    ):
        store.read_revision()


def test_sentinel_failover(server_pair, sentinel):
    old_primary, new_primary = server_pair
    with closing(open_store(sentinel.url)) as store:
        assert store.check_configuration() == []
        assert "sentinel-secret" not in store.name
        add_model(store, "m")
        new_primary.wait_for_replication(old_primary)

        old_primary.kill()

        assert wait_until(lambda: try_add_model(store, "after"))
        assert store.models.read_model("m")[0] == b"model"
        assert b"after" in read_chunks(new_primary).values()


def test_delete_purges_sentinel_replicas(server_pair, sentinel):
    marker = secrets.token_hex(16)
    with closing(open_store(sentinel.url.replace("/models", "/models/3"))) as store:
        add_model(store, "m", dataset=marker.encode())
        wait_until(lambda: find_files_containing(server_pair[1], marker))
        assert "db3" in server_pair[0].client.info("keyspace")

        store.models.delete_model("m")

    assert (
        find_files_containing(server_pair[0], marker)
        + find_files_containing(server_pair[1], marker)
        == []
    )


@pytest.mark.parametrize("url_part", ["sentinel-secret", "models"])
def test_wrong_sentinel_password_or_service_is_reported(sentinel, url_part):
    raises_unavailable = pytest.raises(
        StoreUnavailableError, match="service name and sentinel_password"
    )
    with closing(open_store(sentinel.url.replace(url_part, "wrong"))) as store, raises_unavailable:
        store.check_configuration()


def test_cluster_failover(tmp_path):
    with (
        RedisCluster(tmp_path, cluster_node_timeout=1000) as cluster,
        closing(open_store(f"{cluster.url},{HOST}:{cluster.nodes[1].port}")) as store,
    ):
        add_model(store, "m")
        [primary] = [node for node in cluster.nodes if node.client.keys("*catalog*")]
        with cluster.add_replica(primary):
            primary.kill()

            assert wait_until(lambda: try_add_model(store, "after"))
            assert store.models.read_model("m")[0] == b"model"


def test_stopped_cluster_replica_delays_only_its_own_purge(tmp_path):
    def count_rewrites():
        return [node.client.info("persistence")["aof_rewrites"] for node in cluster.nodes]

    marker = secrets.token_hex(16)
    with ExitStack() as stack:
        cluster = stack.enter_context(RedisCluster(tmp_path))
        store = stack.enter_context(closing(open_store(cluster.url)))
        for index in range(12):
            add_model(store, f"m{index}", f"v{index}", dataset=marker.encode())
        # The store connected before these replicas existed. They get the rows in a snapshot.
        stopped_replica, *running_replicas = [
            stack.enter_context(cluster.add_replica(node)) for node in cluster.nodes
        ]
        assert all(
            find_files_containing(node, marker)
            for node in (*cluster.nodes, stopped_replica, *running_replicas)
        )
        stopped_replica.kill()

        with capture_logs() as logs:
            store.models.expire_models(-1)
            store.collect_garbage()

        assert not any(
            find_files_containing(node, marker) for node in (*cluster.nodes, *running_replicas)
        )
        assert [(line["event"], line["servers"]) for line in logs] == [
            ("erasure_pending", [f"{HOST}:{stopped_replica.port}"])
        ]
        counts_before = count_rewrites()
        store.collect_garbage()
        assert count_rewrites() == counts_before

        stopped_replica.start()
        wait_until(lambda: store.collect_garbage() or not list_record_keys(store))
        assert find_files_containing(cluster, marker) == []
