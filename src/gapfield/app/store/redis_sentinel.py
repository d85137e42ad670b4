"""Discovery of the primary through Sentinel, which tolerates an outage of every Sentinel."""

import mmap
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from redis.exceptions import RedisError
from redis.sentinel import MasterNotFoundError, Sentinel

Address = tuple[str, int]


class SentinelUnreachableError(MasterNotFoundError):
    """No Sentinel answered. The message is that of the connection errors."""


class SharedAddress:
    """An address in shared memory, so that workers that are forked later can read it."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, mmap.PAGESIZE)

    def read(self) -> Address | None:
        host, _, port = self._memory[:].rstrip(b"\0").decode().rpartition(":")
        return (host, int(port)) if host else None

    def write(self, address: Address) -> None:
        self._memory[:] = "{}:{}".format(*address).encode().ljust(mmap.PAGESIZE, b"\0")


@cache
def get_last_primary(store_name: str) -> SharedAddress:
    return SharedAddress()


class FallbackSentinel(Sentinel):
    """Returns the last known primary while no Sentinel answers. A demoted one rejects all calls."""

    def __init__(
        self, addresses: list[Address], options: dict[str, Any], last_primary: SharedAddress
    ) -> None:
        super().__init__(addresses, sentinel_kwargs=options)
        self.is_unreachable = False
        self._last_primary = last_primary
        self._probe_lock = threading.Lock()

    def discover_master(self, service_name: str) -> Address:
        address = self._last_primary.read()
        if address and self.is_unreachable:
            # In the background, so that hung Sentinels do not delay every new connection.
            if self._probe_lock.acquire(blocking=False):
                threading.Thread(target=self._probe, args=[service_name], daemon=True).start()
            return address
        try:
            return self._query_sentinels(service_name)
        except SentinelUnreachableError:
            if address:
                return address
            raise

    def discover_shard(self, service_name: str) -> list[Address]:
        """Return the primary's address, then those of its replicas if a Sentinel answers."""
        primary = self.discover_master(service_name)
        replicas = [] if self.is_unreachable else self.sentinels[0].sentinel_slaves(service_name)
        return [primary, *((replica["ip"], replica["port"]) for replica in replicas)]

    def _probe(self, service_name: str) -> None:
        try:
            with suppress(RedisError):
                self._query_sentinels(service_name)
        finally:
            self._probe_lock.release()

    def _query_sentinels(self, service_name: str) -> Address:
        sentinels: list[Any] = self.sentinels
        errors = []
        for sentinel in sentinels:
            try:
                state = sentinel.sentinel_masters().get(service_name)
            except RedisError as error:
                errors.append(str(error))
                continue
            self.is_unreachable = False
            if state and state["is_master"] and not (state["is_sdown"] or state["is_odown"]):
                self.sentinels = sorted(sentinels, key=lambda other: other is not sentinel)
                self._last_primary.write(address := (state["ip"], state["port"]))
                return address
        if len(errors) < len(sentinels):
            raise MasterNotFoundError
        self.is_unreachable = True
        raise SentinelUnreachableError(" ".join(errors))
