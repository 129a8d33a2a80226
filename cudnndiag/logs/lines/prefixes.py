"""Infers the prefix that a launcher or a logger put before each line, strips it, and tells its writers apart.

A prefix is a row of columns. Marks are the same on every line; times, levels and counters change and mean nothing;
the other words name the writer. It is inferred from a sample once, and then applied to a block as one pattern.
"""

import re
from collections import Counter
from collections.abc import Hashable
from itertools import groupby
from typing import NamedTuple

from cudnndiag.logs.lines.cleanup import whole_lines
from cudnndiag.logs.lines.stamps import Cell, without_prefix

_KINDS = {
    "time": r"(?:\d{4}[-/]\d\d[-/]\d\d[T_-]|)\d\d?:\d\d:\d\d(?:[.,:]\d{1,9}|)(?:Z|[+-]\d\d:?\d\d|)",
    "stream": r"std(?:out|err) [FP]\b",  # of a Kubernetes node's logs, where P marks part of a line
    "word": r"\w[\w./@+-]{0,200}",
    "space": r" {1,80}",
}
_TOKEN = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()) + "|(?P<mark>.)")
_CHANGING = re.compile(
    r"\d{1,4}[-/]\w{2,3}[-/]\d{1,4}|\d{1,12}\.\d{1,9}[a-z]{0,2}|\d{9,20}|\d{1,9}m?s|[IWEFD]\d{0,8}|[AP]M|[\w./]{1,200}\.py"
    r"|(?i:trace|debug|info|notice|warn|warning|error|critical|fatal)"
    r"|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
)
# Where a line's own text has certainly begun, however many lines start alike.
_MESSAGE = re.compile(
    r"\b[iweIWE]!|\bCuDNN \(|\bCUDNN_|\b[\w.]{0,100}(?:Error|Exception|Warning)\b|\bInfo: |\bcudnn_frontend\b"
    r"|\b[\w./-]{1,200}\.(?:cc|cpp|cu|h|so)\b|\b\w{1,80}: (?:type|location)=|\b(?:Time: |Process=)"
    r"|\b(?:Killed|Aborted|Traceback|error:|[Ff]ailed|(?:cuDNN|CUDA|CUDNN) )|\b\w{1,80} = |[\"'{]"
)
# Text that starts its line, so that what stands before it is a prefix even if most lines have none.
_LINE_START = re.compile(
    r"\b[iwe]! (?= {0,80}\w)|\b(?:(?:in|out)put: Tensor|weight: Filter)Descriptor |\bConvolutionParams\b"
    r"|\bPointer addresses:|\bimport torch$"
)
_NUMBER = re.compile(r"0x[0-9a-f]{1,16}|\d{1,20}")
_CLOSING_MARKS = "]|:>)-\u2502\u00bb"
_LONGEST = 300
_LONGEST_PASTE = 1 << 16
_SAMPLE = 300  # lines
_FEWEST_LINES = 3
_MOST_LINES = 0.6  # the share of lines that must have a prefix
_NEARLY_ALL = 0.9
_LONGEST_NAME = 3  # words; a longer run of them is a sentence


class _Token(NamedTuple):
    kind: str  # one of _KINDS, or the mark itself
    text: str


_Row = list[_Token]


class _Column(NamedTuple):
    pattern: str
    is_name: bool = False


class Prefixes:
    """The prefix of one stream, which is kept from block to block for as long as it fits."""

    def __init__(self) -> None:
        self._prefix: _Prefix | None = None
        self._writer: tuple[str, ...] | None = None  # of the latest line

    def shares(self, text: str) -> dict[Hashable, str] | None:
        """Each writer's lines without the prefix. A line that lacks it goes with the line before it."""
        if self._prefix and self._writer is not None and (bare := self._prefix.stripped(text, self._writer)):
            return {self._writer: bare}
        fit = self._adopt(_sample(text))
        if fit < 1 and (self._prefix or len(text) < _LONGEST_PASTE):
            # Lines that were wrapped after they got their prefix must be joined while they still have their length.
            text = "\n".join(whole_lines(text, self._prefix.starts) if self._prefix else whole_lines(text))
            self._adopt(_sample(text))
        return self._split(self._prefix, text) if self._prefix else None

    def of_one_writer(self, text: str) -> tuple[Hashable, str] | None:
        """The latest writer and its lines, if all are of records, with the first one's prefix but for its numbers."""
        if self._prefix is None or self._writer is None:
            return None
        bare = self._prefix.records_behind(text, self._writer)
        return (self._writer, bare) if bare else None

    def _adopt(self, lines: list[str]) -> float:
        """Infers the prefix anew if the present one misses some lines. Returns the share of lines that have it."""
        fit = self._prefix.fit(lines) if self._prefix else 0.0
        inferred = _inferred(lines) if fit < 1 else None
        if inferred is None or inferred.fit(lines) <= fit:
            return fit
        if self._prefix and fit >= _MOST_LINES and inferred.kinds != self._prefix.kinds:
            return fit  # another prefix would give the same writers other names
        self._prefix = inferred
        return inferred.fit(lines)

    def _split(self, prefix: "_Prefix", text: str) -> dict[Hashable, str]:
        before, *parts = prefix.pattern.split("\n" + text.removesuffix("\n"))
        shares: dict[Hashable, list[str]] = {self._writer: [before[1:], "\n"]} if before else {}
        step = prefix.pattern.groups + 1
        for *names, lines in zip(*(parts[column::step] for column in range(step)), strict=True):
            end = "\n"
            if prefix.has_parts and names[-1].endswith(" P"):
                names[-1], end = names[-1][:-1] + "F", ""
            self._writer = tuple(names)
            shares.setdefault(self._writer, []).extend((lines, end))
        return {writer: "".join(lines) for writer, lines in shares.items()}


class _Prefix:
    def __init__(self, rows: list[_Row], lines: list[str]) -> None:
        """The rows are prefixes of some of the lines, in their order, all with the same kinds of token."""
        self.kinds = [token.kind for token in rows[0]]
        self.has_parts = self.kinds[-1] == "stream"
        # So little as `name:` also starts many a message, so there only the names that were seen count.
        is_distinct = "time" in self.kinds or sum(kind not in _KINDS for kind in self.kinds) > 1
        self._columns = [_column(list(tokens), is_distinct) for tokens in zip(*rows, strict=True)]
        self._start = r"\n {0,8}" if rows[0][0].text.isdecimal() else r"\n"  # line numbers are padded
        patterns = (f"({column.pattern})" if column.is_name else column.pattern for column in self._columns)
        proper = re.compile(self._start + "".join(patterns))
        following = [line[found.end() - 1 :][:1] for line in lines if (found := proper.match("\n" + line))]
        is_spaced = following.count(" ") + following.count("") >= _NEARLY_ALL * len(following)
        self._end = r"(?: |(?=\n)|\Z)" if is_spaced else ""
        self.pattern = re.compile(proper.pattern + self._end)
        self._by_column = re.compile("".join(f"({column.pattern})" for column in self._columns) + self._end)

    def records_behind(self, text: str, writer: tuple[str, ...]) -> str | None:
        match = self._by_column.match(text, 0, _LONGEST)
        tokens = zip(match.groups(), self._columns, strict=True) if match else ()
        cells = [Cell(token, column.is_name) for token, column in tokens]
        if not cells or writer != tuple(cell.text for cell in cells if cell.is_name):
            return None
        return without_prefix(text, cells, is_spaced=bool(self._end))

    def starts(self, line: str) -> bool:
        return bool(self.pattern.match("\n" + line))

    def fit(self, lines: list[str]) -> float:
        return sum(map(self.starts, lines)) / max(len(lines), 1)

    def stripped(self, text: str, writer: tuple[str, ...]) -> str | None:
        """The text without its prefixes if that writer wrote every line, which takes one substitution."""
        if len(writer) != self.pattern.groups:
            return None
        names = iter(writer)
        patterns = (re.escape(next(names)) if column.is_name else column.pattern for column in self._columns)
        lines = "\n" + text.removesuffix("\n")
        bare, count = re.subn(self._start + "".join(patterns) + self._end, "\n", lines)
        return bare[1:] + "\n" if count == lines.count("\n") else None


def _column(tokens: _Row, is_distinct: bool) -> _Column:
    kind, values = tokens[0].kind, [token.text for token in tokens]
    if kind != "word":
        return _Column(_KINDS.get(kind) or re.escape(kind), is_name=kind == "stream")
    pattern = _KINDS["word"]
    if not is_distinct:
        shapes = Counter(re.sub(r"\d+", r"\\d{1,20}", re.escape(value)) for value in values)
        pattern = "(?:" + "|".join(shape for shape, lines in shapes.items() if lines > 1 or len(shapes) == 1) + ")"
    distinct, runs = set(values), sum(1 for _ in groupby(values))
    is_counter = all(value.isdecimal() for value in distinct) and runs == len(distinct) > max(2, len(values) // 50)
    is_unique = len(distinct) > _NEARLY_ALL * len(values)
    return _Column(pattern, not (is_counter or is_unique or all(map(_CHANGING.fullmatch, distinct))))


def _sample(text: str) -> list[str]:
    """Runs of lines from the start and the end, and one of each length, which finds a message amid repeated output."""
    lines = [line[:_LONGEST] for line in text.split("\n") if line]
    if len(lines) <= _SAMPLE:
        return lines
    run = _SAMPLE // 3
    by_length = {len(line): line for line in lines[run:-run]}
    return lines[:run] + list(by_length.values()) + lines[-run:]


def _tokens(text: str) -> _Row:
    matches = _TOKEN.finditer(text.lstrip(" ") if text.lstrip(" ")[:1].isdecimal() else text)
    return [_Token(match[0] if match.lastgroup == "mark" else str(match.lastgroup), match[0]) for match in matches]


def _inferred(lines: list[str]) -> _Prefix | None:
    rows = _shared_by_most(lines) or _before_known_starts(lines)
    return _Prefix(rows, lines) if rows else None


def _before_known_starts(lines: list[str]) -> list[_Row]:
    starts = (line[: known.start()].rstrip() for line in lines if (known := _LINE_START.search(line)))
    by_kinds: dict[tuple[str, ...], list[_Row]] = {}
    for start in starts:
        if start and not _MESSAGE.search(start):
            row = _tokens(start)
            by_kinds.setdefault(tuple(token.kind for token in row), []).append(row)
    rows = max(by_kinds.values(), key=len, default=[])
    return rows if len(rows) >= _FEWEST_LINES else []


def _shared_by_most(lines: list[str]) -> list[_Row]:
    """Follows the columns for as long as the lines agree, and goes back to the last place where a prefix can end."""
    # A message that is repeated with other numbers counts once, or it would be its own prefix.
    shapes = [_NUMBER.sub("0", line) for line in lines]
    voters = list(dict(zip(shapes, lines, strict=True)).values())
    rows = [(line, _possible_prefix(line)) for line in voters]
    needed = max(2 if len(rows) == 2 else _FEWEST_LINES, _MOST_LINES * len(rows))
    kinds: list[str] = []
    length = words = 0
    while True:
        position = len(kinds)
        votes = Counter(row[position].kind for _, row in rows if len(row) > position)
        kind, count = votes.most_common(1)[0] if votes else ("", 0)
        # What only some lines have behind a whole prefix is another layer, and is inferred later.
        if count < needed or (length and count < len(rows)) or "stream" in kinds:
            break
        rows = [(line, row) for line, row in rows if len(row) > position and row[position].kind == kind]
        kinds.append(kind)
        values = [row[position].text for _, row in rows]
        if kind == "word" and len({_NUMBER.sub("0", value) for value in values}) > max(1, len(values) // 3):
            break
        if kind == "time":
            words = 0
        elif kind == "word" and kinds[-2:-1] in ([], ["space"]) and values[0].isalpha():
            words += 1
        if words <= _LONGEST_NAME and _can_end(kinds, rows):
            length = len(kinds)
    starts = (_possible_prefix(line)[:length] for line in lines) if length else ()
    return [row for row in starts if [token.kind for token in row] == kinds[:length]]


def _possible_prefix(line: str) -> _Row:
    message = _MESSAGE.search(line)
    return _tokens(line[: message.start()] if message else line)


def _can_end(kinds: list[str], rows: list[tuple[str, _Row]]) -> bool:
    """Whether a prefix may end after these tokens, with different messages behind it."""
    last, length = kinds[-1], len(kinds)
    if last not in ("time", "stream") and (last in _KINDS or last not in _CLOSING_MARKS):
        return False
    words = [token.text for token in rows[0][1][max(length - 4, 0) : length - 1 : 2]]
    is_phrase = kinds[-4:] == ["word", "space", "word", ":"] and all(map(str.isalpha, words))
    is_syslog = kinds[:5] == ["word", "space", "word", "space", "time"] and length == 10
    if is_phrase and not is_syslog:
        return False  # such as the loader's `calling init:`
    rests = (line.lstrip(" ")[sum(len(token.text) for token in row[:length]) :] for line, row in rows)
    return len({_NUMBER.sub("0", rest) for rest in rests}) > 1
