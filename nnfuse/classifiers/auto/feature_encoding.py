"""Unsupervised encoding of numeric, nominal and missing values as real coordinates."""

from typing import Annotated, NamedTuple

import numpy as np

from nnfuse.array_types import Float64Array, Int64Array, interpolate_linear
from nnfuse.classifiers.auto.serialization import check_array_shape, check_index_range
from nnfuse.engine.array_checks import check_condition
from nnfuse.metrics.feature_statistics import MISSING_CODE, FeatureStatistics, encode_one_hot
from nnfuse.serialization import SerializedKey


class OneHotEncoding(NamedTuple):
    """The one-hot encoding of a nominal feature.

    Attributes
    ----------
    feature : int
        The column index.
    categories : ndarray of shape (n_categories,)
        The category codes that get a coordinate.
    scale : float
        The coordinate's value for a matching row. Other rows get 0.
    """

    feature: Annotated[int, SerializedKey("feature")]
    categories: Annotated[Float64Array, SerializedKey("categories")]
    scale: Annotated[float, SerializedKey("height")]


class FeatureEncoder(NamedTuple):
    """Encodes a numeric feature as the mean of its z-score and standardised rank, and a nominal one as one-hot.

    The rank reduces the effect of skew and outliers. A missing number is imputed with the median, and a missing
    category is a separate category.

    Attributes
    ----------
    numeric_features : ndarray of shape (n_numeric,)
        The column indices of the non-constant numeric features.
    medians, means, inverse_deviations : ndarray of shape (n_numeric,)
        Training statistics; the last is 1 / standard deviation.
    max_z_score : float
        The magnitude at which z-scores are clipped.
    rank_knots, ranks : ndarray of shape (n_numeric, n_knots)
        Quantiles, and the standardised ranks that are interpolated between them.
    one_hot_encodings : tuple[OneHotEncoding, ...]
        One for each non-constant nominal feature.
    """

    numeric_features: Annotated[Int64Array, SerializedKey("numbers")]
    medians: Annotated[Float64Array, SerializedKey("medians")]
    means: Annotated[Float64Array, SerializedKey("means")]
    inverse_deviations: Annotated[Float64Array, SerializedKey("inverse_deviations")]
    max_z_score: Annotated[float, SerializedKey("farthest_score")]
    rank_knots: Annotated[Float64Array, SerializedKey("rank_knots")]
    ranks: Annotated[Float64Array, SerializedKey("ranks")]
    one_hot_encodings: Annotated[tuple[OneHotEncoding, ...], SerializedKey("indicators")]

    @property
    def width(self) -> int:
        """The number of encoded coordinates."""
        return len(self.numeric_features) + sum(len(one_hot.categories) for one_hot in self.one_hot_encodings)

    def transform(self, values: Float64Array) -> "EncodedRows":
        """Encode rows.

        Parameters
        ----------
        values : ndarray of shape (n_rows, n_features)
            Raw values, with NaN for missing ones.

        Returns
        -------
        EncodedRows
            With the numeric coordinates first.
        """
        coordinates, start = np.empty((len(values), self.width)), len(self.numeric_features)
        imputed = self._impute_numeric(values)
        for j, column in enumerate(imputed.T):
            coordinates[:, j] = interpolate_linear(column, self.rank_knots[j], self.ranks[j])
        coordinates[:, :start] += self._standardize_inplace(imputed)
        coordinates[:, :start] /= 2
        for feature, categories, scale in self.one_hot_encodings:
            coordinates[:, start : start + len(categories)] = (
                encode_one_hot(get_category_codes(values, feature), categories) * scale
            )
            start += len(categories)
        return EncodedRows(self, values, coordinates)

    def compute_z_scores(self, values: Float64Array) -> Float64Array:
        """Return the imputed, clipped z-scores of raw `values`, of shape (n_rows, n_numeric)."""
        return self._standardize_inplace(self._impute_numeric(values))

    def check_fields(self, n_features: int) -> None:
        """Raise ValueError if the shapes are inconsistent or a feature index is not below `n_features`."""
        check_array_shape(self.numeric_features, (None,), "numbers")
        check_array_shape(self.rank_knots, (len(self.numeric_features), None), "rank_knots")
        check_array_shape(self.ranks, self.rank_knots.shape, "ranks")
        check_array_shape(self.medians, self.numeric_features.shape, "medians")
        check_array_shape(self.means, self.numeric_features.shape, "means")
        check_array_shape(self.inverse_deviations, self.numeric_features.shape, "inverse_deviations")
        for one_hot in self.one_hot_encodings:
            check_array_shape(one_hot.categories, (None,), "categories")
        features = np.append(self.numeric_features, [one_hot.feature for one_hot in self.one_hot_encodings])
        check_index_range(features, n_features, "an encoded feature index")
        check_condition(self.width and self.ranks.shape[1], "the feature encoder has no coordinates or no rank knots")

    def _impute_numeric(self, values: Float64Array) -> Float64Array:
        """Return a copy of the numeric columns, with medians for missing values."""
        numeric_values = values.take(self.numeric_features, axis=1)
        np.copyto(numeric_values, self.medians, where=np.isnan(numeric_values))
        return numeric_values

    def _standardize_inplace(self, imputed: Float64Array) -> Float64Array:
        """Convert imputed numeric columns to clipped z-scores in place."""
        imputed -= self.means
        with np.errstate(over="ignore"):
            imputed *= self.inverse_deviations
        return imputed.clip(-self.max_z_score, self.max_z_score, out=imputed)


class EncodedRows(NamedTuple):
    """Rows in raw and encoded form.

    Attributes
    ----------
    encoder : FeatureEncoder
        The encoder that produced `coordinates`.
    values : ndarray of shape (n_rows, n_features)
    coordinates : ndarray of shape (n_rows, n_coordinates)
    """

    encoder: FeatureEncoder
    values: Float64Array
    coordinates: Float64Array

    def select_rows(self, row_indices: Int64Array) -> "EncodedRows":
        """Return the rows at `row_indices`."""
        return EncodedRows(self.encoder, self.values[row_indices], self.coordinates[row_indices])

    def get_z_score_coordinates(self) -> Float64Array:
        """Return the coordinates with plain z-scores for numeric features, which preserves linear relations."""
        return np.hstack(
            [self.encoder.compute_z_scores(self.values), self.coordinates[:, len(self.encoder.numeric_features) :]]
        )


def get_category_codes(values: Float64Array, feature: int) -> Float64Array:
    """Return a nominal feature's category codes.

    Parameters
    ----------
    values : ndarray of shape (n_rows, n_features)
    feature : int
        The column index.

    Returns
    -------
    ndarray of shape (n_rows,)
        With `MISSING_CODE` for missing values.
    """
    return np.where(np.isnan(values[:, feature]), MISSING_CODE, values[:, feature])


def fit_feature_encoder(
    statistics: FeatureStatistics,
    knot_count: int = 65,
    max_categories: int = 48,
    category_distance: float = 1.6,
    max_z_score: float = 30.0,
) -> FeatureEncoder:
    """Fit a feature encoder to the training rows, without their labels.

    Parameters
    ----------
    statistics : FeatureStatistics
        The training values and their per-feature statistics.
    knot_count : int
        The number of quantiles between which ranks are interpolated.
    max_categories : int
        The number of most frequent categories that get a coordinate. Only the MLP distinguishes the others.
    category_distance : float
        The distance between two categories, in standard deviations. The default is slightly above √2, the root mean
        square distance between two standardised values.
    max_z_score : float
        Z-scores are clipped to this magnitude, so that one outlier cannot dominate a distance.

    Returns
    -------
    FeatureEncoder
    """
    imputed, numeric_count = statistics.impute_missing(statistics.training_values), statistics.numeric_count
    features = np.zeros(1, np.int64) if statistics.is_empty else statistics.feature_indices
    sorted_columns = np.sort(imputed[:, :numeric_count].T)
    rank_knots = np.ascontiguousarray(
        sorted_columns[:, np.linspace(0, len(imputed) - 1, knot_count).round().astype(int)]
    )
    ranks = np.empty(rank_knots.shape)
    for j, (column, knots) in enumerate(zip(sorted_columns, rank_knots, strict=True)):
        # Twice the midrank of each knot, centred on 0.
        ranks[j] = np.searchsorted(column, knots, "left") + np.searchsorted(column, knots, "right") - len(column)
    ranks /= np.maximum(ranks.std(axis=1, keepdims=True), 1e-9)

    one_hot_encodings = []
    for feature, codes in zip(features[numeric_count:].tolist(), imputed.T[numeric_count:], strict=True):
        categories, counts = np.unique(codes, return_counts=True)
        if len(categories) == 2:
            one_hot_encodings.append(OneHotEncoding(feature, categories[1:], category_distance))
        else:  # two categories differ in two coordinates
            frequent_indices = np.argsort(-counts, kind="stable")[:max_categories]
            one_hot_encodings.append(
                OneHotEncoding(feature, categories[frequent_indices], category_distance / np.sqrt(2))
            )
    means, deviations = statistics.moments
    inverses = (not statistics.is_empty) / deviations  # if all features are constant, feature 0 is used, scaled by 0
    return FeatureEncoder(
        features[:numeric_count],
        statistics.median,
        means,
        inverses,
        max_z_score,
        rank_knots,
        ranks,
        tuple(one_hot_encodings),
    )
