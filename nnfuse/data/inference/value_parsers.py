"""Parsers for numbers, Booleans, dates and times in locale-dependent and informal text formats.

Numbers may be written as `1.5`, `1,5`, `1 234.50`, `$12`, `7%`, `(3)` or `12 kg`. Dates are converted to days since
1970, and times of day and durations to seconds.
"""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from nnfuse.array_types import BoolArray, Float64Array
from nnfuse.data.readers.raw_table import RawColumn
from nnfuse.data.source import DAY_FIRST, MONTH_FIRST

_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_UNAMBIGUOUS_NUMBER = re.compile(r"-?[0-9]+(\.(?:[0-9]{1,2}|[0-9]{4,}))?")
"""Excludes exactly three decimals, which could be a thousands group."""
_SIMPLE_NUMBER = re.compile(r"-?[0-9]{1,40}(?:\.[0-9]{1,40})?")
_FORMATTED_NUMBER = re.compile(
    r"""(?P<open>\()? (?P<sign>[-+−–])? (?:[$€£¥₹]\s?)? (?P<late_sign>[-−])?
        (?P<digits>[0-9](?:[0-9.,]|[\s'’](?=[0-9]{3}))* | [.,][0-9]+) (?P<exponent>[eE][-+]?[0-9]{1,3})?
        (?: \s?(?P<percent>%) | \s?[$€£¥₹] | (?P<trailing_sign>-)
          | \s?(?P<unit>kg|mg|km|cm|mm|ml|lbs?|°[CF]?|USD|EUR|GBP|CHF) | \s(?P<short_unit>[gmsh]) )?
        (?(open)\))""",
    re.VERBOSE,
)
_DIGITS_BY_DECIMAL_MARK = {
    ".": re.compile(r"(?:[0-9]*|[1-9][0-9]{0,2}(?:[, ][0-9]{2,3})*[, ][0-9]{3})(?:\.[0-9]*)?"),  # also 12,34,567
    ",": re.compile(r"(?:[0-9]*|[1-9][0-9]{0,2}(?:[. ][0-9]{3})+)(?:,[0-9]+)?"),
}

_BOOLEAN_PAIRS = (
    ("true", "false"),
    ("yes", "no"),
    ("1", "0"),
    ("y", "n"),
    ("t", "f"),
    ("on", "off"),
    # Localized Excel and survey values.
    ("wahr", "falsch"),
    ("vrai", "faux"),
    ("verdadero", "falso"),
    ("vero", "falso"),
    ("ja", "nein"),
    ("oui", "non"),
    ("sí", "no"),
)
_BOOLEAN_VALUES = {word: word == true for true, false in _BOOLEAN_PAIRS for word in (true, false)}
_SAMPLE_ROWS = 256
_UNAMBIGUOUS_BOOLEANS = {"true", "false", "yes", "no"}

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"""(?:[a-z]{{3,9}},?\s)?
        (?: [12]\d{{3}}[-/.]\d\d?[-/.]\d\d?
          | (?!\d\.\d\d?\.\d\d$)(?P<first>[0-3]?\d)[-/.](?P<second>[0-3]?\d)[-/.](?:[12]\d)?\d\d
          | \d\d?(?:st|nd|rd|th|\.)?[-\s]?{_MONTH}[-\s,]*(?:\d\d)?\d\d
          | {_MONTH}\s\d\d?(?:st|nd|rd|th)?,?\s\d{{4}} )
        (?:(?:T|,?\s+)\d\d?:\d\d.{{0,24}})?""",
    re.VERBOSE | re.IGNORECASE,
)

TimeFormat = Literal["h:mm", "m:ss"]
"""Interpretation of a two-field time such as 39:05."""

_SECONDS_PER_DAY = 86_400
_AMOUNT = r"[0-9]{1,9}(?:[.,][0-9]+)?"
# Python writes "1 day, 15:00:55" and pandas "-1 days +23:00:00": the sign belongs to the days alone.
# .NET writes "1.15:00:55". A time zone is ignored.
_CLOCK_TIME = re.compile(
    r"""(?:(?P<days>-?[0-9]{1,9})(?:\ ?(?:days?|d),?\ \+? | \.(?=..:..:)) | (?P<minus>[-−]))?
        (?P<first>[0-9]{1,6}):(?P<second>[0-5][0-9])(?::(?P<third>[0-5][0-9]))?(?P<fraction>[.,][0-9]+)?
        (?:\s?(?P<half>[ap])\.?\s?m\.?
          | Z | \ ?UTC | \+[01][0-9](?::?[0-5][0-9])? | (?<=:..:..)-[01][0-9]:?[0-5][0-9])?""",
    re.VERBOSE | re.IGNORECASE,
)
_HOUR_WITH_MERIDIEM = re.compile(r"(1[0-2]|0?[1-9])(\s?[ap]\.?m\.?)", re.IGNORECASE)
_ISO_8601 = re.compile(
    rf"(?P<minus>-)?P(?=.*[DT])(?:(?P<d>{_AMOUNT})D)?"
    rf"(?:T(?=[0-9])(?:(?P<h>{_AMOUNT})H)?(?:(?P<m>{_AMOUNT})M)?(?:(?P<s>{_AMOUNT})S)?)?"
)
_DURATION_WITH_UNITS = re.compile(
    rf"""(?P<minus>-)?(?=[0-9])
        (?:(?P<d>{_AMOUNT})\ ?(?:days?|d),?\ ?)? (?:(?P<h>{_AMOUNT})\ ?(?:hours?|hrs?|h),?\ ?)?
        (?:(?P<m>{_AMOUNT})\ ?(?:minutes?|mins?|m),?\ ?)? (?:(?P<s>{_AMOUNT})\ ?(?:seconds?|secs?|s))?""",
    re.VERBOSE,
)
_SECONDS_PER_UNIT = {"d": _SECONDS_PER_DAY, "h": 3600, "m": 60, "s": 1}
_ONE_LETTER_UNIT = re.compile(rf"-?{_AMOUNT} ?[dhms]")


class NumberToken(NamedTuple):
    """A number whose decimal mark may be undetermined.

    Attributes
    ----------
    spellings : dict[str, str]
        Canonical spelling under each decimal mark for which the token is valid.
    unit : str
        Unit suffix, or "".
    """

    spellings: dict[str, str]
    unit: str

    @property
    def is_ambiguous(self) -> bool:
        """Whether the value depends on the decimal mark."""
        return len(set(self.spellings.values())) > 1

    @property
    def decimal_mark(self) -> str | None:
        """The only decimal mark under which the token is valid, or None if both are."""
        return next(iter(self.spellings)) if len(self.spellings) == 1 else None


def normalize_width(string: str) -> str:
    """Convert the full-width letters, digits and punctuation in `string` to ASCII."""
    return string if string.isascii() else string.translate(_FULL_WIDTH_TO_ASCII)


def parse_number_token(string: str) -> NumberToken | None:
    """Parse one formatted number.

    Parameters
    ----------
    string : str
        Stripped text, possibly with a sign, currency, thousands separators or unit.

    Returns
    -------
    NumberToken | None
        None if `string` is not a number.
    """
    if simple_match := _UNAMBIGUOUS_NUMBER.fullmatch(string):
        return NumberToken({".": string} if simple_match[1] else {".": string, ",": string}, "")
    match = _FORMATTED_NUMBER.fullmatch(normalize_width(string)) if len(string) < 100 else None
    if match is None:
        return None
    digits = re.sub(r"[\s'’]", " ", match["digits"])
    negative = match["open"] or match["late_sign"] or match["trailing_sign"] or match["sign"] not in (None, "+")
    exponent = int((match["exponent"] or "e0")[1:]) - (2 if match["percent"] else 0)
    spellings = {
        mark: f"{'-' if negative else ''}{re.sub(f'[^0-9{mark}]', '', digits).replace(',', '.')}e{exponent}"
        for mark, pattern in _DIGITS_BY_DECIMAL_MARK.items()
        if pattern.fullmatch(digits)
    }
    return NumberToken(spellings, match["unit"] or match["short_unit"] or match["percent"] or "") if spellings else None


def is_number(string: str) -> bool:
    """Test whether `string` is a number in any supported format."""
    return _SIMPLE_NUMBER.fullmatch(string) is not None or parse_number_token(string) is not None


def count_decimal_marks(numbers: Iterable[NumberToken | None]) -> Counter[str]:
    """Count the evidence for each decimal mark.

    Parameters
    ----------
    numbers : Iterable[NumberToken | None]
        Parsed tokens; None entries are skipped.

    Returns
    -------
    Counter[str]
        For each mark, the number of tokens that are valid only under it.
    """
    return Counter(number.decimal_mark for number in numbers if number and number.decimal_mark)


def parse_plain_numbers(strings: Sequence[str]) -> Float64Array:
    """Parse unformatted numbers with `read_csv`'s parser, so that both give bit-identical values.

    Parameters
    ----------
    strings : Sequence[str]
        Text values.

    Returns
    -------
    ndarray of shape (n_strings,)
        NaN where a string is not an unformatted number.
    """
    return np.array(pd.to_numeric(np.array(strings, dtype=object), errors="coerce"), dtype=np.float64)


class ParsedNumbers(NamedTuple):
    """The numeric values of one column's strings.

    Attributes
    ----------
    values : ndarray of shape (n_strings,)
        NaN where a string is not a number.
    ambiguous : ndarray of bool of shape (n_strings,)
        True where the value is provisional because it depends on an unknown decimal mark, as for 1,234.
    unit : str
        The most common unit suffix, or "".
    """

    values: Float64Array
    ambiguous: BoolArray
    unit: str


def parse_numbers(strings: Sequence[str], decimal: str | None) -> ParsedNumbers:
    """Parse the formatted numbers of one column.

    Parameters
    ----------
    strings : Sequence[str]
        The column's stripped values.
    decimal : str | None
        The file's decimal mark, used if the column's values do not determine one.

    Returns
    -------
    ParsedNumbers
        Values, ambiguity mask and unit.
    """
    values = parse_plain_numbers(strings)
    has_point = np.array(["." in string for string in strings], dtype=np.bool_) & ~np.isnan(values)
    needs_parsing = np.isnan(values) if decimal == "." else np.isnan(values) | has_point
    tokens = {
        index: number
        for index in np.flatnonzero(needs_parsing).tolist()
        if (number := parse_number_token(strings[index]))
    }
    marks = set(count_decimal_marks(tokens.values())) | ({"."} if (has_point & ~needs_parsing).any() else set())
    if not marks and decimal is None and has_point.all():
        marks = {"."}  # three decimals throughout
    mark = next(iter(marks)) if len(marks) == 1 else decimal
    has_ambiguous = any(number.is_ambiguous for number in tokens.values())
    units = Counter(number.unit for number in tokens.values() if number.unit)
    unit = max(units, key=lambda unit: (unit != "%", units[unit]), default="")

    ambiguous = np.zeros(len(strings), dtype=np.bool_)
    spellings = []
    for index, number in tokens.items():
        ambiguous[index] = mark is None and number.is_ambiguous
        contradicts = has_ambiguous and mark is not None and mark not in number.spellings
        spelling = number.spellings.get(mark or ".") or next(iter(number.spellings.values()))
        spellings.append("" if contradicts or number.unit not in ("", "%", unit) else spelling)
    values[list(tokens)] = parse_plain_numbers(spellings)
    return ParsedNumbers(values, ambiguous, unit)


def _normalize_boolean(string: str) -> str:
    """Case-fold `string`, and reduce 1.0 and 0.0 to 1 and 0."""
    return re.sub(r"(?<=^[01])[.,]0+$", "", string.casefold())


def parse_boolean(string: str) -> bool | None:
    """Parse `string` as a Boolean, or return None if it is not one."""
    return _BOOLEAN_VALUES.get(_normalize_boolean(string))


def are_booleans(strings: Collection[str]) -> bool:
    """Test whether a column is Boolean.

    Letters such as f and n may be category codes, so they count only as a true/false pair or beside a value like
    `yes`.

    Parameters
    ----------
    strings : Collection[str]
        The column's distinct values.

    Returns
    -------
    bool
        False for an empty collection.
    """
    if not strings or any(parse_boolean(string) is None for string in strings):
        return False
    normalized = set(map(_normalize_boolean, strings))
    return bool(normalized & _UNAMBIGUOUS_BOOLEANS) or any(normalized <= set(pair) for pair in _BOOLEAN_PAIRS)


def is_presence_flag(values: RawColumn) -> bool:
    """Test whether a column holds only NaN and one constant, which occurs more than once.

    Parameters
    ----------
    values : ndarray of shape (n_rows,)
        Numeric values.

    Returns
    -------
    bool
        False if no value is missing.
    """
    if np.fmin.reduce(values[:_SAMPLE_ROWS]) < np.fmax.reduce(values[:_SAMPLE_ROWS]):
        return False
    present = values[~np.isnan(values)]
    return 1 < len(present) < len(values) and not np.ptp(present)


def detect_binary_columns(numbers: RawColumn) -> BoolArray:
    """Test whether the first rows of each column hold only 0, 1 and NaN.

    Parameters
    ----------
    numbers : ndarray of shape (n_rows,) or (n_rows, n_columns)
        Numeric values.

    Returns
    -------
    ndarray of bool
        One flag per column; 0-dimensional for 1-D input.
    """
    sample = numbers[:_SAMPLE_ROWS]
    return np.asarray(((sample == 0) | (sample == 1) | np.isnan(sample)).all(axis=0))


def are_dates(strings: Sequence[str]) -> bool:
    """Test whether more than 75% of the first 200 `strings` look like dates."""
    sample = strings[:200]
    return sum(_DATE.fullmatch(string) is not None for string in sample) > 0.75 * len(sample)


def is_period(string: str) -> bool:
    """Test for a period such as 2024-03, 2024Q1 or 2024-W07, which sorts chronologically as text."""
    return re.fullmatch(r"[12]\d{3}(?:[-/M][01]\d|[- ]?Q[1-4]|-?W[0-5]\d)", string) is not None


def infer_date_order(strings: Sequence[str]) -> tuple[str | None, int | None]:
    """Infer whether the day or the month comes first.

    Parameters
    ----------
    strings : Sequence[str]
        The column's distinct values.

    Returns
    -------
    tuple[str | None, int | None]
        The order, if a date determines it; otherwise None, with the index of an ambiguous date if there is one.
    """
    ambiguous_index = None
    for index, match in enumerate(map(_DATE.fullmatch, strings)):
        if match and match["first"]:
            first, second = int(match["first"]), int(match["second"])
            if max(first, second) > 12:
                return (DAY_FIRST if first > 12 else MONTH_FIRST), None
            if first != second and ambiguous_index is None:
                ambiguous_index = index
    return None, ambiguous_index


def parse_dates(strings: Sequence[str], order: str | None) -> Float64Array:
    """Convert dates to days since 1970.

    Parameters
    ----------
    strings : Sequence[str]
        Text values.
    order : str | None
        `DAY_FIRST`, `MONTH_FIRST`, or None if no date is ambiguous.

    Returns
    -------
    ndarray of shape (n_strings,)
        NaN where a string is not a date or contradicts `order`.
    """
    days = np.full(len(strings), np.nan)
    indices_by_order: dict[bool, list[int]] = {False: [], True: []}
    for index, match in enumerate(map(_DATE.fullmatch, strings)):
        if match and not (match["first"] and int(match["second" if order == DAY_FIRST else "first"]) > 12):
            indices_by_order[bool(match["first"]) and order == DAY_FIRST].append(index)
    for day_first, indices in indices_by_order.items():
        with warnings.catch_warnings(action="ignore"):
            date_strings = pd.Index([strings[index] for index in indices], dtype=object)
            timestamps = pd.to_datetime(date_strings, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
        days[indices] = (timestamps - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1).as_unit("s")
    return days


def are_times(strings: Sequence[str]) -> bool:
    """Test whether more than 75% of the first 200 `strings` are times or durations.

    `5m` and `3d` may be lengths or codes, so they count only beside an unambiguous time.
    """
    sample = strings[:200]
    times = [string for string in sample if not np.isnan(_parse_seconds(string, "h:mm"))]
    return len(times) > 0.75 * len(sample) and not all(map(_ONE_LETTER_UNIT.fullmatch, times))


def parse_times(strings: Sequence[str], time_format: TimeFormat) -> Float64Array:
    """Convert times of day and durations to seconds.

    Parameters
    ----------
    strings : Sequence[str]
        Text values.
    time_format : TimeFormat
        Interpretation of two-field times.

    Returns
    -------
    ndarray of shape (n_strings,)
        NaN where a string is not a time.
    """
    return np.array([_parse_seconds(string, time_format) for string in strings], dtype=np.float64)


def infer_time_format(strings: Sequence[str]) -> TimeFormat:
    """Infer the interpretation of two-field times.

    Parameters
    ----------
    strings : Sequence[str]
        The column's distinct values.

    Returns
    -------
    TimeFormat
        "m:ss" if that is closer to the column's unambiguous times (59:30 beside 1:02:10), otherwise "h:mm".
    """
    as_hours, as_minutes = np.abs(parse_times(strings[:2000], "h:mm")), np.abs(parse_times(strings[:2000], "m:ss"))
    unambiguous, ambiguous = as_hours[(as_hours == as_minutes) & (as_hours > 0)], as_hours[as_hours > as_minutes]
    if not len(unambiguous) or not len(ambiguous):
        return "h:mm"
    return "m:ss" if np.median(ambiguous) > np.sqrt(60) * np.median(unambiguous) else "h:mm"


def _parse_seconds(string: str, time_format: TimeFormat) -> float:
    """Convert one time or duration to seconds, or return NaN."""
    if len(string) > 60:
        return np.nan
    if hour := _HOUR_WITH_MERIDIEM.fullmatch(string):
        string = f"{hour[1]}:00{hour[2]}"
    if match := _CLOCK_TIME.fullmatch(string):
        seconds = _convert_clock_time(match, time_format)
    elif match := _ISO_8601.fullmatch(string) or _DURATION_WITH_UNITS.fullmatch(string):
        seconds = sum(_parse_amount(match[unit]) * unit_seconds for unit, unit_seconds in _SECONDS_PER_UNIT.items())
    else:
        return 0.0 if string == "0" else np.nan
    return -seconds if match["minus"] else seconds


def _convert_clock_time(match: re.Match[str], time_format: TimeFormat) -> float:
    """Convert a match of `_CLOCK_TIME` to seconds, ignoring its `minus` group."""
    first, second = int(match["first"]), int(match["second"])
    if match["half"]:
        if first > 12:
            return np.nan
        first = first % 12 + (12 if match["half"].lower() == "p" else 0)
    elif not match["third"] and not match["days"] and (match["fraction"] or time_format == "m:ss"):
        return 60 * first + second + _parse_amount(match["fraction"])
    integer_seconds = int(match["days"] or 0) * _SECONDS_PER_DAY + 3600 * first + 60 * second + int(match["third"] or 0)
    return integer_seconds + _parse_amount(match["fraction"])


def _parse_amount(digits: str | None) -> float:
    """Parse digits with either decimal mark; None gives 0."""
    return float(digits.replace(",", ".")) if digits else 0.0
