"""Estimation of the peak memory of a study or a fit, and detection of the machine's memory limit."""

import os
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

from nnfuse.data.table import Table
from nnfuse.data.targets import MAX_SUMMARY_ROWS
from nnfuse.engine import MethodSpec, TrainingSet, estimate_fit_bytes
from nnfuse.engine.tuning import compute_method_batch_size
from nnfuse.exceptions import InputError
from nnfuse.experiment.dataset import Dataset
from nnfuse.experiment.plan import Plan
from nnfuse.scoring import get_score

_PROCESS_BYTES = 250_000_000  # the interpreter, libraries and compiled kernels
_FOLD_RESULT_BYTES = 1_800  # one FoldResult and its table rows
_FOLD_CURVE_BYTES = 3_200  # the ROC, precision-recall and calibration curves of one fold
_PREDICTION_ROW_BYTES = 400  # one row of predictions.csv
_TRAINING_SET_COPIES = 4  # selected, transformed, reordered for search, and a temporary
_TUNING_MATRIX_COPIES = 4  # concatenated, reordered, the previous candidate's, and a score's temporary
_DECISION_MATRIX_COPIES = 2  # weighted by the class multipliers, and subsampled
_PREDICTION_COPIES = 3  # temporaries of one method's voting and scoring
_MAX_CONCURRENT_THREAD_BYTES = 1_500_000_000  # the total for tasks that run concurrently on threads
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class MemoryEstimate:
    """Approximate memory requirements of a study, in bytes.

    Attributes
    ----------
    resident_bytes : int
        Memory held throughout: the process, the data sets and the results.
    task_bytes : dict[tuple[str, bool], int]
        The peak that one running task adds, by data set name and thread safety.
    limit_bytes : float
        The memory available; infinite if unknown.
    """

    resident_bytes: int
    task_bytes: dict[tuple[str, bool], int]
    limit_bytes: float

    def get_max_concurrency(self, dataset: str, is_thread_safe: bool, core_count: int) -> int:
        """Return how many tasks may run concurrently.

        Parameters
        ----------
        dataset : str
            The data set name.
        is_thread_safe : bool
            Whether the tasks run on threads. Such a task can use several cores itself, so running many large ones would
            only cost memory. Any other task needs a process of its own.
        core_count : int
            The number of cores available.

        Returns
        -------
        int
            At least 1.
        """
        available_bytes = (
            min(self.limit_bytes - self.resident_bytes, _MAX_CONCURRENT_THREAD_BYTES)
            if is_thread_safe
            else self.limit_bytes - self.resident_bytes
        )
        byte_count = self.task_bytes[dataset, is_thread_safe] + (0 if is_thread_safe else _PROCESS_BYTES)
        return max(1, int(min(core_count, available_bytes / byte_count)))

    def get_max_process_count(self) -> int:
        """Return how many optional worker processes fit in half of the memory that the resident data leaves free."""
        return max(0, int(min(self.limit_bytes - self.resident_bytes, 2**50) // (2 * _PROCESS_BYTES)))

    def compute_peak_bytes(self, core_count: int) -> int:
        """Return the peak memory with `core_count` local cores; 0 cores means that a cluster runs the tasks."""
        running_bytes = (
            byte_count * min(core_count, self.get_max_concurrency(*task_kind, core_count))
            for task_kind, byte_count in self.task_bytes.items()
        )
        return self.resident_bytes + max(running_bytes)

    def check_limit(self, name: str, core_count: int) -> None:
        """Raise InputError, naming the study `name`, if the peak with `core_count` cores exceeds the limit."""
        if self.compute_peak_bytes(core_count) > self.limit_bytes:
            advice = "Use fewer configurations, repeats or predictions."
            (dataset, _), max_task_bytes = max(self.task_bytes.items(), key=lambda item: item[1])
            if core_count and max_task_bytes > self.resident_bytes - _PROCESS_BYTES:
                advice = (
                    f"One fold of {dataset} takes {format_bytes(max_task_bytes)}: use fewer rows or another method."
                )
            raise InputError(
                f"{_describe_limit_excess(name, self.compute_peak_bytes(core_count), self.limit_bytes)} "
                f"{advice} --max-memory GB sets the limit."
            )


def estimate_memory(plan: Plan, limit_gb: float | None = None) -> MemoryEstimate:
    """Estimate the memory that a study needs.

    Parameters
    ----------
    plan : Plan
        The study.
    limit_gb : float or None
        The memory limit in GB; None for the machine's.

    Returns
    -------
    MemoryEstimate
        The estimate, not yet checked against the limit.
    """
    resident_bytes = _PROCESS_BYTES
    for dataset in plan.datasets.values():
        resident_bytes += sum(table.values.nbytes for table in (dataset.table, dataset.test_table) if table)
    task_bytes: dict[tuple[str, bool], int] = {}
    for name, dataset in plan.evaluated_datasets.items():
        splits = dataset.task_data.splits
        resident_bytes += splits.test_fold.nbytes + len(plan.variants) * _estimate_result_bytes(plan, dataset)
        query_bytes = 8 * (1 + dataset.task_data.n_classes * plan.requested_outputs.needs_probabilities)
        for methods in dict.fromkeys(batch.methods for batch in plan.batches):
            byte_count = estimate_task_fit_bytes(
                methods[0], dataset.table, dataset.task_data.training, plan.requested_outputs.scores[0]
            )
            byte_count += query_bytes * int(splits.test_sizes.max()) * (len(methods) + _PREDICTION_COPIES)
            task_kind = name, methods[0].is_thread_safe
            task_bytes[task_kind] = max(task_bytes.get(task_kind, 0), byte_count)
    return MemoryEstimate(resident_bytes, task_bytes, _get_limit_bytes(limit_gb))


def estimate_cv_memory(method: MethodSpec, table: Table, training: TrainingSet, score: str) -> MemoryEstimate:
    """Estimate the memory needed to cross-validate one method outside a study.

    Parameters
    ----------
    method, table, training, score : MethodSpec
        As for `estimate_task_fit_bytes`.

    Returns
    -------
    MemoryEstimate
        The estimate, with the machine's limit.
    """
    task_bytes = {(table.name, method.is_thread_safe): estimate_task_fit_bytes(method, table, training, score)}
    return MemoryEstimate(_PROCESS_BYTES + table.values.nbytes, task_bytes, _get_limit_bytes(None))


def check_fit_memory(
    method: MethodSpec, table: Table, limit_gb: float | None = None, *, score: str = "accuracy"
) -> None:
    """Check that one fit on all rows of a table stays within the memory limit.

    Parameters
    ----------
    method : MethodSpec
        The method to fit.
    table : Table
        The training rows.
    limit_gb : float or None
        The memory limit in GB; None for the machine's.
    score : str
        The tuning score.

    Raises
    ------
    InputError
        If the estimate exceeds the limit.
    """
    byte_count = (
        _PROCESS_BYTES
        + table.values.nbytes
        + estimate_task_fit_bytes(method, table, TrainingSet.from_table(table), score)
    )
    if byte_count > _get_limit_bytes(limit_gb):
        raise InputError(
            f"{_describe_limit_excess(table.name, byte_count, _get_limit_bytes(limit_gb))} "
            "Use fewer rows or another method."
        )


def estimate_task_fit_bytes(method: MethodSpec, table: Table, training: TrainingSet, score: str) -> int:
    """Estimate the peak memory that one fit adds. Methods that share a fitted metric share this memory.

    Parameters
    ----------
    method : MethodSpec
        The method to fit.
    table : Table
        The source of the feature descriptions.
    training : TrainingSet
        The training rows.
    score : str
        The tuning score, which determines whether tuning holds probabilities.

    Returns
    -------
    int
        Bytes.
    """
    is_one_hot = bool(method.import_paths)
    column_count = len(table.features) + is_one_hot * sum(len(feature.categories) for feature in table.features)
    candidate_count = prod(len(method.parameters[name]) for name in method.tuned if name != "metric")
    row_bytes = (
        8 * (_TRAINING_SET_COPIES * column_count + 8)
        + candidate_count * training.target.allocate_predictions(0).itemsize
    )
    tuning_bytes = _estimate_tuning_bytes(method, training, score, candidate_count)
    return int(len(training) * row_bytes + tuning_bytes + estimate_fit_bytes(method, training))


def _estimate_tuning_bytes(method: MethodSpec, training: TrainingSet, score: str, candidate_count: int) -> int:
    """Return the size of the (rows, classes) out-of-fold probability matrices that tuning for `score` holds at once."""
    compares_probabilities = candidate_count > 1 and (method.has_decision or get_score(score).needs_probabilities)
    if not (compares_probabilities or method.tunes_decision):
        return 0
    matrix_count = min(candidate_count, compute_method_batch_size(training)) + _TUNING_MATRIX_COPIES
    matrix_count += _DECISION_MATRIX_COPIES * method.tunes_decision
    return 8 * len(training) * training.n_classes * matrix_count


def format_bytes(byte_count: float) -> str:
    """Format a size in decimal MB or GB."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.0f} MB"


def _describe_limit_excess(name: str, byte_count: float, limit: float) -> str:
    """Return the first sentence of a memory limit error."""
    return f"{name} needs about {format_bytes(byte_count)} of memory; the limit is {format_bytes(limit)}."


def _estimate_result_bytes(plan: Plan, dataset: Dataset) -> int:
    """Estimate the memory of one configuration's results on all folds of a data set."""
    test_sizes, n_classes, requested_outputs = (
        dataset.task_data.splits.test_sizes,
        dataset.task_data.n_classes,
        plan.requested_outputs,
    )
    row_bytes = _PREDICTION_ROW_BYTES if requested_outputs.predictions else 0
    if dataset.task_data.splits.is_leave_one_out:
        row_bytes += (4 if n_classes else 16) + 16 * n_classes * requested_outputs.needs_probabilities
    fold_bytes = (
        _FOLD_RESULT_BYTES
        + _FOLD_CURVE_BYTES * requested_outputs.has_curves
        + 4 * min(int(test_sizes.max()), n_classes**2)
        + 16 * min(int(test_sizes.max()), MAX_SUMMARY_ROWS) * (plan.config.task == "regression")
    )
    return test_sizes.size * fold_bytes + int(test_sizes.sum()) * row_bytes


def _get_limit_bytes(limit_gb: float | None) -> float:
    """Convert `limit_gb` to bytes, or return the machine's limit if it is unset."""
    return limit_gb * 1e9 if limit_gb else _detect_machine_limit()


def _detect_machine_limit() -> float:
    """Return the minimum of physical memory, the cgroup limit and `ulimit -v`; infinity if none is known."""
    limits = [float("inf")]
    if os.name == "posix":
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)
