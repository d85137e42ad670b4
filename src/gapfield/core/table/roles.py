"""The role of each column, from the request and from the schema of a previous fit."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import get_args

import numpy as np

from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.options import SplitRule, TableRules
from gapfield.core.table.column import Column
from gapfield.core.table.encoders.base import IgnoreReason, Kind
from gapfield.core.table.names import (
    NameIndex,
    format_value,
    format_values,
    is_unnamed,
    normalize_text,
)
from gapfield.core.table.parsing.missing_markers import MissingMarkers, MissingValues
from gapfield.core.table.parsing.numerals import parse_number, split_numeral
from gapfield.core.table.raw_table import DecimalMark, RawTable, to_list
from gapfield.core.table.read_report import ReadReport
from gapfield.core.table.schema import Schema

_KINDS: tuple[Kind, ...] = get_args(Kind)
_METADATA_ROLES = ("group", "time", "weight")
_SINGLE_COLUMN_ROLES = ("target", "key", *_METADATA_ROLES)
# A column may have both roles of such a pair. Declaring its kind makes it a feature as well.
_COMPATIBLE_ROLES = {
    ("categorical", "target"),
    *product(["ignore"], ["key", *_METADATA_ROLES]),
    *product(_KINDS, _METADATA_ROLES),
    *product(["key"], ["group", "time"]),
}


@dataclass(frozen=True)
class ColumnRoles:
    table: RawTable
    """With normalized column names."""
    declared: Mapping[str, Kind]
    ignored: Mapping[str, IgnoreReason]
    """The columns that are not features, whatever their values."""
    missing_values: MissingValues
    default_missing_values: bool | None
    """As in `Schema`."""
    requested_markers: MissingValues
    """`missing_values`, if the request gave them."""
    target: str | None = None
    key: str | None = None
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    split: SplitRule = "auto"

    def get_column(self, name: str, known_categories: Sequence[str] = ()) -> Column:
        markers = MissingMarkers.from_missing_values(
            name, self.missing_values, self.default_missing_values
        )
        return Column(self.table, name, markers, known_categories)

    def detect_unmatched_markers(self, report: ReadReport) -> Iterator[Notice]:
        """Warn about the request's markers that no cell in `report` matched."""
        markers, matched = self.requested_markers, report.markers_by_field
        by_column = markers.items() if isinstance(markers, dict) else [(None, markers or ())]
        for name, texts in by_column if len(self.table) else ():
            cells = report.marker_counts if name is None else matched.get(name, ())
            if unmatched := [text for text in texts if text and not _matches_any(text, cells)]:
                location = "" if name is None else f" of {format_value(name)}"
                message = (
                    f"No cell{location} matches {format_values(unmatched)} in 'missing_values'."
                )
                if name is None and any("=" in text or ":" in text for text in unmatched):
                    message += ' Markers for one column are written {"COLUMN": ["MARKER"]}.'
                yield Notice(WarningCode.UNMATCHED_MARKER, message, name)


def _matches_any(marker: str, cells: Collection[str]) -> bool:
    """`cells` counted as missing, so a number among them, such as `-999,0 kg`, was a marker."""
    markers = MissingMarkers([marker])
    numerals = filter(None, map(split_numeral, cells))
    numbers = (
        parse_number("-" * affixes.is_negative + digits, mark)
        for digits, affixes in numerals
        for mark in get_args(DecimalMark)
    )
    return any(map(markers.is_declared, [*cells, *numbers]))


def assign_roles(table: RawTable, rules: TableRules, previous: Schema | None) -> ColumnRoles:
    previous_names = previous.names if previous else []
    table = _normalize_names(_add_index_columns(table, rules, previous), NameIndex(previous_names))
    names = NameIndex([*table.columns, *previous_names])
    column_by_role = {}
    for role in _SINGLE_COLUMN_ROLES:
        requested = getattr(rules, role)
        if (name := getattr(previous, role, None) if requested is None else requested) is not None:
            column_by_role[role] = names.require_name(name, role)
    columns_by_role = {
        role: [names.require_name(name, role) for name in getattr(rules, role)]
        for role in (*_KINDS, "ignore")
    }
    _check_conflicts(columns_by_role | {role: [name] for role, name in column_by_role.items()})
    declared = {name: kind for kind in _KINDS for name in columns_by_role[kind]}
    ignored = _inherit_ignored(previous) | dict.fromkeys(
        columns_by_role["ignore"], IgnoreReason.REQUESTED
    )
    feature_names = {*declared, *(item.name for item in (previous.features if previous else ()))}
    for role, name in column_by_role.items():
        if role == "key" or (role != "target" and name not in feature_names):
            ignored[name] = IgnoreReason(role)
    missing_values = _resolve_missing_values(rules, names, previous)
    split = rules.split or (previous.split if previous else "auto")
    if split == "rows" and (conflicts := sorted(column_by_role.keys() & {"group", "time"})):
        raise InputError(
            f"'split' is 'rows', which cannot be combined with '{conflicts[0]}'.",
            code=ErrorCode.CONFLICTING_ROLES,
            parameter="split",
        )
    use_defaults = _resolve_default_markers(rules, previous)
    requested_markers = None if rules.missing_values is None else missing_values
    roles = ColumnRoles(
        table,
        declared,
        ignored,
        missing_values,
        use_defaults,
        requested_markers,
        split=split,
        **column_by_role,
    )
    if previous:
        _check_compatibility(roles, previous)
    return roles


def _add_index_columns(table: RawTable, rules: TableRules, previous: Schema | None) -> RawTable:
    """A named index is a column like any other. An unnamed one must be asked for."""
    names = previous.names if previous else [n for n in table.index_columns if not is_unnamed(n)]
    names += [name for role in _SINGLE_COLUMN_ROLES if (name := getattr(rules, role)) is not None]
    names += [name for role in (*_KINDS, "ignore") for name in getattr(rules, role)]
    return table.add_index_columns(names)


def _inherit_ignored(previous: Schema | None) -> dict[str, IgnoreReason]:
    """Ignored columns stay ignored, including one whose metadata role passes to another column."""
    reasons = {
        reason.value: reason for reason in IgnoreReason if reason.value not in _METADATA_ROLES
    }
    columns = previous.ignored if previous else ()
    return {column.name: reasons.get(column.reason, IgnoreReason.REQUESTED) for column in columns}


def _normalize_names(table: RawTable, known: NameIndex) -> RawTable:
    """If some records have `Age` and all the others `age`, the two become one column."""
    new_names = {name: known.find_name(name) or normalize_text(name) for name in table.columns}
    for variants in NameIndex(table.columns).find_collisions() if table.typed else ():
        presence = {
            name: [cell is not None for cell in to_list(table.columns[name])] for name in variants
        }
        are_disjoint = np.sum(list(presence.values()), axis=0).max(initial=0) == 1
        if are_disjoint and not known.find_name(variants[0]):
            _, most_frequent = max((sum(presence[name]), normalize_text(name)) for name in variants)
            new_names |= dict.fromkeys(variants, most_frequent)
    return table.rename_columns(new_names)


def _resolve_missing_values(
    rules: TableRules, names: NameIndex, previous: Schema | None
) -> MissingValues:
    markers = rules.missing_values
    if markers is None:
        return previous.missing_values if previous else None
    if isinstance(markers, Mapping):
        return {
            names.require_name(name, "missing_values"): tuple(sorted(texts))
            for name, texts in markers.items()
        }
    return tuple(sorted(markers))


def _resolve_default_markers(rules: TableRules, previous: Schema | None) -> bool | None:
    use_defaults = rules.default_missing_values
    if use_defaults is None and previous:
        use_defaults = previous.default_missing_values
    if use_defaults is None:
        return None if rules.missing_values is None else True
    has_markers = rules.missing_values is not None or (
        previous and previous.missing_values is not None
    )
    return None if use_defaults and not has_markers else use_defaults


def _check_conflicts(columns_by_role: dict[str, list[str]]) -> None:
    for first_role, second_role in combinations(columns_by_role, 2):
        shared = sorted(set(columns_by_role[first_role]) & set(columns_by_role[second_role]))
        if shared and (first_role, second_role) not in _COMPATIBLE_ROLES:
            raise InputError(
                f"{format_values(shared)} cannot have both the roles {first_role} and "
                f"{second_role}.",
                code=ErrorCode.CONFLICTING_ROLES,
                parameter=second_role,
            )


def _check_compatibility(roles: ColumnRoles, previous: Schema) -> None:
    """Reject any change to the columns that callers of the previous model rely on."""
    kinds = {feature.name: feature.kind for feature in previous.features}
    used_names = {*kinds, *(feature.column_name for feature in previous.features), previous.target}
    changed = [
        name
        for name, kind in roles.declared.items()
        if kinds.get(name) != kind and name != previous.target
    ]
    changed += [name for name in roles.ignored if name in used_names]
    changed += [str(roles.target)] if roles.target != previous.target else []
    if changed:
        raise InputError(
            f"The request gives {format_values(changed)} another role than the earlier table did. "
            "To change that, post the whole table without 'like' or 'dataset_version'.",
            code=ErrorCode.SCHEMA_MISMATCH,
        )
    for name in roles.table.columns:
        if not (name in used_names or name in roles.ignored or is_unnamed(name)):
            raise InputError(
                f"The earlier table has no column {format_value(name)}; the closest is "
                f"{format_value(NameIndex(previous.names).find_closest_name(name))}. "
                "Rename it, or list it in 'ignore'.",
                code=ErrorCode.SCHEMA_MISMATCH,
                parameter="ignore",
            )
