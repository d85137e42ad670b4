"""Columns in which a cell lists all the options that apply, such as `Phone;Text;Visit`.

Each option becomes a feature, which is true or false wherever the cell is not missing.
"""

import heapq
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from gapfield.core.arrays import Doubles
from gapfield.core.notices import WarningCode
from gapfield.core.table.column import Column
from gapfield.core.table.encoders.base import MIN_ROWS_PER_CATEGORY, Encoder
from gapfield.core.table.encoders.categorical import CategoricalFeature
from gapfield.core.table.names import normalize_text
from gapfield.core.table.parsing.category_normalization import (
    Vocabulary,
    compute_natural_sort_key,
    format_cell,
    merge_variants,
)
from gapfield.core.table.read_report import CellProblem, ReadReport

# The first separator that fits wins. An option's own text is likelier to contain a later one.
_SEPARATORS = (";#", ";", "|", "\n", "、", "\N{FULLWIDTH COMMA}", ",", "/", "+", "&", " ")
_WEAK_SEPARATORS = ("/", "+", "&", " ")
"""These more often join the parts of one name, such as `EUR/USD`."""
_ANY_SEPARATOR = re.compile(r"[;|\n,]")
# A list as JSON, Python, R or PostgreSQL prints it.
_LIST_LITERAL = re.compile(r"""\[(.*)\]|\{([^:]*)\}|c?\((["'].*|)\)""", re.DOTALL)
_LIST_ITEM = re.compile(r""""([^"]*)"|'([^']*)'|([^,\s][^,]*)""")
_MAX_OPTIONS = 100
_MAX_SAMPLED_VALUES = 5_000
_MIN_OPTION_COVERAGE = 0.8
_MIN_KEPT_COVERAGE = 0.9


class OptionFeature(CategoricalFeature):
    """Whether the list in the column `field` contains `option`."""

    categories: tuple[Literal["false"], Literal["true"]]
    field: str
    option: str = Field(min_length=1)
    separator: str = Field(min_length=1)

    @property
    def column_name(self) -> str:
        return self.field

    @property
    def note(self) -> str:
        return "a list, counted option by option"

    def summarize(self, values: Doubles) -> tuple[Self, Doubles]:
        return self, values

    def describe(self, values: Doubles) -> dict[str, Any]:
        return super().describe(values) | {"field": self.field, "option": self.option}


class MultiSelectEncoder(Encoder[OptionFeature]):
    feature_class = OptionFeature
    json_type = Encoder.json_type | list[str]

    @classmethod
    def infer(cls, column: Column) -> Self | None:
        if column.format.categorical:
            return None
        values = column.value_counts
        if len(values) > _MAX_SAMPLED_VALUES:
            values = heapq.nlargest(_MAX_SAMPLED_VALUES, values, key=_rank_by_count)
        for separator in _find_separators([value for value, _ in values]):
            features = [
                OptionFeature(
                    name=f"{column.name}: {option}",
                    kind="categorical",
                    categories=("false", "true"),
                    field=column.name,
                    option=option,
                    separator=separator,
                )
                for option in _find_options(values, separator)
            ]
            if features:
                return cls(features)
        return None

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary([feature.option for feature in self.features])

    def transform(self, column: Column, report: ReadReport) -> Sequence[Doubles]:
        unseen_code = len(self.features)
        selections: list[list[int]] = []

        def parse_cell(value: object) -> float | CellProblem:
            if (items := _split_items(value, self.feature.separator)) is None:
                return CellProblem.NOT_A_LIST
            selections.append([code for item in items for code in self._find_codes(item)])
            return len(selections) - 1

        indices = column.map_values(parse_cell).collect_values(report)
        missing_mask = np.isnan(indices)
        flags = np.zeros((unseen_code + 1, len(selections) + 1), bool)
        for index, codes in enumerate(selections):
            flags[codes, index] = True
        flags = flags[:, np.where(missing_mask, len(selections), indices).astype(np.int64)]
        if flags[unseen_code].any():
            report.add_warning_rows(
                WarningCode.UNSEEN_OPTION, column.name, np.flatnonzero(flags[unseen_code])
            )
        return list(np.where(missing_mask, np.nan, flags[:unseen_code]))

    def _find_codes(self, item: str) -> list[int]:
        if (code := self._vocabulary.find_code(item)) is not None:
            return [code]
        # A query may use another separator than the training rows did.
        codes = (
            self._vocabulary.find_code(part)
            for part in map(normalize_text, _ANY_SEPARATOR.split(item))
            if part
        )
        return [len(self.features) if code is None else code for code in codes]


def _rank_by_count(entry: tuple[Any, int]) -> tuple[int, int]:
    value, count = entry
    return count, zlib.crc32(str(value).encode(errors="replace"))


def _find_separators(values: list[Any]) -> list[str]:
    list_count = sum(
        isinstance(value, list) or bool(_LIST_LITERAL.fullmatch(str(value))) for value in values
    )
    if 2 * list_count > len(values):
        return [","]
    return [mark for mark in _SEPARATORS if any(mark in str(value) for value in values)]


def _find_options(values: Sequence[tuple[Any, int]], separator: str) -> list[str]:
    """Return the options, if a few of them cover nearly all items in the cells."""
    item_lists, item_counts, duplicate_count = [], Counter[str](), 0
    for value, count in values:
        items = _split_items(value, separator)
        # Prose repeats its words, and the genotype `A/A` its parts.
        duplicate_count += items is not None and len(set(items)) < len(items)
        if items is None or duplicate_count > len(values) / 10:
            return []
        item_lists.append(items)
        item_counts.update(dict.fromkeys(items, count))
    option_by_item, counts = merge_variants(item_counts, exact=False), Counter[str]()
    for item, count in item_counts.items():
        counts[option_by_item[item]] += count
    frequent = [option for option, count in counts.items() if count >= MIN_ROWS_PER_CATEGORY]
    options = set(heapq.nlargest(_MAX_OPTIONS, frequent, key=lambda name: (counts[name], name)))
    covered_count = sum(counts[option] for option in frequent)
    if len(options) < 2 or covered_count < _MIN_OPTION_COVERAGE * counts.total():
        return []
    selections = [
        [option_by_item[item] for item in items if option_by_item[item] in options]
        for items in item_lists
    ]
    are_lists = all(isinstance(value, list) for value, _ in values)
    # With a long tail beyond `_MAX_OPTIONS`, the column is better read as text.
    has_long_tail = sum(map(counts.__getitem__, options)) < _MIN_KEPT_COVERAGE * covered_count
    if not are_lists and has_long_tail:
        return []
    if not (are_lists or _has_free_combinations(selections, len(options), separator)):
        return []
    return sorted(options, key=compute_natural_sort_key)


def _has_free_combinations(selections: list[list[str]], option_count: int, separator: str) -> bool:
    """`Paris, TX` and `red/large` have parts too, but in few combinations or fixed positions."""
    combinations = {frozenset(items) for items in selections if items}
    position_count = min(
        len({pair for items in selections for pair in enumerate(items[::direction])})
        for direction in (1, -1)
    )
    if len(combinations) <= option_count or 3 * position_count < 4 * option_count:
        return False
    lengths = {len(items) for items in selections if items}
    if separator in (",", *_WEAK_SEPARATORS) and lengths == {2}:
        return False  # Pairs, such as `Lee, Jordan` or `JFK/LAX`.
    # Words count as options only if most of them also occur alone.
    if separator == " " and 2 * sum(len(items) == 1 for items in combinations) <= option_count:
        return False
    return separator not in _WEAK_SEPARATORS or len(combinations) >= 3 * option_count


def _split_items(value: object, separator: str) -> list[str] | None:
    """Return the items in a cell, or None if it is not a list of texts."""
    items: list[Any]
    if isinstance(value, list):
        items = [item for item in value if item is not None]
        if not all(type(item) in (str, int) for item in items):
            return None
    elif not isinstance(value, str):
        items = [format_cell(value)]
    elif match := _LIST_LITERAL.fullmatch(value.strip()):
        items = ["".join(groups) for groups in _LIST_ITEM.findall("".join(match.groups("")))]
    else:
        # A separator inside parentheses, as in `Social media (Facebook, X)`, does not split.
        items = re.split(re.escape(separator) + r"(?![^()]{0,100}\))", value)
    if any(isinstance(item, CellProblem) for item in items):
        return None
    return [text for item in items if (text := normalize_text(str(item)))]
