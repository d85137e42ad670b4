"""The subgroups of an evaluation's records, by the values of one column."""

from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices
from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.json_model import Label
from gapfield.core.table.column import Column
from gapfield.core.table.encoders.datetimes import has_dates
from gapfield.core.table.names import NameIndex, format_value
from gapfield.core.table.parsing.category_normalization import compute_natural_sort_key
from gapfield.core.table.parsing.missing_markers import MissingMarkers
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.read_report import ReadReport
from gapfield.core.table.schema import Schema, format_label
from gapfield.core.table.target import encode_labels

MAX_SUBGROUPS = 500
NORMAL_QUANTILE = 1.959964


class Subgroups(NamedTuple):
    values: list[Label | None]
    """In ascending order. The last is `None`, for the records without a value."""
    codes: Indices
    """Each record's index into `values`."""


def find_variants(table: RawTable, by: str) -> list[str]:
    """Return the table's columns that `by` names. Records may differ in its case or spaces."""
    index = NameIndex([by])
    variants = [name for name in table.columns if index.find_name(name)]
    if by in variants and not table.typed:
        return [by]
    return variants or [NameIndex(table.columns).require_name(by, "by")]


def encode_subgroups(table: RawTable, by: str, schema: Schema, report: ReadReport) -> Subgroups:
    """Group dates by month, and other cells as the classes of a target are."""
    table = table.rename_columns(dict.fromkeys(find_variants(table, by), by))
    name = NameIndex(schema.names).find_name(by) or by
    column = Column(table, by, MissingMarkers.from_missing_values(name, schema.missing_values))
    with table.locate_errors():
        if has_dates(column):
            values, codes = _encode_months(column, report)
            _check_count(by, len(values))
        else:
            _check_count(by, column.distinct_and_total_counts[0])
            values, codes = encode_labels(column, (), report)
        report.raise_for_bad_cells(table)
    keys = [compute_natural_sort_key(format_label(value)) for value in values]
    order = sorted(range(len(values)), key=keys.__getitem__)
    ranks = np.argsort([*order, len(values)])
    return Subgroups(
        [*(values[index] for index in order), None],
        ranks[np.nan_to_num(codes, nan=len(values)).astype(np.int64)],
    )


def _encode_months(column: Column, report: ReadReport) -> tuple[list[Label], Doubles]:
    days = column.read_dates(per_cell=False).collect_values(report)
    mask, codes = ~np.isnan(days), np.full(len(days), np.nan)
    dates = np.floor(days[mask]).astype(np.int64).astype("datetime64[D]")
    months, codes[mask] = np.unique(dates.astype("datetime64[M]"), return_inverse=True)
    return [str(month) for month in months], codes


def _check_count(by: str, count: int) -> None:
    if count > MAX_SUBGROUPS:
        raise InputError(
            f"Invalid parameter 'by': expected a column with at most {MAX_SUBGROUPS} values or "
            f"months, got {count:,} in {format_value(by)}. Add a column of ranges, and name it in "
            "'by'.",
            code=ErrorCode.INVALID_PARAMETER,
            parameter="by",
        )


def compute_accuracy_interval(
    correct_mask: Bools, weights: Doubles, subjects: Indices
) -> tuple[float, float]:
    """Return Wilson's 95% interval, for as many independent rows as these are worth."""
    weights = weights / weights.sum()
    accuracy = float(np.clip(weights @ correct_mask, 0, 1))
    count = 1 / (weights @ weights)
    subjects = np.unique(subjects, return_inverse=True)[1]
    subject_weights = np.bincount(subjects, weights)
    if len(subject_weights) < len(weights):  # The rows of one subject are not independent.
        residuals = np.bincount(subjects, weights * (correct_mask - accuracy))
        variance = residuals @ residuals
        if variance > 1e-12:
            count = min(count, accuracy * (1 - accuracy) / variance)
        else:
            count = 1 / (subject_weights @ subject_weights)
    ratio = NORMAL_QUANTILE**2 / count
    center = (accuracy + ratio / 2) / (1 + ratio)
    margin = np.sqrt(ratio * accuracy * (1 - accuracy) + ratio**2 / 4) / (1 + ratio)
    return float(np.clip(center - margin, 0, accuracy)), float(
        np.clip(center + margin, accuracy, 1)
    )
