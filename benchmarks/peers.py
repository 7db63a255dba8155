"""Adapt nnfuse and other exact search libraries (the peers) to one interface, in each competitive configuration."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

MINKOWSKI_POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf, "minkowski": 3}
ALL_METRICS = (*MINKOWSKI_POWERS, "cosine", "hamming")
MAX_SCORE_MATRIX_SIZE = 2**23
"""Query-row pairs in one NumPy matrix product, which bounds its memory."""


class FittedSearch(NamedTuple):
    """Functions that map queries to predicted labels and to k-th neighbour distances, both of shape (n_queries,)."""

    predict: Callable[[np.ndarray], np.ndarray]
    kth_distances: Callable[[np.ndarray], np.ndarray]


class SearchBackend(NamedTuple):
    """One configuration of a library, with its supported metrics and its `fit(X_train, y_train, metric, k)`."""

    library: str
    variant: str
    dtype: type
    """The input is converted to this type before timing starts."""
    metrics: tuple[str, ...]
    fit: Callable[[np.ndarray, np.ndarray, str, int], FittedSearch]


def _fit_nnfuse(X_train: np.ndarray, y_train: np.ndarray, metric: str, k: int) -> FittedSearch:
    """Fit `KNNClassifier` without scaling."""
    from nnfuse import KNNClassifier

    model = KNNClassifier(n_neighbors=k, metric=metric, scale="none").fit(X_train, y_train)
    return FittedSearch(model.predict, lambda queries: model.kneighbors(queries)[0][:, -1])


def _add_majority_vote(
    find_neighbors: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], y_train: np.ndarray, power=1
) -> FittedSearch:
    """Build a classifier from `find_neighbors`, which returns distances raised to `power` and row indices."""
    class_count = y_train.max() + 1

    def predict(queries: np.ndarray) -> np.ndarray:
        flat_indices = y_train[find_neighbors(queries)[1]] + class_count * np.arange(len(queries))[:, None]
        return (
            np.bincount(flat_indices.ravel(), minlength=class_count * len(queries))
            .reshape(-1, class_count)
            .argmax(axis=1)
        )

    return FittedSearch(predict, lambda queries: find_neighbors(queries)[0][:, -1].astype(float).clip(0) ** (1 / power))


def _fit_faiss(X_train: np.ndarray, y_train: np.ndarray, metric: str, k: int, *, uses_blas: bool) -> FittedSearch:
    """Build a flat FAISS index, with its BLAS path forced on or off."""
    import faiss

    faiss.cvar.distance_compute_blas_threshold = 0 if uses_blas else 2**31 - 1
    power = MINKOWSKI_POWERS[metric]
    metric_types = {1: faiss.METRIC_L1, 2: faiss.METRIC_L2, 3: faiss.METRIC_Lp, np.inf: faiss.METRIC_Linf}
    index = faiss.IndexFlat(X_train.shape[1], metric_types[power])
    index.metric_arg = power
    index.add(X_train)
    return _add_majority_vote(lambda queries: index.search(queries, k), y_train, 1 if power == np.inf else power)


def _fit_numpy(X_train: np.ndarray, y_train: np.ndarray, metric: str, k: int) -> FittedSearch:
    """Search by a matrix product and `argpartition`, without copying or normalizing `X_train`."""
    squared_norms = np.einsum("ij,ij->i", X_train, X_train)
    inverse_norms = 1 / np.maximum(np.sqrt(squared_norms), 1e-30)

    def search_block(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        query_offsets = np.einsum("ij,ij->i", queries, queries)[:, None]
        if metric == "cosine":
            scores = (-queries / np.maximum(np.sqrt(query_offsets), 1e-30)) @ X_train.T
            scores *= inverse_norms
            query_offsets = 1
        else:
            scores = (-2 * queries) @ X_train.T
            scores += squared_norms
        indices = np.argpartition(scores, k - 1, axis=1)[:, :k].copy()
        return np.take_along_axis(scores, indices, axis=1) + query_offsets, indices

    def find_neighbors(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        block_count = min(len(queries), -(-len(queries) * len(X_train) // MAX_SCORE_MATRIX_SIZE))
        distances, indices = zip(*map(search_block, np.array_split(queries, block_count)), strict=True)
        return np.vstack(distances), np.vstack(indices)

    return _add_majority_vote(find_neighbors, y_train, 1 if metric == "cosine" else 2)


def _fit_faiss_bits(X_train: np.ndarray, y_train: np.ndarray, metric: str, k: int, *, uses_heap: bool) -> FittedSearch:
    """Build a binary FAISS index. Bit packing is included in the timing, as it is for nnfuse."""
    import faiss

    index = faiss.IndexBinaryFlat(X_train.shape[1])
    index.use_heap = uses_heap
    index.add(np.packbits(X_train, axis=1))

    def find_neighbors(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bit_counts, indices = index.search(np.packbits(queries, axis=1), k)
        return bit_counts / X_train.shape[1], indices

    return _add_majority_vote(find_neighbors, y_train)


def _fit_intelex(X_train: np.ndarray, y_train: np.ndarray, metric: str, k: int, *, algorithm: str) -> FittedSearch:
    """Fit the classifier of scikit-learn-intelex."""
    from sklearnex.neighbors import KNeighborsClassifier

    model = KNeighborsClassifier(k, algorithm=algorithm, metric=metric, p=3 if metric == "minkowski" else 2, n_jobs=-1)
    model.fit(X_train, y_train)
    return FittedSearch(model.predict, lambda queries: model.kneighbors(queries)[0][:, -1])


def _fit_scipy(X_train: np.ndarray, y_train: np.ndarray, metric: str, k: int) -> FittedSearch:
    """Build a SciPy k-d tree."""
    from scipy.spatial import KDTree

    tree = KDTree(X_train, leafsize=32, balanced_tree=False)
    return _add_majority_vote(lambda queries: tree.query(queries, k, p=MINKOWSKI_POWERS[metric], workers=-1), y_train)


def _fit_sklearn(X_train: np.ndarray, y_train: np.ndarray, metric: str, k: int, *, algorithm: str) -> FittedSearch:
    """Fit scikit-learn's `NearestNeighbors`."""
    from sklearn.neighbors import NearestNeighbors

    model = NearestNeighbors(n_neighbors=k, algorithm=algorithm, metric=metric, p=3, n_jobs=-1)
    return _add_majority_vote(model.fit(X_train).kneighbors, y_train)


def _fit_peer(
    fit: Callable[..., FittedSearch], X_train: np.ndarray, y_train: np.ndarray, metric: str, k: int, **options
) -> FittedSearch:
    """Call `fit`, computing cosine as Euclidean distance on unit-norm rows, which is these peers' fastest path."""
    if metric != "cosine":
        return fit(X_train, y_train, metric, k, **options)

    def normalize_rows(values: np.ndarray) -> np.ndarray:
        return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-30)

    fitted = fit(normalize_rows(X_train), y_train, "euclidean", k, **options)
    return FittedSearch(
        lambda queries: fitted.predict(normalize_rows(queries)),
        lambda queries: fitted.kth_distances(normalize_rows(queries)) ** 2 / 2,
    )


def _make_peer_backend(library: str, variant: str, dtype: type, metrics: tuple[str, ...], **options) -> SearchBackend:
    """Create the backend for `library`, passing `options` to its fit function."""
    return SearchBackend(library, variant, dtype, metrics, partial(_fit_peer, LIBRARIES[library][1], **options))


LIBRARIES = {
    "scikit-learn-intelex": ("sklearnex", _fit_intelex),
    "faiss-cpu": ("faiss", _fit_faiss),
    "numpy": ("numpy", _fit_numpy),
    "scipy": ("scipy", _fit_scipy),
    "scikit-learn": ("sklearn", _fit_sklearn),
}
_L2_METRICS, _NORM_METRICS = ("euclidean", "cosine"), (*MINKOWSKI_POWERS, "cosine")

NNFUSE_BACKEND = SearchBackend("nnfuse", "", np.float64, ALL_METRICS, _fit_nnfuse)
# The backends that are usually fastest come first, so that slow ones exceed the time limit and are extrapolated.
PEERS = [
    _make_peer_backend("scikit-learn-intelex", "brute force, float32", np.float32, _NORM_METRICS, algorithm="brute"),
    _make_peer_backend("scikit-learn-intelex", "k-d tree, float32", np.float32, _L2_METRICS, algorithm="kd_tree"),
    SearchBackend("numpy", "product, float32", np.float32, _L2_METRICS, _fit_numpy),
    _make_peer_backend("faiss-cpu", "flat, BLAS", np.float32, _L2_METRICS, uses_blas=True),
    _make_peer_backend("faiss-cpu", "flat, direct", np.float32, _NORM_METRICS, uses_blas=False),
    _make_peer_backend("scipy", "k-d tree", np.float64, _NORM_METRICS),
    _make_peer_backend("scikit-learn", "brute force, float32", np.float32, ALL_METRICS, algorithm="brute"),
    _make_peer_backend("scikit-learn", "brute force, float64", np.float64, ALL_METRICS, algorithm="brute"),
    _make_peer_backend("scikit-learn", "k-d tree", np.float64, _NORM_METRICS, algorithm="kd_tree"),
    _make_peer_backend("scikit-learn", "ball tree", np.float64, ALL_METRICS, algorithm="ball_tree"),
]
BINARY_PEERS = [
    SearchBackend("faiss-cpu", variant, np.uint8, ("hamming",), partial(_fit_faiss_bits, uses_heap=uses_heap))
    for variant, uses_heap in (("binary, heap", True), ("binary, counting", False))
]
