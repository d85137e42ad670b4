"""The in-memory model cache of one server process."""

import gc
import sys
from collections import OrderedDict
from collections.abc import Container, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import NamedTuple

import numpy as np
from numba.core.dispatcher import Dispatcher

from gapfield.app.process import release_memory
from gapfield.core.model.fitted_model import Model

SHARED_TYPES = (type, ModuleType, FunctionType, BuiltinFunctionType, Dispatcher)
"""The types of objects that a model references but does not own."""
ALLOCATOR_BYTES_PER_OBJECT = 16
DECODER_BYTES_PER_FEATURE = 1 << 10
"""An estimate for the JSON decoder's generated types, which Python cannot measure."""


def measure_model_size(model: Model) -> int:
    """Return the size in bytes of all objects reachable from `model`.

    Lazy attributes are initialized first, so that they are counted and no request builds them on
    the event loop.
    """
    missing_row = np.full((1, len(model.feature_indices)), np.nan)
    model.predictor.predict_memberships(
        np.vstack([model.predictor.prototypes.values[:1], missing_row])
    )
    model.baseline.compute_shifts(model.baseline.counts)
    size = DECODER_BYTES_PER_FEATURE * len(model.feature_indices)
    visited_ids, stack = set(), [model.binder, model]
    while stack:
        item = stack.pop()
        if id(item) not in visited_ids and not isinstance(item, SHARED_TYPES):
            visited_ids.add(id(item))
            size += sys.getsizeof(item) + ALLOCATOR_BYTES_PER_OBJECT
            stack += [item.base] if isinstance(item, np.ndarray) else gc.get_referents(item)
    release_memory()  # loading made several copies of the model file
    return size


class CachedModel(NamedTuple):
    model: Model
    digest: str
    size: int


class ModelCache:
    """An LRU cache with a capacity in bytes. Pinned models are never evicted."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self.eviction_count = 0
        self._capacity = capacity
        self._entries: OrderedDict[str, CachedModel] = OrderedDict()

    @property
    def model_ids(self) -> list[str]:
        return list(self._entries)

    def get(self, model_id: str) -> Model | None:
        entry = self._entries.get(model_id)
        if entry is None:
            return None
        self._entries.move_to_end(model_id)
        return entry.model

    def put(self, model_id: str, entry: CachedModel, pinned_ids: Container[str]) -> None:
        self._remove_entry(model_id)
        if entry.size > self._capacity and model_id not in pinned_ids:
            return
        self._entries[model_id] = entry
        self.size += entry.size
        self.enforce_capacity(pinned_ids)

    def enforce_capacity(self, pinned_ids: Container[str]) -> None:
        for model_id in self.model_ids:
            if self.size <= self._capacity:
                return
            if model_id not in pinned_ids:
                self._remove_entry(model_id)
                self.eviction_count += 1

    def remove_stale_entries(self, digests: Mapping[str, str]) -> None:
        """Remove the models whose digests are absent from `digests` or differ."""
        for model_id, entry in list(self._entries.items()):
            if digests.get(model_id) != entry.digest:
                self._remove_entry(model_id)

    def _remove_entry(self, model_id: str) -> None:
        if entry := self._entries.pop(model_id, None):
            self.size -= entry.size
