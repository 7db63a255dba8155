"""Decode text files, split their lines into records, and parse records into columns."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any, AnyStr, NamedTuple

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from nnfuse import limits
from nnfuse.array_types import Int64Array
from nnfuse.data.inference.value_parsers import is_number
from nnfuse.data.readers.file_types import check_decompressed_size, detect_compression, open_decompressed
from nnfuse.data.readers.raw_table import RawColumn, RawRows, format_line_numbers, is_text
from nnfuse.data.source import format_option_hint
from nnfuse.exceptions import InputError

# Recognized by pandas. Any other marker makes its column text, which type inference parses more slowly.
_COMMON_MISSING_MARKERS = ["", "?", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "<null>", "#N/A"]
_TOTAL_LABEL = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)
csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))

HEAD_CHARACTERS = 2**18
# In order of preference. Letter statistics cannot reliably distinguish other code pages in tabular text.
_ENCODINGS = ["utf_8", "cp1252", "utf_16"]


class TextRecord(NamedTuple):
    """The fields of one row of a text file or worksheet.

    Attributes
    ----------
    line : int
        One-based number of the line on which the row starts.
    fields : list[str]
        Field values without surrounding white space.
    """

    line: int
    fields: list[str]

    @property
    def nonempty_fields(self) -> list[str]:
        """The fields that are not empty strings."""
        return [value for value in self.fields if value]

    @property
    def is_comment(self) -> bool:
        """Whether the row starts with a comment marker or a Markdown code fence."""
        return bool(self.fields) and self.fields[0].startswith(("#", "%", "//", "```"))


def split_lines(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[TextRecord]:
    """Split lines into records, following CSV quoting rules.

    Parameters
    ----------
    lines : Iterable[str]
        Lines, including their terminators.
    separator : str
        Field separator; " " means any run of spaces and tabs.
    first_line : int
        Line number of the first line.

    Yields
    ------
    TextRecord
        One record per row, with as many fields as the row has.
    """
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = first_line
    for fields in reader:
        yield TextRecord(line, [value.strip().strip("\x1a") for value in fields])  # DOS files end with Ctrl-Z
        line = first_line + reader.line_num


@dataclass
class RowParser:
    """Parser that converts the rows of one file to columns.

    Attributes
    ----------
    name : str
        File name for error messages.
    column_count : int
        Expected number of fields per row.
    decimal : str or None
        Decimal separator; None is treated as ".".
    text_columns : set[int]
        Columns to return as strings. Non-numeric columns are added as they are encountered.
    line_word : str
        Unit of row positions in messages: "line" or "row".
    """

    name: str
    column_count: int
    decimal: str | None
    text_columns: set[int]
    line_word: str = "line"

    def parse_block(self, block: bytes, separator: str) -> list[RawColumn]:
        """Parse complete lines with pandas, which pads short rows and raises ParserError for long rows.

        Parameters
        ----------
        block : bytes
            UTF-8 text.
        separator : str
            Field separator; " " means any run of spaces and tabs.

        Returns
        -------
        list[RawColumn]
            One array of shape (n_rows,) per column.
        """
        # pandas checks the field count of every row against the first, so prepend a dummy row.
        data = (separator.join("0" * self.column_count) + "\n").encode() + block
        while True:
            text_columns = set(self.text_columns)
            missing_markers: Any = {
                index: _COMMON_MISSING_MARKERS for index in range(self.column_count) if index not in text_columns
            }
            frame = pd.read_csv(
                io.BytesIO(data),
                sep=r"\s+" if separator == " " else separator,
                header=None,
                decimal=self.decimal or ".",
                dtype=dict.fromkeys(text_columns, object),
                na_values=missing_markers,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=b" " in block,
                low_memory=False,
            )
            columns = [series.to_numpy()[1:] for _, series in frame.items()]
            non_numeric_columns = {index for index, column in enumerate(columns) if column.dtype.kind not in "iuf"}
            if non_numeric_columns <= text_columns:
                return [column if is_text(column) else column.astype(np.float64, copy=False) for column in columns]
            self.text_columns.update(non_numeric_columns)

    def parse_records(self, records: Sequence[TextRecord], notes: Iterable[str] = ()) -> RawRows:
        """Parse records that all have `column_count` fields.

        Parameters
        ----------
        records : Sequence[TextRecord]
            Rows to parse.
        notes : Iterable[str]
            Messages to attach to the result.

        Returns
        -------
        RawRows
            The rows, stored by column.
        """
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=";").writerows(record.fields for record in records)
        lines = np.array([record.line for record in records], dtype=np.int64)
        return RawRows(lines, self.parse_block(buffer.getvalue().encode(), ";"), tuple(notes))

    def parse_untidy_records(self, records: Sequence[TextRecord], *, is_last: bool) -> RawRows:
        """Parse records, skipping empty rows, comments and footnotes.

        Parameters
        ----------
        records : Sequence[TextRecord]
            Rows to parse.
        is_last : bool
            Whether the records end the file, where footnotes may occur.

        Returns
        -------
        RawRows
            The data rows, with a note that lists the skipped lines.

        Raises
        ------
        InputError
            If a data row has the wrong number of fields.
        """
        rows = [record for record in records if any(record.fields)]
        # A line without separators counts as an empty row only in a single-column table.
        empty_lines = [
            line for line, fields in records if not any(fields) and (len(fields) > 1 or self.column_count == 1)
        ]
        end = self._find_footnote_start(rows) if is_last else len(rows)
        skipped_lines = [record.line for record in rows[end:]]
        data_records = []
        for record in rows[:end]:
            if record.is_comment and (len(record.fields) != self.column_count or len(record.nonempty_fields) == 1):
                skipped_lines.append(record.line)
            else:
                data_records.append(TextRecord(record.line, self._check_field_count(record)))
        location = format_line_numbers(sorted(skipped_lines), self.line_word)
        note = f"Skipped text that is not part of the table ({location})."
        return replace(
            self.parse_records(data_records, [note] if skipped_lines else []), empty_lines=tuple(empty_lines)
        )

    def _check_field_count(self, record: TextRecord) -> list[str]:
        """Return exactly `column_count` fields, or raise InputError if the row is short or has extra values."""
        if len(record.fields) < self.column_count or any(record.fields[self.column_count :]):
            field_count = len(record.fields)
            raise InputError(
                f"{self.name}, {self.line_word} {record.line}: {field_count} field{'s' * (field_count != 1)}; expected "
                f"{self.column_count}. Check for a truncated row, or a missing or extra separator or quote. If the "
                f"layout was detected incorrectly, set {format_option_hint('separator', 'CHARACTER')} "
                f"or {format_option_hint('skip', 'LINES')}."
            )
        return record.fields[: self.column_count]

    def _find_footnote_start(self, rows: list[TextRecord]) -> int:
        """Return the start index of the footnotes: trailing short text rows that follow a blank or are sentences."""
        end = len(rows)
        for index in range(len(rows) - 1, 0, -1):
            record, is_short = rows[index], len(rows[index].fields) < self.column_count
            values = record.nonempty_fields
            if is_number(values[0]) or not (is_short or (len(values) == 1 and self.column_count > 1)):
                break
            follows_empty_line = record.line > rows[index - 1].line + 1
            is_sentence = is_short and len(values) == 1 and " " in values[0]
            if follows_empty_line or (is_sentence and end == index + 1):
                end = index
        return end


def drop_non_data_rows(rows: RawRows, column_names: Sequence[str], line_word: str, *, is_last: bool) -> RawRows:
    """Drop repeated headers, as in concatenated files, and a final row of totals.

    Parameters
    ----------
    rows : RawRows
        A chunk of the table.
    column_names : Sequence[str]
        Header fields; empty strings if there is no header.
    line_word : str
        Unit of row positions in messages: "line" or "row".
    is_last : bool
        Whether the chunk ends the file.

    Returns
    -------
    RawRows
        The remaining rows, with a note for each kind of dropped row.
    """
    if len(header_indices := _find_repeated_headers(rows, column_names)):
        note = f"Skipped repeated header rows ({format_line_numbers(rows.line_numbers[header_indices], line_word)})."
        rows = rows.select_rows(~np.isin(np.arange(len(rows.line_numbers)), header_indices), note)
    if is_last and len(rows.line_numbers) > 2 and _has_total_row(rows):
        rows = rows.select_rows(
            rows.line_numbers < rows.line_numbers[-1], f"Skipped a row of totals ({line_word} {rows.line_numbers[-1]})."
        )
    return rows


def _find_repeated_headers(rows: RawRows, column_names: Sequence[str]) -> Int64Array:
    """Return the indices of the rows that equal the header.

    Data can equal a header of numbers, or of one or two names, by chance. A match therefore requires three non-numeric
    names, or a non-numeric name above numeric values.
    """
    named_columns = [
        (column, column_name) for column, column_name in zip(rows.columns, column_names, strict=True) if column_name
    ]
    text_named_columns = [(column, column_name) for column, column_name in named_columns if not is_number(column_name)]
    if not text_named_columns or not all(is_text(column) for column, _ in text_named_columns):
        return np.zeros(0, dtype=np.int64)
    indices = np.flatnonzero(text_named_columns[0][0] == text_named_columns[0][1])
    for column, column_name in text_named_columns[1:]:
        indices = indices[np.array([value.strip() == column_name for value in column[indices]], dtype=np.bool_)]
    is_conclusive = len(text_named_columns) > 2 or any(
        is_number(value.strip()) for column, _ in text_named_columns for value in column[:5]
    )
    return indices if is_conclusive else indices[:0]


def _has_total_row(rows: RawRows) -> bool:
    """Return whether the last row's only text is a unique label such as "Total", and its numbers are column maxima."""
    text_columns = [column for column in rows.columns if is_text(column)]
    label_columns = [column for column in text_columns if column[-1].strip() and not is_number(column[-1].strip())]
    if (
        len(label_columns) != 1
        or not _TOTAL_LABEL.fullmatch(label_columns[0][-1])
        or (label_columns[0] == label_columns[0][-1]).sum() > 1
    ):
        return False
    return not any(
        (column > column[-1]).any() for column in rows.columns if not is_text(column) and not (column < 0).any()
    )


class TextFile:
    """A text file, optionally compressed, in any encoding.

    Parameters
    ----------
    path : Path
        File to read.
    name : str
        File name for error messages.
    encoding : str or None
        Codec name; None to detect it.

    Attributes
    ----------
    head : list[str]
        The leading lines (at most 2,000), from which the format and layout are detected.
    """

    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        self.path, self.name = path, name
        if detect_compression(path):
            check_decompressed_size(path, name)
        self.encoding = encoding or self._detect_encoding()
        with self._open_text() as text:
            self.head = self._read_head(text)
            self._has_plain_lines = self.encoding == "utf-8" and text.newlines in (None, "\n", "\r\n")
        if nul_lines := [line_number for line_number, line in enumerate(self.head, start=1) if "\0" in line]:
            raise self.make_nul_error(nul_lines[0])

    def iter_lines(self) -> Iterator[str]:
        """Yield each decoded line, raising InputError if one exceeds the length limit."""
        with self._open_text() as text:
            while line := self._check_line_length(text.readline(limits.MAX_LINE_BYTES)):
                yield line

    def iter_blocks(self, skip_count: int, block_size: int) -> Iterator[tuple[int, bytes]]:
        """Read the file in blocks of complete rows.

        Parameters
        ----------
        skip_count : int
            Number of leading lines to skip.
        block_size : int
            Approximate block size in bytes.

        Yields
        ------
        tuple[int, bytes]
            The line number at which the block starts, and the block in UTF-8.
        """
        with self._open_bytes() if self._has_plain_lines else self._open_text() as file:

            def read_bytes(amount: int, line: bool = False) -> bytes:
                data = file.readline(amount) if line else file.read(amount)
                return data.encode() if isinstance(data, str) else data

            for _ in range(skip_count):
                read_bytes(limits.MAX_LINE_BYTES, line=True)
            first_line = skip_count + 1
            while segments := [
                segment
                for segment in (
                    read_bytes(block_size),
                    self._check_line_length(read_bytes(limits.MAX_LINE_BYTES, line=True)),
                )
                if segment
            ]:
                # A quoted field may span lines. A quote that is still open after 1,000 lines is unmatched.
                quote_count = sum(count_byte(segment, '"') for segment in segments if b'"' in segment)
                while (
                    quote_count % 2
                    and len(segments) < 1000
                    and (line := self._check_line_length(read_bytes(limits.MAX_LINE_BYTES, line=True)))
                ):
                    segments.append(line)
                    quote_count += line.count(b'"')
                block = b"".join(segments)
                yield first_line, block.removeprefix(b"\xef\xbb\xbf") if first_line == 1 else block
                first_line += count_byte(block, "\n")

    def make_nul_error(self, line: int) -> InputError:
        """Create the error for a NUL byte on the one-based `line`."""
        return InputError(
            f"{self.name}, line {line}: found a NUL byte; the file is damaged or is not text. "
            f"For UTF-16 without a byte-order mark, set {format_option_hint('encoding', 'utf-16-le')}."
        )

    def make_decoding_error(self, line: int | None = None) -> InputError:
        """Create the error for bytes that are invalid in the encoding, on the one-based `line` if it is known."""
        location = f"{self.name}, line {line}," if line else self.name
        return InputError(
            f"{location} is not valid {self.encoding} text. Set {format_option_hint('encoding', 'NAME')}."
        )

    def _check_line_length(self, line: AnyStr) -> AnyStr:
        """Return `line`, or raise InputError if it reached the length limit."""
        if len(line) >= limits.MAX_LINE_BYTES:
            raise InputError(
                f"{self.name} has a line longer than the limit of {limits.MAX_LINE_BYTES // limits.MIB} MiB."
                + " If it is a JSON array, save it as JSON Lines." * (line[:1] in ("[", b"["))
            )
        return line

    def _read_head(self, text: IO[str]) -> list[str]:
        """Read up to 2,000 lines, stopping at `HEAD_CHARACTERS` once there are more than 20."""
        lines, size = [], 0
        for line in islice(iter(lambda: text.readline(limits.MAX_LINE_BYTES), ""), 2000):
            lines.append(self._check_line_length(line))
            size += len(line)
            if size > (HEAD_CHARACTERS if len(lines) > 20 else limits.MAX_LINE_BYTES):
                break
        return lines

    def _detect_encoding(self) -> str:
        """Return the first of `_ENCODINGS` that decodes a sample of the file."""
        with self._open_bytes() as file:
            # ASCII does not determine the encoding, so sample the first block with other bytes.
            blocks = iter(lambda: file.read(HEAD_CHARACTERS) + file.readline(HEAD_CHARACTERS), b"")
            sample = next((block for block in blocks if not block.isascii()), b"")
        matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=10)
        return min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8").replace("_", "-")

    def _open_bytes(self) -> AbstractContextManager[IO[bytes]]:
        """Open the decompressed content for binary reading."""
        return open_decompressed(self.path, self.name)

    @contextmanager
    def _open_text(self) -> Iterator[io.TextIOWrapper]:
        """Open the decompressed content as text, converting decoding errors to InputError."""
        try:
            with self._open_bytes() as file:
                yield io.TextIOWrapper(file, "utf-8-sig" if self.encoding == "utf-8" else self.encoding)
        except UnicodeError as error:
            raise self.make_decoding_error() from error


def count_byte(block: bytes, character: str) -> int:
    """Count an ASCII `character` in `block`, several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, dtype=np.uint8) == ord(character)))
