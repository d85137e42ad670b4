"""Models of tables with text and dates."""

import io
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest

from gapfield import GapfieldClassifier
from gapfield.core.errors import DamagedModelError, InputError
from gapfield.core.inputs.text.model import MAX_SCORES, Folds
from gapfield.core.methods import METHODS
from gapfield.core.model.fitted_model import Model
from gapfield.core.model.fitting import prepare_fit
from gapfield.core.model.predictions import build_explanations
from gapfield.core.model.reports import build_drift_report, evaluate_model
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.encoders.text import MAX_TEXT_LENGTH
from gapfield.core.table.training import revise_dataset
from gapfield.core.validation.splits import create_splits
from tests.tables import (
    LIMITS,
    get_column_kinds,
    get_warning_codes,
    make_column_dataset,
    make_dataset,
    make_raw_table,
)
from tests.tickets import generate_note, generate_tickets

TRAINING, TEST = generate_tickets(800, 0), generate_tickets(400, 1)
NOTES = [record["note"] for record in TRAINING[:100]]


def fit_model(source, method=None, **rules):
    return prepare_fit(
        make_raw_table(source), TableRules("y", **rules), LIMITS, method=method
    ).run()


@cache
def get_model(method="auto"):
    return fit_model(TRAINING, method)


def bind_queries(model, source, **rules):
    records = source if isinstance(source, list) else make_raw_table(source, LIMITS.queries)
    return model.bind_queries(records, QueryRules(**rules), LIMITS)


def predict_memberships(model, source):
    return model.predict_memberships(bind_queries(model, source))


def compute_accuracy(model, records):
    labels = np.array(model.schema.classes)[predict_memberships(model, records).argmax(axis=1)]
    return np.mean(labels == [record["y"] for record in records])


def explain_record(model, record, about=None):
    return build_explanations(model.predict(bind_queries(model, [record])), False, about)[0]


def get_leaks(model):
    return {notice.field for notice in model.card.warnings if notice.code == "possible_leak"}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_from_text_and_dates(method):
    model = get_model(method)
    kinds = {feature.name: feature.kind for feature in model.card.features}
    assert kinds == {"note": "text", "opened": "datetime", "due": "datetime"}
    assert compute_accuracy(model, TEST) > 0.75
    assert abs(model.card.validation.accuracy - compute_accuracy(model, TEST)) < 0.07
    assert all(feature.importance > 0.01 for feature in model.card.features[:2])
    restored = Model.from_file(model.to_file())
    assert (predict_memberships(restored, TEST) == predict_memberships(model, TEST)).all()


def test_weekday_and_interval_move_memberships():
    monday, saturday, waiting = predict_memberships(
        get_model(),
        [
            {"opened": "2023-03-06", "due": "2023-03-11"},
            {"opened": "2023-03-04", "due": "2023-03-09"},
            {"opened": "2023-03-06", "due": "2023-05-01"},
        ],
    )[:, 1]
    assert monday + 0.15 < min(saturday, waiting)


def test_prediction_is_independent_of_batch():
    model, records = get_model(), [TEST[0], {}, {"note": TEST[1]["note"]}, {"due": "2023-01-01"}]
    batches = [bind_queries(model, [record]) for record in records]
    together = predict_memberships(model, records)
    np.testing.assert_allclose(
        np.vstack(model.predict_batch_memberships(batches)), together, atol=1e-6
    )
    assert [queries.observed[0] for queries in batches] == [3, 0, 1, 1]


@pytest.mark.parametrize(
    "cell",
    [
        "2023-03-04 22:30:00",
        "2023-03-05T00:30:00+02:00",
        "2023-03-04T17:30-0500",
        "4 Mar 2023 22:30",
        "March 4, 2023 10:30 PM",
        "04.03.2023 22:30",
        "2023年3月4日 22:30",
        44_989.9375,
        "44989.9375",
        1_677_969_000,
        1_677_969_000_000,
    ],
)
def test_same_instant_gives_same_memberships(cell):
    expected = predict_memberships(get_model(), [{"opened": "2023-03-04T22:30:00Z"}])
    queries = bind_queries(get_model(), [{"opened": cell}])
    assert not queries.notices
    assert (get_model().predict_memberships(queries) == expected).all()


@pytest.mark.filterwarnings("ignore:.epoch. date format")
@pytest.mark.parametrize("writer", ["to_csv", "to_excel", "to_parquet", "to_json"])
def test_formats_give_same_dataset(writer):
    frame = pd.DataFrame(TRAINING[:100]).rename(columns={"opened": "opened_at", "due": "due_date"})
    expected = make_dataset(frame.to_dict("records")).version
    frame, file = (
        frame.astype({"opened_at": "datetime64[ms]", "due_date": "datetime64[ms]"}),
        io.BytesIO(),
    )
    options = (
        {"orient": "records", "date_format": "epoch"} if writer == "to_json" else {"index": False}
    )
    getattr(frame, writer)(file, **options)
    assert make_dataset(file.getvalue()).version == expected


def test_later_records_are_ordinary():
    model, records = get_model(), generate_tickets(400, 2, "2031-06-02", day_count=7)
    assert model.predict(bind_queries(model, records)).notices == ()
    assert compute_accuracy(model, records) > 0.72


def test_drift_flags_changed_text_and_lost_dates():
    model = get_model()
    for records, expected in [
        (TRAINING, []),
        (TEST, []),
        ([record | {"note": "la pompe est en panne"} for record in TEST], ["note"]),
        ([record | {"due": None} for record in TEST], ["due"]),
    ]:
        assert build_drift_report(model, [bind_queries(model, records)]).drifted == expected


def test_evaluation_recognizes_training_rows_and_masks_text():
    report = evaluate_model(get_model(), TRAINING, QueryRules(), LIMITS, levels=[0, 1])
    assert "training_rows" in [notice.code for notice in report.warnings]
    assert report.log_loss == report.curve[0].log_loss < report.curve[1].log_loss


def test_explanation_has_one_entry_per_column_and_terms():
    explanation = explain_record(
        get_model(), {"note": "bart Outage dosk", "opened": "2023-03-04"}, "urgent"
    )
    evidence = {entry["feature"]: entry for entry in explanation["evidence"]}
    assert evidence.keys() == {"note", "opened", "due"}
    assert evidence["note"]["terms"][0]["term"] == "Outage"
    assert evidence["note"]["terms"][0]["log_odds"] > 0
    assert [question["feature"] for question in explanation["ask_next"]] == ["due"]
    membership = explanation["memberships"]["urgent"]
    total = explanation["base_log_odds"] + sum(entry["log_odds"] for entry in evidence.values())
    assert total == pytest.approx(np.log(membership / (1 - membership)), abs=1e-4)
    questions = explain_record(get_model(), {"due": "2023-03-04"})["ask_next"]
    assert {item["feature"] for item in questions if item["gain"] > 0.05} == {"note", "opened"}


def test_script_without_spaces():
    rng, characters = np.random.default_rng(0), list("的一是在不了有和人这中大为上个国我以要他")
    notes = [
        "".join(rng.permutation([*rng.choice(characters, 8), ["退款", "款退"][row % 2]]))
        for row in range(300)
    ]
    model = fit_model({"note": notes, "y": [row % 2 for row in range(300)]}, "fwpd")
    assert model.card.validation.accuracy > 0.9
    explanation = explain_record(model, {"note": "我要退款了"}, 0)
    assert explanation["evidence"][0]["terms"][0]["term"] == "退款"


def test_word_of_two_subjects_cannot_be_confirmed():
    records = [record | {"who": row // 4} for row, record in enumerate(TRAINING)]
    records[:8] = [
        record | {"note": record["note"] + " zqxjv", "y": "urgent"} for record in records[:8]
    ]
    model = fit_model(records, "fwpd", group="who")
    used, unused = (bind_queries(model, [{"note": f"bart {word}"}]) for word in ("zqxjv", "vjxqz"))
    (index,) = used.texts
    assert (used.texts[index].inputs == unused.texts[index].inputs).all()
    assert b"zqxjv" not in pickle.dumps(model)


@pytest.mark.parametrize("method", ["auto", "fwpd"])
def test_random_words_change_nothing(method):
    rng = np.random.default_rng(0)
    noisy = fit_model([record | {"memo": generate_note(rng)} for record in TRAINING], method)
    actual = predict_memberships(noisy, [record | {"memo": generate_note(rng)} for record in TEST])
    np.testing.assert_allclose(actual, predict_memberships(get_model(method), TEST), atol=1e-6)


def test_subjects_do_not_leak_through_text():
    rng, subjects = np.random.default_rng(0), np.repeat(np.arange(150), 5)
    words, labels = rng.integers(60, size=(150, 6)), rng.integers(2, size=150)
    notes = [
        f"{generate_note(rng)} " + " ".join(f"w{n}x" for n in words[subject])
        for subject in subjects
    ]
    table = {"note": notes, "who": subjects.tolist(), "y": labels[subjects].tolist()}
    assert fit_model(table, "fwpd", group="who").card.validation.accuracy < 0.62


def test_tested_rows_are_scored_from_earlier_rows():
    times, labels = np.arange(500.0), np.arange(500, dtype=np.int32) % 2
    samples = Samples(
        np.zeros((500, 1)), labels, FeatureSpace(np.zeros(1, np.int32), 2), times=times
    )
    folds = Folds.from_samples(samples)
    assert not folds.training_mask[np.arange(500), folds.lanes].any()
    for split in create_splits(samples, 3, np.random.default_rng(1)):
        assert not folds.training_mask[split.test.min() :, folds.lanes[split.test]].any()


def test_leaking_text_and_interval_are_reported():
    records = [
        record
        | {
            "reply": f"{note} closed as {record['y']}",
            "closed": str(np.datetime64(record["due"]) + (9 if record["y"] == "urgent" else 2)),
        }
        for record, note in zip(TRAINING, NOTES * 8, strict=True)
    ]
    assert get_leaks(fit_model(records, "fwpd", text=["reply"])) == {"reply", "closed"}
    assert get_leaks(get_model()) == set()


def test_changing_table_is_validated_on_later_rows_unless_split_by_rows():
    records = sorted(generate_tickets(1_200, 3), key=lambda record: record["opened"])
    records = [
        record | {"y": "routine"} if row > 900 and row % 9 else record
        for row, record in enumerate(records)
    ]
    card, random_card = (
        fit_model(records, "fwpd").card,
        fit_model(records, "fwpd", split="rows").card,
    )
    assert (card.validation.split.by, card.validation.split.column) == ("time", "opened")
    assert [notice.code for notice in card.warnings] == ["changes_over_time"]
    assert (random_card.validation.split.by, random_card.warnings) == ("rows", [])
    assert card.id != random_card.id
    with pytest.raises(InputError, match="cannot be combined with 'time'"):
        fit_model(records, split="rows", time="opened")


def test_split_by_rows_keeps_duplicates():
    assert fit_model(TRAINING[:200] * 2, "fwpd", split="rows").card.validation.split.by == "rows"


def test_numbers_in_codes_keep_their_units():
    rng = np.random.default_rng(0)
    minutes, seasons, is_film = (
        rng.integers(20, 180, 600),
        rng.integers(1, 9, 600),
        rng.random(600) < 0.6,
    )
    cells = np.where(is_film, np.char.mod("%d min", minutes), np.char.mod("%d Seasons", seasons))
    model = fit_model(
        {"length": cells.tolist(), "y": np.where(is_film, minutes > 100, seasons > 4).tolist()}
    )
    queries = [{"length": cell} for cell in ("95 min", "107 min", "1 Season", "7 seasons")]
    assert predict_memberships(model, queries).argmax(axis=1).tolist() == [0, 1, 0, 1]


def test_many_classes_have_bounded_inputs():
    rng, labels = np.random.default_rng(0), np.arange(1_600) % 40
    notes = [
        generate_note(rng, [chr(0x3B1 + label % 20) * 2 + "xy"[label // 20] * 3])
        for label in labels
    ]
    model = fit_model({"note": notes, "y": [f"class {label}" for label in labels]}, "fwpd")
    assert model.predictor.inputs.parents.shape[1] == MAX_SCORES + 1
    assert model.card.validation.accuracy > 0.9


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", NOTES, "text"),
        (
            "name",
            [
                f"{first} {second}"
                for first in ("Red", "Old", "Big")
                for second in map("Town{}".format, "abcdefghij")
            ],
            "text",
        ),
        ("x", [f"{100 + row % 61}/{60 + row % 37}" for row in range(100)], "text"),
        (
            "postcode",
            [f"{'ENW'[row % 3]}{row % 19} {row % 7}{'ABDE'[row % 4]}H" for row in range(100)],
            "text",
        ),
        (
            "x",
            [f"{row * 2_654_435_761 % 2**32:08x}" for row in range(100)],
            "identifier or text: most values differ",
        ),
        (
            "x",
            [f"INV 2024 {row:04}" for row in range(100)],
            "identifier or text: most values differ",
        ),
        (
            "contact",
            [f"{note[:4]}{row % 70}@example.com" for row, note in enumerate(NOTES)],
            "identifier or text: most values differ",
        ),
        ("full name", [note[:14] for note in NOTES], "identifier or text: most values differ"),
        ("start_date", [45_000 + row % 50 for row in range(100)], "datetime"),
        ("date", [20_240_101 + row % 28 for row in range(100)], "datetime"),
        ("review_date", [2_010 + row % 9 for row in range(100)], "numeric"),
        ("price", [45_000 + row % 50 for row in range(100)], "numeric"),
    ],
)
def test_inferred_kind(name, cells, expected):
    assert get_column_kinds(make_column_dataset(cells, name))[name] == expected


def test_unreadable_dates_are_refused_only_if_declared():
    cells = [f"2024-01-{day:02}" for day in range(1, 29)] + ["soon", "2024-02-31"]
    assert get_warning_codes(make_column_dataset(cells)) == ["bad_values"]
    assert get_warning_codes(bind_queries(get_model(), [TEST[0] | {"due": "soon"}])) == [
        "bad_values"
    ]
    with pytest.raises(InputError, match="'soon' is not a date"):
        make_column_dataset(cells, datetime=["x"])


def test_ambiguous_dates_are_ignored_unless_declared():
    cells = [f"{row % 12 + 1:02}/{row % 11 + 1:02}/2024" for row in range(30)]
    dataset = make_column_dataset(cells)
    assert [column.name for column in dataset.schema.ignored] == ["x"]
    assert get_warning_codes(dataset) == ["ambiguous_dates"]
    with pytest.raises(InputError, match="ambiguous"):
        make_column_dataset(cells, datetime=["x"])


def test_query_follows_day_order_of_training():
    records = [
        record | {"due": f"{pd.Timestamp(record['due']):%d/%m/%Y}"} for record in TRAINING[:100]
    ]
    values = bind_queries(
        fit_model(records, "fwpd"), [{"due": "01/02/2023"}, {"due": "2023-02-01"}]
    ).values
    np.testing.assert_array_equal(values[0], values[1])


def test_texts_are_stored_appended_and_removed():
    records = [record | {"k": row} for row, record in enumerate(TRAINING[:60])]
    records[0] = records[0] | {"note": "private " * MAX_TEXT_LENGTH}
    stored = Dataset.from_bytes(make_dataset(records[:50], key="k").to_bytes())
    assert max(map(len, stored.texts.values())) == MAX_TEXT_LENGTH - 1
    revised = revise_dataset(stored, make_raw_table(records[50:]), [0], TableRules(), LIMITS)
    assert revised.version == make_dataset(records[1:], key="k").version
    assert b"private" not in revised.to_bytes()
    assert b"outage" not in make_dataset(records, ignore=["note"]).to_bytes()
    with pytest.raises(DamagedModelError):
        Dataset.from_bytes(stored.to_bytes().replace(b"outage", b"outagE"))


def test_damaged_input_arrays_are_rejected():
    file = get_model("fwpd").to_file()
    for name, array in file.arrays.items():
        if name.startswith(("text.", "dates.")) and array.size and "templates" not in name:
            damaged = np.full_like(array, -7 if array.dtype.kind == "i" else np.inf)
            with pytest.raises(DamagedModelError):
                Model.from_file(type(file)(file.metadata, {**file.arrays, name: damaged}))


def test_estimator_reads_time_zones():
    frame = pd.DataFrame(TRAINING[:200])
    frame["opened"] = pd.to_datetime(frame["opened"], utc=True)
    model = GapfieldClassifier("fwpd", text="note", datetime=["due"]).fit(frame, "y")
    shifted = frame.assign(opened=frame["opened"].dt.tz_convert("Asia/Tokyo"))
    assert (model.predict_proba(shifted) == model.predict_proba(frame)).all()


def test_length_of_text_is_learned():
    rng = np.random.default_rng(0)
    notes = [" ".join(generate_note(rng) for _ in range(3 + row % 2 * 2)) for row in range(200)]
    model = fit_model({"note": notes, "y": [row % 2 for row in range(200)]}, "fwpd")
    assert model.card.validation.accuracy > 0.95
