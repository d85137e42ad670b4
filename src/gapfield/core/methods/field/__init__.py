"""The gravity and electrostatic field classifiers of Budka and Gabrys.

A query walks along the force of the sources, and gets the memberships at its final position.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from gapfield.core.arrays import Arrays, Doubles, Indices, Singles, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.methods.field.kernels import (
    GRAVITY,
    PotentialField,
    apply_powers,
    compute_log_pulls,
    compute_memberships,
    walk_queries,
)
from gapfield.core.methods.field.options import EfcOptions, GfcOptions
from gapfield.core.methods.field.sources import PotentialLaw, Sources
from gapfield.core.methods.field.tuning import (
    POWER_GRID,
    create_field_folds,
    estimate_mean_steps,
    fit_calibration_powers,
    select_law,
    select_q,
)
from gapfield.core.methods.model_selection import estimate_scan_seconds, fit_and_evaluate
from gapfield.core.methods.protocol import FitResult, MethodOptions, Parameters, restore_options
from gapfield.core.methods.scaling import Scaling
from gapfield.core.progress import ProgressCallback
from gapfield.core.samples import FeatureSpace, Samples

MIN_STEPS, MAX_STEPS = 2, 30
MAX_CELLS_PER_WALK = 30_000_000
"""Each step scans every source, and with thousands of features a walk rarely converges."""
MAX_MEAN_STEPS = 120
"""Longer walks are not converging, so this becomes `max_steps`; for a general p, `MAX_STEPS`."""
NEAREST_SOURCE_LAW = np.array([[1e9, 1e-30]])
"""A (falloff, step) under which only the nearest sources have a potential."""
SECONDS_PER_CELL_BY_P = {2.0: 6e-11, 1.0: 6e-11, 0.5: 1.2e-10}
GENERAL_SECONDS_PER_CELL = 1e-9


@dataclass(frozen=True)
class Gfc:
    """Every source attracts."""

    options: ClassVar[type[MethodOptions]] = GfcOptions
    revision: ClassVar[int] = 3

    settings: GfcOptions
    scaling: Scaling
    sources: Sources
    field: PotentialField
    q: float
    powers: Doubles
    """The calibration exponent for each number of observed features."""
    mean_steps: float
    """The mean length of a walk, measured on held-out rows."""

    @classmethod
    def fit(cls, samples: Samples, options: GfcOptions, progress: ProgressCallback) -> FitResult:
        options = options.model_copy(update={"max_steps": _resolve_max_steps(samples, options)})
        return fit_and_evaluate(lambda training: cls.train(training, options), samples, progress)

    @classmethod
    def train(cls, samples: Samples, options: GfcOptions) -> Self:
        """Fit without cross-validation."""
        scaling, max_steps = Scaling.fit(samples, "range"), _resolve_max_steps(samples, options)
        sources = Sources.fit(samples, scaling, options)
        folds = create_field_folds(samples, scaling, options)
        law = select_law(sources, folds, options)
        field = sources.to_field(law)
        q = select_q(field, samples, sources.row_indices, options)
        mean_steps = estimate_mean_steps(folds, law, q, max_steps)
        if mean_steps > (limit := MAX_MEAN_STEPS if law.p in SECONDS_PER_CELL_BY_P else MAX_STEPS):
            max_steps, mean_steps = limit, estimate_mean_steps(folds, law, q, limit)
        powers = np.ones(samples.space.feature_count + 1)
        if options.calibrate and folds:
            powers = fit_calibration_powers(folds, law, q, max_steps)
        tuned = law._asdict() | {"max_steps": max_steps, "answer": _resolve_answer(options)}
        settings = options.model_copy(update=tuned | ({} if q == GRAVITY else {"q": q}))
        return cls(settings, scaling, sources, field, q, powers, mean_steps)

    @classmethod
    def restore(cls, space: FeatureSpace, parameters: Parameters, arrays: Arrays) -> Self:
        settings = restore_options(cls.options, parameters)
        assert isinstance(settings, GfcOptions)
        q = getattr(settings, "q", GRAVITY)
        if isinstance(q, str):
            raise DamagedModelError(f"Invalid parameter 'q': expected a number, got {q!r}.")
        sources = Sources.restore(space, arrays)
        law = PotentialLaw(*(getattr(settings, name) for name in PotentialLaw._fields))
        shape = (space.feature_count + 1,)
        powers = validate_array(arrays, "powers", np.float64, shape, bounds=(POWER_GRID[0] / 2, 2))
        mean_steps = validate_array(arrays, "mean_steps", np.float64, (1,), bounds=(0, 1_000))[0]
        scaling = Scaling.restore(space, arrays)
        return cls(settings, scaling, sources, sources.to_field(law), q, powers, float(mean_steps))

    @property
    def parameters(self) -> Parameters:
        return self.settings.model_dump()

    @property
    def arrays(self) -> Arrays:
        tuned = {"powers": self.powers, "mean_steps": np.array([self.mean_steps], np.float64)}
        return {**self.scaling.arrays, **self.sources.arrays, **tuned}

    @property
    def source_row_indices(self) -> Indices:
        return self.sources.row_indices

    @cached_property
    def seconds_per_query(self) -> float:
        field, pass_count = self.field, 1 + self.mean_steps + (self.settings.answer == "source")
        scan_seconds = estimate_scan_seconds(field.tiles)
        seconds_per_cell = SECONDS_PER_CELL_BY_P.get(field.p, GENERAL_SECONDS_PER_CELL)
        pass_seconds = 2e-7 + 1e-9 * field.charges.size + 3e-9 * len(field.categorical_mask)
        pass_seconds += max(field.tiles.size * seconds_per_cell, scan_seconds)
        return pass_count * pass_seconds + self.mean_steps * 2 * scan_seconds

    def predict_memberships(self, queries: Doubles) -> Doubles:
        positions = self._compute_positions(queries)
        uncalibrated, _ = walk_queries(self.field, positions, self.q, self.settings.max_steps or 0)
        memberships = apply_powers(uncalibrated, self.powers[np.isfinite(queries).sum(axis=1)])
        if self.settings.answer == "source":
            # In fewer dimensions many sources coincide, so the paper keeps Eq. 5 there.
            complete_mask = np.isfinite(positions).all(axis=1)
            nearest = compute_memberships(self.field, positions[complete_mask], NEAREST_SOURCE_LAW)
            memberships[complete_mask] = nearest[0].round(12)
        return memberships

    def compute_pulls(self, query: Doubles) -> Doubles:
        log_pulls = compute_log_pulls(self.field, self._compute_positions(query))
        pulls: Doubles = np.exp2(log_pulls - np.logaddexp2.reduce(log_pulls))
        return pulls

    def _compute_positions(self, queries: Doubles) -> Singles:
        return self.sources.impute_queries(self.scaling.transform(queries), self.settings)


class Efc(Gfc):
    """Sources of the likely classes attract, and the others repel."""

    options: ClassVar[type[MethodOptions]] = EfcOptions


def _resolve_max_steps(samples: Samples, options: GfcOptions) -> int:
    default = min(max(MAX_CELLS_PER_WALK // samples.values.size, MIN_STEPS), MAX_STEPS)
    return default if options.max_steps is None else options.max_steps


def _resolve_answer(options: GfcOptions) -> str:
    """The paper's uncalibrated potential defaults to the paper's decision rule."""
    is_paper_method = options.falloff == 1 and not options.calibrate and options.max_steps != 0
    return options.answer or ("source" if is_paper_method else "potential")
