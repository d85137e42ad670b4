"""Typed reads and atomic transactions over a backend's compare-and-swap.

Every operation also verifies the store's layout and identity.
"""

import random
import secrets
import threading
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, TypeVar

from pydantic import ValidationError

from gapfield.app.errors import (
    ConflictError,
    NotFoundError,
    StoreReplacedError,
    StoreUnavailableError,
    UnusableStoreError,
)
from gapfield.app.store.records import LAYOUT, CatalogRecord, IdentityRecord, SettingRecord

RecordT = TypeVar("RecordT", bound=CatalogRecord)
T = TypeVar("T")
CatalogValues = Mapping[str, bytes | None]
"""Values by key, where `None` denotes an absent key."""
PurgeOutcome = Literal["purged", "pending", "refused"]
"""Whether deleted data was purged from a server's files, is pending, or cannot be removed."""

MAX_ATTEMPTS = 50
MAX_RECENT_TOKENS = 32
LAYOUT_KEY = SettingRecord.make_key("layout")
IDENTITY_KEY = IdentityRecord.make_key("identity")


class Backend(Protocol):
    """A database driver: an ordered key-value catalog with compare-and-swap, and binary chunks.

    Every method is atomic, durable on return and thread-safe, and raises only `StoreError`.
    Register an implementation in `BACKENDS`.
    """

    name: str
    """The URL without credentials."""

    def get_time(self) -> float:
        """Return the Unix time on the clock that all replicas share."""

    def read_values(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return the values of `keys` from one consistent snapshot."""

    def scan_range(self, after: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        """Return the first `limit` items (all if -1) strictly between two keys."""

    def compare_and_swap(self, expected: CatalogValues, updates: CatalogValues) -> bool:
        """Apply `updates` only if the catalog contains `expected`; return whether it did."""

    def put_chunk(self, key: str, data: bytes) -> None: ...

    def get_chunk(self, key: str) -> bytes | None: ...

    def has_chunk(self, key: str) -> bool: ...

    def delete_chunk(self, key: str) -> None: ...

    def require_capacity(self, chunk_key: str) -> None:
        """Raise `StoreFullError` if the server of `chunk_key` would reject any new chunk."""

    def require_durability(self, chunk_key: str | None) -> None:
        """Raise `UnusableStoreError` if a server is known to evict data or lose it on restart.

        With `chunk_key`, check only the servers of that chunk and of the catalog.
        """

    def wait_for_replica(self, chunk_key: str | None) -> None:
        """Wait until the server of `chunk_key` (or of the catalog) has replicated all its writes.

        One database replica is sufficient. Return at once if the server has none.
        """

    def purge_files(self, timeout: float, skipped: Container[str]) -> dict[str, PurgeOutcome]:
        """Remove deleted data from the files of all other servers; return outcomes by server."""

    def list_risks(self) -> list[str]:
        """Describe the database settings that could lose stored data or retain deleted data."""

    def close(self) -> None: ...


def parse_record(record_type: type[RecordT], value: bytes | None) -> RecordT | None:
    return None if value is None else _decode_record(record_type, value)


def _decode_record(record_type: type[RecordT], value: bytes) -> RecordT:
    try:
        return record_type.model_validate_json(value)
    except ValidationError:
        raise UnusableStoreError(
            f"The store contains a corrupt '{record_type.prefix}' record. Restore it from a backup."
        ) from None


class Transaction:
    """An optimistic transaction: its writes are applied only if its reads are unchanged."""

    def __init__(self, backend: Backend, reads: dict[str, bytes | None]) -> None:
        self._backend = backend
        self.reads = reads
        self.writes: dict[str, bytes | None] = {}

    @cached_property
    def now(self) -> float:
        return self._backend.get_time()

    def get(self, record_type: type[RecordT], name: str) -> RecordT | None:
        """Return a record, ignoring this transaction's own writes."""
        key = record_type.make_key(name)
        if key not in self.reads:
            [self.reads[key]] = self._backend.read_values([key])
        return parse_record(record_type, self.reads[key])

    def put(self, name: str, record: CatalogRecord, **updates: object) -> None:
        value = record.model_copy(update=updates).model_dump_json().encode()
        self.writes[record.make_key(name)] = value

    def delete(self, record_type: type[CatalogRecord], name: str) -> None:
        self.writes[record_type.make_key(name)] = None

    def record_change(self, **updates: object) -> None:
        """Add this transaction to the identity's history, so that its loss can be detected."""
        identity = self.get(IdentityRecord, "identity") or IdentityRecord(
            id=secrets.token_hex(8), change_count=0, recent_tokens=()
        )
        tokens = (secrets.token_hex(4), *identity.recent_tokens)[:MAX_RECENT_TOKENS]
        updates |= {"change_count": identity.change_count + 1, "recent_tokens": tokens}
        self.put("layout", SettingRecord(value=str(LAYOUT)))
        self.put("identity", identity, **updates)

    def update_revision(self) -> None:
        """Count this change, and make every server process refresh its cached state."""
        self.record_change()
        # Not a counter, which would repeat its values after a restore from a backup.
        self.put("revision", SettingRecord(value=secrets.token_hex(8)))


class Observation(NamedTuple):
    identity: IdentityRecord
    monotonic_time: float


class IdentityGuard:
    """Detects a store that was emptied, replaced or rolled back.

    It keeps the latest identity that this process has observed, and rejects a store whose history
    lacks that identity until an operator accepts the store. A new process trusts any store.
    """

    def __init__(self, backend: Backend) -> None:
        self.latest: Observation | None = None
        self._backend = backend
        self._is_rejecting = False
        self._lock = threading.Lock()

    def verify_identity(self, previous: Observation | None, actual: IdentityRecord | None) -> None:
        """Record `actual` if it descends from `previous`; otherwise raise `StoreReplacedError`.

        `previous` is the value of `latest` before the read; other threads may have advanced it.
        """
        mismatch = previous and self._describe_mismatch(previous.identity, actual)
        if previous and mismatch and not self._is_accepted(previous, actual):
            self._is_rejecting = True
            raise StoreReplacedError(
                f"Store {self._backend.name} {mismatch}. Restore its data, or run "
                "'gapfield accept-store' to continue with its current contents."
            )
        self._is_rejecting = False
        if actual:
            self.record_identity(actual, previous)

    def record_identity(
        self, identity: IdentityRecord, previous: Observation | None = None
    ) -> None:
        """Update `latest`, unless another thread has observed a newer identity."""
        with self._lock:
            latest = self.latest
            if not latest or latest is previous or _is_newer(identity, latest.identity):
                self.latest = Observation(identity, time.monotonic())

    def _describe_mismatch(
        self, expected: IdentityRecord, actual: IdentityRecord | None
    ) -> str | None:
        if actual is None or actual.id != expected.id:
            return "was emptied or replaced by another store"
        new_change_count = actual.change_count - expected.change_count
        # The count alone would accept a restored backup that a new process has written to.
        if 0 <= new_change_count < len(actual.recent_tokens):
            is_descendant = actual.recent_tokens[new_change_count] == expected.recent_tokens[0]
        else:
            is_descendant = new_change_count > 0 and not self._is_rejecting
        return None if is_descendant else "was rolled back to an earlier state and lost changes"

    def _is_accepted(self, previous: Observation, actual: IdentityRecord | None) -> bool:
        """Return whether an operator accepted the store after the observation `previous`."""
        accepted_at = actual.accepted_at if actual else None
        if not accepted_at or accepted_at == previous.identity.accepted_at:
            return False
        # Compare ages, because the store's clock may differ from the local one.
        return self._backend.get_time() - accepted_at < time.monotonic() - previous.monotonic_time


def _is_newer(identity: IdentityRecord, other: IdentityRecord) -> bool:
    return identity.id == other.id and identity.change_count > other.change_count


class Catalog:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._guard = IdentityGuard(backend)

    @property
    def has_identity(self) -> bool:
        return self._guard.latest is not None

    def get_record(self, record_type: type[RecordT], name: str) -> RecordT | None:
        return self.get_records(record_type, [name])[0]

    def get_records(self, record_type: type[RecordT], names: Sequence[str]) -> list[RecordT | None]:
        values = self.read_values(map(record_type.make_key, names))
        return [parse_record(record_type, values[record_type.make_key(name)]) for name in names]

    def read_values(self, keys: Iterable[str]) -> dict[str, bytes | None]:
        """Return the values of `keys`, the layout and the identity from one snapshot."""
        all_keys, previous = [LAYOUT_KEY, IDENTITY_KEY, *keys], self._guard.latest
        values = dict(zip(all_keys, self.backend.read_values(all_keys), strict=True))
        layout = parse_record(SettingRecord, values[LAYOUT_KEY])
        if layout and layout.value != str(LAYOUT):
            raise UnusableStoreError(
                f"Store {self.backend.name} has layout {layout.value}, but this version of "
                f"gapfield supports layout {LAYOUT}. Upgrade gapfield."
            )
        self._guard.verify_identity(previous, parse_record(IdentityRecord, values[IDENTITY_KEY]))
        return values

    def scan_records(
        self, record_type: type[RecordT], after: str = "", limit: int = -1
    ) -> dict[str, RecordT]:
        """Return the records of one type, ordered by name."""
        end_key = f"{record_type.prefix}0"  # "0" follows the separator "/" in ASCII
        items = self.backend.scan_range(record_type.make_key(after), end_key, limit)
        self.read_values([])  # raises if the items came from a replaced store
        return {key.partition("/")[2]: _decode_record(record_type, value) for key, value in items}

    def wait_for_replica(self) -> None:
        """Wait until the committed transactions would survive a failover."""
        self.backend.wait_for_replica(None)
        self.read_values([])  # raises if a failover has already lost one

    def run_replicated_transaction(self, operation: Callable[[Transaction], T]) -> T:
        """Run a transaction whose result is acknowledged to a client.

        It also waits if `operation` writes nothing, as when it is retried after a timeout.
        """
        result = self.run_transaction(operation)
        self.wait_for_replica()
        return result

    def run_transaction(self, operation: Callable[[Transaction], T]) -> T:
        """Run `operation` with serializable isolation, retrying it after a conflict."""
        for attempt in range(MAX_ATTEMPTS):
            transaction = Transaction(self.backend, self.read_values([]))
            reads, writes = transaction.reads, transaction.writes
            try:
                result = operation(transaction)
            except (NotFoundError, ConflictError):
                if self.backend.compare_and_swap(reads, {}):
                    raise
            else:
                if writes and not (reads | writes)[IDENTITY_KEY]:
                    transaction.record_change()  # the first write creates the store's identity
                if self.backend.compare_and_swap(reads, writes):
                    if identity := parse_record(IdentityRecord, writes.get(IDENTITY_KEY)):
                        self._guard.record_identity(identity)
                    return result
            time.sleep(random.uniform(0, 0.002 * attempt))
        raise StoreUnavailableError(
            f"Store {self.backend.name} is overloaded: a transaction conflicted {MAX_ATTEMPTS} "
            "times. Retry the request."
        )
