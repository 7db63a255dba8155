"""Decide whether a target column holds quantities, and parse and validate the target of a regression."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from nnfuse.array_types import Float64Array
from nnfuse.data.inference.column_types import ColumnReader, FactorizedColumn
from nnfuse.data.inference.identifiers import has_identifier_name, split_column_name
from nnfuse.data.inference.target_column import (
    COUNT_WORDS,
    MAX_TYPICAL_CLASSES,
    TARGET_NAMES,
    are_years,
    find_target_candidates,
    find_target_problem,
    format_target_suggestions,
    is_target_name,
    parse_label_numbers,
)
from nnfuse.data.inference.value_parsers import parse_numbers
from nnfuse.data.readers.raw_table import RawColumn, RawRows, RawTable, format_value
from nnfuse.data.source import format_option_hint
from nnfuse.data.table import Feature
from nnfuse.exceptions import InputError

MAX_TARGET_MAGNITUDE = 1e100
"""The limit on a target value, below which sums of squared errors are finite."""
_CATEGORY_WORDS = frozenset(
    ("class", "classes", "label", "labels", "category", "type", "species", "diagnosis", "code", "cluster", "id", "zip")
)
_MONETARY_WORDS = frozenset(("price", "cost", "amount", "charges", "income", "salary", "wage", "sales", "revenue"))
_QUANTITY_WORDS = COUNT_WORDS.union(
    _MONETARY_WORDS, ("demand", "weight", "height", "length", "duration", "temperature", "distance", "speed")
)
_ATTRIBUTE_WORDS = frozenset(("type", "status", "category", "grade", "quality", "rating", "stage", "variety"))
"""Class-like words that usually name a feature of a monetary target, as in `fuel_type` or `marital_status`."""
_MIN_SUSPECT_MISSING_FRACTION = 0.1
_MIN_MEASUREMENT_INTEGERS = 100
"""With more distinct values, integers that are not consecutive are measurements even if each one repeats."""


def is_quantity_target(raw_table: RawTable, target: int, labels: FactorizedColumn, *, is_inferred: bool) -> bool:
    """Decide whether a target means regression when no task is specified.

    Parameters
    ----------
    raw_table : RawTable
        The source of `labels`.
    target : int
        Index of the target column.
    labels : FactorizedColumn
        The target's values, parsed as categories.
    is_inferred : bool
        Whether the target is the default last column instead of a specified one.

    Returns
    -------
    bool
        True for numbers that cannot be class labels, or that are plainly measurements. False for a default target
        that is an identifier, which `check_target` rejects.
    """
    name, numbers = raw_table.names[target], parse_label_numbers(labels, raw_table.decimal)
    if len(numbers) < 2 or target in raw_table.categories or raw_table.kinds.get(target) == "nominal":
        return False
    if raw_table.is_curated and raw_table.kinds.get(target) == "numeric":  # a bundled regression set
        return True
    is_trusted = not is_inferred or is_target_name(name)
    if not (find_target_problem(labels, numbers, is_trusted=is_trusted) or _are_measurements(name, labels, numbers)):
        return False
    if is_trusted:
        return True
    is_row_number = len(labels.uniques) == len(labels.codes) and bool((np.diff(numbers) == 1).all())
    return not (is_row_number or has_identifier_name(name))


def check_competing_targets(
    raw_table: RawTable, raw_rows: RawRows, target: int, labels: FactorizedColumn, assigned_columns: Collection[int]
) -> None:
    """Reject a default target of quantities if there is evidence that a categorical column is the target.

    The evidence is a class-like or absent name of that column, or years or many missing values in the default target.

    Parameters
    ----------
    raw_table : RawTable
        The source of `raw_rows`.
    raw_rows : RawRows
        Untyped rows.
    target : int
        Index of the default target, the last column.
    labels : FactorizedColumn
        Its values, parsed as categories.
    assigned_columns : Collection[int]
        Indices of the columns with another user-specified role.

    Raises
    ------
    InputError
        If there is such evidence. The message lists the categorical columns that it applies to.
    """
    name = raw_table.names[target]
    other_indices = set(range(len(raw_table.names))) - {target, *assigned_columns, *raw_table.vectors}
    candidates = find_target_candidates(raw_table, raw_rows, sorted(other_indices))
    is_coordinate = name.lower() == "y" and "x" in map(str.lower, raw_table.names)
    has_target_name = is_target_name(name) and not is_coordinate
    missing_count = int(np.count_nonzero(labels.codes < 0))
    if not has_target_name and are_years(parse_label_numbers(labels, raw_table.decimal)):
        evidence = "holds years"
    elif not has_target_name and missing_count >= _MIN_SUSPECT_MISSING_FRACTION * len(labels.codes):
        evidence = f"is missing in {missing_count:,} of {len(labels.codes):,} rows"
    else:
        evidence = "holds quantities, and another column appears to hold class labels"
        candidates = [
            candidate
            for candidate in candidates
            if (candidate.has_class_name and _is_stronger_name(candidate.name, name))
            or not (has_target_name or raw_table.raw_names[raw_table.indices_by_name[candidate.name]])
        ]
    if candidates:
        raise InputError(
            f"{raw_table.name}: the last column, '{name}', {evidence}. {format_target_suggestions(candidates)} "
            f"To predict '{name}', set {format_option_hint('target', name)}."
        )


def _is_stronger_name(candidate_name: str, last_name: str) -> bool:
    """Test whether the class-like `candidate_name` is evidence against the default target `last_name`."""
    if last_name.lower() in TARGET_NAMES:
        return candidate_name.lower() in TARGET_NAMES
    is_monetary = not _MONETARY_WORDS.isdisjoint(split_column_name(last_name))
    return not is_monetary or _ATTRIBUTE_WORDS.isdisjoint(split_column_name(candidate_name))


def _are_measurements(name: str, labels: FactorizedColumn, numbers: Float64Array) -> bool:
    """Test whether numeric labels that could be classes are plainly measurements."""
    words, counts = split_column_name(name), labels.count_values()
    if not _CATEGORY_WORDS.isdisjoint(words):
        return False
    has_many_values = len(counts) > MAX_TYPICAL_CLASSES
    if (numbers % 1).any():
        return has_many_values or (len(counts) > 3 and 2 * len(counts) > counts.sum())
    is_sparse_range = np.ptp(numbers) > 1.2 * len(counts)
    is_diverse = len(counts) > _MIN_MEASUREMENT_INTEGERS or 4 * np.count_nonzero(counts == 1) > len(counts)
    return has_many_values and bool((is_sparse_range and is_diverse) or not _QUANTITY_WORDS.isdisjoint(words))


def parse_numeric_target(reader: ColumnReader, target: int, column: RawColumn) -> Float64Array:
    """Parse a regression target as a numeric feature is parsed, including currency symbols, units and markers.

    Parameters
    ----------
    reader : ColumnReader
        Parser for the rows of `column`.
    target : int
        Index of the target column.
    column : ndarray of shape (n_rows,)
        Untyped values.

    Returns
    -------
    ndarray of shape (n_rows,)
        The values; NaN where missing.

    Raises
    ------
    InputError
        If a value is text, is infinite, or exceeds `MAX_TARGET_MAGNITUDE`.
    """
    raw_table, present = reader.raw_table, reader.factorize_present(column)
    numbers = parse_numbers(present.uniques, raw_table.decimal).values
    is_valid = np.abs(numbers) <= MAX_TARGET_MAGNITUDE
    if not is_valid.all():
        code = int(is_valid.argmin())
        text = present.uniques[code][:80]
        if 2 * np.isnan(numbers).sum() > len(numbers):
            raise InputError(
                f"{raw_table.name}: the target, '{raw_table.names[target]}', holds text such as '{text}'; regression "
                f"needs numbers. Use classification, or set {format_option_hint('target', 'COLUMN')}."
            )
        problem = (
            "is not a number"
            if np.isnan(numbers[code])
            else "is infinite"
            if np.isinf(numbers[code])
            else f"is beyond ±{MAX_TARGET_MAGNITUDE:g}"
        )
        raise raw_table.make_value_error(
            reader.line_numbers[present.find_first_row(code)],
            target,
            f"the target '{text}' {problem}. Correct it, or set {format_option_hint('missing', text)}.",
        )
    # A separate record of units, since those of `reader` describe features.
    return replace(reader, units={}).encode_column(target, column, Feature(raw_table.names[target], "numeric"))


def check_numeric_target(
    raw_table: RawTable,
    raw_rows: RawRows,
    target: int,
    values: Float64Array,
    *,
    is_inferred: bool,
    assigned_columns: Collection[int],
) -> None:
    """Reject a training target that is mostly missing or constant, or a default target that is ambiguous.

    Parameters
    ----------
    raw_table : RawTable
        The source of `raw_rows`.
    raw_rows : RawRows
        Untyped rows.
    target : int
        Index of the target column.
    values : ndarray of shape (n_rows,)
        The output of `parse_numeric_target`.
    is_inferred, assigned_columns : object
        As in `check_target`.

    Raises
    ------
    InputError
        If the target is rejected.
    """
    name, present = raw_table.names[target], values[~np.isnan(values)]
    subject = f"{raw_table.name}: {'the last column' if is_inferred else 'the target'}, '{name}',"
    choose_target = f"set {format_option_hint('target', 'COLUMN')}"
    if 2 * len(present) < len(values):
        raise InputError(
            f"{subject} is missing in {len(values) - len(present):,} of {len(values):,} rows; at most half may be "
            f"missing. Remove those rows from the file, or {choose_target}."
        )
    if not len(present) or present.min() == present.max():
        description = f"is constant ({format_value(present[0])} in every row)" if len(present) else "is empty"
        raise InputError(f"{subject} {description}, so there is nothing to predict. To use another, {choose_target}.")
    if not is_inferred or is_target_name(name):
        return
    if has_identifier_name(name):
        raise InputError(
            f"{subject} is named as an identifier, so it may not be the target. To choose, {choose_target}."
        )
    for index, other_name in enumerate(raw_table.names):
        if other_name.lower() not in TARGET_NAMES or index in assigned_columns:
            continue
        if not any(candidate.has_class_name for candidate in find_target_candidates(raw_table, raw_rows, [index])):
            raise InputError(
                f"{raw_table.name}: the target could be the column '{other_name}' or the last one, '{name}'. "
                f"Set {format_option_hint('target', other_name)} or {format_option_hint('target', name)}."
            )
