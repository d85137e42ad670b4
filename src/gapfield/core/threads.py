"""A thread pool that runs serial kernels on all available cores.

numba's `parallel=True` aborts the process when two requests call it concurrently, and
`ThreadPoolExecutor` refuses work once the main thread has exited.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Generic, TypeVar

import numpy as np

from gapfield.core.arrays import Doubles

R = TypeVar("R")
MIN_SECONDS_PER_CHUNK = 0.0005
MAX_CHUNKS_PER_THREAD = 4
THREAD_LIMIT_VARIABLES = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")
"""In order of precedence. joblib sets both in its worker processes."""


def map_chunks(function: Callable[[slice], R], item_count: int, seconds_per_item: float) -> list[R]:
    """Apply `function` to slices of `range(item_count)`, in parallel if the work is long enough.

    The calling thread runs chunks too, so `function` may call `map_chunks` without a deadlock.
    """
    max_chunks = int(min(item_count * seconds_per_item / MIN_SECONDS_PER_CHUNK, item_count))
    if max_chunks < 2 or (thread_count := count_threads()) == 1:
        return [function(slice(0, item_count))]
    # A multiple of `thread_count`, so that no thread is idle during the last chunk.
    chunks_per_thread = min(max_chunks // thread_count, MAX_CHUNKS_PER_THREAD)
    chunk_count = chunks_per_thread * thread_count or max_chunks
    bounds = [item_count * index // chunk_count for index in range(chunk_count + 1)]
    job = _Job(function, [slice(*pair) for pair in pairwise(bounds)])
    _get_pool(os.getpid()).submit_task(job.run_chunks, min(thread_count, chunk_count) - 1)
    return job.collect_results()


def map_rows(
    function: Callable[[Doubles], Doubles], rows: Doubles, seconds_per_row: float
) -> Doubles:
    """Return `function(rows)`, computed in chunks by `map_chunks`."""
    results = map_chunks(lambda chunk: function(rows[chunk]), len(rows), seconds_per_row)
    return results[0] if len(results) == 1 else np.concatenate(results)


def count_threads() -> int:
    """Return the number of threads for one batch: the cores, or the environment's lower limit."""
    core_count = _get_pool(os.getpid()).core_count
    for name in THREAD_LIMIT_VARIABLES:
        with suppress(ValueError):
            # OpenMP lists a count for each level of nesting.
            if (limit := int(os.environ.get(name, "").partition(",")[0])) > 0:
                return min(limit, core_count)
    return core_count


class _Job(Generic[R]):
    """The chunks of one call. Each is run by the first thread that takes it."""

    def __init__(self, function: Callable[[slice], R], chunks: Sequence[slice]) -> None:
        self._function = function
        self._chunk_count = len(chunks)
        self._pending = deque(enumerate(chunks))
        self._finished: SimpleQueue[None] = SimpleQueue()
        self._results: dict[int, R] = {}
        self._errors: dict[int, BaseException] = {}

    def run_chunks(self) -> None:
        while True:
            try:
                index, chunk = self._pending.popleft()
            except IndexError:
                return
            try:
                if not self._errors or index < min(self._errors.copy()):
                    self._results[index] = self._function(chunk)
            except BaseException as error:
                self._errors[index] = error
            self._finished.put(None)

    def collect_results(self) -> list[R]:
        """Run chunks, wait for the other threads, and raise the first chunk's error, if any."""
        self.run_chunks()
        for _ in range(self._chunk_count):
            self._finished.get()
        if self._errors:
            raise self._errors[min(self._errors)]
        # The pool's queue may still refer to this job, so it must not retain the results.
        return [self._results.pop(index) for index in range(self._chunk_count)]


class _ThreadPool:
    """Daemon threads, which are started on demand and never delay the exit of the process."""

    def __init__(self) -> None:
        self.core_count = count_available_cores()
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread_count = 0
        self._lock = Lock()

    def submit_task(self, task: Callable[[], None], thread_count: int) -> None:
        """Run `task` on up to `thread_count` threads."""
        # At an OS limit or during shutdown no thread can start, and the caller runs every chunk.
        with self._lock, suppress(RuntimeError):
            while self._thread_count < thread_count:
                name = f"kernel_{self._thread_count}"
                Thread(target=self._run_tasks, name=name, daemon=True).start()
                self._thread_count += 1
        for _ in range(min(thread_count, self._thread_count)):
            self._tasks.put(task)

    def _run_tasks(self) -> None:
        while True:
            self._tasks.get()()


@lru_cache(maxsize=1)
def _get_pool(pid: int) -> _ThreadPool:
    """Cached by `pid`, because a forked child inherits the pool without its threads."""
    return _ThreadPool()


def count_available_cores(root: Path = Path("/")) -> int:
    """Return the number of cores that the CPU affinity and the cgroup quotas allow."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpu_count or 1, *map(math.ceil, _read_cpu_quotas(root))])


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    for directory in list_cgroup_directories("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, then v1
            with suppress(OSError):
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def list_cgroup_directories(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """Yield the directories of the process's cgroup and of its ancestors; none outside Linux.

    Some may not exist, because a container mounts only its own subtree.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 names no controller
            mount, cgroup = root / "sys/fs/cgroup" / (controllers and controller), Path(path[1:])
            yield from (mount / directory for directory in (cgroup, *cgroup.parents))
