"""Corrupt, truncated and newer model files, both imported and stored."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from gapfield.app.store import open_store
from gapfield.core.methods import METHODS
from gapfield.core.model.model_file import FORMAT_VERSION, MAGIC, ModelFile
from tests.api_helpers import (
    fit_records,
    list_statuses,
    make_patients,
    post_import,
    post_queries,
    query_memberships,
)
from tests.servers import Server

pytestmark = pytest.mark.slow

CORRUPTIONS = {
    "corrupt": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "truncated": lambda data: data[: len(data) // 2],
    "newer format": lambda data: MAGIC + bytes([FORMAT_VERSION + 1]) + data[len(MAGIC) + 1 :],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store")) as server:
        yield server


def export_and_delete_model(server, method):
    """Fit and delete a model; return its id and its export."""
    model_id = fit_records(server.client, make_patients(0), method=method)["id"]
    export = server.client.get(f"/models/{model_id}/export").raise_for_status().content
    server.client.delete(f"/models/{model_id}").raise_for_status()
    return model_id, export


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_import_returns_422(server, corruption):
    _, export = export_and_delete_model(server, "fwpd")

    response = post_import(server.client, CORRUPTIONS[corruption](export))

    assert response.status_code == 422
    assert corruption in response.json()["detail"]
    assert list_statuses(server.client) == {}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_stored_model_returns_409_and_can_be_replaced(server, corruption):
    model_id, export = export_and_delete_model(server, "fwpd")
    file = ModelFile.from_bytes(export)
    corrupt_data = CORRUPTIONS[corruption](replace(file, dataset=None).to_bytes())
    card = file.metadata["card"]
    with closing(open_store(server.store)) as store:
        store.models.add_model(model_id, card, corrupt_data, card["dataset_version"], file.dataset)

    response = post_queries(server.client, model_id)

    assert response.status_code == 409
    assert corruption in response.json()["detail"]
    assert model_id in response.json()["detail"]
    server.client.delete(f"/models/{model_id}").raise_for_status()
    post_import(server.client, export).raise_for_status()
    assert query_memberships(server.client, model_id)
    server.client.delete(f"/models/{model_id}").raise_for_status()


@pytest.mark.parametrize("method", METHODS)
def test_inconsistent_arrays_never_reach_kernels(server, method):
    file = ModelFile.from_bytes(export_and_delete_model(server, method)[1])

    for name, array in file.arrays.items():
        other_arrays = {key: value for key, value in file.arrays.items() if key != name}
        replacements = [{name: array[None]}, {name: np.zeros_like(array, np.float16)}, {}]
        for replacement in replacements:
            response = post_import(
                server.client, replace(file, arrays=other_arrays | replacement).to_bytes()
            )
            assert response.status_code == 422, name

    assert list_statuses(server.client) == {}
    assert server.get_events("worker_ended") == []
