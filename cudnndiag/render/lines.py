"""Lines for a terminal, or plain for a pipe. The lines are the same; a terminal wraps and colours them."""

from typing import NamedTuple, TextIO

from cudnndiag.render.safe import safe_line

_MARKS = {"ok": "\u2714 ", "failed": "\u2718 ", "undetermined": "? "}


class Line(NamedTuple):
    text: str = ""
    indent: int = 0
    lead: str = ""  # printed in bold before the text
    style: str = ""
    verbatim: bool = False  # a command or a table's row, which wrapping would break


def plain(content: list[Line]) -> str:
    return "".join((" " * line.indent + safe_line(line.lead + line.text)).rstrip() + "\n" for line in content)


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
            (safe_line(line.lead), f"bold {line.style}"), (safe_line(line.text), "" if line.lead else line.style)
        )
        room = max(20, console.width - line.indent - 2)
        for number, piece in enumerate([text] if line.verbatim else text.wrap(console, room, overflow="fold")):
            piece.rstrip()
            console.print(Text(" " * (line.indent + 2 * bool(number))) + piece, soft_wrap=True)
