"""Detect identifier columns by name and content.

Identifiers are dropped from the features, because they leak the target in a file sorted by class.
"""

import re
from collections.abc import Iterable, Sequence, Sized

import numpy as np
import pandas as pd

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.data.inference.column_types import (
    MISSING_IN_NUMERIC_COLUMNS,
    FactorizedColumn,
    are_alphanumeric_codes,
    match_markers,
)
from nnfuse.data.inference.value_parsers import are_dates, are_times, infer_date_order, parse_dates, parse_numbers
from nnfuse.data.readers.raw_table import RawColumn, RawTable, is_text
from nnfuse.data.table import Table

_MIN_UNIQUE_FRACTION = 0.9
"""Ratio of distinct values to rows from which a column counts as unique."""
MIN_ROWS_FOR_INFERENCE = 8
"""With fewer rows, values can be distinct or consecutive by chance, so only the column name is evidence."""

FREE_TEXT = "free text"
"""The reason given for excluding a column of sentences."""

_SAMPLE_ROWS = 1000
_MAX_SENTENCE_CATEGORIES = 20
_MIN_ROWS_FOR_UNIQUE_CODES = 100
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")
"""Thai, kana and Han characters."""
_ID_WORDS = {"id", "uuid", "guid", "identifier", "rowid", "rownames"}
_COUNTER_WORDS = {"no", "nr", "num", "number", "key", "code", "row", "index", "idx", "serial", "name", "#"}
_DATE_REASON = "dates, which tend to follow the order of the rows"
_DATE_WORDS = {"date", "datum", "datetime", "timestamp"}
_UNIX_EPOCH_SERIAL = 25_569
"""Spreadsheet serial number of 1970-01-01. Serial numbers count days from the end of 1899."""
_SERIAL_DATE_RANGE = (20_000, 60_000)
"""Serial numbers accepted as dates: the years 1954 to 2064."""
_EXPORTED_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")
"""Names that pandas gives to an exported row index."""


def split_column_name(name: str) -> list[str]:
    """Split `name` into lowercase words at punctuation, digits and case changes. The result is never empty."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#", name)] or [""]


def has_identifier_name(name: str) -> bool:
    """Test whether `name` begins or ends with a word such as `id` or `uuid`."""
    words = split_column_name(name)
    return words[0] in _ID_WORDS or words[-1] in _ID_WORDS


def is_date_column(column: RawColumn) -> bool:
    """Test whether `column` is text whose first non-missing values are mostly dates."""
    return is_text(column) and are_dates(list(dict.fromkeys(_sample_present_values(column))))


def factorize_identifier(column: RawColumn) -> Int64Array:
    """Assign equal codes to rows with equal identifiers.

    Parameters
    ----------
    column : ndarray of shape (n_rows,)
        Untyped values.

    Returns
    -------
    ndarray of shape (n_rows,)
        Codes in order of first appearance; -1 for a missing identifier.
    """
    return _factorize_text(column).codes if is_text(column) else np.asarray(pd.factorize(column)[0], dtype=np.int64)


def encode_sorted_identifier(column: RawColumn) -> Int64Array:
    """Return the rank of each value of a complete `column`, of shape (n_rows,), in the order that `cv.group` uses."""
    return _factorize_text(column).sort_values().codes if is_text(column) else np.unique(column, return_inverse=True)[1]


def parse_dropped_dates(table: Table) -> dict[str, Float64Array]:
    """Parse the dropped date columns, skipping those whose day and month order is ambiguous.

    Parameters
    ----------
    table : Table
        Supplies `dropped_values`.

    Returns
    -------
    dict[str, Float64Array]
        Days since 1970, of shape (n_rows,), by column name.
    """
    days = {}
    for name, column in table.dropped_values.items():
        if is_date_column(column):
            factorized = _factorize_text(column)
            order, ambiguous_index = (
                (table.schema.dates, None) if table.schema.dates else infer_date_order(factorized.uniques)
            )
            if ambiguous_index is None:
                days[name] = np.append(parse_dates(factorized.uniques, order), np.nan)[factorized.codes]
        elif not is_text(column) and (serial_days := _parse_serial_dates(name, column)) is not None:
            days[name] = serial_days
    return days


def _parse_serial_dates(name: str, column: RawColumn) -> Float64Array | None:
    """Convert spreadsheet serial numbers to days since 1970, or return None unless name and range suggest a date."""
    if _DATE_WORDS.isdisjoint(split_column_name(name)) or not len(numbers := _select_finite(column)):
        return None
    return (
        column.astype(np.float64) - _UNIX_EPOCH_SERIAL
        if _SERIAL_DATE_RANGE[0] < numbers.min() <= numbers.max() < _SERIAL_DATE_RANGE[1]
        else None
    )


def detect_identifier(raw_table: RawTable, column_index: int, column: RawColumn, *, is_first: bool) -> str | None:
    """Decide whether a column is an identifier, a date or free text instead of a feature.

    Parameters
    ----------
    raw_table : RawTable
        The source of the column.
    column_index : int
        Index of the column in `raw_table`.
    column : ndarray of shape (n_rows,)
        Untyped values.
    is_first : bool
        Whether this is the first non-empty column.

    Returns
    -------
    str | None
        The reason for dropping the column, or None to use it as a feature.
    """
    if column_index in raw_table.durations or column_index in raw_table.ordered or column_index in raw_table.vectors:
        return None
    if not is_text(column):
        is_date = _parse_serial_dates(raw_table.raw_names[column_index], column[:_SAMPLE_ROWS]) is not None
        return _DATE_REASON if is_date else _detect_numeric_identifier(raw_table, column_index, column, is_first)
    sample = _sample_present_values(column)
    sample_uniques = list(dict.fromkeys(sample))
    if are_dates(sample_uniques):
        return _DATE_REASON
    if are_times(sample_uniques):
        return None
    numbers = parse_numbers(sample_uniques, raw_table.decimal).values
    are_numbers = np.isnan(numbers).sum() * 2 < len(sample_uniques)
    if (are_numbers and (_select_finite(numbers) % 1).any()) or _has_low_cardinality(
        raw_table.raw_names[column_index], sample_uniques, sample
    ):
        return None
    codes, uniques = pd.factorize(column)
    if are_numbers:
        numbers = parse_numbers([string.strip() for string in uniques], raw_table.decimal).values
        if not _drop_missing(uniques[np.isnan(numbers)]):
            return _detect_numeric_identifier(raw_table, column_index, numbers[codes], is_first)
    missing_codes = [code for code, string in enumerate(uniques[:_SAMPLE_ROWS]) if not _drop_missing([string])]
    row_count, distinct_count = len(codes) - int(np.isin(codes, missing_codes).sum()), len(uniques) - len(missing_codes)
    is_unique = row_count >= MIN_ROWS_FOR_INFERENCE and distinct_count >= _MIN_UNIQUE_FRACTION * row_count
    if are_numbers and is_unique and row_count >= _MIN_ROWS_FOR_UNIQUE_CODES:
        are_numbers = not are_alphanumeric_codes([string.strip() for string in uniques], numbers)
    if are_numbers:  # the non-numeric values are errors, unless the column is an identifier
        name_reason = _detect_identifier_by_name(raw_table.raw_names[column_index], distinct_count, row_count)
        return name_reason or _detect_numeric_identifier(raw_table, column_index, numbers[codes], is_first)
    if (is_unique or distinct_count > _MAX_SENTENCE_CATEGORIES) and _are_sentences(sample_uniques):
        return FREE_TEXT
    if is_unique:
        return f"a name or identifier: {distinct_count:,} distinct values in {row_count:,} rows"
    return _detect_identifier_by_name(raw_table.raw_names[column_index], distinct_count, row_count)


def _are_sentences(values: Sequence[str]) -> bool:
    """Distinguish sentences from names and addresses, which are short and mostly capitalized."""
    words = [word for value in values for word in value.split(maxsplit=50) if any(map(str.isalpha, word))]
    uncapitalized_count = sum(word[0].isalpha() and not word[0].isupper() for word in words)
    unspaced_count = sum(len(_UNSPACED_SCRIPT.findall(value)) for value in values)
    is_mostly_uncapitalized = len(words) >= 3 * len(values) and 2 * uncapitalized_count > len(words)
    return is_mostly_uncapitalized or len(words) >= 8 * len(values) or unspaced_count >= 12 * len(values)


def _sample_present_values(column: RawColumn) -> list[str]:
    """Return the first non-missing values of a text column."""
    return _drop_missing(column[:_SAMPLE_ROWS]) or _drop_missing(column)[:_SAMPLE_ROWS]


def _factorize_text(column: RawColumn) -> FactorizedColumn:
    """Factorize a text column, with code -1 for missing-value markers."""
    factorized = FactorizedColumn.from_column(column)
    return factorized.drop_values(match_markers(factorized.uniques, MISSING_IN_NUMERIC_COLUMNS))


def _drop_missing(values: Iterable[str]) -> list[str]:
    """Strip `values` and remove the missing-value markers."""
    return [value for value in map(str.strip, values) if value.lower() not in MISSING_IN_NUMERIC_COLUMNS]


def _has_low_cardinality(title: str, uniques: Sized, sample: Sized) -> bool:
    """Test whether a sample already rules out an identifier, which avoids a pass over all rows."""
    return not has_identifier_name(title) and 3 * len(uniques) < len(sample)


def _detect_identifier_by_name(name: str, distinct_count: int, row_count: int) -> str | None:
    """Return the reason for dropping a column whose name and cardinality indicate an identifier, or None."""
    # A low-cardinality ID (a shop's) is a category. A high-cardinality ID (a patient's) identifies rows.
    has_high_cardinality = distinct_count >= _MIN_UNIQUE_FRACTION * row_count or distinct_count > max(
        20, row_count / 50
    )
    if distinct_count > 1 and (
        (has_identifier_name(name) and has_high_cardinality)
        or (split_column_name(name)[-1] in _COUNTER_WORDS and distinct_count == row_count)
    ):
        return f"named as an identifier, with {distinct_count:,} distinct values in {row_count:,} rows"
    return None


def _detect_numeric_identifier(
    raw_table: RawTable, column_index: int, column: Float64Array, is_first: bool
) -> str | None:
    """Return the reason for dropping an integer column that is a row index or an identifier, or None."""
    if float(column[0]) % 1 > 0:
        return None
    title, sample = raw_table.raw_names[column_index], _select_finite(column[:_SAMPLE_ROWS])
    if (sample % 1).any():
        return None
    is_index = raw_table.has_header and is_first and _EXPORTED_INDEX_NAME.fullmatch(title)
    if not is_index and _has_low_cardinality(title, pd.unique(sample), sample):
        return None
    numbers = _select_finite(column)
    if len(numbers) < 2 or (numbers != np.rint(numbers)).any():
        return None
    if is_index:
        return "a row index without a name"
    sorted_numbers = np.sort(numbers)
    row_count, distinct_count = len(numbers), 1 + int(np.count_nonzero(np.diff(sorted_numbers)))
    if row_count >= MIN_ROWS_FOR_INFERENCE and distinct_count >= _MIN_UNIQUE_FRACTION * row_count:
        span = sorted_numbers[-1] - sorted_numbers[0] + 1
        if span <= distinct_count * (1.25 if row_count >= 30 else 1):
            return "a row number"
        # Measurements drawn from this span would all differ with a probability of about exp(−rows² / 2 span).
        steps = np.diff(numbers)
        if (steps > 0).all() and (
            row_count**2 / (2 * span) > 12 or (is_first and row_count >= 30 and not np.ptp(steps))
        ):
            return "a row number with gaps"
        if (
            is_first
            and not raw_table.has_header
            and row_count >= 100
            and sorted_numbers[0] > 0
            and sorted_numbers[row_count // 2] >= 100_000
        ):
            return "an identifier: long, nearly unique whole numbers in the first column"
    return _detect_identifier_by_name(title, distinct_count, row_count)


def _select_finite(numbers: RawColumn) -> Float64Array:
    """Return the finite elements of `numbers` as float64."""
    return numbers[np.isfinite(numbers)].astype(np.float64, copy=False)
