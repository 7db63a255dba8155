"""Recognition of a model file by its first bytes, without importing the learners that loading it needs."""

from pathlib import Path

HEADER_NAME = "nnfuse-model.json"
_FIRST_MEMBER_NAME_OFFSET = 30
"""The size of a ZIP local file header, which the member's name follows."""


def has_model_signature(path: Path) -> bool:
    """Test whether a file starts like a model file.

    Parameters
    ----------
    path : Path

    Returns
    -------
    bool
        Also True for a truncated model file.
    """
    with path.open("rb") as stream:
        prefix = stream.read(_FIRST_MEMBER_NAME_OFFSET + len(HEADER_NAME))
    return prefix.startswith(b"PK\3\4") and prefix[_FIRST_MEMBER_NAME_OFFSET:] == HEADER_NAME.encode()
