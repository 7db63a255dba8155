"""The columns, streaming and output files of `nnfuse predict`."""

import csv
import io
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import MinMaxScaler

from nnfuse.classifiers import CLASSIFIERS
from nnfuse.workflows import predict
from nnfuse.workflows.predict import insert_probability_columns


@pytest.fixture
def fit(cli):
    return lambda data, *options: cli("fit", data, "-o", "model", "--no-cv", *options)


@pytest.fixture
def model(fit, mixed):
    fit("train.csv", "--k", 3)


def parse_output_rows(result):
    return list(csv.reader(io.StringIO(result.stdout, newline="")))


def test_predictions_and_neighbors_match_scikit_learn(fit, predicted):
    generator = np.random.default_rng(0)
    values, labels = generator.normal(size=(100, 3)), generator.choice(["a", "b", "c"], 80)
    frame = pd.DataFrame(values, columns=list("xyz"))
    frame[:80].assign(label=labels).to_csv("train.csv", index=False)
    frame[80:].to_csv("new.csv", index=False)
    fit("train.csv", "--k", 4, "--set", "weights=distance")
    actual = predicted("model", "new.csv", "--neighbors")
    scaled = MinMaxScaler().fit(values[:80]).transform(values)
    oracle = KNeighborsClassifier(4, weights="distance").fit(scaled[:80], labels)
    distances, rows = oracle.kneighbors(scaled[80:])
    assert actual["prediction"].tolist() == oracle.predict(scaled[80:]).tolist()
    np.testing.assert_allclose(actual.filter(like="probability_"), oracle.predict_proba(scaled[80:]), atol=1e-11)
    np.testing.assert_array_equal(actual.filter(regex="_row$"), rows + 2)
    np.testing.assert_array_equal(actual.filter(regex="_label$"), labels[rows])
    np.testing.assert_allclose(actual.filter(regex="_distance$"), distances, rtol=1e-5)
    weights = 1 / distances / (1 / distances).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(actual.filter(regex=r"\d_weight$"), weights, rtol=1e-5)


def test_neighbors_use_file_identifiers_and_report_unlisted_tie_weight(cli, fit):
    Path("train.csv").write_text("Pets\n\nid,x,label\nada,0,a\nbo,1.5,\ncy,2,b\ndee,2,b\nel,9,a\n")
    Path("new.csv").write_text("id,x\nq,2\n")
    fit("train.csv", "--k", 1, "--scale", "none")
    assert parse_output_rows(cli("predict", "model", "new.csv", "--neighbors"))[1][4:-2] == [
        "cy",
        "6",
        "b",
        "0",
        "0.5",
        "0.5",
    ]
    listed = parse_output_rows(cli("predict", "model", "new.csv", "--top", 3))[1][4:-1]
    assert listed == ["cy", "6", "b", "0", "0.5", "dee", "7", "b", "0", "0.5", "", "", "", "", "", "0", "0"]


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_neighbor_weights_sum_to_one_for_every_classifier(fit, predicted, mixed, classifier):
    fit("train.csv", "--classifier", classifier)
    plain, explained = predicted("model", "new.csv"), predicted("model", "new.csv", "--neighbors")
    pd.testing.assert_frame_equal(explained[plain.columns], plain)
    weights = explained.filter(regex="_weight$").replace("", 0).astype(float)
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)
    first = mixed.loc[explained["neighbor_1_row"] - 2]
    assert (
        first[["id", "class"]].to_numpy().tolist()
        == explained[["neighbor_1_name", "neighbor_1_label"]].to_numpy().tolist()
    )


def test_column_order_extra_columns_and_target_are_ignored(cli, model, mixed):
    expected = cli("predict", "model", "new.csv").stdout
    assert expected.startswith("id,prediction,probability_a,probability_b,probability_c,familiarity\nr50,")
    for frame in (mixed[50:], mixed[50:].iloc[:, ::-1], mixed[50:].assign(note="x").drop(columns="class")):
        frame.to_csv("other.csv", index=False)
        assert cli("predict", "model", "other.csv").stdout == expected


def test_missing_feature_is_named_in_error(cli, model, mixed):
    mixed.drop(columns="colour").to_csv("other.csv", index=False)
    result = cli("predict", "model", "other.csv", status=2)
    assert "'colour'" in result.stderr
    assert not result.stdout


def test_unseen_category_gives_warning(cli, model):
    assert "not seen in training: 1 in 'colour'" in cli("predict", "model", "new.csv").stderr


def test_entirely_missing_feature_gives_warning(cli, model, mixed):
    assert "No row has" not in cli("predict", "model", "new.csv").stderr
    mixed.assign(size=np.nan).to_csv("other.csv", index=False)
    assert "No row has a value for 'size'," in cli("predict", "model", "other.csv").stderr


def test_entirely_missing_row_is_predicted_with_warning(cli, model):
    Path("other.csv").write_text("id,size,colour,fixed,count\np,0.5,red,1,2\nq,,,,\nr,1.5,red,1,2\n")
    result = cli("predict", "model", "other.csv")
    assert [row[0] for row in parse_output_rows(result)] == ["id", "p", "q", "r"]
    assert "Every feature is missing in row 3" in result.stderr


def test_tie_winner_has_larger_probability(cli, fit):
    Path("train.csv").write_text("x,label\n5.5,a\n1.5,b\n")
    Path("new.csv").write_text("x\n0\n")
    fit("train.csv", "--k", 2)
    assert parse_output_rows(cli("predict", "model", "new.csv"))[1][:3] == ["b", "0.5", "0.500000000001"]


def test_user_text_is_preserved_and_formulas_are_escaped(cli, fit):
    names, labels = ["=A1", 'say "hi", twice', "two\nlines", "007"], ["=1+1", "-1", "a,b", "Zoë"]
    pd.DataFrame({"id": names, "x": [0.5, 2.25, 4.5, 9.5], "label": labels}).to_csv("train.csv", index=False)
    fit("train.csv", "--k", 1)
    header, *rows = parse_output_rows(cli("predict", "model", "train.csv", "--neighbors"))
    for row, name, label in zip(rows, names, labels, strict=True):
        fields = dict(zip(header, row, strict=True))
        assert fields["id"] == fields["neighbor_1_name"] == name.replace("=", "'=")
        assert fields["prediction"] == fields["neighbor_1_label"] == label.replace("=", "'=")
        assert fields[f"probability_{label}"] == "1"


def test_conflicting_identifier_column_gets_prefix(cli, fit):
    rows = [f"ann{n}x,bob{n}y,{n % 7 / 2},{'ab'[n % 2]}\n" for n in range(60)]
    Path("train.csv").write_text("Prediction,input_Prediction,x,label\n" + "".join(rows))
    fit("train.csv", "--k", 1)
    header, first, *_ = parse_output_rows(cli("predict", "model", "train.csv"))
    assert header[:3] == ["input_input_Prediction", "input_Prediction", "prediction"]
    assert first[:2] == ["ann0x", "bob0y"]


def test_output_is_independent_of_chunk_size(cli, model, monkeypatch):
    expected = cli("predict", "model", "new.csv", "--neighbors").stdout
    monkeypatch.setattr(predict, "MAX_FIELDS_PER_CHUNK", 70)
    cli("predict", "model", "new.csv", "--neighbors", "-o", "out.csv")
    assert Path("out.csv").read_text() == expected


def test_late_invalid_row_preserves_previous_output_file(cli, model):
    Path("long.csv").write_text(
        "id,size,colour,fixed,count\n" + f"{'x' * 200},1.5,red,1,2\n" * 90_000 + "y,1..5,red,1,2\n"
    )
    assert len(parse_output_rows(cli("predict", "model", "long.csv", status=2))) > 1000  # the rows original_bytes it
    cli("predict", "model", "new.csv", "-o", "out/all.csv")
    original_bytes = Path("out/all.csv").read_bytes()
    assert "1..5" in cli("predict", "model", "long.csv", "-o", "out/all.csv", status=2).stderr
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == {"all.csv": original_bytes}


def test_only_predictions_files_are_overwritten_without_force(cli, model):
    os.link("new.csv", "alias.csv")
    original_bytes = {path: path.read_bytes() for path in Path().iterdir()}
    for name in ("model", "new.csv", "alias.csv"):
        assert "is an input" in cli("predict", "model", "new.csv", "-o", name, "--force", status=2).stderr
    assert "--force" in cli("predict", "model", "new.csv", "-o", "train.csv", status=2).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_bytes
    cli("predict", "model", "new.csv", "-o", "train.csv", "--force", "--neighbors")
    cli("predict", "model", "new.csv", "-o", "train.csv")
    assert Path("train.csv").read_text() == cli("predict", "model", "new.csv").stdout


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_named_pipe_is_written_without_replacement(cli, model):
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    cli("predict", "model", "new.csv", "-o", "pipe")
    reader.join(30)
    assert Path("pipe").is_fifo()
    assert received == [cli("predict", "model", "new.csv").stdout]


def test_probability_formatting_matches_python():
    generator = np.random.default_rng(0)
    probabilities = np.vstack(
        [generator.integers(0, 10**12, (300, 3)) // 10 ** generator.integers(0, 12, (300, 3)) / 1e12, [0, 1, 0.1]]
    )
    written = insert_probability_columns('"a,\n""b""",c,d\n' * len(probabilities), 2, probabilities).decode()
    texts = (",".join(f"{probability:.12f}".rstrip("0").rstrip(".") for probability in row) for row in probabilities)
    assert written == "".join(f'"a,\n""b""",c,{text},d\n' for text in texts)
