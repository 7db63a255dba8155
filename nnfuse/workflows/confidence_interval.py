"""Confidence intervals for a score of out-of-fold predictions whose rows are dependent within clusters."""

from collections.abc import Sequence
from dataclasses import replace
from math import isfinite, sqrt

import numpy as np

from nnfuse.array_types import Int64Array
from nnfuse.scoring import Score, ScoringInput

_UPPER_PROBABILITY = 0.975
_MAX_REPLICATES, _MAX_PROBABILISTIC_REPLICATES = 100, 30
_MIN_CLUSTERS_WITHOUT_VARIANCE = 10


def compute_confidence_interval(
    score: Score, value: float, scoring_input: ScoringInput, clusterings: Sequence[Int64Array]
) -> tuple[float, float] | None:
    """Compute a 95% interval by the delete-a-group jackknife.

    A rate gets the Wilson interval for its effective sample size, which has a nonzero width at 0% and at 100%.

    Parameters
    ----------
    score : Score
        The score.
    value : float
        The reported estimate.
    scoring_input : ScoringInput
        The out-of-fold predictions.
    clusterings : sequence of ndarray of shape (n_rows,)
        Assignments of the rows to independent clusters, such as subjects or periods. Single rows are always tried.

    Returns
    -------
    tuple of float, or None
        The widest interval of any clustering; None if the score is undefined.
    """
    from scipy.special import ndtri, stdtrit

    if not isfinite(value):
        return None
    row_count, z = len(scoring_input.y_true), float(ndtri(_UPPER_PROBABILITY))
    margins, effective_size = [], float(row_count)
    for clusters in (np.arange(row_count), *clusterings):
        codes = np.unique(clusters, return_inverse=True)[1]
        replicates = _compute_replicates(score, scoring_input, codes)
        if len(replicates) < 2:
            continue
        standard_error = sqrt((len(replicates) - 1) * np.var(replicates))
        margins.append(float(stdtrit(len(replicates) - 1, _UPPER_PROBABILITY)) * standard_error)
        if standard_error > 1e-12 and 0 < value < 1:
            effective_size = min(effective_size, value * (1 - value) * (z / margins[-1]) ** 2)
        elif codes.max() + 1 >= _MIN_CLUSTERS_WITHOUT_VARIANCE:
            effective_size = min(effective_size, int(codes.max()) + 1)
    if not margins:
        return None
    if score.is_fraction and 0 <= value <= 1:
        weight = z**2 / effective_size
        margin = sqrt(weight * value * (1 - value) + weight**2 / 4)
        low, high = ((value + weight / 2 + sign * margin) / (1 + weight) for sign in (-1, 1))
        return max(0.0, min(low, value)), min(1.0, max(high, value))
    low, high = value - max(margins), value + max(margins)
    if score.import_path:
        return low, high
    return (low, min(high, 1.0)) if score.higher_is_better else (max(low, 0.0), high)


def _compute_replicates(score: Score, scoring_input: ScoringInput, codes: Int64Array) -> list[float]:
    """Divide the clusters `codes` into random parts, and return the defined scores with each part left out."""
    part_count = min(
        int(codes.max()) + 1, _MAX_PROBABILISTIC_REPLICATES if score.needs_probabilities else _MAX_REPLICATES
    )
    if part_count < 2:
        return []
    parts = (np.random.default_rng(0).permutation(int(codes.max()) + 1) % part_count)[codes]
    probabilities = scoring_input.probabilities if score.needs_probabilities else None
    replicates = [
        score.compute(
            replace(
                scoring_input,
                y_true=scoring_input.y_true[mask],
                y_pred=scoring_input.y_pred[mask],
                probabilities=None if probabilities is None else probabilities[mask],
            )
        )
        for mask in (parts != part for part in range(part_count))
    ]
    return list(filter(isfinite, replicates))
