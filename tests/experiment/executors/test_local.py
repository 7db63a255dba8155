"""Test the assignment of tasks to threads and worker processes."""

import errno
import os
import subprocess
import sys
import time

import pandas as pd
import pytest

import nnfuse
from nnfuse.experiment.executors import local

CONFIG = {"dataset": "iris", "classifier": ["knn", {"name": "knn-pso", "swarms": 2}], "k": 3, "cv": {"folds": 4}}


def test_swarms_in_a_worker_process_give_the_results_of_a_thread(monkeypatch):
    expected = nnfuse.run(CONFIG, jobs=1)
    run_remotely, run_task, remote_names = local.TaskProcess.run, local.run_task, []

    def record_remote_task(process, task, task_data):
        remote_names.append(task.methods[0].learner.name)
        return run_remotely(process, task, task_data)

    def run_after_first_remote_task(task, task_data):
        deadline = time.monotonic() + 120
        while not remote_names and time.monotonic() < deadline:
            time.sleep(0.05)
        return run_task(task, task_data)

    monkeypatch.setattr(local.TaskProcess, "run", record_remote_task)
    monkeypatch.setattr(local, "run_task", run_after_first_remote_task)
    monkeypatch.setattr(local, "_SWARM_FITS_PER_PROCESS", 1)
    monkeypatch.setattr("nnfuse.experiment.study.get_available_cores", lambda: 2)
    actual = nnfuse.run(CONFIG, jobs=2)
    assert set(remote_names) == {"knn-pso"}
    pd.testing.assert_frame_equal(actual.accuracy, expected.accuracy)
    pd.testing.assert_frame_equal(actual.fitness, expected.fitness)


def test_thread_runs_the_swarms_if_no_process_starts(monkeypatch):
    monkeypatch.setattr(local.TaskProcess, "start_process", lambda _: False)
    monkeypatch.setattr(local, "_SWARM_FITS_PER_PROCESS", 1)
    monkeypatch.setattr("nnfuse.experiment.study.get_available_cores", lambda: 2)
    pd.testing.assert_frame_equal(nnfuse.run(CONFIG, jobs=2).accuracy, nnfuse.run(CONFIG, jobs=1).accuracy)


def test_thread_runs_the_swarms_if_the_system_has_no_semaphores(monkeypatch):
    def raise_not_implemented(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("joblib.externals.loky.ProcessPoolExecutor", raise_not_implemented)
    monkeypatch.setattr(local, "_SWARM_FITS_PER_PROCESS", 1)
    monkeypatch.setattr("nnfuse.experiment.study.get_available_cores", lambda: 2)
    pd.testing.assert_frame_equal(nnfuse.run(CONFIG, jobs=2).accuracy, nnfuse.run(CONFIG, jobs=1).accuracy)


@pytest.mark.skipif(os.name != "posix", reason="requires signal masks")
def test_first_worker_process_of_an_unguarded_script_starts_with_sigint_blocked(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from signal import SIG_BLOCK, SIGINT, pthread_sigmask\n"
        "from nnfuse.utils.worker_process import WorkerProcess\n"
        "with WorkerProcess([]) as process:\n"
        "    print(process.start_process(), SIGINT in process.call_function(pthread_sigmask, SIG_BLOCK, ()))\n"
        "print(SIGINT in pthread_sigmask(SIG_BLOCK, ()))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True, timeout=120) == "True True\nFalse\n"
