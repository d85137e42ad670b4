"""The training rows that a `RowClassifier` keeps as its sources."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gapfield.core.arrays import Arrays, Doubles, Ints, validate_array
from gapfield.core.samples import UNLABELED, FeatureSpace


@dataclass(frozen=True)
class SourceRows:
    values: Doubles
    labels: Ints

    @classmethod
    def from_arrays(cls, space: FeatureSpace, arrays: Arrays, count: int | None = None) -> Self:
        shape, code_range = (count, space.feature_count), (UNLABELED, space.class_count - 1)
        values = validate_array(arrays, "rows.values", np.float64, shape, allow_nan=True)
        labels = validate_array(arrays, "rows.labels", np.int32, (len(values),), bounds=code_range)
        return cls(values, labels)

    @property
    def arrays(self) -> Arrays:
        return {"rows.values": self.values, "rows.labels": self.labels}
