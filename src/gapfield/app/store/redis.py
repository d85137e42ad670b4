"""The Redis and Valkey backend, which any number of replicas can share.

The catalog is a hash and a sorted set that orders its keys. Both have the same hash tag, so one
script can update them atomically. Chunks are string values, sharded by dataset version.

Managed services disable the persistence commands or omit fields from their replies. Purging and
risk detection must not fail for that reason.
"""

import re
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

from redis.exceptions import NoPermissionError, RedisError, ResponseError

from gapfield.app.errors import StoreUnavailableError, UnusableStoreError
from gapfield.app.store.catalog import CatalogValues, PurgeOutcome
from gapfield.app.store.redis_connection import RedisConnection, RedisNode

KEY_PREFIX = "gapfield:"
RECORDS_KEY = KEY_PREFIX + "{catalog}:records"
ORDER_KEY = KEY_PREFIX + "{catalog}:order"
POLL_SECONDS = 0.02
REPLICA_TIMEOUT_SECONDS = 5.0
WAIT_MILLISECONDS = 250
"""The duration of one WAIT command, which must be below the socket timeout."""
VOLATILE_RISKS = {
    "appendonly yes": "loses models on restart: set appendonly to yes and appendfsync to always",
    "maxmemory-policy noeviction": "evicts models when it is full: set maxmemory-policy to "
    "noeviction",
}
"""The risks for which a server is rejected, by the setting that removes each."""
REWRITE_FLAGS = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")
BUSY_PATTERN = re.compile("in progress|child process")
DISABLED_PATTERN = re.compile(
    "unknown|unsupported|disabled|not (allowed|available|supported)", re.IGNORECASE
)

TIME_SCRIPT = "return redis.call('TIME')"

# A primary demoted by a failover still serves reads, possibly of stale data. A no-op write
# detects it.
READ_SCRIPT = """
local write = redis.pcall('HDEL', KEYS[1], '')
if type(write) == 'table' and string.find(write.err, 'READONLY') then return write end
local values = {}
for i, key in ipairs(ARGV) do values[i] = redis.call('HGET', KEYS[1], key) end
return values
"""

SCAN_SCRIPT = """
local items = {}
for i, key in ipairs(redis.call('ZRANGEBYLEX', KEYS[2], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])) do
    items[i] = {key, redis.call('HGET', KEYS[1], key)}
end
return items
"""

# ARGV is a count, that many expected key-value pairs, then the updates; '' denotes an absent key.
# At maxmemory, Redis still runs a script whose first write is a deletion, so a full store can
# move aliases and delete models.
SWAP_SCRIPT = """
local first_update = 2 + 2 * ARGV[1]
for i = 2, first_update - 1, 2 do
    if (redis.call('HGET', KEYS[1], ARGV[i]) or '') ~= ARGV[i + 1] then return 0 end
end
for i = first_update, #ARGV, 2 do
    redis.call('HDEL', KEYS[1], ARGV[i])
    if ARGV[i + 1] == '' then
        redis.call('ZREM', KEYS[2], ARGV[i])
    else
        redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
        redis.call('ZADD', KEYS[2], 0, ARGV[i])
    end
end
return 1
"""

# WAIT covers only its own connection's writes. This write follows all earlier ones in the
# replication stream, changes nothing, and runs at maxmemory.
BARRIER_SCRIPT = """
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], '')
redis.call('DEL', KEYS[1])
"""


class RedisBackend:
    def __init__(self, url: str) -> None:
        self._connection = RedisConnection(url)
        self._is_closed = False
        self.name = self._connection.name

    def get_time(self) -> float:
        seconds, microseconds = self._run_script(TIME_SCRIPT)
        return int(seconds) + int(microseconds) / 1e6

    def read_values(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._run_script(READ_SCRIPT, *keys))

    def scan_range(self, after: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        items = self._run_script(SCAN_SCRIPT, f"({after}", f"({before}", limit)
        return [(key.decode(), value) for key, value in items]

    def compare_and_swap(self, expected: CatalogValues, updates: CatalogValues) -> bool:
        pairs = ((key, value or b"") for key, value in chain(expected.items(), updates.items()))
        return bool(self._run_script(SWAP_SCRIPT, len(expected), *chain.from_iterable(pairs)))

    def put_chunk(self, key: str, data: bytes) -> None:
        self._connection.run_command("SET", KEY_PREFIX + key, data)

    def get_chunk(self, key: str) -> bytes | None:
        data: bytes | None = self._connection.run_command("GET", KEY_PREFIX + key)
        return data

    def has_chunk(self, key: str) -> bool:
        return bool(self._connection.run_command("EXISTS", KEY_PREFIX + key))

    def delete_chunk(self, key: str) -> None:
        self._connection.run_command("DEL", KEY_PREFIX + key)

    def require_capacity(self, chunk_key: str) -> None:
        # With XX, SET does not create the key, but it still fails at maxmemory.
        self._connection.run_command("SET", f"{KEY_PREFIX}{chunk_key}:probe", "", "XX")

    def require_durability(self, chunk_key: str | None) -> None:
        if chunk_key is None:
            with self._connection.open_nodes() as nodes:
                settings = {node.name: _list_missing_settings(node.client) for node in nodes}
        else:
            settings = {}
            for key in (RECORDS_KEY, chunk_key):
                with self._connection.borrow_primary(key) as node:
                    settings[node.name] = _list_missing_settings(node.client)
        if any(settings.values()):
            raise _build_volatile_error(self.name, settings)

    def wait_for_replica(self, chunk_key: str | None) -> None:
        key = f"{KEY_PREFIX}{chunk_key or '{catalog}'}:barrier"
        deadline = time.monotonic() + REPLICA_TIMEOUT_SECONDS
        with self._connection.borrow_primary(key) as node:
            if not _has_online_replica(node.client):
                return
            node.client.eval(BARRIER_SCRIPT, 1, key)
            while _count_acknowledgments(node.client, 1) == 0:
                if time.monotonic() > deadline:
                    raise StoreUnavailableError(
                        f"Timed out after {REPLICA_TIMEOUT_SECONDS:g} s waiting for a Redis "
                        f"replica of {node.name} to acknowledge a write. The write may have been "
                        "applied, but a failover would lose it. Retry the request."
                    )

    def purge_files(self, timeout: float, skipped: Container[str]) -> dict[str, PurgeOutcome]:
        def can_wait() -> bool:
            return not self._is_closed and time.monotonic() < deadline

        deadline = time.monotonic() + timeout
        # In parallel, so that an unresponsive node does not use up the others' timeout.
        with self._connection.open_nodes() as nodes, ThreadPoolExecutor(len(nodes)) as executor:
            has_undiscovered_nodes = self._connection.has_undiscovered_nodes
            futures = {
                node.name: executor.submit(_purge_node, node, can_wait)
                for node in nodes
                if node.name not in skipped
            }
            outcomes = {name: future.result() for name, future in futures.items()}
            if has_undiscovered_nodes:
                outcomes[f"replicas of {self.name}"] = "pending"
            return outcomes

    def list_risks(self) -> list[str]:
        with self._connection.open_nodes() as nodes:
            risks = {risk for node in nodes for risk in _list_node_risks(node)}
        return [f"Store {self.name} {risk}." for risk in sorted(risks)]

    def close(self) -> None:
        self._is_closed = True
        self._connection.close()

    def _run_script(self, script: str, *arguments: object) -> Any:
        return self._connection.run_command("EVAL", script, 2, RECORDS_KEY, ORDER_KEY, *arguments)


def _list_missing_settings(client: Any) -> list[str]:
    """Return the keys of `VOLATILE_RISKS` that a server is known to lack."""
    try:
        info = _get_info(client, "memory") | _get_info(client, "persistence")
    except RedisError:
        return []  # the node is down
    settings = ["appendonly yes"] if info.get("aof_enabled") == 0 else []
    # The volatile-* policies evict only keys that expire, and the store has none.
    if info.get("maxmemory_policy", "").startswith("allkeys") and info.get("maxmemory") != 0:
        settings.append("maxmemory-policy noeviction")
    return settings


def _build_volatile_error(name: str, settings_by_node: dict[str, list[str]]) -> UnusableStoreError:
    node_names = [node_name for node_name, settings in settings_by_node.items() if settings]
    settings = sorted(set(chain.from_iterable(settings_by_node.values())))
    risks = " and ".join(VOLATILE_RISKS[setting].partition(":")[0] for setting in settings)
    if "appendonly yes" in settings:
        settings.insert(1, "appendfsync always")
    commands = "; ".join([*(f"CONFIG SET {setting}" for setting in settings), "CONFIG REWRITE"])
    return UnusableStoreError(
        f"Store {name} {risks}. Run these commands with redis-cli on {', '.join(node_names)}: "
        f"{commands}. Without a configuration file, add the settings to the server's command line "
        "instead of CONFIG REWRITE. To accept the loss of models, as in a cache, set "
        "GAPFIELD_ALLOW_VOLATILE_STORE=true."
    )


def _has_online_replica(client: Any) -> bool:
    """A replica that is disconnected or in its initial synchronization cannot acknowledge."""
    values = _get_info(client, "replication").values()
    return any(isinstance(value, dict) and value.get("state") == "online" for value in values)


def _count_acknowledgments(client: Any, replica_count: int) -> int | None:
    """Run WAIT, and return the number of up-to-date replicas, or `None` if WAIT is disabled."""
    try:
        return int(client.wait(replica_count, WAIT_MILLISECONDS))
    except ResponseError as error:
        if _is_disabled(error):
            return None
        raise


def _is_disabled(error: ResponseError) -> bool:
    return isinstance(error, NoPermissionError) or bool(DISABLED_PATTERN.search(str(error)))


def _list_node_risks(node: RedisNode) -> list[str]:
    client = node.client
    try:
        info = _get_info(client, "memory") | _get_info(client, "persistence")
        appendfsync = _get_config(client, "appendfsync")
        is_primary_with_replica = not node.primary and _has_online_replica(client)
        is_wait_disabled = is_primary_with_replica and _count_acknowledgments(client, 0) is None
    except RedisError:
        return []  # the node is down
    risks = [VOLATILE_RISKS[setting] for setting in _list_missing_settings(client)]
    policy = info.get("maxmemory_policy")
    if info.get("aof_enabled") != 0 and appendfsync not in ("always", None):
        risks.append("may lose its newest models on power failure: set appendfsync to always")
    if is_wait_disabled:
        risks.append("may lose acknowledged writes in a failover: allow the command WAIT")
    if not (policy and appendfsync and "aof_enabled" in info):
        risks.append(
            "does not expose its settings through INFO and CONFIG GET: verify that it persists "
            "every write and evicts nothing. Deleted rows may remain in its files"
        )
    return risks


def _purge_node(node: RedisNode, can_wait: Callable[[], bool]) -> PurgeOutcome:
    """Make a server rewrite its append-only file and its snapshot."""
    client = node.client
    try:
        info = _get_info(client, "persistence") | _get_info(client, "replication")
        if "aof_enabled" not in info:
            return "refused"
        if node.primary and not _wait_for_replication(client, node.primary, can_wait):
            return "pending"
        outcomes = set()
        if info["aof_enabled"]:
            outcomes.add(
                _rewrite_file(client, "BGREWRITEAOF", "aof_last_bgrewrite_status", can_wait)
            )
        if _may_have_snapshot(client, info):
            outcomes.add(_rewrite_file(client, "BGSAVE", "rdb_last_bgsave_status", can_wait))
    except RedisError:
        return "pending"
    return "pending" if "pending" in outcomes else "refused" if "refused" in outcomes else "purged"


def _may_have_snapshot(client: Any, info: dict[str, Any]) -> bool:
    # Replication writes snapshots regardless of the `save` setting.
    is_replicated = info.get("role") == "slave" or info.get("repl_backlog_active")
    return bool(is_replicated or info.get("rdb_saves") or _get_config(client, "save") != "")


def _wait_for_replication(replica: Any, primary: Any, can_wait: Callable[[], bool]) -> bool:
    """Wait until `replica` has applied the deletion; return false on timeout or disconnection."""
    target_offset = _get_info(primary, "replication").get("master_repl_offset", 0)
    while True:
        info = _get_info(replica, "replication")
        if info.get("master_link_status") != "up" or not can_wait():
            return False
        if info.get("master_repl_offset", 0) >= target_offset:
            return True
        time.sleep(POLL_SECONDS)


def _rewrite_file(
    client: Any, command: str, status_field: str, can_wait: Callable[[], bool]
) -> PurgeOutcome:
    # A rewrite that is already running may have started before the deletion.
    while _wait_until_idle(client, can_wait):
        try:
            client.execute_command(command)
        except ResponseError as error:
            if _is_disabled(error):
                return "refused"
            if not BUSY_PATTERN.search(str(error)):
                break
            time.sleep(POLL_SECONDS)
        else:
            status = _wait_until_idle(client, can_wait).get(status_field)
            return "purged" if status == "ok" else "pending"
    return "pending"


def _wait_until_idle(client: Any, can_wait: Callable[[], bool]) -> dict[str, Any]:
    """Return `INFO persistence` once no rewrite is running, or an empty dict on timeout."""
    while can_wait():
        info = _get_info(client, "persistence")
        if not any(info.get(flag) for flag in REWRITE_FLAGS):
            return info
        time.sleep(POLL_SECONDS)
    return {}


def _get_info(client: Any, section: str) -> dict[str, Any]:
    try:
        return dict(client.info(section))
    except ResponseError:
        return {}


def _get_config(client: Any, name: str) -> str | None:
    try:
        value: str | None = client.config_get(name).get(name)
    except ResponseError:
        return None
    return value
