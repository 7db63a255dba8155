"""Calibration bins and cumulative gains of one set of predictions."""

from typing import NamedTuple

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array

_MAX_BIN_COUNT, _TARGET_ROWS_PER_BIN = 10, 20


class ReliabilityBins(NamedTuple):
    """Predictions and outcomes, averaged in quantile bins of the predictions.

    Attributes
    ----------
    row_counts, mean_predictions, mean_outcomes : ndarray of shape (n_bins,)
        In ascending order of prediction.
    """

    row_counts: Int64Array
    mean_predictions: Float64Array
    mean_outcomes: Float64Array


def compute_calibration_bins(predictions: Float64Array, outcomes: Float64Array) -> ReliabilityBins:
    """Average the predictions and the outcomes in up to ten quantile bins. Equal predictions share a bin.

    Parameters
    ----------
    predictions : ndarray of shape (n_rows,)
        Probabilities or predicted values.
    outcomes : ndarray of shape (n_rows,)
        Event indicators or actual values.

    Returns
    -------
    ReliabilityBins
    """
    bin_count = min(max(len(predictions) // _TARGET_ROWS_PER_BIN, 2), _MAX_BIN_COUNT)
    _, value_indices, value_counts = np.unique(predictions, return_inverse=True, return_counts=True)
    # Binning by mid-rank keeps a frequent value, such as probability 1, apart from its neighbors.
    mid_ranks = (value_counts.cumsum() - value_counts / 2) / len(predictions)
    bin_indices = np.unique(np.floor(mid_ranks * bin_count), return_inverse=True)[1][value_indices]
    row_counts = np.bincount(bin_indices)
    return ReliabilityBins(
        row_counts, np.bincount(bin_indices, predictions) / row_counts, np.bincount(bin_indices, outcomes) / row_counts
    )


def compute_cumulative_outcomes(
    predictions: Float64Array, outcomes: Float64Array, row_fractions: Float64Array
) -> Float64Array:
    """Sum the outcomes of the rows with the highest predictions.

    A cutoff inside a tie gets the expected sum under random tie-breaking, so the row order has no effect.

    Parameters
    ----------
    predictions, outcomes : ndarray of shape (n_rows,)
        The ranking criterion and the values to sum.
    row_fractions : ndarray of shape (n_cutoffs,)
        The fractions of the rows to select, from 0 to 1.

    Returns
    -------
    ndarray of shape (n_cutoffs,)
    """
    value_indices = np.unique(-predictions, return_inverse=True)[1]
    cumulative_rows = np.r_[0, np.bincount(value_indices).cumsum()]
    cumulative_outcomes = np.r_[0, np.bincount(value_indices, outcomes).cumsum()]
    return np.asarray(np.interp(row_fractions * len(predictions), cumulative_rows, cumulative_outcomes))
