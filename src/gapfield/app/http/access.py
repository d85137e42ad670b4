"""Authentication by API key, and the Host and Origin checks of a service without keys."""

from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from hashlib import sha256
from ipaddress import ip_address

from gapfield.app.errors import ForbiddenError
from gapfield.app.http.responses import UnauthorizedError
from gapfield.app.settings import Settings, is_loopback

Headers = Mapping[bytes, bytes]


class Role(IntEnum):
    ANONYMOUS = 0
    PREDICT = 1
    ADMIN = 2


def check_role(role: Role, required_role: Role) -> None:
    if role >= required_role:
        return
    if role is Role.ANONYMOUS:
        raise UnauthorizedError(
            "The API key is missing or invalid. Send a valid key as 'Authorization: Bearer KEY'."
        )
    raise ForbiddenError("This operation requires an admin key, got a predict key.")


class AccessControl:
    def __init__(self, settings: Settings) -> None:
        # Keys are looked up by digest to prevent timing attacks.
        self._roles = {_hash_key(key.encode()): Role.PREDICT for key in settings.predict_keys}
        self._roles |= {_hash_key(key.encode()): Role.ADMIN for key in settings.admin_keys}
        self._allowed_hosts = frozenset(name.lower() for name in settings.allowed_hosts)
        self._no_auth = settings.no_auth

    def authenticate_request(self, method: str, headers: Headers) -> Role:
        if self._roles:
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer":
                return Role.ANONYMOUS
            return self._roles.get(_hash_key(key.strip()), Role.ANONYMOUS)
        # Without keys, these checks are the only protection against DNS rebinding and CSRF.
        host = headers.get(b"host", b"localhost")
        if not _is_allowed_host(host, self._allowed_hosts, self._no_auth):
            raise ForbiddenError(
                "A service without keys accepts only loopback host names in the Host header. "
                "Set GAPFIELD_ADMIN_KEYS, or list the name in GAPFIELD_ALLOWED_HOSTS."
            )
        if b"origin" in headers and method not in ("GET", "HEAD") and not _is_same_origin(headers):
            raise ForbiddenError(
                f"A service without keys rejects cross-origin {method} requests. "
                "Set GAPFIELD_ADMIN_KEYS."
            )
        return Role.ADMIN


def _hash_key(key: bytes) -> bytes:
    return sha256(key).digest()


@lru_cache(64)
def _is_allowed_host(header: bytes, allowed_hosts: frozenset[str], no_auth: bool) -> bool:
    host = header.decode("latin-1").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if name in allowed_hosts or is_loopback(name):
        return True
    # DNS rebinding requires a host name. Prometheus and health checks often send an IP address.
    return no_auth and (not allowed_hosts or _is_ip_address(name))


def _is_ip_address(name: str) -> bool:
    try:
        return bool(ip_address(name))
    except ValueError:
        return False


def _is_same_origin(headers: Headers) -> bool:
    # Sec-Fetch-Site stays correct behind a proxy that rewrites the Host header.
    if site := headers.get(b"sec-fetch-site"):
        return site == b"same-origin"
    return headers[b"origin"].partition(b"://")[2].lower() == headers.get(b"host", b"-").lower()
