"""Parsing of formatted numbers: decimal marks, digit grouping, units, currencies and bounds."""

import math
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gapfield.core.arrays import Doubles
from gapfield.core.table.names import normalize_text, normalize_width
from gapfield.core.table.raw_table import (
    Cells,
    DecimalMark,
    get_dictionary_indices,
    to_dictionary_array,
    to_doubles,
)
from gapfield.core.table.read_report import CellProblem

NUMBER_TYPES = frozenset({float, int, type(None)})

_CURRENCY_SYMBOL = "[$¢-¥฿\u20a0-\u20c0]"
_ISO_4217_CODES = """
    AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN
    BZD CAD CDF CHF CLP CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS
    GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW
    KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN
    NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK
    SGD SHP SLE SLL SOS SRD SSP STN SVC SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU
    UZS VES VND VUV WST XAF XCD XCG XOF XPF YER ZAR ZMW ZWG ZWL
"""
_CURRENCY = re.compile(
    rf"(?:[A-Z]{{1,3}}[ ]?)?{_CURRENCY_SYMBOL}"
    r"|(?:Rs|[Kk]r|S?Fr|K[Ss]h|Tk|S/)\.?|R[pM]|RMB|F?CFA|zł|Kč"
    rf"|{'|'.join(_ISO_4217_CODES.split())}|(?i:usd|eur|gbp|jpy|chf|cad|aud|cny|inr|brl)"
)

_SECONDS_PER_DAY = 86_400
SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in {
        "ns": 1e-9,
        "us µs μs": 1e-6,
        "ms msec millisecond milliseconds": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3_600,
        "d day days": _SECONDS_PER_DAY,
        "w wk wks week weeks": 7 * _SECONDS_PER_DAY,
        "mo mos mon mth mths month months": 365.25 * _SECONDS_PER_DAY / 12,
        "yr yrs year years": 365.25 * _SECONDS_PER_DAY,
    }.items()
    for name in names.split()
}
_UNIT_ALIASES = """
    $ usd us$ dollar, € eur euro, ₹ inr rs, £ gbp, ¥ jpy, c °c degc celsius, f °f degf,
    kg kilo kilogram, g gram, mg milligram, ug mcg, lb pound, oz ounce, l liter litre, ml, cc,
    m meter metre, cm centimeter centimetre, mm, km kilometer kilometre, mi mile, ft foot feet,
    in inch inche, km/h kph kmh, mph, kb, mb, gb, tb, kw, hp, kwh, hz, mhz, ghz, psi, kcal
"""
# A lone `m` is more often meters than minutes.
_UNIT_KEYS = {name: f"{seconds} s" for name, seconds in SECONDS_PER_UNIT.items() if name != "m"} | {
    name: names[0] for names in map(str.split, _UNIT_ALIASES.split(",")) for name in names
}
_ORDINAL_KEYS = dict.fromkeys(("st", "nd", "rd"), "th")

_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"
_DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
_PLAIN_NUMBER = {
    mark: rf"^[+-]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+){_EXPONENT}$" for mark in _DECIMAL_MARKS
}
_GROUPED_NUMBER = {
    mark: re.compile(
        rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:[{separator} ']\d{{2,3}})*[{separator} ']\d{{3}})"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}",
        re.ASCII,
    )
    for mark, separator in zip(_DECIMAL_MARKS, reversed(_DECIMAL_MARKS), strict=True)
}
# For Arrow's regular expressions: `1,5`, `0,125`, `1.234,567` and `1.234.567`, but not `1,234`.
_CERTAIN_MARK = {
    mark: rf"(^|[^\d.,])(\d+[{mark}](\d\d?|\d{{4,}})|(0|\d{{4,}})[{mark}]\d{{3}}"
    rf"|\d{{1,3}}([{separator} ']\d{{2,3}})+[{mark}]\d+"
    rf"|\d{{1,3}}([{separator}]\d{{2,3}})+[{separator}]\d{{3}})($|[^\d.,])"
    for mark, separator in zip(_DECIMAL_MARKS, reversed(_DECIMAL_MARKS), strict=True)
}
_TO_FLOAT_LITERAL = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_NUMERAL_PARTS = re.compile(
    r"((?:[^0-9.,]|(?<=[A-Za-z/])\.){0,20})"
    rf"([.,]?[0-9](?:[0-9.,' ]*[0-9])?[.,]?{_EXPONENT})"
    r"(.{0,30})"
)
_UNIT_SYMBOL = re.compile(f"{_CURRENCY_SYMBOL}|%")
# Accounting formats write zero as `$ -`.
_ZERO_AMOUNT = re.compile(rf"{_CURRENCY_SYMBOL} *-|- *{_CURRENCY_SYMBOL}")
_PREFIX = re.compile(
    rf"""(?P<bound> [<>]=? | =[<>] | [≤≥]
        | (?i:under|over|above|below|up\ to|(?:less|more)\ than)\ )?
    (?P<signs>[\ (+-]*)
    (?P<unit>{_CURRENCY.pattern}|[A-Za-z]{{1,4}}(?=\ ))?
    (?P<more_signs>[\ (+-]*)""",
    re.VERBOSE,
)
# One word of a unit: `kg`, `sq.`, `m3`, `cmH2O`, `°C` or `US$`.
_UNIT_WORD = rf"""(?: [^\W\d_²³¼-¾][^\W\d_]{{0,11}} (?:(?<=[mntHO])[23]O?)? \.?
    | °\ ?[A-Za-z]{{0,2}} | [A-Z]{{0,3}}{_CURRENCY_SYMBOL} )"""
_SUFFIX = re.compile(
    rf"""(?P<signs>[\ )+-]*)
    (?P<unit> ["'″%‰℃℉]
        | (?: [x\N{{MULTIPLICATION SIGN}}]\ ?10\^\d+
            | /?{_UNIT_WORD} (?:(?:[ -]|(?<=\.)){_UNIT_WORD}){{0,2}}? )
          (?: \ ?[/·^]\ ?[\w./^]{{1,12}} (?:(?<=\d)\ [A-Za-z]{{1,2}})? )? )??
    (?P<bound> \ ?(?: plus | (?:or|and)\ (?:more|less|over|under|above|below|older) ) )?
    (?P<more_signs>[\ )+-]*)""",
    re.VERBOSE,
)
# The valid pairs of leading and trailing signs, and whether each pair negates the number.
_IS_NEGATIVE_BY_SIGNS = {
    **dict.fromkeys([("", ""), ("+", ""), ("", "+")], False),
    **dict.fromkeys([("-", ""), ("", "-"), ("(", ")"), ("(-", ")")], True),
}
_TO_ASCII_PUNCTUATION = str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'"
)
_INFINITY = re.compile(r"[+-]?(inf|infinity|∞)", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_MAX_NUMERAL_LENGTH = 400
_CAST_PROBE_SIZE = 200


class Affixes(NamedTuple):
    """The parsed prefix and suffix of a numeral."""

    is_negative: bool
    is_censored: bool
    """The number is a bound, as in `<0.5` or `90+`."""
    units: tuple[str, ...]
    """Not normalized. `$12/hr` has two."""
    has_label: bool
    """The prefix is a word other than a currency, as in `pH 7.4` and `Room 12`."""
    is_plain: bool
    """The only affixes are a leading sign, parentheses, a currency symbol or a percent sign."""


class CensoredFloat(float):
    """An upper or lower bound on the true value."""


@lru_cache(maxsize=1_000)
def normalize_units(units: tuple[str, ...]) -> frozenset[str]:
    """Return comparison keys under which `kg` equals `KGS`, and `USD` equals `$`."""
    keys = set()
    for unit in units:
        key = unicodedata.normalize("NFKC", unit).casefold().rstrip(".").replace("μ", "u")
        singular = key.removesuffix("s") if len(key) > 2 and key.isalpha() else key
        keys.add(
            _UNIT_KEYS.get(key) or _ORDINAL_KEYS.get(key) or _UNIT_KEYS.get(singular, singular)
        )
    return frozenset(keys)


def is_common_unit(unit: str) -> bool:
    """Whether `unit` is unambiguous. A single letter may be part of a code, and `Mon` a weekday."""
    is_known = normalize_units((unit,)) <= {*_UNIT_KEYS.values()}
    return bool(_CURRENCY.fullmatch(unit)) or (is_known and len(unit) > 1 and unit != "Mon")


def split_numeral(text: str) -> tuple[str, Affixes] | None:
    """Return the digits and the affixes, or `None` if `text` is not a numeral."""
    if not text.isascii():
        text = normalize_width(normalize_text(text)).translate(_TO_ASCII_PUNCTUATION)
    text = text.strip()
    if _ZERO_AMOUNT.fullmatch(text):
        text = text.replace("-", "0")
    if len(text) >= _MAX_NUMERAL_LENGTH or not (match := _NUMERAL_PARTS.fullmatch(text)):
        return None
    prefix, digits, suffix = match.groups()
    if digits[-1] in ".,":
        if suffix.startswith("-"):
            suffix = suffix.lstrip("-")  # The price `12,-` is 12.
        elif any(map(str.isalpha, suffix)):
            return None  # `1. Class` is an ordinal.
    affixes = _parse_affixes(prefix, suffix)
    return None if affixes is None else (digits, affixes)


@lru_cache(maxsize=1_000)
def _parse_affixes(prefix: str, suffix: str) -> Affixes | None:
    prefix_match, suffix_match = _PREFIX.fullmatch(prefix), _SUFFIX.fullmatch(suffix)
    if prefix_match is None or suffix_match is None:
        return None
    matches = (prefix_match, suffix_match)
    leading_signs, trailing_signs = (
        (match["signs"] + match["more_signs"]).replace(" ", "") for match in matches
    )
    is_negative = _IS_NEGATIVE_BY_SIGNS.get((leading_signs, trailing_signs))
    # The hyphen in `5-star` or `3-May` is not a trailing minus.
    if is_negative is None or (suffix[:1] == "-" and suffix[1:2].isalpha()):
        return None
    units = tuple(match["unit"].replace(" ", "") for match in matches if match["unit"])
    is_censored = any(match["bound"] for match in matches) or trailing_signs == "+"
    has_only_symbols = all(map(_UNIT_SYMBOL.fullmatch, units))
    return Affixes(
        is_negative=is_negative,
        is_censored=is_censored,
        units=units,
        has_label=bool(prefix_match["unit"]) and not _CURRENCY.fullmatch(prefix_match["unit"]),
        is_plain=has_only_symbols and not is_censored and trailing_signs != "-",
    )


def parse_number(
    value: object, decimal: DecimalMark | None, unit: str | None = None
) -> float | CellProblem:
    """Parse one cell, in which the column's `unit` is optional.

    `decimal` applies only if the digits are valid under both marks, as in `1,234`.
    """
    if isinstance(value, bool):
        return CellProblem.BOOLEAN
    if isinstance(value, int | float):
        return float(value) if abs(value) <= sys.float_info.max else CellProblem.NOT_FINITE
    if not isinstance(value, str):
        return CellProblem.NESTED
    numeral = split_numeral(value)
    if numeral is None or not (candidates := _parse_digits(numeral[0])):
        return _classify_non_number(value)
    affixes = numeral[1]
    if unit is None:
        if not all(map(_UNIT_SYMBOL.fullmatch, affixes.units)):
            return CellProblem.NOT_A_NUMBER
    elif not normalize_units(affixes.units) <= normalize_units(tuple(unit.split())):
        return CellProblem.UNIT_MISMATCH
    if len(set(candidates.values())) == 1:
        number = candidates.popitem()[1]
    elif decimal:
        number = candidates[decimal]
    else:
        return CellProblem.AMBIGUOUS_DECIMAL_MARK
    if math.isinf(number):
        return CellProblem.NOT_FINITE
    number = (-number if affixes.is_negative else number) / (100 if "%" in affixes.units else 1)
    return CensoredFloat(number) if affixes.is_censored else number


def _classify_non_number(text: str) -> CellProblem:
    if _INFINITY.fullmatch(text.strip()):
        return CellProblem.NOT_FINITE
    return CellProblem.FORMULA_ERROR if _FORMULA_ERROR.fullmatch(text) else CellProblem.NOT_A_NUMBER


def has_unit(value: object) -> bool:
    numeral = split_numeral(value) if isinstance(value, str) else None
    return numeral is not None and bool(numeral[1].units)


def has_ambiguous_mark(text: str) -> bool:
    """Whether the value of `text` depends on the decimal mark, as that of `1.234 kg` does."""
    return len(set(_parse_candidates(text).values())) > 1


def infer_decimal_mark(values: Iterable[object]) -> DecimalMark | None:
    """Return the majority mark among the unambiguous strings, or `None` on a tie."""
    parsed = (_parse_candidates(value) for value in values if isinstance(value, str))
    marks = [mark for candidates in parsed if len(candidates) == 1 for mark in candidates]
    return select_decimal_mark(Counter(marks))


def count_decimal_marks(cells: Cells) -> Counter[DecimalMark]:
    """Count the cells whose digits are valid under only one decimal mark."""
    texts = _select_strings(cells)
    return Counter({mark: _count_matches(texts, _CERTAIN_MARK[mark]) for mark in _DECIMAL_MARKS})


def select_decimal_mark(counts: Mapping[DecimalMark, int]) -> DecimalMark | None:
    """Return the more frequent mark, or `None` on a tie."""
    return None if counts["."] == counts[","] else "." if counts["."] > counts[","] else ","


def may_have_ambiguous_marks(cells: Cells) -> bool:
    """A vectorized `has_ambiguous_mark`, with false positives but no false negatives."""
    return bool(_count_matches(_select_strings(cells), r"\d[.,]\d{3}(\D|$)"))


def contains_comma(cells: Cells) -> bool:
    return bool(_count_matches(_select_strings(cells), ","))


def _select_strings(cells: Cells) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, list):
        # Arrow refuses a lone surrogate, which JSON may hold.
        return pa.array(
            [cell.encode(errors="replace") for cell in cells if type(cell) is str], "str"
        )
    if pa.types.is_dictionary(cells.type):
        encoded = to_dictionary_array(cells)
        cells = encoded.dictionary.take(encoded.indices.unique())
    return cells if pa.types.is_string(cells.type) else pa.array([], pa.string())


def _count_matches(texts: pa.Array | pa.ChunkedArray, pattern: str) -> int:
    return int(pc.sum(pc.match_substring_regex(texts, pattern)).as_py() or 0) if len(texts) else 0


def _parse_candidates(text: str) -> dict[DecimalMark, float]:
    numeral = split_numeral(text)
    return {} if numeral is None or numeral[1].has_label else _parse_digits(numeral[0])


def _parse_digits(digits: str) -> dict[DecimalMark, float]:
    """Return the value of `digits` under each decimal mark for which they are valid."""
    return {
        mark: float(digits.translate(_TO_FLOAT_LITERAL[mark]))
        for mark, pattern in _GROUPED_NUMBER.items()
        if pattern.fullmatch(digits)
    }


def may_have_leading_zeros(cells: Cells) -> bool:
    """A vectorized prefilter with false positives but no false negatives."""
    if isinstance(cells, list):
        return str in set(map(type, cells))
    if not pa.types.is_string(cells.type):
        return bool(pa.types.is_dictionary(cells.type))
    chunks = cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
    return any(_has_padded_string(chunk) for chunk in chunks if len(chunk))


def _has_padded_string(texts: pa.StringArray) -> bool:
    """Whether any string starts with whitespace, or with 0 followed by a digit."""
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, texts.offset + len(texts) + 1)[texts.offset :]
    starts = offsets[:-1].compress(np.diff(offsets) > 1)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    first_bytes, second_bytes = data.take(starts), data.take(starts + 1)
    digit_mask = (second_bytes >= ord("0")) & (second_bytes <= ord("9"))
    return bool(((first_bytes <= ord(" ")) | ((first_bytes == ord("0")) & digit_mask)).any())


def parse_plain_numbers(cells: Cells, decimal: DecimalMark | None) -> Doubles:
    """Vectorized parsing of unformatted numbers. Cells that need per-cell parsing become NaN."""
    if isinstance(cells, list):
        if NUMBER_TYPES.issuperset(map(type, cells)):
            with suppress(OverflowError):
                return np.array(cells, np.float64)
        numbers = (cell if type(cell) in NUMBER_TYPES else None for cell in cells)
        return np.array([cell if abs(cell or 0) < 1e308 else None for cell in numbers], np.float64)
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return to_doubles(cells)
    if decimal and pa.types.is_string(cells.type):
        return _parse_plain_strings(cells, decimal)
    return np.full(len(cells), math.nan)


def _parse_plain_strings(texts: Cells, decimal: DecimalMark) -> Doubles:
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            to_doubles(texts[:_CAST_PROBE_SIZE])  # A failing cast is slow, so probe a prefix first.
            return to_doubles(texts)
    encoded = to_dictionary_array(texts)
    texts = pc.ascii_trim_whitespace(encoded.dictionary)
    plain_mask = pc.match_substring_regex(texts, _PLAIN_NUMBER[decimal])
    texts = pc.if_else(plain_mask, texts, pa.nulls(len(texts), pa.string()))
    numbers = to_doubles(pc.replace_substring(texts, ",", ".") if decimal == "," else texts)
    return np.append(numbers, math.nan).take(get_dictionary_indices(encoded))
