"""Scores and residual statistics of numeric predictions, as `fit` and `evaluate` show them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.data.targets import RegressionTarget
from nnfuse.report.document import ReportTable, TableRow
from nnfuse.report.number_format import format_integer, format_statistic
from nnfuse.scoring import ScoringInput, get_score
from nnfuse.workflows.score_report import ScoreReport, compute_task_scores, to_finite_or_none

_MAX_BINS, _MIN_BIN_ROWS = 5, 10
_BIN_COLUMNS = {"mean_prediction": "Mean prediction", "mean_actual": "Mean actual", "rmse": "RMSE"}


@dataclass(frozen=True, eq=False, kw_only=True)
class RegressionReport(ScoreReport):
    """Every built-in regression score of one set of predictions, and their errors by predicted value."""

    task = "regression"

    @classmethod
    def from_predictions(cls, scoring_input: ScoringInput, baseline: float, requested_score: str | None = None) -> Self:
        """Compute the built-in scores and `requested_score`. The parameters are the attributes of the same names."""
        scores = compute_task_scores(cls.task, scoring_input, requested_score)
        return cls(scoring_input=scoring_input, scores=scores, baseline=baseline, requested_score=requested_score)

    @property
    def baseline_annotation(self) -> str:
        """Names the score and the constant."""
        return "RMSE of predicting the training mean"

    def build_detail_table(self) -> ReportTable:
        """Build the table of predicted against actual values, with a row for each quantile bin of the predictions."""
        rows = [
            TableRow(
                [" to ".join(format_statistic(statistics[key]).text for key in ("min_prediction", "max_prediction"))],
                [format_integer(statistics["rows"]), *(format_statistic(statistics[key]) for key in _BIN_COLUMNS)],
            )
            for statistics in self._compute_bin_statistics()
        ]
        return ReportTable("bins", "By predicted value", ["Prediction"], ["Rows", *_BIN_COLUMNS.values()], rows)

    def to_json(self) -> dict[str, Any]:
        """Return the keys that `fit --json` and `evaluate --json` have in common, as docs/predict.md defines them."""
        bins = [
            {key: value if key == "rows" else to_finite_or_none(value) for key, value in statistics.items()}
            for statistics in self._compute_bin_statistics()
        ]
        return super().to_json() | {"bins": bins}

    def _compute_bin_statistics(self) -> list[dict[str, float]]:
        """Sort the rows by prediction, split them into up to five equal bins, and summarize each."""
        y_true, y_pred = self.scoring_input.y_true, self.scoring_input.y_pred
        bin_count = np.clip(len(y_true) // _MIN_BIN_ROWS, 1, _MAX_BINS)
        return [
            {
                "rows": len(rows),
                "min_prediction": float(y_pred[rows].min()),
                "max_prediction": float(y_pred[rows].max()),
                "mean_prediction": float(y_pred[rows].mean()),
                "mean_actual": float(y_true[rows].mean()),
                "rmse": get_score("rmse").compute(
                    replace(self.scoring_input, y_true=y_true[rows], y_pred=y_pred[rows])
                ),
            }
            for rows in np.array_split(np.argsort(y_pred, kind="stable"), bin_count)
        ]


def compute_baseline_rmse(training_targets: Float64Array, test_targets: Float64Array) -> float:
    """Compute the test RMSE of always predicting the training mean.

    Parameters
    ----------
    training_targets : ndarray of shape (n_training_rows,)
    test_targets : ndarray of shape (n_test_rows,)

    Returns
    -------
    float
    """
    predictions = np.full(len(test_targets), RegressionTarget(training_targets).baseline)
    return get_score("rmse").compute(ScoringInput.from_target(RegressionTarget(test_targets), predictions))
