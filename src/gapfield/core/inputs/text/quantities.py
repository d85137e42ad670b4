"""The numbers in short texts of a recurring form, such as `120/80`, `90 min` or `2 Seasons`.

Each position in each form is an input of its own, so numbers of different units never mix.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gapfield.core.arrays import Doubles, Indices
from gapfield.core.inputs.text.terms import MIN_SUBJECTS_PER_TERM, normalize_case

MAX_LENGTH = 24
MAX_QUANTITIES = 6
MIN_FRACTION = 0.1
MIN_DISTINCT_TEXTS = 5
SAMPLE_SIZE = 2_000
PLACEHOLDER = "0"
_NUMBER = re.compile(r"(\d+(?:\.\d+)?)", re.ASCII)


def find_templates(texts: Sequence[str], subjects: Indices) -> tuple[str, ...]:
    """Return the frequent forms, with `PLACEHOLDER` for each number: `0/0` or `0season`."""
    step = len(texts) // SAMPLE_SIZE + 1
    rows_by_template: dict[str, list[int]] = {}
    for row in range(0, len(texts), step):
        rows_by_template.setdefault(_parse_text(texts[row])[0], []).append(row)
    counts = Counter({template: len(rows) for template, rows in rows_by_template.items()})
    templates: list[str] = []
    for template, count in counts.most_common(MAX_QUANTITIES):
        rows = rows_by_template[template]
        if (
            PLACEHOLDER in template
            and count >= MIN_FRACTION * counts.total()
            and len({texts[row] for row in rows}) >= MIN_DISTINCT_TEXTS
            and len(np.unique(subjects[rows])) >= MIN_SUBJECTS_PER_TERM
            and count_quantities([*templates, template]) <= MAX_QUANTITIES
        ):
            templates.append(template)
    return tuple(templates)


def count_quantities(templates: Sequence[str]) -> int:
    return "".join(templates).count(PLACEHOLDER)


def extract_quantities(texts: Sequence[str], templates: Sequence[str]) -> Doubles:
    """Return texts x quantities, with NaN for the templates that a text does not match."""
    quantities = np.full((len(texts), count_quantities(templates)), np.nan)
    starts = {item: count_quantities(templates[:index]) for index, item in enumerate(templates)}
    for row, (template, numbers) in enumerate(map(_parse_text, texts) if templates else ()):
        if (start := starts.get(template)) is not None:
            quantities[row, start : start + len(numbers)] = numbers
    return quantities


def _parse_text(text: str) -> tuple[str, list[float]]:
    if len(text) > MAX_LENGTH:
        return "", []
    parts = _NUMBER.split(normalize_case(text))
    template = "".join(PLACEHOLDER.join(parts[::2]).split()).removesuffix("s")
    return template, [*map(float, parts[1::2])]
