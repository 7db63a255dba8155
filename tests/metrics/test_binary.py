"""Jaccard's distance treats false as absent, however the Booleans are stored."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer

from nnfuse import KNNClassifier
from nnfuse.search import Index

BITS = np.random.default_rng(0).random((40, 12)) < 0.3
BITS[:30, 0], BITS[:30, 1] = False, True  # constant in the training rows only
LABELS = np.arange(30) % 2


@pytest.mark.parametrize(("true", "false"), [(True, False), ("yes", "no"), ("Y", None), (1.0, np.nan)])
def test_data_frame_distances_equal_scipy(true, false):
    frame = pd.DataFrame([[true if bit else false for bit in row] for row in BITS]).add_prefix("bit")
    used = slice(None) if false in (False, "no") else slice(2, None)  # an all-blank column has no type
    expected = np.sort(cdist(BITS[30:, used], BITS[:30, used], "jaccard"), axis=1)[:, :3]
    estimator = KNNClassifier(3, metric="jaccard").fit(frame.iloc[:30, used], LABELS)
    for fitted in (estimator, pickle.loads(pickle.dumps(estimator))):
        assert_allclose(fitted.kneighbors(frame.iloc[30:, used])[0], expected)


@pytest.mark.parametrize("prepare", ["none", "enn"])
def test_saved_model_of_yes_no_columns_equals_that_of_bits(cli, tmp_path, prepare):
    outputs = []
    for values in (BITS.astype(int), np.where(BITS, "yes", "no")):
        frame = pd.DataFrame(values).add_prefix("bit")
        frame[:30].assign(label=LABELS).to_csv(tmp_path / "train.csv", index=False)
        frame[30:].to_csv(tmp_path / "new.csv", index=False)
        model = tmp_path / f"model{len(outputs)}.nnfuse"
        cli("fit", "train.csv", "-o", model, "--no-cv", "-k", "3", "--metric", "jaccard", "--set", f"prepare={prepare}")
        predictions = tmp_path / f"predictions{len(outputs)}.csv"
        cli("predict", model, "new.csv", "--neighbors", "--top", "3", "-o", predictions)
        outputs.append(pd.read_csv(predictions).filter(like="distance").to_numpy())
    assert outputs[0].shape == (10, 3)
    assert_allclose(*outputs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("step", [SelectKBest(k=4), SimpleImputer(strategy="most_frequent"), "enn"])
def test_pickle_keeps_distances_after_a_step(step):
    frame = pd.DataFrame(BITS).add_prefix("bit")
    estimator = KNNClassifier(3, metric="jaccard", prepare=step).fit(frame[:30], LABELS)
    restored = pickle.loads(pickle.dumps(estimator))
    assert_allclose(restored.kneighbors(frame[30:])[0], estimator.kneighbors(frame[30:])[0])


def generate_high_cardinality_frame(row_count, category_count):
    """Return two high-cardinality features, one small nominal feature and six sparse numeric features."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 6)) * (rng.random((row_count, 6)) < 0.3)).add_prefix("x")
    for name, count in (("shop", category_count), ("city", category_count // 4), ("size", 3)):
        frame[name] = pd.Categorical([f"{name}{code}" for code in rng.integers(0, count, row_count)])
    return frame


@pytest.mark.parametrize("row_count", [200, 1500], ids=["brute force", "binary scan with aggregated ties"])
def test_high_cardinality_features_match_scipy_on_one_hot_rows(row_count):
    frame, k = generate_high_cardinality_frame(row_count + 60, row_count // 2), 7
    labels, members = np.arange(row_count) % 3, pd.get_dummies(frame).to_numpy(float) != 0
    distances = cdist(members[row_count:], members[:row_count], "jaccard")
    expected_distances = np.sort(distances, axis=1)[:, :k]
    estimator = KNNClassifier(k, metric="jaccard").fit(frame[:row_count], labels)
    assert_allclose(estimator.kneighbors(frame[row_count:])[0], expected_distances)

    is_tied = np.isclose(distances, expected_distances[:, -1:], rtol=1e-9, atol=0)
    is_nearer = (distances < expected_distances[:, -1:]) & ~is_tied
    votes = is_nearer + is_tied * ((k - is_nearer.sum(axis=1)) / is_tied.sum(axis=1))[:, None]
    assert_allclose(estimator.predict_proba(frame[row_count:]), votes @ np.eye(3)[labels] / k, atol=1e-9)


def test_high_cardinality_feature_adds_one_column_and_no_large_ties(monkeypatch):
    frame = generate_high_cardinality_frame(4100, 1200)[["x0", "shop"]]
    searches, find_nearest = [], Index.find_nearest

    def record_search(index, queries, *arguments):
        neighbors = find_nearest(index, queries, *arguments)
        searches.append((queries.shape[1], len(neighbors.points)))
        return neighbors

    monkeypatch.setattr(Index, "find_nearest", record_search)
    KNNClassifier(9, metric="jaccard").fit(frame[:4000], np.arange(4000) % 3).predict(frame[4000:])
    column_counts, entry_counts = zip(*searches, strict=True)
    assert set(column_counts) == {2}
    assert sum(entry_counts) <= 100 * 9
