"""A store that is emptied, replaced or rolled back while processes are using it."""

from contextlib import closing

import pytest

from gapfield.app.errors import StoreReplacedError
from gapfield.app.store import open_store
from gapfield.app.store.catalog import MAX_RECENT_TOKENS
from tests.store.backends import create_backup, restore_backup
from tests.store.helpers import add_model, inject_after_call, run_concurrently


def assert_rejected(store, message_pattern):
    for operation in (
        store.read_revision,
        store.collect_garbage,
        store.aliases.list_aliases,
        lambda: store.aliases.move_alias("canary", "old", None),
        lambda: store.fits.acquire_claim("fit", {}),
        lambda: store.models.get_entry("old"),
        lambda: store.models.read_model("old"),
        lambda: store.models.list_entries(None, 10),
        lambda: store.models.rename_model("old", "name"),
        lambda: store.models.delete_model("old"),
        lambda: add_model(store, "rejected"),
    ):
        with pytest.raises(StoreReplacedError, match=message_pattern):
            operation()


def run_with_new_store(backend, action):
    with closing(open_store(backend.url)) as store:
        return action(store)


def accept_store(backend):
    run_with_new_store(backend, lambda store: store.accept_current_state())


@pytest.fixture
def empty_backup(store, backend):
    return create_backup(backend)


@pytest.fixture
def backup(store, backend, empty_backup):
    add_model(store, "old")
    store.aliases.move_alias("live", "old", None)
    return create_backup(backend)


def test_emptied_store_is_rejected_until_accepted(store, backend, empty_backup, backup):
    restore_backup(backend, empty_backup)

    assert_rejected(store, "emptied")
    assert (
        run_with_new_store(backend, lambda new_store: new_store._backend.scan_range("", "~", -1))
        == []
    )
    accept_store(backend)
    assert store.aliases.list_aliases() == []
    assert add_model(store, "new")[1]


def test_foreign_store_is_rejected_despite_earlier_acceptance(store, backend, empty_backup):
    accept_store(backend)
    run_with_new_store(
        backend, lambda new_store: [add_model(new_store, f"m{index}") for index in range(3)]
    )
    foreign_backup = create_backup(backend)
    restore_backup(backend, empty_backup)
    add_model(store, "old")

    restore_backup(backend, foreign_backup)

    assert_rejected(store, "replaced by another")


@pytest.mark.parametrize(
    "apply_change",
    [
        lambda store: add_model(store, "new"),
        lambda store: store.aliases.delete_alias("live"),
        lambda store: store.models.rename_model("old", "name"),
    ],
    ids=["model", "alias", "name"],
)
def test_older_backup_is_rejected_until_accepted(store, other_store, backend, backup, apply_change):
    apply_change(store)
    other_store.read_revision()

    restore_backup(backend, backup)

    for replica in (store, other_store):
        assert_rejected(replica, "rolled back")
    accept_store(backend)
    for replica in (store, other_store):
        assert replica.aliases.get_alias("live").model_id == "old"


def test_restored_data_needs_no_acceptance(store, backend, empty_backup, backup):
    restore_backup(backend, empty_backup)
    assert_rejected(store, "emptied")

    restore_backup(backend, backup)

    assert store.models.read_model("old")[0] == b"model"


def test_backup_with_new_writes_is_rejected(store, backend, backup):
    add_model(store, "lost")
    restore_backup(backend, backup)

    for change_count in (2, MAX_RECENT_TOKENS):
        with closing(open_store(backend.url)) as new_store:
            for step in range(change_count):
                new_store.models.rename_model("old", str(step))
        assert_rejected(store, "rolled back")


def test_acceptance_does_not_cover_later_restore(store, backend, backup):
    accept_store(backend)
    accepted_backup = create_backup(backend)
    add_model(store, "lost")

    restore_backup(backend, accepted_backup)

    assert_rejected(store, "rolled back")


def test_write_fails_if_store_is_emptied_concurrently(store, backend, empty_backup, backup):
    inject_after_call(store, "put_chunk", lambda: restore_backup(backend, empty_backup))

    with pytest.raises(StoreReplacedError):
        add_model(store, "new")


def test_concurrent_changes_cause_no_false_positive(store, other_store, backup):
    other_store.read_revision()

    def rename_repeatedly(index):
        for step in range(MAX_RECENT_TOKENS // 4):
            store.models.rename_model("old", f"{index} {step}")
            store.read_revision()

    run_concurrently(rename_repeatedly)

    assert other_store.read_revision() == store.read_revision()


def test_first_release_store_gains_only_identity(other_store, backend, backup):
    other_store._backend.compare_and_swap({}, {"setting/identity": None})
    first_release_backup, items_before = (
        create_backup(backend),
        dict(other_store._backend.scan_range("", "~", -1)),
    )

    other_store.check_configuration()

    items_after = dict(other_store._backend.scan_range("", "~", -1))
    assert items_after.pop("setting/identity")
    assert items_after == items_before
    restore_backup(backend, first_release_backup)
    assert_rejected(other_store, "replaced")
