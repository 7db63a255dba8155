"""Reference implementation of every metric, computed one feature and one pair of rows at a time."""

import math
import statistics
from fractions import Fraction

import numpy as np
from sklearn.covariance import ledoit_wolf

from nnfuse.metrics import METRICS

MISSING_AWARE_METRICS = ("heom", "gower", "hvdm", "ivdm")

POWERS = {"manhattan": 1, "hassanat": 1}
ANGULAR_METRICS = ("cosine", "correlation")
FORMULA_METRICS = (
    *MISSING_AWARE_METRICS,
    *POWERS,
    *ANGULAR_METRICS,
    "euclidean",
    "normalized-euclidean",
    "chebyshev",
    "minkowski",
    "hamming",
    "vdm",
    "mahalanobis",
)
"""The metrics implemented here. Any other must be a function of two rows, which is then called uncompiled."""


class ColumnStatistics:
    """The training statistics of one feature. A missing value is None."""

    def __init__(self, index, values, is_nominal, weight):
        self.index, self.values, self.is_nominal, self.weight = index, values, is_nominal, weight
        self.present = [value for value in values if value is not None]
        self.is_varying = len(set(values if is_nominal else self.present)) > 1
        if self.present and not is_nominal:
            self.median = statistics.median(self.present)
        if self.is_varying and not is_nominal:
            self.low, self.range = min(self.present), max(self.present) - min(self.present)
            self.deviation = statistics.pstdev(self.present)
            self.mean = statistics.mean(map(Fraction, self.present))
            lower, _, upper = statistics.quantiles(self.present, method="inclusive")
            self.interquartile_range = upper - lower if upper - lower > 1e-12 * self.range else 1

    def impute_value(self, value):
        """Replace a missing value with the median, or with a separate category."""
        return value if value is not None else "missing" if self.is_nominal else self.median

    def scale_value(self, value, scale):
        """Apply the scaling named `scale` to one value."""
        offset, spread = {
            "minmax": (self.low, self.range),
            "maxabs": (0, max(abs(self.low), abs(self.low + self.range))),
            "standard": (self.mean, self.deviation),
            "robust": (self.median, self.interquartile_range),
            "none": (0, 1),
        }[scale]
        shifted = value - float(offset)
        return 0.0 if abs(shifted) < 1e-14 * self.range else shifted / spread


class Metric:
    """A reference metric fitted on training rows.

    A row is encoded as one field per feature: a list of coordinates, a category string, or None if missing.
    """

    def __init__(self, name, values, nominal, labels, scale="minmax", weights=None, p=3, width=0.1):
        self.name, self.scale, self.width = name, scale, width
        self.function = (
            None
            if name in FORMULA_METRICS
            else _compute_jaccard_distance
            if name == "jaccard"
            else getattr(METRICS[name], "compute_distance", None)
        )
        assert name in FORMULA_METRICS or self.function, f"Add the formula of {name} to {__file__}."
        self.power = p if name == "minkowski" else POWERS.get(name, 2)
        self.labels, self.classes = list(labels), sorted(set(labels))
        weights = [1] * len(nominal) if weights is None else weights
        columns = [
            ColumnStatistics(j, [_convert_nan_to_none(row[j]) for row in values], nominal[j], weights[j])
            for j in range(len(nominal))
        ]
        self.columns = [column for column in columns if column.is_varying or (name == "jaccard" and column.present)]
        self.numeric_columns = [column for column in self.columns if not column.is_nominal]
        if name == "mahalanobis" and self.numeric_columns:
            covariance, shrinkage = ledoit_wolf(np.array([self._scale_numeric_values(row) for row in values]))
            variances, axes = np.linalg.eigh(covariance)
            if shrinkage < 1e-10:
                variances = variances + 1e-10 * variances.mean()
            self.whitening = (axes / np.sqrt(variances)) @ axes.T
        self.rows = [self.encode_row(row) for row in values]

    def encode_row(self, row):
        """Encode a row as fields, or as a flat vector for a metric that is a function of two rows."""
        fields = [self._encode_value(column, _convert_nan_to_none(row[column.index])) for column in self.columns]
        if self.name == "mahalanobis" and self.numeric_columns:
            for column, coordinate in zip(
                self.numeric_columns, self.whitening @ self._scale_numeric_values(row), strict=True
            ):
                fields[self.columns.index(column)] = [float(coordinate)]
        if self.function:
            numeric_first = sorted(zip(self.columns, fields, strict=True), key=lambda pair: pair[0].is_nominal)
            return np.array([coordinate for _, field in numeric_first for coordinate in field] or [0.0])
        if self.name == "correlation":
            fields = self._center_fields(fields)
        for i, column in enumerate(self.columns):
            if isinstance(fields[i], list):
                fields[i] = [column.weight * coordinate for coordinate in fields[i]]
        if self.name in ANGULAR_METRICS:
            vector = [coordinate for field in fields for coordinate in field]
            length = math.hypot(*vector)
            return [[coordinate / (length or 1) for coordinate in vector] + [float(length == 0)]]
        return fields

    def _center_fields(self, fields):
        """Subtract the row's weighted mean, for the correlation distance."""
        pairs = [
            (value, c.weight**2) for c, field in zip(self.columns, fields, strict=True) for value in field if c.weight
        ]
        if all(math.isclose(value, pairs[0][0], rel_tol=1e-12) for value, _ in pairs):
            return [[0.0] * len(field) for field in fields]
        mean = statistics.fmean(*zip(*pairs, strict=True))
        return [[value - mean for value in field] for field in fields]

    def _scale_numeric_values(self, row):
        """Impute and scale a row's numeric features."""
        return [
            column.scale_value(column.impute_value(_convert_nan_to_none(row[column.index])), self.scale)
            for column in self.numeric_columns
        ]

    def _encode_value(self, column, value):
        """Encode one feature value as a field."""
        if value is None and self.name in MISSING_AWARE_METRICS:
            return None
        value, training_values = column.impute_value(value), [column.impute_value(other) for other in column.values]
        if self.name == "vdm":
            if column.is_nominal:
                return [training_values.count(value) / len(training_values)]
            return [
                sum(abs(other - value) / column.range <= self.width + 1e-9 for other in training_values)
                / len(training_values)
            ]
        if self.name == "jaccard" and not column.is_nominal:
            return [value]
        if column.is_nominal and self.name in ("cosine", "jaccard"):
            return [float(value == category) for category in dict.fromkeys(training_values)] + [
                float(value not in training_values)
            ]
        if column.is_nominal and (self.function or self.name == "correlation"):
            return [float(value == category) for category in dict.fromkeys(training_values)]
        if column.is_nominal and self.name in ("hvdm", "ivdm"):
            return self._compute_class_fractions([other == value for other in column.values])
        if column.is_nominal or self.name == "hamming":
            return value if value == "missing" else repr(value + 0.0)
        if self.name == "ivdm":
            return self._interpolate_class_fractions(column, value)
        if self.name == "hvdm":
            return [value / (4 * column.deviation)]
        return [column.scale_value(value, "minmax" if self.name in MISSING_AWARE_METRICS else self.scale)]

    def _compute_class_fractions(self, mask):
        """Compute the class distribution of the training rows in `mask`."""
        labels = [label for label, is_selected in zip(self.labels, mask, strict=True) if is_selected]
        return [labels.count(label) / max(len(labels), 1) for label in self.classes]

    def _interpolate_class_fractions(self, column, value):
        """Interpolate the class distribution between the centers of equal-width bins, as IVDM does."""
        bin_count = max(5, len(self.classes))
        bin_width = column.range / bin_count
        bins = [
            None if other is None else min(int((other - column.low) / bin_width + 1e-9), bin_count - 1)
            for other in column.values
        ]
        fractions = [0.0] * len(self.classes)
        for bin_index in range(bin_count):
            bin_weight = max(0.0, 1 - abs(value - (column.low + (bin_index + 0.5) * bin_width)) / bin_width)
            for i, fraction in enumerate(self._compute_class_fractions([row_bin == bin_index for row_bin in bins])):
                fractions[i] += bin_weight * fraction
        return fractions

    def compute_distance(self, a, b):
        """Compute the distance between two encoded rows."""
        return float(self.function(a, b)) if self.function else self.compute_distance_to_mean(a, [(b, 1.0)])

    def compute_distance_to_mean(self, query, weighted_rows):
        """Compute the distance to the mean of (encoded row, weight) pairs."""
        differences = [
            self._compute_difference(field, [(fields[i], weight) for fields, weight in weighted_rows])
            for i, field in enumerate(query)
        ]
        if self.name in ANGULAR_METRICS:
            return differences[0] ** 2 / 2
        weighted_differences = [
            difference * column.weight if difference is not None and isinstance(field, str) else difference
            for difference, field, column in zip(differences, query, self.columns, strict=True)
        ]
        if self.name == "gower":
            present_weight = sum(
                column.weight
                for column, difference in zip(self.columns, differences, strict=True)
                if difference is not None
            )
            return (
                sum(difference for difference in weighted_differences if difference is not None) / present_weight
                if present_weight
                else float(bool(self.columns))
            )
        return self._reduce_differences(
            [
                c.weight if difference is None else difference
                for difference, c in zip(weighted_differences, self.columns, strict=True)
            ]
        )

    def _compute_difference(self, field, weighted_rows):
        """Compute one field's difference from the weighted mean of others; None if either side is missing."""
        present = [(other, weight) for other, weight in weighted_rows if other is not None]
        if field is None or not present:
            return None
        if isinstance(field, str):
            counted = present if self.name == "gower" else weighted_rows
            return sum(weight for other, weight in counted if other != field) / sum(weight for _, weight in counted)
        total = sum(weight for _, weight in present)
        mean = [sum(other[i] * weight for other, weight in present) / total for i in range(len(field))]
        difference = math.dist(field, mean)
        if difference < 1e-13:
            return 0.0
        if self.name == "hassanat":
            return difference / (1 + max(field[0], mean[0]) + max(0, -min(field[0], mean[0])))
        return difference

    def _reduce_differences(self, differences):
        """Combine per-feature differences into a distance."""
        if not differences:
            return 0.0
        if self.name == "chebyshev":
            return max(differences)
        if self.name == "hamming":
            return sum(differences) / len(differences)
        total = math.fsum(difference**self.power for difference in differences)
        if self.name == "vdm":
            return total
        return total ** (1 / self.power) / (math.sqrt(len(differences)) if self.name == "normalized-euclidean" else 1)

    def compute_distances(self, query):
        """Compute the distance from a raw query to every training row."""
        fields = self.encode_row(query)
        return [self.compute_distance(fields, row) for row in self.rows]

    def compute_diameter(self):
        """Compute the distance across the bounding box of the training rows."""
        if self.name in ("gower", "jaccard", "correlation"):
            return 2.0 if self.name == "correlation" else 1.0
        if self.function:
            return self._estimate_diameter()
        differences = []
        for i, fields in enumerate(zip(*self.rows, strict=True)):
            present = [field for field in fields if field is not None]
            if isinstance(present[0], str):
                differences.append(1.0)
            elif self.name == "ivdm" or (self.name == "hvdm" and self.columns[i].is_nominal):
                differences.append(math.sqrt(2))
            else:
                low, high = (list(map(end, zip(*present, strict=True))) for end in (min, max))
                differences.append(max(self._compute_difference(low, [(high, 1.0)]), float(None in fields)))
        if self.name == "cosine":
            return min(differences[0] ** 2 / 2, 2 if min(min(row[0]) for row in self.rows) < 0 else 1) or 1.0
        return self._reduce_differences(differences) or 1.0

    def _estimate_diameter(self):
        """Take the maximum of the box diagonal and three farthest-row steps from the row with the lowest sum."""
        candidates, row = (
            [self.compute_distance(np.min(self.rows, axis=0), np.max(self.rows, axis=0))],
            min(self.rows, key=sum),
        )
        for _ in range(3):
            distances = [self.compute_distance(row, other) for other in self.rows]
            candidates, row = [*candidates, *distances], self.rows[np.argmax(distances)]
        return max(candidates) or 1.0


def _compute_jaccard_distance(a, b):
    """Compute the Jaccard distance between the sets of nonzero coordinates."""
    a, b = set(np.flatnonzero(a)), set(np.flatnonzero(b))
    return len(a ^ b) / max(len(a | b), 1)


def _convert_nan_to_none(value):
    """Convert a NumPy value to a float, or to None if it is NaN."""
    return None if math.isnan(value) else float(value)
