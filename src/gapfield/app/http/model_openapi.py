"""One model's OpenAPI document: the predict call, with its own fields and classes as types.

Users' names appear only as keys and values, never in a description, which becomes a code comment.
"""

import re
from collections import Counter
from collections.abc import Sequence

from gapfield.app.http.openapi import JsonObject, build_schema_reference
from gapfield.app.http.responses import JSON_MEDIA_TYPE
from gapfield.core.model.card import FeatureCard, ModelCard
from gapfield.core.table.names import INDEX_COLUMN_NAMES
from gapfield.core.table.schema import ClassLabel, format_label

SHARED_SCHEMAS = (
    "BadValues",
    "BadCell",
    "Cell",
    "Costs",
    "Notice",
    "Prediction",
    "Problem",
    "UnknownFields",
)
UNUSED_FIELDS = ("header", "decimal", "sheet", "about", "prices")
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
ANY_CELL = build_schema_reference("Cell")
NUMERAL = re.compile(r"-?\d+(\.\d+)?")


def build_model_document(document: JsonObject, reference: str, card: ModelCard) -> JsonObject:
    """Narrow the main document. A document requested by alias calls that alias."""
    operation = document["paths"]["/models/{model_id}/predict"]["post"]
    success_response = {
        "description": "A prediction for each record.",
        "content": _build_json_content("Predictions"),
    }
    predict_operation = _omit_keys(operation, "parameters") | {
        "description": "Give each record its memberships.",
        "requestBody": {"required": True, "content": _build_json_content("PredictBody")},
        "responses": operation["responses"] | {"200": success_response},
    }
    schemas = _build_schemas(document["components"]["schemas"], card)
    return {
        "openapi": document["openapi"],
        "info": {"title": f"gapfield {reference}", "version": card.id},
        "paths": {f"/models/{reference}/predict": {"post": predict_operation}},
        "components": document["components"] | {"schemas": schemas},
    }


def _build_schemas(shared: JsonObject, card: ModelCard) -> JsonObject:
    body = shared["PredictBody"]
    fields = {feature.name: _build_field_schema(feature) for feature in card.features}
    fields |= {
        feature.field: {"type": ["string", "null"]} for feature in card.features if feature.field
    }
    ignored = {
        column.name: ANY_CELL for column in card.ignored if column.name not in INDEX_COLUMN_NAMES
    }
    memberships = {format_label(label): {"type": "number"} for label in card.classes}
    return {name: shared[name] for name in SHARED_SCHEMAS} | {
        "PredictBody": _omit_keys(body, "examples")
        | {"properties": _omit_keys(body["properties"], *UNUSED_FIELDS)},
        "Predictions": _omit_keys(shared["Predictions"], "examples"),
        "Record": _build_object_schema(fields | ignored, ANY_CELL, required=False),
        "Memberships": _build_object_schema(memberships, {"type": "number"}, required=True),
        "Label": _build_label_schema(card.classes),
    }


def _build_field_schema(feature: FeatureCard) -> JsonObject:
    if feature.kind == "text":
        return {"type": ["string", "null"]}
    if feature.unit or feature.duration or feature.kind == "datetime":
        return {"type": ["number", "string", "null"]}
    if feature.kind == "numeric":
        return {"type": ["string" if feature.date else "number", "null"]}
    # No enum, as an unseen category is valid, and a rare one must not end up in a client's source.
    if feature.identifier:
        return {"type": ["string", "number", "null"]}
    categories = feature.categories or []
    json_types = ["string"]
    if set(categories) <= {"true", "false"}:
        json_types.append("boolean")
    elif any(map(NUMERAL.fullmatch, categories)):
        json_types.append("number")
    return {"type": [*json_types, "null"]}


def _build_object_schema(
    fields: JsonObject, default_schema: JsonObject, required: bool
) -> JsonObject:
    """Describe an object. Fields that a generator could not name become additional properties."""
    identifier_counts = Counter(map(_to_identifier, fields))
    properties = {
        name: field
        for name, field in fields.items()
        if name.isprintable() and identifier_counts[_to_identifier(name)] == 1
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if len(properties) < len(fields):
        schema |= {"additionalProperties": default_schema, "propertyNames": {"enum": [*fields]}}
    return schema | {"required": [*properties]} if required and properties else schema


def _build_label_schema(classes: Sequence[ClassLabel]) -> JsonObject:
    json_types = {JSON_TYPES[type(label)] for label in classes}
    if json_types == {"integer"}:
        return {"type": "integer", "enum": classes}
    if json_types != {"string"} or not all(str(label).isprintable() for label in classes):
        return {"type": sorted(json_types), "examples": classes}  # generators fail on such an enum
    schema = {"type": "string", "enum": classes}
    names = [_to_identifier(str(label)).replace("_", "").upper() for label in classes]
    if len(set(names)) < len(names):  # `A+` and `A-` would both be the member `A`
        schema["x-enum-varnames"] = [f"CLASS_{index}" for index in range(len(classes))]
    return schema


def _to_identifier(name: str) -> str:
    return re.sub(r"\W", "", name)


def _build_json_content(schema: str) -> JsonObject:
    return {JSON_MEDIA_TYPE: {"schema": build_schema_reference(schema)}}


def _omit_keys(fields: JsonObject, *names: str) -> JsonObject:
    return {name: field for name, field in fields.items() if name not in names}
