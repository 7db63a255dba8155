"""Conformal prediction intervals and prediction sets, calibrated on out-of-fold predictions."""

from nnfuse.conformal.calibration import CalibrationData
from nnfuse.conformal.predictor import ConformalPredictor
from nnfuse.conformal.quantiles import check_coverage

__all__ = ["CalibrationData", "ConformalPredictor", "check_coverage"]
