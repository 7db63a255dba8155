"""Column type inference and encoding: missing-value markers, spelling normalization and category codes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from nnfuse.array_types import BoolArray, Float64Array, Int64Array
from nnfuse.data.inference.value_parsers import (
    ParsedNumbers,
    TimeFormat,
    are_booleans,
    are_dates,
    are_times,
    detect_binary_columns,
    infer_date_order,
    infer_time_format,
    is_number,
    is_presence_flag,
    normalize_width,
    parse_boolean,
    parse_dates,
    parse_numbers,
    parse_plain_numbers,
    parse_times,
)
from nnfuse.data.readers.raw_table import RawColumn, RawTable, as_text, format_value, is_text
from nnfuse.data.source import DAY_FIRST, MONTH_FIRST, format_option_hint
from nnfuse.data.table import UNSEEN, Feature
from nnfuse.exceptions import InputError

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!", "#nv")
MISSING_IN_ANY_COLUMN = frozenset(
    ("", "?", "n/a", "nan", "null", "<null>", "<na>", "\\n", "n.a.", *_SPREADSHEET_ERRORS)
)
"""Lowercase missing-value markers of every column type."""
MISSING_IN_NUMERIC_COLUMNS = MISSING_IN_ANY_COLUMN | {
    "na",
    "none",
    "nil",
    "missing",
    "unknown",
    "-",
    "--",
    "–",
    "—",
    ".",
    "~",
}
"""Lowercase missing-value markers of numeric columns."""
_BOOLEAN_WORDS = frozenset(("yes", "no", "true", "false"))
_BINARY_LETTER_PAIRS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
_INTEGER_WITH_DECIMALS = re.compile(r"(-?[0-9]+)\.0+")
# O, I and l are mistyped digits. The other excluded suffixes are units and multipliers, as in 34y and 10k.
_INTEGER_CODE = re.compile(
    r"(?i:[0-9]+[-/]?(?!(?:[oilkmgshyx]|yr)$)[a-z]{1,2}[0-9]*)|(?![OI][0-9])[A-Z]{1,3}-?[0-9]+[A-Za-z]?"
)
_DECIMAL_CODE = re.compile(r"[EV][0-9]{2,3}(?:\.[0-9]{1,2})?")

_MAX_LOW_CARDINALITY = 10
"""Up to this many distinct numbers, recurring text makes a column nominal instead of being an error."""


class FactorizedColumn(NamedTuple):
    """A text column as integer codes and distinct values.

    Attributes
    ----------
    codes : ndarray of shape (n_rows,)
        Index of each row's value; -1 for missing.
    uniques : list[str]
        Distinct stripped values, initially in order of first appearance.
    """

    codes: Int64Array
    uniques: list[str]

    @classmethod
    def from_column(cls, column: RawColumn) -> Self:
        """Factorize a raw `column`, merging values that differ only in padding or Unicode form."""
        codes, uniques = pd.factorize(as_text(column))
        strings = uniques.tolist()
        normalized = [string.strip() if string.isascii() else _normalize_unicode(string) for string in strings]
        return cls(codes, strings) if normalized == strings else cls(codes, strings).rename_values(normalized)

    def rename_values(self, names: Sequence[str | None]) -> Self:
        """Rename the distinct values.

        Parameters
        ----------
        names : Sequence[str | None]
            New name of each value. Equal names merge their values, and None makes a value missing.

        Returns
        -------
        FactorizedColumn
            The recoded column.
        """
        codes, strings = pd.factorize(np.array(names, dtype=object))
        return type(self)(np.append(codes, -1)[self.codes], strings.tolist())

    def drop_values(self, mask: BoolArray) -> Self:
        """Return the column with the distinct values selected by `mask` recoded as missing."""
        if not mask.any():
            return self
        return self.rename_values(
            [None if is_dropped else string for string, is_dropped in zip(self.uniques, mask, strict=True)]
        )

    def sort_values(self) -> Self:
        """Return the column with its distinct values sorted, numerically if all are numbers."""
        order = np.array(sorted(range(len(self.uniques)), key=self.uniques.__getitem__), dtype=np.int64)
        numbers = parse_plain_numbers(self.uniques)
        if not np.isnan(numbers).any():
            order = order[np.argsort(numbers[order], kind="stable")]
        return type(self)(np.append(np.argsort(order), -1)[self.codes], [self.uniques[index] for index in order])

    def count_values(self) -> Int64Array:
        """Return the number of rows of each distinct value."""
        return np.bincount(self.codes + 1, minlength=len(self.uniques) + 1)[1:]

    def find_first_row(self, code: int) -> int:
        """Return the index of the first row that has `code`."""
        return int(np.argmax(self.codes == code))


def _normalize_unicode(string: str) -> str:
    """Apply NFC normalization, and strip spaces, byte order marks and zero-width spaces."""
    return unicodedata.normalize("NFC", string).replace("\xa0", " ").strip().strip("\ufeff\u200b")


def match_markers(strings: Sequence[str], markers: Collection[str]) -> BoolArray:
    """Match strings against markers, ignoring the strings' case.

    Parameters
    ----------
    strings : Sequence[str]
        Text values.
    markers : Collection[str]
        Lowercase markers.

    Returns
    -------
    ndarray of bool of shape (n_strings,)
        True where a string is a marker.
    """
    return np.array([string.lower() in markers for string in strings], dtype=np.bool_)


def _infer_missing_markers(strings: Sequence[str]) -> frozenset[str]:
    """Return the lowercase missing-value markers of a nominal column with the values `strings`.

    `None` and `-` are categories in a text column, and `NA` is a category among abbreviations such as `EU`.
    """
    non_markers = (string for string in strings if string.lower() not in MISSING_IN_NUMERIC_COLUMNS)
    first = next(non_markers, None)
    if first is not None and is_number(first) and all(map(is_number, non_markers)):
        return MISSING_IN_NUMERIC_COLUMNS
    return MISSING_IN_ANY_COLUMN if any(map(_is_abbreviation, strings)) else MISSING_IN_ANY_COLUMN | {"na"}


def _is_abbreviation(string: str) -> bool:
    """Test for an uppercase abbreviation of 2 to 5 letters that is not a Boolean or a missing-value marker."""
    return (
        2 <= len(string) <= 5
        and string.isupper()
        and string.isalpha()
        and string.lower() not in {*_BOOLEAN_WORDS, "na", "null"}
    )


def are_alphanumeric_codes(strings: Sequence[str], numbers: Float64Array) -> bool:
    """Test whether a mix of numbers and text is a set of codes, such as `207`, `136` and `207a`.

    The test uses spelling and no frequencies, so every subset of rows that contains such a code gives the same result.

    Parameters
    ----------
    strings : sequence of str
        A column's distinct values.
    numbers : ndarray of shape (n_strings,)
        Their numeric values; NaN for text.

    Returns
    -------
    bool
        True for a code with a letter prefix or suffix among integers, or an ICD-9 code (`V27`) beside `250.01`.
    """
    texts = [strings[index] for index in np.flatnonzero(np.isnan(numbers)).tolist()]
    finite = numbers[np.isfinite(numbers)]
    if not (finite % 1).any():
        return any(map(_INTEGER_CODE.fullmatch, texts))
    return bool((finite.round(2) == finite).all()) and any(map(_DECIMAL_CODE.fullmatch, texts))


def _are_binary_responses(strings: Sequence[str]) -> bool:
    """Test whether the non-missing `strings` are yes/no or true/false words, or a letter pair such as m/f."""
    lowercase = {string.lower() for string in strings} - MISSING_IN_NUMERIC_COLUMNS
    return lowercase <= _BOOLEAN_WORDS or any(lowercase <= pair for pair in _BINARY_LETTER_PAIRS)


def _normalize_spelling(string: str) -> str:
    """Normalize case, character width, spacing, a trailing period and a redundant `.0`."""
    integer_match = _INTEGER_WITH_DECIMALS.fullmatch(string)
    return (
        integer_match[1]
        if integer_match
        else re.sub(r"(?<=\w\w)\.$", "", " ".join(normalize_width(string).casefold().split()))
    )


def _merge_spellings(column: FactorizedColumn) -> tuple[FactorizedColumn, list[str]]:
    """Merge variants such as `Yes`, `YES` and `true` into their most common spelling, and return notes on the
    result.

    Case is preserved where it may be significant: inside a word (`hid`, `hId`), and in values of one or two letters
    (`AA`, `Aa`), unless one of two variants is at least 20 times rarer.
    """
    groups, is_boolean = defaultdict(list), are_booleans(column.uniques)
    for index, string in enumerate(column.uniques):
        groups[str(parse_boolean(string)) if is_boolean else _normalize_spelling(string)].append(index)
    if len(groups) == len(column.uniques):
        return column, []
    counts, names = column.count_values(), list(column.uniques)
    is_binary = is_boolean or _are_binary_responses(column.uniques)
    merged, unmerged = [], []
    for normalized, members in groups.items():
        canonical, *others = sorted(members, key=lambda index: (-counts[index], column.uniques[index]))
        for other in others:
            pair = (column.uniques[other], column.uniques[canonical])
            has_regular_case = all(
                token in (token.lower(), token.upper(), token.title()) for string in pair for token in string.split()
            )
            is_rare_variant = counts[other] * 20 <= counts[canonical] and len(members) == 2
            if (
                is_binary
                or normalized in _BOOLEAN_WORDS
                or is_number(normalized)
                or is_rare_variant
                or (has_regular_case and len(normalized) > 2)
            ):
                names[other] = pair[1]
                merged.append(f"'{pair[0]}' as '{pair[1]}'")
            else:
                unmerged.append(f"'{pair[0]}' and '{pair[1]}'")
    notes = [f"read {', '.join(merged[:3])}{', and so on' if len(merged) > 3 else ''}"] if merged else []
    notes += [f"did not merge values that differ only in case, such as {unmerged[0]}"] if unmerged else []
    return column.rename_values(names), notes


@dataclass
class ColumnReader:
    """Parser for the columns of one set of rows, which records its inference decisions.

    Attributes
    ----------
    raw_table : RawTable
        The source of the rows.
    line_numbers : ndarray of shape (n_rows,)
        Line numbers, for error messages.
    missing : Sequence[str]
        User-defined missing-value markers.
    verbatim : Collection[int]
        Indices of the columns whose spellings are not normalized.
    dates : str | None
        Day and month order, if the user set it.
    notes : list[str]
        Accumulated messages about inference decisions.
    units : dict[int, str]
        Unit suffix by column index, for the parsed columns that have one.
    unseen_counts : Counter[str]
        Number of values not seen in training, by feature name.
    """

    raw_table: RawTable
    line_numbers: Int64Array
    missing: Sequence[str] = ()
    verbatim: Collection[int] = ()
    dates: str | None = None
    notes: list[str] = field(default_factory=list)
    units: dict[int, str] = field(default_factory=dict)
    unseen_counts: Counter[str] = field(default_factory=Counter)

    def infer_feature(
        self, column_index: int, column: RawColumn, requested_kind: str | None = None
    ) -> tuple[Feature, Float64Array]:
        """Infer a column's feature type and encode its values.

        Parameters
        ----------
        column_index : int
            Index of the column in the source.
        column : ndarray of shape (n_rows,)
            Untyped values.
        requested_kind : str | None
            "numeric" or "nominal"; overrides both inference and the file's declaration.

        Returns
        -------
        tuple[Feature, Float64Array]
            The feature, and its values of shape (n_rows,).
        """
        name, kind = self.raw_table.names[column_index], requested_kind or self.raw_table.kinds.get(column_index)
        if column_index in self.raw_table.ordered and requested_kind != "nominal":
            feature = Feature(name, "numeric", tuple(self.raw_table.ordered[column_index]))
            return feature, self.encode_column(column_index, column, feature)
        if kind != "nominal" and (
            numeric := self._infer_numeric_feature(column_index, column, force_numeric=kind == "numeric")
        ):
            feature, values = numeric
            if (
                requested_kind
                or self.raw_table.is_curated
                or not feature.is_plain_number
                or feature.unit
                or not is_presence_flag(values)
            ):
                return numeric
            # As a numeric feature it would be constant, and imputation would erase its missingness pattern.
            flag_value = format_value(np.nanmax(values))
            self._add_note(column_index, f"read as nominal, as it is either {flag_value} or missing")
            feature = Feature(name, "nominal", (flag_value,), is_boolean=flag_value == "1", is_presence_flag=True)
            return feature, np.where(np.isnan(values), np.nan, 0.0)
        codes, categories = self.parse_categories(column_index, column).sort_values()
        is_boolean = column_index not in self.verbatim and are_booleans(categories)
        return Feature(name, "nominal", tuple(categories), is_boolean=is_boolean), np.where(codes < 0, np.nan, codes)

    def encode_column(self, column_index: int, column: RawColumn, feature: Feature) -> Float64Array:
        """Encode a column with the type and category codes of a trained feature.

        Parameters
        ----------
        column_index : int
            Index of the column in the source.
        column : ndarray of shape (n_rows,)
            Untyped values.
        feature : Feature
            The training feature.

        Returns
        -------
        ndarray of shape (n_rows,)
            NaN for missing values, and `UNSEEN` for unknown nominal categories.
        """
        if feature.is_presence_flag:
            return self._encode_presence_flags(column_index, column, feature)
        if feature.kind == "nominal" or feature.categories:
            return self._encode_categories(column_index, column, feature)
        if feature.is_date:
            return self._encode_dates(column_index, self.factorize_present(column))
        if not is_text(column):
            return self._validate_numbers(column_index, column)
        factorized = self.factorize_present(column)
        if feature.time_format:
            return self._encode_times(column_index, factorized, feature.time_format)
        if feature.is_boolean:
            factorized = factorized.rename_values(
                [{True: "1", False: "0", None: string}[parse_boolean(string)] for string in factorized.uniques]
            )
        return self._encode_numbers(
            column_index, factorized, parse_numbers(factorized.uniques, self.raw_table.decimal), is_trained=True
        )

    def parse_categories(self, column_index: int, column: RawColumn, *, labels: bool = False) -> FactorizedColumn:
        """Parse a nominal column, merging spelling variants.

        Parameters
        ----------
        column_index : int
            Index of the column in the source.
        column : ndarray of shape (n_rows,)
            Untyped values.
        labels : bool
            Whether the column holds class, fold or group labels, among which a frequent `NA` is a label.

        Returns
        -------
        FactorizedColumn
            Categories in order of first appearance.
        """
        factorized = FactorizedColumn.from_column(column)
        markers = self._get_missing_markers(column_index, factorized.uniques)
        if labels and "na" in markers and "none" not in markers and not _are_binary_responses(factorized.uniques):
            # Unlabeled rows are dropped, so NA counts as missing only if it is rarer than every class.
            counts, is_class = factorized.count_values(), ~match_markers(factorized.uniques, markers)
            if is_class.any() and counts[match_markers(factorized.uniques, {"na"})].sum() >= counts[is_class].min():
                markers = markers - {"na"}
                self._add_note(
                    column_index,
                    f"'NA' is read as a class; if it means no label, set {format_option_hint('missing', 'NA')}",
                )
        factorized = factorized.drop_values(self._match_missing_markers(factorized.uniques, markers))
        if column_index in self.raw_table.categories:
            return self._match_declared_categories(column_index, factorized)
        if self._is_verbatim(column_index):
            return factorized
        factorized, notes = _merge_spellings(factorized)
        for note in notes:
            verbatim_advice = (
                f"; {format_option_hint('verbatim', self.raw_table.names[column_index])} keeps them"
                if note[:4] == "read"
                else ""
            )
            self._add_note(column_index, note + verbatim_advice)
        return factorized

    def match_categories(
        self, column_index: int, column: RawColumn, categories: Sequence[str], *, booleans: bool = False
    ) -> FactorizedColumn:
        """Parse a nominal column, mapping spelling variants to known categories.

        Parameters
        ----------
        column_index : int
            Index of the column in the source.
        column : ndarray of shape (n_rows,)
            Untyped values.
        categories : Sequence[str]
            The training categories.
        booleans : bool
            Whether any spelling of true or false matches.

        Returns
        -------
        FactorizedColumn
            The column's values; those that match no category keep their spelling.
        """
        factorized, exact = FactorizedColumn.from_column(column), set(categories)
        if exact.issuperset(factorized.uniques):
            return factorized
        by_spelling: dict[str, str | None] = {}
        for string in [] if column_index in self.verbatim else categories:
            by_spelling[_normalize_spelling(string)] = None if _normalize_spelling(string) in by_spelling else string
        # If training had only true values and blanks, false maps to missing.
        by_boolean: dict[bool | None, str | None] = (
            {False: None, **{parse_boolean(category): category for category in categories}} if booleans else {}
        )
        is_missing = self._match_missing_markers(
            factorized.uniques, self._get_missing_markers(column_index, categories)
        )
        return factorized.rename_values(
            [
                string
                if string in exact
                else None
                if is_dropped
                else by_spelling.get(_normalize_spelling(string)) or by_boolean.get(parse_boolean(string), string)
                for string, is_dropped in zip(factorized.uniques, is_missing, strict=True)
            ]
        )

    def _infer_numeric_feature(
        self, column_index: int, column: RawColumn, *, force_numeric: bool
    ) -> tuple[Feature, Float64Array] | None:
        """Parse a column as dates, times or numbers, or return None if it is nominal."""
        name = self.raw_table.names[column_index]
        if is_text(column):
            factorized = self.factorize_present(column)
            if are_dates(factorized.uniques):
                return Feature(name, "numeric", is_date=True), self._encode_dates(column_index, factorized)
            if are_times(factorized.uniques):
                time_format = infer_time_format(factorized.uniques)
                self._add_note(column_index, "read as times, in seconds")
                return Feature(name, "numeric", time_format=time_format), self._encode_times(
                    column_index, factorized, time_format
                )
            numbers = parse_numbers(factorized.uniques, self.raw_table.decimal)
            if not force_numeric and not self._is_numeric(column_index, factorized, numbers):
                return None
            values = self._encode_numbers(column_index, factorized, numbers)
        else:
            values = self._validate_numbers(column_index, column)
        if column_index in self.raw_table.durations:
            return Feature(name, "numeric", time_format="h:mm"), values
        is_boolean = bool(detect_binary_columns(values))
        return Feature(name, "numeric", unit=self.units.get(column_index, ""), is_boolean=is_boolean), values

    def _encode_presence_flags(self, column_index: int, column: RawColumn, feature: Feature) -> Float64Array:
        """Encode a presence flag: code 0 for its constant, NaN for zero or missing, otherwise `UNSEEN`."""
        numbers = self.encode_column(
            column_index, column, Feature(feature.name, "numeric", is_boolean=feature.is_boolean)
        )
        is_set = np.isclose(numbers, parse_plain_numbers(feature.categories)[0], rtol=1e-6, atol=0)
        codes = np.where(is_set, 0.0, np.where(np.isnan(numbers) | (numbers == 0), np.nan, UNSEEN))
        self.unseen_counts[feature.name] += int(np.count_nonzero(codes == UNSEEN))
        return codes

    def _encode_categories(self, column_index: int, column: RawColumn, feature: Feature) -> Float64Array:
        """Encode a nominal or ordinal feature. An unseen ordinal value has no rank, so it becomes missing."""
        factorized = self.match_categories(column_index, column, feature.categories, booleans=feature.is_boolean)
        code_by_category = {category: float(code) for code, category in enumerate(feature.categories)}
        codes = np.array([*(code_by_category.get(string, UNSEEN) for string in factorized.uniques), np.nan])[
            factorized.codes
        ]
        self.unseen_counts[feature.name] += int(np.count_nonzero(codes == UNSEEN))
        return codes if feature.kind == "nominal" else np.where(codes == UNSEEN, np.nan, codes)

    def _is_verbatim(self, column_index: int) -> bool:
        """Test whether the user or the file format disables spelling normalization for a column."""
        return column_index in self.verbatim or self.raw_table.kinds.get(column_index) == "nominal"

    def _get_missing_markers(self, column_index: int, strings: Sequence[str]) -> frozenset[str]:
        """Return the built-in missing-value markers of a nominal column with the values `strings`."""
        return frozenset({""}) if self._is_verbatim(column_index) else _infer_missing_markers(strings)

    def _match_missing_markers(self, strings: Sequence[str], markers: frozenset[str]) -> BoolArray:
        """Return the mask of `strings` that match `markers`, or the user's or the file's missing-value markers."""
        is_marked = match_markers(strings, markers | {marker.lower() for marker in self.missing})
        if self.raw_table.missing_markers:
            is_marked |= np.array([string in self.raw_table.missing_markers for string in strings], dtype=np.bool_)
        return is_marked

    def factorize_present(self, column: RawColumn) -> FactorizedColumn:
        """Factorize a column with the missing-value markers of numeric columns."""
        factorized = FactorizedColumn.from_column(column)
        return factorized.drop_values(self._match_missing_markers(factorized.uniques, MISSING_IN_NUMERIC_COLUMNS))

    def _match_declared_categories(self, column_index: int, factorized: FactorizedColumn) -> FactorizedColumn:
        """Map values to the categories that the ARFF header declares, rejecting any other value."""
        declared = self.raw_table.categories[column_index]
        spellings = {_normalize_spelling(string): string for string in declared} | {
            string.strip(): string.strip() for string in declared
        }
        names = [spellings.get(string) or spellings.get(_normalize_spelling(string)) for string in factorized.uniques]
        if None in names:
            raise self._create_value_error(
                column_index, factorized, names.index(None), "is not among the values that its @attribute lists."
            )
        return factorized.rename_values(names)

    def _is_numeric(self, column_index: int, factorized: FactorizedColumn, numbers: ParsedNumbers) -> bool:
        """Decide whether a column is numeric, in which case any text in it is an error."""
        counts, is_non_numeric = factorized.count_values(), np.isnan(numbers.values)
        distinct_text_count, distinct_number_count = int(is_non_numeric.sum()), int((~is_non_numeric).sum())
        if not distinct_text_count or not distinct_number_count:
            return bool(distinct_number_count)
        text_row_count, number_row_count = counts[is_non_numeric].sum(), counts[~is_non_numeric].sum()
        if are_alphanumeric_codes(factorized.uniques, numbers.values):
            is_numeric = False
        elif distinct_number_count > _MAX_LOW_CARDINALITY:
            are_codes = (
                distinct_text_count > _MAX_LOW_CARDINALITY
                and text_row_count * 10 > number_row_count
                and not (numbers.values % 1 > 0).any()
            )
            is_numeric = not are_codes and distinct_text_count <= distinct_number_count
        else:
            is_numeric = counts[is_non_numeric].max() == 1 and number_row_count > 2 * text_row_count
        if not is_numeric:
            self._add_note(
                column_index, f"read as nominal, as it has text such as '{factorized.uniques[is_non_numeric.argmax()]}'"
            )
        return bool(is_numeric)

    def _encode_numbers(
        self, column_index: int, factorized: FactorizedColumn, numbers: ParsedNumbers, *, is_trained: bool = False
    ) -> Float64Array:
        """Expand parsed numbers to one per row, rejecting invalid and ambiguous values."""
        if np.isnan(numbers.values).any():
            invalid_code = int(np.isnan(numbers.values).argmax())
            nominal_advice = (
                ""
                if is_trained
                else f", or {format_option_hint('nominal', self.raw_table.names[column_index])} for categories"
            )
            missing_option = format_option_hint("missing", factorized.uniques[invalid_code])
            advice = f"Correct it, or set {missing_option} if it means missing{nominal_advice}."
            if not self.raw_table.has_header and factorized.codes[0] == invalid_code:
                advice += f" If this row is a header, set {format_option_hint('header', 'true')}."
            raise self._create_value_error(
                column_index, factorized, invalid_code, f"is not a number like the rest of this feature. {advice}"
            )
        if numbers.ambiguous.any():
            advice = f"Set {format_option_hint('decimal', 'comma')} or {format_option_hint('decimal', 'point')}."
            problem = "could have a decimal mark or a thousands separator."
            raise self._create_value_error(
                column_index, factorized, int(numbers.ambiguous.argmax()), f"{problem} {advice}"
            )
        if numbers.unit:
            self.units[column_index] = numbers.unit
        if numbers.unit not in ("", "%"):
            self._add_note(column_index, f"read as numbers in {numbers.unit}")
        return self._validate_numbers(column_index, np.append(numbers.values, np.nan)[factorized.codes])

    def _validate_numbers(self, column_index: int, numbers: RawColumn) -> Float64Array:
        """Convert to float64, replace user-defined missing-value markers by NaN, and reject infinity."""
        values = numbers.astype(np.float64, copy=False)
        if self.missing:
            markers = parse_plain_numbers(self.missing)
            markers = np.append(markers, -markers[np.isinf(markers)])
            values = np.where(np.isin(values, markers), np.nan, values)
        if (is_infinite := np.isinf(values)).any():
            advice = f"Correct it, or set {format_option_hint('missing', 'inf')}."
            raise self.raw_table.make_value_error(
                self.line_numbers[is_infinite.argmax()],
                column_index,
                f"infinity is not a valid feature value. {advice}",
            )
        return values

    def _encode_dates(self, column_index: int, factorized: FactorizedColumn) -> Float64Array:
        """Convert to days since 1970, rejecting invalid and ambiguous dates."""
        order, ambiguous_code = (self.dates, None) if self.dates else infer_date_order(factorized.uniques)
        if ambiguous_code is not None:
            advice = f"Set {format_option_hint('dates', DAY_FIRST)} or {format_option_hint('dates', MONTH_FIRST)}."
            raise self._create_value_error(
                column_index, factorized, ambiguous_code, f"could begin with the day or the month. {advice}"
            )
        days = parse_dates(factorized.uniques, order)
        if np.isnan(days).any():
            raise self._create_value_error(
                column_index, factorized, int(np.isnan(days).argmax()), f"is not a {order or 'valid'} date."
            )
        return np.append(days, np.nan)[factorized.codes]

    def _encode_times(self, column_index: int, factorized: FactorizedColumn, time_format: TimeFormat) -> Float64Array:
        """Convert to seconds, rejecting invalid times."""
        seconds = parse_times(factorized.uniques, time_format)
        if np.isnan(seconds).any():
            invalid_code = int(np.isnan(seconds).argmax())
            missing_option = format_option_hint("missing", factorized.uniques[invalid_code])
            advice = f"Correct it, or set {missing_option} if it means missing."
            raise self._create_value_error(
                column_index, factorized, invalid_code, f"is not a time like the rest of this feature. {advice}"
            )
        return np.append(seconds, np.nan)[factorized.codes]

    def _create_value_error(
        self, column_index: int, factorized: FactorizedColumn, code: int, problem: str
    ) -> InputError:
        """Create an error that locates the first row with the value `code`."""
        return self.raw_table.make_value_error(
            self.line_numbers[factorized.find_first_row(code)],
            column_index,
            f"'{factorized.uniques[code][:80]}' {problem}",
        )

    def _add_note(self, column_index: int, note: str) -> None:
        """Record an inference decision about a column."""
        self.notes.append(f"Column '{self.raw_table.names[column_index]}': {note}.")
