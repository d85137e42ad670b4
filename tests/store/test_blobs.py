import secrets
from contextlib import closing, suppress

import pytest

from gapfield.app.errors import StoreUnavailableError
from gapfield.app.store import open_store
from gapfield.app.store.blobs import reference_blob
from tests.store.backends import find_files_containing, read_chunks
from tests.store.helpers import (
    add_model,
    collect_garbage_after_retention,
    inject_after_call,
    list_record_keys,
    simulate_crash,
)


def test_delete_purges_files(store, backend):
    marker = secrets.token_hex(16)
    add_model(store, "kept", "v2")
    store.models.add_model("m", {"classes": [marker]}, marker.encode(), "v1", marker.encode() * 999)
    assert find_files_containing(backend, marker)

    store.models.delete_model("m")

    assert find_files_containing(backend, marker) == []
    assert store.models.read_model("kept")[0] == b"model"


def test_deleting_failed_fit_purges_failure_message(store, backend):
    marker = secrets.token_hex(16)
    store.fits.record_failure("m", store.fits.acquire_claim("m", {}), {"detail": marker})
    assert find_files_containing(backend, marker)

    store.models.delete_model("m")

    assert find_files_containing(backend, marker) == []


@pytest.mark.parametrize(
    ("method_name", "call_count"),
    [("compare_and_swap", index) for index in range(1, 7)]
    + [("put_chunk", 1), ("put_chunk", 2), ("delete_chunk", 1)],
)
def test_crash_at_any_write_is_atomic(store, backend, method_name, call_count):
    with closing(open_store(backend.url)) as crashing_store, suppress(SystemExit):
        inject_after_call(crashing_store, method_name, simulate_crash, call_count)
        add_model(crashing_store, "m")
        crashing_store.models.delete_model("m")
        pytest.fail("The injected crash did not occur.")
    collect_garbage_after_retention(store)

    if store.models.get_entry("m"):
        assert (store.models.read_model("m")[0], store.models.read_dataset("v1")) == (
            b"model",
            b"rows",
        )
        store.models.delete_model("m")
    assert read_chunks(backend) == {}
    assert set(list_record_keys(store)) <= {"deletion/m"}


def test_garbage_collection_skips_active_upload(store, other_store):
    inject_after_call(store, "put_chunk", other_store.collect_garbage)
    add_model(store, "m")

    assert store.models.read_model("m")[0] == b"model"


def test_expired_upload_is_not_committed(store, other_store, backend):
    inject_after_call(store, "put_chunk", lambda: collect_garbage_after_retention(other_store))

    with pytest.raises(StoreUnavailableError, match="Retry the request"):
        add_model(store, "m")
    assert store.models.get_entry("m") is None
    assert read_chunks(backend) == {}


def test_commit_during_garbage_collection_keeps_blob(store, other_store):
    with store._blobs.upload_blobs("v1", b"model") as [blob]:
        inject_after_call(
            other_store,
            "scan_range",
            lambda: store._catalog.run_transaction(
                lambda transaction: reference_blob(transaction, blob)
            ),
            call_count=2,
        )
        collect_garbage_after_retention(other_store)

    assert store._blobs.read_blob(blob) == b"model"
