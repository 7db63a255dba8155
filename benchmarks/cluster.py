"""Time one study on one and on two single-threaded local Dask workers.

The number of cross-validation repeats is increased until one worker takes at least a minute.
"""

from math import ceil
from time import perf_counter

from distributed import Client, LocalCluster

import nnfuse
from nnfuse.experiment.results.schema import Results

STUDY = {"dataset": ["sonar", "vehicle", "pima"], "classifier": ["knn", "fused", "knn-pso"], "k": [3, 9]}
MIN_SECONDS = 60


def time_study(cluster: LocalCluster, repeats: int) -> tuple[float, Results]:
    """Run `STUDY` on `cluster` with `repeats` cross-validation repeats; return the seconds and the results."""
    start = perf_counter()
    results = nnfuse.run(STUDY | {"cv": {"repeats": repeats}}, scheduler=cluster.scheduler_address)
    return perf_counter() - start, results


def start_warm_cluster(n_workers: int) -> LocalCluster:
    """Start a local cluster and run the study once, so that its workers load the compiled kernels."""
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs=no_dashboard,
    )
    with Client(cluster) as client:
        client.wait_for_workers(n_workers)
    time_study(cluster, 1)
    return cluster


def run_cluster_benchmark() -> None:
    """Print the speed-up from a second worker, after checking that the results are identical."""
    with start_warm_cluster(1) as cluster:
        repeats = 1
        one_worker_seconds, expected = time_study(cluster, repeats)
        while one_worker_seconds < MIN_SECONDS:
            repeats = ceil(1.15 * repeats * MIN_SECONDS / one_worker_seconds)
            one_worker_seconds, expected = time_study(cluster, repeats)
    with start_warm_cluster(2) as cluster:
        two_worker_seconds, results = time_study(cluster, repeats)
    if len(results.failed) or not (
        results.accuracy.equals(expected.accuracy) and results.fitness.equals(expected.fitness)
    ):
        raise SystemExit("The two-worker run has failed tasks, or its results differ from the one-worker run.")
    print(f"{len(results.accuracy)} configurations, {repeats} × 10 folds")
    print(
        f"1 worker: {one_worker_seconds:.1f} s   2 workers: {two_worker_seconds:.1f} s   "
        f"speed-up: {one_worker_seconds / two_worker_seconds:.2f}×"
    )


if __name__ == "__main__":
    run_cluster_benchmark()
