from collections import Counter

import numpy as np
import pytest

from gapfield.core.errors import DamagedModelError, InputError
from gapfield.core.options import TableRules
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.training import read_columns, revise_dataset
from tests.tables import (
    LIMITS,
    bind_queries,
    get_column_kinds,
    get_error_cells,
    make_dataset,
    make_raw_table,
)

ROLES = {"group": "who", "time": "seen", "weight": "w"}
ROWS = [
    {"who": f"p{row // 2}", "seen": f"2024-01-{row + 1:02}", "w": row, "x": row + 0.5, "y": row % 2}
    for row in range(8)
]


def revise_rows(stored, rows=None, remove=(), **rules):
    return revise_dataset(
        stored, rows and make_raw_table(rows), remove, TableRules(**rules), LIMITS
    )


def generate_visits(count=30):
    return [
        {"patient_id": row // 2, "seen": f"2024-01-{row + 1:02}", "x": row + 0.5, "y": row % 2}
        for row in range(count)
    ]


def test_rows_keep_group_time_and_weight():
    dataset = Dataset.from_bytes(make_dataset(ROWS, **ROLES).to_bytes())
    assert get_column_kinds(dataset) == {
        "x": "numeric",
        "who": "group",
        "seen": "time",
        "w": "weight",
    }
    order = np.argsort(dataset.values[:, 0])
    assert dataset.weights[order].tolist() == list(range(8))
    assert dataset.times[order].tolist() == list(range(19_723, 19_731))
    assert (dataset.ids[order][::2] == dataset.ids[order][1::2]).all()
    assert len(set(dataset.ids)) == 4


def test_ids_are_normalized_and_may_be_missing():
    rows = [row | {"who": [None, 7, "7.0", "007"][index % 4]} for index, row in enumerate(ROWS)]
    ids = Counter(make_dataset(rows, **ROLES).ids.tolist())
    assert (ids.pop(0), sorted(ids.values())) == (2, [2, 4])


def test_metadata_changes_version_unless_ignored():
    plain = [{"x": row["x"], "y": row["y"]} for row in ROWS]
    assert make_dataset(ROWS, ignore=list(ROLES.values())).version == make_dataset(plain).version
    changes = [{}, {"who": "p3"}, {"seen": "2025-01-01"}, {"w": 9}]
    versions = {make_dataset([ROWS[0] | change, *ROWS[1:]], **ROLES).version for change in changes}
    assert len(versions) == 4


def test_metadata_breaks_row_order_ties():
    rows = [row | {"x": row["y"]} for row in ROWS]
    assert make_dataset(rows, **ROLES).version == make_dataset(rows[::-1], **ROLES).version


def test_like_append_and_refit_keep_metadata():
    whole = make_dataset(ROWS, **ROLES)
    assert make_dataset(ROWS, target=None, like=whole.schema).version == whole.version
    assert revise_rows(whole).version == whole.version
    assert revise_rows(make_dataset(ROWS[:5], **ROLES), ROWS[5:]).version == whole.version
    with pytest.raises(InputError, match="lacks 'who'"):
        make_dataset(
            [{name: cell for name, cell in row.items() if name != "who"} for row in ROWS],
            like=whole.schema,
        )
    with pytest.raises(InputError, match="have dates in 'seen'"):
        revise_rows(whole, [ROWS[1] | {"seen": 5}])


def test_declared_metadata_column_is_also_feature():
    dataset = make_dataset(ROWS, **ROLES, numeric=["seen"], categorical=["who"])
    assert get_column_kinds(dataset) == {
        "x": "numeric",
        "seen": "numeric",
        "who": "categorical",
        "w": "weight",
    }
    assert dataset.schema.features[-1].identifier
    assert revise_rows(dataset).version == dataset.version


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"w": -1}, "0 or more"),
        ({"w": None}, "0 or more"),
        ({"w": "heavy"}, "'heavy' is not a number"),
        ({"seen": None}, "needs a value in the time column"),
        ({"seen": "soon"}, "'soon' is not a date"),
        ({"who": ["p1"]}, "is a list"),
    ],
)
def test_invalid_metadata_cell_is_reported(change, cause):
    with pytest.raises(InputError, match=cause) as exc_info:
        make_dataset([*ROWS, ROWS[0] | change, {}], **ROLES)
    assert get_error_cells(exc_info) == [(8, *change)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"w": 0}, "add up to"),
        ({"w": 1e308}, "add up to"),
        ({"who": "p1"}, "two different values"),
        ({"seen": "2024-01-01"}, "two different values"),
    ],
)
def test_degenerate_metadata_column_is_rejected(change, cause):
    with pytest.raises(InputError, match=cause):
        make_dataset([row | change for row in ROWS], **ROLES)


def test_conflicting_roles_are_rejected():
    with pytest.raises(InputError, match="roles time and weight"):
        make_dataset(ROWS, time="w", weight="w")


def test_only_evaluation_reads_weights():
    schema = make_dataset(ROWS, **ROLES).schema
    assert bind_queries(schema, [ROWS[0] | {"w": "any"}]).weights is None
    assert bind_queries(schema, ROWS[1:3], labelled=True).weights.tolist() == [1, 2]
    assert bind_queries(schema, [{"x": 1, "y": 1}], labelled=True).weights is None
    with pytest.raises(InputError, match="0 or more"):
        bind_queries(schema, [ROWS[0] | {"w": -2}], labelled=True)


def test_id_column_is_inferred():
    dataset = make_dataset(generate_visits())
    assert dataset.schema.id_column == "patient_id"
    assert [*Counter(dataset.ids).values()] == [2] * 15
    assert (
        revise_rows(make_dataset(generate_visits()[:28]), generate_visits()[28:]).version
        == dataset.version
    )
    without = make_dataset(generate_visits(), ignore=["patient_id"])
    assert without.metadata == {}
    assert revise_rows(dataset, ignore=["patient_id"]).version == without.version


def test_refit_assigns_role_to_stored_column():
    stored, roles = make_dataset(generate_visits()), {"group": "patient_id", "time": "seen"}
    expected = make_dataset(generate_visits(), **roles, datetime=["seen"])
    assert revise_rows(stored, **roles).version == expected.version
    assert sorted(revise_rows(stored, weight="x").weights) == [
        row["x"] for row in generate_visits()
    ]
    with pytest.raises(InputError, match="Post the whole table"):
        revise_rows(make_dataset(generate_visits(), ignore=["seen"]), time="seen")


def test_modified_weight_fails_version_check():
    data = make_dataset(ROWS, **ROLES).to_bytes()
    with pytest.raises(DamagedModelError):
        Dataset.from_bytes(data.replace(np.float64(7).tobytes(), np.float64(8).tobytes()))


def test_read_columns_needs_no_target():
    features, ignored, _ = read_columns(make_raw_table(generate_visits()), TableRules(), LIMITS)
    assert [feature.name for feature in features] == ["seen", "x", "y"]
    assert [column.reason for column in ignored] == ["identifier"]
