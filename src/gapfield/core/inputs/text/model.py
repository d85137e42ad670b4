"""Fits and applies the model of one text column.

A training row gets its scores from a regression that did not learn from the row's fold, so a
method sees scores as reliable as those of a query, and its validation sees no leak.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Indices, Ints, Singles, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.inputs.text.quantities import (
    count_quantities,
    extract_quantities,
    find_templates,
)
from gapfield.core.inputs.text.regression import LANE_COUNT, compute_logits, fit_regressions
from gapfield.core.inputs.text.terms import (
    SparseRows,
    TermVocabulary,
    extract_terms,
    normalize_case,
)
from gapfield.core.samples import Samples
from gapfield.core.validation.significance import is_associated
from gapfield.core.validation.splits import create_splits

MAX_TERMS = 2**17
MAX_WEIGHTS = 2**21
"""Bounds terms x classes."""
MAX_SCORES = 32
"""The scores of more classes are projected on this many principal components."""
MAX_TRAINING_CHARACTERS = 24_000_000
MAX_CHARACTERS_BY_CLASSES = 240_000_000
MAX_TRAINING_ROWS = 1_000_000
MAX_ROWS_BY_CLASSES = 8_000_000
"""A column beyond any of these four is learned from a sample of its rows."""
MAX_NGRAM_LENGTH = 100
"""Character n-grams do not help in a column whose mean length is greater."""
NGRAM_COST = 6
"""The ratio of terms with n-grams to terms without."""
BATCH_CHARACTERS = 250_000
MIN_Z_SCORE = 3.0
"""Of the held-out scores' covariance with the labels. A weaker column is noise."""
MIN_LENGTH_Z_SCORE = 5.0
MAX_TYPICAL_TEXTS, MIN_SUBJECTS_PER_TYPICAL_TEXT = 32, 10
MAX_EXPLAINED_WORDS = 10
TEMPORAL_FOLD_COUNT = 3
FULL_LANE = LANE_COUNT - 1


class Folds(NamedTuple):
    """The regressions to fit, one in each lane. `FULL_LANE` learns from all rows."""

    training_mask: Bools
    """Rows x lanes."""
    lanes: Indices
    """The lane that scores each row."""

    @classmethod
    def from_samples(cls, samples: Samples) -> Self:
        """With times, each row that validation may test is scored from earlier rows alone."""
        rng = np.random.default_rng(0)
        splits = [] if samples.times is None else create_splits(samples, TEMPORAL_FOLD_COUNT, rng)
        splits += create_splits(replace(samples, times=None), FULL_LANE - len(splits), rng)
        folds = cls(np.zeros((len(samples), LANE_COUNT), bool), np.full(len(samples), FULL_LANE))
        folds.training_mask[:, FULL_LANE] = True
        for lane, (train, test) in reversed([*enumerate(splits)]):
            folds.training_mask[train, lane], folds.lanes[test] = True, lane
        return folds

    def take(self, rows: Indices) -> "Folds":
        return Folds(self.training_mask[rows], self.lanes[rows])


class EncodedTexts(NamedTuple):
    inputs: Doubles
    """Texts x inputs: the class scores, the log length, and the quantities."""
    rarities: Doubles
    """What drift compares. Unlike the scores, it does not depend on the labels."""


@dataclass(frozen=True)
class TextModel:
    vocabulary: TermVocabulary
    use_ngrams: bool
    weights: Singles
    """Terms x scores x 1."""
    projection: Singles
    """Classes x scores, with orthonormal columns. It maps centered logits to scores and back."""
    templates: tuple[str, ...]
    typical_inputs: Doubles
    """The mean inputs of groups of similar training texts, in an order that keeps them close."""

    @classmethod
    def fit(cls, texts: Sequence[str], samples: Samples, folds: Folds) -> tuple[Self, EncodedTexts]:
        """Return the model, and the out-of-fold encoding of `texts`, one for each sample.

        A column that is independent of the labels gets a model whose score is always 0.
        """
        class_count, labeled = samples.space.class_count, np.flatnonzero(samples.labeled_mask)
        subjects = np.arange(len(samples)) if samples.groups is None else samples.groups
        lengths = np.array([len(texts[row]) for row in labeled.tolist()])
        max_characters = min(MAX_TRAINING_CHARACTERS, MAX_CHARACTERS_BY_CLASSES // class_count)
        use_ngrams = bool(lengths.sum() <= MAX_NGRAM_LENGTH * len(lengths))
        use_ngrams &= bool(NGRAM_COST * lengths.sum() <= max_characters)
        max_rows = min(MAX_TRAINING_ROWS, MAX_ROWS_BY_CLASSES // class_count)
        # The rows are in the order of their hashes, so the first ones are a random sample.
        rows = labeled[np.cumsum(lengths) <= max_characters][:max_rows]
        training_texts = [texts[row] for row in rows.tolist()]

        terms = extract_terms(training_texts, use_ngrams)
        max_terms = min(MAX_TERMS, MAX_WEIGHTS // class_count)
        subject_codes = np.unique(subjects[rows], return_inverse=True)[1]
        vocabulary = TermVocabulary.from_terms(terms, subject_codes, max_terms)
        vectors, _ = vocabulary.vectorize_terms(terms)
        term_counts = np.diff(terms.offsets).astype(np.float64)
        has_informative_length = is_associated(
            term_counts, samples.labels[rows], MIN_LENGTH_Z_SCORE
        )
        del terms
        row_costs = (_get_cost(class_count) * samples.row_weights[rows]).astype(np.float32)
        costs = folds.training_mask[rows] * row_costs[:, None]
        weights = fit_regressions(
            vectors, samples.labels[rows], costs, len(vocabulary), class_count
        )
        logits = compute_logits(vectors, weights, folds.lanes[rows])
        del vectors

        projection = _fit_projection(logits)
        templates = find_templates(training_texts, subject_codes)
        if not (templates or has_informative_length or _is_significant(logits, samples.take(rows))):
            weights[:] = 0
        weights = np.einsum("tcl,cs->tsl", weights, projection, order="C", optimize=True)
        model = cls(vocabulary, use_ngrams, weights, projection, templates, np.empty((0, 0)))
        encoded = model.encode_texts(texts, folds.lanes)
        group_count = len(np.unique(subjects)) // MIN_SUBJECTS_PER_TYPICAL_TEXT
        typical_inputs = model._average_inputs(encoded.inputs, group_count)
        full_weights = np.ascontiguousarray(weights[:, :, FULL_LANE:])
        return replace(model, weights=full_weights, typical_inputs=typical_inputs), encoded

    @property
    def score_count(self) -> int:
        return len(self.projection.T)

    @property
    def input_count(self) -> int:
        return self.score_count + 1 + count_quantities(self.templates)

    @property
    def is_informative(self) -> bool:
        return bool(self.templates or self.weights.any())

    def encode_texts(self, texts: Sequence[str], lanes: Indices | None = None) -> EncodedTexts:
        lanes = np.zeros(len(texts), np.int64) if lanes is None else lanes
        encoded = EncodedTexts(np.empty((len(texts), self.input_count)), np.empty(len(texts)))
        for batch in _split_batches(texts):
            terms = extract_terms(texts[batch], self.use_ngrams)
            vectors, encoded.rarities[batch] = self.vocabulary.vectorize_terms(terms)
            scores = compute_logits(vectors, self.weights, lanes[batch])
            encoded.inputs[batch, : self.score_count] = scores
            encoded.inputs[batch, self.score_count] = np.log(np.diff(terms.offsets))
        if self.templates:
            start = self.score_count + 1
            encoded.inputs[:, start:] = extract_quantities(texts, self.templates)
        return encoded

    def find_typical_ranks(self, inputs: Doubles) -> Indices:
        """Return the nearest row of `typical_inputs` to each text, by the scores."""
        typical = self.typical_inputs[:, : self.score_count]
        similarities = inputs[:, : self.score_count] @ typical.T - (typical**2).sum(axis=1) / 2
        ranks: Indices = similarities.argmax(axis=1)
        return ranks

    def _average_inputs(self, inputs: Doubles, group_count: int) -> Doubles:
        if not len(inputs):
            return np.zeros((1, self.input_count))
        logits = inputs[:, : self.score_count] @ self.projection.T
        top_classes = logits.argmax(axis=1)
        # Alternating directions put the weakest texts of two classes next to each other.
        strengths = logits.max(axis=1) * np.where(top_classes % 2, 1, -1)
        ordered = inputs[np.lexsort((strengths, top_classes))]
        group_count = min(max(group_count, 1), MAX_TYPICAL_TEXTS)
        starts = np.arange(group_count) * len(inputs) // group_count
        counts = np.add.reduceat(~np.isnan(ordered), starts, dtype=np.int64)
        means = np.add.reduceat(np.nan_to_num(ordered), starts) / counts.clip(1)
        return np.where(2 * counts > len(inputs) / group_count, means, np.nan)

    def explain_text(self, text: str, class_code: int) -> list[tuple[str, float]]:
        """Return the words of `text` that move the log odds of a class most, strongest first."""
        terms = extract_terms([text], self.use_ngrams, with_spans=True)
        columns = self.vocabulary.find_columns(terms)
        vectors, _ = self.vocabulary.vectorize_terms(terms)
        occurrence_values = _compute_occurrence_values(vectors, columns, len(self.vocabulary))
        class_count = len(self.projection)
        direction = self.projection[class_code] * class_count / (class_count - 1)
        normalized = normalize_case(text)
        by_character = np.zeros(len(normalized))
        for index in np.flatnonzero(columns >= 0).tolist():
            start, end = terms.spans[index]
            log_odds = occurrence_values[index] * (self.weights[columns[index], :, 0] @ direction)
            by_character[start:end] += log_odds / max(end - start, 1)
        return _select_words(
            text if len(text) == len(normalized) else normalized,
            {(start, end) for start, end in terms.spans[:-1].tolist()},
            by_character,
        )[:MAX_EXPLAINED_WORDS]

    @property
    def arrays(self) -> Arrays:
        return {
            "hashes": self.vocabulary.hashes,
            "idf": self.vocabulary.idf,
            "settings": np.array([self.vocabulary.max_common_idf, self.use_ngrams]),
            "weights": self.weights,
            "projection": self.projection,
            "templates": np.array([*map(ord, "\n".join(self.templates))], np.int32),
            "typical_inputs": self.typical_inputs,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str, class_count: int) -> Self:
        hashes = validate_array(arrays, prefix + "hashes", np.int64, (None,), bounds=(0, 2**63))
        projection = validate_array(arrays, prefix + "projection", np.float32, (class_count, None))
        shape = (len(hashes), projection.shape[1], 1)
        weights = validate_array(arrays, prefix + "weights", np.float32, shape, bounds=(-1e6, 1e6))
        idf = validate_array(arrays, prefix + "idf", np.float32, shape[:1], bounds=(0, 100))
        settings = validate_array(arrays, prefix + "settings", np.float64, (2,), bounds=(0, 100))
        codes = validate_array(
            arrays, prefix + "templates", np.int32, (None,), bounds=(0, 0x10FFFF)
        )
        templates = tuple("".join(map(chr, codes)).split())
        input_count = shape[1] + 1 + count_quantities(templates)
        typical_inputs = validate_array(
            arrays, prefix + "typical_inputs", np.float64, (None, input_count), allow_nan=True
        )
        if len(hashes) > MAX_TERMS or not typical_inputs.size:
            raise DamagedModelError(f"The arrays '{prefix}*' have invalid sizes.")
        vocabulary = TermVocabulary(hashes, idf, float(settings[0]))
        return cls(
            vocabulary,
            bool(settings[1]),
            weights,
            projection,
            templates,
            typical_inputs,
        )


def _get_cost(class_count: int) -> float:
    """Return the regression's C. With more classes, each has fewer rows to overcome the penalty."""
    return float(np.clip(class_count / 3, 1, 8))


def _fit_projection(logits: Singles) -> Singles:
    class_count = logits.shape[1]
    if class_count == 2:
        return np.array([[-1], [1]], np.float32) / np.float32(math.sqrt(2))
    if class_count <= MAX_SCORES:
        return np.eye(class_count, dtype=np.float32)
    components = np.linalg.eigh(logits.T.astype(np.float64) @ logits)[1]
    return np.array(components[:, : -MAX_SCORES - 1 : -1], np.float32, order="C")


def _is_significant(logits: Singles, samples: Samples) -> bool:
    if not len(samples):
        return False
    centered = logits - logits.mean(axis=0)
    products = centered[np.arange(len(samples)), samples.labels] - centered @ samples.class_prior
    return bool(products.sum() > MIN_Z_SCORE * np.linalg.norm(products - products.mean()))


def _split_batches(texts: Sequence[str]) -> Iterator[slice]:
    """Yield slices of about `BATCH_CHARACTERS`, which bounds the memory of their terms."""
    if sum(map(len, texts)) <= BATCH_CHARACTERS:
        yield slice(None)
        return
    batch_indices = np.cumsum([*map(len, texts)]) // BATCH_CHARACTERS
    starts = np.flatnonzero(np.diff(batch_indices, prepend=-1)).tolist()
    yield from (slice(*bounds) for bounds in pairwise([*starts, len(texts)]))


def _compute_occurrence_values(vector: SparseRows, columns: Ints, term_count: int) -> Doubles:
    """Divide each term's TF-IDF value among its occurrences."""
    values = np.zeros(term_count + 1)
    values[vector.columns] = vector.values
    _, inverse, counts = np.unique(columns, return_inverse=True, return_counts=True)
    occurrence_values: Doubles = values[columns] / counts[inverse]
    return occurrence_values


def _select_words(
    text: str, spans: set[tuple[int, int]], by_character: Doubles
) -> list[tuple[str, float]]:
    """Sum the characters' log odds by word. Without spaces, a pair of characters is a word too."""
    totals = np.cumsum([0, *by_character])
    candidates = sorted(
        (-abs(totals[end] - totals[start]), start, end)
        for start, end in spans
        if not any((start, middle) in spans for middle in range(start + 1, end))
        or (end - start == 2 and text[start:end].isalpha())
    )
    used_mask, log_odds = np.zeros(len(text), bool), Counter[str]()
    spellings: dict[str, str] = {}
    for strength, start, end in candidates:
        if strength and not used_mask[start:end].any():
            used_mask[start:end] = True
            word = spellings.setdefault(text[start:end].casefold(), text[start:end])
            log_odds[word] += totals[end] - totals[start]
    return sorted(
        ((word, float(total)) for word, total in log_odds.items()), key=lambda item: -abs(item[1])
    )
