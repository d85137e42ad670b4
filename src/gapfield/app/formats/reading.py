"""Options and helpers shared by all readers."""

import codecs
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import charset_normalizer

from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import NameIndex, format_value
from gapfield.core.table.raw_table import DecimalMark

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class UnreadableFileError(InputError):
    """A file is corrupt, malformed or in an unsupported format."""

    code = ErrorCode.UNREADABLE_FILE


@dataclass(frozen=True)
class ReadOptions:
    bounds: Bounds
    content_type: str | None = None
    file_name: str | None = None
    header: bool | None = None
    """`None` expects a header, and rejects a first row that looks like data."""
    decimal: DecimalMark | None = None
    expected: NameIndex | None = None
    """Expected column names, which identify the header, the sheet and the JSON orientation."""
    sheet: str | None = None

    def is_expected_name(self, cell: object) -> bool:
        # Digits are no evidence: `3` may equally be a column name, a row name or a value.
        is_name = isinstance(cell, str) and not cell.isdigit()
        return bool(is_name and self.expected and self.expected.find_name(str(cell)))


@contextmanager
def translate_errors(error_types: tuple[type[Exception], ...], message: str) -> Iterator[None]:
    """Re-raise a library's exceptions as `UnreadableFileError`."""
    try:
        yield
    except error_types:
        raise UnreadableFileError(message) from None


def transcode_to_utf8(data: bytes) -> bytes:
    data = data.removeprefix(codecs.BOM_UTF8)
    # A one-byte sample disables the statistical scoring, which misreads short files. The byte-order
    # mark then decides, or else UTF-8 if the whole input is valid UTF-8.
    match = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise UnreadableFileError("The file is not text in UTF-8, UTF-16 or Windows-1252.")
    return data if match.encoding == "utf_8" else str(match).encode()


def extract_zip_members(
    archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], bounds: Bounds
) -> dict[str, bytes]:
    """Check the members' declared sizes against `bounds`, and extract at most those sizes."""
    bounds.check_bytes(sum(member.file_size for member in members))
    contents = {}
    for member in members:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableFileError(
                f"The zip member {format_value(member.filename)} uses compression method "
                f"{member.compress_type}; expected Deflate or no compression."
            )
        with archive.open(member) as file:
            contents[member.filename] = file.read(member.file_size + 1)
    return contents
