"""User-defined metrics, rules, steps, scores and optimisers, from the config to the result tables."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nnfuse
from nnfuse.exceptions import InputError
from nnfuse.experiment.plan import make_plan
from nnfuse.experiment.results.schema import load_results
from nnfuse.utils.parallel import get_available_cores

COMPONENT_CONFIGS = {
    "metric": "metric: mine.power",
    "rule": "rule: mine.vote",
    "step": "prepare: mine.FirstColumns",
    "score": "scores: [accuracy, mine.errors]",
    "optimiser": "classifier: {name: knn-pso, optimiser: mine.random_search, evaluations: 8, swarms: 1}",
}


@pytest.fixture
def plan_config(write_file, user_module):
    return lambda text, *overrides: make_plan(write_file("c.yaml", f"dataset: iris\n{text}"), overrides)


def get_displayed_values(study_plan, parameter):
    return [
        variant.metric if parameter == "metric" else json.loads(variant.params)[parameter]
        for variant in study_plan.variants
    ]


def test_component_arguments_are_parsed_and_swept(plan_config):
    actual_plan = plan_config("metric: [l1, mine.power, {name: mine.power, p: 1..2}]")
    assert get_displayed_values(actual_plan, "metric") == [
        "manhattan",
        "mine.power",
        "mine.power(p=1)",
        "mine.power(p=2)",
    ]
    assert get_displayed_values(plan_config("rule: mine.vote", "rule.width=[0.5, x]"), "rule") == [
        "mine.vote(width=0.5)",
        "mine.vote(width=x)",
    ]


def test_nested_list_is_pipeline_with_swept_arguments(plan_config):
    actual_plan = plan_config("prepare: [none, enn, [{name: mine.FirstColumns, columns: [[0], [0, 1]]}, cnn]]")
    pipelines = [variant.method.parameters["prepare"] for variant in actual_plan.variants]
    assert [[step.get("columns", step["name"]) for step in pipeline] for pipeline in pipelines] == [
        [],
        ["enn"],
        [[0], "cnn"],
        [[0, 1], "cnn"],
    ]
    assert len(set(get_displayed_values(actual_plan, "prepare"))) == 4


@pytest.mark.parametrize("raw_value", ["rule", "width", "rule.width"])
def test_tune_accepts_component_or_argument_name(plan_config, raw_value):
    actual_plan = plan_config(f"rule: {{name: mine.vote, width: [1, 2]}}\ntune: [{raw_value}]")
    assert (get_displayed_values(actual_plan, "rule"), actual_plan.variants[0].method.tuned) == (["tuned"], ("rule",))


def test_params_omits_hidden_parameters_unless_set(plan_config):
    assert set(json.loads(plan_config("").variants[0].params)) == {"scale", "ties", "weights"}
    assert get_displayed_values(plan_config("k: 1..3\ntune: k\ninner: 4"), "inner") == [4]


def test_serialized_config_reproduces_components(plan_config):
    first = plan_config(
        "metric: {name: mine.power, p: 2}\nrule: mine.vote\nscores: [{name: mine.errors, price: 3}, kappa]\n"
        "prepare: [none, [{name: mine.FirstColumns, columns: [[0, 1]]}, enn]]\ncosts: {setosa: 2}\ntrain_size: 0.5"
    )
    recorded = json.dumps(first.config.to_json())
    second = make_plan(json.loads(recorded))
    assert (second.variants, second.config.scores) == (first.variants, first.config.scores)
    assert "nnfuse_own" not in recorded


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("metric: mine.powr", "Did you mean 'power'"),
        ("metric: {name: mine.power, q: 1}", "no parameter 'q'"),
        ("scores: absent.profit", "put absent.py beside the config"),
        ("prepare: [[enn, [cnn]]]", "flat list of steps"),
        ("rule: {width: 1}", "needs a name"),
        ("metric: mine.power, l1", r"write \[mine.power, l1\]"),
    ],
)
def test_invalid_component_error_names_its_line(plan_config, text, expected_message):
    with pytest.raises(InputError, match=f"line 2.*{expected_message}"):
        plan_config(text)


def test_steps_report_retained_fractions_and_tuning_reports_selection(user_module, blobs):
    steps = ["none", "enn", {"name": "mine.FirstColumns", "columns": [[0, 2]]}]
    entries = ["knn", {"name": "knn", "label": "best", "tune": "prepare", "inner": 3}]
    results = nnfuse.run({"dataset": "blobs.csv", "prepare": steps, "classifier": entries, "cv": 3})
    retained_fractions = results.accuracy[["kept_rows", "kept_features"]].to_numpy()
    assert (retained_fractions[0].tolist(), retained_fractions[1, 1], retained_fractions[2].tolist()) == (
        [1, 1],
        1,
        [1, pytest.approx(2 / 3)],
    )
    assert 0.3 < retained_fractions[1, 0] == pytest.approx(results.folds["kept_rows"][3:6].mean())
    assert results.run["tuning"] == {"best": "prepare on 3 inner folds"}
    labels = {json.loads(params)["prepare"] for params in results.confusion["params"]}
    assert {json.loads(chosen)["prepare"] for chosen in results.folds["chosen"][9:]} <= labels
    assert len(labels) == 4


@pytest.mark.parametrize("cv", [3, "loo"])
def test_user_score_gets_columns_and_is_tuning_objective(user_module, blobs, cv):
    config = {"dataset": "blobs.csv", "k": [1, 9], "tune": "k", "cv": cv}
    nnfuse.run(config | {"scores": {"name": "mine.errors", "price": 2}}, "out", report=False)
    results, column = load_results("out"), "mine.errors(price=2)"
    folds = results.folds
    assert folds[column].tolist() == pytest.approx(2 * (1 - folds["accuracy"]) * folds["test_rows"])
    assert folds["chosen"].tolist() == nnfuse.run(config).folds["chosen"].tolist()
    assert results.run["score_details"][column]["higher_is_better"] is False


@pytest.mark.parametrize("cv", [3, "loo"])
def test_score_exception_fails_configuration_with_source_line(cli, write_file, cv):
    write_file(
        "mine.py", "def fragile_score(actual, predicted, probabilities):\n    return 1 / int((probabilities % 1).any())"
    )
    config = write_file("c.yaml", f"dataset: wine\nk: [1, 15]\nscores: [accuracy, mine.fragile_score]\ncv: {cv}")
    assert "division by zero (mine.py, line 2)" in cli("run", config, "--no-report", status=1).stderr
    assert pd.read_csv("results/c/accuracy.csv")["status"].tolist() == ["failed", "ok"]


@pytest.mark.parametrize("kind", COMPONENT_CONFIGS)
def test_component_results_are_cached_until_source_changes(cli, write_file, user_module, read_score_tables, kind):
    arguments = ("run", write_file("c.yaml", f"dataset: iris\ncv: 2\n{COMPONENT_CONFIGS[kind]}"), "--no-report")
    cli(*arguments)
    first = read_score_tables("results/c")
    assert "2 stored, 0 to run" in cli(*arguments).stderr
    assert read_score_tables("results/c") == first
    user_module.write_text(user_module.read_text() + "EDITED = True\n")
    assert "0 stored, 2 to run" in cli(*arguments, "--dry-run").stdout
    assert not any("nnfuse_own" in text for text in first.values())


def test_swarm_reports_fitness_spread_and_evaluation_budget(user_module):
    swarm = {
        "name": "knn-pso",
        "optimiser": ["pso", "mine.random_search"],
        "evaluations": 24,
        "feature_weights": "binary",
    }
    results = nnfuse.run({"dataset": "wine", "classifier": swarm | {"swarms": 1}, "cv": {"holdout": 0.3, "repeats": 4}})
    for configuration in results.fitness.itertuples():
        folds, curve = (
            table[table["params"] == configuration.params] for table in (results.folds, results.convergence)
        )
        expected = [*folds["fitness"].agg(["mean", "min", "max", "std"]), folds["features"].mean()]
        assert [
            configuration.best,
            configuration.best_min,
            configuration.best_max,
            configuration.best_std,
            configuration.features,
        ] == pytest.approx(expected)
        assert curve["evaluations"].is_monotonic_increasing
        assert curve["evaluations"].max() == configuration.evaluations == 24
    assert len(results.fitness) == 2


@pytest.mark.skipif(get_available_cores() < 2, reason="a second process needs a second core")
@pytest.mark.parametrize("parameter", ["classifier", "prepare"])
def test_slow_user_code_and_scores_run_in_worker_process(write_file, monkeypatch, parameter):
    source = """
        import os, pathlib, time

        class ProcessBarrier:
            def fit(self, X, y):
                pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
                for _ in range(6000):
                    if len(list(pathlib.Path(__file__).parent.glob("*.pid"))) == 2:
                        return self
                    time.sleep(0.01)

            def transform(self, X):
                return X

            def predict(self, X):
                return [1] * len(X)
    """
    write_file("slow.py", source)
    write_file("pid_score.py", "import os\n\ndef process(actual, predicted, probabilities):\n    return os.getpid()")
    monkeypatch.setattr("nnfuse.experiment.executors.local._WORKER_START_DELAY_SECONDS", 0)
    results = nnfuse.run(
        {"dataset": "iris", parameter: "slow.ProcessBarrier", "scores": "pid_score.process", "cv": 2}, jobs=2
    )
    assert set(results.folds["pid_score.process"]) == {int(path.stem) for path in Path().glob("*.pid")}
    assert np.ptp(results.folds["pid_score.process"]) > 0
