import fcntl
import subprocess
import sys

import numba
import pytest

from gapfield.app.service.warm_up import lock_cache_on_miss

pytestmark = pytest.mark.slow


def is_locked(cache_directory):
    with (cache_directory / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_cache_is_locked_only_after_miss(tmp_path):
    with lock_cache_on_miss(tmp_path):
        assert not is_locked(tmp_path)
        numba.njit(lambda: 1)()
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)


LIST_UNCOMPILED_KERNELS_SCRIPT = """
import gc, sys
from numba.core.dispatcher import Dispatcher
from gapfield.app.http.server import WARM_UP

WARM_UP()
gc.unfreeze()
kernels = [item for item in gc.get_objects() if isinstance(item, Dispatcher)]
entry_kernels = [kernel for kernel in kernels if kernel.targetoptions.get("nogil")]
assert len(entry_kernels) > 10 and "sklearn" not in sys.modules
print(*(kernel.__name__ for kernel in entry_kernels if not kernel.overloads))
"""


def test_warm_up_compiles_every_kernel_without_sklearn():
    assert (
        subprocess.check_output([sys.executable, "-c", LIST_UNCOMPILED_KERNELS_SCRIPT]).split()
        == []
    )


def test_unwritable_lock_file_is_skipped(tmp_path):
    with lock_cache_on_miss(tmp_path / "absent"):
        assert numba.njit(lambda: 1)() == 1
