"""The options of `auto`, and the resolution of their feature and class names."""

from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.json_model import Scalar
from gapfield.core.methods.protocol import MethodOptions
from gapfield.core.table.names import NameIndex, format_value, format_values
from gapfield.core.table.schema import Schema, build_class_vocabulary, format_label

PARAMETER = "options.monotonic"


class Monotonic(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, serialize_by_alias=True)

    label: Scalar = Field(alias="class", description="The class whose membership is constrained.")
    increasing: list[str] = Field([], description="Features whose rise never lowers it.")
    decreasing: list[str] = Field([], description="Features whose rise never raises it.")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any) -> Any:
        keys = set(value) if isinstance(value, dict) else set()
        if not {"class"} < keys <= {"class", "increasing", "decreasing"}:
            raise ValueError("expected an object with 'class', and 'increasing' or 'decreasing'")
        label = value["class"]
        return value | {"class": label.item() if isinstance(label, np.generic) else label}


class StoredOptions(MethodOptions):
    """The options that prediction needs."""

    balanced: bool = Field(False, description="Weigh every class alike, however rare.")


class AutoOptions(StoredOptions):
    monotonic: Monotonic | None = Field(
        None, description="Numeric features that may move a membership in one direction only."
    )
    _directions: dict[int, int] | None = PrivateAttr(None)

    @property
    def directions(self) -> dict[int, int]:
        """By table feature index, the sign of its effect on the second class, once resolved."""
        if self.monotonic is not None and self._directions is None:
            raise _build_error("expected a fit that resolves feature names, got one that does not")
        return self._directions or {}

    def resolve_names(self, schema: Schema) -> Self:
        if self.monotonic is None:
            return self
        resolved = self.model_copy()
        resolved._directions = _resolve_directions(self.monotonic, schema)
        return resolved


def _resolve_directions(monotonic: Monotonic, schema: Schema) -> dict[int, int]:
    classes = schema.classes
    if len(classes) != 2:
        raise _build_error(f"expected a target with 2 classes, got {len(classes)}")
    code = build_class_vocabulary(classes).find_code(format_label(monotonic.label).strip())
    if code is None:
        raise _build_error(
            f"expected one of the classes {format_values(classes)}, "
            f"got {format_value(monotonic.label)}"
        )
    indices = {feature.name: index for index, feature in enumerate(schema.features)}
    name_index, sign = NameIndex(schema.names), 2 * code - 1
    directions: dict[int, int] = {}
    for names, direction in ((monotonic.increasing, sign), (monotonic.decreasing, -sign)):
        for name in names:
            index = indices.get(name_index.require_name(name, PARAMETER))
            if index is None or schema.features[index].kind != "numeric":
                kind = "not a feature" if index is None else schema.features[index].kind
                raise _build_error(
                    f"expected numeric features, got {format_value(name)}, which is {kind}"
                )
            if directions.setdefault(index, direction) != direction:
                raise _build_error(
                    f"expected one direction for each feature, got both for {format_value(name)}"
                )
    return directions


def _build_error(detail: str) -> InputError:
    message = f"Invalid parameter '{PARAMETER}': {detail}."
    return InputError(message, code=ErrorCode.INVALID_PARAMETER, parameter=PARAMETER)
