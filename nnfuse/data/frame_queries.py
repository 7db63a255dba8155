"""Encode in-memory query rows under a saved model's schema, with the column matching and parsing of a query file."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from nnfuse.array_types import Float64Array
from nnfuse.data.inference.column_types import ColumnReader
from nnfuse.data.inference.value_parsers import parse_plain_numbers
from nnfuse.data.prediction_input import fill_masked, stream_queries
from nnfuse.data.readers.raw_table import RawColumn, build_raw_table, format_value
from nnfuse.data.source import FRAME_LOCATION, FrameSource
from nnfuse.data.table import Feature, Schema
from nnfuse.exceptions import InputError

_MAX_SCALAR_PATH_ROWS = 32
_ISO_DATE = re.compile(r"(?:19|20)[0-9]{2}-[0-9]{2}-[0-9]{2}(?: 00:00:00)?")
_EPOCH = date(1970, 1, 1)
_NUMBER_TYPES = (float, int)
_MISSING_TYPES = (type(None), type(pd.NA), type(pd.NaT))
_TEXT_TYPES = (str, bool, pd.Timestamp)


class FrameEncoder:
    """Encodes data frames and arrays for one schema.

    The file readers have a fixed cost for each column that exceeds the cost of predicting a row. A small frame with
    the exact training column names therefore takes a scalar path, which defers to them for any other input.

    Parameters
    ----------
    schema : Schema
        The training schema.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._missing_numbers = set(parse_plain_numbers(schema.missing).tolist())
        self._category_codes = [
            {} if feature.is_presence_flag else {name: float(code) for code, name in enumerate(feature.categories)}
            for feature in schema.features
        ]
        self._raw_table = build_raw_table(FRAME_LOCATION, FRAME_LOCATION, [])
        self._raw_table.names = [feature.name for feature in schema.features]
        self._verbatim = {index for index, name in enumerate(self._raw_table.names) if name in schema.verbatim}

    def encode_features(self, data: Any) -> Float64Array:
        """Encode query rows.

        Parameters
        ----------
        data : DataFrame or array-like of shape (n_rows, n_columns)
            Columns are matched by name, or by position if `data` or the training data has no names.

        Returns
        -------
        ndarray of shape (n_rows, n_features)

        Raises
        ------
        InputError
            If a feature is absent or a value is invalid.
        """
        if isinstance(data, pd.DataFrame) and 0 < len(data) <= _MAX_SCALAR_PATH_ROWS:
            with suppress(LookupError, OverflowError, ValueError):
                return self._encode_scalars(data)
        return np.concatenate([chunk.values for chunk in stream_queries(self._create_source(data), self._schema)])

    def read_identifiers(self, data: Any) -> dict[str, RawColumn]:
        """Return the identifier columns of `data` by name, as text of shape (n_rows,)."""
        identifiers = pd.concat(chunk.identifiers for chunk in stream_queries(self._create_source(data), self._schema))
        return {str(name): column.to_numpy() for name, column in identifiers.items()}

    def _create_source(self, data: Any) -> FrameSource:
        """Wrap `data`. Column labels that are not strings count as a header only if they name every feature."""
        if not isinstance(data, pd.DataFrame):
            data = fill_masked(data)
            array = data if isinstance(data, np.ndarray) else np.asarray(data, dtype=object)
            if array.ndim != 2:
                raise InputError(f"X has {array.ndim} dimensions; expected a data frame or a two-dimensional array.")
            return FrameSource(FRAME_LOCATION, header=False, frame=pd.DataFrame(array))
        has_header = any(isinstance(label, str) for label in data.columns) or set(map(str, data.columns)).issuperset(
            self._raw_table.names
        )
        return FrameSource(FRAME_LOCATION, header=has_header, frame=data)

    def _encode_scalars(self, frame: pd.DataFrame) -> Float64Array:
        """Encode `frame` value by value. Raises LookupError if a column or a value needs the file readers."""
        columns = dict(zip(frame.columns.tolist(), frame.to_numpy(dtype=object).T.tolist(), strict=True))
        if len(columns) < frame.shape[1]:
            raise LookupError("duplicate column names")
        encoded_columns = [
            self._encode_column(index, feature, columns[feature.name])
            for index, feature in enumerate(self._schema.features)
        ]
        return np.array(encoded_columns, np.float64).T.copy()

    def _encode_column(self, index: int, feature: Feature, values: Sequence[Any]) -> Any:
        """Encode the `values` of the feature at `index`. Numbers, ISO dates and exact category names need no parser."""
        if feature.is_plain_number and all(type(value) in _NUMBER_TYPES and not math.isinf(value) for value in values):
            return [math.nan if value in self._missing_numbers else value for value in values]
        codes = self._category_codes[index]
        texts = [_format_scalar(value, accept_numbers=bool(codes)) for value in values]
        if all(text in codes or not text for text in texts):
            return [codes.get(text, math.nan) for text in texts]
        if feature.is_date and all(_ISO_DATE.fullmatch(text) and text not in self._schema.missing for text in texts):
            return [(date.fromisoformat(text[:10]) - _EPOCH).days for text in texts]
        line_numbers = np.arange(1, len(texts) + 1)
        reader = ColumnReader(self._raw_table, line_numbers, self._schema.missing, self._verbatim, self._schema.dates)
        encoded = reader.encode_column(index, np.array(texts, dtype=object), feature)
        if +reader.unseen_counts:
            raise LookupError("unseen categories, which the file readers log")
        return encoded


def _format_scalar(value: Any, *, accept_numbers: bool) -> str:
    """Format `value` as the file readers do. Raises LookupError if that depends on its column's dtype."""
    value_type = type(value)
    if value_type in _MISSING_TYPES or (value_type is float and math.isnan(value)):
        return ""
    if value_type in _TEXT_TYPES or (accept_numbers and value_type in _NUMBER_TYPES and value % 1 == 0):
        return format_value(value)
    raise LookupError(value_type)
