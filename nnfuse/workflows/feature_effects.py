"""Attribution of one prediction to the features, by marginalizing one feature at a time."""

from collections.abc import Callable

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array

REPLACEMENT_COUNT = 32
_MAX_BLOCKS = 128
_MAX_SAMPLE_ROWS = 2000
_MAX_BATCH_ELEMENTS = 2**22


def compute_feature_effects(
    predict: Callable[[Float64Array], Float64Array], query: Float64Array, training_values: Float64Array
) -> Float64Array:
    """Compute the output at `query` minus its mean when one feature is replaced by training values.

    The replacements are `REPLACEMENT_COUNT` evenly spaced quantiles of the feature, so categories and missing values
    keep their frequencies. Above `_MAX_BLOCKS` features, blocks of features are replaced together, and the quarter of
    the blocks with the largest absolute effects is searched recursively.

    Parameters
    ----------
    predict : callable
        Maps values of shape (n_rows, n_features) to outputs of shape (n_rows,).
    query : ndarray of shape (n_features,)
    training_values : ndarray of shape (n_training_rows, n_features)

    Returns
    -------
    ndarray of shape (n_features,)
        The effects; NaN for a feature whose block was discarded.
    """
    generator, row_count = np.random.default_rng(0), len(training_values)
    sample = np.sort(training_values[generator.choice(row_count, min(row_count, _MAX_SAMPLE_ROWS), False)], axis=0)
    quantile_indices = ((np.arange(REPLACEMENT_COUNT) + 0.5) * len(sample) / REPLACEMENT_COUNT).astype(np.int64)
    replacements = generator.permuted(sample[quantile_indices], axis=0)
    baseline = predict(query[None])[0]

    def compute_block_effects(blocks: list[Int64Array]) -> Float64Array:
        batch_size, block_effects = max(1, _MAX_BATCH_ELEMENTS // replacements.size), []
        for start in range(0, len(blocks), batch_size):
            batch = blocks[start : start + batch_size]
            values = np.tile(query, (len(batch), REPLACEMENT_COUNT, 1))
            for block_values, block in zip(values, batch, strict=True):
                block_values[:, block] = replacements[:, block]
            outputs = predict(values.reshape(-1, len(query))).reshape(len(batch), REPLACEMENT_COUNT)
            block_effects.append((baseline - outputs).mean(axis=1))
        return np.concatenate(block_effects)

    features = np.arange(len(query), dtype=np.int64)
    while len(features) > _MAX_BLOCKS:
        blocks = np.array_split(features, _MAX_BLOCKS)
        order = np.argsort(-np.abs(compute_block_effects(blocks)), kind="stable")
        features = np.concatenate([blocks[index] for index in order[: _MAX_BLOCKS // 4]])
    effects = np.full(len(query), np.nan)
    effects[features] = compute_block_effects(list(features[:, None]))
    return effects
