"""Time fit and predict for nnfuse and for every peer that supports the metric."""

from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.inputs import BenchmarkData, load_scaled_data
from benchmarks.measure import get_peak_megabytes, measure_best_seconds, run_isolated, time_call
from benchmarks.peers import LIBRARIES, NNFUSE_BACKEND, PEERS, SearchBackend

DATASET_NAMES = ["letter", "shuttle", "satimage", "gaussian 50000x32", "gaussian 20000x256"]
K = 30
CHECKED_QUERY_COUNT = 48
MAX_FULL_RUN_SECONDS = 5.0
"""A peer estimated to exceed this, or twice the best time so far, is timed on a subset of the queries."""


class SearchCase(NamedTuple):
    """Training data, queries of shape (n_queries, n_features), metric and k for one comparison."""

    name: str
    training: BenchmarkData
    queries: np.ndarray
    metric: str
    k: int


class SearchMeasurement(NamedTuple):
    """The time and peak memory of one backend, and its k-th distances for the first `CHECKED_QUERY_COUNT` queries."""

    seconds: float
    is_estimate: bool
    megabytes: float
    kth_distances: np.ndarray
    backend: SearchBackend


def _estimate_predict_seconds(
    predict: Callable[[np.ndarray], np.ndarray], queries: np.ndarray, trial_seconds: float
) -> float:
    """Extrapolate the time for all queries linearly, so that the per-call overhead is counted once.

    The batch size triples until a call takes `trial_seconds`. The slope has a lower bound, so that timing noise
    cannot make it zero.
    """
    query_counts, times = [], []
    while len(query_counts) < 2 or (times[-1] < trial_seconds and query_counts[-1] < len(queries)):
        query_counts.append(min(8 * 3 ** len(query_counts), len(queries)))
        times.append(time_call(lambda: predict(queries[: query_counts[-1]]))[0])
    seconds_per_query = max(times[-1] - times[-2], times[-1] / 6) / (query_counts[-1] - query_counts[-2])
    return times[-1] + seconds_per_query * (len(queries) - query_counts[-1])


def _measure_backend(
    backend: SearchBackend, case: SearchCase, time_limit: float, trial_seconds: float = 0.1
) -> SearchMeasurement:
    """Time fit and predict after a warm-up, or return the estimate if that exceeds `time_limit` seconds."""
    X_train, y_train, queries = (
        case.training.values.astype(backend.dtype),
        case.training.labels,
        case.queries.astype(backend.dtype),
    )
    backend.fit(X_train[:200], y_train[:200], case.metric, case.k).predict(queries[:8])
    fit_seconds, fitted = time_call(lambda: backend.fit(X_train, y_train, case.metric, case.k))
    seconds = fit_seconds + _estimate_predict_seconds(fitted.predict, queries, trial_seconds)
    is_estimate = seconds > time_limit
    if not is_estimate:
        seconds = measure_best_seconds(lambda: backend.fit(X_train, y_train, case.metric, case.k).predict(queries))
    return SearchMeasurement(
        seconds, is_estimate, get_peak_megabytes(), fitted.kth_distances(queries[:CHECKED_QUERY_COUNT]), backend
    )


def _compute_expected_kth_distances(case: SearchCase) -> np.ndarray:
    """Compute the k-th distances by brute force in float64, regardless of the data's type."""
    options = {"p": 3} if case.metric == "minkowski" else {}
    queries, X_train = case.queries[:CHECKED_QUERY_COUNT].astype(float), case.training.values.astype(float)
    distances = cdist(queries, X_train, case.metric.replace("manhattan", "cityblock"), **options)
    if case.metric == "cosine":  # SciPy gives NaN for a zero vector; nnfuse gives 0 to another one, and otherwise 1
        distances = np.where(np.isnan(distances), queries.any(axis=1)[:, None] != X_train.any(axis=1), distances)
    return np.sort(distances)[:, case.k - 1]


def measure_and_verify_nnfuse(case: SearchCase) -> SearchMeasurement:
    """Measure nnfuse on `case` in the data's dtype, and exit if its k-th distances differ from SciPy's."""
    nnfuse_measurement = run_isolated(
        _measure_backend, NNFUSE_BACKEND._replace(dtype=case.training.values.dtype.type), case, np.inf
    )
    if not np.allclose(nnfuse_measurement.kth_distances, _compute_expected_kth_distances(case), rtol=1e-9, atol=1e-15):
        raise SystemExit(f"nnfuse's k-th distances differ from SciPy's on {case.name} with metric {case.metric}.")
    return nnfuse_measurement


def compare_with_peers(case: SearchCase, peers: list[SearchBackend]) -> float:
    """Print the measurements of nnfuse and of each library's fastest backend.

    Parameters
    ----------
    case : SearchCase
        The workload.
    peers : list of SearchBackend
        Backends to compare. Those that lack the metric are skipped.

    Returns
    -------
    float
        The fastest peer's time divided by nnfuse's.
    """
    nnfuse_measurement = measure_and_verify_nnfuse(case)
    expected_distances = nnfuse_measurement.kth_distances
    measurements: list[SearchMeasurement] = []
    for backend in peers:
        if case.metric in backend.metrics:
            time_limit = min([MAX_FULL_RUN_SECONDS, *(2 * measurement.seconds for measurement in measurements)])
            measurements.append(run_isolated(_measure_backend, backend, case, time_limit))
    fastest = min(measurements, key=lambda measurement: measurement.seconds)
    if fastest.is_estimate:  # small batches may not use all cores, so retime the fastest peers with a longer trial
        measurements = [
            run_isolated(_measure_backend, measurement.backend, case, MAX_FULL_RUN_SECONDS, 1.0)
            if measurement.seconds < 2 * fastest.seconds
            else measurement
            for measurement in measurements
        ]
    best_by_library: dict[str, SearchMeasurement] = {}
    for measurement in sorted(measurements, key=lambda measurement: measurement.seconds):
        best_by_library.setdefault(measurement.backend.library, measurement)
    speedup = min(measurement.seconds for measurement in measurements) / nnfuse_measurement.seconds
    print(f"{case.name}, {case.metric}: {speedup:.2f}× the fastest peer")
    for measurement in (nnfuse_measurement, *best_by_library.values()):
        relative_error = np.max(
            np.abs(measurement.kth_distances - expected_distances) / np.maximum(expected_distances, 1e-12)
        )
        seconds = f"{'~' * measurement.is_estimate}{measurement.seconds:.3f}"
        note = f"k-th distances off by up to {relative_error:.1%}" if relative_error > 1e-3 else "same k-th distances"
        print(
            f"    {measurement.backend.library:21}{measurement.backend.variant:21}{seconds:>9} s "
            f"{measurement.megabytes:6.0f} MB  {note}"
        )
    return speedup


def select_installed_peers(peers: list[SearchBackend]) -> list[SearchBackend]:
    """Return the `peers` whose library is installed, and print the versions and a legend for the output."""
    libraries = list(dict.fromkeys(backend.library for backend in peers))
    installed_libraries = [library for library in libraries if find_spec(LIBRARIES[library][0])]
    print(
        ", ".join(
            f"{library} {version(library) if library in installed_libraries else 'MISSING'}" for library in libraries
        )
    )
    print("Fastest backend per library. ~ marks a time extrapolated from a subset of queries; MB is peak RSS.")
    return [backend for backend in peers if backend.library in installed_libraries]


def compare_on_tabular_data(metrics: list[str], tiny: bool) -> dict[tuple[str, str], float]:
    """Compare nnfuse with the peers on `DATASET_NAMES`.

    Parameters
    ----------
    metrics : list of str
        Metrics to time.
    tiny : bool
        Use samples of two data sets.

    Returns
    -------
    dict
        Speed-up by (metric, data set name).
    """
    peers = select_installed_peers(PEERS)
    return {
        (metric, name): compare_with_peers(
            SearchCase(name, *load_scaled_data(name, tiny).split_train_test(), metric, K), peers
        )
        for metric in metrics
        for name in DATASET_NAMES[:: 4 if tiny else 1]
    }
