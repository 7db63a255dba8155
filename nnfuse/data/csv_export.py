"""Write CSV that is safe from formula injection when a spreadsheet program opens it."""

import re

import pandas as pd
from pandas.api.types import is_numeric_dtype

# Leading apostrophes are escaped too, so that escaping is reversible. Text within a pair of single quotes, such as
# the label '-1', is exempt.
_FORMULA = re.compile(r"(?!'[^']*'\Z)'*(?:[\t\r]|\s*[=+\-@])")
_QUOTED = re.compile(r"'[^']*'")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula.

    Parameters
    ----------
    text : str
        Field value.

    Returns
    -------
    str
        The escaped value. Numbers such as -1 are unchanged.
    """
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`.

    Parameters
    ----------
    text : str
        Field value read from a CSV file that nnfuse wrote.

    Returns
    -------
    str
        The original value.
    """
    return (
        text[1:] if text.startswith("'") and not _QUOTED.fullmatch(text) and escape_formula(text[1:]) == text else text
    )


def to_csv(frame: pd.DataFrame, header: bool = True) -> str:
    """Serialize a data frame as CSV, escaping formulas in text values and column names.

    Parameters
    ----------
    frame : pd.DataFrame
        Data to write. Its index is omitted.
    header : bool
        Whether to write the column names.

    Returns
    -------
    str
        CSV text with LF line terminators.
    """
    escaped_frame = frame.set_axis(range(frame.shape[1]), axis="columns")
    for index, dtype in enumerate(frame.dtypes):
        if not is_numeric_dtype(dtype):
            values = escaped_frame[index].astype(object)
            replacements = {
                value: escaped_value
                for value in values.unique()
                if isinstance(value, str) and (escaped_value := _escape_field(value)) != value
            }
            if replacements:
                escaped_frame[index] = values.mask(values.isin(replacements), values.map(replacements))
    names = [_escape_field(str(name)) for name in frame.columns]
    return escaped_frame.to_csv(index=False, header=names if header else False, lineterminator="\n")


def _escape_field(text: str) -> str:
    """Escape a formula, and convert each lone carriage return to CRLF."""
    # The csv module quotes only its configured line terminator, so a lone CR would start an unescaped row.
    return re.sub(r"\r(?!\n)", "\r\n", escape_formula(text))
