"""Entry point of the `nnfuse` console script and of `python -m nnfuse`."""

import gc
import os
import signal
import sys
from types import FrameType

import click

from nnfuse.cli import main
from nnfuse.utils.atomic_write import discard_temporary_files


def run_cli() -> None:
    """Configure garbage collection, native thread pools and signal handlers, then run the command line."""
    # Imports create about a million long-lived objects. Collecting them would take a quarter of a short command's time.
    gc.set_threshold(400_000)
    # nnfuse allocates cores itself. These must be set before the numeric libraries load and start their thread pools.
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    for signal_number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(signal_number, _handle_termination_signal)
    try:
        main(prog_name="nnfuse")
    except SystemExit as exit_request:
        # After Ctrl-C, a normal exit would wait for the running threads.
        if isinstance(exit_request.__context__, click.Abort):
            discard_temporary_files()
            sys.stdout.flush()
            os._exit(1)
        raise
    finally:
        gc.freeze()


def _handle_termination_signal(signal_number: int, _: FrameType | None) -> None:
    """Delete temporary files, then re-raise the signal so that the parent process sees it as the cause of exit."""
    discard_temporary_files()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # PID 1 in a container ignores signals that have no handler


if __name__ == "__main__":
    run_cli()
