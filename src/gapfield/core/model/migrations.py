"""Conversion of the arrays and parameters of older file formats to the current format."""

import numpy as np

from gapfield.core.arrays import Arrays, Ints, validate_array
from gapfield.core.density import Density
from gapfield.core.errors import DamagedModelError
from gapfield.core.methods.auto.gaussian import ENTRY_COUNT, SLOT_COUNTS, group_terms
from gapfield.core.methods.auto.kernel_density import compute_class_starts
from gapfield.core.methods.auto.network import build_empty_network
from gapfield.core.methods.auto.storage import MAX_MAGNITUDE, serialize_network
from gapfield.core.methods.auto.trees import FIRST_LEAF
from gapfield.core.methods.protocol import Parameters
from gapfield.core.model.prototypes import Prototypes
from gapfield.core.model.sources import SourceRows
from gapfield.core.samples import UNLABELED, FeatureSpace, Samples
from gapfield.core.validation.prediction_sets import (
    COVERAGES,
    COVERAGES_PER_MILLE,
    WORST_LOG_RATIOS,
    PredictionSets,
)

RENAMED_ARRAYS = {
    "grid.starts": "binning.starts",
    "grid.knots": "binning.knots",
    "grid.heights": "binning.scaled",
    "grid.bins": "binning.bins",
    "layout.features": "one_hot.features",
    "layout.starts": "one_hot.starts",
    "field.positions": "density.positions",
    "field.blurs": "density.spreads",
    "field.blurred": "density.imputed",
    "field.classes": "density.classes",
    "field.masses": "density.masses",
    "field.charges": "density.charges",
    "field.weights": "density.weights",
    "field.offsets": "density.offsets",
    "field.betas": "density.betas",
    "clouds.terms": "gaussians.terms",
    "clouds.log_shares": "gaussians.log_shares",
    "clouds.classes": "gaussians.classes",
    "pool.log_prior": "stacking.log_prior",
}
RENAMED_PARAMETERS = {
    "screened_weight": "exponential_kernel_weight",
    "coulomb_weight": "inverse_power_kernel_weight",
    "broad_clouds_weight": "linear_discriminant_weight",
    "local_clouds_weight": "gaussian_mixture_weight",
    "boxes_weight": "trees_weight",
    "values_weight": "naive_bayes_weight",
    "gaps_weight": "missingness_weight",
}
LEAF_COUNT = 64
"""In format 1, every tree is complete and has depth 6."""
DEFAULT_MEAN_STEPS = 6.0
"""Format 1 does not record the mean step count of a query."""


def migrate_format_1(
    method: str, space: FeatureSpace, parameters: Parameters, arrays: Arrays
) -> tuple[Parameters, Arrays]:
    """Return the parameters and arrays of the same model in format 2."""
    sets = _convert_prediction_sets(space, arrays)
    arrays = {**arrays, **sets}
    if method == "auto":
        renamed = {RENAMED_PARAMETERS.get(name, name): value for name, value in parameters.items()}
        return renamed, _convert_auto_arrays(space, arrays)
    if method in ("efc", "gfc"):
        mean_steps = np.array([0.0 if parameters.get("max_steps") == 0 else DEFAULT_MEAN_STEPS])
        return {**parameters, "answer": "potential"}, {**arrays, "mean_steps": mean_steps}
    return parameters, arrays


def migrate_format_2(method: str, space: FeatureSpace, arrays: Arrays) -> Arrays:
    """Return the arrays of the same model in format 3, which differs only for `auto`."""
    if method != "auto":
        return arrays
    tile_classes = validate_array(arrays, "density.classes", np.int32, (None,), bounds=(0, np.inf))
    _check_sorted(tile_classes, "density.classes")
    leaf_values = validate_array(arrays, "trees.leaf_values", np.float32, (None, None, None))
    weights = validate_array(
        arrays, "stacking.weights", np.float64, (None, None), bounds=(-1e3, 1e3)
    )
    return {
        **arrays,
        **_convert_gaussians(space, arrays),
        "density.starts": compute_class_starts(tile_classes, space.class_count),
        "trees.leaf_values": leaf_values.transpose(0, 2, 1),
        "stacking.weights": weights.astype(np.float32),
        "floors": np.full(
            space.class_count, -MAX_MAGNITUDE, np.float32
        ),  # Every class is shortlisted.
    }


def _check_sorted(array: Ints, name: str) -> None:
    if (np.diff(array) < 0).any():
        raise DamagedModelError(f"The array '{name}' is not in ascending order.")


def _convert_gaussians(space: FeatureSpace, arrays: Arrays) -> Arrays:
    """Format 2 has columns x powers x (entries x components), the discriminant's first."""
    component_count = len(validate_array(arrays, "gaussians.log_shares", np.float32, (None,)))
    mixture_count = max(component_count - space.class_count, 0)
    mixture_classes = validate_array(arrays, "gaussians.classes", np.int32, (mixture_count,))
    classes = np.append(np.arange(space.class_count, dtype=np.int32), mixture_classes)
    term_count = ENTRY_COUNT * component_count
    terms = validate_array(
        arrays, "gaussians.terms", np.float32, (None, 3, -(-term_count // 64) * 64)
    )
    terms = terms[:, :, :term_count].reshape(len(terms), 3, ENTRY_COUNT, component_count)
    constant, linear, quadratic = (
        group_terms(terms[:, power, -slot_count:], slot_count)
        for power, slot_count in enumerate(SLOT_COUNTS)
    )
    return {
        "gaussians.constant": constant,
        "gaussians.linear": linear,
        "gaussians.quadratic": quadratic,
        "gaussians.classes": classes[:component_count],
        "gaussians.in_mixture": np.arange(component_count) >= space.class_count,
    }


def _convert_prediction_sets(space: FeatureSpace, arrays: Arrays) -> Arrays:
    """Format 1 has one threshold for all classes, at each thousandth of coverage."""
    thresholds = validate_array(arrays, "sets.floors", np.float64, (None, 1001))[
        :, COVERAGES_PER_MILLE
    ]
    return {
        "sets.bins": validate_array(arrays, "sets.groups", np.int32, (None,)),
        "sets.thresholds": np.repeat(thresholds.T[:, :, None], space.class_count, axis=2),
    }


def cap_set_thresholds(method: str, space: FeatureSpace, arrays: Arrays) -> Arrays:
    """Up to format 3, thresholds were capped at a fraction of the prior when predicting."""
    shape = (space.class_count,)
    prior = validate_array(arrays, "class_shares", np.float64, shape, bounds=(0, 1))
    if method == "auto":
        logs = validate_array(arrays, "stacking.log_prior", np.float64, shape, bounds=(-1e3, 0))
        prior = np.exp(logs - np.logaddexp.reduce(logs))
    caps = np.outer(np.exp(WORST_LOG_RATIOS) * (COVERAGES < 1), prior)
    caps[COVERAGES <= 0.5] = np.inf
    thresholds = PredictionSets.restore(space, arrays).thresholds
    return {"sets.thresholds": np.minimum(thresholds, caps[:, None])}


def derive_prototypes(space: FeatureSpace, arrays: Arrays) -> Arrays:
    """Formats 1 to 3 have no prototypes or density, so both are derived from the sources."""
    sources = SourceRows.from_arrays(space, arrays)
    class_shares = validate_array(
        arrays, "class_shares", np.float64, (space.class_count,), bounds=(0, 1)
    )
    mask = (sources.labels != UNLABELED) & (class_shares[sources.labels] > 0)
    if not mask.any():
        raise DamagedModelError("The array 'rows.labels' contains no labeled source.")
    labels = sources.labels[mask]
    weights = class_shares[labels] / np.bincount(labels)[labels]
    samples = Samples(sources.values[mask], labels, space, weights / weights.mean())
    prototypes = Prototypes.fit(samples)
    density = Density.fit(samples, prototypes.marginals, np.empty(0, np.int64))
    return {**prototypes.arrays, **density.arrays}


def _convert_auto_arrays(space: FeatureSpace, arrays: Arrays) -> Arrays:
    """Format 1 has no network, and indexes its stacking weights by the observed feature count."""
    weights = validate_array(arrays, "pool.weights", np.float64, (space.feature_count + 1, 7))
    return {
        **{RENAMED_ARRAYS.get(name, name): array for name, array in arrays.items()},
        **serialize_network(build_empty_network(space.class_count)),
        **_convert_trees(space, arrays),
        "stacking.points": np.ones(space.feature_count, np.int32),
        "stacking.weights": np.insert(weights, 4, 0.0, axis=1),
    }


def _convert_trees(space: FeatureSpace, arrays: Arrays) -> Arrays:
    """In format 1, node n >= 1 is (feature, low, width): those bins go to 2n + 1, others to 2n."""
    splits = validate_array(
        arrays, "boxes.cuts", np.int32, (None, LEAF_COUNT, 3), bounds=(0, np.inf)
    )
    values = validate_array(
        arrays, "boxes.charges", np.float32, (len(splits), LEAF_COUNT, space.class_count)
    )
    knot_count = len(validate_array(arrays, "grid.knots", np.float64, (None,)))
    starts = validate_array(
        arrays, "grid.starts", np.int32, (space.feature_count + 1,), bounds=(0, knot_count)
    )
    _check_sorted(starts, "grid.starts")
    features, lows, widths = splits[:, 1:].transpose(2, 0, 1)
    outside_children = np.broadcast_to(2 * np.arange(1, LEAF_COUNT), features.shape)
    children = np.stack([outside_children + (widths > 0), outside_children])
    children = np.where(children < LEAF_COUNT, children - 1, children - LEAF_COUNT + FIRST_LEAF)
    nodes = np.stack([features, lows, np.maximum(widths - 1, 0), *children], axis=2)
    codes = np.concatenate([np.arange(size + 1).clip(max=255) for size in np.diff(starts)])
    return {
        "trees.features": np.arange(space.feature_count, dtype=np.int32),
        "trees.codes": codes.astype(np.uint8),
        "trees.nodes": nodes.astype(np.int32),
        "trees.leaf_values": (np.diff(values) if space.class_count == 2 else values).transpose(
            0, 2, 1
        ),
    }
