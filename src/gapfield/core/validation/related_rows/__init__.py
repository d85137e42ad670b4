"""Detection of dependent rows: duplicates, repeated subjects and temporal shift.

Random folds put such rows on both sides of a split, so validation rewards memorization. That
biases both the model and its card.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gapfield.core.arrays import Doubles, Indices
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.table.counts import expand_counts
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.encoders.base import split_name
from gapfield.core.table.encoders.identifier import IdentifierFeature
from gapfield.core.table.names import format_value, format_values
from gapfield.core.table.schema import Schema
from gapfield.core.validation.cross_validation import HeldOutPredictions
from gapfield.core.validation.metrics import ValidationSplit
from gapfield.core.validation.related_rows.duplicates import merge_duplicates
from gapfield.core.validation.related_rows.statistics import (
    RankedColumns,
    compute_repeated_fraction,
    compute_residuals,
    encode_labels,
    factorize_ids,
    select_high_cardinality_features,
)
from gapfield.core.validation.related_rows.subjects import Subjects, find_subjects

MIN_REPEATED_IDS = 12
"""An undeclared column with fewer repeated ids is a category, such as a region or a status."""
MIN_REPEATED_FRACTION = 0.05
MIN_WEIGHT = 1e-12

MIN_SHIFT_ROWS, MAX_SHIFT_ROWS = 100, 6_000
LATE_FRACTION = 0.3
MAX_UNDATED_SHARE = 0.5
BIRTH_DATE_NAME = re.compile(r"birth|\b(dob|born)\b")
MIN_SHIFT_LOSS = 0.012
"""As a fraction of the label's variance."""
MIN_SHIFT_Z_SCORE = 3.0


@dataclass(frozen=True)
class PreparedSamples:
    samples: Samples
    split: ValidationSplit
    notices: tuple[Notice, ...]
    scoring_weights: Doubles
    """The caller's row weights, without the class weights that replace duplicates."""
    dataset: Dataset
    """The table, or the rows that it counts."""

    def apply_scoring_weights(self, held_out: HeldOutPredictions) -> HeldOutPredictions:
        """Score a duplicated row once, because new rows are not oversampled."""
        return replace(held_out, weights=self.scoring_weights[held_out.row_indices])


def prepare_samples(table: Dataset) -> PreparedSamples:
    """Apply `group`, `time` and `weight`, merge duplicates, and detect undeclared subjects."""
    dataset = expand_counts(table)
    schema, samples = dataset.schema, _apply_roles(dataset)
    row_indices = np.arange(len(samples))
    if samples.weights is not None and not samples.weights.all():
        row_indices = np.flatnonzero(samples.weights)
        samples = samples.take(row_indices)

    notices, split = [], ValidationSplit(by="rows")
    detects = schema.split == "auto"
    merges = detects and dataset is table
    kept_indices, duplicate_weights = merge_duplicates(samples) if merges else (row_indices, None)
    if duplicate_count := len(samples) - len(kept_indices):
        samples, row_indices = samples.take(kept_indices), row_indices[kept_indices]
        split = ValidationSplit(by="similar_rows")
        notices.append(_build_duplicates_notice(duplicate_count, duplicate_weights is not None))
    scoring_weights = np.maximum(samples.row_weights / samples.row_weights.max(), MIN_WEIGHT)
    weights = scoring_weights if duplicate_weights is None else scoring_weights * duplicate_weights
    samples = replace(samples, weights=weights / weights.mean() if np.ptp(weights) else None)

    names = [feature.name for feature in schema.features]
    id_columns = _find_id_columns(dataset, row_indices) if detects else []
    comparable = _encode_texts_as_categories(samples, schema)
    if schema.group and samples.groups is not None:
        subjects: Subjects | None = Subjects(factorize_ids(samples.groups), (schema.group,))
    else:
        subjects = find_subjects(comparable, names, id_columns) if detects else None
        if subjects and not any(subjects is id_column for id_column in id_columns):
            notices.append(_build_subjects_notice(subjects.key))
    if subjects:
        feature_index = _find_id_feature(samples, names, [subjects, *id_columns])
        samples = replace(samples, groups=subjects.groups, id_feature_index=feature_index)
        split = ValidationSplit(by="similar_rows")
        if len(subjects.key) == 1:
            split = ValidationSplit(by="group", column=subjects.key[0])

    if schema.time:
        split = ValidationSplit(by="time", column=schema.time)
    elif detects and (dated := _find_row_dates(dataset)):
        column, times = dated[0], dated[1][row_indices]
        if _has_temporal_shift(replace(comparable, groups=samples.groups), times):
            samples, split = (
                replace(samples, times=times),
                ValidationSplit(by="time", column=column),
            )
            notices.append(_build_shift_notice(column))
    return PreparedSamples(samples, split, tuple(notices), scoring_weights, dataset)


def _apply_roles(dataset: Dataset) -> Samples:
    schema, ids = dataset.schema, dataset.ids
    return replace(
        dataset.to_samples(),
        weights=dataset.weights,
        groups=factorize_ids(ids, ids == 0) if schema.group and ids is not None else None,
        times=dataset.times if schema.time else None,
    )


def _encode_texts_as_categories(samples: Samples, schema: Schema) -> Samples:
    """Return the samples that detection compares: equal texts are equal, and dates are hidden."""
    if not schema.find_features("text", "datetime"):
        return samples
    values, category_counts = samples.values.copy(), samples.space.category_counts.copy()
    values[:, schema.find_features("datetime")] = np.nan
    for index in schema.find_features("text"):
        hashes, codes = np.unique(values[:, index], return_inverse=True)
        values[:, index], category_counts[index] = codes + 0 * values[:, index], len(hashes)
    return replace(
        samples, values=values, space=replace(samples.space, category_counts=category_counts)
    )


def _find_row_dates(dataset: Dataset) -> tuple[str, Doubles] | None:
    """Return the name and values of the column that most likely says when a row arose."""
    schema = dataset.schema
    if schema.date_column and dataset.times is not None:
        return schema.date_column, dataset.times
    candidates = [
        (feature.missing_share, np.nanmedian(dataset.values[:, index]), index)
        for index, feature in enumerate(schema.features)
        if feature.kind == "datetime"
        and feature.missing_share <= MAX_UNDATED_SHARE
        and not BIRTH_DATE_NAME.search(split_name(feature.name))
    ]
    if not candidates:
        return None
    index = min(candidates)[-1]
    return schema.features[index].name, dataset.values[:, index]


def _find_id_columns(dataset: Dataset, row_indices: Indices) -> list[Subjects]:
    """Return the identifier columns with repeated values that are not declared as `group`."""
    schema, groups_by_name = dataset.schema, {}
    if schema.id_column and dataset.ids is not None:
        ids = dataset.ids[row_indices]
        groups_by_name[schema.id_column] = factorize_ids(ids, ids == 0)
    for feature, values in zip(schema.features, dataset.values.T, strict=True):
        if isinstance(feature, IdentifierFeature) and feature.name not in (
            schema.id_column,
            schema.group,
        ):
            codes = np.nan_to_num(values[row_indices], nan=-1).astype(np.int32)
            groups_by_name[feature.name] = factorize_ids(codes, codes < 0)
    return [
        Subjects(groups, (name,))
        for name, groups in groups_by_name.items()
        if np.count_nonzero(np.bincount(groups) > 1) >= MIN_REPEATED_IDS
        and compute_repeated_fraction(groups) >= MIN_REPEATED_FRACTION
    ]


def _find_id_feature(
    samples: Samples, names: Sequence[str], candidates: Sequence[Subjects]
) -> int | None:
    """Return the first categorical key. A numeric key is also a measurement, so it is kept."""
    keys = [candidate.key[0] for candidate in candidates if len(candidate.key) == 1]
    indices = [names.index(key) for key in keys if key in names]
    return next((index for index in indices if samples.space.categorical_mask[index]), None)


def _has_temporal_shift(samples: Samples, times: Doubles) -> bool:
    """Compare two ridge fits on the latest rows: one to earlier rows, one to random rows."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.flatnonzero(samples.labeled_mask & ~np.isnan(times)))[
        :MAX_SHIFT_ROWS
    ]
    if len(indices) < MIN_SHIFT_ROWS:
        return False
    late_mask = times[indices] >= np.quantile(times[indices], 1 - LATE_FRACTION)
    early_indices = np.flatnonzero(~late_mask)
    if len(early_indices) < MIN_SHIFT_ROWS // 2:
        return False
    sample = samples.take(indices)
    columns = _rank_with_times(sample, times[indices])
    # A model of the earlier rows clips later times, as the trend of a datetime feature does.
    early_columns = _rank_with_times(
        sample, np.minimum(times[indices], times[indices][early_indices].max())
    )
    targets = encode_labels(sample.labels)
    excess_losses = (compute_residuals(early_columns, targets, early_indices) ** 2).sum(axis=1)
    folds = (np.arange(len(sample)) if sample.groups is None else sample.groups) % 4
    for fold in np.unique(folds):
        train_indices = np.flatnonzero(folds != fold)[: len(early_indices)]
        if not len(train_indices):
            return False
        losses = (compute_residuals(columns, targets, train_indices) ** 2).sum(axis=1)
        excess_losses -= np.where(folds == fold, losses, 0)
    late_losses = excess_losses[late_mask]
    standard_error = late_losses.std() / np.sqrt(len(late_losses))
    return bool(late_losses.mean() > max(MIN_SHIFT_LOSS, MIN_SHIFT_Z_SCORE * standard_error))


def _rank_with_times(samples: Samples, times: Doubles) -> RankedColumns:
    indices = select_high_cardinality_features(samples)
    values = np.column_stack([samples.values[:, indices], times])
    space = FeatureSpace(
        np.append(samples.space.category_counts[indices], 0), samples.space.class_count
    )
    return RankedColumns.from_samples(
        replace(samples, values=values, space=space), np.arange(len(values.T))
    )


def _build_duplicates_notice(duplicate_count: int, is_weighted: bool) -> Notice:
    message = f"{duplicate_count:,} rows are duplicates; each original was fitted and scored once."
    if is_weighted:
        message += " Classes with more duplicates have proportionally more weight."
    return Notice(WarningCode.COPIED_ROWS, message)


def _build_subjects_notice(key: tuple[str, ...]) -> Notice:
    rows = f"Rows with equal values in {format_values(key)}" if key else "Nearly equal rows"
    message = (
        f"{rows} appear to belong to one subject, so validation kept them in one fold, and its "
        "scores apply to new subjects. If a column identifies the subjects, pass it as 'group'."
    )
    return Notice(WarningCode.RELATED_ROWS, message, key[0] if len(key) == 1 else None)


def _build_shift_notice(column: str) -> Notice:
    message = (
        f"The latest rows by {format_value(column)} are significantly harder to predict from "
        "earlier rows than from random rows, so validation tested on the latest rows. To "
        "hold rows out at random instead, set 'split' to 'rows'."
    )
    return Notice(WarningCode.CHANGES_OVER_TIME, message, column)
