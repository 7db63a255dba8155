"""Models round-trip between Python and the command line."""

import io
import json
import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import check_estimator

import nnfuse
from nnfuse.classifiers import CLASSIFIERS
from nnfuse.cli import main
from nnfuse.methods import LEARNERS
from nnfuse.persistence.model_file import SavedModel
from nnfuse.regressors import REGRESSORS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROOT = Path(__file__).parents[2]
METHODS = [("classifier", name) for name in CLASSIFIERS] + [("regressor", name) for name in REGRESSORS]


@pytest.fixture
def frames(cli, mixed):
    """Write and return training rows and queries with categories, dates, missing values and both kinds of target."""
    generator = np.random.default_rng(1)
    frame = mixed.assign(opened=(np.datetime64("2021-01-01") + generator.integers(0, 400, 70)).astype(str))
    frame["amount"] = (frame["size"].fillna(0) * 3 + generator.normal(size=70)).round(3)
    frame.loc[[9, 55], "opened"] = None
    training, queries = frame[:50], frame[50:].iloc[:, ::-1].assign(unused="x")
    training.to_csv("train.csv", index=False)
    queries.to_csv("new.csv", index=False)
    return training, queries


@pytest.fixture
def knn_model(frames):
    model = nnfuse.fit(frames[0], "class", drop="amount", keep="opened", k=3, missing=[-999], folds=3)
    nnfuse.save_model(model, "model.nnfuse")
    return model


def read_predictions(text):
    return pd.read_csv(io.StringIO(text), converters=dict.fromkeys(["lower", "upper"], float))


def run_with_stdin(content, *arguments):
    return CliRunner().invoke(main, arguments, input=content, catch_exceptions=False)


@pytest.mark.parametrize(("key", "name"), METHODS)
def test_every_method_round_trips(cli, frames, key, name):
    training, queries = frames
    target, unused = ("class", "amount") if key == "classifier" else ("amount", "class")
    options = {key: name, "target": target, "drop": unused, "keep": "opened"}
    cli(
        "fit", "train.csv", "-o", "cli.nnfuse", "--no-cv", *(f"--{option}={value}" for option, value in options.items())
    )
    fitted = nnfuse.fit(training, cv=False, **options)
    nnfuse.save_model(fitted, "python.nnfuse")
    output = cli("predict", "cli.nnfuse", "new.csv").stdout
    assert cli("predict", "python.nnfuse", "new.csv").stdout == output

    expected, loaded = read_predictions(output), nnfuse.load_model("cli.nnfuse")
    expected_predictions = pd.read_csv(io.StringIO(output), dtype=str)["prediction"].tolist()
    if key == "regressor":
        expected_predictions = [str(float(text)) for text in expected_predictions]
    assert "opened" in loaded.feature_names_in_
    for model in (fitted, loaded, pickle.loads(pickle.dumps(loaded))):
        assert list(map(str, model.predict(queries))) == expected_predictions
        if key == "classifier":
            np.testing.assert_allclose(model.predict_proba(queries), expected.filter(like="probability_"), atol=1e-12)
    refitted = clone(loaded).fit(training[loaded.feature_names_in_], training[target])
    assert refitted.settings_ == loaded.settings_


@pytest.mark.parametrize("name", LEARNERS["clustering"].built_in)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_every_clusterer_round_trips(cli, frames, name, metric):
    training, queries = frames
    options = {"clusterer": name, "k": 3, "keep": "opened", "metric": metric}
    arguments = [f"--{option}={value}" for option, value in options.items()]
    clusters = read_predictions(cli("cluster", "train.csv", "-o-", "--model=cli.nnfuse", *arguments).stdout)
    assigned = read_predictions(cli("predict", "cli.nnfuse", "train.csv").stdout)
    pd.testing.assert_frame_equal(assigned, clusters)
    fitted, loaded = nnfuse.fit(training, **options), nnfuse.load_model("cli.nnfuse")
    assert fitted.inertia_ == pytest.approx(fitted.estimate_["scores"]["sse"])
    nnfuse.save_model(fitted, "python.nnfuse")
    for _ in range(2):  # the second call overwrites the assignments
        cli("predict", "python.nnfuse", "new.csv", "-o", "clusters.jsonl")
    output = Path("clusters.jsonl").read_text()
    for model in (fitted, loaded, pickle.loads(pickle.dumps(loaded))):
        assert model.labels_.tolist() == clusters["cluster"].tolist()
        assert model.predict(queries).tolist() == [json.loads(line)["cluster"] for line in output.splitlines()]
    assert "clustering model" in cli("evaluate", "cli.nnfuse", "new.csv", status=2).stderr
    cluster_sizes = np.bincount(clusters["cluster"]).tolist()
    assert json.loads(cli("describe", "cli.nnfuse", "--json").stdout)["cluster_sizes"] == cluster_sizes
    description = cli("describe", "cli.nnfuse").stdout
    assert "3 clusters\nA model file of format 3" in description
    assert re.search(rf"Model on all rows: {name}, .*\n\nClusters\n +0 +{cluster_sizes[0]}\n", description)

    refitted = pickle.loads(pickle.dumps(clone(loaded).fit(training[loaded.feature_names_in_])))
    assert refitted.settings_ == loaded.settings_
    nnfuse.save_model(refitted, "python.nnfuse")
    assert nnfuse.load_model("python.nnfuse").predict(training).tolist() == refitted.labels_.tolist()


def test_estimate_and_prediction_sets_equal_the_command_lines(cli, frames, knn_model):
    options = ("--target=class", "--drop=amount", "--keep=opened", "-k3", "--folds=3")
    report = json.loads(cli("fit", "train.csv", "-o", "cli.nnfuse", "--json", *options).stdout)
    loaded = pickle.loads(pickle.dumps(nnfuse.load_model("model.nnfuse")))
    assert (type(loaded), loaded.n_neighbors) == (nnfuse.KNNClassifier, 3)
    assert loaded.estimate_["scores"] == knn_model.estimate_["scores"] == report["scores"]
    expected = read_predictions(cli("predict", "cli.nnfuse", "new.csv", "--coverage", 0.6).stdout)["prediction_set"]
    assert ["|".join(loaded.classes_[row]) for row in loaded.predict_set(frames[1], 0.6)] == expected.tolist()


def test_intervals_equal_the_command_lines(cli, frames):
    cli("fit", "train.csv", "-o", "model", "--target=amount", "--regressor=fused")
    expected = read_predictions(cli("predict", "model", "new.csv", "--coverage", 0.8).stdout)[["lower", "upper"]]
    np.testing.assert_array_equal(nnfuse.load_model("model").predict_interval(frames[1], 0.8), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(str),
        lambda frame: frame.fillna({"size": -999}),
        lambda frame: frame.assign(opened=pd.to_datetime(frame["opened"]), colour=frame["colour"].astype("category")),
        lambda frame: frame.assign(colour=frame["colour"].str.upper()),
        lambda frame: frame.rename(columns=str.upper),
    ],
)
def test_single_rows_and_large_frames_are_parsed_alike(frames, knn_model, change):
    expected, queries = knn_model.kneighbors(frames[1])[0], change(frames[1])
    single_rows = [knn_model.kneighbors(queries.iloc[[index]])[0][0] for index in range(len(queries))]
    np.testing.assert_array_equal(single_rows, expected)
    np.testing.assert_array_equal(knn_model.kneighbors(pd.concat([queries] * 2))[0][: len(queries)], expected)


def test_invalid_queries_name_the_column(frames, knn_model):
    with pytest.raises(ValueError, match="lacks the column 'size'"):
        knn_model.predict(frames[1].drop(columns="size"))
    with pytest.raises(ValueError, match="row 1, column 'size'"):
        knn_model.predict(frames[1].assign(size="large"))


@pytest.mark.parametrize("labels", [[2, 10], [False, True], ["1", "2"], ["007", "8"], ["no", "yes"]])
def test_labels_keep_their_type(tmp_path, labels):
    X, y = np.array([[0.0, 1], [0.1, 1.2], [5, 3], [5.1, 3.3]]), [labels[0]] * 2 + [labels[1]] * 2
    for model in (nnfuse.KNNClassifier(1).fit(X, y), nnfuse.fit(pd.DataFrame(X).assign(y=y), k=1, cv=False)):
        nnfuse.save_model(model, tmp_path / "model")
        assert repr(nnfuse.load_model(tmp_path / "model").predict(X).tolist()) == repr(y)


def test_clone_keeps_costs_and_steps(frames):
    training = frames[0].assign(label=(frames[0]["class"] == "a").astype(int))[["size", "colour", "label"]]
    model = nnfuse.fit(training, costs={1: 4}, prepare="enn", k=range(1, 4), cv=False)
    assert model.costs == {1: 4}
    X = training[["size", "colour"]]
    np.testing.assert_array_equal(clone(model).fit(X, training["label"]).predict(X), model.predict(X))


def test_known_subjects_are_routed_as_on_the_command_line(cli):
    generator = np.random.default_rng(0)
    subjects = np.repeat(np.arange(30), 6)
    frame = pd.DataFrame(generator.normal(size=(30, 3))[subjects] + generator.normal(0, 0.4, (180, 3))).add_prefix("f")
    frame = frame.assign(patient_id=[f"p{subject}" for subject in subjects], label=np.array(["a", "b"])[subjects % 2])
    is_query = (frame.index % 6 == 0) | (subjects > 25)
    frame[~is_query].to_csv("train.csv", index=False)
    frame[is_query].to_csv("new.csv", index=False)
    cli("fit", "train.csv", "-o", "model", "--no-cv")
    expected = read_predictions(cli("predict", "model", "new.csv").stdout).filter(like="probability_")
    model = pickle.loads(pickle.dumps(nnfuse.load_model("model")))
    assert type(model._predictor).__name__ == "RoutedPredictor"
    np.testing.assert_allclose(model.predict_proba(frame[is_query]), expected, atol=1e-12)
    explanation = model.explain(frame[is_query], 1)
    for index in (0, is_query.sum() - 1):  # a known subject and a new one
        output = cli("explain", "model", "new.csv", "--row", index + 1, "--top", 1).stdout
        assert f"Line {explanation['row'][index] + 2}\n" in output
        assert f"comes {explanation['weight'][index]:.1%} from the rows below" in output


@pytest.mark.parametrize("name", ["MethodClassifier", "MethodRegressor", "MethodClusterer"])
def test_generic_estimators_pass_scikit_learn_checks(name):
    check_estimator(getattr(nnfuse, name)())


def test_float_labels_are_accepted_by_positive_and_costs():
    frame = pd.DataFrame({"x": [0.0, 0.1, 5.0, 5.1], "label": [0.0, 0.0, 1.0, 1.0]})
    model = nnfuse.fit(frame, k=1, positive=0.0, costs={1.0: 3}, cv=False)
    assert (model.positive, model.costs) == (0, {1: 3})


def test_load_model_does_not_import_the_stored_score(knn_model, monkeypatch):
    Path("stored_score.py").write_text("def score(y_true, y_pred):\n    return 0.0\n")
    monkeypatch.syspath_prepend(Path.cwd())
    with Path("other").open("wb") as stream:
        replace(SavedModel.load(Path("model.nnfuse")), score="stored_score.score").write(stream)
    assert nnfuse.load_model("other").scoring is None
    assert "stored_score" not in sys.modules


def test_save_model_rejects_code_and_other_files(frames, knn_model):
    original = Path("train.csv").read_bytes()
    with pytest.raises(ValueError, match="will not be overwritten"):
        nnfuse.save_model(knn_model, "train.csv")
    assert Path("train.csv").read_bytes() == original
    with pytest.raises(ValueError, match="holds no code, but the estimator uses PCA"):
        nnfuse.save_model(nnfuse.KNNClassifier(1, prepare=PCA(1)).fit(np.eye(3), [0, 1, 1]), "other")
    assert not Path("other").exists()


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_standard_input_equals_the_file(cli, frames, knn_model, command):
    output = run_with_stdin(Path("new.csv").read_bytes(), command, "model.nnfuse", "-").stdout
    assert output.replace("standard input", "new") == cli(command, "model.nnfuse", "new.csv").stdout
    empty_result = run_with_stdin(b"", command, "model.nnfuse", "-")
    assert empty_result.exit_code == 2
    assert "standard input" in empty_result.stderr


def test_json_lines_have_the_csv_values(cli, frames, knn_model):
    arguments = ("predict", "model.nnfuse", "new.csv", "--neighbors", "--coverage", 0.6)
    expected = read_predictions(cli(*arguments).stdout)
    expected["prediction_set"] = expected["prediction_set"].str.split("|")
    output = cli(*arguments, "--format", "jsonl").stdout
    pd.testing.assert_frame_equal(pd.DataFrame(map(json.loads, output.splitlines())), expected, check_dtype=False)
    for _ in range(2):  # the second call overwrites the predictions file
        cli(*arguments, "-o", "output.jsonl")
    assert Path("output.jsonl").read_text() == output


def test_documented_web_service(frames, knn_model):
    pytest.importorskip("flask")
    recipe = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text("utf-8"), re.S)[-1]
    assert len([line for line in recipe.splitlines() if line]) <= 10
    namespace = {"__name__": "app"}
    exec(recipe, namespace)
    client = namespace["app"].test_client()
    response = client.post("/predict", json=json.loads(frames[1].to_json(orient="records")))
    assert response.json == knn_model.predict(frames[1]).tolist()
    response = client.post("/predict", json=[{"size": 1}])
    assert response.status_code == 400
    assert "'colour'" in response.json["error"]
