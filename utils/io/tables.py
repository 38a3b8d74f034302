"""Rows as CSV, as Markdown and as console columns. Users' text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

Row = Sequence[object]
MARKDOWN_SYNTAX = re.compile(r"[\\|`*_<>\[\]$~&]")


def make_printable(text: object) -> str:
    """Return `text` with a space for each control character, which a terminal would interpret."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def format_csv(rows: Iterable[Row]) -> str:
    """Return `rows` as CSV in which no text is a spreadsheet formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_escape_formula(cell) for cell in row] for row in rows)
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def format_markdown_table(header: Row, rows: Iterable[Row]) -> str:
    """Return a Markdown table in which each cell is literal text."""
    separator = "|---" * len(header) + "|\n"
    return _format_markdown_row(header) + separator + "".join(map(_format_markdown_row, rows))


def _format_markdown_row(row: Row) -> str:
    cells = (MARKDOWN_SYNTAX.sub(r"\\\g<0>", make_printable(cell)) for cell in row)
    return f"| {' | '.join(cells)} |\n"


def format_console_table(header: Row, rows: Iterable[Row], left: Sequence[int] = (0,)) -> str:
    """Return aligned columns. Those whose index is in `left` are left-aligned, and the others right-aligned."""
    cells = [[make_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_measure_width, column)) for column in zip(*cells, strict=True)]

    def pad_cell(index: int, cell: str) -> str:
        padding = " " * (widths[index] - _measure_width(cell))
        return cell + padding if index in left else padding + cell

    return "\n".join("  ".join(pad_cell(index, cell) for index, cell in enumerate(row)).rstrip() for row in cells)


def _measure_width(text: str) -> int:
    """Count the terminal columns of `text`: two for a wide character, such as Chinese, and none for an accent."""
    return sum(
        2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        for character in text
        if not unicodedata.combining(character)
    )
