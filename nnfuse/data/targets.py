"""The target of a data set, with the operations that differ between classification, regression and clustering."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import ceil
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import BoolArray, Float64Array, Int64Array
from nnfuse.serialization import SerializedKey

TaskType = Literal["classification", "regression", "clustering"]
TASK_TYPES: tuple[TaskType, ...] = get_args(TaskType)
METHOD_KEYS: dict[TaskType, str] = {
    "classification": "classifier",
    "regression": "regressor",
    "clustering": "clusterer",
}
"""The noun for a method of each task, which is also the config key that lists the methods."""
DEFAULT_SCORES: dict[TaskType, tuple[str, ...]] = {
    "classification": ("accuracy",),
    "regression": ("rmse", "mae", "r2"),
    "clustering": ("sse", "quantization", "silhouette"),
}
"""The scores that each task reports if none is requested. The first is the headline, which is always computed."""

_MAX_QUANTILE_BINS, _MIN_BIN_ROWS = 10, 20
MAX_SUMMARY_ROWS = 250
"""The number of (actual, predicted) pairs of one regression fold that are retained for figures."""


@dataclass(frozen=True, eq=False)
class FoldSummary:
    """A compact record of one fold's predictions. The fields that do not apply to the task are empty.

    Attributes
    ----------
    confusion_indices : ndarray of shape (n_entries,)
        The non-zero entries of the confusion matrix, as actual × n_classes + predicted.
    confusion_counts : ndarray of shape (n_entries,)
        The row count of each entry.
    sampled_pairs : ndarray of shape (2, n_sampled)
        The actual and predicted values of evenly spaced test rows of a regression fold.
    sampled_clusters : ndarray of shape (n_sampled,)
        The clusters of evenly spaced rows.
    """

    confusion_indices: Annotated[NDArray[Any], SerializedKey("pairs")] = field(
        default_factory=lambda: np.zeros(0, np.uint8)
    )
    confusion_counts: Annotated[NDArray[Any], SerializedKey("counts")] = field(
        default_factory=lambda: np.zeros(0, np.uint8)
    )
    sampled_pairs: Annotated[Float64Array, SerializedKey("sampled_pairs")] = field(
        default_factory=lambda: np.zeros((2, 0))
    )
    sampled_clusters: Annotated[NDArray[Any], SerializedKey("sampled_clusters")] = field(
        default_factory=lambda: np.zeros(0, np.uint8)
    )


def select_summary_rows(row_count: int) -> Int64Array:
    """Return the indices of the evenly spaced rows that a `FoldSummary` samples."""
    return np.linspace(0, row_count - 1, min(row_count, MAX_SUMMARY_ROWS)).round().astype(np.int64)


@dataclass(frozen=True, eq=False)
class Target(ABC):
    """The immutable target values of a set of rows.

    Attributes
    ----------
    y : ndarray of shape (n_rows,)
        Class indices (int64) or numeric values (float64); C-ordered and writable, as kernels require.
    n_classes : int
        The number of classes, including those without rows; 0 if there are no classes.
    classes : tuple[str, ...]
        The class names, if known.
    """

    y: NDArray[Any]
    n_classes: int = 0
    classes: tuple[str, ...] = ()

    task: ClassVar[TaskType]
    dtype: ClassVar[type[np.generic]] = np.int64
    """The dtype of `y`, and of the predictions that the engine returns."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "y", np.require(self.y, self.dtype, ["C", "W", "E"]))

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """Unpickle through the constructor, because unpickled arrays can be read-only."""
        return type(self), tuple(getattr(self, field_spec.name) for field_spec in fields(self))

    def __len__(self) -> int:
        return len(self.y)

    @property
    def labels(self) -> Int64Array:
        """The class indices, of shape (n_rows,). Raises TypeError if there are no classes."""
        if not self.n_classes:
            raise TypeError(f"This {self.task} target has no class labels.")
        return self.y

    @property
    @abstractmethod
    def strata(self) -> Int64Array:
        """The stratum of each row for splitting and subsampling, of shape (n_rows,)."""

    @property
    def leakage_strata(self) -> Int64Array:
        """The strata, of shape (n_rows,), within which leakage tests compute chance rates. By default there is one.

        Quantile bins would hide dependence, because related rows often fall in different bins.
        """
        return np.zeros(len(self), np.int64)

    @property
    @abstractmethod
    def deduplication_key(self) -> Int64Array:
        """Non-negative codes of shape (n_rows,). Rows with equal features and an equal code merge into one point."""

    @property
    def default_scores(self) -> tuple[str, ...]:
        """The names of the scores to report if none is requested, headline first."""
        return DEFAULT_SCORES[self.task]

    @property
    def default_score(self) -> str:
        """The name of the headline score, which tuning optimizes by default."""
        return self.default_scores[0]

    @property
    @abstractmethod
    def baseline(self) -> float:
        """The best constant prediction under the default score."""

    def select_rows(self, rows: Int64Array | BoolArray | slice) -> Self:
        """Return the target of the rows that `rows` indexes."""
        return replace(self, y=self.y[rows])

    def for_fitting(self) -> Self:
        """Return the target that a method may read during fitting."""
        return self

    def allocate_predictions(self, query_count: int) -> NDArray[Any]:
        """Return an uninitialized array of shape (query_count,), with the narrowest dtype that holds a prediction."""
        return np.empty(query_count, self.dtype)

    def summarize_fold(self, y_pred: NDArray[Any]) -> FoldSummary:
        """Summarize the predictions `y_pred`, of shape (n_rows,), of this target's rows."""
        return FoldSummary()

    def add_noise(self, fraction: float, seed: int) -> Self:
        """Corrupt the target of some rows.

        Parameters
        ----------
        fraction : float
            The fraction of rows to corrupt.
        seed : int
            For a fixed seed, a larger fraction corrupts a superset of the rows.

        Returns
        -------
        Target
            The noisy target; `self` if methods do not read it.
        """
        return self


@dataclass(frozen=True, eq=False)
class ClassificationTarget(Target):
    """Class indices below `n_classes`.

    Attributes
    ----------
    positive : int or None
        The index of the positive class for scores such as recall. None selects the rarest class.
    """

    positive: int | None = None

    task = "classification"

    @property
    def strata(self) -> Int64Array:
        """The class indices."""
        return self.y

    @property
    def leakage_strata(self) -> Int64Array:
        """The class indices."""
        return self.y

    @property
    def deduplication_key(self) -> Int64Array:
        """The class indices."""
        return self.y

    @property
    def baseline(self) -> int:
        """The index of the majority class."""
        return int(np.bincount(self.y).argmax())

    @property
    def positive_class(self) -> int:
        """The index `positive`, or else that of the rarest class that has rows."""
        if self.positive is not None:
            return self.positive
        class_counts = np.bincount(self.y)
        return int(np.where(class_counts > 0, class_counts, np.inf).argmin())

    def allocate_predictions(self, query_count: int) -> NDArray[Any]:
        """Use the smallest signed integer type, because a sweep holds the predictions of many methods."""
        return np.empty(query_count, np.min_scalar_type(-self.n_classes))

    def summarize_fold(self, y_pred: NDArray[Any]) -> FoldSummary:
        """Count the non-zero entries of the confusion matrix."""
        indices, counts = np.unique(self.y * self.n_classes + y_pred, return_counts=True)
        return FoldSummary(
            indices.astype(np.min_scalar_type(self.n_classes**2)), counts.astype(np.min_scalar_type(len(self)))
        )

    def add_noise(self, fraction: float, seed: int) -> Self:
        """Replace labels with a different class, drawn uniformly from the classes present."""
        present_labels, codes = np.unique(self.y, return_inverse=True)
        if len(present_labels) < 2:
            return self
        generator = np.random.default_rng(seed)
        corrupted_rows = generator.permutation(len(self))[: round(fraction * len(self))]
        codes[corrupted_rows] += generator.integers(1, len(present_labels), len(self))[corrupted_rows]
        return replace(self, y=present_labels[codes % len(present_labels)])


@dataclass(frozen=True, eq=False)
class RegressionTarget(Target):
    """Finite numeric values."""

    task = "regression"
    dtype = np.float64

    @cached_property
    def strata(self) -> Int64Array:
        """Up to 10 quantile bins of about 20 rows or more. Equal values are in the same bin."""
        sorted_values, row_count = np.sort(self.y), len(self)
        bin_size = ceil(row_count / np.clip(row_count // _MIN_BIN_ROWS, 1, _MAX_QUANTILE_BINS))
        lower_edges, start = [], 0
        while start + bin_size < row_count:
            start = int(sorted_values.searchsorted(sorted_values[start + bin_size - 1], "right"))
            if 2 * (row_count - start) >= _MIN_BIN_ROWS:
                lower_edges.append(sorted_values[start])
        return np.searchsorted(lower_edges, self.y, "right")

    @cached_property
    def deduplication_key(self) -> Int64Array:
        """The dense rank of each value."""
        return np.unique(self.y, return_inverse=True)[1]

    @property
    def baseline(self) -> float:
        """The mean."""
        return float(self.y.mean())

    def summarize_fold(self, y_pred: NDArray[Any]) -> FoldSummary:
        """Sample (actual, predicted) pairs."""
        rows = select_summary_rows(len(self))
        return FoldSummary(sampled_pairs=np.array([self.y[rows], y_pred[rows]]))

    def add_noise(self, fraction: float, seed: int) -> Self:
        """Replace values with that of another random row, which preserves the marginal distribution."""
        if len(self) < 2:
            return self
        generator, noisy_values = np.random.default_rng(seed), self.y.copy()
        corrupted_rows = generator.permutation(len(self))[: round(fraction * len(self))]
        offsets = generator.integers(1, len(self), len(self))[corrupted_rows]
        noisy_values[corrupted_rows] = self.y[(corrupted_rows + offsets) % len(self)]
        return replace(self, y=noisy_values)


@dataclass(frozen=True, eq=False)
class ClusteringTarget(Target):
    """Optional class indices, which only external scores read.

    `y` is -1 for a missing label. Without a target column, `y` is 0 and `n_classes` is 0.
    """

    task = "clustering"

    @classmethod
    def unlabeled(cls, row_count: int) -> Self:
        """Create the target of `row_count` rows that have no labels."""
        return cls(np.zeros(row_count, np.int64))

    @property
    def has_labels(self) -> bool:
        """Whether external scores can be computed."""
        return self.n_classes > 0

    @property
    def strata(self) -> Int64Array:
        """Zeros, so that labels do not affect sampling."""
        return np.zeros(len(self), np.int64)

    @property
    def deduplication_key(self) -> Int64Array:
        """Zeros, so that labels do not affect which rows merge."""
        return np.zeros(len(self), np.int64)

    @property
    def default_scores(self) -> tuple[str, ...]:
        """The internal scores, followed by the external ones if there are labels."""
        return DEFAULT_SCORES[self.task] + ("adjusted_rand", "nmi", "accuracy") * self.has_labels

    @property
    def baseline(self) -> int:
        """Cluster 0, for all rows."""
        return 0

    def summarize_fold(self, y_pred: NDArray[Any]) -> FoldSummary:
        """Sample cluster indices, in the smallest signed integer type."""
        clusters = y_pred[select_summary_rows(len(self))]
        return FoldSummary(sampled_clusters=clusters.astype(np.min_scalar_type(-np.abs(clusters).max() - 1)))

    def for_fitting(self) -> Self:
        """Remove the labels."""
        return self.unlabeled(len(self)) if self.has_labels else self
