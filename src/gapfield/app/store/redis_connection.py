"""Redis connections. A connection fails fast and follows failovers.

No error message includes the URL or a server's reply, since either may contain a credential.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple

from redis import Redis, RedisCluster, exceptions
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from gapfield.app.errors import (
    StoreError,
    StoreFullError,
    StoreUnavailableError,
    UnusableStoreError,
)
from gapfield.app.store.redis_sentinel import Address, FallbackSentinel, get_last_primary
from gapfield.app.store.redis_url import parse_redis_url

TIMEOUT_SECONDS = 2.0
RECONNECT_SECONDS = 2.0
"""A former primary may keep serving existing connections, so they are reopened this often."""
MAX_CONNECTIONS = 1000
REQUIRED_COMMANDS = (
    "EVAL, TIME, GET, SET, EXISTS, DEL, HGET, HSET, HDEL, ZADD, ZREM and ZRANGEBYLEX"
)
FORMER_PRIMARY_MESSAGES = ("read only replica", "previous master is now a slave", "NOREPLICAS")
"""Errors with which a former primary rejects a write without applying any part of it."""
SCRIPT_ACL_MESSAGES = ("ACL failure in script", "user executing the script")
"""An ACL error inside a script has no error code, and its text depends on the version."""
TLS_ERRORS = {
    "mismatch": "has a certificate for another host name or IP address. Connect with a name that "
    "the certificate lists; a Sentinel or cluster must announce such names too.",
    "has expired": "has an expired certificate. Renew it, or correct this machine's clock.",
    "not yet valid": "has a certificate that is not yet valid. Correct this machine's clock.",
    "certificate required": "requires a client certificate. Add ssl_certfile and ssl_keyfile to "
    "the URL.",
    "alert unknown ca": "does not trust the client certificate in ssl_certfile.",
    "wrong version number": "does not use TLS on this port. Check the URL's scheme and port.",
}
"""The description of each permanent TLS failure, by a substring of OpenSSL's message."""


class RedisNode(NamedTuple):
    """A server that has a copy of the store's data."""

    name: str
    client: Redis
    primary: Redis | None = None
    """The client of its primary, if it is a replica."""


class RedisConnection:
    def __init__(self, url: str) -> None:
        self._url = parse_redis_url(url)
        self.name = self._url.name
        self._options = {
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
            "max_connections": MAX_CONNECTIONS,
            "protocol": 2,
            # A retried compare-and-swap would conflict with its own first attempt.
            "retry": Retry(NoBackoff(), 0),
            **self._url.options,
        }
        self._client: Any = None
        self._sentinel: Any = None
        self._last_primary = get_last_primary(self.name)  # allocated before the workers are forked
        self._lock = threading.Lock()
        self._reconnect_time = 0.0

    def run_command(self, *command: object) -> Any:
        """Send one command to the primary."""
        with self._borrow_client() as client:
            if monotonic() > self._reconnect_time:
                self._close_idle_connections()
            try:
                return client.execute_command(*command)
            except exceptions.RedisError as error:
                if not _is_from_former_primary(error):
                    raise
            self._close_idle_connections()
            return client.execute_command(*command)

    @property
    def has_undiscovered_nodes(self) -> bool:
        """Whether `open_nodes` omits the replicas, because no Sentinel answers."""
        return bool(self._sentinel and self._sentinel.is_unreachable)

    @contextmanager
    def borrow_primary(self, key: str) -> Iterator[RedisNode]:
        """Yield the primary that stores `key`, with a client that uses a single connection."""
        with self._borrow_client() as client:
            name = self.name
            if self._url.topology == "cluster":
                node = client.get_node_from_key(key)
                name, client = node.name, client.get_redis_connection(node)
            with client.client() as single_client:
                yield RedisNode(name, single_client)

    @contextmanager
    def open_nodes(self) -> Iterator[list[RedisNode]]:
        """Yield a client for every discoverable server, including those that are down."""

        def open_node(host: str, port: int, primary: Redis | None = None) -> RedisNode:
            client = stack.enter_context(Redis(host, port, **self._options))
            return RedisNode(f"{host}:{port}", client, primary)

        with self._borrow_client() as client, ExitStack() as stack:
            if not self._url.topology:
                yield [RedisNode(self.name, client)]
                return
            nodes = []
            for primary_address, *replica_addresses in self._discover_shards():
                nodes.append(primary := open_node(*primary_address))
                nodes += [open_node(*address, primary.client) for address in replica_addresses]
            yield nodes

    def close(self) -> None:
        for client in (self._client, *(self._sentinel.sentinels if self._sentinel else ())):
            if client:
                client.close()

    def _discover_shards(self) -> list[list[Address]]:
        """Return the server addresses of each shard, primary first."""
        if self._sentinel:
            return [self._sentinel.discover_shard(self._url.service_name)]
        # The client's node list omits replicas that are down or were added recently.
        for node in self._client.get_nodes():
            with suppress(exceptions.RedisError):
                node_client = self._client.get_redis_connection(node)
                shards = map(_to_dict, node_client.execute_command("CLUSTER", "SHARDS"))
                members = [shard[b"nodes"] for shard in shards if shard[b"nodes"]]
                return [self._parse_addresses(nodes, node.host) for nodes in members]
        return [[(node.host, node.port)] for node in self._client.get_nodes()]

    def _parse_addresses(self, nodes: list[Any], queried_host: str) -> list[Address]:
        def get_host(node: dict[bytes, Any]) -> str:
            # "?" denotes a missing host name. A null or empty endpoint denotes the queried host.
            endpoint = node.get(b"ip") if node[b"endpoint"] == b"?" else node[b"endpoint"]
            return endpoint.decode() if endpoint else queried_host

        port_key = b"tls-port" if self._options["ssl"] else b"port"
        sorted_nodes = sorted(  # a failed primary keeps its role after a failover
            map(_to_dict, nodes),
            key=lambda node: (node[b"role"] != b"master", node.get(b"health") != b"online"),
        )
        return [(get_host(node), node.get(port_key, 0)) for node in sorted_nodes]

    def _close_idle_connections(self) -> None:
        self._reconnect_time = monotonic() + RECONNECT_SECONDS
        if self._url.topology != "cluster":  # cluster nodes redirect their clients
            self._client.connection_pool.disconnect(inuse_connections=False)

    @contextmanager
    def _borrow_client(self) -> Iterator[Any]:
        """Yield the client, and translate its exceptions to `StoreError`."""
        try:
            yield self._client or self._initialize_client()
        except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
            raise self._translate_error(error) from None

    def _initialize_client(self) -> Any:
        # Connecting can block, so threads connect outside the lock and the first client is kept.
        client = self._create_client()
        with self._lock:
            if self._client is None:
                self._client = client
            else:
                client.close()
            return self._client

    def _create_client(self) -> Any:
        url = self._url
        if url.topology == "cluster":
            nodes = [ClusterNode(*address) for address in url.addresses]  # type: ignore[no-untyped-call]
            return RedisCluster(startup_nodes=nodes, **self._options)
        if url.topology == "sentinel":
            options = self._options | url.sentinel_credentials | {"db": 0}
            self._sentinel = FallbackSentinel(url.addresses, options, self._last_primary)
            return self._sentinel.master_for(url.service_name, **self._options)
        client = Redis(*url.addresses[0], **self._options)
        with suppress(exceptions.ResponseError):  # the user may lack permission for INFO
            if client.info("cluster").get("cluster_enabled"):
                raise self._build_cluster_error()
        return client

    def _build_cluster_error(self) -> StoreError:
        return UnusableStoreError(f"Store {self.name} is a cluster: use redis+cluster://.")

    def _describe_tls_error(self, message: str) -> str | None:
        for substring, description in TLS_ERRORS.items():
            if substring in message:
                return description
        if "CERTIFICATE_VERIFY_FAILED" not in message:
            return None
        if names := [name for name in self._options if name.startswith("ssl_ca_")]:
            return f"has an untrusted certificate: no authority in {names[0]} has signed it."
        return "has an untrusted certificate. Add ?ssl_ca_certs=FILE to the URL."

    def _translate_error(self, error: BaseException) -> StoreError:
        store, message, causes = f"Store {self.name}", str(error), (error, error.__cause__)
        if isinstance(error, exceptions.OutOfMemoryError):
            return StoreFullError(f"{store} is full. Delete models or raise Redis's maxmemory.")
        if "MISCONF" in message:
            return StoreFullError(f"{store} cannot write to its disk, which may be full.")
        if any(isinstance(cause, exceptions.AuthenticationError) for cause in causes):
            return UnusableStoreError(f"{store} rejected the URL's user name or password.")
        if any(map(_is_permission_error, causes)):
            return UnusableStoreError(
                f"{store} denies the URL's user a command or a key. Allow {REQUIRED_COMMANDS} on "
                "the keys gapfield:*, and in a cluster also COMMAND and CLUSTER SLOTS."
            )
        if "Cluster mode is not enabled" in message:
            return UnusableStoreError(f"{store} is not a cluster: use redis://.")
        if isinstance(error, exceptions.MovedError) and not self._url.topology:
            return self._build_cluster_error()
        if "[SSL" in message and (description := self._describe_tls_error(message)):
            return UnusableStoreError(f"{store} {description}")
        if isinstance(error, MasterNotFoundError):
            return StoreUnavailableError(
                f"{store} has no primary known to a Sentinel. If this persists, check the URL's "
                "service name and sentinel_password."
            )
        if _is_from_former_primary(error):
            return StoreUnavailableError(f"{store} rejects writes; it may be a Redis replica.")
        return StoreUnavailableError(
            f"{store} is unavailable ({type(error).__name__}). Retry the request."
        )


def _is_from_former_primary(error: BaseException) -> bool:
    return any(message in str(error) for message in FORMER_PRIMARY_MESSAGES)


def _is_permission_error(error: BaseException | None) -> bool:
    return isinstance(error, exceptions.NoPermissionError) or any(
        message in str(error) for message in SCRIPT_ACL_MESSAGES
    )


def _to_dict(reply: Any) -> dict[bytes, Any]:
    return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
