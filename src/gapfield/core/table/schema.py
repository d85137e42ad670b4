"""What a table's columns mean: the contract between a model and its callers."""

import json
from collections.abc import Iterable
from functools import cached_property, reduce
from operator import or_
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import ValidationError, model_validator

from gapfield.core.errors import DamagedModelError
from gapfield.core.options import SplitRule
from gapfield.core.samples import FeatureSpace, Lineage, Samples
from gapfield.core.table.encoders import ENCODERS
from gapfield.core.table.encoders.base import Feature, Kind, StoredRecord
from gapfield.core.table.names import INDEX_COLUMN_NAMES, NameIndex
from gapfield.core.table.parsing.category_normalization import Vocabulary, format_cell
from gapfield.core.table.parsing.missing_markers import MissingMarkers, MissingValues

ClassLabel = bool | int | float | str

WRITABLE_INTEGERS = range(-(2**63), 2**64)
"""JSON encoders are limited to 64 bits."""
_METADATA_ROLES = ("group", "id_column", "time", "date_column", "weight")

if TYPE_CHECKING:
    AnyFeature = Feature
else:
    # Each class forbids the others' fields, so a stored record matches exactly one.
    AnyFeature = reduce(or_, (encoder.feature_class for encoder in ENCODERS))


def format_label(label: ClassLabel) -> str:
    """Return the key of a class in `memberships`."""
    return label if isinstance(label, str) else str(format_cell(label))


def build_class_vocabulary(classes: tuple[ClassLabel, ...]) -> Vocabulary:
    return Vocabulary([str(format_cell(label)) for label in classes])


class IgnoredRecord(StoredRecord):
    name: str
    reason: str


class Schema(StoredRecord):
    features: tuple[AnyFeature, ...]
    """In the order of the encoded columns: categorical last, then by name."""
    target: str
    classes: tuple[ClassLabel, ...]
    ignored: tuple[IgnoredRecord, ...] = ()
    key: str | None = None
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    id_column: str | None = None
    """Without a `group`: the likeliest column of repeating ids, which may also be a feature."""
    date_column: str | None = None
    """In older models without a `time`: an ignored column of dates."""
    time_in_dates: bool = False
    """Whether the rows' times were written as dates, and not as numbers."""
    missing_values: MissingValues = None
    default_missing_values: bool | None = None
    """If `None`, as before format 4, the defaults apply to the columns without `missing_values`."""
    split: SplitRule = "auto"
    durations_in_seconds: bool = False
    """False in format 1, which read an Arrow duration in the unit of its file."""
    posted_order: tuple[int, ...]
    """The indices of `features`, in the order of the table's columns."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        names, features = self.names, self.features
        expectations = {
            "distinct column names": len(set(names)) == len(names),
            "a feature and two classes": features and len(self.classes) > 1,
            "known metadata columns": set(self.metadata_columns.values()) <= set(names),
            "distinct classes": len(set(self.class_names)) == len(self.classes),
            "classes that fit in 64 bits": all(
                label in WRITABLE_INTEGERS for label in self.classes if isinstance(label, int)
            ),
            "sorted features": tuple(sorted(features, key=lambda item: item.sort_key)) == features,
            "a permutation in posted_order": sorted(self.posted_order) == [*range(len(features))],
            "a category in each categorical feature": all(
                feature.category_names for feature in features if feature.kind == "categorical"
            ),
        }
        for expectation, holds in expectations.items():
            if not holds:
                raise ValueError(f"expected {expectation}")
        return self

    @property
    def names(self) -> list[str]:
        """The name of every column and feature."""
        columns = {
            item.column_name: None for item in self.features if item.column_name != item.name
        }
        return [self.target, *(item.name for item in self.features + self.ignored), *columns]

    @property
    def metadata_columns(self) -> dict[str, str]:
        """By role, the columns that are stored with the rows besides features, label and key."""
        return {role: name for role in _METADATA_ROLES if (name := getattr(self, role)) is not None}

    @property
    def posted_features(self) -> list[Feature]:
        return [self.features[index] for index in self.posted_order]

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return tuple(map(format_label, self.classes))

    @cached_property
    def space(self) -> FeatureSpace:
        category_counts = [len(feature.category_names) for feature in self.features]
        indices: dict[str, int] = {}
        columns = [indices.setdefault(item.column_name, len(indices)) for item in self.features]
        lineage = None
        if len(indices) < len(columns):
            lineage = Lineage(np.tile(np.arange(len(columns)), (2, 1)), np.array(columns))
        ordered = [index for index, item in enumerate(self.features) if getattr(item, "levels", ())]
        return FeatureSpace(
            np.array(category_counts, np.int32), len(self.classes), lineage, tuple(ordered)
        )

    @property
    def parse_settings(self) -> str:
        """All that affects how queries are parsed and is not part of the dataset version."""
        ignored = sorted({column.name for column in self.ignored} - INDEX_COLUMN_NAMES)
        exact = [feature.name for feature in self.features if getattr(feature, "exact", False)]
        settings: list[list[object]] = [
            [item.name, item.parse_settings] for item in self.features if item.parse_settings
        ]
        settings += [] if self.default_missing_values is None else [[self.default_missing_values]]
        if self.split != "auto":
            settings.append(["split", self.split])
        return json.dumps([ignored, exact, self.missing_values, *settings], sort_keys=True)

    def find_features(self, *kinds: Kind) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.kind in kinds]

    def get_markers(self, name: str) -> MissingMarkers:
        use_defaults = self.default_missing_values
        return MissingMarkers.from_missing_values(name, self.missing_values, use_defaults)

    def find_absent_columns(self, column_names: Iterable[str]) -> list[str]:
        """Return the feature columns that none of `column_names` binds to."""
        bound_names = set(map(NameIndex(self.names).find_name, column_names))
        features = self.posted_features
        bound_names |= {feature.column_name for feature in features if feature.name in bound_names}
        feature_columns = dict.fromkeys(feature.column_name for feature in features)
        return [name for name in feature_columns if name not in bound_names]

    def redact(self, samples: Samples, salt: str) -> Self:
        """Return the schema of a model that is fitted to `samples`, without ids or rare cells."""
        features = (
            feature.redact(values, samples.groups, salt)
            for feature, values in zip(self.features, samples.values.T, strict=True)
        )
        return self.model_copy(update={"features": tuple(features)})

    def to_json(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True, serialize_as_any=True).encode()

    @classmethod
    def from_json(cls, text: bytes | str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise DamagedModelError(f"The schema is damaged: {error.errors()[0]['msg']}.") from None
