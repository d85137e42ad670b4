"""Sending large response bodies, with a limit on the total bytes that clients have yet to read."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from starlette.types import Message, Send

from gapfield.app.errors import BusyError
from gapfield.app.http.request_body import FULL_BUDGET_TIMEOUT_SECONDS, MIN_GROWTH_FRACTION

MAX_UNCOUNTED_BYTES = 64 << 10
"""A smaller body is never rejected. A connection buffers about as much in any case."""
CHUNK_BYTES = 256 << 10


@dataclass(eq=False, slots=True)
class _PendingBody:
    size: int
    progress_time: float
    abort_connection: Callable[[], None]


class BodyWriter:
    """Counts a body as in flight until its client has read it or has disconnected."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes_in_flight = 0
        self._max_bytes = max_bytes
        self._pending_bodies: set[_PendingBody] = set()

    def check_capacity(self, size: int) -> None:
        """Disconnect stalled clients if `size` does not fit. A body that is alone always fits."""
        cutoff_time = monotonic() - FULL_BUDGET_TIMEOUT_SECONDS
        while self._pending_bodies and self.bytes_in_flight + size > self._max_bytes:
            body = min(self._pending_bodies, key=lambda body: body.progress_time)
            if body.progress_time > cutoff_time:
                raise BusyError(
                    f"The service is at its limit of {self._max_bytes:,} bytes of response bodies "
                    "(GAPFIELD_MAX_BYTES_IN_FLIGHT). Retry the request."
                )
            self._release_body(body)
            body.abort_connection()

    async def write_response(
        self, start: Message, content: bytes, send: Send, abort_connection: Callable[[], None]
    ) -> None:
        """Send in chunks, because `send` waits only until the previous chunk is written."""
        body, progress_offset = _PendingBody(len(content), monotonic(), abort_connection), 0
        self._pending_bodies.add(body)
        self.bytes_in_flight += body.size
        try:
            await send(start)
            for offset in range(0, body.size, CHUNK_BYTES):
                chunk = content[offset : offset + CHUNK_BYTES]
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                if offset - progress_offset >= MIN_GROWTH_FRACTION * body.size:
                    body.progress_time, progress_offset = monotonic(), offset
            await send({"type": "http.response.body"})
        finally:
            self._release_body(body)

    def _release_body(self, body: _PendingBody) -> None:
        if body in self._pending_bodies:
            self._pending_bodies.remove(body)
            self.bytes_in_flight -= body.size
