import shutil
import sqlite3
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from gapfield.app.errors import (
    StoreError,
    StoreFullError,
    StoreReplacedError,
    UnusableStoreError,
)
from gapfield.app.store import open_store, sqlite
from gapfield.app.store.blobs import CHUNK_BYTES
from gapfield.app.store.sqlite import RESERVED_BYTES
from tests.redis_servers import wait_until
from tests.store.backends import SqliteFile, find_files_containing, read_chunks
from tests.store.helpers import add_model, run_concurrently


@pytest.fixture
def backend(tmp_path):
    return SqliteFile(tmp_path / "new directory")


def test_files_have_mode_0600(store, backend):
    add_model(store, "m")

    assert {stat.S_IMODE(path.stat().st_mode) for path in backend.directory.iterdir()} == {0o600}


def test_concurrent_store_creation(backend):
    def check_store(_):
        with closing(open_store(backend.url)) as store:
            return store.check_configuration()

    assert run_concurrently(check_store, 4) == [[]] * 4


def test_full_disk_rejects_models_until_delete(store, backend, monkeypatch):
    def get_small_disk_usage(path):
        total = 10 * RESERVED_BYTES
        free = RESERVED_BYTES + 12 * CHUNK_BYTES - path.stat().st_size
        return usage._replace(total=total, free=free)

    usage = shutil.disk_usage(backend.directory)
    monkeypatch.setattr(shutil, "disk_usage", get_small_disk_usage)
    add_model(store, "first", model=bytes(8 * CHUNK_BYTES))
    chunks_before = read_chunks(backend)

    with pytest.raises(StoreFullError, match="disk"):
        add_model(store, "second", model=bytes(9 * CHUNK_BYTES))
    assert read_chunks(backend) == chunks_before

    store.models.delete_model("first")
    assert add_model(store, "second", model=bytes(9 * CHUNK_BYTES))[1]


@pytest.mark.parametrize("method_name", ["delete_chunk", "purge_files"])
def test_failed_erasure_is_logged_and_retried(store, backend, monkeypatch, method_name):
    def raise_full(*_, **__):
        raise StoreFullError("The disk is full.")

    add_model(store, "m", dataset=b"private rows")
    with monkeypatch.context() as patch, capture_logs() as logs:
        patch.setattr(store._backend, method_name, raise_full)
        store.models.delete_model("m")
    assert {line["event"] for line in logs} == {"erasure_pending"}

    store.collect_garbage()
    assert find_files_containing(backend, "private rows") == []


@pytest.mark.parametrize(
    ("command", "models_after_restart"),
    [
        ("rm store.db", []),
        ("rm store.db*", []),
        ("mv backup.db store.db", ["old"]),
        ("cp backup.db store.db", ["old"]),
        ("rm store.db-wal store.db-shm && cp backup.db store.db", ["old"]),
    ],
)
def test_writes_fail_after_file_is_replaced(backend, command, models_after_restart):
    with closing(open_store(backend.url)) as store:
        add_model(store, "old")
        backend.run_query("VACUUM INTO ?", str(backend.directory / "backup.db"))
        add_model(store, "new", model=bytes(CHUNK_BYTES))
        store.read_revision()

        subprocess.run(command, shell=True, cwd=backend.directory, check=True)

        # SQLite may report a file that was overwritten in place as malformed.
        for operation in (
            store.read_revision,
            lambda: store.aliases.move_alias("live", "old", None),
        ):
            with pytest.raises(StoreError if command.startswith("cp") else StoreReplacedError):
                operation()

    with closing(open_store(backend.url)) as store:
        assert [
            entry.id for entry in store.models.list_entries(None, 9).entries
        ] == models_after_restart
    assert backend.run_query("PRAGMA integrity_check") == [("ok",)]


def test_store_recovers_when_file_is_moved_back(store, backend):
    add_model(store, "m")
    moved_path = backend.path.rename(backend.directory / "moved.db")
    with pytest.raises(StoreReplacedError):
        add_model(store, "rejected")
    with (
        pytest.raises(StoreReplacedError),
        closing(open_store(backend.url, create=False)) as worker_store,
    ):
        add_model(worker_store, "rejected")
    assert not backend.path.exists()

    moved_path.rename(backend.path)

    assert add_model(store, "new")[1]


def test_delete_during_backup_allows_writes_and_is_purged_later(
    store, other_store, backend, monkeypatch
):
    # A checkpoint that waited for the backup would hold the write lock this long.
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_SECONDS", 600)
    store.close()
    add_model(store, "m", dataset=b"private rows")
    with closing(sqlite3.connect(backend.path)) as backup, ThreadPoolExecutor() as executor:
        backup.execute("BEGIN").execute("SELECT count(*) FROM chunks")  # as VACUUM INTO does
        deletion = executor.submit(store.models.delete_model, "m")
        try:
            wait_until(lambda: read_chunks(backend) == {})
            assert executor.submit(add_model, other_store, "new", "v2").result(30)[1]
            assert find_files_containing(backend, "private rows")
        finally:
            backup.rollback()
        deletion.result()

    store.collect_garbage()
    assert find_files_containing(backend, "private rows") == []


def test_non_database_file_is_rejected_and_unchanged(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("age,outcome\n" * 100)

    with pytest.raises(UnusableStoreError, match="not a database"):
        open_store(f"sqlite:///{path}").check_configuration()
    assert path.read_text() == "age,outcome\n" * 100


def test_in_memory_database_is_rejected():
    with pytest.raises(UnusableStoreError, match="name a file"):
        open_store("sqlite:///:memory:")


@pytest.mark.parametrize("url", ["models.db", "sqlite://models.db", "postgres://me:secret@db"])
def test_unknown_url_scheme_is_rejected(url):
    with pytest.raises(UnusableStoreError, match="must start with") as raised:
        open_store(url)
    assert "secret" not in raised.value.detail
