"""Execution on a Dask cluster bound to the loopback interface."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

import nnfuse

pytest.importorskip("distributed")

STUDY_CONFIG = (
    "dataset: [blobs.csv, zoo]\nclassifier: [knn, knn-pso, crashing.Crashing]\nk: [1, 3]\niterations: 3\ncv: 4"
)
USER_COMPONENT_CONFIG = """
    dataset: blobs.csv
    scores: [accuracy, mine.errors]
    classifier:
      - {name: knn, metric: mine.power, rule: mine.vote, prepare: mine.FirstColumns}
      - {name: knn-pso, optimiser: mine.random_search, evaluations: 8, swarms: 1}
    cv: 2
"""
# The first worker to fit after the file `crash-trigger` appears is killed in the middle of its task.
CRASHING_CLASSIFIER_SOURCE = """
    import os, pathlib, signal

    class Crashing:
        def fit(self, X, y):
            self.label = y[0]
            try:
                pathlib.Path(__file__).with_name("crash-trigger").unlink()
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

        def predict(self, X):
            return [self.label] * len(X)
"""
SCHEDULER_SOURCE = """
    import asyncio, distributed

    async def serve():
        async with distributed.Scheduler(
            host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0", scheduler_file="scheduler.json"
        ) as scheduler:
            await scheduler.finished()

    asyncio.run(serve())
"""


def test_cluster_results_equal_local_results_after_worker_crash(
    cli, write_file, blobs, user_module, start_process, wait_until, read_score_tables, monkeypatch
):
    write_file("crashing.py", CRASHING_CLASSIFIER_SOURCE)
    arguments = ("run", write_file("c.yaml", STUDY_CONFIG), "--no-report")
    cli(*arguments, "-o", "local", "--jobs", 1)

    # The cluster runs in another directory, which has neither the data nor the classifier module.
    scheduler_file = write_file("elsewhere/serve.py", SCHEDULER_SOURCE).with_name("scheduler.json")
    process_options = {"cwd": "elsewhere", "stderr": subprocess.DEVNULL}
    start_process("serve", **process_options)
    wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("\n}"))
    address = json.loads(scheduler_file.read_text())["address"]
    options = (
        "--host",
        "127.0.0.1",
        "--nthreads",
        1,
        "--no-nanny",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    )
    workers = [start_process("dask", "worker", address, *options, **process_options) for _ in range(2)]

    cli(*arguments, "-o", "cluster", "--scheduler", address)
    assert read_score_tables("cluster") == read_score_tables("local")

    component_arguments = ("run", write_file("components.yaml", USER_COMPONENT_CONFIG), "--no-report")
    cli(*component_arguments, "-o", "components-local")
    cli(*component_arguments, "-o", "components-cluster", "--scheduler", address)
    assert read_score_tables("components-cluster") == read_score_tables("components-local")

    regression_config = {"dataset": "servo", "regressor": ["knn", "fused"], "k": [1, 3], "tune": "k", "cv": 2}
    local, remote = (nnfuse.run(regression_config, scheduler=scheduler) for scheduler in (None, address))
    assert remote.scores.equals(local.scores)
    assert remote.residuals.equals(local.residuals)

    Path("crash-trigger").touch()
    from distributed import Client

    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
    cli(*arguments, "-o", "crashed", "--scheduler", address)
    assert sorted(worker.poll() is None for worker in workers) == [False, True]
    assert read_score_tables("crashed") == read_score_tables("local")

    monkeypatch.setattr("nnfuse.experiment.executors.dask.get_environment_fingerprint", lambda: {"nnfuse": "9.9"})
    assert "not 9.9" in cli(*arguments, "-o", "other", "--scheduler", address, status=2).stderr


def test_only_configuration_that_crashes_worker_fails(write_file):
    from dask import config
    from distributed import LocalCluster

    source = """
        import os, signal

        class Constant:
            def fit(self, X, y): ...

            def predict(self, X):
                return [0] * len(X)

        class Crashing(Constant):
            def fit(self, X, y):
                if len(X) == 67 and y.max() == 6:  # zoo's first folds
                    os.kill(os.getpid(), signal.SIGKILL)
    """
    write_file("mine.py", source)
    study = {"dataset": ["iris", "zoo"], "classifier": ["mine.Crashing", "mine.Constant"], "cv": 3}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    # With no queue at the scheduler, the worker holds every task when it dies.
    dask_options = {"distributed.scheduler.allowed-failures": 0, "distributed.scheduler.worker-saturation": "inf"}
    with config.set(dask_options), LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster:
        results = nnfuse.run(study, scheduler=cluster.scheduler_address)
    assert results.failed[["dataset", "classifier"]].to_numpy().tolist() == [["zoo", "mine.Crashing"]]
    assert "died" in results.failed["error"].item()


@pytest.mark.parametrize("is_listening", [False, True])
def test_unreachable_scheduler_reports_its_address(cli, write_file, monkeypatch, is_listening):
    monkeypatch.setattr("nnfuse.experiment.executors.dask._CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # reserved, so that no other service has this port
        if is_listening:
            reserved_socket.listen()
        address = f"tcp://127.0.0.1:{reserved_socket.getsockname()[1]}"
        message = cli("run", write_file("c.yaml", "dataset: iris"), "--scheduler", address, status=2).stderr
    assert f"Cannot reach a Dask scheduler at {address}" in message
