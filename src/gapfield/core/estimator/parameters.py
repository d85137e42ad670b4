"""The estimator's parameters: their conversion to rules, and their storage in a model file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, JsonValue, ValidationError

from gapfield.core.errors import DamagedModelError
from gapfield.core.estimator.frames import Frame, format_column_label
from gapfield.core.model.model_file import ModelFile
from gapfield.core.options import (
    CellRules,
    FieldRules,
    Option,
    QueryRules,
    Syntax,
    TableRules,
    get_options,
)
from gapfield.core.table.encoders.base import Feature, IgnoreReason
from gapfield.core.table.names import format_values
from gapfield.core.table.schema import ClassLabel, Schema, format_label

METADATA_KEY = "estimator"
_FIT_OPTIONS = get_options(CellRules) + get_options(TableRules)
_QUERY_OPTIONS = get_options(CellRules) + get_options(FieldRules)
_SYNTAXES = {option.name: option.syntax for option in _FIT_OPTIONS}


class FitRecord(BaseModel):
    """What a model file records about the call to `fit`, in addition to the model."""

    parameters: dict[str, JsonValue]
    """Those that say how tables are read. The card has the method, its options and the name."""
    literal_values: list[ClassLabel] | None = None
    """If `y` was a vector: the value in it of each of the model's classes."""


def check_choices(options: Iterable[Option], values: Mapping[str, Any]) -> None:
    for option in options:
        allowed = (*option.choices, option.default)
        if option.choices and (value := values[option.name]) not in allowed:
            expected = format_values(option.choices)
            raise ValueError(f"{option.name} must be one of {expected}, got {value!r}.")


def _select_parameters(attributes: Mapping[str, Any], options: Sequence[Option]) -> dict[str, Any]:
    """Return the values of those `options` that are among the estimator's `attributes`."""
    check_choices(options, attributes)
    return {
        option.name: attributes[option.name]
        for option in options
        if attributes.get(option.name) is not None
    }


def build_query_rules(attributes: Mapping[str, Any]) -> QueryRules:
    return QueryRules(**_select_parameters(attributes, _QUERY_OPTIONS))


def build_table_rules(attributes: Mapping[str, Any], frame: Frame) -> TableRules:
    parameters = _select_parameters(attributes, _FIT_OPTIONS).items()
    return TableRules(
        **{name: _convert_parameter(value, _SYNTAXES[name], frame) for name, value in parameters}
    )


def _convert_parameter(value: Any, syntax: Syntax, frame: Frame) -> Any:
    """Replace column labels and indices with names, and elements of other lists with strings."""
    match syntax:
        case Syntax.COLUMN:
            return frame.get_column_name(value)
        case Syntax.COLUMN_LIST:
            return [frame.get_column_name(column) for column in _to_column_list(value, frame)]
        case Syntax.LIST if isinstance(value, Mapping):
            return {
                frame.get_column_name(column): _convert_parameter(elements, syntax, frame)
                for column, elements in value.items()
            }
        case Syntax.LIST:
            return [format_label(element) for element in _to_list(value)]
    return value


def _to_list(values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [] if values is None else [values]
    return list(values.tolist() if isinstance(values, np.ndarray) else values)


def _to_column_list(value: Any, frame: Frame) -> list[Any]:
    is_label = isinstance(value, tuple) and format_column_label(value) in frame.columns
    return [value] if is_label else _to_list(value)


def serialize_parameters(attributes: Mapping[str, Any], frame: Frame) -> dict[str, JsonValue]:
    """Return the parameters of a fit to `frame` as JSON values that have the same effect."""

    def serialize_value(value: Any, syntax: Syntax) -> Any:
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        match syntax:
            case Syntax.COLUMN:
                return value if type(value) is int else frame.get_column_name(value)
            case Syntax.COLUMN_LIST:
                columns = _to_column_list(value, frame)
                return [serialize_value(column, Syntax.COLUMN) for column in columns]
            case Syntax.LIST if isinstance(value, Mapping):
                return {
                    frame.get_column_name(column): serialize_value(elements, syntax)
                    for column, elements in value.items()
                }
            case Syntax.LIST:
                return [serialize_value(element, Syntax.SCALAR) for element in _to_list(value)]
        is_json = math.isfinite(value) if type(value) is float else type(value) in (bool, int, str)
        return value if is_json else format_label(value)

    parameters = _select_parameters(attributes, get_options(TableRules)).items()
    return {name: serialize_value(value, _SYNTAXES[name]) for name, value in parameters}


def store_fit_record(record: FitRecord, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's metadata entry. The rules for queries may have changed since the fit."""
    parameters = record.parameters | _select_parameters(attributes, _QUERY_OPTIONS)
    return {METADATA_KEY: record.model_dump() | {"parameters": parameters}}


def read_fit_record(file: ModelFile, schema: Schema) -> FitRecord:
    """Return the stored record, or derive one for a file of the service or the commands."""
    if METADATA_KEY not in file.metadata:
        return FitRecord(parameters=_derive_parameters(schema))
    try:
        record = FitRecord.model_validate(file.metadata[METADATA_KEY])
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise DamagedModelError(f"The model file's parameters are invalid: {reason}.") from None
    known_names = {option.name for option in _FIT_OPTIONS + _QUERY_OPTIONS}
    if unknown_names := record.parameters.keys() - known_names:
        raise DamagedModelError(
            f"The model file's parameters are invalid: {format_values(unknown_names)} is unknown."
        )
    class_count, values = len(schema.classes), record.literal_values
    if values is not None and not len(values) == len(set(values)) == class_count:
        raise DamagedModelError(
            f"The model file's labels are invalid: expected {class_count} distinct values, "
            f"got {format_values(values)}."
        )
    return record


def _derive_parameters(schema: Schema) -> dict[str, Any]:
    """Return parameters under which a fit reads the same columns in the same way."""
    stored = schema.model_dump(mode="json", include=set(_SYNTAXES), exclude_defaults=True)
    parameters = {name: value for name, value in stored.items() if name not in ("target", "key")}
    if schema.missing_values is not None and schema.default_missing_values is None:
        # Before format 4, a column's own markers replaced the defaults.
        parameters["default_missing_values"] = isinstance(schema.missing_values, dict)
    for column in schema.ignored:
        if column.reason in (IgnoreReason.REQUESTED.value, IgnoreReason.KEY.value):
            parameters.setdefault("ignore", []).append(column.name)
    for feature in schema.posted_features:
        if feature.name == schema.group or _may_be_declared(feature):
            parameters.setdefault(feature.kind, []).append(feature.name)
    return parameters


def _may_be_declared(feature: Feature) -> bool:
    """A number or a text does not record it, but declaring its inferred kind changes nothing."""
    if getattr(feature, "identifier", False) or getattr(feature, "sentinels", ()):
        return False  # Only inference finds these.
    return bool(getattr(feature, "exact", getattr(feature, "declared", True)))
