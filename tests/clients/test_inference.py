"""The Open Inference Protocol, through Triton's client."""

import json

import ml_dtypes
import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.api_helpers import (
    assert_success,
    fit_records,
    get_labels,
    get_membership_matrix,
    get_metric,
    get_warnings_by_code,
    make_patients,
    request_predictions,
)

INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
parametrize_encoding = pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])


@pytest.fixture(scope="module")
def triton(server):
    with InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


@pytest.fixture(scope="module")
def card(client):
    return fit_records(client, make_patients(801, 200, missing_rate=0.1))


def build_tensors(columns, binary=True):
    return [
        InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype)).set_data_from_numpy(
            values, binary_data=binary
        )
        for name, values in columns.items()
    ]


def to_columns(records):
    dtypes = {"age": float, "chol": float, "sex": object}
    return {name: np.array([row[name] for row in records], dtype) for name, dtype in dtypes.items()}


def get_warnings(result):
    return json.loads(result.get_response().get("parameters", {}).get("warnings", "[]"))


def assert_matches_rest(result, rest_result):
    np.testing.assert_array_equal(
        result.as_numpy("memberships"), get_membership_matrix(rest_result)
    )
    # Tensors are columns, and can be absent. A JSON record may leave out any field.
    warnings = [item for item in get_warnings(result) if item["code"] != "absent_columns"]
    assert warnings == rest_result["warnings"]


def test_health_and_metadata(triton, card):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert triton.is_model_ready(card["id"])
    assert not triton.is_model_ready("nobody")
    metadata = triton.get_model_metadata(card["id"])
    signatures = [
        (tensor["name"], tensor["datatype"], tensor["shape"])
        for tensor in metadata["inputs"] + metadata["outputs"]
    ]
    assert signatures == [
        ("age", "FP64", [-1]),
        ("chol", "FP64", [-1]),
        ("sex", "BYTES", [-1]),
        ("label", "BYTES", [-1]),
        ("memberships", "FP64", [-1, 2]),
    ]
    assert json.loads(metadata["outputs"][1]["parameters"]["classes"]) == card["classes"]


@parametrize_encoding
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("record_count", [1, 300, 9000], ids=["lists", "arrow", "worker"])
def test_outputs_match_rest_predictions(triton, client, card, record_count, shape, binary):
    records = make_patients(record_count, record_count, missing_rate=0.3)
    records[-1]["sex"] = "ünseen"
    columns = {name: values.reshape(shape) for name, values in to_columns(records).items()}
    result = triton.infer(card["id"], build_tensors(columns, binary))
    rest_result = request_predictions(client, card, records)
    assert_matches_rest(result, rest_result)
    assert [label.decode() for label in result.as_numpy("label")] == get_labels(rest_result)


@pytest.fixture(scope="module")
def numeric_category_card(client):
    """A model with numeric categories, some of which floats cannot represent exactly."""
    records = make_patients(802, 120)
    for row, record in enumerate(records):
        record |= {"ward": 1 + row % 6, "dose": [0.1, 0.3, 2.7, 5.1][row % 4], "new": row % 8 == 1}
    return fit_records(client, records, categorical=["ward", "dose"])


@pytest.mark.parametrize("record_count", [4, 240])
@pytest.mark.parametrize(
    ("dtype", "binary"),
    [
        *((dtype, True) for dtype in (*INTEGER_DTYPES, "float16", "float32", "float64", object)),
        *((dtype, False) for dtype in ("int64", "float16", "float32", object)),
        (ml_dtypes.bfloat16, True),
    ],
)
def test_every_datatype_matches_json_values(
    triton, client, numeric_category_card, dtype, binary, record_count
):
    cells_by_name = {"age": [41, 63, 58, 70], "ward": [1, 2, 3, 6]}
    if dtype not in INTEGER_DTYPES:
        cells_by_name = {
            "age": [41.5, 63, None, 70],
            "ward": [1, 2, None, 6],
            "dose": [0.1, 0.3, 2.7, 5.1],
        }
    cells_by_name = {name: cells * (record_count // 4) for name, cells in cells_by_name.items()}
    source_dtype = object if dtype is object else float
    columns = {
        name: np.array(cells, source_dtype).astype(dtype) for name, cells in cells_by_name.items()
    }
    columns["new"] = np.arange(record_count) % 2 == 0
    cells_by_name["new"] = columns["new"].tolist()
    records = [
        dict(zip(cells_by_name, row, strict=True))
        for row in zip(*cells_by_name.values(), strict=True)
    ]
    rest_result = request_predictions(client, numeric_category_card, records)
    assert set(get_warnings_by_code(rest_result)) <= {"drift"}
    assert_matches_rest(
        triton.infer(numeric_category_card["id"], build_tensors(columns, binary)), rest_result
    )


def test_category_beyond_fp32_precision_returns_422(triton, numeric_category_card):
    with pytest.raises(InferenceServerException, match=r"'Ward' has categories .* FP32 cannot"):
        triton.infer(numeric_category_card["id"], build_tensors({"Ward": np.float32([20270101])}))


@parametrize_encoding
@pytest.mark.parametrize(("category", "expected_cell"), [("None", "None"), ("none", None)])
def test_none_string_is_missing_unless_it_is_a_category(
    triton, client, category, expected_cell, binary
):
    records = [
        row | {"pain": "dull" if row["age"] > 50 else category} for row in make_patients(803)
    ]
    card = fit_records(client, records)
    cells = np.array([None, "", np.nan, category], object)
    rest_result = request_predictions(
        client, card, [{"pain": pain} for pain in (expected_cell, None, None, category)]
    )
    assert_matches_rest(
        triton.infer(card["id"], build_tensors({"pain": cells}, binary)), rest_result
    )


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ([0, 7], np.int64([0, 7])),
        ([False, True], np.array([False, True])),
        ([0.5, 2], np.float64([0.5, 2])),
        ([-1, 2**63 + 1], np.array([b"-1", b"9223372036854775809"], object)),
        ([3, "süß"], np.array([b"3", "süß".encode()], object)),
    ],
)
def test_labels_keep_their_datatype(triton, client, classes, expected):
    records = [row | {"outcome": classes[row["outcome"] == "ill"]} for row in make_patients(804)]
    result = triton.infer(
        fit_records(client, records)["id"], build_tensors({"age": np.float64([35, 70])})
    )
    np.testing.assert_array_equal(result.as_numpy("label"), expected, strict=True)


def test_requested_outputs_id_and_parameters(triton, client, card):
    outputs = [InferRequestedOutput("plausible"), InferRequestedOutput("label", binary_data=False)]
    options = {"coverage": 0.9, "unknown_fields": "ignore", "bad_values": "missing"}
    columns = {"age": np.array(["70", "old"], object), "visit": np.int8([1, 2])}
    result = triton.infer(
        card["id"],
        build_tensors(columns),
        outputs=outputs,
        request_id="a17",
        parameters=options,
        priority=1,
        request_compression_algorithm="gzip",
    )
    rest_result = request_predictions(client, card, [{"age": "70"}, {"age": "old"}], **options)
    response = result.get_response()
    assert response["id"] == "a17"
    assert [output["name"] for output in response["outputs"]] == ["plausible", "label"]
    assert response["outputs"][1]["data"] == get_labels(rest_result)
    for flags, prediction in zip(
        result.as_numpy("plausible"), rest_result["predictions"], strict=True
    ):
        assert np.array(card["classes"])[flags].tolist() == prediction["plausible"]


def test_misspelled_tensor_returns_422(triton, card):
    with pytest.raises(InferenceServerException, match=r"\[422\].*'chl'.*closest is 'chol'"):
        triton.infer(card["id"], build_tensors({"chl": np.float64([np.nan])}))


def test_alias_is_model_name_and_id_is_version(triton, client, card, numeric_category_card):
    assert_success(client.put("/aliases/tensors", json={"model_id": card["id"]}))
    inputs = build_tensors({"age": np.float64([50, np.nan])})
    initial_count = get_metric(client, "requests_total", operation="infer", status="200")
    for version in ("", "1", card["id"]):
        assert triton.is_model_ready("tensors", version)
        assert triton.get_model_metadata("tensors", version)["versions"] == [card["id"]]
        response = triton.infer("tensors", inputs, version).get_response()
        assert (response["model_name"], response["model_version"]) == ("tensors", card["id"])
    assert (
        get_metric(client, "requests_total", operation="infer", status="200") == initial_count + 3
    )
    assert get_metric(client, "missing_values_total", alias="tensors", feature="age") == 3
    assert not triton.is_model_ready("tensors", numeric_category_card["id"])
    with pytest.raises(InferenceServerException, match=r"\[404\] The only version"):
        triton.infer("tensors", inputs, numeric_category_card["id"])


def test_all_routes_except_health_require_key(keyed_server):
    name = fit_records(keyed_server.client, make_patients(805))["id"]
    inputs = build_tensors({"age": np.float64([50])})
    with InferenceServerClient(keyed_server.url.removeprefix("http://")) as triton:
        assert triton.is_server_live()
        assert triton.is_server_ready()
        assert not triton.is_model_ready(name)
        for call in (
            triton.get_server_metadata,
            lambda **kwargs: triton.get_model_metadata(name, **kwargs),
            lambda **kwargs: triton.infer(name, inputs, **kwargs),
        ):
            assert call(headers={"Authorization": "Bearer predict-key"})
            with pytest.raises(InferenceServerException, match=r"\[401\] .*Send a valid key"):
                call()
