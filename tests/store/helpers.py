"""Helpers that populate a store and inject concurrent operations into its calls."""

import time
from concurrent.futures import ThreadPoolExecutor

from gapfield.app.store import RETENTION_SECONDS


def add_model(store, model_id, version="v1", model=b"model", dataset=b"rows", claim=None, **card):
    card = {"id": model_id, **card}
    return store.models.add_model(model_id, card, model, version, dataset, claim)


def inject_after_call(store, method_name, action, call_count=1):
    """Run `action` once, after the backend method `method_name` has returned `call_count` times."""
    method = getattr(store._backend, method_name)
    calls = []

    def call_method(*arguments):
        result = method(*arguments)
        calls.append(arguments)
        if len(calls) == call_count:
            action()
        return result

    setattr(store._backend, method_name, call_method)


def list_record_keys(store):
    items = store._backend.scan_range("", "~", -1)
    return [key for key, _ in items if not key.startswith("setting/")]


def collect_garbage_after_retention(store):
    store._backend.get_time = lambda: time.time() + 2 * RETENTION_SECONDS
    store.collect_garbage()


def simulate_crash():
    raise SystemExit


def run_concurrently(action, thread_count=8):
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(action, range(thread_count)))
