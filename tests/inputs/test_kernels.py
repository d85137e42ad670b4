"""The text and date kernels against naive references."""

import re
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression

from gapfield.core.inputs.datetimes import (
    HOUR,
    INTERVAL,
    MONTH_DAY,
    SEASON,
    TREND,
    WEEKDAY,
    fill_date_inputs,
    plan_date_inputs,
)
from gapfield.core.inputs.text import regression
from gapfield.core.inputs.text.terms import TermVocabulary, extract_terms
from tests.tickets import generate_tickets

TEXTS = [
    "The pump's seal, the SEAL!",
    "pumping",
    "",
    "?!",
    "E11.9",
    "泵漏水 了 ok",
    "Straße 5€",
    "\ud800",
]


def extract_naive_terms(text, use_ngrams):
    words = re.findall(r"[\u3400-\u9fff€]|[^\W_\u3400-\u9fff]+", text.casefold())
    terms = [("text", *words), *(("pair", *pair) for pair in pairwise(words))]
    for word in words:
        terms.append(("word", word))
        padded = f"^{word}$"
        if use_ngrams and not re.match("[\u3400-\u9fff€]", word):
            terms += [
                ("ngram", padded[start : start + length])
                for start in range(len(word))
                for length in range(2 if start == 0 else 3, 5)
                if start + length <= len(padded)
            ]
        elif len(word) > 5:
            terms.append(("word", word[:5]))
    return terms


def build_matrix(rows, term_count):
    shape = (len(rows.offsets) - 1, term_count)
    return csr_matrix((rows.values, rows.columns, rows.offsets), shape)


@pytest.mark.parametrize("use_ngrams", [False, True])
def test_vectors_match_naive_tf_idf(use_ngrams):
    texts = TEXTS * 3 + [record["note"] for record in generate_tickets(30, 0)]
    counts = [Counter(extract_naive_terms(text, use_ngrams)) for text in texts]
    frequencies = Counter(term for row in counts for term in row)
    known = [term for term, count in frequencies.items() if count >= 3]
    idf = 1 + np.log(len(texts) / np.array([frequencies[term] for term in known]))
    expected = (
        np.array([[row[term] and 1 + np.log(row[term]) for term in known] for row in counts]) * idf
    )
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)

    terms = extract_terms(texts, use_ngrams)
    vocabulary = TermVocabulary.from_terms(terms, np.arange(len(texts)), 10_000)
    actual = build_matrix(vocabulary.vectorize_terms(terms)[0], len(vocabulary)).toarray()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-5)


def test_vocabulary_counts_subjects_and_respects_size():
    terms = extract_terms(["secret shared"] * 4 + ["shared"] * 2, False)
    vocabulary = TermVocabulary.from_terms(terms, np.array([0, 0, 1, 1, 2, 3]), 100)
    assert (vocabulary.find_columns(extract_terms(["secret"], False)) == -1).all()
    assert (vocabulary.find_columns(extract_terms(["shared"], False)) >= 0).any()
    assert len(TermVocabulary.from_terms(terms, np.arange(6), 2)) == 2


def test_each_lane_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(regression, "EPOCH_COUNT", 60)
    terms = extract_terms([record["note"] for record in generate_tickets(90, 1)], False)
    vocabulary = TermVocabulary.from_terms(terms, np.arange(90), 10_000)
    rows, labels = vocabulary.vectorize_terms(terms)[0], np.arange(90, dtype=np.int32) % 3
    # Each lane drops whole triples of rows, so the classes stay balanced and have no offset.
    costs = (np.arange(90)[:, None] // 3 % 8 != np.arange(8)).astype(np.float32) * 2
    weights = regression.fit_regressions(rows, labels, costs, len(vocabulary), 3)
    matrix = build_matrix(rows, len(vocabulary)).astype(np.float64)
    for lane in (0, 7):
        reference = LogisticRegression(fit_intercept=False, tol=1e-8).fit(
            matrix, labels, costs[:, lane]
        )
        logits = regression.compute_logits(rows, weights, np.full(90, lane))
        np.testing.assert_allclose(logits, reference.decision_function(matrix), atol=1e-3)


def test_date_inputs_match_the_calendar():
    seconds = np.random.default_rng(0).integers(-(10**9), 2 * 10**9, (200, 2))
    values = np.where(np.arange(400).reshape(200, 2) % 7, seconds / 86_400, np.nan)
    plan = plan_date_inputs(values, [0, 1])
    inputs = np.empty((200, len(plan.operations)))
    fill_date_inputs(values, plan, inputs)
    assert sorted(plan.operations) == sorted(
        [TREND, SEASON, MONTH_DAY, WEEKDAY, HOUR] * 2 + [INTERVAL]
    )
    for index, (operation, (first, second)) in enumerate(
        zip(plan.operations, plan.parents.T, strict=True)
    ):
        for row, actual in enumerate(inputs[:, index]):
            time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=int(seconds[row, first]))
            if np.isnan(values[row, [first, second]]).any():
                assert np.isnan(actual)
            elif operation == SEASON:
                assert abs((actual - time.timetuple().tm_yday + 183) % 365.2425 - 182) < 2
            else:
                assert (
                    actual
                    == {
                        TREND: np.clip(seconds[row, first], *plan.bounds[index]),
                        WEEKDAY: time.weekday(),
                        MONTH_DAY: time.day,
                        HOUR: 3_600 * time.hour + 60 * time.minute + time.second,
                        INTERVAL: seconds[row, first] - seconds[row, second],
                    }[operation]
                )
