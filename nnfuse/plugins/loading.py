"""Resolution of import paths and registered in-memory objects to functions and classes."""

import hashlib
import inspect
import pickle
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from nnfuse.exceptions import InputError, format_suggestion
from nnfuse.plugins.dependencies import record_file_access, track_package, unload_outdated_modules
from nnfuse.plugins.random_state import seed_global_generators
from nnfuse.plugins.user_code import collect_user_code, describe_error, make_package_name, strip_package_prefix

_registered_objects: dict[str, Any] = {}
_PROCESS_SALT = secrets.token_bytes(8)
"""Salt that keeps the names generated in this process distinct from those in estimators pickled by other processes."""
_import_error_template: ContextVar[str | None] = ContextVar("refusal", default=None)
_cache_clearers: list[Callable[[], None]] = []

Result = TypeVar("Result")
_EXTRA_BY_PACKAGE = {"niapy": "optimisers", "imblearn": "samplers"}
"""The nnfuse extra that installs each optional package."""


def cache_until_refresh(function: Callable[[str], Result]) -> Callable[[str], Result]:
    """Memoize a function of an import path until `refresh_user_code` unloads a module."""
    cached_function = cache(function)
    _cache_clearers.append(cached_function.cache_clear)
    return cached_function


def is_import_path(name: object) -> bool:
    """Return whether `name` is a dotted string, as opposed to the name of a built-in component."""
    return isinstance(name, str) and "." in name


@contextmanager
def disable_imports(reason: str) -> Iterator[None]:
    """Make `load_object` raise InputError in this context, for parsing untrusted input such as a model file.

    Parameters
    ----------
    reason : str
        Error message, in which `{name}` is replaced by the import path.
    """
    token = _import_error_template.set(reason)
    try:
        yield
    finally:
        _import_error_template.reset(token)


def load_object(name: str) -> Any:
    """Return the object that a name refers to.

    Parameters
    ----------
    name : str
        Import path, or the generated name of a registered object.

    Returns
    -------
    Any
        The function, class or instance.

    Raises
    ------
    InputError
        If imports are disabled, the import fails, or the module has no such attribute.
    """
    if (reason := _import_error_template.get()) is not None:
        raise InputError(reason.replace("{name}", repr(strip_package_prefix(name)[:80])))
    return _registered_objects[name] if name in _registered_objects else _import_object(name)


def register_object(component: Any) -> str:
    """Register an in-memory object under a generated name, so that parameters remain JSON-serializable.

    Parameters
    ----------
    component
        Function, class or instance. An instance is deep-copied.

    Returns
    -------
    str
        Name that `load_object` resolves.
    """
    object_name = getattr(component, "__name__", type(component).__name__)
    identity_in_process = str(id(component)).encode()
    if not hasattr(component, "__name__"):
        # An instance is mutable and is cloned for every fold, so store one copy per distinct state.
        component = deepcopy(component)
        try:
            identity_in_process = str(id(type(component))).encode() + pickle.dumps(component)
        except (pickle.PicklingError, AttributeError, TypeError):
            identity_in_process = str(id(component)).encode()
    name = f"{make_package_name(_PROCESS_SALT + identity_in_process)}.{object_name}"
    _registered_objects.setdefault(name, component)
    return name


def get_registered_objects(names: Iterable[str]) -> dict[str, Any]:
    """Collect the registered objects that another process needs in order to load some names.

    Parameters
    ----------
    names : Iterable[str]
        Import paths. Those that are not registered objects are ignored.

    Returns
    -------
    dict[str, Any]
        Objects by generated name.
    """
    return {name: _registered_objects[name] for name in names if name in _registered_objects}


def restore_registered_objects(objects: Mapping[str, Any]) -> None:
    """Register `objects`, a mapping by generated name from another process, keeping any existing entries."""
    for name, component in objects.items():
        _registered_objects.setdefault(name, component)


@cache_until_refresh
def compute_code_fingerprint(name: str) -> str:
    """Compute a string that changes when a component's code changes.

    The package name of user-defined code already contains its digest. For an installed package, the fingerprint has the
    version and a digest of the source file, which covers editable installs. Both include the scikit-learn version.

    Parameters
    ----------
    name : str
        Import path.

    Returns
    -------
    str
        Fingerprint for the keys of stored results.
    """
    package, component = name.partition(".")[0], load_object(name)
    if name in _registered_objects or collect_user_code([name]):
        code_version = package
    else:
        source = getattr(inspect.getmodule(component), "__file__", None)
        digest = hashlib.sha256(Path(source).read_bytes() if source and source.endswith(".py") else b"").hexdigest()
        code_version = f"{getattr(sys.modules[package], '__version__', '')}+{digest[:12]}"
    return f"{code_version}, scikit-learn {version('scikit-learn')}"


def refresh_user_code() -> None:
    """Make `load_object` reimport any user code whose files were modified since this process imported it."""
    if unload_outdated_modules():
        for clear_cache in _cache_clearers:
            clear_cache()


@cache_until_refresh
def _import_object(name: str) -> Any:
    """Import the object at the path `name`, recording its file dependencies and converting failures to InputError."""
    module_name, _, attribute = name.rpartition(".")
    package = name.partition(".")[0]
    try:
        with seed_global_generators(0), record_file_access():  # module-level code may draw random numbers
            module = import_module(module_name)
    except (Exception, SystemExit) as error:
        hint = ""
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            hint = f" Install it, or put {package}.py beside the config."
            if package in _EXTRA_BY_PACKAGE:
                hint = f" Install it with: pip install 'nnfuse[{_EXTRA_BY_PACKAGE[package]}]'"
        raise InputError(f"Cannot import {strip_package_prefix(name)}: {describe_error(error)}.{hint}") from None
    track_package(package)
    if not hasattr(module, attribute):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(
            f"{strip_package_prefix(module_name)} has no '{attribute}'. {format_suggestion(attribute, names)}"
        )
    return getattr(module, attribute)
