"""The advice table of `components/messages.js`, applied to the service's actual messages."""

import re

import numpy as np
import pandas as pd
import pytest

from benchmarks.panels import Panel
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_warnings_by_code,
    make_patients,
    move_alias,
    to_csv,
)
from tests.console.page_helpers import build_workbook

pytestmark = pytest.mark.slow

PARAMETER_PATTERN = re.compile(
    r"header=|'(bad_values|categorical|decimal|force|group|ignore|missing_values|numeric|sheet"
    r"|split|text|time|unknown_fields)'"
)
LABELS = np.arange(200) % 2
NOISE = np.random.default_rng(0).normal(size=200).round(2)


def build_csv(labels=LABELS, delimiter=",", **columns):
    return pd.DataFrame(columns | {"outcome": labels}).to_csv(index=False, sep=delimiter)


def build_two_sheets():
    return build_workbook(first=make_patients(960), second=make_patients(961))


def build_panel_csv():
    frame = Panel(within_subject_std=0.05).generate_table(100, seed=0).to_pandas()
    return build_csv(frame.pop("class"), **frame.drop(columns="subject_id"))


def build_temporal_shift_csv():
    rng = np.random.default_rng(0)
    days, (a, b) = rng.integers(700, size=1500), rng.normal(size=(2, 1500))
    labels = 2 * np.where(days > 450, b, a) + rng.logistic(size=1500) > 0
    return build_csv(labels, a=a, b=b, opened=(np.datetime64("2024-01-01") + days).astype(str))


def build_informative_id_csv():
    ids = [f"T{1000 * label + index:05}" for index, label in enumerate(LABELS)]
    return build_csv(x=NOISE, ticket_id=ids)


def post_table(client, content, **parameters):
    parameters |= {"target": "outcome", "method": "fwpd"}
    return client.post("/models", params=parameters, content=content)


@pytest.fixture
def assert_advice(page, server):
    """Assert that only the sentence that names parameters is replaced, by one naming `control`."""
    page.goto(server.url)

    def assert_replaced(item, control):
        message = item.get("detail") or item["message"]
        formatted = page.evaluate(
            "async item => (await import('/console/components/messages.js')).formatMessage(item)",
            item | {"message": message},
        )
        cause, _, advice = message.rpartition(". ")
        assert cause
        assert PARAMETER_PATTERN.search(advice)
        assert formatted.startswith(f"{cause}. ")
        assert f"“{control}”" in formatted
        assert not PARAMETER_PATTERN.search(formatted)

    return assert_replaced


@pytest.mark.parametrize(
    ("code", "build_content", "control"),
    [
        ("ambiguous_header", lambda: to_csv(make_patients()).partition("\n")[2], "Header"),
        (
            "ambiguous_decimal_mark",
            lambda: build_csv(delimiter=";", x=[f"3.{index % 7}50" for index in range(200)]),
            "Decimal mark",
        ),
        (
            "bad_values",
            lambda: build_csv(x=["old", *NOISE[1:]]),
            "Count unreadable cells as missing",
        ),
        ("continuous_target", lambda: build_csv(NOISE, x=LABELS), "Target: each value a class"),
        ("no_features", lambda: build_csv(x="constant"), "Text"),
    ],
)
def test_fit_error_advice(client, assert_advice, code, build_content, control):
    problem = assert_problem(post_table(client, build_content()))
    assert problem["code"] == code
    assert_advice(problem, control)


@pytest.mark.parametrize(
    ("code", "build_content", "control"),
    [
        ("other_sheets", build_two_sheets, "Sheet"),
        (
            "na_as_category",
            lambda: build_csv(x=NOISE, region=["EU", "NA", "AS", "AF", "SA"] * 40),
            "Texts that mean missing",
        ),
        ("possible_leak", lambda: build_csv(x=NOISE, discharged=LABELS), "Leave out"),
        ("informative_column", build_informative_id_csv, "Text"),
        ("changes_over_time", build_temporal_shift_csv, "Hold rows out"),
        ("related_rows", build_panel_csv, "Group"),
    ],
)
def test_fit_warning_advice(client, assert_advice, code, build_content, control):
    card = assert_success(post_table(client, build_content()), 200, 201)
    assert_advice(get_warnings_by_code(card)[code], control)


def test_unknown_sheet_advice(client, assert_advice):
    assert_advice(assert_problem(post_table(client, build_two_sheets(), sheet="third")), "Sheet")


def test_unknown_fields_advice(client, assert_advice, pumps):
    preview = assert_success(
        client.post(f"/models/{pumps['id']}/preview", content="presure,oil\n5,dark\n")
    )
    assert_advice(preview["problem"], "Accept columns that the model does not know")


def test_incompatible_model_advice(client, assert_advice, pumps):
    card = fit_records(client, make_patients(962), method="fwpd")
    assert_success(move_alias(client, "incompatible", card["id"]))
    problem = assert_problem(move_alias(client, "incompatible", pumps["id"]), 409)
    client.delete("/aliases/incompatible").raise_for_status()
    assert_advice(problem, "Force the move")
