"""The finite-sample quantile rule of conformal prediction."""

import math
from numbers import Real
from typing import Any

from nnfuse.exceptions import InputError

_ROUNDING_TOLERANCE = 1e-9
"""Keeps a product such as 0.55 × 100 = 55.00000000000001 from rounding up to the next integer."""


def check_coverage(coverage: Any) -> float:
    """Validate a requested coverage.

    Parameters
    ----------
    coverage : object
        The user's value.

    Returns
    -------
    float

    Raises
    ------
    InputError
        Unless `coverage` is a number strictly between 0 and 1.
    """
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise InputError(f"coverage must be a number above 0 and below 1, such as 0.9; got {coverage!r}.")
    return float(coverage)


def compute_conformal_rank(score_count: int, coverage: float) -> int:
    """Return the 1-based rank of the score that a new score exceeds with probability at most 1 − `coverage`.

    Parameters
    ----------
    score_count : int
        The number of calibration scores.
    coverage : float

    Returns
    -------
    int
        ceil(coverage × (score_count + 1)). If it exceeds `score_count`, no finite threshold has that coverage.
    """
    return max(1, math.ceil(coverage * (score_count + 1) - _ROUNDING_TOLERANCE))


def count_required_scores(coverage: float) -> int:
    """Return the smallest number of calibration scores that gives a finite threshold.

    Parameters
    ----------
    coverage : float

    Returns
    -------
    int
        ceil(coverage / (1 − coverage)): 9 for 0.9, and 99 for 0.99.
    """
    return max(1, math.ceil((coverage - _ROUNDING_TOLERANCE) / (1 - coverage)))
