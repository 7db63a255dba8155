"""Compare metrics written with array operations against NumPy, and check that they allocate no memory per pair."""

import math

import numpy as np
import pytest

from nnfuse import KNNClassifier
from nnfuse.exceptions import InputError
from nnfuse.metrics.base import METRIC_SIGNATURE
from nnfuse.plugins.compilation import _compile_fused_function

WEIGHTS = np.linspace(0.5, 2, 6)


def canberra(a, b):
    return np.sum(np.abs(a - b) / np.maximum(np.abs(a) + np.abs(b), 1e-300))


def masked_chi_square(a, b):
    total = abs(a) + abs(b)
    is_used = (total > 0) & ~(a == b)
    return float(((a - b)[is_used] ** 2 / total[is_used]).sum()) / len(a)


def guarded_cosine(a, b):
    norms = np.linalg.norm(a) * math.sqrt(b @ b)
    if norms == 0:
        return 1.0
    return max(0.0, 1 - np.dot(a, b) / norms)


def center_row(row):
    return row - row.mean()


def weighted_mixture(a, b, power=1.5):
    difference = np.abs(center_row(a) - center_row(b))
    result = saved = np.max(WEIGHTS * difference)
    result += np.where(a > b, difference**power, 0).sum()
    return result + saved + np.count_nonzero(a) + np.mean(a != b) + (a < 0).any()


def sliced(a, b):
    return np.abs(a[1:] - b[1:]).sum()


def sorted_rows(a, b):
    return np.abs(np.sort(a) - np.sort(b)).sum()


def updated_in_place(a, b):
    difference = alias = np.abs(a - b)
    difference *= 2
    return alias.sum()


def indexed_by_integers(a, b):
    return np.abs(a[(b > 0) * 1]).sum()


def randomized(a, b):
    return np.abs(a - b).sum() + np.random.rand()  # noqa: NPY002


def generate_sparse_rows(row_count, column_count=6):
    """Return Gaussian rows with many zeros. The first row is entirely zero."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(row_count, column_count)) * (rng.random((row_count, column_count)) < 0.7)
    rows[0] = 0
    return rows


@pytest.mark.parametrize("function", [canberra, masked_chi_square, guarded_cosine, weighted_mixture])
def test_fused_metric_matches_numpy_without_allocating(function):
    fused, rows = _compile_fused_function(function, (), METRIC_SIGNATURE), generate_sparse_rows(12)
    rows.flags.writeable = False
    actual, expected = ([[metric(a, b) for a in rows] for b in rows] for metric in (fused, function))
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-15)
    llvm_code = fused.inspect_llvm(fused.signatures[0])
    assert "NRT_MemInfo_alloc" not in llvm_code


@pytest.mark.parametrize("function", [sliced, sorted_rows, updated_in_place, indexed_by_integers, randomized])
def test_unsupported_operations_are_not_fused(function):
    assert _compile_fused_function(function, (), METRIC_SIGNATURE) is None


def test_estimator_searches_with_fused_metric(monkeypatch):
    results = []

    def record_result(*arguments):
        results.append(_compile_fused_function(*arguments))
        return results[-1]

    monkeypatch.setattr("nnfuse.plugins.compilation._compile_fused_function", record_result)
    rows, labels = generate_sparse_rows(50), np.arange(40) % 2
    estimator = KNNClassifier(3, metric=weighted_mixture, scale="none").fit(rows[:40], labels)
    expected = np.sort([[weighted_mixture(a, b) for b in rows[:40]] for a in rows[40:]])[:, :3]
    np.testing.assert_allclose(estimator.kneighbors(rows[40:])[0], expected, rtol=1e-13)
    assert results[0] is not None

    narrow_rows = generate_sparse_rows(40, 5)
    with pytest.raises((InputError, ValueError), match="broadcast"):
        estimator.fit(narrow_rows, labels).predict(narrow_rows)
