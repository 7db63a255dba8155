"""The inner cross-validation folds on which `auto` fits its embeddings and stacking weights."""

from typing import NamedTuple

import numpy as np

from nnfuse.array_types import Int64Array
from nnfuse.data.table import TrainingSet
from nnfuse.model_selection.fold_assignment import assign_folds

MAX_SMALL_DATASET_ROWS = 1000
"""Up to this many rows, fewer folds and smaller MLPs keep the fit interactive."""
MAX_MEDIUM_DATASET_ROWS = 10_000
"""Above this many rows, the MLPs provide most of the accuracy and get most of the training time."""
_TARGET_VALIDATION_ROWS = 4000
"""The validation rows needed for stacking. More would cost searches and barely change the few weights."""


class InnerFold(NamedTuple):
    """One inner split. No group is in both sets, and both are shuffled, so any prefix is a random sample.

    Attributes
    ----------
    train_indices : ndarray of shape (n_train,)
    validation_indices : ndarray of shape (n_validation,)
    """

    train_indices: Int64Array
    validation_indices: Int64Array


class FoldGroup(NamedTuple):
    """Folds that are held out together. The MLPs benefit from many folds; other embeddings are fitted once a group.

    Attributes
    ----------
    train_indices : ndarray of shape (n_train,)
        The rows that are in none of the group's validation sets.
    validation_indices_by_fold : dict[int, Int64Array]
        The rows used for stacking, by fold index.
    """

    train_indices: Int64Array
    validation_indices_by_fold: dict[int, Int64Array]


def make_inner_folds(training: TrainingSet, generator: np.random.Generator) -> list[InnerFold]:
    """Split the training set into stratified folds that keep groups together.

    More folds give more MLPs to average, each trained on more rows. Large data sets gain less from that and cost
    more.

    Parameters
    ----------
    training : TrainingSet
    generator : np.random.Generator
        Assigns the folds and shuffles the rows.

    Returns
    -------
    list[InnerFold]
        Up to 3, 9 or 5 folds for a small, medium or large data set.
    """
    fold_count = 3 if len(training) <= MAX_SMALL_DATASET_ROWS else 9 if len(training) <= MAX_MEDIUM_DATASET_ROWS else 5
    fold_ids = assign_folds(training.target.strata, training.groups, fold_count, generator)
    shuffled_indices = generator.permutation(len(training))
    validation_masks = [fold_ids[shuffled_indices] == fold for fold in np.unique(fold_ids)]
    return [
        InnerFold(
            shuffled_indices[~is_validation] if len(validation_masks) > 1 else shuffled_indices,
            shuffled_indices[is_validation],
        )
        for is_validation in validation_masks
    ]  # a single fold is in both sets


def group_folds(folds: list[InnerFold]) -> list[FoldGroup]:
    """Combine six or more folds into three groups. With fewer, each fold is a group.

    Parameters
    ----------
    folds : list[InnerFold]

    Returns
    -------
    list[FoldGroup]
        Groups that cover every fold or, for a large data set, enough to reach `_TARGET_VALIDATION_ROWS`.
    """
    group_count = len(folds) if len(folds) < 6 else 3
    fold_groups, validation_count, row_count = list[FoldGroup](), 0, sum(len(fold.validation_indices) for fold in folds)
    while len(fold_groups) < group_count and (
        validation_count < _TARGET_VALIDATION_ROWS or row_count <= MAX_MEDIUM_DATASET_ROWS
    ):
        first_fold, *other_folds = fold_indices = range(len(fold_groups), len(folds), group_count)
        train_indices = folds[first_fold].train_indices
        for other_fold in other_folds:
            train_indices = train_indices[~np.isin(train_indices, folds[other_fold].validation_indices)]
        fold_groups.append(
            FoldGroup(
                train_indices,
                {
                    fold_index: folds[fold_index].validation_indices[: 2 * _TARGET_VALIDATION_ROWS]
                    for fold_index in fold_indices
                },
            )
        )
        validation_count += sum(map(len, fold_groups[-1].validation_indices_by_fold.values()))
    return fold_groups
