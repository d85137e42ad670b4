"""Process-wide resource settings: thread counts, allocators and the open-file limit."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

BLAS_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
OPEN_FILE_LIMITS = (65_536, 10_240)  # macOS can reject the first despite an unlimited hard limit


def limit_blas_threads() -> None:
    """Call before importing numpy. The kernels have their own threads; BLAS's would busy-wait."""
    if "OMP_NUM_THREADS" not in os.environ:
        # Takes precedence for the kernels, which the default below must not limit.
        os.environ.setdefault("NUMBA_NUM_THREADS", str(os.cpu_count() or 1))
    for name in BLAS_THREAD_VARIABLES:
        os.environ.setdefault(name, "1")


def use_system_allocator() -> None:
    """Call before importing pyarrow, whose own allocator retains megabytes when idle."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def count_oom_kills() -> int:
    """Return the number of processes killed by Linux's OOM killer, or 0 on other systems."""
    with suppress(OSError):
        if match := re.search(rb"\noom_kill (\d+)", Path("/proc/vmstat").read_bytes()):
            return int(match[1])
    return 0


def configure_malloc() -> None:
    """Make glibc reuse freed batch buffers. Remapping them takes a tenth of a batch's time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 8 << 20)
        mallopt(M_TRIM_THRESHOLD, 32 << 20)
        mallopt(M_ARENA_MAX, 1)  # `release_memory` cannot trim the arenas of other threads


def release_memory() -> None:
    """Return the freed memory that Arrow and glibc retain to the operating system."""
    import pyarrow

    pyarrow.default_memory_pool().release_unused()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def raise_file_limit() -> int:
    """Raise the soft limit on open files, and return the resulting limit."""
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in OPEN_FILE_LIMITS:
        limit = limit if hard_limit == resource.RLIM_INFINITY else min(hard_limit, limit)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
            return limit
    return soft_limit
