"""The table formats and their detection. A new format is a reader and an entry in `FORMATS`."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gapfield.app.formats.columnar import read_feather, read_parquet
from gapfield.app.formats.delimited import read_csv, read_csv_blocks
from gapfield.app.formats.json_reader import read_json, read_json_line_blocks, read_json_lines
from gapfield.app.formats.reading import (
    ZIP_ERRORS,
    ReadOptions,
    UnreadableFileError,
    extract_zip_members,
    transcode_to_utf8,
    translate_errors,
)
from gapfield.app.formats.xlsx import read_xlsx
from gapfield.core.table.limits import Bounds
from gapfield.core.table.names import format_values
from gapfield.core.table.raw_table import RawTable

ParsedBody = RawTable | dict[str, Any]
"""A table, or a JSON request object."""


@dataclass(frozen=True)
class Format:
    read: Callable[[bytes, ReadOptions], ParsedBody]
    media_types: tuple[str, ...]
    suffixes: tuple[str, ...]
    signature: re.Pattern[bytes]
    """Matches the start of a file in this format."""
    is_text: bool = True
    read_blocks: Callable[[Iterable[bytes], ReadOptions], Iterator[RawTable]] | None = None
    """Set for text formats that can be read in blocks of lines."""


GZIP_SIGNATURE = b"\x1f\x8b"
GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
CORRUPT_GZIP_MESSAGE = "The gzip data is corrupt or truncated. Send the file again."
RECORDS_SIGNATURE = re.compile(rb'\s*(\[\s*\{|\{([^{]{0,4096}?,)?\s*"records"\s*:\s*\[)')
_ZIP_SIGNATURE = b"PK\x03\x04"

PARQUET = Format(
    read_parquet,
    ("application/vnd.apache.parquet",),
    (".parquet",),
    re.compile(rb"PAR1"),
    is_text=False,
)
FEATHER = Format(
    read_feather,
    ("application/vnd.apache.arrow.file",),
    (".feather", ".arrow"),
    re.compile(rb"ARROW1\0"),
    is_text=False,
)
XLSX = Format(
    read_xlsx,
    ("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",),
    (".xlsx",),
    re.compile(_ZIP_SIGNATURE),
    is_text=False,
)
JSON_LINES = Format(
    read_json_lines,
    ("application/x-ndjson", "application/jsonl"),
    (".jsonl", ".ndjson"),
    re.compile(rb"\s*+\{[^\r\n]*\}[ \t]*+[\r\n]\s*+\{"),
    read_blocks=read_json_line_blocks,
)
JSON = Format(
    read_json, ("application/json",), (".json",), re.compile(rb'\s*+(\{\s*+["}]|\[\s*+[\[{\]])')
)
CSV = Format(
    read_csv,
    ("text/csv", "text/tab-separated-values"),
    (".csv", ".tsv"),
    re.compile(rb""),
    read_blocks=read_csv_blocks,
)
FORMATS = (PARQUET, FEATHER, XLSX, JSON_LINES, JSON, CSV)
"""In order of detection."""
MEDIA_TYPES = tuple(media_type for entry in FORMATS for media_type in entry.media_types)

_UNSUPPORTED_SIGNATURES = {
    rb"\xd0\xcf\x11\xe0": "an old Excel (.xls) or password-protected file",
    rb"(?i)(%[^\n]*+\n|\s)*+@relation\s": "an ARFF file",
    rb"(?i)\s*+<(\?xml|!doctype|html)": "an XML or HTML file",
    rb"%PDF-|\x89PNG|\xff\xd8\xff": "a PDF or image file",
    rb'(?:(?:```|//|/\*|#)[^\n]*+\s++)++[\[{][\s{]*+"': "JSON below a comment or a code fence",
    rb"FEA1": "a Feather version 1 file",
    rb"\xff\xff\xff\xff": "an Arrow stream",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compression other than gzip or zip",
}
# By signature: the format, and a function that loads it in Python.
_STATISTICS_SIGNATURES = {
    rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01\x00": ("a Stata file", "pandas.read_stata"),
    rb"\$FL[23]": ("an SPSS file", "pandas.read_spss"),
    rb"\x00{12}\xc2\xea\x81\x60": ("a SAS file", "pandas.read_sas"),
    rb"HEADER RECORD\*{7}LIB": ("a SAS transport file", "pandas.read_sas"),
    rb"RD[XA][23]\n|X\n\x00\x00\x00[\x02\x03]": ("an R data file", "pyreadr.read_r"),
}
# Directories, macOS metadata, hidden files and documentation.
_IGNORED_MEMBER = re.compile(r"(?i)/$|(^|/)(__MACOSX/|\.[^/]*$|(readme|licen[cs]e)(\.txt|\.md)?$)")
_OFFICE_DOCUMENT_MEMBERS = ("[content_types].xml", "xl/workbook.xml", "mimetype")
_FORMAT_ADVICE = "Send CSV, TSV, JSON, JSON Lines, Parquet, Feather or xlsx."
_BLOCK_SIZE = 2**20


def read_body(source: bytes, bounds: Bounds, **read_options: Any) -> ParsedBody:
    """Detect the format of `source` and read it. `read_options` are fields of `ReadOptions`."""
    options = ReadOptions(bounds, **read_options)
    data = decompress_body(source, bounds)
    if _is_json_records(data):
        # Skipping format detection halves the time to read 2,000 records (2.8 ms against 6.3 ms).
        return read_json(data if data.isascii() else transcode_to_utf8(data), options)
    if data.startswith(_ZIP_SIGNATURE) and (member := _extract_single_table(data, bounds)):
        data = decompress_body(member[1], bounds)
        options = replace(options, content_type=None, file_name=member[0])
    detected, declared = _identify_formats(data, options)
    if not detected.is_text:
        return detected.read(data, options)
    data = transcode_to_utf8(data)
    return _select_text_format(data, declared).read(data, options)


def _is_json_records(data: bytes) -> bool:
    if not RECORDS_SIGNATURE.match(data):
        return False
    is_single_line = data.find(b"\n", 0, -1) < 0
    return is_single_line or not JSON_LINES.signature.match(data)


def detect_format(sample: bytes, encoding: str, options: ReadOptions) -> Format:
    """Return the format that `read_body` would choose for a file that starts with `sample`."""
    detected, declared = _identify_formats(sample, options)
    text = sample.decode(encoding, errors="ignore").removeprefix("\ufeff")
    return _select_text_format(text.encode(), declared) if detected.is_text else detected


def _identify_formats(data: bytes, options: ReadOptions) -> tuple[Format, Format | None]:
    """Return the format detected from the signature, and the one that the request declares."""
    if not data or data.isspace():
        raise UnreadableFileError(f"The table is empty. {_FORMAT_ADVICE}")
    sample = data[:_BLOCK_SIZE]
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, sample):
            raise UnreadableFileError(f"Unsupported format: {description}. {_FORMAT_ADVICE}")
    for signature, (description, function) in _STATISTICS_SIGNATURES.items():
        if re.match(signature, sample):
            raise UnreadableFileError(
                f"Unsupported format: {description}. Load it with {function}(), and save the data "
                "frame with to_parquet(), which keeps its categories and missing values."
            )
    detected = next(entry for entry in FORMATS if entry.signature.match(data))
    declared = _find_declared_format(options.content_type, options.file_name)
    if detected.is_text and declared and not declared.is_text:
        raise UnreadableFileError(
            f"The content type or file name declares a {declared.suffixes[0]} file, but the "
            "content is in another format."
        )
    return detected, declared


def _find_declared_format(content_type: str | None, file_name: str | None) -> Format | None:
    media_type = (content_type or "").partition(";")[0].strip().lower()
    name = (file_name or "").lower().removesuffix(".gz")
    by_media_type = (entry for entry in FORMATS if media_type in entry.media_types)
    by_suffix = (entry for entry in FORMATS if name.endswith(entry.suffixes))
    return next(by_media_type, None) or next(by_suffix, None)


def _select_text_format(data: bytes, declared: Format | None) -> Format:
    detected = next(entry for entry in FORMATS if entry.is_text and entry.signature.match(data))
    # Any text matches CSV, and a single line of JSON Lines matches a JSON request.
    is_ambiguous = detected is CSV or (declared is JSON_LINES and data.startswith(b"{"))
    return declared if declared and is_ambiguous else detected


def decompress_body(data: bytes, bounds: Bounds) -> bytes:
    """Decompress `data` if it is gzip, and check its size against `bounds`."""
    bounds.check_bytes(len(data))
    if not data.startswith(GZIP_SIGNATURE):
        return data
    with translate_errors(GZIP_ERRORS, CORRUPT_GZIP_MESSAGE), gzip.open(io.BytesIO(data)) as stream:
        # Measuring first costs a second pass, but a decompression bomb then uses no memory.
        while stream.read(_BLOCK_SIZE):
            bounds.check_bytes(stream.tell())
        size = stream.tell()
        stream.seek(0)
        return stream.read(size)


def _extract_single_table(data: bytes, bounds: Bounds) -> tuple[str, bytes] | None:
    """Return the name and content of the table in a zip archive, or `None` for a workbook."""
    message = "The workbook or zip archive is corrupt, truncated or password-protected."
    with translate_errors(ZIP_ERRORS, message), zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = [file for file in archive.infolist() if not _IGNORED_MEMBER.search(file.filename)]
        if any(file.filename.lower() in _OFFICE_DOCUMENT_MEMBERS for file in files):
            return None
        tables = [file for file in files if _find_declared_format(None, file.filename)] or files
        if len(tables) != 1:
            names = format_values([file.filename for file in tables]) or "no file"
            raise UnreadableFileError(f"The zip archive holds {names}; expected exactly one table.")
        return extract_zip_members(archive, tables, bounds).popitem()
