"""Conversion of encoded feature values back to text, in the notation of a data file."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import partial
from itertools import islice, product

import numpy as np
from pandas.tseries.api import guess_datetime_format

from nnfuse.data.table import Feature

MISSING_TEXT = "(missing)"
_MAX_EXAMPLES = 50
_MAX_DAYS = 700_000
_NUMBER = re.compile(r"(?P<prefix>[^\d(+−.,-]*)[\d.,' ]*?(?:[.,](?P<decimals>\d+)|\d)(?P<suffix>\D*)")
_THOUSANDS_AND_DECIMAL_MARKS = (("", "."), ("", ","), (",", "."), (".", ","), (" ", ","), (" ", "."), ("'", "."))

ValueFormatter = Callable[[float], str]


def build_value_formatter(feature: Feature, examples: Mapping[float, str]) -> ValueFormatter:
    """Build the function that formats a feature's encoded values.

    Parameters
    ----------
    feature : Feature
    examples : Mapping[float, str]
        Encoded values and their text in a file. May be empty.

    Returns
    -------
    callable
        Maps a value to its text in `examples`, or else to the notation that reproduces the most examples.
    """
    sample = list(islice(examples.items(), _MAX_EXAMPLES))
    format_value = max(
        _iter_formatters(feature, [text for _, text in sample]),
        key=lambda formatter: sum(formatter(value) == text for value, text in sample),
    )
    return lambda value: MISSING_TEXT if np.isnan(value) else examples.get(value) or format_value(value)


def _iter_formatters(feature: Feature, texts: list[str]) -> Iterator[ValueFormatter]:
    """Yield the feature's default notation, then the notations that `texts` suggest."""
    if categories := feature.categories:
        yield lambda code: categories[int(code)] if 0 <= code < len(categories) else "(unseen)"
    elif feature.is_date:
        yield partial(_format_date, "")
        with warnings.catch_warnings(action="ignore"):  # pandas warns if `dayfirst` contradicts the text
            patterns = {guess_datetime_format(text, dayfirst) for text, dayfirst in product(texts, (False, True))}
        yield from (partial(_format_date, pattern) for pattern in sorted(filter(None, patterns)))
    elif feature.time_format:
        yield from (partial(_format_time, pattern) for pattern in ("{0}:{1:02}:{2:02g}", "{0:02}:{1:02}:{2:02g}"))
        short_patterns = ("{0}:{1:02}", "{0:02}:{1:02}") if feature.time_format == "h:mm" else ("{3}:{2:02g}",)
        yield from (partial(_format_time, pattern) for pattern in short_patterns)
    else:
        unit = feature.unit if feature.unit in ("", "%") else f" {feature.unit}"
        yield partial(_format_number, "", unit, 0, ("", "."))
        notations = {
            (match["prefix"], match["suffix"], decimal_count)
            for match in filter(None, map(_NUMBER.fullmatch, texts))
            for decimal_count in (0, len(match["decimals"] or ""))
        }
        for notation, marks in product(sorted(notations), _THOUSANDS_AND_DECIMAL_MARKS):
            yield partial(_format_number, *notation, marks)


def _format_number(prefix: str, suffix: str, min_decimals: int, marks: tuple[str, str], value: float) -> str:
    """Format `value` with at least `min_decimals` decimals and the given thousands and decimal `marks`."""
    integer, _, decimals = f"{abs(value) * (100 if '%' in prefix + suffix else 1):,.15g}".partition(".")
    decimals = decimals if "e" in integer + decimals else decimals.ljust(min_decimals, "0")
    return f"{'-' * bool(value < 0)}{prefix}{integer.replace(',', marks[0])}{decimals and marks[1] + decimals}{suffix}"


def _format_date(pattern: str, days: float) -> str:
    """Format days since 1970 with a `strftime` pattern, or as ISO 8601 if `pattern` is empty."""
    date = datetime(1970, 1, 1) + timedelta(seconds=round(np.clip(days, -_MAX_DAYS, 4 * _MAX_DAYS) * 86_400))
    return date.strftime(pattern) if pattern else str(date).removesuffix(" 00:00:00")


def _format_time(pattern: str, seconds: float) -> str:
    """Format a duration. The fields of `pattern` are hours, minutes, seconds and total minutes."""
    minutes, remainder = divmod(abs(seconds), 60)
    return "-" * bool(seconds < 0) + pattern.format(*divmod(int(minutes), 60), remainder, int(minutes))
