import gzip
import io
import json
import random
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import pytest

from gapfield.app.formats.registry import read_body
from gapfield.core.errors import InputError, LimitError
from gapfield.core.table.limits import Limits
from tests.tables import (
    LIMITS,
    bind_queries,
    get_feature_values,
    make_dataset,
    make_patient_frame,
    make_raw_table,
    write_to_bytes,
)


def to_r_csv(frame):
    def format_cell(value):
        if isinstance(value, str):
            return '"' + value.replace('"', '""') + '"'
        if isinstance(value, bool):
            return str(value).upper()
        return "NA" if pd.isna(value) else f"{value:.15g}"

    rows = [["", *frame], *([str(row + 1), *cells] for row, *cells in frame.itertuples())]
    return "".join(",".join(map(format_cell, row)) + "\n" for row in rows).encode()


def to_german_excel_csv(frame):
    frame = frame.assign(smoker=frame.smoker.map({True: "WAHR", False: "FALSCH"}))
    text = frame.to_csv(sep=";", decimal=",", float_format="%.15G", index=False)
    return text.replace("\n", "\r\n").encode("cp1252")


def to_json(document):
    return json.dumps(document).encode()


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


WRITERS = {
    "pandas": lambda frame: write_to_bytes(frame.to_csv),
    "r": to_r_csv,
    "excel": to_german_excel_csv,
    "unicode text": lambda frame: frame.to_csv(sep="\t", index=False).encode("utf-16"),
    "gzip": lambda frame: gzip.compress(write_to_bytes(frame.to_csv, index=False)),
    "xlsx": lambda frame: write_to_bytes(frame.to_excel, index=False, float_format="%.15g"),
    "parquet": lambda frame: write_to_bytes(frame.to_parquet, index=True),
    "feather": lambda frame: write_to_bytes(frame.to_feather),
    "polars feather": lambda frame: write_to_bytes(
        pl.from_pandas(frame).write_ipc, compression="zstd"
    ),
    "zip": lambda frame: build_zip(
        {"a/rows.csv": write_to_bytes(frame.to_csv), "__MACOSX/a/._rows.csv": b"", "README.md": b""}
    ),
    "zipped text": lambda frame: build_zip(
        {"rows.txt": write_to_bytes(frame.to_csv), "LICENSE": b"free"}
    ),
    "records": lambda frame: to_json(frame.to_dict("records")),
    "columns": lambda frame: to_json(frame.to_dict()),
    "index": lambda frame: to_json(frame.to_dict("index")),
    "named rows": lambda frame: to_json(frame.rename(index="row {}".format).to_dict("index")),
    "lists": lambda frame: to_json(frame.to_dict("list")),
    "split": lambda frame: to_json(frame.to_dict("split")),
    "lines": lambda frame: b"\n".join(map(to_json, frame.to_dict("records"))),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("seed", range(3))
def test_all_formats_give_same_dataset_and_queries(writer, seed):
    frame = make_patient_frame(seed)
    records, data = frame.to_dict("records"), WRITERS[writer](frame)
    dataset = make_dataset(records)
    assert make_dataset(data).version == dataset.version
    expected = bind_queries(dataset.schema, records).values
    np.testing.assert_allclose(bind_queries(dataset.schema, data).values, expected, rtol=1e-14)


@pytest.mark.parametrize("writer", WRITERS)
def test_corrupt_file_is_read_or_rejected(writer):
    data, rng = WRITERS[writer](make_patient_frame(row_count=8)), random.Random(0)
    datasets = []
    for _ in range(60):
        start = rng.randrange(len(data))
        corrupt_data = data[:start] + rng.randbytes(2) + data[start + rng.choice([0, 2, 9999]) :]
        with suppress(InputError):
            datasets.append(make_dataset(corrupt_data))
    assert len(datasets) < 60
    assert all(len(dataset) <= 9 for dataset in datasets)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["±", "Ü", "°C", "ÄÖÜ", "naïve €"])
def test_short_file_is_decoded(encoding, word):
    assert get_feature_values(make_dataset(f"x,y\n{word},0\n1a,1\n".encode(encoding)), "x") == [
        "1a",
        word,
    ]
    # Statistical detection misreads these: a symbol comes first, or makes up most of the text.
    assert list(make_raw_table((f"{word},y\n" + f"{word},1\n" * 40).encode(encoding)).columns) == [
        word,
        "y",
    ]
    records = json.dumps([{"x": word}], ensure_ascii=False)
    assert make_raw_table(records.encode(encoding)).columns == {"x": [word]}


@pytest.mark.parametrize(
    "content_type",
    [None, "application/x-www-form-urlencoded", "application/vnd.ms-excel", "text/csv; charset=x"],
)
@pytest.mark.parametrize("text", ["x,y\n1,a\n", '[{"x": 1, "y": "a"}]'])
def test_generic_or_wrong_content_type_is_ignored(content_type, text):
    assert list(make_raw_table(text, content_type=content_type).columns) == ["x", "y"]


def test_request_object_is_returned_unchanged():
    for request in (
        {"records": [{"x": 1}], "keep": ["x"]},
        {"records": {"x": 1}},
        {"like": "m"},
        {},
    ):
        assert read_body(to_json(request), LIMITS.training) == request


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf", "empty"),
        (b"x,y\n\x81,1\n", "not text in UTF-8"),
        (b'{"x": 1}\n{"x": 2}\n[3]', "Line 3: Expected an object"),
        (b"% a comment\n\n@RELATION labor\n", "ARFF"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "old Excel"),
        (gzip.compress(b"x,y\n1,2\n")[:-6], "gzip"),
        (build_zip({"a.csv": b"x", "b.csv": b"x"}), "holds 'a.csv', 'b.csv'"),
        (build_zip({"a.zip": build_zip({"a.csv": b"x"})}), "not a workbook"),
        (b"ARROW1\0\0 and no more", "Feather"),
        (b"PAR1 and no more", "Parquet"),
        (b"PK\x03\x04 and no more", "workbook"),
        (b'[{"x": "\\ud800"}]', "JSON cannot be read"),
        (b'// exported\n[{"x": 1, "y": 2}]', "JSON below a comment"),
        (b'```json\n{"x": 1}\n```', "code fence"),
        (b"[" * 100_000, "JSON cannot be read"),
        (b'{"x": 1}\n{"x": 2}\n{"x": \n', "Line 3"),
        (b'{"columns": ["x", "x"], "data": [[1, 2]]}', "same name"),
        (b'{"columns": ["x", "y"], "data": [[1]]}', "different lengths"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_states_cause(data, message):
    with pytest.raises(InputError, match=message):
        make_raw_table(data)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("limit", ["max_fit_bytes", "max_rows", "max_columns", "max_cells"])
def test_all_formats_enforce_all_limits(writer, limit):
    with pytest.raises(LimitError, match=f"^The limit is 4 .* {limit.upper()}$"):
        make_raw_table(
            WRITERS[writer](make_patient_frame()), Limits(**{limit: 4}, advice="{}").training
        )


@pytest.mark.parametrize(
    "write",
    [
        lambda frame: write_to_bytes(frame.to_feather, compression="zstd"),
        lambda frame: write_to_bytes(frame.to_feather, compression="lz4"),
        lambda frame: write_to_bytes(frame.assign(x=frame.x.map(lambda text: [text])).to_parquet),
        lambda frame: build_zip({"rows.csv": write_to_bytes(frame.to_csv)}),
    ],
)
def test_decompression_bomb_is_rejected(write):
    data = write(pd.DataFrame({"x": ["w" * 10_000] * 200, "y": 1}))
    assert len(data) < 10**5
    with pytest.raises(LimitError, match="bytes in a table"):
        make_raw_table(data, Limits(max_fit_bytes=10**6).training)


@pytest.mark.parametrize("write", ["to_csv", "to_excel", "to_parquet"])
def test_keep_accepts_unnamed_index_and_other_case(write):
    frame = make_patient_frame().assign(id=range(40)).rename(index="row {}".format)
    schema = make_dataset(frame.to_dict("records")).schema
    data = write_to_bytes(getattr(frame.rename(columns={"id": "ID"}), write))
    kept = bind_queries(schema, data, keep=["Unnamed: 0", "id"]).kept
    assert [str(cells[7].as_py()) for cells in kept.values()] == ["row 7", "7"]
