"""The empirical coverage and size of intervals or prediction sets, as `evaluate --coverage` shows them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from nnfuse.array_types import BoolArray, Float64Array, Int64Array
from nnfuse.report.document import TableRow
from nnfuse.report.number_format import format_fraction, format_statistic
from nnfuse.workflows.score_report import to_finite_or_none

_SIZE_TITLES = {"mean_width": "Mean interval width", "mean_set_size": "Mean set size"}
_WARNING_STANDARD_ERRORS = 3


@dataclass(frozen=True, eq=False)
class CoverageReport:
    """How often conformal predictions contained the true target.

    Attributes
    ----------
    requested_coverage : float
        The value of `--coverage`.
    is_covered : ndarray of bool of shape (n_rows,)
        Whether each row's interval or set contains its target.
    size_name : str
        `mean_width` or `mean_set_size`.
    mean_size : float
        The value of that statistic.
    class_coverages : dict of str to float
        The coverage of each class that has rows; empty for regression.
    """

    requested_coverage: float
    is_covered: BoolArray
    size_name: str
    mean_size: float
    class_coverages: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_intervals(cls, coverage: float, intervals: Float64Array, y_true: Float64Array) -> Self:
        """Score `intervals` of shape (n_rows, 2) against `y_true` of shape (n_rows,). Both bounds are inclusive."""
        lower, upper = intervals.T
        return cls(coverage, (lower <= y_true) & (y_true <= upper), "mean_width", float(np.mean(upper - lower)))

    @classmethod
    def from_sets(cls, coverage: float, sets: BoolArray, labels: Int64Array, classes: Sequence[str]) -> Self:
        """Score `sets` of shape (n_rows, n_model_classes). A label beyond the model's classes is never covered."""
        is_covered = (labels < sets.shape[1]) & sets[np.arange(len(labels)), labels.clip(max=sets.shape[1] - 1)]
        counts, covered_counts = np.bincount(labels), np.bincount(labels, is_covered)
        class_coverages = {
            classes[label]: float(covered_counts[label] / counts[label]) for label in np.flatnonzero(counts).tolist()
        }
        return cls(coverage, is_covered, "mean_set_size", float(sets.sum(axis=1).mean()), class_coverages)

    @property
    def coverage(self) -> float:
        """The fraction of rows that are covered."""
        return float(self.is_covered.mean())

    def serialize_scores(self) -> dict[str, float | None]:
        """Return the entries to add to the JSON `scores`."""
        return {"coverage": self.coverage, self.size_name: to_finite_or_none(self.mean_size)}

    def build_rows(self) -> list[TableRow]:
        """Build the rows to append to the score table."""
        requested = f"{100 * self.requested_coverage:g}% requested"
        rows = [TableRow(["Coverage"], [replace(format_fraction(self.coverage), annotation=requested)])]
        if self.class_coverages:
            name = min(self.class_coverages, key=self.class_coverages.__getitem__)
            lowest_coverage = replace(format_fraction(self.class_coverages[name]), annotation=f"of '{name}'")
            rows.append(TableRow(["Lowest class coverage"], [lowest_coverage]))
        return [*rows, TableRow([_SIZE_TITLES[self.size_name]], [format_statistic(self.mean_size)])]

    def generate_warnings(self, calibration_row_count: int) -> Iterator[str]:
        """Warn if coverage is lower than the sampling error of the calibration rows and the test rows explains."""
        requested = self.requested_coverage
        variance = requested * (1 - requested) * (1 / len(self.is_covered) + 1 / calibration_row_count)
        if self.coverage < requested - _WARNING_STANDARD_ERRORS * math.sqrt(variance):
            yield (
                f"Coverage is {self.coverage:.1%}, significantly below the requested {100 * requested:g}%. These rows "
                "differ from the calibration rows: refit on recent data, or with --group or --time."
            )
