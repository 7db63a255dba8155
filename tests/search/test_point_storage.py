"""Test that large float32 and uint8 arrays are searched in their stored dtype, with the same results as float64."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nnfuse import KNNClassifier
from nnfuse.search import merge_duplicates


@pytest.fixture(scope="module")
def embeddings():
    """Return float32 training rows, labels and queries, including a constant column, zero rows and duplicates."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4230, 130)).astype(np.float32) + rng.normal(size=130).astype(np.float32)
    values[:, 7], values[[5, -1]], values[100:103], values[-2] = 0, 0, values[99], values[50]
    return values[:4200], rng.integers(0, 2, 4200), values[4200:]


@pytest.mark.parametrize("scale", ["none", "minmax", "standard", "robust"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_float32_rows_give_float64_distances(embeddings, metric, scale):
    rows, labels, queries = embeddings
    distances = KNNClassifier(n_neighbors=7, metric=metric, scale=scale).fit(rows, labels).kneighbors(queries)[0]
    rows, queries = (np.delete(array, 7, axis=1).astype(float) for array in (rows, queries))
    offset, spread = {
        "none": (0, 1),
        "minmax": (rows.min(axis=0), np.ptp(rows, axis=0)),
        "standard": (rows.mean(axis=0), rows.std(axis=0)),
        "robust": (np.median(rows, axis=0), np.subtract(*np.quantile(rows, [0.75, 0.25], axis=0))),
    }[scale]
    expected = np.nan_to_num(cdist((queries - offset) / spread, (rows - offset) / spread, metric), nan=1.0)
    expected[-1, 5] = 0  # two zero rows
    np.testing.assert_allclose(distances, np.sort(expected)[:, :7], rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("dtype", [np.bool_, np.int64, np.float32])
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_binary_fingerprints_match_scipy_for_each_dtype(metric, dtype):
    rng = np.random.default_rng(1)
    bits = rng.random((2130, 256)) < 0.1
    model = KNNClassifier(n_neighbors=5, metric=metric).fit(bits[:2100].astype(dtype), rng.integers(0, 2, 2100))
    expected = np.sort(cdist(bits[2100:], bits[:2100], metric))[:, :5]
    np.testing.assert_allclose(model.kneighbors(bits[2100:].astype(dtype))[0], expected, rtol=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_fit_and_predict_allocate_no_float64_copy(embeddings, metric):
    rows, labels, queries = embeddings
    model = KNNClassifier(metric=metric)
    model.fit(rows, labels).predict(queries)  # loads the kernels
    tracemalloc.start()
    model.fit(rows, labels).predict(queries[:3])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.nbytes < peak < 2 * rows.nbytes


@pytest.mark.parametrize(("dtype", "width"), [(np.uint8, 5), (np.uint8, 8), (np.float32, 3), (np.float32, 4)])
def test_duplicates_merge_for_each_dtype(dtype, width):
    values = np.random.default_rng(2).integers(0, 2, (900, width)).astype(dtype)
    unique_rows = merge_duplicates(values, np.zeros(900, np.int64))
    assert len(unique_rows.first_rows) == len(np.unique(values, axis=0))
    assert (values[unique_rows.first_rows[unique_rows.inverse]] == values).all()
