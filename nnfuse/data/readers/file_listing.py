"""List the data files and shards in a directory or matching a glob pattern."""

import glob
import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path, PurePath

from nnfuse.data.readers.array_files import find_label_file
from nnfuse.data.readers.file_types import (
    DOCUMENTATION_FILE,
    HIDDEN_PREFIXES,
    has_data_extension,
    open_decompressed,
    select_table_member,
)
from nnfuse.data.readers.json_records import has_json_records
from nnfuse.data.readers.libsvm import is_libsvm
from nnfuse.data.source import DataSource
from nnfuse.exceptions import InputError

# As in part-00000-<uuid>.snappy.parquet, part-r-00000, part.0.parquet and train-00000-of-00006.parquet.
SHARD_FILE = re.compile(
    r"part[-._](?:[mr]-)?(?:\d{5,}(?:[-._].*)?|\d+(?:\..*)?)(?<!\.crc)|(?P<split>.+)-\d{5}-of-\d{5}(?:[-.].*)?",
    re.IGNORECASE,
)


_SAMPLE_SIZE = 2**18


def is_directory_or_pattern(location: str) -> bool:
    """Test whether a location can refer to several files.

    Parameters
    ----------
    location : str
        Path, glob pattern, bundled name or `openml:ID`.

    Returns
    -------
    bool
        True for a directory, and for a glob pattern that is not the name of an existing file.
    """
    if not location or not DataSource(location).is_user_file:
        return False
    path = expand_user_path(location)
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises for an overlong name
        return path.is_dir()
    return glob.has_magic(str(path.relative_to(_find_pattern_root(path))))


def list_shards(location: str) -> list[Path]:
    """List the files of a data set that is stored as shards, such as part-00000 and part-00001.

    Parameters
    ----------
    location : str
        A directory or a glob pattern.

    Returns
    -------
    list of Path
        Shards in numeric order; empty unless all data files at `location` are shards of one data set.
    """
    if not is_directory_or_pattern(location):
        return []
    entries = list_location(location)
    files = [entry for entry in entries if entry.is_file()]
    if expand_user_path(location).is_dir():
        files += [file for entry in entries for file in _list_partition_files(entry)]
    shards = [file for file in files if SHARD_FILE.fullmatch(file.name)]
    if len(set(map(get_shard_group, shards))) != 1 or select_data_files(sorted(set(files) - set(shards))):
        return []
    return sorted(shards, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _list_partition_files(path: Path) -> list[Path]:
    """List the files under `path`, recursively, if it is a Hive-style `key=value` directory."""
    if "=" not in path.name or not path.is_dir():
        return []
    return [
        file
        for entry in _list_directory(path)
        for file in ([entry] if entry.is_file() else _list_partition_files(entry))
    ]


def get_shard_group(shard: Path) -> tuple[Path, str]:
    """Identify the data set that a shard belongs to.

    Parameters
    ----------
    shard : Path
        Path of the shard.

    Returns
    -------
    tuple[Path, str]
        The directory above any `key=value` directories, and the split name ("" if there is none).
    """
    match = SHARD_FILE.fullmatch(shard.name)
    return next(dropwhile(lambda parent: "=" in parent.name, shard.parents)), (match and match["split"]) or ""


def list_location(location: str) -> list[Path]:
    """List the entries that a location refers to.

    Parameters
    ----------
    location : str
        Directory, glob pattern or file.

    Returns
    -------
    list[Path]
        The sorted visible entries or matches, or the file itself.

    Raises
    ------
    InputError
        If `location` is a plain path that does not exist.
    """
    path = expand_user_path(location)
    if is_directory_or_pattern(location):
        return _list_directory(path) if path.is_dir() else _match_pattern(path)
    if not path.is_file():
        raise InputError(f"There is no file {location}.")
    return [path]


def _sort_visible_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths`, omitting hidden files and lock files."""
    return sorted(path for path in paths if not path.name.startswith(HIDDEN_PREFIXES))


def _list_directory(directory: Path) -> list[Path]:
    """List the visible entries of `directory` in sorted order."""
    return _sort_visible_paths(directory.iterdir())


def expand_user_path(location: str) -> Path:
    """Convert `location` to a path, expanding a leading `~`."""
    return Path(os.path.expanduser(location))  # noqa: PTH111 - Path.expanduser raises for an unknown user


def _find_pattern_root(pattern: Path) -> Path:
    """Return the deepest existing parent of `pattern`. It is matched literally, even if its name has brackets."""
    return next(filter(os.path.isdir, pattern.parents), Path(pattern.anchor))


def _match_pattern(pattern: Path) -> list[Path]:
    """List the visible paths that match `pattern` in sorted order."""
    root = _find_pattern_root(pattern)
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return _sort_visible_paths(root / name for name in names)


def list_nested_files(directory: Path, depth: int = 2) -> list[Path]:
    """List the visible files in a directory and its subdirectories.

    Parameters
    ----------
    directory : Path
        Directory to search. An unreadable one counts as empty.
    depth : int
        Number of levels. The default is 2 because an extracted archive often repeats its directory name.

    Returns
    -------
    list[Path]
        Files, with those of `directory` itself first.
    """
    entries = _list_directory(directory) if os.access(directory, os.R_OK) else []
    nested_files = [
        file for entry in entries if depth > 1 and entry.is_dir() for file in list_nested_files(entry, depth - 1)
    ]
    return [entry for entry in entries if entry.is_file()] + nested_files


def select_data_files(files: list[Path]) -> list[Path]:
    """Select the files that contain data sets.

    Parameters
    ----------
    files : list[Path]
        Candidate files.

    Returns
    -------
    list[Path]
        Files with a data extension, shard name or recognized content, excluding documentation and label files.
    """
    label_files = {find_label_file(file) for file in files if file.suffix in (".npy", ".npz")}
    return [
        file
        for file in dict.fromkeys(files)
        if not DOCUMENTATION_FILE.fullmatch(file.name)
        and file not in label_files
        and (has_data_extension(file.name) or SHARD_FILE.fullmatch(file.name) or _has_data_content(file))
    ]


def _has_data_content(path: Path) -> bool:
    """Return whether a file without a data extension is LIBSVM, JSON records or a ZIP archive of one table."""
    with suppress(InputError, OSError, zipfile.BadZipFile):
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                member = PurePath(select_table_member(archive, path.name).filename)
            if (path.parent / member).exists() or path.with_name(member.name).exists():  # already extracted
                return False
            if has_data_extension(member.name):
                return True
        with open_decompressed(path, path.name) as file:
            lines = file.read(_SAMPLE_SIZE).decode("utf-8-sig", errors="replace").splitlines()
        if ".json" in map(str.lower, path.suffixes):
            return has_json_records(lines)
        # A copy such as data.txt.bak is not a second data set. The last line of the sample may be truncated.
        is_backup = path.name.lower().endswith((".bak", ".old", ".orig", ".tmp", "~"))
        return not is_backup and all(line.isascii() or "#" in line for line in lines) and is_libsvm(lines[:-1])
    return False
