"""Atomic file writes and multi-file transactions. Every file that nnfuse saves is written through this module."""

import os
import secrets
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nnfuse.exceptions import InputError

PARTIAL_FILE_PATTERN = ".*.part"
"""Glob pattern of the temporary files that are still being written."""

_temporary_paths: set[Path] = set()
_transactions: list["_Transaction"] = []


def would_overwrite(path: Path) -> bool:
    """Check that `path` is writable, and return whether writing to it would overwrite data.

    Parameters
    ----------
    path : Path
        Output path.

    Returns
    -------
    bool
        True if `path` is a non-empty regular file.

    Raises
    ------
    InputError
        If `path` is a directory, or it or its directory is not writable.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        _check_directory(path)
        return False
    except OSError as error:
        raise _make_write_error(path, error.strerror) from None
    if stat.S_ISDIR(status.st_mode):
        raise _make_write_error(path, "it is a directory")
    if not os.access(path, os.W_OK):
        raise _make_write_error(path, "it is read-only")
    if stat.S_ISREG(status.st_mode):
        _check_directory(path)
    return stat.S_ISREG(status.st_mode) and status.st_size > 0


def supports_atomic_replace(path: Path) -> bool:
    """Return whether `path` can be replaced atomically, which is false for a device or a pipe."""
    return path.is_file() or not path.exists()


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a stream whose content replaces `path` when the context exits without an exception.

    Parameters
    ----------
    path : Path
        Output path. Parent directories are created. A device or a pipe is written directly.

    Yields
    ------
    BinaryIO
        Writable binary stream.
    """
    if not supports_atomic_replace(path):
        with path.open("wb") as device:
            yield device
        return
    with _open_replacement(path) as stream:
        yield stream
        _flush_and_close(stream)


@contextmanager
def write_files_atomically(
    contents: Mapping[Path, bytes],
    staging_directory: Path | None = None,
    *,
    obsolete: Collection[Path] = (),
    marker: Path | None = None,
) -> Iterator[None]:
    """Replace a set of files when the block exits, or leave all of them unchanged on any error.

    Parameters
    ----------
    contents : mapping of Path to bytes
        The new files. They are staged on disk before the block is entered.
    staging_directory : Path, optional
        The directory for staged files and backups, on the same file system. By default, each target's directory.
    obsolete : collection of Path
        Files to delete in the same transaction.
    marker : Path, optional
        The file whose presence tells readers that the set is complete. It is absent while the others are replaced, so
        a process killed at that point leaves a set that readers reject.
    """
    transaction = _Transaction(staging_directory)
    _transactions.append(transaction)
    try:
        for path, content in contents.items():
            transaction.add_file(path, content)
        yield
        transaction.apply_changes([path.resolve() for path in obsolete], marker and marker.resolve())
    finally:
        transaction.close()
        _transactions.remove(transaction)


class _Transaction:
    """Staged replacements of several files, with the backups needed to roll them back."""

    def __init__(self, staging_directory: Path | None) -> None:
        self._staging_directory = staging_directory
        self._staged: dict[Path, Path] = {}
        self._backups: dict[Path, Path] = {}
        self._modified: list[Path] = []

    def add_file(self, path: Path, content: bytes) -> None:
        """Write the future `content` of `path` to a temporary file."""
        target = path.resolve()
        self._staged[target] = _make_temporary_path(target, self._staging_directory or target.parent)
        with _open_staged(path, self._staged[target]) as stream:
            stream.write(content)
            _flush_and_close(stream)

    def apply_changes(self, obsolete: list[Path], marker: Path | None) -> None:
        """Back up the existing targets, then replace the staged ones and delete `obsolete`."""
        targets = sorted([*obsolete, *self._staged], key=lambda target: target == marker)
        try:
            for target in filter(Path.exists, targets):
                self._backups[target] = _make_temporary_path(target, self._staging_directory or target.parent)
                shutil.copy2(target, self._backups[target])
            if marker in self._backups:
                self._modified.append(target := marker)
                target.unlink()
            for target in targets:
                self._modified.append(target)
                if target in self._staged:
                    self._staged[target].replace(target)
                else:
                    target.unlink()
        except OSError as error:
            raise OSError(error.errno, f"Cannot replace {target}: {error.strerror or error}") from error
        self._modified.clear()

    def close(self) -> None:
        """Roll back an incomplete commit, restoring the marker last, and delete the temporary files."""
        while self._modified:
            target = self._modified[-1]
            is_replaced = target in self._staged and not self._staged[target].exists()
            if target not in self._backups:
                if is_replaced:
                    target.unlink(missing_ok=True)
            elif (is_replaced or not target.exists()) and target not in self._modified[:-1]:
                self._backups[target].replace(target)
            self._modified.pop()
        for path in (*self._staged.values(), *self._backups.values()):
            with suppress(OSError):
                path.unlink()


def write_cache_file(path: Path, content: bytes) -> None:
    """Write a small internal file atomically but without fsync, so a power failure may corrupt it.

    Parameters
    ----------
    path : Path
        Output path in an existing directory.
    content : bytes
        File content.
    """
    with _use_temporary_path(path, path.parent) as temporary_path:
        temporary_path.write_bytes(content)


def discard_temporary_files() -> None:
    """Roll back open transactions and delete temporary files, before an exit that skips context managers."""
    for transaction in _transactions:
        with suppress(OSError):
            transaction.close()
    for path in list(_temporary_paths):
        with suppress(OSError):
            path.unlink()


@contextmanager
def _open_replacement(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block exits without an error."""
    target = path.resolve()  # replace the target of a symlink, not the symlink
    with _use_temporary_path(target, target.parent) as temporary_path, _open_staged(path, temporary_path) as stream:
        yield stream


@contextmanager
def _open_staged(path: Path, temporary_path: Path) -> Iterator[BinaryIO]:
    """Create the file `temporary_path` with the permissions of `path`, which it will replace."""
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        stream = temporary_path.open("xb")
    except (FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise _make_write_error(path, error.strerror) from None
    with stream:
        with suppress(FileNotFoundError):
            temporary_path.chmod(stat.S_IMODE(path.stat().st_mode))
        yield stream


def _make_temporary_path(target: Path, directory: Path) -> Path:
    """Return a unique path in `directory` that matches `PARTIAL_FILE_PATTERN`."""
    return directory / PARTIAL_FILE_PATTERN.replace("*", f"{target.name[:40]}.{secrets.token_hex(4)}")


@contextmanager
def _use_temporary_path(target: Path, directory: Path) -> Iterator[Path]:
    """Yield a temporary path in `directory`. Rename it to `target` on success, and delete it on an exception."""
    temporary_path = _make_temporary_path(target, directory)
    _temporary_paths.add(temporary_path)
    try:
        yield temporary_path
        temporary_path.replace(target)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise
    finally:
        _temporary_paths.discard(temporary_path)


def _flush_and_close(stream: BinaryIO) -> None:
    """Flush `stream` to disk and close it."""
    stream.flush()
    os.fsync(stream.fileno())
    stream.close()


def _check_directory(path: Path) -> None:
    """Raise InputError unless the nearest existing ancestor of `path` is writable."""
    existing_parent = next(directory for directory in path.resolve().parents if directory.exists())
    if not os.access(existing_parent, os.W_OK | os.X_OK):
        raise _make_write_error(path, f"the directory {existing_parent} is read-only")


def _make_write_error(path: Path, reason: str | None) -> InputError:
    """Return an InputError that states why `path` is not writable."""
    return InputError(f"Cannot write to {path}: {reason}. Choose another path.")
