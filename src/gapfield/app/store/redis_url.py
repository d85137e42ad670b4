"""Parsing and validation of Redis URLs. No error message includes a part of the URL."""

import inspect
import os
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from redis import Redis
from redis.connection import parse_url

from gapfield.app.errors import UnusableStoreError

DEFAULT_PORTS = {"": 6379, "cluster": 6379, "sentinel": 26379}
URL_FORMATS = {
    "": "redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE]",
    "cluster": "redis+cluster://[USER:PASSWORD@]HOST:PORT[,HOST:PORT...]",
    "sentinel": "redis+sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT...]/SERVICE[/DATABASE]",
}
MAX_OPTION_VALUE = 1_000_000
POSITIVE_OPTIONS = ("socket_timeout", "socket_connect_timeout", "max_connections")
SUPPORTED_OPTIONS = (
    *("db", "username", "password", "client_name", "protocol", *POSITIVE_OPTIONS),
    *("socket_keepalive", "health_check_interval", "retry_on_timeout"),
    *("ssl", "ssl_ca_certs", "ssl_ca_path", "ssl_ca_data", "ssl_cert_reqs", "ssl_check_hostname"),
    *("ssl_certfile", "ssl_keyfile", "ssl_password", "ssl_ciphers", "ssl_min_version"),
)
"""redis-py's other options take Python objects, or change the format of its replies."""


@dataclass(frozen=True, repr=False)
class RedisUrl:
    name: str
    """The URL without credentials and options."""
    topology: str
    """`cluster`, `sentinel`, or empty for a single address."""
    addresses: list[tuple[str, int]]
    options: dict[str, Any]
    """Keyword arguments for redis-py's clients."""
    service_name: str
    """The name under which Sentinel monitors the primary."""
    sentinel_credentials: dict[str, str | None]


def parse_redis_url(url: str) -> RedisUrl:
    scheme, _, topology = url.partition("://")[0].partition("+")
    format_error = UnusableStoreError(
        f"The store URL does not have the format {URL_FORMATS[topology]}. "
        "Percent-encode any / ? # [ or ] in the password."
    )
    try:
        parts = urlsplit(url)
        credentials, _, hosts = parts.netloc.rpartition("@")
        nodes = [urlsplit(f"//{host}") for host in hosts.split(",")]
        addresses = [(node.hostname or "", node.port or DEFAULT_PORTS[topology]) for node in nodes]
        service_pattern = "/([^/@]+)" if topology == "sentinel" else "()"
        if not (match := re.fullmatch(rf"{service_pattern}(/\d*)?", parts.path)):
            raise format_error
        options = parse_url(f"redis://{credentials}@{match[2] or ''}?{parts.query}")  # type: ignore[no-untyped-call]
    except ValueError:
        raise format_error from None
    # With an unencoded ? or # in the password, part of the password would be parsed as the host.
    if "@" in parts.query + parts.fragment or not all(host for host, _ in addresses):
        raise format_error
    if len(addresses) > 1 and not topology:
        raise format_error

    sentinel_keys = ("username", "password") if topology == "sentinel" else ()
    sentinel_credentials = {key: options.pop(f"sentinel_{key}", None) for key in sentinel_keys}
    _validate_options(options)
    if not options.get("db"):
        options.pop("db", None)
    elif topology == "cluster":
        raise UnusableStoreError("Redis Cluster has no numbered databases: end the URL at PORT.")
    options["ssl"] = scheme == "rediss"
    _validate_tls_options(options, parts.query)
    name = f"{parts.scheme}://{hosts}{parts.path}"
    return RedisUrl(name, topology, addresses, options, unquote(match[1]), sentinel_credentials)


def _validate_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in SUPPORTED_OPTIONS:
            # An unknown name may be a part of a password.
            is_known = name in inspect.signature(Redis).parameters
            option = f"the unsupported option {name}" if is_known else "an unknown option"
            raise UnusableStoreError(
                f"The store URL has {option}: expected one of {', '.join(SUPPORTED_OPTIONS)}."
            )
        if name in POSITIVE_OPTIONS and not 0 < value < MAX_OPTION_VALUE:
            raise _build_option_error(name, f"a number above 0 and below {MAX_OPTION_VALUE}")
    if str(options.get("protocol", 2)) not in ("2", "3"):
        raise _build_option_error("protocol", "2 or 3")


def _validate_tls_options(options: dict[str, Any], query: str) -> None:
    # redis-py drops options with empty values, such as those from unset variables.
    parameters = parse_qs(query.lower(), keep_blank_values=True)
    if parameters.get("ssl") == ["false"]:
        del parameters["ssl"]
    if not options["ssl"] and any(name.startswith(("ssl", "tls")) for name in parameters):
        raise UnusableStoreError(
            "The store URL has a TLS option, but its scheme does not use TLS. "
            "Start it with 'rediss' instead of 'redis'."
        )
    for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        if name in options and not Path(options[name]).is_file():
            raise UnusableStoreError(f"The store URL's option {name} is not an existing file.")
    _require_valid_tls_values(options)


def _require_valid_tls_values(options: dict[str, Any]) -> None:
    """redis-py loads these on each connection, and reports a failure as a connection error."""

    def load_client_certificate(_: str) -> None:
        # Without a password, OpenSSL would prompt for one.
        password = options.get("ssl_password", "")
        context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"), password)

    def set_min_version(version: str) -> None:
        context.minimum_version = options["ssl_min_version"] = ssl.TLSVersion(int(version))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    loaders: dict[str, tuple[Callable[[str], object], str]] = {
        "ssl_ca_certs": (context.load_verify_locations, "a readable file of PEM certificates"),
        "ssl_ca_path": (os.listdir, "a readable directory"),
        "ssl_ca_data": (lambda text: context.load_verify_locations(cadata=text), "PEM text"),
        "ssl_certfile": (
            load_client_certificate,
            "a readable PEM certificate that matches ssl_keyfile and ssl_password",
        ),
        "ssl_cert_reqs": (("none", "optional", "required").index, "none, optional or required"),
        "ssl_ciphers": (context.set_ciphers, "an OpenSSL cipher list"),
        "ssl_min_version": (set_min_version, "771 (TLS 1.2) or 772 (TLS 1.3)"),
    }
    for name, (load_value, expected) in loaders.items():
        try:
            if name in options:
                load_value(options[name])
        except (OSError, ValueError, TypeError):
            raise _build_option_error(name, expected) from None
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise _build_option_error("ssl_keyfile", "ssl_certfile to be set too")


def _build_option_error(name: str, expected: str) -> UnusableStoreError:
    return UnusableStoreError(f"The store URL's option {name} is invalid: expected {expected}.")
