"""Synthetic tables and their serializers."""

import gzip
import io
from collections.abc import Callable
from functools import partial

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

MISSING_SHARE = 0.2


def generate_table(
    row_count: int, feature_count: int = 20, class_count: int = 5, seed: int = 0
) -> pa.Table:
    """Overlapping Gaussian classes, labeled in `class`. Their centers do not depend on `seed`."""
    centers = np.random.default_rng(0).normal(size=(class_count, feature_count)) * min(
        1, 4 / feature_count**0.5
    )
    rng = np.random.default_rng(seed + 1)
    labels = rng.permutation(row_count) % class_count
    columns = {
        f"x{index}": pa.array(
            (center[labels] + rng.normal(size=row_count)).round(4),
            mask=rng.random(row_count) < MISSING_SHARE,
        )
        for index, center in enumerate(centers.T)
    }
    return pa.table(columns | {"class": [f"c{label}" for label in labels]})


def _to_bytes(write: Callable[[pa.Table, io.BytesIO], object], table: pa.Table) -> bytes:
    write(table, file := io.BytesIO())
    return file.getvalue()


to_csv = partial(_to_bytes, pyarrow.csv.write_csv)


def to_json(table: pa.Table) -> bytes:
    return orjson.dumps({"records": table.to_pylist()})


SERIALIZERS: dict[str, Callable[[pa.Table], bytes]] = {
    "CSV": to_csv,
    "gzipped CSV": lambda table: gzip.compress(to_csv(table), 1),
    "Parquet": partial(_to_bytes, pyarrow.parquet.write_table),
    "JSON": to_json,
    "JSON Lines": lambda table: b"\n".join(map(orjson.dumps, table.to_pylist())),
    "xlsx": partial(_to_bytes, lambda table, file: table.to_pandas().to_excel(file, index=False)),
}
