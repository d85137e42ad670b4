import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.api_helpers import assert_success, make_patients, parametrize_methods, to_csv
from tests.pumps import PUMPS, TICKETS

EVALUATE = ("evaluate", PUMPS, "--target", "condition")
TWO_METHODS = ("--method", "efc", "--method", "fwpd", "--levels", "1,0")


def test_table_and_json_report_curve(run_cli):
    report = json.loads(run_cli(*EVALUATE, *TWO_METHODS, "--json")[1])
    code, table, _ = run_cli(*EVALUATE, *TWO_METHODS)
    assert (code, [*report["methods"]]) == (0, ["efc", "fwpd"])
    rows = [line.split()[:3] for line in table.splitlines()]
    for method, (complete, sparse) in report["methods"].items():
        assert complete["accuracy"] > sparse["accuracy"] > report["majority_accuracy"]
        assert (
            complete["roc_auc"] == report["validation"][method]["roc_auc"] > sparse["roc_auc"] > 0.5
        )
        assert [method, "100%", f"{sparse['accuracy']:.1%}"] in rows


def test_scenario_and_mechanism_change_curve(run_cli):
    def compute_curve(*flags):
        stdout = run_cli(*EVALUATE, "--method", "fwpd", "--levels", 0.5, "--json", *flags)[1]
        return str(json.loads(stdout)["methods"])

    variants = [(), ("--scenario", 4), ("--mechanism", "mnar1")]
    assert len({compute_curve(*flags) for flags in variants}) == 3


@pytest.mark.parametrize(("name", "marker"), [("c.png", b"PNG"), ("c.svg", b"majority class")])
@pytest.mark.slow
def test_plot_is_written(run_cli, name, marker):
    run_cli(*EVALUATE, "--levels", "0,1", "--plot", name)
    assert marker in Path(name).read_bytes()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--levels", "0,2"), "'levels'"),
        (("--mechanism", "x"), "'mechanism'"),
        (("--plot", "c.doc"), "must end in"),
        (("--method", "x"), "'method'"),
        (("--against", PUMPS), "--against is not applicable without a model file"),
    ],
)
def test_invalid_flag_is_reported(run_cli, flags, expected):
    assert expected in run_cli(*EVALUATE, *flags)[0]


@parametrize_methods
@pytest.mark.parametrize("row_count", [2, 3, 4])
def test_tiny_table(run_cli, method, row_count):
    Path("t.csv").write_text(to_csv(make_patients(row_count=row_count)))
    flags = ("--target", "outcome", "--method", method, "--scenario", 3)
    assert run_cli("evaluate", "t.csv", *flags)[0] == 0


@pytest.mark.parametrize(
    ("column", "flags", "split", "expected"),
    [
        ("who", ("--group", "who"), {"by": "group", "column": "who"}, "Whole subjects"),
        ("patient_id", (), {"by": "group", "column": "patient_id"}, "Whole subjects"),
        ("day", ("--time", "day"), {"by": "time", "column": "day"}, "Later rows"),
        (None, (), {"by": "similar_rows"}, "similar rows"),
    ],
)
@pytest.mark.slow
def test_repeated_subjects_with_random_labels_score_at_chance(
    run_cli, column, flags, split, expected
):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 4)), columns=[*"abcd"])
    table = table.assign(
        y=rng.choice(["no", "yes"], 200), **{column: table.index} if column else {}
    )
    table = pd.concat([table] * 5)
    if column:  # Exact copies would be merged into one row.
        table["a"] += rng.normal(0, 0.01, len(table))
    table.to_csv("t.csv", index=False)
    arguments = ("evaluate", "t.csv", "--target", "y", "--method", "fwpd", "--levels", 0, *flags)
    report = json.loads(run_cli(*arguments, "--json")[1])
    assert report["split"] == split
    assert report["methods"]["fwpd"][0]["accuracy"] < 0.65
    assert expected in run_cli(*arguments)[1]


def test_scores_are_weighted(run_cli):
    table = pd.DataFrame(make_patients(row_count=90))
    table.assign(w=np.where(table["outcome"] == "ill", 3, 1)).to_csv("t.csv", index=False)
    flags = ("--target", "outcome", "--weight", "w", "--levels", 0, "--json")
    report = json.loads(run_cli("evaluate", "t.csv", *flags)[1])
    assert report["majority_accuracy"] == pytest.approx(0.75)


def test_model_file_evaluation_matches_service(run_cli, client):
    table = pd.read_csv(PUMPS)
    table[280:].to_csv("later.csv", index=False)
    model_ids = []
    for name, training in (("old", table[["site", "condition"]]), ("new", table)):
        training[:280].to_csv("t.csv", index=False)
        run_cli("fit", "t.csv", "--target", "condition", "--output", name)
        response = client.post("/models/import", content=Path(name).read_bytes())
        model_ids.append(assert_success(response, 200, 201)["id"])
    fields = {"against": model_ids[0], "costs": '{"failing": 9}', "levels": "0.5"}
    content = Path("later.csv").read_bytes()
    expected = assert_success(
        client.post(f"/models/{model_ids[1]}/evaluate", params=fields, content=content)
    )

    flags = ("--against", "old", "--costs", "failing=9", "--levels", 0.5)
    assert json.loads(run_cli("evaluate", "new", "later.csv", *flags, "--json")[1]) == expected
    stdout = run_cli("evaluate", "new", "later.csv", *flags)[1]
    assert f"Better than {model_ids[0]}, on the {expected['comparison']['rows']} rows" in stdout
    assert f"ROC AUC is {expected['roc_auc']:.3f}" in stdout
    # A file without its rows estimates the overlap, which is 280.
    estimate = re.search(r"trained on about (\d+)", run_cli("evaluate", "new", PUMPS)[2])
    assert int(estimate[1]) == pytest.approx(280, abs=20)
    assert "--folds is not applicable" in run_cli("evaluate", "new", PUMPS, "--folds", 5)[0]


def test_cross_validation_learns_from_text(run_cli):
    command = (
        "evaluate",
        TICKETS,
        "--target",
        "priority",
        "--method",
        "fwpd",
        "--levels",
        0,
        "--json",
    )
    with_text, without_text = (
        json.loads(run_cli(*command, *flags)[1])["methods"]["fwpd"][0]["accuracy"]
        for flags in ((), ("--ignore", "summary"))
    )
    assert with_text > without_text + 0.08
