import re
import subprocess
import sys

import pytest

from tests.api_helpers import assert_success
from tests.servers import Server

CHECKS = (
    "not_a_server_error,status_code_conformance,"
    "content_type_conformance,response_schema_conformance"
)


@pytest.fixture(scope="module")
def document(client):
    return assert_success(client.get("/openapi.json"))


def list_operations(document):
    return [operation for path in document["paths"].values() for operation in path.values()]


def test_every_error_response_is_a_problem(document):
    problem = {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for operation in list_operations(document):
        error_responses = [
            response for status, response in operation["responses"].items() if status >= "400"
        ]
        assert error_responses
        assert all(response["content"] == problem for response in error_responses)


def test_names_are_valid_for_client_generators(document):
    ids = [operation["operationId"] for operation in list_operations(document)]
    assert len(set(ids)) == len(ids)
    assert {"fit_model", "predict", "explain", "set_alias"} <= set(ids)
    assert all(name.isalpha() for name in document["components"]["schemas"])
    assert not re.findall(r".{0,120}\{'type': 'null'\}", str(document))


@pytest.mark.slow
def test_examples_and_fuzzed_requests_conform_to_document(document, tmp_path):
    schemas = document["components"]["schemas"]
    with Server(tmp_path, lease_seconds=0.1) as server:
        client = server.client
        card = assert_success(client.post("/models", json=schemas["FitBody"]["examples"][0]), 201)
        assert_success(client.put("/aliases/production", json={"model_id": card["id"]}))
        for operation, body in (("predict", "PredictBody"), ("evaluate", "EvaluateBody")):
            example = schemas[body]["examples"][0]
            assert_success(client.post(f"/models/production/{operation}", json=example))
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", CHECKS, "--phases", "examples,fuzzing", "--max-examples", "10"]
        command += ["--exclude-operation-id", "delete_alias", "--seed", "0"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert len(server.get_events("request")) > 100
