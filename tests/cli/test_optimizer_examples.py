"""Run the optimizer examples in docs/swarms.md and configs/ through the command line."""

import re
from pathlib import Path

import pandas as pd
import pytest
import yaml

ROOT = Path(__file__).parents[2]


def read_docs_example(language):
    """Return the first code block of `language` in docs/swarms.md."""
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs/swarms.md").read_text(), re.DOTALL)[1]


def test_documented_grey_wolf_optimizer_runs_alongside_pso(cli):
    assert len(read_docs_example("python").splitlines()) <= 20
    Path("mine.py").write_text(read_docs_example("python"))
    config = yaml.safe_load(read_docs_example("yaml"))
    config["cv"]["repeats"], config["classifier"][0]["evaluations"] = 2, 150
    Path("bench.yaml").write_text(yaml.safe_dump(config))
    cli("run", "bench.yaml", "-o", "out", "--no-report", "--jobs", 1)
    fitness, curves = pd.read_csv("out/fitness.csv"), pd.read_csv("out/convergence.csv")
    assert fitness["params"].str.contains("mine.wolves").sum() == 1
    assert fitness["evaluations"].tolist() == [150] * 3
    assert curves.groupby("params")["evaluations"].agg(tuple).nunique() == 1
    first, last = (curves[curves["step"] == step]["fitness"].to_numpy() for step in (0, 9))
    assert first == pytest.approx(first[0])
    assert (last < first).all()
    assert fitness["features"].between(1, 59).all()


def test_reduced_feature_selection_config_runs(cli):
    config = yaml.safe_load((ROOT / "configs/feature-selection.yaml").read_text())
    assert (len(config["dataset"]), config["cv"]["repeats"]) == (10, 20)
    config["dataset"], config["cv"]["repeats"], config["classifier"][-1]["evaluations"] = "wine", 2, 40
    Path("cut.yaml").write_text(yaml.safe_dump(config))
    cli("run", "cut.yaml", "-o", "out", "--no-report", "--jobs", 1)
    assert pd.read_csv("out/fitness.csv")["evaluations"].tolist() == [40] * 5
