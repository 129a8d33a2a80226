"""Cuts a stream of text into cuDNN's own records, in the form in which cuDNN writes them, and everything else.

A clean log, which is nearly all of a large one, passes through untouched after one search. Text that is wrapped
in JSON or in prefixes loses one layer here, and each writer's share of it goes to a scanner of its own.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from itertools import count
from typing import NamedTuple

from cudnndiag.core.errors import InputError
from cudnndiag.logs.input.json_text import Entries, unescaped
from cudnndiag.logs.input.limits import LONGEST_LINE, MOST_WRITERS
from cudnndiag.logs.lines.cleanup import lines_logged_as_errors, lines_of, plain, without_powershell_records
from cudnndiag.logs.lines.prefixes import Prefixes
from cudnndiag.logs.lines.ranks import Ranks
from cudnndiag.logs.lines.signs import has_sign
from cudnndiag.logs.trace.records import HEADER, UNKNOWN_CALL

_BATCH = 1 << 18
_MOST_HELD = 1 << 19  # without a record's start in it
_MOST_LAYERS = 5
_LONGEST_HEADER = 400  # with its prefix
_EDGE = 1 << 13  # a message may reach this far into a block that has no sign of one
_UNTIDY_LINE = re.compile(r"\n(?!i! |\n|[IWE]! CuDNN |[we]! |\Z)")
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
    writer: int = 0
    logged_as_error: str = ""  # lines whose level stands in a prefix, which is stripped


class Scanner:
    def __init__(self, label: str, lose: Callable[[str], None], outer: "Scanner | None" = None) -> None:
        self._label, self._lose = label, lose
        self._depth: int = outer._depth + 1 if outer else 0
        self._numbers: Iterator[int] = outer._numbers if outer else count(1)
        self.ranks: Ranks = outer.ranks if outer else Ranks()
        self._writer = 0
        self._inner: dict[Hashable, Scanner] = {}
        self._latest: Scanner | None = None
        self._entries, self._prefixes = Entries(), Prefixes()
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
            cut = _end_of_whole_line(held)
        self._held, self._size = [held[cut:]], 0
        if cut:
            yield from self._pieces(held[:cut])

    def finish(self) -> Iterator[Piece]:
        held, self._held, self._size = "".join(self._held), [], 0
        if held:
            yield from self._pieces(held)
        for inner in self._inner.values():
            yield from inner.finish()

    def _pieces(self, text: str) -> Iterator[Piece]:
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        if not self._inner and (clean := _as_clean_log(text)):
            yield Piece(clean, "", writer=self._writer)
            return
        if pieces := self._clean_behind_prefix(text):
            yield from pieces
            return
        text = without_powershell_records(text)
        self.ranks.note(text)
        if self._depth == 0 or not self._inner:
            yield Piece("", "", writer=self._writer, logged_as_error=lines_logged_as_errors(text))
        shares = self._shares(text) if self._depth < _MOST_LAYERS else None
        if shares is None and not self._inner:
            yield self._sorted_out(lines_of(_worth_reading(plain(text))))
            return
        for key, share in (shares or {None: text}).items():
            yield from self._scanner_of(key).feed(share)

    def _clean_behind_prefix(self, text: str) -> list[Piece]:
        """Nothing unless the text is one writer's clean log, which holds no message whose rank or level matters."""
        start = text[:_LONGEST_HEADER].partition("\n")[0]
        share = self._prefixes.of_one_writer(text) if "! CuDNN (v" in start else None
        if share is None or lines_logged_as_errors(start.partition("! CuDNN (v")[0]):
            return []
        inner = self._inner.get(share[0])
        if inner is None or inner._inner or not _may_be_clean(share[1]):
            return []
        self._latest = inner
        return [*inner.finish(), Piece(share[1], "", writer=inner._writer)]

    def _shares(self, text: str) -> dict[Hashable, str] | None:
        """Each writer's text, without its outermost layer. None if there is no such layer."""
        if shares := self._entries.shares(text) or self._prefixes.shares(plain(text)):
            return shares
        bare = unescaped(text)
        return None if bare == text else {None: bare}

    def _scanner_of(self, key: Hashable) -> "Scanner":
        """Text whose writer is not known, for which the key is None, goes on where the last text went."""
        if key is None and self._latest:
            return self._latest
        if key not in self._inner and None in self._inner:
            self._inner[key] = self._inner.pop(None)
        if key not in self._inner:
            # The first writer goes on with whatever was read before a layer showed.
            number = next(self._numbers) if self._inner else self._writer
            if number >= MOST_WRITERS and self._latest:
                self._lose(f"{self._label} has over {MOST_WRITERS:,} writers, and the rest were not kept apart.")
                return self._latest
            self._inner[key] = Scanner(self._label, self._lose, self)
            self._inner[key]._writer = number
        self._latest = self._inner[key]
        return self._latest

    def _sorted_out(self, lines: list[str]) -> Piece:
        records: list[list[str]] = []
        other: list[str] = []
        spliced: set[int] = set()
        is_open = False
        # The text's last line end must not become a blank line in the middle of a message.
        for line in lines if lines[-1] else lines[:-1]:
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
        dropped = len(spliced - {-1}) or len(spliced)
        return Piece("\n\n\n".join(kept) + "\n", "\n".join(other) + "\n", dropped, self._writer)


def _as_clean_log(text: str) -> str | None:
    """None unless every line is of a record. A reason that cuDNN itself breaks before its "at:" is joined again."""
    if not _may_be_clean(text):
        return None
    parts, start = [], 0
    for untidy in _UNTIDY_LINE.finditer(text):
        end = untidy.start()
        line = text[text.rfind("\n", 0, end) + 1 : end]
        if not text.startswith("\n at: ", end) or "Reason: " not in line:
            return None
        parts.append(text[start:end])
        start = end + 1
    return "".join([*parts, text[start:]])


def _may_be_clean(text: str) -> bool:
    """All but the start of each line."""
    tidy = text.isascii() and not any(character in text for character in _UNTIDY_CHARACTERS)
    is_double_spaced = "called:\n\n" in text[:_EDGE]
    tidy = tidy and not is_double_spaced
    return tidy and text.lstrip("\n").startswith(("I! ", "W! ", "E! "))


def _end_of_whole_line(text: str) -> int:
    """Where the last line ends that cannot have been wrapped, since it is shorter than the line before it."""
    end = max(text.rfind("\n"), text.rfind("\r")) + 1
    lines = text[max(end - _EDGE, 0) : end].splitlines(keepends=True)
    position = end
    while len(lines) > 2:
        line = lines.pop()
        if len(line) < len(lines[-1]) // 2:
            return position
        position -= len(line)
    return end


def _worth_reading(text: str) -> str:
    """Of a large block without a sign only the edges are kept, which may belong to a message in the next block."""
    if len(text) < _BATCH or has_sign(text) or has_sign(text.replace("\n", "")):
        return text
    return text[: text.rfind("\n", 0, _EDGE) + 1] + text[text.rfind("\n", 0, -_EDGE) + 1 :]


def _with_level(record: list[str]) -> str:
    """A callback's records have no letter, and a traceback may have been printed as debug output."""
    text = "\n".join(record)
    if text.startswith("I!") and "; Reason:" in text and "support_checks" not in record[0]:
        return ("E" if "Error: CUDNN" in text else "W") + text[1:]
    return text
