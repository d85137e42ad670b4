"""Runs the examples in docs/python.md and docs/commands.md."""

import re

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gapfield import GapfieldClassifier
from tests.clients.runners import run_python, run_script
from tests.pumps import EXAMPLES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::gapfield.GapfieldWarning")]


@pytest.fixture
def working_directory(tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    return tmp_path


def read_examples(page, language):
    text = (EXAMPLES.parent / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)


def test_python_examples(working_directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (working_directory / "mlruns").as_uri())
    check_mlflow = """if True:
        expected = gapfield.load("pumps.gapfield").predict_proba(new)
        assert (mlflow.pyfunc.load_model("pumps_mlflow").predict(new) == expected).all()
        assert (model.predict_proba(new) == expected).all()
        """
    source = "".join(read_examples("python.md", "python")[:-1]) + check_mlflow
    stdout = run_python(source, working_directory)
    assert "['failing']" in stdout
    assert "{'by': 'group', 'column': 'site'}" in stdout
    assert "['temperature']" in stdout


def test_command_examples(working_directory):
    stdout = run_script("".join(read_examples("commands.md", "sh")), working_directory)
    assert "rows that neither learned from" in stdout
    assert len(pd.read_parquet(working_directory / "scored.parquet")) == 10


def test_dask_example_scores_partitioned_dataset(working_directory, table):
    model = GapfieldClassifier(ignore=["pump_id"]).fit(table, "condition")
    model.save(working_directory / "pumps.gapfield")
    readings = table.drop(columns="condition").fillna({"site": "north"})
    readings.to_parquet(working_directory / "readings", partition_cols=["site"], index=False)
    (working_directory / "score.py").write_text(read_examples("python.md", "python")[-1])

    run_script("python score.py", working_directory)

    assert len(list(working_directory.glob("scored/*.parquet"))) == readings["site"].nunique()
    scored = (
        pd.read_parquet(working_directory / "scored").set_index("pump_id").loc[readings["pump_id"]]
    )
    assert_array_equal(scored, model.predict_proba(readings))
