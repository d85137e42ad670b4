"""The background records with which an explanation compares a query.

Each column contains evenly spaced quantiles of its feature, in the rank order of a representative
sample of prototypes. A few such records preserve the table's spread and correlations.
"""

import numpy as np

from gapfield.core.arrays import Doubles
from gapfield.core.model.marginals import QUANTILE_COUNT, sample_systematically
from gapfield.core.model.prototypes import Prototypes

MAX_RECORDS = 32
MIN_ROWS_PER_RECORD = 3
MIN_OBSERVED_SHARE = 1 / 3
"""A feature that is observed in this share of the rows is observed in every background record.

A value is then compared with other values, and its mere presence contributes nothing.
"""


def count_background_records(prototypes: Prototypes) -> int:
    return min(MAX_RECORDS, max(round(prototypes.charges.sum()) // MIN_ROWS_PER_RECORD, 1))


def build_background(prototypes: Prototypes, record_count: int = MAX_RECORDS) -> Doubles:
    shares = np.average(prototypes.observed_shares, axis=0, weights=prototypes.charges)
    shares = np.where(shares >= MIN_OBSERVED_SHARE, 1, shares).clip(1e-9)
    probabilities = (np.arange(record_count)[:, None] + 0.5) / record_count / shares
    indices = np.minimum(probabilities * QUANTILE_COUNT, QUANTILE_COUNT - 1).astype(np.int64)
    quantiles = prototypes.marginals.quantiles[np.arange(len(shares)), indices]
    quantiles[probabilities >= 1] = np.nan
    # The prototypes are in the order of their classes, so the sample follows the class shares.
    sample = sample_systematically(prototypes.charges, record_count)
    noise = np.random.default_rng(0).standard_normal(quantiles.shape)  # It only breaks ties.
    ranks = (prototypes.scores[sample] + 1e-3 * noise).argsort(axis=0).argsort(axis=0)
    return np.take_along_axis(quantiles, ranks, 0)
