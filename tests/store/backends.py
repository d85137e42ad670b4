"""A common interface to the test databases, and direct access to their contents."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.redis_servers import RedisCluster, RedisServer, ValkeyServer


class SqliteFile:
    def __init__(self, directory):
        self.directory = directory
        self.path = directory / "store.db"
        self.url = f"sqlite:///{self.path}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def flush(self):
        for path in self.directory.glob("*"):
            path.unlink()

    def run_query(self, query, *parameters):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(query, parameters).fetchall()


BACKEND_TYPES = {"sqlite": SqliteFile, "redis": RedisServer, "cluster": RedisCluster}
CLUSTER_PARAM = pytest.param(RedisCluster, id="cluster", marks=pytest.mark.slow)
VALKEY_PARAM = pytest.param(
    ValkeyServer,
    id="valkey",
    marks=pytest.mark.skipif(not shutil.which("valkey-server"), reason="needs valkey-server"),
)


def read_chunks(backend):
    """Return every chunk in the database, by key."""
    if isinstance(backend, SqliteFile):
        return dict(backend.run_query("SELECT key, value FROM chunks"))
    return {
        key.decode(): node.client.get(key)
        for node in backend.nodes
        for key in node.client.scan_iter(_type="string")
    }


def overwrite_chunk(backend, key, data):
    if isinstance(backend, SqliteFile):
        backend.run_query("UPDATE chunks SET value = ? WHERE key = ?", data, key)
    else:
        [node] = [node for node in backend.nodes if key.encode() in node.client.keys()]  # noqa: SIM118
        node.client.set(key, data)


def create_backup(backend):
    """Return a copy of the database's contents."""
    if isinstance(backend, SqliteFile):
        with closing(sqlite3.connect(backend.path)) as connection:
            connection.backup(copy := sqlite3.connect(":memory:"))
        return copy
    return [
        {key: node.client.dump(key) for key in node.client.scan_iter()} for node in backend.nodes
    ]


def restore_backup(backend, backup):
    """Restore a backup while the database is in use."""
    if isinstance(backend, SqliteFile):
        with closing(sqlite3.connect(backend.path)) as connection:
            backup.backup(connection)
        return
    for node, keys in zip(backend.nodes, backup, strict=True):
        node.flush()
        for key, value in keys.items():
            node.client.restore(key, 0, value)


def find_files_containing(backend, marker):
    # Use a subprocess, because closing SQLite's file in this process would release its locks.
    command = ["grep", "--recursive", "--files-with-matches", "-F", marker, backend.directory]
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
