import json
import math

import pytest

from gapfield.app.formats.json_reader import parse_json
from gapfield.core.errors import LimitError
from gapfield.core.table.limits import Limits

BOUNDS = Limits(max_records=10, max_cells=1_000).queries


def test_nan_overflow_and_big_integers_are_parsed():
    nan, overflow, big_integer = parse_json(b"[NaN, 1e999, 18446744073709551617]")
    assert (math.isnan(nan), overflow, big_integer) == (True, math.inf, 2**64 + 1)


@pytest.mark.parametrize(("item", "setting"), [(b"{},", "RECORDS"), (b"10,", "CELLS")])
def test_oversized_document_is_rejected_before_parsing(item, setting):
    with pytest.raises(LimitError, match=f"limit is .* {setting.lower()}"):
        parse_json(b"[" + item * 2 * 10**6 + b"not even JSON", BOUNDS)


def test_brackets_in_strings_do_not_count_toward_limits():
    records = [{"note": '{[,"\\' * 400_000}] * 3
    assert parse_json(json.dumps(records).encode(), BOUNDS) == records
