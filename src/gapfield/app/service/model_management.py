"""Listing, reading, renaming, deleting, exporting and importing models, and managing aliases.

A mutation returns only when no replica that can reach the store still serves the old state.
"""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple, Self, TypeVar

from pydantic import ConfigDict

from gapfield.app.errors import ConflictError, NotFoundError
from gapfield.app.formats.registry import decompress_body
from gapfield.app.service.store_view import (
    StoreView,
    build_card,
    get_worker_store,
    is_alias,
    is_model_id,
    load_dataset,
    load_model,
)
from gapfield.app.service.uploads import Spool
from gapfield.app.service.workers import WorkerPool
from gapfield.app.settings import Settings
from gapfield.app.store import AliasRecord, Store
from gapfield.core.errors import DamagedModelError, ErrorCode, InputError
from gapfield.core.json_model import JsonModel
from gapfield.core.model.card import ModelCard, diff_schemas
from gapfield.core.model.fitted_model import Model
from gapfield.core.model.model_file import ModelFile
from gapfield.core.notices import Notice

T = TypeVar("T")
MAX_SLUG_LENGTH = 50


class AliasMove(JsonModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    model_id: str
    """The model to name: its id, or another alias of it."""
    force: bool = False
    """Move the alias even to a model with other features, kinds or classes."""
    expected_model_id: str | None = None
    """The id of the model that the alias must name now. Otherwise the answer is 409."""


class Alias(JsonModel):
    name: str
    model_id: str
    previous: list[str]
    """The models that the alias named before, latest first."""
    updated_at: datetime

    @classmethod
    def from_record(cls, record: AliasRecord) -> Self:
        return cls.model_validate(record, from_attributes=True)


class Export(NamedTuple):
    file_name: str
    content: bytes
    notices: tuple[Notice, ...]


class ModelService:
    def __init__(self, view: StoreView, pool: WorkerPool, settings: Settings) -> None:
        self._view = view
        self._model_store = view.store.models
        self._pool = pool
        self._settings = settings

    async def list_cards(
        self, cursor: str | None, limit: int
    ) -> tuple[Iterator[ModelCard], str | None]:
        """Return a lazy iterator of cards, newest first, and the next page's cursor."""
        page = await self._view.run_store_call(self._model_store.list_entries, cursor, limit)
        return map(build_card, page.entries), page.next_cursor

    async def get_card(self, reference: str) -> ModelCard:
        model_id = await self._view.resolve_reference(reference)
        if card := self._view.get_cached_card(model_id):
            return card
        if entry := await self._view.run_store_call(self._model_store.get_entry, model_id):
            return await asyncio.to_thread(build_card, entry)
        raise NotFoundError(f"Model '{model_id}' does not exist.")

    async def rename_model(self, reference: str, name: str) -> ModelCard:
        model_id = await self._view.resolve_reference(reference)
        entry = await self._view.run_store_call(self._model_store.rename_model, model_id, name)
        await self._view.lease.wait_for_expiry()
        return await asyncio.to_thread(build_card, entry)

    async def delete_model(self, reference: str, only_fitting: bool = False) -> None:
        model_id = await self._view.resolve_reference(reference)
        await self._view.run_store_call(self._model_store.delete_model, model_id, only_fitting)
        await self._view.lease.wait_for_expiry()

    async def export_file(self, reference: str, include_rows: bool | None) -> Export:
        """By default, the training table is included if the store has it."""
        model_id = await self._view.resolve_reference(reference)
        return await self._run_in_worker(_export_model, (model_id, include_rows))

    async def import_file(self, content: bytes | Spool) -> tuple[ModelCard, bool]:
        """Return the card and whether the model was created."""
        return await self._run_in_worker(_import_model, content)

    async def _run_in_worker(self, task: Callable[..., T], argument: object) -> T:
        async with self._view.require_store():
            return await self._pool.run_task(task, self._settings, argument)


class AliasService:
    def __init__(self, view: StoreView, models: ModelService) -> None:
        self._view = view
        self._alias_store = view.store.aliases
        self._models = models

    async def list_aliases(self) -> list[Alias]:
        records = await self._view.run_store_call(self._alias_store.list_aliases)
        return [Alias.from_record(record) for record in records]

    async def get_alias(self, name: str) -> Alias:
        get_record = self._alias_store.get_alias
        if is_alias(name) and (record := await self._view.run_store_call(get_record, name)):
            return Alias.from_record(record)
        raise NotFoundError(f"Alias {name[:80]!r} does not exist.")

    async def move_alias(self, name: str, request: AliasMove) -> Alias:
        if not is_alias(name):
            raise InputError(
                f"Invalid alias name {name[:80]!r}: expected 1 to 64 letters, digits, '.', '_' "
                "and '-' that start with a letter or digit, and neither 'import' nor a model id.",
                code=ErrorCode.INVALID_PARAMETER,
                parameter="name",
            )
        card = (await self._view.get_model(request.model_id)).card  # verifies that the model loads
        updated = None
        while not updated:  # another request may move the alias between the check and the update
            current = await self._view.run_store_call(self._alias_store.get_alias, name)
            current_id = current.model_id if current else None
            _check_expected_model(name, request.expected_model_id, current_id)
            changes = current_id and diff_schemas(await self._models.get_card(current_id), card)
            if changes and not request.force:
                raise ConflictError(
                    f"The model is incompatible with the current model of '{name}': {changes}. "
                    "Set 'force' to true to move the alias anyway.",
                    code=ErrorCode.INCOMPATIBLE_MODEL,
                    parameter="force",
                )
            updated = await self._view.run_store_call(
                self._alias_store.move_alias, name, card.id, current_id
            )
        await self._view.lease.wait_for_expiry()
        return Alias.from_record(updated)

    async def delete_alias(self, name: str) -> None:
        alias = await self.get_alias(name)
        await self._view.run_store_call(self._alias_store.delete_alias, alias.name)
        await self._view.lease.wait_for_expiry()


def _check_expected_model(name: str, expected_id: str | None, current_id: str | None) -> None:
    if expected_id is None or expected_id == current_id:
        return
    if not is_model_id(expected_id):
        raise InputError(
            f"Invalid parameter 'expected_model_id': expected a model id, "
            f"got {expected_id[:80]!r}.",
            code=ErrorCode.INVALID_PARAMETER,
            parameter="expected_model_id",
        )
    actual = f"it names '{current_id}'" if current_id else "it does not exist"
    raise ConflictError(
        f"Expected alias '{name}' to name '{expected_id}', but {actual}.",
        parameter="expected_model_id",
    )


def find_model(store: Store, reference: str, parameter: str) -> Model:
    """Load the model whose id or alias is the value of a request parameter."""
    alias = store.aliases.get_alias(reference) if is_alias(reference) else None
    with suppress(NotFoundError):
        if alias or is_model_id(reference):
            return load_model(store, alias.model_id if alias else reference)[0]
    raise NotFoundError(
        f"Model or alias {reference[:80]!r} in '{parameter}' does not exist.", parameter=parameter
    )


def _export_model(settings: Settings, request: tuple[str, bool | None]) -> Export:
    (model_id, include_rows), store = request, get_worker_store(settings.store)
    models, version = store.models, model_id.partition("-")[0]
    notices: tuple[Notice, ...] = ()
    if include_rows is False:
        model = load_model(store, model_id)[0]
        file, notices = model.export_file(False), model.build_export_notices(False)
    else:
        data = models.read_model(model_id)[0]
        dataset = (
            load_dataset(store, version, "include_rows")
            if include_rows
            else models.read_dataset(version) or None
        )
        file = replace(
            ModelFile.from_bytes(data, f"The stored model '{model_id}'"), dataset=dataset
        )
    name = models.get_names([model_id]).get(model_id)
    slug = "-".join(re.findall(r"\w+", name or ""))[:MAX_SLUG_LENGTH]
    file_name = "-".join(filter(None, [slug, model_id])) + ".gapfield"
    return Export(file_name, file.replace_name(name).to_bytes(), notices)


def _import_model(settings: Settings, content: bytes | Spool) -> tuple[ModelCard, bool]:
    file = ModelFile.from_bytes(decompress_body(bytes(content), settings.limits.training))
    model, store = Model.from_export(file), get_worker_store(settings.store)
    card, dataset, models = model.card, file.dataset or b"", store.models
    if not is_model_id(card.id):
        raise DamagedModelError("The model file's id does not match its training rows.")

    def verify_existing(existing_data: bytes) -> None:
        existing_file = ModelFile.from_bytes(existing_data)
        if existing_file.version == 1:
            existing_file = replace(
                existing_file, dataset=models.read_dataset(card.dataset_version)
            )
        existing = Model.from_file(existing_file)
        if _serialize_predictive_state(model) != _serialize_predictive_state(existing):
            raise ConflictError(
                f"Model '{card.id}' already exists with different content, and models are "
                "immutable. Delete it before importing this file."
            )

    data = replace(file.replace_name(None), dataset=None).to_bytes()
    if not settings.allow_volatile_store:
        store.require_durability(card.dataset_version)
    entry, created = models.add_model(
        card.id, card.to_dict(), data, card.dataset_version, dataset, None, verify_existing
    )
    models.attach_dataset(card.dataset_version, dataset)
    return build_card(entry), created


def _serialize_predictive_state(model: Model) -> bytes:
    """Serialize all that affects predictions. Two fits of one table differ only in timestamps."""
    metadata = model.schema.model_dump(mode="json", include={"features", "classes", "target"})
    metadata |= model.card.model_dump(mode="json", include={"method", "parameters"})
    metadata["reading"] = model.schema.parse_settings
    return ModelFile(metadata, model.predictor.arrays).to_bytes()
