"""The typed route of binding, for JSON records whose cells already have their features' types.

msgspec decodes such records straight into structs. A cell that needs the general rules makes the
whole batch take the general route, and a property test holds the two routes equal.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from operator import iadd
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from gapfield.core.arrays import Doubles
from gapfield.core.table.column import lookup_cell
from gapfield.core.table.disclosure import HashedVocabulary
from gapfield.core.table.encoders.base import Encoder
from gapfield.core.table.encoders.categorical import CategoricalEncoder
from gapfield.core.table.encoders.numeric import NumericEncoder, NumericFeature
from gapfield.core.table.parsing.category_normalization import Vocabulary
from gapfield.core.table.parsing.missing_markers import MissingMarkers, is_dot_marker, is_empty
from gapfield.core.table.raw_table import Cells
from gapfield.core.table.read_report import CellProblem
from gapfield.core.table.schema import Schema
from gapfield.core.table.unpacking import to_matrix

_NUMERAL_OR_EMPTY = re.compile(r"(-?\d{1,20}(\.\d{1,20})?)?", re.ASCII)
_MAX_CACHED_IDS = 10_000


class TypedRecords(list[Any]):
    """Records as structs, with a slot for each of a model's columns."""

    line_numbers: range | None = None
    """For JSON Lines: the line number of each record."""


class _CategoryCodes(dict[Any, float]):
    """Maps a cell to its code. Raises `KeyError` for a cell that must be reported."""

    def __init__(self, vocabulary: Vocabulary, markers: MissingMarkers) -> None:
        super().__init__({category: float(code) for category, code in vocabulary.codes.items()})
        self[None] = math.nan
        self._vocabulary = vocabulary
        self._markers = markers
        self._capacity = _MAX_CACHED_IDS if isinstance(vocabulary, HashedVocabulary) else 0

    def __missing__(self, cell: object) -> float:
        if is_empty(cell):
            return math.nan
        code = lookup_cell(self._vocabulary, cell)
        if isinstance(code, CellProblem) or self._markers.is_missing(cell) or is_dot_marker(cell):
            raise KeyError(cell)
        # Hashed ids have no known text in advance. The capacity bounds the memory.
        if type(cell) is str and code >= 0 and len(self) < self._capacity and len(cell) < 100:
            self[cell] = code
        return code


class TypedReader:
    """Each method returns `None` if a cell needs the general route."""

    def __init__(
        self,
        schema: Schema,
        encoders: Mapping[str, Encoder[Any]],
        markers: Mapping[str, MissingMarkers],
    ) -> None:
        # msgspec matches a field fastest if it follows the previous one, so keep the posted order.
        feature_names = [feature.name for feature in schema.posted_features]
        slot_types = {
            name: encoders.get(name, Encoder).json_type for name in feature_names + schema.names
        }
        self.slot_count = len(slot_types)
        self._feature_slots = np.argsort(schema.posted_order).tolist()
        self._codes = [
            _CategoryCodes(encoder.vocabulary, markers[feature.name])
            for feature in schema.features
            if isinstance(encoder := encoders[feature.name], CategoricalEncoder)
        ]
        numeric = {
            index: feature
            for index, feature in enumerate(schema.features)
            if isinstance(feature, NumericFeature)
        }
        self._numeric_names = {item.name for item in numeric.values() if not item.decimal_comma}
        self._percent_scales = {
            index: item.scale for index, item in numeric.items() if item.percent
        }
        self._deferred_slots = {
            name: slot
            for slot, name in enumerate(slot_types)
            if name in encoders
            and not isinstance(encoders[name], NumericEncoder | CategoricalEncoder)
        }
        self._sentinels = [number for name in feature_names for number in markers[name].numbers]
        self._sentinels += [number for feature in numeric.values() for number in feature.sentinels]
        self.record_type: type[msgspec.Struct] | None = None
        """A struct that accepts exactly the typed records, for a JSON decoder to fill."""
        self._lenient_type: Any = None
        with suppress(ValueError):  # msgspec rejects names with quotes or control characters.
            self._lenient_type = list[_define_struct(slot_types, strict=False)]  # type: ignore[misc]
            self.record_type = _define_struct(slot_types, strict=True)

    def convert_records(self, records: list[dict[str, Any]]) -> TypedRecords | None:
        """Convert dictionaries to structs, skipping the fields that the model does not know."""
        if self._lenient_type is None:
            return None
        typed = self._try_convert(records)
        return self._try_convert([*map(self._parse_numerals, records)]) if typed is None else typed

    def _try_convert(self, records: list[dict[str, Any]]) -> TypedRecords | None:
        try:
            return TypedRecords(msgspec.convert(records, self._lenient_type))
        except (msgspec.ValidationError, OverflowError, UnicodeError):
            return None

    def _parse_numerals(self, record: dict[str, Any]) -> dict[str, Any]:
        """A form, or a CSV reader in the client, sends its numbers as strings."""
        return record | {
            name: float(cell) if cell else None
            for name, cell in record.items()
            if name in self._numeric_names
            and type(cell) is str
            and _NUMERAL_OR_EMPTY.fullmatch(cell)
        }

    def encode_records(self, records: TypedRecords) -> tuple[Doubles, dict[str, Cells]] | None:
        """Return the values of numbers and categories, and the raw cells of the other kinds."""
        cells: list[Any] = reduce(iadd, map(astuple, records), [])
        deferred: dict[str, Cells] = {}
        for name, slot in self._deferred_slots.items():
            deferred[name] = cells[slot :: self.slot_count]
            cells[slot :: self.slot_count] = [None] * len(records)
        try:
            values = to_matrix(cells, self.slot_count, self._feature_slots, self._codes)
        except (KeyError, OverflowError, TypeError, UnicodeError):
            return None
        numeric_count = len(self._feature_slots) - len(self._codes)
        if self._sentinels and np.isin(values[:, :numeric_count], self._sentinels).any():
            return None
        for index, scale in self._percent_scales.items():
            if scale.detect_missing_percent(values[:, index]).any():
                return None
        return values, deferred


def _define_struct(slot_types: Mapping[str, Any], strict: bool) -> type[msgspec.Struct]:
    names = {f"slot{index}": name for index, name in enumerate(slot_types)}
    fields = [(slot, slot_types[name], None) for slot, name in names.items()]
    return msgspec.defstruct("Record", fields, rename=names, forbid_unknown_fields=strict, gc=False)
