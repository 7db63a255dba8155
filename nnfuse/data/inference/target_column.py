"""Validate the target column: reject non-categorical targets, one-hot leakage and transposed tables."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from nnfuse.array_types import BoolArray, Float64Array
from nnfuse.data.inference.column_types import (
    MISSING_IN_ANY_COLUMN,
    MISSING_IN_NUMERIC_COLUMNS,
    FactorizedColumn,
    match_markers,
)
from nnfuse.data.inference.identifiers import (
    MIN_ROWS_FOR_INFERENCE,
    has_identifier_name,
    is_date_column,
    split_column_name,
)
from nnfuse.data.inference.value_parsers import (
    are_booleans,
    detect_binary_columns,
    is_number,
    parse_boolean,
    parse_numbers,
)
from nnfuse.data.readers.raw_table import RawColumn, RawRows, RawTable, as_text, is_blank, is_text
from nnfuse.data.source import format_option_hint
from nnfuse.exceptions import InputError

TARGET_NAMES = frozenset(("class", "classes", "label", "target", "outcome"))
"""Column names that explicitly denote the target."""
_LIKELY_TARGET_NAMES = TARGET_NAMES | {"y", "type", "species", "category", "diagnosis", "status", "result", "survived"}
_CLASS_WORDS = _LIKELY_TARGET_NAMES | {
    "labels",
    "grade",
    "quality",
    "rating",
    "stage",
    "digit",
    "cluster",
    "variety",
    "churn",
}
COUNT_WORDS = {"n", "num", "number", "count", "counts", "cnt", "total", "qty", "quantity", "age", "visits", "children"}
_YEARS = range(1800, 2101)
MAX_TYPICAL_CLASSES = 20
_SEVERE_MISSING_FRACTION = 0.01
"""Fraction of missing labels from which an inferred target is implausible."""
_REGRESSION_ADVICE = " For regression, use `regressor:` in a config, or `--task regression`."

_PREFIX = re.compile(r"(.+?)[_ .=:-]")
_GENERIC_PREFIXES = frozenset(("", "is", "has", "had", "was", "flag", "x", "v", "f", "col", "var", "attr", "feature"))
_MIN_EXPECTED_OVERLAP = 5
"""Independent indicators with this expected overlap are disjoint with probability below 1%."""
_MIN_ROWS_FOR_COMPLEMENT = 20

_MIN_TRANSPOSED_SAMPLES = 4
_TRANSPOSE_CHECK_ROWS = 20


class _TargetCandidate(NamedTuple):
    """A column with few enough distinct values to be the target. `is_complete` means that none is missing."""

    name: str
    distinct_count: int
    has_class_name: bool
    is_text: bool
    is_complete: bool


def is_target_name(name: str) -> bool:
    """Test whether `name` is a conventional target name, such as `label` or `species`."""
    return name.lower() in _LIKELY_TARGET_NAMES


def _contains_class_word(name: str) -> bool:
    """Test whether any word of `name` suggests a target, as in `class_id` or `wine quality`."""
    return not _CLASS_WORDS.isdisjoint(split_column_name(name))


def check_target(
    raw_table: RawTable,
    raw_rows: RawRows,
    target: int,
    labels: FactorizedColumn,
    *,
    is_inferred: bool,
    assigned_columns: Collection[int],
) -> None:
    """Reject a non-categorical target, or an inferred target if another column is more plausible.

    Parameters
    ----------
    raw_table : RawTable
        The source of `raw_rows`.
    raw_rows : RawRows
        Untyped rows.
    target : int
        Index of the target column.
    labels : FactorizedColumn
        The target's values.
    is_inferred : bool
        Whether the target is the default last column instead of a specified one.
    assigned_columns : Collection[int]
        Indices of the columns with another user-specified role, which are never suggested.

    Raises
    ------
    InputError
        If the target is rejected. The message suggests alternatives.
    """
    name = raw_table.names[target]
    other_indices = [
        index
        for index in range(len(raw_table.names))
        if index != target and index not in assigned_columns and index not in raw_table.vectors
    ]
    subject = (
        f"{raw_table.name}: the last column, '{name}'," if is_inferred else f"{raw_table.name}: the target, '{name}',"
    )
    numbers = parse_label_numbers(labels, raw_table.decimal)
    is_trusted = not is_inferred or is_target_name(name)
    if problem := find_target_problem(labels, numbers, is_trusted=is_trusted):
        advice = format_target_suggestions(find_target_candidates(raw_table, raw_rows, other_indices))
        if raw_table.reader_options["format"] == "NumPy" and is_inferred:
            advice += f" If the labels are in another file, set {format_option_hint('labels', 'FILE')}."
        if len(labels.uniques) > 1 and not find_target_problem(labels, numbers, is_trusted=True):
            advice += f" If '{name}' is the target, set {format_option_hint('target', name)}."
        raise InputError(
            f"{subject} {problem}; expected class labels.{_REGRESSION_ADVICE * (len(numbers) > 1)} {advice}"
        )
    if is_trusted:
        return
    if alternatives := [
        raw_table.names[column_index]
        for column_index in other_indices
        if raw_table.names[column_index].lower() in TARGET_NAMES
    ]:
        raise InputError(
            f"{raw_table.name}: the target could be the column '{alternatives[0]}' or the last one, '{name}'. "
            f"Set {format_option_hint('target', alternatives[0])} or {format_option_hint('target', name)}."
        )
    if not _contains_class_word(name) and (concern := _find_target_concern(raw_table, target, labels, numbers)):
        candidates = [
            candidate
            for candidate in find_target_candidates(raw_table, raw_rows, other_indices)
            if candidate.has_class_name or concern.is_outranked_by(candidate)
        ]
        if candidates and (concern.is_severe or any(candidate.has_class_name for candidate in candidates)):
            raise InputError(
                f"{subject} {concern.reason}, so it may not be the target. {format_target_suggestions(candidates)} "
                f"If '{name}' is the target, set {format_option_hint('target', name)}."
            )


def parse_label_numbers(labels: FactorizedColumn, decimal: str | None) -> Float64Array:
    """Return the finite numbers among the first 1,000 distinct labels; none unless over 90% of these are numbers."""
    numbers = parse_numbers(labels.uniques[:1000], decimal).values
    return numbers[np.isfinite(numbers)] if 10 * np.isfinite(numbers).sum() > 9 * len(numbers) else numbers[:0]


def find_target_problem(labels: FactorizedColumn, numbers: Float64Array, *, is_trusted: bool) -> str | None:
    """Return why `labels` cannot be classes, or None. `numbers` holds their values, or is empty for text labels."""
    counts = labels.count_values()
    distinct_count, row_count = len(counts), int(counts.sum())
    if distinct_count < 2:
        return f"holds only '{labels.uniques[0]}'" if distinct_count else "is empty"
    has_many_values, mostly_distinct = distinct_count > MAX_TYPICAL_CLASSES, distinct_count * 2 > row_count
    has_many_singletons = mostly_distinct or 4 * np.count_nonzero(counts == 1) > distinct_count
    if (numbers % 1).any():
        if (
            (has_many_values and has_many_singletons)
            if is_trusted
            else (has_many_values or (mostly_distinct and distinct_count > 3))
        ):
            return f"holds continuous values ({distinct_count:,} distinct numbers in {row_count:,} rows)"
    elif not is_trusted and mostly_distinct and distinct_count > 10:
        return f"has {distinct_count:,} distinct values in {row_count:,} rows"
    # Integer class labels are nearly consecutive, or else each occurs in several rows.
    elif has_many_values and len(numbers) and np.abs(numbers).max() > (2 if is_trusted else 1.2) * distinct_count:
        return (
            f"holds {distinct_count:,} distinct numbers, like a measurement"
            if has_many_singletons or not is_trusted
            else None
        )
    return None


class _TargetConcern(NamedTuple):
    """Evidence against an inferred target. Unless severe, it counts only if another column has a class-like name."""

    reason: str
    is_severe: bool = True
    accepts_numeric_alternative: bool = False

    def is_outranked_by(self, candidate: _TargetCandidate) -> bool:
        """Test whether `candidate` is a more plausible target despite not having a class-like name."""
        is_likely = candidate.is_text or (self.accepts_numeric_alternative and candidate.distinct_count <= 5)
        return is_likely and candidate.is_complete and candidate.distinct_count <= MAX_TYPICAL_CLASSES


def _find_target_concern(
    raw_table: RawTable, target: int, labels: FactorizedColumn, numbers: Float64Array
) -> _TargetConcern | None:
    """Return evidence that an inferred target is an identifier, a year, a count or incomplete, or None."""
    name, counts = raw_table.names[target], labels.count_values()
    is_declared = target in raw_table.categories  # by WEKA's convention, the last nominal attribute is the class
    are_nonnegative_integers = len(numbers) > 0 and not (numbers % 1).any() and numbers.min() >= 0
    if has_identifier_name(name):
        return _TargetConcern("is named as an identifier", accepts_numeric_alternative=True)
    if are_years(numbers) or (are_nonnegative_integers and "year" in split_column_name(name)):
        return _TargetConcern("holds years", accepts_numeric_alternative=True)
    if are_nonnegative_integers and len(counts) > 2 and not is_declared and raw_table.has_header:
        if not COUNT_WORDS.isdisjoint(split_column_name(name)):
            return _TargetConcern("looks like a count", accepts_numeric_alternative=True)
        # The largest values of a count variable are rare.
        has_thin_tail = (
            len(counts) > 4
            and 3 * counts[labels.uniques.index(max(labels.uniques, key=_get_numeric_sort_key))] < counts.max()
        )
        if has_thin_tail or len(counts) > 3:
            return _TargetConcern("looks like a count", is_severe=bool(has_thin_tail))
    if missing_count := int(np.count_nonzero(labels.codes < 0)):
        is_severe = (
            missing_count >= _SEVERE_MISSING_FRACTION * len(labels.codes)
            and not is_declared
            and not are_booleans(labels.uniques)
        )
        return _TargetConcern(f"has no value in {missing_count:,} of {len(labels.codes):,} rows", is_severe)
    return None


def are_years(numbers: Float64Array) -> bool:
    """Test whether `numbers`, of shape (n_values,), is non-empty and holds only integers from 1800 to 2100."""
    return len(numbers) > 0 and bool(np.isin(numbers, _YEARS).all())


def _get_numeric_sort_key(digits: str) -> tuple[int, str]:
    """Return a key that sorts digit strings numerically."""
    return len(digits), digits


def find_target_candidates(
    raw_table: RawTable, raw_rows: RawRows, other_indices: Sequence[int]
) -> list[_TargetCandidate]:
    """Find the columns with few enough distinct values to be the target, most plausible first."""
    candidates = []
    for column_index in other_indices:
        name, column = raw_table.names[column_index], raw_rows.columns[column_index]
        has_class_name = _contains_class_word(name)
        max_distinct = max(2, len(column) // 2 if has_class_name else min(50, len(column) // 2))
        if len(pd.unique(column[: 4 * max_distinct])) > max_distinct + 5 or is_date_column(column):
            continue
        if is_text(column):
            strings = FactorizedColumn.from_column(column).uniques
            is_missing = match_markers(strings, MISSING_IN_ANY_COLUMN | {"na"})
            distinct_count, is_complete = int((~is_missing).sum()), not is_missing.any()
        else:
            values = pd.unique(column[~is_blank(column)])
            distinct_count, is_complete = 0 if (values % 1).any() else len(values), not is_blank(column).any()
        if 2 <= distinct_count <= max_distinct:
            # A numeric column named `y` or `rating` is as likely to be a measurement.
            has_class_name &= is_text(column) or distinct_count <= 3
            candidates.append(_TargetCandidate(name, distinct_count, has_class_name, is_text(column), is_complete))
    return sorted(
        candidates,
        key=lambda candidate: (not candidate.has_class_name, not candidate.is_complete, candidate.distinct_count),
    )


def format_target_suggestions(candidates: Sequence[_TargetCandidate]) -> str:
    """Format advice on which target to specify, given `candidates` from `find_target_candidates`."""
    if not candidates:
        return f"Specify the target with {format_option_hint('target', 'COLUMN')}."
    candidate_list = ", ".join(
        f"'{candidate.name}' ({candidate.distinct_count} values)" for candidate in candidates[:5]
    )
    return f"Candidate targets: {candidate_list}. Choose one with {format_option_hint('target', candidates[0].name)}."


def find_one_hot_siblings(
    names: Sequence[str], columns: Sequence[RawColumn], target: int, labels: FactorizedColumn
) -> list[int]:
    """Find the columns that one-hot encode the same variable as the target.

    Parameters
    ----------
    names : sequence of str
        Column names.
    columns : sequence of ndarray of shape (n_rows,)
        Untyped values of the labeled rows.
    target : int
        Index of the target column.
    labels : FactorizedColumn
        The target's values.

    Returns
    -------
    list of int
        Indices of the indicators of a class that are named after the target (`class_a` beside `class`). If the
        target is itself an indicator, also those of the other indicators in its group.
    """
    if len(labels.codes) < MIN_ROWS_FOR_INFERENCE:
        return []
    class_indicators = [
        index
        for index, name in enumerate(names)
        if name.casefold().startswith(names[target].casefold())
        and _PREFIX.match(name, len(names[target]) - 1, len(names[target]) + 1)
        and _is_class_indicator(_parse_indicator(columns[index]), labels)
    ]
    if not are_booleans(labels.uniques):
        return class_indicators
    target_mask = np.array([parse_boolean(string) for string in labels.uniques], dtype=np.bool_)[labels.codes]
    return class_indicators + _find_indicator_group(names, columns, target, target_mask)


def _find_indicator_group(
    names: Sequence[str], columns: Sequence[RawColumn], target: int, mask: BoolArray
) -> list[int]:
    """Find the indicators that are mutually exclusive with the target's `mask`, by name prefix or by adjacency."""
    prefixes = [match[1].casefold() if (match := _PREFIX.match(name)) else "" for name in names]

    @cache
    def get_disjoint_mask(index: int) -> BoolArray | None:
        """Return column `index` as a mask if it is an indicator that is false wherever the target is true."""
        indicator = _parse_indicator(columns[index])
        return None if indicator is None or (indicator & mask).any() else indicator

    if prefixes[target]:
        masks = {
            index: indicator
            for index, prefix in enumerate(prefixes)
            if prefix == prefixes[target] and (indicator := get_disjoint_mask(index)) is not None
        }
        counts = sum(masks.values(), mask.astype(np.int64))
        # With `drop_first`, the rows of the first level have no indicator.
        expected_overlap = mask.mean() * (counts.sum() - mask.sum())
        is_partial_group = prefixes[target] not in _GENERIC_PREFIXES and expected_overlap >= _MIN_EXPECTED_OVERLAP
        if counts.max() == 1 and (counts.all() or is_partial_group):
            return list(masks)

    group, covered = [], mask.copy()
    for indices in (range(target + 1, len(names)), range(target - 1, -1, -1)):
        for index in indices:
            indicator = None if covered.all() else get_disjoint_mask(index)
            if indicator is None or (indicator & covered).any():
                break
            group.append(index)
            covered |= indicator
    # The levels of a one-hot feature that determines the class share their prefix with a column outside the group.
    group_prefixes = {prefixes[index] for index in group} - _GENERIC_PREFIXES - {prefixes[target]}
    is_feature = any(prefix in group_prefixes and index not in group for index, prefix in enumerate(prefixes))
    has_enough_rows = len(group) > 1 or len(mask) >= _MIN_ROWS_FOR_COMPLEMENT
    return group if covered.all() and has_enough_rows and not is_feature else []


def _is_class_indicator(indicator: BoolArray | None, labels: FactorizedColumn) -> bool:
    """Test whether `indicator` is true in exactly the rows of one class."""
    return indicator is not None and np.array_equal(indicator, labels.codes == labels.codes[indicator.argmax()])


def _parse_indicator(column: RawColumn) -> BoolArray | None:
    """Return the rows in which a 0/1 or Boolean column is true, or None for any other column."""
    if not is_text(column):
        is_binary = detect_binary_columns(column) and ((column == 0) | (column == 1) | np.isnan(column)).all()
        return np.asarray(column == 1) if is_binary else None
    factorized = FactorizedColumn.from_column(column)
    factorized = factorized.drop_values(match_markers(factorized.uniques, MISSING_IN_NUMERIC_COLUMNS))
    return (
        np.array([*map(parse_boolean, factorized.uniques), False])[factorized.codes]
        if are_booleans(factorized.uniques)
        else None
    )


def is_label_row(fields: Sequence[str]) -> bool:
    """Test whether a row looks like the target of a transposed table.

    Parameters
    ----------
    fields : Sequence[str]
        The row's text values.

    Returns
    -------
    bool
        True if the first field is a target name and the others repeat a few values.
    """
    name, *labels = (value.strip() for value in fields)
    if len(labels) < _MIN_TRANSPOSED_SAMPLES or not (is_target_name(name) or name.lower() in ("group", "condition")):
        return False
    return all(labels) and 2 <= len(set(labels)) <= len(labels) / 2


def _create_transposed_error(name: str, location: str, title: str) -> InputError:
    """Create the error for a table whose samples are columns, as is common for gene expression data."""
    return InputError(
        f"{name} looks transposed: {location}, '{title.strip()}', holds a class for each column. Expected one row "
        "per sample and one column per feature; transpose the table."
    )


def check_orientation(raw_table: RawTable, raw_rows: RawRows) -> None:
    """Reject a table whose samples are columns instead of rows.

    Parameters
    ----------
    raw_table : RawTable
        The source of `raw_rows`.
    raw_rows : RawRows
        Untyped rows.

    Raises
    ------
    InputError
        If the header or a data row holds a class label for each column.
    """
    if is_label_row(raw_table.raw_names):
        raise _create_transposed_error(raw_table.name, "the first row", raw_table.raw_names[0])
    first_column = raw_rows.columns[0]
    if not is_text(first_column) or len(set(first_column[:1000])) < 0.9 * len(first_column[:1000]):
        return
    if any(map(is_target_name, raw_table.raw_names[1:])):
        return

    def get_row(row_index: int) -> list[str]:
        """Return one row as stripped text."""
        return [as_text(column[row_index : row_index + 1])[0].strip() for column in raw_rows.columns]

    for row_index in np.flatnonzero([is_target_name(value.strip()) for value in first_column])[:5].tolist():
        if is_label_row(label_row := get_row(row_index)):
            # In a vocabulary table, a middle row named `class` may be an ordinary sample.
            other_rows = [
                get_row(index)[1:]
                for index in range(min(len(first_column), _TRANSPOSE_CHECK_ROWS))
                if index != row_index
            ]
            has_text_labels = not any(map(is_number, label_row[1:]))
            dissimilar_count = sum(
                len(set(other_row)) > len(set(label_row[1:])) + 1 or (has_text_labels and is_number(other_row[0]))
                for other_row in other_rows
            )
            if (
                not raw_table.has_header
                or row_index in (0, len(first_column) - 1)
                or 2 * dissimilar_count > len(other_rows)
            ):
                raise _create_transposed_error(
                    raw_table.name, f"{raw_table.row_unit} {raw_rows.line_numbers[row_index]}", label_row[0]
                )
