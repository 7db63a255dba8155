"""Stacking weights, fitted on validation rows.

Classification uses log-linear pooling: a softmax of the members' weighted log probabilities. Regression uses a
weighted mean of their predictions.
"""

import numpy as np

from nnfuse.array_types import BoolArray, Float64Array, Int64Array
from nnfuse.voting.vote import compute_softmax

_EQUAL_WEIGHT_PENALTY = 2.0
"""With few validation rows, differences between members are noise, and equal weights do best."""
_L2_PENALTY = 0.02
"""Keeps the weights finite when no validation row is misclassified."""
_MAX_DESIGN_EFFECT = 25
"""A larger group, such as a time period, carries more information than one independent row."""
_MAX_ITERATIONS, _LOSS_TOLERANCE = 12, 1e-3
_SQUARED_WEIGHT_PENALTY = 20.0
"""Shrinks regression weights towards equality, in multiples of the best member's mean squared error."""


def append_class_prior(log_probabilities: Float64Array, log_class_counts: Float64Array) -> Float64Array:
    """Append the class prior as a last member.

    Parameters
    ----------
    log_probabilities : ndarray of shape (n_members, n_queries, n_classes)
    log_class_counts : ndarray of shape (n_classes,)

    Returns
    -------
    ndarray of shape (n_members + 1, n_queries, n_classes)
    """
    return np.concatenate([log_probabilities, np.broadcast_to(log_class_counts, (1, *log_probabilities.shape[1:]))])


def combine_log_probabilities(
    weights: Float64Array, log_probabilities: Float64Array, class_sizes: Int64Array
) -> Float64Array:
    """Combine the members' log probabilities by weighted sum and softmax.

    Parameters
    ----------
    weights : ndarray of shape (n_members + 1,)
    log_probabilities : ndarray of shape (n_members + 1, n_queries, n_classes)
    class_sizes : ndarray of shape (n_classes,)
        A class with no training rows gets probability 0.

    Returns
    -------
    ndarray of shape (n_queries, n_classes)
    """
    return compute_softmax(np.where(class_sizes > 0, np.einsum("m,mqc->qc", weights, log_probabilities), -np.inf))


def estimate_design_effect(groups: Int64Array) -> float:
    """Estimate how many grouped rows are equivalent to one independent row.

    Parameters
    ----------
    groups : ndarray of shape (n_rows,)

    Returns
    -------
    float
        The mean group size, capped at `_MAX_DESIGN_EFFECT`. This treats the rows of a group as near-duplicates.
    """
    return min(len(groups) / len(np.unique(groups)), _MAX_DESIGN_EFFECT)


def fit_stacking_weights(
    log_probabilities: Float64Array,
    labels: Int64Array,
    class_sizes: Int64Array,
    smoothing_terms: Float64Array,
    design_effect: float = 1.0,
    optimism: Float64Array | None = None,
) -> Float64Array:
    """Find the non-negative weights that minimise the penalised log loss, by Newton's method.

    Parameters
    ----------
    log_probabilities : ndarray of shape (n_members + 1, n_rows, n_classes)
        Out-of-fold predictions, with the class prior last.
    labels : ndarray of shape (n_rows,)
    class_sizes : ndarray of shape (n_classes,)
    smoothing_terms : ndarray of shape (n_members,)
        Each member's additive smoothing.
    design_effect : float
        Multiplies the quadratic penalty, which shrinks the members' weights towards equality.
    optimism : ndarray of shape (n_members,), optional
        How much lower each member's summed loss is on these rows than it would be on new rows.

    Returns
    -------
    ndarray of shape (n_members + 1,)
    """
    linear_penalty = np.zeros(len(log_probabilities)) if optimism is None else np.append(optimism, 0)
    member_count = len(log_probabilities) - 1
    penalty_matrix = np.eye(member_count + 1) * _L2_PENALTY
    penalty_matrix[:member_count, :member_count] += _EQUAL_WEIGHT_PENALTY * (np.eye(member_count) - 1 / member_count)
    # Less smoothing gives a wider range of log probabilities, and so equal influence at a smaller weight.
    member_scales = np.sqrt(np.log(smoothing_terms) / np.log(smoothing_terms.max()))
    penalty_matrix[:member_count, :member_count] *= np.outer(member_scales, member_scales)
    penalty_matrix[member_count, member_count] = 1.0  # the members already reflect the class prior
    penalty_matrix *= design_effect
    flattened = log_probabilities.reshape(len(log_probabilities), -1)
    true_class_indices = (np.arange(len(labels)), labels)

    def compute_loss(weights: Float64Array) -> float:
        penalty = weights @ penalty_matrix @ weights / 2 + linear_penalty @ weights
        return float(
            penalty
            - np.log(
                combine_log_probabilities(weights, log_probabilities, class_sizes)[true_class_indices] + 1e-300
            ).sum()
        )

    weights = np.append(np.full(member_count, 1.5 / member_count), 0.0)
    best_loss = compute_loss(weights)
    for _ in range(_MAX_ITERATIONS):
        probabilities = combine_log_probabilities(weights, log_probabilities, class_sizes)
        expected = np.einsum("mqc,qc->mq", log_probabilities, probabilities)
        gradient = (
            (expected - log_probabilities[:, *true_class_indices]).sum(axis=1)
            + penalty_matrix @ weights
            + linear_penalty
        )
        hessian = (flattened * probabilities.ravel()) @ flattened.T - expected @ expected.T + penalty_matrix
        step = _solve_non_negative_quadratic(hessian, hessian @ weights - gradient) - weights
        while (new_loss := compute_loss(weights + step)) > best_loss and np.abs(step).max() > 1e-6:
            step /= 2
        weights, improvement, best_loss = weights + step, best_loss - new_loss, new_loss
        if improvement < _LOSS_TOLERANCE:
            break
    return weights


def fit_mean_weights(
    errors: Float64Array, design_effect: float, is_optimistic: BoolArray, optimism: float
) -> Float64Array:
    """Find the non-negative weights with sum 1 that minimise the penalised squared error of a weighted mean.

    Parameters
    ----------
    errors : ndarray of shape (n_members, n_rows)
        Out-of-fold errors. The first member predicts the mean target, and its weight is not penalised.
    design_effect : float
        Multiplies the quadratic penalty.
    is_optimistic : ndarray of shape (n_members,)
        The members that were early-stopped on these rows.
    optimism : float
        How much higher their summed log likelihood is on these rows than it would be on new rows.

    Returns
    -------
    ndarray of shape (n_members,)
    """
    products = errors @ errors.T
    products /= max(products.diagonal().min(), 1e-10 * products[0, 0], 1e-300) / errors.shape[1]
    penalties = np.append(1e-6, np.full(len(errors) - 1, _SQUARED_WEIGHT_PENALTY * design_effect))
    hessian = products + np.diag(penalties) + 2 * optimism * np.outer(is_optimistic, is_optimistic)
    # The minimum of w·hessian·w on the simplex is proportional to this problem's solution.
    weights = _solve_non_negative_quadratic(hessian, np.ones(len(errors)))
    return weights / float(weights.sum())


def _solve_non_negative_quadratic(hessian: Float64Array, target: Float64Array) -> Float64Array:
    """Return the x ≥ 0 that minimises x·hessian·x / 2 − target·x, by Murty's pivoting."""
    is_free = np.ones(len(target), np.bool_)
    for _ in range(2 ** len(target)):
        x = np.zeros(len(target))
        x[is_free] = np.linalg.solve(hessian[np.ix_(is_free, is_free)], target[is_free])
        violations = np.flatnonzero(np.where(is_free, x < 0, hessian @ x - target < -1e-9))
        if len(violations) == 0:
            break
        is_free[violations[0]] ^= True
    return np.maximum(x, 0)
