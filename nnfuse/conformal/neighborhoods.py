"""Summaries of the nearest training rows, computed identically for calibration rows and for new rows."""

from collections.abc import Callable

import numpy as np

from nnfuse.array_types import CompactArray, Float64Array, Int64Array
from nnfuse.data.table import TrainingSet, as_kernel_input
from nnfuse.engine import Model
from nnfuse.engine.cache import FitContext
from nnfuse.engine.explanation import PointToRowMapper
from nnfuse.search import EMPTY_INDICES, run_in_batches

NeighborSummary = Callable[[slice, Int64Array, Float64Array], Float64Array]
"""Maps a batch of queries, with its neighbors' rows and distances of shape (n_batch, k), to a row for each query."""


class NeighborhoodSearch:
    """A neighbor search among given rows, under a fitted model's metric and learned feature weights.

    Parameters
    ----------
    model : Model
        Defines the distance. It must accept the features of `training`.
    training : TrainingSet
        The rows to index: the model's training rows, or those of one fold.
    k : int
        The number of neighbors; reduced to the number of rows if necessary.
    """

    def __init__(self, model: Model, training: TrainingSet, k: int) -> None:
        self._row_count, self._k = len(training), min(k, len(training))
        context = FitContext(training, self._k)
        self._search = model.method.learner.build_search_function(model, context)
        self._row_mapper = PointToRowMapper(context)

    def summarize_neighbors(self, values: CompactArray, summarize: NeighborSummary, column_count: int) -> Float64Array:
        """Search in batches, and reduce each query's neighbors to a vector.

        Parameters
        ----------
        values : ndarray of shape (n_queries, n_features)
        summarize : callable
            Receives neighbors in ascending order of distance.
        column_count : int
            The length of each vector.

        Returns
        -------
        ndarray of shape (n_queries, column_count)
        """
        summaries = np.empty((len(values), column_count))

        def summarize_batch(batch: slice) -> None:
            neighbors = self._search(as_kernel_input(values[batch]), self._k, EMPTY_INDICES)
            summaries[batch] = summarize(batch, *self._row_mapper.list_nearest_rows(neighbors, self._k))

        run_in_batches(summarize_batch, len(values), max(self._k, column_count), self._row_count)
        return summaries
