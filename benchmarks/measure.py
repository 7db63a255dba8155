"""Measure time and peak memory in separate processes, so that libraries' thread pools do not compete."""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

NNFUSE_COMMAND = [sys.executable, "-m", "nnfuse"]

# The fork server preloads the common imports, so processes start quickly and with the same baseline memory.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["sklearn.neighbors", "scipy.spatial"])


class BenchmarkProcessError(Exception):
    """The measured process raised an exception, was killed or exited with a non-zero status."""


class CommandMeasurement(NamedTuple):
    """Wall-clock seconds, peak resident megabytes and text output of a command."""

    seconds: float
    megabytes: float
    output: str = ""


def run_isolated(function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
    """Call `function(*arguments)` in a new process.

    Parameters
    ----------
    function : callable
        Must be picklable, as must its arguments and result.
    timeout : float, optional
        Limit in seconds, after which `TimeoutError` is raised.

    Returns
    -------
    object
        The function's result.

    Raises
    ------
    BenchmarkProcessError
        If the function raises or the process dies.
    """
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_send_result, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise TimeoutError
        result = receiver.recv()
    except EOFError:
        raise BenchmarkProcessError(f"The process for {function.__name__} exited without a result.") from None
    finally:
        process.kill()
        process.join()
    if isinstance(result, Exception):
        raise result
    return result


def _send_result(sender: Any, function: Callable[..., Any], arguments: tuple) -> None:
    """Call `function` in the child process and send its result or exception through `sender`."""
    try:
        sender.send(function(*arguments))
    except subprocess.TimeoutExpired:
        sender.send(TimeoutError())
    except Exception as error:
        sender.send(BenchmarkProcessError(f"{type(error).__name__}: {error}"))


def get_peak_megabytes(usage_scope: int = resource.RUSAGE_SELF) -> float:
    """Return the peak resident set size in MB. `ru_maxrss` is in bytes on macOS and in KiB on Linux."""
    return resource.getrusage(usage_scope).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Call `function` once and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_best_seconds(function: Callable[[], Any]) -> float:
    """Return the minimum time of two to five calls, stopping after one second. The caller does the warm-up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 1):
        times.append(time_call(function)[0])
    return min(times)


def measure_command(
    arguments: list[Any], directory: Path | None = None, timeout: float | None = None
) -> CommandMeasurement:
    """Measure a command, including its start-up.

    Parameters
    ----------
    arguments : list
        The command line; items are converted to strings.
    directory : Path, optional
        Working directory.
    timeout : float, optional
        Limit in seconds, after which `TimeoutError` is raised.

    Returns
    -------
    CommandMeasurement
        The time, the peak memory of the largest process, and standard output.
    """
    return run_isolated(_run_command, list(map(str, arguments)), directory, timeout)


def _run_command(arguments: list[str], directory: Path | None, timeout: float | None) -> CommandMeasurement:
    """Run and measure a command. Needs a new process, because `RUSAGE_CHILDREN` covers all earlier children."""
    seconds, process = time_call(
        lambda: subprocess.run(arguments, cwd=directory, capture_output=True, text=True, timeout=timeout)
    )
    if process.returncode:
        raise BenchmarkProcessError(process.stderr[-2000:])
    return CommandMeasurement(seconds, get_peak_megabytes(resource.RUSAGE_CHILDREN), process.stdout)


def measure_study(
    config: dict[str, Any], *, repeats: int = 1, report: bool = False, timeout: float | None = None
) -> CommandMeasurement:
    """Measure `nnfuse run --fresh` in a temporary directory.

    Parameters
    ----------
    config : dict
        Contents of the config file.
    repeats : int
        Number of runs.
    report : bool
        Also generate the report.
    timeout : float, optional
        Limit in seconds, after which `TimeoutError` is raised.

    Returns
    -------
    CommandMeasurement
        The fastest run, with the text of accuracy.csv as `output`.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "study.yaml").write_text(yaml.safe_dump(config))
        arguments = [*NNFUSE_COMMAND, "run", "study.yaml", "-o", "out", "--fresh", *([] if report else ["--no-report"])]
        measurement = min(measure_command(arguments, directory, timeout) for _ in range(repeats))
        return measurement._replace(output=(directory / "out" / "accuracy.csv").read_text())


def format_target_status(is_met: bool) -> str:
    """Return the label that shows whether a performance target was met."""
    return "met" if is_met else "MISSED"
