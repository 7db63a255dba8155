"""`nnfuse describe`, and the information gain that it prints."""

import json
import re
from collections import Counter
from math import log2
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import mutual_info_score

from nnfuse.data.quality_checks import compute_information_gain, find_mdl_cuts


def run_describe(cli, *arguments):
    return json.loads(cli("describe", *arguments, "--json").stdout)


def test_zoo_information_gains_match_published_values(cli):
    output = cli("describe", "zoo").stdout
    assert re.search(r"milk .* 0\.9743\b", output)
    assert re.search(r"legs .* 1\.363\b", output)
    assert max(map(len, output.splitlines())) <= 80


def test_feature_table_with_long_names_is_not_split(cli):
    output = cli("describe", "wdbc").stdout
    assert len(re.findall(r"^feature +kind", output, re.MULTILINE)) == 1
    assert re.search(r"mean radius +numeric +6\.981 .* 0\.5410", output)


def test_glass_statistics_match_published_values(cli):
    features = {feature["name"]: feature for feature in run_describe(cli, "glass")["features"]}
    assert set(sorted(features, key=lambda name: features[name]["information_gain"])[-2:]) == {"Mg", "Al"}
    assert (round(features["K"]["std"], 3), features["Ca"]["max"]) == (0.652, 16.19)


def compute_entropy(labels):
    return -sum(count / len(labels) * log2(count / len(labels)) for count in Counter(labels).values())


def compute_reference_cuts(rows):
    labels, size = [label for _, label in rows], len(rows)
    indices = [index for index in range(1, size) if rows[index - 1][0] < rows[index][0]]
    if not indices:
        return []
    cost = {
        index: index * compute_entropy(labels[:index]) + (size - index) * compute_entropy(labels[index:])
        for index in indices
    }
    index = min(indices, key=lambda index: round(cost[index], 8))
    parent, left, right = (
        len(set(subset)) * compute_entropy(subset) for subset in (labels, labels[:index], labels[index:])
    )
    if (
        size * compute_entropy(labels) - cost[index]
        <= log2(size - 1) + log2(3 ** len(set(labels)) - 2) - parent + left + right
    ):
        return []
    return [*compute_reference_cuts(rows[:index]), rows[index - 1][0], *compute_reference_cuts(rows[index:])]


@pytest.mark.parametrize("seed", range(12))
def test_information_gain_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 2 + seed % 4, 150)
    values = (labels + rng.normal(0, rng.choice([0.2, 0.6]), 150)).round(1)
    cuts = compute_reference_cuts(sorted(zip(values.tolist(), labels.tolist(), strict=True)))
    assert cuts
    assert find_mdl_cuts(values, labels).tolist() == cuts
    for nominal, bins in [(False, np.searchsorted(cuts, values)), (True, (values * 10).round().astype(int))]:
        assert compute_information_gain(values, labels, nominal=nominal) == pytest.approx(
            mutual_info_score(labels, bins) / np.log(2)
        )


def test_json_reports_reader_options_and_warnings(cli):
    rows = [f"{row};{row % 6},5;{'paid' if row % 2 else 'late'};{'ab'[row % 2]}" for row in range(1, 25)]
    Path("loans.csv").write_text("\n".join(["Loans", "n;x;echo;status", *rows, "25;;lost;c", "26;-999;gone;d"]))
    summary = run_describe(cli, "loans.csv")
    assert (summary["rows"], summary["target"]) == (26, "status")
    assert summary["classes"] == {"a": 12, "b": 12, "c": 1, "d": 1}
    assert [(f["name"], f["kind"], f["missing"]) for f in summary["features"]] == [
        ("x", "numeric", 1),
        ("echo", "nominal", 0),
    ]
    assert summary["dropped"] == [{"name": "n", "reason": "a row number"}]
    assert summary["reading"].items() >= {"separator": ";", "decimal": ",", "header": True, "skip": 1}.items()
    assert (summary["duplicate_rows"], summary["rare_classes"]) == (18, ["c", "d"])
    assert "echo" in summary["giveaways"]
    output = " ".join(cli("describe", "loans.csv").stdout.split())
    for text in (
        "separator: semicolon",
        "n: a row number",
        "Possible target leakage: 'echo'",
        "--missing -999",
        "Classes with fewer than 10 rows",
    ):
        assert text in output
    changed = run_describe(cli, "loans.csv", "--target", 3, "--keep", "n", "--drop", "x", "--drop", "status")
    assert (changed["target"], [feature["name"] for feature in changed["features"]]) == ("echo", ["n"])


def test_iris_has_no_target_leakage(cli):
    assert run_describe(cli, "iris")["giveaways"] == []


def test_user_text_is_not_interpreted_as_markup(cli):
    Path("odd.csv").write_text("[red]x,:smile:,class\n1.5,1e299,[/b]\n2.5,1.5e299,\x1b[31m\n")
    output = cli("describe", "odd.csv").stdout
    assert all(text in output for text in ("[red]x", ":smile:", "[/b]", "[31m"))
    assert "\x1b" not in output
    assert run_describe(cli, "odd.csv")["features"][1]["mean"] == pytest.approx(1.25e299)


def test_model_file_is_described(cli):
    model = Path(__file__).parent.parent / "fixtures/models/knn-format-1.nnfuse"
    assert "A model file of format 1" in cli("describe", model).stdout
    assert run_describe(cli, model)["method"]["classifier"] == "knn"


def test_wide_table_lists_features_with_highest_gain(cli, monkeypatch):
    monkeypatch.setattr("nnfuse.data.summary._GAIN_SAMPLE_ROWS", 50)
    rows, labels = np.random.default_rng(0).normal(size=(80, 300)), np.arange(80) % 2
    rows[:, 250] += 3 * labels
    np.savez("wide.npz", X=rows, y=labels)
    output = " ".join(cli("describe", "wide.npz").stdout.split())
    assert re.search(r"gain \S+ column251 .* sample of 50 rows.* lists all 300", output)
    features = run_describe(cli, "wide.npz")["features"]
    assert [feature["std"] for feature in features] == pytest.approx(rows.std(axis=0, ddof=1))


def test_invalid_target_exits_with_status_2(cli):
    assert "Did you mean 'milk'" in cli("describe", "zoo", "--target", "mlk", status=2).stderr
