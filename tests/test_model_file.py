import hashlib
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from gapfield.core.errors import DamagedModelError
from gapfield.core.model.model_file import FORMAT_VERSION, HEADER, MAGIC, METADATA_KEY, ModelFile

ARRAYS = {
    "strided": np.arange(12.0).reshape(3, 4).T[::2],
    "with_nan": np.array([np.nan, 1], np.float32),
    "mask": np.array([True, False]),
    "empty": np.zeros((0, 3), np.int32),
    "scalar": np.array(2.5),
}
FILE = ModelFile({"classes": ["é", 2**70, 0.1, True]}, ARRAYS, b"rows")


def add_header(body, version=FORMAT_VERSION):
    header = HEADER.pack(MAGIC, version, len(body))
    return header + hashlib.sha256(header + body).digest() + body


def test_round_trip():
    file = ModelFile.from_bytes(FILE.to_bytes())

    assert (file.metadata, file.dataset) == (FILE.metadata, b"rows")
    assert file.arrays.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(file.arrays[name], array, strict=True)


def test_export_without_dataset_equals_stored_file():
    stored = replace(FILE, dataset=None).to_bytes()

    assert replace(ModelFile.from_bytes(FILE.to_bytes()), dataset=None).to_bytes() == stored
    assert ModelFile.from_bytes(stored).dataset is None


def test_every_truncation_is_detected():
    data = FILE.to_bytes()
    for length in range(1, len(data)):
        with pytest.raises(DamagedModelError, match="The model 'm' is truncated"):
            ModelFile.from_bytes(data[:length], "The model 'm'")


def test_every_changed_byte_is_detected():
    data = FILE.to_bytes()
    for offset in range(len(data)):
        with pytest.raises(DamagedModelError):
            ModelFile.from_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a gapfield model"),
        (b"age,outcome\n", "not a gapfield model"),
        (FILE.to_bytes() + b"\n", "checksum"),
        (add_header(b"anything", FORMAT_VERSION + 1), "newer format"),
        (add_header(b"not safetensors"), "cannot be read"),
        (add_header(safetensors.numpy.save({"no metadata": np.zeros(1)})), "cannot be read"),
        (
            add_header(safetensors.numpy.save({METADATA_KEY: np.frombuffer(b"[]", "u1")})),
            "cannot be read",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_are_rejected(data, message):
    with pytest.raises(DamagedModelError, match=message):
        ModelFile.from_bytes(data)
