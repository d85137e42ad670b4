"""Run these with every new numba version: they cover the private interfaces that compiler uses."""

import hashlib
import inspect
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core import caching

from gapfield.core.kernels import compiler
from gapfield.core.kernels.compiler import compile_for_signature
from gapfield.core.kernels.query_batch import transpose_columns
from gapfield.core.model.predictor import warm_up_kernels
from tests.blobs import fit_classifier, make_blob_samples
from tests.servers import UNPRIVILEGED

METHOD_OPTIONS = [
    ("auto", {"balanced": True}),
    ("efc", {"q": "balance", "missing_features": "redistribute", "missing_labels": "gravity"}),
    ("efc", {"p": 3, "falloff": 1, "step": 1e-3, "q": 4, "missing_queries": "mean"}),
    ("gfc", {"p": 1, "calibrate": False, "max_steps": 0}),
    ("fwpd", {"k": 4, "alpha": 1, "weights": "distance", "scale": "none"}),
]
CALLEE_MODULE = """
import numpy as np
from gapfield.core.kernels.compiler import kernel

@kernel
def copy_sorted(source, target):
    target[:] = np.sort(source)
    return np.count_nonzero(target)
"""
CALLER_MODULE = """
from callee import copy_sorted, kernel

@kernel
def copy_twice(source, target):
    return copy_sorted(source, target) + copy_sorted(source, target)
"""
CALLEE_SCRIPT = """
import sys, numpy as np
from callee import copy_sorted
print(copy_sorted(np.arange(3.0), np.empty(3)), len(copy_sorted.stats.cache_hits))
print("numba.np.arraymath" in sys.modules)
try:
    copy_sorted(np.arange(3.0), np.empty(2))
except ValueError:
    print("ValueError")
"""
CALLER_SCRIPT = """
import numpy as np
from caller import copy_twice
print(copy_twice(np.arange(3.0), np.empty(3)), len(copy_twice.stats.cache_hits))
"""
INCREMENT_MODULE = """
from gapfield.core.kernels.compiler import kernel

@kernel
def increment(number):
    return number + 1
"""
INCREMENT_SCRIPT = """
from increment import increment
print(increment(1), len(increment.stats.cache_hits))
"""
COMPILED, LOADED = ["2", "0"], ["2", "1"]


def run_python(script, working_directory, cache_directory, prefix=()):
    """Return the words that `script` prints."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    command = [*prefix, sys.executable, "-B", "-c", script]
    output = subprocess.check_output(command, cwd=working_directory, env=environment, text=True)
    return output.split()


def count_signatures():
    return {
        (module_name, name): len(value.signatures)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("gapfield.")
        for name, value in vars(module).items()
        if numba.extending.is_jitted(value)
    }


def print_prediction_digest():
    """Runs in a subprocess, and fails if a kernel is compiled after the warm-up."""
    warm_up_kernels()
    expected_counts, digest = count_signatures(), hashlib.sha256()
    samples = make_blob_samples(500, 9, 2, missing_rate=0.1, unlabeled_rate=0.1)
    queries = make_blob_samples(50, 9, 2, missing_rate=0.3, seed=1).values
    for method, options in METHOD_OPTIONS:
        original = fit_classifier(method, samples, **options)
        restored = type(original).restore(samples.space, original.parameters, original.arrays)
        for classifier in (original, restored):
            digest.update(classifier.predict_memberships(queries))
            if method != "auto":
                digest.update(classifier.compute_pulls(samples.values[0]))
    late_signatures = count_signatures().items() ^ expected_counts.items()
    assert not late_signatures, late_signatures
    print(digest.hexdigest())


@pytest.mark.slow
def test_warm_up_is_complete_and_cached_kernels_are_bit_identical(tmp_path, pytestconfig):
    script = f"import runpy; runpy.run_path({__file__!r})['{print_prediction_digest.__name__}']()"
    cold, cached = (run_python(script, pytestconfig.rootpath, tmp_path) for _ in range(2))
    assert cold == cached != []


@pytest.mark.slow
def test_cached_kernel_loads_without_compiler_and_tracks_callee(tmp_path):
    directories = tmp_path, tmp_path / "cache"
    (tmp_path / "callee.py").write_text(CALLEE_MODULE)
    (tmp_path / "caller.py").write_text(CALLER_MODULE)
    assert run_python(CALLEE_SCRIPT, *directories) == ["2", "0", "True", "ValueError"]
    # The caller is compiled against the unparsed bitcode of the cached callee.
    output = run_python(CALLEE_SCRIPT + CALLER_SCRIPT, *directories)
    assert output == ["2", "1", "False", "ValueError", "4", "0"]
    assert run_python(CALLER_SCRIPT, *directories) == ["4", "1"]
    assert len(list(tmp_path.glob("cache/kernels-*/*.nbi"))) == 2

    (tmp_path / "callee.py").write_text(CALLEE_MODULE.replace("return ", "return 1 + "))
    assert run_python(CALLER_SCRIPT, *directories) == ["6", "0"]


@pytest.fixture
def run_increment(tmp_path):
    """Fill `tmp_path/cache` with one kernel, and return a function that calls it in a process."""
    (tmp_path / "increment.py").write_text(INCREMENT_MODULE)
    (tmp_path / "tmp").mkdir()

    def run_script(preamble=""):
        prefix = (*UNPRIVILEGED, "env", f"TMPDIR={tmp_path / 'tmp'}")
        return run_python(preamble + INCREMENT_SCRIPT, tmp_path, tmp_path / "cache", prefix)

    assert run_script() == COMPILED
    return run_script


def set_cache_modes(cache_directory, directory_mode, file_mode):
    for path in [*sorted(cache_directory.rglob("*"), reverse=True), cache_directory]:
        path.chmod(directory_mode if path.is_dir() else file_mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "corrupt"),
    [
        ("nbi", lambda _: b""),
        ("nbc", lambda _: b""),
        ("nbc", lambda data: data[:500] + bytes(200) + data[700:]),
    ],
    ids=["empty_index", "empty_data", "zeroed_machine_code"],
)
def test_corrupt_cache_file_is_replaced(tmp_path, run_increment, suffix, corrupt):
    (path,) = tmp_path.glob(f"cache/*/*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [run_increment(), run_increment()] == [COMPILED, LOADED]
    assert not any((tmp_path / "tmp").iterdir())


@pytest.mark.slow
def test_complete_read_only_cache_is_used(tmp_path, run_increment):
    set_cache_modes(tmp_path / "cache", 0o555, 0o444)
    assert run_increment() == LOADED
    assert not any((tmp_path / "tmp").iterdir())


@pytest.mark.slow
def test_inaccessible_cache_falls_back_to_private_directory(tmp_path, run_increment):
    """The cache directory is writable, but its contents have the access of another user's."""
    (subdirectory,) = (tmp_path / "cache").iterdir()
    set_cache_modes(subdirectory, 0o555, 0)
    assert [run_increment(), run_increment()] == [COMPILED, LOADED]
    assert len([*tmp_path.glob("tmp/gapfield-*/kernels-*/*.nbc")]) == 1

    (tmp_path / "read_only").mkdir(0o555)
    assert run_increment("import tempfile; tempfile.tempdir = 'read_only'") == COMPILED


def test_source_digest_depends_on_compiler_settings(tmp_path, monkeypatch):
    compute_digest = compiler.compute_source_digest.__wrapped__
    digests = {compute_digest(tmp_path)}
    monkeypatch.setattr(compiler, "CACHE_VERSION", 0)
    digests.add(compute_digest(tmp_path))
    monkeypatch.setitem(compiler.JIT_OPTIONS["common"], "fastmath", {"nsz"})
    assert len(digests | {compute_digest(tmp_path)}) == 3


def test_overridden_numba_attributes_exist():
    # An override of a renamed attribute raises no error, and silently loses its effect.
    dispatcher = numba.njit(lambda: 0)
    assert isinstance(dispatcher._cache, caching.NullCache)
    assert caching.FunctionCache._impl_class is caching.CompileResultCacheImpl
    assert caching.InTreeCacheLocator in caching.CompileResultCacheImpl._locator_classes
    assert {"_load_index", "_load_data", "_dump"} <= vars(caching.IndexDataCacheFile).keys()
    linking_source = inspect.getsource(numba.core.codegen.JITCodeLibrary._get_module_for_linking)
    assert "self._shared_module" in linking_source


def test_compile_for_signature_bypasses_dispatcher():
    columns, rows = np.arange(6.0).reshape(2, 3), np.empty((3, 2))
    entry_point = compile_for_signature(transpose_columns, columns, rows)
    assert inspect.isbuiltin(entry_point)
    entry_point(columns, rows)
    assert rows.tolist() == columns.T.tolist()
