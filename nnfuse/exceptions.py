"""The exception for invalid user input, and formatting helpers for error messages."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

_MIN_SIMILARITY = 0.8
"""Minimum difflib similarity ratio for a suggestion."""


class InputError(ValueError):
    """Invalid user input. The command line prints the message without a traceback, and exits with status 2."""


def format_suggestion(word: str, valid_names: Iterable[str]) -> str:
    """Format a hint for an unknown name.

    Parameters
    ----------
    word : str
        Name that the user entered.
    valid_names : Iterable[str]
        Accepted names.

    Returns
    -------
    str
        A "Did you mean" question if a name is close, and otherwise a list of up to 25 choices.
    """
    choices = list(dict.fromkeys(valid_names))
    choice_list = f"Choose from: {', '.join(choices[:25])}{', ...' if len(choices) > 25 else '.'}"
    return format_close_match(word, choices) or choice_list


def format_close_match(word: str, valid_names: Iterable[str]) -> str:
    """Suggest the valid names of which `word` is probably a misspelling or an abbreviation.

    Parameters
    ----------
    word : str
        Name that the user entered.
    valid_names : iterable of str
        Accepted names.

    Returns
    -------
    str
        A "Did you mean" question, or an empty string if no name is close.

    Examples
    --------
    >>> format_close_match("metirc", ["metric"]), format_close_match("resample", ["sample"])
    ("Did you mean 'metric'?", '')
    """
    normalized_word, names_by_normalized = (
        _normalize_word(word),
        {_normalize_word(choice): choice for choice in valid_names if choice != word},
    )
    # An added prefix, as in "resample", indicates a different word instead of a typo.
    similar_names = [
        choice
        for choice in get_close_matches(normalized_word, names_by_normalized, n=5, cutoff=_MIN_SIMILARITY)
        if choice[:1] == normalized_word[:1] or abs(len(choice) - len(normalized_word)) <= 1
    ]
    # In a short word, one doubled or transposed letter is enough to fall below the similarity threshold.
    typo_matches = [
        choice
        for choice in names_by_normalized
        if choice[:1] == normalized_word[:1] and _sort_letters(choice) == _sort_letters(normalized_word)
    ]
    prefix_matches = [
        choice for choice in names_by_normalized if len(normalized_word) >= 4 and choice.startswith(normalized_word)
    ]
    suggestions = [*similar_names, *typo_matches][:1] or (prefix_matches if len(prefix_matches) <= 2 else [])
    return (
        f"Did you mean {' or '.join(repr(names_by_normalized[choice]) for choice in suggestions)}?"
        if suggestions
        else ""
    )


def _normalize_word(word: str) -> str:
    """Case-fold `word` after NFKC normalization, which unifies full-width letters and combining accents."""
    return unicodedata.normalize("NFKC", word).casefold()


def _sort_letters(word: str) -> list[str]:
    """Return the sorted letters of `word`, with runs of a repeated letter collapsed."""
    return sorted(re.sub(r"(.)\1+", r"\1", word))


def format_count(count: int, noun: str) -> str:
    """Format a count with thousands separators and a regular plural, as in "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
