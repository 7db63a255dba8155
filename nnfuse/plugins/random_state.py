"""Temporary seeding of the global random generators that imported code may call."""

import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import numpy as np

_PROCESS_LOCK = threading.RLock()
_scope_lock: ContextVar[AbstractContextManager[Any]] = ContextVar("random_state_lock", default=_PROCESS_LOCK)
"""Each scope installs a new lock for nested scopes, so that worker threads that inherit its context cannot deadlock."""


class GlobalGenerators:
    """The generators behind `np.random` and `random`: numba's two for this thread, and the interpreter's two.

    Parameters
    ----------
    compiled_only : bool
        Whether to leave out the interpreter's generators, which all threads share.
    """

    def __init__(self, compiled_only: bool) -> None:
        self._numba = import_module("numba._helperlib")  # numba has no public API to read its generator state
        self._compiled_only = compiled_only
        self._pointers = (self._numba.rnd_get_np_state_ptr(), self._numba.rnd_get_py_state_ptr())

    def set_seed(self, seed: int) -> None:
        """Seed every generator from the low 32 bits of `seed`."""
        seed %= 2**32
        for stream, pointer in enumerate(self._pointers):
            self._numba.rnd_seed(pointer, seed ^ (stream << 31))
        if not self._compiled_only:
            np.random.seed(seed)  # noqa: NPY002
            random.seed(seed)

    def get_state(self) -> list[Any]:
        """Return a snapshot of every generator, for `set_state`."""
        state = [self._numba.rnd_get_state(pointer) for pointer in self._pointers]
        if not self._compiled_only:
            state += [np.random.get_state(legacy=False), random.getstate()]  # noqa: NPY002
        return state

    def set_state(self, state: list[Any]) -> None:
        """Restore a snapshot from `get_state`."""
        for pointer, numba_state in zip(self._pointers, state, strict=False):
            self._numba.rnd_set_state(pointer, numba_state)
        if not self._compiled_only:
            np.random.set_state(state[2])  # noqa: NPY002
            random.setstate(state[3])


@contextmanager
def seed_global_generators(seed: int, *, compiled_only: bool = False) -> Iterator[GlobalGenerators]:
    """Seed `np.random` and `random` inside a block, and restore their state afterwards.

    Parameters
    ----------
    seed : int
        A non-negative seed.
    compiled_only : bool, default False
        True if the block runs only numba code, whose generators are thread-local. Otherwise blocks in different
        threads are mutually exclusive.

    Yields
    ------
    GlobalGenerators
        The seeded generators.
    """
    generators = GlobalGenerators(compiled_only)
    with threading.Lock() if compiled_only else _scope_lock.get():
        state, token = generators.get_state(), _scope_lock.set(threading.RLock())
        try:
            generators.set_seed(seed)
            yield generators
        finally:
            generators.set_state(state)
            _scope_lock.reset(token)
