"""Widens narrow floats to the shortest decimal that rounds to them: 5.1, not 5.099999904632568.

The difference decides whether a number is a known category, and its side of a threshold.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from gapfield.core.arrays import Bools, Doubles
from gapfield.core.kernels.compiler import kernel

FLOAT32_BITS = 24
"""The significand of a float32, including the implicit bit."""
_BLOCK_SIZE = 512
_FRACTION_MASK, _EXPONENT_MASK = (1 << 52) - 1, 0x7FF << 52
_MAX_EXACT_SCALE = 1e21
"""Ten times this is the largest power of ten that a float64 holds exactly."""


def widen_floats(numbers: ArrayLike, significand_bits: int = FLOAT32_BITS) -> tuple[Doubles, Bools]:
    """Return a 1-D array as float64, and a mask of the results that may not be the shortest.

    The mask covers numbers below about 1e-15, and two cases that are returned unchanged: integers
    from 2^`significand_bits`, and powers of two with a long decimal. A number with more bits than
    `significand_bits` was never narrowed, so it is unchanged too.
    """
    with np.errstate(invalid="ignore"):  # a signaling NaN
        values = np.array(numbers, np.float64)
    return values, _round_to_decimals(values, significand_bits, _compute_scales(significand_bits))


@cache
def _compute_scales(significand_bits: int) -> Doubles:
    """Return 10^(decimal places that the narrow type resolves), for every float64 exponent."""
    exponents = np.clip(np.arange(2048) - 1022, -160, significand_bits).tolist()
    digit_counts = (int((significand_bits - exponent) * math.log10(2)) for exponent in exponents)
    return np.array([float(10**digit_count) for digit_count in digit_counts])


@kernel
def _round_to_decimals(values: Doubles, significand_bits: int, exponent_scales: Doubles) -> Bools:
    """Round `values` in place, and return the mask of the inexact results."""
    inexact_mask, scales = np.empty(len(values), np.bool_), np.empty(_BLOCK_SIZE)
    excess_mask, max_integer = _FRACTION_MASK >> (significand_bits - 1), 2.0**significand_bits
    for start in range(0, len(values), _BLOCK_SIZE):
        block, block_mask = values[start : start + _BLOCK_SIZE], inexact_mask[start:]
        for i, word in enumerate(block.view(np.int64)):  # separate, so the next loop vectorizes
            scales[i] = exponent_scales[(word & _EXPONENT_MASK) >> 52]
        for i in range(len(block)):
            # A step of 1 / scale is no finer than that of the narrow type, and a tenth of it is.
            value, scale, fine_scale = block[i], scales[i], 10 * scales[i]
            coarse, fine = np.rint(value * scale) / scale, np.rint(value * fine_scale) / fine_scale
            word = np.float64(value).view(np.int64)
            power_of_two = np.int64(word & _EXPONENT_MASK).view(np.float64)
            rounded = coarse if abs(coarse - value) * max_integer < power_of_two else fine
            is_large, is_power_of_two = abs(value) >= max_integer, (word & _FRACTION_MASK) == 0
            is_wide, is_tiny = (word & excess_mask) != 0, (scale > _MAX_EXACT_SCALE) & (value != 0)
            block[i] = value if is_large | is_power_of_two | is_wide else rounded
            block_mask[i] = is_large | is_tiny | (is_power_of_two & (coarse != value))
    return inexact_mask
