"""Subnormal values, values beyond the training limit, and masked arrays."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nnfuse import KNNClassifier
from nnfuse.array_types import interpolate_linear
from nnfuse.classifiers.auto.feature_encoding import fit_feature_encoder
from nnfuse.exceptions import InputError
from nnfuse.metrics import FeatureStatistics

RNG = np.random.default_rng(0)
P_VALUES = RNG.permutation(np.append(10.0 ** -RNG.uniform(309, 322, 60), RNG.random(140)))
X, Y = RNG.normal(size=(40, 3)), np.arange(40) % 2
MASK = RNG.random(X.shape) < 0.2


def test_interpolation_between_subnormal_knots_is_linear():
    knots, values = np.array([0, 4e-320, 1]), np.array([0, 1e-320, 0.5, 2, np.nan])
    assert_allclose(interpolate_linear(values, knots, np.array([0.0, 1, 2])), [0, 0.25, 1.5, 2, np.nan], rtol=1e-3)


def test_subnormal_p_values_are_fitted(cli):
    pd.DataFrame({"p": P_VALUES, "size": np.sin(np.arange(200)), "label": P_VALUES < 0.05}).to_csv("p.csv", index=False)
    cli("fit", "p.csv", "-o", "model", "-k", "3")
    assert cli("predict", "model", "p.csv").stdout.count("\n") == 201


def test_rank_encoding_of_subnormal_values_is_finite_and_monotonic():
    values = np.sort(P_VALUES)[:, None]
    coordinates = fit_feature_encoder(FeatureStatistics(values, np.array([False]))).transform(values).coordinates[:, 0]
    assert np.isfinite(coordinates).all()
    assert (np.diff(coordinates) >= 0).all()


def test_out_of_range_array_value_reports_row_and_column():
    with pytest.raises(InputError, match=r"row 2, column 'x1': 1e\+308 is beyond"):
        KNNClassifier(1).fit(np.array([[0, 1], [1, 1e308], [2, 3]]), [0, 1, 0])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, object])
@pytest.mark.parametrize("container", [np.ma.asarray, list])
def test_masked_elements_equal_nan(dtype, container):
    values = (X * 10).round()
    masked = container(np.ma.masked_array(np.where(MASK, -999, values).astype(dtype), MASK))
    with_nan = np.where(MASK, np.nan, values)
    expected = KNNClassifier(3).fit(with_nan, Y).kneighbors(with_nan)[0]
    assert_array_equal(KNNClassifier(3).fit(masked, Y).kneighbors(with_nan)[0], expected)
    assert_array_equal(KNNClassifier(3).fit(with_nan, Y).kneighbors(masked)[0], expected)


def test_masked_label_or_group_is_rejected():
    masked = np.ma.masked_array(Y, np.arange(40) == 7)
    with pytest.raises(InputError, match="y has no label at position 7"):
        KNNClassifier().fit(X, masked)
    with pytest.raises(InputError, match="groups has no value at position 7"):
        KNNClassifier().fit(X, Y, groups=masked)
