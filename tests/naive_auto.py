"""Reference float64 implementations of the kernels of `auto`, for one query at a time."""

from itertools import pairwise

import numpy as np
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_normal

from gapfield.core.methods.auto.kernel_density import CORE_RADIUS
from gapfield.core.methods.auto.metric_learning import LABEL_NOISE
from gapfield.core.methods.auto.trees import FIRST_LEAF


def bin_cells(binning, query):
    """Return each feature's bin and scaled value."""
    bins, scaled = np.zeros(len(query), int), np.zeros(len(query))
    for feature, (start, end) in enumerate(pairwise(binning.starts)):
        knots, value = binning.knots[start:end], query[feature]
        if not np.isnan(value):
            bins[feature] = binning.bins[start + np.abs(knots - value).argmin()]
            scaled[feature] = np.interp(value, knots, binning.scaled[start:end])
    return bins, scaled


def to_point(one_hot, bins, scaled):
    """Return {column: value} for the observed features in `one_hot`."""
    return {
        min(start + bins[feature], end) - 1: scaled[feature]
        for feature, (start, end) in zip(one_hot.features, pairwise(one_hot.starts), strict=True)
        if bins[feature]
    }


def compute_distances(density, point):
    """Return each slot's class, and its distance from `point`."""
    slot_counts = np.diff(density.starts) * density.positions.shape[2]
    labels = np.arange(len(slot_counts)).repeat(slot_counts)
    total = np.zeros(len(labels))
    for column, value in point.items():
        distances = np.abs(density.positions[:, column].ravel() - value)
        mean_distances = np.maximum(distances, distances / 2 + density.spreads[:, column].ravel())
        total += density.weights[labels, column] * mean_distances
    return labels, density.betas[len(point)] * total


def score_inverse_power(density, point):
    labels, distances = compute_distances(density, point)
    return np.log(np.bincount(labels, density.masses / (distances + CORE_RADIUS) ** 3))


def score_exponential(density, point, excluded_mask=False):
    labels, distances = compute_distances(density, point)
    logs = density.charges + density.offsets[:, list(point)].sum(axis=1)[labels] - distances
    logs = np.where(excluded_mask, -np.inf, logs)
    return np.array([logsumexp(logs[labels == label]) for label in range(len(density.weights))])


def compute_density_loss(density, point, label, excluded_mask):
    membership = np.exp(log_softmax(score_exponential(density, point, excluded_mask))[label])
    return -np.log(membership + LABEL_NOISE)


def partition_rows(points, subjects, seeds):
    parts = np.full(len(points), -1)
    for seed in seeds:
        if parts[seed] < 0:
            order = np.argsort(np.abs(points - points[seed]).sum(axis=1), kind="stable")
            free = [row for row in order if parts[row] < 0]
            sizes = [size for size in range(len(free) + 1) if len(set(subjects[free[:size]])) == 5]
            if sizes:
                parts[free[: sizes[0]]] = parts.max() + 1
            else:
                parts[free] = next(parts[row] for row in order if parts[row] >= 0)
    return parts


def score_gaussians(components, class_count, row):
    """`row` has a value or NaN in every column."""
    mask, logs_by_class = ~np.isnan(row), [[] for _ in range(class_count)]
    for label, log_share, mean, covariance in components:
        matrix = covariance.loadings @ covariance.loadings.T + np.diag(covariance.noise)
        log_density = multivariate_normal.logpdf(row[mask], mean[mask], matrix[mask][:, mask])
        logs_by_class[label].append(log_share + log_density)
    return np.array([logsumexp(logs) for logs in logs_by_class])


def find_leaf(nodes, codes):
    node = 0
    while node < FIRST_LEAF:
        column, low, span, inside, outside = nodes[node]
        node = inside if low <= codes[column] <= low + span else outside
    return node - FIRST_LEAF


def score_trees(trees, bins):
    codes = trees.codes[trees.starts + bins[trees.features]]
    pairs = zip(trees.nodes, trees.leaf_values, strict=True)
    logits = sum(values[find_leaf(nodes, codes)].astype(float) for nodes, values in pairs)
    return np.append(0, logits) if len(logits) == 1 else logits


def score_split(sketch, inside_mask, config):
    side_stats = [sketch[inside_mask].sum(axis=0), sketch[~inside_mask].sum(axis=0)]
    if min(stats[-1] for stats in side_stats) < config.min_hessian:
        return 0
    return sum(stats[:-1] @ stats[:-1] / (stats[-1] + config.ridge) for stats in side_stats)


def compute_activations(network, bins, scaled):
    """Return the output of the second hidden layer."""
    embeddings = network.embeddings.astype(float)
    layer1 = embeddings[0].copy()
    for slot, feature in enumerate(network.features):
        index = network.starts[slot] + bins[feature]
        layer1 += network.lookup_weights[index] @ embeddings[network.lookup[index] :][:2]
        if bins[feature]:
            layer1 += network.slopes[slot] * scaled[feature] * embeddings[slot + 1]
    return np.maximum(np.append(np.maximum(layer1, 0), 1) @ network.hidden, 0)


def split_members(network):
    count = len(network.output) // len(network.bias)
    layers = zip(*(np.split(layer, count) for layer in network[5:8]), strict=True)
    return [network._replace(embeddings=e, hidden=h, output=o) for e, h, o in layers]


def score_network(network, bins, scaled):
    return sum(
        member.output @ compute_activations(member, bins, scaled) + member.bias
        for member in split_members(network)
    )


def score_naive_bayes(model, bins):
    return model.evidence[model.groups[model.starts + bins]].sum(axis=0)


def apply_shortlist(scores, network_logits, thresholds):
    """Return a slow learner's log memberships, from its scores for all classes."""
    logs = log_softmax(network_logits)
    listed_mask = (logs >= thresholds) | (logs == logs.max())
    logs[listed_mask] = log_softmax(scores[listed_mask]) + logsumexp(logs[listed_mask])
    return logs


def normalize_scores(scores, log_shares):
    return 8 * (np.log1p(-log_shares / 8) - np.log1p(-log_softmax(scores) / 8))
