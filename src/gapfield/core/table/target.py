"""The target column: its labels, and the check that they are classes."""

import re
from collections.abc import Sequence

import numpy as np

from gapfield.core.arrays import Doubles, Indices
from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.table.column import Column
from gapfield.core.table.encoders.base import split_name
from gapfield.core.table.encoders.categorical import encode_categories
from gapfield.core.table.encoders.numeric import QUANTITY_NAME
from gapfield.core.table.limits import Limits
from gapfield.core.table.names import format_value, normalize_text
from gapfield.core.table.parsing.category_normalization import Vocabulary, format_cell
from gapfield.core.table.parsing.notation import Notation
from gapfield.core.table.parsing.numerals import CensoredFloat
from gapfield.core.table.read_report import ReadReport
from gapfield.core.table.schema import WRITABLE_INTEGERS, ClassLabel

_JSON_SCALAR = re.compile(r"true|false|0|-?[1-9]\d{0,19}|-?(0|[1-9]\d{0,15})\.\d{1,17}", re.ASCII)
_CATEGORY_NAME = re.compile(r"(.+ )?(id|code|group|type|category)")
_MANY_CLASSES = 20
_MIN_MEASUREMENTS = 5
_ALPHABET_SIZE = 26
"""A run of this many classes may be the character codes of an alphabet."""


def encode_labels(
    column: Column, known: Sequence[ClassLabel], report: ReadReport, exact: bool = False
) -> tuple[list[ClassLabel], Doubles]:
    """Return the classes, each in its original JSON type, and each row's code."""
    if column.format.classes is not None:
        return list(column.format.classes), np.array(column.cells, np.float64)
    texts, codes = encode_categories(
        column, [str(format_cell(label)) for label in known], exact, report
    )
    if column.typed:
        return [*known, *_restore_label_types(column, texts)[len(known) :]], codes
    return [*known, *_infer_label_types(texts[len(known) :])], codes


def _restore_label_types(column: Column, texts: list[str]) -> list[ClassLabel]:
    """Return the most frequent cell of each class. Between `1` and `"1"`, the number wins."""
    vocabulary = Vocabulary(texts, exact=True)
    labels: list[ClassLabel] = list(texts)
    ranked = sorted(
        column.value_counts,
        key=lambda entry: (not isinstance(entry[0], str), entry[1], str(entry[0])),
    )
    for value, _ in ranked:
        text = column.format_cell(value)
        if isinstance(text, str) and (code := vocabulary.find_code(text)) is not None:
            labels[code] = normalize_text(value) if isinstance(value, str) else _parse_scalar(text)
    return labels


def _infer_label_types(texts: list[str]) -> list[ClassLabel]:
    """Give a text file's labels their JSON types, if all are numbers or booleans."""
    if all(map(_JSON_SCALAR.fullmatch, texts)):
        labels = [_parse_scalar(text) for text in texts]
        if len(set(labels)) == len(texts):
            return labels
    return list(texts)


def _parse_scalar(text: str) -> ClassLabel:
    if text in ("true", "false"):
        return text == "true"
    if not text.lstrip("-").isdigit():
        return float(text)
    return int(text) if len(text) <= 20 and int(text) in WRITABLE_INTEGERS else text


def check_classes(
    name: str, known: Sequence[ClassLabel], labels: Doubles, limits: Limits, declared: bool
) -> None:
    """Raise an error unless the target has at least two classes, and is no id or measurement."""
    codes, row_counts = np.unique(labels[~np.isnan(labels)], return_counts=True)
    classes = [known[int(code)] for code in codes]
    target = format_value(name)
    if len(classes) < 2:
        actual = "only one class" if classes else "no label in any row"
        raise InputError(f"{target} has {actual}; expected at least 2 classes.", parameter="target")
    if not declared and (description := _describe_non_classes(name, classes, row_counts)):
        raise InputError(
            f"{target} looks like {description}, not a class: it has {len(classes):,} distinct "
            f"values in {row_counts.sum():,} rows. Group them into classes or, if each is a "
            "class, list the target in 'categorical'.",
            code=ErrorCode.CONTINUOUS_TARGET,
            parameter="target",
        )
    limits.check_limit("max_classes", len(classes))


def _describe_non_classes(name: str, labels: list[ClassLabel], row_counts: Indices) -> str | None:
    row_count, are_many = int(row_counts.sum()), len(labels) > _MANY_CLASSES
    mostly_distinct = len(labels) > 0.75 * row_count
    numbers = [label for label in labels if not isinstance(label, bool | str)]
    if are_many and not numbers:
        numbers = _parse_amounts([*map(str, labels)])
    if len(numbers) < len(labels):
        return "an identifier" if are_many and mostly_distinct else None
    if any(isinstance(number, float) for number in numbers):
        is_measurement = are_many or (mostly_distinct and row_count > 2)
    elif _is_consecutive(numbers):
        is_measurement = are_many and mostly_distinct
    elif are_many:
        is_measurement = int((row_counts == 1).sum()) > 0.1 * row_count
    else:
        is_measurement = mostly_distinct and row_count >= _MIN_MEASUREMENTS
    if is_measurement or (are_many and _is_quantity(split_name(name), numbers, row_counts)):
        return "a measurement on a continuous scale"
    return None


def _parse_amounts(labels: list[str]) -> list[int | float]:
    """Return the numbers in labels that have a unit or a bound, such as `71 kg` or `90+`."""
    notation = Notation.from_text_counts(dict.fromkeys(labels, 1), len(labels))
    results = (notation.parse_cell(label, ".") for label in labels)
    numbers = [result for result in results if isinstance(result, float)]
    if notation == Notation() and CensoredFloat not in map(type, numbers):
        return []
    return [int(number) if number.is_integer() else number for number in numbers]


def _is_consecutive(numbers: list[int | float]) -> bool:
    return max(numbers) - min(numbers) < 1.25 * len(numbers)


def _is_quantity(name: str, numbers: list[int | float], row_counts: Indices) -> bool:
    """Distinguish ages or scores from many numbered classes, which usually start at 0 or 1."""
    if _CATEGORY_NAME.fullmatch(name):
        return False
    counts = row_counts[np.argsort(np.array(numbers, np.float64))]
    decile = len(counts) // 10
    central_count = counts[2 * decile : -2 * decile].mean()
    has_thin_tails = 3 * max(counts[:decile].mean(), counts[-decile:].mean()) < central_count
    has_offset = (
        _is_consecutive(numbers) and len(numbers) > _ALPHABET_SIZE and 5 <= min(numbers) < 100
    )
    return bool(QUANTITY_NAME.fullmatch(name) or has_thin_tails or has_offset)
