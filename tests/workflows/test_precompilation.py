"""Test which kernels `fit` and `predict` need, by tracing the kernel cache in new processes."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from nnfuse.jit import kernel
from nnfuse.methods import make_method
from nnfuse.utils.parallel import use_cores
from nnfuse.workflows import precompilation

TRACE_SCRIPT = """
import atexit, json, runpy, sys
from nnfuse.jit.cache import KernelCache

overloads, load_overload = [], KernelCache.load_overload

def record_overload(cache, signature, context):
    overloads.append(f"{cache._name}{signature}")
    return load_overload(cache, signature, context)

KernelCache.load_overload = record_overload
atexit.register(lambda: open("overloads.json", "w").write(json.dumps(overloads)))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def trace_overloads(tmp_path):
    """Return a function that runs a module, and returns the kernel overloads that it loads or compiles."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(80, 3)).round(3), columns=list("abc"))
    frame.assign(label=np.where(frame["a"] > 0, "yes", "no")).to_csv(tmp_path / "data.csv", index=False)

    def run_module(command_line):
        arguments = [sys.executable, "-c", TRACE_SCRIPT, *command_line.split()]
        process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return set(json.loads((tmp_path / "overloads.json").read_text()))

    return run_module


@pytest.mark.parametrize("options", ["--no-cv", "--k 3 --no-cv", "--classifier knn-pso --folds 2"])
def test_small_fit_covers_kernels_of_predict_without_tree(trace_overloads, options):
    fit_overloads = trace_overloads(f"nnfuse fit data.csv -o model -j 1 {options}")
    predict_overloads = trace_overloads("nnfuse predict model data.csv --neighbors")
    assert any(name.startswith("small_table.") for name in predict_overloads)
    assert predict_overloads <= fit_overloads
    assert not any(name.startswith(("build.", "query.")) for name in fit_overloads)


def test_subprocess_compiles_only_overloads_that_fit_uses(trace_overloads):
    overloads = trace_overloads("nnfuse.workflows.precompilation classification")
    assert any(name.startswith("training.run_training_steps") for name in overloads)
    assert overloads <= trace_overloads("nnfuse fit data.csv -o model --no-cv -j 1")


@pytest.mark.parametrize(("name", "core_count", "expected_count"), [("auto", 2, 1), ("auto", 1, 0), ("knn", 2, 0)])
def test_first_compilation_starts_one_subprocess(name, core_count, expected_count, monkeypatch):
    start_process, processes = subprocess.Popen, []

    def start_idle_process(*_, **__):
        processes.append(start_process([sys.executable, "-c", "import time; time.sleep(60)"]))
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", start_idle_process)
    monkeypatch.setattr("nnfuse.jit.cache.KernelCache.is_available", True)
    with use_cores(core_count), precompilation.FitPrecompiler(make_method(name, {})) as precompiler:
        assert not processes
        assert [kernel(lambda x: x + 1)(1), kernel(lambda x: x + 2)(1)] == [2, 3]
    assert precompiler.has_compiled
    assert len(processes) == expected_count
    assert all(process.poll() is not None for process in processes)
