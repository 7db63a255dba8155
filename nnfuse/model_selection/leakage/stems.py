"""Derive subjects from identifiers. A stem is a part of one, such as `309` in `309_1` or `p12` in `scan3-p12.png`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import pandas as pd

from nnfuse.array_types import Int64Array
from nnfuse.data.inference.identifiers import factorize_identifier
from nnfuse.data.readers.raw_table import RawColumn, as_text

_TOKEN = re.compile(r"[\W_]*(?:\d{4}-\d\d-\d\d(?!\d)|\d+|[^\W\d_]+)")
_MAX_TOKENS = 8
_INTEGER = re.compile(r"0*(\d+)(?:\.0*)?")


@dataclass(frozen=True)
class SubjectSource:
    """The part of a column that names each row's subject.

    Attributes
    ----------
    column : str
        Column name.
    stem : slice or None
        The tokens that name the subject; None for the complete value.
    """

    column: str
    stem: slice | None = None

    def hash_subjects(self, raw_values: RawColumn) -> Int64Array:
        """Hash the subject of each row, so that a model can recognize subjects without storing their names.

        Parameters
        ----------
        raw_values : ndarray of shape (n_rows,)
            The untyped column. An integer has the same hash as text, with leading zeros or with a decimal point.

        Returns
        -------
        ndarray of shape (n_rows,)
            0 for a row without a subject.
        """
        codes, names = pd.factorize(np.where(factorize_identifier(raw_values) < 0, "", as_text(raw_values)))
        if self.stem:
            names = extract_stems(map(tokenize_identifier, names), self.stem)
        keys = [match[1] if (match := _INTEGER.fullmatch(name)) else name for name in map(str.strip, names)]
        digests = [blake2b(key.encode(errors="replace"), digest_size=8).digest() if key else bytes(8) for key in keys]
        return np.frombuffer(b"".join(digests), "<i8").astype(np.int64)[codes]


def tokenize_identifier(identifier: str) -> list[str]:
    """Split into runs of letters and runs of digits, each with its preceding punctuation.

    >>> tokenize_identifier("phon_R01_S01_1")
    ['phon', '_R', '01', '_S', '01', '_1']
    """
    return _TOKEN.findall(identifier[:200].strip())


def list_stem_slices(max_token_count: int) -> list[slice]:
    """List the candidate stems as token slices: prefixes, and any one or two later tokens."""
    indices = range(1, min(max_token_count, _MAX_TOKENS))
    return [
        *(slice(-suffix_length) for suffix_length in indices[:3]),
        *(slice(prefix_length) for prefix_length in indices),
        *(slice(index, index + length) for length in (1, 2) for index in indices if index + length <= max_token_count),
        slice(-1, None),
    ]


def extract_stems(token_lists: Iterable[Sequence[str]], stem: slice) -> RawColumn:
    """Join the `stem` slice of each tokenized identifier; "" where the slice is empty."""
    return np.array(["".join(tokens[stem]).lstrip("_-./\\ ") for tokens in token_lists], object)
