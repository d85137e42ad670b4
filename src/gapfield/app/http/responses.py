"""Content negotiation, successful responses, and the mapping of errors to RFC 9457 problems."""

import asyncio
import re
from collections.abc import Iterable
from functools import lru_cache
from http import HTTPStatus

import orjson
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from gapfield.app.errors import (
    BusyError,
    ConflictError,
    ForbiddenError,
    NotFoundError,
    StoreError,
    StoreFullError,
    UnreadableModelError,
)
from gapfield.app.formats.replies import ReplyFormat
from gapfield.app.service.jobs import QueryResult
from gapfield.core.errors import BadCell, ErrorCode, GapfieldError, InputError, LimitError
from gapfield.core.json_model import JsonModel
from gapfield.core.model.card import ModelCard
from gapfield.core.table.names import format_value

JSON_MEDIA_TYPE = "application/json"
BINARY_MEDIA_TYPE = "application/octet-stream"
PROBLEM_MEDIA_TYPE = "application/problem+json"
RESPONSE_MEDIA_TYPES: dict[ReplyFormat, str] = {
    "json": JSON_MEDIA_TYPE,
    "csv": "text/csv",
    "parquet": "application/vnd.apache.parquet",
}
FORMATS_BY_MEDIA_TYPE: dict[str, ReplyFormat] = {
    **{media_type: name for name, media_type in RESPONSE_MEDIA_TYPES.items()},
    "application/x-parquet": "parquet",
    "application/parquet": "parquet",
}
QUALITY_PATTERN = re.compile(r";\s*q=([01](?:\.\d*)?)")
INFERENCE_PREFIX = "/v2"


@lru_cache(64)
def negotiate_format(accept: bytes) -> ReplyFormat:
    """Return the supported format with the highest quality in an `Accept` header, or JSON."""
    best_format: ReplyFormat = "json"
    best_quality = 0.0
    for media_range in accept.decode("latin-1").lower().split(","):
        match = QUALITY_PATTERN.search(media_range)
        quality = float(match[1]) if match else 1.0
        response_format = FORMATS_BY_MEDIA_TYPE.get(media_range.partition(";")[0].strip())
        if response_format and quality > best_quality:
            best_format, best_quality = response_format, quality
    return best_format


def build_json_response(content: JsonModel) -> Response:
    return Response(content.to_json(), media_type=JSON_MEDIA_TYPE)


def build_query_response(result: QueryResult, response_format: ReplyFormat = "json") -> Response:
    """CSV and Parquet bodies have no model id or warnings, so those are sent as headers."""
    headers = {}
    if response_format != "json":
        headers["Gapfield-Model-Id"] = result.model_id
        if codes := dict.fromkeys(notice.code for notice in result.notices):
            headers["Gapfield-Warnings"] = ", ".join(codes)
    return Response(result.body, 200, headers, RESPONSE_MEDIA_TYPES[response_format])


async def build_card_response(
    card: ModelCard, is_admin: bool, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    """Serialize in a thread, because a card's size is proportional to the column count."""
    return Response(
        await asyncio.to_thread(_serialize_card, card, is_admin), status, headers, JSON_MEDIA_TYPE
    )


async def build_page_response(
    cards: Iterable[ModelCard], next_cursor: str | None, is_admin: bool
) -> Response:
    """Serialize a `ModelPage` one card at a time, so that the thread releases the GIL often."""

    def serialize_page() -> bytes:
        models = [orjson.Fragment(_serialize_card(card, is_admin)) for card in cards]
        return orjson.dumps({"models": models, "next": next_cursor})

    return Response(await asyncio.to_thread(serialize_page), media_type=JSON_MEDIA_TYPE)


def _serialize_card(card: ModelCard, is_admin: bool) -> bytes:
    return (card if is_admin else card.redact()).to_json()


class MalformedRequestError(GapfieldError):
    """The request is not valid HTTP/1.1."""

    code = ErrorCode.INVALID_INPUT


class UnauthorizedError(GapfieldError):
    """The request has no valid API key."""

    code = ErrorCode.UNAUTHORIZED


class BodyTimeoutError(GapfieldError):
    """The request body stalled."""

    code = ErrorCode.REQUEST_TIMEOUT


class HeadersTooLargeError(GapfieldError):
    """The request line and headers exceed their size limit."""

    code = ErrorCode.HEADERS_TOO_LARGE


class UnsupportedEncodingError(GapfieldError):
    """The request has an unsupported Content-Encoding."""

    code = ErrorCode.UNSUPPORTED_ENCODING


STATUS_BY_ERROR_TYPE: dict[type, int] = {
    MalformedRequestError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    BodyTimeoutError: 408,
    ConflictError: 409,
    UnreadableModelError: 409,
    LimitError: 413,
    UnsupportedEncodingError: 415,
    InputError: 422,
    HeadersTooLargeError: 431,
    GapfieldError: 500,
    BusyError: 503,
    StoreError: 503,
    StoreFullError: 507,
}
CODE_BY_STATUS = {
    401: ErrorCode.UNAUTHORIZED,
    404: ErrorCode.NOT_FOUND,
    405: ErrorCode.METHOD_NOT_ALLOWED,
}
"""For the `HTTPException`s that Starlette's router and static files raise."""
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Problem(JsonModel):
    type: str = "about:blank"
    title: str
    status: int
    # Not an enum in OpenAPI: a generated client would reject a code that is added later.
    code: str
    """A stable identifier of the cause, such as `unknown_column`. Later versions add codes."""
    parameter: str | None = None
    """The request parameter that caused the error, if any."""
    detail: str
    """What is wrong, and what to do."""
    errors: list[BadCell] | None = None
    """The bad cells or fields, 20 at most."""

    def to_inference_error(self) -> dict[str, str]:
        """Convert to the Open Inference Protocol's error, whose clients show only `error`."""
        cells = [cell for cell in self.errors or () if cell.row is not None]
        if len(cells) == 1 and cells[0].message in self.detail:
            cells = []
        sentences = (f"Row {cell.row}, {cell.field!r}: {cell.message}." for cell in cells)
        fields = self.model_dump(include={"code", "parameter"}, exclude_none=True)
        return {"error": " ".join([self.detail, *sentences]), **fields}


def build_error_response(exception: Exception, path: str) -> Response:
    error = _convert_exception(exception)
    if isinstance(exception, HTTPException):
        status, headers = exception.status_code, exception.headers
    else:
        status = next(filter(None, map(STATUS_BY_ERROR_TYPE.get, type(error).__mro__)))
        headers = HEADERS_BY_STATUS.get(status)
    problem = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        code=error.code,
        parameter=error.parameter,
        detail=error.detail,
        errors=list(error.cells) or None,
    )
    if f"{path}/".startswith(f"{INFERENCE_PREFIX}/"):
        return JSONResponse(problem.to_inference_error(), status, headers)
    return Response(problem.to_json(), status, headers, PROBLEM_MEDIA_TYPE)


def _convert_exception(exception: Exception) -> GapfieldError:
    if isinstance(exception, GapfieldError):
        return exception
    if isinstance(exception, RequestValidationError):
        errors = exception.errors()
        cells = [BadCell(None, str(error["loc"][-1]), error["msg"]) for error in errors]
        name, actual = cells[0].field, format_value(errors[0]["input"])
        detail = f"Invalid parameter '{name}': {cells[0].message}, got {actual}."
        return InputError(detail, cells, code=ErrorCode.INVALID_PARAMETER, parameter=name)
    if isinstance(exception, HTTPException):
        code = CODE_BY_STATUS.get(exception.status_code)
        return InputError(f"{exception.detail}. The API is described at /docs.", code=code)
    return GapfieldError("Internal error in gapfield. The service's log has the traceback.")
