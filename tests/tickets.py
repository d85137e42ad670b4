"""Generated support tickets, whose label depends on a text, a weekday and a waiting time."""

import numpy as np

URGENT_WORDS = ["outage", "crashed", "refund", "fire"]
ROUTINE_WORDS = ["thanks", "question", "manual", "someday"]
FILLER_WORDS = [
    f"{first}{second}"
    for first in ["ba", "do", "ki", "lu", "mo", "ne"]
    for second in ["rt", "sk", "mp"]
]


def generate_tickets(row_count, seed, first_day="2022-01-01", day_count=700):
    rng = np.random.default_rng(seed)
    opened = np.datetime64(first_day, "m") + rng.integers(day_count * 1440, size=row_count)
    waiting_days, sounds_urgent = rng.integers(60, size=row_count), rng.random(row_count) < 0.5
    is_weekend = ~np.is_busday(opened.astype("datetime64[D]"))
    logits = 3 * sounds_urgent + 2.5 * is_weekend + (waiting_days - 30) / 15 - 2.2
    labels = logits + rng.logistic(size=row_count) > 0
    due = opened.astype("datetime64[D]") + waiting_days
    return [
        {
            "note": generate_note(rng, URGENT_WORDS if sounds_urgent[row] else ROUTINE_WORDS),
            "opened": str(opened[row]),
            "due": str(due[row]),
            "y": "urgent" if labels[row] else "routine",
        }
        for row in range(row_count)
    ]


def generate_note(rng, keywords=FILLER_WORDS):
    return " ".join(rng.permutation([*rng.choice(FILLER_WORDS, 5), rng.choice(keywords)]))
