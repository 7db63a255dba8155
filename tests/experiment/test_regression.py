"""Regression studies, through `nnfuse.run` and the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, PredefinedSplit, cross_val_predict, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import nnfuse
from nnfuse.exceptions import InputError
from nnfuse.experiment.plan import make_plan
from nnfuse.experiment.results import load_results

FEATURES = ["a", "b", "c"]
USER_CODE = """
import numpy as np

def compute_distance(x, y):
    return np.abs(x - y).sum()

def average_targets(distances, targets, multiplicities):
    return (targets * multiplicities).sum() / multiplicities.sum()

def return_nan(distances, targets, multiplicities):
    return float("nan")

def compute_bias(actual, predicted):
    return float(np.mean(predicted - actual))

class DropLargeTargets:
    def fit_resample(self, X, y):
        return X[y < 250.5], y[y < 250.5]
"""


@pytest.fixture
def houses(tmp_path, monkeypatch):
    """Write houses.csv to the working directory, and return its content."""
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.random((90, 3)), columns=FEATURES)
    frame["price"] = (200 + 90 * frame["a"] + 40 * frame["b"] + generator.normal(0, 5, 90)).round(2)
    frame.to_csv("houses.csv", index=False)
    return frame


def run_study(**config):
    return nnfuse.run({"dataset": "houses.csv", "regressor": "knn", "cv": 3, **config}, jobs=1)


def test_scores_and_baseline_match_scikit_learn(houses):
    folds = np.arange(90) % 3
    houses.assign(fold=folds).to_csv("houses.csv", index=False)
    results = run_study(regressor=["knn", "sklearn.linear_model.LinearRegression"], cv={"column": "fold"})

    def compute_mean_score(estimator, scoring):
        pipeline = make_pipeline(MinMaxScaler(), estimator)
        scores = cross_val_score(
            pipeline, houses[FEATURES], houses["price"], cv=PredefinedSplit(folds), scoring=scoring
        )
        return abs(scores.mean())

    scorings = {"rmse": "neg_root_mean_squared_error", "mae": "neg_mean_absolute_error", "r2": "r2"}
    for name, scoring in scorings.items():
        expected = [compute_mean_score(estimator, scoring) for estimator in (KNeighborsRegressor(), LinearRegression())]
        assert results.scores[name].tolist() == pytest.approx(expected)
    baseline = results.run["datasets"]["houses"]["baseline"]
    assert baseline == pytest.approx(compute_mean_score(DummyRegressor(), scorings["rmse"]))


def test_leave_one_out_predictions_match_scikit_learn(houses):
    results = run_study(cv="loo", predictions=True)
    pipeline = make_pipeline(MinMaxScaler(), KNeighborsRegressor())
    expected = cross_val_predict(pipeline, houses[FEATURES], houses["price"], cv=LeaveOneOut())
    assert results.predictions["predicted"].tolist() == pytest.approx(expected)
    assert results.predictions["actual"].tolist() == houses["price"].tolist()
    assert results.scores["r2"][0] == pytest.approx(metrics.r2_score(houses["price"], expected))


def test_test_file_and_partition_files_give_the_same_score(houses):
    Path("parts").mkdir()
    for fold, (training, test) in enumerate([(houses[:60], houses[60:]), (houses[30:], houses[:30])], 1):
        training.to_csv(f"parts/houses-2-{fold}tra.csv", index=False)
        test.to_csv(f"parts/houses-2-{fold}tst.csv", index=False)
    partitioned = nnfuse.run({"dataset": "parts", "regressor": "knn"}, jobs=1)
    single = run_study(dataset="parts/houses-2-1tra.csv", cv={"test": "parts/houses-2-1tst.csv"})
    oracle = make_pipeline(MinMaxScaler(), KNeighborsRegressor()).fit(houses[FEATURES][:60], houses["price"][:60])
    expected = oracle.score(houses[FEATURES][60:], houses["price"][60:])
    assert [partitioned.folds["r2"][0], single.scores["r2"][0]] == pytest.approx([expected] * 2)


def test_random_target_has_no_positive_r2(houses):
    generator = np.random.default_rng(1)
    frame = pd.DataFrame(generator.random((240, 5)), columns=[*"abcd", "price"])
    frame.to_csv("houses.csv", index=False)
    tuned = [
        {"name": name, "label": f"tuned {name}", "k": "1..30", "tune": "k"} for name in ("knn", "fused", "knn-pso")
    ]
    linear = {"name": "knn", "label": "linear", "k": 30, "aggregate": ["median", "linear"]}
    results = run_study(regressor=["knn", "fused", "fused-radius", "knn-pso", linear, *tuned], swarms=2)
    assert len(results.scores) == 9
    assert (results.scores["r2"] < 0.02).all()


def test_user_metric_rule_step_and_score(houses):
    Path("own_regression.py").write_text(USER_CODE)
    results = run_study(
        regressor=[
            {"name": "knn", "metric": "manhattan"},
            {"name": "knn", "label": "own", "rule": "own_regression.average_targets"}
            | {"metric": "own_regression.compute_distance"},
            {"name": "knn", "label": "sampled", "prepare": "own_regression.DropLargeTargets"},
            {
                "name": "knn",
                "label": "pls",
                "prepare": "sklearn.cross_decomposition.PLSRegression",
                "k": [1, 5],
                "tune": "k",
            },
            {"name": "knn", "label": "broken", "rule": "own_regression.return_nan"},
        ],
        scores=["mae", "own_regression.compute_bias", "sklearn.metrics.mean_absolute_error"],
    )
    scores = results.scores.set_index("method")
    assert scores.loc["own", "mae"] == pytest.approx(scores.loc["knn", "mae"])
    assert scores.loc["sampled", "own_regression.compute_bias"] < -20
    assert scores.loc["pls", "mae"] == pytest.approx(scores.loc["pls", "sklearn.metrics.mean_absolute_error"])
    assert not results.run["score_details"]["sklearn.metrics.mean_absolute_error"]["higher_is_better"]
    assert "must return one finite number" in scores.loc["broken", "error"]


def test_label_noise_and_subsampling_increase_the_error(houses):
    errors = run_study(label_noise=[0, 0.5], train_size=[1, 0.2], cv={"holdout": 0.3, "repeats": 3}).scores["rmse"]
    assert errors[0] < min(errors[1], errors[2])


@pytest.mark.parametrize("is_sorted", [False, True])
def test_independent_rows_are_not_reported_as_leakage(houses, is_sorted):
    frame = pd.DataFrame(np.random.default_rng(0).random((600, 2)), columns=["a", "b"])
    frame["price"] = 10 * frame["a"] + 3 * frame["b"]
    (frame.sort_values("price") if is_sorted else frame).to_csv("houses.csv", index=False)
    assert make_plan({"dataset": "houses.csv"}).datasets["houses"].leakage is None


@pytest.mark.parametrize("has_identifier", [False, True], ids=["duplicates", "subjects"])
def test_dependent_rows_are_grouped_by_default(houses, has_identifier):
    generator = np.random.default_rng(0)
    subjects = generator.permutation(np.arange(80).repeat(4))
    frame = pd.DataFrame(generator.normal(size=(80, 5))[subjects], columns=[*"abcd", "price"])
    if has_identifier:
        frame += generator.normal(0, [0.02] * 4 + [0.4], frame.shape)
        frame.insert(0, "patient_id", [f"P{subject}" for subject in subjects])
    frame.to_csv("houses.csv", index=False)
    assert run_study(k=1).scores["r2"][0] > 0.5
    assert nnfuse.run({"dataset": "houses.csv", "k": 1}, jobs=1).scores["r2"][0] < 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"regressor": "local-mean"}, "local-mean needs classes"),
        ({"metric": "ivdm"}, "ivdm needs classes"),
        ({"prepare": "drop3"}, "drop3 needs classes"),
        ({"scores": "accuracy"}, "accuracy needs classes"),
        ({"decision": "tuned"}, "decision is a parameter of classification"),
        ({"dataset": {"path": "houses.csv", "positive": "a"}}, "positive needs classes"),
        ({"classifier": "knn"}, "cannot have both regressor and classifier"),
        ({"dataset": "iris"}, "regression needs numbers"),
    ],
)
def test_invalid_config_is_rejected_during_planning(houses, config, message):
    with pytest.raises(InputError, match=message):
        make_plan({"dataset": "houses.csv", "regressor": "knn", **config})


def test_inferred_tasks_must_agree(houses):
    with pytest.raises(InputError, match="iris means classification, but that of houses means regression"):
        make_plan({"dataset": ["houses.csv", "iris"]})


def test_cli_writes_resumes_and_compares(houses, cli):
    houses.assign(price=houses["price"] * 1e-7)[:70].to_csv("tiny.csv", index=False)
    Path("study.yaml").write_text("dataset: [houses.csv, tiny.csv]\nmetric: [euclidean, cosine]\ncv: 3\n")
    output = cli("run", "study.yaml", "-o", "out", "-j", 1).output
    assert "the task is regression" in output
    assert "training mean" in output
    assert "ccuracy" not in output + Path("out/tables.md").read_text() + Path("out/tables.tex").read_text()
    assert sorted(path.stem for path in Path("out").glob("*.csv")) == [
        *("convergence", "fitness", "folds", "residuals", "scores", "timing", "weights")
    ]
    assert {"houses-predicted.png", "houses-residuals.png"} <= {path.name for path in Path("out/figures").iterdir()}
    results = load_results("out")
    assert list(results.scores)[:7] == ["dataset", "method", "metric", "k", "params", "rmse", "rmse_std"]
    assert f"{results.scores['rmse'].iloc[-1]:.3e}" in Path("out/tables.md").read_text()
    assert sorted(results.residuals.query("dataset == 'houses'")["actual"]) == sorted(houses["price"])

    scores_text = Path("out/scores.csv").read_text()
    assert " 0 to run" in cli("run", "study.yaml", "-o", "out", "--no-report").output
    assert Path("out/scores.csv").read_text() == scores_text
    cli("run", "study.yaml", "-o", "out", "--no-report", "--set", "scores=[mse]")
    assert load_results("out").folds.eval("mse - rmse ** 2").abs().max() < 1e-9

    comparison = json.loads(cli("compare", "out", "--score", "rmse", "--json").stdout)
    assert (comparison["higher_is_better"], comparison["mean_ranks"]) == (False, {"euclidean": 1, "cosine": 2})
    nnfuse.run({"dataset": "iris", "cv": 2}, "classes", report=False, jobs=1)
    assert "different tasks" in cli("compare", "out", "classes", status=2).output
    nnfuse.run({"dataset": "iris", "cv": 2}, "out", report=False, jobs=1)
    assert not Path("out/scores.csv").exists()
    assert load_results("out").scores["method"].tolist() == ["knn"]


@pytest.mark.parametrize("score", ["rmse", "sklearn.metrics.max_error"])
def test_comparison_across_datasets_is_independent_of_target_units(houses, cli, score):
    generator, comparisons = np.random.default_rng(1), []
    frames = [houses[:60].assign(price=houses["price"] + generator.normal(0, 6 * index, 90)) for index in range(6)]
    for factors in (np.ones(6), 1024.0 ** np.arange(6)):
        for index, (frame, factor) in enumerate(zip(frames, factors, strict=True)):
            frame.assign(price=frame["price"] * factor).to_csv(f"{'uvwxyz'[index]}.csv", index=False)
        methods = [{"name": "knn", "label": f"k{k}", "k": k} for k in (3, 15)]
        datasets = [f"{name}.csv" for name in "uvwxyz"]
        config = {"dataset": datasets, "regressor": methods, "cv": 3, "scores": [score]}
        results = nnfuse.run(config, "out", report=False, jobs=1)
        comparison = json.loads(cli("compare", "out", "--json").stdout)
        first, second = (results.scores.set_index("method").loc[name, score].to_numpy() for name in ("k3", "k15"))
        assert comparison["pairs"][0]["p"] == pytest.approx(stats.wilcoxon(np.log(first / second)).pvalue)
        assert comparison["mean_scores"] == pytest.approx({"k3": stats.gmean(first), "k15": stats.gmean(second)})
        comparisons.append(comparison)
    assert stats.wilcoxon(first, second).statistic != comparisons[1]["pairs"][0]["statistic"]
    assert comparisons[0]["pairs"] == comparisons[1]["pairs"]
    mean_row = next(line for line in cli("compare", "out").stdout.splitlines() if line.startswith("geometric mean"))
    assert float(mean_row.replace("*", " ").split()[2]) == pytest.approx(stats.gmean(first), rel=1e-3)
