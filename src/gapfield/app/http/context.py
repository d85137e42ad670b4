"""The FastAPI dependencies that authorize a request, check its query and provide the service."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.routing import APIRoute
from fastapi.security.base import SecurityBase

from gapfield.app.formats.json_reader import parse_json
from gapfield.app.http.access import Role, check_role
from gapfield.app.http.metrics import Metrics
from gapfield.app.http.request_body import BodyReader
from gapfield.app.service.requests import TableRequest
from gapfield.app.service.service import Service
from gapfield.app.service.uploads import Upload
from gapfield.core.errors import BadCell, ErrorCode, InputError
from gapfield.core.json_model import ModelT, parse_request
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import format_value, format_values


@dataclass(slots=True)
class RequestContext:
    request: Request
    is_admin: bool
    service: Service
    body_reader: BodyReader
    metrics: Metrics

    def read_upload(
        self, request_type: type[TableRequest] | None = None, bounds: Bounds | None = None
    ) -> AbstractAsyncContextManager[Upload]:
        """`bounds` defaults to the limits on queries."""
        bounds = bounds or self.service.settings.limits.queries
        return self.body_reader.read_upload(self.request, bounds, request_type)

    async def read_json(self, body_type: type[ModelT]) -> ModelT:
        """Read a JSON body that has no records."""
        async with self.read_upload() as upload:
            if not upload.is_small_json:
                first_field = next(iter(body_type.model_fields))
                raise InputError(f"Expected a small JSON object with {first_field!r} as the body.")
            return parse_request(body_type, parse_json(bytes(upload.content)))


def build_context(request: Request) -> RequestContext:
    state, is_admin = request.app.state, request.state.role is Role.ADMIN
    return RequestContext(request, is_admin, state.service, state.body_reader, state.metrics)


async def get_context(request: Request) -> RequestContext:
    if request.scope["query_string"]:
        _check_query_names(request)
    return build_context(request)


def _check_query_names(request: Request) -> None:
    """Reject unknown and repeated query parameters, which FastAPI would ignore."""
    route: APIRoute = request.scope["route"]
    if "parameters" in (route.openapi_extra or ()):
        return  # `read_upload` validates the parameters of a table
    expected_names = [field.alias for field in route.dependant.query_params]
    for name in request.query_params:
        if name not in expected_names:
            message = f"Expected: {', '.join(expected_names) or 'no query parameters'}"
            raise InputError(
                f"Unknown parameter {format_value(name)}. {message}.",
                [BadCell(None, name, message)],
                code=ErrorCode.UNKNOWN_PARAMETER,
                parameter=name,
            )
        if len(values := request.query_params.getlist(name)) > 1:
            raise InputError(
                f"The parameter '{name}' is set more than once, to {format_values(values)}.",
                code=ErrorCode.INVALID_PARAMETER,
                parameter=name,
            )


class RoleDependency(SecurityBase):
    """Checks the role that the gateway authenticated, and declares the OpenAPI security scheme."""

    scheme_name = "bearer"
    model = HTTPBearer(
        description="A key from GAPFIELD_ADMIN_KEYS or GAPFIELD_PREDICT_KEYS, if any are set."
    )

    def __init__(self, required_role: Role) -> None:
        self._required_role = required_role

    async def __call__(self, request: Request) -> RequestContext:
        check_role(request.state.role, self._required_role)
        return await get_context(request)


PublicContext = Annotated[RequestContext, Depends(get_context)]
PredictContext = Annotated[RequestContext, Depends(RoleDependency(Role.PREDICT))]
AdminContext = Annotated[RequestContext, Depends(RoleDependency(Role.ADMIN))]
