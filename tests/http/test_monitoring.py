import re
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
import pytest

from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_metric,
    make_patients,
    post_predict,
    to_csv,
)
from tests.redis_servers import wait_until
from tests.servers import Server


def test_input_metrics_are_labeled_by_alias_and_feature(client):
    card, alias_reference = fit_records(client, make_patients(601)), {"id": "feed"}
    assert_success(client.put("/aliases/feed", json={"model_id": card["id"]}))
    records = [{"age": 9000, "chol": None, "sex": "marker"}, {"age": 50, "chol": None, "sex": "f"}]
    initial_count = get_metric(client, "records_total")
    assert_success(post_predict(client, alias_reference, records))
    assert_success(client.post("/models/feed/predict", content=to_csv(records)))
    assert_success(post_predict(client, card, records))

    def get_feature_values(name):
        return [
            get_metric(client, name, alias="feed", feature=feature)
            for feature in ("age", "chol", "sex")
        ]

    assert get_feature_values("missing_values_total") == [0, 4, 0]
    assert get_feature_values("unseen_values_total") == [0, 0, 2]
    assert get_feature_values("out_of_range_values_total") == [2, 0, 0]
    assert get_metric(client, "alias_records_total", alias="feed") == 4
    assert get_metric(client, "records_total") == initial_count + 6
    assert not re.search(f"marker|{card['id']}", client.get("/metrics").text)
    client.delete("/aliases/feed").raise_for_status()
    wait_until(lambda: '"feed"' not in client.get("/metrics").text)


def test_drift_gauge_tracks_recent_records_of_current_model(client):
    card, alias_reference = (
        fit_records(client, make_patients(602, row_count=1000)),
        {"id": "drifting"},
    )
    assert_success(client.put("/aliases/drifting", json={"model_id": card["id"]}))
    records = [
        record | {"chol": record["chol"] / 38.67} for record in make_patients(603, row_count=300)
    ]

    def get_drift(feature):
        return get_metric(client, "feature_drift", alias="drifting", feature=feature)

    for start in range(0, 300, 3):
        assert_success(post_predict(client, alias_reference, records[start : start + 3]))
    assert get_drift("chol") > 0.9
    assert 0 < get_drift("age") < 0.15
    assert_success(
        client.post("/models/drifting/predict", content=to_csv(make_patients(604, row_count=5000)))
    )
    assert get_drift("chol") < 0.1

    assert_success(
        client.put(
            "/aliases/drifting", json={"model_id": fit_records(client, make_patients(605))["id"]}
        )
    )
    assert 'feature_drift{alias="drifting"' not in client.get("/metrics").text
    assert_success(post_predict(client, alias_reference, records[:1]))
    assert get_metric(client, "out_of_range_values_total", alias="drifting", feature="age") == 0
    assert get_metric(client, "alias_records_total", alias="drifting") == 5301
    client.delete("/aliases/drifting").raise_for_status()


@pytest.mark.slow
def test_large_scrape_runs_in_worker(server):
    client = server.client
    rows = [{f"x{n}": (n + row) % 7 / 2 for n in range(2000)} for row in range(6)]
    card = fit_records(
        client, [row | {"outcome": n % 2} for n, row in enumerate(rows)], method="fwpd"
    )
    assert_success(client.put("/aliases/wide", json={"model_id": card["id"]}))
    assert_success(post_predict(client, {"id": "wide"}, [{"x0": 1}]))
    with ThreadPoolExecutor() as executor:
        with server.pause_workers():
            scrape = executor.submit(get_metric, client, "missing_values_total", alias="wide")
            assert not wait([scrape], timeout=1).done
            assert_success(client.get("/health/live"))
        assert scrape.result() == len(card["features"]) - 1
    client.delete("/aliases/wide").raise_for_status()


@pytest.mark.slow
def test_request_metrics_are_summed_over_processes_without_files(tmp_path):
    (temporary_directory := tmp_path / "tmp").mkdir()
    with Server(tmp_path, prefix=("env", f"TMPDIR={temporary_directory}"), workers=2) as server:
        wait_until(lambda: len(server.get_events("ready")) == 2, 300)
        temporary_directory.rmdir()  # fails unless it is empty
        for _ in range(40):  # a new connection each time, to reach both processes
            assert_problem(httpx.get(f"{server.url}/aliases/nobody", trust_env=False), 404)
        client, operation = server.client, {"operation": "get_alias"}
        wait_until(lambda: get_metric(client, "requests_total", status="404", **operation) == 40)
        assert get_metric(client, "request_seconds_bucket", le="+Inf", **operation) == 40
        for process in psutil.Process(server.pid).children():
            if "spawn_main" in " ".join(process.cmdline()):
                process.kill()
        wait_until(lambda: len(server.get_events("ready")) == 4, 300)
        wait_until(server.is_ready)
        assert get_metric(client, "requests_total", status="404", **operation) == 40
        assert server.stop() == 0


def test_request_id_is_propagated_or_generated_and_logged(server):
    def fetch_request_id(request_id):
        return server.client.get("/aliases", headers={"X-Request-ID": request_id}).headers[
            "x-request-id"
        ]

    assert fetch_request_id("from-the-proxy") == "from-the-proxy"
    generated_id = fetch_request_id('"not an id"')
    assert re.fullmatch("[0-9a-f]{16}", generated_id)
    assert fetch_request_id("") != generated_id
    events_by_id = {event["request_id"]: event for event in server.get_events("request")}
    assert (events_by_id[generated_id]["path"], events_by_id[generated_id]["status"]) == (
        "/aliases",
        200,
    )


def test_api_docs_use_only_local_assets(client):
    page = client.get("/docs").raise_for_status().text
    urls = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert urls
    for url in urls:
        assert url.startswith("/static")
        assert client.get(url).is_success


def test_unknown_path_or_method_returns_problem(client):
    assert_problem(client.get("/nothing/here"), 404)
    response = client.get("/models/any/predict")
    assert_problem(response, 405)
    assert response.headers["allow"] == "POST"
