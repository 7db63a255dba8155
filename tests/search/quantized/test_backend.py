"""Check the float32 filter against the brute-force oracle, and count the work of inputs that defeat quantization."""

from collections import Counter

import numpy as np
import pytest

from nnfuse import KNNClassifier
from nnfuse.search import Index
from nnfuse.search.quantized import backend, float32_filter, scan
from tests.search.quantized.test_scan import sample_index_options
from tests.search.test_index import DATA_GENERATORS, assert_matches_oracle, make_distance_spec

ROW_COUNT, COLUMN_COUNT, QUERY_COUNT, K = 6000, 96, 120, 5


@pytest.fixture
def work_counts(monkeypatch):
    """Count quantized rows, query-point pairs in each filter, and candidates passed to exact re-ranking."""
    counts = Counter()

    def count_calls(module, name, key, measure):
        function = getattr(module, name)

        def call_and_count(*arguments, **keywords):
            counts[key] += int(measure(*arguments, **keywords))
            return function(*arguments, **keywords)

        monkeypatch.setattr(module, name, call_and_count)

    count_calls(scan, "quantize_rows", "quantized rows", lambda _, rows, __, are_queries: len(rows) * (not are_queries))
    count_calls(scan, "filter_candidates", "quantized pairs", lambda *arguments: arguments[2] * arguments[4])
    count_calls(scan, "rerank_exact", "exact pairs", lambda *arguments: arguments[-1].sizes.clip(0).sum())
    count_calls(
        float32_filter, "_filter_rows", "float32 pairs", lambda rows, block, *_: len(rows.counts) * len(block.sizes)
    )
    return counts


@pytest.fixture(params=["default capacity", "small capacity"])
def force_float32_filter(request, monkeypatch):
    """Use the float32 filter on any data. A small capacity forces overflow and recentering."""
    monkeypatch.setattr("nnfuse.search.index._MIN_SCAN_FIRST_COLUMNS", 0)
    monkeypatch.setattr("nnfuse.search.index.choose_bit_width", lambda _: backend.FLOAT32)
    if request.param == "small capacity":
        monkeypatch.setattr(float32_filter, "_MIN_CAPACITY", 2)
        monkeypatch.setattr(float32_filter, "_CANDIDATES_PER_NEIGHBOR", 2)


@pytest.mark.parametrize("shape", DATA_GENERATORS)
def test_float32_filter_matches_oracle(shape, force_float32_filter, work_counts):
    rng = np.random.default_rng(len(shape))
    for _ in range(8):
        row_count, width = rng.choice([1, 7, 33, 400, 900]), rng.choice([24, 37, 130])
        values = DATA_GENERATORS[shape](rng, (row_count + rng.choice([1, 13, 40]), width))
        options = sample_index_options(rng, values[:row_count], values[row_count:])
        if rng.random() < 0.5:
            options["weights"] = rng.random(width) * (rng.random(width) < 0.9)
        assert_matches_oracle(2, values[:row_count], values[row_count:], int(rng.choice([1, 5, 40])), **options)
    assert work_counts["float32 pairs"] > 0
    assert work_counts["quantized pairs"] == 0


def test_float32_filter_matches_oracle_for_distant_and_repeated_queries(force_float32_filter):
    rng = np.random.default_rng(1)
    queries = rng.normal(size=(30, 40)) * 10.0 ** np.repeat([0, -30, 3, 5, 7, 9, 11, 15, 39, 120], 3)[:, None]
    assert_matches_oracle(2, rng.normal(size=(500, 40)), queries[rng.integers(0, 30, 90)], 5)


def generate_gaussian_rows(seed=0):
    """Return training rows and queries from one isotropic Gaussian."""
    values = np.random.default_rng(seed).normal(size=(ROW_COUNT + QUERY_COUNT, COLUMN_COUNT))
    return values[:ROW_COUNT], values[ROW_COUNT:]


@pytest.mark.parametrize("case", ["distant queries", "tight clusters", "sorted tight clusters"])
def test_unpruned_queries_cost_about_one_matrix_product(case, work_counts):
    rows, queries = generate_gaussian_rows()
    if case == "distant queries":
        queries *= 10_000
    else:
        centers = generate_gaussian_rows(seed=1)[0][:4]
        clusters = np.arange(ROW_COUNT) % 4
        rows = centers[np.sort(clusters) if case.startswith("sorted") else clusters] + 1e-5 * rows
        queries = centers[clusters[:QUERY_COUNT]] + 1e-5 * queries
    assert_matches_oracle(2, rows, queries, K)
    assert 0 < work_counts["float32 pairs"] <= 1.5 * ROW_COUNT * QUERY_COUNT
    assert work_counts["exact pairs"] <= 4 * K * QUERY_COUNT


def test_zero_queries_under_cosine_are_searched_once(work_counts):
    rows, queries = generate_gaussian_rows()
    rng = np.random.default_rng(2)
    rows, queries = (values * (rng.random((len(values), 1)) > 0.3) for values in (rows, queries))
    labels = np.where(rows.any(axis=1), 0, 1)
    predictions = KNNClassifier(n_neighbors=K, metric="cosine", scale="none").fit(rows, labels).predict(queries)
    assert (predictions == ~queries.any(axis=1)).all()
    assert work_counts["exact pairs"] <= ROW_COUNT


@pytest.mark.parametrize("factor", [0, 10_000])
def test_unpruned_batch_does_not_affect_later_queries(factor, work_counts):
    rows, queries = generate_gaussian_rows()
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)  # a zero query ties with every row
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    index = Index(make_distance_spec(2, COLUMN_COUNT, np.ones(COLUMN_COUNT)), rows, np.ones(ROW_COUNT, np.int64))
    index.find_nearest(queries, K)

    def count_search_work(batch):
        work_counts.clear()
        index.find_nearest(batch, K)
        return dict(work_counts)

    expected_work = count_search_work(queries)
    for _ in range(3):
        unpruned_work = count_search_work(factor * queries[:40])
        assert unpruned_work["float32 pairs"] > 0
        assert unpruned_work["quantized rows"] == 0
    assert count_search_work(queries) == expected_work


def test_rows_are_quantized_only_after_enough_queries(work_counts):
    rows, queries = generate_gaussian_rows()
    index = assert_matches_oracle(2, rows, queries[:10], K)
    assert work_counts["quantized rows"] == 0
    for _ in range(10):
        index.find_nearest(queries[:10], K)
    assert work_counts["quantized rows"] == ROW_COUNT
