"""Task execution on local cores: threads for built-in methods, and worker processes for code that holds the GIL.

That is imported code, and swarms on small tables, which spend about half of their time in the interpreter.
"""

import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from nnfuse.experiment.dataset import TaskData
from nnfuse.experiment.memory_estimate import MemoryEstimate
from nnfuse.experiment.task import Task, TaskResults, make_task_failures, run_task
from nnfuse.plugins import UserCode, collect_user_code, register_user_code
from nnfuse.utils.parallel import pop_next, use_cores
from nnfuse.utils.worker_process import WorkerProcess

_WORKER_START_DELAY_SECONDS = 2.0
"""Roughly the start-up time of a process. A phase that ends sooner starts none."""
_MAX_GIL_BOUND_ROWS = 2000
"""On more rows, a swarm's time is spent in kernels, so threads are sufficient."""
_MAX_REMOTE_VALUES = 1_000_000
"""Limits the table that is copied to a swarm's process for each task. The memory estimate omits that copy."""
_SWARM_FITS_PER_PROCESS = 40
"""The number of swarm fits that amortizes the start-up of one worker process."""
CompletedTasks = Generator[tuple[Task, TaskResults], None, None]


class TaskProcess(WorkerProcess):
    """A worker process that runs tasks."""

    def __init__(self) -> None:
        super().__init__([__name__])

    def run(self, task: Task, task_data: TaskData) -> TaskResults:
        """Run a task in the process. If the process dies, restart it and return a failure for each method."""
        try:
            user_code = collect_user_code(task.import_paths)
            return self.call_function(run_remote_task, task, task_data, user_code)
        except BrokenExecutor:
            self.start_process()
            return make_task_failures(task, "The worker process died: it crashed or ran out of memory.")


def run_remote_task(task: Task, task_data: TaskData, user_code: list[UserCode]) -> TaskResults:
    """Run a task on one core, in a process that has not read the config.

    Parameters
    ----------
    task : Task
        The fold and methods.
    task_data : TaskData
        The rows of `task.dataset`.
    user_code : list[UserCode]
        The source of the user modules to register first.

    Returns
    -------
    TaskResults
        One result or failure per method.
    """
    for module in user_code:
        register_user_code(module)
    with use_cores(1):
        return run_task(task, task_data)


def run_locally(
    tasks: Sequence[Task], data_by_name: Mapping[str, TaskData], core_count: int, memory: MemoryEstimate
) -> CompletedTasks:
    """Run tasks on this machine, and yield them as they complete.

    Parameters
    ----------
    tasks : Sequence[Task]
        The tasks. Those with imported code run first, since they are the most likely to fail.
    data_by_name : Mapping[str, TaskData]
        The rows of each data set.
    core_count : int
        The total number of cores to use.
    memory : MemoryEstimate
        Limits the number of concurrent tasks.

    Returns
    -------
    CompletedTasks
        Each task with one result or failure per method. Closing the generator discards the pending tasks.
    """
    phases: dict[tuple[bool, int], deque[Task]] = {}
    for task in tasks:
        is_thread_safe = task.is_thread_safe
        phases.setdefault(
            (is_thread_safe, memory.get_max_concurrency(task.dataset, is_thread_safe, core_count)), deque()
        ).append(task)
    # Reserve the cores for tasks and engine threads. Single-threaded BLAS also has a fixed summation order.
    with threadpool_limits(1):
        for (is_thread_safe, max_concurrency), pending_tasks in sorted(phases.items(), key=lambda phase: phase[0][0]):
            worker_count = min(max_concurrency, len(pending_tasks))
            if is_thread_safe:
                max_process_count = min(memory.get_max_process_count(), worker_count - 1)
                assignment = _assign_swarm_tasks(pending_tasks, data_by_name, max_process_count)
            else:
                assignment = _TaskAssignment(deque(), pending_tasks, worker_count - 1, _WORKER_START_DELAY_SECONDS)
            yield from _run_phase(assignment, data_by_name, worker_count, core_count, is_thread_safe)


class _TaskAssignment(NamedTuple):
    """The task queues of one phase. Up to `process_count` processes, started after `start_delay`, take `remote_tasks`.

    A worker without a process takes `local_tasks` first, so on a cold cache the processes compile different kernels.
    """

    local_tasks: deque[Task]
    remote_tasks: deque[Task]
    process_count: int
    start_delay: float


def _assign_swarm_tasks(
    tasks: deque[Task], data_by_name: Mapping[str, TaskData], max_process_count: int
) -> _TaskAssignment:
    """Assign the swarms on small tables to processes, if there are enough of them."""
    local_tasks, remote_tasks = deque[Task](), deque[Task]()
    for task in tasks:
        training = data_by_name[task.dataset].training
        is_small = len(training) <= _MAX_GIL_BOUND_ROWS and len(training) * len(training.nominal) <= _MAX_REMOTE_VALUES
        (remote_tasks if is_small and task.methods[0].learner.has_parameter("particles") else local_tasks).append(task)
    process_count = min(max_process_count, sum(len(task.methods) for task in remote_tasks) // _SWARM_FITS_PER_PROCESS)
    if process_count == 0:
        return _TaskAssignment(tasks, deque(), 0, 0.0)
    return _TaskAssignment(local_tasks, remote_tasks, process_count, 0.0)


def _run_phase(
    assignment: _TaskAssignment,
    data_by_name: Mapping[str, TaskData],
    worker_count: int,
    core_count: int,
    is_thread_safe: bool,
) -> CompletedTasks:
    """Run tasks of one kind on `worker_count` workers. The calling thread only waits, so it handles Ctrl-C at once."""
    result_queue: SimpleQueue[tuple[Task, TaskResults] | BaseException] = SimpleQueue()
    stop_event = threading.Event()
    local_tasks, remote_tasks, process_count, start_delay = assignment

    def process_tasks(worker_core_count: int, process: TaskProcess | None) -> None:
        """Run pending tasks until none is left, and queue their results or an unexpected exception."""
        try:
            if process:
                if not stop_event.wait(start_delay) and remote_tasks and process.start_process():
                    while (task := pop_next(remote_tasks)) is not None:
                        result_queue.put((task, process.run(task, data_by_name[task.dataset])))
                if not is_thread_safe:
                    return
            with use_cores(worker_core_count):
                while (task := pop_next(local_tasks) or pop_next(remote_tasks)) is not None:
                    result_queue.put((task, run_task(task, data_by_name[task.dataset])))
        except BaseException as error:
            result_queue.put(error)

    task_count = len(local_tasks) + len(remote_tasks)
    with ExitStack() as stack:
        processes = [
            stack.enter_context(TaskProcess()) if 0 < worker_index <= process_count else None
            for worker_index in range(worker_count)
        ]
        for callback in (stop_event.set, local_tasks.clear, remote_tasks.clear):
            stack.callback(callback)
        for worker_index, process in enumerate(processes):
            worker_core_count = len(range(worker_index, core_count, worker_count))
            threading.Thread(target=process_tasks, args=(worker_core_count, process), daemon=True).start()
        for _ in range(task_count):
            completed = result_queue.get()
            if isinstance(completed, BaseException):
                raise completed
            yield completed
