"""Compute scores from predicted classes.

Each function is the `compute` of a Score: it takes a ScoringInput and returns a float, NaN where undefined.
"""

from math import sqrt

import numpy as np

from nnfuse.scoring.base import Score, ScoringInput, divide_or_nan


def _compute_accuracy(inputs: ScoringInput) -> float:
    """Compute the fraction of rows that are predicted correctly."""
    return int(np.count_nonzero(inputs.y_true == inputs.y_pred)) / len(inputs.y_true)


ACCURACY = Score("accuracy", "accuracy", _compute_accuracy, is_fraction=True)


def _compute_balanced_accuracy(inputs: ScoringInput) -> float:
    """Compute the mean recall of the classes in `y_true`."""
    return float(inputs.recalls.sum()) / len(inputs.recalls)


BALANCED_ACCURACY = Score("balanced_accuracy", "balanced accuracy", _compute_balanced_accuracy, is_fraction=True)


def _compute_f1(inputs: ScoringInput) -> float:
    """Compute the harmonic mean of the positive class's precision and recall."""
    confusion = inputs.binary_confusion
    return divide_or_nan(
        2 * confusion.true_positives,
        2 * confusion.true_positives + confusion.false_negatives + confusion.false_positives,
    )


F1 = Score("f1", "F1", _compute_f1, uses_positive_class=True)


def _compute_f1_macro(inputs: ScoringInput) -> float:
    """Compute the mean F1 of the classes in `y_true` or `y_pred`."""
    denominators = inputs.support + inputs.predicted_counts
    return float(np.mean(2 * inputs.correct_counts[denominators > 0] / denominators[denominators > 0]))


F1_MACRO = Score("f1_macro", "macro F1", _compute_f1_macro)


def _compute_g_mean(inputs: ScoringInput) -> float:
    """Compute the geometric mean of the recalls of the classes in `y_true` (Kubat and Matwin, 1997)."""
    return float(np.exp(np.log(inputs.recalls).mean())) if inputs.recalls.all() else 0.0


G_MEAN = Score("g_mean", "G-mean", _compute_g_mean, is_fraction=True)


def _compute_kappa(inputs: ScoringInput) -> float:
    """Compute Cohen's kappa, which is undefined if `y_true` and `y_pred` all hold the same class."""
    max_agreement = len(inputs.y_true) ** 2 - float((inputs.support * inputs.predicted_counts).sum())
    return divide_or_nan(inputs.agreement_beyond_chance, max_agreement)


KAPPA = Score("kappa", "kappa", _compute_kappa)


def _compute_mcc(inputs: ScoringInput) -> float:
    """Compute the Matthews correlation in Gorodkin's multiclass form; 0 if `y_true` or `y_pred` is constant."""
    pair_count = len(inputs.y_true) ** 2
    variance_product = float(
        (pair_count - (inputs.support**2).sum()) * (pair_count - (inputs.predicted_counts**2).sum())
    )
    return inputs.agreement_beyond_chance / sqrt(variance_product) if variance_product else 0.0


MCC = Score("mcc", "MCC", _compute_mcc)


def _compute_precision(inputs: ScoringInput) -> float:
    """Compute TP / (TP + FP); 0 if there are positive rows but no positive prediction."""
    confusion = inputs.binary_confusion
    return divide_or_nan(
        confusion.true_positives, (confusion.true_positives + confusion.false_positives) or confusion.false_negatives
    )


PRECISION = Score("precision", "precision", _compute_precision, uses_positive_class=True, is_fraction=True)


def _compute_recall(inputs: ScoringInput) -> float:
    """Compute TP / (TP + FN)."""
    confusion = inputs.binary_confusion
    return divide_or_nan(confusion.true_positives, confusion.true_positives + confusion.false_negatives)


RECALL = Score("recall", "recall", _compute_recall, uses_positive_class=True, is_fraction=True)


def _compute_specificity(inputs: ScoringInput) -> float:
    """Compute TN / (TN + FP)."""
    confusion = inputs.binary_confusion
    return divide_or_nan(confusion.true_negatives, confusion.true_negatives + confusion.false_positives)


SPECIFICITY = Score("specificity", "specificity", _compute_specificity, uses_positive_class=True, is_fraction=True)
