import pytest

from gapfield.app.errors import ConflictError, NotFoundError
from gapfield.app.store.models import MAX_ALIAS_HISTORY
from tests.store.helpers import add_model, inject_after_call, run_concurrently


def test_alias_records_previous_models(store, other_store):
    for expected_id, model_id in zip([None, *"abc"], "abcc", strict=True):
        add_model(store, model_id)
        alias = store.aliases.move_alias("live", model_id, expected_id)

    assert (alias.name, alias.model_id, alias.previous) == ("live", "c", ("b", "a"))
    assert other_store.aliases.get_alias("live") == alias
    assert other_store.aliases.list_aliases() == [alias]


def test_alias_history_is_bounded(store):
    add_model(store, "0")
    add_model(store, "1")
    store.aliases.move_alias("live", "0", None)
    for index in range(MAX_ALIAS_HISTORY + 2):
        alias = store.aliases.move_alias("live", str((index + 1) % 2), str(index % 2))

    assert len(alias.previous) == MAX_ALIAS_HISTORY


def test_only_one_concurrent_move_succeeds(store):
    run_concurrently(lambda index: add_model(store, f"m{index}"), 9)
    store.aliases.move_alias("live", "m8", None)

    moves = run_concurrently(lambda index: store.aliases.move_alias("live", f"m{index}", "m8"))

    assert [alias for alias in moves if alias] == store.aliases.list_aliases()


def test_aliased_model_cannot_be_deleted(store):
    add_model(store, "m")
    for name in ("live", "canary"):
        store.aliases.move_alias(name, "m", None)

    for name in ("live", "canary"):
        with pytest.raises(ConflictError, match=name):
            store.models.delete_model("m")
        store.aliases.delete_alias(name)
    store.models.delete_model("m")

    assert store.aliases.list_aliases() == []


def test_move_during_delete_aborts_delete(store, other_store):
    add_model(store, "m")
    inject_after_call(
        store,
        "read_values",
        lambda: other_store.aliases.move_alias("live", "m", None),
        call_count=3,
    )

    with pytest.raises(ConflictError):
        store.models.delete_model("m")


def test_delete_during_move_leaves_no_dangling_alias(store, other_store):
    add_model(store, "m")
    inject_after_call(
        store, "read_values", lambda: other_store.models.delete_model("m"), call_count=2
    )

    with pytest.raises(NotFoundError):
        store.aliases.move_alias("live", "m", None)
    assert store.aliases.get_alias("live") is None


def test_alias_requires_ready_model(store):
    store.fits.acquire_claim("m", {})

    with pytest.raises(ConflictError):
        store.aliases.move_alias("live", "m", None)
    with pytest.raises(NotFoundError):
        store.aliases.delete_alias("live")
