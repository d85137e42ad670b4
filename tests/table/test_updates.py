"""Rows that are sent again with a stored key."""

import pytest

from gapfield.core.errors import InputError
from gapfield.core.options import TableRules
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.training import revise_dataset
from tests.tables import LIMITS, get_warning_codes, make_dataset

ROWS = [
    {"visit": 1, "ward": "east", "age": 30, "day": "2024-01-05", "w": 1, "y": "ill"},
    {"visit": 2, "ward": "west", "age": 41, "day": "2024-02-05", "w": 2, "y": "well"},
    {"visit": 3, "ward": "east", "age": 57, "day": "2024-03-05", "w": 3, "y": None},
]


def build_dataset(rows):
    return make_dataset(rows, key="visit", categorical=["ward"], time="day", weight="w")


def revise_rows(records, remove=()):
    table = (
        records
        if isinstance(records, RawTable)
        else RawTable.from_records(records, LIMITS.training)
    )
    return revise_dataset(build_dataset(ROWS), table, remove, TableRules(), LIMITS)


@pytest.mark.parametrize(
    "change", [{"y": "ill"}, {"y": "dead"}, {"age": None}, {"ward": "north"}, {"w": 7}, {}]
)
def test_only_sent_columns_change(change):
    expected = build_dataset([*ROWS[:2], ROWS[2] | change])
    assert revise_rows([{"visit": 3, **change}]).version == expected.version


def test_file_updates_its_columns_and_an_empty_cell_clears():
    table = RawTable({"visit": ["3"], "Y": ["ill"], "age": [""]}, 1, typed=False)
    expected = build_dataset([*ROWS[:2], ROWS[2] | {"y": "ill", "age": None}])
    assert revise_rows(table).version == expected.version


def test_each_record_updates_its_own_fields():
    new = ROWS[0] | {"visit": 4, "age": 70}
    actual = revise_rows([{"visit": 3, "y": "ill"}, new, {"visit": 1, "age": None}])
    expected = [ROWS[0] | {"age": None}, ROWS[1], ROWS[2] | {"y": "ill"}, new]
    assert actual.version == build_dataset(expected).version


def test_removed_key_is_replaced_whole():
    record = {"visit": 3, "age": 5, "day": "2024-04-01", "w": 1, "y": "ill"}
    assert revise_rows([record], remove=[3]).version == build_dataset([*ROWS[:2], record]).version


def test_required_cell_cannot_be_cleared():
    with pytest.raises(InputError, match="time column"):
        revise_rows([{"visit": 3, "day": None}])


def test_label_for_unknown_key_is_reported():
    record = {"visit": 9, "day": "2024-04-01", "w": 1, "y": "ill"}
    assert "unknown_keys" in get_warning_codes(revise_rows([record]))
