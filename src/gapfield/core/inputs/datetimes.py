"""The inputs of datetime features: the trend, four cycles, and the time between two dates."""

from collections.abc import Iterator, Mapping
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.kernels.compiler import inlined, kernel
from gapfield.core.validation.significance import is_associated

TREND, SEASON, MONTH_DAY, WEEKDAY, HOUR, INTERVAL = range(6)
DAYS_PER_YEAR, SECONDS_PER_DAY = 365.2425, 86_400
MIN_SPANS = {SEASON: 1.25 * DAYS_PER_YEAR, MONTH_DAY: 80, WEEKDAY: 10, HOUR: 0}
"""The days that training must span for each cycle to recur. Until then, it repeats the trend."""
MIN_RANGES = (0, 5, 0, 0, 0, 0)
"""By operation. New Year's Day varies by two days in `SEASON`, which has no leap years."""
MAX_INTERVALS = 10
MIN_ROWS_TO_SCREEN = 30
TREND_MARGIN = 5
"""The trend is clipped to the means of this many first and last dates, and never extrapolated."""


class DateInputs(NamedTuple):
    operations: Indices
    parents: Indices
    """2 x inputs: the features that each is computed from."""
    bounds: Doubles
    """Inputs x 2, in seconds. Only a trend uses them."""


def plan_date_inputs(values: Doubles, indices: list[int], labels: Ints | None = None) -> DateInputs:
    """Return the inputs that vary of the features at `indices`, and at least a trend for each.

    With `labels`, the inputs must also be associated with the class.
    """
    table = np.array([*_list_candidates({index: values[:, index] for index in indices})])
    table = table.reshape(-1, 5)
    candidates, inputs = _to_date_inputs(table), np.empty((len(values), len(table)))
    if not indices:
        return candidates
    fill_date_inputs(np.array(values, order="C"), candidates, inputs)
    operations, features = candidates.operations, candidates.parents[0]
    mask = np.fmax.reduce(inputs) - np.fmin.reduce(inputs) > np.take(MIN_RANGES, operations)
    if labels is not None:
        mask &= np.array(
            [
                len(column) < MIN_ROWS_TO_SCREEN or is_associated(column, labels)
                for column in inputs.T
            ],
            bool,
        )
    mask |= (operations == TREND) & ~np.isin(features, features[mask & (operations != INTERVAL)])
    return _to_date_inputs(table[mask])


def _list_candidates(days_by_feature: Mapping[int, Doubles]) -> Iterator[tuple[float, ...]]:
    medians = {}
    for index, days in days_by_feature.items():
        days = np.sort(days[~np.isnan(days)]) if np.isfinite(days).any() else np.zeros(1)
        medians[index] = days[len(days) // 2]
        margin = min(TREND_MARGIN, len(days) // 4 + 1)
        bounds = np.array([days[:margin].mean(), days[-margin:].mean()]) * SECONDS_PER_DAY
        yield TREND, index, index, *bounds
        for cycle, min_span in MIN_SPANS.items():
            if days[-1] - days[0] >= min_span:
                yield cycle, index, index, 0, 0
    # With many dates, those that are adjacent in time are paired first.
    ranks = {index: rank for rank, index in enumerate(sorted(medians, key=medians.__getitem__))}
    pairs = sorted(combinations(ranks, 2), key=lambda pair: ranks[pair[1]] - ranks[pair[0]])
    for earlier, later in islice(pairs, MAX_INTERVALS):
        yield INTERVAL, later, earlier, 0, 0


def _to_date_inputs(table: Doubles) -> DateInputs:
    operations, parents = table[:, 0].astype(np.int64), table[:, 1:3].T.astype(np.int64, order="C")
    return DateInputs(operations, parents, table[:, 3:].copy())


@kernel
def fill_date_inputs(values: Doubles, plan: DateInputs, inputs: Doubles) -> None:
    """Write the first columns of `inputs`. Times are in UTC, and rounded to whole seconds."""
    for row in range(len(values)):
        for index, operation in enumerate(plan.operations):
            seconds = np.rint(values[row, plan.parents[0, index]] * SECONDS_PER_DAY)
            day = np.floor((seconds + 0.5) / SECONDS_PER_DAY)
            if np.isnan(seconds):
                result = np.nan
            elif operation == TREND:
                result = min(max(seconds, plan.bounds[index, 0]), plan.bounds[index, 1])
            elif operation == SEASON:
                result = (day + 1) % DAYS_PER_YEAR  # The offset keeps 1 January from wrapping.
            elif operation == MONTH_DAY:
                result = _compute_month_day(int(day))
            elif operation == WEEKDAY:
                result = (day + 3) % 7  # Monday is 0.
            elif operation == HOUR:
                result = seconds - day * SECONDS_PER_DAY
            else:
                result = seconds - np.rint(values[row, plan.parents[1, index]] * SECONDS_PER_DAY)
            inputs[row, index] = result


@inlined
def _compute_month_day(day: int) -> float:
    """Convert days since 1970, counting in 400-year eras whose years start on 1 March."""
    era_day = (day + 719_468) % 146_097
    year = (era_day - era_day // 1_460 + era_day // 36_524 - era_day // 146_096) // 365
    year_day = era_day - (365 * year + year // 4 - year // 100)
    return year_day - (153 * ((5 * year_day + 2) // 153) + 2) // 5 + 1.0
