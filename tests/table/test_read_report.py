import pytest

from gapfield.core.errors import MAX_LISTED, ErrorCode, InputError
from gapfield.core.table.column import Column
from gapfield.core.table.parsing.missing_markers import MissingMarkers
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.read_report import ReadReport


@pytest.mark.parametrize(
    ("cells", "code", "parameter"),
    [
        (["high", "1,234"], ErrorCode.BAD_VALUES, "bad_values"),
        (["1,234", "high"], ErrorCode.AMBIGUOUS_DECIMAL_MARK, "decimal"),
    ],
)
def test_first_bad_cell_selects_error_code(cells, code, parameter):
    table, report = (
        RawTable({"x": cells * MAX_LISTED}, 2 * MAX_LISTED, typed=False, decimal=None),
        ReadReport(),
    )
    Column(table, "x", MissingMarkers(None)).numbers.collect_values(report)
    with pytest.raises(InputError) as exc_info:
        report.raise_for_bad_cells(table, "list the column in 'ignore'")
    error = exc_info.value
    assert (error.code, error.parameter) == (code, parameter)
    assert [cell.row for cell in error.cells] == [*range(MAX_LISTED)]
    cause, _, advice = error.detail.rpartition(". ")
    assert cause.startswith(f"{2 * MAX_LISTED} cells in 'x'")
    for name in (f"'{parameter}'", "'ignore'"):
        assert name in advice
        assert name not in cause
        assert not any(name in cell.message for cell in error.cells)
