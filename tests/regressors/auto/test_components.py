"""The `auto` regressor's ridge models and target transforms, against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy.stats import boxcox, zscore
from sklearn.linear_model import Ridge

from nnfuse.classifiers.auto.feature_encoding import fit_feature_encoder
from nnfuse.classifiers.auto.folds import FoldGroup
from nnfuse.metrics import FeatureStatistics
from nnfuse.regressors.auto.additive_model import fit_additive_models
from nnfuse.regressors.auto.target_transforms import POWERS, PowerTransform, TargetNormalizer


def fit_on_first_half(values, y, is_linear):
    rows = fit_feature_encoder(FeatureStatistics(values, np.zeros(values.shape[1], bool))).transform(values)
    train_indices, validation_indices = np.split(np.arange(len(y)), 2)
    fold_groups = [FoldGroup(train_indices, {0: validation_indices})]
    result = fit_additive_models(rows, y[:, None], fold_groups, np.random.default_rng(0), is_linear=is_linear)
    return rows, [model.compute_outputs(rows)[:, 0] for model in result.models], result.squared_errors[0]


@pytest.mark.parametrize("width", [5, 100], ids=["primal", "dual"])
def test_linear_model_equals_ridge_with_the_best_validation_penalty(width):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(60, width))
    y = values[:, :5].sum(axis=1) + generator.normal(size=60)
    rows, (_, predictions), squared_error = fit_on_first_half(values, y, is_linear=True)
    z_scores = rows.get_z_score_coordinates()
    errors = {
        alpha: np.mean((Ridge(alpha).fit(z_scores[:30], y[:30]).predict(z_scores[30:]) - y[30:]) ** 2)
        for alpha in np.logspace(-6, 6, 25)
    }
    assert squared_error == pytest.approx(min(errors.values()))
    assert predictions == pytest.approx(Ridge(min(errors, key=errors.get)).fit(z_scores, y).predict(z_scores), abs=1e-5)


def test_additive_model_reproduces_its_validation_error_with_tied_knots():
    generator = np.random.default_rng(0)
    values = np.column_stack([generator.uniform(-2, 2, 400), generator.integers(0, 4, 400)])
    y = np.sin(2 * values[:, 0]) + values[:, 1] % 2
    _, (predictions, _), squared_error = fit_on_first_half(values, y, is_linear=False)
    assert np.mean((predictions - y)[200:] ** 2) == pytest.approx(squared_error)
    assert squared_error < 0.002


@pytest.mark.parametrize("power", POWERS)
def test_power_transform_equals_standardized_box_cox_and_is_invertible(power):
    y = np.random.default_rng(0).lognormal(size=50) - 2
    normalizer = TargetNormalizer.from_targets(y)
    normalized = normalizer.transform(y)
    transform = PowerTransform.from_targets(normalized, power)
    standardized = transform.transform(normalized)
    assert standardized == pytest.approx(zscore(boxcox(normalized, power)))
    assert normalizer.inverse_transform(transform.inverse_transform(standardized)) == pytest.approx(y)
    extrapolated = transform.inverse_transform(standardized.max() + np.array([-1e-6, 0, 50]))
    assert extrapolated[2] - extrapolated[1] == pytest.approx(50e6 * (extrapolated[1] - extrapolated[0]), rel=1e-4)
