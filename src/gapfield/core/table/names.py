"""Text normalization, column name matching, and formatting of user values for messages."""

import re
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import islice

from gapfield.core.errors import ErrorCode, InputError

# The headers that pandas and R write for an index column.
INDEX_COLUMN_NAMES = frozenset({"", "Unnamed: 0", "...1", "rownames", "row.names"})
_ZERO_WIDTH_CHARACTERS = "\0\u200b\u200e\u200f\ufeff"
_FULL_WIDTH_OR_SPACE = re.compile("[\uff01-\uff5e\xa0\u2009\u202f\u3000]")
_MAX_FORMATTED_VALUES = 8
# Fuzzy matching is quadratic in the name length.
_MAX_PREFIX_LENGTH = 64

_VALUE_REPR = reprlib.Repr()
_VALUE_REPR.maxstring = 80
_VALUE_REPR.maxlevel = 1


def format_value(value: object) -> str:
    """Return a truncated, single-line `repr` that is encodable as UTF-8."""
    return _VALUE_REPR.repr(value)


def format_values(values: Collection[object]) -> str:
    text = ", ".join(map(format_value, islice(values, _MAX_FORMATTED_VALUES)))
    omitted_count = len(values) - _MAX_FORMATTED_VALUES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def normalize_text(text: str) -> str:
    """Strip whitespace and zero-width characters, apply NFC, and replace no-break spaces."""
    text = text.strip().strip(_ZERO_WIDTH_CHARACTERS).strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")


def normalize_width(text: str) -> str:
    """Map full-width characters and Unicode spaces to ASCII. Full NFKC would also map `²` to 2."""
    return _FULL_WIDTH_OR_SPACE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)


def format_unnamed_column(column_index: int) -> str:
    return f"Unnamed: {column_index}"


def is_unnamed(name: str) -> bool:
    return name in INDEX_COLUMN_NAMES or re.fullmatch(r"Unnamed: \d+", name) is not None


def _fold_name(name: str) -> str:
    return " ".join(normalize_width(normalize_text(name)).casefold().split())


class NameIndex:
    """Looks up a name exactly, or ignoring case and whitespace if that match is unique."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self._names_by_key: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            self._names_by_key[_fold_name(name)].append(name)

    def find_name(self, name: str) -> str | None:
        if name in self._names:
            return name
        if normalize_text(name) in self._names:
            return normalize_text(name)
        matches = self._names_by_key.get(_fold_name(name), ())
        return matches[0] if len(matches) == 1 else None

    def find_collisions(self) -> list[list[str]]:
        """Return the groups of names that differ only in case or whitespace."""
        return [names for names in self._names_by_key.values() if len(names) > 1]

    def find_closest_name(self, name: str, cutoff: float = 0.0) -> str | None:
        """Return the most similar name, if its similarity in [0, 1] is at least `cutoff`."""
        from rapidfuzz import fuzz, process  # Imported lazily to save 2 MB per process.

        match = process.extractOne(
            _fold_name(name)[:_MAX_PREFIX_LENGTH],
            self._key_prefixes,
            scorer=fuzz.ratio,
            score_cutoff=100 * cutoff,
        )
        return None if match is None else match[2]

    @cached_property
    def _key_prefixes(self) -> dict[str, str]:
        return {names[0]: key[:_MAX_PREFIX_LENGTH] for key, names in self._names_by_key.items()}

    def require_name(self, name: str, parameter: str) -> str:
        """Return the column that matches `name`, which is the value of a request `parameter`."""
        if (match := self.find_name(name)) is not None:
            return match
        closest_name = self.find_closest_name(name, cutoff=0.6)
        hint = (
            f"The columns are {format_values(self._names)}."
            if closest_name is None
            else f"Did you mean {format_value(closest_name)}?"
        )
        raise InputError(
            f"'{parameter}' names {format_value(name)}, which is not a column. {hint}",
            code=ErrorCode.UNKNOWN_COLUMN,
            parameter=parameter,
        )
