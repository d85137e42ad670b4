import pytest

from gapfield.app.service.requests import FitRequest, PredictRequest
from gapfield.core.errors import InputError
from gapfield.core.json_model import parse_request


@pytest.mark.parametrize(
    ("text", "expected"), [("x,y", ["x", "y"]), ('["x"]', ["x"]), ('{"a": ["x"]}', {"a": ["x"]})]
)
def test_query_parameter_decodes_nested_list_types(text, expected):
    assert FitRequest.decode_parameters([("missing_values", text)]) == {"missing_values": expected}


def test_optional_field_error_names_expected_type():
    with pytest.raises(InputError, match="valid list"):
        parse_request(FitRequest, {"missing_values": "x"})
    with pytest.raises(InputError, match="less than 1"):
        parse_request(PredictRequest, {"coverage": 90})
