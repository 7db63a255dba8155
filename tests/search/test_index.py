"""Compare the index with a brute-force oracle, on data designed to stress each optimization."""

import numpy as np
import pytest

from nnfuse.search import EMPTY_INDICES, DistanceSpec, Index, TooManyNeighborsError, merge_duplicates, run_in_batches
from nnfuse.search import distance as kinds
from nnfuse.utils.parallel import use_cores
from tests.oracles import brute_force

pytestmark = pytest.mark.parametrize("backend_family", ["indexed", "small table"], indirect=True)

REDUCTIONS = [2, 1, 3, 0.1, 0.5, 1.5, 2.7, 8, 100, "largest", "gapped", "gower", "hassanat"]
KIND_BY_REDUCTION = {
    1: kinds.ABSOLUTES,
    2: kinds.SQUARES,
    3: kinds.CUBES,
    "largest": kinds.MAXIMUM,
    "gapped": kinds.SQUARES_WITH_MISSING,
    "gower": kinds.GOWER,
    "hassanat": kinds.HASSANAT,
}


def make_distant_clusters(rng, shape, noise_scale):
    """Return five distant clusters with Gaussian noise of standard deviation `noise_scale`."""
    return rng.integers(-2, 3, (shape[0], 1)) * rng.normal(size=shape[1]) + noise_scale * rng.normal(size=shape)


def make_outlier_data(rng, shape, fraction, size):
    """Return Gaussian data in which `fraction` of the values are multiplied by `size`."""
    return rng.normal(size=shape) * np.where(rng.random(shape) < fraction, size, 1.0)


def make_near_ties(rng, shape):
    """Return rows that are almost equidistant from the last row, which serves as a query."""
    offsets = rng.permuted(np.tile(rng.random(shape[1]), (shape[0], 1)), axis=1) * rng.choice([-1, 1], shape)
    offsets[-1] = 0
    return offsets * (1 + 1e-7 * rng.random((shape[0], 1))) + 3 * rng.normal(size=shape[1])


DATA_GENERATORS = {
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "huge offset": lambda rng, shape: 1e12 + rng.integers(0, 2000, shape) / 8,
    "differences below float32's resolution": lambda rng, shape: make_distant_clusters(rng, shape, 1e-9),
    "differences near float32's resolution": lambda rng, shape: make_distant_clusters(rng, shape, 3e-7),
    "mixed magnitudes": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-12, 12, shape[1]),
    "heavy tails": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-20, 20, shape),
    "above float32": lambda rng, shape: rng.normal(size=shape) * 1e100,
    "below float32": lambda rng, shape: rng.normal(size=shape) * 1e-100,
    "a few outliers": lambda rng, shape: make_outlier_data(rng, shape, 0.01, 1e25),
    "many ties": lambda rng, shape: rng.integers(0, 3, shape) * 0.1,
    "ties far from the centre": lambda rng, shape: (
        rng.integers(0, 3, shape) + 1e3 * make_distant_clusters(rng, shape, 0)
    ),
    "near ties": make_near_ties,
}


def make_distance_spec(reduction, numeric, weights):
    """Return the specification for a Minkowski power or a named reduction."""
    power = 2.0 if reduction == "gapped" else 1.0 if isinstance(reduction, str) else float(reduction)
    ones = np.ones(len(weights))
    return DistanceSpec(KIND_BY_REDUCTION.get(reduction, kinds.POWERS), numeric, ones, ones, power, power).with_weights(
        weights
    )


def assert_matches_oracle(
    reduction,
    rows,
    queries,
    k,
    *,
    numeric=None,
    weights=None,
    counts=None,
    divisors=None,
    excluded_points=EMPTY_INDICES,
):
    """Assert that each list has exactly the k nearest rows and their ties, with exact distances. Return the index."""
    numeric = rows.shape[1] if numeric is None else numeric
    weights = np.ones(rows.shape[1]) if weights is None else weights
    counts = np.ones(len(rows), np.int64) if counts is None else counts
    index = Index(
        make_distance_spec(reduction, numeric, weights), rows, counts, *([] if divisors is None else [divisors])
    )
    checked_queries = []

    def check_batch(batch):
        neighbors = index.find_nearest(queries[batch], k, excluded_points[batch])
        for query, start, end in zip(range(len(queries))[batch], neighbors.starts, neighbors.ends, strict=True):
            expected = brute_force.compute_distances(reduction, queries[query], rows, numeric, weights)
            expected /= 1 if divisors is None else divisors
            remaining_counts = counts - (
                np.arange(len(rows)) == (excluded_points[query] if len(excluded_points) else -1)
            )
            kth_distance, points = (
                brute_force.compute_kth_distance(expected, remaining_counts, k),
                neighbors.points[start:end],
            )
            entry_counts = np.bincount(points, minlength=len(rows))
            assert (entry_counts[(expected <= kth_distance * (1 + 0.99e-9)) & (remaining_counts > 0)] == 1).all()
            assert not entry_counts[(expected > kth_distance * (1 + 1.01e-9)) | (remaining_counts == 0)].any()
            assert (np.abs(neighbors.distances[start:end] - expected[points]) <= 1e-12 * expected[points]).all()
            assert (np.diff(neighbors.distances[start:end]) >= 0).all()
            assert (neighbors.counts[start:end] == remaining_counts[points]).all()
            checked_queries.append(query)

    run_in_batches(check_batch, len(queries), k, len(rows))
    assert sorted(checked_queries) == list(range(len(queries)))
    return index


def check_random_configuration(seed):
    """Check a random combination of reduction, data, weights, counts, divisors and excluded points."""
    rng = np.random.default_rng(seed)
    reduction, generator_name = REDUCTIONS[seed % len(REDUCTIONS)], rng.choice(list(DATA_GENERATORS))
    row_count, width = rng.choice([1, 2, 63, 64, 65, 129, 700, 1500]), rng.choice([1, 2, 3, 7, 33])
    values = DATA_GENERATORS[generator_name](rng, (row_count + rng.choice([1, 5, 70]), width))
    numeric = width if rng.random() < 0.5 else rng.integers(width + 1)
    values[:, numeric:] = rng.integers(-2, 3, (len(values), width - numeric))
    if reduction in ("gapped", "gower"):
        is_missing = rng.random(values.shape) < rng.choice([0, 0.02, 0.5])
        is_missing[: rng.choice([0, row_count])] = False
        values[is_missing] = np.nan
    rows, queries = values[:row_count], values[row_count:]
    options = {"numeric": int(numeric)}
    if rng.random() < 0.5:
        options["weights"] = rng.uniform(0.1, 1, width) * (rng.random(width) < 0.9) * rng.choice([1, 0.02])
    if rng.random() < 0.5:
        options["counts"] = rng.geometric(0.5, row_count)
    if rng.random() < 0.3:
        options["divisors"] = 10 ** (rng.normal(size=row_count) * rng.choice([1e-7, 0.3, 8]))
    if rng.random() < 0.3:
        options["excluded_points"] = rng.integers(-1, row_count, len(queries))
        queries = rows[options["excluded_points"]]
    assert_matches_oracle(reduction, rows, queries, int(rng.choice([1, 2, 5, 16, 33, 100])), **options)


@pytest.mark.parametrize("shape", DATA_GENERATORS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_float32_filter_retains_all_neighbors(reduction, shape):
    values = DATA_GENERATORS[shape](np.random.default_rng(0), (712, 4))
    assert_matches_oracle(reduction, values[:700], values[700:], 7)


def test_small_table_builds_no_tree_or_scan(backend_family):
    values = np.random.default_rng(0).normal(size=(303, 100))
    for width in (3, 100):
        index = assert_matches_oracle(2, values[:300, :width].copy(), values[300:, :width], 5)
        assert (index._backend is None) == (backend_family == "small table")


@pytest.mark.parametrize("first_seed", range(0, 260, 26))
def test_random_configurations_match_oracle(first_seed):
    for seed in range(first_seed, first_seed + 26):
        check_random_configuration(seed)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_outlier_queries_match_oracle(reduction):
    rng = np.random.default_rng(1)
    queries = rng.normal(size=(24, 3))
    queries[:, 0] *= 10.0 ** np.repeat([1, 4, 7, 8, 14, 16, 39, 120], 3)
    assert_matches_oracle(reduction, rng.normal(size=(500, 3)), queries, 5)


@pytest.mark.parametrize("reduction", ["gower", "gapped"])
@pytest.mark.parametrize("weight", [1e-3, 1e-12, 1e-42])
def test_small_weights_with_missing_values(reduction, weight):
    rng = np.random.default_rng(2)
    values = make_distant_clusters(rng, (640, 3), 3e-7)
    values[rng.random(values.shape) < 0.1] = np.nan
    assert_matches_oracle(reduction, values[:600], values[600:], 5, weights=np.array([1, 2, 3]) * weight)


@pytest.mark.parametrize("spread", [0.3, 5, 40])
@pytest.mark.parametrize("reduction", [2, 1, 0.5, 8, "gower"])
def test_row_divisors_rescale_distances(reduction, spread):
    rng = np.random.default_rng(3)
    divisors = 10 ** rng.uniform(-spread, spread, 900)
    assert_matches_oracle(reduction, rng.normal(size=(900, 2)), rng.normal(size=(30, 2)), 6, divisors=divisors)


@pytest.mark.parametrize(("rows", "width"), [(6000, 2), (300, 40)], ids=["boxes prune", "pruning disabled"])
def test_multiple_query_blocks_match_oracle(rows, width):
    rng = np.random.default_rng(4)
    assert_matches_oracle(2, rng.random((rows, width)), rng.random((1200, width)), 3)


@pytest.mark.parametrize("reduction", [1, 2, 100, "largest", "gapped", "gower"])
def test_nominal_mismatch_counts_are_exact(reduction):
    codes = np.random.default_rng(5).integers(0, 3, (1050, 9)) + (2.0**24 - 3)
    assert_matches_oracle(reduction, codes[:1000], codes[1000:], 10, numeric=0)


def test_codes_too_large_for_float32_stay_distinct():
    codes = np.random.default_rng(5).integers(0, 3, (320, 6)) + 2.0**30
    assert_matches_oracle(1, codes[:300], codes[300:], 4, numeric=0)


def test_tie_of_all_rows_grows_candidate_capacity():
    corners = np.random.default_rng(6).choice([-1.0, 1.0], (6000, 14))
    assert_matches_oracle(2, corners, np.vstack([corners[:70], np.zeros((2, 14))]), 1)


def test_batch_over_entry_budget_is_split(monkeypatch):
    monkeypatch.setattr("nnfuse.search.index.ENTRY_BUDGET", 3000)
    corners, queries = np.random.default_rng(7).choice([-1.0, 1.0], (4000, 12)), np.zeros((20, 12))
    with pytest.raises(TooManyNeighborsError):
        Index(make_distance_spec(2, 12, np.ones(12)), corners, np.ones(4000, np.int64)).find_nearest(queries, 1)
    assert_matches_oracle(2, corners, queries, 1)


@pytest.mark.parametrize("k", [1, 3, 40])
def test_excluded_point_loses_one_row(k):
    rng = np.random.default_rng(8)
    rows = rng.integers(0, 12, (200, 2)).astype(float)
    assert_matches_oracle(1, rows, rows, k, counts=rng.geometric(0.4, 200), excluded_points=np.arange(200))


@pytest.mark.parametrize("k", [31, 32, 33, 500, 999, 1000, 5000])
def test_large_k_matches_oracle(k):
    rng = np.random.default_rng(9)
    assert_matches_oracle(2, rng.normal(size=(1000, 3)), rng.normal(size=(6, 3)), k)


@pytest.mark.parametrize("k", [5, 64, 65, 128, 300])
@pytest.mark.parametrize("fraction", [0.49, 0.51])
def test_clusters_spanning_a_split_match_oracle(k, fraction):
    rng = np.random.default_rng(11)
    rows = np.column_stack([rng.random(9000) < fraction, 0.001 * rng.normal(size=(9000, 2))])
    assert_matches_oracle(2, rows[:-150], rows[-150:], k)


@pytest.mark.parametrize("order", [np.sort, lambda column: np.sort(column)[::-1], np.zeros_like])
def test_sorted_and_constant_rows_match_oracle(order):
    rng = np.random.default_rng(10)
    assert_matches_oracle(2, order(rng.random(2000)).reshape(-1, 1).copy(), rng.random((10, 1)), 4)


@pytest.mark.parametrize("cores", [1, 2, 5])
@pytest.mark.parametrize("queries", [0, 1, 3, 40_001])
def test_batches_cover_each_query_once(queries, cores):
    covered = np.zeros(queries, int)

    def count_batch(batch):
        if len(covered[batch]) > 700:
            raise TooManyNeighborsError
        covered[batch] += 1

    with use_cores(cores):
        run_in_batches(count_batch, queries, 30, 1_000_000)
    assert (covered == 1).all()


def test_duplicates_merge_only_when_values_and_tag_agree():
    rng = np.random.default_rng(11)
    values, tags = rng.choice([0, 1, 1 + 2e-16, np.nan], (3000, 3)), rng.integers(0, 2, 3000)
    unique_rows = merge_duplicates(values, tags)
    keys = [(row.tobytes(), tag) for row, tag in zip(values, tags, strict=True)]
    assert [keys[row] for row in unique_rows.first_rows] == list(dict.fromkeys(keys))
    assert [keys[row] for row in unique_rows.first_rows[unique_rows.inverse]] == keys
    assert (unique_rows.counts == np.bincount(unique_rows.inverse)).all()
