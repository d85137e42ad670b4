"""Decodes input tensors as table columns, and encodes output tensors as JSON or binary data."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gapfield.app.http.v2.request import InputTensor
from gapfield.core.arrays import Indices
from gapfield.core.errors import InputError
from gapfield.core.kernels.compiler import kernel
from gapfield.core.kernels.decimals import widen_floats
from gapfield.core.table.encoders.base import Feature
from gapfield.core.table.names import format_value
from gapfield.core.table.parsing.numerals import NUMBER_TYPES
from gapfield.core.table.raw_table import Cells, to_list
from gapfield.core.table.schema import ClassLabel, format_label

DTYPES: Mapping[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype("<u2"),
}
SIGNIFICAND_BITS = {"BF16": 8, "FP16": 11, "FP32": 24}
"""Of each floating-point datatype that is narrower than FP64."""
LENGTH_PREFIX_BYTES = 4
"""The size of the little-endian length that precedes each string in a binary tensor."""
MAX_LIST_RECORDS = 200
"""Up to this record count, Python lists are faster than creating Arrow arrays."""
NULL_STRINGS = frozenset({"None", "nan", "<NA>", "NaT"})
"""BYTES has no null, so Python clients send `str(value)` for a missing value."""


def decode_tensor(tensor: InputTensor, buffer: memoryview, feature: Feature | None) -> Cells:
    """Return a tensor's values. `feature` is the feature with the tensor's name, if any."""
    categories = feature.category_names if feature else ()
    if tensor.datatype == "BYTES":
        strings = _decode_strings(tensor, buffer) if tensor.data is None else _flatten_data(tensor)
        return _replace_null_strings(strings, NULL_STRINGS.difference(categories))
    if tensor.datatype not in DTYPES:
        raise tensor.build_error(
            f"has the datatype {format_value(tensor.datatype)}; "
            f"expected {', '.join(DTYPES)} or BYTES"
        )
    if tensor.data is None:
        return _build_numeric_column(tensor, _decode_numbers(tensor, buffer), bool(categories))
    cells = _flatten_data(tensor)
    if tensor.datatype in SIGNIFICAND_BITS and NUMBER_TYPES.issuperset(map(type, cells)):
        with suppress(OverflowError):  # binding rejects such a number and reports its row
            return _build_numeric_column(tensor, np.array(cells, np.float64), bool(categories))
    return cells


def _flatten_data(tensor: InputTensor) -> list[Any]:
    cells = tensor.data or []
    if len(cells) != tensor.shape[0]:
        raise tensor.build_error(f"has {len(cells):,} values for the shape {tensor.shape}")
    if cells and isinstance(cells[0], list):
        return [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell for cell in cells]
    return cells


def _decode_numbers(tensor: InputTensor, buffer: memoryview) -> NDArray[Any]:
    dtype = DTYPES[tensor.datatype]
    if len(buffer) != tensor.shape[0] * dtype.itemsize:
        raise _build_size_error(tensor)
    numbers = np.frombuffer(buffer, dtype)
    if tensor.datatype == "BF16":
        return (numbers.astype(np.uint32) << 16).view(np.float32)
    return np.require(numbers, requirements="A")


def _build_numeric_column(
    tensor: InputTensor, numbers: NDArray[Any], is_categorical: bool
) -> Cells:
    if bit_count := SIGNIFICAND_BITS.get(tensor.datatype):
        numbers, _ = widen_floats(numbers, bit_count)
        if is_categorical and (np.abs(numbers) >= 2**bit_count).any():
            raise tensor.build_error(
                f"has categories of magnitude {2**bit_count:,} or more, which {tensor.datatype} "
                "cannot represent exactly. Send it as FP64, INT64 or BYTES"
            )
    if len(numbers) <= MAX_LIST_RECORDS:
        return numbers.tolist()
    return pa.array(numbers, from_pandas=True)


def _decode_strings(tensor: InputTensor, buffer: memoryview) -> pa.Array:
    record_count = tensor.shape[0]
    if len(buffer) < record_count * LENGTH_PREFIX_BYTES:
        raise _build_size_error(tensor)
    offsets = np.zeros(record_count + 1, np.int64)
    data = np.frombuffer(buffer, np.uint8).copy()
    if not split_strings(data, offsets):
        raise _build_size_error(tensor)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    try:
        return pa.Array.from_buffers(pa.large_binary(), record_count, buffers).cast(pa.string())
    except pa.ArrowInvalid:
        raise tensor.build_error("is not valid UTF-8") from None


@kernel
def split_strings(data: NDArray[np.uint8], offsets: Indices) -> bool:
    """Remove the length prefixes from `data` in place, and store each string's end in `offsets`.

    Return whether `data` contains exactly `len(offsets) - 1` strings.
    """
    read_offset, write_offset = 0, 0
    for string_index in range(1, len(offsets)):
        if read_offset + LENGTH_PREFIX_BYTES > len(data):
            return False
        length = 0
        for index in range(LENGTH_PREFIX_BYTES):
            length |= int(data[read_offset + index]) << (8 * index)
        read_offset += LENGTH_PREFIX_BYTES
        if read_offset + length > len(data):
            return False
        for index in range(length):
            data[write_offset + index] = data[read_offset + index]
        read_offset, write_offset = read_offset + length, write_offset + length
        offsets[string_index] = write_offset
    return read_offset == len(data)


def warm_up_kernels() -> None:
    widen_floats(np.zeros(1))
    split_strings(np.zeros(LENGTH_PREFIX_BYTES, np.uint8), np.zeros(2, np.int64))


def _replace_null_strings(cells: Cells, null_strings: frozenset[str]) -> Cells:
    if isinstance(cells, list) or len(cells) <= MAX_LIST_RECORDS:
        return [
            None if isinstance(cell, str) and cell in null_strings else cell
            for cell in to_list(cells)
        ]
    encoded = pc.dictionary_encode(cells)
    dictionary = _replace_null_strings(encoded.dictionary.to_pylist(), null_strings)
    return pa.DictionaryArray.from_arrays(encoded.indices, pa.array(dictionary, pa.string()))


def _build_size_error(tensor: InputTensor) -> InputError:
    return tensor.build_error(
        f"has {tensor.binary_size:,} bytes, which are not {tensor.shape[0]:,} values of "
        f"{tensor.datatype}"
    )


@dataclass(frozen=True)
class OutputTensor:
    datatype: str
    values: NDArray[Any]
    parameters: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_labels(cls, classes: Sequence[ClassLabel], class_indices: Indices) -> Self:
        """Use the classes' common datatype, or strings if they have none."""
        label_types = set(map(type, classes))
        if label_types == {bool}:
            return cls("BOOL", np.array(classes)[class_indices])
        if label_types <= {int, float}:
            numbers = np.array(classes)
            if numbers.tolist() == list(classes):  # false if an integer lost precision
                datatype = {"i": "INT64", "u": "UINT64", "f": "FP64"}[numbers.dtype.kind]
                return cls(datatype, numbers[class_indices])
        return cls("BYTES", np.array([*map(format_label, classes)], object)[class_indices])

    def to_metadata(self, name: str) -> dict[str, Any]:
        return {
            "name": name,
            "datatype": self.datatype,
            "shape": self.values.shape,
            "parameters": {**self.parameters},
        }

    def to_bytes(self) -> bytes:
        if self.datatype != "BYTES":
            return self.values.tobytes()
        strings = self.values.tolist()
        encodings = {string: _add_length_prefix(string.encode()) for string in set(strings)}
        return b"".join(map(encodings.__getitem__, strings))

    def to_json(self) -> Any:
        return self.values.tolist() if self.datatype == "BYTES" else self.values.ravel()


def encode_response(
    fields: dict[str, Any], tensors: Mapping[str, OutputTensor], binary_flags: Mapping[str, bool]
) -> tuple[bytes, int | None]:
    """Encode the tensors that `binary_flags` names.

    Return the body, and the length of its JSON if binary data follows.
    """
    outputs, buffers = [], []
    for name, is_binary in binary_flags.items():
        outputs.append(output := tensors[name].to_metadata(name))
        if is_binary:
            buffers.append(tensors[name].to_bytes())
            output["parameters"]["binary_data_size"] = len(buffers[-1])
        else:
            output["data"] = tensors[name].to_json()
    text = orjson.dumps(fields | {"outputs": outputs}, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"".join([text, *buffers]), len(text) if buffers else None


def _add_length_prefix(data: bytes) -> bytes:
    return len(data).to_bytes(LENGTH_PREFIX_BYTES, "little") + data
