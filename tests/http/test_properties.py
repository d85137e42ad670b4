"""Invariance properties, on seeded random tables."""

import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest

from tests.api_helpers import (
    assert_success,
    fit_records,
    get_membership_matrix,
    parametrize_methods,
    request_predictions,
)

parametrize_seed = pytest.mark.parametrize("seed", range(3))


def make_random_table(rng):
    row_count, class_count = rng.integers(30, 150), rng.integers(2, 6)
    labels = rng.integers(class_count, size=row_count)
    columns = {}
    for n in range(rng.integers(1, 5)):
        columns[f"n{n}"] = np.round(
            (rng.normal(size=row_count) + labels) * 10.0 ** rng.integers(4), 2
        )
    for n in range(rng.integers(4)):
        columns[f"c{n}"] = [f"v{code}" for code in (rng.integers(3, size=row_count) + labels) % 4]
    frame = pd.DataFrame(columns | {"outcome": [f"k{label}" for label in labels]})
    return frame.mask(rng.random(frame.shape) < rng.uniform(0, 0.4)).dropna(how="all")


def to_records(frame):
    return json.loads(frame.to_json(orient="records"))


def to_files(frame):
    workbook = io.BytesIO()
    frame.to_excel(workbook, index=False, engine="xlsxwriter")
    return {
        "t.csv": frame.to_csv(index=False).encode(),
        "t.tsv.gz": gzip.compress(frame.to_csv(index=False, sep="\t").encode()),
        "t.jsonl": frame.to_json(orient="records", lines=True).encode(),
        "t.json": frame.to_json().encode(),
        "t.parquet": frame.to_parquet(index=False),
        "t.xlsx": workbook.getvalue(),
    }


@parametrize_seed
@parametrize_methods
def test_predictions_are_invariant_to_row_and_column_order(client, keyed_server, method, seed):
    frame = make_random_table(np.random.default_rng(seed))
    shuffled = frame.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    # A second store forces a second fit instead of a lookup by id.
    card = fit_records(client, to_records(frame), method=method)
    shuffled_card = fit_records(keyed_server.client, to_records(shuffled), method=method)
    queries = to_records(frame)
    assert request_predictions(client, card, queries) == request_predictions(
        keyed_server.client, shuffled_card, queries
    )


@parametrize_seed
def test_predictions_are_invariant_to_file_format(client, seed):
    frame = make_random_table(np.random.default_rng(seed))
    card = fit_records(client, to_records(frame))
    expected = request_predictions(client, card, to_records(frame))["predictions"]
    for name, content in to_files(frame).items():
        for body in ({"content": content}, {"files": {"file": (name, content)}}):
            assert assert_success(client.post("/models?target=outcome", **body))["id"] == card["id"]
            result = assert_success(client.post(f"/models/{card['id']}/predict", **body))
            assert result["predictions"] == expected


@parametrize_seed
@parametrize_methods
def test_predictions_are_invariant_to_batch_size_and_key_order(client, method, seed):
    rng = np.random.default_rng(seed)
    records = to_records(make_random_table(rng))
    card = fit_records(client, records, method=method)
    indices = rng.integers(len(records), size=6000)  # enough for a worker and several threads
    batch_memberships = get_membership_matrix(
        request_predictions(client, card, [records[index] for index in indices])
    )
    assert (
        batch_memberships
        == get_membership_matrix(request_predictions(client, card, records))[indices]
    ).all()
    for index in range(10):
        record = dict(reversed(records[indices[index]].items()))
        assert (
            get_membership_matrix(request_predictions(client, card, [record]))
            == batch_memberships[index]
        ).all()
