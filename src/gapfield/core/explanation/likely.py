"""What a missing feature probably holds, in the feature's own terms."""

import math
from typing import NotRequired, cast

import numpy as np
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from gapfield.core.density import Completions
from gapfield.core.json_model import Label
from gapfield.core.table.encoders.base import Feature

INTERVAL_COVERAGE = 0.8
MAX_TAIL = 0.25
MAX_CATEGORIES = 10
MIN_PROBABILITY = 0.005
SPREAD_DIGITS = 2
"""Numbers are rounded to this many digits below the leading digit of their spread."""
MIN_DAYS_TO_ROUND = 3


@with_config(ConfigDict(use_attribute_docstrings=True))
class Likely(TypedDict):
    median: NotRequired[Label]
    """A number, or an ISO 8601 date."""
    low: NotRequired[Label]
    high: NotRequired[Label]
    """With `low`, an 80% interval."""
    categories: NotRequired[dict[str, float]]
    """The probabilities of the most likely categories, in descending order."""


def summarize_completions(completions: Completions, index: int, feature: Feature) -> Likely | None:
    """Return `None` for a text, an identifier, or a feature that too few subjects have."""
    if feature.kind == "text" or not feature.is_monitored:
        return None
    if feature.kind == "categorical":
        ranked = sorted(completions.category_shares[index].items(), key=lambda item: -item[1])
        categories = {
            feature.category_names[code]: round(share, 4)
            for code, share in ranked[:MAX_CATEGORIES]
            if share >= MIN_PROBABILITY
        }
        return {"categories": categories} if categories else None
    draws = np.sort(completions.draws[:, np.searchsorted(completions.feature_indices, index)])
    if math.isnan(draws[0]):
        return None
    # A bound includes the draws that tie with it, so a discrete feature needs longer tails.
    tails = np.arange(int((1 - INTERVAL_COVERAGE) / 2 * len(draws)), int(MAX_TAIL * len(draws)))
    counts = draws.searchsorted(draws[-1 - tails], "right") - draws.searchsorted(draws[tails])
    tail_count = tails[np.abs(counts / len(draws) - INTERVAL_COVERAGE).argmin()]
    values: list[float] = draws[[len(draws) // 2, tail_count, -1 - tail_count]].tolist()
    spread = values[2] - values[1]
    if isinstance(feature.format_value(values[0]), str) and spread >= MIN_DAYS_TO_ROUND:
        values = np.rint(values).tolist()
    elif spread:
        digit_count = SPREAD_DIGITS - math.floor(math.log10(spread))
        # A value that several draws share is exact, and rounding could move a bound past it.
        values = [
            value if np.count_nonzero(draws == value) > 1 else round(value, digit_count)
            for value in values
        ]
    low, median, high = (cast(Label, feature.format_value(value)) for value in sorted(values))
    return Likely(median=median, low=low, high=high)
