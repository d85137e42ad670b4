"""Single passes over a batch of queries, each of which replaces several numpy calls."""

import math

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.kernels.compiler import kernel

SECONDS_PER_CELL = 1e-9
"""The approximate cost of one pass."""


@kernel
def count_observed_cells(
    values: Doubles, low: Doubles, high: Doubles, observed_counts: Ints, flagged_indices: Indices
) -> int:
    """Count each row's values. List the rows that are empty or out of range; return their count."""
    flagged_count = 0
    for row in range(values.shape[0]):
        observed_count, is_out_of_range = 0, False
        for feature in range(values.shape[1]):
            value = values[row, feature]
            observed_count += not math.isnan(value)
            is_out_of_range |= (value < low[feature]) | (value > high[feature])
        observed_counts[row], flagged_indices[flagged_count] = observed_count, row
        flagged_count += is_out_of_range | (observed_count == 0)
    return flagged_count


@kernel
def list_nonempty_rows(values: Doubles, row_indices: Indices) -> int:
    """Write the rows that have a value to the start of `row_indices`, and return their count."""
    row_count = 0
    for row in range(values.shape[0]):
        for feature in range(values.shape[1]):
            if not math.isnan(values[row, feature]):
                row_indices[row_count] = row
                row_count += 1
                break
    return row_count


@kernel
def transpose_columns(columns: Doubles, rows: Doubles) -> None:
    for row in range(rows.shape[0]):
        for feature in range(rows.shape[1]):
            rows[row, feature] = columns[feature, row]
