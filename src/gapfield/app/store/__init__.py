"""Persistent storage of models, datasets, aliases and fits, as bytes and JSON.

Small records are kept in a catalog that is updated by compare-and-swap; models and datasets are
blobs. The logic is independent of the database, which a `Backend` wraps.
"""

from collections.abc import Callable

import structlog

from gapfield.app.errors import UnusableStoreError
from gapfield.app.store.blobs import BlobStore, make_hash_tag
from gapfield.app.store.catalog import Backend, Catalog, Transaction
from gapfield.app.store.fits import FitStore
from gapfield.app.store.models import AliasStore, ModelEntry, ModelStore
from gapfield.app.store.records import AliasRecord, SettingRecord
from gapfield.app.store.sqlite import SqliteBackend

__all__ = ["AliasRecord", "ModelEntry", "Store", "open_store"]

RETENTION_SECONDS = 24 * 3600.0
"""How long the records of failed fits and of deletions are kept."""
SWEEP_PURGE_TIMEOUT_SECONDS = 600.0
MODEL_LOST_DETAIL = "The model's blob is missing from the store, so a new replica cannot load it."
log = structlog.get_logger()


class Store:
    """A blocking, thread-safe client. Each process opens its own."""

    def __init__(self, backend: Backend) -> None:
        self.name = backend.name
        self._backend = backend
        self._catalog = Catalog(backend)
        self._blobs = BlobStore(self._catalog)
        self.models = ModelStore(self._catalog, self._blobs)
        self.fits = FitStore(self._catalog)
        self.aliases = AliasStore(self._catalog)

    def check_configuration(self) -> list[str]:
        """Raise `StoreError` if the store is unusable; otherwise describe its unsafe settings."""
        self.read_revision()
        return self._backend.list_risks()

    def require_durability(self, dataset_version: str | None = None) -> None:
        """Reject a volatile store. With `dataset_version`, check only the servers it would use."""
        self._backend.require_durability(dataset_version and make_hash_tag(dataset_version))

    def require_capacity(self, dataset_version: str) -> None:
        """Raise `StoreFullError` if the store has no space for a model of this dataset."""
        self._backend.require_capacity(make_hash_tag(dataset_version))

    def wait_for_replica(self) -> None:
        """Wait until the stored models and aliases would survive a failover."""
        self._catalog.wait_for_replica()

    def read_revision(self) -> str:
        """Return a token that changes with every alias update, deletion and rename."""
        layout, revision = self._catalog.get_records(SettingRecord, ["layout", "revision"])
        if layout and not self._catalog.has_identity:  # written by release 0.1
            self._catalog.run_transaction(Transaction.record_change)
        return revision.value if revision else ""

    def accept_current_state(self) -> None:
        """Make every running process accept the store's current state."""

        def mark_accepted(transaction: Transaction) -> None:
            transaction.update_revision()
            transaction.record_change(accepted_at=transaction.now)

        # A new catalog has seen no earlier identity, so it cannot raise `StoreReplacedError`.
        Catalog(self._backend).run_replicated_transaction(mark_accepted)

    def collect_garbage(self) -> None:
        """Remove the data left by crashes and expiry, and log lost models. Safe at any time."""
        try:
            self.fits.delete_expired_records(RETENTION_SECONDS)
        finally:
            self._blobs.erase_unreferenced(SWEEP_PURGE_TIMEOUT_SECONDS)
        # The identity covers only the catalog's node, and cached models hide a lost blob.
        aliased_ids = (alias.model_id for alias in self.aliases.list_aliases())
        for model_id in self.models.find_lost_models(aliased_ids):
            log.error("model_lost", model_id=model_id, detail=MODEL_LOST_DETAIL)

    def close(self) -> None:
        self._backend.close()


def _create_redis_backend(url: str, create: bool) -> Backend:
    # Importing redis-py takes 0.25 s in every process of a service.
    from gapfield.app.store.redis import RedisBackend

    return RedisBackend(url)


BACKENDS: dict[str, Callable[[str, bool], Backend]] = {
    "sqlite:///": SqliteBackend,
    "redis://": _create_redis_backend,
    "rediss://": _create_redis_backend,
    "redis+cluster://": _create_redis_backend,
    "rediss+cluster://": _create_redis_backend,
    "redis+sentinel://": _create_redis_backend,
    "rediss+sentinel://": _create_redis_backend,
}


def open_store(url: str, create: bool = True) -> Store:
    """Return the store at `url`. It connects on first use and reconnects after a failure.

    If `create` is false, a missing SQLite file is treated as deleted.
    """
    for prefix, create_backend in BACKENDS.items():
        if url.startswith(prefix):
            return Store(create_backend(url, create))
    raise UnusableStoreError(f"The store URL must start with one of {', '.join(BACKENDS)}")
