"""Stored models, with their datasets and aliases.

The first stored copy of a model wins. Datasets are shared and reference-counted. A model's record
lists its aliases, so a deletion conflicts with a concurrent alias update.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from gapfield.app.errors import ClaimLostError, ConflictError, NotFoundError, StoreError
from gapfield.app.store.blobs import BlobStore, add_tombstone, reference_blob
from gapfield.app.store.catalog import Catalog, RecordT, Transaction, parse_record
from gapfield.app.store.records import (
    AliasRecord,
    Blob,
    CardRecord,
    DatasetRecord,
    DeletionRecord,
    FitRecord,
    JsonObject,
    ModelRecord,
    NameRecord,
    PositionRecord,
)
from gapfield.core.errors import DamagedModelError

DELETE_PURGE_TIMEOUT_SECONDS = 5.0
EMPTY_DIGEST = hashlib.sha256().hexdigest()
MAX_ALIAS_HISTORY = 20
MAX_TIMESTAMP_MICROSECONDS = 10**16
EXPIRED_CLAIM_FAILURE = {"detail": "The process fitting this model stopped. Send the fit again."}


@dataclass(frozen=True, slots=True)
class ModelEntry:
    """An item of the model list: a ready model, or a running or failed fit."""

    id: str
    status: Literal["fitting", "ready", "failed"]
    card: JsonObject
    progress: float = 1.0
    failure: JsonObject | None = None
    digest: str | None = None
    """The SHA-256 digest of a ready model's bytes."""


@dataclass(frozen=True, slots=True)
class Page:
    entries: list[ModelEntry]
    next_cursor: str | None


class ModelStore:
    def __init__(self, catalog: Catalog, blobs: BlobStore) -> None:
        self._catalog = catalog
        self._blobs = blobs

    def get_entry(self, model_id: str) -> ModelEntry | None:
        return next(iter(self._read_entries([model_id])), None)

    def list_entries(self, cursor: str | None, limit: int) -> Page:
        """Return up to `limit` entries after `cursor`, newest first."""
        records = self._catalog.scan_records(PositionRecord, cursor or "", limit + 1)
        positions = list(records)[:limit]
        entries = self._read_entries([records[position].model_id for position in positions])
        return Page(entries, positions[-1] if len(records) > limit else None)

    def get_digests(self, model_ids: Sequence[str]) -> dict[str, str]:
        """Return the digests by model id, omitting models that are not ready."""
        records = self._find_records(ModelRecord, model_ids)
        return {model_id: record.blob.digest for model_id, record in records.items()}

    def get_names(self, model_ids: Sequence[str]) -> dict[str, str]:
        """Return the names by model id, omitting unnamed models."""
        records = self._find_records(NameRecord, model_ids)
        return {model_id: record.name for model_id, record in records.items()}

    def find_lost_models(self, model_ids: Iterable[str]) -> list[str]:
        """Return the ids of the ready models whose blobs are missing."""
        return [
            model_id
            for model_id, record in self._find_records(ModelRecord, sorted(set(model_ids))).items()
            if self._blobs.is_lost(record.blob)
            and self._catalog.get_record(ModelRecord, model_id) == record  # not deleted meanwhile
        ]

    def read_model(self, model_id: str) -> tuple[bytes, str]:
        """Return a model's bytes and their digest."""
        return self._read_blob(f"model '{model_id}'", partial(_require_model, model_id))

    def read_dataset(self, version: str) -> bytes:
        """Return no bytes if the dataset's models were all imported without it."""
        return self._read_blob(f"dataset '{version}'", partial(_require_dataset, version))[0]

    def add_model(
        self,
        model_id: str,
        card: JsonObject,
        model: bytes,
        dataset_version: str,
        dataset: bytes,
        claim: str | None = None,
        verify_existing: Callable[[bytes], None] | None = None,
    ) -> tuple[ModelEntry, bool]:
        """Store a model unless its id exists; return its entry and whether it was created.

        `verify_existing` is called with the bytes of an existing copy, and may raise.
        """

        def can_insert(transaction: Transaction) -> bool:
            if transaction.get(ModelRecord, model_id):
                return False
            if claim and not get_claimed_fit(transaction, model_id, claim):
                raise ClaimLostError.from_model_id(model_id)
            return True

        def insert_records(
            blobs: list[Blob], lost_blob: Blob | None, transaction: Transaction
        ) -> ModelEntry | None:
            if not can_insert(transaction):
                return None
            if not _retain_dataset(transaction, dataset_version, lost_blob, *blobs[1:]):
                return None
            reference_blob(transaction, blobs[0])
            # The model may have been renamed during the fit.
            new_card = _replace_name(card, transaction.get(NameRecord, model_id)) if claim else card
            record = ModelRecord(
                position=add_to_list(transaction, model_id, new_card),
                blob=blobs[0],
                dataset_version=dataset_version,
                idle_since=transaction.now,
            )
            transaction.delete(FitRecord, model_id)
            transaction.put(model_id, record)
            transaction.record_change()
            return _build_entry(model_id, new_card, record, transaction.now)

        # A concurrent insertion or deletion can invalidate any step, which restarts the loop.
        run_transaction = self._catalog.run_transaction
        while True:
            if run_transaction(can_insert):
                existing = self._catalog.get_record(DatasetRecord, dataset_version)
                lost_blob = (
                    existing.blob if existing and self._blobs.is_lost(existing.blob) else None
                )
                contents = [model] if existing and not lost_blob else [model, dataset]
                with self._blobs.upload_blobs(dataset_version, *contents) as blobs:
                    if entry := run_transaction(partial(insert_records, blobs, lost_blob)):
                        self._catalog.wait_for_replica()
                        return entry, True
            elif entry := self._get_ready_entry(model_id, verify_existing):
                self._catalog.wait_for_replica()  # an earlier attempt may have timed out waiting
                return entry, False

    def attach_dataset(self, version: str, dataset: bytes) -> None:
        """Store the dataset of models that were imported without it. Otherwise do nothing."""

        def find_empty_record(transaction: Transaction) -> DatasetRecord | None:
            record = transaction.get(DatasetRecord, version)
            return record if record and record.blob.digest == EMPTY_DIGEST else None

        def replace_blob(blob: Blob, transaction: Transaction) -> None:
            if record := find_empty_record(transaction):
                add_tombstone(transaction, record.blob)
                reference_blob(transaction, blob)
                transaction.put(version, record, blob=blob)

        if dataset and self._catalog.run_transaction(find_empty_record):
            with self._blobs.upload_blobs(version, dataset) as blobs:
                self._catalog.run_transaction(partial(replace_blob, blobs[0]))

    def rename_model(self, model_id: str, name: str | None) -> ModelEntry:
        """Set the name of a model or fit; `None` removes it."""

        def set_name(transaction: Transaction) -> ModelEntry:
            record = transaction.get(ModelRecord, model_id) or transaction.get(FitRecord, model_id)
            card = transaction.get(CardRecord, model_id)
            if not (record and card):
                raise NotFoundError(f"Model '{model_id}' does not exist.")
            new_card = _replace_name(card.content, _put_name(transaction, model_id, name))
            transaction.update_revision()
            return _build_entry(model_id, new_card, record, transaction.now)

        return self._catalog.run_replicated_transaction(set_name)

    def delete_model(self, model_id: str, only_fitting: bool = False) -> None:
        """Delete a fit or a model without aliases, and erase its blobs."""

        def record_deletion(transaction: Transaction) -> None:
            if fit := transaction.get(FitRecord, model_id):
                has_ended = not fit.is_running(transaction.now)
            else:
                has_ended = transaction.get(ModelRecord, model_id) is not None
            if only_fitting and has_ended:
                raise ConflictError(f"The fit of '{model_id}' has ended, so nothing was stopped.")
            _delete_records(model_id, transaction)
            transaction.put(model_id, DeletionRecord(deleted_at=transaction.now))

        self._catalog.run_replicated_transaction(record_deletion)
        with suppress(StoreError):  # it is logged, and garbage collection completes the erasure
            self._blobs.erase_unreferenced(DELETE_PURGE_TIMEOUT_SECONDS)

    def expire_models(self, max_idle_seconds: float) -> list[str]:
        """Delete the models that have had no alias for `max_idle_seconds`; return their ids."""

        def is_expired(record: ModelRecord | None) -> bool:
            return record is not None and not record.aliases and record.idle_since < cutoff

        def delete_if_expired(model_id: str, transaction: Transaction) -> bool:
            if expired := is_expired(transaction.get(ModelRecord, model_id)):
                _delete_records(model_id, transaction)
            return expired

        cutoff = self._catalog.backend.get_time() - max_idle_seconds
        return [
            model_id
            for model_id, record in self._catalog.scan_records(ModelRecord).items()
            if is_expired(record)
            and self._catalog.run_transaction(partial(delete_if_expired, model_id))
        ]

    def _find_records(self, record_type: type[RecordT], names: Sequence[str]) -> dict[str, RecordT]:
        records = self._catalog.get_records(record_type, names)
        return {name: record for name, record in zip(names, records, strict=True) if record}

    def _read_entries(self, model_ids: Sequence[str]) -> list[ModelEntry]:
        """Return the existing entries, from one snapshot."""
        values = self._catalog.read_values(
            record_type.make_key(model_id)
            for model_id in model_ids
            for record_type in (CardRecord, NameRecord, ModelRecord, FitRecord)
        )

        def get_record(record_type: type[RecordT], model_id: str) -> RecordT | None:
            return parse_record(record_type, values[record_type.make_key(model_id)])

        has_fits = any(values[FitRecord.make_key(model_id)] for model_id in model_ids)
        now = self._catalog.backend.get_time() if has_fits else 0.0
        return [
            _build_entry(
                model_id, _replace_name(card.content, get_record(NameRecord, model_id)), record, now
            )
            for model_id in model_ids
            if (card := get_record(CardRecord, model_id))
            and (record := get_record(ModelRecord, model_id) or get_record(FitRecord, model_id))
        ]

    def _get_ready_entry(
        self, model_id: str, verify_bytes: Callable[[bytes], None] | None
    ) -> ModelEntry | None:
        """Return a ready model's entry, or `None` if it was deleted concurrently."""
        entry = self.get_entry(model_id)
        if not entry or entry.status != "ready":
            return None
        if verify_bytes:
            try:
                data, digest = self.read_model(model_id)
            except (NotFoundError, ConflictError):
                return None
            if digest != entry.digest:
                return None
            verify_bytes(data)
        return entry

    def _read_blob(
        self, description: str, get_record: Callable[[Transaction], ModelRecord | DatasetRecord]
    ) -> tuple[bytes, str]:
        # A digest mismatch means corruption only if the blob was not deleted during the read.
        failed_blob = None
        while (blob := self._catalog.run_transaction(get_record).blob) != failed_blob:
            if (data := self._blobs.read_blob(blob)) is not None:
                return data, blob.digest
            failed_blob = blob
        raise DamagedModelError(
            f"The stored {description} is corrupt or incomplete. Delete it, then fit or import it "
            "again."
        )


class AliasStore:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def get_alias(self, name: str) -> AliasRecord | None:
        return self._catalog.get_record(AliasRecord, name)

    def list_aliases(self) -> list[AliasRecord]:
        return list(self._catalog.scan_records(AliasRecord).values())

    def move_alias(self, name: str, model_id: str, expected_id: str | None) -> AliasRecord | None:
        """Point an alias at `model_id`, or return `None` unless it points at `expected_id`."""

        def update_records(transaction: Transaction) -> AliasRecord | None:
            model = _require_model(model_id, transaction)
            old = transaction.get(AliasRecord, name)
            if (old.model_id if old else None) != expected_id:
                return None
            if expected_id == model_id:
                return old
            if old:
                _detach_alias(transaction, old)
            alias = AliasRecord(
                name=name,
                model_id=model_id,
                previous=(old.model_id, *old.previous)[:MAX_ALIAS_HISTORY] if old else (),
                updated_at=datetime.fromtimestamp(transaction.now, UTC),
            )
            transaction.put(name, alias)
            transaction.put(model_id, model, aliases=(*model.aliases, name))
            transaction.update_revision()
            return alias

        return self._catalog.run_replicated_transaction(update_records)

    def delete_alias(self, name: str) -> None:
        def delete_record(transaction: Transaction) -> None:
            alias = transaction.get(AliasRecord, name)
            if alias is None:
                raise NotFoundError(f"Alias '{name}' does not exist.")
            _detach_alias(transaction, alias)
            transaction.delete(AliasRecord, name)
            transaction.update_revision()

        self._catalog.run_replicated_transaction(delete_record)


def add_to_list(transaction: Transaction, model_id: str, card: JsonObject) -> str:
    """Write a model's card, and return its list position: that of its fit, or else the first."""
    fit = transaction.get(FitRecord, model_id)
    reverse_timestamp = MAX_TIMESTAMP_MICROSECONDS - int(transaction.now * 1e6)
    position = fit.position if fit else f"{reverse_timestamp:016}-{model_id}"
    transaction.put(position, PositionRecord(model_id=model_id))
    transaction.put(model_id, CardRecord(content=_replace_name(card, None)))
    _put_name(transaction, model_id, card.get("name"))
    return position


def remove_from_list(
    transaction: Transaction, model_id: str, record: ModelRecord | FitRecord
) -> None:
    transaction.delete(PositionRecord, record.position)
    for record_type in (CardRecord, NameRecord, type(record)):
        transaction.delete(record_type, model_id)


def get_claimed_fit(transaction: Transaction, model_id: str, claim: str) -> FitRecord | None:
    fit = transaction.get(FitRecord, model_id)
    return fit if fit and fit.claim == claim and fit.failure is None else None


def _replace_name(card: JsonObject, record: NameRecord | None) -> JsonObject:
    unnamed_card = {key: value for key, value in card.items() if key != "name"}
    return unnamed_card | {"name": record.name} if record else unnamed_card


def _put_name(transaction: Transaction, model_id: str, name: str | None) -> NameRecord | None:
    if name is None:
        transaction.delete(NameRecord, model_id)
        return None
    transaction.put(model_id, record := NameRecord(name=name))
    return record


def _build_entry(
    model_id: str, card: JsonObject, record: ModelRecord | FitRecord, now: float
) -> ModelEntry:
    if isinstance(record, ModelRecord):
        return ModelEntry(model_id, "ready", card, digest=record.blob.digest)
    if record.is_running(now):
        return ModelEntry(model_id, "fitting", card, record.progress)
    failure = record.failure or EXPIRED_CLAIM_FAILURE
    return ModelEntry(model_id, "failed", card, record.progress, failure)


def _require_model(model_id: str, transaction: Transaction) -> ModelRecord:
    if record := transaction.get(ModelRecord, model_id):
        return record
    if fit := transaction.get(FitRecord, model_id):
        status = "is still being fitted" if fit.is_running(transaction.now) else "failed to fit"
        raise ConflictError(f"Model '{model_id}' {status}. See its card for details.")
    raise NotFoundError(f"Model '{model_id}' does not exist.")


def _require_dataset(version: str, transaction: Transaction) -> DatasetRecord:
    if record := transaction.get(DatasetRecord, version):
        return record
    raise NotFoundError(f"Dataset version '{version}' does not exist.")


def _retain_dataset(
    transaction: Transaction, version: str, lost_blob: Blob | None, new_blob: Blob | None = None
) -> bool:
    """Increment a dataset's reference count; return false if it has no usable blob."""
    record = transaction.get(DatasetRecord, version)
    model_count = record.model_count + 1 if record else 1
    if record and record.blob != lost_blob:
        transaction.put(version, record, model_count=model_count)
        return True
    if new_blob:
        if record:
            add_tombstone(transaction, record.blob)
        reference_blob(transaction, new_blob)
        transaction.put(version, DatasetRecord(blob=new_blob, model_count=model_count))
    return bool(new_blob)


def _release_dataset(transaction: Transaction, version: str) -> None:
    record = _require_dataset(version, transaction)
    if record.model_count > 1:
        transaction.put(version, record, model_count=record.model_count - 1)
    else:
        transaction.delete(DatasetRecord, version)
        add_tombstone(transaction, record.blob)


def _delete_records(model_id: str, transaction: Transaction) -> None:
    if fit := transaction.get(FitRecord, model_id):
        remove_from_list(transaction, model_id, fit)
        add_tombstone(transaction, None)
        transaction.record_change()
        return
    record = _require_model(model_id, transaction)
    if record.aliases:
        names = ", ".join(f"'{name}'" for name in record.aliases)
        raise ConflictError(
            f"Model '{model_id}' is in use as {names}. Move or delete each alias first."
        )
    remove_from_list(transaction, model_id, record)
    add_tombstone(transaction, record.blob)
    _release_dataset(transaction, record.dataset_version)
    transaction.update_revision()


def _detach_alias(transaction: Transaction, alias: AliasRecord) -> None:
    model = _require_model(alias.model_id, transaction)
    aliases = tuple(name for name in model.aliases if name != alias.name)
    # Resetting `idle_since` leaves time for a rollback before the model expires.
    transaction.put(alias.model_id, model, aliases=aliases, idle_since=transaction.now)
