import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from gapfield.app.process import limit_blas_threads
from gapfield.core import threads
from gapfield.core.threads import count_available_cores, count_threads, map_chunks, map_rows

TIMEOUT = 60


@pytest.fixture
def environment(monkeypatch):
    """An empty environment, and a new pool for four cores."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(threads, "count_available_cores", lambda: 4)
    threads._get_pool.cache_clear()
    yield os.environ
    threads._get_pool.cache_clear()


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("2:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_cgroup_quota_limits_cores(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert count_available_cores(tmp_path) == expected


@pytest.mark.parametrize("item_count", [0, 1, 2, 3, 7, 1_001])
@pytest.mark.parametrize("seconds_per_item", [0, 0.001, 1])
def test_chunks_partition_items_in_order(item_count, seconds_per_item):
    chunks = map_chunks(range(item_count).__getitem__, item_count, seconds_per_item)
    assert [item for chunk in chunks for item in chunk] == list(range(item_count))
    assert all(chunks) or not item_count


def negate_in_parallel():
    return map_rows(np.negative, np.arange(100.0), seconds_per_row=1).tolist()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_creates_new_thread_pool():
    expected = [-number for number in range(100)]
    assert negate_in_parallel() == expected
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(negate_in_parallel).get(timeout=60) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 4),
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "3,1"}, 3),
        ({"OMP_NUM_THREADS": "64"}, 4),
        ({"NUMBA_NUM_THREADS": "1"}, 1),
        ({"NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "1"}, 2),
        ({"NUMBA_NUM_THREADS": "0", "OMP_NUM_THREADS": "2"}, 2),
        ({"NUMBA_NUM_THREADS": "", "OMP_NUM_THREADS": "all"}, 4),
    ],
)
def test_environment_limits_threads(environment, variables, expected):
    environment.update(variables)
    barrier = threading.Barrier(expected, timeout=TIMEOUT)

    def get_thread_id(_):
        barrier.wait()
        return threading.get_ident()

    assert len(set(map_chunks(get_thread_id, 1_000, seconds_per_item=1))) == expected
    limit_blas_threads()  # The commands' default for BLAS does not apply to the kernels.
    assert count_threads() == expected


def test_nested_calls_complete(environment):
    def sum_chunk(chunk):
        items = range(100)[chunk]
        return sum(map_chunks(lambda inner: sum(items[inner]), len(items), seconds_per_item=1))

    assert sum(map_chunks(sum_chunk, 100, seconds_per_item=1)) == sum(range(100))


def test_error_of_first_failing_chunk_is_raised(environment):
    def reject_chunk(chunk):
        if chunk.start >= 3:
            raise ValueError(f"chunk {chunk.start}")

    with pytest.raises(ValueError, match=r"chunk 3$"):
        map_chunks(reject_chunk, 16, seconds_per_item=1)
    assert negate_in_parallel() == [-number for number in range(100)]


def test_caller_runs_all_chunks_if_no_thread_starts(environment, monkeypatch):
    def refuse_start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse_start)
    assert negate_in_parallel() == [-number for number in range(100)]


@pytest.mark.parametrize("first_call", ["pass", "count_items()"])
def test_thread_outlives_main_thread(first_call):
    source = f"""if True:
        import threading
        from gapfield.core import threads

        def count_items():
            return sum(threads.map_chunks(lambda chunk: chunk.stop - chunk.start, 100, 1))

        def print_after_exit():
            threading.main_thread().join()
            print(count_items())

        threads.count_available_cores = lambda: 4
        {first_call}
        threading.Thread(target=print_after_exit).start()
        """
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=TIMEOUT)
    assert (process.stdout.strip(), process.stderr) == (b"100", b"")
