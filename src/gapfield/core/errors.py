"""Errors that reject a request, and their stable codes.

A message states the cause first. Advice that names request parameters goes in one closing
sentence, which the console replaces with the names of its own controls, selected by `code`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import islice

MAX_LISTED = 20


class ErrorCode(StrEnum):
    """Every value of an error's `code`. The values are public, so they never change."""

    # The request
    INVALID_INPUT = auto()
    INVALID_PARAMETER = auto()
    UNKNOWN_PARAMETER = auto()
    LIMIT_EXCEEDED = auto()
    OUT_OF_MEMORY = auto()
    # The table
    UNREADABLE_FILE = auto()
    AMBIGUOUS_HEADER = auto()
    AMBIGUOUS_DECIMAL_MARK = auto()
    UNKNOWN_SHEET = auto()
    BAD_VALUES = auto()
    UNKNOWN_COLUMN = auto()
    UNKNOWN_FIELDS = auto()
    CONFLICTING_ROLES = auto()
    INVALID_ROLE_COLUMN = auto()
    CONTINUOUS_TARGET = auto()
    NO_FEATURES = auto()
    SCHEMA_MISMATCH = auto()
    # Models and aliases
    DAMAGED_MODEL = auto()
    UNREADABLE_MODEL = auto()
    INCOMPATIBLE_MODEL = auto()
    ROWS_UNAVAILABLE = auto()
    NOT_FOUND = auto()
    CONFLICT = auto()
    # HTTP
    UNAUTHORIZED = auto()
    FORBIDDEN = auto()
    METHOD_NOT_ALLOWED = auto()
    REQUEST_TIMEOUT = auto()
    HEADERS_TOO_LARGE = auto()
    UNSUPPORTED_ENCODING = auto()
    # The service
    BUSY = auto()
    STORE_UNAVAILABLE = auto()
    STORE_FULL = auto()
    INTERNAL_ERROR = auto()


@dataclass(frozen=True, slots=True)
class BadCell:
    """One fault in a table. Rows count records from 0, and a header is not a record."""

    row: int | None = None
    field: str | None = None
    message: str = ""


class GapfieldError(Exception):
    """Base of all expected errors. `parameter` is the request parameter at fault, if any."""

    code = ErrorCode.INTERNAL_ERROR

    def __init__(
        self,
        detail: str,
        cells: Iterable[BadCell] = (),
        *,
        code: ErrorCode | None = None,
        parameter: str | None = None,
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.cells = tuple(islice(cells, MAX_LISTED))
        self.code = code or self.code
        self.parameter = parameter


class InputError(GapfieldError):
    """The input is invalid."""

    code = ErrorCode.INVALID_INPUT


class LimitError(InputError):
    """The input exceeds a limit; `detail` names the limit and its setting."""

    code = ErrorCode.LIMIT_EXCEEDED


class DamagedModelError(InputError):
    """A model file is corrupt, truncated or of a newer format."""

    code = ErrorCode.DAMAGED_MODEL
