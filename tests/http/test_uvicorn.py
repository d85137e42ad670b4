"""What `Connection` and `serve` assume about private parts of uvicorn.

If one of these fails with a new uvicorn, update connection.py before raising the upper bound.
"""

import asyncio
import inspect
from unittest.mock import AsyncMock, Mock

import pytest
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState
from uvicorn.supervisors import Multiprocess

from gapfield.app.http.connection import Connection

OVERRIDDEN_METHODS = (
    "connection_made",
    "connection_lost",
    "data_received",
    "on_headers_complete",
    "on_body",
    "on_message_complete",
    "on_response_complete",
    "resume_writing",
    "shutdown",
    "_start_asgi_task",
    "_should_upgrade",
)
REQUEST = b"GET /path HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def protocol():
    """uvicorn's own protocol, on a mock transport and a mock event loop."""
    loop = Mock(asyncio.AbstractEventLoop)
    loop.create_task.side_effect = lambda coroutine, **_: coroutine.close() or Mock()
    config = uvicorn.Config(AsyncMock, factory=True, interface="asgi3", log_config=None)
    protocol = HttpToolsProtocol(config, ServerState(), {"key": "value"}, loop)
    transport = Mock(asyncio.Transport)
    transport.get_extra_info.return_value = None
    transport.is_closing.return_value = False
    protocol.connection_made(transport)
    return protocol


def get_parameter_names(function):
    return [*inspect.signature(function).parameters]


def test_overrides_match_base_methods():
    shared_names = vars(Connection).keys() & vars(HttpToolsProtocol).keys()
    assert {name for name in shared_names if not name.startswith("__")} == set(OVERRIDDEN_METHODS)
    for name in OVERRIDDEN_METHODS:
        expected = get_parameter_names(getattr(Connection, name))
        assert get_parameter_names(getattr(HttpToolsProtocol, name)) == expected


def test_supervisor_takes_config_and_sockets():
    assert get_parameter_names(Multiprocess) == ["config", "sockets"]


def test_connection_and_request_state(protocol):
    assert (protocol.connections, protocol.cycle) == ({protocol}, None)
    assert protocol.server_state.default_headers == []
    protocol.app_state = protocol.app_state | {"added": True}
    protocol.data_received(REQUEST)
    assert (protocol.url, protocol.headers) == (b"/path", [(b"host", b"localhost")])
    assert protocol.scope["state"] == {"key": "value", "added": True}
    assert not protocol.cycle.response_complete
    assert not any((protocol.pipeline, protocol.flow.read_paused, protocol.flow.write_paused))


def test_pipelined_request_starts_after_response(protocol):
    protocol.data_received(REQUEST * 2)
    assert (len(protocol.pipeline), protocol.flow.read_paused) == (1, True)
    assert protocol.pipeline[0] == (protocol.cycle, protocol.app)
    assert (protocol.cycle.more_body, protocol.cycle.response_started) == (False, False)
    protocol._start_asgi_task(*protocol.pipeline.pop())
    assert protocol.loop.create_task.call_count == 2


def test_should_upgrade_withholds_request(protocol):
    protocol._should_upgrade = Mock(return_value=True)
    protocol.handle_websocket_upgrade = Mock()
    protocol.data_received(REQUEST[:-2] + b"Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n")
    assert protocol.cycle is None


@pytest.mark.parametrize("head", [b"HTTP/1.1\r\nHost: localhost", b"HTTP/1.0"])
def test_on_headers_complete_accepts_what_connection_accepts(protocol, head):
    """The fast path skips this callback or calls it from a timer, so it must not reject more."""
    protocol.data_received(b"POST /path %s\r\nContent-Length: 2\r\n\r\n{}" % head)
    protocol.transport.close.assert_not_called()
    assert protocol.cycle.body == b"{}"
