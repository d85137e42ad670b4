"""Warnings that accompany a successful reply, and their stable codes."""

from dataclasses import dataclass
from enum import StrEnum, auto


class WarningCode(StrEnum):
    """Every value of a warning's `code`. The values are public, so they never change."""

    # Reading a table
    SKIPPED_LINES = auto()
    OTHER_SHEETS = auto()
    MISSING_VALUES = auto()
    BAD_VALUES = auto()
    CENSORED_VALUES = auto()
    # Fitting
    SHORT_DURATIONS = auto()
    AMBIGUOUS_DATES = auto()
    NA_AS_CATEGORY = auto()
    POSSIBLE_SENTINEL = auto()
    UNMATCHED_MARKER = auto()
    UNORDERED_CATEGORIES = auto()
    MERGED_SPELLINGS = auto()
    RARE_CATEGORIES = auto()
    UNLABELLED_ROWS = auto()
    UNKNOWN_KEYS = auto()
    IGNORED_COLUMN = auto()
    INFORMATIVE_COLUMN = auto()
    POSSIBLE_LEAK = auto()
    COUNTED_ROWS = auto()
    COPIED_ROWS = auto()
    RELATED_ROWS = auto()
    SINGLE_GROUP = auto()
    CHANGES_OVER_TIME = auto()
    # Saving
    CONTAINS_ROWS = auto()
    # Querying
    ABSENT_COLUMNS = auto()
    ABSENT_FEATURES = auto()
    MISSPELT_FEATURE = auto()
    UNSEEN_CATEGORY = auto()
    UNSEEN_OPTION = auto()
    OUT_OF_RANGE = auto()
    NOTHING_OBSERVED = auto()
    DRIFT = auto()
    TRAINING_ROWS = auto()
    STALE = auto()


@dataclass(frozen=True, slots=True)
class Notice:
    """A warning for the caller, with the first records that it concerns, counted from 0."""

    code: str
    message: str
    field: str | None = None
    rows: tuple[int, ...] | None = None
