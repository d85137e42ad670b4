"""How a fit or a prediction would read a table, shown before anything is stored or scored."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from gapfield.app.service.jobs import Notices, QueryJob, QueryResult
from gapfield.app.service.requests import PredictRequest, TrainingTableRequest
from gapfield.app.service.uploads import Upload
from gapfield.core.errors import BadCell, InputError
from gapfield.core.json_model import JsonModel, Label
from gapfield.core.model.fitted_model import Model, Records
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.options import TableRules
from gapfield.core.samples import UNLABELED
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.encoders.base import Kind
from gapfield.core.table.encoders.identifier import IdentifierFeature
from gapfield.core.table.limits import Bounds, Limits
from gapfield.core.table.names import INDEX_COLUMN_NAMES, NameIndex, format_value, format_values
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.roles import ColumnRoles, assign_roles
from gapfield.core.table.training import TableColumns, build_dataset, read_columns

MAX_EXAMPLES = 4
MAX_EXAMPLE_LENGTH = 40
MIN_SIMILARITY = 0.6
MAX_NAMES_COMPARED = 20
Reader = Callable[[RawTable, TableRules, Limits], Dataset | TableColumns]


class PreviewProblem(JsonModel):
    detail: str
    code: str
    parameter: str | None = None
    errors: list[BadCell]

    @classmethod
    def from_error(cls, error: InputError) -> Self:
        cells = list(error.cells)
        return cls(detail=error.detail, code=error.code, parameter=error.parameter, errors=cells)


class Preview(JsonModel):
    rows: int
    sheets: list[str] | None = None
    """A workbook's sheets."""
    sheet: str | None = None
    """The one that was read."""
    warnings: list[Notice]
    problem: PreviewProblem | None = None
    """The error that the same request would get as a fit or prediction."""


class ColumnPreview(JsonModel):
    name: str
    kind: Kind | None = None
    ignored: str | None = None
    """Why the column is not a feature. The target has neither this nor a kind."""
    note: str | None = None
    """What the values are taken for, if not plain numbers or categories."""
    missing_share: float
    distinct: int
    """How many different values it holds, as they are written."""
    examples: list[str]


class TablePreview(Preview):
    columns: list[ColumnPreview]
    classes: list[Label] | None = None
    """With a `target` that can be learned."""


class RecordsPreview(Preview):
    model_id: str
    keep: list[str]
    """The ids, and the columns that are not features, as predict's `keep` takes them."""
    unknown: list[str]
    """The columns that the model does not know."""
    absent: list[str]
    """The features that the table lacks."""


def preview_table(limits: Limits, bounds: Bounds, upload: Upload) -> TablePreview:
    request, records = upload.read(TrainingTableRequest, bounds)
    table, rules = _to_table(records, bounds), request.rules
    result, applied_rules, problem = _read_leniently(table, rules, limits)
    dataset = result if isinstance(result, Dataset) else None
    hidden_code = None if rules.bad_values == "missing" else WarningCode.BAD_VALUES
    return TablePreview(
        rows=len(dataset or table),
        sheets=list(table.sheets) or None,
        sheet=table.sheet,
        columns=_describe_columns(assign_roles(table, applied_rules, None), result),
        classes=list(dataset.schema.classes) if dataset else None,
        warnings=[notice for notice in result.notices if notice.code != hidden_code],
        problem=problem,
    )


def _to_table(records: Records, bounds: Bounds) -> RawTable:
    if not records:
        raise InputError("The table has no rows.")
    return records if isinstance(records, RawTable) else RawTable.from_records(records, bounds)


def _read_leniently(
    table: RawTable, rules: TableRules, limits: Limits
) -> tuple[Dataset | TableColumns, TableRules, PreviewProblem | None]:
    """Read a table as the fit would. On an error, relax the rules until its columns can be read."""
    lenient_rules = replace(rules, bad_values="missing")
    attempts: list[tuple[Reader, TableRules]] = [(read_columns, lenient_rules)]
    if rules.target is not None:
        attempts = [(build_dataset, rules), (build_dataset, lenient_rules), *attempts]
    problem = None
    for read_table, attempted_rules in attempts:
        try:
            return read_table(table, attempted_rules, limits), attempted_rules, problem
        except InputError as error:
            problem = problem or PreviewProblem.from_error(error)
    minimal_rules = TableRules(bad_values="missing")
    return read_columns(table, minimal_rules, limits), minimal_rules, problem


def _describe_columns(roles: ColumnRoles, result: Dataset | TableColumns) -> list[ColumnPreview]:
    schema = result.schema if isinstance(result, Dataset) else result
    features = {feature.column_name: feature for feature in schema.features}
    reasons = {column.name: column.reason for column in schema.ignored}
    missing_shares = {name: feature.missing_share for name, feature in features.items()}
    if isinstance(result, Dataset):
        missing_shares[result.schema.target] = (result.labels == UNLABELED).mean()

    def describe_column(name: str) -> ColumnPreview:
        feature, value_counts = features.get(name), roles.get_column(name).value_counts
        observed_share = sum(count for _, count in value_counts) / len(roles.table)
        return ColumnPreview(
            name=name,
            kind=feature.kind if feature else None,
            ignored=reasons.get(name),
            note=feature.note if feature else None,
            missing_share=missing_shares.get(name, 1 - observed_share),
            distinct=len(value_counts),
            examples=[str(value)[:MAX_EXAMPLE_LENGTH] for value, _ in value_counts[:MAX_EXAMPLES]],
        )

    return [describe_column(name) for name in roles.table.columns]


class PreviewJob(QueryJob):
    """Binds a table to a model as a prediction would, and reports how each column is used."""

    def estimate_max_records(self) -> float:
        return math.inf

    def estimate_seconds_per_record(self, model: Model) -> float:
        return 0

    def run(self, model: Model, limits: Limits, notices: Notices) -> QueryResult:
        binder = model.binder
        request, records = self.upload.read(PredictRequest, limits.queries, binder.names)
        table = _to_table(records, limits.queries)
        matches = {name: binder.names.find_name(name) for name in table.columns}
        unknown = [
            name for name in matches if matches[name] is None and name not in INDEX_COLUMN_NAMES
        ]
        absent = model.schema.find_absent_columns(table.columns)
        rejected = set(unknown) if request.unknown_fields == "error" else set()
        features = [
            item for item in model.schema.features if not isinstance(item, IdentifierFeature)
        ]
        used = {name for feature in features for name in (feature.name, feature.column_name)}
        keep = [name for name in matches if matches[name] not in used and name not in rejected]
        warnings, problem = [*_build_absence_notices(absent, unknown), *notices], None
        try:
            # The preview has its own, more specific warnings about absent columns.
            warnings += model.bind_queries(
                replace(table, has_header=False), request.rules, limits
            ).notices
        except InputError as error:
            problem = PreviewProblem.from_error(error)
        preview = RecordsPreview(
            model_id=model.card.id,
            rows=table.row_count,
            sheets=list(table.sheets) or None,
            sheet=table.sheet,
            keep=keep,
            unknown=unknown,
            absent=absent,
            warnings=warnings,
            problem=problem,
        )
        return QueryResult(preview.to_json(), model.card.id, notices)


def _build_absence_notices(absent: list[str], unknown: list[str]) -> list[Notice]:
    notices, unmatched, candidates = [], [], NameIndex(unknown)
    for index, name in enumerate(absent):
        if index < MAX_NAMES_COMPARED and (
            closest := candidates.find_closest_name(name, MIN_SIMILARITY)
        ):
            message = (
                f"{format_value(closest)} looks like a misspelling of {format_value(name)}. Until "
                f"it is renamed, {format_value(name)} counts as missing in every record."
            )
            notices.append(Notice(WarningCode.MISSPELT_FEATURE, message, name))
        else:
            unmatched.append(name)
    if unmatched:
        message = f"Not in the table, and so missing in every record: {format_values(unmatched)}."
        notices.append(Notice(WarningCode.ABSENT_FEATURES, message))
    return notices
