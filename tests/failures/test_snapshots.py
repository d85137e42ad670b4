import pytest

from tests.api_helpers import FAST_FIT, assert_success, get_card, query_memberships
from tests.failures.snapshots import CURRENT_SNAPSHOT, QUERIES, SNAPSHOTS, restore_snapshot
from tests.servers import Server
from tests.store.backends import BACKEND_TYPES

pytestmark = pytest.mark.slow

# Kernels sum in float32, in an order that depends on the CPU.
TOLERANCE = 1e-4


@pytest.mark.parametrize("backend_name", ["sqlite", "redis"])
@pytest.mark.parametrize(
    "directory", sorted({CURRENT_SNAPSHOT, *SNAPSHOTS.glob("*")}), ids=lambda path: path.name
)
def test_snapshot_opens_with_recorded_memberships(tmp_path, directory, backend_name):
    assert directory.exists(), "Record the current format: python -m tests.failures.snapshots"
    with BACKEND_TYPES[backend_name](tmp_path) as backend:
        recorded_memberships = restore_snapshot(directory, backend)
        with Server(backend.url) as server:
            for alias, recorded in recorded_memberships.items():
                expected = [pytest.approx(row, abs=TOLERANCE) for row in recorded]
                assert query_memberships(server.client, alias, QUERIES) == expected, alias

            version = get_card(server.client, "efc")["dataset_version"]
            response = server.client.post("/models", json={"dataset_version": version, **FAST_FIT})
            assert assert_success(response, 200, 201)["dataset_version"] == version
