"""Task execution on a Dask cluster whose workers need no shared file system."""

import asyncio
import logging
import pickle
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import cache, lru_cache
from importlib.metadata import version
from itertools import islice
from typing import Any

from threadpoolctl import threadpool_limits

from nnfuse.engine import MethodSpec
from nnfuse.exceptions import InputError
from nnfuse.experiment.dataset import TaskData
from nnfuse.experiment.executors.local import CompletedTasks, run_remote_task
from nnfuse.experiment.results.aggregation import ResultKey
from nnfuse.experiment.storage.task_cache import get_environment_fingerprint
from nnfuse.experiment.task import FoldFailure, FoldResult, Task, TaskResults, make_task_failures
from nnfuse.plugins import UserCode, collect_user_code, refresh_user_code

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_SUBMITTED_TASKS = 10_000
_WORKER_CRASH_MESSAGE = "Every worker that ran this task died: it crashed or ran out of memory."

logger = logging.getLogger("nnfuse")


class _AbandonedJob(Enum):
    """The kind of job that Dask abandoned after too many of the workers assigned to it died."""

    TASK = auto()
    UPLOAD = auto()


@contextmanager
def connect_cluster(address: str) -> Iterator[Any]:
    """Connect to a scheduler, and check that it and its current workers run the same code as this process.

    Parameters
    ----------
    address : str
        The scheduler address, such as tcp://127.0.0.1:8786.

    Yields
    ------
    Any
        A `distributed.Client`, which is closed on exit.

    Raises
    ------
    InputError
        If Dask is not installed, the scheduler is unreachable, or a version differs.
    """
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask. Install it with: pip install 'nnfuse[dask]'") from None
    if not address.strip():  # Client would start a cluster of its own
        raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)  # see _check_cluster
            with ThreadPoolExecutor(1) as thread:  # the calling thread may have an event loop already, as in a notebook
                thread.submit(asyncio.run, _check_handshake(address)).result()
            client = distributed.Client(address, set_as_default=False)
    except Exception as error:  # another service at that address can cause any exception type
        reason = f"no response in {_CONNECT_TIMEOUT_SECONDS} seconds" if isinstance(error, TimeoutError) else error
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {reason}") from None
    try:
        _check_cluster(client, address)
        yield client
    finally:
        # Closing a client that has lost its scheduler logs a traceback, which would obscure the error message.
        with distributed.utils.silence_logging_cmgr(logging.CRITICAL), suppress(TimeoutError):
            client.close(timeout=1)


def run_on_cluster(
    client: Any, tasks: Sequence[Task], data_by_name: Mapping[str, TaskData], jobs: int | None
) -> CompletedTasks:
    """Run tasks on a cluster, and yield them as they complete.

    Dask attributes a worker's death to every task assigned to it, so abandoned tasks are retried at the end, one at a
    time. If Dask abandoned an upload, the tasks that depended on it are first retried together.

    Parameters
    ----------
    client : Any
        The client from `connect_cluster`.
    tasks : Sequence[Task]
        The tasks to run.
    data_by_name : Mapping[str, TaskData]
        The rows of each data set.
    jobs : int or None
        The maximum number of tasks submitted at a time; None for the default.

    Returns
    -------
    CompletedTasks
        Each task with one result or failure per method.
    """
    isolated_retries: list[Task] = []
    upload_retries: list[Task] = []
    for batch, upload_retry_queue in ((tasks, upload_retries), (upload_retries, isolated_retries)):
        for task, results in (
            _run_concurrently(client, batch, data_by_name, jobs or _MAX_SUBMITTED_TASKS) if batch else ()
        ):
            if isinstance(results, _AbandonedJob):
                (upload_retry_queue if results is _AbandonedJob.UPLOAD else isolated_retries).append(task)
            else:
                yield task, results
    crashed_keys: set[ResultKey] = set()
    for task in isolated_retries:
        by_method: dict[MethodSpec, FoldResult | FoldFailure] = {}
        for subtask in _split_by_code(task):
            result_keys = {ResultKey(task.dataset, task.perturbation, method) for method in subtask.methods}
            results = _AbandonedJob.TASK
            if not result_keys <= crashed_keys:  # do not crash more workers for a failed configuration
                ((_, results),) = _run_concurrently(client, [subtask], data_by_name, 1)
            if isinstance(results, _AbandonedJob):
                crashed_keys |= result_keys
                results = make_task_failures(subtask, _WORKER_CRASH_MESSAGE)
            by_method |= dict(zip(subtask.methods, results, strict=True))
        yield task, [by_method[method] for method in task.methods]


def _split_by_code(task: Task) -> list[Task]:
    """Split a task by classifier and user code, so that a crashing user-defined rule fails no other method."""
    methods_by_code: dict[tuple[str, ...], list[MethodSpec]] = {}
    for method in task.methods:
        methods_by_code.setdefault((method.learner.name, *sorted(method.import_paths)), []).append(method)
    return [replace(task, methods=tuple(methods)) for methods in methods_by_code.values()]


def _run_concurrently(
    client: Any, tasks: Sequence[Task], data_by_name: Mapping[str, TaskData], max_concurrency: int
) -> Iterator[tuple[Task, TaskResults | _AbandonedJob]]:
    """Upload the data and user code afresh, run the tasks, and yield each with its results or its abandoned job."""
    from distributed import KilledWorker, as_completed

    user_code = _upload_value(client, collect_user_code({name for task in tasks for name in task.import_paths}))
    expected, batch_id = _get_versions(), uuid.uuid4().hex
    uploads: dict[str, Any] = {}
    running: dict[Any, Task] = {}
    completed_futures = as_completed(loop=client.loop)
    pending_tasks = iter(tasks)

    def submit_tasks(count: int) -> None:
        """Submit up to `count` pending tasks, uploading each data set on first use."""
        for task in islice(pending_tasks, count):
            if task.dataset not in uploads:
                uploads[task.dataset] = _upload_value(client, data_by_name[task.dataset])
            message = pickle.dumps((task, expected, batch_id))
            future = client.submit(_run_on_worker, message, uploads[task.dataset], user_code, pure=False)
            running[future] = task
            completed_futures.add(future)

    submit_tasks(max_concurrency)
    for future in completed_futures:
        task = running.pop(future)
        try:
            results = future.result()
        except KilledWorker as error:
            results = _AbandonedJob.TASK if error.task == future.key else _AbandonedJob.UPLOAD
        except (CancelledError, OSError) as error:
            raise ConnectionError(f"The connection to the Dask cluster was lost: {error}") from None
        except ImportError as error:
            raise InputError(f"A worker lacks nnfuse or one of its libraries: {error}") from None
        future.release()
        submit_tasks(1)
        yield task, results


async def _check_handshake(address: str) -> None:
    """Open and close a connection with a timeout. Client's timeout omits the handshake, so it can hang forever."""
    from distributed import Security, comm

    async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
        connection = await comm.connect(address, **Security().get_connection_args("client"))
        await connection.close()


def _upload_value(client: Any, value: object) -> Any:
    """Upload a value and return its future. Unlike scattered data, it stays on the scheduler if a worker dies."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(pickle.loads, pickle.dumps(value), pure=False)


def _check_cluster(client: Any, address: str) -> None:
    """Raise InputError if the scheduler or a worker has other versions, and warn if there are no workers."""
    try:
        versions_by_node = {"The scheduler": client.run_on_scheduler(_get_versions)}
        versions_by_node |= {f"Worker {worker}": versions for worker, versions in client.run(_get_versions).items()}
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The scheduler at {address} and its workers all need this version of nnfuse: {error}"
        ) from None
    for node_name, versions in versions_by_node.items():
        _check_versions(node_name, versions, _get_versions())
    if len(versions_by_node) == 1:
        logger.warning("The scheduler at %s has no workers yet. Tasks will start when one joins.", address)


def _get_versions() -> dict[str, str]:
    """Return the versions that must match across the cluster, by package name."""
    import distributed

    return get_environment_fingerprint() | {
        "scikit-learn": version("scikit-learn"),
        "distributed": distributed.__version__,
    }


def _check_versions(node_name: str, actual: Mapping[str, str], expected: Mapping[str, str]) -> None:
    """Raise InputError, naming `node_name`, if any of the `expected` versions differs."""
    differences = [
        f"{name} {actual.get(name)}, not {expected[name]}" for name in expected if actual.get(name) != expected[name]
    ]
    if differences:
        raise InputError(
            f"Version mismatch: {node_name} has {'; '.join(differences)}. Install the same versions everywhere."
        )


def _run_on_worker(message: bytes, task_data: TaskData, user_code: list[UserCode]) -> TaskResults:
    """Run one task on a worker. It arrives pickled, because Dask would interpret its tuples as graph nodes."""
    task, expected, batch_id = pickle.loads(message)
    _check_versions("A worker", _prepare_worker(), expected)  # it may have joined since the first check
    _refresh_worker(batch_id)
    return run_remote_task(task, task_data, user_code)


@lru_cache(maxsize=64)
def _refresh_worker(_batch_id: str) -> None:
    """Unload outdated user modules once per batch of tasks, because a worker outlives the run that imported them."""
    refresh_user_code()


@cache
def _prepare_worker() -> dict[str, str]:
    """Limit BLAS to one thread, once per worker process, and return the worker's versions."""
    threadpool_limits(1)
    return _get_versions()
