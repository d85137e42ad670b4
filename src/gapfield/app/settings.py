"""Settings, read from the environment variables `GAPFIELD_<NAME>`. Empty values count as unset."""

import os
from contextlib import suppress
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_data_path
from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.table.limits import Limits
from gapfield.core.threads import count_available_cores, list_cgroup_directories

PositiveByteSize = Annotated[ByteSize, Field(gt=0)]
StringList = Annotated[
    tuple[str, ...], NoDecode, BeforeValidator(lambda text: _split_list(text) if text else ())
]
DEFAULT_LIMITS = Limits()
DEFAULT_PORT = 8000
GIB = 1 << 30
MAX_SPARE_PROCESSES = 4


def _split_list(value: str | tuple[str, ...]) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    items = tuple(filter(None, map(str.strip, parts)))
    if not items:
        raise ValueError("expected at least one item, got only separators")
    return items


def _get_default_store_url() -> str:
    return f"sqlite:///{user_data_path('gapfield') / 'models.db'}"


def _ignore_service_link(port: object) -> object:
    """Kubernetes sets GAPFIELD_PORT=tcp://ADDRESS:PORT in the namespace of a Service "gapfield"."""
    return DEFAULT_PORT if str(port).startswith(("tcp://", "udp://", "sctp://")) else port


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the smaller of the physical memory and the cgroup memory limit, in bytes."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for directory in list_cgroup_directories("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):  # v2, then v1
            with suppress(OSError, ValueError):  # an unlimited cgroup contains "max"
                sizes.append(int((directory / name).read_text()))
    return min(sizes)


def _make_memory_field(fraction: float, max_bytes: int) -> Any:
    """Return a field that defaults to `fraction` of the memory per process, up to `max_bytes`."""

    def compute_default(settings: dict[str, Any]) -> ByteSize:
        size = fraction * get_available_memory() / settings.get("workers", 1)
        return ByteSize(min(max_bytes, size))

    return Field(default_factory=compute_default)


def _compute_default_spare_processes(settings: dict[str, Any]) -> int:
    process_count = min(count_available_cores(), get_available_memory() // GIB)
    return int(max(1, min(process_count // settings.get("workers", 1), MAX_SPARE_PROCESSES)))


class LimitSettings(BaseSettings):
    """Table size limits, shared by the file commands and the service."""

    model_config = SettingsConfigDict(env_prefix="GAPFIELD_", env_ignore_empty=True, frozen=True)

    max_fit_bytes: PositiveByteSize = ByteSize(DEFAULT_LIMITS.max_fit_bytes)
    max_predict_bytes: PositiveByteSize = ByteSize(DEFAULT_LIMITS.max_predict_bytes)
    max_rows: PositiveInt = DEFAULT_LIMITS.max_rows
    max_columns: PositiveInt = DEFAULT_LIMITS.max_columns
    max_cells: PositiveInt = DEFAULT_LIMITS.max_cells
    max_classes: PositiveInt = DEFAULT_LIMITS.max_classes
    max_records: PositiveInt = DEFAULT_LIMITS.max_records
    max_memberships: PositiveInt = DEFAULT_LIMITS.max_memberships
    max_explain_records: PositiveInt = DEFAULT_LIMITS.max_explain_records

    @classmethod
    def from_environment(cls, **flags: Any) -> Self:
        """Read the environment. A flag that is not `None` overrides its variable."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            details = error.errors()[0]  # its input is not shown, since it may be a credential
            message = f"GAPFIELD_{str(details['loc'][0]).upper()}: {details['msg']}."
            raise InputError(message, code=ErrorCode.INVALID_PARAMETER) from None

    @cached_property
    def limits(self) -> Limits:
        sizes = {name: int(size) for name, size in self if hasattr(DEFAULT_LIMITS, name)}
        return Limits(**sizes, advice="Reduce the input size, or raise GAPFIELD_{}.")


class Settings(LimitSettings):
    host: str = "127.0.0.1"
    port: Annotated[int, BeforeValidator(_ignore_service_link)] = Field(
        DEFAULT_PORT, ge=0, le=65535
    )
    workers: PositiveInt = 1
    store: str = Field(default_factory=_get_default_store_url, repr=False)
    allow_volatile_store: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    shutdown_seconds: NonNegativeInt = 12

    admin_keys: StringList = Field((), repr=False)
    predict_keys: StringList = Field((), repr=False)
    no_auth: bool = False
    allowed_hosts: StringList = ()

    cache_bytes: PositiveByteSize = _make_memory_field(1 / 4, 2 * GIB)
    max_bytes_in_flight: PositiveByteSize = _make_memory_field(1 / 8, GIB)
    # Only a worker checks this limit, and the server process builds replies of up to 4 MiB.
    max_reply_bytes: Annotated[ByteSize, Field(ge=4 << 20)] = ByteSize(GIB // 2)
    max_connections: PositiveInt = 10_000
    max_waiting_requests: PositiveInt = 64
    max_queued_fits: PositiveInt = 32
    concurrent_fits: PositiveInt = 1
    spare_processes: PositiveInt = Field(default_factory=_compute_default_spare_processes)
    request_seconds: PositiveFloat = 120
    fit_seconds: PositiveFloat = 3600
    upload_pause_seconds: PositiveFloat = 60

    lease_seconds: PositiveFloat = 0.25
    claim_seconds: PositiveFloat = 15
    expire_days: PositiveFloat | None = None

    @property
    def has_keys(self) -> bool:
        return bool(self.admin_keys or self.predict_keys)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
