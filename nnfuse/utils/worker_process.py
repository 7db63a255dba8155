"""A child process for code that holds the GIL or may not be thread-safe."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from importlib import import_module
from multiprocessing import current_process, resource_tracker
from typing import Any, Self, TypeVar

Result = TypeVar("Result")


class WorkerProcess:
    """A context manager for one child process, which is killed on exit.

    It uses joblib's loky, which, unlike multiprocessing, does not re-execute the caller's script.

    Parameters
    ----------
    module_names : Sequence[str]
        The modules that the process imports at start-up.
    """

    def __init__(self, module_names: Sequence[str]) -> None:
        self._module_names = module_names
        self._executor: Any = None
        self._is_closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
            if self._executor:
                self._executor.shutdown(kill_workers=True)

    def start_process(self) -> bool:
        """Start the process and wait for its imports. Return False if it cannot start."""
        from joblib.externals.loky import ProcessPoolExecutor

        with self._lock:
            if self._is_closed or current_process().daemon:  # a daemon cannot have child processes
                return False
            try:
                executor = ProcessPoolExecutor(
                    1, initializer=_initialize_worker, initargs=(os.getpid(), self._module_names)
                )
                with _block_sigint():
                    ready = executor.submit(int)
            except (OSError, NotImplementedError):  # no POSIX semaphores, or the process limit is reached
                return False
            self._executor = executor
        return ready.exception() is None

    def call_function(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function in the process, and wait for it to return.

        Parameters
        ----------
        function : Callable[..., Result]
            A picklable function.
        *arguments
            Its picklable arguments.

        Returns
        -------
        Result
            The function's return value.

        Raises
        ------
        BrokenExecutor
            If the process has not started or has died.
        """
        if self._executor is None:
            raise BrokenExecutor("The worker process has not started.")
        result: Result = self._executor.submit(function, *arguments).result()
        return result


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT in this thread. A child inherits the mask, so Ctrl-C during its start-up prints no traceback."""
    if os.name != "posix":
        yield
        return
    resource_tracker.ensure_running()  # loky would start it just before the child, and starting it unblocks SIGINT
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(parent_pid: int, module_names: Sequence[str]) -> None:
    """Ignore SIGINT, which the parent handles, exit if the parent is killed, and import `module_names`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(400_000)  # as in the command line: the imports and the compiler create many long-lived objects

    def wait_for_parent_exit() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":  # on other systems, getppid does not change when the parent exits
        threading.Thread(target=wait_for_parent_exit, daemon=True).start()
    for name in module_names:
        import_module(name)
    gc.freeze()  # without psutil, loky collects every second, which would traverse every imported object
