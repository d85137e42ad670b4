"""Preallocated disk space, which lets SQLite delete data after other files have filled the disk."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_RESERVE_BYTES = 16 * 2**20
MIN_RESERVE_BYTES = 256 * 2**10


class DiskReserve:
    """A file next to the database. Its lock keeps other processes from refilling it during use."""

    def __init__(self, database_path: Path) -> None:
        self._database_path = database_path
        self._path = Path(f"{database_path}-reserve")

    def refill(self) -> None:
        """Grow the file to its target size, or as far as the free space allows."""
        with suppress(OSError):
            if not self._path.exists() or self._path.stat().st_size < self._compute_target_size():
                with self._lock_file(fcntl.LOCK_EX | fcntl.LOCK_NB) as descriptor:
                    self._allocate_space(descriptor)

    @contextmanager
    def release_space(self) -> Iterator[None]:
        """Free the reserved space during the block."""
        with self._lock_file(fcntl.LOCK_EX) as descriptor:
            os.ftruncate(descriptor, 0)
            try:
                yield
            finally:
                with suppress(OSError):
                    self._allocate_space(descriptor)

    def _compute_target_size(self) -> int:
        # A transaction writes each page that it changes or zeroes to the write-ahead log once.
        return min(MAX_RESERVE_BYTES, self._database_path.stat().st_size + MIN_RESERVE_BYTES)

    def _allocate_space(self, descriptor: int) -> None:
        size, free_bytes = os.fstat(descriptor).st_size, shutil.disk_usage(self._database_path).free
        if (byte_count := min(self._compute_target_size() - size, free_bytes)) > 0:
            # Random bytes, because a compressing file system allocates no space for zeros.
            os.pwrite(descriptor, os.urandom(byte_count), size)

    @contextmanager
    def _lock_file(self, operation: int) -> Iterator[int]:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, operation)
            yield descriptor
        finally:
            os.close(descriptor)
