"""Blobs: the serialized models and datasets, stored in chunks.

An upload is recorded as unreferenced before it is written, and the transaction that stores its
model removes that record. Deleting the model creates a tombstone, which remains until the bytes
are purged from the database's files.

Only a blob with a tombstone is erased. So garbage collection finds everything that a crash leaves,
and never erases a blob that a transaction is about to reference.
"""

import hashlib
import math
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import structlog

from gapfield.app.errors import ConflictError, StoreError, StoreFullError, StoreUnavailableError
from gapfield.app.store.catalog import Catalog, PurgeOutcome, Transaction
from gapfield.app.store.records import Blob, UnreferencedRecord

CHUNK_BYTES = 2**20  # Redis blocks other clients while it transfers a value
CHUNKS_PER_RENEWAL = 16
UPLOAD_TIMEOUT_SECONDS = 60.0
PURGE_WARNINGS = {
    "pending": "Deleted rows remain in these servers' files. The next sweep retries the purge.",
    "refused": "These servers do not permit rewriting their files, so deleted rows may remain.",
}
log = structlog.get_logger()


class _UploadExpiredError(StoreUnavailableError):
    """An upload timed out and was garbage-collected, or a failover lost a part of it."""


class BlobStore:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._backend = catalog.backend

    @contextmanager
    def upload_blobs(self, dataset_version: str, *contents: bytes) -> Iterator[list[Blob]]:
        """Write blobs, and on exit discard those that were not passed to `reference_blob`."""
        blobs = [_create_blob(dataset_version, data) for data in contents]
        try:
            self._write_chunks(blobs, contents)
            yield blobs
        except _UploadExpiredError:
            # Chunks written after the garbage collection have no record, so create one.
            self._catalog.run_transaction(partial(_register_uploads, blobs))
            self._discard_uploads(blobs)
            raise
        except (StoreFullError, ConflictError):
            # Not for an unreachable store, where the cleanup would wait for a second timeout.
            self._discard_uploads(blobs)
            raise
        self._discard_uploads(blobs)

    def read_blob(self, blob: Blob) -> bytes | None:
        """Return the blob's bytes, or `None` if they do not match its digest."""
        data = b"".join(self._backend.get_chunk(key) or b"" for key in blob.chunk_keys)
        return data if hashlib.sha256(data).hexdigest() == blob.digest else None

    def is_lost(self, blob: Blob) -> bool:
        """Return whether the last chunk is missing, as after data loss on one cluster node."""
        return not all(map(self._backend.has_chunk, blob.chunk_keys[-1:]))

    def erase_unreferenced(self, timeout: float) -> None:
        """Erase deleted blobs and expired uploads; wait up to `timeout` seconds for the purge."""
        try:
            self._erase_tombstones(timeout)
        except StoreError as error:
            log.warning("erasure_pending", detail=error.detail)
            raise

    def _erase_tombstones(self, timeout: float) -> None:
        now, run_transaction = self._backend.get_time(), self._catalog.run_transaction
        tombstones = {
            name: record
            for name, record in self._catalog.scan_records(UnreferencedRecord).items()
            if record.uploading_until is None
            or (record.uploading_until < now and run_transaction(partial(_abort_upload, name)))
        }
        deleted = {name: record for name, record in tombstones.items() if self._try_delete(record)}
        if not deleted:
            return
        purged_servers = set.intersection(
            *(set(record.purged_servers) for record in deleted.values())
        )
        outcomes = self._backend.purge_files(timeout, skipped=purged_servers)
        pending_servers = _log_servers(outcomes, "pending")
        _log_servers(outcomes, "refused")
        purged_servers |= outcomes.keys() - pending_servers
        for name in deleted:
            run_transaction(
                partial(_record_purge, name, purged_servers if pending_servers else None)
            )

    def _try_delete(self, record: UnreferencedRecord) -> bool:
        """Delete a blob's chunks. An unavailable or full server must not block the other blobs."""
        try:
            if record.blob and not record.purged_servers:
                self._delete_chunks(record.blob)
        except (StoreUnavailableError, StoreFullError) as error:
            log.warning("erasure_pending", detail=error.detail)
            return False
        return True

    def _write_chunks(self, blobs: list[Blob], contents: Iterable[bytes]) -> None:
        self._catalog.run_transaction(partial(_register_uploads, blobs))
        for blob, data in zip(blobs, contents, strict=True):
            for index, key in enumerate(blob.chunk_keys):
                if (index + 1) % CHUNKS_PER_RENEWAL == 0:
                    self._catalog.run_transaction(partial(_renew_uploads, blobs))
                self._backend.put_chunk(key, data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES])
        self._backend.wait_for_replica(blobs[0].name)  # the blobs have the same hash tag
        if not all(self._backend.has_chunk(key) for blob in blobs for key in blob.chunk_keys):
            raise _UploadExpiredError(
                "The store lost a part of the model while it was being written. Retry the request."
            )

    def _discard_uploads(self, blobs: list[Blob]) -> None:
        with suppress(StoreError):
            for blob in blobs:
                if self._catalog.run_transaction(partial(_abort_upload, blob.name)):
                    self._delete_chunks(blob)

    def _delete_chunks(self, blob: Blob) -> None:
        for key in blob.chunk_keys:
            self._backend.delete_chunk(key)


def reference_blob(transaction: Transaction, blob: Blob) -> None:
    """Mark an uploaded blob as in use, which exempts it from garbage collection."""
    _require_upload(transaction, blob)
    transaction.delete(UnreferencedRecord, blob.name)


def add_tombstone(transaction: Transaction, blob: Blob | None) -> None:
    """Mark a blob for erasure. With `None`, only deleted records are purged from the files."""
    name = blob.name if blob else secrets.token_hex(8)
    transaction.put(name, UnreferencedRecord(blob=blob, uploading_until=None))


def _log_servers(outcomes: dict[str, PurgeOutcome], outcome: PurgeOutcome) -> set[str]:
    """Log and return the servers whose purge ended with `outcome`."""
    servers = {server for server in outcomes if outcomes[server] == outcome}
    if servers:
        log.warning(f"erasure_{outcome}", servers=sorted(servers), detail=PURGE_WARNINGS[outcome])
    return servers


def _record_purge(name: str, servers: set[str] | None, transaction: Transaction) -> None:
    """Record that `servers` (all if `None`) have purged a blob."""
    record = transaction.get(UnreferencedRecord, name)
    if record is None or record.uploading_until is not None:
        return
    if servers is None:
        transaction.delete(UnreferencedRecord, name)
    elif not servers.issubset(record.purged_servers):
        purged_servers = tuple(sorted(servers.union(record.purged_servers)))
        transaction.put(name, record, purged_servers=purged_servers)


def make_hash_tag(dataset_version: str) -> str:
    """Return the key prefix that keeps a dataset and its models on one Redis Cluster node."""
    return f"{{{dataset_version}}}"


def _create_blob(dataset_version: str, data: bytes) -> Blob:
    name = f"{make_hash_tag(dataset_version)}:{secrets.token_hex(8)}"
    chunk_count = math.ceil(len(data) / CHUNK_BYTES)
    return Blob(name=name, chunk_count=chunk_count, digest=hashlib.sha256(data).hexdigest())


def _register_uploads(blobs: list[Blob], transaction: Transaction) -> None:
    deadline = transaction.now + UPLOAD_TIMEOUT_SECONDS
    for blob in blobs:
        transaction.put(blob.name, UnreferencedRecord(blob=blob, uploading_until=deadline))


def _renew_uploads(blobs: list[Blob], transaction: Transaction) -> None:
    for blob in blobs:
        _require_upload(transaction, blob)
    _register_uploads(blobs, transaction)


def _require_upload(transaction: Transaction, blob: Blob) -> None:
    record = transaction.get(UnreferencedRecord, blob.name)
    if record is None or record.uploading_until is None:
        raise _UploadExpiredError(
            f"Timed out after {UPLOAD_TIMEOUT_SECONDS:g} s writing the model to the store. "
            "Retry the request."
        )


def _abort_upload(name: str, transaction: Transaction) -> bool:
    """Tombstone a blob unless it is referenced; return whether it was unreferenced."""
    record = transaction.get(UnreferencedRecord, name)
    if record:
        add_tombstone(transaction, record.blob)
    return record is not None
