"""Generate, load and convert the input data of the speed benchmarks."""

from pathlib import Path
from string import ascii_letters
from typing import NamedTuple

import numpy as np
import pandas as pd

from nnfuse.data.targets import ClassificationTarget


class BenchmarkData(NamedTuple):
    """A labelled data set.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_features)
        Feature values; nominal features hold category codes.
    nominal : ndarray of shape (n_features,)
        Mask of the nominal features.
    labels : ndarray of shape (n_rows,)
        Class codes.
    """

    values: np.ndarray
    nominal: np.ndarray
    labels: np.ndarray

    def split_train_test(self) -> tuple["BenchmarkData", np.ndarray]:
        """Return the training data, and the values of every fifth row as queries."""
        is_query = np.arange(len(self.labels)) % 5 == 0
        return BenchmarkData(self.values[~is_query], self.nominal, self.labels[~is_query]), self.values[is_query]

    def to_training_set(self):
        """Convert to the engine's `TrainingSet`."""
        from nnfuse.engine import TrainingSet

        return TrainingSet(self.values, self.nominal, ClassificationTarget(self.labels, int(self.labels.max()) + 1))


def generate_gaussian_data(
    row_count: int,
    feature_count: int,
    *,
    class_count: int = 4,
    separation: float = 1.0,
    nominal_count: int = 0,
    distinct_count: int | None = None,
) -> BenchmarkData:
    """Generate one unit-variance Gaussian cluster per class, with a fixed seed.

    Parameters
    ----------
    row_count, feature_count, class_count : int
        Size of the data set.
    separation : float
        Standard deviation of the class centres.
    nominal_count : int
        Number of leading features to discretise into four categories.
    distinct_count : int, optional
        Sample the rows with replacement from this many distinct rows.

    Returns
    -------
    BenchmarkData
        Unscaled float64 data.
    """
    rng = np.random.default_rng(0)
    labels = rng.integers(0, class_count, distinct_count or row_count)
    values = separation * rng.normal(size=(class_count, feature_count))[labels] + rng.normal(
        size=(len(labels), feature_count)
    )
    values[:, :nominal_count] = np.digitize(values[:, :nominal_count], [-1, 0, 1])
    row_indices = rng.integers(0, distinct_count, row_count) if distinct_count else slice(None)
    return BenchmarkData(values[row_indices], np.arange(feature_count) < nominal_count, labels[row_indices])


def generate_embeddings(row_count: int, feature_count: int, *, cluster_count: int = 0) -> BenchmarkData:
    """Generate float32 vectors in place, so that peak memory stays near the array's size.

    Parameters
    ----------
    row_count, feature_count : int
        Shape of the array.
    cluster_count : int
        Number of clusters, offset from the origin and with unequal feature scales, like real embeddings. 0 gives
        isotropic Gaussian vectors, the worst case for candidate filtering.

    Returns
    -------
    BenchmarkData
        The vectors, with up to ten classes.
    """
    rng = np.random.default_rng(0)
    values, cluster_indices = (
        rng.standard_normal((row_count, feature_count), np.float32),
        rng.integers(0, cluster_count or 10, row_count),
    )
    if cluster_count:
        centers = rng.normal(size=feature_count) + 0.7 * rng.normal(size=(cluster_count, feature_count))
        scales = rng.lognormal(0, 0.3, feature_count)
        for start in range(0, row_count, 4096):
            chunk = slice(start, start + 4096)
            values[chunk] = (values[chunk] + centers[cluster_indices[chunk]]) * scales
    return BenchmarkData(values, np.zeros(feature_count, bool), cluster_indices % 10)


def load_scaled_data(name: str, tiny: bool) -> BenchmarkData:
    """Load a data set, shuffle its rows and min-max scale its numeric features.

    Parameters
    ----------
    name : str
        A bundled data set, or `gaussian ROWSxFEATURES` for isotropic Gaussian data.
    tiny : bool
        Keep only 300 rows.

    Returns
    -------
    BenchmarkData
        The scaled data.
    """
    if name.startswith("gaussian"):
        data = generate_gaussian_data(*map(int, name.split()[1].split("x")), separation=0)
    else:
        from nnfuse.data import DataSource, load_table

        table = load_table(DataSource(name))
        data = BenchmarkData(table.values, table.nominal, table.labels)
    row_indices = np.random.default_rng(0).permutation(len(data.labels))[: 300 if tiny else None]
    values = data.values[row_indices]
    minimum, maximum = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    scaled = np.where(data.nominal, values, (values - minimum) / np.where(maximum > minimum, maximum - minimum, 1))
    return BenchmarkData(scaled, data.nominal, data.labels[row_indices])


def convert_to_frame(values: np.ndarray, nominal: np.ndarray) -> pd.DataFrame:
    """Convert `values` to a DataFrame, in which the columns masked by `nominal` are categories named by letters."""
    letters = list(ascii_letters)
    return pd.DataFrame(
        {
            f"x{index}": pd.Categorical.from_codes(np.nan_to_num(column, nan=-1).astype(int), letters)
            if is_nominal
            else column
            for index, (column, is_nominal) in enumerate(zip(values.T, nominal, strict=True))
        }
    )


def write_csv(data: BenchmarkData, path: Path) -> None:
    """Write `data` to `path`, rounded to five decimals, with the labels in a final `class` column."""
    frame = convert_to_frame(data.values.round(5), data.nominal)
    frame.assign(**{"class": np.char.add("c", data.labels.astype(str))}).to_csv(path, index=False)
