from contextlib import closing

import pytest

from gapfield.app.store import open_store
from tests.redis_servers import RedisServer
from tests.store.backends import CLUSTER_PARAM, VALKEY_PARAM, SqliteFile


@pytest.fixture(
    scope="session",
    params=[SqliteFile, RedisServer, CLUSTER_PARAM, VALKEY_PARAM],
)
def running_backend(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("store")) as backend:
        yield backend


@pytest.fixture
def backend(running_backend):
    running_backend.flush()
    return running_backend


@pytest.fixture
def store(backend):
    with closing(open_store(backend.url)) as store:
        store.check_configuration()
        yield store


@pytest.fixture
def other_store(backend):
    """A second replica's connection to the same store."""
    with closing(open_store(backend.url)) as store:
        yield store
