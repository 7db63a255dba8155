"""Locking, atomic replacement and protection of the user's files in an output directory."""

import errno
import os
from pathlib import Path

import pytest

from nnfuse.experiment.storage.output_directory import OutputDirectory
from nnfuse.utils.atomic_write import discard_temporary_files

OLD_FILES = {"accuracy.csv": b"old", "figures/old.png": b"old", "folds.csv": b"old", "run.json": b"old"}
NEW_FILES = {"run.json": b"new", "accuracy.csv": b"new", "figures/new.png": b"new", "folds.csv": b"new"}


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and ".nnfuse" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_files(directory, files):
    with OutputDirectory(directory) as output_directory:
        output_directory.write_files(files, obsolete_patterns=["figures/*"])


def lock_file(monkeypatch, name):
    """Make renaming and deleting the file fail, as Windows does while another program has it open."""

    def add_lock_check(function):
        def call_unless_locked(*paths, **options):
            if any(Path(path).as_posix().endswith(f"/{name}") for path in paths):
                raise PermissionError(errno.EACCES, "Permission denied")
            return function(*paths, **options)

        return call_unless_locked

    for function_name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, function_name, add_lock_check(getattr(os, function_name)))


@pytest.mark.parametrize("name", OLD_FILES)
def test_locked_file_preserves_previous_files(tmp_path, monkeypatch, name):
    write_files(tmp_path, OLD_FILES)
    with monkeypatch.context() as patch:
        lock_file(patch, name)
        with pytest.raises(OSError, match=f"Cannot replace .*{Path(name).name}"):
            write_files(tmp_path, NEW_FILES)
    assert read_files(tmp_path) == OLD_FILES
    assert not list(tmp_path.rglob("*.part"))
    write_files(tmp_path, NEW_FILES)
    assert read_files(tmp_path) == NEW_FILES


@pytest.mark.parametrize("rename_count", range(1, len(NEW_FILES) + 1))
def test_termination_during_commit_never_exposes_mixed_files(tmp_path, monkeypatch, rename_count):
    write_files(tmp_path, OLD_FILES)
    replace, renames, snapshots = os.replace, [], {}

    def replace_then_terminate(*paths):
        replace(*paths)
        renames.append(paths)
        if len(renames) == rename_count:
            snapshots["SIGKILL"] = read_files(tmp_path)
            discard_temporary_files()
            snapshots["SIGTERM"] = read_files(tmp_path)
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace_then_terminate)
    with pytest.raises(KeyboardInterrupt):
        write_files(tmp_path, NEW_FILES)
    assert snapshots["SIGKILL"] == NEW_FILES or "run.json" not in snapshots["SIGKILL"]
    assert snapshots["SIGTERM"] == read_files(tmp_path) == OLD_FILES


def test_rerun_with_locked_table_preserves_previous_run(cli, write_file, monkeypatch):
    arguments = ("run", write_file("c.yaml", "dataset: iris\nk: 1\ncv: 2"), "-o", "out", "--no-report")
    cli(*arguments)
    expected = read_files("out")
    lock_file(monkeypatch, "accuracy.csv")
    assert "accuracy.csv" in cli(*arguments, "--set", "k=5", status=1).stderr
    assert read_files("out") == expected


@pytest.mark.parametrize("has_run_before", [False, True])
def test_user_file_is_never_overwritten(run_study, write_file, has_run_before):
    if has_run_before:
        run_study()
    write_file("out/tables.md", "my notes")
    assert "tables.md" in run_study("--fresh", status=2)
    assert Path("out/tables.md").read_text() == "my notes"
    assert len(list(Path("out").rglob("*.task"))) == 10 * has_run_before


def test_only_unmodified_obsolete_files_are_removed(tmp_path):
    with OutputDirectory(tmp_path) as output_directory:
        output_directory.write_files({"figures/old.png": b"1", "figures/edited.png": b"2", "other.csv": b"3"})
        (tmp_path / "figures/edited.png").write_bytes(b"mine")
        (tmp_path / "figures/added.png").write_bytes(b"mine")
        output_directory.write_files({"figures/new.png": b"4"}, obsolete_patterns=["figures/*"])
    assert sorted(path.stem for path in (tmp_path / "figures").iterdir()) == ["added", "edited", "new"]
    assert (tmp_path / "other.csv").exists()


def test_locked_directory_is_rejected(run_study):
    with OutputDirectory("out"):
        assert "in use" in run_study(status=2)
    run_study()


@pytest.mark.skipif(os.name != "posix", reason="flock")
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_directory_without_lock_support_runs_and_resumes(run_study, monkeypatch, error_number):
    def raise_os_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    run_study()
    monkeypatch.setattr("fcntl.flock", raise_os_error)
    stderr = run_study("--set", "cv.repeats=2", "--set", "cv.group=auto")
    assert "without locks" in stderr
    assert "10 stored, 10 to run" in stderr


def test_output_path_that_is_a_file_is_rejected(run_study, write_file):
    write_file("out", "mine")
    assert "Cannot write" in run_study(status=2)
