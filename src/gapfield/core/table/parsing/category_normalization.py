"""Normalization of categories, labels and keys to one canonical string."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

from gapfield.core.table.names import normalize_text, normalize_width
from gapfield.core.table.raw_table import DecimalMark
from gapfield.core.table.read_report import CellProblem

UNSEEN = -1.0
_BOOLEAN_LITERALS = {
    **dict.fromkeys(("true", "True", "TRUE", "WAHR", "VRAI", "VERDADERO", "VERO", "WAAR"), "true"),
    **dict.fromkeys(("false", "False", "FALSE", "FALSCH", "FAUX", "FALSO", "ONWAAR"), "false"),
}
# The spellings of false and true, each with the most categories that a flag with them can have.
_FLAG_PAIRS = {
    ("false", "true"): 4,
    ("no", "yes"): 4,
    ("off", "on"): 3,
    ("f", "t"): 3,
    ("n", "y"): 3,
    ("0", "1"): 2,
}
_FLAG_VALUES = {text: value for pair in _FLAG_PAIRS for value, text in enumerate(pair)}
_NUMERAL = re.compile(r"-?\d{1,40}(\.\d{1,40})?", re.ASCII)
_DECIMAL_FRACTION = re.compile(r"(-?(?:0|[1-9]\d*))([.,])(\d+)", re.ASCII)
# R writes 100000 as `1e+05`.
_SCIENTIFIC_INTEGER = re.compile(r"-?\d(\.\d+)?e\+[01]\d", re.ASCII)


def format_cell(value: object, decimal: DecimalMark | None = ".") -> str | CellProblem:
    """Return a cell's canonical string: `7`, `7.0` and `"7"` are equal, and `"007"` differs."""
    if isinstance(value, str):
        text = normalize_text(value)
        if not ("." in text or "," in text or "+" in text):
            return text
        if (match := _DECIMAL_FRACTION.fullmatch(text)) and match[2] == decimal:
            return f"{match[1]}.{match[3]}" if match[3].strip("0") else match[1]
        return format_number(float(text)) if _SCIENTIFIC_INTEGER.fullmatch(text) else text
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and math.isinf(value):
        return CellProblem.NOT_FINITE
    return format_number(value) if isinstance(value, int | float) else CellProblem.NESTED


def format_number(number: float) -> str:
    is_integral = isinstance(number, float) and number.is_integer() and abs(number) < 2**63
    return str(int(number) if is_integral else number)


def parse_flag(text: str) -> int | None:
    """Return 0 or 1 for a usual spelling of a flag, such as `TRUE`, `no`, `Y` or `1`."""
    return _FLAG_VALUES.get(_normalize_flag(text))


def _normalize_flag(text: str) -> str:
    return _BOOLEAN_LITERALS.get(text) or text.lower()


def _find_flag_codes(codes: Mapping[str, int]) -> dict[int, int]:
    """Return the codes of false (0) and true (1), if the categories are those of a flag."""
    if len(codes) > max(_FLAG_PAIRS.values()):
        return {}
    by_spelling = {_normalize_flag(text): code for text, code in codes.items()}
    spellings = by_spelling.keys() & _FLAG_VALUES.keys()
    for pair, max_count in _FLAG_PAIRS.items():
        # A tick box has one category. Alone, `F` is no flag.
        is_tick_box = len(codes) == 1 and spellings <= {*pair} - {"f", "t", "n"}
        if is_tick_box or (spellings == {*pair} and len(by_spelling) == len(codes) <= max_count):
            return {_FLAG_VALUES[text]: by_spelling[text] for text in spellings}
    return {}


def compute_natural_sort_key(text: str) -> tuple[float, str]:
    """Sort key that orders numerals by value, before all other strings."""
    return (float(text) if _NUMERAL.fullmatch(text) else math.inf, text)


def merge_variants(counts: Mapping[str, int], exact: bool) -> dict[str, str]:
    """Map each string to its most frequent variant, such as `MALE` and `male` to `Male`."""
    if all(text in _BOOLEAN_LITERALS for text in counts):
        return {text: _BOOLEAN_LITERALS[text] for text in counts}
    groups = defaultdict(list)
    for text in counts:
        groups[_fold_category(text)].append(text)
    # If the values differ only in case, as `AA`, `Aa` and `aa` do, case is significant.
    if exact or len(groups) == 1:
        return {text: text for text in counts}
    canonical: dict[str, str] = {}
    for variants in groups.values():
        canonical |= dict.fromkeys(variants, max(variants, key=lambda text: (counts[text], text)))
    return canonical


def _fold_category(text: str) -> str:
    """Normalize width and a trailing period, and lower the case unless it is irregular (`mW`)."""
    text = text if text.isascii() else normalize_width(text)
    text = text.removesuffix(".") if text[-2:-1].isalpha() else text
    lower = text.lower()
    return lower if text in (lower, text.upper(), text.capitalize(), text.title()) else text


class Vocabulary:
    """Maps a string to a category code, by exact match or else by a unique normalized match."""

    def __init__(
        self, categories: Sequence[str], exact: bool = False, excluded: Iterable[str] = ()
    ) -> None:
        """The `excluded` categories never match, and do not make other matches ambiguous."""
        self._exact = exact
        self._exact_codes: dict[DecimalMark | None, dict[str, int]] = {}
        self.codes = {category: code for code, category in enumerate(categories)}
        for category in excluded:
            self.codes.pop(category, None)
        self.is_numeric = all(map(_NUMERAL.fullmatch, self.codes))
        self._codes_by_key: dict[str | Decimal, list[int]] = defaultdict(list)
        for category, code in self.codes.items():
            self._codes_by_key[self._compute_key(category)].append(code)
        self._flag_codes = _find_flag_codes(self.codes)

    def get_exact_codes(self, decimal: DecimalMark | None) -> Mapping[str, int]:
        """Return the codes of the categories that are already canonical under `decimal`."""
        if decimal not in self._exact_codes:
            self._exact_codes[decimal] = {
                text: code
                for text, code in self.codes.items()
                if format_cell(text, decimal) == text
            }
        return self._exact_codes[decimal]

    def find_code(self, text: str) -> int | None:
        if text in self.codes:
            return self.codes[text]
        matches = self._codes_by_key.get(self._compute_key(text), ())
        if not matches and self._flag_codes and (flag := parse_flag(text)) is not None:
            # Beside a third category, 0 and 1 may be the codes of any two.
            return None if text.isdigit() and len(self.codes) > 2 else self._flag_codes.get(flag)
        return matches[0] if len(matches) == 1 else None

    def encode_text(self, text: str) -> float:
        return UNSEEN if (code := self.find_code(text)) is None else code

    def _compute_key(self, text: str) -> str | Decimal:
        # A spreadsheet converts the category `01234` to 1234, and `0.50` to 0.5.
        if _NUMERAL.fullmatch(text):
            return Decimal(text)
        return _BOOLEAN_LITERALS.get(text) or (text if self._exact else _fold_category(text))
