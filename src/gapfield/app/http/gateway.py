"""Request ids, authentication, error handling, metrics and logging, for both transports.

A request normally reaches FastAPI through ASGI. That costs several times as much as predicting one
record, so `Connection` sends small predictions through a fast path, which runs the same job. Other
predictions use ASGI, but call their route function without FastAPI's routing and dependencies.
Fast-path requests from one event loop iteration run as a batch, so batching adds no latency.
"""

import re
import secrets
from asyncio import CancelledError, get_running_loop
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from time import perf_counter
from typing import NamedTuple

import structlog
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gapfield.app.errors import BusyError
from gapfield.app.http.access import AccessControl, Headers, Role, check_role
from gapfield.app.http.context import build_context
from gapfield.app.http.metrics import Metrics
from gapfield.app.http.request_body import is_multipart, parse_parameters
from gapfield.app.http.response_body import MAX_UNCOUNTED_BYTES, BodyWriter
from gapfield.app.http.responses import JSON_MEDIA_TYPE, build_error_response, negotiate_format
from gapfield.app.http.routers import predict_records, prediction_router
from gapfield.app.logs import format_traceback
from gapfield.app.service.jobs import PredictJob, QueryResult
from gapfield.app.service.predict import MAX_INLINE_BYTES
from gapfield.app.service.requests import PredictRequest
from gapfield.app.service.service import Service
from gapfield.app.service.uploads import Upload
from gapfield.core.errors import GapfieldError
from gapfield.core.model.fitted_model import Model

PREDICT_URL_PATTERN = re.compile(rb"/models/([\w.-]+)/predict(?:\?([!$-~]*))?")
PREDICT_ROUTE = next(
    route for route in prediction_router.routes if getattr(route, "name", "") == "predict"
)
REQUEST_ID_PATTERN = re.compile(rb"[\w.:=/+-]{1,128}")
ASGI_ONLY_HEADERS = frozenset({b"content-encoding", b"expect", b"upgrade"})
JSON_HEADER = (b"content-type", JSON_MEDIA_TYPE.encode())
NOSNIFF_HEADER = (b"x-content-type-options", b"nosniff")
CLIENT_CLOSED_STATUS = 499
DEBUG_LEVEL_RESPONSES = {
    *((operation, 200) for operation in ("predict", "infer", "live", "ready", "metrics")),
    ("ready", 503),
}
"""The operations and statuses that are too frequent to log at the info level."""
MUTATING_OPERATIONS = frozenset({"fit_model", "import_model", "rename_model"})
"""Their large responses are never rejected, because the store has already changed."""
MAX_BATCH_SIZE = 32
HeaderList = list[tuple[bytes, bytes]]
ResponseCallback = Callable[[int, HeaderList, bytes], None]
log = structlog.get_logger()


class FastPathRequest(NamedTuple):
    reference: str
    query_string: bytes | None
    headers: Headers
    media_type: str
    chunks: list[bytes]
    """The part of the body that has been received."""


class _QueuedPrediction(NamedTuple):
    job: PredictJob
    request_id: bytes
    start_time: float
    send_response: ResponseCallback


class _ResponseSender:
    """Defers a large body until the application has returned and freed the request's data."""

    def __init__(self, send: Send, request_id: bytes) -> None:
        self.status = 0
        """Zero until the response has started."""
        self.large_body = b""
        self._send = send
        self._request_id = request_id

    async def send_message(self, message: Message, can_defer: bool = True) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = _add_common_headers(message["headers"], self._request_id)
            self._start = message
            return
        if not self.status:
            body, is_complete = message.get("body", b""), not message.get("more_body")
            if len(body) > MAX_UNCOUNTED_BYTES and is_complete and can_defer:
                self.large_body = body
                return
            self.status = self._start["status"]
            await self._send(self._start)
        await self._send(message)

    async def send_large_body(self, writer: BodyWriter, abort: Callable[[], None]) -> None:
        self.status = self._start["status"]
        await writer.write_response(self._start, self.large_body, self._send, abort)


class Gateway:
    """The outermost ASGI middleware, and the entry point of the fast path."""

    def __init__(
        self, app: ASGIApp, service: Service, metrics: Metrics, body_writer: BodyWriter
    ) -> None:
        settings = service.settings
        self._app = app
        self._queries = service.queries
        self._metrics = metrics
        self._body_writer = body_writer
        self._access = AccessControl(settings)
        self._max_fast_path_bytes = min(MAX_INLINE_BYTES, settings.max_predict_bytes)
        self._is_debug = settings.log_level == "debug"
        self._request_ids = map(b"%x".__mod__, count(secrets.randbits(62) | 1 << 63))
        self._queues: defaultdict[tuple[str, Model], list[_QueuedPrediction]] = defaultdict(list)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, headers, state = perf_counter(), dict(scope["headers"]), scope["state"]
        method, path, request_id = scope["method"], scope["path"], self._get_request_id(headers)
        sender = _ResponseSender(send, request_id)
        try:
            state["role"] = self._access.authenticate_request(method, headers)
            if method == "POST" and (match := PREDICT_URL_PATTERN.fullmatch(scope["raw_path"])):
                await self._run_predict_route(match[1], scope, receive, sender.send_message)
            else:
                with structlog.contextvars.bound_contextvars(request_id=request_id.decode()):
                    await self._app(scope, receive, sender.send_message)
            if sender.large_body:
                if _get_operation(scope) not in MUTATING_OPERATIONS:
                    self._body_writer.check_capacity(len(sender.large_body))
                await sender.send_large_body(self._body_writer, state["abort_connection"])
        except ClientDisconnect:
            sender.status = CLIENT_CLOSED_STATUS
        except (Exception, CancelledError) as error:
            response, sender.large_body = _handle_error(error, path, request_id), b""
            if not sender.status:
                await response(scope, receive, partial(sender.send_message, can_defer=False))
        operation = _get_operation(scope)
        return self._record_request(operation, method, path, request_id, sender.status, start_time)

    def reject_request(self, error: GapfieldError, send_response: ResponseCallback) -> None:
        """Respond to a connection or request that neither transport accepts."""
        response, request_id = build_error_response(error, ""), next(self._request_ids)
        self._record_request("other", "", "", request_id, response.status_code, perf_counter())
        headers = _add_common_headers(response.raw_headers, request_id)
        send_response(response.status_code, headers, bytes(response.body))

    def match_fast_path(
        self, method: bytes, url: bytes, headers: Headers
    ) -> FastPathRequest | None:
        """Return a request to buffer, if its line and headers qualify for the fast path."""
        if method != b"POST" or not (match := PREDICT_URL_PATTERN.fullmatch(url)):
            return None
        media_type = headers.get(b"content-type", b"").decode("latin-1")
        if (
            0 < int(headers.get(b"content-length", 0)) <= self._max_fast_path_bytes
            and ASGI_ONLY_HEADERS.isdisjoint(headers)
            and not is_multipart(media_type)
            and negotiate_format(headers.get(b"accept", b"")) == "json"
        ):
            return FastPathRequest(match[1].decode(), match[2], headers, media_type, [])
        return None

    def enqueue_prediction(self, request: FastPathRequest, send_response: ResponseCallback) -> bool:
        """Schedule a complete request. Return False, with no effect, if it must use ASGI."""
        start_time = perf_counter()
        reference, query_string, headers, media_type, chunks = request
        upload = Upload(b"".join(chunks), media_type)
        try:
            check_role(self._access.authenticate_request("POST", headers), Role.PREDICT)
            if query_string:
                query = QueryParams(query_string).multi_items()
                upload.fields = parse_parameters(PredictRequest, query)
        except GapfieldError:
            return False
        job = PredictJob(upload)
        if (model := self._queries.get_inline_model(reference, job)) is None:
            return False
        if not self._queues:
            get_running_loop().call_soon(self._run_queued_predictions)
        prediction = _QueuedPrediction(
            job, self._get_request_id(headers), start_time, send_response
        )
        self._queues[reference, model].append(prediction)
        return True

    async def _run_predict_route(
        self, reference: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        scope["app"], scope["route"] = self._app, PREDICT_ROUTE
        check_role(scope["state"]["role"], Role.PREDICT)
        context = build_context(Request(scope, receive))
        response = await predict_records(reference.decode(), context)
        await response(scope, receive, send)

    def _run_queued_predictions(self) -> None:
        queues, self._queues = self._queues, defaultdict(list)
        for (reference, model), queue in queues.items():
            path = f"/models/{reference}/predict"
            for start in range(0, len(queue), MAX_BATCH_SIZE):
                batch = queue[start : start + MAX_BATCH_SIZE]
                jobs = [prediction.job for prediction in batch]
                results = self._queries.run_inline_batch(reference, model, jobs)
                for prediction, result in zip(batch, results, strict=True):
                    self._send_result(prediction, result, path)

    def _send_result(
        self, prediction: _QueuedPrediction, result: QueryResult | Exception, path: str
    ) -> None:
        _, request_id, start_time, send_response = prediction
        if isinstance(result, QueryResult):
            status, body = 200, result.body
            headers = [(b"content-length", b"%d" % len(body)), JSON_HEADER]
        else:
            response = _handle_error(result, path, request_id)
            status, headers, body = response.status_code, response.raw_headers, bytes(response.body)
        self._record_request("predict", "POST", path, request_id, status, start_time)
        send_response(status, _add_common_headers(headers, request_id), body)

    def _get_request_id(self, headers: Headers) -> bytes:
        header = headers.get(b"x-request-id")
        if header and REQUEST_ID_PATTERN.fullmatch(header):
            return header
        return next(self._request_ids)

    def _record_request(
        self,
        operation: str,
        method: str,
        path: str,
        request_id: bytes,
        status: int,
        start_time: float,
    ) -> None:
        seconds = perf_counter() - start_time
        self._metrics.observe_request(operation, status, seconds)
        if self._is_debug or (operation, status) not in DEBUG_LEVEL_RESPONSES:
            # The query string and the error detail are not logged: both may contain cell values.
            log.info(
                "request",
                request_id=request_id.decode(),
                method=method,
                path=path[:200],
                status=status,
                milliseconds=round(seconds * 1000, 2),
            )


def _get_operation(scope: Scope) -> str:
    return getattr(scope.get("route"), "name", "other")


def _add_common_headers(headers: Iterable[tuple[bytes, bytes]], request_id: bytes) -> HeaderList:
    return [*headers, (b"x-request-id", request_id), NOSNIFF_HEADER]


def _handle_error(error: Exception | CancelledError, path: str, request_id: bytes) -> Response:
    if isinstance(error, CancelledError):  # by uvicorn, after the graceful shutdown timeout
        error = BusyError("The service is shutting down. Retry the request.")
    if not isinstance(error, GapfieldError):
        log.error("fault", request_id=request_id.decode(), trace=format_traceback(error))
    return build_error_response(error, path)
