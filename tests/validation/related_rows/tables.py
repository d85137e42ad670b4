"""Factories for small tables, datasets and models."""

import numpy as np
import pyarrow as pa

from gapfield.core.model.fitting import prepare_fit
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.table.arrow import from_arrow
from gapfield.core.table.limits import Limits


def make_table(labels, **columns):
    return pa.table(columns | {"class": np.asarray(labels, int)})


def make_independent_table(row_count, seed, decimals=3, feature_count=5):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(feature_count, row_count)).round(decimals) + 0.0
    labels = values[0] + rng.logistic(size=row_count) > 0
    return make_table(labels, **{f"x{index}": column for index, column in enumerate(values)})


def make_fit_job(table, method=None, **rules):
    rules = TableRules(target="class", **rules)
    return prepare_fit(from_arrow(table), rules, Limits(), method=method)


def make_dataset(table, **rules):
    return make_fit_job(table, **rules).dataset


def fit_model(table, method=None, **rules):
    return make_fit_job(table, method, **rules).run()


def predict_table(model, table):
    """Return the memberships and the class codes of a labeled table."""
    rules = QueryRules(unknown_fields="ignore", labelled=True)
    queries = model.bind_queries(from_arrow(table), rules, Limits())
    return model.predict_memberships(queries), queries.labels
