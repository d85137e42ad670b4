"""The rules for what a model may hold about its table: no cell of one row, and no id in clear."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.table.parsing.category_normalization import Vocabulary

MIN_SUBJECTS = 5
"""A stored statistic describes at least this many subjects."""
MIN_ROWS_AT_BOUND = 3
MIN_IDS = 10


def count_subjects(subjects: Indices) -> int:
    return int(np.count_nonzero(np.bincount(subjects)))


def get_subjects(groups: Ints | None, row_count: int) -> Indices:
    """Return each row's subject code.

    Each row is a subject if there are no groups, or too few for any statistic, such as 3 sites.
    """
    if groups is None or count_subjects(subjects := groups.astype(np.int64)) < 2 * MIN_SUBJECTS:
        return np.arange(row_count)
    return subjects


def round_range(
    low: float, high: float, values: Doubles | None = None, extra_digits: int = 0
) -> tuple[float, float]:
    """Widen a range to round numbers, and beyond an end that only one or two `values` have."""
    width = high / 2 - low / 2 or abs(high)
    digit_count = extra_digits - math.floor(math.log10(min(max(width, 1e-300), 1e300)))
    if values is not None and 0 < np.count_nonzero(~np.isnan(values)) < MIN_ROWS_AT_BOUND:
        digit_count -= 1  # The middle of a narrow range would be the value.
    step, ends = 10.0**-digit_count, []
    for exact, sign in ((low, -1), (high, 1)):
        end = round(-sign * (-sign * exact // step) * step, digit_count)
        if values is not None and 0 < np.count_nonzero(values == end) < MIN_ROWS_AT_BOUND:
            end = round(end + sign * step, digit_count)
        ends.append(end + 0.0 if math.isfinite(end) else exact)
    return min(ends[0], low), max(ends[1], high)


def identifies_subjects(codes: Doubles, groups: Ints | None) -> bool:
    """Return whether most of a feature's categories belong to one subject each, as names do."""
    if groups is None:
        return False
    mask = ~np.isnan(codes)
    subject_counts = np.bincount(np.unique(codes[mask].astype(np.int64) << 32 | groups[mask]) >> 32)
    id_count = np.count_nonzero(subject_counts == 1)
    return bool(id_count >= max(MIN_IDS, np.count_nonzero(subject_counts) / 2))


def hash_categories(categories: Sequence[str], exact: bool, salt: str) -> list[str]:
    """Hash each category's normalized form or, if another has the same one, its exact text."""
    vocabulary = HashedVocabulary((), exact, (), salt)
    digests = [vocabulary.hash_key(category) for category in categories]
    counts = Counter(digests)
    return [
        digest if counts[digest] == 1 else vocabulary.hash_text(category)
        for category, digest in zip(categories, digests, strict=True)
    ]


class HashedVocabulary(Vocabulary):
    """Matches the texts that `Vocabulary` would, given only the result of `hash_categories`."""

    def __init__(
        self, digests: Sequence[str], exact: bool, excluded: Collection[str], salt: str
    ) -> None:
        super().__init__((), exact)
        self._prefix = f"{salt}:"
        self._codes_by_digest = {digest: code for code, digest in enumerate(digests)}
        for digest in excluded:
            self._codes_by_digest.pop(digest, None)
        self._has_exact_texts = any(digest.startswith("=") for digest in digests)

    def hash_key(self, text: str) -> str:
        if isinstance(key := self._compute_key(text), Decimal):
            key = f"{key:f}".rstrip("0").rstrip(".") if "." in text else f"{key:f}"
        return self._compute_digest(key)

    def hash_text(self, text: str) -> str:
        return "=" + self._compute_digest(text)

    def find_code(self, text: str) -> int | None:
        code = self._codes_by_digest.get(self.hash_key(text))
        if code is None and self._has_exact_texts:
            return self._codes_by_digest.get(self.hash_text(text))
        return code

    def _compute_digest(self, text: str) -> str:
        data = (self._prefix + text).encode("utf-8", "surrogatepass")
        return hashlib.blake2b(data, digest_size=8).hexdigest()
