"""The speakers of the bundled vowel data set do not leak from training rows to test rows."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import nnfuse
from nnfuse.experiment.plan import make_plan

SPEAKERS = np.repeat(np.arange(15), 66)  # each speaker says 11 vowels 6 times, in consecutive rows
CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
VOWEL_CONFIGS = sorted(path for path in CONFIG_DIRECTORY.rglob("*.yaml") if "vowel" in path.read_text())


def assert_grouped_by_speaker(dataset):
    for test_folds in dataset.task_data.splits.test_fold:
        assert len(set(zip(SPEAKERS, test_folds, strict=True))) == 15


def test_run_and_fit_group_by_speaker_by_default(cli):
    config = {"dataset": "vowel", "k": 1}
    dataset = make_plan(config).datasets["vowel"]
    assert_grouped_by_speaker(dataset)
    assert dataset.table.values.shape == (990, 9)
    pipeline = make_pipeline(MinMaxScaler(), KNeighborsClassifier(1))
    splitter = PredefinedSplit(dataset.task_data.splits.test_fold[0])
    expected = cross_val_score(pipeline, dataset.table.values, dataset.table.labels, cv=splitter).mean()
    assert 0.45 < expected < 0.65
    assert nnfuse.run(config).accuracy["accuracy"][0] == pytest.approx(expected)
    result = cli("fit", "vowel", "-o", "model", "--k", 1, "--json")
    assert json.loads(result.stdout)["scores"]["accuracy"] == pytest.approx(expected)
    assert "--keep" not in result.stderr


@pytest.mark.parametrize(
    "config", [{"dataset": ["iris", "vowel"]}, {"dataset": "vowel", "cv": {"folds": 5, "group": "speaker_id"}}]
)
def test_recorded_config_groups_by_speaker(config):
    assert_grouped_by_speaker(make_plan(make_plan(config).config.to_json()).datasets["vowel"])


def test_explicit_protocol_is_followed_with_leakage_warning():
    warned, ungrouped = (make_plan({"dataset": "vowel", "cv": cv}) for cv in ({"folds": 10}, {"group": "none"}))
    assert warned.datasets["vowel"].task_data.splits.digest == ungrouped.datasets["vowel"].task_data.splits.digest
    (warning,) = warned.warnings
    assert "'speaker_id'" in warning
    assert "group: auto" in warning
    assert ungrouped.warnings == []


def test_init_writes_config_that_groups_by_speaker(cli):
    cli("init", "vowel", "-o", "study.yaml")
    assert_grouped_by_speaker(make_plan("study.yaml").datasets["vowel"])


@pytest.mark.parametrize("path", VOWEL_CONFIGS, ids=lambda path: path.name)
def test_shipped_config_groups_by_speaker(path):
    config = yaml.safe_load(path.read_text())
    entries = [entry for entry in config["dataset"] if "vowel" in str(entry)]
    assert_grouped_by_speaker(make_plan({"dataset": entries, "cv": config["cv"]}).datasets["vowel"])
