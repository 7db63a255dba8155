"""The configs that `nnfuse init` generates."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml


def test_config_for_bundled_dataset_runs(cli):
    stdout = cli("init", "iris").stdout
    assert Path("iris.yaml").read_text() == stdout
    cli("run", "iris.yaml", "--no-report")
    assert pd.read_csv("results/iris/accuracy.csv")["accuracy"].min() > 0.9


@pytest.mark.parametrize("rows", [3, 30])
@pytest.mark.parametrize("uncomment", [False, True])
def test_config_with_special_characters_runs_from_another_directory(cli, rows, uncomment):
    lines = [f"{'ab'[row % 2]}\t{row}\t{row % 2 * 5 + row % 3},5\t-1" for row in range(rows)]
    Path("my #1: data.txt").write_text("\n".join(["Title", 'no: "x"\tid\tsize\t010', *lines]))
    Path("configs").mkdir()
    cli("init", "my #1: data.txt", "--target", 1, "--drop", "010", "-o", "configs/study.yaml")
    path = Path("configs/study.yaml")
    if uncomment:
        path.write_text(re.sub(r"# (encoding|separator|skip|header|decimal):", r"\1:", path.read_text()))
    dataset = yaml.safe_load(path.read_text())["dataset"]
    assert dataset.items() >= {"path": "../my #1: data.txt", "target": 'no: "x"', "drop": ["010"]}.items()
    assert ("separator" in dataset) == uncomment
    cli("run", path, "--no-report")
    assert len(pd.read_csv("results/study/accuracy.csv")) > 1


def test_undecodable_file_name_is_supported(cli):
    name = os.fsdecode(b"caf\xe9 \xf0\x9f\x8d\xb5.csv")
    Path(name).write_text("x,class\n" + "".join(f"{row}.5,{'ab'[row // 6]}\n" for row in range(12)))
    cli("init", name, "-o", "study.yaml")
    cli("run", "study.yaml", "--no-report", "-j", 1)
    assert set(pd.read_csv("results/study/accuracy.csv")["dataset"]) == {"caf\ufffd 🍵"}


def test_detected_group_column_is_written_and_described(cli):
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(40), 5)
    values = rng.normal(size=(40, 4))[patients] + rng.normal(0, 0.05, (200, 4))
    frame = pd.DataFrame(values).add_prefix("x").assign(patient_id=patients, label=rng.integers(2, size=40)[patients])
    frame.sample(frac=1, random_state=0).to_csv("visits.csv", index=False)
    written, described = cli("init", "visits.csv"), cli("describe", "visits.csv")
    assert yaml.safe_load(written.stdout)["cv"]["group"] == "patient_id"
    assert "Leakage" in described.stdout
    assert "--keep" not in written.output + described.output
    cli("run", "visits.yaml", "--dry-run")


def test_existing_file_is_overwritten_only_with_force(cli):
    Path("zoo.yaml").write_text("mine")
    assert "--force" in cli("init", "zoo", status=2).stderr
    assert "dataset: zoo" in cli("init", "zoo", "-o", "-").stdout
    assert Path("zoo.yaml").read_text() == "mine"
    cli("init", "zoo", "--force")
    assert "dataset: zoo" in Path("zoo.yaml").read_text()
    Path("a.csv").write_text("1,2,a\n3,4,b\n")
    assert "is the data file" in cli("init", "a.csv", "-o", "a.csv", "--force", status=2).stderr
