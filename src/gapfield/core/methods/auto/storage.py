"""Converts the learners to named arrays, and validates stored arrays before kernels read them."""

from functools import partial

import numpy as np

from gapfield.core.arrays import Arrays, Ints, Singles, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.kernels.simd import WIDTH
from gapfield.core.kernels.tiles import copy_aligned
from gapfield.core.methods.auto.binning import Binning, OneHotLayout, compute_starts
from gapfield.core.methods.auto.gaussian import GROUP_SIZE, SLOT_COUNTS, Gaussians, build_gaussians
from gapfield.core.methods.auto.kernel_density import KernelDensity
from gapfield.core.methods.auto.learners import Learners
from gapfield.core.methods.auto.naive_bayes import NaiveBayes
from gapfield.core.methods.auto.network import LARGE_WIDTH, SMALL_WIDTH, Network
from gapfield.core.methods.auto.trees import COLUMN, FIRST_LEAF, INSIDE, Trees
from gapfield.core.samples import FeatureSpace

MAX_MAGNITUDE = 1e7
Shape = tuple[int | None, ...]


def serialize_learners(learners: Learners) -> Arrays:
    """The keys are part of the file format, so they are independent of the field names."""
    binning, one_hot, density, gaussians, network, trees, naive_bayes, missingness = learners[:8]
    return {
        "binning.starts": binning.starts,
        "binning.knots": binning.knots,
        "binning.scaled": binning.scaled,
        "binning.bins": binning.bins,
        "one_hot.features": one_hot.features,
        "one_hot.starts": one_hot.starts,
        "density.positions": density.positions,
        "density.spreads": density.spreads,
        "density.imputed": density.imputed_mask,
        "density.starts": density.starts,
        "density.masses": density.masses,
        "density.charges": density.charges,
        "density.weights": density.weights,
        "density.offsets": density.offsets,
        "density.betas": density.betas,
        "gaussians.constant": gaussians.constant,
        "gaussians.linear": gaussians.linear,
        "gaussians.quadratic": gaussians.quadratic,
        "gaussians.log_shares": gaussians.log_shares,
        "gaussians.classes": gaussians.labels,
        "gaussians.in_mixture": gaussians.mixture_mask,
        **serialize_network(network),
        "trees.features": trees.features,
        "trees.codes": trees.codes,
        "trees.nodes": trees.nodes,
        "trees.leaf_values": trees.leaf_values,
        "values.groups": naive_bayes.groups,
        "values.evidence": naive_bayes.evidence,
        "gaps.groups": missingness.groups,
        "gaps.evidence": missingness.evidence,
        "log_shares": learners.log_shares,
        "floors": learners.thresholds,
    }


def serialize_network(network: Network) -> Arrays:
    return {
        "network.features": network.features,
        "network.slopes": network.slopes,
        "network.lookup": network.lookup,
        "network.shares": network.lookup_weights,
        "network.embeddings": network.embeddings,
        "network.hidden": network.hidden,
        "network.output": network.output,
        "network.bias": network.bias,
    }


def restore_learners(space: FeatureSpace, arrays: Arrays) -> Learners:
    binning, class_count = _restore_binning(space, arrays), space.class_count
    bin_counts = np.diff(binning.starts) + 1
    features = _read_indices(arrays, "one_hot.features", (None,), end=space.feature_count)
    column_count = _read_floats(arrays, "density.weights", (class_count, None)).shape[1]
    starts = _read_starts(arrays, "one_hot.starts", len(features), min_length=1, end=column_count)
    one_hot = OneHotLayout(features, starts)
    return Learners(
        binning,
        one_hot,
        _restore_density(arrays, class_count, len(features), column_count),
        _restore_gaussians(arrays, class_count, one_hot),
        _restore_network(arrays, class_count, bin_counts),
        _restore_trees(arrays, class_count, bin_counts),
        _restore_naive_bayes(arrays, "values", class_count, bin_counts),
        _restore_naive_bayes(arrays, "gaps", class_count, bin_counts),
        _read_floats(arrays, "log_shares", (class_count,)),
        _read_floats(arrays, "floors", (class_count,)),
    )


def _restore_binning(space: FeatureSpace, arrays: Arrays) -> Binning:
    knots = validate_array(arrays, "binning.knots", np.float64, (None,))
    starts = _read_starts(
        arrays, "binning.starts", space.feature_count, min_length=2, end=len(knots)
    )
    bins = _read_indices(arrays, "binning.bins", knots.shape, end=len(knots) + 1)
    max_bins = np.repeat(np.diff(starts), np.diff(starts))
    _check_array("binning.bins", (bins <= max_bins).all(), "bins up to their feature's knot count")
    scaled = _read_floats(arrays, "binning.scaled", knots.shape)
    return Binning(space.categorical_mask, starts, knots, scaled, bins)


def _restore_density(
    arrays: Arrays, class_count: int, feature_count: int, column_count: int
) -> KernelDensity:
    read_floats = partial(_read_floats, arrays)
    positions = read_floats("density.positions", (None, column_count, WIDTH))
    tile_count = len(positions)
    return KernelDensity(
        copy_aligned(positions),
        copy_aligned(read_floats("density.spreads", positions.shape)),
        validate_array(arrays, "density.imputed", np.bool_, (column_count,)),
        _read_starts(arrays, "density.starts", class_count, min_length=0, end=tile_count),
        read_floats("density.masses", (tile_count * WIDTH,)),
        read_floats("density.charges", (tile_count * WIDTH,)),
        read_floats("density.weights", (class_count, column_count)),
        read_floats("density.offsets", (class_count, column_count)),
        read_floats("density.betas", (feature_count + 1,)),
    )


def _restore_gaussians(arrays: Arrays, class_count: int, one_hot: OneHotLayout) -> Gaussians:
    labels = _read_indices(arrays, "gaussians.classes", (None,), end=class_count)
    shape = -(-len(labels) // GROUP_SIZE), one_hot.starts[-1]
    terms = [
        _read_floats(arrays, f"gaussians.{name}", (*shape, slot_count, GROUP_SIZE))
        for name, slot_count in zip(("constant", "linear", "quadratic"), SLOT_COUNTS, strict=True)
    ]
    log_shares = _read_floats(arrays, "gaussians.log_shares", labels.shape)
    mixture_mask = validate_array(arrays, "gaussians.in_mixture", np.bool_, labels.shape)
    return build_gaussians(terms, one_hot, log_shares, labels, mixture_mask)


def _restore_network(arrays: Arrays, class_count: int, bin_counts: Ints) -> Network:
    read_floats = partial(_read_floats, arrays)
    features = _read_indices(arrays, "network.features", (None,), end=len(bin_counts))
    bin_count = int(bin_counts[features].sum())
    embeddings = read_floats("network.embeddings", (None, None))
    embedding_count, width = embeddings.shape
    _check_array(
        "network.embeddings",
        embedding_count > len(features) and width in (SMALL_WIDTH, LARGE_WIDTH),
        f"shape (over {len(features)}, {SMALL_WIDTH} or {LARGE_WIDTH}), got {embeddings.shape}",
    )
    hidden = read_floats("network.hidden", (None, width))
    member_count = len(hidden) // (width + 1)
    _check_array(
        "network.hidden",
        member_count > 0 and len(hidden) % (width + 1) == embedding_count % member_count == 0,
        f"{width + 1} rows for each network, got {len(hidden)}",
    )
    embedding_count //= member_count
    _check_array("network.embeddings", embedding_count > len(features), "a row for each feature")
    return Network(
        features,
        read_floats("network.slopes", features.shape),
        compute_starts(bin_counts[features]),
        _read_indices(arrays, "network.lookup", (bin_count,), end=embedding_count - 1),
        read_floats("network.shares", (bin_count, 2)),
        copy_aligned(embeddings),
        copy_aligned(hidden),
        copy_aligned(read_floats("network.output", (member_count * class_count, width))),
        read_floats("network.bias", (class_count,)),
    )


def _restore_trees(arrays: Arrays, class_count: int, bin_counts: Ints) -> Trees:
    features = _read_indices(arrays, "trees.features", (None,), end=len(bin_counts))
    nodes = validate_array(arrays, "trees.nodes", np.int32, (None, None, 5), bounds=(0, np.inf))
    tree_count, node_count, _ = nodes.shape
    children = nodes[:, :, INSIDE:]
    forward_mask = (children > np.arange(node_count)[:, None]) & (children < node_count)
    leaf_mask = (children >= FIRST_LEAF) & (children <= FIRST_LEAF + node_count)
    check_nodes = partial(_check_array, "trees.nodes")
    check_nodes(0 < node_count < FIRST_LEAF, f"1 to {FIRST_LEAF - 1} nodes, got {node_count}")
    check_nodes((forward_mask | leaf_mask).all(), "every child to be a later node or a leaf")
    check_nodes((nodes[:, :, COLUMN] < len(features)).all(), f"columns below {len(features)}")
    codes = validate_array(arrays, "trees.codes", np.uint8, (int(bin_counts[features].sum()),))
    shape = tree_count, node_count + 1, 1 if class_count == 2 else class_count
    leaf_values = _read_floats(arrays, "trees.leaf_values", shape)
    return Trees(features, compute_starts(bin_counts[features]), codes, nodes, leaf_values)


def _restore_naive_bayes(
    arrays: Arrays, prefix: str, class_count: int, bin_counts: Ints
) -> NaiveBayes:
    evidence = _read_floats(arrays, f"{prefix}.evidence", (None, class_count))
    groups = _read_indices(arrays, f"{prefix}.groups", (int(bin_counts.sum()),), end=len(evidence))
    return NaiveBayes(compute_starts(bin_counts), groups, evidence)


def _read_floats(arrays: Arrays, name: str, shape: Shape) -> Singles:
    return validate_array(arrays, name, np.float32, shape, bounds=(-MAX_MAGNITUDE, MAX_MAGNITUDE))


def _read_indices(arrays: Arrays, name: str, shape: Shape, end: int) -> Ints:
    return validate_array(arrays, name, np.int32, shape, bounds=(0, end - 1))


def _read_starts(arrays: Arrays, name: str, segment_count: int, min_length: int, end: int) -> Ints:
    """Return the bounds of consecutive segments that cover `range(end)`."""
    starts = _read_indices(arrays, name, (segment_count + 1,), end=end + 1)
    first, last = starts[0], starts[-1]
    _check_array(name, first == 0 and last == end, f"offsets 0 to {end}, got {first} to {last}")
    shortest = np.diff(starts).min(initial=min_length)
    _check_array(name, shortest >= min_length, f"steps of at least {min_length}, got {shortest}")
    return starts


def _check_array(name: str, is_valid: bool | np.bool_, expectation: str) -> None:
    if not is_valid:
        raise DamagedModelError(f"Array '{name}' is invalid: expected {expectation}.")
