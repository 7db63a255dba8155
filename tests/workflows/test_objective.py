"""The same score and decision parameters give the same model in `fit`, a config and an estimator."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification

import nnfuse
from nnfuse import KNNClassifier
from nnfuse.experiment.plan import make_plan
from nnfuse.persistence.model_file import SavedModel


@pytest.fixture
def fit(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_fit(frame, *options):
        frame.to_csv("rows.csv", index=False)
        return cli("fit", "rows.csv", "-o", "model", *options)

    return run_fit


@pytest.fixture
def frame():
    X, y = make_classification(400, 4, n_redundant=0, weights=[0.85], class_sep=0.6, random_state=0)
    return pd.DataFrame(X.round(4), columns=list("abcd")).assign(label=np.where(y, "ill", "well"))


@pytest.mark.parametrize(
    ("score", "decision", "expected_score"),
    [("f1", None, "f1"), (None, "tuned", "balanced_accuracy"), ("f1", "tuned", "f1"), (None, None, "accuracy")],
)
def test_fit_config_and_estimator_resolve_the_same_objective(fit, frame, tmp_path, score, decision, expected_score):
    options = [*(["--score", score] if score else []), *(["--set", f"decision={decision}"] if decision else [])]
    fit(frame, "--k", "3,15,41", "--no-cv", *options)
    saved = SavedModel.load(tmp_path / "model")
    model = saved.predictor.model
    assert saved.score == expected_score

    estimator = KNNClassifier([3, 15, 41], scoring=score, decision=decision or "likeliest")
    estimator.fit(frame.drop(columns="label"), frame["label"])
    assert estimator.settings_ == model.method.parameters
    np.testing.assert_equal(getattr(estimator, "decision_factors_", None), model.class_multipliers)

    config = {"dataset": "rows.csv", "k": [3, 15, 41], "tune": ["k"], "scores": score, "decision": decision}
    plan = make_plan({key: value for key, value in config.items() if value})
    for each_plan in (plan, make_plan(json.loads(json.dumps(plan.config.to_json())))):
        task = next(each_plan.iter_tasks())
        assert task.requested_outputs.scores[0] == expected_score
        assert task.methods[0].tunes_decision == model.method.tunes_decision == bool(decision)


def test_default_objective_is_resolved_for_each_method_of_a_study(frame, tmp_path):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    config = {"dataset": str(tmp_path / "rows.csv"), "k": 25, "decision": ["likeliest", "tuned"], "cv": 3}
    default, balanced, accuracy = (
        nnfuse.run(config | extra).accuracy["accuracy"].tolist()
        for extra in ({}, {"scores": ["balanced_accuracy"]}, {"scores": ["accuracy"]})
    )
    assert default == balanced != accuracy


def test_fit_warns_that_score_alone_does_not_tune_threshold(fit, frame):
    assert "--decision tuned" in fit(frame, "--k", 1, "--no-cv", "--score", "f1").stderr
    assert "--decision tuned" not in fit(frame, "--k", 1, "--no-cv", "--score", "f1", "--decision", "tuned").stderr
