"""Reading request bodies, with limits on size, transfer rate and total bytes in flight."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Self

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from gapfield.app.http.responses import BodyTimeoutError, UnsupportedEncodingError
from gapfield.app.service.requests import TableRequest
from gapfield.app.service.uploads import Spool, Upload, collect_chunks, translate_spool_errors
from gapfield.app.service.workers import Capacity, Interruptible
from gapfield.app.settings import Settings
from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.json_model import parse_request
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import format_value

Parameters = list[tuple[str, str]]
CONTENT_ENCODINGS = ("identity", "gzip", "x-gzip")
# A body makes progress when it grows both at this rate and by this fraction of its size.
MIN_BYTES_PER_SECOND = 100
MIN_GROWTH_FRACTION = 0.01
FULL_BUDGET_TIMEOUT_SECONDS = 2
CHECK_INTERVAL_SECONDS = 0.5


class BodyReader:
    """Training tables and queries have separate byte budgets, so neither starves the other."""

    def __init__(self, settings: Settings) -> None:
        self.timeout_seconds = settings.upload_pause_seconds
        self.incomplete_bodies: set[RequestBody] = set()
        self.budgets = {
            bounds.byte_limit_name: Capacity(
                max(settings.max_bytes_in_flight, bounds.max_bytes),
                "bytes of request bodies",
                "GAPFIELD_MAX_BYTES_IN_FLIGHT",
            )
            for bounds in (settings.limits.training, settings.limits.queries)
        }

    @property
    def bytes_in_flight(self) -> int:
        return sum(budget.used for budget in self.budgets.values())

    @asynccontextmanager
    async def read_upload(
        self, request: Request, bounds: Bounds, request_type: type[TableRequest] | None = None
    ) -> AsyncIterator[Upload]:
        """Read the body, and validate the query and form parameters as `request_type`."""
        start_time, query = monotonic(), request.query_params.multi_items()
        fields = parse_parameters(request_type, query)  # fail before the client sends the body
        encoding = request.headers.get("content-encoding", "identity")
        if encoding.lower() not in CONTENT_ENCODINGS:
            raise UnsupportedEncodingError(
                f"Unsupported Content-Encoding: expected gzip, got {format_value(encoding)}."
            )
        media_type = request.headers.get("content-type", "")
        bounds.check_bytes(int(request.headers.get("content-length", 0)))
        with RequestBody(self, request, bounds) as body:
            with translate_spool_errors():
                if is_multipart(media_type):
                    form = await _read_form(request, body, bounds)
                    upload = await asyncio.to_thread(_convert_form, form, request_type, query)
                else:
                    upload = Upload(
                        await collect_chunks(body.read_chunks()), media_type, fields=fields
                    )
            upload.arrival_time = start_time
            yield upload

    async def enforce_timeouts(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
            for body in self.find_stalled_bodies(self.timeout_seconds):
                body.abort_request(
                    f"Timed out after {self.timeout_seconds:g} s: the request body stalled or was "
                    "below the minimum transfer rate (GAPFIELD_UPLOAD_PAUSE_SECONDS)."
                )

    def find_stalled_bodies(self, timeout_seconds: float) -> list["RequestBody"]:
        cutoff_time = monotonic() - timeout_seconds
        return [body for body in self.incomplete_bodies if body.progress_time < cutoff_time]


class RequestBody(Interruptible):
    """A context manager that counts a body's bytes as in flight until it exits.

    Its block is interrupted if the body stalls or the client disconnects.
    """

    def __init__(self, reader: BodyReader, request: Request, bounds: Bounds) -> None:
        self.progress_time = monotonic()
        self._progress_size = self._size = 0
        self._reader = reader
        self._budget = reader.budgets[bounds.byte_limit_name]
        self._disconnect_listeners: set[Interruptible] = request.state.disconnect_listeners
        self._receive = request.receive
        self._bounds = bounds

    def __enter__(self) -> Self:
        self._reader.incomplete_bodies.add(self)
        self._disconnect_listeners.add(self)
        return super().__enter__()

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._disconnect_listeners.remove(self)
        self._release_budget()
        super().__exit__(exception_type)

    async def read_chunks(self) -> AsyncGenerator[bytes]:
        while self in self._reader.incomplete_bodies:
            yield await self._read_chunk()

    def abort_request(self, detail: str) -> None:
        self._release_budget()
        self.interrupt(BodyTimeoutError(detail))

    async def _read_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunk: bytes = message["body"]
        size, budget = self._size + len(chunk), self._budget
        self._bounds.check_bytes(size)
        if budget.used + len(chunk) > budget.limit:
            for body in self._reader.find_stalled_bodies(FULL_BUDGET_TIMEOUT_SECONDS):
                if body is not self and body._budget is budget and body._size:
                    body.abort_request(
                        f"Timed out after {FULL_BUDGET_TIMEOUT_SECONDS} s: the request body "
                        "stalled while the service was at GAPFIELD_MAX_BYTES_IN_FLIGHT."
                    )
        budget.acquire(len(chunk))
        self._size = size
        if not message["more_body"]:
            self._reader.incomplete_bodies.remove(self)
        elif size - self._progress_size >= max(
            MIN_BYTES_PER_SECOND * self._reader.timeout_seconds, MIN_GROWTH_FRACTION * size
        ):
            self.progress_time, self._progress_size = monotonic(), size
        return chunk

    def _release_budget(self) -> None:
        self._reader.incomplete_bodies.discard(self)
        self._budget.release(self._size)
        self._size = 0


def is_multipart(media_type: str) -> bool:
    return media_type.lower().startswith("multipart/")


def parse_parameters(
    request_type: type[TableRequest] | None, parameters: Parameters
) -> dict[str, object] | None:
    """Decode query or form parameters as JSON fields, and validate them."""
    if not (request_type and parameters):
        return None
    fields = request_type.decode_parameters(parameters)
    parse_request(request_type, fields)
    return fields


async def _read_form(request: Request, body: RequestBody, bounds: Bounds) -> FormData:
    max_fields = 2 * bounds.limits.max_columns
    parser = MultiPartParser(
        request.headers, body.read_chunks(), max_fields=max_fields, max_part_size=bounds.max_bytes
    )
    try:
        return await parser.parse()
    except MultiPartException as error:
        raise InputError(f"Cannot parse the multipart form. {error.message}") from None


def _convert_form(
    form: FormData, request_type: type[TableRequest] | None, query: Parameters
) -> Upload:
    parts = form.multi_items()
    text_parts = [(name, part) for name, part in parts if isinstance(part, str) and name != "file"]
    files = form.getlist("file")
    if len(files) > 1 or len(text_parts) + len(files) < len(parts):
        raise InputError(
            "Expected one file in the form, in the part 'file', and text in all other parts.",
            code=ErrorCode.INVALID_PARAMETER,
            parameter="file",
        )
    # An empty form field counts as unset.
    fields = parse_parameters(request_type, query + [part for part in text_parts if part[1]])
    file = files[0] if files else ""
    if isinstance(file, UploadFile):
        return Upload(Spool(file.file), file.content_type, file.filename, fields)
    return Upload(file.encode(), fields=fields)
