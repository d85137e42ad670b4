"""Stores written by earlier releases, which every later release must open.

`python -m tests.failures.snapshots` records the current format, with one model per method,
in a new directory under `snapshots/`. A released snapshot is never rewritten.
"""

import json
from base64 import b64decode, b64encode
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gapfield.app.store.records import LAYOUT
from gapfield.core.methods import METHODS
from gapfield.core.model.model_file import FORMAT_VERSION
from tests.api_helpers import fit_records, move_alias, query_memberships
from tests.redis_servers import RedisServer
from tests.servers import Server
from tests.store.backends import SqliteFile

SNAPSHOTS = Path(__file__).parent / "snapshots"
CURRENT_SNAPSHOT = SNAPSHOTS / f"layout-{LAYOUT}-format-{FORMAT_VERSION}"
QUERIES = [{"x": 0.3, "y": None, "colour": "red"}, {"y": -1.0}, {"x": 2.0, "y": 1.5}]


def record_snapshot(directory):
    directory.mkdir(parents=True)
    with TemporaryDirectory() as temporary_directory:
        sqlite = SqliteFile(Path(temporary_directory) / "sqlite")
        memberships = {"sqlite": _populate_store(sqlite)}
        sqlite.run_query("VACUUM INTO ?", str(directory / sqlite.path.name))
        with RedisServer(Path(temporary_directory) / "redis") as redis:
            memberships["redis"] = _populate_store(redis)
            _write_json(directory / "redis.json", _dump_redis(redis.client))
    _write_json(directory / "answers.json", memberships)


def restore_snapshot(directory, backend):
    """Load a snapshot into an empty store; return its memberships of `QUERIES` by alias."""
    memberships = json.loads((directory / "answers.json").read_text())
    if isinstance(backend, SqliteFile):
        backend.path.write_bytes((directory / backend.path.name).read_bytes())
        return memberships["sqlite"]
    keys = json.loads((directory / "redis.json").read_text())
    for key, text in keys["string"].items():
        backend.client.set(key, b64decode(text))
    for key, fields in keys["hash"].items():
        backend.client.hset(key, mapping=fields)
    for key, scores in keys["zset"].items():
        backend.client.zadd(key, scores)
    return memberships["redis"]


def _make_table(seed, row_count):
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 2
    points = (rng.normal(size=(row_count, 2)) + labels[:, None]).tolist()
    colors = rng.choice(["red", "green", "blue"], row_count).tolist()
    missing_mask = rng.random(row_count) < 0.2
    return [
        {"x": x, "y": None if is_missing else y, "colour": color, "label": ("no", "yes")[label]}
        for (x, y), color, is_missing, label in zip(
            points, colors, missing_mask, labels, strict=True
        )
    ]


def _populate_store(backend):
    requests = {method: {"records": _make_table(0, 60), "method": method} for method in METHODS}
    # `auto` needs a larger table to fit a network, and an id column to fit subject effects.
    visits = [
        record | {"shop_id": index % 50, "weight": 1 + index % 3, "day": index}
        for index, record in enumerate(_make_table(1, 450))
    ]
    requests["shops"] = {"records": visits, "weight": "weight", "time": "day"}
    dated = [
        record | {"seen": f"2024-01-{index % 28 + 1:02}"} for index, record in enumerate(visits)
    ]
    requests["texts"] = {
        "records": dated,
        "text": ["colour"],
        "ignore": ["shop_id", "weight", "day"],
    }
    with Server(backend.url) as server:
        for alias, request in requests.items():
            card = fit_records(server.client, target="label", **request)
            move_alias(server.client, alias, card["id"]).raise_for_status()
        return {alias: query_memberships(server.client, alias, QUERIES) for alias in requests}


def _dump_redis(client):
    """Return every key as JSON, which, unlike an RDB file, any Redis version can load."""
    readers = {
        "string": lambda key: b64encode(client.get(key)).decode(),
        "hash": lambda key: {
            field.decode(): text.decode() for field, text in client.hscan_iter(key)
        },
        "zset": lambda key: {field.decode(): score for field, score in client.zscan_iter(key)},
    }
    return {
        key_type: {key.decode(): read(key) for key in client.scan_iter(_type=key_type)}
        for key_type, read in readers.items()
    }


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    record_snapshot(CURRENT_SNAPSHOT)
