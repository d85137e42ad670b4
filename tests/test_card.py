import math

import numpy as np
import pytest

from gapfield.core.model.card import FeatureCard
from gapfield.core.table.encoders.numeric import NumericFeature


def get_card_range(low, high):
    card = FeatureCard.from_feature(
        NumericFeature(name="x", kind="numeric", low=low, high=high), np.empty(0)
    )
    return card.low, card.high


@pytest.mark.parametrize(
    ("exact", "expected"),
    [
        ((29.0, 77.0), (20, 80)),
        ((0.0, 1.0), (0, 1)),
        ((-0.0123, 0.456), (-0.1, 0.5)),
        ((1.0, 5.0), (1, 5)),
    ],
)
def test_range_is_widened_to_round_numbers(exact, expected):
    assert get_card_range(*exact) == expected


@pytest.mark.parametrize(
    "exact",
    [
        (-1.7e308, 1.7e308),
        (0.0, 5e-324),
        (0.0, 0.0),
        (3.0, 3.0),
        (1.7e12, 1.7e12 + 0.01),
        (1e-300, 1e300),
    ],
)
def test_range_stays_finite_and_never_narrows(exact):
    low, high = get_card_range(*exact)
    assert -math.inf < low <= exact[0] <= exact[1] <= high < math.inf
