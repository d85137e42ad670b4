"""Builds and reads HTTP messages on a socket, for input that an HTTP client would not send."""

import socket
from http.client import parse_headers
from typing import NamedTuple

from tests.redis_servers import HOST

HOST_LINE = "Host: localhost"
SMALL_BODY = b'{"records": [{"vibration": 7.7}]}'


class RawResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def open_connection(server, data=b""):
    connection = socket.create_connection((HOST, server.port), timeout=60)
    connection.sendall(data)
    return connection


def build_post(path, body=SMALL_BODY, lines=(HOST_LINE,), version="1.1"):
    head = [f"POST {path} HTTP/{version}", *lines, f"Content-Length: {len(body)}", "", ""]
    return "\r\n".join(head).encode("latin-1") + body


def read_response(stream):
    """Return the next response, or `None` if the server has closed the connection."""
    if not (status_line := stream.readline()):
        return None
    headers = {name: value for name, value in parse_headers(stream).items() if name != "date"}
    body = stream.read(int(headers["content-length"]))
    return RawResponse(int(status_line.split()[1]), headers, body)


def exchange_messages(server, data, max_count):
    """Send `data`, and return the responses until there are `max_count` or the server closes."""
    with open_connection(server, data) as connection, connection.makefile("rb") as stream:
        return [*filter(None, (read_response(stream) for _ in range(max_count)))]
