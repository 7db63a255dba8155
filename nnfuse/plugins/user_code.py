"""In-memory import of user-defined modules from the directory of a config file.

A module and the sibling modules that it imports are read once, and loaded as a package named after a digest of their
content. Modules with the same name in different directories therefore never collide, an edit changes the key of stored
results, and workers do not need access to the files.
"""

import ast
import builtins
import hashlib
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from nnfuse.exceptions import InputError

_PACKAGE_PREFIX = "nnfuse_own_"
_GENERATED_PACKAGE_PATTERN = re.compile(rf"{_PACKAGE_PREFIX}[0-9a-f]{{16}}\.")


@dataclass(frozen=True)
class UserCode:
    """Snapshot of the source files of a user-defined package.

    Attributes
    ----------
    directory : str
        Directory from which the files were read.
    files : dict[str, bytes]
        Source by POSIX path relative to that directory.
    """

    directory: str
    files: dict[str, bytes]

    @cached_property
    def package(self) -> str:
        """Generated package name. It depends on the directory only if the code uses `__file__` to locate files."""
        directory = self.directory if any(b"__file__" in source for source in self.files.values()) else ""
        return make_package_name(repr((directory, sorted(self.files.items()))).encode())

    def find_source_path(self, module: Sequence[str]) -> str | None:
        """Return the relative path of the module with the dotted-name segments `module`, or None if it is absent."""
        stem = "/".join(module)
        return next((name for name in (f"{stem}/__init__.py", f"{stem}.py") if name in self.files), None)

    def has_package(self, module: Sequence[str]) -> bool:
        """Return whether any file is inside the package with the dotted-name segments `module`."""
        return any(name.startswith("".join(f"{segment}/" for segment in module)) for name in self.files)


def resolve_import_path(import_path: str, directory: Path) -> str:
    """Resolve an import path against a directory, registering any user-defined code that it refers to.

    Parameters
    ----------
    import_path : str
        Dotted path, such as "mine.idea".
    directory : Path
        Directory of the config file.

    Returns
    -------
    str
        The path prefixed with a generated package name if its module is in `directory`, and otherwise unchanged.

    Raises
    ------
    InputError
        If the path is malformed or refers to `__main__`.
    """
    if not all(segment.isidentifier() for segment in import_path.split(".")) or import_path.split(".")[1] == "py":
        raise InputError(f"'{import_path}' is not an import path. For `idea` in the file mine.py, write mine.idea.")
    if import_path.startswith("__main__."):  # workers could not import it, and edits would go undetected
        raise InputError(
            f"Cannot import '{import_path}' from a script or notebook. "
            "Move the code to a module, such as mine.py, and refer to it as mine.idea."
        )
    files: dict[str, bytes] = {}
    pending, seen = {import_path.partition(".")[0]}, set()
    while pending:
        seen.add(name := pending.pop())
        for path in _find_source_files(name, directory):
            files[path.relative_to(directory).as_posix()] = source = path.read_bytes()
            pending |= find_imported_packages(source) - seen
    if not files:
        return import_path
    return f"{register_user_code(UserCode(str(directory), files)).package}.{import_path}"


def register_user_code(code: UserCode) -> UserCode:
    """Make a snapshot importable in this process.

    Parameters
    ----------
    code : UserCode
        Snapshot to register.

    Returns
    -------
    UserCode
        The registered snapshot, which is an earlier one if it has the same package name.
    """
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    return _importer.code_by_package.setdefault(code.package, code)


def collect_user_code(import_paths: Iterable[str]) -> list[UserCode]:
    """Collect the snapshots that another process must register in order to import some paths.

    Parameters
    ----------
    import_paths : Iterable[str]
        Resolved import paths. Those of installed packages are ignored.

    Returns
    -------
    list[UserCode]
        Snapshots, sorted by package name.
    """
    packages = {name.partition(".")[0] for name in import_paths}
    return [_importer.code_by_package[package] for package in sorted(packages) if package in _importer.code_by_package]


def strip_package_prefix(text: str) -> str:
    """Remove generated package names from `text`, restoring import paths as the user wrote them."""
    return _GENERATED_PACKAGE_PATTERN.sub("", text)


def make_package_name(content: bytes) -> str:
    """Return a generated package name that contains a digest of `content`."""
    return _PACKAGE_PREFIX + hashlib.sha256(content).hexdigest()[:16]


def describe_error(error: BaseException) -> str:
    """Summarize an exception in one line.

    Parameters
    ----------
    error : BaseException
        Exception, possibly raised by user-defined code.

    Returns
    -------
    str
        Its type (unless it is InputError) and message, then the innermost location in user-defined code, if any.
    """
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    message = strip_package_prefix(" ".join(f"{kind}{error}".split()).removesuffix(":"))[:500]
    locations = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGE_PREFIX)
    ]
    return message + "".join(locations[-1:])


def _find_source_files(name: str, directory: Path) -> list[Path]:
    """Return the source files of the top-level module or package `name` in `directory`.

    As in Python's import system, a directory without `__init__.py` is used only if no installed package has its name.
    """
    package = directory / name
    if not (package / "__init__.py").is_file():
        if (directory / f"{name}.py").is_file():
            return [directory / f"{name}.py"]
        if not package.is_dir() or ((spec := find_spec(name)) and spec.origin):
            return []
    return [] if name == "nnfuse" else [path for path in package.rglob("*.py") if path.is_file()]


def find_imported_packages(source: bytes) -> set[str]:
    """Return the top-level packages that `source` imports by absolute name."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return set()  # the import reports the syntax error
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {module.partition(".")[0] for module in modules}


class _UserCodeImporter(MetaPathFinder, Loader):
    """Import hook that loads registered snapshots from memory."""

    def __init__(self) -> None:
        self.code_by_package: dict[str, UserCode] = {}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return a spec if `fullname` is a module or package of a registered snapshot."""
        package, *submodule_path = fullname.split(".")
        code = self.code_by_package.get(package)
        if code is None or not (code.find_source_path(submodule_path) or code.has_package(submodule_path)):
            return None
        return ModuleSpec(fullname, self, is_package=code.has_package(submodule_path))

    def exec_module(self, module: ModuleType) -> None:
        """Execute a module's source, with an `__import__` that prefers the other modules of its snapshot."""
        package, *submodule_path = module.__name__.split(".")
        code = self.code_by_package[package]

        def import_with_siblings(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            top_level_name = name.partition(".")[0]
            if level or not (code.find_source_path([top_level_name]) or code.has_package([top_level_name])):
                return builtins.__import__(name, globals, locals, fromlist, level)
            imported_module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
            return imported_module if fromlist else sys.modules[f"{package}.{top_level_name}"]

        if source := code.find_source_path(submodule_path):
            module.__file__ = str(Path(code.directory, source))
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_with_siblings}
            exec(compile(code.files[source], module.__file__, "exec"), vars(module))


_importer = _UserCodeImporter()
