"""Helpers that build raw tables, datasets, queries and files from inline test data."""

import io

import numpy as np
import pandas as pd

from gapfield.app.formats.registry import read_body
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.table.binding import Binder
from gapfield.core.table.limits import Limits
from gapfield.core.table.names import NameIndex
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.training import build_dataset

LIMITS = Limits()


def make_raw_table(source, bounds=LIMITS.training, **options):
    """Read records, a dict of columns, text or bytes."""
    if isinstance(source, RawTable):
        return source
    if isinstance(source, list):
        return RawTable.from_records(source, bounds)
    if isinstance(source, dict):
        return RawTable(source, len(next(iter(source.values()))))
    body = read_body(source.encode() if isinstance(source, str) else source, bounds, **options)
    return body if isinstance(body, RawTable) else RawTable.from_records(body["records"], bounds)


def make_dataset(source, target="y", like=None, header=None, decimal=None, **rules):
    table = make_raw_table(
        source, header=header, decimal=decimal, expected=NameIndex([target] if target else [])
    )
    return build_dataset(table, TableRules(target, **rules), LIMITS, like)


def make_column_dataset(cells, name="x", **rules):
    """Build a dataset from one column, plus a valid numeric feature and a binary target."""
    rows = range(len(cells))
    table = {name: cells, "other": [row + 0.5 for row in rows], "y": [row % 2 for row in rows]}
    return make_dataset(table, **rules)


def bind_queries(schema, source, **rules):
    binder = Binder(schema)
    if isinstance(source, list):
        return binder.bind_records(source, QueryRules(**rules), LIMITS.queries)
    table = make_raw_table(source, LIMITS.queries, expected=binder.names)
    return binder.bind_table(table, QueryRules(**rules), LIMITS.queries)


def get_feature_values(dataset, name):
    """Return a feature's decoded non-missing values, sorted."""
    features = dataset.schema.features
    index = [feature.name for feature in features].index(name)
    values = dataset.values[:, index]
    return sorted(features[index].decode(value) for value in values[~np.isnan(values)])


def get_column_kinds(dataset):
    """Map each column to its kind, or to the reason that it is ignored."""
    schema = dataset.schema
    kinds = {feature.name: feature.kind for feature in schema.features}
    return kinds | {column.name: column.reason for column in schema.ignored}


def get_warning_codes(result):
    return [notice.code for notice in result.notices]


def get_error_cells(exc_info):
    return [(cell.row, cell.field) for cell in exc_info.value.cells]


def make_patient_frame(seed=0, row_count=40):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 90, row_count),
            "dose": rng.lognormal(0, 3, row_count),
            "income": rng.integers(1_000, 900_000, row_count),
            "city": rng.choice(["Köln", "São Paulo", "Paris, TX", 'The "Bay"'], row_count),
            "smoker": rng.random(row_count) < 0.5,
        }
    ).astype({"smoker": object})
    return frame.mask(rng.random(frame.shape) < 0.15).assign(y=np.arange(row_count) % 3)


def write_to_bytes(write, **options):
    buffer = io.BytesIO()
    write(buffer, **options)
    return buffer.getvalue()
