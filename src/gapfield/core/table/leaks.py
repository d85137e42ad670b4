"""Warnings about columns: features that leak the label, and informative ignored columns."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Ints
from gapfield.core.errors import MAX_LISTED
from gapfield.core.kernels.compiler import kernel
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.samples import UNLABELED
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.encoders.base import IgnoreReason, has_variation
from gapfield.core.table.encoders.identifier import IdentifierFeature
from gapfield.core.table.names import INDEX_COLUMN_NAMES, format_value, format_values
from gapfield.core.table.raw_table import RawTable, take_cells, to_list
from gapfield.core.table.roles import ColumnRoles
from gapfield.core.table.schema import Schema
from gapfield.core.validation.significance import compute_chi_squared, compute_critical_value

_SAMPLE_ROWS = 2_000
_MIN_MINORITY_ROWS = 5
_MAX_LEAK_ERROR_RATIO = 0.05
"""A leak makes at most this share of the errors of always predicting the majority class."""
_MIN_PURITY = 0.97
_JOINT_LEAK_SIGNIFICANCE = 1e-3

_EXAMINED_REASONS = {
    IgnoreReason.IDENTIFIER,
    IgnoreReason.CODES,
    IgnoreReason.ROW_NUMBER,
    IgnoreReason.UNNAMED,
}
_MAX_EXAMINED_COLUMNS = 50
_MAX_EXAMINED_WORDS = 100
_MAX_EXAMINED_CHARACTERS = 500
_MIN_ROWS_TO_TEST = 10
_MIN_ASSOCIATION = 0.1
"""The share of a split's variance that the class must explain: Cramér's V, squared."""


def detect_leaks(dataset: Dataset) -> list[Notice]:
    """Warn about the features that almost determine the label, alone or else together."""
    rows = _subsample_rows(dataset.labels != UNLABELED)
    candidates = []
    for feature, values in zip(dataset.schema.features, dataset.values[rows].T, strict=True):
        # A subject often keeps its label, which validation accounts for.
        if not isinstance(feature, IdentifierFeature):
            name = format_value(feature.name)
            candidates.append((feature.name, f"Whether {name} is missing", np.isnan(values) * 1.0))
            candidates.append((feature.name, f"{name} alone", values))
    if notices := _report_leaks(candidates, dataset.labels[rows]):
        return notices
    names = _find_joint_leak(dataset, rows)
    message = (
        f"Together, {format_values(names)} almost determine the label. If they are not known "
        "before the label is, list them in 'ignore'."
    )
    return [Notice(WarningCode.POSSIBLE_LEAK, message, names[0])] if names else []


def detect_input_leaks(
    schema: Schema, inputs: Iterable[tuple[list[int], Doubles]], labels: Ints
) -> list[Notice]:
    """Warn about each of the texts' scores and the dates' intervals that does the same."""
    rows, candidates = _subsample_rows(labels != UNLABELED), []
    for indices, values in inputs:
        names = [schema.features[index].name for index in indices]
        subject = " and ".join(map(format_value, names))
        subject = f"The time between {subject}" if len(names) > 1 else f"{subject} alone"
        candidates.append((names[0], subject, values[rows]))
    return _report_leaks(candidates, labels[rows])


def _report_leaks(candidates: list[tuple[str, str, Doubles]], labels: Ints) -> list[Notice]:
    """Each candidate has a feature's name, the subject of the message, and values."""
    minority_count = len(labels) - np.bincount(labels).max()
    notices: dict[str, Notice] = {}
    for name, subject, values in candidates if minority_count >= _MIN_MINORITY_ROWS else ():
        values = np.where(np.isnan(values), np.inf, values)
        if name in notices or not has_variation(values):
            continue
        if estimate_errors(values, labels) <= _MAX_LEAK_ERROR_RATIO * minority_count:
            message = (
                f"{subject} almost determines the label. If it is not known before the label "
                "is, list it in 'ignore'."
            )
            notices[name] = Notice(WarningCode.POSSIBLE_LEAK, message, name)
    return [*notices.values()][:MAX_LISTED]


def _find_joint_leak(dataset: Dataset, rows: Indices) -> list[str]:
    """Return the columns that each mark rows of one class, if together they leave one class.

    One-hot copies of the label do that, as do fields that are only filled in for one outcome.
    """
    labels, features = dataset.labels[rows], dataset.schema.features
    minority_count = len(labels) - np.bincount(labels).max()
    if minority_count < _MIN_MINORITY_ROWS:
        return []
    log_shares = np.log(np.maximum(np.bincount(labels), 1) / len(labels))
    max_log_probability = np.log(_JOINT_LEAK_SIGNIFICANCE / len(features))
    predicted = np.full(len(labels), UNLABELED)
    names: dict[str, None] = {}
    for index in dataset.schema.posted_order:
        feature, values = features[index], dataset.values[rows, index]
        if isinstance(feature, IdentifierFeature):
            continue
        missing_mask, low = np.isnan(values), np.fmin.reduce(values)
        for mask in (values > low, values == low, missing_mask, ~missing_mask):
            counts = np.bincount(labels[mask], minlength=1)
            label = counts.argmax()
            is_pure = counts[label] >= _MIN_PURITY * counts.sum()
            if is_pure and counts[label] * log_shares[label] < max_log_probability:
                predicted[mask] = label
                names[feature.column_name] = None
    other_counts = np.bincount(labels[predicted == UNLABELED], minlength=1)
    correct_count = np.count_nonzero(predicted == labels) + other_counts.max()
    is_leak = len(labels) - correct_count <= _MAX_LEAK_ERROR_RATIO * minority_count
    return list(names) if is_leak and len(names) > 1 else []


def _subsample_rows(row_mask: Bools) -> Indices:
    rows = np.flatnonzero(row_mask)
    return rows[:: len(rows) // _SAMPLE_ROWS + 1]


def estimate_errors(values: Doubles, labels: Ints) -> float:
    """Estimate how many rows a rule on this one column would misclassify.

    The rule predicts the majority class of each value. It is charged for the rows of other
    classes, and for each change of class along the values beyond those that any rule needs.
    """
    order = np.argsort(values)
    return _estimate_sorted_errors(values.take(order), labels.take(order))


@kernel
def _estimate_sorted_errors(values: Doubles, labels: Ints) -> float:
    """Between equally frequent classes, the rule predicts the last."""
    counts = np.zeros(labels.max() + 1, np.int64)
    start, correct_count, change_count, previous_class = 0, 0, 0, -1
    for end in range(1, len(values) + 1):
        counts[labels[end - 1]] += 1
        if end == len(values) or values[end] != values[start]:
            majority_count, majority_class = 0, 0
            for label in labels[start:end]:
                if (counts[label], label) > (majority_count, majority_class):
                    majority_count, majority_class = counts[label], label
                counts[label] = 0
            # A change of class is free where several rows support it.
            change_count += start > 0 and majority_class != previous_class and majority_count < 4
            correct_count += majority_count
            start, previous_class = end, majority_class
    return len(values) - correct_count + max(0, change_count - (len(counts) - 1)) / 2


def detect_informative_columns(
    roles: ColumnRoles, ignored: Mapping[str, IgnoreReason], labels: Doubles
) -> Iterator[Notice]:
    """Warn about each column that inference ignored, although it is associated with the label."""
    rows = _subsample_rows(~np.isnan(labels))
    classes = labels[rows].astype(np.int64)
    frequent_mask = np.bincount(classes)[classes] >= _MIN_ROWS_TO_TEST
    rows, classes = rows[frequent_mask], np.unique(classes[frequent_mask], return_inverse=True)[1]
    names = (
        n
        for n, reason in ignored.items()
        if reason in _EXAMINED_REASONS and n not in INDEX_COLUMN_NAMES
    )
    for name in islice(names, _MAX_EXAMINED_COLUMNS if classes.any() else 0):
        splits = _generate_splits(roles.table, name, rows)
        if any(_is_associated(split, classes) for split in splits):
            message = (
                f"{format_value(name)} is ignored ({ignored[name].value}), but is associated with "
                "the "
                "label. If it is known before the label is, put its informative part in a column "
                "of its own, or list it in 'text' or in 'numeric'."
            )
            yield Notice(WarningCode.INFORMATIVE_COLUMN, message, name)


def _generate_splits(table: RawTable, name: str, rows: Indices) -> Iterator[Bools]:
    """Split the rows by each frequent word of a column, and by the quartiles of its numbers."""
    table = RawTable({name: take_cells(table.get_cells(name), rows)}, len(rows), table.typed)
    cells = to_list(table.get_cells(name))
    texts = ["" if cell is None else str(cell)[:_MAX_EXAMINED_CHARACTERS].lower() for cell in cells]
    numerals = [re.findall(r"(?:(?<!\w)-)?\d{1,20}(?:\.\d+)?", text) or ["nan"] for text in texts]
    columns = [np.array([float(parts[index]) for parts in numerals]) for index in (0, -1)]
    if (np.diff(columns[0]) >= 0).all():
        return  # Row numbers only show that the file is sorted by class.
    for values in columns:
        observed = values[~np.isnan(values)]
        for threshold in np.quantile(observed, [0.25, 0.5, 0.75]) if len(observed) else ():
            yield values > threshold
    word_sets = [set(re.findall(r"[^\W\d_]+", text)) for text in texts]
    word_counts = Counter(chain.from_iterable(map(sorted, word_sets)))
    for word, _ in word_counts.most_common(_MAX_EXAMINED_WORDS):
        yield np.array([word in words for words in word_sets])


def _is_associated(split: Bools, classes: Indices) -> bool:
    if min(np.count_nonzero(split), np.count_nonzero(~split)) < _MIN_ROWS_TO_TEST:
        return False
    statistic, degrees_of_freedom = compute_chi_squared(split, classes)
    # About p < 1e-6, since many splits are tested.
    is_significant = statistic > compute_critical_value(degrees_of_freedom, 6, offset=15)
    return is_significant and statistic - degrees_of_freedom > _MIN_ASSOCIATION * len(split)
