"""The base learners, and the kernel that scores queries with them.

They form a cascade: the network shortlists a query's classes, and slow learners score only those.
"""

from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel
from gapfield.core.kernels.simd import REGISTER_WIDTH, SimdVector, exp, log
from gapfield.core.methods.auto.binning import (
    Binning,
    OneHotLayout,
    bin_cells_inline,
    to_sparse_rows_inline,
)
from gapfield.core.methods.auto.gaussian import Gaussians, score_gaussians
from gapfield.core.methods.auto.kernel_density import KernelDensity, score_density
from gapfield.core.methods.auto.naive_bayes import NaiveBayes, score_naive_bayes
from gapfield.core.methods.auto.network import Network, score_network
from gapfield.core.methods.auto.trees import Trees, score_trees

f32 = np.float32

LEARNER_NAMES = (
    "exponential_kernel",
    "inverse_power_kernel",
    "linear_discriminant",
    "gaussian_mixture",
    "network",
    "trees",
    "naive_bayes",
    "missingness",
)
EXPONENTIAL, INVERSE_POWER, DISCRIMINANT, MIXTURE, NETWORK, TREES, BAYES, MISSINGNESS = range(8)
LEARNER_COUNT = len(LEARNER_NAMES)
"""Kernels hold one value per learner in a single register."""
DENSITY_LEARNERS = [EXPONENTIAL, INVERSE_POWER]
ALL_LEARNERS_MASK = np.ones(LEARNER_COUNT, bool)
SLOW_MASK = (np.arange(LEARNER_COUNT) < NETWORK).astype(f32)
"""The learners that score only the shortlisted classes."""
NO_PRIOR_MASK = (np.arange(LEARNER_COUNT) >= TREES).astype(f32)
"""The learners whose scores exclude the log class shares."""
COMPRESSION_SCALE = f32(8)
UNLISTED_SCORE = f32(-1e12)
MIN_LISTED_MEMBERSHIP = 0.003
MIN_LISTED_LIFT = 0.1
"""A rare class is also shortlisted if its membership reaches this multiple of its class share."""
MAX_MISS_RATE = 0.004
"""The maximum fraction of held-out queries whose true class is not shortlisted."""


class Learners(NamedTuple):
    binning: Binning
    one_hot: OneHotLayout
    density: KernelDensity
    gaussians: Gaussians
    network: Network
    trees: Trees
    naive_bayes: NaiveBayes
    missingness: NaiveBayes
    log_shares: Singles
    thresholds: Singles
    """The minimum log membership, by the network, at which each class is shortlisted."""

    def lower_thresholds(self, margin: float) -> Self:
        return self._replace(thresholds=self.thresholds - f32(margin))


class Shortlists(NamedTuple):
    """The 2-D arrays are classes x queries."""

    log_memberships: Singles
    """By the network."""
    listed_mask: Bools
    ambiguous_mask: Bools
    """Like `listed_mask`, but all false for a query with one listed class, which needs no score."""
    log_totals: Singles
    """Of the memberships on each shortlist."""


@kernel
def compute_base_logits(learners: Learners, enabled_mask: Bools, queries: Doubles) -> Singles:
    """Return queries x classes x learners: offsets from the log class shares, 0 if disabled."""
    cells = bin_cells_inline(learners.binning, queries)
    scores = np.zeros((len(queries), len(learners.log_shares), LEARNER_COUNT), f32)
    if enabled_mask[NETWORK]:
        score_network(learners.network, cells, scores[:, :, NETWORK])
    if enabled_mask[TREES]:
        score_trees(learners.trees, cells.bins, scores[:, :, TREES])
    for learner, model in ((BAYES, learners.naive_bayes), (MISSINGNESS, learners.missingness)):
        if enabled_mask[learner]:
            score_naive_bayes(model, cells.bins, scores[:, :, learner])
    shortlists = _build_shortlists(scores[:, :, NETWORK], learners.thresholds)
    use_density = enabled_mask[EXPONENTIAL] | enabled_mask[INVERSE_POWER]
    use_gaussians = enabled_mask[DISCRIMINANT] | enabled_mask[MIXTURE]
    if use_density or use_gaussians:
        inputs = to_sparse_rows_inline(learners.one_hot, cells), shortlists.ambiguous_mask
        if use_density:
            density_scores = scores[:, :, EXPONENTIAL], scores[:, :, INVERSE_POWER]
            score_density(learners.density, *inputs, *density_scores)
        if use_gaussians:
            gaussian_scores = scores[:, :, DISCRIMINANT], scores[:, :, MIXTURE]
            score_gaussians(learners.gaussians, *inputs, *gaussian_scores)
    _normalize_scores(scores, shortlists, learners.log_shares, enabled_mask)
    return scores


@inlined
def _build_shortlists(logits: Singles, thresholds: Singles) -> Shortlists:
    """List the classes whose log memberships reach their thresholds, and always the best class."""
    row_count, class_count = logits.shape
    logs = np.empty((class_count, row_count), f32)
    listed_mask = np.empty((class_count, row_count), np.bool_)
    maxima, totals = np.full(row_count, -np.inf, f32), np.zeros(row_count, f32)
    listed_totals, listed_counts = np.zeros(row_count, f32), np.zeros(row_count, np.int32)
    ambiguous_mask = np.empty_like(listed_mask)
    for label in range(class_count):
        for row in range(row_count):
            logs[label, row] = logits[row, label]
            maxima[row] = max(maxima[row], logits[row, label])
    for label in range(class_count):
        for row in range(row_count):
            logs[label, row] -= maxima[row]
            totals[row] += exp(logs[label, row])
    for row in range(row_count):
        totals[row] = log(totals[row])
    for label in range(class_count):
        for row in range(row_count):
            is_best = logs[label, row] >= 0
            logs[label, row] -= totals[row]
            listed_mask[label, row] = is_listed = is_best | (logs[label, row] >= thresholds[label])
            listed_totals[row] += exp(logs[label, row]) * f32(is_listed)
            listed_counts[row] += is_listed
    for label in range(class_count):
        for row in range(row_count):
            ambiguous_mask[label, row] = listed_mask[label, row] & (listed_counts[row] > 1)
    for row in range(row_count):
        listed_totals[row] = log(listed_totals[row])
    return Shortlists(logs, listed_mask, ambiguous_mask, listed_totals)


@inlined
def _compress_loss(loss: SimdVector) -> SimdVector:
    """Linear near 0 and logarithmic beyond, so that no single learner can rule out a class."""
    return log(loss / COMPRESSION_SCALE + f32(1)) * COMPRESSION_SCALE


@inlined
def _normalize_scores(
    scores: Singles, shortlists: Shortlists, log_shares: Singles, enabled_mask: Bools
) -> None:
    """Replace the scores by compressed log memberships, minus the compressed log class shares.

    A slow learner redistributes the shortlist's total, and takes other classes from the network.
    """
    row_count, class_count, _ = scores.shape
    network_logs, listed_mask, _, log_totals = shortlists
    slow_mask = simd.load(SLOW_MASK, 0, LEARNER_COUNT)
    no_prior_mask = simd.load(NO_PRIOR_MASK, 0, LEARNER_COUNT)
    totals, prior_losses = np.empty((row_count, LEARNER_COUNT), f32), np.empty(class_count, f32)
    for row in range(row_count):
        maxima, total = simd.broadcast(-np.inf, LEARNER_COUNT), simd.broadcast(0, LEARNER_COUNT)
        for label in range(class_count):
            score = simd.load(scores, row * class_count + label, LEARNER_COUNT)
            score += no_prior_mask * log_shares[label]
            score += slow_mask * (f32(not listed_mask[label, row]) * UNLISTED_SCORE)
            simd.store(scores, row * class_count + label, score)
            maxima = simd.maximum(maxima, score)
        for index in range(row * class_count, (row + 1) * class_count):
            shifted = simd.load(scores, index, LEARNER_COUNT) - maxima
            simd.store(scores, index, shifted)
            total += exp(shifted)
        simd.store(totals, row, total)
    for row in range(row_count):
        log_total = log(simd.load(totals, row, LEARNER_COUNT))
        simd.store(totals, row, log_total - slow_mask * log_totals[row])
    for label in range(class_count):
        prior_losses[label] = _compress_loss(-log_shares[label])
    signs = simd.load(enabled_mask.astype(f32), 0, LEARNER_COUNT) * -1
    for row in range(row_count):
        for label in range(class_count):
            index = row * class_count + label
            skipped_mask = slow_mask * f32(not listed_mask[label, row])
            loss = simd.load(totals, row, LEARNER_COUNT) - simd.load(scores, index, LEARNER_COUNT)
            loss = simd.select_if_zero(skipped_mask, loss) - skipped_mask * network_logs[label, row]
            simd.store(scores, index, (_compress_loss(loss) - prior_losses[label]) * signs)


def compute_log_memberships(learners: Learners, learner: int, queries: Doubles) -> Doubles:
    """Return one learner's log memberships, by inverting the compression."""
    enabled_mask = np.arange(LEARNER_COUNT) == learner
    logits = compute_base_logits(learners, enabled_mask, queries)[:, :, learner]
    prior_losses = np.log1p(-learners.log_shares / COMPRESSION_SCALE, dtype=np.float64)
    losses: Doubles = COMPRESSION_SCALE * np.expm1(prior_losses - logits / COMPRESSION_SCALE)
    return -losses


def compute_default_thresholds(log_shares: Singles) -> Singles:
    thresholds = np.minimum(np.log(MIN_LISTED_MEMBERSHIP), np.log(MIN_LISTED_LIFT) + log_shares)
    return np.asarray(thresholds, f32)


def compute_margin(thresholds: Singles, labels: Ints, log_memberships: Doubles) -> float:
    """Return how far to lower the thresholds for an overconfident network, and otherwise 0.

    `log_memberships` are the network's, for the true classes of held-out queries.
    """
    shortfalls = np.append(thresholds[labels] - log_memberships, 0)
    return max(float(np.quantile(shortfalls, 1 - MAX_MISS_RATE)), 0)


def estimate_learner_seconds(learners: Learners) -> Doubles:
    """Estimate each learner's time for a complete query with every class shortlisted."""
    class_count, feature_count = len(learners.log_shares), len(learners.binning.categorical_mask)
    column_count, imputed_count = (
        len(learners.one_hot.features),
        learners.density.imputed_mask.sum(),
    )
    tree_count, leaf_count, output_count = learners.trees.leaf_values.shape
    density_ns = len(learners.density.masses) * (0.025 * column_count + 0.02 * imputed_count + 0.25)
    group_ns, vector_count = 40 + 10 * column_count, -(-class_count // REGISTER_WIDTH)
    unit_ns = 1.5 + 0.25 * len(learners.network.features) + 0.1 * class_count
    nanoseconds = [
        density_ns,
        density_ns,
        group_ns * vector_count,
        group_ns * np.count_nonzero(learners.gaussians.mixture_mask) / REGISTER_WIDTH,
        len(learners.network.hidden) * unit_ns,
        tree_count * (0.025 * leaf_count + 0.6 * -(-output_count // REGISTER_WIDTH)),
        feature_count * vector_count,
        feature_count * vector_count,
    ]
    seconds: Doubles = 1e-9 * (np.array(nanoseconds) + 3 * class_count)
    return seconds
