"""Rendering of tables and conclusions for a terminal of at least 80 columns."""

from collections.abc import Iterable
from dataclasses import replace

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from nnfuse.exceptions import format_count
from nnfuse.report.document import (
    BETTER,
    WORSE,
    ColumnPadding,
    Conclusion,
    FootnoteRegistry,
    FormattedValue,
    ReportTable,
    split_at_break_points,
    strip_control_characters,
    strip_header_modules,
    wrap_text,
)

WIDTH = 80
_HEADER_WIDTH = 12
_MAX_WARNINGS = 8
_MARK_COLORS = {BETTER: "green", WORSE: "red"}
_ASCII_SYMBOLS = str.maketrans({"▲": "^", "▼": "v", "†": "r", "±": "~"})


class Terminal:
    """Prints text and tables to standard output, adapted to its width, encoding and colour support."""

    def __init__(self, *, verbose: bool, min_label_width: int = 16) -> None:
        """Detect the capabilities of standard output.

        Parameters
        ----------
        verbose : bool
            Whether to print all warnings and notes.
        min_label_width : int
            Labels are wrapped down to this width before a table is split into panels.
        """
        self._min_label_width = min_label_width
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._width = max(WIDTH, self._console.width) if self._console.is_terminal else WIDTH
        self._console.width = self._width
        self._verbose = verbose
        self._footnotes = FootnoteRegistry()
        self._has_bold = self._console.color_system is not None

    def _make_text(self, text: str, style: str = "") -> Text:
        """Create styled text, replacing characters that the output encoding lacks."""
        encoding = self._console.encoding
        if not encoding.startswith("utf"):
            text = text.translate(_ASCII_SYMBOLS).encode(encoding, "replace").decode(encoding)
        return Text(text, style)

    def print_lines(self, lines: Iterable[str], style: str = "") -> None:
        """Print each item as a paragraph of at most 80 columns.

        Parameters
        ----------
        lines : Iterable[str]
            Literal text; control characters are replaced.
        style : str
            A Rich style name.
        """
        for line in lines:
            self._console.print(self._make_text(strip_control_characters(line), style), width=WIDTH)

    def print_conclusion(self, conclusion: Conclusion) -> None:
        """Print the findings, failures and warnings of `conclusion`."""
        self.print_lines(conclusion.findings[:1], "bold")
        self.print_lines(conclusion.findings[1:])
        self.print_lines(conclusion.failures, "red")
        warnings = conclusion.warnings if self._verbose else conclusion.warnings[:_MAX_WARNINGS]
        self.print_lines(warnings, "yellow")
        if omitted_count := len(conclusion.warnings) - len(warnings):
            self.print_lines(
                [f"See --verbose or tables.md for {format_count(omitted_count, 'more warning')}."], "yellow"
            )
        self.print_lines([""])

    def _format_value(self, formatted_value: FormattedValue, padding: ColumnPadding) -> Text:
        """Format one entry. An asterisk replaces bold if the terminal has no styles."""
        star = "*" if formatted_value.bold and not self._has_bold else " "
        text = Text.assemble(star, self._make_text(formatted_value.text, "bold" if formatted_value.bold else ""))
        if padding.deviation:
            text += self._make_text(
                (formatted_value.deviation and f"±{formatted_value.deviation}").ljust(padding.deviation + 1), "dim"
            )
        if padding.annotation:
            text += self._make_text(
                (formatted_value.annotation and f"({formatted_value.annotation})").rjust(padding.annotation + 3)
            )
        return text + self._make_text(
            formatted_value.mark.ljust(padding.mark), _MARK_COLORS.get(formatted_value.mark, "")
        )

    def _format_columns(self, table: ReportTable, header_width: int) -> list[tuple[list[str], list[Text], int]]:
        """Return the header lines, entries and width of each value column."""
        columns = []
        for index, padding in enumerate(table.compute_paddings()):
            texts = [self._format_value(formatted_value, padding) for formatted_value in table.get_column(index)]
            max_width = max(text.cell_len for text in texts)
            name = table.columns[index]
            longest_word = min(2 * _HEADER_WIDTH, max(len(piece.strip()) for piece in split_at_break_points(name)))
            header = wrap_text(name, max(header_width, longest_word, max_width - 1))
            width = max(max_width, *(cell_len(line) + 1 for line in header))
            for text in texts:
                text.pad_left(width - text.cell_len)
            columns.append((header, texts, width))
        return columns

    def _choose_layout(self, table: ReportTable) -> tuple[list[ReportTable], int]:
        """Return the panels of `table` and their header width.

        To avoid splitting the table, first wrap headers and labels, then drop the standard deviations.
        """
        table = replace(table, columns=strip_header_modules(table.columns))
        label_widths = (48, 30, 22, *range(16, self._min_label_width - 1, -1))
        for candidate in (table, table.drop_deviations()):
            for label_width, header_width in ((48, _HEADER_WIDTH), *((width, 0) for width in label_widths)):
                widths = [width + 1 for _, _, width in self._format_columns(candidate, header_width)]
                lines = candidate.wrap_labels(label_width)
                if _measure_label_width(lines) + sum(widths) <= self._width:
                    return [lines], header_width
        lines = candidate.wrap_labels(22 if len(table.row_headers) < 3 else 16)
        return lines.split_columns(widths, self._width - _measure_label_width(lines)), header_width

    def can_fit(self, table: ReportTable) -> bool:
        """Return whether `table` can be printed without splitting it into panels."""
        return len(self._choose_layout(table)[0]) == 1

    def _print_panel(self, panel: ReportTable, header_width: int) -> None:
        """Print one panel as a Rich table."""
        rich_table = rich.table.Table(box=rich.box.HORIZONTALS, padding=0, show_edge=False, header_style="none")
        for name in panel.row_headers:
            rich_table.add_column(self._make_text(name), overflow="fold")
        columns = self._format_columns(panel, header_width)
        for header, _, width in columns:
            rich_table.add_column(
                self._make_text("\n".join(" " * (width - cell_len(line)) + line for line in header)), overflow="fold"
            )
        for index, row in enumerate(panel.rows):
            if row.starts_block:
                rich_table.add_section()
            rich_table.add_row(*map(self._make_text, row.labels), *(texts[index] for _, texts, _ in columns))
        self._console.print(rich_table)

    def print_table(self, table: ReportTable) -> None:
        """Print `table` with its title and the notes not printed before."""
        self.print_lines([table.title], "bold")
        panels, header_width = self._choose_layout(table)
        for panel_index, panel in enumerate(panels):
            self.print_lines([""] if panel_index else [])
            self._print_panel(panel, header_width)
        has_deviations = any(formatted_value.deviation for panel in panels for formatted_value in panel.all_values)
        notes = table.all_notes if self._verbose else table.notes
        notes = [note for note in notes if "±" not in note or has_deviations]
        if not has_deviations and any(formatted_value.deviation for formatted_value in table.all_values):
            notes.append("See tables.md for standard deviations.")
        if not self._has_bold and any(formatted_value.bold for formatted_value in table.all_values):
            notes.append("* marks the best.")
        self.print_lines([" ".join(new_notes)] if (new_notes := self._footnotes.filter_new(notes)) else [], "dim")
        self.print_lines([""])


def _measure_label_width(table: ReportTable) -> int:
    """Return the total display width of the label columns."""
    columns = zip(table.row_headers, *(row.labels for row in table.rows), strict=True)
    return sum(max(map(cell_len, column)) + 1 for column in columns) - 1
