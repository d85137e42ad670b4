"""The parent of several server processes, through which they also share their metrics.

They use sockets instead of files, so a full or cleaned TMPDIR cannot affect the metrics.
"""

import socket
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from threading import Lock, Thread
from typing import NamedTuple

import uvicorn
from uvicorn.supervisors import Multiprocess


class Snapshot(NamedTuple):
    """The encoded metric values of one process."""

    data: bytes
    is_alive: bool


class Supervisor(Multiprocess):
    """`control_socket` is the peer of the one that each `SnapshotExchange` receives."""

    def __init__(
        self, config: uvicorn.Config, listener: socket.socket, control_socket: socket.socket
    ) -> None:
        super().__init__(config, [listener])
        self._snapshots: dict[Connection, Snapshot] = {}
        Thread(target=self._accept_channels, args=[control_socket], daemon=True).start()

    def terminate_all(self) -> None:
        """Also close the listener, or new connections would wait in its backlog until the exit."""
        for listener in self.sockets:
            listener.close()
        super().terminate_all()

    def _accept_channels(self, control_socket: socket.socket) -> None:
        while descriptors := socket.recv_fds(control_socket, 1, 1)[1]:
            channel = Connection(descriptors[0])
            Thread(target=self._serve_channel, args=[channel], daemon=True).start()

    def _serve_channel(self, channel: Connection) -> None:
        with channel, suppress(EOFError, OSError):
            while True:
                data, is_scrape = channel.recv()
                self._snapshots[channel] = Snapshot(data, is_alive=True)
                if is_scrape:
                    channel.send([*self._snapshots.values()])
        if snapshot := self._snapshots.get(channel):
            self._snapshots[channel] = snapshot._replace(is_alive=False)


class SnapshotExchange:
    """A server process's channel to its supervisor."""

    def __init__(self, control_socket: socket.socket) -> None:
        self._lock = Lock()
        self._channel, peer = Pipe()
        with control_socket, peer, suppress(OSError):
            socket.send_fds(control_socket, [b"."], [peer.fileno()])

    def publish_snapshot(self, data: bytes, is_scrape: bool) -> list[Snapshot]:
        """For a scrape, return the latest snapshot of every process. This call blocks."""
        with self._lock, suppress(EOFError, OSError):  # without a supervisor, the process exits
            self._channel.send((data, is_scrape))
            if is_scrape:
                return list(self._channel.recv())
        return [Snapshot(data, is_alive=True)]
