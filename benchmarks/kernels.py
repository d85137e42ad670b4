"""Compares the kernels with scikit-learn's `nan_euclidean` kNN, faiss and peak CPU throughput.

Both times in a ratio are minima over the same interleaved rounds.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import product

import faiss
import numpy as np
import typer
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

from gapfield.core.arrays import Doubles
from gapfield.core.methods.auto import Auto
from gapfield.core.methods.field import Efc
from gapfield.core.methods.field.options import EfcOptions
from gapfield.core.methods.fwpd import Fwpd, FwpdOptions
from gapfield.core.methods.protocol import Classifier
from gapfield.core.progress import ignore_progress
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.threads import count_available_cores, map_rows

SOURCE_COUNTS = (2_000, 20_000, 100_000)
FEATURE_COUNTS = (8, 32)
QUERY_COUNT = 1_000
CLASS_COUNT = 5
MISSING_SHARE = 0.3
NEIGHBOR_COUNT = 5
FWPD_OPTIONS = FwpdOptions(k=NEIGHBOR_COUNT, alpha=0.25)


def generate_samples(
    row_count: int, feature_count: int, missing_share: float, seed: int = 0
) -> Samples:
    """Overlapping Gaussian classes. Their centers do not depend on `seed`."""
    centers = np.random.default_rng(0).normal(size=(CLASS_COUNT, feature_count))
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASS_COUNT, size=row_count, dtype=np.int32)
    values = centers[labels] + rng.normal(size=(row_count, feature_count))
    values[:, 1:][rng.random((row_count, feature_count - 1)) < missing_share] = np.nan
    return Samples(values, labels, FeatureSpace(np.zeros(feature_count, np.int32), CLASS_COUNT))


def time_functions(
    functions: dict[str, Callable[[], object]], round_count: int
) -> dict[str, float]:
    """Return each function's minimum duration in seconds."""
    min_seconds = dict.fromkeys(functions, np.inf)
    for _, (name, function) in product(range(round_count), functions.items()):
        start = time.perf_counter()
        function()
        min_seconds[name] = min(min_seconds[name], time.perf_counter() - start)
    return min_seconds


def compare_with_sklearn(row_count: int, feature_count: int, round_count: int) -> str:
    samples, queries = (
        generate_samples(row_count, feature_count, MISSING_SHARE),
        generate_samples(QUERY_COUNT, feature_count, MISSING_SHARE, seed=1).values,
    )
    peer = KNeighborsClassifier(NEIGHBOR_COUNT, metric="nan_euclidean").fit(
        samples.values, samples.labels
    )
    models = {"fwpd": Fwpd.train(samples, FWPD_OPTIONS)} | {
        f"efc p={p}": Efc.train(samples, EfcOptions(p=p, falloff=8, step=0.01, max_steps=0))
        for p in (2, 1, 0.5)
    }
    functions = {
        name: partial(model.predict_memberships, queries) for name, model in models.items()
    }
    seconds = time_functions(functions | {"peer": lambda: peer.predict_proba(queries)}, round_count)
    return "   ".join(f"{name} {seconds['peer'] / seconds[name]:5.1f}x" for name in models)


def compare_with_faiss(row_count: int, feature_count: int, round_count: int) -> str:
    samples, queries = (
        generate_samples(row_count, feature_count, 0),
        generate_samples(QUERY_COUNT, feature_count, 0, seed=1).values,
    )
    model, index = Fwpd.train(samples, FWPD_OPTIONS), faiss.IndexFlatL2(feature_count)
    index.add(samples.values.astype(np.float32))
    queries_float32, matrix = queries.astype(np.float32), np.ones((1024, 1024), np.float32)
    seconds = time_functions(
        {
            "fwpd": lambda: model.predict_memberships(queries),
            "faiss": lambda: index.search(queries_float32, NEIGHBOR_COUNT),
            "sgemm": lambda: matrix @ matrix,
        },
        round_count,
    )
    cell_rate = QUERY_COUNT * row_count * feature_count / seconds["fwpd"]
    peak_rate = len(matrix) ** 3 / seconds["sgemm"]
    return (
        f"fwpd {seconds['faiss'] / seconds['fwpd']:5.1f}x   {cell_rate / 1e9:5.1f} G cells/s, "
        f"{cell_rate / peak_rate:4.0%} of sgemm ({peak_rate / 1e9:.0f} G multiply-adds/s)"
    )


def measure_parallel_speedup(model: Classifier, queries: Doubles, round_count: int) -> float:
    seconds = time_functions(
        {
            "one": lambda: model.predict_memberships(queries),
            "all": lambda: map_rows(model.predict_memberships, queries, model.seconds_per_query),
        },
        round_count,
    )
    return seconds["one"] / seconds["all"]


def main(rounds: int = 3) -> None:
    comparisons = {
        f"sklearn, {MISSING_SHARE:.0%} missing; efc with max_steps=0": compare_with_sklearn,
        "faiss IndexFlatL2, on complete rows": compare_with_faiss,
    }
    with threadpool_limits(1):
        for title, compare in comparisons.items():
            print(f"\nOne core, {QUERY_COUNT:,} queries, relative to {title}")
            for row_count, feature_count in product(SOURCE_COUNTS, FEATURE_COUNTS):
                result = compare(row_count, feature_count, rounds)
                print(f"{row_count:>8,} x {feature_count:<4}{result}", flush=True)

    print(f"\n{count_available_cores()} cores relative to one, 20,000 x 32 sources")
    samples, queries = (
        generate_samples(20_000, 32, MISSING_SHARE),
        generate_samples(10 * QUERY_COUNT, 32, MISSING_SHARE, seed=1).values,
    )
    models = {
        "auto": Auto.fit(samples, Auto.options(), ignore_progress).classifier,
        "efc": Efc.train(samples, EfcOptions()),
        "fwpd": Fwpd.train(samples, FWPD_OPTIONS),
    }
    for name, model in models.items():
        print(f"{name:>8} {measure_parallel_speedup(model, queries, rounds):5.2f}x")


if __name__ == "__main__":
    typer.run(main)
