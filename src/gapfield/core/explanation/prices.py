"""Validation of the `prices` of an explanation."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.explanation.ask_next import Panel
from gapfield.core.json_model import JsonModel, parse_request
from gapfield.core.table.names import NameIndex, format_value
from gapfield.core.table.schema import Schema

MAX_PANELS = 1_000
MAX_PANEL_NAMES = 5_000


class Price(JsonModel):
    """What it costs to fetch some features together."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    features: list[str] = Field(min_length=1, max_length=MAX_PANEL_NAMES)
    """The name of a multi-select column stands for all of its options."""
    price: float = Field(ge=0, le=1e100)
    """In the unit of `costs`."""


Prices = Annotated[list[Price], Field(max_length=MAX_PANELS)]


PriceEntries = Sequence[Price | Mapping[str, object]]


class _PriceList(JsonModel):
    prices: Prices


def parse_prices(entries: PriceEntries) -> list[Price]:
    return parse_request(_PriceList, {"prices": entries}).prices


def resolve_panels(prices: Sequence[Price], schema: Schema) -> list[Panel]:
    indices: dict[str, list[int]] = {}
    for index, feature in enumerate(schema.features):
        for name in {feature.name, feature.column_name}:
            indices.setdefault(name, []).append(index)
    names, panels = NameIndex(indices), []
    for entry in prices:
        matches = {_find_feature(names, name) for name in entry.features}
        panels.append(Panel(np.unique([i for name in matches for i in indices[name]]), entry.price))
    return panels


def _find_feature(names: NameIndex, name: str) -> str:
    if (match := names.find_name(name)) is None:
        raise InputError(
            f"'prices' names {format_value(name)}, which is not a feature of the model; the "
            f"closest is {format_value(names.find_closest_name(name))}.",
            code=ErrorCode.UNKNOWN_COLUMN,
            parameter="prices",
        )
    return match
