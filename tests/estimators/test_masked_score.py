"""Masked arguments of `score`."""

import numpy as np
import pytest

from nnfuse import KNNClassifier, KNNRegressor

X, y = np.arange(4.0)[:, None], np.array([0, 0, 1, 1])


@pytest.mark.parametrize("estimator_class", [KNNClassifier, KNNRegressor])
def test_score_rejects_masked_targets_and_weights(estimator_class):
    estimator, masked = estimator_class(n_neighbors=1).fit(X, y), np.ma.array(y, mask=[0, 1, 0, 0])
    with pytest.raises(ValueError, match="y has no label"):
        estimator.score(X, masked)
    with pytest.raises(ValueError, match="sample_weight has no value"):
        estimator.score(X, y, masked)


def test_score_accepts_a_masked_array_without_masked_elements():
    estimator = KNNClassifier(n_neighbors=1).fit(X, y)
    assert estimator.score(X, np.ma.array([0, 0, 1, 0]), sample_weight=[1, 1, 1, 2]) == pytest.approx(0.6)
