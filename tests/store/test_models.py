import hashlib
import json
import random
import time

import pytest

from gapfield.app.errors import ConflictError, NotFoundError, UnusableStoreError
from gapfield.app.store.blobs import CHUNK_BYTES
from gapfield.core.errors import DamagedModelError
from tests.store.backends import overwrite_chunk, read_chunks
from tests.store.helpers import (
    add_model,
    collect_garbage_after_retention,
    inject_after_call,
    list_record_keys,
    run_concurrently,
)


def test_other_replica_reads_stored_model(store, other_store):
    card = {"classes": ["é", 2**70, 1.5, True], "nested": {"none": None}}
    entry, created = store.models.add_model("m", card, b"model", "v1", b"rows")

    digest = hashlib.sha256(b"model").hexdigest()
    assert created
    assert other_store.models.get_entry("m") == entry
    assert (entry.status, entry.card, entry.digest) == ("ready", card, digest)
    assert other_store.models.read_model("m") == (b"model", digest)
    assert other_store.models.read_dataset("v1") == b"rows"
    assert other_store.models.get_digests(["m", "absent"]) == {"m": digest}
    assert other_store.models.get_digests([]) == {}


@pytest.mark.parametrize("size", [0, CHUNK_BYTES, 17 * CHUNK_BYTES + 1])
def test_large_blobs_are_chunked(store, backend, size):
    data = random.Random(0).randbytes(size)
    add_model(store, "m", model=data)

    assert store.models.read_model("m")[0] == data
    assert max(map(len, read_chunks(backend).values())) <= CHUNK_BYTES


@pytest.mark.parametrize("name", ["absent", "", "a/b", "{x}", "é\0'; --"])
def test_unknown_names_are_not_found(store, name):
    add_model(store, "m")

    assert store.models.get_entry(name) is None
    for operation in (
        store.models.read_model,
        store.models.read_dataset,
        store.models.delete_model,
    ):
        with pytest.raises(NotFoundError):
            operation(name)


def test_first_concurrent_insert_wins(store, backend):
    results = run_concurrently(lambda index: add_model(store, "m", model=b"copy %d" % index))

    [winner_index] = [index for index, (_, created) in enumerate(results) if created]
    assert {entry.digest for entry, _ in results} == {store.models.get_entry("m").digest}
    assert sorted(read_chunks(backend).values()) == [b"copy %d" % winner_index, b"rows"]


def test_dataset_is_reference_counted(store, backend):
    run_concurrently(lambda index: add_model(store, f"m{index}"))
    assert list(read_chunks(backend).values()).count(b"rows") == 1

    run_concurrently(lambda index: store.models.delete_model(f"m{index}"), 7)
    assert store.models.read_dataset("v1") == b"rows"

    store.models.delete_model("m7")
    assert read_chunks(backend) == {}
    with pytest.raises(NotFoundError):
        store.models.read_dataset("v1")


def test_dataset_deleted_during_add_is_uploaded_again(store, other_store):
    add_model(store, "old")
    inject_after_call(store, "put_chunk", lambda: other_store.models.delete_model("old"))

    assert add_model(store, "new")[1]
    assert store.models.read_dataset("v1") == b"rows"


def test_refit_during_delete_keeps_blobs(store, other_store):
    add_model(store, "m")
    inject_after_call(store, "scan_range", lambda: add_model(other_store, "m", model=b"again"))
    store.models.delete_model("m")
    store.collect_garbage()

    assert store.models.read_model("m")[0] == b"again"
    assert store.models.read_dataset("v1") == b"rows"


@pytest.mark.parametrize(
    ("method_name", "call_count"), [("compare_and_swap", 1), ("read_values", 3), ("get_chunk", 1)]
)
def test_import_during_delete_is_stored(store, other_store, method_name, call_count):
    add_model(other_store, "m", model=bytes(2 * CHUNK_BYTES))
    inject_after_call(store, method_name, lambda: other_store.models.delete_model("m"), call_count)

    _, created = store.models.add_model(
        "m", {}, b"imported", "v1", b"rows", verify_existing=pytest.fail
    )

    assert created
    assert (store.models.read_model("m")[0], store.models.read_dataset("v1")) == (
        b"imported",
        b"rows",
    )


def test_import_verifies_existing_copy(store):
    entry, verified = add_model(store, "m")[0], []

    result = store.models.add_model(
        "m", {}, b"other", "v1", b"rows", verify_existing=verified.append
    )

    assert (result, verified) == ((entry, False), [b"model"])


def test_rename_changes_only_name(store, other_store):
    original_entry, _ = add_model(store, "m", name="first.csv")
    add_model(store, "unnamed")
    assert other_store.models.get_names(["m", "unnamed"]) == {"m": "first.csv"}

    renamed_entry = store.models.rename_model("m", "Pumps, März")

    assert (renamed_entry.card, renamed_entry.digest) == (
        {"id": "m", "name": "Pumps, März"},
        original_entry.digest,
    )
    assert (
        other_store.models.get_entry("m")
        == other_store.models.list_entries(None, 2).entries[1]
        == renamed_entry
    )
    assert add_model(store, "m", name="sent again") == (renamed_entry, False)
    assert (
        store.models.rename_model("m", None).card
        == other_store.models.get_entry("m").card
        == {"id": "m"}
    )
    with pytest.raises(NotFoundError):
        store.models.rename_model("absent", "any")


def test_rename_during_fit_persists_until_delete(store):
    claim = store.fits.acquire_claim("m", {"name": "first.csv"})
    assert store.models.rename_model("m", "better").status == "fitting"

    entry, _ = add_model(store, "m", claim=claim, name="first.csv")

    assert entry == store.models.get_entry("m")
    assert entry.card["name"] == "better"
    store.models.delete_model("m")
    collect_garbage_after_retention(store)
    assert list_record_keys(store) == []


def test_delete_during_read_raises_not_found(store, other_store):
    add_model(store, "m", model=bytes(2 * CHUNK_BYTES))
    inject_after_call(store, "get_chunk", lambda: other_store.models.delete_model("m"))

    with pytest.raises(NotFoundError):
        store.models.read_model("m")


def test_corrupt_blob_error_names_model_or_dataset(store, backend):
    add_model(store, "m")
    for key in read_chunks(backend):
        overwrite_chunk(backend, key, b"other")

    with pytest.raises(DamagedModelError, match="model 'm' is corrupt"):
        store.models.read_model("m")
    with pytest.raises(DamagedModelError, match="dataset 'v1' is corrupt"):
        store.models.read_dataset("v1")


def test_pagination_is_newest_first_and_stable(store):
    for model_id in "caebd":
        add_model(store, model_id)

    first_page = store.models.list_entries(None, 2)
    store.models.delete_model("b")
    add_model(store, "f")
    second_page = store.models.list_entries(first_page.next_cursor, 3)

    assert [entry.id for entry in first_page.entries + second_page.entries] == list("dbeac")
    assert second_page.next_cursor is None
    assert store.models.list_entries("not a cursor", 2).entries == []


def test_revision_changes_only_when_caches_must_refresh(store):
    revisions = [store.read_revision()]
    add_model(store, "m")
    store.fits.acquire_claim("f", {})
    store.collect_garbage()
    assert store.read_revision() == revisions[0]

    for apply_change in (
        lambda: store.aliases.move_alias("live", "m", None),
        lambda: store.aliases.delete_alias("live"),
        lambda: store.models.rename_model("m", "new"),
        lambda: store.models.delete_model("m"),
    ):
        apply_change()
        assert store.read_revision() not in revisions
        revisions.append(store.read_revision())


def test_expiry_skips_new_and_recently_aliased_models(store, backend):
    for model_id in ("old", "named", "recently-named"):
        add_model(store, model_id, model=model_id.encode())
    store.aliases.move_alias("live", "recently-named", None)
    assert store.models.expire_models(3600) == []

    time.sleep(0.01)
    cutoff = time.time()
    store.aliases.move_alias("live", "named", "recently-named")
    add_model(store, "new")
    store._backend.get_time = lambda: cutoff + 3600

    assert store.models.expire_models(3600) == ["old"]
    store.collect_garbage()
    assert b"old" not in read_chunks(backend).values()


def test_alias_set_during_expiry_keeps_model(store, other_store):
    add_model(store, "m")
    inject_after_call(
        store, "scan_range", lambda: other_store.aliases.move_alias("live", "m", None)
    )

    assert store.models.expire_models(-1) == []


def test_reading_unfinished_model_raises_conflict(store):
    store.fits.acquire_claim("m", {})

    with pytest.raises(ConflictError, match="still being fitted"):
        store.models.read_model("m")


def test_records_are_written_with_layout_1_keys(store):
    add_model(store, "m")
    add_model(store, "deleted")
    store.models.delete_model("deleted")

    records = {key: json.loads(value) for key, value in store._backend.scan_range("", "~", -1)}

    assert records["setting/identity"].keys() == {"id", "changes", "recent", "accepted_at"}
    assert records["dataset/v1"].keys() == {"blob", "models"}
    assert records["dataset/v1"]["blob"].keys() == {"name", "chunks", "digest"}
    assert records["deletion/deleted"].keys() == {"at"}


def test_newer_layout_is_rejected(store):
    store._backend.compare_and_swap({}, {"setting/layout": b'{"value": "2"}'})

    for operation in (
        store.check_configuration,
        store.read_revision,
        lambda: add_model(store, "m"),
    ):
        with pytest.raises(UnusableStoreError, match="has layout 2"):
            operation()


def test_corrupt_record_error_names_record_type(store):
    add_model(store, "m")
    store._backend.compare_and_swap({}, {"model/m": b"{"})

    with pytest.raises(UnusableStoreError, match="corrupt 'model' record"):
        store.models.get_entry("m")
