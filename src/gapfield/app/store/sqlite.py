"""The SQLite backend: one database file, shared by the processes of one machine."""

import errno
import shutil
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from gapfield.app.errors import (
    StoreError,
    StoreFullError,
    StoreReplacedError,
    StoreUnavailableError,
    UnusableStoreError,
)
from gapfield.app.store.catalog import CatalogValues, PurgeOutcome
from gapfield.app.store.disk_reserve import DiskReserve

T = TypeVar("T")
BUSY_TIMEOUT_SECONDS = 5.0
CONNECT_RETRY_SECONDS = 0.005
PURGE_RETRY_SECONDS = 0.05
CHECKPOINT_ATTEMPTS = 10
RESERVED_BYTES = 32 * 2**20
"""New chunks are rejected when less disk space than this is free."""
FULL_DISK_BYTES = 64 * 2**10
TRANSIENT_ERROR_CODES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL)
FREE_BYTES_QUERY = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
SETUP_SCRIPT = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS catalog (key TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS chunks (key TEXT PRIMARY KEY, value BLOB NOT NULL);
"""

FileId = tuple[int, int] | None
"""A file's device and inode numbers, or `None` if it does not exist."""


class SqliteBackend:
    def __init__(self, url: str, create: bool) -> None:
        self.name = url
        self._create = create
        self._path = Path(url.removeprefix("sqlite:///")).expanduser().absolute()
        if self._path.name == ":memory:":
            raise UnusableStoreError(
                "The store URL must name a file, not ':memory:', because processes share it."
            )
        self._wal_path = Path(f"{self._path.resolve()}-wal")  # SQLite resolves symbolic links
        self._reserve = DiskReserve(self._path.resolve())
        self._idle_connections: deque[sqlite3.Connection] = deque()
        self._create_lock = threading.Lock()
        self._open_file_ids: list[FileId] | None = None

    def get_time(self) -> float:
        return time.time()

    def read_values(self, keys: Sequence[str]) -> list[bytes | None]:
        def read_snapshot(connection: sqlite3.Connection) -> list[bytes | None]:
            connection.execute("BEGIN")
            return [_read_value(connection, key) for key in keys]

        return self._run_with_reserve(read_snapshot)

    def scan_range(self, after: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        query = "SELECT key, value FROM catalog WHERE key > ? AND key < ? ORDER BY key LIMIT ?"
        return self._run_query(query, after, before, limit)

    def compare_and_swap(self, expected: CatalogValues, updates: CatalogValues) -> bool:
        def swap_values(connection: sqlite3.Connection) -> bool:
            connection.execute("BEGIN IMMEDIATE" if updates else "BEGIN")
            if any(_read_value(connection, key) != value for key, value in expected.items()):
                return False
            for key, value in updates.items():
                if value is None:
                    connection.execute("DELETE FROM catalog WHERE key = ?", (key,))
                else:
                    connection.execute("REPLACE INTO catalog VALUES (?, ?)", (key, value))
            connection.commit()
            if updates:
                # With an empty write-ahead log (WAL) the main file is self-contained, and no
                # stale frames can be replayed onto a file that replaces it.
                with suppress(sqlite3.Error):
                    _truncate_wal(connection)
            return True

        is_swapped = self._run_with_reserve(swap_values)
        if updates:
            self._reserve.refill()
        return is_swapped

    def put_chunk(self, key: str, data: bytes) -> None:
        with self._borrow_connection() as connection:
            self._require_free_space(connection, len(data))
            connection.execute("REPLACE INTO chunks VALUES (?, ?)", (key, data))

    def get_chunk(self, key: str) -> bytes | None:
        rows = self._run_query("SELECT value FROM chunks WHERE key = ?", key)
        return rows[0][0] if rows else None

    def has_chunk(self, key: str) -> bool:
        return bool(self._run_query("SELECT 1 FROM chunks WHERE key = ?", key))

    def delete_chunk(self, key: str) -> None:
        self._run_query("DELETE FROM chunks WHERE key = ?", key)

    def require_capacity(self, chunk_key: str) -> None:
        with self._borrow_connection() as connection:
            self._require_free_space(connection, 0)

    def require_durability(self, chunk_key: str | None) -> None:
        pass

    def wait_for_replica(self, chunk_key: str | None) -> None:
        pass

    def purge_files(self, timeout: float, skipped: Container[str]) -> dict[str, PurgeOutcome]:
        # secure_delete has zeroed the pages, but the WAL still has their old contents.
        deadline = time.monotonic() + min(timeout, BUSY_TIMEOUT_SECONDS)
        while not self._run_with_reserve(_truncate_wal):
            if time.monotonic() >= deadline:
                return {self.name: "pending"}
            time.sleep(PURGE_RETRY_SECONDS)
        return {self.name: "purged"}

    def list_risks(self) -> list[str]:
        return []

    def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().close()
        self._open_file_ids = None

    def _require_free_space(self, connection: sqlite3.Connection, byte_count: int) -> None:
        usage = shutil.disk_usage(self._path)
        [[reusable_bytes]] = connection.execute(FREE_BYTES_QUERY)
        if usage.free + reusable_bytes < min(RESERVED_BYTES, usage.total // 2) + byte_count:
            raise OSError(errno.ENOSPC, "Only reserved disk space is left")

    def _run_query(self, query: str, *parameters: object) -> list[Any]:
        return self._run_with_reserve(
            lambda connection: connection.execute(query, parameters).fetchall()
        )

    def _run_with_reserve(self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Run `operation`. On a full disk, run it again in the space of the reserve file.

        A deletion needs space for the WAL, and the first connection needs it for the WAL index.
        """
        with suppress(StoreFullError), self._borrow_connection() as connection:
            return operation(connection)
        try:
            with self._reserve.release_space(), self._borrow_connection() as connection:
                _wait_for_empty_wal(connection)
                try:
                    return operation(connection)
                finally:
                    connection.rollback()  # `operation` has committed its writes
                    _wait_for_empty_wal(connection)
        except OSError as error:
            raise self._translate_error(error) from error

    @contextmanager
    def _borrow_connection(self) -> Iterator[sqlite3.Connection]:
        """Yield a pooled connection, and commit any transaction that the block begins."""
        try:
            self._require_same_files()
            try:
                connection = self._idle_connections.pop()
            except IndexError:
                connection = self._open_connection()
            try:
                # Cached pages would hide a backup that was copied over the file.
                connection.execute("PRAGMA shrink_memory")
                with connection:
                    yield connection
            finally:
                self._idle_connections.append(connection)
            self._require_same_files()
        except (sqlite3.Error, OSError) as error:
            raise self._translate_error(error) from error

    def _require_same_files(self) -> None:
        # SQLite keeps writing to a deleted or moved file, and those writes are lost. Opening the
        # new file is unsafe while other processes share the old file's WAL.
        expected_ids, actual_ids = self._open_file_ids, self._get_file_ids()
        is_deleted = actual_ids[0] is None and not self._create
        if is_deleted or (expected_ids and actual_ids != expected_ids):
            raise StoreReplacedError(
                f"The files of store {self.name} were deleted or replaced while in use. "
                "Stop the service, restore the store if necessary, and restart the service."
            )

    def _get_file_ids(self) -> list[FileId]:
        return [_get_file_id(self._path), _get_file_id(self._wal_path)]

    def _open_connection(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Mode 0600 protects the training rows. Only SQLite may open the file once it exists:
        # closing any descriptor releases all of the process's POSIX locks on that file.
        with suppress(FileExistsError), self._create_lock:
            self._path.touch(0o600, exist_ok=False)
        connection = sqlite3.connect(
            self._path, BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        while True:
            try:
                connection.executescript(SETUP_SCRIPT)
                self._open_file_ids = self._open_file_ids or self._get_file_ids()
                self._reserve.refill()
                return connection
            except sqlite3.Error as error:
                # The busy timeout does not apply when two processes switch to WAL mode at once.
                if _get_result_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    connection.close()
                    raise
                time.sleep(CONNECT_RETRY_SECONDS)

    def _is_disk_full(self, error: sqlite3.Error | OSError) -> bool:
        code = _get_result_code(error)
        if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):  # as for the WAL index
            with suppress(OSError):
                return shutil.disk_usage(self._path).free < FULL_DISK_BYTES
        return code == sqlite3.SQLITE_FULL or getattr(error, "errno", None) == errno.ENOSPC

    def _translate_error(self, error: sqlite3.Error | OSError) -> StoreError:
        code = _get_result_code(error)
        if self._is_disk_full(error):
            return StoreFullError(
                f"The disk of store {self.name} is full. Delete models or free disk space."
            )
        if code in TRANSIENT_ERROR_CODES:
            return StoreUnavailableError(f"Store {self.name} is unavailable: {error}.")
        return UnusableStoreError(f"Store {self.name} is unusable: {error}.")


def _truncate_wal(connection: sqlite3.Connection) -> bool:
    """Checkpoint and truncate the WAL; return false if a reader, such as a backup, blocks that."""
    # A checkpoint holds the write lock while it waits for readers.
    connection.execute("PRAGMA busy_timeout = 0")
    try:
        [[is_busy, _, _]] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        connection.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000:.0f}")
    return not is_busy


def _wait_for_empty_wal(connection: sqlite3.Connection) -> None:
    """Try to free the WAL's disk space, waiting for short reads but not for a backup."""
    with suppress(sqlite3.Error):
        for _ in range(CHECKPOINT_ATTEMPTS):
            if _truncate_wal(connection):
                return
            time.sleep(CONNECT_RETRY_SECONDS)


def _get_file_id(path: Path) -> FileId:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


def _read_value(connection: sqlite3.Connection, key: str) -> bytes | None:
    row = connection.execute("SELECT value FROM catalog WHERE key = ?", (key,)).fetchone()
    return row[0] if row else None


def _get_result_code(error: Exception) -> int:
    """Return SQLite's primary result code, or 0 for other errors."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
