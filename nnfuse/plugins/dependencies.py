"""Track the files and installed packages that user code reads, so that stored results can be checked against them.

An audit hook attributes each opened file to the top-level user packages on the call stack. Import statements link the
packages, because importing a cached module raises no audit event. Records last as long as the modules do: code that
reads a file once may use its content in every later task.
"""

import ast
import hashlib
import os
import re
import stat
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib import invalidate_caches
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import cache_from_source, find_spec, source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from nnfuse.plugins.user_code import collect_user_code, find_imported_packages

LIBRARY_PATH = re.compile(rf"^({re.escape(sysconfig.get_path('stdlib'))}|<frozen)|\b(site|dist)-packages\b")
"""Matches a path in the standard library or in an installed package."""

_PACKAGE_PREFIX = "package:"
_VERSIONED_PACKAGES = frozenset({"nnfuse", "numpy", "numba", "scipy", "sklearn"})
"""Packages whose versions are already in the key of every stored result."""
_IGNORED_PACKAGES = _VERSIONED_PACKAGES | sys.stdlib_module_names | {"__main__", "__mp_main__"}
_IGNORED_PATHS = ("/proc/", "/sys/", "/dev/", f"{Path(__file__).parents[1]}{os.sep}")
_FILE_EVENTS = frozenset({"open", "sqlite3.connect", "ctypes.dlopen"})
_DIRECTORY_EVENTS = frozenset({"os.listdir", "os.scandir"})
_FILE_NAME = re.compile(r"[^\n\0]{1,250}\.\w{1,12}")
_MAX_HASHED_PACKAGE_FILE_BYTES = 1_000_000
_UNVERIFIABLE = "changed after it was read"

_lock = threading.RLock()
_active_scopes: list[None] = []
_read_paths: dict[str, set[str]] = defaultdict(set)
_written_paths: dict[str, set[str]] = defaultdict(set)
_signatures: dict[str, Hashable] = {}
"""The signature of each path when user code first read it."""


@contextmanager
def record_file_access() -> Iterator[None]:
    """Record the files that user code opens, on any thread, until the block exits."""
    with _lock:
        _install_audit_hook()
    _active_scopes.append(None)
    try:
        yield
    finally:
        _active_scopes.pop()


def track_package(package: str) -> None:
    """Record the current versions of the files that the newly imported top-level `package` depends on."""
    with _lock:
        _find_dependencies([package])


def collect_dependencies(import_paths: Iterable[str], arguments: object = None) -> dict[str, str]:
    """Return digests of everything that the given user code has read in this process.

    Parameters
    ----------
    import_paths : iterable of str
        The user's functions and classes.
    arguments : object
        Their JSON-like keyword arguments. A string that names an existing file is a dependency.

    Returns
    -------
    dict of str to str
        A digest for each absolute path or ``package:NAME``. A file modified after it was read gets a value that
        `compute_digest` never returns.
    """
    with _lock:
        _, dependencies = _find_dependencies(name.partition(".")[0] for name in import_paths)
        argument_paths = _find_named_files(_iterate_strings(arguments), [Path.cwd()])
        for path in argument_paths:
            _signatures.setdefault(path, _get_signature(path))
        return {
            name: _UNVERIFIABLE if _has_changed(name) else compute_digest(name)
            for name in sorted(dependencies | argument_paths)
        }


def compute_digest(dependency: str) -> str:
    """Return the current digest of `dependency`, a key of the mapping that `collect_dependencies` returns."""
    if dependency.startswith(_PACKAGE_PREFIX):
        return _hash_package(dependency.removeprefix(_PACKAGE_PREFIX))
    return _hash_path(dependency, _get_signature(dependency))


def unload_outdated_modules() -> bool:
    """Remove each user package that read a since-modified file from `sys.modules`, and return whether any was."""
    with _lock:
        changed_paths = {path for path in list(_signatures) if _has_changed(path)}
        if not changed_paths:
            return False
        packages, _ = _find_dependencies(list(_read_paths))
        outdated = {package for package in packages if _find_dependencies([package])[1] & changed_paths}
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in outdated]:
            del sys.modules[name]
        for package in outdated:
            _read_paths.pop(package, None)
            _written_paths.pop(package, None)
        for path in changed_paths:
            if not path.endswith(tuple(EXTENSION_SUFFIXES)):  # CPython cannot reload an extension module
                del _signatures[path]
        invalidate_caches()
        return bool(outdated)


@cache
def _install_audit_hook() -> None:
    """Install the hook once; CPython cannot remove one."""
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Attribute an opened file or a listed directory to the user packages on the call stack."""
    if not _active_scopes or not (event in _FILE_EVENTS or event in _DIRECTORY_EVENTS):
        return
    with suppress(TypeError, ValueError, OSError):  # such as a file descriptor; an error would abort the user's call
        path = str(Path(os.fsdecode(arguments[0] or ".")).absolute())
        if path.endswith(".pyc") or ".pyc." in path:
            path = source_from_cache(path)
        if LIBRARY_PATH.search(path) or path.startswith(_IGNORED_PATHS):
            return
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        for package in _find_calling_packages(sys._getframe().f_back, event in _DIRECTORY_EVENTS):
            if is_write:
                _written_paths[package].add(path)
            elif path not in _written_paths[package]:  # a file that the code wrote itself is not an input
                _signatures.setdefault(path, _get_signature(path))
                _read_paths[package].add(path)


def _find_calling_packages(frame: FrameType | None, is_listing: bool) -> set[str]:
    """Return the user packages between `frame` and the nearest nnfuse frame, ignoring libraries' internal reads."""
    packages = set()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_import_hook = (
            frame.f_globals.get("__name__") == collect_user_code.__module__
        )  # called by a user's import statement
        is_internal = package in ("nnfuse", "numba", "linecache") and not is_import_hook
        if is_internal or (is_listing and "importlib" in package):
            break
        if LIBRARY_PATH.search(frame.f_code.co_filename):
            if frame.f_code.co_name == "<module>":
                break
        elif package not in _IGNORED_PACKAGES:
            packages.add(package)
        frame = frame.f_back
    return packages


def _find_dependencies(root_packages: Iterable[str]) -> tuple[set[str], set[str]]:
    """Return the user packages reachable from `root_packages`, and their dependencies. Record any new signatures."""
    pending = set(root_packages) - _IGNORED_PACKAGES
    if not pending:
        return set(), set()
    module_files = _index_user_modules(tuple(map(id, list(sys.modules.values()))))
    visited, packages, dependencies, named_paths, written_paths = (set[str]() for _ in range(5))
    while pending:
        visited.add(package := pending.pop())
        if package not in module_files:
            if package in sys.modules and not collect_user_code([package]):
                dependencies.add(_PACKAGE_PREFIX + package)
            continue
        packages.add(package)
        read_paths = _read_paths[package].copy()
        dependencies |= read_paths
        written_paths |= _written_paths[package]
        pending |= {name for name, files in module_files.items() if files & read_paths}
        if in_memory := collect_user_code([package]):  # its name is a digest of these sources
            sources = {str(Path(in_memory[0].directory, name)): source for name, source in in_memory[0].files.items()}
        else:
            dependencies |= module_files[package]
            sources = {path: _read_source(path, _get_module_signature(path)) for path in module_files[package]}
        for path, source in sources.items():
            imported, literals = _parse_source(source)
            pending |= imported | (module_files.keys() & literals)  # a literal may be passed to import_module
            # Native code, and modules imported before the hook was installed, open files without an audit event.
            named_paths |= _find_named_files(literals, [Path.cwd(), Path(path).parent])
        pending -= visited | _IGNORED_PACKAGES
    for path in named_paths - written_paths:
        _signatures.setdefault(path, _get_signature(path))
        dependencies.add(path)
    return packages, dependencies


@lru_cache(maxsize=1)
def _index_user_modules(_module_ids: tuple[int, ...]) -> dict[str, set[str]]:
    """Return the files of the loaded non-library modules by top-level package. The argument is the cache key."""
    module_files: dict[str, set[str]] = {}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        path = None if package in _IGNORED_PACKAGES else getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not LIBRARY_PATH.search(path):
            module_files.setdefault(package, set()).add(str(Path(path).absolute()))
    return module_files


def _get_module_signature(path: str) -> Hashable:
    """Return the signature of the loaded version of a module's file; None if that version is known to be outdated."""
    if path not in _signatures:  # imported while no recording was active, which refreshed its bytecode file
        _signatures[path] = _get_signature(path)
        with suppress(OSError):
            if Path(cache_from_source(path)).stat().st_mtime_ns < Path(path).stat().st_mtime_ns:
                _signatures[path] = None
    return _signatures[path]


@lru_cache(maxsize=4096)
def _read_source(path: str, _signature: Hashable) -> bytes:
    """Return a module's Python source, or no bytes if it has none."""
    with suppress(OSError):
        return Path(path).read_bytes() if path.endswith(".py") else b""
    return b""


@lru_cache(maxsize=4096)
def _parse_source(source: bytes) -> tuple[set[str], set[str]]:
    """Return the top-level packages that `source` imports, and its string literals."""
    try:
        constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    except (SyntaxError, ValueError):
        constants = []
    return find_imported_packages(source), set(_iterate_strings(constants))


def _iterate_strings(value: object) -> Iterator[str]:
    """Yield the strings in nested lists and dictionary values."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _find_named_files(strings: Iterable[str], directories: list[Path]) -> set[str]:
    """Return the existing files that `strings` name, relative to any of `directories`."""
    paths = (str(directory / name) for name in strings if _FILE_NAME.fullmatch(name) for directory in directories)
    return set(filter(os.path.isfile, paths))


def _has_changed(path: str) -> bool:
    """Return whether `path` was modified after user code first read it."""
    return path in _signatures and _signatures[path] != _get_signature(path)


def _get_signature(path: str) -> Hashable:
    """Return a file's change metadata, a directory's entry names, or None for a missing or special file."""
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        if stat.S_ISDIR(status.st_mode):
            return frozenset(entry.name for entry in Path(path).iterdir()) - {"__pycache__"}
        if stat.S_ISREG(status.st_mode):
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return None


@lru_cache(maxsize=65536)
def _hash_path(path: str, signature: Hashable) -> str:
    """Return the digest of a file's content or of a directory's entry names."""
    if isinstance(signature, frozenset):
        return hashlib.sha256(repr(sorted(signature)).encode()).hexdigest()[:32]
    if signature is not None:
        with suppress(OSError), Path(path).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:32]
    return "unreadable"


@cache
def _hash_package(package: str) -> str:
    """Return a location-independent digest of an installed package. Large files contribute only their size."""
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        spec = None
    digest = hashlib.sha256()
    for root in map(Path, (spec.submodule_search_locations or [spec.origin or ""]) if spec else []):
        for path in sorted(root.rglob("*")) if spec and spec.submodule_search_locations else [root]:
            if "__pycache__" not in path.parts and path.is_file():
                size = path.stat().st_size
                content_digest = size <= _MAX_HASHED_PACKAGE_FILE_BYTES and compute_digest(str(path))
                digest.update(repr((path.relative_to(root).as_posix(), size, content_digest)).encode())
    return digest.hexdigest()[:32]
