"""A cell means the same in a query as in training, or is refused."""

import numpy as np
import pandas as pd
import pytest

from gapfield.core.errors import InputError
from gapfield.core.options import TableRules
from gapfield.core.table.training import revise_dataset
from tests.tables import (
    LIMITS,
    bind_queries,
    get_feature_values,
    get_warning_codes,
    make_column_dataset,
    make_dataset,
    make_raw_table,
    write_to_bytes,
)

RATES = [round(1.5 + 1.25 * row, 2) for row in range(40)]
FRACTIONS = [rate / 100 for rate in RATES]
PERCENTAGES = [f"{rate}%" for rate in RATES]
EUROS = [f"{rate} €".replace(".", ",") for rate in RATES]
COMMA_DECIMALS = [str(rate).replace(".", ",") for rate in RATES]


def fit_schema(cells, **rules):
    return make_dataset({"x": cells, "y": [row % 2 for row in range(len(cells))]}, **rules).schema


def convert_to_format_3(schema):
    (feature,) = schema.features
    old_feature = feature.model_copy(update={"percent": None})
    return schema.model_copy(update={"features": (old_feature,), "default_missing_values": None})


def bind_cell(schema, cell):
    """Return the cell's value, which must be the same in a JSON record and in a CSV file."""
    sources = ([{"x": cell}], f'x,y\n"{cell}",\n')
    (value,) = {schema.features[0].decode(bind_queries(schema, s).values[0, 0]) for s in sources}
    return value


def assert_refused(schema, cell, cause):
    for source in ([{"x": cell}], f'x,y\n"{cell}",\n'):
        with pytest.raises(InputError, match=f"in 'x' cannot be read.*{cause}"):
            bind_queries(schema, source)


@pytest.mark.parametrize(
    ("cells", "query", "expected"),
    [
        (PERCENTAGES, "42%", 0.42),
        (PERCENTAGES, "0.5 %", 0.005),
        (PERCENTAGES, 0.42, 0.42),
        (FRACTIONS, "42%", 0.42),
        (EUROS, "1.250", 1250),
        (EUROS, "1,250", 1.25),
        (EUROS, 1.125, None),
        (COMMA_DECIMALS, "1.125", 1.125),
        ([*COMMA_DECIMALS, "1.300,5"], "1.120", 1120),
        ([*RATES, 2000], "1,250", 1250),
    ],
)
def test_query_is_read_in_training_notation(cells, query, expected):
    schema = fit_schema(cells)
    if expected is None:  # A JSON number has no notation.
        assert bind_queries(schema, [{"x": query}]).values[0, 0] == query
    else:
        assert bind_cell(schema, query) == expected


@pytest.mark.parametrize(
    ("cells", "query", "cause"),
    [
        (RATES, "27.5%", "is a percentage"),
        (RATES, "120\N{FULLWIDTH PERCENT SIGN}", "is a percentage"),
        (FRACTIONS, "0.4%", "is a percentage"),
        (PERCENTAGES, 42, "too large for a fraction"),
        (PERCENTAGES, "-7,5", "too large for a fraction"),
    ],
)
def test_other_scale_is_refused_in_queries_and_appended_rows(cells, query, cause):
    assert_refused(fit_schema(cells), query, cause)
    new_rows = make_raw_table([{"x": query}])
    with pytest.raises(InputError, match=cause):
        revise_dataset(make_column_dataset(cells), new_rows, (), TableRules(), LIMITS)


def test_comma_that_would_be_far_out_of_range_as_separator_needs_evidence():
    schema = fit_schema(COMMA_DECIMALS)
    assert_refused(schema, "1,250", "either a decimal mark or a thousands separator")
    assert bind_queries(schema, [{"x": "1,250"}, {"x": "1,5"}]).values[0, 0] == 1.25


def test_format_3_model_keeps_its_correct_readings():
    for cells in (PERCENTAGES, [*PERCENTAGES, "150%"]):
        assert bind_cell(convert_to_format_3(fit_schema(cells)), "42%") == 0.42
    bare_schema = convert_to_format_3(fit_schema(RATES))
    assert_refused(bare_schema, "27.5%", "is a percentage")
    assert bind_queries(bare_schema, 'x,y\n"1,250",\n"1,5",\n').values[0, 0] == 1.25


def test_percentages_among_plain_numbers_are_refused_in_every_format():
    with pytest.raises(InputError, match="percentage among plain numbers"):
        fit_schema([25, 30, 35, "40%"])


@pytest.mark.parametrize("cells", [RATES, [f"{rate} kg" for rate in RATES]])
def test_duration_type_is_refused_for_numbers_without_time_unit(cells):
    frame = pd.DataFrame({"x": pd.to_timedelta([20], unit="ms")})
    with pytest.raises(InputError, match="is a duration"):
        bind_queries(fit_schema(cells), write_to_bytes(frame.to_parquet))


@pytest.mark.parametrize(
    ("cells", "queries"), [([*RATES, 2000], ["1,250", "1,5"]), (EUROS, ["1.250", "1.5"])]
)
def test_conflicting_decimal_mark_is_refused_until_declared(cells, queries):
    schema, text = fit_schema(cells), "x,y\n" + "".join(f'"{cell}",\n' for cell in queries)
    for source in ([{"x": cell} for cell in queries], text):
        with pytest.raises(InputError, match="another decimal mark") as exc_info:
            bind_queries(schema, source)
    assert exc_info.value.parameter == "decimal"
    declared_table = make_raw_table(text, decimal=queries[1][1])
    assert bind_queries(schema, declared_table).values[:, 0].tolist() == [1.25, 1.5]


@pytest.mark.parametrize("pair", [(0, 1), (False, True), ("no", "yes"), ("N", "Y"), ("f", "t")])
def test_flag_spellings_bind_in_features_and_labels(pair):
    schema = make_dataset({"x": [*pair] * 10, "y": [*pair] * 10}).schema
    spellings = [False, True, 0, 1, "0", "1", "f", "T", "n", "Y", "No", "yes", "FALSE", "WAHR"]
    records = [{"x": cell, "y": cell} for cell in spellings]
    text = "x,y\n" + "".join(f"{cell},{cell}\n" for cell in spellings)
    for source in (records, text):
        queries = bind_queries(schema, source, labelled=True)
        assert queries.values[:, 0].tolist() == queries.labels.tolist() == [0, 1] * 7
    assert bind_queries(schema, records).values[:, 0].tolist() == [0, 1] * 7


@pytest.mark.parametrize(
    ("categories", "query"),
    [(["F", "M"], False), (["N", "T"], True), ([*"AFNTY"], True), (["yes", "no", "maybe"], 1)],
)
def test_other_categories_are_no_flags(categories, query):
    assert bind_cell(fit_schema(categories * 6), query) is None


def test_fractions_from_0_to_1_are_no_flag():
    assert_refused(fit_schema([0, 0.5, 1] * 4), "yes", "not a number")


@pytest.mark.parametrize("sentinels", [[-999], [9999], [997, 999], [-99.9]])
def test_sentinel_counts_as_missing_and_warns(sentinels):
    dataset = make_column_dataset(RATES + sentinels * 3)
    assert get_feature_values(dataset, "x") == RATES
    assert "possible_sentinel" in get_warning_codes(dataset)
    schema = fit_schema(RATES + sentinels * 3)
    assert (schema.features[0].rounded_range, bind_cell(schema, sentinels[0])) == ((0, 60), None)


@pytest.mark.parametrize(
    ("cells", "rules"),
    [
        ([*RATES, 99, 99], {}),
        ([*RATES, 999], {}),
        ([*RATES, 5000, 5000], {}),
        ([*RATES, -999, -999], {"numeric": ["x"]}),
        ([*RATES, -999, -999], {"default_missing_values": False}),
    ],
)
def test_other_numbers_are_no_sentinels(cells, rules):
    assert get_feature_values(make_column_dataset(cells, **rules), "x") == sorted(cells)


def test_markers_add_to_defaults_unless_those_are_dropped():
    cells = ["red", "tan", "NA", "?", "-"] * 4
    added = fit_schema(cells, missing_values=["-"])
    replaced = fit_schema(
        cells, missing_values=["-"], default_missing_values=False, categorical=["x"]
    )
    assert added.features[0].categories == ("red", "tan")
    assert replaced.features[0].categories == ("?", "NA", "red", "tan")
    for schema in (added, replaced):
        assert fit_schema(cells, like=schema).parse_settings == schema.parse_settings
        assert fit_schema(cells, like=schema).features == schema.features


def test_format_3_markers_replace_defaults():
    schema = fit_schema(RATES, missing_values=["-1"])
    assert bind_cell(schema, "NA") is None
    assert_refused(convert_to_format_3(schema), "NA", "not a number")


@pytest.mark.parametrize(
    ("markers", "unmatched"),
    [(["x=-7"], "'x=-7'"), ({"other": ["-7"]}, "'-7'"), (["-7", "n.d."], "'n.d.'"), (["-7"], None)],
)
def test_marker_without_match_is_reported(markers, unmatched):
    dataset = make_column_dataset([*EUROS, "-7,00 €"], missing_values=markers)
    messages = [notice.message for notice in dataset.notices if notice.code == "unmatched_marker"]
    assert [unmatched in message for message in messages] == ([True] if unmatched else [])


def test_default_markers_are_missing_in_records_as_in_their_csv():
    frame = pd.DataFrame({"x": ["a", "nan", "b", "NULL", "a"] * 6, "y": ["p", "q", "?"] * 10})
    dataset = make_dataset(frame.to_dict("records"))
    assert dataset.version == make_dataset(frame.to_csv(index=False)).version
    assert (dataset.schema.classes, np.isnan(dataset.values).sum()) == (("p", "q"), 8)
