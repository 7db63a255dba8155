"""On-disk cache of compiled kernels, keyed by a digest of each kernel's transitive dependencies.

numba's built-in cache checks only the file that defines a kernel. It would load stale machine code after a change to an
inlined function or a constant in another file.
"""

import hashlib
import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import caching, codegen, serialize
from numba.core.runtime import rtsys
from numba.extending import is_jitted

_CPU_FEATURES = codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
TARGET_FEATURES = frozenset(feature[1:] for feature in _CPU_FEATURES.split(",") if feature.startswith("+"))
"""LLVM names of the CPU features that kernels may use: the host's, unless NUMBA_CPU_FEATURES overrides them."""


class KernelDependencies:
    """Transitive dependencies of a kernel, collected by following the global and closure names that it references.

    Parameters
    ----------
    function
        Python function that the kernel compiles.

    Attributes
    ----------
    entries
        One string for each source file digest, constant, named tuple and code object that the kernel depends on.
    is_cacheable
        False if the kernel calls a user-defined compiled function, whose dependencies are not tracked.
    """

    def __init__(self, function: Any) -> None:
        self.entries: set[str] = set()
        self.is_cacheable = True
        self._visited: set[Any] = set()
        self._visit_function(function)
        for module in ("decorators", "pipelines", "signals"):
            self._visit_module(f"nnfuse.jit.{module}", with_imports=False)

    def _visit_function(self, function: Any) -> None:
        """Record the function's bytecode, defaults and referenced values, recursing into compiled functions."""
        if function in self._visited:
            return
        self._visited.add(function)
        if not _is_nnfuse_module(function.__module__):
            self.is_cacheable = False
            return
        self._visit_module(function.__module__, with_imports=False)
        qualified_name, code = f"{function.__module__}.{function.__name__}", function.__code__
        referenced = {
            name: function.__globals__[name] for name in _iter_referenced_names(code) if name in function.__globals__
        }
        referenced |= zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True)
        for name, value in (*referenced.items(), ("defaults", function.__defaults__), ("code", code)):
            self.entries.add(f"{qualified_name}: {name} = {self._describe_value(value)}")

    def _describe_value(self, value: Any) -> str:
        """Return a deterministic description of `value`, and visit any function or module that it refers to."""
        if is_jitted(value):
            self._visit_function(value.py_func)
            return f"{value.__module__}.{value.__name__}"
        if isinstance(value, tuple):
            return f"{getattr(value, '_fields', '')}{[self._describe_value(item) for item in value]}"
        if isinstance(value, CodeType):  # hash the bytecode: the source file may have changed since import
            return f"{value.co_code.hex()}{value.co_names}{self._describe_value(value.co_consts)}"
        if isinstance(value, frozenset):
            return str(sorted(map(self._describe_value, value)))
        if isinstance(value, np.ndarray):
            return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, type) and issubclass(value, tuple):
            return f"{value} {getattr(value, '_fields', '')} {getattr(value, '_field_defaults', '')}"
        if callable(value) or isinstance(value, ModuleType):
            # An intrinsic generates code in plain Python, so it may depend on anything in its module.
            self._visit_module(_get_module_name(value), with_imports=True)
            return f"{_get_module_name(value)}.{getattr(value, '__name__', '')}"
        return repr(value)

    def _visit_module(self, name: str, *, with_imports: bool) -> None:
        """Record the source digest of an nnfuse module and, if `with_imports`, its constants and imports."""
        if not _is_nnfuse_module(name) or (name, with_imports) in self._visited:
            return
        self._visited.add((name, with_imports))
        self.entries.add(f"{name}: {_hash_module_source(name)}")
        for key, value in vars(sys.modules[name]).items() if with_imports else ():
            if isinstance(value, int | float) or is_jitted(value):
                self.entries.add(f"{name}: {key} = {self._describe_value(value)}")
            elif isinstance(value, FunctionType | ModuleType | type) or hasattr(value, "_defn"):
                self._visit_module(_get_module_name(value), with_imports=True)


def _is_nnfuse_module(module: str | None) -> bool:
    """Return whether `module` names a submodule of nnfuse."""
    return (module or "").startswith("nnfuse.")


def _get_module_name(value: Any) -> str:
    """Return the name of the module that defines `value`, or an empty string if it is unknown."""
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names used by `code` and its nested code objects."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_referenced_names(constant)


@cache
def _hash_module_source(module: str) -> str:
    """Return the SHA-256 hex digest of an imported module's source file."""
    return hashlib.sha256(Path(str(sys.modules[module].__file__)).read_bytes()).hexdigest()


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Checksummed numba cache for one kernel. If it is unreadable or unwritable, the kernel is compiled instead.

    Parameters
    ----------
    function
        Python function that the kernel compiles.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}".replace(".<locals>", "")

    @cached_property
    def _dependency_digest(self) -> str | None:
        """Digest of the kernel's dependencies, or None if the kernel is not cacheable.

        It is computed on first use, when every name that the kernel references has been defined.
        """
        dependencies = KernelDependencies(self._function)
        digest = _compute_short_digest(sorted(dependencies.entries))
        self._function.__qualname__ += f"_{digest}"  # closures of one function must not share a symbol
        return digest if dependencies.is_cacheable else None

    @cached_property
    def _cache_backend(self) -> Any:
        """The numba object that locates and serializes cache entries, or None if caching is unavailable."""
        try:
            return caching.CompileResultCacheImpl(self._function) if self._dependency_digest else None
        except RuntimeError:  # no cache directory is writable
            return None

    @property
    def is_available(self) -> bool:
        """Whether the kernel is cacheable and a cache directory is writable."""
        return self._cache_backend is not None

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compilation result for `signature`, or None if it is missing or fails its checksum."""
        if self._cache_backend is None:
            return None
        rtsys.initialize(context)  # `context.refresh()` would also import all of numba's lowering modules and SciPy
        try:
            checksum, payload = self._get_cache_file(signature, context.codegen()).load(self._name)
            is_intact = checksum == hashlib.sha256(payload).digest()
        except Exception:  # a missing entry loads as None, and unpickling a corrupt one can raise any exception
            return None
        return self._cache_backend.rebuild(context, pickle.loads(payload)) if is_intact else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Save the compilation result for `signature`, and delete this kernel's stale cache files."""
        if self._cache_backend is None or not self._cache_backend.check_cachable(compiled):
            return
        cache_directory, file = (
            Path(self._cache_backend.locator.get_cache_path()),
            self._get_cache_file(signature, compiled.codegen),
        )
        try:
            self._cache_backend.locator.ensure_cache_path()
            for cached_path in cache_directory.glob(f"{self._name}-*.nb[ic]"):
                if not cached_path.name.startswith(f"{self._name}-{self._dependency_digest}"):
                    with suppress(OSError):
                        cached_path.unlink()
            file.flush()  # reset the index file, which may be corrupt
            payload = serialize.dumps(self._cache_backend.reduce(compiled))
            file.save(self._name, (hashlib.sha256(payload).digest(), payload))
        except OSError as error:
            _warn_cache_unwritable(error.strerror)

    def _get_cache_file(self, signature: Any, code_generator: Any) -> Any:
        """Return the cache file for one signature and CPU. Separate files keep concurrent processes from colliding."""
        arguments = [_describe_type(numba_type) for numba_type in getattr(signature, "args", signature)]
        versions = numba.__version__, sys.implementation.cache_tag, numba.config.BOUNDSCHECK, int(numba.config.OPT)
        target_digest = _compute_short_digest([arguments, code_generator.magic_tuple(), versions])
        name = f"{self._name}-{self._dependency_digest}-{target_digest}-sha256"
        return caching.IndexDataCacheFile(self._cache_backend.locator.get_cache_path(), name, self._dependency_digest)


def _describe_type(numba_type: Any) -> Any:
    """Describe a numba type, including the tuple field names that its string form omits."""
    field_layouts = [_describe_type(field) for field in numba_type] if isinstance(numba_type, types.BaseTuple) else None
    return (
        str(numba_type),
        str(getattr(numba_type, "instance_class", "")),
        getattr(numba_type, "fields", None),
        field_layouts,
    )


def _compute_short_digest(entries: list[Any]) -> str:
    """Return the first 12 hex digits of the SHA-256 digest of `repr(entries)`."""
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:12]


@cache
def _warn_cache_unwritable(cause: str) -> None:
    """Log that the cache cannot be written, once for each distinct `cause`."""
    logging.getLogger("nnfuse").warning(
        f"Compiled kernels cannot be saved ({cause}), so each run compiles them again. "
        "Set NUMBA_CACHE_DIR to a writable directory with free space."
    )
