"""A subclass of uvicorn's HTTP protocol, for what neither its options nor ASGI provide.

- It limits the connection count, the header size, and the time to send headers or read a response.
- It stops reading and parsing while pipelined requests are queued.
- It validates `Host` and combines repeated headers, before either transport sees a request.
- It responds to invalid input only after the responses to the preceding requests.
- It interrupts a request's work when the client disconnects.
- It sends small predictions through the gateway's fast path.
- It keeps the body of a request with an `Upgrade` header, which uvicorn's parser discards. Java's
  HttpClient and `curl --http2` send that header.

The base class is private to uvicorn. tests/http/test_uvicorn.py checks what this module assumes.
"""

import asyncio
import re
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gapfield.app.errors import BusyError
from gapfield.app.http.access import Headers
from gapfield.app.http.gateway import FastPathRequest, Gateway, HeaderList
from gapfield.app.http.responses import HeadersTooLargeError, MalformedRequestError
from gapfield.app.service.workers import Interruptible
from gapfield.core.errors import GapfieldError

MAX_HEADER_BYTES = 64 << 10
MAX_HEADER_SECONDS = 20
KEEP_ALIVE_SECONDS = 75  # longer than a proxy's typical 60, so that the proxy closes first
CHECKS_PER_TIMEOUT = 4
MIN_PARSE_BYTES = 1024
"""The parser cannot pause, so it gets slices. This size limits the requests that one can queue."""
HOST_PATTERN = re.compile(rb"[\w.:\[\]~%!$&'()*+,;=-]*")
STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}


@dataclass
class ConnectionLimits:
    """Shared by the connections of one process."""

    max_connections: int
    timeout_seconds: float
    idle_connections: OrderedDict["Connection", None] = field(default_factory=OrderedDict)
    """Connections that are waiting for their client, least recently active first."""


class _FlowControl(FlowControl):
    """uvicorn resumes reading for each request that it starts, however many are queued."""

    is_blocked = False

    def resume_reading(self) -> None:
        if self.read_paused and not self.is_blocked:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """Adds two entries to `scope["state"]`.

    `disconnect_listeners` are interrupted on disconnect, and `abort_connection` causes one.
    """

    flow: _FlowControl

    def __init__(self, limits: ConnectionLimits, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._limits = limits
        self._idle_connections = limits.idle_connections
        self._disconnect_listeners: set[Interruptible] = set()
        self._header_timeout = min(limits.timeout_seconds, MAX_HEADER_SECONDS)
        self._header_bytes = self._unsent_bytes = self._unread_body_bytes = 0
        self._header_start_time, self._last_write_time = self.loop.time(), 0.0
        self._gateway = cast(Gateway, self.app)
        self._fast_request: FastPathRequest | None = None
        # One fast-path request at a time, so that pipelining cannot starve other connections.
        self._has_queued_prediction = False
        # uvicorn's `cycle` is the last request that was parsed, which may still be queued.
        self._running_cycle: RequestResponseCycle | None = None
        self._unparsed_data = b""
        self._valid_host: bytes | None = None
        self._error: GapfieldError | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _FlowControl(transport)
        self.app_state = self.app_state | {
            "disconnect_listeners": self._disconnect_listeners,
            "abort_connection": transport.abort,
        }
        self._schedule_timeout_check()
        if len(self.connections) > (limit := self._limits.max_connections):
            if not self._idle_connections:
                detail = f"The service is at its limit of {limit:,} connections"
                self._error = BusyError(f"{detail} (GAPFIELD_MAX_CONNECTIONS).")
                self.loop.call_soon(self._send_error_if_idle)
                return
            self._idle_connections.popitem(last=False)[0].transport.abort()
        self._idle_connections[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        self._idle_connections.pop(self, None)
        self._unparsed_data = b""
        self.pipeline.clear()
        self._interrupt_running_request()

    def data_received(self, data: bytes) -> None:
        if self._unparsed_data:
            data, self._unparsed_data = self._unparsed_data + data, b""
        while data and not (self.pipeline or self._error):
            min_size = self._unread_body_bytes + MIN_PARSE_BYTES
            if len(data) <= min_size or (index := data.find(b"\r\n\r\n", min_size)) < 0:
                data_slice, data = data, b""
            else:
                data_slice, data = data[: index + 4], data[index + 4 :]
            self._parse_slice(data_slice)
        if self.pipeline and not self._error:
            self._unparsed_data, self.flow.is_blocked = data, True
            self.flow.pause_reading()
        elif self in self._idle_connections:
            self._idle_connections.move_to_end(self)

    def resume_writing(self) -> None:
        self._last_write_time = self.loop.time()
        super().resume_writing()

    def on_headers_complete(self) -> None:
        if self._header_bytes > MAX_HEADER_BYTES and len(self._encode_headers()) > MAX_HEADER_BYTES:
            raise HttpParserError
        self._header_bytes = 0
        headers = dict(self.headers)
        if len(headers) < len(self.headers):
            headers = _combine_headers(self.headers)
        if (host := headers.get(b"host", b"")) != self._valid_host:
            _check_host(headers.get(b"host"), self.parser.get_http_version())
            self._valid_host = host or None
        self._unread_body_bytes = int(headers.get(b"content-length", 0))
        if not (self._has_queued_prediction or self._has_asgi_request() or self.flow.write_paused):
            method = self.parser.get_method()
            self._fast_request = self._gateway.match_fast_path(method, self.url, headers)
        if not self._fast_request:
            self._start_asgi_request(headers)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._unread_body_bytes:
            self._unread_body_bytes -= len(body)
        if self._fast_request:
            self._fast_request.chunks.append(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if self._fast_request:
            keep_alive = self.parser.get_http_version() != "1.0" and self.parser.should_keep_alive()
            send_response = partial(self._write_response, keep_alive)
            if self._gateway.enqueue_prediction(self._fast_request, send_response):
                self._fast_request, self._has_queued_prediction = None, True
                return
            self._leave_fast_path()
        super().on_message_complete()
        if self._has_asgi_request():
            self._idle_connections.pop(self, None)
            if not self.pipeline:
                self.flow.resume_reading()  # a paused transport does not detect a disconnect

    def on_response_complete(self) -> None:
        self._last_write_time, self._running_cycle = self.loop.time(), None
        if self.transport.is_closing():
            return
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())
        else:
            self._idle_connections[self] = None
            self._send_error_if_idle()
        if not self.pipeline:
            self.flow.is_blocked = False
            if self._unparsed_data:
                self.data_received(b"")
            self.flow.resume_reading()

    def shutdown(self) -> None:
        self._leave_fast_path()
        if self._has_queued_prediction:
            self.loop.call_soon(self.shutdown)
        elif self._running_cycle:
            self._running_cycle.keep_alive = False
        else:
            super().shutdown()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running_cycle = cycle
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """While this is true, uvicorn does not pass the request to the application."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def _has_asgi_request(self) -> bool:
        return self._running_cycle is not None

    def _start_asgi_request(self, headers: Headers) -> None:
        self.scope["headers"] = [*headers.items()]  # a copy, to which the parser adds no trailers
        super().on_headers_complete()

    def _interrupt_running_request(self) -> None:
        if cycle := self._running_cycle:
            self._running_cycle, cycle.disconnected = None, True
            cycle.message_event.set()
        for listener in self._disconnect_listeners:
            listener.interrupt(ClientDisconnect())

    def _leave_fast_path(self) -> None:
        """Pass the buffered request, if any, to the ASGI application."""
        if request := self._fast_request:
            self._fast_request = None
            self._start_asgi_request(request.headers)
            super().on_body(b"".join(request.chunks))

    def _parse_slice(self, data: bytes) -> None:
        if not self._header_bytes:
            self._header_start_time = self.loop.time()
        self._header_bytes += len(data)  # the parser's callbacks reset this after the headers
        try:
            self._feed_parser(data)
        except HttpParserError as error:
            if isinstance(cause := error.__context__, MalformedRequestError):
                return self._reject_input(cause)
            if self._header_bytes <= MAX_HEADER_BYTES or not isinstance(cause, HttpParserError):
                return self._reject_input(MalformedRequestError("The request is not valid HTTP."))
        if self._header_bytes > MAX_HEADER_BYTES:
            detail = f"The request line and headers exceed the limit of {MAX_HEADER_BYTES:,} bytes."
            self._reject_input(HeadersTooLargeError(detail))
        return None

    def _feed_parser(self, data: bytes) -> None:
        """Parse `data`. A request with an `Upgrade` header is parsed again without it."""
        while True:
            try:
                return self.parser.feed_data(data)
            except HttpParserUpgrade as upgrade:
                if not self._should_upgrade():
                    return None
                data = self._encode_headers(exclude=b"upgrade") + data[upgrade.args[0] :]
                self.parser = HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as in uvicorn

    def _encode_headers(self, exclude: bytes = b"") -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != exclude]
        return b"\r\n".join([*lines, b"", b""])

    def _schedule_timeout_check(self) -> None:
        """A periodic timer per connection is cheaper than a timer per request."""
        interval = self._header_timeout / CHECKS_PER_TIMEOUT
        self._timer = self.loop.call_later(interval, self._check_timeouts)

    def _check_timeouts(self) -> None:
        self._leave_fast_path()
        now, unsent_bytes = self.loop.time(), self.transport.get_write_buffer_size()
        if unsent_bytes != self._unsent_bytes:
            self._unsent_bytes, self._last_write_time = unsent_bytes, now
        if unsent_bytes:
            deadline = self._last_write_time + self._limits.timeout_seconds
        elif self._has_asgi_request():
            deadline = now  # `BodyReader` enforces the timeout of an incomplete body
        elif self._header_bytes or not self._last_write_time:
            deadline = self._header_start_time + self._header_timeout
        else:
            deadline = self._last_write_time + KEEP_ALIVE_SECONDS
        if now > deadline:
            self.transport.abort()
        else:
            self._schedule_timeout_check()

    def _reject_input(self, error: GapfieldError) -> None:
        """Discard all further input, and any request whose body is incomplete."""
        self._error, self._fast_request = error, None
        if self.cycle is not None and self.cycle.more_body:
            if self.pipeline:
                self.pipeline.popleft()
            elif self._has_asgi_request():
                if self.cycle.response_started:
                    self.transport.close()
                self._interrupt_running_request()
        self.loop.call_soon(self._send_error_if_idle)  # after any queued prediction

    def _send_error_if_idle(self) -> None:
        if self._error and not (self._has_asgi_request() or self.transport.is_closing()):
            self._gateway.reject_request(self._error, partial(self._write_response, False))

    def _write_response(
        self, keep_alive: bool, status: int, headers: HeaderList, body: bytes
    ) -> None:
        """Send the headers and the body in one write, and so in one packet."""
        lines = b"\r\n".join(map(b": ".join, self.server_state.default_headers + headers))
        terminator = b"\r\n\r\n" if keep_alive else b"\r\nconnection: close\r\n\r\n"
        self._last_write_time, self._has_queued_prediction = self.loop.time(), False
        if not self.transport.is_closing():
            self.transport.write(b"".join((STATUS_LINES[status], lines, terminator, body)))
        if not keep_alive:
            self.transport.close()


def _combine_headers(header_list: HeaderList) -> dict[bytes, bytes]:
    """Join the distinct values of a repeated header with commas, as in RFC 9110, section 5.3."""
    values: dict[bytes, list[bytes]] = {}
    for name, value in header_list:
        values.setdefault(name, []).append(value)
    if (host_count := len(values.get(b"host", ()))) > 1:
        raise MalformedRequestError(f"Expected one Host header, got {host_count}.")
    return {name: b", ".join(dict.fromkeys(lines)) for name, lines in values.items()}


def _check_host(host: bytes | None, http_version: str) -> None:
    """RFC 9112, section 3.2."""
    if host is None:
        if http_version == "1.1":
            raise MalformedRequestError("Expected one Host header, got none.")
    elif not HOST_PATTERN.fullmatch(host):
        raise MalformedRequestError("Expected a host name and optional port in the Host header.")
