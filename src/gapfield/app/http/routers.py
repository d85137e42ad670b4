"""The REST routes, each of which translates a request into one service call.

A route's name is public: it is the OpenAPI operation id and the metrics' `operation` label.
"""

import asyncio
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from gapfield.app.errors import BusyError
from gapfield.app.formats.replies import Explanations, Predictions
from gapfield.app.http.context import AdminContext, PredictContext, PublicContext
from gapfield.app.http.model_openapi import build_model_document
from gapfield.app.http.openapi import (
    AUTH_STATUSES,
    BINARY_CONTENT,
    BODY_STATUSES,
    Access,
    AliasList,
    EvaluateBody,
    FitBody,
    Health,
    ModelPage,
    OpenApiDocument,
    PredictBody,
    PreviewBody,
    describe_body,
    describe_errors,
    describe_json_body,
    describe_table_body,
)
from gapfield.app.http.responses import (
    BINARY_MEDIA_TYPE,
    RESPONSE_MEDIA_TYPES,
    build_card_response,
    build_json_response,
    build_page_response,
    build_query_response,
    negotiate_format,
)
from gapfield.app.service.jobs import DriftJob, EvaluateJob, ExplainJob, PredictJob
from gapfield.app.service.model_management import Alias, AliasMove
from gapfield.app.service.preview import PreviewJob, RecordsPreview, TablePreview, preview_table
from gapfield.app.service.requests import (
    EvaluateRequest,
    FitRequest,
    ModelChange,
    PredictRequest,
    TrainingTableRequest,
)
from gapfield.core.model.card import ModelCard
from gapfield.core.model.reports import DriftReport, Evaluation

ModelReference = Annotated[
    str, Path(description="A model's id, or an alias.", examples=["production"])
]
AliasName = Annotated[str, Path(examples=["production"])]
PREDICT_BODY = describe_table_body(PredictBody)
TABLE_CONTENT = {RESPONSE_MEDIA_TYPES[name]: BINARY_CONTENT for name in ("csv", "parquet")}
EXISTING_MODEL_RESPONSE = {"model": ModelCard, "description": "The model already exists."}
FITTING_MODEL_RESPONSE = {"model": ModelCard, "description": "The model is being fitted."}
CONSOLE_FILES = StaticFiles(packages=[("gapfield.app", "console")])
CONSOLE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-cache",  # or a browser could mix modules of two versions after an upgrade
}

prediction_router = APIRouter(
    prefix="/models/{model_id}",
    tags=["predictions"],
    responses=describe_errors(*AUTH_STATUSES, *BODY_STATUSES, 404, 409, 503),
)


@prediction_router.post(
    "/predict",
    name="predict",
    response_model=Predictions,
    responses={200: {"content": TABLE_CONTENT}},
    openapi_extra=PREDICT_BODY,
)
async def predict_records(model_id: ModelReference, context: PredictContext) -> Response:
    """Give each record its memberships. `Accept` chooses JSON, CSV or Parquet."""
    response_format = negotiate_format(context.request.headers.get("accept", "").encode("latin-1"))
    async with context.read_upload(PredictRequest) as upload:
        job = PredictJob(upload, response_format)
        result = await context.service.queries.run_job(model_id, job)
    return build_query_response(result, response_format)


@prediction_router.post(
    "/explain", name="explain", response_model=Explanations, openapi_extra=PREDICT_BODY
)
async def explain_records(model_id: ModelReference, context: PredictContext) -> Response:
    """Predict, show each observed feature's effect, and rank the missing ones by their worth."""
    async with context.read_upload(PredictRequest) as upload:
        job = ExplainJob(upload, context.service.settings.store, context.is_admin)
        return build_query_response(await context.service.queries.run_job(model_id, job))


@prediction_router.post(
    "/evaluate",
    name="evaluate",
    response_model=Evaluation,
    openapi_extra=describe_table_body(EvaluateBody),
)
async def evaluate_model(model_id: ModelReference, context: PredictContext) -> Response:
    """Score the model on labelled records, as they are and with more and more cells hidden."""
    async with context.read_upload(EvaluateRequest) as upload:
        job = EvaluateJob(upload, context.service.settings.store, context.is_admin)
        return build_query_response(await context.service.queries.run_job(model_id, job))


@prediction_router.post(
    "/drift", name="drift", response_model=DriftReport, openapi_extra=PREDICT_BODY
)
async def measure_drift(model_id: ModelReference, context: PredictContext) -> Response:
    """Compare each feature in the records with the training rows. Labels are not needed."""
    async with context.read_upload(PredictRequest) as upload:
        job = DriftJob(upload)
        return build_query_response(await context.service.queries.run_job(model_id, job))


model_router = APIRouter(
    prefix="/models", tags=["models"], responses=describe_errors(*AUTH_STATUSES, 422, 503)
)


@model_router.post(
    "",
    status_code=201,
    response_model=ModelCard,
    response_description="The new model.",
    responses={
        200: EXISTING_MODEL_RESPONSE,
        202: FITTING_MODEL_RESPONSE,
        **describe_errors(*BODY_STATUSES, 404, 409, 507),
    },
    openapi_extra=describe_table_body(FitBody),
)
async def fit_model(context: AdminContext) -> Response:
    """Fit a model to records or a table file. The same table and options give the same model."""
    async with context.read_upload(FitRequest, context.service.settings.limits.training) as upload:
        return await _build_creation_response(*await context.service.fits.fit_model(upload))


@model_router.get("", response_model=ModelPage)
async def list_models(
    context: PredictContext,
    cursor: Annotated[
        str, Query(pattern=r"^[0-9a-f-]{0,64}$", description="A page's `next`.")
    ] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """List the cards, newest first."""
    cards, next_cursor = await context.service.models.list_cards(cursor, limit)
    return await build_page_response(cards, next_cursor, context.is_admin)


@model_router.post(
    "/import",
    status_code=201,
    response_model=ModelCard,
    response_description="The new model.",
    responses={200: EXISTING_MODEL_RESPONSE, **describe_errors(*BODY_STATUSES, 409, 507)},
    openapi_extra=describe_body({BINARY_MEDIA_TYPE: BINARY_CONTENT}),
)
async def import_model(context: AdminContext) -> Response:
    """Store a model that another deployment exported."""
    async with context.read_upload(bounds=context.service.settings.limits.training) as upload:
        card, is_new = await context.service.models.import_file(upload.content)
        return await _build_creation_response(card, is_new)


async def _build_creation_response(card: ModelCard, is_new: bool) -> Response:
    status = 202 if card.status == "fitting" else 201 if is_new else 200
    headers = {"Location": f"/models/{card.id}"}
    return await build_card_response(card, is_admin=True, status=status, headers=headers)


@model_router.get("/{model_id}", response_model=ModelCard, responses=describe_errors(404))
async def get_model(model_id: ModelReference, context: PredictContext) -> Response:
    """Read a model's card, which also shows how far its fit has come."""
    return await build_card_response(
        await context.service.models.get_card(model_id), context.is_admin
    )


@model_router.get(
    "/{model_id}/openapi.json", response_model=OpenApiDocument, responses=describe_errors(404)
)
async def get_model_openapi(model_id: ModelReference, context: PredictContext) -> Response:
    """Describe the predict call with this model's fields and classes, to generate a client."""
    card = await context.service.models.get_card(model_id)
    return await asyncio.to_thread(
        lambda: JSONResponse(build_model_document(context.request.app.openapi(), model_id, card))
    )


@model_router.patch(
    "/{model_id}",
    response_model=ModelCard,
    responses=describe_errors(*BODY_STATUSES, 404, 507),
    openapi_extra=describe_json_body(ModelChange),
)
async def rename_model(model_id: ModelReference, context: AdminContext) -> Response:
    """Change a model's name, which is all of it that can change."""
    change = await context.read_json(ModelChange)
    card = await context.service.models.rename_model(model_id, change.name)
    return await build_card_response(card, is_admin=True)


@model_router.delete("/{model_id}", status_code=204, responses=describe_errors(404, 409, 507))
async def delete_model(
    model_id: ModelReference,
    context: AdminContext,
    only_fitting: Annotated[
        bool, Query(description="Answer 409, and delete nothing, if the fit has ended.")
    ] = False,
) -> None:
    """Delete a model or stop its fit. A dataset's rows go with its last model."""
    await context.service.models.delete_model(model_id, only_fitting)


@model_router.get(
    "/{model_id}/export",
    response_class=Response,
    responses={200: {"content": {BINARY_MEDIA_TYPE: BINARY_CONTENT}}, **describe_errors(404, 409)},
)
async def export_model(
    model_id: ModelReference,
    context: AdminContext,
    include_rows: Annotated[
        bool | None,
        Query(description="Whether to add the training table. By default, if the store has it."),
    ] = None,
) -> Response:
    """Download a model as one file. With its training table, the file is a backup."""
    file_name, content, notices = await context.service.models.export_file(model_id, include_rows)
    # RFC 6266: an ASCII name for clients such as curl, then the UTF-8 name.
    ascii_name = file_name.encode("ascii", "ignore").decode().lstrip("-")
    disposition = f"attachment; filename=\"{ascii_name}\"; filename*=UTF-8''{quote(file_name)}"
    headers = {"Content-Disposition": disposition}
    if notices:
        headers["Gapfield-Warnings"] = ", ".join(notice.code for notice in notices)
    return Response(content, 200, headers, BINARY_MEDIA_TYPE)


alias_router = APIRouter(
    prefix="/aliases", tags=["aliases"], responses=describe_errors(*AUTH_STATUSES, 422, 503)
)


@alias_router.get("", response_model=AliasList)
async def list_aliases(context: PredictContext) -> Response:
    return build_json_response(AliasList(aliases=await context.service.aliases.list_aliases()))


@alias_router.get("/{name}", response_model=Alias, responses=describe_errors(404))
async def get_alias(name: AliasName, context: PredictContext) -> Response:
    return build_json_response(await context.service.aliases.get_alias(name))


@alias_router.put(
    "/{name}",
    response_model=Alias,
    responses=describe_errors(*BODY_STATUSES, 404, 409, 507),
    openapi_extra=describe_json_body(AliasMove),
)
async def set_alias(name: AliasName, context: AdminContext) -> Response:
    """Point an alias at a model. Once this returns, every replica answers from that model."""
    move = await context.read_json(AliasMove)
    return build_json_response(await context.service.aliases.move_alias(name, move))


@alias_router.delete("/{name}", status_code=204, responses=describe_errors(404, 507))
async def delete_alias(name: AliasName, context: AdminContext) -> None:
    await context.service.aliases.delete_alias(name)


preview_router = APIRouter(tags=["preparation"], responses=describe_errors(*AUTH_STATUSES, 422))


@preview_router.get("/access")
async def get_access(context: PredictContext) -> Access:
    """Show the scope of the key that is sent."""
    return Access(scope="admin" if context.is_admin else "predict")


@preview_router.post(
    "/tables/preview",
    name="preview_table",
    response_model=TablePreview,
    responses=describe_errors(*BODY_STATUSES, 503),
    openapi_extra=describe_table_body(PreviewBody),
)
async def preview_training_table(context: PredictContext) -> Response:
    """Show how a fit with the same fields would read a table. Nothing is stored."""
    limits = context.service.settings.limits
    bounds = limits.training if context.is_admin else limits.queries
    async with context.read_upload(TrainingTableRequest, bounds) as upload:
        preview = await context.service.general_pool.run_task(preview_table, limits, bounds, upload)
        return build_json_response(preview)


@preview_router.post(
    "/models/{model_id}/preview",
    response_model=RecordsPreview,
    responses=describe_errors(*BODY_STATUSES, 404, 409, 503),
    openapi_extra=PREDICT_BODY,
)
async def preview_records(model_id: ModelReference, context: PredictContext) -> Response:
    """Show how a prediction would read a table, and which of its columns are not features."""
    async with context.read_upload(PredictRequest) as upload:
        job = PreviewJob(upload)
        return build_query_response(await context.service.queries.run_job(model_id, job))


monitoring_router = APIRouter(tags=["monitoring"], responses=describe_errors(403, 422))


@monitoring_router.get("/health/live", name="live")
async def check_liveness(_: PublicContext) -> Health:
    """The process is running."""
    return Health(status="live")


@monitoring_router.get("/health/ready", name="ready", responses=describe_errors(503))
async def check_readiness(context: PublicContext) -> Health:
    """The kernels are compiled, and the models that aliases name are in memory."""
    if not context.service.is_ready:
        raise BusyError("The service is compiling its kernels or has not yet reached its store.")
    return Health(status="ready")


@monitoring_router.get(
    "/metrics",
    name="metrics",
    response_class=PlainTextResponse,
    responses=describe_errors(*AUTH_STATUSES),
)
async def get_metrics(context: PredictContext) -> Response:
    """Prometheus metrics, summed over this replica's processes."""
    return Response(await context.metrics.render_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@monitoring_router.get("/openapi.json", name="openapi", include_in_schema=False)
async def get_service_openapi(context: PublicContext) -> Response:
    """Replaces FastAPI's own route, which ignores unknown query parameters."""
    return JSONResponse(context.request.app.openapi())


# The static files require no key: the page prompts for one before it calls the API.
console_router = APIRouter(include_in_schema=False)


@console_router.api_route("/", name="console", methods=["GET", "HEAD"])
async def get_console_index(request: Request) -> Response:
    return await get_console_file("index.html", request)


@console_router.get("/console/{name:path}", name="console_file")
async def get_console_file(name: str, request: Request) -> Response:
    response = await CONSOLE_FILES.get_response(name, request.scope)
    response.headers.update(CONSOLE_HEADERS)
    return response
