"""`kneighbors()` without X, after steps that remove, repeat, synthesize or transform training rows."""

import numpy as np
import pytest
from imblearn.over_sampling import SMOTE, RandomOverSampler
from scipy.spatial.distance import cdist
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA

from nnfuse import KNNClassifier

X, Y = load_wine(return_X_y=True)


@pytest.mark.parametrize(
    "pipeline",
    [["enn"], ["cnn"], [RandomOverSampler()], [SMOTE()], [PCA(5)], [PCA(5), "enn"], [SMOTE(), PCA(5), "enn"]],
    ids=str,
)
def test_each_training_row_gets_its_nearest_rows_excluding_itself(pipeline):
    model = KNNClassifier(3, prepare=[pipeline]).fit(X, Y)
    distances, indices = model.kneighbors()
    assert distances.shape == indices.shape == (len(X), 3)
    # wine has no duplicates, so only a row itself and its resampled copies are at distance 0.
    distances_with_self, _ = model.kneighbors(X, n_neighbors=12)
    np.testing.assert_allclose(distances, [row[row > 1e-9][:3] for row in distances_with_self])


def test_indices_after_instance_selection_refer_to_the_training_rows():
    model = KNNClassifier(3, scale="none", prepare="enn").fit(X, Y)
    expected_distances = cdist(X, X)
    np.fill_diagonal(expected_distances, np.inf)
    distances, indices = model.kneighbors()
    np.testing.assert_allclose(distances, np.take_along_axis(expected_distances, indices, axis=1))
