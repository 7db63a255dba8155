"""`fit --report` and `evaluate --report`."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FIT_ARGUMENTS = ("fit", "train.csv", "--target", "label", "-o", "model", "--k", 5, "--folds", 3, "--group", "none")
COMMON_HEADINGS = {"Summary", "Warnings", "Calibration", "Gains", "Feature importance", "Likeliest label errors"}


def make_frame(task, row_count=200, seed=0):
    """Generate rows whose label depends only on `signal`, except for one wrong label on line 9 of the file."""
    frame = pd.DataFrame(np.random.default_rng(seed).random((row_count, 2)).round(4), columns=["noise", "signal"])
    frame.loc[7, "signal"] = 0.01
    signal = frame["signal"].mask(frame.index == 7, 1)
    return frame.assign(label=np.where(signal > 0.6, "yes", "no") if task == "classification" else 100 * signal)


def read_table(title):
    """Return the cell texts of the body rows of the table in report.html whose title starts with `title`."""
    body = re.search(rf"<h3>{title}.*?<tbody>(.*?)</tbody>", Path("report.html").read_text("utf-8"), re.S)[1]
    return [
        [html.unescape(re.sub("<.*?>", "", cell)).strip() for cell in re.findall("<t[hd].*?</t[hd]>", row, re.S)]
        for row in body.split("</tr>")[:-1]
    ]


@pytest.mark.parametrize("command", ["fit", "evaluate"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_report_finds_the_informative_feature_and_the_wrong_label(cli, task, command):
    make_frame(task).to_csv("train.csv", index=False)
    make_frame(task, seed=1).to_csv("test.csv", index=False)
    cli(*FIT_ARGUMENTS)
    arguments = FIT_ARGUMENTS if command == "fit" else ("evaluate", "model", "test.csv")
    output = cli(*arguments, "--json", "--report", "report.html").stdout
    assert output == cli(*arguments, "--json").stdout
    page, is_regression = Path("report.html").read_text("utf-8"), task == "regression"
    assert COMMON_HEADINGS | {"Residuals" if is_regression else "Confusion matrix"} <= set(
        re.findall("<h2>(.*)</h2>", page)
    )
    assert not re.search(r'<script|src="(?!data:)|href="(?!#)|figures/', page)
    signal, noise = read_table("Permutation importance")
    assert (signal[0], noise[0]) == ("signal", "noise")
    assert float(signal[1]) > 10 * abs(float(noise[1]))
    assert read_table("Largest absolute" if is_regression else "Lowest probability")[0][0] == "9"
    assert read_table("Rows ranked")[-1][-2:] == ["100.0%", "1.00"]
    if not is_regression:
        low, high = json.loads(output)["estimates"][0]["interval"]
        assert read_table("Estimate")[0][2] == f"{low:.1%} to {high:.1%}"


def test_importance_uses_held_out_rows(cli):
    """On its training rows, 1-NN would lose about 1.0 in Brier score from permuting either feature."""
    frame = make_frame("classification", 600)
    frame.assign(label=np.random.default_rng(1).choice(["a", "b"], 600)).to_csv("train.csv", index=False)
    cli(*FIT_ARGUMENTS, "--k", 1, "--report", "report.html")
    assert max(float(row[1].replace("−", "-")) for row in read_table("Permutation importance")) < 0.2


def test_user_text_is_escaped(cli):
    name = r"<script>$\frac{$</script>"
    frame = make_frame("classification").rename(columns={"signal": name}).replace({"yes": name})
    frame.to_csv("train.csv", index=False)
    cli(*FIT_ARGUMENTS, "--report", "report.html")
    assert "<script" not in Path("report.html").read_text("utf-8")
    assert read_table("Permutation importance")[0][0] == name


def test_evaluate_reports_an_unknown_class_and_no_positive_row(cli):
    make_frame("classification").to_csv("train.csv", index=False)
    Path("test.csv").write_text("noise,signal,label\n0.5,0.2,other\n0.5,0.3,no\n")
    cli(*FIT_ARGUMENTS)
    cli("evaluate", "model", "test.csv", "--report", "report.html")
    page = Path("report.html").read_text("utf-8")
    assert "Gains are undefined" in page
    assert "No tested row contradicts" in page


def test_negative_targets_have_no_lift(cli):
    frame = make_frame("regression")
    frame.assign(label=frame["label"] - 50).to_csv("train.csv", index=False)
    cli(*FIT_ARGUMENTS, "--report", "report.html")
    assert len(read_table("Rows ranked")[0]) == 3


@pytest.mark.parametrize("path", ["train.csv", "model", "rows.csv", "foreign.html", "."])
def test_invalid_path_is_rejected_before_fitting(cli, path):
    make_frame("classification").to_csv("train.csv", index=False)
    Path("foreign.html").write_text("<!DOCTYPE html><p>notes</p>")
    expected_files = {file: file.read_bytes() for file in Path().iterdir()}
    assert not cli(*FIT_ARGUMENTS, "--predictions", "rows.csv", "--report", path, status=2).stdout
    assert {file: file.read_bytes() for file in Path().iterdir()} == expected_files


def test_evaluate_replaces_only_a_model_report(cli):
    make_frame("classification").to_csv("train.csv", index=False)
    assert "--no-cv" in cli(*FIT_ARGUMENTS, "--no-cv", "--report", "report.html", status=2).stderr
    cli(*FIT_ARGUMENTS, "--report", "report.html")
    assert "an input" in cli("evaluate", "model", "train.csv", "--report", "model", status=2).stderr
    cli("evaluate", "model", "train.csv", "--report", "report.html")
    assert "below before using these scores" in Path("report.html").read_text("utf-8")
    assert "duplicate" in Path("report.html").read_text("utf-8").partition("<h2>Warnings")[2].partition("</section>")[0]


def test_report_covers_a_model_with_known_subjects(cli):
    generator = np.random.default_rng(0)
    firms = pd.DataFrame(generator.normal(size=(60, 3)), columns=["size", "debt", "wage"])
    firms["firm_id"] = [f"firm{number}" for number in range(60)]
    firms["label"] = np.where(firms["size"] + generator.normal(size=60) > 0, "a", "b")
    frame = firms.loc[firms.index.repeat(6)].reset_index(drop=True)
    frame.iloc[:, :3] += 0.1 * generator.normal(size=(len(frame), 3))
    frame.round(4).to_csv("train.csv", index=False)
    cli("fit", "train.csv", "--target", "label", "-o", "model", "--k", 5, "--report", "report.html")
    assert len(read_table("Estimates")) == 2
    assert read_table("Permutation importance")[0][0] == "size"
    cli("evaluate", "model", "train.csv", "--report", "report.html")
    assert len(read_table("Estimated by fit")) == 2


def test_wide_table_is_permuted_in_blocks(cli):
    frame = pd.DataFrame(np.random.default_rng(0).random((40, 400)).round(3)).add_prefix("x")
    frame["x0"] *= 100
    frame.assign(label=frame["x0"] + 1).to_csv("train.csv", index=False)
    cli(*FIT_ARGUMENTS, "--scale", "none", "--report", "report.html")
    assert read_table("Permutation importance: the top 20 of 200")[0][0] == "x0 to x1"


def test_report_states_a_missing_estimate(cli):
    make_frame("classification", 30).to_csv("train.csv", index=False)
    cli(*FIT_ARGUMENTS, "--k", 29, "--report", "report.html")
    assert "No estimate: with a fold held out" in Path("report.html").read_text("utf-8")
