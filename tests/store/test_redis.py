import re
import secrets
import subprocess
import traceback
from contextlib import ExitStack, closing, suppress

import pytest
from structlog.testing import capture_logs

from gapfield.app.errors import StoreFullError, StoreUnavailableError, UnusableStoreError
from gapfield.app.store import open_store
from gapfield.app.store.blobs import CHUNK_BYTES
from tests.redis_servers import (
    HOST,
    RedisCluster,
    RedisSentinel,
    RedisServer,
    TcpProxy,
    reserve_port,
    wait_until,
)
from tests.store.backends import CLUSTER_PARAM, VALKEY_PARAM, find_files_containing, read_chunks
from tests.store.helpers import add_model, inject_after_call, list_record_keys

PASSWORD = "s3cret/#"
ENCODED_PASSWORD = "s3cret%2F%23"


@pytest.fixture(scope="module", params=[RedisServer, CLUSTER_PARAM, VALKEY_PARAM])
def running_backend(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("redis")) as backend:
        yield backend


def try_read_model(store):
    with suppress(StoreUnavailableError):
        return store.models.read_model("m")


def get_error_detail(error_type, url):
    with pytest.raises(error_type) as raised, closing(open_store(url)) as store:
        store.check_configuration()
    assert "s3cret" not in "".join(traceback.format_exception(raised.value, limit=0))
    return raised.value.detail


def test_killed_server_is_unavailable_and_loses_nothing(store, backend):
    add_model(store, "m")
    backend.kill()
    try:
        with pytest.raises(StoreUnavailableError):
            add_model(store, "rejected")
        get_error_detail(StoreUnavailableError, backend.url)
    finally:
        backend.start()

    assert wait_until(lambda: try_read_model(store))[0] == b"model"
    assert store.models.get_entry("rejected") is None


@pytest.mark.slow
def test_paused_server_is_unavailable_until_resumed(store, other_store, backend):
    add_model(store, "m")
    wait_until(lambda: try_read_model(other_store))
    backend.pause()
    try:
        with pytest.raises(StoreUnavailableError, match="unavailable"):
            other_store.read_revision()
    finally:
        backend.resume()

    assert wait_until(lambda: try_read_model(other_store))[0] == b"model"


def test_full_server_rejects_models_but_allows_deletes(store, backend):
    add_model(store, "m")
    chunks_before = read_chunks(backend)
    for node in backend.nodes:
        node.client.config_set("maxmemory", 1)
    try:
        with pytest.raises(StoreFullError, match="maxmemory"):
            add_model(store, "large", model=bytes(3 * CHUNK_BYTES))
        with pytest.raises(StoreFullError, match="maxmemory"):
            store.require_capacity("v2")
        assert read_chunks(backend) == chunks_before
        store.aliases.move_alias("live", "m", None)
        store.aliases.delete_alias("live")
        store.models.delete_model("m")
        assert read_chunks(backend) == {}
    finally:
        for node in backend.nodes:
            node.client.config_set("maxmemory", 0)


def test_datasets_are_sharded_over_all_nodes(store, backend):
    for index in range(12):
        add_model(store, f"m{index}", f"v{index}")

    assert all(node.client.keys("gapfield:{v*") for node in backend.nodes)
    assert store.check_configuration() == []


def test_lost_blobs_are_logged_and_dataset_is_uploaded_again(store, backend):
    add_model(store, "m")
    store.aliases.move_alias("live", "m", None)
    with capture_logs() as logs:
        store.collect_garbage()
        for node in backend.nodes:
            for key in node.client.scan_iter(_type="string"):
                node.client.delete(key)
        store.collect_garbage()
    assert [(line["event"], line["model_id"]) for line in logs] == [("model_lost", "m")]

    add_model(store, "new")

    store.aliases.move_alias("live", "new", "m")
    store.models.delete_model("m")
    assert store.models.read_dataset("v1") == b"rows"
    store.aliases.delete_alias("live")
    store.models.delete_model("new")
    assert read_chunks(backend) == {}


def test_wrong_scheme_is_reported(backend):
    address = backend.url.partition("://")[2]
    if isinstance(backend, RedisServer):
        assert "not a cluster" in get_error_detail(UnusableStoreError, f"redis+cluster://{address}")
    else:
        for node in backend.nodes:
            assert "is a cluster" in get_error_detail(UnusableStoreError, node.url)


def test_delete_purges_snapshots(tmp_path):
    marker = secrets.token_hex(16)
    with (
        RedisServer(tmp_path, save="3600 1") as server,
        closing(open_store(server.url)) as store,
    ):
        add_model(store, "m", dataset=marker.encode())
        server.client.save()
        assert len(find_files_containing(server, marker)) == 2

        store.models.delete_model("m")

        assert find_files_containing(server, marker) == []


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"appendonly": "no"}, "set appendonly to yes"),
        ({"appendfsync": "everysec"}, "set appendfsync to always"),
        ({"maxmemory": "1gb", "maxmemory_policy": "allkeys-lru"}, "noeviction"),
    ],
)
def test_unsafe_settings_are_reported(tmp_path, settings, advice):
    with RedisServer(tmp_path, **settings) as server, closing(open_store(server.url)) as store:
        [risk] = store.check_configuration()
    assert advice in risk


@pytest.mark.parametrize("backend_type", [RedisServer, CLUSTER_PARAM, VALKEY_PARAM])
@pytest.mark.parametrize(
    "settings", [{"appendonly": "no"}, {"maxmemory": "1gb", "maxmemory_policy": "allkeys-lfu"}]
)
def test_volatile_server_is_rejected_until_advised_commands_run(tmp_path, backend_type, settings):
    with backend_type(tmp_path, **settings) as server, closing(open_store(server.url)) as store:
        with pytest.raises(UnusableStoreError, match="GAPFIELD_ALLOW_VOLATILE_STORE"):
            store.require_durability("v1")
        for node in server.nodes:
            with pytest.raises(UnusableStoreError, match=f"{HOST}:{node.port}") as raised:
                store.require_durability()
            for name, value in re.findall(r"CONFIG SET (\S+) (\w+)", raised.value.detail):
                node.client.config_set(name, value)

        store.require_durability()
        assert store.check_configuration() == []


@pytest.mark.parametrize(
    "settings",
    [
        {"appendfsync": "everysec"},
        {"maxmemory_policy": "allkeys-lru"},
        {"maxmemory": "1gb", "maxmemory_policy": "volatile-lru"},
        {"appendonly": "no", "disabled_commands": ["INFO"]},
    ],
)
def test_server_that_is_not_known_to_be_volatile_is_accepted(tmp_path, settings):
    with RedisServer(tmp_path, **settings) as server, closing(open_store(server.url)) as store:
        store.require_durability()
        store.require_durability("v1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node_count", "endpoint_type"), [(1, "ip"), (1, "unknown-endpoint"), (3, "unknown-endpoint")]
)
def test_delete_purges_cluster_with_empty_endpoints(tmp_path, node_count, endpoint_type):
    marker = secrets.token_hex(16)
    with (
        RedisCluster(tmp_path, node_count, cluster_preferred_endpoint_type=endpoint_type) as redis,
        closing(open_store(redis.url)) as store,
        capture_logs() as logs,
    ):
        add_model(store, "m", dataset=marker.encode())
        store.models.delete_model("m")

        assert logs == []
        assert list_record_keys(store) == ["deletion/m"]
        assert find_files_containing(redis, marker) == []


def test_upload_with_lost_chunk_is_not_committed(store, backend):
    def delete_chunks():
        for key in read_chunks(backend):
            store._backend.delete_chunk(key.removeprefix("gapfield:"))

    inject_after_call(store, "put_chunk", delete_chunks)

    with pytest.raises(StoreUnavailableError, match="lost a part"):
        add_model(store, "m", model=bytes(2 * CHUNK_BYTES))
    assert store.models.get_entry("m") is None


def assert_works_without_purge(url, server):
    with closing(open_store(url)) as store, capture_logs() as logs:
        risks = store.check_configuration()
        add_model(store, "m")
        store.aliases.move_alias("live", "m", None)
        assert store.models.read_model("m")[0] == b"model"
        store.aliases.delete_alias("live")
        store.models.delete_model("m")

        assert any("does not expose its settings" in risk for risk in risks)
        assert [line["event"] for line in logs] == ["erasure_refused"]
        assert list_record_keys(store) == ["deletion/m"]
    assert not any(node.client.scan(_type="string", call_count=999)[1] for node in server.nodes)


@pytest.mark.parametrize("backend_type", [RedisServer, CLUSTER_PARAM, VALKEY_PARAM])
@pytest.mark.parametrize(
    "rules",
    [
        "~* +@all -@admin",
        "~* +@all -@dangerous",
        "~gapfield:* +eval +time +get +set +exists +del +hget +hset +hdel +zadd +zrem +zrangebylex "
        "+command +cluster|slots",
    ],
    ids=["no-admin", "no-dangerous", "minimal"],
)
def test_user_without_admin_commands_works_with_warnings(tmp_path, backend_type, rules):
    with backend_type(tmp_path) as server:
        for node in server.nodes:
            node.client.execute_command("ACL", "SETUSER", "app", "on", ">word", *rules.split())
        assert_works_without_purge(server.url.replace("://", "://app:word@"), server)


@pytest.mark.parametrize(
    "disabled_commands",
    ["BGREWRITEAOF BGSAVE CONFIG SAVE", "BGREWRITEAOF BGSAVE CONFIG CLIENT CLUSTER COMMAND INFO"],
)
def test_server_with_disabled_commands_works(tmp_path, disabled_commands):
    with RedisServer(tmp_path, disabled_commands.split()) as server:
        assert_works_without_purge(server.url, server)


@pytest.mark.parametrize("field", [b"maxmemory", b"aof_", b"rdb_", b"aof_enabled"])
def test_server_with_incomplete_info_works(tmp_path, field):
    with (
        RedisServer(tmp_path, ["BGREWRITEAOF", "BGSAVE"], maxmemory="1gb") as server,
        TcpProxy(server, lambda reply: reply.replace(field, field.upper())) as proxy,
        closing(open_store(proxy.url)) as store,
    ):
        assert len(store.check_configuration()) == (field != b"rdb_")
        add_model(store, "m")
        store.models.delete_model("m")
        assert list_record_keys(store) == ["deletion/m"]


@pytest.mark.parametrize("backend_type", [RedisServer, VALKEY_PARAM])
@pytest.mark.parametrize("rule", ["-eval", "-hget", "resetkeys"])
def test_permission_error_is_distinct_from_authentication_error(tmp_path, backend_type, rule):
    with backend_type(tmp_path) as server:
        server.client.execute_command("ACL", "SETUSER", "default", rule)
        assert "denies the URL's user a command or a key" in get_error_detail(
            UnusableStoreError, server.url
        )


@pytest.mark.parametrize("backend_type", [RedisServer, CLUSTER_PARAM])
def test_password_works_and_is_redacted(tmp_path, backend_type):
    with backend_type(tmp_path, requirepass=PASSWORD) as server:
        url = server.url.replace("://", f"://:{ENCODED_PASSWORD}@")
        with closing(open_store(url)) as store:
            assert add_model(store, "m")[1]
            assert store.name == server.url
        assert "password" in get_error_detail(UnusableStoreError, server.url)
        assert "password" in get_error_detail(
            UnusableStoreError, url.replace(ENCODED_PASSWORD, "s3cret")
        )
        assert "unknown option" in get_error_detail(UnusableStoreError, f"{url}?color=red")
    get_error_detail(StoreUnavailableError, url)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret/x@127.0.0.1:1",
        "redis://s3cret:1#x@127.0.0.1:1",
        "redis://s3cret:1?x@127.0.0.1:1",
        "redis://:s3cret@127.0.0.1:port",
        "redis://:s3cret@127.0.0.1:1/models",
        "redis://:s3cret@:1",
        "redis://127.0.0.1:1,127.0.0.1:2",
        "redis+cluster://127.0.0.1:1/3",
        "redis+sentinel://:s3cret@127.0.0.1:1",
        "redis+sentinel://s3cret:1/x@127.0.0.1:1",
        "redis+sentinel://127.0.0.1:1/models/first",
        "rediss://:s3cret@127.0.0.1:1?ssl_ca_certs=absent.pem",
    ],
)
def test_malformed_url_is_rejected_before_connecting(url):
    with pytest.raises(UnusableStoreError) as raised:
        open_store(url)
    assert "s3cret" not in raised.value.detail


@pytest.mark.parametrize(
    "url_template", ["redis://{}", "redis+cluster://{}", "redis+sentinel://{}/models"]
)
@pytest.mark.parametrize(
    "option", ["ssl=true", "ssl", "ssl_ca_certs=", "ssl_ca_certs=ca.pem", "ssl_cert_reqs=none"]
)
def test_tls_option_requires_tls_scheme(url_template, option):
    with pytest.raises(UnusableStoreError, match="rediss"):
        open_store(f"{url_template.format('127.0.0.1:1')}?{option}")


@pytest.mark.parametrize(
    "option",
    [
        "decode_responses=true",
        "decode_responses=false",
        "encoding=utf-16",
        "retry=3",
        "credential_provider=x",
        "port=2",
        "protocol=4",
        "socket_timeout=-1",
        "socket_connect_timeout=inf",
        "max_connections=0",
        f"ssl_ca_certs={__file__}",
        f"ssl_certfile={__file__}",
        f"ssl_keyfile={__file__}",
        "ssl_ca_path=absent",
        "ssl_ca_data=text",
        "ssl_cert_reqs=yes",
        "ssl_ciphers=none",
        "ssl_min_version=1",
    ],
    ids=lambda option: option.replace(__file__, "FILE"),
)
def test_invalid_option_is_named_before_connecting(option):
    with pytest.raises(UnusableStoreError, match=f"option {option.partition('=')[0]}"):
        open_store(f"rediss://{HOST}:1?{option}")


@pytest.mark.parametrize("protocol", [2, 3])
def test_supported_options_work(backend, protocol):
    query = (
        f"protocol={protocol}&client_name=app&socket_timeout=9&socket_connect_timeout=9"
        "&max_connections=50&socket_keepalive=true&health_check_interval=5"
    )
    with closing(open_store(f"{backend.url}?{query}")) as store:
        assert store.check_configuration() == []
        add_model(store, "m")
        store.models.delete_model("m")
        assert list_record_keys(store) == ["deletion/m"]


def create_certificate(directory, alternative_name):
    """Return the paths of a new key and its self-signed certificate."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    command = ["openssl", *request.split(), f"subjectAltName={alternative_name}"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return key, certificate


@pytest.fixture(scope="module")
def tls_settings(tmp_path_factory):
    """Redis's TLS settings, with a self-signed certificate."""
    key, certificate = create_certificate(tmp_path_factory.mktemp("tls"), f"IP:{HOST}")
    files = {"tls-key-file": key, "tls-cert-file": certificate, "tls-ca-cert-file": certificate}
    return files | {"tls-auth-clients": "no", "tls-replication": "yes"}


@pytest.mark.parametrize(
    "topology", ["", pytest.param("+cluster", marks=pytest.mark.slow), "+sentinel"]
)
def test_tls_verifies_certificate(tmp_path, tls_settings, topology):
    is_cluster, marker = topology == "+cluster", secrets.token_hex(16)
    backend = RedisCluster(tmp_path, tls_cluster="yes") if is_cluster else RedisServer(tmp_path)
    for node in backend.nodes:
        node.settings |= tls_settings | {"tls-port": (port := reserve_port())}
    with ExitStack() as stack:
        stack.enter_context(backend)
        url = f"rediss{topology}://{HOST}:{port}?ssl=false"  # must not disable TLS
        if topology == "+sentinel":
            settings = tls_settings | {"tls-port": reserve_port()}
            stack.enter_context(RedisSentinel(tmp_path / "sentinel", port, "word", **settings))
            url = f"rediss+sentinel://{HOST}:{settings['tls-port']}/models?sentinel_password=word"
        trusted_url = f"{url}&ssl_ca_certs={tls_settings['tls-cert-file']}"
        store = stack.enter_context(closing(open_store(trusted_url)))

        assert add_model(store, "m", dataset=marker.encode())[1]
        store.models.delete_model("m")

        assert find_files_containing(backend, marker) == []
        assert "untrusted" in get_error_detail(UnusableStoreError, url)


@pytest.mark.parametrize(
    "url_template", ["rediss://{}", "rediss+cluster://{}", "rediss+sentinel://{}/m"]
)
def test_certificate_errors_name_their_cause(tmp_path, tls_settings, url_template):
    key, certificate = create_certificate(tmp_path, "DNS:redis.test")
    settings = tls_settings | {"tls-key-file": key, "tls-cert-file": certificate}
    with RedisServer(tmp_path, tls_port=(port := reserve_port()), **settings):
        url = url_template.format(f"{HOST}:{port}") + "?ssl_check_hostname=true&ssl_ca_certs="
        mismatch = get_error_detail(UnusableStoreError, f"{url}{certificate}")
        untrusted = get_error_detail(
            UnusableStoreError, f"{url}{tls_settings['tls-cert-file']}".replace("=true", "=false")
        )

    assert "another host name or IP address" in mismatch
    assert "ssl_ca_certs" not in mismatch
    assert "no authority in ssl_ca_certs" in untrusted
