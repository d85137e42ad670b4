"""Categories, as codes. In training, new categories are appended to the known ones."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.table.column import Column
from gapfield.core.table.disclosure import HashedVocabulary, hash_categories, identifies_subjects
from gapfield.core.table.encoders.base import (
    MIN_ROWS_PER_CATEGORY,
    EncodedFeature,
    Encoder,
    Feature,
    IgnoreReason,
)
from gapfield.core.table.names import format_value, format_values
from gapfield.core.table.parsing.category_normalization import (
    Vocabulary,
    compute_natural_sort_key,
    merge_variants,
)
from gapfield.core.table.read_report import ReadReport

_TINY_TABLE_ROWS = 10
_SMALL_TABLE_ROWS = 30
_MAX_RARE_SHARE = 0.2


class CategoricalFeature(Feature):
    kind: Literal["categorical"]
    categories: tuple[str, ...] = ()
    exact: bool = False
    """Declared categorical, so that categories are case-sensitive."""
    rare: tuple[str, ...] = ()
    """The categories that count as unseen, so that no prediction confirms a row that has one."""
    salt: str = ""
    """Set in a model if the categories are ids, and are therefore stored as hashes."""
    levels: tuple[str, ...] = ()
    """For an ordered type: all its categories, from the lowest. `categories` has that order."""

    @model_validator(mode="after")
    def _check_categories(self) -> Self:
        if len(self.categories) != len(set(self.categories)):
            raise ValueError("expected distinct categories")
        return self

    @property
    def category_names(self) -> tuple[str, ...]:
        return self.categories

    @property
    def signature(self) -> list[object]:
        return [*super().signature, "ordered"] if self.levels else super().signature

    @property
    def parse_settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().parse_settings.items() if name != "levels"}

    @property
    def note(self) -> str | None:
        return "ordered categories" if self.levels else None

    @property
    def expected_range(self) -> tuple[float, float]:
        return 0.0, float(len(self.categories))

    def summarize(self, values: Doubles) -> tuple[Self, Doubles]:
        used_codes, values = sort_codes(self.categories, values, self.levels)
        categories = tuple(self.categories[code] for code in used_codes)
        counts = _count_codes(values, len(categories))
        rare_mask = counts < MIN_ROWS_PER_CATEGORY
        # A small table keeps its rare categories if it depends on them.
        depends_on_rare = counts[rare_mask].sum() > _MAX_RARE_SHARE * counts.sum()
        if len(values) < (_SMALL_TABLE_ROWS if depends_on_rare else _TINY_TABLE_ROWS):
            rare_mask[:] = False
        rare = tuple(compress(categories, rare_mask))
        return self.model_copy(update={"categories": categories, "salt": "", "rare": rare}), values

    def redact(self, values: Doubles, groups: Ints | None, salt: str) -> Self:
        """Hash ids, and replace rare categories with placeholders. The codes do not change."""
        names, rare_codes = list(self.categories), self.find_masked_codes()
        for code in rare_codes:
            names[code] = f"\0{code}"
        if self.salt or (self.is_monitored and not identifies_subjects(values, groups)):
            salt = self.salt
        else:
            names = hash_categories(names, self.exact, salt)
        rare = tuple(names[code] for code in rare_codes)
        return self.model_copy(update={"categories": tuple(names), "rare": rare, "salt": salt})

    def describe(self, values: Doubles) -> dict[str, Any]:
        if self.salt:
            return {"identifier": True}
        used_mask = np.ones(len(self.categories), bool)
        used_mask[self.find_masked_codes()] = False
        rare_mask = used_mask & (_count_codes(values, len(used_mask)) < MIN_ROWS_PER_CATEGORY)
        return {
            "categories": list(compress(self.categories, used_mask)),
            "rare_categories": list(compress(self.categories, rare_mask)) or None,
        }

    def format_value(self, value: float) -> str:
        return self.categories[int(value)]

    def find_masked_codes(self) -> list[int]:
        rare = set(self.rare)
        return [code for code, category in enumerate(self.categories) if category in rare]

    def check_values(self, values: Doubles) -> Iterator[Notice]:
        if self.rare and self.is_monitored:
            counts = _count_codes(values, len(self.categories))
            rare_share = counts[counts < MIN_ROWS_PER_CATEGORY].sum() / counts.sum()
            if rare_share > _MAX_RARE_SHARE:
                message = (
                    f"{rare_share:.0%} of the values in {format_value(self.name)} count as "
                    "missing, "
                    f"because their category has fewer than {MIN_ROWS_PER_CATEGORY} rows. Group "
                    "them into larger categories."
                )
                yield Notice(WarningCode.RARE_CATEGORIES, message, self.name)


class CategoricalEncoder(Encoder[CategoricalFeature]):
    feature_class: ClassVar[type[CategoricalFeature]] = CategoricalFeature

    @classmethod
    def from_column(cls, column: Column) -> Self:
        return cls([CategoricalFeature(name=column.name, kind="categorical", exact=True)])

    @classmethod
    def infer(cls, column: Column) -> Self | IgnoreReason | None:
        feature = CategoricalFeature(name=column.name, kind="categorical")
        return cls([feature])

    @cached_property
    def vocabulary(self) -> Vocabulary:
        feature = self.feature
        if feature.salt:
            return HashedVocabulary(feature.categories, feature.exact, feature.rare, feature.salt)
        return Vocabulary(feature.categories, feature.exact, excluded=feature.rare)

    def transform(self, column: Column, report: ReadReport) -> Sequence[Doubles]:
        return [column.lookup_categories(self.vocabulary).collect_values(report)]

    def fit(self, column: Column, report: ReadReport) -> list[EncodedFeature]:
        feature = self.feature
        categories, codes = encode_categories(column, feature.categories, feature.exact, report)
        levels = self._select_levels(column, categories, report)
        update = {"categories": tuple(categories), "levels": levels}
        return [EncodedFeature(feature.model_copy(update=update), codes)]

    def _select_levels(
        self, column: Column, categories: list[str], report: ReadReport
    ) -> tuple[str, ...]:
        """Keep the feature's order if it covers `categories`, and otherwise take the column's."""
        feature = self.feature
        if (feature.categories and not feature.levels) or not feature.is_monitored:
            return ()
        cells = [] if column.format.levels is None else column.format.levels.to_pylist()
        column_levels = tuple(dict.fromkeys(str(column.format_cell(cell)) for cell in cells))
        for levels in (feature.levels, column_levels):
            if levels and set(levels).issuperset(categories):
                return levels
        if feature.levels:
            new_categories = format_values(sorted(set(categories).difference(feature.levels)))
            message = (
                f"The order of {format_value(column.name)} does not include {new_categories}, so "
                "its categories now count as unordered."
            )
            report.add_notices(Notice(WarningCode.UNORDERED_CATEGORIES, message, column.name))
        return ()


def encode_categories(
    column: Column, known: Sequence[str], exact: bool, report: ReadReport
) -> tuple[list[str], Doubles]:
    """Return the `known` categories followed by the column's new ones, and each row's code."""
    counts: Counter[str] = Counter()
    for value, count in column.value_counts:
        if isinstance(text := column.format_cell(value), str):
            counts[text] += count
    category_by_text = merge_variants(counts, exact)
    vocabulary = Vocabulary(known, exact)
    codes = {category: code for code, category in enumerate(known)}
    for text, category in category_by_text.items():
        # If the table itself distinguishes `01` from `1`, neither maps to the other.
        if (code := vocabulary.find_code(text)) is not None and (
            known[code] == text or category_by_text.get(known[code], category) == category
        ):
            category_by_text[text] = known[code]
        codes.setdefault(category_by_text[text], len(codes))
    _report_merged_spellings(column, category_by_text, report)
    if "NA" in codes and "NA" not in known and column.has_default_markers:
        message = (
            f"In {format_value(column.name)}, 'NA' occurs among codes, so it is read as a "
            "category. If it means missing, list it in 'missing_values'."
        )
        report.add_notices(Notice(WarningCode.NA_AS_CATEGORY, message, column.name))
    return list(codes), column.encode_categories(
        lambda text: codes[category_by_text[text]]
    ).collect_values(report)


def sort_codes(
    categories: Sequence[str], codes: Doubles, levels: Sequence[str] = ()
) -> tuple[list[int], Doubles]:
    """Return the codes in use, sorted by `levels` or else by text, and the recoded column."""
    indices = np.where(np.isnan(codes), len(categories), codes).astype(np.int64)
    used_codes = np.flatnonzero(np.bincount(indices)[: len(categories)]).tolist()
    used_codes.sort(key=lambda code: compute_natural_sort_key(categories[code]))
    if ranks := {level: rank for rank, level in enumerate(levels)}:
        used_codes.sort(key=lambda code: ranks.get(categories[code], len(ranks)))
    new_codes = np.full(len(categories) + 1, math.nan)
    new_codes[used_codes] = range(len(used_codes))
    return used_codes, new_codes[indices]


def _count_codes(codes: Doubles, category_count: int) -> Indices:
    return np.bincount(codes[~np.isnan(codes)].astype(np.int64), minlength=category_count)


def _report_merged_spellings(
    column: Column, category_by_text: dict[str, str], report: ReadReport
) -> None:
    spellings: dict[str, list[str]] = {}
    row_counts: Counter[str] = Counter()
    for value, count in column.value_counts:
        if isinstance(value, str):
            category = category_by_text[str(column.format_cell(value))]
            spellings.setdefault(category, []).append(value)
            row_counts[category] += count
    if row_counts.total() >= _SMALL_TABLE_ROWS:  # The card must not quote a rare category.
        spellings = {
            name: texts
            for name, texts in spellings.items()
            if row_counts[name] >= MIN_ROWS_PER_CATEGORY
        }
    merged = sorted((name, sorted(texts)) for name, texts in spellings.items() if len(texts) > 1)
    if merged:
        examples = "; ".join(
            f"{', '.join(map(format_value, texts[:4]))} as {format_value(name)}"
            for name, texts in merged[:3]
        )
        message = f"In {format_value(column.name)}, several spellings are read as one: {examples}."
        report.add_notices(Notice(WarningCode.MERGED_SPELLINGS, message, column.name))
