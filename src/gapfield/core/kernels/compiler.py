"""Compiles and caches the kernels.

The cache classes override private parts of numba, which tests/kernels/test_compiler.py checks.
Memory figures are for a process that has loaded the kernels of all methods, and holds 166 MB.
"""

import builtins
import hashlib
import json
import os
import pickle
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import llvmlite
import numba
import numpy as np
from llvmlite.binding import add_symbol, parse_bitcode
from numba.core import caching
from numba.core.environment import Environment
from numba.core.runtime import _nrt_python
from platformdirs import user_cache_path

P = ParamSpec("P")
R = TypeVar("R")

# The cache key has these constants instead of this file's text. Increment CACHE_VERSION
# for any other change here that affects the compiled code or its serialization.
CACHE_VERSION = 1
# Every fastmath flag except nnan and ninf, which would remove the checks for NaN and infinity.
FASTMATH_FLAGS = {"nsz", "arcp", "contract", "afn", "reassoc"}
JIT_OPTIONS: dict[str, dict[str, object]] = {
    "common": {"fastmath": FASTMATH_FLAGS, "error_model": "numpy"},
    "kernel": {"nogil": True},
    "inlined": {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True},
}
CHECKSUM_BYTES = 4


@cache
def get_cache_directory() -> Path:
    """Return a writable directory for compiled kernels, or else the configured one."""
    directory = _get_configured_directory()
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK | os.X_OK):
        with suppress(OSError):
            return _create_private_directory()
    return directory


def _get_configured_directory() -> Path:
    return Path(numba.config.CACHE_DIR or user_cache_path("gapfield"))


def _get_private_directory() -> Path:
    suffix = f"-{os.getuid()}" if hasattr(os, "getuid") else ""
    return Path(tempfile.gettempdir()) / f"gapfield{suffix}"


def _is_private(directory: Path) -> bool:
    """The cache holds machine code, so only its owner may have access to one in TMPDIR."""
    status = directory.lstat()
    is_owner = hasattr(os, "getuid") and status.st_uid == os.getuid()
    return is_owner and stat.filemode(status.st_mode).endswith("------")


@cache
def _create_private_directory() -> Path:
    directory = _get_private_directory()
    with suppress(FileExistsError):
        directory.mkdir(0o700)
    return directory if _is_private(directory) else Path(tempfile.mkdtemp(prefix="gapfield-"))


def _iter_cache_directories(is_write: bool) -> Iterator[Path]:
    """Yield the configured directory, then the private one for the kernels that it rejects."""
    yield _get_configured_directory()
    with suppress(OSError):
        is_created = _create_private_directory.cache_info().currsize
        if is_write or is_created or _is_private(_get_private_directory()):
            yield _create_private_directory()


@cache
def compute_source_digest(package: Path) -> str:
    """Hash the compiler's settings, and what a kernel may call: its package and `core/kernels`."""
    settings = [CACHE_VERSION, JIT_OPTIONS, numba.__version__, llvmlite.__version__]
    this_file = Path(__file__)
    paths = [*sorted(package.glob("*.py")), *sorted(this_file.parent.glob("*.py"))]
    source = b"".join(path.read_bytes() for path in paths if path != this_file)
    return hashlib.sha256(json.dumps(settings, default=sorted).encode() + source).hexdigest()[:16]


class _CacheLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """The public NUMBA_CACHE_LOCATOR_CLASSES would also relocate the host program's cache."""

    def ensure_cache_path(self) -> None:
        """Accept a read-only cache. `_CacheFiles` creates a directory when it saves a kernel."""


class _CheckedFile(caching.IndexDataCacheFile):  # type: ignore[misc]
    """One kernel's files in one directory. An unreadable or corrupt file is a cache miss."""

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:  # a corrupt pickle raises any type
            return {}

    def _load_data(self, name: str) -> Any:
        content = Path(self._data_path(name)).read_bytes()
        data, checksum = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
        return pickle.loads(data) if data and checksum == _compute_checksum(data) else None

    def _dump(self, value: Any) -> bytes:
        data: bytes = super()._dump(value)
        return data + _compute_checksum(data)


def _compute_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES)


@dataclass(frozen=True)
class _CacheFiles:
    """One kernel's files in all cache directories.

    The subdirectory is named by source hash, because numba misses an edit to a callee's file.
    """

    package: Path
    base_name: str
    source_stamp: object

    def load(self, key: object) -> Any:
        for directory in self._iter_subdirectories(is_write=False):
            if payload := _CheckedFile(directory, self.base_name, self.source_stamp).load(key):
                return payload
        return None

    def save(self, key: object, payload: object) -> None:
        """If no directory is writable, the kernel exists only in this process."""
        for directory in self._iter_subdirectories(is_write=True):
            with suppress(OSError):
                directory.mkdir(parents=True, exist_ok=True)
                _CheckedFile(directory, self.base_name, self.source_stamp).save(key, payload)
                return

    def _iter_subdirectories(self, is_write: bool) -> Iterator[Path]:
        name = f"kernels-{compute_source_digest(self.package)}"
        return (directory / name for directory in _iter_cache_directories(is_write))


class _CacheSerializer(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_CacheLocator,)

    def reduce(self, result: Any) -> Any:
        """Omit module globals, which compiled code never reads. Importing them takes 21 MB."""
        *fields, environments = super().reduce(result)
        return (*fields, tuple(map(_strip_globals, environments)))

    def rebuild(self, context: Any, payload: Any) -> Any:
        """Keep the bitcode unparsed until a caller is compiled, which saves 15 MB."""
        result = super().rebuild(context, payload)
        (_, _, (_, bitcode)), *_ = payload
        result.library._shared_module = None
        result.library._get_module_for_linking = partial(parse_bitcode, bitcode)
        return result


def _strip_globals(environment: Any) -> Any:
    stripped = Environment(vars(builtins))
    stripped.env_name, stripped.consts[:] = environment.env_name, environment.consts
    return stripped


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CacheSerializer

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        package = Path(function.__code__.co_filename).parent
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CacheFiles(package, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Skip numba's initialization of the compiler, which saves 48 MB and 1.2 s of start-up."""
        _register_runtime_symbols()
        return self._load_overload(signature, context)


@cache
def _register_runtime_symbols() -> None:
    """Register the C functions of numba's runtime. A cached kernel contains the rest of it."""
    for name, address in _nrt_python.c_helpers.items():
        add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


_jit = partial(numba.njit, **JIT_OPTIONS["common"])


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a serial function that is compiled, cached, and run without the GIL."""
    dispatcher = _jit(function, **JIT_OPTIONS["kernel"])
    dispatcher._cache = _KernelCache(function)
    return cast(Callable[P, R], dispatcher)


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that only kernels call, and that is always inlined.

    Otherwise it would exist in several differently optimized copies, and a process that compiles
    would round differently from one that loads the cache.
    """
    dispatcher = _jit(function, **JIT_OPTIONS["inlined"])
    return cast(Callable[P, R], dispatcher)


to_unsigned = cast(Callable[[Any], int], np.uint32)
"""Casts an index to uint32, which removes numba's check for a negative index."""


def compile_for_signature(function: Callable[P, R], *example_arguments: object) -> Callable[P, R]:
    """Return a kernel's entry point for these argument types, which it does not check.

    Bypassing numba's dispatch on nested tuples saves 11 of the 24 microseconds of one query.
    """
    signature = tuple(map(numba.typeof, example_arguments))
    return cast(Callable[P, R], cast(Any, function).compile(signature))
