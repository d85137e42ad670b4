"""Scaling of numeric features, with statistics computed at fit time."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from gapfield.core.arrays import Arrays, Doubles, Singles, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.samples import FeatureSpace, Samples

Scale = Literal["standard", "range", "none"]

OUTLIER_MARGIN = 4.0
"""A value is an outlier if it lies this many trimmed ranges outside the trimmed range."""
TRIM_FRACTION = 0.02
MAX_SORTED_ROWS = 50_000
MAX_SCALED = 1e15
"""Bounds scaled values, so that a sum of their squares fits a float32."""
MAX_VALUE = float(np.finfo(np.float64).max) / 4
MIN_UNIT = float(np.finfo(np.float64).smallest_subnormal)


@dataclass(frozen=True)
class Scaling:
    """(clip(value, low, high) - center) / unit, for each feature. Category codes are unchanged."""

    low: Doubles
    high: Doubles
    center: Doubles
    unit: Doubles

    @classmethod
    def fit(cls, samples: Samples, scale: Scale) -> Self:
        statistics = [
            (0.0, count - 1.0, 0.0, 1.0) if count else _compute_statistics(values, scale)
            for values, count in zip(samples.values.T, samples.space.category_counts, strict=True)
        ]
        return cls(*np.array(statistics).T.copy())

    @classmethod
    def restore(cls, space: FeatureSpace, arrays: Arrays) -> Self:
        shape = (space.feature_count,)
        low = validate_array(arrays, "scaling_low", np.float64, shape)
        high = validate_array(arrays, "scaling_high", np.float64, shape)
        center = validate_array(arrays, "scaling_centre", np.float64, shape)
        unit = validate_array(arrays, "scaling_unit", np.float64, shape, bounds=(MIN_UNIT, np.inf))
        with np.errstate(over="ignore"):
            magnitudes = np.abs([low - center, high - center]) / unit
        if (magnitudes > 2 * MAX_SCALED).any():
            raise DamagedModelError(
                f"Invalid scaling: expected scaled values up to {2 * MAX_SCALED:g}, "
                f"got {magnitudes.max():g}."
            )
        return cls(low, high, center, unit)

    @property
    def arrays(self) -> Arrays:
        return {
            "scaling_low": self.low,
            "scaling_high": self.high,
            "scaling_centre": self.center,
            "scaling_unit": self.unit,
        }

    def transform(self, values: Doubles) -> Singles:
        """Scale in float64 before the cast, so that a large offset does not cost precision."""
        scaled = np.maximum(values, self.low)
        np.minimum(scaled, self.high, out=scaled)
        scaled -= self.center
        scaled /= self.unit
        return scaled.astype(np.float32, order="C")


def _compute_statistics(values: Doubles, scale: Scale) -> tuple[float, float, float, float]:
    """Return low, high, center and unit of one numeric feature."""
    values = values[~np.isnan(values)]
    if not len(values):
        return 0.0, 0.0, 0.0, 1.0
    low, high = _compute_clip_bounds(values.clip(-MAX_VALUE, MAX_VALUE))
    values = values.clip(low, high)
    minimum, width = float(values.min()), float(np.ptp(values))
    if width == 0:
        return minimum, minimum, minimum, 1.0
    if scale == "range":
        return low, high, minimum, width
    normalized = (values - minimum) / width
    center = minimum + float(normalized.mean()) * width
    if scale == "standard":
        return low, high, center, max(float(normalized.std()) * width, MIN_UNIT)
    return max(low, center - MAX_SCALED), min(high, center + MAX_SCALED), center, 1.0


def _compute_clip_bounds(values: Doubles) -> tuple[float, float]:
    sorted_values = np.sort(values[:: 1 + len(values) // MAX_SORTED_ROWS])
    low, high = _get_trimmed_range(sorted_values)
    if low == high:  # In a nearly constant feature, only the rare values carry information.
        sorted_values = np.unique(values)
        low, high = _get_trimmed_range(sorted_values)
    # A small sample may have a narrow range by chance, so it gets a wider margin.
    margin = OUTLIER_MARGIN * max(1, 1 / (TRIM_FRACTION * len(sorted_values))) * (high - low)
    return max(low - margin, -MAX_VALUE), min(high + margin, MAX_VALUE)


def _get_trimmed_range(sorted_values: Doubles) -> tuple[float, float]:
    trim_count = int(np.ceil(TRIM_FRACTION * len(sorted_values))) if len(sorted_values) > 3 else 0
    return float(sorted_values[trim_count]), float(sorted_values[-1 - trim_count])
