"""End-to-end tests of `auto` on synthetic problems with known solutions."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import StringIO

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from nnfuse import AutoKNNClassifier, KNNClassifier
from nnfuse.classifiers.auto import training as auto_training
from nnfuse.classifiers.auto.ensemble import StackedEnsemble
from nnfuse.data.targets import ClassificationTarget
from nnfuse.engine import Predictor, TrainingSet, check_model
from nnfuse.methods import make_method
from nnfuse.search import Index


def fit_auto(values, labels, nominal=(), groups=None):
    is_nominal = np.isin(np.arange(values.shape[1]), nominal)
    training = TrainingSet(values, is_nominal, ClassificationTarget(labels, int(labels.max()) + 1), groups=groups)
    return Predictor.fit(make_method("auto", {}), training, seed=0)


def test_random_labels_give_chance_accuracy_and_low_confidence():
    generator = np.random.default_rng(0)
    rows, labels = generator.normal(size=(2300, 30)), generator.integers(0, 2, 2300)
    probabilities = AutoKNNClassifier().fit(rows[:300], labels[:300]).predict_proba(rows[300:])
    assert np.mean(probabilities.argmax(axis=1) == labels[300:]) == pytest.approx(0.5, abs=0.04)
    assert probabilities.max(axis=1).mean() < 0.58


def test_probabilities_are_calibrated():
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(3000, 4))
    true_probabilities = expit(2 * rows[:, 0] - rows[:, 1])
    labels = generator.random(3000) < true_probabilities
    predicted_probabilities = AutoKNNClassifier().fit(rows[:1000], labels[:1000]).predict_proba(rows[1000:])[:, 1]
    for decile in np.split(np.argsort(predicted_probabilities), 10):
        assert predicted_probabilities[decile].mean() == pytest.approx(
            true_probabilities[1000:][decile].mean(), abs=0.06
        )


def test_two_interacting_features_among_twelve_get_highest_importance():
    rows = np.random.default_rng(0).uniform(-1, 1, (1500, 12))
    labels = rows[:, 3] * rows[:, 7] > 0
    auto, knn = (model.fit(rows[:500], labels[:500]) for model in (AutoKNNClassifier(), KNNClassifier()))
    assert set(np.argsort(auto.feature_weights_)[-2:]) == {3, 7}
    assert auto.score(rows[500:], labels[500:]) > max(0.9, knn.score(rows[500:], labels[500:]) + 0.15)


@pytest.mark.parametrize("classes", [1, 2, 5])
def test_separable_classes_do_not_produce_large_neighbor_ties(classes, monkeypatch):
    generator = np.random.default_rng(0)
    labels = np.arange(4000) % classes
    rows = np.column_stack([np.eye(classes)[labels], generator.normal(size=(4000, 3)) + 30 * labels[:, None]])
    search, neighbor_counts = Index.find_nearest, []

    def record_search(*arguments):
        neighbors = search(*arguments)
        neighbor_counts.append((neighbors.ends - neighbors.starts).max())
        return neighbors

    monkeypatch.setattr(Index, "find_nearest", record_search)
    assert AutoKNNClassifier().fit(rows[:3800], labels[:3800]).score(rows[3800:], labels[3800:]) == 1
    assert max(neighbor_counts) < 140


@pytest.mark.parametrize("nominal", [[0], []], ids=["as categories", "as numbers"])
def test_high_cardinality_feature_predicts_class(nominal):
    generator = np.random.default_rng(0)
    values = np.column_stack([generator.integers(0, 300, 3000), generator.normal(size=(3000, 2))])
    labels = generator.integers(0, 2, 300)[values[:, 0].astype(int)]
    auto = fit_auto(values[:2500], labels[:2500], nominal)
    assert np.mean(auto.predict(values[2500:]) == labels[2500:]) > 0.98
    assert auto.model.arrays["feature_weights"] == pytest.approx([1, 0, 0], abs=0.05)


def test_high_cardinality_noise_features_give_low_confidence():
    generator = np.random.default_rng(0)
    values, labels = generator.integers(0, [2000, 300, 40], (4000, 3)).astype(float), generator.integers(0, 2, 4000)
    auto = fit_auto(values[:3000], labels[:3000], [0, 1, 2])
    assert auto.predict_proba(values[3000:]).max(axis=1).mean() < 0.53
    rows, probabilities = auto.model.out_of_fold
    assert roc_auc_score(labels[rows], probabilities[:, 1]) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("spread", [1, 0], ids=["among numbers", "in a constant"])
def test_informative_missing_values_predict_class(spread):
    generator = np.random.default_rng(0)
    values, labels = generator.normal(size=(900, 3)).round() * [1, spread, 1], generator.integers(0, 2, 900)
    values[labels == 1, 1] = np.nan
    auto = fit_auto(values[:600], labels[:600])
    assert np.mean(auto.predict(values[600:]) == labels[600:]) > 0.99
    assert auto.model.arrays["feature_weights"].argmax() == 1


def test_grouped_fit_is_not_overconfident_on_new_subjects():
    generator = np.random.default_rng(0)
    subjects = np.arange(1800) // 15
    values = np.column_stack(
        [generator.normal(size=(120, 8))[subjects] + 0.1 * generator.normal(size=(1800, 8)), subjects]
    )
    labels = generator.integers(0, 2, 120)[subjects]
    ungrouped, grouped = (fit_auto(values[:900], labels[:900], [8], groups) for groups in (None, subjects[:900]))
    rows, probabilities = grouped.model.out_of_fold
    assert np.mean(probabilities.argmax(axis=1) == labels[rows]) < 0.7
    assert grouped.predict_proba(values[900:]).max(axis=1).mean() < 0.7
    assert ungrouped.predict_proba(values[900:]).max(axis=1).mean() > 0.75


def test_out_of_fold_auc_matches_test_auc():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(4000, 4))
    labels = (generator.random(4000) < expit(1.5 * values[:, 0] - 3)).astype(int)
    auto = fit_auto(values[:2000], labels[:2000])
    rows, probabilities = auto.model.out_of_fold
    assert sorted(rows) == list(range(2000))
    for row_indices, predicted_probabilities in [
        (rows, probabilities),
        (np.arange(2000, 4000), auto.predict_proba(values[2000:])),
    ]:
        bayes_auc = roc_auc_score(labels[row_indices], values[row_indices, 0])
        assert roc_auc_score(labels[row_indices], predicted_probabilities[:, 1]) == pytest.approx(bayes_auc, abs=0.015)


@pytest.mark.parametrize(("is_noisy", "member_count"), [(True, 2), (False, 5)])
def test_large_dataset_fits_linear_embeddings_only_with_local_structure(is_noisy, member_count, monkeypatch):
    monkeypatch.setattr(auto_training, "MAX_MEDIUM_DATASET_ROWS", 500)
    generator = np.random.default_rng(0)
    values = generator.normal(size=(1000, 2))
    labels = generator.random(1000) < expit(values[:, 0]) if is_noisy else np.sin(9 * values).prod(axis=1) > 0
    auto = fit_auto(values, labels.astype(int))
    check_model(auto.model, auto.training)
    assert len(auto.model.arrays["member_names"]) == member_count + 1


def test_mlp_only_ensemble_lists_near_rows_with_small_weights():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(900, 2))
    labels = (generator.random(900) < expit(values[:, 0] - 2)).astype(int)
    auto = fit_auto(values[:800], labels[:800])
    mlp_only_arrays = (
        StackedEnsemble.from_arrays(auto.model.arrays)._replace(weights=np.eye(6)[1]).to_arrays(np.ones(2))
    )
    mlp_only = Predictor(replace(auto.model, arrays=mlp_only_arrays), auto.training)
    _, explanation = mlp_only.explain_predictions(values[800:], 10)
    assert (explanation.weights > 0).all()
    assert explanation.model_weights.mean() > 0.9
    assert np.abs(values[explanation.rows[:, 0], 0] - values[800:, 0]).mean() < 0.2


def test_every_model_array_is_validated():
    generator = np.random.default_rng(0)
    values = np.column_stack(
        [generator.integers(0, 40, 400), generator.integers(0, 3, 400), generator.normal(size=400)]
    )
    values[::9, 2] = np.nan
    auto = fit_auto(values, values[:, 0].astype(int) % 2, [0, 1])
    arrays = auto.model.arrays
    assert {"knots", "categories", "gaps"} <= {str(array) for name, array in arrays.items() if name.endswith("kind")}
    assert any("share_tables.0" in name for name in arrays)
    check_model(auto.model, auto.training)
    for name, array in arrays.items():
        corrupted_arrays = [array[None], np.ones(array.shape, np.float16)]
        if array.ndim:
            # A projection may have any number of output coordinates.
            corrupted_arrays += [array[:-1]] if name.endswith(("mapping", "mixes")) else [array[:-1], array[..., :-1]]
        corrupted_arrays += [
            np.full_like(array, value) for value in {"f": [np.nan], "i": [10**6, -2]}.get(array.dtype.kind, [])
        ]
        for replacement in [*({name: np.asarray(corrupted)} for corrupted in corrupted_arrays), {}]:
            changed = {key: value for key, value in arrays.items() if key != name} | replacement
            with pytest.raises((ValueError, KeyError)):
                check_model(replace(auto.model, arrays=changed), auto.training)


@pytest.mark.parametrize(("is_terminal", "is_fold"), [(True, False), (True, True), (False, False)])
def test_progress_bar_is_shown_only_on_terminal_from_main_thread(is_terminal, is_fold, monkeypatch):
    stream = StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(auto_training, "_MIN_VALUES_FOR_PROGRESS", 0)
    monkeypatch.setattr(auto_training, "_PROGRESS_DELAY_SECONDS", 0)
    values, labels = np.arange(40.0)[:, None], np.arange(40) // 20
    with ThreadPoolExecutor(1) as executor:
        executor.submit(fit_auto, values, labels).result() if is_fold else fit_auto(values, labels)
    assert ("Fitting" in stream.getvalue()) == (is_terminal and not is_fold)
