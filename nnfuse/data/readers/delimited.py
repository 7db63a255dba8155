"""Read delimited text.

Blocks of lines are parsed in parallel by pandas. Only a block with irregular rows is split in Python.
"""

import csv
import io
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, pairwise

import numpy as np
from pandas.errors import ParserError

from nnfuse import limits
from nnfuse.data.readers.dialect import detect_layout, detect_separator
from nnfuse.data.readers.raw_table import RawColumn, RawRows, RawTable, is_blank
from nnfuse.data.readers.text_records import RowParser, TextFile, count_byte, drop_non_data_rows, split_lines
from nnfuse.data.source import DataSource, format_option_hint
from nnfuse.data.table import Schema
from nnfuse.exceptions import InputError
from nnfuse.utils.parallel import get_available_cores

BLOCK_BYTES = 4 * limits.MIB


def open_delimited(file: TextFile, source: DataSource, schema: Schema | None) -> RawTable:
    """Open delimited text, detecting the separator, header and decimal separator unless `source` sets them.

    Parameters
    ----------
    file : TextFile
        Text file to read.
    source : DataSource
        Location and reader options.
    schema : Schema or None
        Training schema, if the file holds test or query rows.

    Returns
    -------
    RawTable
        Table that parses its rows on demand.
    """
    if (source.skip or 0) >= len(file.head) > 0:
        raise InputError(
            f"{file.name}: skip must be below {len(file.head)}, the number of sampled lines; got {source.skip}."
        )
    head = file.head[source.skip or 0 :]
    try:
        separator = source.separator or detect_separator(head)
        records = list(split_lines(head, separator, first_line=(source.skip or 0) + 1))
    except csv.Error as error:
        raise InputError(f"{file.name} cannot be split into fields: {error}") from error
    layout = detect_layout(file.name, records, source, schema, separator, "line")
    column_count = len(layout.column_names)

    def generate_chunks(text_columns: set[int]) -> Iterator[RawRows]:
        parser = RowParser(file.name, column_count, layout.decimal, text_columns | layout.text_columns)

        def parse_chunk(first_line: int, block: bytes, is_last: bool) -> RawRows:
            rows = _parse_block(file, parser, separator, first_line, block, is_last)
            return drop_non_data_rows(rows, layout.column_names, "line", is_last=is_last)

        # pandas has an overhead per column and block, so wide files use larger blocks.
        blocks = file.iter_blocks(layout.start, BLOCK_BYTES * min(16, 1 + column_count // 250))
        core_count = min(get_available_cores(), 8)
        pending: deque[Future[RawRows]] = deque()
        with ThreadPoolExecutor(core_count) as pool:
            for (first_line, block), (_, next_block) in pairwise(chain(blocks, [(0, b"")])):
                pending.append(pool.submit(parse_chunk, first_line, block, not next_block))
                if len(pending) > core_count:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    if file.encoding == "cp1252" and source.encoding is None:
        layout.notes.append(
            f"Read as Windows-1252. If characters are decoded incorrectly, "
            f"set {format_option_hint('encoding', 'NAME')}."
        )
    reader_options = {
        "format": "delimited text",
        "encoding": file.encoding,
        "separator": separator,
    } | layout.reader_options
    table = RawTable(
        file.name,
        layout.column_names,
        generate_chunks,
        reader_options,
        layout.header,
        layout.decimal,
        notes=layout.notes,
    )
    return layout.declarations.apply_to_table(table)


def _parse_block(
    file: TextFile, parser: RowParser, separator: str, first_line: int, block: bytes, is_last: bool
) -> RawRows:
    """Parse a block with pandas or, if it has irregular rows, record by record."""
    if b"\0" in block:
        raise file.make_nul_error(_get_line_number(block, block.index(0), first_line))
    row_count = count_byte(block, "\n") + (not block.endswith(b"\n"))
    # Skip pandas if the block is too small for complete rows: its padding would use unbounded memory.
    # After a parser error, the slow path below locates the line.
    if row_count * (parser.column_count - 1) <= len(block):
        with suppress(ParserError, UnicodeDecodeError):
            columns = parser.parse_block(block, separator)
            if len(columns[0]) == row_count and _are_rows_complete(columns, block, separator):
                return RawRows(np.arange(first_line, first_line + row_count), columns)
    try:
        lines = io.StringIO(block.decode(), newline=None).readlines()
    except UnicodeDecodeError as error:
        raise file.make_decoding_error(_get_line_number(block, error.start, first_line)) from error
    # Append a sentinel line. An unclosed quote makes it part of the last field.
    *records, sentinel = split_lines([*lines[:-1], lines[-1].removesuffix("\n") + "\n", "end"], separator, first_line)
    if sentinel.fields != ["end"]:
        raise InputError(f"{file.name}, line {sentinel.line}: a quote is opened and never closed.")
    for record in records:
        _check_quotes(file.name, record.line, record.fields, separator)
    return parser.parse_untidy_records(records, is_last=is_last)


def _check_quotes(name: str, line: int, fields: list[str], separator: str) -> None:
    """Raise InputError if two unmatched quotes have merged several complete rows into one field."""
    for value in fields:
        if "\n" in value and separator != " " and len(fields) > 2:
            field_lines = value.split("\n")
            if all(field_line.count(separator) == len(fields) - 1 for field_line in field_lines[1:-1]) and (
                field_lines[0].count(separator) + field_lines[-1].count(separator) == len(fields) - 1
            ):
                raise InputError(
                    f"{name}, line {line}: an unmatched quote joins this row to the {len(field_lines) - 1} below it."
                )


def _get_line_number(block: bytes, offset: int, first_line: int) -> int:
    """Return the line number of the byte at `offset` in a block that starts at `first_line`."""
    return first_line + block.count(b"\n", 0, offset)


def _are_rows_complete(columns: list[RawColumn], block: bytes, separator: str) -> bool:
    """Return whether no row is short or empty. A row that pandas padded has a missing value in the last column."""
    candidate_rows = np.flatnonzero(is_blank(columns[-1]))
    if not len(candidate_rows):
        return True
    if b'"' in block or separator == " " or count_byte(block, separator) != len(columns[0]) * (len(columns) - 1):
        return False
    for column in columns[:-1]:
        candidate_rows = candidate_rows[is_blank(column[candidate_rows])]
    return not len(candidate_rows)
