from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from gapfield.core.table.leaks import estimate_errors


@pytest.mark.parametrize("distinct", [1, 5, 40, 1_000])
@pytest.mark.parametrize("classes", [2, 5])
def test_error_estimate_matches_naive_reference(distinct, classes):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(150) < 0.1, np.inf, rng.integers(distinct, size=150))
    labels = rng.integers(classes, size=150, dtype=np.int32)
    counts = [Counter(labels[values == value].tolist()) for value in np.unique(values)]
    best = [max((rows, label) for label, rows in class_counts.items()) for class_counts in counts]
    changes = sum(new[1] != old[1] and new[0] < 4 for old, new in pairwise(best))
    expected = 150 - sum(rows for rows, _ in best) + max(0, changes - (classes - 1)) / 2
    assert estimate_errors(values, labels) == expected
