"""Standard streams, signals and fatal errors of the `nnfuse` process."""

import io
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nnfuse.utils.atomic_write import PARTIAL_FILE_PATTERN, write_files_atomically

COMMAND = [sys.executable, "-m", "nnfuse"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and file names")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is not UTF-8")
def test_fit_tolerates_narrow_encoding_and_undecodable_file_name(tmp_path):
    data, model = os.fsdecode(b"caf\xe9.csv"), os.fsdecode(b"mod\xe8le")
    (tmp_path / data).write_text("x,label\n" + "0.5,Łódź\n8.5,b\n" * 5, encoding="utf-8")
    process = subprocess.run(
        [*COMMAND, "fit", data, "-o", model, "--k", "1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        check=True,
    )
    assert "\\u0141ód\\u017a" in process.stdout.decode("cp1252")
    assert b"Wrote mod\\xe8le" in process.stderr
    assert (tmp_path / model).exists()


def test_fit_writes_model_despite_broken_pipe(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    arguments = [*COMMAND, "fit", "iris", "-o", "model", "--k", "1"]
    subprocess.run(arguments, cwd=tmp_path, stdout=write_end, stderr=write_end, check=True)
    os.close(write_end)
    assert (tmp_path / "model").stat().st_size


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_signal_leaves_no_partial_file(cli, name):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 99, (2000, 6))).add_prefix("x")
    frame.assign(label=["a", "b"] * 1000).to_csv("train.csv", index=False)
    Path("new.csv").write_text(frame[:0].to_csv(index=False) + frame.to_csv(index=False, header=False) * 100)
    cli("fit", "train.csv", "-o", "model", "--k", 200, "--no-cv")
    signal_number = getattr(signal, name)
    with subprocess.Popen(
        [*COMMAND, "predict", "model", "new.csv", "-o", "out/all.csv"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),  # the tests may run under nohup
    ) as process:
        while process.poll() is None and not any(Path("out").glob(PARTIAL_FILE_PATTERN)):
            time.sleep(0.02)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == (1 if name == "SIGINT" else -signal_number)
    assert not list(Path("out").iterdir())


def test_memory_error_prints_message_without_traceback(cli, monkeypatch):
    monkeypatch.setattr("nnfuse.persistence.model_file.SavedModel.fit", lambda *_, **__: np.empty(2**55))
    assert "Error: Out of memory." in cli("fit", "iris", "-o", "model", "--no-cv", status=1).stderr
    assert not list(Path().iterdir())


def test_multiple_files_are_replaced_atomically(tmp_path):
    contents = {tmp_path / "a": b"new", tmp_path / "b": b"new"}
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_files_atomically(contents):
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}
    with write_files_atomically(contents):
        assert (tmp_path / "a").read_bytes() == b"old"
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_log_message_does_not_propagate_to_root_logger(cli, mixed, monkeypatch):
    root_output = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(root_output)])
    assert cli("fit", "train.csv", "-o", "model", "--k", 1, "--no-cv").stderr.count("Dropped column 'id'") == 1
    assert not root_output.getvalue()
