"""End-to-end tests of the `auto` regressor on synthetic problems with known solutions."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import make_friedman1
from sklearn.metrics import r2_score, root_mean_squared_error

from nnfuse.classifiers.auto import training as auto_training
from nnfuse.data.targets import RegressionTarget
from nnfuse.engine import Predictor, TrainingSet, check_model
from nnfuse.methods import make_method
from nnfuse.regressors.auto.ensemble import RegressionEnsemble
from nnfuse.utils.parallel import use_cores


def fit_auto(values, y, nominal=(), groups=None):
    is_nominal = np.isin(np.arange(values.shape[1]), nominal)
    training = TrainingSet(values, is_nominal, RegressionTarget(y), groups=groups)
    return Predictor.fit(make_method("auto", {}, task="regression"), training, seed=0)


def compute_out_of_fold_r2(predictor):
    rows, predictions = predictor.model.out_of_fold_predictions
    return r2_score(predictor.training.target.y[rows], predictions)


@pytest.fixture(scope="module")
def friedman():
    values, y = make_friedman1(1200, 10, noise=1, random_state=0)
    return fit_auto(values[:600], y[:600]), values[600:], y[600:]


def test_nonlinear_target_is_learned_and_irrelevant_features_get_low_importance(friedman):
    predictor, queries, y = friedman
    assert root_mean_squared_error(y, predictor.predict(queries)) < 1.4  # the noise is 1, and a linear model has 2.6
    importances = predictor.model.arrays["feature_weights"]
    assert importances[5:].max() < 0.1 * importances[:5].min()


def test_out_of_fold_predictions_cover_every_row_and_estimate_the_test_score(friedman):
    predictor, queries, y = friedman
    assert sorted(predictor.model.out_of_fold_predictions.rows) == list(range(600))
    assert compute_out_of_fold_r2(predictor) == pytest.approx(r2_score(y, predictor.predict(queries)), abs=0.03)


def test_prediction_does_not_depend_on_batch_or_core_count(friedman):
    predictor, queries, _ = friedman
    with use_cores(1):
        refitted = fit_auto(predictor.training.values, predictor.training.target.y)
    assert (refitted.predict(queries) == predictor.predict(queries)).all()
    assert predictor.predict(queries[3:4]) == pytest.approx(predictor.predict(queries)[3], rel=1e-6)


@pytest.mark.parametrize("copy_count", [1, 5], ids=["distinct rows", "repeated features"])
def test_random_target_has_no_out_of_fold_or_test_skill(copy_count):
    generator = np.random.default_rng(0)
    values, y = generator.normal(size=(1000, 8)).repeat(copy_count, axis=0)[:1000], generator.normal(size=1000)
    predictor = fit_auto(values[:500], y[:500])
    assert abs(compute_out_of_fold_r2(predictor)) < 0.04
    assert -0.05 < r2_score(y[500:], predictor.predict(values[500:])) < 0.01


def test_groups_prevent_leakage_into_out_of_fold_predictions():
    generator = np.random.default_rng(0)
    groups = np.arange(800) // 8
    values = np.column_stack([generator.normal(size=(100, 4))[groups] + generator.normal(0, 0.01, (800, 4)), groups])
    y = generator.normal(size=100)[groups]
    assert compute_out_of_fold_r2(fit_auto(values, y, nominal=[4])) > 0.9
    assert compute_out_of_fold_r2(fit_auto(values, y, nominal=[4], groups=groups)) < 0.1


@pytest.mark.parametrize("offset", [-2, 2])
def test_linear_trend_is_extrapolated_next_to_a_nonlinear_effect(offset):
    generator = np.random.default_rng(0)
    values, queries = generator.random((800, 2)), generator.random((100, 2)) + np.array([offset, 0])
    y, expected = (3 * rows[:, 0] + np.sin(9 * rows[:, 1]) for rows in (values, queries))
    predictor = fit_auto(values, y + generator.normal(0, 0.1, 800))
    assert predictor.predict(queries) == pytest.approx(expected, abs=0.5)


def test_saturating_effect_is_not_extrapolated():
    values = np.random.default_rng(0).uniform(0, 10, (500, 1))
    predictor = fit_auto(values, np.minimum(values[:, 0], 4))
    assert predictor.predict(np.array([[30.0]])) == pytest.approx([4], abs=0.3)


def test_skewed_target_gets_unbiased_non_negative_predictions_without_exponential_extrapolation():
    generator = np.random.default_rng(0)
    values = generator.random((2000, 3))
    means = np.exp(3 * values[:, 0] + 2 * np.sin(5 * values[:, 1]))
    y = means * generator.lognormal(-0.32, 0.8, 2000)  # the noise has mean 1 and median 0.73
    predictor = fit_auto(values[:1000], y[:1000])
    predictions = predictor.predict(values[1000:])
    assert RegressionEnsemble.from_arrays(predictor.model.arrays).transforms[-1].power == 0
    assert predictions.mean() == pytest.approx(means[1000:].mean(), rel=0.12)
    assert r2_score(means[1000:], predictions) > 0.9
    assert predictions.min() >= 0
    assert predictor.predict(np.array([[5, 0.3, 0.5]])) < 10 * y.max()


def test_target_that_is_linear_in_a_skewed_feature_is_not_transformed():
    generator = np.random.default_rng(0)
    values = generator.lognormal(size=(300, 1))
    predictor = fit_auto(values, 5 + 2 * values[:, 0] + generator.normal(0, 0.3, 300))
    assert len(RegressionEnsemble.from_arrays(predictor.model.arrays).transforms) == 1


@pytest.mark.parametrize("nominal", [[0], []], ids=["category", "numeric code"])
def test_high_cardinality_feature_is_learned(nominal):
    generator = np.random.default_rng(0)
    codes = generator.integers(0, 150, 1200)
    values, y = np.column_stack([codes, generator.random(1200)]), generator.normal(size=150)[codes]
    predictor = fit_auto(values[:900], y[:900] + generator.normal(0, 0.3, 900), nominal)
    assert len(RegressionEnsemble.from_arrays(predictor.model.arrays).mlps.input_encoder.target_encodings) == 1
    assert r2_score(y[900:], predictor.predict(values[900:])) > 0.85


def test_rows_with_equal_features_are_listed_with_equal_weights():
    generator = np.random.default_rng(0)
    values = np.column_stack([np.arange(300) % 3, np.full(300, np.nan)])
    y = (10 * values[:, 0] ** 2 + generator.normal(size=300)).round()
    predictions, explanation = fit_auto(values, y, nominal=[0, 1]).explain_predictions(values[1:2], 100)
    assert predictions == pytest.approx([y[1::3].mean()], abs=0.2)
    assert sorted(explanation.rows[0]) == list(range(1, 300, 3))
    assert explanation.weights[0] == pytest.approx((1 - explanation.model_weights[0]) / 100, rel=0.01)


@pytest.mark.parametrize("unit", [1e-200, 1e90])
def test_predictions_scale_with_the_target(friedman, unit):
    predictor, queries, _ = friedman
    scaled = fit_auto(predictor.training.values, predictor.training.target.y * unit)
    assert scaled.predict(queries) / unit == pytest.approx(predictor.predict(queries), rel=1e-3)


def test_large_linear_problem_skips_nca(monkeypatch):
    monkeypatch.setattr(auto_training, "MAX_MEDIUM_DATASET_ROWS", 500)
    generator = np.random.default_rng(0)
    values = generator.normal(size=(800, 6))
    predictor = fit_auto(values, values.sum(axis=1) + generator.normal(0, 0.1, 800))
    assert not any("NCA" in name for name in predictor.model.member_weights)
    assert r2_score(values.sum(axis=1), predictor.predict(values)) > 0.999


def test_every_array_with_a_wrong_shape_is_rejected(friedman):
    model, training = friedman[0].model, friedman[0].training
    check_model(model, training)
    for key, array in model.arrays.items():
        with pytest.raises(ValueError, match=r"wrong shape|must be a non-empty vector"):
            check_model(replace(model, arrays={**model.arrays, key: array[None]}), training)
