"""The base class and scalar types of JSON documents, and the validation of request parameters."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, WithJsonSchema
from pydantic_core import ErrorDetails
from typing_extensions import TypeAliasType

from gapfield.core.errors import BadCell, ErrorCode, InputError
from gapfield.core.table.names import format_value

ModelT = TypeVar("ModelT", bound=BaseModel)

Scalar = bool | int | float | str
SCALAR_TYPES = ["string", "number", "boolean"]
Label = TypeAliasType("Label", Annotated[Scalar, WithJsonSchema({"type": SCALAR_TYPES})])
Cell = TypeAliasType(
    "Cell", Annotated[Scalar | None, WithJsonSchema({"type": [*SCALAR_TYPES, "null"]})]
)
Record = TypeAliasType("Record", dict[str, Cell])
"""Values by field name."""
Memberships = TypeAliasType("Memberships", dict[str, float])
"""Values by class name."""


class JsonModel(BaseModel):
    """An immutable JSON object. Fields that are `None` are omitted from it."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def to_json(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def parse_request(model_type: type[ModelT], parameters: object, prefix: str = "") -> ModelT:
    """Validate `parameters` as a `model_type`. In errors, `prefix` precedes each name."""
    try:
        return model_type.model_validate(parameters)
    except ValidationError as error:
        raise _to_input_error(error, model_type, prefix) from None


def _to_input_error(error: ValidationError, model_type: type[BaseModel], prefix: str) -> InputError:
    # An unknown name comes first, because a misspelling often causes the other errors.
    details = sorted(error.errors(include_url=False), key=_is_known_parameter)
    expected_names = ", ".join(model_type.model_fields) or "none"
    messages: dict[str, str] = {}
    for detail in details:
        name = prefix + str(detail["loc"][0] if detail["loc"] else "body")
        is_known = _is_known_parameter(detail)
        messages.setdefault(name, detail["msg"] if is_known else f"Expected: {expected_names}")
    cells = [BadCell(None, name, message) for name, message in messages.items()]
    first, (name, message) = details[0], next(iter(messages.items()))
    if not _is_known_parameter(first):
        message = f"Unknown parameter {format_value(name)}. {message}."
        return InputError(message, cells, code=ErrorCode.UNKNOWN_PARAMETER, parameter=name)
    actual = "" if first["type"] == "missing" else f", got {format_value(first['input'])}"
    return InputError(
        f"Invalid parameter {format_value(name)}: {message}{actual}.",
        cells,
        code=ErrorCode.INVALID_PARAMETER,
        parameter=name if first["loc"] else None,
    )


def _is_known_parameter(detail: ErrorDetails) -> bool:
    return detail["type"] != "extra_forbidden"
