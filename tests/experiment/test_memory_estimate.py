"""The memory estimate covers the matrices whose size is rows × classes."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from nnfuse.experiment.memory_estimate import estimate_memory
from nnfuse.experiment.plan import make_plan
from nnfuse.experiment.task import run_task
from nnfuse.utils.parallel import use_cores


def write_dataset(row_count, class_count):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 4))).add_prefix("x")
    frame.assign(kind=[f"c{row % class_count}" for row in range(row_count)]).to_csv("many.csv", index=False)


def test_many_class_log_loss_tuning_is_rejected_above_limit(cli, write_file):
    write_dataset(40_000, 1000)
    config = write_file("c.yaml", "dataset: many.csv\nk: [1, 5, 15]\ntune: k\ncv: {group: none}")
    arguments = ("run", config, "--max-memory", 0.5, "--dry-run")
    cli(*arguments)
    assert "One fold of many takes" in cli(*arguments, "--set", "scores=log_loss", status=2).stderr


@pytest.mark.parametrize(
    "parameters",
    [
        {"k": [1, 5, 15], "tune": "k", "scores": "log_loss"},
        {"k": [1, 5, 15], "tune": "k", "scores": "roc_auc", "inner": 3},
        {"k": [1, 5], "tune": "k", "costs": {"c1": 3}},
        {"k": 5, "decision": "tuned"},
        {"k": 5, "scores": "brier"},
        {"classifier": "auto"},
    ],
    ids=str,
)
def test_estimate_bounds_measured_peak(write_file, parameters):
    write_dataset(4000, 400)
    plan = make_plan({"dataset": "many.csv", "cv": {"folds": 5, "group": "none"}, **parameters})
    task, task_data = next(iter(plan.iter_tasks())), plan.evaluated_datasets["many"].task_data
    with use_cores(1):
        run_task(task, task_data)  # loads the kernels, which the estimate counts separately
        tracemalloc.start()
        try:
            (result,) = run_task(task, task_data)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert result.scores
    (estimated_bytes,) = estimate_memory(plan).task_bytes.values()
    assert peak_bytes <= estimated_bytes <= 4 * peak_bytes


def test_max_memory_sets_limit_and_dry_run_shows_estimate(cli, write_file):
    config = write_file("c.yaml", "dataset: iris\nk: 1..3")
    assert "the limit is 10 MB" in cli("run", config, "--max-memory", 0.01, status=2).stderr
    plan = cli("run", config, "--dry-run").stdout
    assert all(fragment in plan for fragment in ("150 rows", "knn: 3 configurations", "0 stored, 10 to run", " MB"))
    cli("run", config, "--no-report")
    assert "10 stored, 0 to run" in cli("run", config, "--dry-run").stdout


def test_metric_with_oversized_tables_is_rejected_before_running(cli, write_file, tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(12_000, 30)).round(3)).add_prefix("x")
    frame.assign(kind=[f"c{row % 400}" for row in range(12_000)]).to_csv("many.csv", index=False)
    arguments = ("run", write_file("c.yaml", "dataset: many.csv\ncv: {group: none}"), "--max-memory", 0.5)
    cli(*arguments, "--dry-run")
    assert "One fold of many takes" in cli(*arguments, "--set", "metric=ivdm", status=2).stderr
    assert not (tmp_path / "results").exists()
