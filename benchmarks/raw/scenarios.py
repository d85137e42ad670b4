"""Tables with text and dates, their masks, and the skill score that all models share.

A table is a `.csv.gz` file with the label in `class`, and `train` or `test` in `part`. This module
does not import gapfield, so the peers can run in an environment of their own.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

SCENARIOS = ("as_is", "outage", "query50")
DRAW_COUNT = 3
Predict = Callable[[pd.DataFrame], np.ndarray]
"""Returns the probabilities of the classes, in sorted order."""


def read_split(path: Path, validation: bool = False) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and test rows. `validation` tests the last training quarter instead."""
    table = pd.read_csv(path, dtype={"class": str}, low_memory=False)
    test_mask = table.pop("part") == "test"
    train, test = table[~test_mask], table[test_mask]
    if validation:
        train, test = train[: len(train) * 3 // 4], train[len(train) * 3 // 4 :]
    return train.reset_index(drop=True), test.reset_index(drop=True)


def generate_queries(features: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    rng = np.random.default_rng(0)
    yield "as_is", features
    for _ in range(DRAW_COUNT):
        thirds = rng.permutation(features.shape[1]) % 3
        for third in range(3):
            yield "outage", features.mask(np.broadcast_to(thirds == third, features.shape))
        yield "query50", features.mask(rng.random(features.shape) < 0.5)


def measure_skill(predict: Predict, train: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    """Return the mean skill in each scenario, and the accuracy on the rows as they are."""
    shares = train["class"].value_counts(normalize=True).sort_index()
    labels = shares.index.get_indexer(test["class"])
    baseline_loss = -np.log(shares.to_numpy()[labels]).mean()
    skills, accuracy = {scenario: [] for scenario in SCENARIOS}, 0.0
    for scenario, queries in generate_queries(test.drop(columns="class")):
        probabilities = predict(queries)
        loss = -np.log(probabilities[np.arange(len(labels)), labels].clip(1e-15)).mean()
        skills[scenario].append(100 * (1 - loss / baseline_loss))
        if scenario == "as_is":
            accuracy = 100 * (probabilities.argmax(axis=1) == labels).mean()
    return {scenario: np.mean(values) for scenario, values in skills.items()} | {
        "accuracy": accuracy
    }
