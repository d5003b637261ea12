"""A table, and its forms in CSV, Markdown and LaTeX. Text stays text in each."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence

from cljax.reporting.groups import Spread


@dataclasses.dataclass(frozen=True)
class Number:
    """A number with the way to print it."""

    value: float
    text: str


Cell = str | int | float | Number | Spread | None


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def columns(self) -> list[list[Cell]]:
        return [[row[index] for row in self.rows] for index in range(len(self.header))]

    def is_text(self) -> list[bool]:
        return [any(isinstance(cell, str) for cell in column) for column in self.columns()]

    def without_empty_columns(self) -> "Table":
        kept = [i for i, cells in enumerate(self.columns()) if set(cells) - {None, ""}]
        rows = [[row[index] for index in kept] for row in self.rows]
        return Table(self.title, [self.header[index] for index in kept], rows, self.note)

    def texts(self) -> list[list[str]]:
        """The header and the rows, as they are printed."""
        return [[cell_text(cell) for cell in row] for row in [self.header, *self.rows]]


def printable(text: str) -> str:
    """Spells out line breaks, control codes and the bytes of a file name that is not Unicode."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def cell_text(cell: Cell) -> str:
    match cell:
        case None:
            return ""
        case Spread(mean, None):
            return f"{mean:.2f}"
        case Spread(mean, deviation):
            return f"{mean:.2f} ± {deviation:.2f}"
        case Number():
            return cell.text
        case float():
            return f"{cell:.2f}"
        case _:
            return printable(str(cell))


def as_csv(table: Table) -> str:
    """Numbers keep all their digits, and a standard deviation gets a column of its own."""
    has_spread = [any(isinstance(cell, Spread) for cell in cells) for cells in table.columns()]

    def plain(cell: Cell) -> str | float | None:
        if isinstance(cell, str):  # a spreadsheet would run it as a formula
            return re.sub(r"^(?=\s*[=+\-@])", "'", printable(cell))
        if isinstance(cell, Number):
            return cell.value
        return cell.mean if isinstance(cell, Spread) else cell

    def deviation(cell: Cell) -> str | float | None:
        if isinstance(cell, str):
            return plain(f"{cell} SD")
        return cell.deviation if isinstance(cell, Spread) else None

    file = io.StringIO()
    for row in [table.header, *table.rows]:
        cells = zip(row, has_spread, strict=True)
        pairs = ([plain(cell), deviation(cell)][: 1 + is_spread] for cell, is_spread in cells)
        csv.writer(file).writerow(value for pair in pairs for value in pair)
    return file.getvalue()


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))

    header, *rows = [[escape(text) for text in row] for row in table.texts()]
    rule = ["---" if is_text else "---:" for is_text in table.is_text()]
    body = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
    return (
        "\n\n".join(filter(None, [f"### {escape(table.title)}", body, escape(table.note)])) + "\n"
    )


_LATEX = str.maketrans(
    {char: "\\" + char for char in "#$%&_{}"}
    # After a line's end, LaTeX would read a bracket or a star as an option of it.
    | {char: "{" + char + "}" for char in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "−": r"$-$",
        "σ": r"$\sigma$",
        "²": r"\textsuperscript{2}",
    }
)


def as_latex(table: Table) -> str:
    """A `tabular` to `\\input`, which needs the booktabs package."""
    is_text = table.is_text()

    def escape(text: str, is_text: bool) -> str:
        return (text if is_text else re.sub("^-", "−", text)).translate(_LATEX)

    header, *rows = [" & ".join(map(escape, row, is_text)) + r" \\" for row in table.texts()]
    comments = [f"% {escape(printable(text), True)}" for text in (table.title, table.note) if text]
    begin = r"\begin{tabular}{" + "".join("l" if text else "r" for text in is_text) + "}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*comments, *lines]) + "\n"
