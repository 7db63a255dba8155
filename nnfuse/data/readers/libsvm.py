"""Read LIBSVM (svmlight) text: a label, an optional qid, and index:value pairs on each line."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nnfuse.data.readers.array_files import ELEMENTS_PER_CHUNK
from nnfuse.data.readers.raw_table import (
    ColumnData,
    ColumnGroup,
    RawTable,
    build_raw_table,
    check_dense_shape,
    format_value,
    set_line_numbers,
)
from nnfuse.data.readers.text_records import TextFile
from nnfuse.data.table import Schema
from nnfuse.exceptions import InputError

_ROW = re.compile(r"(?:(?P<label>[^\s:]++)\s*+)??(?:qid:(?P<qid>\S++)\s*+)?(?P<pairs>(?:[0-9]++:[^\s:,;]++\s*+)*+)")
# With decimal commas or a space after the colon: reported as invalid LIBSVM instead of being read as delimited text.
_MALFORMED_ROW = re.compile(r"[-+]?[0-9]++(?:\s++[0-9]++: ?[-+0-9.,eE]++){2,}+")
_TIMES_OF_DAY = re.compile(r"(?:[0-2]?[0-9]:[0-5][0-9]\s*)+")
_SCALAR_LABEL = re.compile(r"[^\s,;|]+|[0-9,]+")
_FEATURE_NAME = re.compile(r"feature([0-9]+)")


class _SparseRows(NamedTuple):
    """Parsed rows. Column j of `matrix` is the feature with index j in the file."""

    matrix: Any
    labels: list[str]
    query_ids: list[str]
    line_numbers: list[int]


def is_libsvm(lines: Sequence[str]) -> bool:
    """Test whether text is in LIBSVM format.

    Parameters
    ----------
    lines : sequence of str
        Leading lines of the file.

    Returns
    -------
    bool
        True if most lines with more than a label consist of a label and index:value pairs.
    """
    contents = [content for line in lines if (content := _strip_comment(line))]
    matches = [_ROW.fullmatch(content) for content in contents]
    if not any(matches):
        return bool(contents) and all(map(_MALFORMED_ROW.fullmatch, contents))
    rows = [match for match in matches if match and match["pairs"] and _SCALAR_LABEL.fullmatch(match["label"] or "0")]
    has_header = matches[0] is None and ":" not in contents[0] and len({len(line.split()) for line in contents}) == 1
    if not rows or len(rows) < matches.count(None) or has_header:
        return False
    if any(not _TIMES_OF_DAY.fullmatch(row["pairs"]) for row in rows):
        return True
    # Every pair could be a time of day, as in "3 12:30". Only times are zero-padded.
    if None in matches or any(re.search(r"\b0[0-9]", row["pairs"]) for row in rows):
        return False
    return any(row["pairs"].count(":") > 1 for row in rows) or all(row["pairs"].startswith("1:") for row in rows)


def open_libsvm(files: Sequence[TextFile], name: str, skip: int, schema: Schema | None) -> RawTable:
    """Read LIBSVM text as a dense table in which omitted features are 0.

    Parameters
    ----------
    files : sequence of TextFile
        One file, or the shards of one data set.
    name : str
        Data set name for messages.
    skip : int
        Number of leading lines to ignore in each file.
    schema : Schema or None
        Training schema, which determines the feature columns of test and query files.

    Returns
    -------
    RawTable
        The features, `qid` if present, and the label if present.
    """
    matrix, labels, query_ids, line_numbers = _parse_rows(files, skip)
    min_index, max_index = int(matrix.indices.min()), matrix.shape[1] - 1
    notes = []
    if schema is None:
        indices = range(min(min_index, 1), max_index + 1)
        check_dense_shape(name, len(labels), len(indices))
        column_names = [f"feature{index}" for index in indices]
    else:
        indices, column_names = _match_training_indices(name, schema, min_index, max_index)
        if ignored_count := np.count_nonzero((matrix.indices < indices[0]) | (matrix.indices > indices[-1])):
            notes.append(
                f"Ignored {ignored_count:,} values with feature indices outside the training range, "
                f"{indices[0]} to {indices[-1]}."
            )
        matrix.resize(len(labels), indices.stop)
    matrix = matrix[:, indices.start :]
    columns = {"qid": query_ids} if any(query_ids) else {}
    columns |= {schema.target if schema else "label": labels} if any(labels) else {}
    groups = [ColumnGroup([column_name], pd.Series(values, dtype=object)) for column_name, values in columns.items()]

    def generate_batches() -> Iterator[list[ColumnData]]:
        batch_size = max(1, ELEMENTS_PER_CHUNK // len(column_names)) if schema else len(labels)
        for start in range(0, len(labels), batch_size):
            rows = slice(start, start + batch_size)
            yield [matrix[rows].toarray(), *(group.data[rows] for group in groups)]

    if schema is None and not any(labels):
        raise InputError(f"{name} is a LIBSVM file without labels; expected a label at the start of each line.")
    table = build_raw_table(
        name, "LIBSVM", [ColumnGroup(column_names, np.zeros((0, len(column_names)))), *groups], generate_batches
    )
    # The column names are generated, so a model trained on this table matches other formats by position.
    table.has_header = schema is not None
    table.target = len(table.names) - 1 if any(labels) else None
    table.notes += notes
    if "qid" in columns:
        table.excluded[len(column_names)] = "the LIBSVM query identifier"
    set_line_numbers(table, line_numbers)
    return table


def _strip_comment(line: str) -> str:
    """Remove the trailing comment and the surrounding white space from `line`."""
    return line.partition("#")[0].strip().strip("\x1a")


def _parse_rows(files: Sequence[TextFile], skip: int) -> _SparseRows:
    """Split off labels and query identifiers, which may be text, and parse the pairs with scikit-learn."""
    from sklearn.datasets import load_svmlight_file

    labels, query_ids, line_numbers, file_names = [], [], [], []
    buffer, line_offset = io.BytesIO(), 0
    for file in files:
        line_number = 0
        for line_number, line in enumerate(file.iter_lines(), start=1):
            if line_number <= skip or not (content := _strip_comment(line)):
                continue
            if (row := _ROW.fullmatch(content)) is None:
                raise InputError(
                    f"{file.name}, line {line_number}: invalid LIBSVM row '{content[:60]}'; "
                    "expected a label and index:value pairs."
                )
            if "," in (label := row["label"] or ""):
                raise InputError(
                    f"{file.name}, line {line_number}: the LIBSVM label is '{label[:60]}'; "
                    "multi-label data is not supported."
                )
            with suppress(ValueError):
                label = label if label.isdecimal() else format_value(float(label))  # +1 and 1.0 are the class 1
            labels.append(label)
            query_ids.append(row["qid"] or "")
            line_numbers.append(line_offset + line_number)
            file_names.append((file.name, line_number))
            buffer.write(f"0 {row['pairs']}\n".encode())
        line_offset += line_number
    buffer.seek(0)
    try:
        matrix, _ = load_svmlight_file(buffer, zero_based=True)
    except (ValueError, OverflowError) as error:
        file_name, line_number = file_names[buffer.getvalue().count(b"\n", 0, buffer.tell()) - 1]
        raise InputError(f"{file_name}, line {line_number}: invalid LIBSVM row: {error}") from error
    return _SparseRows(matrix, labels, query_ids, line_numbers)


def _match_training_indices(name: str, schema: Schema, min_index: int, max_index: int) -> tuple[range, list[str]]:
    """Return the feature indices that correspond to the training columns, and the names of those columns."""
    column_names = [column for column in schema.columns if _FEATURE_NAME.fullmatch(column)]
    if column_names and not schema.header:
        first_index = int(column_names[0].removeprefix("feature"))
        indices = range(first_index, first_index + len(column_names))
        is_shifted_down = min_index == 0 < first_index and max_index < indices[-1]
        is_shifted_up = first_index == 0 < min_index and max_index == indices.stop
        if not is_shifted_down and not is_shifted_up:
            return indices, column_names
        raise InputError(
            f"{name} has feature indices {min_index} to {max_index}, and the training file had {first_index} to "
            f"{indices[-1]}: one appears to be zero-based and the other one-based. Write both with the same base. "
            f"If the base is the same, add the pair {indices[-1] if is_shifted_down else 0}:0 to one line."
        )
    column_names = [feature.name for feature in schema.features]
    first_index = min(min_index, 1)
    if max_index >= first_index + len(column_names):
        raise InputError(
            f"{name} has feature index {max_index:,}, but the training data has {len(column_names):,} features."
        )
    if first_index and max_index < len(column_names):
        raise InputError(
            f"{name} has neither feature index 0 nor {len(column_names)}, so it could be zero-based or one-based. "
            f"Add the pair 0:0 (zero-based) or {len(column_names)}:0 (one-based) to one line."
        )
    return range(first_index, first_index + len(column_names)), column_names
