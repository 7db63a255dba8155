"""Truncated or incomplete files in a results directory."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from nnfuse.exceptions import InputError
from nnfuse.experiment.results.schema import load_results

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES / "results-format-2", tmp_path / "study")


@pytest.mark.parametrize("file_name", ["accuracy.csv", "folds.csv", "timing.csv"])
@pytest.mark.parametrize("fixture_name", ["results-format-1", "results-format-2"])
def test_truncated_table_is_named(cli, tmp_path, fixture_name, file_name):
    path = shutil.copytree(FIXTURES / fixture_name, tmp_path / "study") / file_name
    content = path.read_bytes()
    last_line_start = content.rindex(b"\n", 0, -1) + 1
    for size in (0, content.index(b"\n") + 1, len(content) // 2, last_line_start, last_line_start + 20):
        path.write_bytes(content[:size])
        assert cli("compare", "study", status=2).stderr.split()[1].endswith(file_name)


def test_truncated_folds_of_single_configuration_are_detected(cli, write_run):
    path = write_run({("x", "knn"): [0.5, 0.6, 0.9]}) / "folds.csv"
    pd.read_csv(path)[:-1].to_csv(path, index=False)
    assert "folds.csv is truncated" in cli("compare", status=2).stderr


def test_tables_saved_by_spreadsheet_program_are_accepted(directory):
    expected = load_results(directory).accuracy["accuracy"].tolist()
    for path in (directory / "accuracy.csv", directory / "folds.csv"):
        text = pd.read_csv(path, dtype={"k": str}).to_csv(index=False, float_format="%.9g", lineterminator="\r\n")
        path.write_bytes(text.rstrip().encode("utf-8-sig"))
    assert load_results(directory).accuracy["accuracy"].tolist() == pytest.approx(expected)


def test_missing_key_in_run_record_is_named(cli, directory):
    path = directory / "run.json"
    run = json.loads(path.read_text())
    unused_keys = {"code", "jobs", "target"}
    sections = [run, run["classifiers"], run["score_details"], *run["score_details"].values(), run["datasets"]]
    for section in [*sections, *run["datasets"].values()]:
        for key in [key for key in section if key not in unused_keys]:
            value = section.pop(key)
            path.write_text(json.dumps(run))
            with pytest.raises(InputError, match=r"run\.json"):
                load_results(directory)
            section[key] = value
    del run["tuning"]
    path.write_text(json.dumps(run))
    assert "run.json: key 'tuning' is missing" in cli("compare", "study", status=2).stderr
