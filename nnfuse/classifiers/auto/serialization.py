"""Conversion between nested named tuples and a model's flat arrays, driven by the fields' annotations."""

from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import NamedArrays
from nnfuse.engine.array_checks import check_condition, check_shape
from nnfuse.serialization import get_serialized_fields, serialize_record

RecordT = TypeVar("RecordT")

_SCALAR_DTYPES = {int: np.int64, float: np.float64, str: np.str_}


def flatten_record(record: Any, path: str) -> NamedArrays:
    """Flatten a record to named arrays.

    Parameters
    ----------
    record : named tuple, tuple, ndarray or scalar
    path : str
        The prefix of every array name.

    Returns
    -------
    NamedArrays
        A field is stored under `path.KEY`, by its `SerializedKey`. A tuple is stored under `path.INDEX` and
        `path.length`.
    """
    if not isinstance(record, tuple):
        return {path: np.asarray(record)}
    is_plain_tuple = type(record) is tuple
    arrays = {f"{path}.length": np.asarray(len(record))} if is_plain_tuple else {}
    for key, value in enumerate(record) if is_plain_tuple else serialize_record(record).items():
        arrays.update(flatten_record(value, f"{path}.{key}"))
    return arrays


def restore_record(annotation: type[RecordT], path: str, arrays: NamedArrays) -> RecordT:
    """Restore a record that `flatten_record` stored. The caller must validate array shapes.

    Parameters
    ----------
    annotation : type
        The record's class.
    path : str
        The prefix of every array name.
    arrays : NamedArrays

    Returns
    -------
    RecordT

    Raises
    ------
    KeyError
        If an array is missing.
    ValueError
        If an array is not finite or has the wrong dtype.
    """
    record: RecordT = _read_value(annotation, path, arrays)
    return record


def _read_value(annotation: Any, path: str, arrays: NamedArrays) -> Any:
    """Read the value of type `annotation` at `path`, recursively."""
    if annotation in _SCALAR_DTYPES:
        return _get_finite_array(arrays, path, _SCALAR_DTYPES[annotation], 0).item()
    if dtype := _get_array_dtype(annotation):
        return _get_finite_array(arrays, path, dtype, arrays[path].ndim)
    if isinstance(annotation, UnionType):  # a union of records, tagged by `kind`
        types_by_kind = {_get_kind(record_type): record_type for record_type in get_args(annotation)}
        kind = _read_value(str, f"{path}.kind", arrays)
        check_condition(
            kind in types_by_kind, f"'{path}.kind' is {kind[:80]!r}; expected one of {sorted(types_by_kind)}"
        )
        annotation = types_by_kind[kind]
    if get_origin(annotation) is tuple:
        indices = range(_read_value(int, f"{path}.length", arrays))
        return tuple(_read_value(get_args(annotation)[0], f"{path}.{index}", arrays) for index in indices)
    fields_by_key = get_serialized_fields(annotation)
    return annotation(*(_read_value(field.value_type, f"{path}.{key}", arrays) for key, field in fields_by_key.items()))


def _get_kind(record_type: Any) -> Any:
    """Return the default of the field with the key `kind`, which identifies `record_type` within a union."""
    return record_type._field_defaults[get_serialized_fields(record_type)["kind"].attribute_name]


@cache
def _get_array_dtype(annotation: Any) -> Any:
    """Return the dtype of an array annotation, or None for any other annotation."""
    return get_args(get_args(annotation)[-1])[0] if get_origin(annotation) is np.ndarray else None


def _get_finite_array(arrays: NamedArrays, path: str, dtype: Any, dimensions: int) -> Any:
    """Return `arrays[path]` after checking its dtype, its number of dimensions and that it is finite."""
    array = check_shape(arrays, path, dtype, *[None] * dimensions)
    check_condition(array.dtype.kind != "f" or np.isfinite(array).all(), f"'{path}' is not finite")
    return array


def check_array_shape(array: NDArray[Any], expected_shape: tuple[int | None, ...], key: str) -> None:
    """Raise ValueError if `array` does not have `expected_shape`.

    Parameters
    ----------
    array : ndarray
    expected_shape : tuple of int or None
        None matches any length.
    key : str
        The array's serialized key, for the error message.
    """
    check_shape({key: array}, key, np.generic, *expected_shape)


def check_index_range(indices: Any, limit: int, description: str) -> None:
    """Raise ValueError unless all indices are in `range(limit)`.

    Parameters
    ----------
    indices : ndarray
    limit : int
    description : str
        Names one index in the error message.
    """
    check_condition(
        np.all((indices >= 0) & (indices < limit)), f"{description} is out of range; expected 0 to {limit - 1}"
    )
