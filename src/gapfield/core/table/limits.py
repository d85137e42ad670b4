"""Size limits for tables and predictions."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gapfield.core.errors import LimitError

_LIMIT_UNITS = {
    "max_fit_bytes": "bytes in a table to fit, also after decompression",
    "max_predict_bytes": "bytes in a table to predict, also after decompression",
    "max_rows": "training rows",
    "max_columns": "columns",
    "max_cells": "cells",
    "max_classes": "classes",
    "max_records": "records in one prediction",
    "max_memberships": "memberships (records x classes) in one prediction",
    "max_explain_records": "records to explain",
}


@dataclass(frozen=True)
class Limits:
    max_fit_bytes: int = 512 * 2**20
    max_predict_bytes: int = 64 * 2**20
    max_rows: int = 2_000_000
    max_columns: int = 5_000
    max_cells: int = 100_000_000
    max_classes: int = 1_000
    max_records: int = 200_000
    max_memberships: int = 10_000_000
    max_explain_records: int = 1_000
    advice: str = "Reduce the size of the input."
    """The last sentence of a `LimitError`. `{}` is replaced by the upper-case limit name."""

    def check_limit(self, limit_name: str, actual: int) -> None:
        maximum = getattr(self, limit_name)
        if actual > maximum:
            raise LimitError(
                f"The limit is {maximum:,} {_LIMIT_UNITS[limit_name]}, but the input has at least "
                f"{actual:,}. {self.advice.format(limit_name.upper())}"
            )

    @cached_property
    def training(self) -> "Bounds":
        return Bounds(self, "max_fit_bytes", "max_rows")

    @cached_property
    def queries(self) -> "Bounds":
        return Bounds(self, "max_predict_bytes", "max_records")


@dataclass(frozen=True)
class Bounds:
    """The limits that apply to one table: either training data or queries."""

    limits: Limits
    byte_limit_name: str
    row_limit_name: str

    @property
    def max_bytes(self) -> int:
        return int(getattr(self.limits, self.byte_limit_name))

    def check_bytes(self, byte_count: int) -> None:
        self.limits.check_limit(self.byte_limit_name, byte_count)

    def check_rows(self, row_count: int) -> None:
        self.limits.check_limit(self.row_limit_name, row_count)

    def check_shape(self, row_count: int, column_count: int) -> None:
        self.check_rows(row_count)
        self.limits.check_limit("max_columns", column_count)
        self.limits.check_limit("max_cells", row_count * column_count)


_MAX_SIZES: dict[str, Any] = {name: sys.maxsize for name in _LIMIT_UNITS if name != "max_classes"}
NO_LIMITS = Limits(**_MAX_SIZES)
"""For in-process use, where only the class count is limited."""
