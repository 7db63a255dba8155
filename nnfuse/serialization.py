"""Serialized keys declared on record fields, so that renaming a field changes no file format or config key."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin, get_type_hints

RecordT = TypeVar("RecordT")


@dataclass(frozen=True)
class SerializedKey:
    """The external name of a dataclass or named tuple field: `row_count: Annotated[int, SerializedKey("rows")]`."""

    key: str


class SerializedField(NamedTuple):
    """The Python name and the type of a field that has a `SerializedKey`."""

    attribute_name: str
    value_type: Any


@cache
def get_serialized_fields(record_type: type) -> Mapping[str, SerializedField]:
    """Return the fields of a record type by serialized key.

    Parameters
    ----------
    record_type : type
        A dataclass or named tuple.

    Returns
    -------
    Mapping of str to SerializedField
        In declaration order.

    Raises
    ------
    TypeError
        If a field declares no `SerializedKey`.
    """
    fields_by_key = {}
    for attribute_name, annotation in get_type_hints(record_type, include_extras=True).items():
        if get_origin(annotation) is not Annotated:
            raise TypeError(f"{record_type.__name__}.{attribute_name} must be Annotated with a SerializedKey.")
        value_type, serialized_key = get_args(annotation)
        fields_by_key[serialized_key.key] = SerializedField(attribute_name, value_type)
    return fields_by_key


def serialize_record(record: Any) -> dict[str, Any]:
    """Return a record's field values by serialized key.

    Parameters
    ----------
    record : object
        A dataclass or named tuple instance.

    Returns
    -------
    dict
        In declaration order. Nested records are not converted.
    """
    fields_by_key = get_serialized_fields(record.__class__)
    return {key: getattr(record, field.attribute_name) for key, field in fields_by_key.items()}


def deserialize_record(record_type: type[RecordT], values_by_key: Mapping[str, Any]) -> RecordT:
    """Construct a record from values by serialized key.

    Parameters
    ----------
    record_type : type
        A dataclass or named tuple.
    values_by_key : Mapping
        Fields that are absent get their defaults.

    Returns
    -------
    record_type

    Raises
    ------
    TypeError
        If a key is unknown, or a field without a default is absent.
    """
    fields_by_key = get_serialized_fields(cast(type, record_type))
    if unknown_keys := [key for key in values_by_key if key not in fields_by_key]:
        raise TypeError(f"the key {unknown_keys[0]!r} is unknown")
    return record_type(**{fields_by_key[key].attribute_name: value for key, value in values_by_key.items()})
