"""Detect the dialect of a delimited file or worksheet from its leading rows.

This covers the separator, the start of the table, the header, the decimal separator, and subheaders: rows below the
column names that hold units, codes, survey questions, or Orange's types and roles.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, zip_longest
from typing import Any, Literal

from nnfuse import limits
from nnfuse.data.inference.column_types import MISSING_IN_NUMERIC_COLUMNS
from nnfuse.data.inference.identifiers import has_identifier_name
from nnfuse.data.inference.target_column import is_label_row, is_target_name
from nnfuse.data.inference.value_parsers import (
    are_dates,
    are_times,
    count_decimal_marks,
    is_number,
    parse_number_token,
    parse_plain_numbers,
)
from nnfuse.data.readers.raw_table import RawTable, format_line_numbers
from nnfuse.data.readers.text_records import TextRecord, split_lines
from nnfuse.data.source import DataSource, format_option_hint
from nnfuse.data.table import Schema
from nnfuse.exceptions import InputError

_STRING_TYPES = ("s", "string", "text")
_ORANGE_KINDS: dict[str, Literal["numeric", "nominal"] | None] = {
    **dict.fromkeys(("c", "continuous", "n", "numeric"), "numeric"),
    **dict.fromkeys(("d", "discrete", "categorical"), "nominal"),
    **dict.fromkeys((*_STRING_TYPES, "t", "time", ""), None),
}
_VALUE_LIST = re.compile(r"\S+( \S+)+")
_ORANGE_ROLES = {flag: role for role in ("ignore", "meta", "weight", "class") for flag in (role, role[0])}
"""Orange's roles by flag, in order of precedence."""
ORANGE_PREFIX = re.compile(r"^(?:[cimw][CDNST]?|[CDNST][cimw]?)#(?=[^\s\d])")
"""A role and a type before a column name. `C#4` and `C# skill` are ordinary names."""
_ORANGE_MISSING_MARKERS = frozenset(("", "?", "~", ".", "NA", "nan"))
_ROLE_NAMES = {"class", "meta", "ignore", "target", "label", "feature", "input", "output", "weight"}
_UNIT = re.compile(
    r"[(\[].*[)\]]|[-–%]|none|[kcmµ]?[gmlsV]|°?[CF]|h|min|years?|days?|Hz|k?Pa|ppm|USD|EUR|\w{1,4}/\w{1,3}"
)

_MAX_PREAMBLE_ROWS = 50
_MAX_SUBHEADERS = 4
_SAMPLE_FIELD_COUNT = 10_000
# Leading zeros, or more digits than float64 represents exactly.
_LOSSY_AS_FLOAT = re.compile(r"0[0-9]+|[0-9]{16,}")

_BRACKETED_NUMBERS = re.compile(r"\[(?:[-+0-9.,eE\s]|nan|inf|True|False)*+(?:\]|\Z)")
"""A serialized vector, which may span lines or be cut off by the end of the sample."""


def _is_role_row(row: TextRecord) -> bool:
    """Return whether every non-empty field names a column role, such as "target"."""
    return all(value.lower() in _ROLE_NAMES for value in row.nonempty_fields)


def _is_unit_row(row: TextRecord) -> bool:
    """Return whether most non-empty fields are units of measurement."""
    return 2 * sum(_UNIT.fullmatch(value) is not None for value in row.nonempty_fields) > len(row.nonempty_fields)


@dataclass(frozen=True)
class HeaderDeclarations:
    """Column metadata from header rows.

    Attributes
    ----------
    lines : tuple of int
        Line numbers of the header rows below the names.
    types, roles : dict of int to str
        Orange's type and role by column index. `types` is empty unless the file has an Orange header.
    """

    lines: tuple[int, ...] = ()
    types: dict[int, str] = field(default_factory=dict)
    roles: dict[int, str] = field(default_factory=dict)

    def apply_to_table(self, table: RawTable) -> RawTable:
        """Apply these declarations or, if there are none, those of Orange name prefixes such as `cD#`.

        Parameters
        ----------
        table : RawTable
            Table to annotate; it may be modified in place.

        Returns
        -------
        RawTable
            Table with the declared types, roles and missing-value markers.
        """
        types, roles = self.types, self.roles
        if not self.lines and table.has_header:
            prefixes = {
                index: match[0]
                for index, column_name in enumerate(table.raw_names)
                if (match := ORANGE_PREFIX.match(column_name))
            }
            types = {index: re.sub("[^A-Z]", "", prefix).lower() for index, prefix in prefixes.items()}
            roles = _resolve_roles({index: re.findall("[a-z]", prefix) for index, prefix in prefixes.items()})
            if prefixes:
                table = replace(
                    table, raw_names=[ORANGE_PREFIX.sub("", column_name) for column_name in table.raw_names]
                )
        if not types:
            return table
        table.missing_markers = _ORANGE_MISSING_MARKERS
        table.kinds |= {index: kind for index, name in types.items() if (kind := _ORANGE_KINDS.get(name, "nominal"))}
        roles = {index: "a string" for index, name in types.items() if name in _STRING_TYPES} | roles
        table.excluded |= {index: f"the file marks it as {role}" for index, role in roles.items()}
        table.declare_targets(sorted(index for index, role in roles.items() if role == "class"), "the file's classes")
        return table


def _parse_declarations(rows: Sequence[TextRecord], column_count: int) -> HeaderDeclarations:
    """Parse the three-line header of Orange or Qualtrics from the leading non-empty `rows`, if there is one."""
    if (
        len(rows) < 3
        or len(rows[0].fields) < column_count
        or any(rows[1].fields[column_count:])
        or any(rows[2].fields[column_count:])
    ):
        return HeaderDeclarations()
    if all(value.startswith('{"ImportId"') for value in rows[2].nonempty_fields):
        return HeaderDeclarations((rows[1].line, rows[2].line))
    # Either line may be empty, and is then absent from `rows`.
    type_line, flag_line = rows[0].line + 1, rows[0].line + 2
    fields_by_line = {row.line: [*row.fields, *[""] * column_count][:column_count] for row in rows}
    types, flag_fields = (fields_by_line.get(line, [""] * column_count) for line in (type_line, flag_line))
    if any(is_number(value) or (value not in _ORANGE_KINDS and not _VALUE_LIST.fullmatch(value)) for value in types):
        return HeaderDeclarations()
    flags = [[flag for flag in _split_escaped(value) if "=" not in flag] for value in flag_fields]
    has_flag_line = all(flag in _ORANGE_ROLES for column_flags in flags for flag in column_flags)
    body = [fields for line, fields in fields_by_line.items() if line > (flag_line if has_flag_line else type_line)]
    columns = [{fields[index] for fields in body} for index in range(column_count)]
    if not _is_orange_header(types, flag_fields if has_flag_line else None, columns):
        return HeaderDeclarations()
    lines = tuple(line for line in (type_line, flag_line)[: 1 + has_flag_line] if line in fields_by_line)
    return HeaderDeclarations(
        lines, dict(enumerate(types)), _resolve_roles(dict(enumerate(flags))) if has_flag_line else {}
    )


def _is_orange_header(types: Sequence[str], flag_fields: Sequence[str] | None, columns: Sequence[set[str]]) -> bool:
    """Distinguish type and flag lines from data rows with the same syntax, given each column's sampled values."""
    pairs = list(zip(types, columns, strict=True))
    if any(
        _ORANGE_KINDS.get(name) == "numeric" and name not in values and any(map(is_number, values))
        for name, values in pairs
    ):
        return True
    if flag_fields is None:
        return False
    if any(len(name) > 1 and name in _ORANGE_KINDS and name not in values for name, values in pairs):
        return True
    if any("class" in _split_escaped(value) for value in flag_fields):
        return True
    # Only one-letter codes and value lists remain. Unlike data, they do not recur in their columns.
    if any(
        name not in _ORANGE_KINDS and values and values <= {*_split_escaped(name), *_ORANGE_MISSING_MARKERS}
        for name, values in pairs
    ):
        return True
    if not any(name in _ORANGE_KINDS for name in types if name):
        return any(flag_fields) and not any(types) and all("" not in values for values in columns)
    has_unique_empty_flag = any(
        not value and "" not in values for value, values in zip(flag_fields, columns, strict=True)
    )
    types_recur = any(name in values for name, values in pairs if name)
    return (any(flag_fields) and has_unique_empty_flag) or (not types_recur and "" in flag_fields)


def _split_escaped(value: str) -> list[str]:
    """Split `value` at spaces that no backslash escapes."""
    return [token.replace("\\ ", " ") for token in re.split(r"(?<!\\) ", value) if token]


def _resolve_roles(flags: Mapping[int, Sequence[str]]) -> dict[int, str]:
    """Return the role of highest precedence for each column that has flags."""
    precedence = list(_ORANGE_ROLES.values())
    return {
        index: min((_ORANGE_ROLES[flag] for flag in names), key=precedence.index)
        for index, names in flags.items()
        if names
    }


@dataclass(frozen=True)
class TableLayout:
    """Position, header and number format of a table within its file.

    Attributes
    ----------
    column_names : list[str]
        Header fields; empty strings if there is no header.
    header : bool
        Whether the table has a header.
    skip : int
        Number of lines before the table.
    start : int
        Number of lines before the first data row.
    decimal : str or None
        Decimal separator; None if the sample does not determine it.
    text_columns : set[int]
        Indices of the columns that must not be parsed as plain numbers.
    notes : list[str]
        Messages about skipped rows.
    declarations : HeaderDeclarations
        Column metadata from subheaders.
    """

    column_names: list[str]
    header: bool
    skip: int
    start: int
    decimal: str | None
    text_columns: set[int]
    notes: list[str]
    declarations: HeaderDeclarations

    @property
    def reader_options(self) -> dict[str, Any]:
        """The reader options that correspond to this layout."""
        return {"skip": self.skip, "header": self.header, "decimal": self.decimal or "."}


def detect_layout(
    name: str, records: Sequence[TextRecord], source: DataSource, schema: Schema | None, separator: str, line_word: str
) -> TableLayout:
    """Detect where the table starts, its header and its number format.

    Parameters
    ----------
    name : str
        File name for error messages.
    records : Sequence[TextRecord]
        Leading rows of the file.
    source : DataSource
        Location and reader options.
    schema : Schema or None
        Training schema, if the file holds test or query rows.
    separator : str
        Field separator; " " means any run of spaces and tabs.
    line_word : str
        Unit of row positions in messages: "line" or "row".

    Returns
    -------
    TableLayout
        The layout. Options that `source` sets override detection.

    Raises
    ------
    InputError
        If there are no rows, or the header is ambiguous.
    """
    rows = [record for record in records if record.nonempty_fields and record.line > (source.skip or 0)]
    if not rows:
        raise InputError(f"{name} has no rows of data.")
    lengths = Counter(len(row.fields) for row in rows if len(row.nonempty_fields) > 1 and not row.is_comment)
    column_count = max(lengths, key=lambda length: (lengths[length], length), default=len(rows[-1].fields))
    limits.check_shape(name, 0, column_count)
    rows = rows[: max(25, _SAMPLE_FIELD_COUNT // column_count)]
    declarations = _parse_declarations(rows, column_count) if source.header is not False else HeaderDeclarations()
    rows = [row for row in rows if row.line not in declarations.lines]
    first_index, has_header = (
        (0, True) if declarations.lines else _find_table_start(name, rows, column_count, source, schema)
    )
    notes = [
        f"Skipped text above the table ({format_line_numbers([row.line for row in rows[:first_index]], line_word)})."
    ] * (first_index > 0)

    column_names, body, skipped_lines = [""] * column_count, rows[first_index:], list(declarations.lines)
    if has_header:
        column_names, body = _parse_column_names(rows[first_index], body[1:], column_count), body[1:]
        if len(rows[first_index].fields) == column_count - 1 and column_names[0]:
            column_names = _align_short_header(name, column_names[:-1], body, schema)
        subheader_count = 0 if skipped_lines else _count_subheaders(body)
        skipped_lines, body = skipped_lines + [row.line for row in body[:subheader_count]], body[subheader_count:]
    if skipped_lines:
        description = "rows that describe the columns" if len(skipped_lines) > 1 else "a row of units"
        notes.append(f"Skipped {description} under the header ({format_line_numbers(skipped_lines, line_word)}).")
    data_start = body[0].line - 1 if body else records[-1].line
    if has_header and schema and not skipped_lines:  # an empty first row is a query row
        data_start = next((record.line - 1 for record in records if record.line > rows[first_index].line), data_start)
    decimal, text_columns = _detect_number_format(body, len(column_names), separator, source.decimal)
    return TableLayout(
        column_names, has_header, rows[first_index].line - 1, data_start, decimal, text_columns, notes, declarations
    )


def _find_table_start(
    name: str, rows: list[TextRecord], column_count: int, source: DataSource, schema: Schema | None
) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    leading_rows = rows[:_MAX_PREAMBLE_ROWS] if source.skip is None else rows[:1]
    if schema and schema.header and source.header is not False:
        training_names = {feature.name.casefold() for feature in schema.features} | {schema.target.casefold()}
        for index, row in enumerate(leading_rows):
            matched_names = [
                value for value in row.nonempty_fields if " ".join(value.casefold().split()) in training_names
            ]
            if all(map(is_number, matched_names)):  # a data row can match some numeric names, so require all
                if len(set(matched_names)) >= max(1, len(schema.features)):
                    return index, True
            elif 2 * len(matched_names) > min(len(row.nonempty_fields), len(training_names)):
                return index, True

    # A header has more non-empty fields than every earlier row, or as many and follows an empty line or a comment.
    used_column_count = sum(
        any(column) for column in zip_longest(*(row.fields[:column_count] for row in rows[len(rows) // 2 :]))
    )
    candidates, max_filled_count = [], 0
    for index, row in enumerate(leading_rows):
        filled_count = len(row.nonempty_fields)
        if (
            any(row.fields[column_count:])
            or (row.is_comment and len(row.fields) < column_count)
            or filled_count < min(2, used_column_count)
        ):
            continue
        is_separated = index > 0 and (row.line > rows[index - 1].line + 1 or rows[index - 1].is_comment)
        if filled_count > max_filled_count or (filled_count == max_filled_count and is_separated and index < 5):
            candidates.append(index)
        max_filled_count = max(max_filled_count, filled_count)
    best_index = next(
        (index for index in candidates if 2 * len(rows[index].nonempty_fields) >= used_column_count), None
    )
    # A few query rows cannot show which values recur, so their header needs stronger evidence.
    needs_strict_check = schema is not None and not schema.header and len(rows) < 25
    for index in reversed(candidates) if source.header is not False else ():
        is_header = _is_header(
            rows[index], rows[index + 1 :], column_count, strict=needs_strict_check or index != best_index
        )
        if is_header is None and source.header is None and schema is None:
            raise InputError(
                f"{name}: cannot determine whether line {rows[index].line} is a header or data. "
                f"Set {format_option_hint('header', 'true')} or {format_option_hint('header', 'false')}."
            )
        if is_header or (source.header and index == best_index):
            # If a column is unnamed, the unit row has more non-empty fields than the header above it.
            is_under_names = index - 1 == best_index and rows[index].line == rows[index - 1].line + 1
            return index - (is_under_names and _is_unit_row(rows[index])), True
    # Without a header, skip only the rows that cannot be data.
    for index, row in enumerate(leading_rows):
        is_title = len(row.nonempty_fields) == 1 < used_column_count and not is_number(row.nonempty_fields[0])
        if not is_title and not (row.is_comment and len(row.fields) != column_count):
            return index, bool(source.header)
    return 0, bool(source.header)


def _drop_missing(fields: Sequence[str]) -> list[str]:
    """Return the fields that are not missing-value markers."""
    return [value for value in fields if value.lower() not in MISSING_IN_NUMERIC_COLUMNS]


def _collect_columns(body: Sequence[TextRecord], column_count: int) -> list[list[str]]:
    """Return the non-missing values of each column, ignoring short rows."""
    return [
        _drop_missing([row.fields[index] for row in body if len(row.fields) >= column_count])
        for index in range(column_count)
    ]


def _are_numeric(fields: Sequence[str]) -> bool:
    """Return whether the first 20 fields are mostly numbers, or are dates or times."""
    return 2 * sum(map(is_number, fields[:20])) > len(fields[:20]) or _are_temporal(fields[:20])


def _are_temporal(fields: Sequence[str]) -> bool:
    """Return whether the fields are dates or times."""
    return are_dates(fields) or are_times(fields)


def _is_header(row: TextRecord, body: Sequence[TextRecord], column_count: int, *, strict: bool) -> bool | None:
    """Return whether `row` is the header of `body`, or None if that is ambiguous.

    Evidence for a header is text above a numeric column, or a new value above a categorical column. Evidence against is
    a value that recurs in its column. With `strict`, at least one name above a numeric column is required.
    """
    if not body:
        return not strict and not any(map(is_number, row.nonempty_fields))
    fields = _parse_column_names(row, body, column_count)[:column_count]
    body = [other for other in body if other.fields != row.fields] or body
    columns = _collect_columns(body[_count_subheaders(body) :], column_count)
    name_count = recurring_count = categorical_count = 0
    numeric_fields = []
    for value, column in zip(fields, columns, strict=True):
        if (
            value.lower() in MISSING_IN_NUMERIC_COLUMNS
            or not column
            or (_are_temporal([value]) and _are_temporal(column[:20]))
        ):
            continue
        if is_number(value):
            numeric_fields.append((value, column))
        elif value.casefold() in map(str.casefold, column):
            recurring_count += 1
        elif _are_numeric(column):
            name_count += any(map(str.isalpha, value)) or are_dates([value])
        elif 2 * len(set(column)) <= len(column):
            categorical_count += 1
    if name_count >= max(1, recurring_count) and (
        not numeric_fields or (not recurring_count and (name_count > len(numeric_fields) or categorical_count))
    ):
        return True
    if strict and not name_count:
        return False
    if recurring_count:
        return None if categorical_count > recurring_count and not numeric_fields else False
    if any(
        is_target_name(value) or has_identifier_name(value) for value in fields if value.isalpha() and len(value) > 1
    ):
        return True
    if not numeric_fields:
        return not any(_are_temporal([value]) for value in fields)
    return _is_numeric_header(numeric_fields, has_names=name_count > 0 or (categorical_count > 0 and len(body) >= 10))


def _is_numeric_header(numeric_fields: list[tuple[str, list[str]]], *, has_names: bool) -> bool:
    """Return whether numbers, each paired with its column, are names such as 0, 1, 2, years or wavelengths."""
    header_values = parse_plain_numbers([value for value, _ in numeric_fields]).tolist()
    out_of_range_count = 0
    for header_value, (_, column) in zip(header_values, numeric_fields, strict=True):
        values = parse_plain_numbers(column)
        out_of_range_count += len(column) >= 5 and bool((header_value < values).all() or (header_value > values).all())
    is_enumeration = header_values == list(range(len(header_values))) and len(header_values) > 1
    is_decimal = any("." in value or "," in value for _, column in numeric_fields for value in column[:5])
    if is_enumeration and (is_decimal or has_names or out_of_range_count > 1 or len(header_values) > 4):
        return all(value.isdecimal() for value, _ in numeric_fields)
    steps = {round(second - first, 9) for first, second in pairwise(header_values)}
    is_evenly_spaced = len(header_values) > 3 and len(steps) == 1
    if has_names and (
        is_evenly_spaced
        or (
            all(header_value % 1 == 0 for header_value in header_values) and 2 * out_of_range_count > len(header_values)
        )
    ):
        return True
    is_monotonic = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    return is_monotonic and len(header_values) > 4 and 2 * out_of_range_count > len(header_values)


def _parse_column_names(header: TextRecord, body: Sequence[TextRecord], column_count: int) -> list[str]:
    """Return the names in `header`, padded to `column_count` with empty strings."""
    column_names = header.fields[: None if any(header.fields[column_count:]) else column_count]
    if header.is_comment and column_names[0] == "#" and len(column_names) == column_count + 1:
        column_names = column_names[1:]
    column_names[0] = column_names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    ends_empty = all(not row.fields[-1] for row in body if len(row.fields) == column_count)
    if (
        len(column_names) == column_count - 1
        and not ends_empty
        and len({row.fields[0] for row in body}) == len(body) > 1
    ):
        return ["", *column_names]  # R writes no header field for its row names
    return column_names + [""] * (column_count - len(column_names))


def _align_short_header(
    name: str, column_names: list[str], body: Sequence[TextRecord], schema: Schema | None
) -> list[str]:
    """Pad a header that lacks one name: the unnamed column is the first or the last, whichever holds labels."""
    if schema and schema.header and tuple(column_names) in (schema.columns[1:], schema.columns[:-1]):
        return ["", *column_names] if tuple(column_names) == schema.columns[1:] else [*column_names, ""]
    first_column, *_, last_column = _collect_columns(body, len(column_names) + 1)
    if not last_column or is_target_name(column_names[0]) or not _has_label_values(first_column):
        return [*column_names, ""]
    if is_target_name(column_names[-1]) or not _has_label_values(last_column):
        return ["", *column_names]
    if _are_numeric(first_column) and not _are_numeric(last_column):
        return [*column_names, ""]
    raise InputError(
        f"{name}: the header has {len(column_names)} names but the rows have {len(column_names) + 1} fields, "
        "and either the first or the last column could be the unnamed one. "
        "Add the missing name to the header."
    )


def _has_label_values(fields: Sequence[str]) -> bool:
    """Return whether `fields` are text or small integers, as class labels are."""
    return bool(fields) and (not _are_numeric(fields) or all(re.fullmatch(r"[-+]?1?[0-9]", field) for field in fields))


def _count_subheaders(body: Sequence[TextRecord]) -> int:
    """Count the leading rows of `body` that hold units, codes or survey questions."""
    for count in range(min(_MAX_SUBHEADERS, len(body) - 2)):
        # The next rows may also be subheaders, so exclude them from the comparison.
        later_rows = body[max(count + 1, min(_MAX_SUBHEADERS, len(body) - 3)) :]
        if not _is_subheader(body[count], later_rows):
            return count
    return max(0, min(_MAX_SUBHEADERS, len(body) - 2))


def _is_subheader(row: TextRecord, body: Sequence[TextRecord]) -> bool:
    """Return whether `row` has only new text values, above numeric columns or more than three categorical columns."""
    if any(map(is_number, row.nonempty_fields)) or is_label_row(row.fields):
        return False
    columns = _collect_columns(body, len(row.fields))
    pairs = [(value, column) for value, column in zip(row.fields, columns, strict=True) if _drop_missing([value])]
    if any(value in column or _are_temporal([value]) for value, column in pairs):
        return False
    categorical_count = sum(len(column) >= 20 and 5 * len(set(column)) <= len(column) for _, column in pairs)
    if categorical_count > 3 or (pairs and _is_role_row(row)):
        return True
    return any(_are_numeric(column) and not value[0].isdigit() for value, column in pairs)


def _detect_number_format(
    body: Sequence[TextRecord], column_count: int, separator: str, decimal: str | None
) -> tuple[str | None, set[int]]:
    """Return the decimal separator, and the indices of the columns to read as strings."""
    columns = _collect_columns(body, column_count)
    if separator == "," and decimal is None and not any("," in value for column in columns for value in column):
        decimal = "."
    parsed_columns = [[] if decimal else [parse_number_token(value) for value in column] for column in columns]
    if decimal is None:
        decimal_counts = count_decimal_marks(
            number for column in parsed_columns if 2 * column.count(None) < len(column) for number in column
        )
        decimal = decimal_counts.most_common(1)[0][0] if decimal_counts else "." if separator == "," else None
    text_columns = set()
    for index, (column, numbers) in enumerate(zip(columns, parsed_columns, strict=True)):
        is_ambiguous = decimal is None and any(number and number.is_ambiguous for number in numbers)
        if is_ambiguous or 2 * sum(map(is_number, column)) < len(column) or any(map(_LOSSY_AS_FLOAT.fullmatch, column)):
            text_columns.add(index)
    return decimal, text_columns


def detect_separator(lines: Sequence[str]) -> str:
    """Select the separator that gives the most rows the same field count.

    A tie goes to the separator that yields more numeric fields, and then to any separator other than the comma.

    Parameters
    ----------
    lines : Sequence[str]
        Leading lines of the file.

    Returns
    -------
    str
        Tab, semicolon, pipe, comma, or " " for runs of white space.
    """
    # The spaces, commas and line breaks inside a vector are no evidence of the file's separator.
    lines = _BRACKETED_NUMBERS.sub("[]", "".join(lines[:300])).split("\n")
    lines = [f"{line}\n" for line in lines if line.strip()]
    lines = [line for line in lines if not line.startswith("#")] or lines
    rows = {separator: list(split_lines(lines, separator)) for separator in "\t;|, "}
    consistent_row_counts = {}
    for separator, records in rows.items():
        lengths = Counter(len(record.fields) for record in records if len(record.fields) > 1)
        consistent_row_counts[separator] = max(lengths.values(), default=0)
    for separator in "\t;| ":
        fields = [
            value for record in rows[separator] if len(record.fields) > 1 for value in record.fields if "," in value
        ]
        if 2 * consistent_row_counts[separator] > len(lines) and fields and all(map(is_number, fields[-200:])):
            consistent_row_counts[","] = 0  # every comma is inside a number
    max_row_count = max(consistent_row_counts[separator] for separator in "\t;|,")
    best, *tied = (separator for separator in "\t;|," if consistent_row_counts[separator] == max_row_count)
    if tied:
        best = max([best, *tied], key=lambda separator: _count_numbers(rows[separator]))
    if consistent_row_counts[" "] > consistent_row_counts[best] and (
        2 * consistent_row_counts[best] < len(lines)
        or _count_numbers(rows[" "]) > _count_numbers(rows[best])
        or (best == "\t" and _can_split_at_spaces(rows[best]))
    ):
        return " "
    return best if consistent_row_counts[best] else ","


def _count_numbers(records: list[TextRecord]) -> int:
    """Count the numeric fields in `records`."""
    return sum(is_number(value) for record in records for value in record.fields)


def _can_split_at_spaces(records: list[TextRecord]) -> bool:
    """Return whether only numeric fields contain spaces, in which case tabs may be alignment."""
    return all(all(map(is_number, value.split())) for record in records[1:] for value in record.fields if " " in value)
