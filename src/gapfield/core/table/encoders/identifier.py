"""Ids that repeat, such as those of shops or patients. Unique ids are ignored."""

import re
from itertools import islice
from typing import Any, Literal, Self

import numpy as np

from gapfield.core.arrays import Doubles
from gapfield.core.table.column import Column
from gapfield.core.table.encoders.base import (
    MAX_SCALE_STEPS,
    MIN_ROWS_PER_CATEGORY,
    IgnoreReason,
    split_name,
)
from gapfield.core.table.encoders.categorical import CategoricalEncoder, CategoricalFeature
from gapfield.core.table.encoders.datetimes import has_dates
from gapfield.core.table.encoders.numeric import SUBJECT_NOUNS, has_lookup_codes
from gapfield.core.table.parsing.numerals import is_common_unit

_MAX_NUMBERED_CATEGORIES = 4

# These patterns match a column's name, as `split_name` returns it.
_ENTITY = (
    f"{SUBJECT_NOUNS}|row|line|record|sample|serial|order|invoice|transaction|session|visit|loan|study"
    "|encounter|ticket|store|shop|product"
)
_ID_NAME = re.compile(
    rf"(({_ENTITY}) ?)?(id|uuid|guid)|idnum|idno|seqn|mrn|ssn"
    r"|([cefprsu]|hh|pt|pat|u?subj|cust|emp|resp|obj|object) ?id"
)
# Such a name may also denote a small set, like `region_id` or `visit number`.
_POSSIBLE_ID_NAME = re.compile(
    rf".+ (id|uuid|guid)|id .+|s[lr]? no|({_ENTITY}) ?(number|num|nbr|no|nr|code|key)"
)
_UNIT_IN_NAME = re.compile(r"[(\[].+[)\]]|[ _](mm|cm|in)$")


class IdentifierFeature(CategoricalFeature):
    is_monitored = False

    identifier: Literal[True]

    @property
    def note(self) -> str:
        return "ids that repeat"

    def describe(self, values: Doubles) -> dict[str, Any]:
        return {"identifier": True}


class IdentifierEncoder(CategoricalEncoder):
    feature_class = IdentifierFeature

    @classmethod
    def from_column(cls, column: Column) -> Self:
        name = column.name
        return cls([IdentifierFeature(name=name, kind="categorical", exact=True, identifier=True)])

    @classmethod
    def infer(cls, column: Column) -> Self | IgnoreReason | None:
        if not _has_ids(column):
            return None
        distinct_count, cell_count = column.distinct_and_total_counts
        frequent_count = sum(
            count for _, count in column.value_counts if count > MIN_ROWS_PER_CATEGORY
        )
        if cell_count < MIN_ROWS_PER_CATEGORY * distinct_count and 2 * frequent_count < cell_count:
            return IgnoreReason.IDENTIFIER
        return cls.from_column(column)


def _has_ids(column: Column) -> bool:
    """Return whether the column has the name of an id, and values that agree with that."""
    name = split_name(column.name)
    is_id_name, is_subject_name = _ID_NAME.fullmatch(name), re.fullmatch(SUBJECT_NOUNS, name)
    if not (is_id_name or is_subject_name or _POSSIBLE_ID_NAME.fullmatch(name)):
        return False
    # If a lookup code does hold subjects, `related_rows` finds that from the rows.
    if has_lookup_codes(column) or _UNIT_IN_NAME.search(column.name):
        return False
    distinct_count, cell_count = column.distinct_and_total_counts
    has_digits = all(
        re.search(r"\d", str(value)) for value, _ in islice(column.value_counts, 1_000)
    )
    max_categories = _MAX_NUMBERED_CATEGORIES if is_id_name and has_digits else MAX_SCALE_STEPS
    are_few = distinct_count <= max_categories
    if distinct_count < 2 or (are_few and distinct_count < 0.75 * cell_count):
        return False
    # `subject` may be a school subject, and `family` a family of plants.
    if is_subject_name and (are_few or not has_digits):
        return False
    if (unit := column.notation.unit) and unit.islower() and is_common_unit(unit):
        return False
    # Some ids, like `12E4` or `1.2`, parse as numbers by chance.
    fraction_count = int(np.count_nonzero(column.numbers.values % 1 > 0))
    return 10 * fraction_count < cell_count and not has_dates(column)
