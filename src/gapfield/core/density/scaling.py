"""The scale on which the density is modeled."""

from functools import cached_property

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices
from gapfield.core.model.marginals import QUANTILE_COUNT, Marginals

LINEAR_SHARE = 0.7
SCORE_SPAN = 1_000
"""More than the range of any feature's scores."""


class DensityScale(Marginals):
    """A number's score blends its standard score with that of its rank.

    The first keeps linear relations and the gaps between clusters, and the second limits skew.
    """

    @cached_property
    def knots(self) -> list[tuple[Doubles, Doubles]]:
        knots = Marginals(self.quantiles, self.categorical_mask).knots
        blended = []
        for (values, scores), quantiles in zip(knots, np.nan_to_num(self.quantiles), strict=True):
            width = np.ptp(quantiles) or 1.0  # Dividing first avoids overflow in the squares.
            unit_quantiles = (quantiles - quantiles[0]) / width
            offsets = (values - quantiles[0]) / width - unit_quantiles.mean()
            linear = np.nan_to_num(offsets / (unit_quantiles.std() or 1))
            blended.append((values, LINEAR_SHARE * linear + (1 - LINEAR_SHARE) * scores))
        return blended

    @cached_property
    def _quantile_scores(self) -> Doubles:
        """Features x quantiles. Each feature has an offset, so that all rows ascend together."""
        scores = np.nan_to_num(self.compute_scores(self.quantiles.T).T).astype(np.float64)
        scores[self.categorical_mask] = 0
        return scores + SCORE_SPAN * np.arange(len(scores))[:, None]

    @cached_property
    def _tie_mask(self) -> Bools:
        equal_mask = np.pad(self.quantiles[:, 1:] == self.quantiles[:, :-1], ((0, 0), (1, 1)))
        mask: Bools = equal_mask[:, 1:] | equal_mask[:, :-1]
        return mask

    def compute_numbers(self, scores: Doubles, feature_indices: Indices) -> Doubles:
        """Convert scores, whose last axis is the numeric `feature_indices`, to values.

        Values are interpolated between quantiles, except next to a value that many rows share.
        """
        grid, values = self._quantile_scores.ravel(), self.quantiles.ravel()
        first = feature_indices * QUANTILE_COUNT
        scores = scores + SCORE_SPAN * feature_indices
        scores = scores.clip(grid[first], grid[first + QUANTILE_COUNT - 1])
        upper = np.searchsorted(grid, scores).clip(first + 1, first + QUANTILE_COUNT - 1)
        fractions = (scores - grid[upper - 1]) / (grid[upper] - grid[upper - 1]).clip(1e-12)
        tie_mask = self._tie_mask.ravel()
        fractions = np.where(tie_mask[upper - 1] | tie_mask[upper], fractions.round(), fractions)
        numbers: Doubles = (1 - fractions) * values[upper - 1] + fractions * values[upper]
        return numbers
