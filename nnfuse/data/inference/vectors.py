"""Expand text columns of serialized vectors, such as `[0.1, 2.3]`, to one numeric column per element."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import numpy as np

from nnfuse import limits
from nnfuse.array_types import Float64Array
from nnfuse.data.inference.column_types import MISSING_IN_NUMERIC_COLUMNS
from nnfuse.data.inference.value_parsers import is_number
from nnfuse.data.readers.raw_table import ColumnBlock, RawColumn, RawRows, RawTable, as_text, is_text
from nnfuse.data.source import format_option_hint
from nnfuse.data.table import Schema

_Value = TypeVar("_Value")
_SAMPLE_SIZE = 100
_MIN_REGULAR_FRACTION = 0.9
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_ARRAY_CALL = re.compile(r"(?:array|tensor)\((\[.*\])(?:,\s*\w+=[^()]*)?\)", re.DOTALL)
_SCALAR_CALL = re.compile(r"np\.\w+\(([^()]*)\)")
_LITERALS = {"true": "1", "false": "0", "none": "nan", "null": "nan", "na": "nan", "--": "nan"}
_ELLIPSIS = "..."


def _split_elements(field: str) -> tuple[list[str], bool]:
    """Return the element tokens of a stripped field, and whether brackets enclosed them."""
    if call := _ARRAY_CALL.fullmatch(field):
        field = call[1]
    content = field
    while content and _BRACKETS.get(content[0]) == content[-1]:
        content = content[1:-1].strip()
    is_bracketed = content != field
    content = _SCALAR_CALL.sub(r"\1", content)
    separator = ";" if ";" in content else "," if "," in content else None
    return content.split(separator) if content else [], is_bracketed


def _parse_elements(tokens: Sequence[str]) -> Float64Array | None:
    """Convert tokens to floats, or return None if one is not a number, a Boolean or a null literal."""
    try:
        return np.array([float(_LITERALS.get(token.strip().lower(), token)) for token in tokens])
    except ValueError:
        return None


def _get_vector_length(field: str) -> int:
    """Return the element count of a serialized vector, or 0 for any other field."""
    if is_number(field):  # (1,234) is a negative amount
        return 0
    tokens, is_bracketed = _split_elements(field)
    if not is_bracketed and sum("." in token for token in tokens) < 2:
        return 0
    return 0 if _parse_elements([token for token in tokens if token.strip() != _ELLIPSIS]) is None else len(tokens)


def detect_vector_width(column: RawColumn) -> int:
    """Detect a column of serialized vectors from its first non-missing values.

    Parameters
    ----------
    column : ndarray of shape (n_rows,)
        Untyped values.

    Returns
    -------
    int
        The most common vector length. 0 if the values are not vectors, are variable-length lists of integers, or are
        recurring categories of which only some parse as vectors.
    """
    if not is_text(column):
        return 0
    sample: list[str] = []
    for field in map(str.strip, column):
        if field != "[]" and field.lower() not in MISSING_IN_NUMERIC_COLUMNS:
            sample.append(field)
            if len(sample) == _SAMPLE_SIZE:
                break
    distinct = dict.fromkeys(sample)
    lengths = Counter(filter(None, map(_get_vector_length, distinct)))
    if 2 * lengths.total() <= len(distinct):
        return 0
    width, regular_count = lengths.most_common(1)[0]
    if regular_count == len(distinct):
        return width
    is_categorical = 3 * len(distinct) < len(sample)
    has_fractions = any("." in field for field in distinct)
    is_regular = regular_count >= _MIN_REGULAR_FRACTION * len(distinct)
    return width if not is_categorical and (has_fractions or is_regular) else 0


def find_vector_widths(raw_table: RawTable, raw_rows: RawRows, skipped: Collection[int] = ()) -> dict[int, int]:
    """Find the vector columns that `raw_table` does not declare nominal.

    Parameters
    ----------
    raw_table : RawTable
        The source of `raw_rows`.
    raw_rows : RawRows
        Some or all of its rows.
    skipped : collection of int
        Indices of columns that must not be expanded.

    Returns
    -------
    dict of int to int
        Vector length by column index.
    """
    return {
        index: width
        for index, column in enumerate(raw_rows.columns)
        if index not in skipped and raw_table.kinds.get(index) != "nominal" and (width := detect_vector_width(column))
    }


class VectorExpansion:
    """Replaces each vector column `name` by the numeric columns `name_0`, `name_1` and so on.

    Parameters
    ----------
    source : RawTable
        The table before expansion.
    widths : mapping of int to int
        Vector length by column index in `source`.
    missing : sequence of str
        Additional markers of a missing value.

    Attributes
    ----------
    raw_table : RawTable
        The table after expansion.
    """

    def __init__(self, source: RawTable, widths: Mapping[int, int], missing: Sequence[str] = ()) -> None:
        self._source, self._widths = source, widths
        self._missing = MISSING_IN_NUMERIC_COLUMNS | {"[]", *map(str.lower, missing)}
        self._starts = [0, *accumulate(widths.get(index, 1) for index in range(len(source.names)))]
        limits.check_shape(source.name, 0, self._starts[-1])
        titles = []
        for index, name in enumerate(source.names):
            if index in widths:
                titles += [f"{name}_{element}" for element in range(widths[index])]
            else:
                titles.append(name if source.raw_names[index] or not source.has_header else "")
        self.raw_table = replace(
            source,
            raw_names=titles,
            iter_chunks=self._read_chunks,
            kinds=self._map_keys(source.kinds),
            categories=self._map_keys(source.categories),
            ordered=self._map_keys(source.ordered),
            durations=self.map_indices(source.durations),
            vectors=self.map_indices({*source.vectors, *widths}),
            target=None if source.target is None else self.map_index(source.target),
            excluded=self._map_keys(source.excluded),
        )

    def map_index(self, index: int) -> int:
        """Return the expanded index of source column `index`; for a vector, that of its first element."""
        return self._starts[index]

    def map_indices(self, indices: Collection[int]) -> set[int]:
        """Return the indices of all expanded columns that come from the source columns `indices`."""
        return {
            expanded_index
            for index in indices
            for expanded_index in range(self._starts[index], self._starts[index + 1])
        }

    def expand_rows(self, raw_rows: RawRows) -> RawRows:
        """Return rows of the source table with the columns of `sheet`. Raises InputError for a malformed vector."""
        limits.check_shape(self.raw_table.name, len(raw_rows.line_numbers), len(self.raw_table.names))
        columns: list[RawColumn] = []
        blocks = [ColumnBlock(self.map_index(block.first_index), block.values) for block in raw_rows.blocks]
        for index, column in enumerate(raw_rows.columns):
            if index in self._widths:
                blocks.append(ColumnBlock(len(columns), self._parse_column(index, raw_rows)))
                columns += list(blocks[-1].values.T)
            else:
                columns.append(column)
        return replace(raw_rows, columns=columns, blocks=tuple(blocks))

    def _map_keys(self, by_index: Mapping[int, _Value]) -> dict[int, _Value]:
        """Re-key a per-column mapping by expanded index."""
        return {
            expanded_index: value for index, value in by_index.items() for expanded_index in self.map_indices([index])
        }

    def _read_chunks(self, text_indices: set[int]) -> Iterator[RawRows]:
        """Yield expanded chunks of rows, with the expanded columns in `text_indices` as strings."""
        source_text = {index for index, start in enumerate(self._starts[:-1]) if start in text_indices}
        for chunk in self._source.iter_chunks(source_text | set(self._widths)):
            raw_rows = self.expand_rows(chunk)
            for index in text_indices:
                raw_rows.columns[index] = as_text(raw_rows.columns[index])
            yield raw_rows

    def _parse_column(self, index: int, raw_rows: RawRows) -> Float64Array:
        """Parse source column `index` to shape (n_rows, width), with NaN rows for missing values."""
        width = self._widths[index]
        values = np.full((len(raw_rows.line_numbers), width), np.nan)
        for row, field in enumerate(map(str.strip, as_text(raw_rows.columns[index]))):
            if field.lower() in self._missing:
                continue
            vector = _parse_elements(_split_elements(field)[0])
            if vector is not None and len(vector) == width:
                values[row] = vector
                continue
            if _ELLIPSIS in field:
                problem = "the vector was saved with '...' in place of some elements. Export it again with tolist()"
            elif vector is None:
                problem = f"'{field[:80]}' is not a vector of numbers. Correct it"
            else:
                problem = f"the vector has length {len(vector):,}; expected {width:,}. Correct it"
            drop_option = format_option_hint("drop", self._source.names[index])
            raise self._source.make_value_error(
                raw_rows.line_numbers[row], index, f"{problem}, or train with {drop_option}."
            )
        return values


def expand_query_vectors(raw_table: RawTable, schema: Schema, missing: Sequence[str] = ()) -> RawTable:
    """Expand the vector columns that supply features of a trained model.

    Parameters
    ----------
    raw_table : RawTable
        Query or test rows.
    schema : Schema
        The training schema. A column that it lists unexpanded is not expanded.
    missing : sequence of str
        Additional markers of a missing value.

    Returns
    -------
    RawTable
        The expanded table, or `raw_table` itself if there is nothing to expand.
    """
    feature_names = {feature.name for feature in schema.features}
    if feature_names <= raw_table.indices_by_name.keys():
        return raw_table
    training_names = {*feature_names, *schema.columns}
    element_counts = Counter(
        match[1].casefold()
        for name in training_names - raw_table.indices_by_name.keys()
        if (match := re.fullmatch(r"(.+)_[0-9]+", name))
    )
    if not raw_table.has_header:  # generated names shift when the target column is absent
        training_names.discard(schema.target)
    skipped = {index for name, index in raw_table.indices_by_name.items() if name in training_names}
    # The schema gives the width even if the first chunk has only missing values.
    widths = {
        index: element_counts[name.casefold()]
        for name, index in raw_table.indices_by_name.items()
        if raw_table.has_header and index not in skipped and element_counts[name.casefold()]
    }
    if not widths and (first_chunk := next(raw_table.iter_chunks(set()), None)):
        widths = find_vector_widths(raw_table, first_chunk, skipped)
    return VectorExpansion(raw_table, widths, [*schema.missing, *missing]).raw_table if widths else raw_table
