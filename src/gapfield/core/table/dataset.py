"""The typed training table in canonical row order, and its version hash."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from gapfield.core.arrays import Doubles, Indices, Ints, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.notices import Notice
from gapfield.core.samples import UNLABELED, Samples
from gapfield.core.table.encoders.base import hash_text
from gapfield.core.table.schema import Schema

_FORMAT = 1
REQUIRED_ROLES = ("time", "weight")
"""Every row has a value in these."""


@dataclass(frozen=True, eq=False)
class Dataset:
    schema: Schema
    values: Doubles
    labels: Ints
    keys: Sequence[str] = ()
    """Each row's key, if the schema names a key column."""
    notices: tuple[Notice, ...] = ()
    metadata: Mapping[str, Doubles] = field(default_factory=dict)
    """The values of each column in `schema.metadata_columns`, by role. Ids are stored as hashes."""
    texts: Mapping[float, str] = field(default_factory=dict)
    """The text behind each hash in the values of the text features."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def ids(self) -> NDArray[np.uint64] | None:
        """A hash of each row's `group` or `id_column`, and 0 where it has none."""
        hashes = self.metadata.get("group", self.metadata.get("id_column"))
        return None if hashes is None else np.nan_to_num(hashes).astype(np.uint64)

    @property
    def times(self) -> Doubles | None:
        """From the schema's `time`, or its `date_column`, which may have NaNs. Dates count days."""
        return self.metadata.get("time", self.metadata.get("date_column"))

    @property
    def weights(self) -> Doubles | None:
        return self.metadata.get("weight")

    def to_samples(self) -> Samples:
        """Return the rows as methods see them, in which rare categories are missing."""
        values = self.values
        for index, feature in enumerate(self.schema.features):
            if masked_codes := feature.find_masked_codes():
                values = values.copy() if values is self.values else values
                values[np.isin(values[:, index], masked_codes), index] = np.nan
        return Samples(values, self.labels, self.schema.space)

    @cached_property
    def version(self) -> str:
        """A prefix of a SHA-256 over the names, kinds, categories, classes and all of the rows."""
        schema = self.schema
        features = [feature.signature for feature in schema.features]
        header = [features, schema.target, schema.classes, schema.key, list(self.keys), len(self)]
        digest = hashlib.sha256(json.dumps(header).encode())
        digest.update(np.ascontiguousarray(self.values, "<f8").data)
        digest.update(np.ascontiguousarray(self.labels, "<i4").data)
        for role, name in schema.metadata_columns.items():
            digest.update(json.dumps([role, name, schema.time_in_dates]).encode())
            digest.update(np.ascontiguousarray(self.metadata[role], "<f8").data)
        return digest.hexdigest()[:20]

    def to_bytes(self) -> bytes:
        header = {"format": _FORMAT, "version": self.version, "keys": list(self.keys)}
        arrays: dict[str, NDArray[Any]] = {
            "heading": np.frombuffer(json.dumps(header).encode(), np.uint8),
            "schema": np.frombuffer(self.schema.to_json(), np.uint8),
            "values": self.values,
            "labels": self.labels,
            **self.metadata,
        }
        if self.texts:
            text = json.dumps([*self.texts.values()], ensure_ascii=False)
            arrays["texts"] = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize and validate the output of `to_bytes`."""
        try:
            arrays = safetensors.numpy.load(data)
            header = json.loads(arrays["heading"].tobytes())
            if header["format"] != _FORMAT:
                raise DamagedModelError(
                    f"Expected dataset format {_FORMAT}, got {header['format']!r}. "
                    "Upgrade gapfield."
                )
            version, keys = header["version"], [str(key) for key in header["keys"]]
            schema = Schema.from_json(arrays["schema"].tobytes())
            strings = json.loads(arrays["texts"].tobytes()) if "texts" in arrays else []
            texts = {hash_text(text): text for text in map(str, strings)}
        except (SafetensorError, KeyError, TypeError, ValueError, RecursionError):
            raise DamagedModelError("The dataset is damaged or truncated.") from None
        label_range = (UNLABELED, len(schema.classes) - 1)
        labels = validate_array(arrays, "labels", np.int32, (None,), bounds=label_range)
        shape = (len(labels), len(schema.features))
        values = validate_array(arrays, "values", np.float64, shape, allow_nan=True)
        metadata = {
            role: validate_array(
                arrays, role, np.float64, (len(labels),), allow_nan=role not in REQUIRED_ROLES
            )
            for role in schema.metadata_columns
        }
        dataset = cls(schema, values, labels, keys, metadata=metadata, texts=texts)
        if dataset.version != version or not dataset._is_consistent():
            raise DamagedModelError("The dataset's content does not match its version.")
        return dataset

    def _is_consistent(self) -> bool:
        space = self.schema.space
        codes = np.nan_to_num(self.values[:, space.categorical_mask])
        valid_mask = (
            (codes >= 0)
            & (codes < space.category_counts[space.categorical_mask])
            & (codes % 1 == 0)
        )
        hashes = self.values[:, self.schema.find_features("text")]
        return (
            bool(valid_mask.all())
            and self.texts.keys() >= set(hashes[~np.isnan(hashes)].tolist())
            and len(self.keys) == (0 if self.schema.key is None else len(self))
            and (self.weights is None or bool((self.weights >= 0).all() and self.weights.any()))
        )


def compute_row_order(
    columns: Sequence[Doubles], labels: Ints, keys: Sequence[str], tie_columns: Sequence[Doubles]
) -> Indices:
    """Order rows by a hash of their content, which is also an unbiased shuffle.

    Keys or `tie_columns` only break ties between equal rows.
    """
    hashes = hash_rows(columns, labels)
    if keys:
        tie_order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    elif tie_columns:
        tie_order = np.argsort(hash_rows(tie_columns, labels))
    else:
        return np.argsort(hashes)
    return tie_order[np.argsort(hashes[tie_order], kind="stable")]


def hash_rows(columns: Sequence[Doubles], labels: Ints) -> NDArray[np.uint64]:
    hashes = labels.astype(np.uint64)
    for column in columns:
        # One round of splitmix64 for each cell.
        hashes = (hashes ^ column.view(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            hashes ^= hashes >> np.uint64(shift)
            hashes *= np.uint64(factor)
    return hashes
