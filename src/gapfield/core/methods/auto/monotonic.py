"""Monotonic constraints: projections that make each base learner monotonic in some features.

A direction is 1 if the second class's logit must not fall as the feature rises, -1 if it must not
rise, and otherwise 0. The stack is monotonic too, because these learners get nonnegative weights,
which depend only on which features are observed. The other learners never read these features.
"""

from collections.abc import Mapping

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints, Singles
from gapfield.core.methods.auto.binning import MAX_BIN
from gapfield.core.methods.auto.naive_bayes import NaiveBayes
from gapfield.core.methods.auto.network import Network
from gapfield.core.methods.auto.trees import FIRST_LEAF
from gapfield.core.samples import FeatureSpace


def expand_directions(space: FeatureSpace, directions: Mapping[int, int]) -> Indices:
    """Return the direction of each of the method's features, from those of the table's."""
    identity = np.tile(np.arange(space.feature_count), (2, 1))
    parents = identity if space.lineage is None else space.lineage.parents
    expanded = np.zeros(space.feature_count, np.int64)
    for index, direction in directions.items():
        expanded[(parents == index).all(axis=0)] = direction
    return expanded


def _make_ascending(values: Singles) -> Singles:
    """Return the midpoint of the tightest nondecreasing bounds, along the first axis."""
    upper, lower = np.maximum.accumulate(values), np.minimum.accumulate(values[::-1])[::-1]
    ascending: Singles = (upper + lower) / 2
    return ascending


def constrain_naive_bayes(model: NaiveBayes, bin_counts: Ints, directions: Indices) -> None:
    """Modify the evidence in place."""
    for feature in np.flatnonzero(directions):
        start, sign = model.starts[feature], directions[feature]
        groups = model.groups[start + 1 : start + bin_counts[feature]]
        evidence = model.evidence[groups[0] : groups[-1] + 1]
        evidence[:, 1] = sign * _make_ascending(sign * (evidence[:, 1] - evidence[:, 0]))
        evidence[:, 0] = 0


class NetworkConstraints:
    """In both hidden layers, even units rise with the logit and odd units fall.

    Half of the first layer does not read the constrained features, and so keeps free weights.
    """

    def __init__(self, network: Network, directions: Indices) -> None:
        width = network.hidden.shape[1]
        self._signs = np.resize(np.array([1, -1], np.float32), width)
        self._first_signs = self._signs * (np.arange(width) < width // 2)
        self._hidden_signs = np.outer(np.append(self._first_signs, 0), self._signs)
        last_lookups = np.maximum.reduceat(network.lookup, network.starts)
        self._embedding_ranges = [
            (slot + 1, slice(network.lookup[start + 1], last_lookups[slot] + 2), direction)
            for slot, start in enumerate(network.starts)
            if (direction := int(directions[network.features[slot]]))
        ]

    def reflect_weights(self, network: Network) -> None:
        """Give random initial weights valid signs, since projection would zero half of them."""
        network.hidden[network.hidden * self._hidden_signs < 0] *= -1
        network.output[:, (network.output[1] - network.output[0]) * self._signs < 0] *= -1
        for linear, _, direction in self._embedding_ranges:
            weights = network.embeddings[linear]
            weights[weights * self._first_signs * direction < 0] *= -1
        self.project_weights(network)

    def project_weights(self, network: Network) -> None:
        """Move the weights, in place, to nearby ones that satisfy the constraints."""
        embeddings, output = network.embeddings, network.output
        network.hidden[network.hidden * self._hidden_signs < 0] = 0
        violation_mask = (output[1] - output[0]) * self._signs < 0
        np.copyto(output, (output[0] + output[1]) / 2, where=violation_mask)
        for linear, knots, direction in self._embedding_ranges:
            signs = self._first_signs * direction
            embeddings[linear] = signs * np.maximum(signs * embeddings[linear], 0)
            embeddings[knots] = signs * _make_ascending(signs * embeddings[knots])


def list_ordered_leaves(nodes: Ints, column_directions: Indices) -> tuple[Indices, Indices]:
    """Return the pairs (lower, upper) of one tree's leaves whose values must be in that order.

    They are the leaves that two queries can reach if they differ in one constrained value alone.
    """
    columns, slots = np.unique(nodes[:, 0], return_inverse=True)
    # For each column, a box has its lowest and highest observed code, and whether it has code 0.
    boxes = {0: np.tile([1, MAX_BIN, 1], (len(columns), 1))}
    for node, (_, low, span, inside, outside) in enumerate(nodes.tolist()):
        if node in boxes and inside != outside:
            box, slot = boxes.pop(node), slots[node]
            (first, last, has_missing), boxes[inside], boxes[outside] = box[slot], box.copy(), box
            boxes[inside][slot] = max(first, low), min(last, low + span), has_missing and not low
            if low <= 1:  # excluding one later category leaves no interval
                box[slot] = max(first, low + span + 1), last, has_missing and low
    leaves = np.array([child - FIRST_LEAF for child in boxes])
    firsts, lasts, missing = np.array(list(boxes.values())).transpose(2, 0, 1)
    overlap_mask = np.maximum(firsts[:, None], firsts) <= np.minimum(lasts[:, None], lasts)
    disjoint_mask = ~overlap_mask & ((missing[:, None] & missing) == 0)
    others_overlap_mask = disjoint_mask.sum(axis=2, keepdims=True) == disjoint_mask
    observed_mask, directions = firsts <= lasts, column_directions[columns]
    before_mask = (lasts[:, None] < firsts) & observed_mask[:, None] & observed_mask
    before_mask &= others_overlap_mask
    ordered_mask = (before_mask & (directions > 0)).any(axis=2)
    ordered_mask |= (before_mask & (directions < 0)).any(axis=2).T
    lower, upper = np.nonzero(ordered_mask)
    return leaves[lower], leaves[upper]


def constrain_leaves(values: Singles, weights: Doubles, lower: Indices, upper: Indices) -> Singles:
    """Return leaf values with values[lower] <= values[upper], by pooling the violating pairs."""
    pools, pooled = np.arange(len(values)), values
    while len(lower) and (violations := pooled[lower] - pooled[upper]).max() > 0:
        worst = violations.argmax()
        pools[pools == pools[lower[worst]]] = pools[upper[worst]]
        means = np.bincount(pools, weights * values)[pools] / np.bincount(pools, weights)[pools]
        pooled = means.astype(np.float32)
    return pooled
