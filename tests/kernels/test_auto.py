from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

from gapfield.core.kernels.compiler import kernel
from gapfield.core.methods.auto import boosting, network, stacking, trees
from gapfield.core.methods.auto.binning import (
    BinnedRows,
    Binning,
    bin_cells,
    fit_binning,
    to_sparse_rows,
)
from gapfield.core.methods.auto.gaussian import Component, Covariance, tabulate_components
from gapfield.core.methods.auto.learners import (
    ALL_LEARNERS_MASK,
    LEARNER_COUNT,
    LEARNER_NAMES,
    NETWORK,
    SLOW_MASK,
    compute_base_logits,
    compute_log_memberships,
)
from gapfield.core.methods.auto.metric_learning import compute_density_gradients
from gapfield.core.methods.auto.network import BATCH_SIZE, LARGE_WIDTH, SMALL_WIDTH
from gapfield.core.methods.auto.prototypes import partition_rows
from gapfield.core.methods.auto.training import TrainingConfig, fit_learners, to_dense_columns
from tests import naive_auto as naive
from tests.blobs import make_blob_samples

QUERIES = make_blob_samples(40, numeric_count=7, categorical_count=2, missing_rate=0.4, seed=1)


@cache
def get_learners(class_count=3, row_count=400):
    samples = make_blob_samples(
        row_count, numeric_count=7, categorical_count=2, missing_rate=0.2, class_count=class_count
    )
    config = TrainingConfig(fit_binning(samples), ALL_LEARNERS_MASK, np.zeros(9, np.int64))
    return fit_learners(samples, config, 12).learners


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def to_kernel(inlined_function):
    """Make an inlined function callable from Python."""
    return kernel(inlined_function.py_func)


def to_points(learners):
    cells = (naive.bin_cells(learners.binning, query) for query in QUERIES.values)
    return [naive.to_point(learners.one_hot, bins, scaled) for bins, scaled in cells]


def assert_logits_match(learners, name, score_query):
    """`score_query(row, bins, scaled)` returns the reference scores for one query."""
    learner = LEARNER_NAMES.index(name)
    enabled_mask = np.isin(np.arange(LEARNER_COUNT), [learner, NETWORK])
    # These margins shortlist all classes, some classes, and only the best class.
    for model in map(learners.lower_thresholds, (1000, -2, -1000) if SLOW_MASK[learner] else (0,)):
        batch_logits = compute_base_logits(model, ALL_LEARNERS_MASK, QUERIES.values)[:, :, learner]
        for row, query in enumerate(QUERIES.values):
            cells = naive.bin_cells(model.binning, query)
            scores = score_query(row, *cells)
            if name in ("exponential_kernel", "gaussian_mixture"):
                scores = np.maximum(scores, scores.max() - 69)
            if SLOW_MASK[learner]:
                network_logits = naive.score_network(model.network, *cells)
                scores = naive.apply_shortlist(scores, network_logits, model.thresholds)
            expected = naive.normalize_scores(scores, model.log_shares)
            assert_allclose(batch_logits[row], expected, atol=0.02)
            single_logits = compute_base_logits(model, enabled_mask, query[None])[0, :, learner]
            assert_allclose(single_logits, batch_logits[row], atol=1e-4)


def test_bin_cells_matches_reference():
    binning, queries = get_learners().binning, QUERIES.values * np.array([3] * 7 + [1] * 2)
    cells = bin_cells(binning, queries)
    for row, query in enumerate(queries):
        bins, scaled = naive.bin_cells(binning, query)
        assert_array_equal(cells.bins[row], bins)
        assert_allclose(cells.scaled[row][bins > 0], scaled[bins > 0], atol=1e-5)


def test_value_above_midpoint_gets_next_bin():
    knots, bins = np.array([0.0, 1.0]), np.int32([1, 2])
    binning = Binning(np.array([False]), np.int32([0, 2]), knots, np.float32(knots), bins)
    assert_array_equal(bin_cells(binning, np.array([[0.5], [0.5 + 1e-12]])).bins[:, 0], bins)


@pytest.mark.parametrize(
    ("name", "score_point"),
    [
        ("exponential_kernel", naive.score_exponential),
        ("inverse_power_kernel", naive.score_inverse_power),
    ],
)
@pytest.mark.parametrize("row_count", [400, 2500])
def test_kernel_density_matches_reference(name, score_point, row_count):
    learners = get_learners(3, row_count)
    points = to_points(learners)
    assert_logits_match(learners, name, lambda row, *_: score_point(learners.density, points[row]))


@pytest.mark.parametrize("subject_count", [5, 12, 60, 10_000])
def test_partition_rows_matches_reference(subject_count, rng):
    points = rng.normal(size=(203, 3)).astype(np.float32)
    subjects, seeds = rng.integers(subject_count, size=203), rng.permutation(203)
    parts = partition_rows(points.T.copy(), subjects, seeds)
    assert_array_equal(parts, naive.partition_rows(points, subjects, seeds))
    assert min(len(set(subjects[parts == part])) for part in range(parts.max() + 1)) >= 5


def test_log_memberships_invert_compression():
    learners = get_learners()
    logits = [
        naive.score_network(learners.network, *naive.bin_cells(learners.binning, query))
        for query in QUERIES.values
    ]
    actual = compute_log_memberships(learners, NETWORK, QUERIES.values)
    assert_allclose(actual, log_softmax(logits, axis=1), atol=1e-3)


@pytest.mark.parametrize(
    ("class_count", "row_count", "width"),
    [(2, 400, SMALL_WIDTH), (3, 400, SMALL_WIDTH), (43, 1200, LARGE_WIDTH)],
)
def test_trees_network_and_naive_bayes_match_reference(class_count, row_count, width):
    learners = get_learners(class_count, row_count)
    assert learners.network.hidden.shape[1] == width

    def add_prior(score_bins, model):
        return lambda row, bins, scaled: learners.log_shares + score_bins(model, bins)

    references = {
        "network": lambda row, *cells: naive.score_network(learners.network, *cells),
        "trees": add_prior(naive.score_trees, learners.trees),
        "naive_bayes": add_prior(naive.score_naive_bayes, learners.naive_bayes),
        "missingness": add_prior(naive.score_naive_bayes, learners.missingness),
    }
    for name, score_query in references.items():
        assert_logits_match(learners, name, score_query)


def test_gaussians_marginalize_missing_columns(rng):
    binning, one_hot, *_ = learners = get_learners()
    column_count = one_hot.starts[-1]

    def make_component(label):
        loadings, noise = rng.normal(size=(column_count, 6)) / 2, rng.uniform(0.2, 1, column_count)
        log_share, mean = rng.normal(), rng.normal(size=column_count)
        return Component(label, log_share, mean, Covariance(loadings, noise))

    def make_reference(components):
        return lambda row, *_: naive.score_gaussians(components, 3, table[row])

    discriminant = [make_component(label) for label in range(3)]
    mixture = [make_component(label) for label in (0, 0, 1, *[2] * 12)]
    learners = learners._replace(gaussians=tabulate_components(discriminant, mixture, one_hot))
    table = to_dense_columns(BinnedRows.from_samples(QUERIES, binning), one_hot)
    assert_logits_match(learners, "linear_discriminant", make_reference(discriminant))
    assert_logits_match(learners, "gaussian_mixture", make_reference(mixture))


def test_density_gradients_exclude_own_subject(rng):
    learners, rows = get_learners(), np.arange(len(QUERIES), dtype=np.int32)
    labels, subjects = (QUERIES.labels + rows % 2) % 3, rows % 5
    initial = learners.density._replace(weights=learners.density.weights / 4)
    slot_subjects = np.arange(len(initial.masses), dtype=np.int32) % 5
    queries = to_sparse_rows(learners.one_hot, bin_cells(learners.binning, QUERIES.values))
    gradients = compute_density_gradients(initial, queries, labels, subjects, slot_subjects)
    points = to_points(learners)

    def compute_loss(name, step):
        array = getattr(initial, name).astype(float)
        array = array * np.exp(step) if name in ("weights", "betas") else array + step
        density = initial._replace(**{name: array})
        return sum(
            naive.compute_density_loss(density, point, label, slot_subjects == subject)
            for point, label, subject in zip(points, labels, subjects, strict=True)
        )

    for name, gradient in zip(["weights", "offsets", "charges", "betas"], gradients, strict=True):
        direction = rng.normal(size=gradient.shape)
        difference = compute_loss(name, 1e-4 * direction) - compute_loss(name, -1e-4 * direction)
        assert (gradient * direction).sum() == pytest.approx(difference / 2e-4, rel=0.01, abs=0.01)


@pytest.mark.parametrize("layer", ["embeddings", "hidden", "output", "bias"])
@pytest.mark.parametrize(("class_count", "row_count"), [(3, 400), (43, 1200)])
def test_sgd_step_matches_numeric_gradient(layer, class_count, row_count, rng):
    learners, rate = get_learners(class_count, row_count), 0.001
    initial, cells = (
        naive.split_members(learners.network)[0],
        bin_cells(learners.binning, QUERIES.values),
    )
    updated = network.Network(*(array.copy() for array in initial))
    keep_masks, skip_draws = np.arange(9)[None] % 4 > 0, np.zeros((1, BATCH_SIZE), np.float32)
    targets = np.eye(class_count, dtype=np.float32)[rng.integers(class_count, size=BATCH_SIZE)]
    schedule = network.Schedule(np.arange(BATCH_SIZE)[None], keep_masks, skip_draws)
    network.run_sgd(updated, cells, targets, schedule, rate)

    array = getattr(initial, layer).astype(float)
    direction, expected = rng.normal(size=array.shape), 0
    perturbed = [initial._replace(**{layer: array + step * direction}) for step in (1e-6, -1e-6)]
    for target, bins, scaled in zip(targets, cells.bins * keep_masks, cells.scaled, strict=False):
        upper, lower = (
            target @ log_softmax(naive.score_network(model, bins, scaled)) for model in perturbed
        )
        activations = naive.compute_activations(initial, bins, scaled)
        max_error = (target - softmax(naive.score_network(initial, bins, scaled))).max()
        row_weight = max(network.SKIP_THRESHOLD / max_error, 1)
        step_size = rate * row_weight / (1 + rate * network.DAMPING * activations @ activations)
        expected += step_size * (upper - lower) / 2e-6
    expected *= 1 if layer == "embeddings" else network.DENSE_RATE_FACTOR
    actual = ((getattr(updated, layer) - array) * direction).sum()
    assert actual == pytest.approx(expected, rel=0.03)


@pytest.mark.slow
def test_tree_splits_and_leaf_values_match_reference(rng):
    bin_counts, config = np.array([30, 5, 3], np.int32), trees.TreeConfig(8, 4.0, 1.0)
    codes = rng.integers(bin_counts[:, None], size=(3, 300)).astype(np.uint8)
    sketch = np.column_stack([rng.normal(size=(300, 3)), rng.random(300)]).astype(np.float32)
    table = trees.CodeTable(codes, bin_counts, np.array([False, True, False]))
    gains, nodes = np.zeros((3, 256), np.float32), np.empty((7, 5), np.int32)
    candidates, phases = np.int32([0, 1, 2]), np.zeros(3)
    to_kernel(trees.grow_tree)(table, 0, sketch, candidates, phases, config, nodes, gains)
    all_splits = [(1, category, 0) for category in range(5)] + [
        (column, low, high - low)
        for column in range(3)
        for low in (0, 1)
        for high in range(bin_counts[column])
    ]

    def get_inside_mask(rows, column, low, span):
        return (low <= codes[column, rows]) & (codes[column, rows] <= low + span)

    rows_by_node = {0: np.arange(300)}
    for node, (*chosen_split, inside, outside) in enumerate(nodes):
        rows = rows_by_node[node]
        masks = [get_inside_mask(rows, *split) for split in [chosen_split, *all_splits]]
        scores = [naive.score_split(sketch[rows], mask, config) for mask in masks]
        assert scores[0] == pytest.approx(max(scores))
        rows_by_node[inside], rows_by_node[outside] = rows[masks[0]], rows[~masks[0]]

    labels, weights = rng.integers(3, size=300, dtype=np.int32), rng.random(300, np.float32)
    logits, gradients, hessians = rng.normal(size=(3, 3, 300)).astype(np.float32)
    to_kernel(boosting.compute_gradients)(logits, labels, weights, gradients, hessians)
    memberships = softmax(logits, axis=0)
    assert_allclose(gradients, weights * (np.eye(3)[labels].T - memberships), atol=1e-5)
    assert_allclose(hessians, weights * memberships * (1 - memberships), atol=1e-5)

    updates, values = np.zeros_like(logits), np.empty((8, 3), np.float32)
    fit_leaves = to_kernel(boosting.fit_leaves)
    fit_leaves(nodes[None], 0, codes, gradients, hessians, (0.5, 2.0), values, updates)
    for leaf in range(8):
        rows = rows_by_node[trees.FIRST_LEAF + leaf]
        expected = 0.5 * gradients[:, rows].sum(axis=1) / (hessians[:, rows].sum(axis=1) + 2)
        assert_allclose(values[leaf], expected, rtol=1e-3)
        assert (values[leaf] == updates[:, rows].T).all()


def test_stacking_and_derivatives_match_numpy(rng):
    logits = rng.normal(size=(40, 3, LEARNER_COUNT)).astype(np.float32)
    completeness, labels = rng.integers(2, size=(2, 40), dtype=np.int32)
    weights, log_prior = rng.random((2, LEARNER_COUNT), np.float32) / 2, rng.normal(size=3)
    memberships = stacking.stack_logits(logits, completeness, weights, log_prior)
    scores = log_prior + np.einsum("qm,qkm->qk", weights[completeness], logits)
    assert_allclose(memberships, softmax(scores, axis=1), rtol=1e-5)

    data = stacking.OutOfFoldLogits(logits, completeness, labels, rng.random(40))
    gradients, hessians = stacking.compute_derivatives(data, memberships, 2)
    centered = logits - np.einsum("qk,qkm->qm", memberships, logits)[:, None]
    level_weights = data.sample_weights * (completeness == 1)
    assert_allclose(gradients[1], -level_weights @ centered[np.arange(40), labels], atol=1e-5)
    expected = np.einsum("q,qk,qka,qkb->ab", level_weights, memberships, centered, centered)
    assert_allclose(hessians[1], expected, atol=0.01)
