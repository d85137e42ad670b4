"""Conversion of a command's flags and files to requests, tables and models."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from gapfield.app.cli import format_flag
from gapfield.app.formats.json_reader import parse_json
from gapfield.app.formats.registry import decompress_body
from gapfield.app.formats.streaming import Batches, read_batches
from gapfield.app.service.requests import FitRequest, QueryRequest, TableRequest, get_syntaxes
from gapfield.app.service.uploads import Upload
from gapfield.app.settings import LimitSettings
from gapfield.core.errors import InputError
from gapfield.core.json_model import parse_request
from gapfield.core.model.fitted_model import Model, Records
from gapfield.core.model.fitting import FitJob, prepare_fit
from gapfield.core.model.model_file import MAGIC, ModelFile
from gapfield.core.options import FileOptions, Syntax, get_options
from gapfield.core.table.limits import Bounds, Limits
from gapfield.core.table.names import NameIndex
from gapfield.core.table.schema import Schema

Flags = Mapping[str, Any]
"""Values by parameter name. The value of an omitted flag is `None` or `()`."""
RequestT = TypeVar("RequestT", bound=TableRequest)
QueryRequestT = TypeVar("QueryRequestT", bound=QueryRequest)

REQUEST_LIMITS = ("max_predict_bytes", "max_records", "max_memberships", "max_explain_records")


def load_limits() -> Limits:
    """Return the configured limits, without the per-request ones that only protect a service."""
    unlimited: dict[str, Any] = dict.fromkeys(REQUEST_LIMITS, sys.maxsize)
    return replace(LimitSettings.from_environment().limits, **unlimited)


def _drop_omitted_flags(flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def check_applicable_flags(flags: Flags, applicable_names: Iterable[str], context: str) -> None:
    if names := _drop_omitted_flags(flags).keys() - set(applicable_names):
        raise InputError(f"{format_flag(min(names))} is not applicable {context}.")


def parse_flags(request_type: type[RequestT], flags: Flags) -> RequestT:
    """Validate the flags that are parameters of `request_type`."""
    return parse_request(request_type, _decode_flags(request_type, flags))


def _decode_flags(request_type: type[TableRequest], flags: Flags) -> dict[str, Any]:
    """Convert those flags to the values that a JSON body would contain."""
    syntaxes, parameters = get_syntaxes(request_type), {}
    for name, value in _drop_omitted_flags(flags).items():
        match syntaxes.get(name):
            case Syntax.OBJECT:
                parameters[name] = _parse_pairs(name, value)
            case Syntax.LIST | Syntax.COLUMN_LIST:
                parameters |= request_type.decode_parameters([(name, text) for text in value])
            case Syntax.SCALAR | Syntax.COLUMN:
                parameters[name] = value
    return parameters


def _parse_pairs(parameter: str, texts: Iterable[str]) -> dict[str, Any]:
    """Merge the values of a repeated flag. Each is NAME=VALUE, or a JSON object as in the API."""
    pairs: dict[str, Any] = {}
    for text in texts:
        name, separator, value = text.rpartition("=")
        if isinstance(json_value := _parse_json_or_text(text), dict):
            pairs |= json_value
        elif separator:
            pairs[name] = _parse_json_or_text(value)
        else:
            raise InputError(
                f"Invalid {format_flag(parameter)}: expected NAME=VALUE, got {text!r}."
            )
    return pairs


def _parse_json_or_text(text: str) -> Any:
    try:
        return parse_json(text.encode())
    except InputError:
        return text


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Prefix the message of any `InputError` with `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error.detail}") from None


def is_model_file(path: Path) -> bool:
    """Test the suffix, then the header. A pipe is not read, because that would consume it."""
    if ".gapfield" in path.suffixes[-2:] and path.suffix in (".gapfield", ".gz"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(len(MAGIC) + 4)
    return header.startswith(MAGIC) and header.endswith(b"\0")


def read_model(path: Path, limits: Limits, with_dataset: bool = False) -> Model:
    file = ModelFile.from_bytes(decompress_body(path.read_bytes(), limits.queries), str(path))
    with prefix_errors(path):
        return Model.from_export(file) if with_dataset else Model.from_file(file)


def read_table(
    path: Path,
    request_type: type[RequestT],
    flags: Flags,
    bounds: Bounds,
    expected_names: NameIndex | None = None,
) -> tuple[RequestT, Records]:
    parameters = _decode_flags(request_type, flags)
    parse_request(request_type, parameters)  # An invalid flag is reported without the path.
    with prefix_errors(path):
        bounds.check_bytes(path.stat().st_size)
        upload = Upload(path.read_bytes(), None, path.name, parameters)
        request, records = upload.read(request_type, bounds, expected_names)
        if records is None:
            raise InputError("The file contains no table.")
    return request, records


def read_fit_job(path: Path, flags: Flags, limits: Limits, like: Model | None = None) -> FitJob:
    if is_model_file(path):
        raise InputError(f"{path}: Expected a table to fit, got a model file.")
    expected_names = like.binder.names if like else None
    request, records = read_table(path, FitRequest, flags, limits.training, expected_names)
    with prefix_errors(path):
        return prepare_fit(
            records,
            request.rules,
            limits,
            name=request.name or path.name,
            method=request.method,
            options=request.options,
            like=like,
        )


def read_queries(
    path: Path, request_type: type[QueryRequestT], flags: Flags, limits: Limits, schema: Schema
) -> tuple[QueryRequestT, Batches]:
    """Stream a file. The first batch is read eagerly, so that an unreadable file fails early."""
    request = parse_flags(request_type, flags)
    file_options = request.model_dump(include={option.name for option in get_options(FileOptions)})
    batches = read_batches(path, limits.queries, expected=NameIndex(schema.names), **file_options)
    with prefix_errors(path):
        first_batch = next(batches)
    return request.split_column_lists(first_batch[0].columns), chain([first_batch], batches)
