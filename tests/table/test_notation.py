import numpy as np
import pandas as pd
import pytest

from gapfield.core.errors import InputError
from gapfield.core.notices import WarningCode
from gapfield.core.options import TableRules
from gapfield.core.table.training import revise_dataset
from tests.tables import (
    LIMITS,
    bind_queries,
    get_column_kinds,
    get_error_cells,
    get_feature_values,
    get_warning_codes,
    make_column_dataset,
    make_dataset,
    make_raw_table,
    write_to_bytes,
)

MASSES = [round(50.5 + 1.25 * row, 2) for row in range(30)]
CODE_TEMPLATES = [("{}a", "{}b"), ("{} A", "{} B"), ("{} Oak", "{} Elm"), ("{}R",) * 9 + ("{}L",)]
SECONDS = [61 + 397 * row for row in range(30)]


def make_frame(cells):
    return pd.DataFrame({"x": cells, "y": np.arange(len(cells)) % 2})


def bind_cells(schema, *cells):
    return bind_queries(schema, [{"x": cell} for cell in cells]).values[:, -1].tolist()


@pytest.mark.parametrize(
    "template",
    [
        *("{} kg", "{}kg", "{}\N{NO-BREAK SPACE}°C", "{} mg/dL", "{} kg/m2", "{} m²", "{} µg"),
        *(
            "{} sq ft",
            "{} beats per minute",
            "{} x10^9/L",
            "{} mL/min/1.73m2",
            '{}"',
            "{} min",
            "{} lbs.",
            "{}元",
        ),
        *("USD {}", "CHF{}", "{} EUR", "R$ {}", "Rs. {}", "{} zł", "₩{}", "${}/hr", "pH {}"),
        *("{} sq.m", "{} ft-lb", "{} l/100 km", "{} cmH2O", "{} mg / dL", "{} US dollars", "{}″"),
        *("S/. {}", "US $ {}", "KSh{}"),
    ],
)
def test_unit_is_parsed_and_optional_in_queries(template):
    cells = [*map(template.format, MASSES)]
    dataset = make_column_dataset(cells)
    assert dataset.version == make_column_dataset(MASSES).version
    query_cells = (template.format(61), template.format(-0.5), 61, "61")
    assert bind_cells(dataset.schema, *query_cells) == [61, -0.5, 61, 61]


@pytest.mark.parametrize("writer_name", ["to_csv", "to_excel", "to_parquet", "to_json"])
def test_units_are_parsed_in_all_file_formats(writer_name):
    data = write_to_bytes(getattr(make_frame([f"{mass} kg" for mass in MASSES]), writer_name))
    assert get_feature_values(make_dataset(data), "x") == MASSES


@pytest.mark.parametrize("writer_name", ["to_csv", "to_excel", "to_parquet", "to_json"])
def test_inferred_decimal_comma_applies_to_queries(writer_name):
    frame = make_frame(["1.250 €/h", "7,5 €/h", "12,25 €/h", "9,125 €/h"])
    options = {"sep": ";"} if writer_name == "to_csv" else {}
    dataset = make_dataset(write_to_bytes(getattr(frame, writer_name), **options))
    assert get_feature_values(dataset, "x") == [7.5, 9.125, 12.25, 1250]
    assert bind_cells(dataset.schema, "1.250 €/h", "1,250 €/h", "1.250") == [1250, 1.25, 1250]


@pytest.mark.parametrize(
    "templates",
    [
        ("{} kg", "{}KG", "{} kgs", "{}"),
        ("${}", "{} USD"),
        ("{} yr", "{} years"),
        ("{} lb", "{} pounds"),
    ],
)
def test_unit_aliases_are_equivalent(templates):
    cells = [templates[row % len(templates)].format(mass) for row, mass in enumerate(MASSES)]
    assert get_feature_values(make_column_dataset(cells), "x") == MASSES


@pytest.mark.parametrize(
    ("majority_template", "minority_template", "unit"),
    [
        ("{} kg", "{} lb", "kg"),
        ("${}", "€{}", r"\$"),
        ("{}kg", "{}g", "kg"),
        ("XOF {}", "XAF {}", "XOF"),
    ],
)
def test_mixed_units_are_never_one_quantity(majority_template, minority_template, unit):
    cells = [
        (minority_template if row % 3 == 2 else majority_template).format(mass)
        for row, mass in enumerate(MASSES)
    ]
    pattern = f"'{minority_template.format(53.0)}' .* expected unit '{unit}'"
    assert make_column_dataset(cells).schema.features[-1].kind == "text"
    with pytest.raises(InputError, match=pattern):
        make_column_dataset(cells, numeric=["x"])
    with pytest.raises(InputError, match=pattern):
        make_column_dataset([*map(majority_template.format, MASSES), cells[2]])
    dataset = make_column_dataset([*map(majority_template.format, MASSES)])
    with pytest.raises(InputError, match="expected unit"):
        bind_cells(dataset.schema, minority_template.format(5))
    new_rows = make_raw_table([{"x": minority_template.format(5)}])
    with pytest.raises(InputError, match="expected unit"):
        revise_dataset(dataset, new_rows, (), TableRules(), LIMITS)


@pytest.mark.parametrize("template", ["XOF {}", "TZS{}", "Ksh {}", "{} kg", "{}GB", "{} years"])
@pytest.mark.parametrize("numbers", [[1, 2, 5], SECONDS])
def test_integers_with_common_unit_are_numeric(template, numbers):
    schema = make_column_dataset([*map(template.format, numbers)] * 4).schema
    assert bind_cells(schema, template.format(7), 7) == [7, 7]


def test_integers_with_mixed_common_units_are_text():
    dataset = make_column_dataset([f"{size}{unit}" for size in SECONDS for unit in ("GB", "MB")])
    assert dataset.schema.features[-1].kind == "text"


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [([" $ (2.50)", " $ -   ", " $ 4.00 "], [-2.5, 0, 4]), (["(1)", "0", "2"], [-1, 0, 2])],
)
def test_accounting_zero_and_negatives_are_numeric(cells, numbers):
    assert get_feature_values(make_column_dataset(cells * 4), "x")[::4] == numbers


def test_unit_affects_schema_compatibility():
    kg, lb = (
        make_column_dataset([f"{mass} {unit}" for mass in MASSES]).schema for unit in ("kg", "lb")
    )
    assert (kg.features[-1].unit, kg.parse_settings == lb.parse_settings) == ("kg", False)


def test_numeric_missing_marker_matches_with_unit():
    dataset = make_column_dataset([f"{mass} kg" for mass in [*MASSES, 999]], missing_values=["999"])
    assert get_feature_values(dataset, "x") == MASSES


@pytest.mark.parametrize("outliers", [["5 kg"], ["1.2k"] * 20, ["12a"] * 8, ["5.5 CR"] * 20])
def test_rare_unit_or_multiplier_raises(outliers):
    with pytest.raises(InputError, match="is not a number"):
        make_column_dataset([*MASSES, *outliers])


@pytest.mark.parametrize(
    "cells",
    [
        ["36 months", "60 months"],
        ["< 1 year", "1 year", *(f"{count} years" for count in range(2, 10)), "10+ years"],
        ['13" screen', '15" screen'],
        ["1st", "2nd", "3rd", "4th"],
        ["1", "2-", "2", "2+", "3-", "3", "4"],
        ["<18", "18-64", "65+"],
        [f"{stars}-star" for stars in range(20)],
        [f"{day} {month}" for day in range(1, 20) for month in ("Jan", "Feb")],
        [f"{1000 + area} {street}" for area in range(20) for street in ("AB", "CD")],
        *(
            [template.format(number) for number in range(1, 16) for template in templates]
            for templates in CODE_TEMPLATES
        ),
        [f"{liters / 10}{turbo}" for liters in range(10, 26, 2) for turbo in ("", "T")],
        ["(212)", "(312)", "(415)"],
        ["1:1:1", "1:2:1", "4:2:0"],
        ["Top 10", "Top 50", "Top 100"],
        [f"{day} {name}" for day in range(1, 20) for name in ("Mon", "Tue")],
        ["None", "2 GB", "4 GB", "8 GB"],
        ["09:00", "13:00", "17:30"],
        [f"{row}{seat}" for row in range(1, 16) for seat in "AD"],
        [f"Room {number}" for number in range(30)],
        [f"E{number}.9" for number in range(30)],
        [
            f"{day} {month}"
            for day in range(1, 15)
            for month in ("Jan", "Mar", "Apr", "May", "Jun", "Jul", "Aug")
        ],
    ],
)
def test_ordinal_scales_and_codes_are_categorical(cells):
    assert get_column_kinds(make_column_dataset(cells * 4))["x"] == "categorical"


@pytest.mark.parametrize("template", ["({})", "{}-", "(${})", "$({})", "$ ({} )", "{} €-", "-{}"])
def test_accounting_negatives_are_parsed(template):
    cells = [template.format(mass) for mass in MASSES]
    dataset = make_column_dataset([*cells, "12.00"])
    assert get_feature_values(dataset, "x") == sorted([*(-mass for mass in MASSES), 12])
    assert bind_cells(dataset.schema, template.format("1,234.50")) == [-1234.5]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("<0.5", 0.5),
        ("> 1,000", 1000),
        ("90+", 90),
        ("≤-2", -2),
        (">=7", 7),
        ("95 or more", 95),
        ("above 95", 95),
        ("=<3", 3),
        ("90plus", 90),
    ],
)
def test_censored_value_uses_bound_and_warns(text, number):
    dataset = make_column_dataset([*MASSES, text])
    assert get_feature_values(dataset, "x") == sorted([*MASSES, number])
    queries = bind_queries(dataset.schema, [{"x": 60}, {"x": text}])
    assert queries.values[:, -1].tolist() == [60, number]
    for notice, row in ((dataset.notices[0], 30), (queries.notices[0], 1)):
        assert (notice.code, notice.field, notice.rows) == (
            WarningCode.CENSORED_VALUES,
            "x",
            (row,),
        )


@pytest.mark.parametrize("marker", [".", "None", ".a", "..", " none "])
def test_dot_and_none_are_missing_in_numeric_column(marker):
    dataset = make_dataset(write_to_bytes(make_frame([*MASSES, marker]).to_csv))
    assert get_feature_values(dataset, "x") == MASSES
    assert get_feature_values(make_column_dataset([*MASSES, marker]), "x") == MASSES
    assert bind_queries(dataset.schema, [{"x": marker}]).observed.tolist() == [0]


@pytest.mark.parametrize(
    "format_duration",
    [
        lambda h, m, s: f"{h:02}:{m:02}:{s:02}",
        lambda h, m, s: f"{h}:{m:02}:{s:02}" if h else f"{m}:{s:02}",
        lambda h, m, s: f"{60 * h + m}:{s:02}",
        lambda h, m, s: f"0 days {h:02}:{m:02}:{s:02}.000",
        lambda h, m, s: f"{h}:{m}:{s}",
        lambda h, m, s: f"0-{h:02}:{m:02}:{s:02}",
        lambda h, m, s: f"{60 * h + m}:{s:02} min",
        lambda h, m, s: f"{h}h:{m}m:{s}s",
        lambda h, m, s: f"PT{h}H{m}M{s}S",
        lambda h, m, s: f"{h}h {m}m {s}s" if h else f"{m}m{s:02}",
        lambda h, m, s: f"{h} hours, {m} minutes and {s} sec",
        lambda h, m, s: f"{(h + 11) % 12 + 1}:{m:02}:{s:02} AM",
    ],
)
def test_durations_convert_to_seconds(format_duration):
    dataset = make_column_dataset(
        [format_duration(total // 3600, total // 60 % 60, total % 60) for total in SECONDS]
    )
    assert dataset.version == make_column_dataset(SECONDS).version
    cells = (
        format_duration(1, 2, 3),
        520,
        "520 s",
        "1 h 20",
        "2 min",
        "P1DT0.5S",
        "-0:01:00",
        "-1 days +23:00:00",
    )
    assert bind_cells(dataset.schema, *cells) == [3723, 520, 520, 4800, 120, 86_400.5, -60, -3600]


def test_two_part_clock_is_inferred_per_column():
    hours = make_column_dataset(
        [f"{hour}:{minute}" for hour in range(8, 18) for minute in (15, 45)]
    )
    assert bind_cells(hours.schema, "12:30") == [45_000]
    assert get_warning_codes(hours) == [WarningCode.SHORT_DURATIONS]
    minutes = make_column_dataset([f"{minute}:15" for minute in range(10, 40)])
    assert bind_cells(minutes.schema, "12:30") == [750]
    three_part = make_column_dataset([f"1:{minute}:15" for minute in range(10, 40)])
    with pytest.raises(InputError, match="expected H:MM:SS") as exc_info:
        bind_cells(three_part.schema, 1, "12:30")
    assert get_error_cells(exc_info) == [(1, "x")]


def test_mixed_time_units_are_durations():
    cells = [f"{count} {unit}" for count in range(1, 9) for unit in ("days", "weeks", "years")]
    assert bind_cells(make_column_dataset(cells).schema, "2 weeks") == [14 * 86_400]


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_parquet_duration_converts_to_seconds(unit):
    def write_parquet(unit):
        return write_to_bytes(
            make_frame(pd.to_timedelta(SECONDS, unit="s").as_unit(unit)).to_parquet
        )

    dataset = make_dataset(write_parquet(unit))
    assert get_feature_values(dataset, "x") == SECONDS
    assert bind_queries(dataset.schema, write_parquet("ms")).values[:, 0].tolist() == SECONDS
    assert bind_cells(dataset.schema, "00:08:40") == [520]
    minutes = make_dataset(
        write_to_bytes(make_frame([f"{mass} min" for mass in MASSES]).to_csv)
    ).schema
    assert bind_queries(minutes, write_parquet(unit)).values[0, 0] == 61 / 60


def test_format_1_schema_reads_durations_as_ticks():
    schema = make_dataset(
        write_to_bytes(make_frame([seconds * 10**9 for seconds in SECONDS]).to_parquet)
    ).schema
    data = write_to_bytes(make_frame(pd.to_timedelta([520], unit="s").as_unit("ns")).to_parquet)
    legacy_schema = schema.model_copy(update={"durations_in_seconds": False})
    assert bind_queries(legacy_schema, data).values.tolist() == [[520e9]]
