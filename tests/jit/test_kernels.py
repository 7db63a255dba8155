"""Test signal handling, the on-disk cache and the compilation target of kernels."""

import errno
import io
import logging
import os
import signal
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import numba
import numpy as np
import pytest

from nnfuse.jit import kernel
from nnfuse.jit.cache import _hash_module_source
from nnfuse.jit.progress import CompilationProgress
from nnfuse.search import DistanceSpec, Index, merge_duplicates
from nnfuse.search.distance import SQUARES
from nnfuse.search.neighbors import sort_by_key, truncate_to_nearest
from nnfuse.voting import select_k_nearest

ROWS = np.random.default_rng(0).random((300, 4))
DISTANCE_SPEC = DistanceSpec(SQUARES, 4, np.ones(4), np.ones(4), 2.0, 2.0)
UNIT_COUNTS = np.ones(300, np.int64)

INLINED_SOURCE = """
from typing import NamedTuple
from nnfuse.jit import inline_kernel
from nnfuse.generated_constants import GAIN

class Pair(NamedTuple):
    {fields}

@inline_kernel
def scale_value(x):
    return GAIN * x + {offset}
"""
KERNEL_SOURCE = """
from nnfuse.jit import kernel
from nnfuse.generated_inlined import scale_value

@kernel
def scale_first(pair):
    return scale_value(pair.first)
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_signal_at_random_time_raises_keyboard_interrupt():
    index = Index(DISTANCE_SPEC, ROWS, UNIT_COUNTS)

    def run_kernels():
        Index(DISTANCE_SPEC, ROWS, UNIT_COUNTS)
        merge_duplicates(ROWS, UNIT_COUNTS)
        return select_k_nearest(index.find_nearest(ROWS[:3], 5), 5).points

    expected, previous_handler = run_kernels(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(1).uniform(1e-5, 3e-4, 1500):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(100_000):
                    run_kernels()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert (run_kernels() == expected).all()


@pytest.fixture
def default_sigint_handler():
    """Install Python's SIGINT handler, which a background job does not inherit."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_interrupt_during_code_finalization_is_delivered(monkeypatch, default_sigint_handler):
    library = numba.core.codegen.JITCodeLibrary
    finalize = library._finalize_specific

    def interrupt_and_finalize(self):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        finalize(self)
        finalized.append(True)

    finalized, double_value = [], kernel(lambda x: 2 * x)
    monkeypatch.setattr(library, "_finalize_specific", interrupt_and_finalize)
    with pytest.raises(KeyboardInterrupt):
        double_value(1)
    assert finalized and double_value(2) == 4
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.fixture
def run_fresh_import(tmp_path, monkeypatch):
    """Return a function that reimports three generated modules and returns (kernel result, was a cache hit)."""

    def import_and_run(gain=2, offset=0, fields="first: int; second: int", comment=""):
        _hash_module_source.cache_clear()
        sources = {
            "constants": f"GAIN = {gain}  # {comment}",
            "inlined": INLINED_SOURCE.format(fields=fields, offset=offset),
            "kernels": KERNEL_SOURCE,
        }
        for name, source in sources.items():
            module, path = ModuleType(f"nnfuse.generated_{name}"), tmp_path / f"{name}.py"
            path.write_text(source)
            module.__file__ = str(path)
            monkeypatch.setitem(sys.modules, module.__name__, module)
            exec(compile(source, path, "exec"), vars(module))
        result = module.scale_first(sys.modules["nnfuse.generated_inlined"].Pair(10, 1))
        return result, bool(module.scale_first.stats.cache_hits)

    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return import_and_run


def test_cache_is_invalidated_only_by_dependency_changes(run_fresh_import, tmp_path):
    assert run_fresh_import() == (20, False)
    assert run_fresh_import(comment="an edit elsewhere") == (20, True)
    assert run_fresh_import(gain=3) == (30, False)
    assert run_fresh_import(gain=3, offset=1) == (31, False)
    assert run_fresh_import(gain=3, offset=1, fields="second: int; first: int") == (4, False)
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_truncated_cache_is_replaced(run_fresh_import, tmp_path):
    run_fresh_import()
    for path in tmp_path.rglob("*.nb[ic]"):
        path.write_bytes(path.read_bytes()[:20])
    assert [run_fresh_import(), run_fresh_import()] == [(20, False), (20, True)]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.9])
def test_corrupt_cache_file_triggers_recompilation(run_fresh_import, tmp_path, suffix, fraction):
    run_fresh_import()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    content = bytearray(path.read_bytes())
    start = int(fraction * len(content))
    content[start : start + 8] = bytes(byte ^ 0xFF for byte in content[start : start + 8])
    path.write_bytes(content)
    assert [run_fresh_import(), run_fresh_import()] == [(20, False), (20, True)]


def test_full_disk_disables_cache_with_one_warning(run_fresh_import, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._save_data", raise_disk_full)
    monkeypatch.setattr("logging.Logger.warning", lambda _, message: messages.append(message))
    messages = []
    assert [run_fresh_import(), run_fresh_import()] == [(20, False), (20, False)]
    assert len(messages) == 1 and "No space left" in messages[0]


def run_python(code, **environment):
    """Run `code` in a subprocess with additional environment variables."""
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_lane_count_follows_compilation_target():
    assert run_python("from nnfuse.jit.simd import LANES; print(LANES)", NUMBA_CPU_NAME="generic").stdout == "16\n"


def test_disabled_jit_error_names_environment_variable():
    code = "import numpy as np, nnfuse.search as s; s.merge_duplicates(np.eye(2), np.arange(2))"
    assert "InputError: NUMBA_DISABLE_JIT is set" in run_python(code, NUMBA_DISABLE_JIT="1").stderr


def test_status_line_names_each_function_on_a_terminal(monkeypatch, caplog):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    progress = CompilationProgress()
    with caplog.at_level(logging.INFO, "nnfuse"):
        for dispatcher in (truncate_to_nearest, sort_by_key):
            progress.on_start(SimpleNamespace(data={"dispatcher": dispatcher}))
        for _ in range(2):
            progress.on_end(None)
    lines = [line.strip() for line in terminal.getvalue().split("\r")]
    assert "Compiling function 1: truncate_to_nearest" in lines
    assert "Compiling function 2: sort_by_key" in lines
    assert lines[-2:] == ["", ""]
    assert len(caplog.records) == 1
