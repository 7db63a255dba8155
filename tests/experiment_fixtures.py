"""Fixtures for the experiment and config tests."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Return a function that writes dedented text to a file in a temporary working directory."""
    monkeypatch.chdir(tmp_path)

    def write_text(name, text):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write_text


@pytest.fixture
def blobs(write_file):
    """Write blobs.csv: three overlapping classes, with no tied distances."""
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 3, 90)
    values = (generator.normal(size=(90, 3)) + labels[:, None]) * [1, 10, 100]
    frame = pd.DataFrame(values, columns=["x", "y", "z"]).assign(kind=np.array(["a", "b", "c"])[labels])
    frame.to_csv("blobs.csv", index=False)
    return frame


@pytest.fixture
def read_score_tables():
    """Return a function that reads the result files that must not depend on how a study was executed."""
    return lambda directory: {
        name: Path(directory, f"{name}.csv").read_text() for name in ("accuracy", "fitness", "folds", "confusion")
    }


@pytest.fixture
def start_process(write_file):
    """Return a function that starts a Python module in a subprocess, which is killed at teardown."""
    processes = []

    def start_module(module, *arguments, **options):
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
        processes.append(subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], **options))
        return processes[-1]

    yield start_module
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def wait_until():
    """Return a function that polls a condition, with a timeout of 180 seconds."""

    def wait_for_condition(condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline, "timed out waiting for the condition"
            time.sleep(0.01)

    return wait_for_condition


@pytest.fixture
def patients(write_file):
    """Write patients.csv: five near-duplicate rows for each of 40 patients, whose labels are random."""
    generator = np.random.default_rng(0)
    patient_indices = generator.permutation(np.repeat(np.arange(40), 5))
    values = generator.normal(size=(40, 4))[patient_indices] + generator.normal(0, 0.03, (200, 4))
    frame = pd.DataFrame(values, columns=list("wxyz")).assign(patient_id=[f"p{n}" for n in patient_indices])
    frame = frame.assign(kind=generator.permutation(["ill", "well"] * 20)[patient_indices])
    frame.to_csv("patients.csv", index=False)
    return frame


@pytest.fixture
def user_module(write_file):
    """Write mine.py, with one component of each kind. The metric and the rule equal built-in ones."""
    source = """
        import numpy as np

        def power(a, b, p=1):
            return (np.abs(a - b) ** p).sum()

        def vote(distances, labels, multiplicities, n_classes, width=None):
            scores = np.zeros(n_classes)
            for i in range(len(labels)):
                scores[labels[i]] += multiplicities[i]
            return scores

        class FirstColumns:
            def __init__(self, columns=(0,)):
                self.columns = list(columns)

            def fit(self, X, y):
                return self

            def transform(self, X):
                return X[:, self.columns]

        def errors(actual, predicted, probabilities, price=1):
            return price * float((actual != predicted).sum())

        errors.higher_is_better = False

        def random_search(objective, low, high, generator):
            while True:
                objective(generator.uniform(low, high, (4, len(low))))
    """
    return write_file("mine.py", source)
