"""Time fit and predict against the fastest exact search library, on tables, embeddings and binary vectors."""

from collections.abc import Iterator
from importlib.util import find_spec
from statistics import geometric_mean

import numpy as np

from benchmarks.inputs import BenchmarkData, generate_embeddings
from benchmarks.measure import format_target_status, run_isolated
from benchmarks.peers import BINARY_PEERS, PEERS
from benchmarks.search_timing import (
    SearchCase,
    compare_on_tabular_data,
    compare_with_peers,
    measure_and_verify_nnfuse,
    select_installed_peers,
)
from benchmarks.sentence_embeddings import REQUIRED_MODULES, load_sentence_embeddings

OTHER_METRICS = ["cosine", "chebyshev", "hamming", "minkowski"]

VECTOR_K = 20
"""The number of neighbours for embeddings and binary vectors."""
EMBEDDING_METRICS = ("euclidean", "cosine")
EMBEDDING_SHAPES = [(40_000, 256, 0), (50_000, 384, 0), (30_000, 768, 200), (16_000, 1536, 0)]
"""Training rows, dimensions and clusters. There are a quarter as many queries as rows."""

BIT_COUNT = 1024


def run_euclidean_and_manhattan_benchmark(tiny: bool = False) -> None:
    """Print the speed-ups on tabular data with Euclidean and Manhattan distance."""
    speedups = compare_on_tabular_data(["euclidean", "manhattan"], tiny).values()
    mean_speedup, min_speedup = geometric_mean(speedups), min(speedups)
    print(f"Geometric mean {mean_speedup:.2f}×; target 2×: {format_target_status(mean_speedup >= 2)}")
    print(f"Worst case {min_speedup:.2f}×; target 0.9×: {format_target_status(min_speedup >= 0.9)}")


def run_other_metrics_benchmark(tiny: bool = False) -> None:
    """Print the speed-ups on tabular data with cosine, Chebyshev, Hamming and Minkowski (p = 3) distance."""
    speedups = compare_on_tabular_data(OTHER_METRICS, tiny)
    groups = {
        metric: [speedup for (case_metric, _), speedup in speedups.items() if case_metric == metric]
        for metric in OTHER_METRICS
    }
    for title, group in (groups | {"all four": list(speedups.values())}).items():
        mean_speedup, target = geometric_mean(group), 2.5 if title == "cosine" else 3
        figures = f"geometric mean {mean_speedup:.2f}×, worst case {min(group):.2f}×"
        print(f"{title}: {figures}; target {target}×: {format_target_status(mean_speedup >= target)}")


def _iter_embedding_datasets(tiny: bool) -> Iterator[tuple[str, BenchmarkData]]:
    """Yield (name, data) for the generated embeddings and, if their dependencies are installed, the real ones."""
    for row_count, feature_count, cluster_count in [(2400, 256, 20)] if tiny else EMBEDDING_SHAPES:
        name = f"{'clustered' if cluster_count else 'Gaussian'} {row_count:,} × {feature_count:,}"
        yield name, generate_embeddings(row_count * 5 // 4, feature_count, cluster_count=cluster_count)
    if all(map(find_spec, REQUIRED_MODULES)):
        data = run_isolated(load_sentence_embeddings, 100 if tiny else 40_000)
        yield f"sentences {len(data.labels) * 4 // 5:,} × 384", data
    else:
        print(f"SKIPPED the sentence embeddings, which require {', '.join(REQUIRED_MODULES)}.")


def run_embeddings_benchmark(tiny: bool = False) -> None:
    """Print the speed-ups on float32 embeddings."""
    brute_force_peers = [
        backend for backend in PEERS if "tree" not in backend.variant and "float64" not in backend.variant
    ]
    peers = select_installed_peers(brute_force_peers[:2] if tiny else brute_force_peers)
    metrics = EMBEDDING_METRICS[1:] if tiny else EMBEDDING_METRICS
    speedups = [
        compare_with_peers(SearchCase(name, *data.split_train_test(), metric, VECTOR_K), peers)
        for name, data in _iter_embedding_datasets(tiny)
        for metric in metrics
    ]
    mean_speedup, min_speedup = geometric_mean(speedups), min(speedups)
    print(f"Geometric mean {mean_speedup:.2f}×; target 3×: {format_target_status(mean_speedup >= 3)}")
    print(f"Worst case {min_speedup:.2f}×; target 2×: {format_target_status(min_speedup >= 2)}")


def run_binary_vectors_benchmark(tiny: bool = False) -> None:
    """Print the speed-up over FAISS's binary index on dense and sparse 1,024-bit fingerprints."""
    peers, rng = select_installed_peers(BINARY_PEERS), np.random.default_rng(0)
    row_count, query_count = (600, 50) if tiny else (45_000, 5000)
    for density in (0.5, 0.05):
        bits = (rng.random((row_count + query_count, BIT_COUNT), np.float32) < density).astype(np.uint8)
        training = BenchmarkData(bits[:row_count], np.zeros(BIT_COUNT, bool), rng.integers(0, 4, row_count))
        case = SearchCase(
            f"{row_count:,} × {BIT_COUNT:,} bits, {density:.0%} set", training, bits[row_count:], "hamming", VECTOR_K
        )
        if peers:
            print(f"    target 2×: {format_target_status(compare_with_peers(case, peers) >= 2)}")
        jaccard_seconds = measure_and_verify_nnfuse(case._replace(metric="jaccard")).seconds
        print(f"    jaccard (not in FAISS's binary index): {jaccard_seconds:.3f} s")
