"""Compare the default clustering swarm with 100 restarts of scikit-learn's k-means, and measure its scaling."""

import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs

from benchmarks.measure import format_target_status, time_call
from nnfuse import PSOClusterer
from nnfuse.clustering.encoding import embed_values
from nnfuse.data import DataSource, load_catalog, load_table
from nnfuse.metrics import FeatureStatistics, fit_metric

CLUSTER_COUNTS = (3, 5, 10, 20, 50)
MAX_EXCESS, MAX_TIME_RATIO, MAX_GROWTH = 0.003, 0.5, 12
ABLATION_MAX_ROWS = 2500
_NO_LOCAL_SEARCH = {"recentre": False, "refine": False}
ABLATIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "init: random": {"init": "random"},
    "refine: false": {"refine": False},
    "inertia: 0.729": {"inertia": 0.729},
    "jumps: 0": {"jumps": 0},
    "optimiser: random": {"optimiser": "random"},
    "iterations: 0": {"iterations": 0},
    "local_steps: 1": {"local_steps": 1},
    "recentre: false": {"recentre": False},
    "no local search or jumps": _NO_LOCAL_SEARCH | {"jumps": 0, "inertia": 0.729},
}


def _iter_cases(tiny: bool, max_rows: float = np.inf) -> Iterator[tuple[str, np.ndarray, int]]:
    """Yield (name, min-max scaled and one-hot encoded rows, k) for the bundled classification data sets."""
    names = [name for name, entry in load_catalog().items() if entry.classes and entry.rows <= max_rows]
    for name in names[: 1 if tiny else None]:
        table = load_table(DataSource(name))
        metric = fit_metric(
            {"name": "euclidean"}, FeatureStatistics(table.values, table.nominal), table.labels, 0, "minmax"
        )
        rows = embed_values(metric, table.values)
        yield from ((name, rows, k) for k in CLUSTER_COUNTS[: 1 if tiny else None])


def _fit_k_means(rows: np.ndarray, k: int) -> KMeans:
    """Fit the reference clusterer."""
    return KMeans(k, n_init=100, random_state=0).fit(rows)


def _compute_geometric_mean(ratios: Any) -> float:
    """Return the geometric mean of positive numbers."""
    return float(np.exp(np.mean(np.log(ratios))))


def _measure_scaling(row_count: int) -> tuple[float, float]:
    """Return the seconds and the peak allocated MB of choosing k from 7 to 9, which includes the silhouettes."""
    rows = make_blobs(row_count, 10, centers=8, cluster_std=3, random_state=0)[0]
    seconds = time_call(lambda: PSOClusterer(range(7, 10)).fit(rows))[0]
    tracemalloc.start()
    PSOClusterer(range(7, 10)).fit(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak_bytes / 1e6


def run_clustering_benchmark(tiny: bool = False) -> None:
    """Print the SSE and the time of `PSOClusterer` relative to `KMeans(n_init=100)`, then its growth with the rows."""
    warm_up_rows = make_blobs(100, random_state=0)[0]
    PSOClusterer(range(2, 4)).fit(warm_up_rows), _fit_k_means(warm_up_rows, 2)
    error_ratios, time_ratios = [], []
    for name, rows, k in _iter_cases(tiny):
        reference_seconds, reference = time_call(lambda rows=rows, k=k: _fit_k_means(rows, k))
        seconds, clusterer = time_call(lambda rows=rows, k=k: PSOClusterer(k).fit(rows))
        error_ratios.append(clusterer.inertia_ / reference.inertia_)
        time_ratios.append(seconds / reference_seconds)
        print(
            f"{name:14} k={k:<3} SSE {error_ratios[-1] - 1:+7.2%}  {seconds:6.3f} s against {reference_seconds:6.3f} s"
        )
    mean_ratio, max_ratio = _compute_geometric_mean(error_ratios), max(error_ratios)
    print(f"SSE, geometric mean: {mean_ratio - 1:+.2%} {format_target_status(mean_ratio <= 1)}")
    print(f"SSE, worst case: {max_ratio - 1:+.2%} {format_target_status(max_ratio <= 1 + MAX_EXCESS)}")
    for title, ratio in (("geometric mean", _compute_geometric_mean(time_ratios)), ("worst case", max(time_ratios))):
        print(f"time, {title}: {ratio:.2f}× {format_target_status(ratio <= MAX_TIME_RATIO)}")
    previous = None
    for row_count in (100, 1000) if tiny else (10_000, 100_000, 1_000_000):
        measurements = np.array(_measure_scaling(row_count))
        status = "" if previous is None else format_target_status((measurements <= MAX_GROWTH * previous).all())
        print(f"{row_count:>9,} rows: {measurements[0]:6.2f} s, {measurements[1]:5.0f} MB {status}")
        previous = measurements


def run_clustering_ablation_benchmark(tiny: bool = False) -> None:
    """Print the SSE of each of `ABLATIONS` relative to `KMeans(n_init=100)`, on the smaller bundled data sets."""
    cases = [(rows, k, _fit_k_means(rows, k).inertia_) for _, rows, k in _iter_cases(tiny, ABLATION_MAX_ROWS)]
    print(f"SSE in {len(cases)} cases: geometric mean, worst case, and cases over {MAX_EXCESS:.1%} above k-means")
    for title, parameters in ABLATIONS.items():
        ratios = np.array([PSOClusterer(k, **parameters).fit(rows).inertia_ / error for rows, k, error in cases])
        print(
            f"{title:26} {_compute_geometric_mean(ratios) - 1:+7.2%} {ratios.max() - 1:+7.2%} "
            f"{(ratios > 1 + MAX_EXCESS).sum():3}"
        )
