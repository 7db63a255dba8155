"""Repeated partitions, mixed validation protocols and the default control, through the command line."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

LOW = np.array([0.50, 0.56, 0.44])
HIGH = np.array([0.60, 0.63, 0.58])


def update_records(directory, datasets=None, **changes):
    run = json.loads((directory / "run.json").read_text())
    for name in datasets or run["datasets"]:
        run["datasets"][name] |= changes
    (directory / "run.json").write_text(json.dumps(run))


def get_p_value(report):
    return report["per_dataset"][0]["against_control"][0]["p"]


@pytest.mark.parametrize("validation", ["grouped by 'site'", "with related rows kept together"])
def test_equal_partitions_in_stored_results_count_once(compare, write_run, read_table, validation):
    order = np.concatenate([np.roll(np.arange(3), repeat) for repeat in range(10)])
    directory = write_run({("x", "knn"): LOW[order], ("x", "fused"): HIGH[order]})
    update_records(directory, validation=f"10 × 3 folds, {validation}", rows=150)
    folds = pd.read_csv(directory / "folds.csv")
    folds = folds.assign(repeat=(folds.fold - 1) // 3 + 1, fold=(folds.fold - 1) % 3 + 1, train_rows=100, test_rows=50)
    folds.to_csv(directory / "folds.csv", index=False)
    report = compare()
    t = stats.ttest_rel(HIGH, LOW).statistic / np.sqrt(1 + 3 / 2)
    assert get_p_value(report) == pytest.approx(2 * stats.t.sf(t, 2))
    assert read_table("compare", "Accuracy (%) on 1")["x"]["knn"] == "50.0 ± 6.0"
    assert "Run the config again to draw distinct partitions" in " ".join(report["conclusion"])


@pytest.mark.parametrize(("site_count", "repeat_count"), [(3, 1), (5, 10)])
def test_degrees_of_freedom_are_limited_by_group_count(run, compare, tmp_path, site_count, repeat_count):
    generator = np.random.default_rng(0)
    data = pd.DataFrame(generator.normal(size=(150, 2)), columns=["u", "v"])
    data.assign(site=np.arange(150) % site_count, y=generator.choice(["a", "b"], 150)).to_csv("noise.csv", index=False)
    entries = "[{name: knn, label: k1, k: 1}, {name: knn, label: k15, k: 15}]"
    run(f"dataset: noise.csv\nclassifier: {entries}\ncv: {{folds: 3, group: site, repeats: 10}}", "--no-report")
    folds = pd.read_csv(tmp_path / "results/study/folds.csv").set_index("classifier")
    assert folds.repeat.max() == repeat_count
    differences = folds.accuracy["k1"].to_numpy() - folds.accuracy["k15"].to_numpy()
    variance = differences.var() * site_count / (site_count - 1)
    t = differences.mean() / np.sqrt(variance * (1 / site_count + 1 / 2))
    assert get_p_value(compare()) == pytest.approx(2 * stats.t.sf(abs(t), site_count - 1))


@pytest.mark.parametrize(
    ("repeat_count", "folds_per_repeat", "expected_count"), [(3, 10, 30), (10, 10, 30), (2, 50, 50)]
)
def test_repeats_add_no_degrees_of_freedom_beyond_30_folds(
    compare, write_run, repeat_count, folds_per_repeat, expected_count
):
    first, second = np.random.default_rng(0).normal(0.7, 0.05, (2, repeat_count * folds_per_repeat))
    path = write_run({("x", "knn"): first, ("x", "fused"): second}) / "folds.csv"
    folds = pd.read_csv(path)
    repeats, fold_indices = np.divmod(folds.fold - 1, folds_per_repeat)
    folds.assign(repeat=repeats + 1, fold=fold_indices + 1).to_csv(path, index=False)
    variance = (first - second).var() * expected_count / (expected_count - 1)
    t = (first - second).mean() / np.sqrt(variance * (1 / expected_count + 1 / 9))
    assert get_p_value(compare()) == pytest.approx(2 * stats.t.sf(abs(t), expected_count - 1))


@pytest.mark.parametrize("shared_setting", ["inner: 5", "decision: tuned"])
def test_default_control_is_entry_without_step(run, compare, shared_setting):
    entries = "[{name: knn, label: edited, prepare: enn}, {name: knn, label: plain}]"
    run(f"dataset: iris\nclassifier: {entries}\ncv: 3\n{shared_setting}", "--no-report")
    assert compare()["control"] == "plain"


def write_protocol_run(write_run, name, scores, validation):
    cells = {(f"set{index}", label): folds for index in range(7) for label, folds in scores.items()}
    update_records(write_run(cells, name, digest=name), validation=validation)


def test_different_protocols_are_tested_only_on_request(compare, write_run):
    write_protocol_run(write_run, "first", {"a": HIGH}, "10 folds")
    write_protocol_run(write_run, "second", {"b": LOW}, "1 hold-out of 80%")
    report = compare()
    assert (report["pairs"], report["mean_ranks"]) == ([], {})
    assert "no two methods ran under the same validation protocol" in report["conclusion"][0]
    report = compare("--mix-protocols")
    assert report["pairs"][0]["better"] == "a"
    for protocol in ("10 folds", "1 hold-out of 80%"):
        assert any(line.startswith(f"Validation: {protocol} on") for line in report["conclusion"])


def test_ranking_uses_scores_under_shared_protocol(compare, write_run):
    write_protocol_run(write_run, "first", {"knn": HIGH, "a": HIGH}, "10 folds")
    write_protocol_run(write_run, "second", {"knn": LOW, "b": LOW}, "1 hold-out of 80%")
    assert compare()["mean_scores"] == pytest.approx({"knn": HIGH.mean(), "a": HIGH.mean()})
    assert compare("--control", "b")["mean_scores"] == pytest.approx({"knn": LOW.mean(), "b": LOW.mean()})


def test_different_seeds_are_one_protocol(compare, write_run):
    write_protocol_run(write_run, "first", {"a": HIGH}, "10 folds")
    write_protocol_run(write_run, "second", {"b": LOW}, "10 folds")
    assert compare()["pairs"][0]["better"] == "a"


def test_every_renderer_marks_rows_with_another_protocol(cli, write_run, tmp_path):
    directory = write_run({(name, label): LOW for name in ("cows", "iris", "wine") for label in ("knn", "fused")})
    update_records(directory, ["cows"], validation="10 folds, grouped by 'cow'")
    outputs = [cli("compare").stdout]
    outputs += [
        (tmp_path / "results/compare" / name).read_text() for name in ("tables/main.tex", "tables.md", "report.html")
    ]
    for output in outputs:
        text = " ".join(output.translate(dict.fromkeys(map(ord, "{}\\"))).split())
        assert "cows [P1]" in text
        assert "iris [P" not in text
        assert "[P1] 10 folds, grouped by" in text
        assert "Validation of unmarked data sets: 10 folds." in text
