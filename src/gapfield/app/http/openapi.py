"""The HTTP-only schemas, and the parts of the OpenAPI document that FastAPI cannot infer.

Routes read raw bodies, so the `*Body` classes only document them.
"""

from typing import Annotated, Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, ConfigDict, Field, RootModel, WithJsonSchema

from gapfield.app.formats.registry import MEDIA_TYPES
from gapfield.app.http.responses import (
    BINARY_MEDIA_TYPE,
    JSON_MEDIA_TYPE,
    PROBLEM_MEDIA_TYPE,
    Problem,
)
from gapfield.app.service.model_management import Alias, AliasMove
from gapfield.app.service.requests import (
    EvaluateRequest,
    FitRequest,
    ModelChange,
    PredictRequest,
    TableRequest,
    TrainingTableRequest,
)
from gapfield.core.json_model import JsonModel, Record
from gapfield.core.model.card import ModelCard

JsonObject = dict[str, Any]

REFERENCE_TEMPLATE = "#/components/schemas/{model}"
NULL_SCHEMA = {"type": "null"}
BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
STRING_ARRAY_SCHEMA: JsonObject = {"type": "array", "items": {"type": "string"}}
QUERY_SCHEMA_OVERRIDES: dict[str, JsonObject] = {
    "options": {"type": "string", "contentMediaType": JSON_MEDIA_TYPE},
    "costs": {"type": "string", "contentMediaType": JSON_MEDIA_TYPE},
    "prices": {"type": "string", "contentMediaType": JSON_MEDIA_TYPE},
    "about": {"type": "string"},
    "missing_values": STRING_ARRAY_SCHEMA,
    "remove": STRING_ARRAY_SCHEMA,
}
STATUS_DESCRIPTIONS = {
    401: "No valid key was sent.",
    403: "The key lacks the scope, or a service without keys refuses the host name or origin.",
    404: "There is no such model, alias or dataset.",
    408: "The body stopped arriving.",
    409: "The request does not fit the present state of the model or alias.",
    413: "A limit was passed. The detail names it, and its setting.",
    415: "The body's content encoding is not gzip.",
    422: "The request cannot be used. The detail says why, and the errors where.",
    503: "The store is away or the service is full. Try again after `Retry-After` seconds.",
    507: "The store is full.",
}
AUTH_STATUSES = (401, 403)
BODY_STATUSES = (408, 413, 415, 422)
EXAMPLE_RECORDS = [
    {"age": 63, "chol": None, "sex": "m", "outcome": "ill"},
    {"age": 41, "chol": 204, "sex": "f", "outcome": "well"},
    {"age": 70, "chol": 286, "sex": "m", "outcome": "ill"},
    {"age": None, "chol": 180, "sex": "m", "outcome": "well"},
    {"age": 58, "chol": 263, "sex": None, "outcome": "ill"},
    {"age": 35, "chol": 192, "sex": "f", "outcome": "well"},
]


def _configure_example(**example: object) -> ConfigDict:
    return ConfigDict(json_schema_extra=lambda schema: schema.update(examples=[example]))


class FitBody(FitRequest):
    model_config = _configure_example(records=EXAMPLE_RECORDS, target="outcome")

    records: list[Record] | None = None


class PredictBody(PredictRequest):
    model_config = _configure_example(
        records=[{"visit": "a17", "age": 58, "chol": None}], keep=["visit"]
    )

    records: list[Record]


class EvaluateBody(EvaluateRequest):
    model_config = _configure_example(records=EXAMPLE_RECORDS, levels=[0, 0.5, 1])

    records: list[Record]


class PreviewBody(TrainingTableRequest):
    model_config = _configure_example(records=EXAMPLE_RECORDS)

    records: list[Record]


class ModelPage(JsonModel):
    models: list[ModelCard]
    next: Annotated[str | None, WithJsonSchema({"type": ["string", "null"]})] = Field(
        description="The cursor of the next page; null on the last."
    )


class AliasList(JsonModel):
    aliases: list[Alias]


class OpenApiDocument(RootModel[dict[str, Any]]):
    """An OpenAPI 3.1 document."""


class Access(JsonModel):
    scope: Literal["admin", "predict"]
    """Every caller of a service without keys is an admin."""


class Health(JsonModel):
    status: Literal["live", "ready"]


TABLE_BODY_TYPES: tuple[type[TableRequest], ...] = (FitBody, PredictBody, EvaluateBody, PreviewBody)
UNROUTED_TYPES: tuple[type[BaseModel], ...] = (*TABLE_BODY_TYPES, AliasMove, ModelChange, Problem)
"""The schemas that no route's signature refers to."""


def describe_errors(*statuses: int) -> dict[int | str, JsonObject]:
    content = {PROBLEM_MEDIA_TYPE: {"schema": build_schema_reference("Problem")}}
    return {
        status: {"description": STATUS_DESCRIPTIONS[status], "content": content}
        for status in statuses
    }


def describe_body(content: JsonObject) -> JsonObject:
    return {"requestBody": {"required": True, "content": content}}


def describe_json_body(body_type: type[BaseModel]) -> JsonObject:
    return describe_body({JSON_MEDIA_TYPE: {"schema": build_schema_reference(body_type.__name__)}})


def describe_table_body(body_type: type[TableRequest]) -> JsonObject:
    """Describe a JSON body, or a table file with the other fields in the query or form."""
    content = dict.fromkeys((JSON_MEDIA_TYPE, BINARY_MEDIA_TYPE, *MEDIA_TYPES), BINARY_CONTENT)
    content[JSON_MEDIA_TYPE] = {"schema": build_schema_reference(body_type.__name__)}
    content["multipart/form-data"] = {"schema": build_schema_reference(_get_form_name(body_type))}
    schemas = _build_query_schemas(body_type).items()
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in schemas]
    return describe_body(content) | {"parameters": parameters}


def build_schema_reference(name: str) -> JsonObject:
    return {"$ref": REFERENCE_TEMPLATE.format(model=name)}


def build_document(app: FastAPI) -> JsonObject:
    if app.openapi_schema is None:
        document = get_openapi(
            title=app.title,
            version=app.version,
            description=app.description,
            routes=app.routes,
            separate_input_output_schemas=False,
        )
        schemas = document["components"]["schemas"]
        for model_type in UNROUTED_TYPES:
            schema = model_type.model_json_schema(ref_template=REFERENCE_TEMPLATE)
            schemas |= schema.pop("$defs", {}) | {model_type.__name__: schema}
        for body_type in TABLE_BODY_TYPES:
            properties = {"file": BINARY_CONTENT["schema"], **_build_query_schemas(body_type)}
            schemas[_get_form_name(body_type)] = {"type": "object", "properties": properties}
        document["components"]["schemas"] = {
            name: _simplify_schema(schemas[name]) for name in sorted(schemas)
        }
        for path in document["paths"].values():
            for operation in path.values():
                for parameter in operation.get("parameters", ()):
                    _remove_null_variant(parameter["schema"])
        app.openapi_schema = document
    return app.openapi_schema


def _get_form_name(body_type: type[TableRequest]) -> str:
    return body_type.__name__.replace("Body", "Form")


def _build_query_schemas(body_type: type[TableRequest]) -> JsonObject:
    """Return the schema of each field as a query or form parameter."""
    body_schema = body_type.model_json_schema(ref_template=REFERENCE_TEMPLATE)
    schemas: JsonObject = _simplify_schema(body_schema)["properties"]
    del schemas["records"]
    for name in schemas.keys() & QUERY_SCHEMA_OVERRIDES:
        schemas[name] = QUERY_SCHEMA_OVERRIDES[name] | {"description": schemas[name]["description"]}
    return schemas


def _simplify_schema(schema: JsonObject) -> JsonObject:
    """Remove the properties' titles, and their defaults, which generated clients always send."""
    for property_schema in schema.get("properties", {}).values():
        _remove_null_variant(property_schema)
        property_schema.pop("title", None)
        property_schema.pop("default", None)
    return schema


def _remove_null_variant(schema: JsonObject) -> None:
    """A `None` field is omitted from JSON, and client generators mishandle unions with null."""
    if NULL_SCHEMA in (variants := schema.get("anyOf", [])):
        variants.remove(NULL_SCHEMA)
        if len(variants) == 1:
            schema |= schema.pop("anyOf")[0]
    if isinstance(value_schema := schema.get("additionalProperties"), dict):
        _remove_null_variant(value_schema)
