"""The model file format, for the store and for exports.

    "gapfield" | format (4 bytes) | body length (8) | SHA-256 of header and body (32) | body

Numbers are little-endian. The body is safetensors: the model's arrays, and byte arrays with the
JSON metadata and, in an export, the dataset. It contains no executable code.
"""

import hashlib
import struct
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pydantic_core
import safetensors.numpy
from pydantic import TypeAdapter

from gapfield.core.arrays import Arrays
from gapfield.core.errors import DamagedModelError
from gapfield.core.table.dataset import Dataset

MAGIC = b"gapfield"
FORMAT_VERSION = 4
HEADER = struct.Struct("<8sIQ")
BODY_OFFSET = HEADER.size + hashlib.sha256().digest_size
METADATA_KEY = ".metadata"
DATASET_KEY = ".dataset"

_METADATA_ADAPTER = TypeAdapter(dict[str, Any])


@dataclass(frozen=True)
class ModelFile:
    metadata: dict[str, Any]
    arrays: Arrays
    dataset: bytes | None = None
    version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        """Serialize deterministically."""
        # safetensors ignores strides.
        tensors = {name: np.require(array, requirements="C") for name, array in self.arrays.items()}
        tensors[METADATA_KEY] = np.frombuffer(pydantic_core.to_json(self.metadata), np.uint8)
        if self.dataset is not None:
            tensors[DATASET_KEY] = np.frombuffer(self.dataset, np.uint8)
        body = safetensors.numpy.save(tensors)
        header = HEADER.pack(MAGIC, self.version, len(body))
        return b"".join((header, _compute_checksum(header, body), body))

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The model file") -> Self:
        """Parse untrusted bytes. The caller must still validate the arrays' contents."""
        version = _validate_header(data, name)
        try:
            arrays = safetensors.numpy.load(data[BODY_OFFSET:])
            metadata = _METADATA_ADAPTER.validate_json(arrays.pop(METADATA_KEY).tobytes())
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise DamagedModelError(f"{name} is corrupt: its body cannot be read.") from error
        dataset = arrays.pop(DATASET_KEY, None)
        return cls(metadata, arrays, None if dataset is None else dataset.tobytes(), version)

    def read_dataset(self) -> Dataset:
        if self.dataset is None:
            message = (
                "A model file of format 1 must contain its training rows. Use an unmodified one."
            )
            raise DamagedModelError(message)
        return Dataset.from_bytes(self.dataset)

    def replace_name(self, name: str | None) -> Self:
        """Return a copy whose card has the name `name`, or no name."""
        card = {key: value for key, value in self.metadata["card"].items() if key != "name"}
        if name:
            card["name"] = name
        return replace(self, metadata=self.metadata | {"card": card})


def _validate_header(data: bytes, name: str) -> int:
    """Check the magic number, format, length and checksum, and return the format."""
    if not data or not MAGIC.startswith(data[: len(MAGIC)]):
        raise DamagedModelError(f"{name} is not a gapfield model: it must start with {MAGIC!r}.")
    if len(data) < BODY_OFFSET:
        raise DamagedModelError(
            f"{name} is truncated: expected a header of {BODY_OFFSET} bytes, got {len(data)}."
        )
    _, version, body_length = HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise DamagedModelError(
            f"{name} has a newer format: expected at most {FORMAT_VERSION}, got {version}. "
            "Upgrade gapfield."
        )
    if len(data) < (size := BODY_OFFSET + body_length):
        raise DamagedModelError(f"{name} is truncated: expected {size:,} bytes, got {len(data):,}.")
    view = memoryview(data)
    checksum = _compute_checksum(view[: HEADER.size], view[BODY_OFFSET:])
    if checksum != view[HEADER.size : BODY_OFFSET]:
        raise DamagedModelError(f"{name} is corrupt: its checksum does not match.")
    return int(version)


def _compute_checksum(header: bytes | memoryview, body: bytes | memoryview) -> bytes:
    checksum = hashlib.sha256(header)
    checksum.update(body)
    return checksum.digest()
