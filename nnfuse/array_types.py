"""Array type aliases, compact storage dtypes and overflow-safe interpolation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]
Float32Array = NDArray[np.float32]
Int64Array = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
NamedArrays = dict[str, NDArray[Any]]
CompactArray = NDArray[np.float64] | NDArray[np.float32] | NDArray[np.uint8]
"""Array in a dtype that represents its values exactly. Conversion to float64, in which results are computed, is
lossless."""

MAX_MAGNITUDE = 1e300
"""Maximum absolute training value. Sums of larger values can overflow float64."""

_MIN_COMPACT_ELEMENTS = 2**19
"""Minimum array size for a compact dtype. Smaller arrays do not justify compiling kernels for another dtype."""


def choose_storage_dtype(values: NDArray[Any]) -> type[np.generic]:
    """Choose the dtype in which to store a numeric array.

    Parameters
    ----------
    values : NDArray[Any]
        Array of any shape.

    Returns
    -------
    type[np.generic]
        float64 for a small array. Otherwise uint8 for Booleans and integers in [0, 255], float32 if the dtype casts to
        it safely, or float64.
    """
    if values.size < _MIN_COMPACT_ELEMENTS:
        return np.float64
    if values.dtype in (np.bool_, np.uint8) or (values.dtype.kind in "iu" and values.min() >= 0 and values.max() < 256):
        return np.uint8
    return np.float32 if np.can_cast(values.dtype, np.float32) else np.float64


def as_compact_array(values: NDArray[Any]) -> CompactArray:
    """Convert an array to the layout that kernels require, copying only if necessary.

    Parameters
    ----------
    values : NDArray[Any]
        Numeric array of any shape.

    Returns
    -------
    CompactArray
        Writable C-contiguous array with the dtype from `choose_storage_dtype`.
    """
    values = np.asarray(values)
    compact_values: CompactArray = np.require(values, choose_storage_dtype(values), ["C", "W", "E"])
    return compact_values


class Float64Indexer:
    """Indexer that returns selections of a compact array as float64, without converting the whole array.

    Parameters
    ----------
    values : CompactArray
        Array of any shape.
    """

    def __init__(self, values: CompactArray) -> None:
        self._values = values

    def __getitem__(self, key: Any) -> Float64Array:
        return np.asarray(self._values[key], np.float64)


def interpolate_linear(values: Float64Array, knots: Float64Array, knot_values: Float64Array) -> Float64Array:
    """Evaluate `np.interp`, also where knots are so close that the slope between them overflows.

    Parameters
    ----------
    values : ndarray of shape (n_values,)
        The points at which to interpolate. NaN gives NaN.
    knots : ndarray of shape (n_knots,)
        Non-decreasing abscissas, which may be subnormal.
    knot_values : ndarray of shape (n_knots,)
        Finite ordinates.

    Returns
    -------
    ndarray of shape (n_values,)
    """
    result: Float64Array = np.interp(values, knots, knot_values)
    if (overflowed := np.isinf(result)).any():
        right = knots.searchsorted(values[overflowed], "right")
        fraction = (values[overflowed] - knots[right - 1]) / (knots[right] - knots[right - 1])
        result[overflowed] = knot_values[right - 1] + fraction * (knot_values[right] - knot_values[right - 1])
    return result
