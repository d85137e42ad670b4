"""Free text, names of things, structured codes and mixed units. `inputs/text` learns from them.

A text's encoded value is its hash. The report collects the text behind each hash.
"""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal, Self

from gapfield.core.arrays import Doubles
from gapfield.core.table.column import Column
from gapfield.core.table.encoders.base import (
    MAX_SCALE_STEPS,
    MIN_ROWS_PER_CATEGORY,
    MIN_ROWS_TO_INFER,
    Encoder,
    Feature,
    IgnoreReason,
    hash_text,
    split_name,
)
from gapfield.core.table.encoders.numeric import has_mixed_units
from gapfield.core.table.read_report import CellProblem, ReadReport

MAX_TEXT_LENGTH = 10_000
"""Characters beyond these are neither used nor stored."""
_MIN_UNIQUE_TEXTS = 8
_MANY_CATEGORIES = 2 * MIN_ROWS_TO_INFER
_MIN_RARE_FRACTION = 0.2
_MIN_RARE_PHRASE_FRACTION = 0.05
"""Phrases share words, so text encoding helps at a lower fraction of rare cells."""
_MIN_IDENTIFIER_FRACTION = 0.98
_SAMPLE_SIZE = 1_000

# These patterns match a column's name, as `split_name` returns it.
_PERSONAL_NAME = re.compile(r"((full|first|last) ?|sur|user ?)name|e ?mail( address)?")
_PROSE_NAME = re.compile(r"(.+ )?(comment|note|remark|description)s?")
_CODE_NAME = re.compile(r"(.+ )?(post ?code|postal code|zip( ?code)?|icd ?\d*|diagnosis|url|path)")

_WORD = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{1,2}|[^\W\d_]{2,}")
"""In a script without spaces, a word has about two characters."""
_NUMBER = re.compile(r"\d+")
_MEASUREMENTS = re.compile(r"\d{1,3}(\.\d+)?( ?[/x×] ?\d{1,3}(\.\d+)?){1,2} ?[a-z]*")  # noqa: RUF001


class TextFeature(Feature):
    kind: Literal["text"]

    @property
    def expected_range(self) -> tuple[float, float]:
        return 0.0, sys.float_info.max

    def summarize(self, values: Doubles) -> tuple[Self, Doubles]:
        return self, values

    def describe(self, values: Doubles) -> dict[str, Any]:
        return {}

    def format_value(self, value: float) -> None:
        """A hash cannot be turned back into its text."""


class TextEncoder(Encoder[TextFeature]):
    feature_class = TextFeature

    @classmethod
    def from_column(cls, column: Column) -> Self:
        return cls([TextFeature(name=column.name, kind="text")])

    @classmethod
    def infer(cls, column: Column) -> Self | IgnoreReason | None:
        if any(isinstance(value, list | dict) for value, _ in column.value_counts):
            return None  # Encoding the column as categories reports these cells.
        profile = _TextProfile(column)
        is_prose = profile.is_prose()
        has_quantities = (
            not is_prose
            and profile.distinct_count > MAX_SCALE_STEPS
            and (profile.has_measurements() or has_mixed_units(column))
        )
        if has_quantities or is_prose:
            return cls.from_column(column)
        if profile.is_identifier():
            return IgnoreReason.CODES
        is_text = profile.has_open_vocabulary(column.format.categorical)
        return cls.from_column(column) if is_text else None

    def transform(self, column: Column, report: ReadReport) -> Sequence[Doubles]:
        def encode_cell(value: object) -> float | CellProblem:
            text = column.format_cell(value[:MAX_TEXT_LENGTH] if isinstance(value, str) else value)
            if isinstance(text, CellProblem):
                return text
            report.texts[text_hash := hash_text(text)] = text
            return text_hash

        return [column.map_values(encode_cell).collect_values(report)]


class _TextProfile:
    """The statistics of a column of strings that decide its kind."""

    def __init__(self, column: Column) -> None:
        counts: Counter[str] = Counter()
        for value, count in column.value_counts:
            counts[str(value)[:200].strip().lower()] += count
        self.name = split_name(column.name)
        self.distinct_count, self.cell_count = len(counts), counts.total()
        self.singleton_count = sum(count == 1 for count in counts.values())
        self.rare_count = sum(count for count in counts.values() if count < MIN_ROWS_PER_CATEGORY)
        self.sample = [*islice(counts, 0, None, len(counts) // _SAMPLE_SIZE + 1)] or [""]
        word_counts = [
            len(_WORD.findall(text)) if " " in text or not text.isascii() else 1
            for text in self.sample
        ]
        self.mean_word_count = sum(word_counts) / len(word_counts)
        self.mostly_distinct = 2 * self.distinct_count > self.cell_count

    def is_prose(self) -> bool:
        if self.mean_word_count >= 6 and self.singleton_count == self.cell_count:
            return True
        min_singletons = max(self.distinct_count / 3, self.cell_count / 20)
        is_named_prose = _PROSE_NAME.fullmatch(self.name) and self.singleton_count >= min_singletons
        is_varied = self.mostly_distinct and self.cell_count >= MIN_ROWS_TO_INFER
        is_personal = _PERSONAL_NAME.fullmatch(self.name)
        return bool(self.mean_word_count >= 3 and (is_named_prose or is_varied) and not is_personal)

    def is_identifier(self) -> bool:
        """Return whether the values name rows or people, and describe nothing."""
        is_personal = bool(_PERSONAL_NAME.fullmatch(self.name))
        min_count = 2 if is_personal or self.name == "name" else _MIN_UNIQUE_TEXTS
        has_high_cardinality = self.mostly_distinct and self.distinct_count > _MANY_CATEGORIES
        if not (has_high_cardinality or self.singleton_count == self.cell_count >= min_count):
            return False
        if is_personal or self.cell_count < MIN_ROWS_TO_INFER:
            return True
        if _CODE_NAME.fullmatch(self.name):
            return False
        templates = Counter(_NUMBER.sub("0", text) for text in self.sample)
        is_serial = max(templates.values()) >= 0.9 * len(self.sample)
        is_email = 2 * sum("@" in text for text in self.sample) > len(self.sample)
        is_token = 4 * sum(" " in text or not text.isascii() for text in self.sample) < len(
            self.sample
        )
        is_unique = self.distinct_count >= _MIN_IDENTIFIER_FRACTION * self.cell_count
        return is_serial or is_email or (is_token and is_unique)

    def has_measurements(self) -> bool:
        """Return whether most values are like `120/80`."""
        match_count = sum(bool(_MEASUREMENTS.fullmatch(text)) for text in self.sample)
        return 2 * match_count > len(self.sample)

    def has_open_vocabulary(self, is_stored_as_category: bool) -> bool:
        """Return whether new values are so common that categories would lose many cells."""
        if self.singleton_count == self.cell_count >= MIN_ROWS_TO_INFER:
            return True
        if self.distinct_count <= _MANY_CATEGORIES:
            return False
        if is_stored_as_category:
            return self.mostly_distinct
        min_fraction = (
            _MIN_RARE_PHRASE_FRACTION if self.mean_word_count >= 1.3 else _MIN_RARE_FRACTION
        )
        return self.rare_count > min_fraction * self.cell_count
