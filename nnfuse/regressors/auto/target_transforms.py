"""Transforms of a numeric target: normalisation to positive values, and standardised Box-Cox transforms."""

from typing import Annotated, NamedTuple

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.engine.array_checks import check_condition
from nnfuse.serialization import SerializedKey

POWERS = (1.0, 0.75, 0.5, 0.25, 0.0)
"""The candidate Box-Cox powers, from linear to logarithmic."""
_MIN_LOG_LIKELIHOOD_GAIN = 3.0
"""The gain that a power below 1 needs over the linear transform. It exceeds chance gains."""
_SHIFT_FRACTION = 0.1
"""If a target is not positive, its minimum is shifted to this fraction of the mean distance from the minimum."""
_MIN_VALUE = 1e-100


class TargetNormalizer(NamedTuple):
    """The affine map `y / unit + shift`, which makes the training targets positive and of order 1.

    Attributes
    ----------
    unit : float
        The largest magnitude of a target.
    shift : float
        0 if all targets are positive, so that ratios are preserved.
    """

    unit: Annotated[float, SerializedKey("unit")]
    shift: Annotated[float, SerializedKey("shift")]

    @classmethod
    def from_targets(cls, y: Float64Array) -> "TargetNormalizer":
        """Fit the map to `y`, of shape (n_rows,)."""
        unit = float(np.abs(y).max()) or 1.0
        minimum, mean = float(y.min()) / unit, float((y / unit).mean())
        return cls(unit, 0.0 if minimum > 0 else (_SHIFT_FRACTION * (mean - minimum) or 1.0) - minimum)

    def transform(self, y: Float64Array) -> Float64Array:
        """Normalise targets."""
        return np.maximum(y / self.unit + self.shift, _MIN_VALUE)

    def inverse_transform(self, normalized: Float64Array) -> Float64Array:
        """Convert normalised predictions to the target's unit."""
        return (normalized - self.shift) * self.unit


class PowerTransform(NamedTuple):
    """A Box-Cox transform of the normalised target, standardised to mean 0 and variance 1.

    Attributes
    ----------
    power : float
        From 0 (logarithmic) to 1 (linear).
    mean, deviation : float
        The moments of the Box-Cox values.
    minimum, maximum : float
        The range of the normalised training targets.
    """

    power: Annotated[float, SerializedKey("power")]
    mean: Annotated[float, SerializedKey("mean")]
    deviation: Annotated[float, SerializedKey("deviation")]
    minimum: Annotated[float, SerializedKey("minimum")]
    maximum: Annotated[float, SerializedKey("maximum")]

    @classmethod
    def from_targets(cls, normalized: Float64Array, power: float) -> "PowerTransform":
        """Fit the transform with this `power` to the `normalized` targets, of shape (n_rows,)."""
        values = _apply_box_cox(normalized, power)
        deviation = max(float(values.std()), 1e-15)
        return cls(power, float(values.mean()), deviation, float(normalized.min()), float(normalized.max()))

    def transform(self, normalized: Float64Array) -> Float64Array:
        """Convert normalised targets to standardised values."""
        return (_apply_box_cox(normalized, self.power) - self.mean) / self.deviation

    def inverse_transform(self, standardized: Float64Array) -> Float64Array:
        """Convert standardised predictions to normalised targets.

        Outside the training range the inverse follows its tangent, so that extrapolation is never exponential.
        """
        values = standardized * self.deviation + self.mean
        clipped = values.clip(*_apply_box_cox(np.array([self.minimum, self.maximum]), self.power))
        normalized = np.maximum(clipped * self.power + 1, 0) ** (1 / self.power) if self.power else np.exp(clipped)
        extended: Float64Array = normalized + (values - clipped) * normalized ** (1 - self.power)
        return extended if self.power == 1 else np.maximum(extended, _MIN_VALUE)

    def check_fields(self) -> None:
        """Raise ValueError if a field is out of range."""
        check_condition(
            0 <= self.power <= 1 and self.deviation > 0 and 0 < self.minimum <= self.maximum,
            "a target transform needs 0 <= 'power' <= 1, 'deviation' > 0 and 0 < 'minimum' <= 'maximum'",
        )


def _apply_box_cox(values: Float64Array, power: float) -> Float64Array:
    """Return (values^power − 1) / power, or log(values) if `power` is 0."""
    return (values**power - 1) / power if power else np.log(values)


def select_transform(transforms: list[PowerTransform], squared_errors: Float64Array, normalized: Float64Array) -> int:
    """Select the transform under which a model's residuals have the highest Gaussian likelihood.

    The criterion uses residuals, so a target that is skewed only because a feature is skewed stays linear.

    Parameters
    ----------
    transforms : list[PowerTransform]
        One for each of `POWERS`.
    squared_errors : ndarray of shape (n_transforms,)
        The model's mean squared validation error on each standardised target.
    normalized : ndarray of shape (n_rows,)
        The normalised targets, for the Jacobian of each transform.

    Returns
    -------
    int
        An index into `transforms`.
    """
    powers, deviations = np.array([(transform.power, transform.deviation) for transform in transforms]).T
    log_likelihoods = (powers - 1) * np.log(normalized).sum() - len(normalized) * np.log(
        deviations * np.sqrt(squared_errors + 1e-12)
    )
    return int(np.argmax(log_likelihoods - _MIN_LOG_LIKELIHOOD_GAIN * (powers < 1)))
