import json
from pathlib import Path

import pandas as pd
import pytest

from tests.api_helpers import assert_success, make_patients, parametrize_methods, to_csv
from tests.pumps import NEW_PUMPS, PUMPS

PREDICT = ("predict", PUMPS, NEW_PUMPS, "--target", "condition")


@parametrize_methods
def test_predictions_match_service(run_cli, client, method):
    query = f"/models?target=condition&ignore=site&method={method}"
    card = assert_success(client.post(query, content=PUMPS.read_bytes()), 200, 201)
    path = f"/models/{card['id']}/predict?keep=pump_id&coverage=0.9"
    flags = ("--method", method, "--ignore", "site", "--keep", "pump_id", "--coverage", 0.9)
    code, stdout, stderr = run_cli(*PREDICT, *flags)
    response = client.post(path, content=NEW_PUMPS.read_bytes(), headers={"Accept": "text/csv"})
    assert (code, stdout) == (0, response.text)
    assert "'pump_id' is ignored" in stderr
    run_cli(*PREDICT, *flags, "--output", "out.json")
    expected = assert_success(client.post(path, content=NEW_PUMPS.read_bytes()))
    assert json.loads(Path("out.json").read_text()) == expected


def test_method_options_and_parquet_output(run_cli):
    options = ("--method", "fwpd", "--option", "k=1", "--option", "weights=uniform")
    run_cli("predict", PUMPS, PUMPS, "--target", "condition", *options, "--output", "a.parquet")
    assert pd.read_parquet("a.parquet")["membership_worn"].isin([0, 1]).mean() > 0.9


def test_missing_values_apply_to_both_files(run_cli):
    Path("t.csv").write_text("x,y\n1,a\nn.d.,a\n7,b\n")
    flags = ("--target", "y", "--missing-values", "n.d.")
    code, stdout, _ = run_cli("predict", "t.csv", "t.csv", *flags)
    assert (code, [line[-1] for line in stdout.splitlines()[1:]]) == (0, ["1", "0", "1"])


def test_empty_query_file_prints_only_header(run_cli):
    Path("none.csv").write_text("site,oil\n")
    code, stdout, _ = run_cli("predict", PUMPS, "none.csv", "--target", "condition")
    assert (code, stdout.count("\n")) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("absent.csv", "t.csv"), "absent.csv: No such file"),
        (("t.csv", "."), ".: Is a directory"),
        (("t.csv", "empty.csv"), "empty.csv: "),
        (("t.csv", "bad.csv"), "bad.csv: 1 cell in 'age'"),
        (("bad.csv", "t.csv"), "bad.csv: "),
        (("t.csv", "t.csv", "--method", "svm"), "got 'svm'"),
        (("t.csv", "t.csv", "--option", "k"), "NAME=VALUE"),
        (("t.csv", "t.csv", "--coverage", "2"), "'coverage'"),
        (("t.csv", "t.csv", "--output", "out.xls"), "must end in"),
        (("t.csv", "t.csv", "--output", "no/out.csv"), "directory does not exist"),
        (("t.csv", "t.csv", "--output", "./t.csv"), "overwrite"),
    ],
)
def test_error_is_one_line(run_cli, arguments, expected):
    Path("t.csv").write_text(to_csv(make_patients()))
    Path("bad.csv").write_text("age,chol\nold,200\n")
    Path("empty.csv").touch()
    message, stdout, _ = run_cli("predict", *arguments, "--target", "outcome")
    assert expected in message
    assert "\n" not in message
    assert stdout == ""
