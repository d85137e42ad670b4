"""Runs the code blocks of the README, docs/clients.md and docs/decisions.md unmodified."""

import json
import re

import pytest

from tests.clients.runners import run_python, run_script, run_typescript
from tests.servers import Server

pytestmark = pytest.mark.slow

ADDRESS = "127.0.0.1:8000"
UNTESTED_HEADING = "## Clients that the tests do not run"
STRICT_CURL = 'curl() { command curl --fail-with-body "$@"; }\n'


def run_shell(source, directory):
    return run_script(STRICT_CURL + source, directory)


RUNNERS = {"sh": run_shell, "python": run_python, "ts": run_typescript}


@pytest.fixture
def read_code_blocks(project, pytestconfig):
    """Yield a function that returns a page's code blocks, with a new server's address."""
    (project / "examples").symlink_to(pytestconfig.rootpath / "examples")

    def read_blocks(page):
        text = (pytestconfig.rootpath / page).read_text().partition(UNTESTED_HEADING)[0]
        text = text.replace(ADDRESS, server.url.removeprefix("http://"))
        return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.M | re.S)

    with Server(project) as server:
        yield read_blocks


def test_readme_examples(read_code_blocks, project):
    blocks = read_code_blocks("README.md")
    curl_scripts = [source for language, source in blocks if language == "sh" and "curl " in source]
    assert '"label":"urgent"' in run_shell("".join(curl_scripts), project)
    [program] = [source for language, source in blocks if language == "python"]
    assert "urgent" in run_python(program, project)


def test_client_examples_predict_failing_pump(read_code_blocks, project):
    for language, source in read_code_blocks("docs/clients.md"):
        output = RUNNERS[language](source, project)
        is_generator = source.startswith(("openapi-", "npx"))
        assert is_generator or re.search(r"(?<!\.)failing(?!\":)", output), source + output


def test_decisions_walkthrough_matches_documented_results(read_code_blocks, project):
    script = "".join(
        source for language, source in read_code_blocks("docs/decisions.md") if language == "sh"
    )
    output = run_shell(f"{{\n{script}\n}} | jq --slurp .", project)
    responses = json.loads(output)

    def filter_responses(field):
        return [response for response in responses if field in response]

    [scores], [prediction], [evaluation] = map(
        filter_responses, ("roc_auc", "decision", "comparison")
    )
    assert scores["accuracy"] == pytest.approx(0.94, abs=0.015)
    assert scores["roc_auc"] > 0.75
    assert (prediction["label"], prediction["decision"]) == ("good", "bad")
    evidence = filter_responses("log_odds")[0]
    assert (evidence["feature"], evidence["missing"], evidence["log_odds"] > 0) == (
        "income",
        True,
        True,
    )
    assert [response["drifted"] for response in filter_responses("drifted")] == [[], ["debt_ratio"]]
    likely = {item["feature"]: item["likely"] for item in filter_responses("likely")}
    assert likely["age"]["low"] < 45 < likely["age"]["high"]
    before, after = (response["ask_next"] for response in filter_responses("ask_next"))
    assert ([item["features"] for item in before], after) == ([["debt_ratio", "late_payments"]], [])
    ordinary, unusual = filter_responses("novelty")[0]["novelty"]
    assert ordinary < 0.9 < 0.99 < unusual
    assert (
        max(filter_responses("flagged")[-3:], key=lambda item: item["flagged"])["value"] == "rent"
    )
    assert evaluation["comparison"]["high"] < 0
    assert responses[-1] == {"name": "Loans to January", "parent": responses[0]["model_id"]}
