"""Time the inputs that defeat candidate filtering, calls with few queries, and other known worst cases."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.inputs import BenchmarkData, generate_embeddings, generate_gaussian_data
from benchmarks.measure import format_target_status, measure_best_seconds, run_isolated
from benchmarks.peers import NNFUSE_BACKEND, PEERS, SearchBackend
from benchmarks.search import EMBEDDING_METRICS, VECTOR_K
from benchmarks.search_timing import SearchCase, compare_with_peers, select_installed_peers

FEW_QUERY_COUNT = 100


def _select_matrix_product_peers() -> list[SearchBackend]:
    """Return NumPy and, if it is installed, FAISS with BLAS."""
    return select_installed_peers([peer for peer in PEERS if peer.library == "numpy" or peer.variant == "flat, BLAS"])


def _iter_unpruned_cases(row_count: int, query_count: int) -> Iterator[SearchCase]:
    """Yield Gaussian vectors of 256 dimensions, and variants on which the quantized filter does not prune."""
    data, rng = generate_embeddings(row_count + query_count, 256), np.random.default_rng(1)
    values, is_query = data.values, (np.arange(row_count + query_count) >= row_count)[:, None]
    is_zero = rng.random((len(values), 1)) < 0.3
    cluster_centers = rng.standard_normal((4, 256), np.float32)[rng.integers(0, 4, len(values))]
    variants = {
        "Gaussian": (values, "euclidean"),
        "queries scaled by 10,000": (np.where(is_query, 10_000 * values, values), "euclidean"),
        "four tight clusters": (cluster_centers + 1e-3 * values, "euclidean"),
        "30% zero rows and queries": (np.where(is_zero, 0, values), "cosine"),
        "30% zero queries, no zero row": (np.where(is_zero & is_query, 0, values), "cosine"),
    }
    for name, (variant, metric) in variants.items():
        training = BenchmarkData(variant[:row_count], data.nominal, data.labels[:row_count])
        yield SearchCase(name, training, variant[row_count:], metric, VECTOR_K)


def _time_predict(backend: SearchBackend, case: SearchCase, earlier_queries: np.ndarray | None = None) -> float:
    """Time predictions of a fitted model that has already answered `earlier_queries`, if given."""
    fitted = backend.fit(case.training.values, case.training.labels, case.metric, case.k)
    fitted.predict(case.queries)
    if earlier_queries is not None:
        fitted.predict(earlier_queries)
    return measure_best_seconds(lambda: fitted.predict(case.queries))


def _time_jaccard(row_count: int, category_count: int) -> float:
    """Time fit and 300 queries on three sparse numeric features and one nominal feature."""
    from nnfuse import KNNClassifier

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((row_count + 300, 3)) * (rng.random((row_count + 300, 3)) < 0.3)).add_prefix("x")
    frame["category"] = pd.Categorical(np.char.add("c", rng.integers(0, category_count, len(frame)).astype(str)))
    labels, estimator = rng.integers(0, 3, row_count), KNNClassifier(5, metric="jaccard")
    return measure_best_seconds(lambda: estimator.fit(frame[:row_count], labels).predict(frame[row_count:]))


def _time_k_sweep(row_count: int, parameters: dict) -> float:
    """Time the tuning of k from 1 to a quarter of the rows, on two overlapping classes."""
    from nnfuse import KNNClassifier

    data = generate_gaussian_data(row_count, 8, class_count=2, separation=0.5)
    estimator = KNNClassifier(list(range(1, row_count // 4 + 1)), **parameters)
    return measure_best_seconds(lambda: estimator.fit(data.values, data.labels))


def _print_ratio(title: str, seconds: float, baseline_seconds: float, max_ratio: float) -> None:
    """Print a time, its ratio to a baseline, and whether the ratio is at most `max_ratio`."""
    ratio = seconds / baseline_seconds
    print(
        f"{title}: {seconds:.3f} s against {baseline_seconds:.3f} s, {ratio:.2f}× the time; "
        f"at most {max_ratio}×: {format_target_status(ratio <= max_ratio)}"
    )


def run_worst_cases_benchmark(tiny: bool = False) -> None:
    """Print each worst case's time relative to the faster of NumPy and FAISS, or to nnfuse on ordinary input."""
    peers, divisor = _select_matrix_product_peers(), 10 if tiny else 1
    print(f"{20_000 // divisor:,} × 256, fit and {1000 // divisor:,} queries")
    for case in _iter_unpruned_cases(20_000 // divisor, 1000 // divisor):
        print(f"    target 0.5×: {format_target_status(compare_with_peers(case, peers) >= 0.5)}")

    training, queries = generate_embeddings(62_500 // divisor, 384).split_train_test()
    case = SearchCase("", training, queries[:1000], "cosine", VECTOR_K)
    before, after = (
        run_isolated(_time_predict, NNFUSE_BACKEND, case, earlier) for earlier in (None, np.zeros_like(queries[:40]))
    )
    _print_ratio("cosine after a batch of 40 zero queries, against before", after, before, 1.2)

    few, many = (run_isolated(_time_jaccard, 10_000 // divisor, count) for count in (300, 3000))
    _print_ratio("jaccard with 3,000 categories, against 300", many, few, 10)

    accuracy_seconds = run_isolated(_time_k_sweep, 4000 // divisor, {})
    for parameters in ({"scoring": "log_loss"}, {"decision": "tuned"}):
        seconds = run_isolated(_time_k_sweep, 4000 // divisor, parameters)
        _print_ratio(f"k = 1..{1000 // divisor} with {parameters}, against accuracy", seconds, accuracy_seconds, 3)


def run_few_queries_benchmark(tiny: bool = False) -> None:
    """Print the speed-up of a 100-query call over the faster of NumPy and FAISS, with and without the fit."""
    peers = _select_matrix_product_peers()
    training, queries = generate_embeddings(2500 if tiny else 75_000, 384).split_train_test()
    for metric in EMBEDDING_METRICS:
        name = f"Gaussian {len(training.labels):,} × 384, fit and {FEW_QUERY_COUNT} queries"
        case = SearchCase(name, training, queries[:FEW_QUERY_COUNT], metric, VECTOR_K)
        print(f"    target 1×: {format_target_status(compare_with_peers(case, peers) >= 1)}")
        peer_seconds = min(run_isolated(_time_predict, peer, case) for peer in peers)
        _print_ratio("    predict alone", run_isolated(_time_predict, NNFUSE_BACKEND, case), peer_seconds, 1)
