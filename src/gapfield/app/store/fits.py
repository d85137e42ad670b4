"""Claims on fits. A claim is exclusive, and its owner renews it with heartbeats."""

import secrets
from collections.abc import Callable
from functools import partial
from time import monotonic

from gapfield.app.errors import ClaimLostError
from gapfield.app.store.blobs import add_tombstone
from gapfield.app.store.catalog import Catalog, Transaction
from gapfield.app.store.models import add_to_list, get_claimed_fit, remove_from_list
from gapfield.app.store.records import DeletionRecord, FitRecord, JsonObject, ModelRecord

DEFAULT_CLAIM_SECONDS = 15.0


class FitStore:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def acquire_claim(
        self,
        model_id: str,
        card: JsonObject,
        claim_seconds: float = DEFAULT_CLAIM_SECONDS,
        received_at: float | None = None,
    ) -> str | None:
        """Return a claim token, or `None` if the model is ready or being fitted.

        `received_at` is the request's arrival time on the monotonic clock. A request older than
        the model's deletion is rejected, because it would store the deleted rows again.
        """
        claim = secrets.token_hex(8)

        def try_acquire(transaction: Transaction) -> str | None:
            fit = transaction.get(FitRecord, model_id)
            if transaction.get(ModelRecord, model_id) or (fit and fit.is_running(transaction.now)):
                return None
            deletion, now = transaction.get(DeletionRecord, model_id), transaction.now
            if (
                deletion
                and received_at
                and 0 <= now - deletion.deleted_at < monotonic() - received_at
            ):
                raise ClaimLostError(f"Model '{model_id}' was deleted while this fit was queued.")
            position = add_to_list(transaction, model_id, card)
            record = FitRecord(position=position, claim=claim, alive_until=now + claim_seconds)
            transaction.put(model_id, record)
            return claim

        return self._catalog.run_transaction(try_acquire)

    def renew_claim(
        self,
        model_id: str,
        claim: str,
        progress: float,
        claim_seconds: float = DEFAULT_CLAIM_SECONDS,
    ) -> bool:
        """Extend a claim, even an expired one; return whether the caller still owns it."""

        def extend_deadline(transaction: Transaction, fit: FitRecord) -> None:
            deadline = transaction.now + claim_seconds
            transaction.put(model_id, fit, progress=progress, alive_until=deadline)

        return self._run_if_claimed(model_id, claim, extend_deadline)

    def record_failure(self, model_id: str, claim: str, failure: JsonObject) -> None:
        """End a fit, and store the reason for clients to read."""
        self._run_if_claimed(
            model_id,
            claim,
            lambda transaction, fit: transaction.put(model_id, fit, failure=failure),
        )

    def release_claim(self, model_id: str, claim: str) -> None:
        """End a fit, and remove its records."""
        self._run_if_claimed(
            model_id, claim, lambda transaction, fit: remove_from_list(transaction, model_id, fit)
        )

    def delete_expired_records(self, max_age_seconds: float) -> None:
        """Delete the records of failed fits and of deletions older than `max_age_seconds`."""

        def expire_fit(model_id: str, transaction: Transaction) -> None:
            fit = transaction.get(FitRecord, model_id)
            if fit and fit.alive_until < cutoff:
                remove_from_list(transaction, model_id, fit)
                add_tombstone(transaction, None)  # the failure message may contain cell values

        def expire_deletion(model_id: str, transaction: Transaction) -> None:
            deletion = transaction.get(DeletionRecord, model_id)
            if deletion and deletion.deleted_at < cutoff:
                transaction.delete(DeletionRecord, model_id)

        cutoff = self._catalog.backend.get_time() - max_age_seconds
        for model_id, fit in self._catalog.scan_records(FitRecord).items():
            if fit.alive_until < cutoff:
                self._catalog.run_transaction(partial(expire_fit, model_id))
        for model_id, deletion in self._catalog.scan_records(DeletionRecord).items():
            if deletion.deleted_at < cutoff:
                self._catalog.run_transaction(partial(expire_deletion, model_id))

    def _run_if_claimed(
        self, model_id: str, claim: str, operation: Callable[[Transaction, FitRecord], None]
    ) -> bool:
        def run_operation(transaction: Transaction) -> bool:
            if fit := get_claimed_fit(transaction, model_id, claim):
                operation(transaction, fit)
            return fit is not None

        return self._catalog.run_transaction(run_operation)
