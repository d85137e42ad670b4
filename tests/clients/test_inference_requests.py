"""The Open Inference Protocol, with raw valid and invalid requests."""

import gzip
import json
import random

import pytest

from gapfield.app.http.v2.request import JSON_LENGTH_HEADER
from tests.api_helpers import (
    assert_success,
    fit_records,
    get_membership_matrix,
    make_patients,
    request_predictions,
)

AGE_TENSOR = {"name": "age", "datatype": "FP64", "shape": [2], "data": [41, 63]}


@pytest.fixture(scope="module")
def card(client):
    return fit_records(client, make_patients(801, 200, missing_rate=0.1))


@pytest.fixture(scope="module")
def post_inference(client, card):
    def post_request(request, binary=b"", **headers):
        text = json.dumps(request).encode()
        headers = {JSON_LENGTH_HEADER: str(len(text))} | headers
        return client.post(f"/v2/models/{card['id']}/infer", content=text + binary, headers=headers)

    return post_request


def get_error_message(response, status=422):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    assert response.json().keys() - {"parameter"} == {"error", "code"}
    return response.json()["error"]


def describe_binary_tensor(name, datatype, count, size):
    tensor = {"name": name, "datatype": datatype, "shape": [count]}
    return tensor | {"parameters": {"binary_data_size": size}}


@pytest.mark.parametrize("costs", [{"ill": 1e9}, '{"ill": 1e9}'])
def test_costs_add_decision_output(post_inference, costs):
    outputs = assert_success(
        post_inference({"inputs": [AGE_TENSOR], "parameters": {"costs": costs}})
    )["outputs"]
    data_by_name = {output["name"]: output["data"] for output in outputs}
    assert (data_by_name["label"], data_by_name["decision"]) == (["well", "ill"], ["ill", "ill"])


def test_server_metadata_allows_trailing_slash(client):
    assert assert_success(client.get("/v2/")) == assert_success(client.get("/v2"))


def test_nested_data_nulls_and_unknown_keys(client, card):
    age = AGE_TENSOR | {
        "shape": [2, 1],
        "data": [[None], [63]],
        "parameters": {"content_type": "np"},
    }
    sex = {"name": "sex", "datatype": "BYTES", "shape": [2], "data": ["f", None]}
    request = {"id": None, "parameters": None, "outputs": None, "inputs": [age, sex]}
    response = assert_success(client.post(f"/v2/models/{card['id']}/infer", json=request))
    rest_result = request_predictions(client, card, [{"sex": "f"}, {"age": 63}])
    assert response["outputs"][1]["data"] == get_membership_matrix(rest_result).ravel().tolist()


def test_large_nested_data_is_within_limits(post_inference):
    count = 150_000
    inputs = [
        AGE_TENSOR | {"name": name, "shape": [count, 1], "data": [[50.123456789012]] * count}
        for name in ("age", "chol")
    ]
    response = assert_success(post_inference({"inputs": inputs, "outputs": [{"name": "label"}]}))
    assert response["outputs"][0]["shape"] == [count]


def test_zero_records_return_empty_outputs(post_inference):
    response = assert_success(
        post_inference({"inputs": [describe_binary_tensor("sex", "BYTES", 0, 0)]})
    )
    assert [output["shape"] for output in response["outputs"]] == [[0], [0, 2]]


@pytest.mark.parametrize(
    ("inputs", "binary", "expected_message"),
    [
        ([], b"", "Invalid parameter 'inputs'"),
        ([AGE_TENSOR | {"shape": [-2]}], b"", "Invalid parameter 'inputs.0.shape.0'"),
        ([AGE_TENSOR | {"shape": []}], b"", "one tensor for each feature"),
        ([AGE_TENSOR | {"shape": [1, 2]}], b"", "one tensor for each feature"),
        ([AGE_TENSOR | {"shape": [3]}], b"", "has 2 values for the shape [3]"),
        ([AGE_TENSOR, AGE_TENSOR | {"name": "chol", "shape": [1]}], b"", "but 'age' has 2"),
        ([AGE_TENSOR, AGE_TENSOR], b"", "occurs more than once"),
        ([AGE_TENSOR, AGE_TENSOR | {"name": "Age"}], b"", "given twice"),
        ([AGE_TENSOR | {"datatype": "fp64"}], b"", "has the datatype 'fp64'"),
        ([AGE_TENSOR | {"data": None}], b"", "needs either 'data' or"),
        ([AGE_TENSOR | {"data": ["x", "old"]}], b"", "Row 1, 'age': 'old' is not a number"),
        ([AGE_TENSOR | {"datatype": "FP32", "data": [1, float("inf")]}], b"", "In row 1"),
        ([AGE_TENSOR | {"datatype": "FP32", "data": [10**400, 1]}], b"", "In row 0"),
        ([AGE_TENSOR], b"extra", "sum to 0 bytes, but 5 follow"),
        ([describe_binary_tensor("age", "FP64", 1, 2**62)], bytes(8), "but 8 follow"),
        ([describe_binary_tensor("age", "FP64", 2, 8)], bytes(8), "not 2 values of FP64"),
        ([describe_binary_tensor("sex", "BYTES", 2, 5)], b"\1\0\0\0f", "not 2 values of BYTES"),
        (
            [describe_binary_tensor("sex", "BYTES", 1, 5)],
            b"\xff\xff\xff\xfff",
            "not 1 values of BYTES",
        ),
        ([describe_binary_tensor("sex", "BYTES", 1, 6)], b"\1\0\0\0fm", "not 1 values of BYTES"),
        ([describe_binary_tensor("sex", "BYTES", 1, 5)], b"\1\0\0\0\xff", "not valid UTF-8"),
    ],
)
def test_invalid_tensor_returns_422(post_inference, inputs, binary, expected_message):
    assert expected_message in get_error_message(post_inference({"inputs": inputs}, binary))


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"outputs": [{"name": "lable"}]}, "Unknown output 'lable'"),
        ({"outputs": [{"name": "plausible"}]}, "with the parameter 'coverage'"),
        ({"outputs": [{"name": "label", "parameters": {"classification": 2}}]}, "not supported"),
        ({"parameters": {"coverage": 2}}, "Invalid parameter 'parameters.coverage'"),
    ],
)
def test_unsupported_output_or_parameter_returns_422(post_inference, fields, expected_message):
    assert expected_message in get_error_message(post_inference({"inputs": [AGE_TENSOR], **fields}))


@pytest.mark.parametrize("length", ["", "-1", "1e3", "999", "9" * 5000], ids=lambda text: text[:5])
def test_invalid_json_length_returns_422(post_inference, length):
    assert JSON_LENGTH_HEADER in get_error_message(
        post_inference({"inputs": [AGE_TENSOR]}, **{JSON_LENGTH_HEADER: length})
    )


def test_limits_are_checked_before_allocation(post_inference, client, card):
    huge_tensor = describe_binary_tensor("sex", "BYTES", 2**62, 0)
    assert "GAPFIELD_MAX_RECORDS" in get_error_message(
        post_inference({"inputs": [huge_tensor]}), 413
    )
    assert "GAPFIELD_MAX_COLUMNS" in get_error_message(post_inference({"inputs": [{}] * 5001}), 413)
    bomb = gzip.compress(bytes(65 << 20), 1)
    response = client.post(f"/v2/models/{card['id']}/infer", content=bomb)
    assert "GAPFIELD_MAX_PREDICT_BYTES" in get_error_message(response, 413)


def test_errors_use_protocol_format(client, card):
    get_error_message(client.get("/v2/nothing"), 404)
    get_error_message(client.get("/v2/models/nobody"), 404)
    get_error_message(client.post("/v2"), 405)
    get_error_message(client.post(f"/v2/models/{card['id']}/infer"))
    get_error_message(client.get("/v2", headers={"Host": "example.com"}), 403)


def test_fuzzed_requests_never_return_500(post_inference, server):
    rng = random.Random(0)
    invalid_values = [
        None,
        True,
        -1,
        0,
        1,
        2,
        2**64,
        0.5,
        "",
        "FP16",
        "BOOL",
        "BYTES",
        "age",
        {},
        [[]],
        [2],
    ]
    statuses = set()
    for _ in range(400):
        inputs = [
            {**AGE_TENSOR},
            describe_binary_tensor("sex", "BYTES", 2, 10),
            describe_binary_tensor("chol", "FP32", 2, 8),
        ]
        request = {"id": "a", "inputs": inputs, "outputs": [], "parameters": {"coverage": 0.9}}
        part = rng.choice([request, request["parameters"], *inputs])
        part[rng.choice([*part])] = rng.choice(
            [rng.choice(invalid_values), rng.choices(invalid_values, k=2)]
        )
        statuses.add(post_inference(request, b"\1\0\0\0f\1\0\0\0m" + rng.randbytes(8)).status_code)
    assert statuses == {200, 422}, server.get_events("fault")
