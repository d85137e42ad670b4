"""Servers shared by the tests of one process. A test that mutates state uses unique tables."""

import pytest

from tests.pumps import PUMPS
from tests.redis_servers import RedisServer
from tests.servers import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server on SQLite, with the default settings and no API keys."""
    with Server(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture(scope="session")
def keyed_server(tmp_path_factory):
    """A server on Redis with the keys `admin-key`, which its client sends, and `predict-key`."""
    keys = {"admin_keys": "admin-key,second-key", "predict_keys": "predict-key"}
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as redis,
        Server(redis.url, **keys) as server,
    ):
        yield server


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture(scope="session", params=["server", "keyed_server"], ids=["sqlite", "redis"])
def each_client(request):
    return request.getfixturevalue(request.param).client


@pytest.fixture(scope="session")
def pumps(client):
    """The card of the example table's model on `server`. No test deletes it."""
    response = client.post("/models?target=condition", content=PUMPS.read_bytes())
    return response.raise_for_status().json()
