"""Compare the quantized scan with a brute-force oracle, with its size thresholds lowered for small data."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nnfuse.jit import TARGET_FEATURES
from nnfuse.jit.simd import BINARY, HAS_INT8_DOT_PRODUCT, INT8, INT16
from nnfuse.search import EMPTY_INDICES, Index
from nnfuse.search.distance import JACCARD
from nnfuse.search.kd_tree.build import KdTree
from nnfuse.search.quantized.backend import FLOAT32, ScanBackend
from tests.search.test_index import DATA_GENERATORS, assert_matches_oracle, make_distance_spec

COARSEST_BIT_WIDTH = INT8 if HAS_INT8_DOT_PRODUCT else INT16


@pytest.fixture(autouse=True)
def enable_scan_for_small_data(monkeypatch):
    """Remove the size thresholds of the quantized scan."""
    monkeypatch.setattr("nnfuse.search.quantized.scan.MIN_ELEMENTS", 0)
    monkeypatch.setattr("nnfuse.search.quantized.scan.MIN_ROWS", 0)
    monkeypatch.setattr("nnfuse.search.index._MIN_SCAN_FIRST_COLUMNS", 0)
    monkeypatch.setattr("nnfuse.search.quantized.backend._MAX_UNQUANTIZED_CALLS", 0)


@pytest.fixture(params=sorted({COARSEST_BIT_WIDTH, INT16}), ids="{} bits".format)
def bit_width(request, monkeypatch):
    """Force one bit width, and disable switching to a more precise backend."""
    monkeypatch.setattr("nnfuse.search.quantized.scan.HAS_INT8_DOT_PRODUCT", request.param == INT8)
    monkeypatch.setattr(ScanBackend, "_calibrate_scan", lambda *_: None)
    return request.param


def sample_index_options(rng, rows, queries):
    """Draw random counts, divisors and excluded points. Excluded points overwrite `queries` with their rows."""
    options = {}
    if rng.random() < 0.5:
        options["counts"] = rng.geometric(0.5, len(rows))
    if rng.random() < 0.3:
        options["divisors"] = 10 ** rng.uniform(-2, 2, len(rows))
    if rng.random() < 0.3:
        options["excluded_points"] = rng.integers(-1, len(rows), len(queries))
        queries[:] = rows[options["excluded_points"]]
    return options


@pytest.mark.parametrize("shape", DATA_GENERATORS)
def test_quantized_filter_retains_all_neighbors(shape, bit_width):
    rng = np.random.default_rng(len(shape))
    for _ in range(6):
        row_count, width = rng.choice([1, 31, 33, 400, 900]), rng.choice([24, 37, 130])
        values = DATA_GENERATORS[shape](rng, (row_count + rng.choice([1, 13]), width))
        options = sample_index_options(rng, values[:row_count], values[row_count:])
        if rng.random() < 0.5:
            options["weights"] = rng.random(width) * (rng.random(width) < 0.9)
        index = assert_matches_oracle(2, values[:row_count], values[row_count:], int(rng.choice([1, 5, 40])), **options)
        assert index._backend.bit_width == bit_width


@pytest.mark.parametrize("rounded", ["row", "query"])
def test_aligned_quantization_errors_retain_nearest_row(rounded, bit_width):
    """The nearest row is 9.51 steps away per column and rounds to 10. Slightly farther rows round to less.

    The first column fixes the quantization step at 1, and the zero rows fix the centre at 0.
    """
    rng = np.random.default_rng(0)
    if rounded == "row":
        query, nearest, others = 10, 0.49, rng.permuted(np.tile(np.arange(63) < 28, (30, 1)), axis=1)
    else:
        query, nearest, others = 0.49, 10, -9 - rng.permuted(np.tile(np.arange(63) < 4, (30, 1)), axis=1)
    steps = np.vstack([others, np.full(63, nearest), np.full(63, query)]) * rng.choice([-1, 1], 63)
    values = np.column_stack([np.full(32, 127 if bit_width == INT8 else 32_000), steps])
    rows = np.vstack([np.zeros((300, 64)), values[:-1]])
    assert assert_matches_oracle(2, rows, values[-1:], 1).find_nearest(values[-1:], 1).points.tolist() == [330]


def test_query_with_underestimated_limit_is_retried(bit_width, monkeypatch):
    monkeypatch.setattr("nnfuse.search.quantized.scan._RESIDUAL_WEIGHT_SCALE", -300.0)
    values = np.random.default_rng(0).normal(size=(640, 32))
    assert_matches_oracle(2, values[:600], values[600:], 5)


def test_outlier_queries_and_overflowed_candidates_match_oracle(bit_width, monkeypatch):
    monkeypatch.setattr("nnfuse.search.quantized.scan._MAX_EXTRA_CAPACITY", 64)
    rng = np.random.default_rng(1)
    queries = rng.normal(size=(24, 40)) * 10.0 ** np.repeat([0, -30, 3, 7, 11, 13, 39, 120], 3)[:, None]
    assert_matches_oracle(2, rng.normal(size=(500, 40)), queries, 5)


@pytest.mark.parametrize(
    ("size", "selection", "expected_bit_width"),
    [
        (1, np.s_[:], COARSEST_BIT_WIDTH),
        (1e9, np.s_[7, 3], COARSEST_BIT_WIDTH),
        (1e9, np.s_[7], COARSEST_BIT_WIDTH),
        (1e5, np.s_[:, :1], FLOAT32),
    ],
    ids=["plain", "outlier value", "outlier row", "dominant feature"],
)
def test_only_sustained_wasted_work_increases_precision(size, selection, expected_bit_width, monkeypatch):
    monkeypatch.setattr("nnfuse.search.quantized.scan._BLOCK_QUERIES", (24, 24))
    values = np.random.default_rng(2).normal(size=(2200, 64))
    values[selection] = size * np.sign(values[selection]) if size > 1 else values[selection]
    backend = assert_matches_oracle(2, values[:2000], values[2000:], 3)._backend
    assert backend.bit_width == expected_bit_width


@pytest.mark.parametrize(("rank", "expected_backend"), [(2, KdTree), (32, ScanBackend)])
@pytest.mark.parametrize("scan_first", [0, 96])
def test_backend_selection_follows_pruning_estimate(rank, expected_backend, scan_first, monkeypatch):
    monkeypatch.setattr("nnfuse.search.index._MIN_SCAN_FIRST_COLUMNS", scan_first)
    monkeypatch.setattr("nnfuse.search.index._QUERIES_BEFORE_TREE", 10)
    monkeypatch.setattr("nnfuse.search.index._QUERIES_BEFORE_SCAN", 10)
    rng = np.random.default_rng(3)
    values = rng.normal(size=(4020, rank)) @ rng.normal(size=(rank, 32))
    assert isinstance(assert_matches_oracle(2, values[:4000], values[4000:], 3)._backend, expected_backend)


def test_scan_and_tree_distances_are_bitwise_equal(monkeypatch):
    values, distance_spec = np.random.default_rng(4).normal(size=(520, 45)), make_distance_spec(2, 45, np.ones(45))
    scan_neighbors = Index(distance_spec, values[:500], np.ones(500, np.int64)).find_nearest(values[500:], 4)
    monkeypatch.setattr("nnfuse.search.quantized.scan.MIN_ROWS", 501)
    tree_neighbors = Index(distance_spec, values[:500], np.ones(500, np.int64)).find_nearest(values[500:], 4)
    assert (
        scan_neighbors.distances[scan_neighbors.ends - 1] == tree_neighbors.distances[tree_neighbors.ends - 1]
    ).all()


@pytest.mark.parametrize("seed", range(16))
def test_two_valued_codes_use_binary_scan(seed, monkeypatch):
    monkeypatch.setattr(ScanBackend, "_calibrate_scan", lambda *_: None)
    rng = np.random.default_rng(seed)
    row_count, width = rng.choice([100, 700]), rng.choice([32, 33, 200, 2100])
    values = (rng.random((row_count + 20, width)) < rng.choice([0.01, 0.5])) * 1.0
    values += rng.integers(-2, 3, width) * (seed % 2)
    values[rng.random(values.shape) < 0.1 / width] = -7  # unexpected third values, in a few rows and many queries
    values[row_count:][rng.random((20, width)) < 0.02] = -7
    options = sample_index_options(rng, values[:row_count], values[row_count:])
    index = assert_matches_oracle(
        [1, 2][seed // 8], values[:row_count], values[row_count:], int(rng.choice([1, 9])), numeric=0, **options
    )
    assert index._backend.bit_width == BINARY


def test_dense_bit_counts_do_not_overflow():
    values = (np.random.default_rng(0).random((70, 2100)) < np.linspace(0.9, 1, 70)[::-1, None]) * 1.0
    neighbors = Index(JACCARD, values, np.ones(70, np.int64)).find_nearest(values[:9], 3)
    expected = np.sort(cdist(values[:9] != 0, values != 0, "jaccard"))[:, 2]
    np.testing.assert_allclose(neighbors.distances[neighbors.ends - 1], expected, rtol=1e-15)


def test_binary_scan_switches_to_tree_if_third_values_are_common(monkeypatch):
    monkeypatch.setattr("nnfuse.search.index.choose_bit_width", lambda _: BINARY)
    values = np.random.default_rng(0).integers(0, 6, (1600, 64)) * 1.0
    index = assert_matches_oracle(1, values[:1500], values[1500:], 3, numeric=0)
    index.find_nearest(values[:1], 1)
    assert isinstance(index._backend, KdTree)


@pytest.mark.parametrize("seed", range(8))
def test_jaccard_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    width, k = [5, 70][seed % 2], 6
    values = rng.normal(size=(330, width)) * (rng.random((330, width)) < rng.random((330, 1)) ** 3)
    divisors = rng.integers(1, 4, 300) / 2 if seed & 2 else np.ones(300)
    index = Index(JACCARD, values[:300], np.ones(300, np.int64), *([divisors] if seed & 2 else []))
    neighbors = index.find_nearest(values[300:], k, EMPTY_INDICES)
    assert index._backend.bit_width == BINARY
    for expected, start, end in zip(
        cdist(values[300:] != 0, values[:300] != 0, "jaccard") / divisors, *neighbors[:2], strict=True
    ):
        assert sorted(neighbors.points[start:end]) == list(
            np.flatnonzero(expected <= np.sort(expected)[k - 1] * (1 + 1e-9))
        )
        np.testing.assert_allclose(neighbors.distances[start:end], expected[neighbors.points[start:end]], rtol=1e-15)


@pytest.mark.skipif("avx512f" not in TARGET_FEATURES, reason="without AVX-512, the other tests cover this code")
def test_scan_is_exact_on_avx2_target():
    """This target has 16 lanes and no int8 dot product, so it runs the same portable code as ARM."""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+popcnt"}
    arguments = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "aligned_quantization or binary_scan or outlier_queries",
    ]
    result = subprocess.run(arguments, env=os.environ | target, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
