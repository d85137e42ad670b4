"""From the arguments of `fit` to a training table and its rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.estimator.frames import Frame, list_role_vectors, read_vector
from gapfield.core.estimator.labels import LiteralLabels
from gapfield.core.model.card import ModelCard
from gapfield.core.model.fitting import FitJob
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.options import Syntax, TableRules, get_options
from gapfield.core.table.column import Column
from gapfield.core.table.encoders import infer_kind
from gapfield.core.table.encoders.base import IgnoreReason
from gapfield.core.table.names import NameIndex, format_value
from gapfield.core.table.parsing.missing_markers import MissingMarkers, is_empty
from gapfield.core.table.raw_table import Cells, RawTable, to_list

_INFERRED_REASONS = {
    reason.value
    for reason in (
        IgnoreReason.IDENTIFIER,
        IgnoreReason.ROW_NUMBER,
        IgnoreReason.TEXT,
        IgnoreReason.CODES,
        IgnoreReason.DATE,
    )
}
"""The reasons to ignore a column that may nonetheless be informative."""


@dataclass(frozen=True)
class TrainingTable:
    table: RawTable
    rules: TableRules
    label_cells: Cells
    literal_labels: LiteralLabels | None
    """`None` if `y` names a column."""

    @classmethod
    def from_arguments(
        cls, frame: Frame, y: Any, weights: Any, groups: Any, rules: TableRules
    ) -> Self:
        frame, rules = _add_role_columns(frame, y, weights, groups, rules)
        table, target, labels = frame.to_table(), str(rules.target), None
        if frame.is_numbered:
            rules = _declare_all_columns(table, rules)
        if not isinstance(y, str):
            labels = LiteralLabels.from_cells(table.get_cells(target))
            table = labels.replace_target(table, target)
            if not labels.may_be_continuous:
                rules = replace(rules, categorical=[*rules.categorical, target])
        return cls(table, rules, frame.columns[target], labels)

    def prepare_job(
        self, prepare: Callable[[RawTable, TableRules], FitJob]
    ) -> tuple[FitJob, list[Notice]]:
        """Unlike the service, accept one subject: `LeaveOneGroupOut` leaves one of two."""
        try:
            return prepare(self.table, self.rules), []
        except InputError as error:
            if (error.code, error.parameter) != (ErrorCode.INVALID_ROLE_COLUMN, "group"):
                raise
        names = NameIndex(self.table.columns)
        group = names.require_name(str(self.rules.group), "group")
        column_lists: dict[str, Any] = {
            option.name: [
                name for name in getattr(self.rules, option.name) if names.find_name(name) != group
            ]
            for option in get_options(TableRules)
            if option.syntax is Syntax.COLUMN_LIST
        }
        column_lists["ignore"].append(group)
        message = (
            f"The labeled rows have fewer than 2 subjects in {format_value(group)}, so validation "
            "holds out rows, and the card does not describe new subjects."
        )
        job = prepare(self.table, replace(self.rules, group=None, **column_lists))
        return job, [Notice(WarningCode.SINGLE_GROUP, message, group)]


def _add_role_columns(
    frame: Frame, y: Any, weights: Any, groups: Any, rules: TableRules
) -> tuple[Frame, TableRules]:
    """Add the labels, weights and groups to `frame` as columns, and their names to `rules`."""
    columns = dict(frame.columns)
    names_by_role: dict[str, Any] = {}
    for role, argument, values in list_role_vectors(y, weights, groups):
        cells = read_vector(values, argument, frame)
        if (column_name := getattr(rules, role)) is not None:
            if not _has_equal_cells(read_vector(column_name, role, frame), cells):
                raise InputError(f"Expected either '{role}' or '{argument}', not both.")
            continue
        if isinstance(values, str):
            names_by_role[role] = NameIndex(frame.columns).require_name(values, argument)
            continue
        vector_name = frame.get_vector_name(values)
        # X may still contain the labels or the groups. A copy of the weights is a valid feature.
        candidates = {"target": [vector_name], "group": frame.columns}.get(role, [])
        matches = (
            name
            for name in candidates
            if frame.has_names and name in columns and _has_equal_cells(columns[name], cells)
        )
        name = next(matches, None) or _generate_unique_name(vector_name or role, columns)
        names_by_role[role], columns[name] = name, cells
    return replace(frame, columns=columns), replace(rules, **names_by_role)


def _has_equal_cells(left: Cells, right: Cells) -> bool:
    def to_values(cells: Cells) -> list[Any]:
        return [None if is_empty(cell) else cell for cell in to_list(cells)]

    # Comparing a prefix first rejects most columns cheaply.
    return to_values(left[:100]) == to_values(right[:100]) and to_values(left) == to_values(right)


def _generate_unique_name(name: str, columns: Mapping[str, Cells]) -> str:
    while NameIndex(columns).find_name(name) is not None:
        name += "_"
    return name


def _declare_all_columns(table: RawTable, rules: TableRules) -> TableRules:
    """Declare the numbered columns that inference would ignore, such as ids."""
    declared_names = set()
    for option in get_options(TableRules):
        if option.syntax is Syntax.COLUMN_LIST:
            declared_names.update(getattr(rules, option.name))
        elif option.syntax is Syntax.COLUMN:
            declared_names.add(getattr(rules, option.name))
    numeric, categorical = [*rules.numeric], [*rules.categorical]
    for name in table.columns.keys() - declared_names:
        kind = infer_kind(Column(table, name, MissingMarkers(None)))
        if kind is IgnoreReason.ROW_NUMBER:
            numeric.append(name)
        elif isinstance(kind, IgnoreReason):
            categorical.append(name)
    return replace(rules, numeric=numeric, categorical=categorical)


def build_ignored_column_notices(card: ModelCard) -> list[Notice]:
    return [
        Notice(
            WarningCode.IGNORED_COLUMN,
            f"{format_value(column.name)} is not used as a feature ({column.reason}). "
            "List it in 'numeric', 'categorical' or 'text' to use it, or in 'ignore' to confirm.",
            column.name,
        )
        for column in card.ignored
        if column.reason in _INFERRED_REASONS
    ]
