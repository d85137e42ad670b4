"""Damaged files of older formats. `failures/test_snapshots.py` opens valid ones."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from gapfield.app.store import open_store
from gapfield.core.errors import DamagedModelError
from gapfield.core.model.fitted_model import Model
from gapfield.core.model.model_file import ModelFile
from tests.failures.snapshots import SNAPSHOTS, restore_snapshot
from tests.store.backends import SqliteFile


@pytest.fixture
def format_2_file(tmp_path):
    backend = SqliteFile(tmp_path)
    restore_snapshot(SNAPSHOTS / "layout-1-format-2", backend)
    with closing(open_store(backend.url)) as store:
        return ModelFile.from_bytes(
            store.models.read_model(store.aliases.get_alias("shops").model_id)[0]
        )


def test_absent_or_malformed_array_is_rejected(format_2_file):
    assert Model.from_file(format_2_file).predictor.method == "auto"
    for name in [
        name for name in format_2_file.arrays if name.startswith(("gauss", "trees", "dens"))
    ]:
        array = format_2_file.arrays[name]
        other_arrays = {key: value for key, value in format_2_file.arrays.items() if key != name}
        for damaged in ({}, {name: array[None]}, {name: array.astype(np.int8)}):
            with pytest.raises(DamagedModelError):
                Model.from_file(replace(format_2_file, arrays=other_arrays | damaged))


def test_unsorted_tiles_are_rejected(format_2_file):
    tiles = np.resize(np.int32([1, 0]), len(format_2_file.arrays["density.classes"]))
    with pytest.raises(DamagedModelError, match="order"):
        Model.from_file(
            replace(format_2_file, arrays=format_2_file.arrays | {"density.classes": tiles})
        )
