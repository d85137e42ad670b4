"""`gapfield predict` on files of many batches."""

import json
import signal
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gapfield import load
from tests.pumps import PUMPS
from tests.redis_servers import wait_until
from tests.servers import GAPFIELD_COMMAND

WRITERS = {
    "q.csv": lambda table, path: table.to_csv(path, index=False),
    "q.csv.gz": lambda table, path: table.to_csv(path, index=False),
    "q.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "q.parquet": lambda table, path: table.to_parquet(path, row_group_size=150),
}
parametrize_formats = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("gapfield.app.formats.streaming.BLOCK_CHARACTERS", 3_000)
    monkeypatch.setattr("gapfield.core.table.binding._BATCH_CELLS", 500)
    monkeypatch.setenv("GAPFIELD_MAX_RECORDS", "10")


@pytest.fixture
def queries():
    return pd.read_csv(PUMPS).drop(columns="condition")


@parametrize_formats
@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out.jsonl", "out.json"])
def test_predictions_keep_row_order(run_cli, model_path, queries, name, output):
    WRITERS[name](queries, name)
    assert run_cli("predict", model_path, name, "--keep", "pump_id", "--output", output)[0] == 0
    if "json" in output:
        lines = [*map(json.loads, Path(output).read_text().splitlines())]
        results = pd.json_normalize(lines if output == "out.jsonl" else lines[0]["predictions"])
    elif output == "out.csv":
        results = pd.read_csv(output, engine="pyarrow")
    else:
        results = pd.read_parquet(output)
    assert_array_equal(results.filter(like="membership"), load(model_path).predict_proba(queries))
    assert_array_equal(results.filter(like="pump_id"), queries[["pump_id"]])


@parametrize_formats
def test_warnings_cover_whole_file(run_cli, model_path, queries, name):
    queries.loc[[5, 205, 399], "site"] = "moon"
    WRITERS[name](queries.assign(pressure=None), name)
    _, _, stderr = run_cli("predict", model_path, name, "--output", "out.json")
    warnings = {
        warning["code"]: warning for warning in json.loads(Path("out.json").read_text())["warnings"]
    }
    assert warnings["unseen_category"]["rows"] == [5, 205, 399]
    assert warnings["drift"]["field"] == "pressure"
    assert stderr.count("'site' in ") == stderr.count("'site' in 3 records") == 1


def test_kept_field_absent_in_first_batch_has_one_type(run_cli, model_path):
    records = [{"oil": "dark"}] * 300 + [{"oil": "dark", "n": 1}] * 300 + [{"n": 0.5}]
    Path("q.jsonl").write_text("\n".join(map(json.dumps, records)))
    run_cli("predict", model_path, "q.jsonl", "--keep", "n", "--output", "out.parquet")
    assert pd.read_parquet("out.parquet")["n"].fillna(0).tolist() == [0] * 300 + [1] * 300 + [0.5]


@parametrize_formats
@pytest.mark.parametrize("flags", [(), ("--output", "out.parquet")])
def test_late_error_reports_row_and_writes_no_output(run_cli, model_path, queries, name, flags):
    WRITERS[name](queries.assign(vibration=["1"] * 390 + ["loud"] * 10), name)
    Path("out.parquet").write_text("earlier")
    message, stdout, _ = run_cli("predict", model_path, name, *flags)
    assert {"q.parquet": "row 390", "q.jsonl": "line 391"}.get(name, "line 392") in message.lower()
    assert (stdout, Path("out.parquet").read_text()) == ("", "earlier")
    assert {path.name for path in Path().iterdir()} == {name, "out.parquet"}


@pytest.mark.slow
def test_pipes_as_input_and_output(run_cli, model_path):
    command = [*GAPFIELD_COMMAND, "predict", model_path, "/dev/stdin", "--output", "/dev/stdout"]
    process = subprocess.run(command, input=PUMPS.read_bytes(), capture_output=True, check=True)
    assert process.stdout.decode() == run_cli("predict", model_path, PUMPS)[1]


@pytest.mark.slow
def test_sigterm_removes_temporary_file(model_path, queries, tmp_path):
    queries.take([*range(400)] * 500).to_parquet(tmp_path / "q.parquet", index=False)
    command = [*GAPFIELD_COMMAND, "explain", model_path, "q.parquet", "--output", "out.json"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_until(
                lambda: process.poll() or any(path.stat().st_size for path in tmp_path.glob(".*"))
            )
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.iterdir()] == ["q.parquet"]
