"""The validated parameters of each request, derived from `core.options`."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, WithJsonSchema, create_model
from typing_extensions import TypeAliasType

from gapfield.app.formats.json_reader import parse_json
from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.explanation.prices import Prices
from gapfield.core.json_model import SCALAR_TYPES, JsonModel, Label
from gapfield.core.methods import METHODS
from gapfield.core.options import (
    CellRules,
    EvaluateOptions,
    FieldRules,
    FileOptions,
    FitOptions,
    Option,
    PredictOptions,
    QueryRules,
    Syntax,
    TableRules,
    get_options,
)
from gapfield.core.table.names import format_values

GroupT = TypeVar("GroupT")

MAX_NAME_LENGTH = 200

Text = Annotated[str, Field(coerce_numbers_to_str=True)]
ModelName = Annotated[
    Text, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH)
]
# Untyped in the document, because openapi-generator's Java for this union does not compile.
MissingValuesParameter = Annotated[
    list[Text] | dict[str, list[Text]], WithJsonSchema({"examples": [["-"], {"age": ["999"]}]})
]
Costs = TypeAliasType("Costs", dict[str, Annotated[float, Field(ge=0, le=1e100)]])
Method = TypeAliasType("Method", Annotated[str, Field(json_schema_extra={"enum": [*METHODS]})])

_REFINED_ANNOTATIONS: dict[str, Any] = {
    "missing_values": MissingValuesParameter | None,
    "name": ModelName | None,
    "method": Method | None,
    # Each method validates its own options, so it reports an unknown one whatever its value.
    "options": dict[str, Annotated[Any, WithJsonSchema({"type": SCALAR_TYPES})]],
    "remove": list[Label],
    "costs": Costs | None,
    "about": Label | None,
    "prices": Prices | None,
    "levels": list[Annotated[float, Field(ge=0, le=1)]],
}
"""The annotations that need pydantic, which `core.options` does not import."""


def _build_field(option: Option) -> tuple[Any, Any]:
    annotation = list[str] if option.syntax is Syntax.COLUMN_LIST else option.annotation
    default = [] if option.default == () else option.default
    return _REFINED_ANNOTATIONS.get(option.name, annotation), Field(
        default, description=option.description, **option.constraints
    )


if TYPE_CHECKING:
    Fields = Annotated[GroupT, ...]
else:

    class Fields:
        """`Fields[group]` is a pydantic model of the group's options. mypy sees the group."""

        def __class_getitem__(cls, group: type) -> type[BaseModel]:
            options = get_options(group)
            definitions = {option.name: _build_field(option) for option in options}
            model = create_model(group.__name__, __config__={"defer_build": True}, **definitions)
            model.__options__ = options
            return model


@cache
def get_syntaxes(request_type: type["TableRequest"]) -> dict[str, Syntax]:
    """Return the syntax of each of a request's options, by name."""
    groups = (vars(base).get("__options__", ()) for base in reversed(request_type.__mro__))
    return {option.name: option.syntax for options in groups for option in options}


def _decode_field(name: str, syntax: Syntax | None, texts: list[str]) -> Any:
    if syntax is None:
        return texts
    is_list = syntax in (Syntax.LIST, Syntax.COLUMN_LIST)
    if syntax is Syntax.OBJECT or (is_list and texts[0].startswith(("[", "{"))):
        try:
            (value,) = (parse_json(text.encode()) for text in texts)
            return value
        except (InputError, ValueError):
            if not is_list:
                raise InputError(
                    f"Invalid parameter '{name}': expected one JSON object, "
                    f"got {format_values(texts)}.",
                    code=ErrorCode.INVALID_PARAMETER,
                    parameter=name,
                ) from None
    if syntax is Syntax.COLUMN_LIST:
        return texts  # A column name may contain a comma, so splitting needs the table.
    if is_list:
        return texts[0].split(",") if len(texts) == 1 else texts
    if len(texts) > 1:
        raise InputError(
            f"The parameter '{name}' is set more than once, to {format_values(texts)}.",
            code=ErrorCode.INVALID_PARAMETER,
            parameter=name,
        )
    return texts[0]


class TableRequest(Fields[CellRules], Fields[FileOptions], JsonModel):
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def decode_parameters(cls, pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
        """Convert the strings of a query or form to the values that a JSON body would contain."""
        texts_by_name: dict[str, list[str]] = {}
        for name, text in pairs:
            texts_by_name.setdefault(name, []).append(text)
        syntaxes = get_syntaxes(cls)
        return {
            name: _decode_field(name, syntaxes.get(name), texts)
            for name, texts in texts_by_name.items()
        }

    def split_column_lists(self, columns: Mapping[str, object]) -> Self:
        """Split `a,b` in each column list, unless `columns` contains that exact name."""

        def split_entries(entries: list[str]) -> list[str]:
            groups = ([entry] if entry in columns else entry.split(",") for entry in entries)
            return [name for names in groups for name in names]

        column_lists = {
            name: split_entries(entries)
            for name, syntax in get_syntaxes(type(self)).items()
            if syntax is Syntax.COLUMN_LIST and (entries := getattr(self, name))
        }
        return self.model_copy(update=column_lists)

    def _build_rules(self, rules_type: type[GroupT]) -> GroupT:
        names, rules = vars(rules_type)["__dataclass_fields__"], {}
        for name in self.model_fields_set & names.keys():
            value = getattr(self, name)
            rules[name] = tuple(value) if type(value) is list else value
        return rules_type(**rules)


class TrainingTableRequest(Fields[TableRules], TableRequest):
    @property
    def rules(self) -> TableRules:
        return self._build_rules(TableRules)


class FitRequest(Fields[FitOptions], TrainingTableRequest):
    pass


class QueryRequest(Fields[FieldRules], TableRequest):
    @cached_property
    def rules(self) -> QueryRules:
        return self._build_rules(QueryRules)


class PredictRequest(Fields[PredictOptions], Fields[QueryRules], QueryRequest):
    pass


class EvaluateRequest(Fields[EvaluateOptions], QueryRequest):
    pass


class ModelChange(JsonModel):
    model_config = ConfigDict(extra="forbid")

    name: ModelName
