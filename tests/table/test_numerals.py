import math

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gapfield.core.table.parsing.numerals import (
    may_have_leading_zeros,
    parse_number,
    parse_plain_numbers,
)
from gapfield.core.table.read_report import CellProblem


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (" 41 ", 41),
        ("7,5e-05", 7.5e-05),
        ("0,125", 0.125),
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1.234.567", 1234567),
        ("1\N{NARROW NO-BREAK SPACE}234,5", 1234.5),
        ("1'234.50", 1234.5),
        ("\N{MINUS SIGN}3", -3),
        ("\uff11\uff12", 12),
        ("-$5.25", -5.25),
        ("12,5 €", 12.5),
        ("12.5%", 0.125),
    ],
)
@pytest.mark.parametrize("decimal", [".", ",", None])
def test_unambiguous_number_ignores_decimal_mark(text, number, decimal):
    assert parse_number(text, decimal) == number


def test_ambiguous_number_requires_decimal_mark():
    results = [parse_number("1,234", decimal) for decimal in (".", ",", None)]
    assert results == [1234, 1.234, CellProblem.AMBIGUOUS_DECIMAL_MARK]


@pytest.mark.parametrize("text", ["14.6 9", "1_000", "10²", "0x10", "1,2,3", "5-9", "-", "1e"])
def test_malformed_number_is_rejected(text):
    assert parse_number(text, ".") is CellProblem.NOT_A_NUMBER


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.text("0123456789.,eE+- ", max_size=7), st.sampled_from([".", ","]))
def test_vectorized_numbers_match_cell_parser(text, decimal):
    [number] = parse_plain_numbers(pa.array([text]), decimal)
    assert not math.isfinite(number) or number == parse_number(text, decimal)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("007", True), (" 07", True), ("0", False), ("0.5", False), ("100", False), ("", False)],
)
def test_leading_zeros_are_detected_in_slices_and_chunks(text, expected):
    cells = pa.array(["01", "0", None, text, "7", "02"])[1:-1]
    assert may_have_leading_zeros(cells) == expected
    assert may_have_leading_zeros(pa.chunked_array([cells[:0], cells[:2], cells[2:]])) == expected
