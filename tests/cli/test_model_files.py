"""`gapfield fit`, and the commands that read its file."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from gapfield import load
from tests.api_helpers import assert_success, parametrize_methods
from tests.pumps import NEW_PUMPS, PUMPS


@pytest.fixture
def post_to_service(client, model_path):
    """Post a file to the same model in the service."""
    card = assert_success(client.post("/models/import", content=model_path.read_bytes()), 200, 201)

    def post_file(operation, path, **fields):
        url = f"/models/{card['id']}/{operation}"
        return assert_success(client.post(url, params=fields, content=Path(path).read_bytes()))

    return post_file


@parametrize_methods
def test_model_file_matches_inline_fit(run_cli, method):
    flags = ("--target", "condition", "--method", method)
    code, summary, stderr = run_cli("fit", PUMPS, *flags, "--output", "model")
    card = load("model").card_
    assert (code, card["name"], card["method"]) == (0, "pumps.csv", method)
    assert f"accuracy is {card['validation']['accuracy']:.1%}" in summary
    assert "'pump_id' is ignored" in stderr
    assert (
        run_cli("predict", "model", NEW_PUMPS)[1] == run_cli("predict", PUMPS, NEW_PUMPS, *flags)[1]
    )


def test_fit_with_name_sheet_and_like(run_cli, model_path):
    table = pd.read_csv(PUMPS)
    with pd.ExcelWriter("book.xlsx") as workbook:
        table[:100].to_excel(workbook, sheet_name="old", index=False)
        table[100:].to_excel(workbook, sheet_name="new", index=False)
    flags = (
        "--sheet",
        "new",
        "--name",
        "Pumps, May",
        "--like",
        model_path,
        "--output",
        "new.gapfield",
    )
    card = json.loads(run_cli("fit", "book.xlsx", *flags, "--json")[1])
    assert card == load("new.gapfield").card_
    assert (card["name"], card["rows"]) == ("Pumps, May", 300)
    assert card["parent"] == load(model_path).card_["id"]
    assert run_cli("predict", model_path, "book.xlsx", "--sheet", "old")[1].count("\n") == 101


@pytest.mark.parametrize("costs", ["failing=10", '{"failing": 10}'])
def test_decisions_match_service(run_cli, model_path, post_to_service, costs):
    run_cli("predict", model_path, PUMPS, "--costs", costs, "--output", "out.json")
    expected = post_to_service("predict", PUMPS, costs='{"failing": 10}')
    assert json.loads(Path("out.json").read_text()) == expected
    run_cli("predict", model_path, PUMPS, "--costs", costs, "--output", "out.csv")
    decisions = [prediction["decision"] for prediction in expected["predictions"]]
    assert pd.read_csv("out.csv")["decision"].tolist() == decisions


def test_explanations_match_service(run_cli, model_path, post_to_service, monkeypatch):
    monkeypatch.setattr("gapfield.app.cli.model_commands.EXPLANATION_BATCH_CELLS", 20)
    expected = post_to_service("explain", NEW_PUMPS, about="worn", keep="pump_id")
    arguments = ("explain", model_path, NEW_PUMPS, "--about", "worn", "--keep", "pump_id")
    assert json.loads(run_cli(*arguments)[1]) == expected
    run_cli(*arguments, "--output", "out.jsonl")
    assert [*map(json.loads, Path("out.jsonl").read_text().splitlines())] == expected["predictions"]


def test_drift_matches_service(run_cli, model_path, post_to_service):
    table = pd.read_csv(PUMPS)
    table.assign(temperature=table["temperature"] * 1.8 + 32).to_csv("hot.csv", index=False)
    assert json.loads(run_cli("drift", model_path, "hot.csv", "--json")[1]) == post_to_service(
        "drift", "hot.csv"
    )
    assert "'temperature' drifted" in run_cli("drift", model_path, "hot.csv")[1]
    assert "no feature drifted" in run_cli("drift", model_path, PUMPS)[1]


def test_gzipped_model_file(run_cli, model_path):
    Path("m.gapfield.gz").write_bytes(gzip.compress(model_path.read_bytes()))
    assert run_cli("predict", "m.gapfield.gz", NEW_PUMPS) == run_cli(
        "predict", model_path, NEW_PUMPS
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("predict", "cut.gapfield", PUMPS), "cut.gapfield is truncated"),
        (("predict", "absent.gapfield", PUMPS), "absent.gapfield: No such file"),
        (("predict", PUMPS, PUMPS), "set --target"),
        (("predict", "m", PUMPS, "--target", "condition"), "--target is not applicable"),
        (("predict", "m", PUMPS, "--costs", "broken=2"), "got 'broken'"),
        (("predict", "m", PUMPS, "--costs", "worn=-1"), "'costs'"),
        (("predict", "m", PUMPS, "--output", "m"), "overwrite"),
        (("explain", "m", PUMPS, "--about", "broken"), "'about': expected one of the classes"),
        (("explain", "m", PUMPS, "--output", "out.csv"), "must end in .json"),
        (("drift", PUMPS, PUMPS), "is not a gapfield model"),
        (("evaluate", "m"), "got a model file"),
        (("evaluate", "m", NEW_PUMPS), "No record has a known class"),
        (("fit", PUMPS, "--output", "out"), "'target' is required"),
        (("fit", PUMPS, "--target", "condition", "--output", "."), "got a directory"),
    ],
)
def test_error_is_one_line_and_writes_no_file(run_cli, model_path, arguments, expected):
    Path("m").write_bytes(model_path.read_bytes())
    Path("cut.gapfield").write_bytes(model_path.read_bytes()[:99])
    message, stdout, _ = run_cli(*arguments)
    assert expected in message
    assert ("\n" in message, stdout) == (False, "")
    assert {path.name for path in Path().iterdir()} == {"m", "cut.gapfield"}


@pytest.mark.slow
def test_file_commands_need_no_optional_or_unix_modules(tmp_path):
    script = """if True:
        import os, sys, tempfile, numba, platformdirs, pyarrow  # These see the real platform.
        for name in ("sklearn", "fastapi", "uvicorn", "redis", "fcntl", "resource"):
            sys.modules[name] = None
        for name in ("sysconf", "getuid", "sched_getaffinity", "fork"):
            vars(os).pop(name, None)
        from gapfield.app.cli import commands
        table = sys.argv[1]
        commands(["fit", table, "--target", "condition", "--output", "m"], standalone_mode=False)
        for command in ("predict", "drift", "evaluate"):
            commands([command, "m", table], standalone_mode=False)
        """
    command = [sys.executable, "-c", script, PUMPS]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
