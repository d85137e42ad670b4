"""The estimator in a program that forks, or that limits its workers' threads."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import joblib
import pytest
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock
from numpy.testing import assert_array_equal
from sklearn.base import clone
from threadpoolctl import threadpool_info, threadpool_limits

from gapfield.core.estimator.process_state import limit_blas_threads
from gapfield.core.threads import count_threads

pytestmark = pytest.mark.filterwarnings(
    "ignore::gapfield.GapfieldWarning", "ignore:.*fork:DeprecationWarning"
)
TIMEOUT = 120


def run_in_forked_child(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(TIMEOUT)
    process.kill()
    assert process.exitcode == 0


@contextmanager
def hold_in_thread(context, timeout):
    """Stay inside `context` in another thread, until the block ends or `timeout` expires."""
    entered, released = threading.Event(), threading.Event()

    def enter_context():
        with context:
            entered.set()
            released.wait(timeout)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(enter_context)
        assert entered.wait(TIMEOUT)
        try:
            yield
        finally:
            released.set()


@pytest.mark.slow
def test_fork_while_other_threads_predict(model, X):
    expected, stopped = model.predict_proba(X), threading.Event()

    def predict_until_stopped():
        while not stopped.is_set():
            model.predict(X[:5])

    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(predict_until_stopped) for _ in range(3)]
        try:
            for _ in range(20):
                run_in_forked_child(lambda: assert_array_equal(model.predict_proba(X), expected))
        finally:
            stopped.set()
    assert not any(future.exception() for future in futures)


@pytest.mark.slow
@pytest.mark.parametrize("lock", [global_compiler_lock, ffi.lib._lock], ids=["numba", "LLVM"])
def test_fork_while_other_thread_compiles(lock, model, X, y):
    def fit_in_new_thread():
        with ThreadPoolExecutor(1) as executor:
            executor.submit(lambda: clone(model).fit(X, y).predict(X)).result()
        with lock:
            pass

    with hold_in_thread(lock, timeout=0.2):
        run_in_forked_child(fit_in_new_thread)


def test_forked_child_restores_blas_limit():
    def check_limits():
        assert threadpool_info() == expected

    with threadpool_limits(2, "blas"):
        expected = threadpool_info()
        with hold_in_thread(limit_blas_threads(), TIMEOUT):
            run_in_forked_child(check_limits)


@pytest.mark.slow
def test_joblib_limits_worker_threads():
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert joblib.Parallel(2)(joblib.delayed(count_threads)() for _ in range(2)) == [1, 1]
