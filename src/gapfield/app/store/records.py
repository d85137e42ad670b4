"""Catalog records. A change that the previous release would misread needs a new `LAYOUT`."""

from datetime import datetime
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

LAYOUT = 1
JSON_KEYS = {
    "change_count": "changes",
    "chunk_count": "chunks",
    "deleted_at": "at",
    "model_count": "models",
    "purged_servers": "purged",
    "recent_tokens": "recent",
}
"""The stored key of each field whose name differs from it."""
RECORD_CONFIG = ConfigDict(
    frozen=True,
    alias_generator=lambda name: JSON_KEYS.get(name, name),
    serialize_by_alias=True,
    validate_by_name=True,
)

JsonObject = dict[str, Any]


class Blob(BaseModel):
    """The location and SHA-256 digest of stored bytes. A name is never reused."""

    model_config = RECORD_CONFIG
    name: str
    chunk_count: int
    digest: str

    @property
    def chunk_keys(self) -> list[str]:
        return [f"{self.name}:{index}" for index in range(self.chunk_count)]


class CatalogRecord(BaseModel):
    """A value stored as JSON under the key `PREFIX/NAME`."""

    model_config = RECORD_CONFIG
    prefix: ClassVar[str]

    @classmethod
    def make_key(cls, name: str) -> str:
        return f"{cls.prefix}/{name}"


class SettingRecord(CatalogRecord):
    """The store's `layout`, or the `revision` that server processes poll."""

    prefix = "setting"
    value: str


class IdentityRecord(CatalogRecord):
    """The store's random id and change history, under the name `identity`."""

    prefix = "setting"
    id: str
    change_count: int
    recent_tokens: tuple[str, ...]
    """One random token per recent change, newest first."""
    accepted_at: float | None = None
    """When `gapfield accept-store` last ran."""


class UnreferencedRecord(CatalogRecord):
    """An upload in progress or the tombstone of a deleted blob, keyed by blob name."""

    prefix = "loose"
    blob: Blob | None
    uploading_until: float | None
    """`None` in a tombstone, whose blob can never be referenced again."""
    purged_servers: tuple[str, ...] = ()
    """The servers whose files no longer contain the blob, while the purge is incomplete."""


class DatasetRecord(CatalogRecord):
    """A dataset's blob and reference count, keyed by dataset version."""

    prefix = "dataset"
    blob: Blob
    model_count: int


class FitRecord(CatalogRecord):
    """A running or failed fit, keyed by model id."""

    prefix = "fit"
    position: str
    claim: str
    alive_until: float
    progress: float = 0.0
    failure: JsonObject | None = None

    def is_running(self, now: float) -> bool:
        return self.failure is None and now < self.alive_until


class ModelRecord(CatalogRecord):
    """A ready model, keyed by model id. An id never has both this and a `FitRecord`."""

    prefix = "model"
    position: str
    blob: Blob
    dataset_version: str
    idle_since: float
    aliases: tuple[str, ...] = ()


class CardRecord(CatalogRecord):
    """A model card, keyed by model id. It is a separate record because it is large."""

    prefix = "card"
    content: JsonObject


class NameRecord(CatalogRecord):
    """The card's `name`, keyed by model id. It is the only mutable part of a model."""

    prefix = "name"
    name: str


class DeletionRecord(CatalogRecord):
    """The time of the last deletion, keyed by model id. It rejects older fit requests."""

    prefix = "deletion"
    deleted_at: float


class PositionRecord(CatalogRecord):
    """An item of the model list, keyed by a position that sorts newest first."""

    prefix = "listed"
    model_id: str


class AliasRecord(CatalogRecord):
    """An alias's current model id and its previous ones (newest first), keyed by alias name."""

    prefix = "alias"
    name: str
    model_id: str
    previous: tuple[str, ...]
    updated_at: datetime
