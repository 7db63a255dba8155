"""The representation of centroids: the mapping between feature values, encoded rows and a metric's coordinates."""

from abc import ABC, abstractmethod

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.metrics import FittedMetric
from nnfuse.metrics.feature_statistics import MISSING_CODE, encode_one_hot
from nnfuse.metrics.minkowski import Euclidean, build_minkowski_distance_spec
from nnfuse.search import DistanceSpec


class CentroidEncoding(ABC):
    """The columns in which centroids are averaged and searched. Continuous columns precede category indices.

    Attributes
    ----------
    metric : FittedMetric
        The metric that defines the distances.
    distance_spec : DistanceSpec
        The distance between the outputs of `transform_values` and `transform_centroids`.
    continuous_count : int
        The number of continuous columns.
    has_linear_coordinates : bool
        Whether an encoded row without missing values or category indices equals its coordinates.
    """

    metric: FittedMetric
    distance_spec: DistanceSpec
    continuous_count: int
    has_linear_coordinates: bool

    @abstractmethod
    def encode_values(self, values: Float64Array) -> Float64Array:
        """Encode training rows of shape (n_rows, n_features), imputing missing values."""

    @abstractmethod
    def transform_values(self, values: Float64Array) -> Float64Array:
        """Map any rows of shape (n_rows, n_features) to coordinates."""

    @abstractmethod
    def transform_centroids(self, centroids: Float64Array) -> Float64Array:
        """Map encoded centroids of shape (n_centroids, n_columns) to coordinates."""

    @abstractmethod
    def decode_centroids(self, centroids: Float64Array) -> Float64Array:
        """Map encoded centroids to rows in the format of `metric.prepare_values`."""

    def to_feature_values(self, centroids: Float64Array) -> Float64Array:
        """Convert encoded centroids to the units and the column order of the training rows.

        Parameters
        ----------
        centroids : ndarray of shape (k, n_columns)
            Encoded centroids.

        Returns
        -------
        ndarray of shape (k, n_features)
            A nominal feature has the code of its most frequent category, or NaN if that is the missing value.
        """
        statistics = self.metric.feature_statistics
        values = np.tile(np.fmax.reduce(statistics.compact_values).astype(np.float64), (len(centroids), 1))
        if not statistics.is_empty:
            values[:, statistics.feature_indices] = self.decode_centroids(centroids)
        return np.where(statistics.nominal & (values == MISSING_CODE), np.nan, values)


class PrototypeEncoding(CentroidEncoding):
    """A centroid is a possible row: a value that `metric` compares only for equality is one of the observed values."""

    def __init__(self, metric: FittedMetric) -> None:
        statistics = metric.feature_statistics
        self.metric, self.distance_spec = metric, metric.distance_spec
        self.continuous_count = 0 if metric.is_equality_based else statistics.numeric_count
        self.has_linear_coordinates = type(metric).transform_prepared is FittedMetric.transform_prepared
        self._categories = (
            [np.unique(column) for column in statistics.impute_missing(statistics.training_values).T]
            if metric.is_equality_based
            else statistics.categories
        )
        self._all_categories = np.concatenate([np.empty(0), *self._categories])
        self._offsets = np.cumsum([0, *map(len, self._categories)])[:-1]
        self._category_coordinates = self._tabulate_coordinates() if metric.is_equality_based else None

    def _tabulate_coordinates(self) -> Float64Array:
        """Return the coordinate of every entry of `_all_categories`, for a metric with one coordinate per feature."""
        sizes = np.array([len(categories) for categories in self._categories])
        ranks = np.arange(sizes.max())[:, None]
        coordinates = self.metric.transform_prepared(self._all_categories[self._offsets + np.minimum(ranks, sizes - 1)])
        table: Float64Array = coordinates.T[(ranks < sizes).T]
        return table

    def encode_values(self, values: Float64Array) -> Float64Array:
        rows = self.metric.feature_statistics.impute_missing(self.metric.prepare_values(values))
        if self._categories:
            rows = rows.copy()
        for j, categories in enumerate(self._categories, self.continuous_count):
            rows[:, j] = np.searchsorted(categories, rows[:, j])
        return rows

    def transform_values(self, values: Float64Array) -> Float64Array:
        return self.metric.transform(values)

    def transform_centroids(self, centroids: Float64Array) -> Float64Array:
        if self._category_coordinates is not None:
            return self._look_up_categories(centroids, self._category_coordinates)
        return self.metric.transform_prepared(self.decode_centroids(centroids))

    def decode_centroids(self, centroids: Float64Array) -> Float64Array:
        return self._look_up_categories(centroids, self._all_categories)

    def _look_up_categories(self, centroids: Float64Array, table: Float64Array) -> Float64Array:
        """Return a copy of `centroids` with each rounded category index replaced by its entry in `table`."""
        rows = centroids.copy()
        if self._categories:
            indices = np.rint(centroids[:, self.continuous_count :]).astype(np.int64)
            rows[:, self.continuous_count :] = table[self._offsets + indices]
        return rows


class CategoryFractionEncoding(CentroidEncoding):
    """A centroid holds the fraction of each category, which minimizes the squared Euclidean error; a mode does not.

    Indicators are weighted by 1/√2, so that a mismatch still adds 1 to the squared distance. A binary feature has one
    indicator of weight 1. Numeric features are scaled as in `metric`.
    """

    has_linear_coordinates = True

    def __init__(self, metric: FittedMetric) -> None:
        statistics = metric.feature_statistics
        self.metric = metric
        self._indicated = [codes[1:] if len(codes) == 2 else codes for codes in statistics.categories]
        weights = np.concatenate(
            [
                1 / statistics.get_scaling(metric.scale)[1],
                *(np.full(len(codes), 1.0 if len(codes) == 1 else 0.5**0.5) for codes in self._indicated),
            ]
        )
        self.continuous_count = len(weights)
        factor = metric.distance_spec.factor if isinstance(metric, Euclidean) else 1.0
        self.distance_spec = build_minkowski_distance_spec(len(weights), 2.0)._replace(weights=weights, factor=factor)

    def encode_values(self, values: Float64Array) -> Float64Array:
        statistics = self.metric.feature_statistics
        rows, numeric_count = statistics.impute_missing(statistics.select_features(values)), statistics.numeric_count
        indicators = [encode_one_hot(rows[:, j], codes) for j, codes in enumerate(self._indicated, numeric_count)]
        return np.hstack([rows[:, :numeric_count], *indicators]) if indicators else rows

    def transform_values(self, values: Float64Array) -> Float64Array:
        return self.encode_values(values)

    def transform_centroids(self, centroids: Float64Array) -> Float64Array:
        return centroids

    def decode_centroids(self, centroids: Float64Array) -> Float64Array:
        statistics = self.metric.feature_statistics
        boundaries = np.cumsum([statistics.numeric_count, *map(len, self._indicated)])
        numeric_values, *fractions, _ = np.split(centroids, boundaries, axis=1)
        modes = [
            codes[(block[:, 0] > 0.5).astype(np.int64) if len(codes) == 2 else block.argmax(axis=1)]
            for codes, block in zip(statistics.categories, fractions, strict=True)
        ]
        return np.column_stack([numeric_values, *modes])


def build_encoding(metric: FittedMetric) -> CentroidEncoding:
    """Return the encoding of a clusterer's centroids: one-hot under a Euclidean metric, otherwise prototypes."""
    return CategoryFractionEncoding(metric) if isinstance(metric, Euclidean) else PrototypeEncoding(metric)


def embed_values(metric: FittedMetric, values: Float64Array) -> Float64Array:
    """Map rows of shape (n_rows, n_features) to Euclidean vectors: imputed, scaled as in `metric`, and one-hot."""
    encoding = CategoryFractionEncoding(metric)
    return encoding.encode_values(values) * encoding.distance_spec.weights
