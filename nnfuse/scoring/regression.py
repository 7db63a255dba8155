"""Regression scores. Each equals the scikit-learn function of the same meaning."""

from collections.abc import Callable

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.scoring.base import Score, ScoringInput


def _compute_absolute_errors(inputs: ScoringInput) -> Float64Array:
    """Compute |y_true − y_pred| for each row."""
    return np.asarray(np.abs(inputs.y_true - inputs.y_pred))


def _compute_mse(inputs: ScoringInput) -> float:
    """Compute the mean squared error."""
    return float(np.mean((inputs.y_true - inputs.y_pred) ** 2))


def _compute_r2(inputs: ScoringInput) -> float:
    """Compute 1 − MSE / variance. It is NaN for one row; for a constant `y_true`, 1 if exact and otherwise 0."""
    if len(inputs.y_true) < 2:
        return float("nan")
    mse = _compute_mse(inputs)
    return 1 - mse / float(inputs.y_true.var()) if np.ptp(inputs.y_true) else float(mse == 0)


def _compute_mape(inputs: ScoringInput) -> float:
    """Compute the mean of |error| / |y_true|. It is NaN if a target is 0, where scikit-learn divides by epsilon."""
    if not inputs.y_true.all():
        return float("nan")
    return float(np.mean(_compute_absolute_errors(inputs) / np.abs(inputs.y_true)))


def _make_loss(name: str, title: str, compute: Callable[[ScoringInput], float], is_fraction: bool = False) -> Score:
    """Create a regression score for which lower is better."""
    return Score(
        name,
        title,
        compute,
        higher_is_better=False,
        is_fraction=is_fraction,
        has_unit=not is_fraction,
        tasks=("regression",),
    )


RMSE = _make_loss("rmse", "RMSE", lambda inputs: float(np.sqrt(_compute_mse(inputs))))
MAE = _make_loss("mae", "MAE", lambda inputs: float(_compute_absolute_errors(inputs).mean()))
R2 = Score("r2", "R²", _compute_r2, tasks=("regression",))
MSE = _make_loss("mse", "MSE", _compute_mse)
MEDIAN_AE = _make_loss(
    "median_ae", "median absolute error", lambda inputs: float(np.median(_compute_absolute_errors(inputs)))
)
MAPE = _make_loss("mape", "MAPE", _compute_mape, is_fraction=True)
