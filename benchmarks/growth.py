"""Measure how time scales with the row count when most distances tie, and the first-use compilation time."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.inputs import BenchmarkData
from benchmarks.measure import format_target_status, measure_best_seconds, run_isolated, time_call
from nnfuse.engine import Predictor
from nnfuse.methods import make_method

K = 5
MAX_TIME_RATIO = 15
"""The largest time ratio, for ten times the rows, that meets the target."""


class TieCase(NamedTuple):
    """A generator of data with many tied distances, and the classifier and metric to time on it."""

    generate_values: Callable[[np.random.Generator, int], np.ndarray]
    row_count: int
    is_nominal: bool = False
    metric: str = "euclidean"
    classifier: str = "knn"


def _generate_with_outlier(rng: np.random.Generator, row_count: int) -> np.ndarray:
    """Generate Gaussian rows with one extreme outlier, which min-max scaling turns into near-ties."""
    return np.where(np.arange(row_count)[:, None] == 1, 999999, rng.normal(size=(row_count, 5)))


TIE_CASES = {
    "fused, one row of 999999": TieCase(_generate_with_outlier, 8000, classifier="fused"),
    "two nominal columns of n/5 values": TieCase(
        lambda rng, row_count: rng.integers(0, row_count // 5, (row_count, 2)), 5000, True
    ),
    "hamming on numbers": TieCase(lambda rng, row_count: rng.normal(size=(row_count, 2)), 10_000, metric="hamming"),
    "chebyshev on nominal data": TieCase(
        lambda rng, row_count: rng.integers(0, 4, (row_count, 20)), 10_000, True, "chebyshev"
    ),
}

_FIRST_USE_SCRIPT = """
import numpy as np
from nnfuse import KNNClassifier
rng = np.random.default_rng(0)
for shape in {shapes}:
    rows = rng.standard_normal(shape, np.float32)
    KNNClassifier().fit(rows, rng.integers(0, 3, len(rows))).predict(rows[:20])
"""


def _compute_expected_probabilities(case: TieCase, training: BenchmarkData, query: np.ndarray) -> np.ndarray:
    """Compute the kNN vote on mismatch counts by brute force, dividing the last votes among all tied rows."""
    mismatch_counts = (training.values != query).sum(axis=1)
    distances = np.minimum(mismatch_counts, 1) if case.metric == "chebyshev" else mismatch_counts
    kth_distance = np.sort(distances)[K - 1]
    is_closer, is_tied = distances < kth_distance, distances == kth_distance
    multiplicities = is_closer + is_tied * (K - is_closer.sum()) / is_tied.sum()
    return np.bincount(training.labels, multiplicities) / K


def _time_tie_case(name: str, row_count: int) -> float:
    """Check the probabilities of 48 queries against brute force, then time fit and predict."""
    case, rng = TIE_CASES[name], np.random.default_rng(0)
    values = case.generate_values(rng, row_count).astype(float)
    training, queries = BenchmarkData(
        values, np.full(values.shape[1], case.is_nominal), rng.integers(0, 3, row_count)
    ).split_train_test()
    method = make_method(case.classifier, {"k": K, "metric": case.metric})

    def fit_and_predict(query_rows: np.ndarray) -> Any:
        return Predictor.fit(method, training.to_training_set(), seed=0).predict_proba(query_rows)

    probabilities = fit_and_predict(queries[:48])
    if case.classifier == "knn":
        expected = [_compute_expected_probabilities(case, training, query) for query in queries[:48]]
    else:  # with the outlier all densities are equal, so both lists are the nearest rows
        feature_ranges = np.ptp(training.values, axis=0)
        nearest = (
            np.argsort((((training.values - query) / feature_ranges) ** 2).sum(axis=1))[:K] for query in queries[:48]
        )
        expected = [np.bincount(training.labels[indices], minlength=3) / K for indices in nearest]
    np.testing.assert_allclose(probabilities, expected, atol=1e-9)
    return measure_best_seconds(lambda: fit_and_predict(queries))


def _time_first_use(shapes: list[tuple[int, int]]) -> float:
    """Time a new process that fits and predicts each of `shapes` with an empty numba cache."""
    arguments = [sys.executable, "-c", _FIRST_USE_SCRIPT.format(shapes=shapes)]
    with tempfile.TemporaryDirectory() as directory:
        return time_call(
            lambda: subprocess.run(arguments, env=os.environ | {"NUMBA_CACHE_DIR": directory}, check=True)
        )[0]


def run_growth_benchmark(tiny: bool = False) -> None:
    """Print the time ratio for ten times the rows in each case, then the compilation times."""
    print(f"Seconds to fit, and to predict a fifth of the rows, at k = {K}")
    for name, case in TIE_CASES.items():
        row_count = 200 if tiny else case.row_count
        small_seconds, large_seconds = (
            run_isolated(_time_tie_case, name, size) for size in (row_count, 10 * row_count)
        )
        times = f"{small_seconds:.4f} at {row_count:,} rows, {large_seconds:.4f} at {10 * row_count:,}"
        print(
            f"    {name}: {times}, {large_seconds / small_seconds:.1f}×; "
            f"at most {MAX_TIME_RATIO}×: {format_target_status(large_seconds <= MAX_TIME_RATIO * small_seconds)}"
        )
    shapes_by_workload = {"a table": [(500, 8)], "embeddings": [(5000, 256)], "both": [(500, 8), (5000, 256)]}
    for name, shapes in {} if tiny else shapes_by_workload.items():
        seconds = _time_first_use(shapes)
        print(
            f"First use on {name}, with an empty kernel cache: {seconds:.1f} s; "
            f"under 30 s: {format_target_status(seconds < 30)}"
        )
