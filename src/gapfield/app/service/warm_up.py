"""Kernel compilation and lazy initialization, done before a process serves its first request."""

import fcntl
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import orjson
from numba.core import event

from gapfield.app.process import release_memory
from gapfield.app.service.jobs import PredictJob
from gapfield.app.service.requests import FitRequest
from gapfield.app.service.uploads import Upload
from gapfield.core.kernels.compiler import get_cache_directory
from gapfield.core.model import predictor
from gapfield.core.model.fitting import prepare_fit
from gapfield.core.table import binding
from gapfield.core.table.limits import Limits


class _CacheMissError(Exception):
    """A kernel is not in the compilation cache."""


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Calls `callback` before numba compiles a function."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def on_start(self, _: object) -> None:
        self._callback()

    def on_end(self, _: object) -> None:
        pass


def warm_up(*extra_steps: Callable[[], None]) -> None:
    """Compile or load every kernel, run an example request, then call `extra_steps`."""
    with lock_cache_on_miss(get_cache_directory()):
        for step in (binding.warm_up, predictor.warm_up_kernels, _run_example, *extra_steps):
            step()
    gc.collect()
    gc.freeze()  # or every full collection would spend tens of ms on import-time objects
    release_memory()


def warm_up_from_cache(warm_up: Callable[[], None]) -> bool:
    """Call `warm_up`, but abort at the first cache miss. Return whether it completed."""

    def raise_cache_miss() -> None:
        raise _CacheMissError

    try:
        with _open_lock(get_cache_directory()) as set_lock:
            set_lock(fcntl.LOCK_SH | fcntl.LOCK_NB)  # fails while another process compiles
        with event.install_listener("numba:compile", _CompileListener(raise_cache_miss)):
            warm_up()
    except (_CacheMissError, BlockingIOError):
        return False
    return True


@contextmanager
def lock_cache_on_miss(cache_directory: Path) -> Iterator[None]:
    """Lock the cache from the first miss, so that other processes wait instead of compiling."""
    with _open_lock(cache_directory) as set_lock:
        set_lock(fcntl.LOCK_SH)  # waiting only after a miss would compile a kernel twice
        set_lock(fcntl.LOCK_UN)
        listener = _CompileListener(lambda: set_lock(fcntl.LOCK_EX))
        with event.install_listener("numba:compile", listener):
            yield


@contextmanager
def _open_lock(cache_directory: Path) -> Iterator[Callable[[int], None]]:
    """Yield `flock` for the lock file, or a no-op if the file is read-only or another user's."""
    try:
        file = (cache_directory / "lock").open("a")
    except OSError:
        file = None
    with file or nullcontext():
        yield partial(fcntl.flock, file) if file else lambda _: None


def _run_example() -> None:
    """Fit and query a small table, to trigger the libraries' lazy initialization."""
    limits = Limits()
    rows = [f"{n * n}.5,{'uvw'[n % 3]},note {n % 2},2024-01-1{n % 9},{n % 2}" for n in range(12)]
    table = "\n".join(["size,color,note,day,label", *rows]).encode()
    upload = Upload(table, fields={"target": "label", "text": ["note"]})
    request, records = upload.read(FitRequest, limits.training)
    model = prepare_fit(records, request.rules, limits).run()
    batch = orjson.dumps({"records": [{"size": 1.5, "color": "u", "note": "note"}] * 200})
    for body in (table, batch):
        PredictJob(Upload(body)).run(model, limits, ())
