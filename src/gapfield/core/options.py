"""The single declaration of every request option.

The HTTP request classes, the command's flags and the estimator's argument handling derive from
these dataclasses. The descriptions and the order of the fields appear in the OpenAPI document.
`gapfield --help` imports this module, so it imports neither numpy nor pydantic.
"""

# ruff: noqa: RUF009 (`_declare` returns a `dataclasses.field`)

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cache
from inspect import get_annotations
from typing import Any, Literal, NamedTuple

from typing_extensions import TypeAliasType

# A named alias becomes one type in a generated client, rather than one for each use.
BadValues = TypeAliasType("BadValues", Literal["error", "missing"])
UnknownFields = TypeAliasType("UnknownFields", Literal["error", "ignore"])
DecimalMark = TypeAliasType("DecimalMark", Literal[".", ","])
SplitRule = TypeAliasType("SplitRule", Literal["auto", "rows"])
Mechanism = TypeAliasType("Mechanism", Literal["mcar", "mar", "mnar1", "mnar2"])


class Syntax(Enum):
    """How an option's value is written in a query string, a flag or an estimator parameter."""

    SCALAR = auto()
    COLUMN = auto()
    COLUMN_LIST = auto()
    LIST = auto()
    OBJECT = auto()


class Option(NamedTuple):
    name: str
    annotation: Any
    default: Any
    description: str
    syntax: Syntax
    choices: tuple[str, ...]
    metavar: str | None
    constraints: Mapping[str, Any]
    """Keyword arguments for `pydantic.Field`."""


def _declare(
    description: str,
    default: Any = None,
    *,
    syntax: Syntax = Syntax.SCALAR,
    choices: TypeAliasType | None = None,
    metavar: str | None = None,
    **constraints: Any,
) -> Any:
    metadata = {
        "default": default,
        "description": description,
        "syntax": syntax,
        "choices": choices.__value__.__args__ if choices else (),
        "metavar": metavar,
        "constraints": constraints,
    }
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def _declare_column(description: str) -> Any:
    return _declare(description, syntax=Syntax.COLUMN, metavar="COL")


def _declare_column_list(description: str) -> Any:
    return _declare(description, (), syntax=Syntax.COLUMN_LIST, metavar="COL")


def _declare_costs(result_field: str) -> Any:
    description = f"The cost of missing each class, 1 where not given. Adds `{result_field}`."
    return _declare(description, syntax=Syntax.OBJECT, metavar="CLASS=COST")


@cache
def get_options(group: type) -> tuple[Option, ...]:
    """Return the options that the dataclass `group` declares itself, without inherited ones."""
    annotations = get_annotations(group)
    return tuple(
        Option(member.name, member.type, **member.metadata)
        for member in fields(group)
        if member.metadata and member.name in annotations
    )


@dataclass
class FileOptions:
    """How a file is parsed."""

    header: bool | None = _declare(
        "For files. `false` names the columns 1, 2...; `true` trusts the first row as it is.",
        metavar="true|false",
    )
    decimal: DecimalMark | None = _declare(
        "For files: the decimal mark, where numbers such as 1,234 leave it in doubt.",
        choices=DecimalMark,
    )
    sheet: str | None = _declare(
        "For workbooks: the sheet to read.", metavar="NAME", coerce_numbers_to_str=True
    )


@dataclass(kw_only=True)
class CellRules:
    """How the cells of any table are read."""

    bad_values: BadValues = _declare(
        "Whether an unreadable cell is refused (the default), or counts as missing.",
        "error",
        choices=BadValues,
    )


@dataclass
class TableRules(CellRules):
    """How a training table is read."""

    target: str | None = _declare_column(
        "The column that holds the class. Needed unless `like` or `dataset_version` settles it."
    )
    numeric: Sequence[str] = _declare_column_list(
        "Columns to read as numbers, whatever they look like."
    )
    categorical: Sequence[str] = _declare_column_list(
        "Columns to read as categories, whatever they look like."
    )
    text: Sequence[str] = _declare_column_list("Columns to read as text, whatever they look like.")
    datetime: Sequence[str] = _declare_column_list(
        "Columns to read as dates and times, whatever they look like."
    )
    ignore: Sequence[str] = _declare_column_list(
        "Columns to leave out. They are not stored, unless they have another role such as `key`."
    )
    missing_values: Sequence[str] | Mapping[str, Sequence[str]] | None = _declare(
        "Further texts that count as missing, for all columns or by column.", syntax=Syntax.LIST
    )
    default_missing_values: bool | None = _declare(
        "`false` reads `NA`, `?`, -999 and the like as values, unless `missing_values` lists them.",
        metavar="true|false",
    )
    key: str | None = _declare_column(
        "The column that names each row, so that a later fit can replace or remove it."
    )
    group: str | None = _declare_column(
        "The column that says which rows are of one subject. Validation keeps those together."
    )
    time: str | None = _declare_column(
        "A column of dates or numbers. Validation tests on later rows than it learns from."
    )
    weight: str | None = _declare_column("A column of row weights, from 0 up.")
    split: SplitRule | None = _declare(
        "`auto` (the default) looks for copies, subjects and change over time, and validates "
        "accordingly. `rows` holds rows out at random, and detects nothing.",
        choices=SplitRule,
    )


@dataclass
class FitOptions:
    name: str | None = _declare(
        "Free text for people. It defaults to the name of the uploaded file."
    )
    method: str | None = _declare(
        "Leave it out for the default method.", metavar="auto|efc|gfc|fwpd"
    )
    options: Mapping[str, object] = _declare(
        "The method's options, as a JSON object. Those left out are chosen by validation.",
        {},
        syntax=Syntax.OBJECT,
        metavar="NAME=VALUE",
    )
    like: str | None = _declare(
        "A model, or alias, whose columns, kinds, method and options this one takes."
    )
    dataset_version: str | None = _declare(
        "Stored rows to fit again, together with any records sent."
    )
    remove: Sequence[object] = _declare(
        "The keys of stored rows to leave out.", (), syntax=Syntax.LIST
    )
    wait: bool = _declare(
        "`false` answers 202 as soon as the table is read, and fits in the background.", True
    )


@dataclass(kw_only=True)
class FieldRules(CellRules):
    """How a query's fields are matched to a model's features."""

    unknown_fields: UnknownFields = _declare(
        "Whether a field that the model does not know is refused (the default), or passed over.",
        "error",
        choices=UnknownFields,
    )


@dataclass
class QueryRules(FieldRules):
    """How queries are read."""

    keep: Sequence[str] = _declare_column_list(
        "Fields to copy from each record into its prediction."
    )
    labelled: bool = False
    """Whether the target is read too. An evaluation sets this; it is not an option."""


@dataclass
class PredictOptions:
    coverage: float | None = _declare(
        "Adds `plausible`: the classes that hold the true one for this share of records.",
        gt=0,
        lt=1,
    )
    costs: Mapping[str, float] | None = _declare_costs("decision")
    about: bool | int | float | str | None = _declare(
        "For explain: the class to explain. It is each record's label by default.", metavar="CLASS"
    )
    sources: bool = _declare(
        "For explain: adds `sources`, the most similar training rows. It needs an admin key.", False
    )
    novelty: bool = _declare(
        "Adds `novelty`, from 0 to 1: the share of held-out training records that are more "
        "typical, judged on the fields that are there.",
        False,
    )
    prices: Sequence[Mapping[str, object]] | None = _declare(
        'For explain: what features cost, as `[{"features": ["ast", "alt"], "price": 40}]`. '
        "`ask_next` then lists these, and with `costs` only those that are worth their price.",
        syntax=Syntax.LIST,
        metavar="JSON",
    )


@dataclass
class EvaluateOptions:
    levels: Sequence[float] = _declare(
        "Deficiency levels at which to score the records again, for a curve.",
        (),
        syntax=Syntax.LIST,
        metavar="LEVEL,...",
        max_length=21,
    )
    mechanism: Mechanism = _declare(
        "How the cells to hide are picked; at random (`mcar`) by default.",
        "mcar",
        choices=Mechanism,
    )
    costs: Mapping[str, float] | None = _declare_costs("mean_cost")
    against: str | None = _declare(
        "A model or alias to compare this one with. It needs an admin key."
    )
    by: str | None = _declare_column(
        "Any column of the records. Adds `subgroups`: the scores for each of its values or months."
    )
