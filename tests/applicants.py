"""Generated loan applications, of which about one in eight defaults."""

import numpy as np

from gapfield.core.model.fitting import prepare_fit
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.table.limits import Limits

REGIONS = {"north": 0.5, "south": 0.3, "east": 0.17, "isles": 0.03}


def generate_applicants(row_count, seed):
    rng = np.random.default_rng(seed)
    debt, income = rng.beta(2, 4, row_count), rng.lognormal(10.5, 0.5, row_count)
    missing_mask = rng.random(row_count) < 0.15
    risk = -4.6 + 6 * debt - (np.log(income) - 10.5) + 1.2 * missing_mask
    arrears = rng.exponential(300, row_count).round() * (rng.random(row_count) < 0.05)
    columns = {
        "debt": debt.tolist(),
        "income": np.where(missing_mask, None, income.round()).tolist(),
        "arrears": arrears.tolist(),
        "region": rng.choice([*REGIONS], row_count, p=[*REGIONS.values()]).tolist(),
        "outcome": np.where(rng.logistic(size=row_count) < risk, "bad", "good").tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def fit_model(records, method=None, **rules):
    return prepare_fit(records, TableRules("outcome", **rules), Limits(), method=method).run()


def bind_queries(model, records):
    return model.bind_queries(records, QueryRules(), Limits())
