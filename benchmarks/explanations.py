"""The correlation of evidence with known contributions, and the CPU time of one explanation.

Three features of each synthetic table determine its label, through a logistic model. The others
are noise, of which 10% is missing in training rows and 50% in queries.
"""

import time

import numpy as np
import typer

from benchmarks.report import print_header, print_row
from gapfield.core.explanation import estimate_explanation_seconds, explain_query
from gapfield.core.methods import METHODS
from gapfield.core.model.predictor import fit_predictor
from gapfield.core.samples import FeatureSpace, Samples

COEFFICIENTS = np.array([3.0, 2.0, -2.0])
FEATURE_COUNTS = (20, 200, 2_000)
QUERY_COUNT = 10


def generate_samples(
    row_count: int, feature_count: int, missing_share: float, seed: int
) -> Samples:
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, feature_count))
    labels = rng.logistic(size=row_count) < values[:, -len(COEFFICIENTS) :] @ COEFFICIENTS
    noise = values[:, : -len(COEFFICIENTS)]
    noise[rng.random(noise.shape) < missing_share] = np.nan
    return Samples(
        values, labels.astype(np.int32), FeatureSpace(np.zeros(feature_count, np.int32), 2)
    )


def measure_method(method: str, row_count: int, feature_count: int) -> list[str]:
    training_set = generate_samples(row_count, feature_count, 0.1, seed=0)
    queries = generate_samples(QUERY_COUNT, feature_count, 0.5, seed=1).values
    model = fit_predictor(training_set, method, METHODS[method].options()).predictor
    explain_query(model, queries[0], 1)  # loads the kernels
    start = time.process_time()
    explanations = [explain_query(model, query, 1) for query in queries]
    seconds = (time.process_time() - start) / QUERY_COUNT
    actual, expected = np.zeros((2, *queries.shape))
    expected[:, -len(COEFFICIENTS) :] = queries[:, -len(COEFFICIENTS) :] * COEFFICIENTS
    for log_odds, explanation in zip(actual, explanations, strict=True):
        for contribution in explanation.evidence:
            log_odds[contribution.feature_index] = contribution.log_odds
    correlation = np.corrcoef(actual.ravel(), expected.ravel())[0, 1]
    return [f"{correlation:.2f}", f"{seconds:.3f}", f"{estimate_explanation_seconds(model):.3f}"]


def main(rows: int = 2_000) -> None:
    print_header("Method", ["Features", "Correlation", "CPU seconds", "Estimated"])
    for method in ("auto", "efc", "fwpd"):
        for feature_count in FEATURE_COUNTS:
            cells = measure_method(method, rows, feature_count)
            print_row(f"`{method}`", [f"{feature_count:,}", *cells])


if __name__ == "__main__":
    typer.run(main)
