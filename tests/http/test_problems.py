"""The `code` and `parameter` fields of error responses."""

import json

import pytest

from gapfield.app.errors import (
    BusyError,
    ClaimLostError,
    OutOfMemoryError,
    StoreFullError,
    StoreUnavailableError,
)
from gapfield.app.http.responses import build_error_response
from gapfield.core.errors import ErrorCode, InputError
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    make_patients,
    post_fit,
    post_predict,
)


def get_code_and_parameter(problem):
    return problem["code"], problem.get("parameter")


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (InputError("detail"), 422, "invalid_input"),
        (InputError("detail", code=ErrorCode.UNKNOWN_COLUMN), 422, "unknown_column"),
        (OutOfMemoryError(), 413, "out_of_memory"),
        (ClaimLostError("detail"), 409, "conflict"),
        (BusyError("detail"), 503, "busy"),
        (StoreUnavailableError("detail"), 503, "store_unavailable"),
        (StoreFullError("detail"), 507, "store_full"),
        (ValueError("secret"), 500, "internal_error"),
    ],
)
@pytest.mark.parametrize("path", ["/models", "/v2/models/name"])
def test_exception_maps_to_status_and_code(error, status, code, path):
    response = build_error_response(error, path)
    body = json.loads(response.body)
    assert (response.status_code, body["code"]) == (status, code)
    assert "parameter" not in body
    assert b"secret" not in response.body


@pytest.mark.parametrize(
    ("request_line", "options", "status", "code", "parameter"),
    [
        ("GET /unknown", {}, 404, "not_found", None),
        ("GET /console/unknown.js", {}, 404, "not_found", None),
        ("GET /aliases/unknown", {}, 404, "not_found", None),
        ("PUT /models", {}, 405, "method_not_allowed", None),
        ("GET /models?limit=0", {}, 422, "invalid_parameter", "limit"),
        ("DELETE /models/name?only_fitting=x", {}, 422, "invalid_parameter", "only_fitting"),
        ("POST /models?wait=x", {}, 422, "invalid_parameter", "wait"),
        ("POST /models?ignor=x", {}, 422, "unknown_parameter", "ignor"),
        ("POST /models", {"files": {"table": b"a"}}, 422, "invalid_parameter", "file"),
        (
            "POST /models",
            {"headers": {"Content-Encoding": "br"}},
            415,
            "unsupported_encoding",
            None,
        ),
        ("GET /models", {"headers": {"Host": "site.test"}}, 403, "forbidden", None),
        ("GET /models", {"headers": {"X-Large": "x" * 70_000}}, 431, "headers_too_large", None),
    ],
)
def test_problem_has_code_and_parameter(client, request_line, options, status, code, parameter):
    problem = assert_problem(client.request(*request_line.split(), **options), status)
    assert get_code_and_parameter(problem) == (code, parameter)


def test_code_and_parameter_survive_worker_process(client):
    problem = assert_problem(post_fit(client, make_patients(), target="unknown"))
    assert get_code_and_parameter(problem) == ("unknown_column", "target")


def test_authorization_problems_have_codes(keyed_server):
    card = fit_records(keyed_server.client, make_patients())
    with keyed_server.create_client("wrong-key") as client:
        assert assert_problem(post_predict(client, card, [{}]), 401)["code"] == "unauthorized"
    with keyed_server.create_client("predict-key") as client:
        problem = assert_problem(
            post_predict(client, card, make_patients(), "evaluate", against="any"), 403
        )
    assert get_code_and_parameter(problem) == ("forbidden", "against")


def test_inference_error_has_code_and_parameter(client, pumps):
    tensor = {"name": "vibration", "datatype": "FP64", "shape": [-1], "data": []}
    body = client.post(f"/v2/models/{pumps['id']}/infer", json={"inputs": [tensor]}).json()
    assert get_code_and_parameter(body) == ("invalid_parameter", "inputs.0.shape.0")
    assert client.get("/v2/unknown").json()["code"] == "not_found"


def test_openapi_types_code_as_plain_string(client):
    schema = assert_success(client.get("/openapi.json"))["components"]["schemas"]["Problem"]
    for name in ("code", "parameter"):
        assert schema["properties"][name].keys() == {"type", "description"}
        assert schema["properties"][name]["type"] == "string"
    assert {"code", "parameter"}.intersection(schema["required"]) == {"code"}


def test_every_endpoint_rejects_unknown_query_parameter(client):
    document = client.get("/openapi.json").json()
    endpoints = [(method, path) for path, item in document["paths"].items() for method in item]
    model_paths = ("/v2/models/{name}", "/v2/models/{name}/versions/1/ready")
    paths = ("/openapi.json", "/v2", "/v2/health/live", "/v2/health/ready", *model_paths)
    endpoints += [("post", "/v2/models/{name}/infer"), *(("get", path) for path in paths)]
    for method, path in endpoints:
        url = path.format(model_id="absent", name="absent") + "?only_fiting=true"
        response = client.request(method, url, json={"records": [{}]})
        actual = response.status_code, response.json().get("code"), response.json().get("parameter")
        assert actual == (422, "unknown_parameter", "only_fiting"), (method, path)
    assert client.get("/?utm_source=link").is_success


def test_repeated_query_parameter_is_rejected(client):
    response = client.delete("/models/absent?only_fitting=true&only_fitting=false")
    assert assert_problem(response)["parameter"] == "only_fitting"
