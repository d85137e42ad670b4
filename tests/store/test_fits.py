from time import monotonic

import pytest

from gapfield.app.errors import ClaimLostError, ConflictError
from tests.store.backends import read_chunks
from tests.store.helpers import add_model, inject_after_call, list_record_keys, run_concurrently

EXPIRED_CLAIM_SECONDS = -1


def test_only_one_concurrent_claim_succeeds(store, other_store):
    claims = run_concurrently(
        lambda index: (store, other_store)[index % 2].fits.acquire_claim("m", {"by": index})
    )

    [winner_index] = [index for index, claim in enumerate(claims) if claim]
    assert store.models.get_entry("m").card == {"by": winner_index}


def test_entry_shows_progress_then_model(store, other_store):
    claim = store.fits.acquire_claim("m", {"rows": 3})
    assert store.fits.renew_claim("m", claim, 0.4)
    [entry] = other_store.models.list_entries(None, 10).entries
    assert (entry.status, entry.progress, entry.card) == ("fitting", 0.4, {"rows": 3})

    stored_entry, _ = add_model(store, "m", claim=claim)
    store.fits.record_failure("m", claim, {"detail": "too late"})

    assert other_store.models.list_entries(None, 10).entries == [stored_entry]
    assert not store.fits.renew_claim("m", claim, 1.0)
    assert other_store.fits.acquire_claim("m", {}) is None


def test_failed_fit_shows_reason_and_can_be_retried(store):
    claim = store.fits.acquire_claim("m", {})
    store.fits.record_failure("m", claim, {"detail": "one class"})

    assert not store.fits.renew_claim("m", claim, 0.5)
    entry = store.models.get_entry("m")
    assert (entry.status, entry.failure) == ("failed", {"detail": "one class"})
    assert store.fits.acquire_claim("m", {})
    assert store.models.get_entry("m").failure is None


def test_expired_claim_shows_as_failed_and_can_be_reacquired(store, other_store, backend):
    expired_claim = store.fits.acquire_claim("m", {}, EXPIRED_CLAIM_SECONDS)
    entry = other_store.models.get_entry("m")
    assert entry.status == "failed"
    assert "Send the fit again" in entry.failure["detail"]

    assert other_store.fits.acquire_claim("m", {})
    assert not store.fits.renew_claim("m", expired_claim, 0.9)
    store.fits.release_claim("m", expired_claim)
    with pytest.raises(ClaimLostError):
        add_model(store, "m", claim=expired_claim)
    assert [entry.status for entry in other_store.models.list_entries(None, 10).entries] == [
        "fitting"
    ]
    assert read_chunks(backend) == {}


def test_expired_claim_can_be_renewed_by_owner(store):
    claim = store.fits.acquire_claim("m", {}, EXPIRED_CLAIM_SECONDS)

    assert store.fits.renew_claim("m", claim, 0.5)
    assert store.models.get_entry("m").status == "fitting"


def test_deleted_fit_cannot_store_model(store, other_store):
    claim = store.fits.acquire_claim("m", {})
    other_store.models.delete_model("m")
    inject_after_call(store, "put_chunk", lambda: pytest.fail("The deleted rows were written."))

    with pytest.raises(ClaimLostError):
        add_model(store, "m", claim=claim)
    assert store.models.get_entry("m") is None


@pytest.mark.parametrize("is_finished", [False, True])
def test_request_older_than_deletion_cannot_claim(store, other_store, is_finished):
    claim, received_at = store.fits.acquire_claim("m", {}), monotonic()
    if is_finished:
        add_model(store, "m", claim=claim)
    store.models.delete_model("m")
    other_store.collect_garbage()

    with pytest.raises(ClaimLostError, match="deleted"):
        other_store.fits.acquire_claim("m", {}, received_at=received_at)
    assert other_store.models.get_entry("m") is None
    assert other_store.fits.acquire_claim("m", {}, received_at=monotonic())


def test_waiting_request_acquires_released_claim(store, other_store):
    claim, received_at = store.fits.acquire_claim("m", {}), monotonic()
    store.fits.release_claim("m", claim)

    assert other_store.fits.acquire_claim("m", {}, received_at=received_at)


def test_only_fitting_delete_skips_ended_fits(store):
    add_model(store, "ready")
    store.fits.acquire_claim("failed", {}, EXPIRED_CLAIM_SECONDS)
    store.fits.acquire_claim("running", {})

    store.models.delete_model("running", only_fitting=True)
    for model_id in ("ready", "failed"):
        with pytest.raises(ConflictError, match="has ended"):
            store.models.delete_model(model_id, only_fitting=True)

    assert [entry.id for entry in store.models.list_entries(None, 10).entries] == [
        "failed",
        "ready",
    ]


def test_released_claim_leaves_no_records(store):
    store.fits.release_claim("m", store.fits.acquire_claim("m", {}))

    assert list_record_keys(store) == []


def test_import_ends_fit_of_same_model(store):
    claim = store.fits.acquire_claim("m", {})
    imported_entry, _ = add_model(store, "m", model=b"imported")

    assert add_model(store, "m", claim=claim) == (imported_entry, False)


def test_garbage_collection_deletes_only_old_failures(store):
    store.fits.acquire_claim("old", {}, -2 * 24 * 3600)
    store.fits.acquire_claim("recent", {}, EXPIRED_CLAIM_SECONDS)
    store.fits.acquire_claim("running", {})
    store.collect_garbage()

    assert [entry.id for entry in store.models.list_entries(None, 10).entries] == [
        "running",
        "recent",
    ]
