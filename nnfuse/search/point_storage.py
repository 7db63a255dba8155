"""Compact storage of indexed points: lazily computed coordinates, and deduplication of rows."""

from functools import cached_property, lru_cache
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import CompactArray, Float64Array, Int64Array
from nnfuse.jit import inline_kernel, kernel
from nnfuse.jit.simd import add_reassociable
from nnfuse.utils.parallel import map_chunks

_ALL_INDICES = np.empty(0, np.int64)
_EMPTY = np.empty(0)
_MIN_NORM = 1e-307
"""Smallest norm whose reciprocal is safely within the float64 range."""
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
"""The multiplier of Vigna's xorshift64*."""


class ScalingSpec(NamedTuple):
    """Stored values and the transformation that converts them to point coordinates.

    The raw coordinates of a point are `values[row_indices[point], columns]`. If `gains` is not empty, each becomes
    `(value − offset) × gain × inverse_norm`, and one coordinate is appended: 1 for a zero vector, otherwise 0.

    Attributes
    ----------
    values : CompactArray
        Stored rows, of shape (n_rows, n_stored_columns).
    row_indices : Int64Array
        Stored row of each point, of shape (n_points,), or empty for all rows.
    columns : Int64Array
        Selected columns, of shape (n_columns,), or empty for all columns.
    offsets, gains : Float64Array
        Scaling of each selected column, of shape (n_columns,), or empty for no scaling.
    noise : float
        Threshold below which a scaled magnitude is rounding error and is treated as 0.
    inverse_norms : Float64Array
        Reciprocal norm of each scaled row, or 0 for a zero vector. Shape (n_rows,).
    """

    values: CompactArray
    row_indices: Int64Array
    columns: Int64Array
    offsets: Float64Array
    gains: Float64Array
    noise: float
    inverse_norms: Float64Array


@inline_kernel
def get_stored_row(scaling_spec: ScalingSpec, point: int) -> int:
    """Return the index in `scaling_spec.values` of the row that stores `point`."""
    return int(scaling_spec.row_indices[point] if len(scaling_spec.row_indices) else point)


@inline_kernel
def _scale_row(scaling_spec: ScalingSpec, row: int, coordinates: Float64Array) -> None:
    """Fill `coordinates` with the selected and scaled columns of a stored row, before normalization."""
    values = scaling_spec.values[row]
    if len(scaling_spec.columns):
        for j in range(len(scaling_spec.columns)):
            coordinates[j] = values[np.uint64(scaling_spec.columns[j])]
    else:
        for j in range(len(values)):
            coordinates[j] = values[j]
    for j in range(len(scaling_spec.gains)):
        scaled = (coordinates[j] - scaling_spec.offsets[j]) * scaling_spec.gains[j]
        coordinates[j] = 0.0 if abs(scaled) < scaling_spec.noise else scaled


@inline_kernel
def compute_coordinates(scaling_spec: ScalingSpec, point: int, coordinates: Float64Array) -> None:
    """Compute the float64 coordinates of one point.

    Parameters
    ----------
    scaling_spec : ScalingSpec
        Stored values and their transformation.
    point : int
        Index of the point.
    coordinates : Float64Array
        Output, with at least `LazyCoordinates.width` elements.
    """
    row = get_stored_row(scaling_spec, point)
    _scale_row(scaling_spec, row, coordinates)
    if len(scaling_spec.gains):
        inverse_norm = scaling_spec.inverse_norms[row]
        for j in range(len(scaling_spec.gains)):
            coordinates[j] *= inverse_norm
        coordinates[len(scaling_spec.gains)] = inverse_norm == 0


@kernel
def _compute_coordinate_chunk(scaling_spec: ScalingSpec, start: int, rows: Float64Array) -> None:
    """Fill `rows` with the coordinates of consecutive points, beginning at point `start`."""
    for i in range(len(rows)):
        compute_coordinates(scaling_spec, start + i, rows[i])


@kernel
def _compute_inverse_norms(scaling_spec: ScalingSpec, start: int, end: int) -> None:
    """Fill `scaling_spec.inverse_norms[start:end]`."""
    scaled = np.empty(len(scaling_spec.gains))
    for row in range(start, end):
        _scale_row(scaling_spec, row, scaled)
        squared_norm, max_magnitude = 0.0, 1.0
        for j in range(len(scaled)):
            squared_norm = add_reassociable(squared_norm, scaled[j] * scaled[j])
        if not 1e-280 < squared_norm < 1e280:  # risk of overflow or underflow: rescale by the maximum
            squared_norm = max_magnitude = 0.0
            for value in scaled:
                max_magnitude = max(max_magnitude, abs(value))
            for value in scaled:
                squared_norm += (value / max_magnitude) ** 2
        scaling_spec.inverse_norms[row] = (
            1 / max_magnitude / np.sqrt(squared_norm) if max_magnitude > _MIN_NORM else 0.0
        )


class LazyCoordinates:
    """Matrix of shape (n_points, width) that is computed on demand from compact values, avoiding a float64 copy.

    Parameters
    ----------
    scaling_spec : ScalingSpec
        Stored values and their transformation.

    Attributes
    ----------
    width
        Number of coordinates per point.
    """

    def __init__(self, scaling_spec: ScalingSpec) -> None:
        self.scaling_spec = scaling_spec
        self.width = (len(scaling_spec.columns) or scaling_spec.values.shape[1]) + (len(scaling_spec.gains) > 0)

    @classmethod
    def from_values(cls, values: CompactArray, columns: Int64Array = _ALL_INDICES) -> "LazyCoordinates":
        """Wrap stored values without scaling.

        Parameters
        ----------
        values : CompactArray
            Rows, of shape (n_rows, n_stored_columns).
        columns : Int64Array
            Indices of the columns to use, or empty for all.

        Returns
        -------
        LazyCoordinates
            Coordinates with one point per row.
        """
        contiguous_values: Any = np.ascontiguousarray(values)
        return cls(
            ScalingSpec(
                contiguous_values, _ALL_INDICES, columns, offsets=_EMPTY, gains=_EMPTY, noise=0.0, inverse_norms=_EMPTY
            )
        )

    def to_unit_vectors(self, offsets: Float64Array, gains: Float64Array, noise: float = 0.0) -> "LazyCoordinates":
        """Scale the columns and normalize each row to unit length. Call this only on the result of `from_values`.

        Parameters
        ----------
        offsets, gains : Float64Array
            Each value becomes `(value − offset) × gain`. Each has shape (width,).
        noise : float
            Threshold below which a scaled magnitude is treated as 0.

        Returns
        -------
        LazyCoordinates
            Unit vectors, with an extra coordinate that flags zero vectors.
        """
        if not len(offsets) == len(gains) == self.width:
            raise ValueError(f"Got {len(offsets)} offsets and {len(gains)} gains; expected {self.width} of each.")
        scaling_spec = self.scaling_spec._replace(
            offsets=offsets, gains=gains, noise=noise, inverse_norms=np.empty(len(self))
        )
        map_chunks(lambda chunk: _compute_inverse_norms(scaling_spec, chunk.start, chunk.stop), len(self), self.width)
        return LazyCoordinates(scaling_spec)

    def select_points(self, points: Int64Array) -> "LazyCoordinates":
        """Select points without copying their values.

        Parameters
        ----------
        points : Int64Array
            Non-empty indices, of shape (n_selected,).

        Returns
        -------
        LazyCoordinates
            Coordinates of the selected points.
        """
        if not len(points):
            raise ValueError("points is empty; expected at least one index.")
        return LazyCoordinates(
            self.scaling_spec._replace(
                row_indices=self.scaling_spec.row_indices[points]
                if len(self.scaling_spec.row_indices)
                else points.copy()
            )
        )

    def sample_points(self, size: int) -> Float64Array:
        """Take a deterministic sample by the golden-ratio sequence, which avoids aliasing with periodic row orders.

        Parameters
        ----------
        size : int
            Maximum number of points.

        Returns
        -------
        Float64Array
            Coordinates, of shape (min(size, n_points), width).
        """
        golden_ratio_sequence = np.arange(size) * 0.6180339887498949 % 1
        return self.select_points(
            np.arange(len(self)) if len(self) <= size else (golden_ratio_sequence * len(self)).astype(np.int64)
        ).dense

    def __len__(self) -> int:
        return len(self.scaling_spec.row_indices) or len(self.scaling_spec.values)

    @property
    def needs_copy(self) -> bool:
        """Whether `dense` requires a converted copy of the values, apart from any row or column selection."""
        return self.scaling_spec.values.dtype != np.float64 or len(self.scaling_spec.gains) > 0

    @cached_property
    def dense(self) -> Float64Array:
        """Float64 coordinates, of shape (n_points, width)."""
        scaling_spec = self.scaling_spec
        if not len(scaling_spec.columns) and not len(scaling_spec.gains):
            selected_rows: Any = (
                scaling_spec.values.take(scaling_spec.row_indices, axis=0)
                if len(scaling_spec.row_indices)
                else scaling_spec.values
            )
            return np.asarray(selected_rows, np.float64)
        rows = np.empty((len(self), self.width))
        map_chunks(lambda chunk: _compute_coordinate_chunk(scaling_spec, chunk.start, rows[chunk]), *rows.shape)
        return rows


class UniqueRows(NamedTuple):
    """Mapping between rows and points, where a point is a unique combination of values and tag.

    Attributes
    ----------
    first_rows : Int64Array
        Index of the first row of each point, of shape (n_points,).
    counts : Int64Array
        Number of rows of each point, of shape (n_points,).
    inverse : Int64Array
        Point index of each row, of shape (n_rows,).
    """

    first_rows: Int64Array
    counts: Int64Array
    inverse: Int64Array


def merge_duplicates(values: CompactArray, tags: Int64Array) -> UniqueRows:
    """Merge rows that have bitwise identical values and the same tag.

    Parameters
    ----------
    values : CompactArray
        Rows, of shape (n_rows, n_columns).
    tags : Int64Array
        Integer key of each row, such as its class label, of shape (n_rows,).

    Returns
    -------
    UniqueRows
        Points in order of first occurrence.
    """
    if len(values) != len(tags):
        raise ValueError(f"tags has length {len(tags)}; expected one tag for each of the {len(values)} rows.")
    return _deduplicate_rows(_as_words(values), hash_rows(values), tags)


def hash_rows(values: CompactArray) -> Int64Array:
    """Compute a non-cryptographic hash of each row's bytes.

    Parameters
    ----------
    values : CompactArray
        Rows, of shape (n_rows, n_columns).

    Returns
    -------
    Int64Array
        Hashes, of shape (n_rows,).
    """
    words, hashes = _as_words(values), np.empty(len(values), np.int64)
    factors = _make_hash_factors(words.shape[1])
    map_chunks(lambda chunk: _hash_words(words[chunk], factors, hashes[chunk]), *words.shape)
    return hashes


def _as_words(values: CompactArray) -> NDArray[Any]:
    """View the bytes of each row as the widest integer type whose size divides the row size."""
    word_bytes = gcd(values.shape[1] * values.itemsize, 8)
    return np.ascontiguousarray(values).view(np.int64 if word_bytes == 8 else np.int32 if word_bytes == 4 else np.uint8)


@lru_cache(maxsize=16)
def _make_hash_factors(width: int) -> Int64Array:
    """Return `width` fixed pseudorandom odd multipliers."""
    return np.random.default_rng(0).integers(2**62, size=width) * 2 + 1


@kernel
def _hash_words(words: NDArray[Any], factors: Int64Array, hashes: Int64Array) -> None:
    """Fill `hashes` with a vectorizable weighted sum of words, folding each word's high bits into its low bits."""
    for row in range(len(words)):
        total = 0
        for j in range(len(factors)):
            word = np.int64(words[row, j])
            total += (word ^ (word >> 32)) * factors[j]
        hashes[row] = total


@kernel
def _deduplicate_rows(words: NDArray[Any], hashes: Int64Array, tags: Int64Array) -> UniqueRows:
    """Group equal rows with a linear-probing hash table that is at most half full."""
    row_count, word_count = words.shape
    table_size = 2
    while table_size < 2 * row_count:
        table_size *= 2
    slots = np.empty(table_size, np.int64)
    for slot in range(table_size):
        slots[slot] = -1
    first_rows, counts, points = (
        np.empty(row_count, np.int64),
        np.empty(row_count, np.int64),
        np.empty(row_count, np.int64),
    )
    point_count = 0
    for row in range(row_count):
        mixed_hash = (hashes[row] ^ (hashes[row] >> 32) ^ tags[row]) * _HASH_MULTIPLIER
        slot = (mixed_hash ^ (mixed_hash >> 32)) & (table_size - 1)
        while slots[slot] >= 0:
            other_row, matched_words = first_rows[slots[slot]], -1
            if hashes[row] == hashes[other_row] and tags[row] == tags[other_row]:
                matched_words = 0
                while matched_words < word_count and words[row, matched_words] == words[other_row, matched_words]:
                    matched_words += 1
            if matched_words == word_count:
                break
            slot = (slot + 1) & (table_size - 1)
        if slots[slot] < 0:
            slots[slot], first_rows[point_count], counts[point_count] = point_count, row, 0
            point_count += 1
        points[row] = slots[slot]
        counts[slots[slot]] += 1
    return UniqueRows(first_rows[:point_count], counts[:point_count], points)
