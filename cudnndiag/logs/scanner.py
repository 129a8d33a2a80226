"""Cuts a text into blocks, and gives each writer's share of a block to that writer's reader."""

from collections import defaultdict

from cudnndiag.core.errors import InputError
from cudnndiag.logs.input.json_text import JsonLines, is_entry
from cudnndiag.logs.input.limits import LONGEST_LINE, MOST_LAYERS
from cudnndiag.logs.lines.plain import without_powershell_records
from cudnndiag.logs.lines.splitter import Line, LineSplitter, Writer
from cudnndiag.logs.trace.tidying import HEADER_SIGN, as_clean_log
from cudnndiag.logs.writers import Writers

_BLOCK = 1 << 18
_MOST_HELD = 1 << 19  # without a record's start in it
_LONGEST_HEADER = 400  # with its prefix
_EDGE = 1 << 13


class Scanner:
    """The text that is kept in JSON entries goes to an inner scanner for each of their writers."""

    def __init__(self, writers: Writers, outer: Writer = (), depth: int = 0) -> None:
        self._writers, self._outer, self._depth = writers, outer, depth
        self._splitter = LineSplitter()
        self._json, self._json_behind_prefix = JsonLines(), JsonLines()
        self._inner: dict[Writer, Scanner] = {}
        self._held: list[str] = []
        self._size = 0  # of what was fed since the last block
        self._open_line = 0  # its length so far

    def feed(self, text: str) -> None:
        end_of_line = text.rfind("\n")
        end_of_line = max(end_of_line, text.rfind("\r", end_of_line + 1))
        self._open_line = self._open_line + len(text) if end_of_line < 0 else len(text) - end_of_line
        if self._open_line > LONGEST_LINE:
            label = self._writers.label
            raise InputError(f"{label} has a line of over {LONGEST_LINE:,} characters, which is the limit.")
        self._held.append(text)
        self._size += len(text)
        if self._size >= _BLOCK and end_of_line >= 0 and (block := self._take_block()):
            self._scan(block)

    def finish(self) -> None:
        held, self._held, self._size = "".join(self._held), [], 0
        if held:
            self._scan(held)
        for inner in self._inner.values():
            inner.finish()

    def _take_block(self) -> str:
        """What is held, up to the start of its last record."""
        held, self._held, self._size = "".join(self._held), [], 0
        cut = held.rfind("\n", 0, max(held.rfind(HEADER_SIGN), 0)) + 1
        if len(held) - cut > _MOST_HELD:
            cut = _end_of_whole_line(held)
        self._held.append(held[cut:])
        return held[:cut]

    def _scan(self, block: str) -> None:
        if "\r" in block:
            block = block.replace("\r\n", "\n")
        if records := self._clean_log_in(block):
            self._writers.reader_of(self._outer + self._splitter.writer).read_records(records)
            return
        block = without_powershell_records(block)
        may_nest = self._depth < MOST_LAYERS
        if may_nest and (texts := self._json.by_writer(block)):
            self._pass_on(texts, self._outer)
            return
        lines: dict[Writer, list[Line]] = defaultdict(list)
        entries: dict[Writer, list[str]] = defaultdict(list)
        all_lines = self._splitter.split(block)
        may_hold_entries = may_nest and self._splitter.prefixes and "{" in block
        for line in all_lines:
            if may_hold_entries and is_entry(line.text):
                entries[line.writer].append(line.text)
                if line.error_level:
                    lines[line.writer].append(line._replace(text=""))
            else:
                lines[line.writer].append(line)
        for writer, own in entries.items():
            self._pass_on(self._json_behind_prefix.by_writer("\n".join(own)), self._outer + writer)
        for writer, own_lines in lines.items():
            self._writers.reader_of(self._outer + writer).read_lines(own_lines)

    def _clean_log_in(self, block: str) -> str | None:
        """Nearly all of a large log is one writer's records and nothing else, which need no look at each line."""
        first_line = block[:_LONGEST_HEADER].lstrip("\n").partition("\n")[0]
        if self._inner or HEADER_SIGN not in first_line:
            return None
        return as_clean_log(block, self._splitter.follow(first_line))

    def _pass_on(self, texts: dict[Writer, str], outer: Writer) -> None:
        for names, text in texts.items():
            writer = self._writers.admitted(outer + names)
            if writer not in self._inner:
                self._inner[writer] = Scanner(self._writers, writer, self._depth + 1)
            self._inner[writer].feed(text)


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
