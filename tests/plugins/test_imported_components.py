"""Imported steps, classifiers, rules and optimisers receive the data and parameters that the user specified."""

# ruff: noqa: NPY002

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE, SMOTENC, RandomOverSampler
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import TomekLinks
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import OneHotEncoder, RobustScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import nnfuse
from nnfuse import KNNClassifier, plugins
from nnfuse.data import DataSource, load_table
from nnfuse.data.targets import ClassificationTarget
from nnfuse.engine import TrainingSet, evaluate_methods
from nnfuse.exceptions import InputError
from nnfuse.methods import make_method
from nnfuse.optimizers import OPTIMIZER_PARAMETER, OptimizationProblem, minimize_problem
from nnfuse.preprocessing import PREPARE, apply_pipeline
from tests.classifiers.harness import raise_on_failure

GENERATOR = np.random.default_rng(0)
Y = np.repeat([1, 2, 3], [20, 30, 50])
X = (GENERATOR.normal(size=(100, 3)) + Y[:, None]) * [1, 10, 100]
QUERIES = (GENERATOR.normal(size=(60, 3)) + 2) * [1, 10, 100]
X_MISSING, QUERIES_MISSING = (np.where(GENERATOR.random(rows.shape) < 0.3, np.nan, rows) for rows in (X, QUERIES))
FRAME = pd.DataFrame({"color": GENERATOR.choice(["red", "green", "blue"], 100), "a": X[:, 0], "b": X[:, 1]})


@pytest.fixture
def load_training(tmp_path):
    def load_frame(frame):
        frame.to_csv(tmp_path / "data.csv", index=False)
        return TrainingSet.from_table(load_table(DataSource(str(tmp_path / "data.csv"), target="label")))

    return load_frame


def apply_steps(pipeline, training):
    return apply_pipeline(PREPARE.parse(pipeline), training, None, "none", np.random.default_rng(0))


def evaluate_classifier(factory, training, queries, seed=0, **parameters):
    method = make_method(plugins.register_object(factory), {"scale": "none", **parameters})
    return raise_on_failure(evaluate_methods([method], training, queries, seed=seed, probabilities=True))[0]


def make_training(values):
    return TrainingSet(values, np.zeros(values.shape[1], bool), ClassificationTarget(Y - 1, 3, ("1", "2", "3")))


def assert_matches_pipeline(step, stages, values=X, queries=QUERIES):
    actual = KNNClassifier(3, prepare=step, scale="none").fit(values, Y)
    expected = make_pipeline(*map(clone, stages), KNeighborsClassifier(3)).fit(values, Y)
    expected_probabilities = expected.predict_proba(queries)
    np.testing.assert_allclose(actual.predict_proba(queries), expected_probabilities, atol=1e-6)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(actual)).predict_proba(queries), expected_probabilities, atol=1e-6
    )


@pytest.mark.parametrize(
    "stages",
    [
        [StandardScaler(), SMOTE(random_state=0)],
        [SMOTE(random_state=0), PCA(2)],
        [StandardScaler(), TomekLinks()],
        [StandardScaler(), SMOTE(random_state=0), PCA(2), TomekLinks()],
        [SMOTE(sampling_strategy={1: 200}, random_state=0)],
        [StandardScaler(), TomekLinks(sampling_strategy=[2])],
    ],
)
def test_pipeline_step_matches_imblearn(stages):
    assert_matches_pipeline(make_pipeline(*stages), stages)


def test_nested_pipelines_are_flattened():
    stages = [StandardScaler(), SMOTE(random_state=0), PCA(2)]
    assert_matches_pipeline(make_pipeline(make_pipeline(*stages[:2]), "passthrough", make_pipeline(stages[2])), stages)


class ScalingSampler:
    def __init__(self, returns_scaled):
        self.returns_scaled = returns_scaled

    def fit_resample(self, rows, labels):
        self.transform = StandardScaler().fit(rows).transform
        return RandomOverSampler(random_state=0).fit_resample(
            self.transform(rows) if self.returns_scaled else rows, labels
        )

    def transform(self, rows):
        raise NotImplementedError


@pytest.mark.parametrize("returns_scaled", [True, False])
def test_sampler_with_transform_maps_rows_and_queries_to_one_space(returns_scaled):
    assert_matches_pipeline(ScalingSampler(returns_scaled), [StandardScaler(), RandomOverSampler(random_state=0)])


@pytest.mark.parametrize("stages", [[SimpleImputer()], [KNNImputer()], [StandardScaler(), KNNImputer(), PCA(2)]])
def test_imputer_receives_missing_values(stages):
    training = make_training(X_MISSING)
    expected = make_pipeline(*map(clone, stages))
    expected_values = expected.fit_transform(X_MISSING)
    for step in (stages, make_pipeline(*stages)):
        result = apply_steps(step, training)
        np.testing.assert_allclose(result.training.values, expected_values, atol=1e-9)
        np.testing.assert_allclose(result.transform(QUERIES_MISSING), expected.transform(QUERIES_MISSING), atol=1e-9)


def test_imputer_constants_are_in_the_units_of_the_data():
    expected = KNNClassifier().fit(np.nan_to_num(X_MISSING), Y).predict_proba(np.nan_to_num(QUERIES_MISSING))
    actual = KNNClassifier(prepare=SimpleImputer(strategy="constant", fill_value=0)).fit(X_MISSING, Y)
    np.testing.assert_allclose(actual.predict_proba(QUERIES_MISSING), expected)
    values, imputer = np.nan_to_num(X_MISSING, nan=-999), SimpleImputer(missing_values=-999)
    actual = KNNClassifier(prepare=imputer).fit(values, Y)
    expected = KNNClassifier().fit(clone(imputer).fit_transform(values), Y)
    np.testing.assert_allclose(actual.kneighbors(QUERIES)[0], expected.kneighbors(QUERIES)[0])
    with pytest.raises(InputError, match="Set scale: none"):
        KNNClassifier(prepare=make_pipeline(imputer, PCA())).fit(values, Y)


def test_integer_labels_index_the_classes_if_none_is_numeric(load_training):
    training = load_training(FRAME.assign(label=np.where(Y == 1, "rare", "common")))
    for strategy in ({1: 70}, {"rare": 70}):
        result = apply_steps(RandomOverSampler(sampling_strategy=strategy), training)
        assert np.bincount(result.training.labels).tolist() == [80, 70]


def test_imputer_receives_missing_categories(load_training):
    colors = ["red"] * 35 + ["green"] * 25 + ["blue"] * 20 + [None] * 20
    training = load_training(FRAME.assign(color=colors, label=Y))
    mode = apply_steps(SimpleImputer(strategy="most_frequent"), training).training
    assert mode.nominal.tolist() == [True, False, False]
    assert (mode.values[80:, 0] == mode.values[0, 0]).all()
    mean = apply_steps(SimpleImputer(), training).training
    assert sorted(mean.values[-1, 2:]) == pytest.approx([20 / 80, 25 / 80, 35 / 80])


@pytest.mark.parametrize(
    "estimator",
    [
        DecisionTreeClassifier(max_depth=4, random_state=0),
        make_pipeline(KNNImputer(), StandardScaler(), LogisticRegression(class_weight={1: 20})),
        GridSearchCV(DecisionTreeClassifier(max_depth=2, random_state=0), {"class_weight": [{1: 20, 2: 1, 3: 1}]}),
    ],
)
def test_classifier_receives_missing_values_and_original_labels(estimator, monkeypatch):
    monkeypatch.setattr(plugins, "collect_user_code", lambda modules: True)  # accepts a factory defined in this module
    result = evaluate_classifier(lambda: estimator, make_training(X_MISSING), QUERIES_MISSING)
    np.testing.assert_allclose(result.probabilities, clone(estimator).fit(X_MISSING, Y).predict_proba(QUERIES_MISSING))


def test_label_parameters_skip_absent_classes_and_reject_unknown_labels():
    training = make_training(X).select_rows(Y > 1)
    result = apply_steps({"name": "imblearn.over_sampling.SMOTE", "sampling_strategy": {1: 70, 2: 80}}, training)
    assert np.bincount(result.training.labels).tolist() == [0, 80, 50]
    with pytest.raises(InputError, match="sampling_strategy names '0', which is not a class"):
        apply_steps(SMOTE(sampling_strategy={0: 200}), training)


@pytest.mark.parametrize("selector", [[0], ["color"], [True, False, False], "auto"])
def test_smotenc_columns_refer_to_the_file(selector, load_training):
    result = apply_steps(SMOTENC(selector, random_state=0), load_training(FRAME.assign(label=Y))).training
    expected, _ = SMOTENC([0], random_state=0).fit_resample(FRAME, Y)
    assert result.nominal.tolist() == [True, False, False]
    assert [result.schema.features[0].categories[int(code)] for code in result.values[:, 0]] == list(expected.color)
    np.testing.assert_allclose(result.values[:, 1:], expected[["a", "b"]])


@pytest.mark.parametrize(
    "selectors", [([1], [2]), (["color"], ["a"]), (make_column_selector(dtype_include=object), ["a"])]
)
def test_column_transformer_columns_refer_to_the_file(selectors, load_training):
    frame = FRAME.astype({"color": object})
    frame.insert(0, "constant", 1.0)
    step = make_column_transformer((OneHotEncoder(), selectors[0]), (StandardScaler(), selectors[1]))
    actual = KNNClassifier(prepare=step, scale="none").fit(frame, Y).kneighbors(frame)[0]
    expected = clone(step).fit_transform(frame)
    np.testing.assert_allclose(actual, KNeighborsClassifier().fit(expected, Y).kneighbors(expected)[0], atol=1e-6)


def test_classifier_columns_refer_to_the_file(load_training):
    training, parameters = load_training(FRAME.assign(label=Y)), {"categorical_features": [0], "max_iter": 3}
    result = evaluate_classifier(HistGradientBoostingClassifier, training, training.values, **parameters)
    np.testing.assert_allclose(
        result.probabilities, HistGradientBoostingClassifier(**parameters).fit(FRAME, Y).predict_proba(FRAME)
    )


def test_ambiguous_column_indices_are_rejected(load_training):
    training = load_training(pd.concat([pd.Series(Y, name="label"), FRAME], axis=1))
    with pytest.raises(InputError, match="'label' in the file, but 'color' among the features"):
        apply_steps(SMOTENC([0]), training)
    with pytest.raises(InputError, match="categorical_features refers to columns, but an earlier step"):
        apply_steps([StandardScaler(), SMOTENC([0])], training)


def test_tuples_and_integer_keys_survive_python_settings():
    step = {"name": "sklearn.preprocessing.RobustScaler", "quantile_range": (10, 90)}
    assert_matches_pipeline(step, [RobustScaler(quantile_range=(10, 90))])
    results = nnfuse.run({"dataset": "iris", "cv": 2, "prepare": step}).accuracy
    assert len(results) == 1 and results.accuracy.iloc[0] > 0.8


@pytest.mark.parametrize("quantile_range", ["(10, 90)", "[10, 90]", "[[10, 90]]", "[(10, 90)]"])
def test_tuples_and_integer_keys_survive_yaml(quantile_range, cli):
    FRAME[["a", "b"]].assign(label=Y).to_csv("data.csv", index=False)
    Path("config.yaml").write_text(
        "dataset: data.csv\ncv: 2\n"
        f"prepare: {{name: sklearn.preprocessing.RobustScaler, quantile_range: {quantile_range}}}\n"
        "classifier: {name: sklearn.linear_model.LogisticRegression, class_weight: {1: 10000, 2: 0.001, 3: 0.001}}\n"
    )
    results = nnfuse.run("config.yaml").accuracy
    assert results.accuracy.tolist() == pytest.approx([np.mean(Y == 1)])
    assert '"class_weight": {"1": 10000' in results.params.iloc[0]


@pytest.mark.parametrize(
    ("algorithm", "keyword", "accepted"),
    [
        ("DifferentialEvolution", "F", "differential_weight"),
        ("DifferentialEvolution", "seed", "crossover_probability"),
        ("ParticleSwarmOptimization", "w", "c1"),
    ],
)
def test_niapy_keywords_without_effect_are_rejected(algorithm, keyword, accepted):
    name = f"niapy.algorithms.basic.{algorithm}"
    with pytest.raises(InputError, match=f"keyword '{keyword}'.*It takes: .*{accepted}"):
        OPTIMIZER_PARAMETER.parse({"name": name, keyword: 1})
    assert OPTIMIZER_PARAMETER.parse({"name": name, accepted: 0.5})[accepted] == 0.5


@pytest.mark.parametrize(
    "name", ["cluster.KMeans", "tree.DecisionTreeRegressor", "mixture.GaussianMixture", "ensemble.IsolationForest"]
)
def test_non_classifiers_are_rejected(name):
    with pytest.raises(InputError, match="is not a classifier: its estimator type"):
        make_method(f"sklearn.{name}", {})


@numba.njit
def draw_compiled_noise():
    return np.random.random() + random.random()


def draw_noise(shape):
    return np.random.random(shape) + random.random() + draw_compiled_noise()


def score_classes_compiled(distances, labels, multiplicities, n_classes):
    return np.random.random(n_classes) + random.random()


def score_classes_interpreted(distances, labels, multiplicities, n_classes):
    return pd.Series(draw_noise(n_classes)).to_numpy()


class NoisyStep:
    def fit(self, rows):
        self.offset = draw_noise(rows.shape[1])

    def transform(self, rows):
        return rows * self.offset + draw_noise(rows.shape)


class NoisyClassifier:
    def fit(self, rows, labels):
        self.offset = draw_noise(3)

    def predict(self, rows):
        return np.zeros(len(rows))

    def predict_proba(self, rows):
        scores = draw_noise((len(rows), 3)) + self.offset
        return scores / scores.sum(axis=1, keepdims=True)


def evaluate_knn(seed, queries=QUERIES, **parameters):
    method = make_method("knn", {"weights": "uniform", **parameters})
    (result,) = raise_on_failure(evaluate_methods([method], make_training(X), queries, seed=seed, probabilities=True))
    return result.probabilities


def run_noisy_optimizer(seed):
    problem = OptimizationProblem(
        lambda positions, ceilings: positions.sum(axis=1), np.zeros(2), np.full(2, 9.0), np.zeros
    )
    optimizer = OPTIMIZER_PARAMETER.parse(lambda objective, low, high, generator: objective(draw_noise(2)))
    parameters = {"optimiser": optimizer, "particles": 2, "evaluations": 4}
    return minimize_problem(problem, parameters, np.random.default_rng(seed)).position


@pytest.mark.parametrize(
    "run",
    [
        lambda seed: evaluate_knn(seed, rule=score_classes_compiled),
        lambda seed: evaluate_knn(seed, rule=score_classes_interpreted),
        lambda seed: evaluate_knn(seed, prepare=NoisyStep),
        lambda seed: evaluate_classifier(NoisyClassifier, make_training(X), QUERIES, seed).probabilities,
        run_noisy_optimizer,
    ],
    ids=["compiled rule", "interpreted rule", "step", "classifier", "optimiser"],
)
def test_global_generators_are_seeded_and_restored(run):
    expected = run(1)
    numba.njit(lambda: (np.random.seed(5), random.seed(5)))()
    expected_compiled = [draw_compiled_noise(), draw_compiled_noise()][1]
    numba.njit(lambda: (np.random.seed(5), random.seed(5)))()
    draw_compiled_noise()
    state = pickle.dumps((np.random.get_state(), random.getstate()))
    np.testing.assert_array_equal(run(1), expected)
    assert draw_compiled_noise() == expected_compiled
    with ThreadPoolExecutor(3) as pool:
        first, second, other = pool.map(run, [1, 1, 2])
    np.testing.assert_array_equal([first, second], [expected, expected])
    assert not np.array_equal(other, expected)
    assert pickle.dumps((np.random.get_state(), random.getstate())) == state


@pytest.mark.parametrize("rule", [score_classes_compiled, score_classes_interpreted])
def test_stochastic_rule_does_not_depend_on_batching(rule):
    expected = evaluate_knn(1, rule=rule)
    np.testing.assert_array_equal(evaluate_knn(1, QUERIES[40:], rule=rule), expected[40:])
    assert len(np.unique(expected, axis=0)) == len(QUERIES)


def test_module_level_draws_are_seeded(tmp_path):
    for module in ("first", "second"):
        (tmp_path / f"{module}.py").write_text("import numpy as np\nOFFSET = np.random.random()\n")
    state = pickle.dumps(np.random.get_state())
    first, second = (
        plugins.load_object(plugins.resolve_import_path(f"{module}.OFFSET", tmp_path)) for module in ("first", "second")
    )
    assert first == second
    assert pickle.dumps(np.random.get_state()) == state


def test_factory_that_returns_a_clusterer_is_rejected(tmp_path):
    (tmp_path / "factory.py").write_text(
        "from sklearn import cluster, pipeline\ndef build():\n    return pipeline.make_pipeline(cluster.KMeans(3))\n"
    )
    method = make_method(plugins.resolve_import_path("factory.build", tmp_path), {})
    with pytest.raises(InputError, match="its estimator type is 'clusterer'"):
        raise_on_failure(evaluate_methods([method], make_training(X), QUERIES, seed=0))
