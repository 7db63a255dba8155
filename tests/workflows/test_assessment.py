"""The estimate, leakage handling and warnings of `nnfuse fit`."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.model_selection import TimeSeriesSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from nnfuse.persistence.model_file import SavedModel


def make_noise_frame(n, width=4, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(n, width))).add_prefix("x").round(5)


def make_imbalanced_frame(n, seed):
    """Return a frame whose minority class has 5% of the rows, shifted by 1.5 standard deviations."""
    is_ill = np.arange(n) % 20 == 0
    frame = make_noise_frame(n, 2, seed).assign(label=np.where(is_ill, "ill", "well"))
    frame["x0"] += 1.5 * is_ill
    return frame.sample(frac=1, random_state=0)


def make_patient_frame():
    generator = np.random.default_rng(1)
    frame = make_noise_frame(40).assign(patient_id=range(100, 140), label=generator.choice(["a", "b"], 40))
    frame = frame.loc[frame.index.repeat(5)]
    frame.iloc[:, :4] += 0.05 * generator.normal(size=(200, 4))
    return frame.sample(frac=1, random_state=0)


def make_drifting_frame():
    frame = make_noise_frame(360, 3).cumsum()
    return frame.assign(day=pd.date_range("2024-01-01", periods=360), label=np.where(frame.index // 12 % 2, "a", "b"))


@pytest.fixture
def fit(cli):
    def run_fit(frame, *options):
        frame.to_csv("rows.csv", index=False)
        result = cli("fit", "rows.csv", "-o", "model", *options)
        return json.loads(result.stdout) if "--json" in options else result

    return run_fit


def test_duplicated_minority_rows_do_not_inflate_accuracy(fit):
    frame = pd.concat(
        [make_noise_frame(100).assign(label="common"), *[make_noise_frame(10, seed=1).assign(label="rare")] * 10]
    )
    output = fit(frame, "--json")
    assert output["scores"]["accuracy"] < 0.65
    assert "90 of the 200 rows are duplicates" in output["related"]["remark"]


def test_subjects_with_random_labels_score_at_chance(fit):
    result = fit(make_patient_frame())
    assert float(re.search(r"Accuracy +([\d.]+)%", result.stdout)[1]) < 70
    assert "for new subjects" in result.stdout
    assert "folds are grouped by 'patient_id'. --group none disables this." in result.stdout
    assert "--keep" not in result.output
    groups = SavedModel.load(Path("model")).predictor.training.groups
    assert pd.Series(groups).groupby(make_patient_frame()["patient_id"].to_numpy()).nunique().tolist() == [1] * 40


def test_group_none_gives_ungrouped_folds_without_leakage_note(fit):
    output = fit(make_patient_frame(), "--k", 1, "--group", "none", "--json")
    assert (output["scores"]["accuracy"], output["validation"], output["related"]) == (1, "10 folds", None)


def test_final_model_is_tuned_on_groups_without_cv(fit):
    assert "k 1 (tuned)" in fit(make_patient_frame(), "--k", "1..40", "--no-cv", "--group", "none").stdout
    assert "k 1 (tuned)" not in fit(make_patient_frame(), "--k", "1..40", "--no-cv").stdout


def test_bundled_dataset_is_grouped_only_on_request(cli):
    output = [
        json.loads(cli("fit", "sonar", "-o", "m", "-k", 1, "--json", *options).stdout)
        for options in ([], ["--group=auto"])
    ]
    assert (output[0]["related"], output[1]["related"]["kind"]) == (None, "order")
    assert output[1]["scores"]["accuracy"] < output[0]["scores"]["accuracy"] - 0.1


def test_weak_leakage_evidence_gives_two_estimates(cli):
    stdout = cli("fit", "glass", "-o", "model", "--k", 1, "--group", "auto").stdout
    baseline = cli("fit", "glass", "-o", "model", "--k", 1).stdout
    first, second = re.findall(r"(?:New rows|A new block of rows) +([\d.]+)%", stdout)
    assert [first] == re.findall(r"Accuracy +([\d.]+)%", baseline)
    assert float(second) < float(first)
    assert "Possible leakage" in stdout


@pytest.mark.parametrize("options", [[], ["--time", "day"]])
def test_time_folds_match_time_series_split(fit, options):
    frame = make_drifting_frame()
    output = fit(frame.sample(frac=1, random_state=0), "--k", 1, "--json", *options)
    pipeline = make_pipeline(MinMaxScaler(), KNeighborsClassifier(1))
    expected = cross_val_score(pipeline, frame.filter(like="x"), frame["label"], cv=TimeSeriesSplit(5))
    assert output["scores"]["accuracy"] == pytest.approx(expected.mean())
    assert "in time by 'day'" in output["validation"]


def test_predictive_dropped_identifier_is_reported_and_can_be_kept(fit):
    stores = np.random.default_rng(0).integers(0, 30, 600)
    frame = make_noise_frame(600).assign(store_id=stores, label=np.where(stores % 3 == 0, "a", "b"))
    assert re.search(r"Leakage: .*'store_id'.*--keep", fit(frame, "--k", 5).stdout)
    assert fit(frame, "--k", 1, "--nominal", "store_id", "--json")["scores"]["accuracy"] > 0.95


def test_target_leakage_through_missing_values_is_reported(fit):
    left = np.arange(200) % 3 == 0
    reasons = np.where(left, np.random.default_rng(0).choice(["pay", "moved"], 200), None)
    stdout = fit(make_noise_frame(200).assign(reason=reasons, label=np.where(left, "left", "stayed")), "--k", 3).stdout
    assert re.search(r"Accuracy.*Warning: [^\n]*'reason'.*By class", stdout, re.DOTALL)


def test_extreme_outlier_is_reported(fit):
    frame = make_noise_frame(100, 2).assign(label=lambda rows: np.where(rows["x0"] > 0, "a", "b"))
    frame.loc[7, "x0"] = 999999
    assert re.search(r"Warning: .*999,?999.*missing.*robust", fit(frame, "--k", 3).stdout)


def test_never_predicted_class_warning_suggests_threshold_tuning(fit):
    stdout = fit(make_noise_frame(500).assign(label=np.where(np.arange(500) % 50, "ok", "fraud")), "--k", 9).stdout
    assert re.search(r"Majority baseline +98\.0%", stdout)
    assert re.search(r"'fraud' is never predicted.*--decision tuned.*--cost fraud=49", stdout)
    assert re.search(r"fraud +10 +n/a +0\.0% +0 +10\n", stdout)


def test_tuned_threshold_improves_balanced_accuracy_on_new_data(cli, fit, predicted):
    make_imbalanced_frame(4000, 1).to_csv("later.csv", index=False)
    fit(make_imbalanced_frame(1500, 0), "--k", 60, "--no-cv")
    baseline = predicted("model", "later.csv")
    output = fit(make_imbalanced_frame(1500, 0), "--k", 60, "--decision", "tuned", "--folds", 4, "--json")
    test_score = json.loads(cli("evaluate", "model", "later.csv", "--json").stdout)["scores"]["balanced_accuracy"]
    assert test_score > 0.72  # The Bayes-optimal value is Φ(0.75) = 0.773
    assert output["scores"]["balanced_accuracy"] == pytest.approx(test_score, abs=0.07)
    thresholded = predicted("model", "later.csv")
    pd.testing.assert_frame_equal(thresholded.filter(like="probability"), baseline.filter(like="probability"))
    assert metrics.balanced_accuracy_score(
        make_imbalanced_frame(4000, 1)["label"], thresholded["prediction"]
    ) == pytest.approx(test_score)


def test_costs_give_minimum_expected_cost_predictions(fit, predicted):
    frame = make_imbalanced_frame(400, 0).replace({"ill": "<=5"})
    stdout = fit(frame, "--k", 25, "--cost", "<=5=9", "--no-cv").stdout
    rows = predicted("model", "rows.csv")
    assert (rows["prediction"] == "<=5").tolist() == (rows["probability_<=5"] > 0.1).tolist()
    assert "predicts '<=5' if its probability is above 0.1\n" in stdout


@pytest.mark.parametrize("options", [["--score", "f1"], ["--cost", "ill=3"], ["--set", "prepare=enn"]])
def test_engine_parameters_keep_auto_as_default(fit, options):
    assert fit(make_imbalanced_frame(100, 0), "--no-cv", "--json", *options)["method"]["classifier"] == "auto"


def test_instance_selection_is_saved_and_limits_neighbors(fit, predicted):
    stdout = fit(make_imbalanced_frame(300, 0), "--k", 1, "--set", "prepare=cnn", "--no-cv").stdout
    kept_count = int(re.search(r"Keeps (\d+) of the 300 rows", stdout)[1])
    assert predicted("model", "rows.csv", "--neighbors")["neighbor_1_row"].nunique() == kept_count < 150


def test_out_of_fold_predictions_match_scores_and_rank_label_errors_first(fit):
    frame = make_noise_frame(200, 2).assign(id=[f"r{row}" for row in range(200)], label=np.arange(200) % 2)
    frame["x0"] += 6 * frame["label"]
    frame.loc[[17, 60], "label"] ^= 1
    output = fit(frame, "--k", 7, "--predictions", "folds.csv", "--positive", 1, "--json")
    rows = pd.read_csv("folds.csv")
    assert sorted(zip(rows["id"][:2], rows["row"], strict=False)) == [("r17", 19), ("r60", 62)]
    assert sorted(rows["row"]) == list(range(2, 202))
    y_true, y_pred = rows["actual"], rows["prediction"]
    assert [list(row.values()) for row in output["confusion"].values()] == metrics.confusion_matrix(
        y_true, y_pred
    ).tolist()
    assert output["scores"]["precision"] == pytest.approx(metrics.precision_score(y_true, y_pred))
    fold_aucs = [metrics.roc_auc_score(fold["actual"], fold["probability_1"]) for _, fold in rows.groupby("fold")]
    assert output["scores"]["roc_auc"] == pytest.approx(np.mean(fold_aucs))


def test_untested_initial_period_is_written_last_without_predictions(cli, fit):
    fit(make_drifting_frame(), "--k", 1, "--predictions", "folds.csv")
    assert pd.read_csv("folds.csv")["prediction"].isna().tolist() == [False] * 300 + [True] * 60
    fit(make_drifting_frame(), "--k", 3, "--predictions", "folds.csv")
    result = cli("fit", "rows.csv", "-o", "model", "--predictions", "rows.csv", status=2)
    assert "is an input" in result.stderr


def test_many_classes_list_only_lowest_recall(cli):
    stdout = cli("fit", "soybean", "-o", "model", "--k", 1).stdout
    assert "The 12 of 19 classes with the lowest recall" in stdout
    assert len(stdout.splitlines()) < 35


def test_fit_exceeding_memory_is_rejected_before_any_output(cli, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 4096 if name == "SC_PAGE_SIZE" else 1000)
    result = cli("fit", "iris", "-o", "model", status=2)
    assert "of memory" in result.stderr
    assert not result.stdout
