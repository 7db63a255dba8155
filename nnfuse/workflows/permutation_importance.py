"""Permutation feature importance on held-out rows, for any method."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.data import Table
from nnfuse.data.quality_checks import sample_row_indices
from nnfuse.engine import MethodSpec, Predictor
from nnfuse.experiment.dataset import Dataset
from nnfuse.persistence.model_file import SavedModel

_MAX_ROWS, _MAX_REPEATS, _MAX_PREDICTIONS = 2000, 5, 60_000
_MAX_FEATURE_BLOCKS = 200
"""More features than this are permuted in this many blocks of adjacent columns."""
_NORMAL_QUANTILE = 1.96


@dataclass(frozen=True, eq=False)
class PermutationImportance:
    """The increase in loss when a feature's values are permuted among held-out rows.

    The loss is the Brier score, summed over the classes, or the absolute error for regression.

    Attributes
    ----------
    names : sequence of str
        The name of each feature or block of features.
    loss_increases, margins : ndarray of shape (n_names,)
        The mean increase, and the half-width of its 95% interval over the rows.
    baseline_loss : float
        The mean loss without a permutation.
    row_count : int
        The number of rows predicted.
    """

    names: Sequence[str]
    loss_increases: Float64Array
    margins: Float64Array
    baseline_loss: float
    row_count: int


def compute_cv_importance(method: MethodSpec, dataset: Dataset, *, seed: int, score: str) -> PermutationImportance:
    """Refit `method` on as many folds as the row limit requires, and permute features among their test rows.

    Parameters
    ----------
    method : MethodSpec
        The method, with its tuning candidates.
    dataset : Dataset
        The rows and their splits. The last folds are used, because time-ordered ones have the most training rows.
    seed : int
        The seed of each fit.
    score : str
        The score that tuning optimizes.

    Returns
    -------
    PermutationImportance
    """
    splits, remaining_count = dataset.task_data.splits, _get_row_limit(dataset.table)
    rows_by_fold: dict[int, Int64Array] = {}
    for fold in reversed(range(splits.n_folds)):
        if remaining_count > 0:
            test_indices = splits.get_test_indices(0, fold)
            rows_by_fold[fold] = test_indices[sample_row_indices(len(test_indices), remaining_count)]
            remaining_count -= len(test_indices)

    def fit_predictors() -> Iterator[Predictor]:
        for fold in rows_by_fold:
            training = dataset.task_data.training.select_rows(splits.get_train_indices(0, fold))
            yield Predictor.fit(method, training, seed=seed, score=score)

    return _compute_importance(dataset.table, list(rows_by_fold.values()), fit_predictors())


def compute_test_importance(saved_model: SavedModel, table: Table) -> PermutationImportance:
    """Permute features among a sample of the rows of a labeled test table.

    Parameters
    ----------
    saved_model : SavedModel
        The fitted model.
    table : Table
        Rows with the model's features and target.

    Returns
    -------
    PermutationImportance
    """
    rows = sample_row_indices(len(table.target), _get_row_limit(table))
    predictor = saved_model.get_predictor({name: column[rows] for name, column in table.identifiers.items()})
    return _compute_importance(table, [rows], [predictor])


def _get_row_limit(table: Table) -> int:
    """Return the maximum number of held-out rows, which decreases with the feature count."""
    return min(_MAX_ROWS, _MAX_PREDICTIONS // min(len(table.features), _MAX_FEATURE_BLOCKS))


def _compute_importance(
    table: Table, row_batches: Sequence[Int64Array], predictors: Iterable[Predictor]
) -> PermutationImportance:
    """Predict each of `row_batches` with its predictor.

    Values are permuted across all batches, because a feature may be constant within a grouped fold.
    """
    blocks = np.array_split(np.arange(len(table.features)), min(len(table.features), _MAX_FEATURE_BLOCKS))
    rows, generator = np.concatenate(row_batches), np.random.default_rng(0)
    repeat_count = min(max(_MAX_PREDICTIONS // (len(blocks) * len(rows)), 1), _MAX_REPEATS)
    source_rows = np.array([generator.permutation(rows) for _ in range(repeat_count)])
    baseline_losses, increases, start = np.empty(len(rows)), np.zeros((len(blocks), len(rows))), 0
    for batch_rows, predictor in zip(row_batches, predictors, strict=True):
        batch = slice(start, start + len(batch_rows))
        values, y_true, start = table.as_float64[batch_rows], table.target.y[batch_rows], batch.stop
        baseline_losses[batch] = _compute_losses(predictor, values, y_true)
        for block_index, columns in enumerate(blocks):
            for batch_source_rows in source_rows[:, batch]:
                permuted_values = values.copy()
                permuted_values[:, columns] = table.as_float64[np.ix_(batch_source_rows, columns)]
                losses = _compute_losses(predictor, permuted_values, y_true)
                increases[block_index, batch] += (losses - baseline_losses[batch]) / repeat_count
    names = [
        " to ".join(table.features[index].name for index in sorted({columns[0], columns[-1]})) for columns in blocks
    ]
    margins = _NORMAL_QUANTILE * increases.std(axis=1) / np.sqrt(max(len(rows) - 1, 1))
    return PermutationImportance(names, increases.mean(axis=1), margins, float(baseline_losses.mean()), len(rows))


def _compute_losses(predictor: Predictor, values: Float64Array, y_true: Float64Array | Int64Array) -> Float64Array:
    """Compute each row's Brier score or absolute error. A class that the model lacks has probability 0."""
    if predictor.training.target.task == "regression":
        return np.asarray(np.abs(predictor.predict(values) - y_true))
    probabilities = predictor.predict_proba(values)
    is_true_class = y_true[:, None] == np.arange(probabilities.shape[1])
    return np.asarray(((probabilities - is_true_class) ** 2).sum(axis=1) + ~is_true_class.any(axis=1))
