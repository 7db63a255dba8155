"""Reading external score tables."""

import json

import pandas as pd
import pytest

from nnfuse.analysis.score_file import read_scores

TABLE = {"iris": {"kNN": 0.955, "C4.5": 0.94}, "heart c": {"kNN": 0.8, "C4.5": 0.775}, "zoo": {"kNN": 0.9, "C4.5": 0.9}}
CLEAN = "dataset,kNN,C4.5\niris,0.955,0.94\nheart c,0.8,0.775\nzoo,0.9,0.9\n"


def flatten_scores(table):
    return {(name, method): score for name, row in table.items() for method, score in row.items()}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace(",", ";").replace("0.", "0,").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        b"Table 3: accuracy\n\n" + CLEAN.replace(",", " , ").replace("\nzoo", "\n,,\nzoo").encode(),
        CLEAN.replace("dataset", "").encode() + b"Average,0.885,0.872\nMean rank,1.2,1.8\n",
        b",dataset,kNN,C4.5,Mean\n0,iris,0.955,0.94,0.9\n1,heart c,0.8,0.775,0.7\n2,zoo,0.9,0.9,0.9\n",
        b"dataset,kNN,C4.5\niris,95.5%,94%\nheart c,80%,77.5%\nzoo,90%,90%\n",
        "data,kNN,C4.5\niris,0.955 ± 0.02,0.94 (2)\nheart c,0.8*,0.775+/-0.1\nzoo,0.9,0.9\n".encode(),
    ],
)
def test_encodings_delimiters_and_annotations_give_same_scores(tmp_path, content):
    (tmp_path / "scores.csv").write_bytes(content)
    assert flatten_scores(read_scores(str(tmp_path / "scores.csv")).scores) == pytest.approx(flatten_scores(TABLE))


def test_excel_workbook_gives_same_scores(tmp_path):
    pd.DataFrame(TABLE).T.to_excel(tmp_path / "scores.xlsx")
    assert flatten_scores(read_scores(str(tmp_path / "scores.xlsx")).scores) == pytest.approx(flatten_scores(TABLE))


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("id,a,b\n41,0.9,0.8\n61,0.7,0.6\n", {"41": {"a": 0.9, "b": 0.8}}),
        ("a,b\n90,80\n70,60\n", {"line 2": {"a": 90, "b": 80}}),
        ("set;a;b\nx;76,125;80,250\ny;70,375;60,500\n", {"x": {"a": 76.125, "b": 80.25}}),
        ("set,1,3\nx,0.9,0.8\ny,0.7,0.6\n", {"x": {"1": 0.9, "3": 0.8}}),
    ],
)
def test_numeric_and_missing_names_are_read(tmp_path, content, first):
    (tmp_path / "scores.csv").write_text(content)
    assert dict(list(read_scores(str(tmp_path / "scores.csv")).scores.items())[:1]) == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("0.775", "0..7"), "line 3, column 'C4.5': '0..7' is not a score"),
        (CLEAN.replace("0.775", "inf"), "line 3"),
        (CLEAN + "iris,0.9,0.9\n", "line 5: 'iris' has more than one row"),
        (CLEAN.partition("\n")[2], "numbers in its header row"),
        ("dataset,method,score\niris,a,0.9\niris,b,0.8\n", "'a' is not a score"),
        ("dataset,a\niris,0.9\nzoo,0.8\n", "two or more methods"),
        ("dataset,a,b\niris,0.9,80\nzoo,0.8,95\n", "one scale"),
        ("", "scores.csv"),
    ],
)
def test_invalid_file_error_names_cause(cli, tmp_path, content, message):
    (tmp_path / "scores.csv").write_text(content)
    assert message in cli("compare", "--scores", "scores.csv", status=2).stderr
    assert not (tmp_path / "results").exists()


def test_method_with_missing_score_is_reported_and_not_ranked(cli, tmp_path):
    (tmp_path / "scores.csv").write_text("set,a,b,c\nx,0.9,0.8,?\ny,0.7,0.6,0.99\n")
    report = json.loads(cli("compare", "--scores", "scores.csv", "--json").stdout)
    assert report["mean_ranks"] == {"a": 1, "b": 2}
    assert "(no score on x): c." in report["conclusion"][-1]


def read_text_scores(tmp_path, content):
    (tmp_path / "scores.csv").write_text(content, encoding="utf-8")
    return read_scores(str(tmp_path / "scores.csv"))


@pytest.mark.parametrize(
    "content",
    [
        "dataset,Instances,Features,ours,svm\nx,150,4,0.9,0.8\ny,178,13,0.7,0.6\n",
        "dataset,#Inst.,No. of attributes,n_classes,IR,ours,svm\nx,150,4,3,1.5,0.9,0.8\ny,178,13,3,2.25,0.7,0.6\n",
        "dataset,n,d,ours,svm\nx,150,4,0.9,0.8\ny,178,13,0.7,0.6\n",
        "dataset,ours,ours_std,svm,svm_std\nx,0.9,0.01,0.8,0.02\ny,0.7,0.01,0.6,0.02\n",
        "dataset,ours,SD,svm,SD\nx,0.9,0.01,0.8,0.02\ny,0.7,0.01,0.6,0.02\n",
        "dataset,ours,ours (se),ours_time,svm,svm rank,p\nx,0.9,0.01,31,0.8,2,0.04\ny,0.7,0.01,12,0.6,2,0.3\n",
        "dataset,ours,svm\nx,0.9,0.8\ny,0.7,0.6\np-value,-,<0.001\nWin/Tie/Loss,-,0/0/2\nStd. dev.,0.1,0.1\n",
        "Algorithm,x,y\nours,0.9,0.7\nsvm,0.8,0.6\n",
        "Method \\ Data set,x,y,Avg. rank\nInstances,150,178,\nours,0.9,0.7,1\nsvm,0.8,0.6,2\n",
        "dataset,fold,ours,svm\nx,1,0.85,0.8\nx,2,0.95,0.8\ny,1,0.7,0.5\ny,2,0.7,0.7\n",
    ],
)
def test_table_layouts_give_the_same_two_methods(tmp_path, content):
    expected = {"x": {"ours": 0.9, "svm": 0.8}, "y": {"ours": 0.7, "svm": 0.6}}
    table = read_text_scores(tmp_path, content)
    assert flatten_scores(table.scores) == pytest.approx(flatten_scores(expected))
    assert not table.lower_is_better


@pytest.mark.parametrize(
    ("title", "label"), [("Fold", "{}"), ("seed", "{}"), ("Run #", "{}"), ("", "Fold {}"), (",fold", "{0},{0}")]
)
def test_fold_rows_count_as_one_dataset(cli, tmp_path, title, label):
    rows = [f"{label.format(fold)},{0.8 + fold / 100},0.7" for fold in range(1, 11)]
    (tmp_path / "scores.csv").write_text("\n".join([f"{title},ours,svm", *rows]))
    report = json.loads(cli("compare", "--scores", "scores.csv", "--json").stdout)
    assert report["pairs"] == []
    assert "ours has the best mean score, 0.855" in report["conclusion"][0]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("dataset,a error,b error", []),
        ("dataset,a_rmse,b_rmse", []),
        ("Error rate,a,b", []),
        ("dataset,a,b", ["--score", "test error"]),
        ("dataset,a error,b", ["--lower-is-better"]),
    ],
)
def test_lowest_error_ranks_first(cli, tmp_path, header, options):
    (tmp_path / "scores.csv").write_text(f"{header}\nx,0.1,0.2\ny,0.15,0.3\n")
    report = json.loads(cli("compare", "--scores", "scores.csv", "--json", *options).stdout)
    assert not report["higher_is_better"]
    assert [method[0] for method in report["mean_ranks"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dataset,a error,b accuracy\nx,0.1,0.8\ny,0.2,0.7\n", "'a error' names an error"),
        (",iris,wine\nkNN,0.9,0.8\nSVM,0.7,0.6\n", "whether 'kNN' is a method or a data set"),
        ("dataset,Tupel,a,b\nx,150,90.5,80.1\ny,178,70.5,60.2\n", "'Tupel' holds integers"),
        ("Durchlauf,a,b\n1,90,80\n2,70,60\n3,75,65\n", "'Durchlauf' holds integers"),
        ("k,a,b\n1,0.9,0.8\n5,0.7,0.6\n", "'k' is neither a method"),
        ("name,fold1,fold2\na,0.9,0.8\nb,0.7,0.6\n", "'fold1' is a fold"),
    ],
)
def test_ambiguous_table_is_rejected(cli, tmp_path, content, message):
    (tmp_path / "scores.csv").write_text(content)
    assert message in cli("compare", "--scores", "scores.csv", status=2).stderr
