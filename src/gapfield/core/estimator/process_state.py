"""Process-wide state that the estimator shares with its host program: BLAS threads and locks."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import Any

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock
from threadpoolctl import ThreadpoolController

_blas_lock = threading.RLock()
_blas_limiters: list[Any] = []
_get_threadpool_controller = cache(ThreadpoolController)
_fork_locks: list[ExitStack] = []


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, as in the service, because its rounding depends on the count.

    The limit is process-wide, so it is restored when the last thread exits the block.
    """
    with _blas_lock:
        _blas_limiters.append(_get_threadpool_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _blas_lock:
            if _blas_limiters:  # Empty after a fork inside the block.
                _blas_limiters.pop().restore_original_limits()


def _acquire_locks() -> None:
    """Delay a fork until no other thread compiles or loads a kernel, or changes the BLAS limit."""
    with ExitStack() as locks:
        for lock in (global_compiler_lock, ffi.lib._lock, _blas_lock):
            locks.enter_context(lock)
        _fork_locks.append(locks.pop_all())


def _release_locks() -> None:
    if _fork_locks:  # Empty if a signal interrupted `_acquire_locks`.
        _fork_locks.pop().close()


def _reset_child() -> None:
    """Undo the state of the parent's other threads, which do not exist in a forked child."""
    _release_locks()
    while _blas_limiters:
        _blas_limiters.pop().restore_original_limits()
    if sys.version_info < (3, 12):
        # Until 3.12, each `cached_property` has one lock for all instances of its class.
        for descriptor in _iter_cached_properties():
            vars(descriptor)["lock"] = threading.RLock()


def _iter_cached_properties() -> Iterator["cached_property[Any]"]:
    modules = [module for name, module in sys.modules.items() if name.startswith("gapfield.")]
    for module in filter(None, modules):
        for member in vars(module).values():
            if isinstance(member, type) and member.__module__ == module.__name__:
                yield from (item for item in vars(member).values() if type(item) is cached_property)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_reset_child
    )
