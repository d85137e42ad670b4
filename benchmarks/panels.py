"""Synthetic panel data: tables with several rows per subject."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Panel:
    """A population of subjects. Different seeds sample different subjects."""

    mean_visit_count: float = 5
    """The mean number of rows of a subject."""
    varying_count: int = 10
    """The number of features that vary around a per-subject mean."""
    within_subject_std: float = 0.3
    """Their within-subject standard deviation, relative to that between subjects."""
    constants: Sequence[int] = ()
    """Per-subject constants: 0 for a float, n for n integers, -n for n categories."""
    noise_count: int = 0
    """The number of features that are sampled independently for each row."""
    signal: float = 1.0
    """The scale of the logits. At 0 the label is independent of the features."""
    label_varies: bool = False
    class_count: int = 2
    missing_share: float = 0.0

    def generate_table(self, subject_count: int, seed: int) -> pa.Table:
        """Return shuffled rows, with the columns `subject_id` and `class` after the features."""
        rng, population_rng = np.random.default_rng([seed, 1]), np.random.default_rng(0)
        visit_counts = 1 + rng.poisson(
            (self.mean_visit_count - 1) * rng.gamma(3, 1 / 3, subject_count)
        )
        subject_indices = rng.permutation(np.repeat(np.arange(subject_count), visit_counts))
        latent_count, row_count = self.varying_count + len(self.constants), len(subject_indices)
        mixing = np.eye(latent_count) + 0.15 * population_rng.normal(
            size=(latent_count, latent_count)
        )
        latents = rng.normal(size=(subject_count, latent_count)) @ (
            mixing / np.linalg.norm(mixing, axis=0)
        )

        deviations = self.within_subject_std * rng.normal(size=(row_count, self.varying_count))
        columns = list((latents[subject_indices, : self.varying_count] + deviations).round(2).T)
        for cardinality, latent in zip(
            self.constants, latents[:, self.varying_count :].T, strict=True
        ):
            columns.append(_discretize_constant(cardinality, latent)[subject_indices])
        columns += list(rng.normal(size=(self.noise_count, row_count)).round(2))
        features = {
            f"x{index}": pa.array(column, mask=rng.random(row_count) < self.missing_share)
            for index, column in enumerate(columns)
        }

        coefficients = population_rng.normal(size=(latent_count, self.class_count))
        coefficients -= coefficients.mean(axis=1, keepdims=True)
        logits = latents @ (coefficients / np.linalg.norm(coefficients, axis=0))
        logits[:, 0] += 0.6 * latents[:, 0] * latents[:, -1]
        logits = (self.signal * logits + rng.gumbel(size=logits.shape))[subject_indices]
        if self.label_varies:
            logits += rng.gumbel(size=logits.shape) * 0.7
        ids = np.char.add(f"P{seed}-", subject_indices.astype(str))
        labels = np.char.add("c", logits.argmax(axis=1).astype(str))
        return pa.table(features | {"subject_id": ids, "class": labels})


@dataclass(frozen=True)
class WagePanel:
    """Workers in consecutive years. Experience counts up, and the coarse columns rarely change."""

    mean_visit_count: int = 7
    """The number of years of each subject."""
    has_year: bool = False
    change_scale: float = 1.0
    """Multiplies the yearly probability that a flag is drawn again."""
    missing_share: float = 0.0

    def generate_table(self, subject_count: int, seed: int) -> pa.Table:
        """Return shuffled rows, with the columns `subject_id` and `class` after the features."""
        rng, shape = np.random.default_rng([seed, 2]), (subject_count, self.mean_visit_count)
        years = np.arange(shape[1]) + rng.integers(8 - min(shape[1], 7), size=(subject_count, 1))

        def draw_normal() -> np.ndarray:
            return np.broadcast_to(rng.normal(size=(subject_count, 1)), shape)

        def draw_flag(logits: np.ndarray | float, change_rate: float) -> np.ndarray:
            noise = rng.logistic(size=shape)
            for year in range(1, shape[1]):
                kept_mask = rng.random(subject_count) >= self.change_scale * change_rate
                noise[kept_mask, year] = noise[kept_mask, year - 1]
            return logits + noise > 0

        ability = draw_normal()
        schooling = np.where(abs(ability) < 0.5, 12, (12.5 + 3 * ability).round().clip(4, 17))
        experience = np.ceil(rng.beta(1.2, 2, (subject_count, 1)) * 44) + years
        female, manual = draw_flag(-2.1, 0), draw_flag(-2 * ability, 0.15)
        south, factory = draw_flag(-0.9, 0.02), draw_flag(manual - 0.9, 0.08)
        log_wage = 6.1 + 0.06 * (schooling - 12) + 0.1 * np.log(experience) - 0.4 * female
        log_wage += 0.09 * years + 0.28 * draw_normal() + 0.13 * rng.normal(size=shape)
        columns = {
            "experience": experience,
            "weeks": 52 - rng.poisson(np.exp(1.3 + 0.5 * draw_normal())).clip(max=47),
            "manual": manual,
            "factory": factory,
            "south": south,
            "city": draw_flag(0.6, 0.05),
            "married": draw_flag(2.3 - 6 * female, 0.1),
            "female": female,
            "schooling": schooling,
            "minority": draw_flag(-2.6, 0),
            "log_wage": log_wage.round(5),
        } | ({"year": 1976 + years} if self.has_year else {})
        labels = draw_flag(-1.2 * ability + manual + factory - 1.5 * south - female - 1, 0.05)
        order = rng.permutation(labels.size)
        features = {
            name: pa.array(column.ravel()[order], mask=rng.random(len(order)) < self.missing_share)
            for name, column in columns.items()
        }
        ids = np.char.add(f"P{seed}-", (order // shape[1]).astype(str))
        classes = np.where(labels.ravel()[order], "c1", "c0")
        return pa.table(features | {"subject_id": ids, "class": classes})


def _discretize_constant(cardinality: int, latent: np.ndarray) -> np.ndarray:
    if cardinality == 0:
        return latent.round(4)
    if cardinality > 0:
        return np.clip(np.round((latent / 5 + 0.5) * cardinality), 0, cardinality - 1)
    return np.char.add(
        "k", (np.argsort(np.argsort(latent)) * -cardinality // len(latent)).astype(str)
    )


def repeat_rows(table: pa.Table, mean_count: float, seed: int) -> pa.Table:
    """Repeat each row a random number of times, as a one-to-many join does."""
    repeat_counts = 1 + np.random.default_rng(seed).poisson(mean_count - 1, len(table))
    return table.take(np.repeat(np.arange(len(table)), repeat_counts))
