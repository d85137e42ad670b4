"""The typed route must give exactly what the general route gives."""

import json
import random
from math import inf, nan

import pytest

from gapfield.app.formats.json_reader import parse_json, parse_typed_records
from gapfield.core.errors import InputError
from gapfield.core.options import QueryRules
from gapfield.core.table.binding import Binder
from tests.tables import LIMITS, make_dataset, make_raw_table

NAMES = ["age", "slot1", "records", "größe", "a b", "a/b", "😀", "7", "__class__", 'a"b', "a\\b"]
NUMBERS = [None, 0, -0.0, 7, 41.5, -999, 5e-324, 1e300, 2**53 + 1, 2**64 + 1, "41", "-0.50", ""]
CATEGORIES = [
    None,
    "m",
    "F",
    " m",
    "7",
    7,
    7.0,
    True,
    "NA",
    "é",
    "e\u0301",
    "a\nb",
    "007",
    10**30,
    "",
]
LISTS = [None, "a;b", "c", "b, a", "a;z", "", "-999", ["a", "c"], ["z"], [], [1], 7]
INVALID_CELLS = [
    nan,
    inf,
    10**400,
    False,
    "1,234",
    "1.234",
    "1_0",
    "٣",
    "nan",
    "-999",
    "5%",
    "\0",
    [1],
    {},
]


def run_binding(bind, *arguments):
    try:
        queries = bind(*arguments, LIMITS.queries)
    except InputError as error:
        return error.detail, list(error.cells)
    return repr((queries.values.tolist(), queries.kept)), queries.notices


def generate_binder(rng):
    numeric_name, categorical_name = rng.sample(NAMES, 2)
    categories = ["m", "f", rng.choice(["NA", "é", "a\nb"]), rng.choice(["7", "true", "007"])]
    table = {
        numeric_name: [1, 5, 9, 50],
        categorical_name: categories,
        "id": [1, 2, 3, 4],
        "y": [0, 1, 0, 1],
    }
    rules = rng.choice([{}, {"missing_values": ["-999"]}, {"categorical": [categorical_name]}])
    cells = {numeric_name: NUMBERS, categorical_name: CATEGORIES, "id": CATEGORIES, "y": CATEGORIES}
    if rng.random() < 0.3:
        table = {name: column * 3 for name, column in table.items() if name != "id"}
        table["ways"] = [["a", "b"], ["c"], ["a", "c"], ["b"]] * 3
        cells |= {"ways": LISTS, "ways: a": [None, True, 0, "maybe"]}
    if rng.random() < 0.3:
        cells[rng.choice(["visit", "Visit", "ID", f"{numeric_name} "])] = NUMBERS
    return Binder(make_dataset(table, **rules).schema), cells


def generate_records(cells, rng):
    return [
        {
            name: rng.choice(valid_cells if rng.random() < 0.95 else INVALID_CELLS)
            for name, valid_cells in rng.sample([*cells.items()], rng.randint(0, len(cells)))
        }
        for _ in range(rng.randint(0, 3))
    ]


@pytest.mark.parametrize("seed", range(4))
def test_routes_give_equal_values_warnings_and_errors(seed):
    rng, typed_count = random.Random(seed), 0
    for _ in range(25):
        binder, cells = generate_binder(rng)
        for _ in range(20):
            request = {"records": generate_records(cells, rng)}
            text = json.dumps(request, ensure_ascii=rng.random() < 0.5).encode()
            records = parse_json(text)["records"]
            rules = QueryRules(
                keep=rng.sample([*cells, "visit"], rng.randint(0, 1)),
                unknown_fields=rng.choice(["error", "ignore"]),
                bad_values=rng.choice(["error", "missing"]),
            )
            general = run_binding(binder.bind_table, make_raw_table(records), rules)
            assert run_binding(binder.bind_records, records, rules) == general, (text, rules)
            if (
                typed_body := parse_typed_records(text, binder.typed_reader, LIMITS.queries)
            ) is not None:
                typed_count += 1
                general = run_binding(binder.bind_table, make_raw_table(records), QueryRules())
                assert run_binding(binder.bind_records, typed_body[0], QueryRules()) == general, (
                    text
                )
    assert typed_count > 100
