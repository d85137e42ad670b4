"""Every interface agrees with the declarations in `core.options`."""

from dataclasses import fields

import pytest

from gapfield import GapfieldClassifier
from gapfield.app.cli import commands
from gapfield.app.service.requests import FitRequest, PredictRequest
from gapfield.core.errors import InputError
from gapfield.core.json_model import parse_request
from gapfield.core.methods import DEFAULT_METHOD, METHODS
from gapfield.core.model.fitting import parse_method_options
from gapfield.core.options import FieldRules, QueryRules, TableRules


def test_estimator_signature_matches_declarations():
    declared = {
        field.name: field.default or None for field in fields(TableRules) + fields(FieldRules)
    }
    del declared["target"], declared["key"]  # `y` is the target, and a key needs a store.
    expected = declared | {"method": DEFAULT_METHOD, "options": None, "name": None}
    assert GapfieldClassifier().get_params() == expected


def test_estimator_stores_every_parameter():
    parameters = {name: object() for name in GapfieldClassifier().get_params()}
    assert vars(GapfieldClassifier(**parameters)) == parameters


def test_fit_flags_match_fit_request():
    flags = {flag.name: flag for flag in commands.commands["fit"].params}
    assert FitRequest.model_fields.keys() - flags.keys() == {"dataset_version", "remove", "wait"}
    assert flags["method"].metavar == "|".join(METHODS)


def test_requests_convert_to_rules():
    parameters = {"target": "y", "ignore": ("a",), "weight": "w", "bad_values": "missing"}
    assert parse_request(FitRequest, parameters | {"wait": False}).rules == TableRules(**parameters)
    parameters = {"keep": ("a",), "unknown_fields": "ignore", "bad_values": "missing"}
    assert parse_request(PredictRequest, parameters).rules == QueryRules(**parameters)


@pytest.mark.parametrize(
    ("parameters", "code", "parameter", "detail"),
    [
        ({"coverage": 90}, "invalid_parameter", "coverage", "less than 1, got 90"),
        ({"coverage": 90, "kep": []}, "unknown_parameter", "kep", "keep"),
        ({"labelled": True}, "unknown_parameter", "labelled", "'labelled'"),
        ([], "invalid_parameter", None, "'body'"),
    ],
)
def test_validation_error_has_code_and_parameter(parameters, code, parameter, detail):
    with pytest.raises(InputError, match=detail) as caught:
        parse_request(PredictRequest, parameters)
    assert (caught.value.code, caught.value.parameter) == (code, parameter)


def test_method_option_error_has_prefixed_parameter():
    with pytest.raises(InputError) as caught:
        parse_method_options("fwpd", {"k": 0})
    assert (caught.value.code, caught.value.parameter) == ("invalid_parameter", "options.k")
