"""The MLP's training losses: log loss for classes, and squared error for numeric targets."""

from abc import ABC, abstractmethod

import numpy as np

from nnfuse.array_types import Float32Array, Float64Array, Int64Array
from nnfuse.classifiers.auto.mlp.inputs import ClassFrequencyEncoder, TargetEncoder, TargetMeanEncoder
from nnfuse.voting.vote import compute_softmax

_MIN_PROBABILITY = 1e-4
"""Clips the validation loss, so that one outlier cannot trigger early stopping."""


class MlpLoss(ABC):
    """The parts of MLP training that depend on the task.

    Attributes
    ----------
    targets : ndarray of shape (n_rows, n_outputs)
        The expected prediction for each training row.
    is_log_loss : bool
        Selects the output gradient in `run_backward_pass`.
    round_multiplier : int
        Multiplies the maximum number of training rounds.
    """

    targets: Float32Array
    is_log_loss: bool
    round_multiplier: int

    @property
    def output_count(self) -> int:
        """The number of MLP outputs, without padding."""
        return int(self.targets.shape[1])

    @abstractmethod
    def compute_initial_outputs(self, row_indices: Int64Array) -> Float64Array:
        """Return the best constant outputs for the rows at `row_indices`, of shape (n_outputs,)."""

    @abstractmethod
    def compute_mean_loss(self, outputs: Float64Array, row_indices: Int64Array) -> float:
        """Return the mean loss of `outputs`, of shape (n_selected, n_outputs), on the rows at `row_indices`."""

    @abstractmethod
    def compute_regularization_factor(self, validation_loss: float) -> float:
        """Return the multiplier of dropout and weight decay, given the lowest `validation_loss` so far."""

    @abstractmethod
    def tune_target_encoder(
        self, feature: int, column: Float64Array, knots: Float64Array, folds: Int64Array
    ) -> tuple[TargetEncoder, float]:
        """Return one feature's encoder and its log likelihood gain. See `TargetEncoder` for the parameters."""


class LogLoss(MlpLoss):
    """The log loss of a softmax over the classes.

    Parameters
    ----------
    labels : ndarray of shape (n_rows,)
    n_classes : int
    """

    is_log_loss, round_multiplier = True, 1

    def __init__(self, labels: Int64Array, n_classes: int) -> None:
        self._labels = labels
        self.targets = (labels[:, None] == np.arange(n_classes)).astype(np.float32)

    def compute_initial_outputs(self, row_indices: Int64Array) -> Float64Array:
        """Return the smoothed log class counts."""
        log_counts: Float64Array = np.log(np.bincount(self._labels[row_indices], minlength=self.output_count) + 0.5)
        return log_counts

    def compute_mean_loss(self, outputs: Float64Array, row_indices: Int64Array) -> float:
        """Return the mean clipped log loss."""
        probabilities = compute_softmax(outputs)[np.arange(len(row_indices)), self._labels[row_indices]]
        return float(-np.log(probabilities.clip(_MIN_PROBABILITY)).mean())

    def compute_regularization_factor(self, validation_loss: float) -> float:
        """Return 1."""
        return 1.0

    def tune_target_encoder(
        self, feature: int, column: Float64Array, knots: Float64Array, folds: Int64Array
    ) -> tuple[TargetEncoder, float]:
        """Return an encoder of class frequencies, and its gain."""
        encoder = ClassFrequencyEncoder(feature, column, knots, self._labels, self.output_count)
        return encoder, encoder.select_smoothing(folds)


class SquaredLoss(MlpLoss):
    """The squared error of one output per target column.

    Parameters
    ----------
    targets : ndarray of shape (n_rows, n_outputs)
        Columns with mean 0 and variance 1.
    additive_residuals : ndarray of shape (n_rows, n_outputs)
        The residuals of an additive model, which are used only to select the target-encoded features.
    """

    is_log_loss = False
    round_multiplier = 3  # on nearly noise-free targets, the error keeps falling for longer than a log loss does

    def __init__(self, targets: Float64Array, additive_residuals: Float64Array) -> None:
        self.targets = np.ascontiguousarray(targets, np.float32)
        self._residuals = additive_residuals.astype(np.float32)

    def compute_initial_outputs(self, row_indices: Int64Array) -> Float64Array:
        """Return the mean targets."""
        means: Float64Array = self.targets[row_indices].mean(axis=0, dtype=np.float64)
        return means

    def compute_mean_loss(self, outputs: Float64Array, row_indices: Int64Array) -> float:
        """Return the mean squared error."""
        return float(((outputs - self.targets[row_indices]) ** 2).mean())

    def compute_regularization_factor(self, validation_loss: float) -> float:
        """Return the validation RMSE, at most 1, so that regularisation is proportional to the noise level."""
        return float(min(validation_loss, 1.0) ** 0.5)

    def tune_target_encoder(
        self, feature: int, column: Float64Array, knots: Float64Array, folds: Int64Array
    ) -> tuple[TargetEncoder, float]:
        """Return an encoder of target means, and its gain.

        A numeric feature's values must also predict the additive model's residuals. A slope within a bin, or a
        correlated feature, gives a gain on the targets although the encoding would add only noise.
        """
        encoder = TargetMeanEncoder(feature, column, knots, self.targets)
        gain = encoder.select_smoothing(folds)
        if len(knots) and gain > 0:
            gain = min(gain, TargetMeanEncoder(feature, column, knots, self._residuals).select_smoothing(folds))
        return encoder, gain
