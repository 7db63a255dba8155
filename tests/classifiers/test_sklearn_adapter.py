"""Test how the adapter maps an imported estimator's probabilities, decision scores and classes."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import nnfuse
from nnfuse import plugins
from nnfuse.data import DataSource, load_table
from nnfuse.engine import evaluate_methods
from nnfuse.methods import make_method
from tests.classifiers.harness import evaluate_on_problem, make_training_set
from tests.oracles.problems import make_problem

USER_MODULE = """
import numpy as np
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import EditedNearestNeighbours
from sklearn.neighbors import KNeighborsClassifier

def make_edited_knn():
    return make_pipeline(EditedNearestNeighbours(sampling_strategy="all"), KNeighborsClassifier(1))

class ConstantClassifier:
    def __init__(self, costs=0):
        self.label = costs
    def fit(self, X, y):
        self.numbers_ = {"rows": len(X)}
    def predict(self, X):
        return np.full(len(X), self.label)

class InconsistentClassifier(ConstantClassifier):
    def predict_proba(self, X):
        return np.tile([0.2, 0.7, 0.1], (len(X), 1))
"""


@pytest.fixture
def make_user_method(tmp_path):
    """Return a function that makes a method from an estimator in `USER_MODULE`."""
    (tmp_path / "mine.py").write_text(USER_MODULE)
    return lambda name, *tuned, **parameters: make_method(
        plugins.resolve_import_path(f"mine.{name}", tmp_path), parameters, tuned
    )


def test_svm_gets_roc_auc_from_decision_scores_and_no_log_loss():
    config = {
        "dataset": "pima",
        "classifier": "sklearn.svm.SVC",
        "scale": "standard",
        "scores": ["roc_auc", "log_loss"],
    }
    actual, table = nnfuse.run(config).accuracy.iloc[0], load_table(DataSource("pima"))
    folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=1, random_state=0)
    expected = cross_val_score(
        make_pipeline(StandardScaler(), SVC()), table.values, table.labels, cv=folds, scoring="roc_auc"
    )
    assert actual["roc_auc"] == pytest.approx(expected.mean(), abs=1e-4) == pytest.approx(0.83, abs=0.01)
    assert np.isnan(actual["log_loss"])


def test_decision_scores_support_threshold_tuning_unless_one_vs_one():
    problem = make_problem("real", rows=400, queries=400, classes=2)
    threshold, noise = np.quantile(problem.values[:, 0], 0.5), np.random.default_rng(0).random(800)
    labels = (np.append(problem.values[:, 0], problem.queries[:, 0]) > threshold) & (noise < 0.3)
    methods = [make_method("sklearn.svm.LinearSVC", {"decision": decision}) for decision in ("likeliest", "tuned")]
    untuned, tuned = evaluate_on_problem(methods, problem._replace(labels=labels[:400]), score="balanced_accuracy")
    assert untuned.probabilities is None
    assert roc_auc_score(labels[400:], untuned.decision_scores[:, 1]) > 0.7
    assert [balanced_accuracy_score(labels[400:], result.predictions) > 0.7 for result in (untuned, tuned)] == [
        False,
        True,
    ]
    (one_vs_one,) = evaluate_on_problem(
        [make_method("sklearn.svm.SVC", {"decision_function_shape": "ovo"})], make_problem("real")
    )
    assert one_vs_one.decision_scores is None


def test_probability_columns_follow_classes_attribute_when_pipeline_drops_a_class(make_user_method):
    problem = make_problem("real", rows=41, columns="rr")
    problem.labels[:] = np.append(np.repeat([0, 2], 20), 1)
    problem.values[:] += 1000 * (problem.labels[:, None] == 2)
    (result,) = evaluate_on_problem([make_user_method("make_edited_knn")], problem._replace(queries=problem.values))
    assert result.probabilities.tolist() == np.eye(3)[problem.labels // 2 * 2].tolist()


def test_predictions_come_from_predict_and_probabilities_are_unchanged(make_user_method):
    (result,) = evaluate_on_problem([make_user_method("InconsistentClassifier", costs=2)], make_problem("real"))
    assert set(result.predictions) == {2}
    assert result.probabilities[0].tolist() == [0.2, 0.7, 0.1]
    assert result.diagnostics == {"rows": 24}


def test_tuning_that_needs_scores_fails_for_predict_only_estimator(make_user_method):
    problem = make_problem("real")
    methods = [
        make_user_method("ConstantClassifier"),
        make_user_method("ConstantClassifier", decision="tuned"),
        make_user_method("ConstantClassifier", "costs", costs=[0, 1]),
    ]
    untuned, threshold_tuned, tuned = evaluate_methods(
        methods, make_training_set(problem), problem.queries, seed=0, score="roc_auc", probabilities=True
    )
    assert untuned.probabilities is untuned.decision_scores is None
    assert "needs predict_proba or decision_function" in str(threshold_tuned.error)
    assert "cannot be tuned for ROC AUC" in str(tuned.error)


def test_imported_knn_is_tuned_like_built_in_knn_on_same_inner_folds():
    entries = [{"name": "knn", "k": "1..9"}, {"name": "nnfuse.KNNClassifier", "n_neighbors": "1..9"}]
    entries = [entry | {"tune": [list(entry)[1]]} for entry in entries]
    folds = nnfuse.run({"dataset": "glass", "classifier": entries, "inner": 5, "cv": {"folds": 4}}).folds
    assert folds["accuracy"][:4].tolist() == folds["accuracy"][4:].tolist()
