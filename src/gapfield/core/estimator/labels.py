"""The mapping between the caller's labels and a model's classes.

A `y` that names a column is read by the rules for tables. A vector is literal: each distinct value
is a class, because scikit-learn's tools index the columns of `predict_proba` by `np.unique(y)`.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Doubles
from gapfield.core.errors import InputError
from gapfield.core.estimator.frames import Frame, is_instance
from gapfield.core.table.column import Column
from gapfield.core.table.names import format_value, format_values, normalize_text
from gapfield.core.table.parsing.category_normalization import UNSEEN, format_cell
from gapfield.core.table.raw_table import Cells, ColumnFormat, RawTable, factorize_cells, to_list
from gapfield.core.table.schema import (
    WRITABLE_INTEGERS,
    ClassLabel,
    Schema,
    build_class_vocabulary,
    format_label,
)

_MAX_UNCHECKED_CLASSES = 20


@dataclass(frozen=True)
class LiteralLabels:
    """A vector of labels, in which only None and NaN are missing."""

    values: list[ClassLabel]
    """The distinct values."""
    codes: Doubles
    """Each row's index into `values`, or NaN."""

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        distinct_cells, cell_indices, counts = factorize_cells(cells)
        code_by_value: dict[ClassLabel, int] = {}
        codes = np.full(len(distinct_cells), math.nan)
        for index, cell in enumerate(distinct_cells):
            if not counts[index] or cell is None or cell != cell:
                continue
            if not isinstance(format_cell(cell), str):
                raise InputError(
                    "Each label in y must be a string, a boolean or a finite number, "
                    f"got {format_value(cell)}."
                )
            codes[index] = code_by_value.setdefault(cell, len(code_by_value))
        return cls(list(code_by_value), codes.take(cell_indices))

    @property
    def may_be_continuous(self) -> bool:
        """Whether a fit must check that the values are not measurements or ids."""
        labeled_count = int(np.count_nonzero(~np.isnan(self.codes)))
        return len(self.values) > max(_MAX_UNCHECKED_CLASSES, labeled_count // 2) or any(
            isinstance(value, float) and not value.is_integer() for value in self.values
        )

    def build_classes(self) -> tuple[ClassLabel, ...]:
        """Return each value's class, in quotes if a table could not express it, as `"a "`."""
        texts = [format_cell(value) for value in self.values]
        counts = Counter(texts)
        numerals = {format_cell(value) for value in self.values if not isinstance(value, str)}
        classes: list[ClassLabel] = []
        for value, text in zip(self.values, texts, strict=True):
            if isinstance(value, str):
                is_ambiguous = text in numerals or (counts[text] > 1 and value != text)
                classes.append(
                    json.dumps(value) if is_ambiguous or not text else normalize_text(value)
                )
            elif isinstance(value, float):
                classes.append(int(value) if str(text).lstrip("-").isdigit() else value)
            else:
                classes.append(value if value in WRITABLE_INTEGERS else str(value))
        return tuple(classes)

    def replace_target(self, table: RawTable, target: str) -> RawTable:
        formats = {**table.formats, target: ColumnFormat(classes=self.build_classes())}
        columns = {**table.columns, target: self.codes.tolist()}
        return replace(table, columns=columns, formats=formats)

    def sort_values(self, schema: Schema) -> list[ClassLabel]:
        """Return `values` in the order of the classes of the model that was fitted to them."""
        value_by_class = dict(zip(self.build_classes(), self.values, strict=True))
        return [value_by_class[label] for label in schema.classes]


def encode_labels(
    cells: Cells, schema: Schema, literal_values: Sequence[ClassLabel] | None
) -> Doubles:
    """Return each row's class code, NaN if it is unlabeled, or `UNSEEN`, by the fit's rules."""
    table = _to_table(cells)
    if literal_values is None:
        column = Column(table, "y", schema.get_markers(schema.target))
        parsed = column.lookup_categories(build_class_vocabulary(schema.classes))
        if parsed.problems:
            cell, problem = parsed.problems[0]
            raise InputError(f"y has an invalid label: {problem.format_message(cell)}.")
        return parsed.values
    labels = LiteralLabels.from_cells(table.get_cells("y"))
    code_by_value = {value: code for code, value in enumerate(literal_values)}
    code_by_text = {format_label(value): code for value, code in code_by_value.items()}
    codes = [
        code_by_value.get(value, code_by_text.get(format_label(value), UNSEEN))
        for value in labels.values
    ]
    return np.array([*codes, math.nan]).take(np.nan_to_num(labels.codes, nan=-1).astype(np.int64))


def convert_to_classes(cells: Cells, schema: Schema, literal_values: Sequence[ClassLabel]) -> Cells:
    """Replace literal labels with the model's classes, which the rules for tables keep apart."""
    codes = encode_labels(cells, schema, literal_values)
    if len(unseen_rows := np.flatnonzero(codes == UNSEEN)):
        raise InputError(
            "y has labels that the model does not know; expected one of "
            f"{format_values(literal_values)}, got {format_value(to_list(cells)[unseen_rows[0]])}."
        )
    return [None if math.isnan(code) else schema.classes[int(code)] for code in codes.tolist()]


def extract_class_labels(
    cells: Cells, y: Any, schema: Schema, literal_values: Sequence[ClassLabel] | None
) -> NDArray[Any]:
    """Return the schema's classes in the type of `y`, each in its most frequent spelling."""
    codes = encode_labels(cells, schema, literal_values)
    cell_indices = factorize_cells(_to_table(cells).get_cells("y"))[1]
    _, first_rows, counts = np.unique(cell_indices, return_index=True, return_counts=True)
    row_by_code = {codes[row]: row for row in first_rows[np.argsort(counts, kind="stable")]}
    row_indices = [row_by_code[code] for code in range(len(schema.classes))]
    if isinstance(y, np.ndarray) and y.dtype != object:
        return np.asarray(y).ravel()[row_indices]
    if is_instance(getattr(y, "dtype", None), "pandas", "CategoricalDtype"):
        return np.asarray(y.take(row_indices))
    if isinstance(cells, list):
        return np.array([cells[row] for row in row_indices], object)
    labels: NDArray[Any] = np.asarray(cells.take(row_indices))
    return labels


def _to_table(cells: Cells) -> RawTable:
    return Frame({"y": cells}, len(cells), has_names=True).to_table()
