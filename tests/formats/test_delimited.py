import pytest

from gapfield.core.errors import ErrorCode, InputError, LimitError
from gapfield.core.table.limits import Limits
from tests.tables import (
    bind_queries,
    get_column_kinds,
    get_error_cells,
    get_feature_values,
    make_dataset,
    make_raw_table,
)

HEADER = "dose,pay,sex,y\n"
ROWS = "1.5,1200,m,ill\n2.25,45000,f,well\n,300,f,ill\n4,1234567,m,well\n"
STANDARD_CSV = HEADER + ROWS
GERMAN_CSV = STANDARD_CSV.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        STANDARD_CSV.replace("\n", "\r"),
        STANDARD_CSV.replace(",", "|"),
        STANDARD_CSV.replace(",", ", ").replace(" m,", ' "m",'),
        STANDARD_CSV.replace(",m,", ",'m',").replace(",f,", ",'f',"),
        STANDARD_CSV.replace("\n", "\n\n"),
        STANDARD_CSV.replace("\n", ",\n"),
        HEADER + ROWS.replace("\n", ",\n"),
        HEADER.replace("\n", ",\n") + ROWS,
        STANDARD_CSV + "  \n,,,\n,,,\n",
        STANDARD_CSV.rstrip(),
        STANDARD_CSV.replace("45000", '"45,000"'),
        "Ward report\n\n" + STANDARD_CSV,
        "Ward report,,,\n,,,\nExported,2024-01-31,,\n" + STANDARD_CSV,
        "# made by a, b, c, d\n" + STANDARD_CSV,
        STANDARD_CSV.replace("\n,300", "\n\nSecond ward\n" + HEADER + ",300"),
        STANDARD_CSV.replace("\n,300", "\n" + HEADER + ",300"),
        HEADER + "".join(f'"{row + 1}",{line}\n' for row, line in enumerate(ROWS.split())),
        HEADER + "----,---,---,--\n" + ROWS,
        "".join(
            f"| {row.replace(',', ' | ')} |\n"
            for row in (HEADER + ":--,--:,---,---\n" + ROWS).split()
        ),
        HEADER.replace(",", " | ") + "-----+-----+-----+--\n" + ROWS.replace(",", " | "),
        "sep=;\n" + GERMAN_CSV,
        GERMAN_CSV.replace("1200", "1.200").replace("45000", "45.000"),
    ],
)
def test_dialect_and_layout_variants_give_same_dataset(text):
    assert make_dataset(text).version == make_dataset(STANDARD_CSV).version


@pytest.mark.parametrize("text", [ROWS, "a,x\nb,z\nb,x\nb,z\na,z\n", "1,2\n3,4\n"])
def test_missing_header_requires_header_false(text):
    with pytest.raises(InputError, match="no header row") as exc_info:
        make_raw_table(text)
    assert (exc_info.value.code, exc_info.value.parameter) == (ErrorCode.AMBIGUOUS_HEADER, "header")
    table = make_raw_table("|a comment\n" + text, header=False)
    assert (list(table.columns)[:2], len(table)) == (["1", "2"], text.count("\n"))


@pytest.mark.parametrize("header", ["0,1,2", "400,410,kind", "a,b,kind"])
def test_header_may_contain_numbers(header):
    rows = "".join(f"{row}.5,7,{'uv'[row % 2]}\n" for row in range(8))
    assert list(make_raw_table(f"{header}\n{rows}").columns) == header.split(",")


@pytest.mark.parametrize("header", ["0,1,y", "2019,2020,Y"])
def test_target_name_identifies_numeric_header(header):
    assert len(make_dataset(f"{header}\n1.5,2,b\n3,4,a\n")) == 2


def test_value_equal_to_target_name_is_not_header():
    with pytest.raises(InputError, match="no header row"):
        make_dataset("1,y\n2,n\n3,y\n")


@pytest.mark.parametrize("line", ["1,a\n", '{"x": 1}\n'])
def test_blank_lines_count_toward_row_limit(line):
    limits = Limits(max_rows=10).training
    assert len(make_raw_table(line * 2 + "\n" * 10 + line, limits, header=False)) == 3
    with pytest.raises(LimitError, match="training rows"):
        make_raw_table(line * 2 + "\n" * 11 + line, limits, header=False)


def test_sparse_record_is_not_title_or_underline():
    assert len(make_raw_table(f"{HEADER}--,--,--,--\n1.5,,,\n{HEADER}2.5,,,\n")) == 3
    assert len(make_raw_table(f"Ward 1,,,\n{STANDARD_CSV}Ward 2,,,\n{STANDARD_CSV}")) == 8


def test_single_column_with_decimal_commas():
    assert bind_queries(make_dataset(STANDARD_CSV).schema, "dose\n1,5\n2\n").values[
        :, 0
    ].tolist() == [1.5, 2]


def test_single_column_file():
    assert make_raw_table('age\n41\n""\n7\n').columns["age"].to_pylist() == ["41", None, "7"]


@pytest.mark.parametrize("line", ["1,2,m", "1,2,m,ill,extra", "1,5,2,m,", "a note"])
def test_ragged_row_error_has_line_and_row(line):
    with pytest.raises(InputError, match="line 6 has") as exc_info:
        make_raw_table(f"{STANDARD_CSV}{line}\n{ROWS}")
    assert get_error_cells(exc_info) == [(4, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STANDARD_CSV.replace("pay", "dose "), "same name: 'dose'"),
        (STANDARD_CSV.replace("f,well", 'f,"well'), "line 3 is not closed"),
        (STANDARD_CSV + "Total,1281067,,\n", "row of totals"),
        (STANDARD_CSV.replace("2.25", "25%"), "percentage among plain numbers"),
        ("pay;y\n45.000;a\n1.200;b\n", "'decimal'"),
    ],
)
def test_malformed_file_error_states_cause(text, message):
    with pytest.raises(InputError, match=message):
        make_dataset(text)


def test_decimal_option_resolves_ambiguous_mark():
    text = "pay;y\n45.000;a\n1.200;b\n"
    assert get_feature_values(make_dataset(text, decimal=","), "pay") == [1200, 45000]
    assert get_feature_values(make_dataset(text, decimal="."), "pay") == [1.2, 45]


def test_quoted_value_may_span_lines():
    assert get_feature_values(make_dataset(STANDARD_CSV.replace(",m,", ',"m,\nm",')), "sex") == [
        "f",
        "f",
        "m,\nm",
        "m,\nm",
    ]


def test_unnamed_column_is_ignored():
    assert (
        get_column_kinds(make_dataset(STANDARD_CSV.replace("pay", "")))["Unnamed: 1"] == "no name"
    )


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (r'"15\" screen"', '15" screen'),
        (r'"size 15\""', 'size 15"'),
        (r'"\"a\", \\ \"b\""', r'"a", \ "b"'),
        (r'"C:\dir\"', "C:\\dir\\"),
        (r'"a\""b"', r"a\"b"),
    ],
)
def test_backslash_escapes_quote_only_if_required(cell, expected):
    table = make_raw_table(f'x,z,y\n{cell},"u",a\n{cell},\\N,b\n')
    assert table.columns["x"].to_pylist() == [expected] * 2
    assert table.columns["z"].to_pylist() == ["u", "\\N"]


QUESTIONS = '"How much,\nin all?",What is the pay?,Which sex?,How did it end?\n'
IMPORT_IDS = ",".join(f'"{{""ImportId"":""QID{number}""}}"' for number in range(4)) + "\n"


@pytest.mark.parametrize(
    "subheaders",
    [
        QUESTIONS + IMPORT_IDS,
        QUESTIONS,
        ",Open-Ended Response,Response,Response\n",
        "Response,Response,Response,Response\n",
        "[mg],[EUR],,\n",
    ],
)
def test_survey_subheaders_are_skipped_with_warning(subheaders):
    dataset = make_dataset(HEADER + subheaders + ROWS * 2)
    assert dataset.version == make_dataset(HEADER + ROWS * 2).version
    queries = bind_queries(dataset.schema, HEADER + subheaders + ROWS * 2)
    assert len(queries) == 8
    assert dataset.notices[0] == queries.notices[0]
    assert "extra header row" in dataset.notices[0].message


@pytest.mark.parametrize(
    "labels",
    ["Food,Room,Sex,State", "1 Food rating,2 Room rating,3 Sex of guest,4 State of health"],
)
def test_label_row_without_question_marks_is_skipped(labels):
    assert len(make_raw_table(f"{HEADER}{labels}\n{ROWS * 2}")) == 8


def test_survey_with_zero_or_one_record():
    for record_count in (0, 1):
        assert (
            len(make_raw_table(HEADER + QUESTIONS + IMPORT_IDS + "1,2,m,ill\n" * record_count))
            == record_count
        )


def test_question_parts_are_prefixed_with_question():
    table = make_raw_table(
        "Respondent ID,Rate us,,,,\n,Food,Room,Staff,Price,Response\n7,1,2,3,4,yes\n"
    )
    assert list(table.columns)[1:4] == ["Rate us", "Rate us: Room", "Rate us: Staff"]


@pytest.mark.parametrize(
    "first_row", ["n.d.,n.d.,,\n", "low,high,,\n", "very low,high,m,ill\n", "<1,>2,x,z\n"]
)
def test_unusual_first_record_is_not_subheader(first_row):
    assert len(make_raw_table(HEADER + first_row + ROWS * 2)) == 9
