import pytest

from gapfield.app.errors import ForbiddenError
from gapfield.app.http.access import AccessControl, Role
from gapfield.app.settings import Settings
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    make_patients,
    post_predict,
    to_csv,
)

PUBLIC_OPERATIONS = {"live", "ready"}
PREDICT_KEY_OPERATIONS = {
    "predict",
    "explain",
    "evaluate",
    "drift",
    "preview_records",
    "list_models",
    "get_model",
    "get_model_openapi",
    "list_aliases",
    "get_alias",
    "metrics",
    "get_access",
    "preview_table",
}


@pytest.fixture(scope="module")
def predict_client(keyed_server):
    with keyed_server.create_client("predict-key") as client:
        yield client


def test_every_operation_requires_its_scope(keyed_server, predict_client):
    with keyed_server.create_client(None) as anonymous_client:
        paths = assert_success(anonymous_client.get("/openapi.json"))["paths"]
        assert anonymous_client.get("/docs").is_success
        for path, operations in paths.items():
            url = path.format_map({"model_id": "nobody", "name": "nobody"})
            for method, operation in operations.items():
                response = anonymous_client.request(method, url, json={})
                if "security" not in operation:
                    assert operation["operationId"] in PUBLIC_OPERATIONS
                    assert response.is_success
                    continue
                assert_problem(response, 401)
                assert response.headers["www-authenticate"] == "Bearer"
                is_forbidden = predict_client.request(method, url, json={}).status_code == 403
                assert is_forbidden == (operation["operationId"] not in PREDICT_KEY_OPERATIONS)


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Bearer second-key", 200),
        ("bearer admin-key", 200),
        ("Bearer admin", 401),
        ("Bearer", 401),
        ("admin-key", 401),
        ("Basic admin-key", 401),
    ],
)
def test_authorization_header_requires_exact_bearer_key(keyed_server, header, status):
    response = keyed_server.client.get("/aliases", headers={"Authorization": header})
    assert response.status_code == status


def test_predict_key_cannot_read_training_rows(keyed_server, predict_client):
    records = make_patients(501)
    records[0] |= {"sex": "marker", "age": 123.456}
    records[1] |= {"sex": "MARKER"}
    table = "A title that holds a marker\n\n" + to_csv(records)
    card = assert_success(keyed_server.client.post("/models?target=outcome", content=table), 201)
    query = [{"age": 123}]

    def fetch_visible_text(client):
        responses = [
            client.get(f"/models/{card['id']}"),
            client.get("/models"),
            client.get("/metrics"),
        ]
        responses += [post_predict(client, card, query, name) for name in ("predict", "explain")]
        return " ".join(response.raise_for_status().text for response in responses).lower()

    admin_text, predict_text = map(fetch_visible_text, (keyed_server.client, predict_client))
    assert "1 line above the table" in admin_text
    assert "1 line above the table" not in predict_text
    for secret in ("marker", "123.456", '"sources":['):
        assert secret not in admin_text + predict_text
    assert "123.456" in post_predict(keyed_server.client, card, query, "explain", sources=True).text
    assert_problem(post_predict(predict_client, card, query, "explain", sources=True), 403)
    age, _, sex = assert_success(predict_client.get(f"/models/{card['id']}"))["features"]
    assert (age["high"], sex["categories"]) == (130, ["f", "m"])


def test_log_omits_cell_values_and_keys(keyed_server):
    client = keyed_server.client
    card = fit_records(client, make_patients(502))
    assert_problem(post_predict(client, card, [{"age": "marker"}]))
    assert_problem(client.post("/models?remove=marker", content=b"a,marker\n"))
    assert_problem(client.get("/models", headers={"Authorization": "Bearer marker"}), 401)
    assert_success(client.get("/health/live"))
    assert keyed_server.get_events("request")[-1]["status"] == 401
    assert "marker" not in keyed_server.log
    assert "admin-key" not in keyed_server.log


@pytest.mark.parametrize("host", ["localhost", "localhost:80", "127.0.0.2:8000", "[::1]:8000"])
def test_keyless_service_accepts_loopback_hosts(client, host):
    assert_success(client.get("/aliases", headers={"Host": host}))


@pytest.mark.parametrize("host", ["site.test", "localhost.site.test", "127.0.0.1.site.test:80"])
def test_keyless_service_rejects_other_hosts(client, pumps, host):
    assert_problem(client.get("/aliases", headers={"Host": host}), 403)
    path = f"/models/{pumps['id']}/predict"
    assert_problem(client.post(path, json={"records": []}, headers={"Host": host}), 403)


def test_keyless_service_rejects_cross_origin_writes(server):
    def send_delete(**headers):
        return server.client.delete("/aliases/nobody", headers=headers).status_code

    assert send_delete(Origin=server.url) == 404
    for origin in ("https://site.test", "http://127.0.0.1:1", "null"):
        assert send_delete(Origin=origin) == 403


def test_no_auth_accepts_any_host_unless_allowed_hosts_is_set():
    headers = {b"host": b"Gapfield:8000"}
    assert AccessControl(Settings(no_auth=True)).authenticate_request("GET", headers) is Role.ADMIN
    access_control = AccessControl(Settings(no_auth=True, allowed_hosts="gapfield"))
    assert access_control.authenticate_request("GET", headers) is Role.ADMIN
    with pytest.raises(ForbiddenError):
        access_control.authenticate_request("GET", {b"host": b"site.test"})
    assert access_control.authenticate_request("GET", {b"host": b"172.18.0.4:8000"}) is Role.ADMIN
    with pytest.raises(ForbiddenError):
        AccessControl(Settings()).authenticate_request("GET", {b"host": b"172.18.0.4:8000"})
