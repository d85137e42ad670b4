"""From texts to hashed terms, and from terms to sparse TF-IDF vectors.

The terms of a text are its words, its pairs of adjacent words, and the text as a whole. Each word
adds its stem or, in a column of short texts, its character n-grams, which match codes by their
prefixes and words despite a misspelling. In a script without spaces, each character is a word.
"""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Bytes, Indices, Ints, Singles
from gapfield.core.kernels.compiler import inlined, kernel

MIN_SUBJECTS_PER_TERM = 3
"""A rarer term is treated as unknown, so that no prediction reveals it in a subject's text."""
COMMON_TERM_SUBJECTS = 10
MIN_NGRAM, MAX_NGRAM = 2, 4
STEM_LENGTH = 5
SUBJECT_BITS = 20
"""The low bits of a term's hash are zero, which leaves room to sort terms with their subjects."""

SEPARATOR, LETTER, IDEOGRAPH = 0, 1, 2
_UNSPACED_SCRIPTS = (
    (0x0E00, 0x0FFF),  # Thai, Lao, Tibetan
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x3040, 0x30FF),  # Kana
    (0x3400, 0x9FFF),  # Han
    (0xAC00, 0xD7A3),  # Hangul has spaces, but attaches particles to its words.
)
u64 = np.uint64
_FNV_PRIME, _MIXER = u64(0x100000001B3), u64(0x9E3779B97F4A7C15)
_WORD_SEED, _NGRAM_SEED, _TEXT_SEED = u64(0xCBF29CE484222325), u64(0x27D4EB2F165667C5), u64(1)


class Terms(NamedTuple):
    """The terms of several texts, with repetitions."""

    hashes: Indices
    offsets: Indices
    """Where each text's terms start, and where the last ends."""
    spans: Ints
    """Terms x 2: the characters of the normalized text that each term comes from."""


class SparseRows(NamedTuple):
    offsets: Indices
    columns: Ints
    values: Singles


def normalize_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def extract_terms(texts: Sequence[str], use_ngrams: bool, with_spans: bool = False) -> Terms:
    texts = [*map(normalize_case, texts)]
    characters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    ends = np.cumsum([*map(len, texts)], dtype=np.int64)
    # An upper bound on the term count. Unused pages are never committed.
    capacity = (len(characters) + len(texts)) * (2 + use_ngrams * (MAX_NGRAM - MIN_NGRAM + 1))
    hashes, offsets = np.empty(capacity, np.int64), np.zeros(len(texts) + 1, np.int64)
    spans = np.empty((capacity * with_spans, 2), np.int32)
    _fill_terms(characters, ends, _classify_characters(), use_ngrams, Terms(hashes, offsets, spans))
    return Terms(hashes[: offsets[-1]], offsets, spans[: offsets[-1]])


@cache
def _classify_characters() -> Bytes:
    """Return the class of each code point below 2^16. The last entry applies to higher ones."""
    categories = [unicodedata.category(chr(code)) for code in range(2**16)]
    classes = np.array([category[0] in "LMN" for category in categories], np.uint8)
    for first, last in _UNSPACED_SCRIPTS:
        classes[first : last + 1] *= IDEOGRAPH
    classes[[category in ("Sc", "So") for category in categories]] = IDEOGRAPH  # € and emoji
    classes[-1] = IDEOGRAPH
    return classes


@kernel
def _fill_terms(
    characters: NDArray[np.uint32], ends: Indices, classes: Bytes, use_ngrams: bool, terms: Terms
) -> None:
    count, start = 0, 0
    for text, text_end in enumerate(ends):
        text_start, text_hash, previous_hash, previous_start = start, _TEXT_SEED, u64(0), -1
        while start < text_end:
            end, character_class = start + 1, classes[min(characters[start], 0xFFFF)]
            if character_class == SEPARATOR:
                start = end
                continue
            while character_class == LETTER and end < text_end:
                if classes[min(characters[end], 0xFFFF)] != LETTER:
                    break
                end += 1
            word_hash = _hash_characters(_WORD_SEED, characters, start, end)
            count = _append_term(terms, count, word_hash, start, end)
            if previous_start >= 0:
                pair_hash = previous_hash * _MIXER + word_hash
                count = _append_term(terms, count, pair_hash, previous_start, end)
            if use_ngrams and character_class == LETTER:
                count = _append_ngrams(terms, count, characters, start, end)
            elif end - start > STEM_LENGTH:
                stem_hash = _hash_characters(_WORD_SEED, characters, start, start + STEM_LENGTH)
                count = _append_term(terms, count, stem_hash, start, end)
            text_hash = text_hash * _MIXER + word_hash
            previous_hash, previous_start, start = word_hash, start, end
        count = _append_term(terms, count, text_hash, text_start, text_end)
        terms.offsets[text + 1] = count


@inlined
def _append_ngrams(
    terms: Terms, count: int, characters: NDArray[np.uint32], start: int, end: int
) -> int:
    """The word is padded with a zero on each side, which marks its prefixes and suffixes."""
    for first in range(start - 1, end - 1):
        ngram_hash = _NGRAM_SEED
        for index in range(first, min(first + MAX_NGRAM, end + 1)):
            character = u64(characters[index]) if start <= index < end else u64(0)
            ngram_hash = (ngram_hash ^ character) * _FNV_PRIME
            if index - first + 1 >= MIN_NGRAM + (first >= start):
                count = _append_term(terms, count, ngram_hash, start, end)
    return count


@inlined
def _hash_characters(
    seed: np.uint64, characters: NDArray[np.uint32], start: int, end: int
) -> np.uint64:
    for index in range(start, end):
        seed = (seed ^ u64(characters[index])) * _FNV_PRIME
    return seed


@inlined
def _append_term(terms: Terms, count: int, term_hash: np.uint64, start: int, end: int) -> int:
    mixed = (term_hash ^ (term_hash >> u64(32))) * _MIXER
    terms.hashes[count] = np.int64(mixed >> u64(SUBJECT_BITS + 1)) << SUBJECT_BITS
    if len(terms.spans):
        terms.spans[count, 0], terms.spans[count, 1] = start, end
    return count + 1


@dataclass(frozen=True)
class TermVocabulary:
    hashes: Indices
    idf: Singles
    """The inverse document frequency of each term, with a subject as the document."""
    max_common_idf: float

    @classmethod
    def from_terms(cls, terms: Terms, subjects: Indices, max_size: int) -> Self:
        """Keep the terms that most subjects used. `subjects` has a code for each text."""
        keys = np.sort(terms.hashes | np.repeat(subjects, np.diff(terms.offsets)))
        keys = keys[np.diff(keys, prepend=-1) != 0] >> SUBJECT_BITS
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        counts = np.diff(starts, append=len(keys))
        kept = np.flatnonzero(counts >= MIN_SUBJECTS_PER_TERM)
        kept = kept[np.argsort(-counts[kept], kind="stable")[:max_size]]
        subject_count = int(subjects.max(initial=0)) + 1
        idf = 1 + np.log(subject_count / counts[kept])
        max_common_idf = 1 + math.log(max(subject_count / COMMON_TERM_SUBJECTS, 1))
        return cls(keys[starts[kept]] << SUBJECT_BITS, idf.astype(np.float32), max_common_idf)

    def __len__(self) -> int:
        return len(self.hashes)

    @cached_property
    def _buckets(self) -> Indices:
        return _build_buckets(self.hashes, 1 << (2 * len(self) + 1).bit_length())

    def find_columns(self, terms: Terms) -> Ints:
        """Return each term's index in the vocabulary, or -1."""
        return _find_columns(terms.hashes, self._buckets)

    def vectorize_terms(self, terms: Terms) -> tuple[SparseRows, Singles]:
        """Return unit vectors of TF-IDF, and each text's rarity: the mean IDF of its terms.

        All terms that are not common count as equally rare, so that a training text has about
        the rarity that it would have as a query.
        """
        return _vectorize(self.find_columns(terms), terms.offsets, self.idf, self.max_common_idf)


@kernel
def _build_buckets(hashes: Indices, size: int) -> Indices:
    """Return an open-addressing hash table, whose entries hold a hash and, in its low bits, 1 +
    its index."""
    buckets = np.zeros(size, np.int64)
    for column, term_hash in enumerate(hashes):
        bucket = (term_hash >> SUBJECT_BITS) & (size - 1)
        while buckets[bucket]:
            bucket = (bucket + 1) & (size - 1)
        buckets[bucket] = (term_hash >> SUBJECT_BITS << SUBJECT_BITS) + column + 1
    return buckets


@kernel
def _find_columns(hashes: Indices, buckets: Indices) -> Ints:
    columns, size = np.empty(len(hashes), np.int32), len(buckets)
    for index, term_hash in enumerate(hashes):
        bucket = (term_hash >> SUBJECT_BITS) & (size - 1)
        while buckets[bucket] and (buckets[bucket] ^ term_hash) >> SUBJECT_BITS:
            bucket = (bucket + 1) & (size - 1)
        columns[index] = (buckets[bucket] & ((1 << SUBJECT_BITS) - 1)) - 1
    return columns


@kernel
def _vectorize(
    term_columns: Ints, term_offsets: Indices, idf: Singles, max_common_idf: float
) -> tuple[SparseRows, Singles]:
    offsets, rarities = np.zeros_like(term_offsets), np.empty(len(term_offsets) - 1, np.float32)
    columns, values = np.empty_like(term_columns), np.empty(len(term_columns), np.float32)
    frequencies, count = np.zeros(len(idf), np.uint8), 0
    for text in range(len(rarities)):
        total_idf, squared_norm = 0.0, 0.0
        for column in term_columns[term_offsets[text] : term_offsets[text + 1]]:
            total_idf += max_common_idf if column < 0 else min(idf[column], max_common_idf)
            if column >= 0:
                columns[count] = column
                count += frequencies[column] == 0
                frequencies[column] = min(frequencies[column] + 1, 255)
        for index in range(offsets[text], count):
            column, frequency = columns[index], frequencies[columns[index]]
            values[index] = idf[column] * (1 + math.log(frequency) if frequency > 1 else 1)
            squared_norm += values[index] ** 2
            frequencies[column] = 0
        scale = 1 / math.sqrt(squared_norm + 1e-12)
        for index in range(offsets[text], count):
            values[index] *= scale
        offsets[text + 1] = count
        rarities[text] = total_idf / (term_offsets[text + 1] - term_offsets[text])
    return SparseRows(offsets, columns[:count], values[:count]), rarities
