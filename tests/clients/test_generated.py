"""Clients generated from the main document and from per-model documents, against a real server."""

import importlib
import json
import re
import sys
from io import BytesIO

import pytest
from jsonschema_rs import Draft202012Validator

from tests.api_helpers import (
    assert_success,
    fit_records,
    make_patients,
    request_predictions,
    to_csv,
)
from tests.clients.runners import TSC, run_script, run_typescript, run_unchecked

pytestmark = pytest.mark.slow

QUERIES = [{"age": 70, "chol": None, "sex": "m"}, {"age": None, "chol": 180.5, "sex": None}]
UNUSUAL_NAMES = [
    "blood pressure",
    "class",
    "2nd",
    "größe",
    "年齢",
    'a"""b\\',
    "*/ ${x}",
    "Age",
    "d",
]
COLLIDING_NAMES = ["cost ($)", "cost (€)", "two\nlines", "%", "#"]


@pytest.fixture(scope="module")
def admin_client(keyed_server):
    return keyed_server.client


@pytest.fixture
def generate_python_client(keyed_server, admin_client, tmp_path, monkeypatch):
    """Generate a package from a document; return an importer of its modules, and a client."""

    def import_generated(module):
        return importlib.import_module(f"generated.{module}")

    def generate_client(path):
        (tmp_path / "api.json").write_text(admin_client.get(path).raise_for_status().text)
        command = "openapi-python-client generate --path api.json --meta none"
        report = run_script(f"{command} --output-path generated 2>&1", tmp_path)
        # It skips the table media types, and sends files as application/octet-stream.
        assert report.count("WARNING") == report.count("Unsupported content type"), report
        monkeypatch.syspath_prepend(tmp_path)
        return import_generated, import_generated("client").AuthenticatedClient(
            keyed_server.url, "admin-key"
        )

    yield generate_client
    for name in [name for name in sys.modules if name.partition(".")[0] == "generated"]:
        del sys.modules[name]


@pytest.fixture
def generate_typescript_client(keyed_server, admin_client, project):
    """Generate types from a document; return the start of a program that has a `client`."""

    def generate_client(path):
        (project / "api.json").write_text(admin_client.get(path).raise_for_status().text)
        run_script("node_modules/.bin/openapi-typescript api.json -o api.d.ts", project)
        return f"""
            import createClient from "openapi-fetch";
            import type {{ components, paths }} from "./api.js";
            const headers = {{ Authorization: "Bearer admin-key" }};
            const client = createClient<paths>({{ baseUrl: "{keyed_server.url}", headers }});
        """

    return generate_client


def test_python_client_fits_predicts_and_parses_problem(generate_python_client, admin_client):
    import_generated, client = generate_python_client("/openapi.json")
    models, fit_model = import_generated("models"), import_generated("api.models.fit_model").sync
    rows = make_patients(811, missing_rate=0.1)
    body = models.FitBody(records=[*map(models.Record.from_dict, rows)], target="outcome")
    card = fit_model(client=client, body=body)
    assert (card.status, card.classes) == (models.ModelCardStatus.READY, ["ill", "well"])

    def make_file():
        return import_generated("types").File(BytesIO(to_csv(rows).encode()), "patients.csv")

    assert fit_model(client=client, body=make_file(), target="outcome").id == card.id
    assert (
        fit_model(client=client, body=models.FitForm(file=make_file(), target="outcome")).id
        == card.id
    )

    def predict_records(records):
        body = models.PredictBody(records=[*map(models.Record.from_dict, records)])
        return import_generated("api.predictions.predict").sync(card.id, client=client, body=body)

    assert predict_records(QUERIES).to_dict() == request_predictions(
        admin_client, card.to_dict(), QUERIES
    )
    problem = predict_records([{"age": 1}, {"age": "old"}])
    assert isinstance(problem, models.Problem)
    assert (problem.status, problem.errors[0].row, problem.errors[0].field) == (422, 1, "age")


def test_typescript_client_fits_predicts_and_parses_problem(
    generate_typescript_client, admin_client, project
):
    rows = make_patients(812, missing_rate=0.1)
    source = f"""{generate_typescript_client("/openapi.json")}
        const body = {{ records: {json.dumps(rows)}, target: "outcome" }};
        const card = await client.POST("/models", {{ body }});
        const params = {{ path: {{ model_id: card.data!.id }} }};
        const path = "/models/{{model_id}}/predict";
        const records = {json.dumps(QUERIES)};
        const good = await client.POST(path, {{ params, body: {{ records }} }});
        const bad = await client.POST(path, {{ params, body: {{ records: [{{ age: "old" }}] }} }});
        const field: string | undefined = bad.error?.errors?.[0].field;
        console.log(JSON.stringify([good.data, bad.error?.status, field]));
    """
    output = json.loads(run_typescript(source, project))
    assert output == [
        request_predictions(admin_client, fit_records(admin_client, rows), QUERIES),
        422,
        "age",
    ]


def fit_with_feature_names(admin_client, names, classes):
    """Return the card of a model with the extra features `names`, and a query record."""
    rows = [
        row | dict.fromkeys(names, row["chol"]) | {"outcome": classes[index % len(classes)]}
        for index, row in enumerate(make_patients(813))
    ]
    query = {"age": None, "sex": "f"} | {name: 200.5 + n for n, name in enumerate(names)}
    return fit_records(admin_client, rows, method="fwpd"), query


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (UNUSUAL_NAMES, ["a", "b", "c", "d"]),
        (COLLIDING_NAMES, ["<=50K", ">50K", "A+", "A-"]),
        ([], [-1, 0, 1]),
        ([], [False, True]),
        ([], [0.5, 2, "x"]),
    ],
    ids=["unusual", "colliding", "integers", "booleans", "mixed"],
)
def test_model_specific_python_client(generate_python_client, admin_client, names, classes):
    card, query = fit_with_feature_names(admin_client, names, classes)
    import_generated, client = generate_python_client(f"/models/{card['id']}/openapi.json")
    models = import_generated("models")
    body = models.PredictBody(records=[models.Record.from_dict(query)], coverage=0.999)
    assert (body.records[0].age, body.records[0].to_dict()) == (None, query)
    result = import_generated("api.predictions.predict").sync(client=client, body=body)
    assert result.to_dict() == request_predictions(admin_client, card, [query], coverage=0.999)


def test_model_specific_typescript_client_rejects_misspellings(
    generate_typescript_client, admin_client, project
):
    card, query = fit_with_feature_names(admin_client, UNUSUAL_NAMES, ["ill", "well"])
    assert_success(admin_client.put("/aliases/typed", json={"model_id": card["id"]}))
    source = f"""{generate_typescript_client("/models/typed/openapi.json")}
        const records: components["schemas"]["Record"][] = [{json.dumps(query)}];
        const {{ data }} = await client.POST("/models/typed/predict", {{ body: {{ records }} }});
        const {{ label, memberships }} = data!.predictions[0];
        const known: "ill" | "well" = label;
        console.log(JSON.stringify([known, memberships.ill]));
    """
    (expected,) = request_predictions(admin_client, card, [query])["predictions"]
    output = json.loads(run_typescript(source, project))
    assert output == [expected["label"], expected["memberships"]["ill"]]

    type_errors = {
        "field": ('"age": null', '"aeg": null', "aeg"),
        "type": ('"age": null', '"age": "old"', "'string' is not assignable to type 'number'"),
        "label": ("[known,", '[label === "sick",', "sick.*no overlap"),
    }
    for name, (original, replacement, _) in type_errors.items():
        (project / f"{name}.mts").write_text(source.replace(original, replacement))
    report = run_unchecked(
        f"{TSC} --noEmit {' '.join(f'{n}.mts' for n in type_errors)}", project
    ).stdout
    for name, (_, _, error_pattern) in type_errors.items():
        assert re.search(rf"{name}\.mts.*error.*(\n .*)*{error_pattern}", report), report


def test_model_document_validates_bodies_and_omits_cell_values(keyed_server, admin_client):
    rows = [
        row | {"visit": f"v{n}", "ward": n % 3, "smokes": n % 5 == 0, "seen": f"2026-01-1{n % 9}"}
        for n, row in enumerate(make_patients(814))
    ]
    rows[0]["sex"] = "marker"
    card = fit_records(admin_client, rows, categorical=["ward"], numeric=["seen"], ignore=["visit"])
    with keyed_server.create_client("predict-key") as predict_client:
        document = assert_success(predict_client.get(f"/models/{card['id']}/openapi.json"))
    assert "marker" not in str(document)

    def is_valid(schema_name, instance):
        schema = {
            "$ref": f"#/components/schemas/{schema_name}",
            "components": document["components"],
        }
        return Draft202012Validator(schema).is_valid(instance)

    records = [{name: row[name] for name in row.keys() - {"outcome"}} for row in rows]
    records.append(dict.fromkeys(records[0]))
    options = {"keep": ["visit"], "coverage": 0.9}
    assert is_valid("PredictBody", {"records": records, **options})
    assert is_valid("Predictions", request_predictions(admin_client, card, records, **options))
    assert not is_valid("PredictBody", {"records": [{"aeg": 1}]})
    assert not is_valid("PredictBody", {"records": [], "coverage": 2})
