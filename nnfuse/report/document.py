"""The format-independent report model (tables, figures, sections) and the text utilities of its renderers."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import SupportsBytes

BETTER, WORSE, REUSED = "▲", "▼", "†"

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MODULE_PREFIX = re.compile(r"(?<![\w.])(?:[A-Za-z_]\w*\.)+(?=[A-Z][A-Za-z]{3})")
_MAX_HEADER_LENGTH = 20
_BREAK_POINTS = re.compile(r"(?<=[ _/-])|(?=\()|(?<=\D\.)|(?<=[a-z])(?=[A-Z][a-z])")


def strip_control_characters(text: str) -> str:
    """Neutralize characters that could control a terminal or end a table row.

    Parameters
    ----------
    text : str
        Arbitrary user-supplied text.

    Returns
    -------
    str
        The text with each such character replaced by a space.
    """
    return _CONTROL_CHARACTERS.sub(" ", text)


def split_at_break_points(text: str) -> list[str]:
    """Split a name such as `sklearn.svm.LinearSVC` where a line break is acceptable.

    Parameters
    ----------
    text : str
        Arbitrary user-supplied text.

    Returns
    -------
    list[str]
        Pieces that concatenate to the text, without control characters.
    """
    return _BREAK_POINTS.split(strip_control_characters(text))


def wrap_text(text: str, width: int) -> list[str]:
    """Wrap text, preferably at break points.

    Parameters
    ----------
    text : str
        Arbitrary user-supplied text.
    width : int
        The maximum number of characters in a line.

    Returns
    -------
    list[str]
        At least one line.
    """
    lines = [""]
    for piece in split_at_break_points(text):
        if lines[-1] and len((lines[-1] + piece).rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [fragment for line in lines for fragment in textwrap.wrap(line, width)] or [""]


def strip_module_path(name: str) -> str:
    """Shorten `niapy.algorithms.basic.BatAlgorithm` to `BatAlgorithm`.

    Parameters
    ----------
    name : str
        Text that may contain import paths of classes.

    Returns
    -------
    str
        The text without the module prefixes.
    """
    return _MODULE_PREFIX.sub("", name)


def strip_header_modules(names: Sequence[str]) -> list[str]:
    """Strip the module path from long column headers.

    Parameters
    ----------
    names : Sequence[str]
        The headers.

    Returns
    -------
    list[str]
        The shortened headers, or the originals if shortening would create duplicates.
    """
    short_names = [strip_module_path(name) if len(name) > _MAX_HEADER_LENGTH else name for name in names]
    return short_names if len(set(short_names)) == len(set(names)) else list(names)


def make_file_stems(names: Iterable[str]) -> list[str]:
    """Convert names to safe file names without an extension.

    Parameters
    ----------
    names : Iterable[str]
        Arbitrary text.

    Returns
    -------
    list[str]
        Lowercase ASCII stems, unique also on case-insensitive file systems.
    """
    stems: dict[str, None] = {}
    for name in names:
        ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
        stem = re.sub("[^a-z0-9_]+", "-", ascii_name)[:80].strip("-") or "data"
        while stem in stems:
            stem += f"-{len(stems) + 1}"
        stems[stem] = None
    return list(stems)


@dataclass(frozen=True)
class FormattedValue:
    """One table entry.

    Attributes
    ----------
    text : str
        The formatted number or word.
    deviation : str
        The formatted standard deviation, if any.
    mark : str
        `BETTER`, `WORSE`, `REUSED` or empty.
    bold : bool
        Whether it is the best value.
    annotation : str
        A secondary value, printed in parentheses.
    """

    text: str = ""
    deviation: str = ""
    mark: str = ""
    bold: bool = False
    annotation: str = ""


@dataclass(frozen=True)
class ColumnPadding:
    """The width that a column reserves after its numbers, to keep them aligned.

    Attributes
    ----------
    deviation : int
        The length of the longest deviation.
    annotation : int
        The length of the longest secondary value.
    mark : bool
        Whether any entry has a mark.
    """

    deviation: int
    annotation: int
    mark: bool

    @classmethod
    def from_values(cls, formatted_values: Sequence[FormattedValue]) -> "ColumnPadding":
        """Compute the padding that a non-empty sequence of entries needs."""
        return cls(
            max(len(formatted_value.deviation) for formatted_value in formatted_values),
            max(len(formatted_value.annotation) for formatted_value in formatted_values),
            any(formatted_value.mark for formatted_value in formatted_values),
        )


@dataclass(frozen=True)
class TableRow:
    """One row of a table.

    Attributes
    ----------
    labels : Sequence[str]
        The texts of the label columns.
    values : Sequence[FormattedValue]
        The entries of the value columns.
    starts_block : bool
        Whether a horizontal rule precedes the row.
    """

    labels: Sequence[str]
    values: Sequence[FormattedValue]
    starts_block: bool = False


@dataclass(frozen=True)
class ReportTable:
    """A table with label columns on the left and value columns on the right.

    Attributes
    ----------
    name : str
        The base of its file name and LaTeX label.
    title : str
        The caption.
    row_headers : Sequence[str]
        The headers of the label columns.
    columns : Sequence[str]
        The headers of the value columns.
    rows : Sequence[TableRow]
        The body rows.
    notes : Sequence[str]
        Footnotes.
    is_grouped : bool
        Whether consecutive rows with the same first label show it once.
    verbose_notes : Sequence[str]
        Footnotes that the terminal prints only with --verbose.
    is_indivisible : bool
        Whether LaTeX scales the table down instead of splitting it.
    """

    name: str
    title: str
    row_headers: Sequence[str]
    columns: Sequence[str]
    rows: Sequence[TableRow]
    notes: Sequence[str] = ()
    is_grouped: bool = False
    verbose_notes: Sequence[str] = ()
    is_indivisible: bool = False

    def get_column(self, index: int) -> list[FormattedValue]:
        """Return the entries of the value column at `index`."""
        return [row.values[index] for row in self.rows]

    def compute_paddings(self) -> list[ColumnPadding]:
        """Compute the padding of each value column."""
        return [ColumnPadding.from_values(self.get_column(index)) for index in range(len(self.columns))]

    @property
    def all_values(self) -> list[FormattedValue]:
        """All entries, row by row."""
        return [formatted_value for row in self.rows for formatted_value in row.values]

    @property
    def all_notes(self) -> list[str]:
        """The notes, followed by the verbose notes."""
        return [*self.notes, *self.verbose_notes]

    def compute_label_widths(self) -> list[int]:
        """Compute the width of each label column in characters."""
        return [
            max(len(name), *(len(row.labels[index]) for row in self.rows))
            for index, name in enumerate(self.row_headers)
        ]

    def drop_deviations(self) -> "ReportTable":
        """Return a copy without standard deviations."""
        rows = [
            replace(row, values=[replace(formatted_value, deviation="") for formatted_value in row.values])
            for row in self.rows
        ]
        return replace(self, rows=rows)

    def group_rows(self) -> list[list[TableRow]]:
        """Group consecutive rows by first label if `is_grouped`; otherwise each row is its own group."""
        if not self.is_grouped:
            return [[row] for row in self.rows]
        return [list(rows) for _, rows in groupby(self.rows, key=lambda row: row.labels[0])]

    def wrap_labels(self, label_width: int = 10**6) -> "ReportTable":
        """Wrap the labels so that each row is one printed line. A group's label continues beside its later rows.

        Parameters
        ----------
        label_width : int
            The maximum width of a label column in characters.

        Returns
        -------
        ReportTable
            An ungrouped table, with extra rows for continuation lines.
        """
        blank = TableRow([""] * len(self.row_headers), [FormattedValue()] * len(self.columns))
        groups = self.group_rows()
        has_groups = len(groups) < len(self.rows)
        rows = []
        for group_index, group in enumerate(groups):
            lines = []
            for row in group:
                label_lines = list(
                    zip_longest(*(wrap_text(label, label_width) for label in row.labels[1:]), fillvalue="")
                ) or [()]
                lines += [
                    TableRow(["", *label_lines[0]], row.values),
                    *(TableRow(["", *continuation], blank.values) for continuation in label_lines[1:]),
                ]
            names = wrap_text(group[0].labels[0], label_width)
            lines += [blank] * (len(names) - len(lines))
            for line_index, line in enumerate(lines):
                labels = [names[line_index] if line_index < len(names) else "", *line.labels[1:]]
                rows.append(
                    TableRow(
                        labels,
                        line.values,
                        line_index == 0 and group_index > 0 and (has_groups or group[0].starts_block),
                    )
                )
        return replace(self, rows=rows, is_grouped=False)

    def split_columns(self, widths: Sequence[int], available_width: int) -> list["ReportTable"]:
        """Split the table into the minimum number of panels that fit, with balanced widths.

        Parameters
        ----------
        widths : Sequence[int]
            The width of each value column.
        available_width : int
            The width available to the value columns of one panel.

        Returns
        -------
        list[ReportTable]
            Tables that each repeat the label columns.
        """

        def iter_slices(limit: int) -> Iterator[slice]:
            start = 0
            for end in range(1, len(widths)):
                if sum(widths[start : end + 1]) > limit:
                    yield slice(start, end)
                    start = end
            yield slice(start, len(widths))

        panel_count = len(list(iter_slices(available_width)))
        balanced_width = next(
            (
                limit
                for limit in range(sum(widths) // panel_count, available_width)
                if len(list(iter_slices(limit))) == panel_count
            ),
            available_width,
        )
        return [
            replace(
                self,
                columns=self.columns[column_slice],
                rows=[replace(row, values=row.values[column_slice]) for row in self.rows],
            )
            for column_slice in iter_slices(balanced_width)
        ]


@dataclass(frozen=True)
class RenderedFigure:
    """A figure rendered to both output formats.

    Attributes
    ----------
    name : str
        A safe file name without an extension.
    caption : str
        The caption text.
    png : bytes
        The PNG file content.
    pdf : SupportsBytes
        The PDF file content. `bytes(pdf)` waits for it if a worker process is rendering it.
    width_inches : float
        The figure width.
    """

    name: str
    caption: str
    png: bytes
    pdf: SupportsBytes
    width_inches: float


@dataclass(frozen=True)
class Section:
    """A titled section of a report.

    Attributes
    ----------
    title : str
        The heading.
    tables : Sequence[ReportTable]
        Its tables.
    lines : Sequence[str]
        Its text, one statement per item.
    figures : Sequence[RenderedFigure]
        Its figures.
    """

    title: str
    tables: Sequence[ReportTable] = ()
    lines: Sequence[str] = ()
    figures: Sequence[RenderedFigure] = ()

    @property
    def is_empty(self) -> bool:
        """Whether the section has no content."""
        return not (self.tables or self.lines or self.figures)


@dataclass(frozen=True)
class Conclusion:
    """The summary at the top of a report, one statement per item.

    Attributes
    ----------
    findings : list[str]
        The results, most important first.
    failures : list[str]
        The errors of failed methods.
    warnings : list[str]
        Limitations of the data and of the comparison.
    """

    findings: list[str]
    failures: list[str]
    warnings: list[str]

    @property
    def lines(self) -> list[str]:
        """The findings, failures and warnings, in that order."""
        return [*self.findings, *self.failures, *self.warnings]

    def drop_repeated_lines(self, lines: list[str]) -> list[str]:
        """Return `lines`, or an empty list if the findings already contain all of them."""
        return [] if set(lines) <= set(self.findings) else lines


class FootnoteRegistry:
    """Tracks printed footnotes, so that a note shared by many tables appears once."""

    def __init__(self) -> None:
        """Start with no registered notes."""
        self._printed_notes: set[str] = set()

    def filter_new(self, notes: Iterable[str]) -> list[str]:
        """Return the notes not seen by an earlier call, and register them."""
        new_notes = [note for note in notes if note not in self._printed_notes]
        self._printed_notes.update(new_notes)
        return new_notes


def collect_figure_files(sections: Iterable[Section]) -> dict[str, bytes]:
    """Collect the figure files of a report.

    Parameters
    ----------
    sections : Iterable[Section]
        The sections of the report, in order.

    Returns
    -------
    dict[str, bytes]
        PNG and PDF contents by relative path.
    """
    return {
        f"figures/{figure.name}.{extension}": content
        for section in sections
        for figure in section.figures
        for extension, content in (("png", figure.png), ("pdf", bytes(figure.pdf)))
    }
