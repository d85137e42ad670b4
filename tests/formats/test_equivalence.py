"""One table gives each record one answer: in every format, alone, in a batch and in a stream."""

import json
import random

import numpy as np
import pandas as pd
import pytest

from gapfield.app.formats import columnar, streaming
from gapfield.core.errors import InputError
from gapfield.core.estimator.frames import read_frame
from gapfield.core.model.fitting import prepare_fit
from gapfield.core.options import QueryRules, TableRules
from tests.tables import LIMITS, make_dataset, make_raw_table, write_to_bytes

AMOUNTS = [0.5, 2.25, 7.125, 18.0, 33.5, 41.75, 50.0, 64.2, 70.5, 88.0, 91.25, 95.5, 99.1]
EUROS = [f"{amount * 20:,.2f} €".translate(str.maketrans(",.", ".,")) for amount in AMOUNTS]
# For each column: its training cells, and further sets of cells that queries draw from.
COLUMNS = {
    "rate": (AMOUNTS, [["27.5%", "27.5"], ["1,250", "1,5", "3"], ["1.250", "n/a"]]),
    "sales": ([30 * amount for amount in AMOUNTS], [["1,250", "1,5", "3"], ["1,250.5", "1,250"]]),
    "share": ([f"{amount}%" for amount in AMOUNTS], [[0.42, 42.0], ["0,5%", "0.5", "42"]]),
    "price": (EUROS, [["1.250", "1,250", "3,5"], ["1.250", "2.5"], [7.125, 1250.0], ["1.125 €"]]),
    "flag": ([0, 1], [[True, False], ["t", "N", "yes", "0"]]),
    "member": ([True, False], [[0, 1], ["Y", "f", "WAHR", "?"]]),
    "city": (["Bern", "Zürich", "nan", "?"], [["BERN", "NULL", "NA", "Basel", " Zürich"]]),
    "code": (["401", "038", "V58", "E849", "250.8"], [[401.0, 38.0, 250.8], ["250,8", "v58"]]),
    "score": ([*AMOUNTS, -999.0, -999.0], [["-999", "-999.0", "None", "."]]),
    "wait": ([f"0:{minute}:15" for minute in range(10, 30)], [["12 min", "PT1M", "90"], [90.0]]),
    "seen": (
        [f"{day}/03/2024" for day in range(5, 28)],
        [["03/02/2024", "13/02/2024"], ["03/02/2024", "02/13/2024"], ["2024-02-03", "NA"]],
    ),
}
WRITERS = {
    "csv": lambda frame: write_to_bytes(frame.to_csv, index=False),
    "json": lambda frame: json.dumps(frame.to_dict("records")).encode(),
    "jsonl": lambda frame: "\n".join(map(json.dumps, frame.to_dict("records"))).encode(),
    "parquet": lambda frame: write_to_bytes(frame.to_parquet, index=False),
    "xlsx": lambda frame: write_to_bytes(frame.to_excel, index=False),
}
RULES = QueryRules(keep=["row"])
FILLER_ROW_COUNT = 250
"""More than the rows from which a reader infers a file's layout."""


def draw_frame(rng, cells_by_name, row_count):
    columns = {
        name: rng.choices([*cells, None], k=row_count) for name, cells in cells_by_name.items()
    }
    return pd.DataFrame(columns | {"row": range(row_count)}, dtype=object)


def predict_in_all_formats(model, frame, path, is_stream):
    """Yield each format's name, with its encoded values and memberships, or its `InputError`."""

    def bind_file(name):
        data, options = (
            WRITERS[name](frame),
            {"file_name": f"x.{name}", "expected": model.binder.names},
        )
        if name == "json":
            return [model.bind_queries(json.loads(data), RULES, LIMITS)]
        if not is_stream:
            return [model.bind_queries(make_raw_table(data, **options), RULES, LIMITS)]
        path.write_bytes(data)
        tables = (table for table, _ in streaming.read_batches(path, LIMITS.queries, **options))
        return model.binder.bind_batches(tables, RULES)

    def bind_frame(_):
        return [model.bind_queries(read_frame(frame).to_table(), RULES, LIMITS)]

    for name, bind in (dict.fromkeys(WRITERS, bind_file) | {"frame": bind_frame}).items():
        try:
            parts = [
                np.hstack([item.values, model.predict_memberships(item)]) for item in bind(name)
            ]
            yield name, np.concatenate(parts)
        except InputError as error:
            yield name, error


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(COLUMNS)))
def test_record_gets_one_answer_or_a_refusal_that_names_the_cause(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_CHARACTERS", 1_000)
    monkeypatch.setattr(columnar, "_MAX_STREAM_BATCH_ROWS", 100)
    rng, varied_name = random.Random(seed), list(COLUMNS)[seed % len(COLUMNS)]
    usual_cells = {name: COLUMNS[name][0] for name in [varied_name, *rng.sample([*COLUMNS], 2)]}
    training = draw_frame(rng, usual_cells, 90).drop(columns="row").assign(y=["a", "b", "?"] * 30)
    job = prepare_fit(read_frame(training).to_table(), TableRules("y"), LIMITS, method="fwpd")
    versions = {make_dataset(write(training)).version for write in WRITERS.values()}
    assert versions == {job.dataset.version}
    model, path = job.run(), tmp_path / "queries"

    for cells in [usual_cells[varied_name], *COLUMNS[varied_name][1]]:
        frame = draw_frame(rng, usual_cells, len(cells[:4])).assign(**{varied_name: cells[:4]})
        filler = draw_frame(rng, dict.fromkeys(usual_cells, ()), FILLER_ROW_COUNT)
        long_frame = pd.concat([frame[:1], filler, frame[1:]])
        long_rows = [0, *range(FILLER_ROW_COUNT + 1, len(long_frame))]
        # Each case has a table, the records in it, and their row indices there.
        records = range(len(frame))
        cases = [(frame, records, records), (long_frame, records, long_rows)]
        cases += [(frame[record : record + 1], [record], [0]) for record in records]
        answers = {}
        for table, case_records, rows in cases:
            for name, result in predict_in_all_formats(model, table, path, table is long_frame):
                context = f"{name}, {len(table)} rows: {frame.to_dict('records')}"
                if isinstance(result, InputError):
                    # As text, even a training cell such as 7.125 can be ambiguous.
                    is_text = name in ("csv", "xlsx")
                    assert is_text or cells is not usual_cells[varied_name], f"{context}: {result}"
                    assert result.cells[0].field in usual_cells, context
                    assert result.cells[0].message.split(" (line")[0] in result.detail, context
                    continue
                for record, row in zip(case_records, rows, strict=True):
                    expected = answers.setdefault(record, result[row])
                    np.testing.assert_allclose(result[row], expected, atol=1e-6, err_msg=context)
