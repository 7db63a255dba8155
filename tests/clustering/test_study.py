"""Test clustering studies, through `nnfuse.run` and the command line."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from sklearn import metrics
from sklearn.cluster import AgglomerativeClustering
from sklearn.datasets import make_blobs
from sklearn.preprocessing import minmax_scale

import nnfuse
from nnfuse.exceptions import InputError
from nnfuse.experiment.plan import make_plan
from nnfuse.experiment.results import load_results
from nnfuse.report.figures import plots

VALUES, CLASSES = make_blobs(90, centers=[[0, 0], [9, 0], [0, 9]], random_state=0)
UNLABELED = {"path": "unlabeled.csv", "target": "none"}
WARD = "sklearn.cluster.AgglomerativeClustering"


@pytest.fixture(autouse=True)
def write_datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(VALUES, columns=["a", "b"])
    frame.to_csv("unlabeled.csv", index=False)
    frame.assign(label=CLASSES).to_csv("labeled.csv", index=False)
    frame.assign(label=np.roll(CLASSES, 1)).to_csv("relabeled.csv", index=False)


def run_study(**config):
    return nnfuse.run({"dataset": "labeled.csv", "clusterer": "kmeans", "runs": 2, "predictions": True} | config)


def test_scores_equal_scikit_learn_on_the_stored_clusters():
    results, scaled = run_study(clusterer=["kmeans", "pso", "knn-pso", WARD], k=5), minmax_scale(VALUES)
    for row in results.folds.itertuples():
        clusters = results.predictions.query("method == @row.method and repeat == @row.repeat")["predicted"].to_numpy()
        sse = sum(scaled[clusters == index].var(axis=0).sum() * (clusters == index).sum() for index in range(5))
        assert row.sse == pytest.approx(sse)
        assert row.silhouette == pytest.approx(metrics.silhouette_score(scaled, clusters))
        assert row.nmi == pytest.approx(metrics.normalized_mutual_info_score(CLASSES, clusters))
    np.testing.assert_array_equal(clusters, AgglomerativeClustering(5).fit_predict(scaled))


def test_labels_do_not_affect_the_clusters():
    datasets = ["labeled.csv", "relabeled.csv", UNLABELED]
    results = run_study(dataset=datasets, clusterer=["knn", "knn-pso"], k=6)
    clusters = results.predictions["predicted"].to_numpy().reshape(3, -1)
    assert (clusters == clusters[0]).all()
    assert results.scores["accuracy"].isna().tolist() == [False] * 4 + [True] * 2


def test_rows_with_missing_labels_are_clustered_and_excluded_from_external_scores(cli):
    frame = pd.read_csv("labeled.csv")
    frame.assign(label=frame["label"].map("c{}".format).mask(frame.index < 20)).to_csv("partial.csv", index=False)
    results = run_study(dataset=["partial.csv", UNLABELED], k=5, runs=1)
    partial, unlabeled = results.predictions["predicted"].to_numpy().reshape(2, 90)
    np.testing.assert_array_equal(partial, unlabeled)
    assert results.folds["nmi"][0] == pytest.approx(metrics.normalized_mutual_info_score(CLASSES[20:], partial[20:]))
    assert results.predictions["actual"].isna().tolist() == [True] * 20 + [False] * 70 + [True] * 90
    assert (results.projection["actual"].fillna("") == "")[:90].tolist() == [True] * 20 + [False] * 70
    summary = json.loads(cli("cluster", "partial.csv", "--target", "label", "-k", "classes", "--json").stdout)
    assert (summary["rows"], summary["target"]["missing"], summary["scores"]["accuracy"]) == (90, 20, 1)


def test_figures_omit_unlabeled_rows_from_the_classes_and_never_compare_metrics(cli, monkeypatch):
    frame = pd.read_csv("labeled.csv")
    frame.assign(label=frame["label"].astype(str).mask(frame.index < 20)).to_csv("partial.csv", index=False)
    config = {"dataset": "partial.csv", "clusterer": "pso", "metric": ["euclidean", "manhattan"], "k": 3, "runs": 1}
    Path("study.yaml").write_text(yaml.safe_dump(config))
    scatter_spy, line_spy = Mock(wraps=plots.GroupedScatterPanel), Mock(wraps=plots.LinePanel)
    monkeypatch.setattr(plots, "GroupedScatterPanel", scatter_spy)
    monkeypatch.setattr(plots, "LinePanel", line_spy)
    cli("run", "study.yaml", "-j", 1)
    *_, points, groups = scatter_spy.call_args.args
    assert (len(points), set(groups)) == (70, {0, 1, 2})
    titles = [call.args[0] for call in line_spy.call_args_list if call.args[1] == "evaluations"]
    assert titles == ["partial: euclidean, k=3", "partial: manhattan, k=3"]
    assert not list(Path("results/study/figures").glob("*-by-metric.*"))


def test_study_and_command_warn_about_outliers(cli):
    frame = pd.read_csv("unlabeled.csv")
    frame.loc[5, "a"] = 9999
    frame.to_csv("unlabeled.csv", index=False)
    (warning,) = make_plan({"dataset": UNLABELED, "clusterer": "kmeans", "k": 3}).warnings
    assert "'a' is 9999 in line 7" in warning
    assert "'a' is 9999 in line 7" in " ".join(cli("cluster", "unlabeled.csv", "-k", 3).stderr.split())


@pytest.mark.parametrize("clusterer", ["kmeans", "knn-pso", WARD, "sklearn.mixture.GaussianMixture"])
@pytest.mark.parametrize("options", [{"k": "classes"}, {"k": "1..6", "tune": ["k"]}])
def test_cluster_count_follows_the_classes_or_the_silhouette(clusterer, options):
    (row,) = run_study(clusterer=clusterer, **options).scores.itertuples()
    assert (row.clusters, row.accuracy) == (3, 1)


def test_clusterer_without_a_cluster_count_follows_a_transformer():
    clusterer = {"name": "sklearn.cluster.DBSCAN", "eps": 0.15, "prepare": "sklearn.decomposition.PCA"}
    (row,) = run_study(clusterer=clusterer).scores.itertuples()
    assert (row.k, row.accuracy) == ("", 1)


def test_optimizers_get_the_same_budget_and_report_the_quantization_error():
    results = run_study(clusterer="pso", optimiser=["pso", "random"], evaluations=40, scores=["purity"])
    assert results.fitness["evaluations"].tolist() == [40, 40]
    assert results.scores["quantization"].notna().all()


def test_study_resumes_reloads_and_is_compared_by_paired_t_tests(cli):
    config = {"dataset": ["labeled.csv", UNLABELED], "clusterer": ["knn", "kmeans"], "k": 7, "runs": 4}
    Path("study.yaml").write_text(yaml.safe_dump(config))
    assert "SSE over the runs on labeled" in cli("run", "study.yaml").stdout
    assert Path("results/study/figures/labeled-clusters.png").exists()
    assert "16 stored, 8 to run" in cli("run", "study.yaml", "--set", "runs=6", "--no-report").output
    results = load_results("results/study")
    assert make_plan(results.run["config"]).config.scores == tuple(results.run["scores"])
    assert len(results.projection) == 4 * 90
    knn_errors, k_means_errors = results.folds.query("dataset == 'labeled'")["sse"].to_numpy().reshape(2, 6)
    cli("compare", "results/study", "-o", "compared")
    test = pd.read_csv("compared/tests.csv").iloc[0]
    assert test["p"] == pytest.approx(stats.ttest_rel(knn_errors, k_means_errors).pvalue)


def test_method_means_cover_only_the_shared_metrics(cli):
    config = {"dataset": "labeled.csv", "clusterer": ["kmeans", WARD], "metric": ["euclidean", "manhattan"], "runs": 2}
    Path("study.yaml").write_text(yaml.safe_dump(config))
    assert "tie for the lowest SSE" in " ".join(cli("run", "study.yaml", "--no-report").stdout.split())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"k": 91}, "k = 91 clusters exceeds the data's 90 distinct rows"),
        ({"dataset": UNLABELED}, "no labels, so k cannot be the number of classes"),
        (
            {"dataset": UNLABELED, "k": 3, "scores": ["nmi"]},
            "nmi compares clusters with labels, but unlabeled has none",
        ),
        ({"metric": "canberra"}, "no centroid"),
        ({"metric": "hvdm"}, "needs classes"),
        ({"cv": 5}, "cv does not apply to clustering"),
        ({"dataset": {"path": "labeled.csv", "test": "relabeled.csv"}}, "test does not apply to clustering"),
        ({"scores": ["f1"]}, "the task is clustering"),
        ({"scale": ["none", "minmax"], "tune": ["scale"]}, "can tune only k"),
        ({"clusterer": "sklearn.svm.SVC"}, "is not a clusterer"),
    ],
)
def test_invalid_config_is_rejected_during_planning(config, message):
    with pytest.raises(InputError, match=message):
        make_plan({"dataset": "labeled.csv", "clusterer": "kmeans"} | config)


def test_command_ignores_an_irrelevant_category_and_profiles_the_clusters(cli):
    frame = pd.read_csv("unlabeled.csv").assign(
        side=np.resize(["left", "right"], 90), name=[f"=n{i}" for i in range(90)]
    )
    frame.loc[3, "side"] = None
    frame.to_csv("customers.csv", index=False)
    summary = json.loads(cli("cluster", "customers.csv", "-o", "clusters.csv", "--json").stdout)
    output = pd.read_csv("clusters.csv")
    assert output["name"].tolist() == ("'" + frame["name"]).tolist()
    assert metrics.adjusted_rand_score(CLASSES, output["cluster"]) == 1
    assert summary["scores"]["sse"] == pytest.approx((output["centroid_distance"] ** 2).sum())
    profiles, groups = {feature["name"]: feature for feature in summary["features"]}, frame.groupby(output["cluster"])
    assert [entry["mean"] for entry in profiles["a"]["clusters"]] == pytest.approx(groups["a"].mean().tolist())
    fractions = groups["side"].agg(lambda values: values.value_counts(normalize=True).max()).tolist()
    assert [entry["fraction"] for entry in profiles["side"]["clusters"]] == pytest.approx(fractions)


def test_command_uses_every_column_unless_a_target_is_named(cli):
    assert "3 features" in cli("cluster", "labeled.csv", "-k", 3).stdout
    summary = json.loads(cli("cluster", "labeled.csv", "--target", "label", "-k", "classes", "--json").stdout)
    assert (len(summary["features"]), summary["scores"]["accuracy"]) == (2, 1)
    assert "accuracy" in json.loads(cli("cluster", "iris", "-k", 3, "--json").stdout)["scores"]


def test_command_overwrites_only_its_own_output(cli):
    for _ in range(2):
        cli("cluster", "unlabeled.csv", "-k", 2, "-o", "clusters.csv")
    assert "not a clusters file" in cli("cluster", "unlabeled.csv", "-o", "labeled.csv", status=2).output
    assert "is the input" in cli("cluster", "unlabeled.csv", "-o", "unlabeled.csv", "--force", status=2).output
    assert pd.read_csv("labeled.csv").shape == (90, 3)
