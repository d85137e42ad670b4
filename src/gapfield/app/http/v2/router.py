"""The protocol's routes and inference job, with one input tensor per feature.

The protocol publishes its own OpenAPI document, so these routes are excluded from the service's.
"""

import asyncio
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from fastapi import APIRouter, Response

from gapfield import __version__
from gapfield.app.formats.json_reader import parse_json
from gapfield.app.formats.registry import decompress_body
from gapfield.app.formats.replies import serialize_notices
from gapfield.app.http import routers
from gapfield.app.http.context import PredictContext, PublicContext, RequestContext
from gapfield.app.http.responses import BINARY_MEDIA_TYPE, INFERENCE_PREFIX, JSON_MEDIA_TYPE
from gapfield.app.http.v2.request import JSON_LENGTH_HEADER, InferenceRequest, split_body
from gapfield.app.http.v2.tensors import (
    MAX_LIST_RECORDS,
    OutputTensor,
    decode_tensor,
    encode_response,
)
from gapfield.app.service.jobs import Notices, QueryJob, QueryResult
from gapfield.app.service.requests import PredictRequest
from gapfield.core.arrays import Bools, Doubles, Indices
from gapfield.core.json_model import parse_request
from gapfield.core.model.fitted_model import Model, Records
from gapfield.core.table.binding import build_absence_notices
from gapfield.core.table.encoders.base import Feature
from gapfield.core.table.encoders.numeric import NumericFeature
from gapfield.core.table.limits import Limits
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.schema import Schema

OPTION_NAMES = ("coverage", "costs", "novelty", "unknown_fields", "bad_values")
TENSOR_LENGTH_PATTERN = re.compile(rb'"shape"\s*:\s*\[\s*(\d{1,20})')

inference_router = APIRouter(prefix=INFERENCE_PREFIX, include_in_schema=False)


@inference_router.post("/models/{name}/infer", name="infer")
@inference_router.post("/models/{name}/versions/{version}/infer", name="infer")
async def run_inference(name: str, context: PredictContext) -> Response:
    async with context.read_upload() as upload:
        job = InferenceJob(upload, name, context.request.headers.get(JSON_LENGTH_HEADER))
        result = await context.service.queries.run_job(name, job, _get_version(context))
    if result.json_length is None:
        return Response(result.body, media_type=JSON_MEDIA_TYPE)
    return Response(
        result.body, 200, {JSON_LENGTH_HEADER: str(result.json_length)}, BINARY_MEDIA_TYPE
    )


@inference_router.get("/models/{name}", name="model_metadata")
@inference_router.get("/models/{name}/versions/{version}", name="model_metadata")
async def get_model_metadata(name: str, context: PredictContext) -> Response:
    model = await context.service.view.get_model(name, _get_version(context))
    return _build_response(await asyncio.to_thread(_describe_model, name, model))


@inference_router.get("/models/{name}/ready", name="model_ready")
@inference_router.get("/models/{name}/versions/{version}/ready", name="model_ready")
async def check_model_readiness(name: str, context: PredictContext) -> Response:
    await context.service.view.get_model(name, _get_version(context))
    return _build_response({"name": name, "ready": True})


@inference_router.get("", name="server_metadata")
@inference_router.get("/", name="server_metadata")
async def get_server_metadata(_: PredictContext) -> Response:
    extensions = ["binary_tensor_data"]
    return _build_response({"name": "gapfield", "version": __version__, "extensions": extensions})


@inference_router.get("/health/live", name="live")
async def check_liveness(_: PublicContext) -> Response:
    return _build_response({"live": True})


@inference_router.get("/health/ready", name="ready")
async def check_readiness(context: PublicContext) -> Response:
    await routers.check_readiness(context)
    return _build_response({"live": True, "ready": True})  # the specification and KServe differ


def _get_version(context: RequestContext) -> str | None:
    """A model's only version is its id. Many clients send `1` as a default."""
    version: str | None = context.request.path_params.get("version")
    return None if version == "1" else version


def _build_response(content: dict[str, Any]) -> Response:
    return Response(orjson.dumps(content), media_type=JSON_MEDIA_TYPE)


@dataclass(slots=True)
class InferenceJob(QueryJob):
    reference: str
    length_header: str | None

    def estimate_max_records(self) -> float:
        """Use the tensors' shapes, unless a JSON escape could hide a "shape" key."""
        if not self.upload.is_small_json:
            return math.inf
        content = bytes(self.upload.content)
        lengths = [len(content)] if b"\\u" in content else TENSOR_LENGTH_PATTERN.findall(content)
        return max(map(int, lengths), default=0)

    def run(self, model: Model, limits: Limits, notices: Notices) -> QueryResult:
        body = decompress_body(bytes(self.upload.content), limits.queries)
        text, binary_data = split_body(body, self.length_header)
        request = InferenceRequest.from_json(text, limits, len(model.schema.features))
        options = _parse_options(request.parameters or {})
        optional_outputs = {
            "plausible": options.coverage,
            "decision": options.costs,
            "novelty": options.novelty or None,
        }
        enabled_names = [name for name, option in optional_outputs.items() if option is not None]
        binary_flags = request.select_outputs(["label", "memberships", *enabled_names])

        records = _decode_records(model, request, binary_data, limits)
        queries = model.bind_queries(records, options.rules, limits)
        self.check_reply_size(model, queries)
        self.check_deadline(model, queries)
        batch = self.predict_queries(model, queries, options, notices)

        fields: dict[str, Any] = {"model_name": self.reference, "model_version": model.card.id}
        if request.id is not None:
            fields["id"] = request.id
        if batch.notices:  # a JSON string, because a parameter cannot be a list
            fields["parameters"] = {"warnings": serialize_notices(batch.notices).decode()}
        outputs = _build_outputs(model.schema, batch.memberships, batch.plausible, batch.decisions)
        if batch.novelty is not None:
            outputs["novelty"] = OutputTensor("FP64", batch.novelty)
        body, json_length = encode_response(fields, outputs, binary_flags)
        return QueryResult(body, model.card.id, batch.notices, batch, json_length)


def _parse_options(parameters: dict[str, Any]) -> PredictRequest:
    options = {name: parameters[name] for name in OPTION_NAMES if name in parameters}
    if isinstance(options.get("costs"), str):  # most clients cannot send an object as a parameter
        options["costs"] = parse_json(options["costs"].encode())
    return parse_request(PredictRequest, options, "parameters.")


def _decode_records(
    model: Model, request: InferenceRequest, binary_data: memoryview, limits: Limits
) -> Records:
    record_count = request.count_records()
    limits.queries.check_shape(record_count, len(request.inputs))
    buffers = request.split_binary_data(binary_data)
    columns = {
        tensor.name: decode_tensor(tensor, buffer, model.binder.find_feature(tensor.name))
        for tensor, buffer in zip(request.inputs, buffers, strict=True)
    }
    # A single record may omit its missing fields. A batch is a table, and gets a warning for that.
    lacks_columns = record_count > 1 and build_absence_notices(model.schema, columns)
    if lacks_columns or not 0 < record_count <= MAX_LIST_RECORDS:
        return RawTable(columns, record_count)
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _describe_model(reference: str, model: Model) -> dict[str, Any]:
    schema = model.schema
    outputs = _build_outputs(schema, np.empty((0, len(schema.classes))), None, None)
    return {
        "name": reference,
        "versions": [model.card.id],
        "platform": "gapfield",
        "inputs": [
            {"name": feature.name, "datatype": _get_datatype(feature), "shape": [-1]}
            for feature in schema.posted_features
        ],
        "outputs": [
            tensor.to_metadata(name) | {"shape": [-1, *tensor.values.shape[1:]]}
            for name, tensor in outputs.items()
        ],
    }


def _get_datatype(feature: Feature) -> str:
    return "FP64" if isinstance(feature, NumericFeature) else "BYTES"


def _build_outputs(
    schema: Schema, memberships: Doubles, plausible_mask: Bools | None, decisions: Indices | None
) -> dict[str, OutputTensor]:
    parameters = {"classes": orjson.dumps(schema.classes).decode()}
    outputs = {
        "label": OutputTensor.from_labels(schema.classes, memberships.argmax(1)),
        "memberships": OutputTensor("FP64", memberships, parameters),
    }
    if plausible_mask is not None:
        outputs["plausible"] = OutputTensor("BOOL", plausible_mask, parameters)
    if decisions is not None:
        outputs["decision"] = OutputTensor.from_labels(schema.classes, decisions)
    return outputs
