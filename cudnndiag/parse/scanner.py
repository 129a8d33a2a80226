"""Cuts a stream of text into cuDNN's own records, in the form in which cuDNN writes them, and everything else.

A clean log, which is nearly all of a large one, passes through untouched after one search.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from cudnndiag.model.errors import InputError
from cudnndiag.parse.cleanup import lines_of
from cudnndiag.parse.limits import LONGEST_LINE
from cudnndiag.parse.records import HEADER, UNKNOWN_CALL
from cudnndiag.parse.signs import has_sign

_BATCH = 1 << 18
_MOST_HELD = 1 << 22  # without a record's start in it
_UNTIDY_LINE = re.compile(r"\n(?![iwe]! |[IWE]! CuDNN |\n|\Z)")
_UNTIDY_CHARACTERS = "\r\x1b\0\t"
_BODY = re.compile(
    r"(?:^|[ :|\]])(?:[iwe]!(?: |$)(.*)|((?:[\w=\[\]]{1,80}: (?:type|location)=|Time: \d{4}-|Process=\d+; Thread="
    r"|(?:Error|Warning|Info): (?:CUDNN_STATUS_\w+; Reason|Traceback contains|No viable engine)).*))"
)
_SPLICE = re.compile(r"(?:[;:.][iweIWE]!|^[IWE]!) ?$")
_LEVEL_WORD = re.compile(r"(Error|Warning|Debug|Info): $")
_LEVELS = {"Error": "E", "Warning": "W"}


class Piece(NamedTuple):
    records: str
    other: str
    dropped: int = 0  # records that two writers had mixed up


class Scanner:
    def __init__(self, label: str) -> None:
        self._label = label
        self._held: list[str] = []
        self._size = self._line = 0

    def feed(self, text: str) -> Iterator[Piece]:
        end_of_line = max(text.rfind("\n"), text.rfind("\r"))
        self._line = self._line + len(text) if end_of_line < 0 else len(text) - end_of_line
        if self._line > LONGEST_LINE:
            raise InputError(f"{self._label} has a line of over {LONGEST_LINE:,} characters, which is the limit.")
        self._held.append(text)
        self._size += len(text)
        if self._size < _BATCH or end_of_line < 0:
            return
        held = "".join(self._held)
        cut = held.rfind("\n", 0, max(held.rfind("CuDNN (v"), 0)) + 1
        if len(held) - cut > _MOST_HELD:
            cut = max(held.rfind("\n"), held.rfind("\r")) + 1
        self._held, self._size = [held[cut:]], 0
        if cut:
            yield self._piece(held[:cut])

    def finish(self) -> Iterator[Piece]:
        held, self._held, self._size = "".join(self._held), [], 0
        if held:
            yield self._piece(held)

    def _piece(self, text: str) -> Piece:
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        tidy = text.isascii() and not any(character in text for character in _UNTIDY_CHARACTERS)
        if tidy and text.lstrip("\n").startswith(("I! ", "W! ", "E! ")) and not _UNTIDY_LINE.search(text):
            return Piece(text, "")
        if len(text) >= _BATCH and not has_sign(text):
            return Piece("", "")
        return self._sorted_out(lines_of(text))

    def _sorted_out(self, lines: list[str]) -> Piece:
        records: list[list[str]] = []
        other: list[str] = []
        spliced: set[int] = set()
        is_open = False
        for line in lines:
            if _SPLICE.search(line):
                spliced.add(len(records) - 1 if is_open else -1)
            elif "CuDNN (v" in line and (header := HEADER.search(line)):
                before = line[: header.start()]
                level = header[1] or _LEVELS.get(((word := _LEVEL_WORD.search(before)) and word[1]) or "", "I")
                other.append(before)
                records.append([f"{level}! CuDNN (v{header[2]}) function {header[3]}() called:"])
                is_open = True
            elif is_open and line.lstrip().startswith("at: "):
                records[-1][-1] += " " + line.strip()
            elif ("=" in line or ": " in line or "!" in line) and (body := _BODY.search(line)):
                if not is_open and not spliced:
                    # A paste that begins in the middle of a record.
                    records.append([f"I! CuDNN (v0000) function {UNKNOWN_CALL}() called:"])
                    is_open = True
                if is_open:
                    records[-1].append(f"i! {body[1] or body[2] or ''}")
                    is_open = "Process=" not in records[-1][-1]
            else:
                other.append(line)
        kept = (_with_level(record) for position, record in enumerate(records) if position not in spliced)
        return Piece("\n\n\n".join(kept) + "\n", "\n".join(other) + "\n", len(spliced - {-1}))


def _with_level(record: list[str]) -> str:
    """A callback's records have no letter, and a traceback may have been printed as debug output."""
    text = "\n".join(record)
    if text.startswith("I!") and "; Reason:" in text and "support_checks" not in record[0]:
        return ("E" if "Error: CUDNN" in text else "W") + text[1:]
    return text
