import json
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from gapfield.app.formats.json_reader import parse_typed_records
from gapfield.core.errors import InputError, LimitError
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.table.binding import Binder
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.limits import Limits
from gapfield.core.table.training import build_dataset, revise_dataset
from tests.tables import (
    LIMITS,
    bind_queries,
    get_column_kinds,
    get_error_cells,
    get_warning_codes,
    make_column_dataset,
    make_dataset,
    make_raw_table,
    write_to_bytes,
)

OPTIONS = np.array(["App", "Chat", "Phone", "Post", "Text"])
SELECTIONS = np.random.default_rng(0).random((80, 5)) < 0.4
SELECTIONS[~SELECTIONS.any(axis=1), 0] = True
LISTS = [OPTIONS[row].tolist() for row in SELECTIONS]
CELLS = [*map(";".join, LISTS)]
DATASET = make_column_dataset(CELLS)


def bind_options(record):
    values = bind_queries(DATASET.schema, [record]).values[0, 1:]
    return None if np.isnan(values).all() else OPTIONS[values == 1].tolist()


def test_each_option_is_a_feature():
    features = DATASET.schema.features[1:]
    assert [(item.name, item.field) for item in features] == [
        (f"x: {option}", "x") for option in OPTIONS
    ]
    order = np.argsort(DATASET.values[:, 0])
    np.testing.assert_array_equal(DATASET.values[order, 1:], SELECTIONS)
    assert Dataset.from_bytes(DATASET.to_bytes()).schema == DATASET.schema


@pytest.mark.parametrize(
    "write",
    [
        *(item.join for item in ("; ", ",", ", ", "|", "\n", " / ", "+", " ", ";#", "、")),
        lambda options: f"c({json.dumps(options)[1:-1]})",
        lambda options: str(tuple(options)),
        lambda options: ";".join(reversed(options)) + ";",
        lambda options: "{" + ",".join(options) + "}",
        json.dumps,
        str,
        list,
    ],
)
def test_list_notations_are_equivalent(write):
    assert make_column_dataset([*map(write, LISTS)]).version == DATASET.version


@pytest.mark.parametrize(
    ("write", "cells"),
    [("to_csv", CELLS), ("to_excel", CELLS), ("to_parquet", LISTS), ("to_feather", LISTS)],
)
def test_lists_are_read_in_every_format(write, cells):
    frame = pd.DataFrame({"x": cells, "other": np.arange(80) + 0.5, "y": np.arange(80) % 2})
    data = write_to_bytes(getattr(frame, write))
    assert make_dataset(data).version == DATASET.version
    np.testing.assert_array_equal(bind_queries(DATASET.schema, data).values[:, 1:], SELECTIONS)


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"x": "Text;Chat"}, ["Chat", "Text"]),
        ({"X": "text, chat"}, ["Chat", "Text"]),
        ({"x": ["Post"]}, ["Post"]),
        ({"x": []}, []),
        ({"x": ""}, None),
        ({"x": "App;Chat", "x: App": False, "x: Post": True}, ["Chat", "Post"]),
    ],
)
def test_query_binds_list_field(record, options):
    assert bind_options(record) == options


def test_list_counts_once_and_unseen_option_warns():
    queries = bind_queries(DATASET.schema, [{"x": "App", "other": 1}, {"x": "App;Fax"}], keep=["x"])
    assert queries.observed.tolist() == [2, 1]
    assert [(notice.code, notice.field, notice.rows) for notice in queries.notices] == [
        ("unseen_option", "x", (1,))
    ]
    assert queries.kept == {"x": ["App", "App;Fax"]}
    with pytest.raises(InputError, match="not a list of options") as exc_info:
        bind_queries(DATASET.schema, [{"x": [["App"]]}])
    assert get_error_cells(exc_info) == [(0, "x")]


def test_rare_items_are_not_options():
    dataset = make_column_dataset([*CELLS, "App;my cousin Ann", "Chat;by pigeon"])
    assert dataset.schema.names == DATASET.schema.names
    assert get_warning_codes(dataset) == ["unseen_option"]


def test_like_and_append_keep_options():
    rows = [{"x": cell, "other": row + 0.5, "y": row % 2} for row, cell in enumerate(CELLS)]
    assert make_dataset(rows, like=DATASET.schema).version == DATASET.version
    appended = revise_dataset(
        make_dataset(rows[:70]), make_raw_table(rows[70:]), (), TableRules(), LIMITS
    )
    assert appended.version == DATASET.version
    with pytest.raises(LimitError, match="columns"):
        build_dataset(make_raw_table(rows), TableRules("y"), Limits(max_columns=5))


@pytest.mark.parametrize(
    "cells",
    [
        [f"{city}, {state}" for city in ("Paris", "Troy", "Rome") for state in ("TX", "NY", "OH")],
        [f"{colour}/{size}" for colour in ("red", "blue", "tan") for size in "SML"] + ["red"],
        [*map(", ".join, permutations(["Lee", "Scott", "Martin", "Jordan"], 2))],
        [*map("/".join, permutations(["JFK", "LAX", "SFO", "ORD", "ATL"], 2))],
        ["1/2", "1/4", "3/4", "1/8", "3/8", "1", "2", "3", "4"],
        ["North", "South", "East", "West", "North East", "North West", "South East", "South West"],
        ["A/A", "A/G", "G/A", "G/G"],
        ["strongly agree", "agree", "disagree", "strongly disagree", "not sure", "sure"],
        ["Research & Development", "Sales", "Human Resources", "Sales & Marketing"],
    ],
)
def test_compound_names_are_not_split(cells):
    assert get_column_kinds(make_column_dataset(cells * 5))["x"] == "categorical"


@pytest.mark.parametrize("separator", ";,")
def test_options_may_be_numbers(separator):
    cells = [separator.join(map(str, np.flatnonzero(row) + 1)) for row in SELECTIONS]
    assert [item.option for item in make_column_dataset(cells).schema.features[1:]] == list("12345")


def test_separator_inside_parentheses_does_not_split():
    cells = [cell.replace(";", ", ").replace("Chat", "Chat (web, SMS)") for cell in CELLS]
    assert make_column_dataset(cells).schema.features[2].option == "Chat (web, SMS)"


def test_lists_take_typed_route():
    binder = Binder(DATASET.schema)
    text = b'{"records": [{"x": "App;Post"}, {"x": ["Chat"]}]}'
    records, _ = parse_typed_records(text, binder.typed_reader, LIMITS.queries)
    queries = binder.bind_records(records, QueryRules(), LIMITS.queries)
    assert queries.values[:, 1:].tolist() == [[1, 0, 0, 1, 0], [0, 1, 0, 0, 0]]


def test_declared_categorical_is_not_split():
    assert get_column_kinds(make_column_dataset(CELLS, categorical=["x"]))["x"] == "categorical"
