"""An inference request: a JSON object, followed by the data of its binary tensors in order."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gapfield.app.formats.json_reader import parse_json
from gapfield.core.errors import ErrorCode, InputError, LimitError
from gapfield.core.table.limits import Limits
from gapfield.core.table.names import format_value

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
Size = Annotated[int, Field(ge=0, lt=2**63)]


class _Message(BaseModel):
    """Unknown keys are ignored, because clients add their own."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


class _InputParameters(_Message):
    binary_data_size: Size | None = None


class InputTensor(_Message):
    name: str
    shape: list[Size] = Field(max_length=8)
    datatype: str
    parameters: _InputParameters | None = None
    data: list[Any] | None = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None

    def build_error(self, predicate: str) -> InputError:
        return _build_parameter_error(
            "inputs", f"The tensor {format_value(self.name)} {predicate}."
        )


class _OutputParameters(_Message):
    binary_data: bool | None = None
    classification: int | None = None
    shared_memory_region: str | None = None


class _RequestedOutput(_Message):
    name: str
    parameters: _OutputParameters | None = None


class InferenceRequest(_Message):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[InputTensor] = Field(min_length=1, fail_fast=True)
    outputs: Annotated[list[_RequestedOutput], Field(fail_fast=True)] | None = None

    @classmethod
    def from_json(cls, text: bytes, limits: Limits, feature_count: int) -> Self:
        # Nested tensor data has one list per value, whereas a table has one per record.
        nested_limits = replace(limits, max_records=limits.max_records * feature_count)
        try:
            fields = parse_json(text, nested_limits.queries)
        except LimitError:
            raise LimitError(
                f"The request exceeds the limit of {limits.max_records:,} records "
                f"(GAPFIELD_MAX_RECORDS) or {limits.max_cells:,} cells (GAPFIELD_MAX_CELLS)."
            ) from None
        if not isinstance(fields, dict):
            raise InputError("Expected a JSON object with 'inputs' as the body.")
        for tensors in (fields.get("inputs"), fields.get("outputs")):
            if isinstance(tensors, list):
                limits.check_limit("max_columns", len(tensors))
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first_error = error.errors(include_input=False)[0]
            path = ".".join(map(str, first_error["loc"]))
            detail = f"Invalid parameter {format_value(path)}: {first_error['msg']}."
            raise _build_parameter_error(path, detail) from None

    def count_records(self) -> int:
        """Validate the tensors' shapes and names, and return their common length."""
        first, names = self.inputs[0], set()
        for tensor in self.inputs:
            if not tensor.shape or tensor.shape[1:] not in ([], [1]):
                raise tensor.build_error(
                    f"has the shape {tensor.shape}; expected one tensor for each feature, with "
                    "the feature's name and the shape [records] or [records, 1]"
                )
            if tensor.shape[0] != first.shape[0]:
                raise tensor.build_error(
                    f"has {tensor.shape[0]:,} records, but {format_value(first.name)} has "
                    f"{first.shape[0]:,}"
                )
            if tensor.name in names:
                raise tensor.build_error("occurs more than once")
            names.add(tensor.name)
        return first.shape[0]

    def split_binary_data(self, binary_data: memoryview) -> list[memoryview]:
        """Return each input tensor's slice of the bytes that follow the JSON."""
        buffers, end = [], 0
        for tensor in self.inputs:
            if (tensor.binary_size is None) == (tensor.data is None):
                raise tensor.build_error("needs either 'data' or the parameter 'binary_data_size'")
            start, end = end, end + (tensor.binary_size or 0)
            buffers.append(binary_data[start:end])
        if end != len(binary_data):
            raise _build_parameter_error(
                "inputs",
                f"The tensors' binary_data_size values sum to {end:,} bytes, but "
                f"{len(binary_data):,} follow the JSON (see the header {JSON_LENGTH_HEADER}).",
            )
        return buffers

    def select_outputs(self, available_names: list[str]) -> dict[str, bool]:
        """Map the name of each output to send to whether it is binary."""
        is_default_binary = (self.parameters or {}).get("binary_data_output") is True
        if not self.outputs:
            return dict.fromkeys(available_names, is_default_binary)
        binary_flags = {}
        for output in self.outputs:
            parameters = output.parameters or _OutputParameters()
            if output.name not in available_names:
                raise _build_parameter_error(
                    "outputs",
                    f"Unknown output {format_value(output.name)}: expected 'label', 'memberships' "
                    "or, with the parameter 'coverage', 'costs' or 'novelty', 'plausible', "
                    "'decision' or 'novelty'.",
                )
            if parameters.classification or parameters.shared_memory_region:
                raise _build_parameter_error(
                    "outputs", "The classification and shared memory extensions are not supported."
                )
            is_binary = parameters.binary_data
            binary_flags[output.name] = is_default_binary if is_binary is None else is_binary
        return binary_flags


def split_body(body: bytes, length_header: str | None) -> tuple[bytes, memoryview]:
    """Return the JSON and the binary data that follows it."""
    length = str(len(body)) if length_header is None else length_header
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise _build_parameter_error(
            JSON_LENGTH_HEADER,
            f"Invalid {JSON_LENGTH_HEADER}: expected the length of the JSON at the start of "
            f"the body, at most {len(body):,} bytes, got {format_value(length)}.",
        )
    return body[: int(length)], memoryview(body)[int(length) :]


def _build_parameter_error(parameter: str, detail: str) -> InputError:
    return InputError(detail, code=ErrorCode.INVALID_PARAMETER, parameter=parameter)
