"""The JSON Lines form of `nnfuse predict`'s output: the CSV's columns as keys, with typed values."""

import csv
import json
import math
from collections.abc import Callable, Sequence
from typing import Any


def format_json_lines(names: Sequence[str], columns: Sequence[Sequence[Any]]) -> bytes:
    """Serialize each row of `columns` as one JSON object with the keys `names`, in ASCII."""
    rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def parse_output_column(name: str, fields: Sequence[Any], *, is_regression: bool) -> list[Any]:
    """Convert the CSV fields of an output column to JSON values.

    Parameters
    ----------
    name : str
        An output column other than an identifier or a probability.
    fields : sequence of shape (n_rows,)
        Its fields before formula escaping.
    is_regression : bool
        Whether predictions and neighbours' labels are numbers.

    Returns
    -------
    list
        None for an empty field or an infinite number.
    """
    parse_field: Callable[[Any], Any] = _parse_number
    if name == "prediction_set":
        parse_field = _parse_set
    elif name.endswith("_row"):
        parse_field = int
    elif name.endswith("_name") or (not is_regression and (name == "prediction" or name.endswith("_label"))):
        parse_field = str
    return [None if field == "" else parse_field(field) for field in fields]


def _parse_number(field: str) -> float | None:
    """Parse a float; None for infinity, which JSON cannot represent."""
    number = float(field)
    return number if math.isfinite(number) else None


def _parse_set(field: str) -> list[str]:
    """Split a `prediction_set` field into class names."""
    return next(csv.reader([field], delimiter="|"))
