"""Safe handling of Ctrl-C, and of other signals whose handlers raise, while a kernel runs or compiles.

Python runs a signal handler in the next Python code that executes. numba executes Python code at two points where an
exception is unsafe: when it boxes a kernel's return value, and in LLVM's object cache callbacks.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import types
from numba.core import boxing, event, pythonapi
from numba.core.compiler import Compiler


class _NativeBoxingApi(pythonapi.PythonAPI):  # type: ignore[misc]
    """Python API wrapper that boxes a kernel's return value using C calls only.

    By default numba unpickles the class of each array and named tuple in Python, and does not check the result for
    errors. This subclass stores the classes as kernel constants, and builds named tuples with `tuple.__new__`.
    """

    _constants: Any = None

    def from_native_return(self, numba_type: Any, value: Any, constants: Any) -> Any:
        """Box a return value, with `constants` as the source of class objects."""
        self._constants = constants
        try:
            return super().from_native_return(numba_type, value, constants)
        finally:
            self._constants = None

    def from_native_value(self, numba_type: Any, value: Any, constants: Any = None) -> Any:
        """Box a value, bypassing the Python constructor of a returned named tuple."""
        if not (self._constants and isinstance(numba_type, types.BaseNamedTuple)):
            return super().from_native_value(numba_type, value, constants)
        fields = boxing.box_tuple(numba_type, value, pythonapi._BoxContext(self.context, self.builder, self, constants))
        named_tuple = self.call_function_objargs(
            self._load_constant(tuple.__new__), [self._load_constant(numba_type.instance_class), fields]
        )
        self.decref(fields)
        return named_tuple

    def serialize_object(self, value: Any) -> Any:
        """Store `value` as a kernel constant instead of pickling it, while boxing a return value."""
        return self._load_constant(value) if self._constants else super().serialize_object(value)

    def unserialize(self, serialized: Any) -> Any:
        """Return a new reference to a stored constant instead of unpickling, while boxing a return value."""
        if not self._constants:
            return super().unserialize(serialized)
        self.incref(serialized)
        return serialized

    def _load_constant(self, value: Any) -> Any:
        """Register `value` as a kernel constant and emit code that loads it."""
        return self._constants.read_const(self._constants.add_const(value))


class InterruptibleCompiler(Compiler):  # type: ignore[misc]
    """numba compiler pipeline whose kernels execute no Python code while returning a result."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        context = self.state.targetctx = self.state.targetctx.subtarget()
        context.get_python_api = lambda builder: _NativeBoxingApi(context, builder)


class _SignalDeferrer(event.Listener):  # type: ignore[misc]
    """Listener that queues SIGINT and SIGTERM, and runs their original handlers between compiler passes."""

    def __init__(self) -> None:
        handlers = {signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)}
        self.handlers = {signal_number: handler for signal_number, handler in handlers.items() if callable(handler)}
        self._pending_signals: list[Any] = []

    def enqueue_signal(self, signal_number: int, _: Any) -> None:
        """Record a signal for later delivery. This is the temporary signal handler."""
        self._pending_signals.append(signal_number)

    def dispatch_signals(self) -> None:
        """Run the original handler of each queued signal, if called on the main thread."""
        while self._pending_signals and threading.current_thread() is threading.main_thread():
            signal_number = self._pending_signals.pop()
            self.handlers[signal_number](signal_number, None)

    def on_start(self, _: Any) -> None:
        """Deliver queued signals before a compiler pass starts."""
        self.dispatch_signals()

    def on_end(self, _: Any) -> None:
        """Ignore the end of a compiler pass."""


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the next compiler pass or the end of the context.

    LLVM calls back into Python to store and fetch machine code. An exception raised in such a callback is discarded,
    and the machine code is lost. The context has no effect when nested or outside the main thread.
    """
    deferrer = _SignalDeferrer()
    is_nested = any(
        isinstance(getattr(handler, "__self__", None), _SignalDeferrer) for handler in deferrer.handlers.values()
    )
    if is_nested or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for signal_number in deferrer.handlers:
            signal.signal(signal_number, deferrer.enqueue_signal)
        with event.install_listener("numba:run_pass", deferrer):
            yield
    finally:
        for signal_number, handler in deferrer.handlers.items():
            signal.signal(signal_number, handler)
        deferrer.dispatch_signals()
