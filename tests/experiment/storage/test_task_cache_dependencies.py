"""Stored results are recomputed after an edit to any file that user code imports or opens."""

import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import nnfuse

CLASSIFIER_TEMPLATE = """
import glob, importlib, pathlib, sys
import numpy as np
{header}

class Constant:
    def __init__(self, path=None):
        self.path = path

    def fit(self, X, y):
        {fit}

    def predict(self, X):
        return [self.label] * len(X)
"""
# Each scenario: the module header, the body of fit, the file to edit, and a template of its content.
SCENARIOS = {
    "submodule": ("from . import values", "self.label = values.LABEL", "lib/user_package/values.py", "LABEL = {}"),
    "sys.path": (
        "sys.path.insert(0, 'extra'); import user_helper",
        "self.label = user_helper.LABEL",
        "extra/user_helper.py",
        "LABEL = {}",
    ),
    "lazy import": ("", "import user_helper; self.label = user_helper.LABEL", "lib/user_helper.py", "LABEL = {}"),
    "dynamic import": (
        "",
        "self.label = importlib.import_module('user_' + 'helper').LABEL",
        "lib/user_helper.py",
        "LABEL = {}",
    ),
    "read at import": ("LABEL = int(np.loadtxt('label'))", "self.label = LABEL", "label", "{}"),
    "read at call": ("", "self.label = int(pathlib.Path('label').read_text())", "label", "{}"),
}


def write_classifier(path, header, fit):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(CLASSIFIER_TEMPLATE.format(header=header, fit=fit))


def run_study(classifier="user_package.model.Constant", **options):
    """Return the predicted classes and whether stored results were reused."""
    config = {"dataset": "iris", "classifier": classifier, "cv": 2}
    results = nnfuse.run(config, "out", report=False, **options)
    assert results.failed["error"].tolist() == []
    return set(results.confusion["predicted"]), bool(results.timing["reused"].any())


@pytest.fixture(autouse=True)
def user_package(write_file, tmp_path, monkeypatch):
    write_file("lib/user_package/__init__.py", "")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # bytecode validation misses two edits within a second
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    yield
    shutil.rmtree(tmp_path / "lib")  # the next run unloads modules whose files are gone
    shutil.rmtree(tmp_path / "extra", ignore_errors=True)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_edited_dependency_invalidates_results(write_file, scenario):
    header, fit, path, template = SCENARIOS[scenario]
    write_classifier("lib/user_package/model.py", header, fit)
    write_file(path, template.format(0))
    assert run_study() == ({"setosa"}, False)
    write_file(path, template.format(0))
    assert run_study() == ({"setosa"}, True)
    write_file(path, template.format(2))
    assert run_study() == ({"virginica"}, False)
    assert run_study() == ({"virginica"}, True)


def test_shared_module_invalidates_only_its_importers(write_file):
    for name in ("first", "second"):
        write_classifier(f"{name}.py", "import user_helper", "self.label = user_helper.LABEL")
    write_classifier("third.py", "", "self.label = 0")
    config = write_file(
        "c.yaml", "dataset: iris\ncv: 2\nclassifier: [first.Constant, second.Constant, third.Constant, knn]"
    )
    write_file("lib/user_helper.py", "LABEL = int(open('label').read())")
    for label in "02":
        write_file("label", label)
        results = nnfuse.run(config, "out", report=False)
    assert results.timing["reused"].tolist() == [False, False, True, True]


def test_outdated_bytecode_does_not_prevent_reuse(write_file):
    write_classifier("mine.py", "import user_helper", "self.label = user_helper.LABEL")
    os.utime(py_compile.compile(write_file("lib/user_helper.py", "LABEL = 0")), (0, 0))
    write_file("lib/user_helper.py", "LABEL = 1 + 1")
    results = [run_study("mine.Constant"), run_study("mine.Constant")]
    assert results == [({"virginica"}, False), ({"virginica"}, True)]


def test_new_file_in_listed_directory_invalidates_results(write_file):
    write_classifier("lib/user_package/model.py", "", "self.label = len(glob.glob('inputs/*'))")
    write_file("inputs/a", "")
    assert run_study() == ({"versicolor"}, False)
    write_file("inputs/b", "")
    assert run_study() == ({"virginica"}, False)


@pytest.mark.parametrize("argument", ["self.path", "'label.parquet'"])
def test_file_opened_by_native_code_is_detected_by_name(argument):
    pytest.importorskip("pyarrow")
    fit = f"self.label = pq.read_table({argument})['label'][0].as_py()"
    write_classifier("lib/user_package/model.py", "import pyarrow.parquet as pq", fit)
    classifier = {"name": "user_package.model.Constant", "path": "label.parquet" if argument == "self.path" else None}
    for label, expected in [(0, "setosa"), (2, "virginica")]:
        pd.DataFrame({"label": [label]}).to_parquet("label.parquet")
        assert [run_study(classifier), run_study(classifier)] == [({expected}, False), ({expected}, True)]


def test_log_file_is_not_a_dependency():
    write_classifier("lib/user_package/model.py", "", "self.label = 0; print(1, file=open('fits.log', 'a'))")
    assert [run_study(), run_study()] == [({"setosa"}, False), ({"setosa"}, True)]


def test_score_is_recomputed_when_its_input_file_changes(write_file):
    source = "PRICE = int(open('price').read())\ndef cost(actual, predicted, probabilities):\n    return PRICE"
    write_file("lib/user_package/scores.py", source)
    config = {"dataset": "iris", "cv": 2, "scores": ["accuracy", "user_package.scores.cost"]}
    for price in (3, 4):
        write_file("price", str(price))
        assert nnfuse.run(config, "out", report=False).accuracy["user_package.scores.cost"].tolist() == [price]


@pytest.mark.parametrize("directory", ["lib", "site-packages"])
def test_new_process_detects_edited_dependency(write_file, directory):
    write_classifier("mine.py", "import user_helper", "self.label = user_helper.LABEL")
    write_file("c.yaml", "dataset: iris\ncv: 2\nclassifier: mine.Constant")
    search_path = os.pathsep.join([str(Path(directory).absolute()), str(Path(nnfuse.__file__).parents[1])])
    command = [sys.executable, "-m", "nnfuse", "run", "c.yaml", "--no-report"]
    for label, expected in [(0, "0 stored"), (0, "2 stored"), (2, "0 stored")]:
        write_file(f"{directory}/user_helper.py", f"LABEL = {label}")
        process = subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, capture_output=True, text=True)
        assert expected in process.stderr
    assert set(pd.read_csv("results/c/confusion.csv")["predicted"]) == {"virginica"}


def test_copied_project_is_not_validated_by_original_files(write_file, tmp_path, monkeypatch):
    write_classifier("lib/user_package/model.py", *SCENARIOS["read at call"][:2])
    write_file("label", "0")
    run_study()
    shutil.copytree("out", "copy/out")
    write_file("copy/label", "2")
    monkeypatch.chdir(tmp_path / "copy")
    assert run_study() == ({"virginica"}, False)


def test_persistent_dask_worker_reports_and_reloads_dependencies(write_file):
    distributed = pytest.importorskip("distributed")
    header, fit, path, template = SCENARIOS["lazy import"]
    write_classifier("lib/user_package/model.py", header, fit)
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster:
        for label, expected in [(0, ({"setosa"}, False)), (0, ({"setosa"}, True)), (2, ({"virginica"}, False))]:
            write_file(path, template.format(label))
            assert run_study(scheduler=cluster.scheduler_address) == expected
