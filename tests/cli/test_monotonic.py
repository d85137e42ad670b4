import json
from pathlib import Path

from tests.api_helpers import make_patients, to_csv


def test_evaluate_accepts_monotonic_option(run_cli):
    records = make_patients()
    Path("patients.csv").write_text(to_csv(records))
    command = "evaluate", "patients.csv", "--target", "outcome", "--levels", "0", "--option"
    for feature, expected_success in (("age", True), ("sex", False)):
        monotonic = {"class": records[0]["outcome"], "increasing": [feature]}
        code, _, errors = run_cli(*command, f"monotonic={json.dumps(monotonic)}")
        assert (code == 0) == expected_success, errors
