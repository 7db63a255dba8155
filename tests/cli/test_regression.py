"""`fit`, `predict`, `evaluate`, `describe` and `init` with a numeric target."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.dummy import DummyRegressor
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

FEATURES = ["area", "age"]
KNN_OPTIONS = ("--k", 5, "--scale", "minmax", "-o", "model")


def write_prices(path, row_count=200, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.random((row_count, 2)).round(6), columns=FEATURES)
    frame["price"] = (20 * frame["area"] - 10 * frame["age"] + generator.normal(size=row_count)).round(3)
    frame.to_csv(path, index=False)
    return frame


def make_reference_model():
    return make_pipeline(MinMaxScaler(), KNeighborsRegressor(5))


def fit_json(cli, *arguments):
    return json.loads(cli("fit", *arguments, "--json").stdout)


def test_estimate_and_baseline_match_scikit_learn(cli):
    frame = write_prices("train.csv")
    for _ in range(2):  # the second run overwrites the first one's files
        output = fit_json(cli, "train.csv", *KNN_OPTIONS, "--predictions", "oof.csv")
    held_out = pd.read_csv("oof.csv")
    assert held_out["residual"].abs().is_monotonic_decreasing
    held_out = held_out.sort_values("row")
    folds, y = PredefinedSplit(held_out["fold"]), frame["price"].to_numpy()
    expected = cross_val_predict(make_reference_model(), frame[FEATURES], y, cv=folds)
    assert held_out["prediction"].to_numpy() == pytest.approx(expected)
    assert held_out["residual"].to_numpy() == pytest.approx(y - expected)
    baseline_predictions = cross_val_predict(DummyRegressor(), frame[FEATURES], y, cv=folds)
    for value, predictions in ((output["scores"]["rmse"], expected), (output["baseline"], baseline_predictions)):
        fold_scores = [root_mean_squared_error(y[test], predictions[test]) for _, test in folds.split()]
        assert value == pytest.approx(np.mean(fold_scores))
    assert output["scores"]["r2"] == pytest.approx(r2_score(y, expected))
    assert (output["task"], output["warnings"]) == ("regression", [])
    assert "accuracy" not in output["scores"]


def test_predict_and_evaluate_match_scikit_learn(cli, predicted):
    train, test = write_prices("train.csv"), write_prices("test.csv", seed=1)
    assert "regression on 'price'" in cli("fit", "train.csv", *KNN_OPTIONS).stdout
    expected = make_reference_model().fit(train[FEATURES], train["price"]).predict(test[FEATURES])
    frame = predicted("model", "test.csv", "--neighbors")
    assert frame["prediction"].astype(float).to_numpy() == pytest.approx(expected)
    assert frame.filter(like="_label").mean(axis=1).to_numpy() == pytest.approx(expected)
    output = json.loads(cli("evaluate", "model", "test.csv", "--json").stdout)
    assert output["scores"]["mae"] == pytest.approx(mean_absolute_error(test["price"], expected))
    assert output["baseline"] == pytest.approx(np.sqrt(np.mean((test["price"] - train["price"].mean()) ** 2)))
    assert output["bins"][0]["mean_actual"] == pytest.approx(test["price"].to_numpy()[expected.argsort()[:40]].mean())
    assert "--positive requires" in cli("evaluate", "model", "test.csv", "--positive", 1, status=2).stderr
    assert "needs classes" in cli("evaluate", "model", "test.csv", "--score", "f1", status=2).stderr


@pytest.mark.parametrize(
    ("options", "task"),
    [
        ((), "classification"),
        (("--task", "regression"), "regression"),
        (("--regressor", "fused"), "regression"),
        (("--score", "mae"), "regression"),
        (("--set", "aggregate=median"), "regression"),
    ],
)
def test_options_select_task_of_integer_target(cli, options, task):
    frame = write_prices("train.csv")
    frame.assign(price=frame["price"].rank() // 41).rename(columns={"price": "grade"}).to_csv("train.csv", index=False)
    assert fit_json(cli, "train.csv", *KNN_OPTIONS, *options)["task"] == task


@pytest.mark.parametrize(
    "options", [("--cost", "a=2"), ("--decision", "tuned"), ("--score", "f1"), ("--classifier", "centroid-pso")]
)
def test_class_options_are_rejected_before_reading_data(cli, options):
    assert "needs classes" in cli("fit", "absent.csv", "-o", "m", "--task", "regression", *options, status=2).stderr


def test_random_target_warns_about_baseline(cli):
    write_prices("train.csv").assign(price=np.random.default_rng(5).normal(size=200)).to_csv("train.csv", index=False)
    assert "not below the baseline" in cli("fit", "train.csv", *KNN_OPTIONS).stderr


def test_repeated_subjects_are_grouped(cli):
    generator, subjects = np.random.default_rng(0), np.arange(60).repeat(6)
    frame = pd.DataFrame(generator.normal(size=(60, 5))[subjects] + generator.normal(0, 0.05, (360, 5))).add_prefix("x")
    frame.insert(0, "patient_id", [f"p{subject}" for subject in subjects])
    frame["dose"] = generator.normal(size=60)[subjects] + generator.normal(0, 0.1, 360)
    frame.sample(frac=1, random_state=0).to_csv("train.csv", index=False)
    output = fit_json(cli, "train.csv", *KNN_OPTIONS)
    assert output["related"]["column"] == "patient_id"
    assert (
        output["scores"]["r2"] < 0.2 < 0.7 < fit_json(cli, "train.csv", *KNN_OPTIONS, "--group", "none")["scores"]["r2"]
    )


@pytest.mark.parametrize("has_dates", [True, False])
def test_trending_series_is_not_interpolated(cli, has_dates):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(600, 5)).cumsum(axis=0)).add_prefix("x")
    if has_dates:
        frame.insert(0, "date", pd.date_range("2020-01-01", periods=600))
    frame["demand"] = np.arange(600) + generator.normal(0, 5, 600)
    frame.to_csv("train.csv", index=False)
    output = fit_json(cli, "train.csv", *KNN_OPTIONS)
    assert output["related"]["kind"] == ("time" if has_dates else "order")
    assert output["scores"]["rmse"] > 4 * fit_json(cli, "train.csv", *KNN_OPTIONS, "--group", "none")["scores"]["rmse"]


def test_describe_data_and_model(cli):
    frame = write_prices("train.csv")
    cli("fit", "train.csv", *KNN_OPTIONS)
    for path in ("train.csv", "model"):
        statistics = json.loads(cli("describe", path, "--json").stdout)["target_statistics"]
        assert [statistics[key] for key in ("mean", "std", "median")] == pytest.approx(
            frame["price"].agg(["mean", "std", "median"]).tolist()
        )
        assert "regression" in cli("describe", path).stdout
    assert "Mean baseline" in cli("describe", "model").stdout
    assert "regression" in cli("describe", "iris", "servo").stdout


def test_describe_warns_about_target_proxies_and_sentinel(cli):
    frame = write_prices("train.csv")
    frame.insert(0, "tax", np.exp(frame["price"] / 10))
    frame.insert(0, "band", "b" + (frame["price"].rank() // 10).astype(str))
    frame.to_csv("train.csv", index=False)
    assert json.loads(cli("describe", "train.csv", "--target", "price", "--json").stdout)["giveaways"] == [
        "band",
        "tax",
    ]
    frame.loc[3, "price"] = -999
    frame.to_csv("train.csv", index=False)
    assert any(
        "'price' is -999" in text
        for text in json.loads(cli("describe", "train.csv", "--target", "price", "--json").stdout)["warnings"]
    )


def test_init_writes_runnable_regression_config(cli):
    write_prices("prices.csv")
    config = yaml.safe_load(cli("init", "prices.csv").stdout)
    assert (config["regressor"][0], config["scores"]) == ("knn", ["rmse", "mae", "r2"])
    cli("run", "prices.yaml", "--dry-run")
    pd.DataFrame({"x": np.arange(30) % 7, "class": ["a", "b"] * 15}).to_csv("kinds.csv", index=False)
    assert "A config has one task" in cli("init", "*.csv", "-o", "-", status=2).stderr


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda header, arrays: arrays["targets"].fill(np.nan),
        lambda header, arrays: arrays.update(targets=arrays["targets"][1:]),
        lambda header, arrays: header.update(classes=["a"]),
        lambda header, arrays: header["method"].update(task="ranking"),
    ],
)
def test_corrupt_regression_model_is_rejected(cli, rewrite, corrupt):
    cli("fit", "servo", *KNN_OPTIONS, "--no-cv")
    rewrite(Path("model"), corrupt)
    assert "is corrupt" in cli("predict", "model", "servo", status=2).stderr


@pytest.mark.parametrize("target_options", [(), ("--target", "dose")])
def test_task_classification_accepts_quantities_up_to_the_limit(cli, target_options):
    frame = pd.DataFrame({"x": np.random.default_rng(0).random(1001), "dose": np.arange(1001) / 8})
    options = (*KNN_OPTIONS, *target_options, "--task", "classification")
    frame.to_csv("train.csv", index=False)
    assert "1,001 distinct numbers; the limit" in cli("fit", "train.csv", *options, status=2).stderr
    frame.iloc[np.arange(50) % 30].to_csv("train.csv", index=False)
    assert fit_json(cli, "train.csv", *options)["task"] == "classification"
