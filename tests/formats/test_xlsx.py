import io
import re
import zipfile
from datetime import date

import pytest
import xlsxwriter

from gapfield.core.errors import ErrorCode, InputError, LimitError
from gapfield.core.table.limits import Limits
from tests.tables import (
    get_error_cells,
    get_feature_values,
    get_warning_codes,
    make_dataset,
    make_raw_table,
)


def build_workbook(rows, has_cover=False, customize_sheet=lambda sheet: None):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "dd/mm/yy"}) as workbook:
        if has_cover:
            workbook.add_worksheet().write(0, 0, "Ward report")
        sheet = workbook.add_worksheet("Data")
        for row_index, row in enumerate(rows):
            sheet.write_row(row_index + 2, 1, row)
        customize_sheet(sheet)
    return buffer.getvalue()


def test_cover_sheet_and_title_are_skipped():
    rows = [["Title"], [], ["seen", "y"], [date(2024, 2, 3), 1], [date(2024, 3, 4), 2]]
    dataset = make_dataset(build_workbook(rows, has_cover=True), numeric=["seen"])
    assert get_feature_values(dataset, "seen") == ["2024-02-03", "2024-03-04"]
    assert get_warning_codes(dataset) == ["skipped_lines", "other_sheets"]


def test_sheet_with_target_outranks_codebook():
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        for rows in ([["column", "meaning"], ["y", "outcome"]], [], [["x", "y"], [1, 0], [2, 1]]):
            sheet = workbook.add_worksheet()
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    assert get_feature_values(make_dataset(buffer.getvalue()), "x") == [1, 2]


def test_text_numbers_use_decimal_mark_of_other_text():
    rows = [["x", "y"], [1.234, "a"], ["1.234", "b"]]
    assert get_feature_values(make_dataset(build_workbook([*rows, ["2,5", "a"]])), "x") == [
        1.234,
        2.5,
        1234,
    ]
    with pytest.raises(InputError, match=r"'1\.234'") as exc_info:
        make_dataset(build_workbook(rows))
    assert exc_info.value.code == ErrorCode.AMBIGUOUS_DECIMAL_MARK
    assert exc_info.value.parameter == "decimal"


def test_formula_error_is_bad_cell():
    rows = [["x", "y"], [1.5, "a"], [None, "b"], [2.5, "b"]]
    data = build_workbook(
        rows, customize_sheet=lambda sheet: sheet.write_formula(4, 1, "=1/0", None, "#DIV/0!")
    )
    with pytest.raises(InputError, match="spreadsheet error") as exc_info:
        make_dataset(data)
    assert get_error_cells(exc_info) == [(1, "x")]


def test_oversized_sheet_is_rejected_before_loading():
    with pytest.raises(LimitError, match=r"limit is .* columns"):
        make_raw_table(
            build_workbook([["x", "y"]], customize_sheet=lambda sheet: sheet.write("XFD1048576", 1))
        )


def test_cells_without_address_are_read_and_limited():
    output = io.BytesIO()
    data = build_workbook([["x", "y"], [1.5, "a"], [2.5, "b"]])
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            xml = source.read(name).replace(b'<row r="5"', b'<row r="900"')
            target.writestr(name, re.sub(rb'<c r="\w+"', b"<c", xml))
    assert get_feature_values(make_dataset(output.getvalue()), "x") == [1.5, 2.5]
    with pytest.raises(LimitError, match="at least 700"):
        make_raw_table(output.getvalue(), Limits(max_rows=10).training)


def test_shared_string_counts_once_per_cell():
    with pytest.raises(LimitError, match="bytes in a table to fit"):
        make_raw_table(
            build_workbook([["w" * 30_000, 1]] * 100), Limits(max_fit_bytes=10**6).training
        )


def build_multisheet_workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    return buffer.getvalue()


def test_largest_sheet_is_default():
    data = build_multisheet_workbook(
        Notes=[["column", "meaning"], ["y", "outcome"]], Data=[["x", "y"], [1, 0], [2, 1]]
    )
    table = make_raw_table(data)
    assert (table.sheet, table.sheets, get_warning_codes(table)) == (
        "Data",
        ("Notes", "Data"),
        ["other_sheets"],
    )
    for sheet in ("Notes", "notes ", "1"):
        assert (
            make_raw_table(data, sheet=sheet).sheet,
            get_warning_codes(make_raw_table(data, sheet=sheet)),
        ) == ("Notes", [])
    with pytest.raises(InputError, match=r"no sheet 'Rows'.*'Notes', 'Data'") as exc_info:
        make_raw_table(data, sheet="Rows")
    assert (exc_info.value.code, exc_info.value.parameter) == (ErrorCode.UNKNOWN_SHEET, "sheet")


def test_bad_cell_error_has_sheet_row_number():
    with pytest.raises(InputError, match="In line 6, 'old'") as exc_info:
        make_dataset(build_workbook([["x", "y"], [63, "a"], [41, "b"], ["old", "a"]]))
    assert get_error_cells(exc_info) == [(2, "x")]


def rewrite_sheets(data, transform):
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            target.writestr(
                name, transform(source.read(name)) if "sheets/" in name else source.read(name)
            )
    return output.getvalue()


def add_namespace_prefix(xml):
    return re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x=")


def build_formula_workbook(*value):
    rows = [["x", "y"], [1.5, "a"], [None, "b"], [2.5, "b"]]
    return build_workbook(
        rows, customize_sheet=lambda sheet: sheet.write_formula(4, 1, "=1/0", None, *value)
    )


def test_formula_error_is_reported_with_namespace_prefix():
    with pytest.raises(InputError, match="'#DIV/0!' is a spreadsheet error"):
        make_dataset(rewrite_sheets(build_formula_workbook("#DIV/0!"), add_namespace_prefix))


@pytest.mark.parametrize("value", [b"<v>0</v>", b"<v></v>", b"<v/>", b"<v />", b""])
@pytest.mark.parametrize("transform", [bytes, add_namespace_prefix])
def test_uncalculated_formulas_are_rejected(value, transform):
    data = rewrite_sheets(
        build_formula_workbook(),
        lambda xml: transform(xml.replace(b"</f><v>0</v>", b"</f>" + value)),
    )
    with pytest.raises(InputError, match="'x' has formulas that were never calculated"):
        make_raw_table(data)


def test_calculated_formula_gives_its_value():
    assert get_feature_values(make_dataset(build_formula_workbook(7)), "x") == [1.5, 2.5, 7]
    empty_text_data = rewrite_sheets(
        build_formula_workbook("none"), lambda xml: xml.replace(b"<v>none</v>", b"<v></v>")
    )
    assert get_feature_values(make_dataset(empty_text_data), "x") == [1.5, 2.5]
