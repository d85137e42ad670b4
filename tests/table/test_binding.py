from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gapfield.core.errors import InputError, LimitError
from gapfield.core.options import QueryRules
from gapfield.core.table.binding import Binder
from gapfield.core.table.limits import Limits
from tests.tables import (
    LIMITS,
    bind_queries,
    get_error_cells,
    get_warning_codes,
    make_dataset,
    make_raw_table,
)

ROWS = [
    {"id": 1, "age": 60, "sex": "m", "ward": "7", "fit": True, "y": 1},
    {"id": 2, "age": 40, "sex": "f", "ward": "NA", "fit": False, "y": 2},
    {"id": 3, "age": 50, "sex": "f", "ward": "EMEA", "fit": False, "y": 2},
]
SCHEMA = make_dataset(ROWS).schema


def decode_queries(source, schema=SCHEMA, **rules):
    features = schema.features
    return [
        {
            feature.name: feature.decode(value)
            for feature, value in zip(features, row, strict=True)
            if not np.isnan(value)
        }
        for row in bind_queries(schema, source, **rules).values
    ]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"sex": "m", "age": 41}, {"age": 41, "sex": "m"}),
        ({"age": "41", "ward": 7}, {"age": 41, "ward": "7"}),
        ({"Age ": 41, "sex": " F", "fit": "TRUE"}, {"age": 41, "sex": "f", "fit": "true"}),
        ({"age": nan, "sex": nan, "ward": None, "fit": 0}, {"fit": "false"}),
        ({"age": "NA", "ward": "NA", "sex": ""}, {"ward": "NA"}),
        ({"age": 41, "y": "anything", "id": [1]}, {"age": 41}),
    ],
)
def test_record_is_converted_to_feature_types(record, expected):
    assert decode_queries([record]) == [expected]


def test_file_binds_by_name_and_keeps_empty_records():
    text = ",WARD,Age ,sex\n0,NA,41,NA\n,,,\n2,7.0,,m\n"
    assert decode_queries(text) == [{"age": 41, "ward": "NA"}, {}, {"sex": "m", "ward": "7"}]


def test_empty_batch_has_zero_rows():
    assert (
        bind_queries(SCHEMA, []).values.shape
        == bind_queries(SCHEMA, "age,sex\n").values.shape
        == (0, 4)
    )


@pytest.mark.parametrize(
    ("field", "cell"),
    [("age", cell) for cell in ("old", True, inf, -inf, "1e999", 10**400, [1], {})]
    + [("sex", cell) for cell in (inf, ["m"], {"a": 1})],
)
def test_unreadable_cell_is_reported_or_missing(field, cell):
    records = [{"age": 41}, {field: cell, "fit": True}]
    with pytest.raises(InputError) as exc_info:
        bind_queries(SCHEMA, records)
    assert get_error_cells(exc_info) == [(1, field)]
    queries = bind_queries(SCHEMA, records, bad_values="missing")
    assert queries.observed.tolist() == [1, 1]
    assert [(notice.code, notice.field, notice.rows) for notice in queries.notices] == [
        ("bad_values", field, (1,))
    ]


def test_unknown_field_is_rejected_with_suggestion():
    records = [{"age": 41}, {"aeg": 41, "sex": "m"}]
    with pytest.raises(
        InputError, match="'aeg' is not a feature; the closest is 'age'"
    ) as exc_info:
        bind_queries(SCHEMA, records)
    assert get_error_cells(exc_info) == [(1, "aeg")]
    assert decode_queries(records, unknown_fields="ignore") == [{"age": 41}, {"sex": "m"}]


def test_duplicate_field_is_rejected():
    with pytest.raises(InputError, match="Two columns match the name 'age'"):
        bind_queries(SCHEMA, [{"age": 41, "Age": 42}])


def test_warnings_report_rows_and_field():
    queries = bind_queries(SCHEMA, [{"age": 70, "sex": "m"}, {"sex": "x"}, {"age": 1e300}, {}])
    assert queries.observed.tolist() == [2, 0, 1, 0]
    assert [(notice.code, notice.field, notice.rows) for notice in queries.notices] == [
        ("out_of_range", "age", (2,)),
        ("unseen_category", "sex", (1,)),
        ("nothing_observed", None, (1, 3)),
    ]
    assert (queries.unseen, queries.out_of_range) == ({"sex": 1}, {"age": 1})


def test_kept_fields_are_unchanged():
    records = [{"visit": "007", "age": 41}, {"visit": 2**53 + 1}, {"visit": nan}, {}]
    kept = bind_queries(SCHEMA, records, keep=["visit", "age"]).kept
    assert kept == {"visit": ["007", 2**53 + 1, None, None], "age": [41, None, None, None]}
    assert bind_queries(SCHEMA, "Visit,age\n007,41\n", keep=["visit"]).kept[
        "visit"
    ].to_pylist() == ["007"]
    case_variants = bind_queries(SCHEMA, [{"Visit": 1}, {"visit": 2}], keep=["visit"])
    assert case_variants.kept == {"visit": [1, 2]}
    with pytest.raises(InputError, match="'keep' names 'visit'"):
        bind_queries(SCHEMA, "age,sex\n41,m\n", keep=["visit"])


def test_missing_values_apply_to_queries():
    schema = make_dataset(ROWS, missing_values=["-999", "unknown"]).schema
    for record in ({"age": -999, "fit": True}, {"sex": "Unknown", "fit": True}):
        assert decode_queries([record], schema) == [{"fit": "true"}]
        assert get_warning_codes(bind_queries(schema, [record])) == ["missing_values"]


def test_labels_are_read_for_evaluation():
    assert bind_queries(SCHEMA, "age,y\n1,2.0\n2,\n3,1\n", labelled=True).labels.tolist() == [
        1,
        -1,
        0,
    ]
    with pytest.raises(InputError, match="expected one of 1, 2") as exc_info:
        bind_queries(SCHEMA, [{"y": 1}, {"y": 3}], labelled=True)
    assert get_error_cells(exc_info) == [(1, "y")]


@pytest.mark.parametrize("records", [None, {"age": 1}, [[1]], [{}, None]])
def test_records_must_be_list_of_objects(records):
    with pytest.raises(InputError, match="object"):
        Binder(SCHEMA).bind_records(records, QueryRules(), LIMITS.queries)


def test_record_limit_is_enforced():
    with pytest.raises(LimitError, match=r"limit is .* records"):
        Binder(SCHEMA).bind_records([{}] * 3, QueryRules(), Limits(max_records=2).queries)


def test_cell_limit_counts_absent_columns():
    with pytest.raises(LimitError, match=r"limit is .* cells"):
        Binder(SCHEMA).bind_table(
            make_raw_table("age\n1\n2\n"), QueryRules(), Limits(max_cells=7).queries
        )


CELLS = st.sampled_from(
    [None, nan, inf, 0, 1, 7, 7.0, 41.5, True, "", "NA", "m", "F", "7", "1,234", "5%", "x", [1]]
)
RECORDS = st.lists(
    st.dictionaries(st.sampled_from(["age", "sex", "ward", "fit", "y", "extra"]), CELLS), max_size=4
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(RECORDS)
def test_binding_is_independent_of_batch_and_route(records):
    rules = {"bad_values": "missing", "unknown_fields": "ignore"}
    batch = bind_queries(SCHEMA, records, **rules)
    general = Binder(SCHEMA).bind_table(
        make_raw_table(records), QueryRules(**rules), LIMITS.queries
    )
    np.testing.assert_array_equal(batch.values, general.values)
    assert batch.notices == general.notices
    assert batch.observed.tolist() == (~np.isnan(batch.values)).sum(axis=1).tolist()
    for record, values in zip(records, batch.values, strict=True):
        np.testing.assert_array_equal(bind_queries(SCHEMA, [record], **rules).values[0], values)


def test_range_warning_hides_exact_range():
    tables = [
        {"x": [low, 87.3, *range(20, 80, 2), 20], "y": [0, 1, 1] * 11} for low in (12.7, 18.9)
    ]
    schemas = [make_dataset(table).schema for table in tables]
    probes = [{"x": number} for number in np.linspace(-200, 200, 801).tolist()]
    first, second = (bind_queries(schema, probes).out_of_range for schema in schemas)
    assert first == second
    assert 0 < first["x"] < len(probes)
