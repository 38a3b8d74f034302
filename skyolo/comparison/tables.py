"""Tables for a paper, written as Markdown and as LaTeX."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from utils.io.files import write_text
from utils.io.latex import format_latex_document, format_latex_table
from utils.io.tables import format_csv, format_markdown_table
from utils.visualization.fonts import get_font_entry

MISSING_CELL = "-"


class Column(NamedTuple):
    """A title, and the text of each row."""

    title: str
    cells: Sequence[str]
    scores: Sequence[float | None] = ()
    """If given, LaTeX prints the cells with the highest of them in bold."""

    @property
    def is_empty(self) -> bool:
        return all(cell in ("", MISSING_CELL) for cell in self.cells)

    def find_best_rows(self) -> list[int]:
        """Return the rows whose text is that of the highest score, unless that is all of them."""
        scores = {row: score for row, score in enumerate(self.scores) if score is not None}
        best_rows = [row for row in scores if self.cells[row] == self.cells[max(scores, key=scores.__getitem__)]]
        return best_rows if len(best_rows) < len(scores) else []


class Table(NamedTuple):
    """Columns of one length, of which those with no value are left out. `caption` holds no text of a user."""

    caption: str
    columns: Sequence[Column]


def build_number_column(title: str, values: Sequence[float | None], number_format: str) -> Column:
    return Column(title, [MISSING_CELL if value is None else format(value, number_format) for value in values])


def build_score_column(title: str, scores_by_row: Sequence[Sequence[float]], with_spread: bool = True) -> Column:
    """Return each row's mean over its seeds' scores, which are in percent, with their standard deviation."""
    means = [statistics.mean(scores) if scores else None for scores in scores_by_row]
    cells = [
        f"{cell} ± {statistics.stdev(scores):.1f}" if with_spread and len(scores) > 1 else cell
        for cell, scores in zip(build_number_column(title, means, ".1f").cells, scores_by_row, strict=True)
    ]
    return Column(title, cells, means)


def format_records(records: Sequence[Mapping[str, object]]) -> str:
    """Return `records`, which have the same keys, as CSV with three decimals."""
    rows = [[round(cell, 3) if isinstance(cell, float) else cell for cell in record.values()] for record in records]
    return format_csv([list(records[0]), *rows])


def save_tables(directory: Path, stem: str, tables: Sequence[Table]) -> str:
    """Write `stem`.md and .tex, and a document.tex that compiles the latter, to `directory`. Return the Markdown."""
    markdown_parts, latex_parts = [], []
    for caption, all_columns in tables:
        columns = [column for column in all_columns if not column.is_empty]
        header, rows = [column.title for column in columns], list(zip(*(c.cells for c in columns), strict=True))
        bold_cells = {(row, index) for index, column in enumerate(columns) for row in column.find_best_rows()}
        markdown_parts.append(f"{format_markdown_table(header, rows)}\n{caption}\n")
        latex_parts.append(format_latex_table(header, rows, caption, bold_cells))
    markdown, latex = "\n".join(markdown_parts), "\n".join(latex_parts)
    write_text(directory / f"{stem}.md", markdown)
    write_text(directory / f"{stem}.tex", latex)
    # pdfLaTeX knows the Latin-1 letters. Any other script needs a system font.
    font = get_font_entry("".join(set(latex) - {"\n"})) if max(latex) > "\xff" else None
    write_text(directory / "document.tex", format_latex_document(f"{stem}.tex", font.name if font else None))
    return markdown
