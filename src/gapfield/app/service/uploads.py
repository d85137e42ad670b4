"""Request bodies: buffering in memory or on disk, and parsing into parameters and records."""

import asyncio
import math
import mmap
import os
import pickle
from collections.abc import AsyncIterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar

from gapfield.app.errors import BusyError
from gapfield.app.formats.registry import RECORDS_SIGNATURE, read_body
from gapfield.app.service.requests import TableRequest, TrainingTableRequest
from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.json_model import parse_request
from gapfield.core.model.fitted_model import Records
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import NameIndex, format_value
from gapfield.core.table.raw_table import RawTable

RequestT = TypeVar("RequestT", bound=TableRequest)

MAX_SMALL_BODY_BYTES = 128 << 10
MAX_IN_MEMORY_BYTES = 4 << 20


class Spool:
    """Bytes in an unlinked temporary file, which a crash cannot leak. Unpickles as `bytes`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __del__(self) -> None:
        with suppress(OSError):  # Closing retries a failed write.
            self._file.close()

    async def write(self, chunks: list[bytes]) -> None:
        await asyncio.to_thread(self._file.writelines, chunks)
        self._file.flush()

    def __len__(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def __bytes__(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def __reduce__(self) -> tuple[Any, ...]:
        if len(self) <= MAX_IN_MEMORY_BYTES:
            return bytes, (bytes(self),)
        # A memory map goes from the file to the socket without a copy in this process.
        buffer = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return bytes, (pickle.PickleBuffer(buffer),)


def _create_spool() -> Spool:
    return Spool(TemporaryFile())


@contextmanager
def translate_spool_errors() -> Iterator[None]:
    """Raise `BusyError` if the temporary directory is full or missing."""
    try:
        yield
    except OSError as error:
        raise BusyError(f"The service cannot write the table to disk: {error.strerror}.") from None


async def spool_large_content(content: bytes) -> bytes | Spool:
    """Move `content` to disk if it exceeds `MAX_IN_MEMORY_BYTES`."""
    if len(content) <= MAX_IN_MEMORY_BYTES:
        return content
    with translate_spool_errors():
        spool = _create_spool()
        await spool.write([content])
    return spool


async def collect_chunks(chunks: AsyncIterable[bytes]) -> bytes | Spool:
    """Concatenate `chunks` in memory, or on disk if they exceed `MAX_IN_MEMORY_BYTES`."""
    spool, pending_chunks, pending_size = None, [], 0
    async for chunk in chunks:
        pending_chunks.append(chunk)
        pending_size += len(chunk)
        if pending_size > MAX_IN_MEMORY_BYTES:
            spool = spool or _create_spool()
            await spool.write(pending_chunks)
            pending_chunks, pending_size = [], 0
    if spool is None:
        return b"".join(pending_chunks)
    await spool.write(pending_chunks)
    return spool


@dataclass(slots=True)
class Upload:
    content: bytes | Spool
    media_type: str | None = None
    file_name: str | None = None
    fields: Mapping[str, Any] | None = None
    """The parameters from the query string or form."""
    arrival_time: float | None = None
    """The `monotonic` time at which the request began to arrive."""

    @property
    def is_small_json(self) -> bool:
        """Whether the content is uncompressed JSON of at most `MAX_SMALL_BODY_BYTES`."""
        content = self.content
        return (
            isinstance(content, bytes)
            and len(content) <= MAX_SMALL_BODY_BYTES
            and content.lstrip().startswith((b"{", b"["))
        )

    @property
    def max_records(self) -> float:
        """An upper bound on the record count, computed without parsing."""
        content = self.content
        if not isinstance(content, bytes) or len(content) > MAX_SMALL_BODY_BYTES:
            return math.inf
        if RECORDS_SIGNATURE.match(content):
            return content.count(b"{")
        return content.count(b",") + content.count(b"\n") + 1 if self.is_small_json else math.inf

    def read(
        self, request_type: type[RequestT], bounds: Bounds, expected_names: NameIndex | None = None
    ) -> tuple[RequestT, Records]:
        """Parse the parameters and records. `expected_names` are the model's columns."""
        fields = self.fields
        request = parse_request(request_type, fields) if fields else _get_defaults(request_type)
        if not self.content:
            return request, None
        body = read_body(
            bytes(self.content),
            bounds,
            content_type=self.media_type,
            file_name=self.file_name,
            header=request.header,
            decimal=request.decimal,
            sheet=request.sheet,
            expected=expected_names or _get_target_names(request),
        )
        if isinstance(body, RawTable):
            return request.split_column_lists(body.columns), body
        records = body.pop("records", None)
        if records is None and not body.keys() & request_type.model_fields:
            raise InputError(
                'The body has no records. Put them in a list: {"records": [{"age": 63}]}.',
                parameter="records",
            )
        if records is not None and not isinstance(records, list):
            raise InputError(
                f"'records' must be a list of objects, got {type(records).__name__}.",
                parameter="records",
            )
        if fields:
            first_record = next((record for record in records or () if type(record) is dict), {})
            body = _merge_parameters(request.split_column_lists(first_record), body)
        return parse_request(request_type, body) if body else request, records


def _get_target_names(request: TableRequest) -> NameIndex:
    target = request.target if isinstance(request, TrainingTableRequest) else None
    return NameIndex([target] if target else [])


@cache
def _get_defaults(request_type: type[RequestT]) -> RequestT:
    return request_type()


def _merge_parameters(request: TableRequest, body: dict[str, Any]) -> dict[str, Any]:
    query = request.model_dump(exclude_unset=True)
    for name in query.keys() & body.keys():
        if query[name] != body[name]:
            raise InputError(
                f"The body and the query give different values for '{name}': "
                f"{format_value(body[name])} and {format_value(query[name])}.",
                code=ErrorCode.INVALID_PARAMETER,
                parameter=name,
            )
    return query | body
