"""The interface that each kind of column implements.

An `Encoder` reads one column, in training and in queries. Its fitted state is one or more
`Feature` records, which are stored in the schema.
"""

import hashlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from gapfield.core.arrays import Doubles, Ints
from gapfield.core.notices import Notice
from gapfield.core.table.column import Column
from gapfield.core.table.read_report import ReadReport

Kind = Literal["numeric", "categorical", "text", "datetime"]

MIN_ROWS_PER_CATEGORY = 3
"""A category with fewer rows could identify them."""
MIN_ROWS_TO_INFER = 20
"""In fewer rows, the values of a real feature are often all distinct or consecutive."""
MAX_SCALE_STEPS = 12
"""The most distinct values that a rating scale has."""


class IgnoreReason(Enum):
    """Why a column is not a feature. The values are stored, and shown on the card."""

    REQUESTED = "requested"
    KEY = "key"
    GROUP = "group"
    TIME = "time"
    WEIGHT = "weight"
    EMPTY = "all missing"
    CONSTANT = "constant"
    IDENTIFIER = "identifier"
    ROW_NUMBER = "row number or identifier"
    UNNAMED = "no name"
    TEXT = "free text"
    CODES = "identifier or text: most values differ"
    DATE = "date"
    """With `TEXT`, only in the schemas of older models, and of those fitted `like` them."""
    AMBIGUOUS_DATE = "date with an unclear order of day and month"


class StoredRecord(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Feature(StoredRecord, ABC):
    """One column of the encoded table."""

    is_monitored: ClassVar[bool] = True
    """Whether new values are reported, as unseen categories or as drift."""

    name: str
    kind: Kind
    missing_share: float = Field(default=0.0, ge=0, le=1)

    @property
    def column_name(self) -> str:
        """The name of the raw column that the feature is read from."""
        return self.name

    @property
    def category_names(self) -> tuple[str, ...]:
        """The text of each code. Empty if the values are quantities."""
        return ()

    @property
    def sort_key(self) -> tuple[bool, str]:
        return bool(self.kind == "categorical"), self.name

    @property
    def signature(self) -> list[object]:
        """The feature's contribution to the dataset version."""
        return [self.name, self.kind, False, self.category_names]

    @property
    def parse_settings(self) -> dict[str, Any]:
        """The state that affects how queries are parsed, and is not in `signature`."""
        summary = {"name", "kind", "missing_share", "categories", "low", "high", "date", "exact"}
        summary |= {"rounded", "salt"}
        return self.model_dump(exclude=summary, exclude_defaults=True)

    @property
    @abstractmethod
    def expected_range(self) -> tuple[float, float]:
        """The bounds on a query's encoded value, beyond which it gets a warning."""

    @property
    def note(self) -> str | None:
        """For a preview: how the values are interpreted, if `kind` does not say it."""
        return None

    @abstractmethod
    def summarize(self, values: Doubles) -> tuple[Self, Doubles]:
        """Return the feature with the statistics of `values`, and those in canonical codes."""

    @abstractmethod
    def describe(self, values: Doubles) -> dict[str, Any]:
        """Return the card's fields that are specific to this kind."""

    @abstractmethod
    def format_value(self, value: float) -> float | str | None:
        """Return the cell for an encoded value that is not NaN."""

    def redact(self, values: Doubles, groups: Ints | None, salt: str) -> Self:
        """Return the feature that a model holds: it reads queries alike, and quotes no row."""
        return self

    def decode(self, value: float) -> float | str | None:
        return None if math.isnan(value) else self.format_value(value)

    def find_masked_codes(self) -> list[int]:
        """Return the codes that methods see as missing."""
        return []

    def check_values(self, values: Doubles) -> Iterator[Notice]:
        """Yield warnings about the training values."""
        yield from ()


class EncodedFeature(NamedTuple):
    feature: Feature
    values: Doubles

    def summarize(self) -> "EncodedFeature":
        missing_count = np.count_nonzero(np.isnan(canonicalize_floats(self.values)))
        missing_share = missing_count / max(len(self.values), 1)
        feature = self.feature.model_copy(update={"missing_share": missing_share})
        if missing_count == len(self.values):
            return EncodedFeature(feature, self.values)
        return EncodedFeature(*feature.summarize(self.values))


FeatureT = TypeVar("FeatureT", bound=Feature)


class Encoder(ABC, Generic[FeatureT]):
    """Reads one column. Safe to share between threads."""

    feature_class: ClassVar[type[Feature]]
    json_type: ClassVar[Any] = str | int | float | bool | None
    """The cells that the typed route of `typed_records` accepts."""

    def __init__(self, features: Sequence[FeatureT]) -> None:
        self.features = features
        self.feature = features[0]

    @classmethod
    @abstractmethod
    def infer(cls, column: Column) -> Self | IgnoreReason | None:
        """Return the column's encoder, a reason to ignore it, or None if it is of another kind."""

    @abstractmethod
    def transform(self, column: Column, report: ReadReport) -> Sequence[Doubles]:
        """Return the values of each feature, with NaN where a cell is missing."""

    def fit(self, column: Column, report: ReadReport) -> list[EncodedFeature]:
        """Encode training rows, and return features that include whatever the rows add."""
        return [*map(EncodedFeature, self.features, self.transform(column, report))]


def canonicalize_floats(values: Doubles) -> Doubles:
    """Give equal numbers equal bytes, in place: -0.0 becomes 0.0, and all NaNs the same."""
    values += 0.0
    values[np.isnan(values)] = math.nan
    return values


def has_variation(values: Doubles) -> bool:
    return bool(len(values) and np.fmin.reduce(values) < np.fmax.reduce(values))


def hash_text(text: str) -> float:
    """Return a positive 52-bit hash, which a float64 represents exactly."""
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return float((int.from_bytes(digest) >> 12) + 1)


def split_name(name: str) -> str:
    """Return a column's name as lowercase words: `passenger id` for `PassengerId`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))
