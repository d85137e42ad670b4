"""Array type aliases, and validation of stored arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gapfield.core.errors import DamagedModelError

Bools = NDArray[np.bool_]
Ints = NDArray[np.int32]
Indices = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Singles = NDArray[np.float32]
Doubles = NDArray[np.float64]
Arrays = Mapping[str, NDArray[Any]]


def validate_array(
    arrays: Arrays,
    name: str,
    dtype: DTypeLike,
    shape: tuple[int | None, ...],
    *,
    bounds: tuple[float, float] | None = None,
    allow_nan: bool = False,
) -> NDArray[Any]:
    """Return `arrays[name]` if it is safe to pass to a kernel, which checks no bounds.

    `None` in `shape` matches any length. The bounds are inclusive.
    """
    if (array := arrays.get(name)) is None:
        raise DamagedModelError(f"Required array '{name}' is missing.")
    if array.dtype != dtype:
        problem = f"expected dtype {np.dtype(dtype)}, got {array.dtype}"
    elif array.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        problem = f"expected shape {shape}, got {array.shape}"
    elif (invalid_mask := np.isinf(array) if allow_nan else ~np.isfinite(array)).any():
        problem = f"expected finite values, got {array[invalid_mask][0]}"
    elif bounds and (invalid_mask := (array < bounds[0]) | (array > bounds[1])).any():
        problem = f"expected values in [{bounds[0]}, {bounds[1]}], got {array[invalid_mask][0]}"
    else:
        # A read-only or strided array would make numba compile the kernel a second time.
        return np.require(array, requirements=["C", "W", "A"])
    raise DamagedModelError(f"Invalid array '{name}': {problem}.")
