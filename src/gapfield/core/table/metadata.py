"""What is stored for each row besides its features and label: its subject, time and weight."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bools, Doubles
from gapfield.core.errors import BadCell, ErrorCode, InputError
from gapfield.core.table.column import Column
from gapfield.core.table.dataset import REQUIRED_ROLES, Dataset
from gapfield.core.table.encoders.base import Feature, IgnoreReason, has_variation, hash_text
from gapfield.core.table.encoders.datetimes import has_dates
from gapfield.core.table.encoders.identifier import IdentifierFeature
from gapfield.core.table.names import format_value, is_unnamed
from gapfield.core.table.parsing.missing_markers import MissingMarkers
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.read_report import ReadReport, truncate_rows
from gapfield.core.table.roles import ColumnRoles
from gapfield.core.table.schema import Schema

_MIN_ROWS_PER_ID = 1.2
_INFERRED_ROLES = {"group": "id_column", "time": "date_column"}
"""For a role that the request does not name, the role of the column that is inferred instead."""


class MetadataColumn(NamedTuple):
    name: str
    values: Doubles
    """NaN where missing. Ids are hashes that a float64 represents exactly."""
    has_dates: bool = False


Metadata = dict[str, MetadataColumn]
"""By the schema's field that names the column: `group`, `id_column`, `time` and so on."""


def read_metadata(
    roles: ColumnRoles,
    features: Sequence[Feature],
    ignored: Mapping[str, IgnoreReason],
    stored: Schema | None,
    report: ReadReport,
) -> Metadata:
    """Read the columns that the request names, and infer columns for the other roles.

    Rows that are appended to `stored` ones can only have the same columns.
    """
    names = {"group": roles.group, "time": roles.time, "weight": roles.weight}
    if roles.group is None:
        names["id_column"] = (
            stored.id_column if stored else _infer_id_column(roles, features, ignored)
        )
    if roles.time is None and stored:
        names["date_column"] = stored.date_column
    return {
        role: _read_column(role, roles.get_column(name), report)
        for role, name in names.items()
        if name is not None and ignored.get(name) is not IgnoreReason.REQUESTED
    }


def _read_column(role: str, column: Column, report: ReadReport) -> MetadataColumn:
    if role in _INFERRED_ROLES.values():
        report = ReadReport()  # The request did not name the column, so bad cells are no error.
    if role in ("group", "id_column"):
        return MetadataColumn(
            column.name, column.encode_categories(hash_text).collect_values(report)
        )
    are_dates = role == "date_column" or (role == "time" and has_dates(column))
    parsed = column.read_dates(per_cell=False) if are_dates else column.numbers
    return MetadataColumn(column.name, parsed.collect_values(report), are_dates)


def read_query_metadata(role: str, column: Column) -> Doubles:
    """Read the `key` or `time` of records to evaluate. An unreadable cell is NaN."""
    return _read_column("group" if role == "key" else role, column, ReadReport()).values


def _infer_id_column(
    roles: ColumnRoles, features: Sequence[Feature], ignored: Mapping[str, IgnoreReason]
) -> str | None:
    """Prefer a column with the name of an id, and then the one with the most repeated values."""
    id_features = [feature.name for feature in features if isinstance(feature, IdentifierFeature)]
    candidates = []
    for name, reason in {**ignored, **dict.fromkeys(id_features, IgnoreReason.IDENTIFIER)}.items():
        if reason not in (IgnoreReason.IDENTIFIER, IgnoreReason.CODES) or is_unnamed(name):
            continue
        if (column := roles.get_column(name)).rows_per_value >= _MIN_ROWS_PER_ID:
            id_count, cell_count = column.distinct_and_total_counts
            if cell_count >= _MIN_ROWS_PER_ID * id_count and id_count > 1:
                candidates.append((reason is IgnoreReason.IDENTIFIER, cell_count - id_count, name))
    return max(candidates)[-1] if candidates else None


def append_metadata(stored: Dataset, keep_mask: Bools, added: Metadata) -> Metadata:
    """Return the metadata of the stored rows in `keep_mask`, followed by that of the added rows."""
    metadata = {}
    for role, new in added.items():
        old = _get_stored_column(stored, role, new.name)
        if old.has_dates != new.has_dates and not np.isnan(new.values).all():
            expected = "dates" if old.has_dates else "numbers"
            message = (
                f"The stored rows have {expected} in {format_value(old.name)}. Send {expected}."
            )
            raise _build_role_error(role, message)
        kept_values = old.values[keep_mask]
        if role in REQUIRED_ROLES and not _is_valid(role, kept_values).all():
            message = f"Some stored rows have no valid {role} in {format_value(old.name)}."
            raise _build_role_error(role, message)
        metadata[role] = old._replace(values=np.concatenate((kept_values, new.values)))
    return metadata


def _get_stored_column(stored: Dataset, role: str, name: str) -> MetadataColumn:
    """A refit may assign a role to any column that was stored, as metadata or as a feature."""
    schema = stored.schema
    for stored_role, stored_name in schema.metadata_columns.items():
        if stored_name == name and stored_role in (role, _INFERRED_ROLES.get(role)):
            are_dates = schema.time_in_dates and stored_role in ("time", "date_column")
            return MetadataColumn(name, stored.metadata[stored_role], are_dates)
    for feature, values in zip(schema.features, stored.values.T, strict=True):
        if feature.name == name and feature.kind == "text" and role == "group":
            return MetadataColumn(name, values)  # Ids and texts have the same hashes.
        if feature.name == name and (role == "group" or feature.kind in ("numeric", "datetime")):
            cells = [feature.decode(value) for value in values.tolist()]
            column = Column(RawTable({name: cells}, len(cells)), name, MissingMarkers(()))
            return _read_column(role, column, ReadReport())
    raise _build_role_error(
        role,
        f"The stored rows do not have {format_value(name)} in a form that can be their {role}. "
        "Post the whole table.",
    )


def _is_valid(role: str, values: Doubles) -> Bools:
    return values >= (0 if role == "weight" else -math.inf)


def check_required_values(role: str, name: str, values: Doubles, row_mask: Bools) -> None:
    """Raise an error unless each row in `row_mask` has a time, or a non-negative weight."""
    if role not in REQUIRED_ROLES:
        return
    if len(invalid_rows := np.flatnonzero(row_mask & ~_is_valid(role, values))):
        expected = "a number of 0 or more" if role == "weight" else "a value"
        cells = (
            BadCell(row, name, f"the {role} is {'negative' if values[row] < 0 else 'missing'}")
            for row in truncate_rows(invalid_rows)
        )
        message = f"Each row needs {expected} in the {role} column {format_value(name)}."
        raise _build_role_error(role, message, cells)


def validate_query_weights(name: str, weights: Doubles, labelled: Bools) -> Doubles:
    """Return the weights of records to evaluate, with 0 for those without a label."""
    check_required_values("weight", name, weights, labelled)
    if labelled.any():
        _check_total_weight(name, weights[labelled])
    return np.where(labelled, weights, 0.0)


def _check_total_weight(name: str, weights: Doubles) -> None:
    with np.errstate(over="ignore"):
        total = weights.sum()
    if not 0 < total < math.inf:
        raise _build_role_error(
            "weight",
            f"The weights in {format_value(name)} of the labelled rows must add up to a finite "
            f"number above zero, got {total:g}.",
        )


def check_metadata(metadata: Metadata, labels: Doubles) -> None:
    """Raise an error if a named column leaves nothing to learn from, or nothing to hold out."""
    labelled = ~np.isnan(labels)
    for role, (name, values, _) in metadata.items():
        if role == "weight":
            _check_total_weight(name, values[labelled])
            if not has_variation(labels[values > 0]):
                message = f"Only one class has rows with a weight above 0 in {format_value(name)}."
                raise _build_role_error(role, message)
        elif role in ("group", "time") and not has_variation(values[labelled]):
            raise _build_role_error(
                role,
                f"The {role} column {format_value(name)} needs at least two different values among "
                "the labelled rows, so that some rows can be held out.",
            )


def _build_role_error(role: str, message: str, cells: Iterable[BadCell] = ()) -> InputError:
    parameter = None if role in _INFERRED_ROLES.values() else role
    return InputError(message, cells, code=ErrorCode.INVALID_ROLE_COLUMN, parameter=parameter)
