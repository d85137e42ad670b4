"""The model card: what a model was fitted to, and its validation scores."""

from datetime import UTC, datetime
from typing import Literal, Self

from gapfield.core.arrays import Doubles
from gapfield.core.json_model import JsonModel, Label, Scalar
from gapfield.core.methods import METHODS
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.table.counts import expand_counts
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.encoders.base import Feature, Kind
from gapfield.core.table.schema import Schema
from gapfield.core.validation.metrics import Validation

_MAX_LISTED_DIFFERENCES = 5
_WARNINGS_WITHOUT_CELLS = {
    WarningCode.AMBIGUOUS_DATES,
    WarningCode.BAD_VALUES,
    WarningCode.CENSORED_VALUES,
    WarningCode.CHANGES_OVER_TIME,
    WarningCode.COPIED_ROWS,
    WarningCode.INFORMATIVE_COLUMN,
    WarningCode.MISSING_VALUES,
    WarningCode.NA_AS_CATEGORY,
    WarningCode.POSSIBLE_LEAK,
    WarningCode.RARE_CATEGORIES,
    WarningCode.RELATED_ROWS,
    WarningCode.SHORT_DURATIONS,
    WarningCode.UNKNOWN_KEYS,
    WarningCode.UNLABELLED_ROWS,
}
WITHHELD = "An admin key can read the details."
_STORAGE_REASONS = {
    "key": "as it is, so that a later fit can update or remove a row",
    "group": "as a hash, so that a later fit keeps each subject's rows together",
    "id_column": "as a hash, to detect rows of one subject; list it in 'ignore' to prevent that",
    "time": "as it is, so that a later fit validates on later rows",
    "date_column": "as it is, to detect change over time; list it in 'ignore' to prevent that",
    "weight": "as it is, so that a later fit weights the rows",
}

OptionValue = Scalar | dict[str, Scalar | list[str]]


class FeatureCard(JsonModel):
    name: str
    kind: Kind
    missing_share: float
    importance: float | None = None
    """How much the held-out log loss rises when the feature is missing."""
    categories: list[str] | None = None
    rare_categories: list[str] | None = None
    """Those of `categories` that one or two rows of a tiny table hold. Not for a predict key."""
    low: float | None = None
    """A round number at or below the least value in training. A datetime counts days from 1970."""
    high: float | None = None
    """A round number at or above the greatest value in training."""
    date: bool | None = None
    """The values are written as dates; `low` and `high` then count days since 1970."""
    duration: bool | None = None
    """The values are written as durations; `low` and `high` then count seconds."""
    unit: str | None = None
    """The unit that the numbers were written with. A query may give it or leave it off."""
    field: str | None = None
    """The column of lists that this feature comes from. It says whether a list holds `option`."""
    option: str | None = None
    identifier: bool | None = None
    """The values are ids that repeat. They are not listed, and a new one is no cause to warn."""

    @classmethod
    def from_feature(cls, feature: Feature, values: Doubles) -> Self:
        common_fields = feature.model_dump(include={"name", "kind", "missing_share"})
        return cls(**common_fields, **feature.describe(values))

    def redact(self) -> Self:
        rare = set(self.rare_categories or ())
        frequent = self.categories and [name for name in self.categories if name not in rare]
        return self.model_copy(update={"categories": frequent, "rare_categories": None})


class IgnoredColumn(JsonModel):
    name: str
    reason: str
    stored: str | None = None
    """If the column is stored with the training table all the same: how, and why."""


class ModelCard(JsonModel):
    id: str
    name: str | None = None
    """Free text for people. It is no part of the id."""
    dataset_version: str
    parent: str | None = None
    """The model or dataset version that this one was refitted from."""
    status: Literal["fitting", "ready", "failed"]
    progress: float | None = None
    """While fitting: the share of the work that is done."""
    reason: str | None = None
    """Why the fit failed."""
    method: str
    target: str
    key: str | None = None
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    classes: list[Label]
    rows: int
    contains_rows: bool = True
    """Whether the model's sources are training rows, which every copy of it therefore contains."""
    features: list[FeatureCard]
    ignored: list[IgnoredColumn]
    options: dict[str, OptionValue]
    """The options that the request set."""
    parameters: dict[str, Scalar]
    """The options in force, whether set or chosen."""
    validation: Validation | None = None
    warnings: list[Notice]
    created_at: datetime

    @classmethod
    def from_dataset(
        cls, model_id: str, dataset: Dataset, method: str, options: dict[str, OptionValue]
    ) -> Self:
        schema = dataset.schema
        columns = expand_counts(dataset).values.T
        roles = {name: role for role, name in schema.metadata_columns.items()}
        stored = {name: _STORAGE_REASONS.get(role) for name, role in roles.items()}
        if schema.key:
            stored[schema.key] = _STORAGE_REASONS["key"]
        return cls(
            id=model_id,
            dataset_version=dataset.version,
            status="fitting",
            progress=0,
            method=method,
            target=schema.target,
            key=schema.key,
            group=schema.group,
            time=schema.time,
            weight=schema.weight,
            classes=list(schema.classes),
            rows=len(dataset),
            contains_rows=hasattr(METHODS[method], "compute_pulls"),
            features=[
                FeatureCard.from_feature(schema.features[index], columns[index])
                for index in schema.posted_order
            ],
            ignored=[
                IgnoredColumn(**vars(column), stored=stored.get(column.name))
                for column in schema.ignored
            ],
            options=options,
            parameters={},
            warnings=list(dataset.notices),
            created_at=datetime.now(UTC).replace(microsecond=0),
        )

    def redact(self) -> Self:
        """Return the card without the texts that may quote a training row."""
        features = [feature.redact() for feature in self.features]
        reason = self.reason and f"The fit failed. {WITHHELD}"
        return self.redact_warnings().model_copy(update={"features": features, "reason": reason})

    def redact_warnings(self, replacement: str = WITHHELD) -> Self:
        warnings = [
            Notice(
                notice.code,
                notice.message if notice.code in _WARNINGS_WITHOUT_CELLS else replacement,
                notice.field,
            )
            for notice in self.warnings
        ]
        return self.model_copy(update={"warnings": warnings})


def diff_schemas(old: ModelCard | Schema, new: ModelCard | Schema) -> str:
    """Describe the features, kinds and classes that differ. The text is empty if none does."""
    before, after = _collect_contract(old), _collect_contract(new)
    changes = {"loses": sorted(before - after), "gains": sorted(after - before)}
    return "; ".join(f"it {verb} {_join_items(items)}" for verb, items in changes.items() if items)


def _collect_contract(model: ModelCard | Schema) -> set[str]:
    features = {f"{feature.kind} feature {feature.name!r}" for feature in model.features}
    return features | {f"class {label!r}" for label in model.classes}


def _join_items(items: list[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_DIFFERENCES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_DIFFERENCES]) + suffix
