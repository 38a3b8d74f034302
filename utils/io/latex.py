"""Tables as LaTeX. Users' text stays text."""

import re
from collections.abc import Collection, Sequence

from utils.io.tables import Row, make_printable

CHECK_MARK = "✓"
LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # Braces keep these from joining the row break before them, or from forming a ligature.
        **{character: f"{{{character}}}" for character in "[]*"},
        "-": "-{}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        CHECK_MARK: r"$\surd$",
    }
)
PACKAGES = r"\usepackage{booktabs,graphicx}"


def escape_latex(text: object) -> str:
    """Return the LaTeX that prints `text`. Characters outside ASCII stay as they are."""
    return re.sub(r"-\{\}(?!-)", "-", make_printable(text).translate(LATEX_ESCAPES))


def format_latex_table(
    header: Row, rows: Sequence[Row], caption: str, bold_cells: Collection[tuple[int, int]] = ()
) -> str:
    """Return a table that shrinks to the line's width if it must. `bold_cells` are (row, column) indices."""

    def format_row(row_index: int, row: Row) -> str:
        cells = (
            rf"\textbf{{{escape_latex(cell)}}}" if (row_index, column) in bold_cells else escape_latex(cell)
            for column, cell in enumerate(row)
        )
        return " & ".join(cells) + r" \\"

    lines = [
        f"% Needs {PACKAGES}",
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}",
        r"\toprule",
        format_row(-1, header),
        r"\midrule",
        *(format_row(index, row) for index, row in enumerate(rows)),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def format_latex_document(table_file: str, font_name: str | None) -> str:
    """Return a document that shows the tables in `table_file`. With a `font_name`, it needs XeLaTeX or LuaLaTeX."""
    font_lines = (
        [r"\usepackage{fontspec}  % compile with xelatex", rf"\setmainfont{{{font_name}}}[AutoFakeBold]"]
        if font_name
        else []
    )
    lines = [
        r"\documentclass{article}",
        r"\usepackage[margin=2cm]{geometry}",
        PACKAGES,
        *font_lines,
        r"\setlength{\belowcaptionskip}{6pt}",
        r"\begin{document}",
        rf"\input{{{table_file}}}",
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"
