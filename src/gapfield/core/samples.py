"""The encoded table: the only input of a method."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Ints

UNLABELED = -1


class Lineage(NamedTuple):
    """How a method's features derive from a table, where one column can give several of them."""

    parents: Indices
    """2 x features: the table features that each derives from. The rows are equal, except for
    the time between two dates."""
    columns: Indices
    """The column of each table feature. The options of a multi-select column share one."""


@dataclass(frozen=True)
class FeatureSpace:
    """The features and classes that a classifier is defined on."""

    category_counts: Ints
    """The number of categories of each feature; 0 marks a numeric one."""
    class_count: int
    lineage: Lineage | None = None
    """`None` if each feature is a column of its own."""
    ordered_indices: tuple[int, ...] = ()
    """The categorical features whose codes are ranks. A method gets them as numbers."""

    @property
    def feature_count(self) -> int:
        return len(self.category_counts)

    @property
    def categorical_mask(self) -> Bools:
        return self.category_counts > 0

    @cached_property
    def parent_columns(self) -> Indices:
        """2 x features: the columns without which each feature is missing."""
        if self.lineage is None:
            return np.tile(np.arange(self.feature_count), (2, 1))
        columns = self.lineage.columns[self.lineage.parents]
        return np.unique(columns, return_inverse=True)[1].reshape(columns.shape)

    @property
    def column_count(self) -> int:
        return int(self.parent_columns.max()) + 1

    def count_observed(self, queries: Doubles) -> Ints:
        """Return the number of table features that each query has."""
        if self.lineage is not None:
            queries = queries[:, np.unique(self.lineage.parents[0], return_index=True)[1]]
        counts: Ints = np.isfinite(queries).sum(axis=1, dtype=np.int32)
        return counts

    def expand_mask(self, column_mask: Bools) -> Bools:
        """Convert a rows x columns mask of hidden cells to a rows x features mask."""
        first, second = self.parent_columns
        mask: Bools = column_mask.take(first, axis=1) | column_mask.take(second, axis=1)
        return mask


@dataclass(frozen=True)
class Samples:
    """Rows of unscaled numbers and category codes (NaN if missing), with their class codes.

    A subset keeps the full table's feature space, so it may lack a class, a category or a feature.
    """

    values: Doubles
    labels: Ints
    space: FeatureSpace
    weights: Doubles | None = None
    """Positive row weights, whose mean over the whole table is 1."""
    groups: Ints | None = None
    """Each row's subject code, from 0. A subject's rows are never on both sides of a split."""
    times: Doubles | None = None
    """Test rows are later than training rows. NaN sorts first."""
    id_feature_index: int | None = None
    """The categorical feature that identifies the subject. It is masked from the method."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def labeled_mask(self) -> Bools:
        return np.not_equal(self.labels, UNLABELED)

    @property
    def row_weights(self) -> Doubles:
        """The weights, or ones if there are none."""
        return np.ones(len(self)) if self.weights is None else self.weights

    @property
    def class_counts(self) -> Indices:
        """The unweighted row count of each class."""
        return np.bincount(self.labels[self.labeled_mask], minlength=self.space.class_count)

    @property
    def class_weights(self) -> Doubles:
        """The total weight of each class."""
        mask = self.labeled_mask
        totals = np.bincount(self.labels[mask], self.row_weights[mask], self.space.class_count)
        return totals.astype(np.float64)

    @property
    def class_prior(self) -> Doubles:
        totals = self.class_weights
        return totals / float(totals.sum())

    def take(self, selection: Indices | Bools) -> Self:
        return replace(
            self,
            values=self.values[selection],
            labels=self.labels[selection],
            weights=None if self.weights is None else self.weights[selection],
            groups=None if self.groups is None else self.groups[selection],
            times=None if self.times is None else self.times[selection],
        )
