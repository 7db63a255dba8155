"""Test whether a numeric feature of new rows is in a different unit than in training.

A later period, a subset of the population and a growing quantity all change a feature's magnitude. A change of unit is
inferred only if the values are outside the training range, and a known conversion maps them back onto the training
distribution. A moderate increase may also be growth, so its values must be exact multiples of the factor.
"""

from math import log, sqrt

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.data import Feature
from nnfuse.data.quality_checks import is_sentinel

_LENGTH_AND_MASS_FACTORS = (1.609, 2.205, 2.54, 3.281, 10, 16, 28.35)
_TIME_FACTORS = (7, 12, 24, 30, 52, 60)
_LARGE_FACTORS = (100, 365, 1e3, 3600, 1e4, 86_400, 1e6, 1e9)
_CONVERSIONS = [(factor, 0.0) for factor in _LENGTH_AND_MASS_FACTORS + _TIME_FACTORS] + [(1.8, 32.0), (1.0, 273.15)]
"""Pairs of a factor and an offset. The last two convert Celsius to Fahrenheit and to kelvin."""
_MAX_GROWTH_FACTOR, _MIN_LARGE_RATIO = 10, 40
"""Growth up to the first is common, so such a factor is inferred only if nearly all values left the training range."""

_MIN_VALUES, _MIN_VALUES_FOR_SHAPE = 3, 20
_MIN_OUTSIDE_FRACTION, _MOSTLY_OUTSIDE_FRACTION = 1 / 3, 0.9
_KS_CRITICAL_VALUE, _MIN_KS_TOLERANCE = 1.63, 0.1
"""The two-sample Kolmogorov-Smirnov test at the 1% level, with a minimum tolerance for drift in large samples."""
_MIN_TREND_CORRELATION, _SORTED_CORRELATION = 0.5, 0.999
_MIN_PERCENT_RATIO = 36
_MAX_DECIMALS, _ROUNDING_TOLERANCE = 6, 1e-3


def has_unit_change(feature: Feature, old: Float64Array, new: Float64Array, new_unit: str) -> bool:
    """Test whether the values of a feature are in a different unit than in training, or are a missing-value code.

    Parameters
    ----------
    feature : Feature
        The training feature.
    old : ndarray of shape (n_training,)
        A sample of its training values in row order. NaN is missing.
    new : ndarray of shape (n_new,)
        A sample of the new values.
    new_unit : str
        The unit that the new values are written with; "" for bare numbers.

    Returns
    -------
    bool
    """
    old, new = old[~np.isnan(old)], new[~np.isnan(new)]
    if feature.is_date or feature.categories or not len(new) or not len(old) or old.min() == old.max():
        return False
    if new_unit and feature.unit and new_unit.casefold() != feature.unit.casefold():
        return True
    is_far_outside = (new < old.min() - np.ptp(old)) | (new > old.max() + np.ptp(old))
    if "%" in (new_unit, feature.unit) and new_unit != feature.unit:  # With this evidence, one row suffices.
        return bool(is_far_outside.mean() > 0.5 or compute_magnitude_ratio(old, new) > _MIN_PERCENT_RATIO)
    if is_far_outside.sum() >= _MIN_VALUES and is_far_outside.mean() > 0.5 and is_sentinel(_get_median(new)):
        return True
    if is_far_outside.mean() <= 0.5:
        return _matches_conversion(old, new, _MIN_VALUES_FOR_SHAPE)
    if _matches_conversion(old, new, _MIN_VALUES):
        return True
    # The unit may change partway through the file. The other values then still follow the training distribution.
    has_unchanged_part = not is_far_outside.all() and _compute_ks_distance(old, new[~is_far_outside]) < 0.5
    return has_unchanged_part and _matches_conversion(old, new[is_far_outside], _MIN_VALUES)


@np.errstate(over="ignore", invalid="ignore")
def _matches_conversion(old: Float64Array, new: Float64Array, min_count: int) -> bool:
    """Test whether `new` cannot be a subset of `old`'s population, and is distributed like it after a conversion."""
    old_nonzero, new_nonzero = old[old != 0], new[new != 0]
    if len(new_nonzero) < min_count:
        return False
    is_outside = (new_nonzero < old_nonzero.min()) | (new_nonzero > old_nonzero.max())
    if not np.any(old % 1):
        is_outside |= new_nonzero % 1 != 0
    # For a subset, a value is outside the range of m training values in its interval with probability 1 / (m + 1).
    overlap_count = np.sum((old_nonzero >= new_nonzero.min()) & (old_nonzero <= new_nonzero.max()))
    if is_outside.mean() < _MIN_OUTSIDE_FRACTION and overlap_count * log(1 - is_outside.mean()) > log(1e-4):
        return False
    has_trend = _has_trend(old)
    latest = old_nonzero[-max(len(old_nonzero) // 10, 1) :] if has_trend else old_nonzero
    if compute_magnitude_ratio(latest, new) >= _MIN_LARGE_RATIO:
        low, high = np.quantile(np.abs(old_nonzero), [0.02, 0.98])
        magnitudes = _get_median(np.abs(new_nonzero)) * np.power.outer(_LARGE_FACTORS, [-1, 1])
        if np.any((magnitudes >= low / 1.5) & (magnitudes <= 1.5 * high)):
            return True
    if has_trend or _compute_ks_distance(old, new) < 0.5 * np.mean(new != 0):
        return False
    candidates = [(factor, new * factor + offset) for factor, offset in _CONVERSIONS]
    candidates += [
        (factor, (new - offset) / factor)
        for factor, offset in _CONVERSIONS
        if offset or _has_same_resolution(old, new / factor)
    ]
    distance, factor, converted = min(
        ((_compute_ks_distance(old, converted), factor, converted) for factor, converted in candidates),
        key=lambda match: match[:2],
    )
    is_disjoint, tolerance = (
        is_outside.mean() >= _MOSTLY_OUTSIDE_FRACTION,
        _KS_CRITICAL_VALUE * sqrt(1 / len(old) + 1 / len(new)),
    )
    if len(new) < _MIN_VALUES_FOR_SHAPE:
        return bool(factor > _MAX_GROWTH_FACTOR and distance <= tolerance and 5 * converted.std() > old.std())
    return bool(
        (is_disjoint or factor > _MAX_GROWTH_FACTOR) and distance <= max(tolerance, _MIN_KS_TOLERANCE * is_disjoint)
    )


def _has_same_resolution(old: Float64Array, converted: Float64Array) -> bool:
    """Test whether `old` is rounded to at most `_MAX_DECIMALS` decimals, and `converted` needs no more of them."""

    def is_rounded(values: Float64Array, decimals: int) -> bool:
        scaled = values * 10.0**decimals
        return bool(np.all(np.abs(scaled - np.rint(scaled)) <= _ROUNDING_TOLERANCE))

    decimals = next((count for count in range(_MAX_DECIMALS + 1) if is_rounded(old, count)), None)
    return decimals is not None and is_rounded(converted, decimals)


def _has_trend(values: Float64Array) -> bool:
    """Test whether `values` rise or fall with the row order, without being the file's sort key."""
    if len(values) < _MIN_VALUES_FOR_SHAPE:
        return False
    ranks = np.sort(values).searchsorted(values)
    return bool(_MIN_TREND_CORRELATION < abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) < _SORTED_CORRELATION)


def _compute_ks_distance(first: Float64Array, second: Float64Array) -> float:
    """Compute the Kolmogorov-Smirnov statistic, treating values within 2% of `first`'s spread as tied."""
    first, second = np.sort(first), np.sort(second)
    margin = 0.02 * np.ptp(np.quantile(first, [0.25, 0.75]))
    return max(
        float(
            np.max(np.arange(1, len(lower) + 1) / len(lower) - upper.searchsorted(lower + margin, "right") / len(upper))
        )
        for lower, upper in ((first, second), (second, first))
    )


def _get_median(values: Float64Array) -> float:
    """Return the middle element of the sorted `values`, which cannot overflow as a mean of two can."""
    return float(np.sort(values)[len(values) // 2])


def compute_magnitude_ratio(old: Float64Array, new: Float64Array) -> float:
    """Divide the larger median absolute value by the smaller, ignoring zeros and NaN; 1 if a sample has no others."""
    samples = [magnitudes[magnitudes > 0] for magnitudes in (np.abs(old), np.abs(new))]
    if not all(map(len, samples)):
        return 1.0
    smaller, larger = sorted(map(_get_median, samples))
    return larger / smaller
