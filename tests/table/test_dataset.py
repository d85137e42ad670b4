import json

import numpy as np
import pytest

from gapfield.core.errors import DamagedModelError
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.schema import Schema
from tests.tables import get_warning_codes, make_dataset, make_patient_frame

RECORDS = [
    {"sex": "m", "age": 63, "y": "ill"},
    {"sex": "f", "age": None, "y": "well"},
    {"sex": "f", "age": 0.0, "y": None},
]


def test_version_is_stable():
    assert make_dataset(RECORDS).version == "c688c6e9442fe9312aa8"


@pytest.mark.parametrize("seed", range(10))
def test_version_ignores_row_and_column_order(seed):
    frame = make_patient_frame(seed)
    shuffled = frame.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    original, reordered = (
        make_dataset(frame.to_dict("records")),
        make_dataset(shuffled.to_dict("records")),
    )
    assert original.version == reordered.version
    np.testing.assert_array_equal(original.values, reordered.values)
    np.testing.assert_array_equal(original.labels, reordered.labels)
    posted = [feature.name for feature in reordered.schema.posted_features]
    assert posted == [name for name in shuffled if name != "y"]


def test_version_ignores_ignored_columns_empty_rows_and_negative_zero():
    records = [{**record, "note": {"free": row}} for row, record in enumerate(RECORDS)]
    records[2]["age"] = -0.0
    assert make_dataset([*records, {}], ignore=["note"]).version == make_dataset(RECORDS).version


@pytest.mark.parametrize("change", [{"age": 64}, {"sex": "x"}, {"y": "well"}, {"age": None}])
def test_any_cell_changes_version(change):
    base = [*RECORDS, {"sex": "m", "age": 5, "y": "ill"}]
    assert make_dataset([*base[:3], base[3] | change]).version != make_dataset(base).version


def test_unlabelled_rows_are_kept_and_counted():
    dataset = make_dataset(RECORDS)
    assert sorted(dataset.labels) == [-1, 0, 1]
    assert get_warning_codes(dataset) == ["unlabelled_rows"]


def test_dataset_round_trips():
    dataset = make_dataset(
        [{**record, "k": f"p{row}"} for row, record in enumerate(RECORDS)], key="k"
    )
    restored = Dataset.from_bytes(dataset.to_bytes())
    assert restored.schema == dataset.schema
    assert (restored.version, restored.keys) == (dataset.version, dataset.keys)


def test_damaged_bytes_are_rejected():
    dataset = make_dataset(RECORDS)
    data = dataset.to_bytes()
    changed = data.replace(np.float64(63).tobytes(), np.float64(64).tobytes())
    invalid_codes = Dataset(dataset.schema, dataset.values + 5, dataset.labels).to_bytes()
    for damaged in (b"", data[:-5], changed, invalid_codes):
        with pytest.raises(DamagedModelError):
            Dataset.from_bytes(damaged)


@pytest.mark.parametrize(
    "change",
    [
        {"classes": ["a"]},
        {"classes": [1, "1"]},
        {"classes": [1, 2**70]},
        {"target": "age"},
        {"posted_order": [0, 5]},
        {"features": [{"name": "a", "kind": "categorical"}], "posted_order": [0]},
        {"surprise": 1},
    ],
)
def test_inconsistent_schema_is_rejected(change):
    document = json.loads(make_dataset(RECORDS).schema.to_json())
    with pytest.raises(DamagedModelError):
        Schema.from_json(json.dumps(document | change))
