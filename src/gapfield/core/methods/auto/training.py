"""Fits the base learners to one set of rows."""

from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices
from gapfield.core.methods.auto.binning import CATEGORY_DISTANCE, BinnedRows, Binning, OneHotLayout
from gapfield.core.methods.auto.boosting import fit_trees
from gapfield.core.methods.auto.gaussian import (
    Gaussians,
    build_empty_gaussians,
    fit_class_gaussians,
    fit_gaussians,
)
from gapfield.core.methods.auto.kernel_density import (
    KernelDensity,
    Sources,
    build_empty_density,
    initialize_weights,
    tile_sources,
)
from gapfield.core.methods.auto.learners import (
    DENSITY_LEARNERS,
    DISCRIMINANT,
    LEARNER_COUNT,
    MIXTURE,
    NETWORK,
    Learners,
    compute_default_thresholds,
)
from gapfield.core.methods.auto.metric_learning import train_density
from gapfield.core.methods.auto.monotonic import constrain_naive_bayes
from gapfield.core.methods.auto.naive_bayes import fit_naive_bayes, to_probability
from gapfield.core.methods.auto.network import build_empty_network
from gapfield.core.methods.auto.network_training import MAX_FEATURES, fit_network
from gapfield.core.methods.auto.prototypes import condense_density
from gapfield.core.methods.auto.row_keys import compute_ranks, round_row_count
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.table.disclosure import get_subjects
from gapfield.core.validation.splits import draw_stratified_sample

MAX_CELLS = 40_000_000
MAX_MEMBERSHIPS = 10_000_000
"""With `MAX_CELLS`, bounds the training rows, and so the memory of a fit."""
MIN_FEATURE_PRIOR = 0.1
"""A feature without a marginal effect may still matter in an interaction."""
MAX_COLUMNS = 256
MAX_COLUMNS_PER_FEATURE = 24
SOURCES_PER_CLASS = 1024
SOURCE_CELL_RANGE = (32_768, 1_000_000)
"""Bounds sources x features, and so the time of the kernel density."""
MAX_SOURCES_PER_CLASS = 4096
DENSITY_GATE_RAMP = (1.5, 3)
"""The kernel density fades out between these numbers of rows per source."""
DENSITY_STEP_COUNT = 50
"""A fold takes half as many, which suffice to measure the kernel density's gain."""
NETWORK_GATE_RAMP = (200, 400)
"""The network fades in between these row counts. With fewer, it adds nothing to the others."""
MAX_ENSEMBLE_ROWS = 4500
"""Up to this size, where one network varies most between refits, two are averaged."""
NETWORK_SAMPLE_SIZE = 1_200_000
"""The rows that SGD samples, within the bounds of `EPOCH_RANGE`."""
EPOCH_RANGE = (28, 120)
FOLD_SAMPLE_SHARE = 0.22
MIN_NETWORK_SAMPLE_SIZE = 15_000
MAX_NETWORK_SAMPLE_CELLS = 150_000_000
ALL_CLASSES_THRESHOLD = -1e6


class TrainingConfig(NamedTuple):
    """The settings that the folds' fits and the final fit share."""

    binning: Binning
    enabled_mask: Bools
    directions: Indices
    """Each feature's monotonic constraint."""


class FittedLearners(NamedTuple):
    learners: Learners
    feature_gains: Doubles
    """Of the trees."""


def compute_size_gates(samples: Samples, directions: Indices) -> Doubles:
    """Return how far the table's size allows each learner, from 0 to 1."""
    space, gates = samples.space, np.ones(LEARNER_COUNT)
    max_sources = _get_max_sources(space.class_count, min(space.feature_count, MAX_COLUMNS))
    gates[DENSITY_LEARNERS] = np.interp(len(samples) / max_sources, DENSITY_GATE_RAMP, (1, 0))
    gates[NETWORK] = np.interp(len(samples), NETWORK_GATE_RAMP, (0, 1))
    if directions.any():  # no other learner handles gaps and reads the constrained features
        gates[NETWORK] = 1
    if directions.all():
        gates[:NETWORK] = 0
    return gates


def fit_learners(
    samples: Samples, config: TrainingConfig, stopping: BinnedRows | int
) -> FittedLearners:
    """Fit to labeled rows. `stopping` is the number of trees, or held-out rows to choose it."""
    rng, max_rows = np.random.default_rng(0), get_max_rows(samples.space)
    if len(samples) > max_rows:
        samples = samples.take(draw_stratified_sample(samples.labels, max_rows, rng))
    binning, enabled_mask, directions = config
    rows = BinnedRows.from_samples(samples, binning)
    naive_bayes, missingness, relevance = fit_naive_bayes(rows)
    constrain_naive_bayes(naive_bayes, rows.bin_counts, directions)
    feature_prior = MIN_FEATURE_PRIOR + to_probability(relevance)
    ranking, is_final = np.argsort(-relevance, kind="stable"), isinstance(stopping, int)

    tree_prior = feature_prior.copy()
    tree_prior[ranking[MAX_COLUMNS:]] = 0
    boosting = fit_trees(rows, tree_prior, directions, stopping)
    network = build_empty_network(rows.space.class_count)
    if enabled_mask[NETWORK]:
        member_count = 2 if is_final and len(rows) <= MAX_ENSEMBLE_ROWS else 1
        share = 1 / np.sqrt(member_count) if is_final else FOLD_SAMPLE_SHARE
        sample_size = _get_network_sample_size(rows, share)
        network = fit_network(rows, boosting, directions, sample_size, member_count)

    # The Gaussians and the kernel density cannot be made monotonic.
    free_ranking = ranking if directions.all() else ranking[directions[ranking] == 0]
    one_hot = _build_one_hot_layout(rows.space, free_ranking)
    step_count = DENSITY_STEP_COUNT if is_final else DENSITY_STEP_COUNT // 2
    densities = _fit_densities(rows, one_hot, feature_prior, enabled_mask, step_count)
    models = *densities, network, boosting.trees, naive_bayes, missingness
    thresholds = compute_default_thresholds(rows.log_shares)
    if directions.any():  # a class that enters the shortlist would make the memberships jump
        thresholds[:] = ALL_CLASSES_THRESHOLD
    learners = Learners(binning, one_hot, *models, rows.log_shares, thresholds)
    return FittedLearners(learners, boosting.gains.sum(axis=1, dtype=np.float64))


def _fit_densities(
    rows: BinnedRows,
    one_hot: OneHotLayout,
    feature_prior: Doubles,
    enabled_mask: Bools,
    step_count: int,
) -> tuple[KernelDensity, Gaussians]:
    """Fit the kernel density and the Gaussians to one sample of the rows."""
    class_count = rows.space.class_count
    density, gaussians = build_empty_density(one_hot, class_count), build_empty_gaussians(one_hot)
    if not enabled_mask[:NETWORK].any():
        return density, gaussians
    max_count = _get_max_sources(class_count, len(one_hot.features))
    sample = rows.select_rows(_sample_sources(rows, max_count))
    labels, subjects = sample.labels, get_subjects(sample.subjects, len(sample))
    categorical_mask = rows.space.categorical_mask[one_hot.features].repeat(np.diff(one_hot.starts))
    table, weights = to_dense_columns(sample, one_hot), sample.weights.astype(np.float64)
    fitted = fit_class_gaussians(table, labels, weights, class_count, categorical_mask)
    if enabled_mask[DISCRIMINANT] or enabled_mask[MIXTURE]:
        gaussians = fit_gaussians(fitted, subjects, one_hot, rows.log_shares, enabled_mask[MIXTURE])
    if enabled_mask[DENSITY_LEARNERS].any():
        imputed, variances = fitted.imputed, fitted.variances * ~categorical_mask
        positions = np.where(categorical_mask, imputed.clip(0, CATEGORY_DISTANCE), imputed)
        shares = weights / np.maximum(sample.class_weights[labels], 1e-30)
        masses = np.maximum(shares * rows.class_weights[labels], 1e-12)
        sources = Sources(labels, positions, variances, masses, np.log(masses))
        metric = initialize_weights(feature_prior, one_hot, class_count)
        initial = tile_sources(sources, metric, density.offsets, density.betas)
        trained = train_density(initial, rows, one_hot, sample.subjects, step_count)
        density = condense_density(trained, sources, subjects, ~categorical_mask)
    return density, gaussians


def _build_one_hot_layout(space: FeatureSpace, ranking: Indices) -> OneHotLayout:
    """Assign up to `MAX_COLUMNS` columns to the features, in the order of `ranking`."""
    category_counts = space.category_counts
    widths = np.where(category_counts > 2, category_counts.clip(max=MAX_COLUMNS_PER_FEATURE), 1)
    features = np.sort(ranking[np.cumsum(widths[ranking]) <= MAX_COLUMNS]).astype(np.int32)
    return OneHotLayout(features, np.cumsum([0, *widths[features]], dtype=np.int32))


def get_max_rows(space: FeatureSpace) -> int:
    return min(MAX_CELLS // space.feature_count, MAX_MEMBERSHIPS // space.class_count)


def _get_network_sample_size(rows: BinnedRows, share: float) -> int:
    class_count, feature_count = rows.space.class_count, min(rows.space.feature_count, MAX_FEATURES)
    epoch_size = round_row_count(len(rows)) * min(class_count / 2, 2)
    sample_size = share * epoch_size * np.clip(NETWORK_SAMPLE_SIZE / epoch_size, *EPOCH_RANGE)
    max_sample_size = MAX_NETWORK_SAMPLE_CELLS // (feature_count + 2 * class_count)
    return int(np.clip(sample_size, MIN_NETWORK_SAMPLE_SIZE, max_sample_size))


def _get_max_sources(class_count: int, feature_count: int) -> int:
    cell_count = np.clip(SOURCES_PER_CLASS * class_count * feature_count, *SOURCE_CELL_RANGE)
    return int(cell_count) // feature_count


def _sample_sources(rows: BinnedRows, max_count: int) -> Indices:
    """Return indices sorted by class: all rows of a small class, and a sample of a large one."""
    indices = np.lexsort((rows.keys, rows.labels))
    ranks = compute_ranks(rows.labels[indices])
    sample_size = min(max_count, int(np.count_nonzero(ranks < MAX_SOURCES_PER_CLASS)))
    sample_size = max(sample_size, rows.space.class_count)
    return indices[np.sort(np.argsort(ranks, kind="stable")[:sample_size])]


def to_dense_columns(rows: BinnedRows, one_hot: OneHotLayout) -> Doubles:
    """Return rows x columns, with NaN in every column of a missing feature."""
    widths = np.diff(one_hot.starts)
    features = np.repeat(one_hot.features, widths)
    column_bins = np.arange(len(features)) - np.repeat(one_hot.starts[:-1], widths) + 1
    bins = rows.cells.bins[:, features]
    active_mask = np.minimum(bins, np.repeat(widths, widths)) == column_bins
    columns = np.where(bins > 0, rows.cells.scaled[:, features] * active_mask, np.nan)
    return columns.astype(np.float64, order="C")
