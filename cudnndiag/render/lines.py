"""Lines for a terminal, or plain for a pipe. The lines are the same; a terminal wraps and colours them."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

from cudnndiag.render.safe import safe_command, safe_line

STYLES = {"ok": "green", "failed": "red", "undetermined": "yellow", "error": "red", "warning": "yellow", "note": "blue"}
ALARMING = {"wrong": "WRONG", "crashed": "CRASHED", "timeout": "TIMED OUT"}  # outcomes, as a report prints them
_NARROW_TERMINAL = 80
_MARKS = {"ok": "\u2714 ", "failed": "\u2718 ", "undetermined": "? "}


class Line(NamedTuple):
    text: str = ""
    indent: int = 0
    lead: str = ""  # printed in bold before the text
    style: str = ""
    verbatim: bool = False  # a command or a table's row, which wrapping would break
    is_command: bool = False

    @property
    def safe_text(self) -> str:
        return safe_command(self.text).replace("\n", " ") if self.is_command else safe_line(self.text)


def height(content: Iterable[Line]) -> int:
    """The rows that the lines take on a narrow terminal."""
    rows = 0
    for line in content:
        text = line.lead + line.text
        if line.verbatim:
            rows += -(-(line.indent + len(text)) // _NARROW_TERMINAL)
        else:
            rows += len(textwrap.wrap(text, _NARROW_TERMINAL - line.indent - 2, break_on_hyphens=False)) or 1
    return rows


def table(rows: list[list[str]], indent: int) -> Iterator[Line]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        text = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()
        style = "red" if set(ALARMING.values()) & set(row) else ""
        yield Line(text, indent, style="dim" if number == 0 else style, verbatim=True)


def plain(content: list[Line]) -> str:
    return "".join((" " * line.indent + safe_line(line.lead) + line.safe_text).rstrip() + "\n" for line in content)


def show(content: list[Line], stream: TextIO, verdict: str | None = None) -> None:
    if not stream.isatty():
        stream.write(plain(content))
        return
    # rich takes as long to import as the rest of the program, and a pipe does not need it.
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, highlight=False, markup=False, emoji=False)
    if verdict and console.encoding.startswith("utf"):
        content[0] = content[0]._replace(lead=_MARKS[verdict] + content[0].lead)
    for line in content:
        text = Text.assemble(
            (safe_line(line.lead), f"bold {line.style}"), (line.safe_text, "" if line.lead else line.style)
        )
        room = max(20, console.width - line.indent - 2)
        for number, piece in enumerate([text] if line.verbatim else text.wrap(console, room, overflow="fold")):
            piece.rstrip()
            indent = line.indent + 2 if number else line.indent
            console.print(Text(" " * indent) + piece, soft_wrap=True)
