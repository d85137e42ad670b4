"""One encoder for each kind of column, and the inference that selects among them."""

from collections.abc import Iterable
from typing import Any

from gapfield.core.table.column import Column
from gapfield.core.table.encoders.base import (
    Encoder,
    Feature,
    IgnoreReason,
    Kind,
)
from gapfield.core.table.encoders.categorical import CategoricalEncoder, CategoricalFeature
from gapfield.core.table.encoders.datetimes import DatetimeEncoder, DayCountEncoder, has_dates
from gapfield.core.table.encoders.identifier import IdentifierEncoder
from gapfield.core.table.encoders.multi_select import MultiSelectEncoder
from gapfield.core.table.encoders.numeric import NumericEncoder
from gapfield.core.table.encoders.text import TextEncoder
from gapfield.core.table.names import INDEX_COLUMN_NAMES, is_unnamed

ENCODERS: tuple[type[Encoder[Any]], ...] = (
    IdentifierEncoder,
    DatetimeEncoder,
    DayCountEncoder,
    NumericEncoder,
    MultiSelectEncoder,
    TextEncoder,
    CategoricalEncoder,
)
"""In the order in which inference tries them. The last accepts any column."""

_ENCODER_BY_FEATURE_CLASS = {encoder.feature_class: encoder for encoder in ENCODERS}
_SAMPLE_ROWS = 2_000


def infer_encoder(column: Column) -> Encoder[Any] | IgnoreReason:
    """Return the encoder of a column whose kind was not declared, or why it is ignored."""
    if is_unnamed(column.name):
        return (
            IgnoreReason.IDENTIFIER if column.name in INDEX_COLUMN_NAMES else IgnoreReason.UNNAMED
        )
    if column.format.levels is not None:
        return CategoricalEncoder([CategoricalFeature(name=column.name, kind="categorical")])
    if column.iso_dates is not None:
        return DatetimeEncoder.from_column(column, declared=False)
    if len(column.cells) > 2 * _SAMPLE_ROWS:
        # A sample is enough to recognize a million distinct ids, texts or dates.
        result = infer_encoder(column.sample_rows(_SAMPLE_ROWS))
        if isinstance(result, DatetimeEncoder):
            return DatetimeEncoder.from_column(column, declared=False)
        is_unique = result in (IgnoreReason.IDENTIFIER, IgnoreReason.CODES)
        if (is_unique or isinstance(result, TextEncoder)) and column.rows_per_value < 2:
            return result
    return next(filter(None, (encoder.infer(column) for encoder in ENCODERS)))


def infer_kind(column: Column) -> Kind | IgnoreReason:
    result = infer_encoder(column)
    return result if isinstance(result, IgnoreReason) else result.feature.kind


def declare_encoder(column: Column, kind: Kind, is_group: bool) -> Encoder[Any]:
    """Return the encoder of a column whose kind the request declares."""
    if kind == "categorical":
        return (IdentifierEncoder if is_group else CategoricalEncoder).from_column(column)
    if kind == "numeric":
        return (DayCountEncoder if has_dates(column) else NumericEncoder).from_column(column)
    return (TextEncoder if kind == "text" else DatetimeEncoder).from_column(column)


def build_encoder(features: list[Feature]) -> Encoder[Any]:
    return _ENCODER_BY_FEATURE_CLASS[type(features[0])](features)


def build_encoders(features: Iterable[Feature]) -> dict[str, Encoder[Any]]:
    """Return the encoder of each column that has features, by the column's name."""
    by_column: dict[str, list[Feature]] = {}
    for feature in features:
        by_column.setdefault(feature.column_name, []).append(feature)
    return {name: build_encoder(column_features) for name, column_features in by_column.items()}
