"""Validation of the arrays in a model file.

Compiled kernels do not check bounds, so every loaded array must be validated first. Each function raises ValueError
for an invalid array, or KeyError for a missing one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import Float64Array, NamedArrays


def check_condition(condition: Any, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def check_shape(arrays: NamedArrays, name: str, dtype: Any, *shape: int | None) -> NDArray[Any]:
    """Validate the dtype and shape of an array.

    Parameters
    ----------
    arrays : NamedArrays
        The arrays of a model.
    name : str
        The key of the array to validate.
    dtype : type
        The expected NumPy scalar type, or an abstract supertype.
    *shape : int or None
        The expected length of each axis; None accepts any length.

    Returns
    -------
    ndarray
        The validated array.
    """
    array = arrays[name]
    is_shape_valid = array.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )
    check_condition(
        is_shape_valid and np.issubdtype(array.dtype, dtype),
        f"'{name}' has the wrong shape or type: {array.dtype} of shape {array.shape}",
    )
    return array


def check_finite(arrays: NamedArrays, name: str, *shape: int | None) -> Float64Array:
    """Return `arrays[name]`, validated as non-empty, finite float64. The parameters are those of `check_shape`."""
    array = check_shape(arrays, name, np.float64, *shape)
    check_condition(array.size and np.isfinite(array).all(), f"'{name}' is empty or not finite")
    return array


def check_non_negative(arrays: NamedArrays, name: str, *shape: int | None) -> Float64Array:
    """Return `arrays[name]`, validated as by `check_finite` and free of negative values."""
    array = check_finite(arrays, name, *shape)
    check_condition((array >= 0).all(), f"'{name}' holds a negative number")
    return array
