"""Infers the prefix that a launcher or a logger put before each line.

A prefix is a row of columns. Punctuation is the same on every line; times, levels and counters change and mean
nothing; the other words name the writer.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

# Whatever stands before one of these is a prefix: cuDNN's mark on its own lines, and the rows of PyTorch's dump.
_LINE_START = re.compile(
    r"\b[iwe]! (?= {0,80}\w)|\b(?:(?:in|out)put: Tensor|weight: Filter)Descriptor |\bConvolutionParams\b"
    r"|\bPointer addresses:|\bimport torch$"
)
# Where a line's own text has certainly begun, however many lines start alike.
_MESSAGE = re.compile(
    r"\b[iweIWE]!|\bCuDNN \(|\bCUDNN_|\b[\w.]{0,100}(?:Error|Exception|Warning)\b|\bInfo: |\bcudnn_frontend\b"
    r"|\b[\w./-]{1,200}\.(?:cc|cpp|cu|h|so)\b|\b\w{1,80}: (?:type|location)=|\b(?:Time: |Process=)"
    r"|\b(?:Killed|Aborted|Traceback|error:|[Ff]ailed|(?:cuDNN|CUDA|CUDNN) )|\b\w{1,80} = |[\"'{]"
)
_KINDS = {
    "time": r"(?:\d{4}[-/]\d\d[-/]\d\d[T_-]|)\d\d?:\d\d:\d\d(?:[.,:]\d{1,9}|)(?:Z|[+-]\d\d:?\d\d|)",
    "stream": r"std(?:out|err) F\b",  # of a Kubernetes node's logs
    "word": r"\w[\w./@+-]{0,200}",
    "space": r" {1,80}",
}
_TOKEN = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()) + "|.")
_CHARACTERS_OF_A_TIME = r"[+-:TZ_]{7,40}"  # are matched twice as fast as a time
_CHANGING = re.compile(
    r"\d{1,4}[-/]\w{2,3}[-/]\d{1,4}|\d{1,12}\.\d{1,9}[a-z]{0,2}|\d{9,20}|\d{1,9}m?s|[IWEFD]\d{0,8}|[AP]M|[\w./]{1,200}\.py"
    r"|(?i:trace|debug|info|notice|warn|warning|error|critical|fatal)"
    r"|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
)
_NUMBER = re.compile(r"0x[0-9a-f]{1,16}|\d{1,20}")
_LAST_KINDS = {"time", "stream", *"]|:>)-\u2502\u00bb"}
_SYSLOG = ("word", "space", "word", "space", "time", "space", "word", "space", "word", ":")
_FEWEST_LINES = 3
_MOST_LINES = 0.6  # the share of lines that must start alike
_NEARLY_ALL = 0.9
_LONGEST_NAME = 3  # words; a longer run of them is a sentence

Names = tuple[str, ...]


class _Start(NamedTuple):
    """The tokens that a line starts with."""

    kinds: tuple[str, ...]  # each one of _KINDS, or the punctuation itself
    tokens: tuple[str, ...]
    rest: str


class _Column(NamedTuple):
    pattern: str
    is_name: bool = False


class OwnPrefix(NamedTuple):
    """Patterns without groups for the prefix of one writer."""

    by_column: str
    by_width: str  # is quicker, since it reads only the names, and so serves only before cuDNN's mark
    as_seen: str  # has a fixed width too, and allows no change but other digits


class Prefix:
    """One form of prefix. The groups of its pattern are the writer's names."""

    def __init__(self, starts: list[_Start]) -> None:
        """The starts are in the order of their lines, and all have the same kinds of token."""
        self.kinds = starts[0].kinds
        # So little as `name:` also starts many a message, so there only the names that were seen count.
        any_name = "time" in self.kinds or sum(kind not in _KINDS for kind in self.kinds) > 1
        by_column = zip(*(start.tokens for start in starts), strict=True)
        self._columns = [_column(kind, tokens, any_name) for kind, tokens in zip(self.kinds, by_column, strict=True)]
        self._padding = " {0,8}" if starts[0].tokens[0].isdecimal() else ""
        spaced = sum(start.rest[:1] in (" ", "") for start in starts)
        self._gap = "(?: |$)" if spaced >= _NEARLY_ALL * len(starts) else ""
        patterns = (f"({column.pattern})" if column.is_name else column.pattern for column in self._columns)
        self.pattern = re.compile(self._padding + "".join(patterns) + self._gap)

    def count_in(self, lines: list[str]) -> int:
        return sum(1 for line in lines if self.pattern.match(line))

    def of_writer(self, found: re.Match[str]) -> OwnPrefix:
        """For the writer of the line in which it was found."""
        names = iter(found.groups())
        columns = (re.escape(next(names)) if column.is_name else column.pattern for column in self._columns)
        by_column = "".join(columns).replace(_KINDS["time"], _CHARACTERS_OF_A_TIME)
        by_width, position = "", 0
        for group, name in enumerate(found.groups(), 1):
            by_width += f".{{{found.start(group) - position}}}{re.escape(name)}"
            position = found.end(group)
        gap = " ?" if self._gap else ""
        as_seen = re.sub(r"\d+", lambda digits: f"[0-9]{{{len(digits[0])}}}", re.escape(found[0]))
        return OwnPrefix(self._padding + by_column + gap, by_width + f".{{{found.end() - position}}}", as_seen)


def prefixes_in(lines: list[str]) -> Iterator[Prefix]:
    """There are several where some lines have a further prefix behind the one that all have."""
    yield from _before_known_starts(lines)
    yield from _shared_by_most(lines)


def _before_known_starts(lines: list[str]) -> Iterator[Prefix]:
    by_kinds = defaultdict(list)
    for line in lines:
        known = _LINE_START.search(line)
        before = line[: known.start()].rstrip() if known else ""
        if before and not _MESSAGE.search(before):
            *_, start = _starts(line, len(before))
            by_kinds[start.kinds].append(start)
    commonest = max(by_kinds.values(), key=len, default=[])
    if len(commonest) >= _FEWEST_LINES:
        yield Prefix(commonest)


def _shared_by_most(lines: list[str]) -> Iterator[Prefix]:
    # A message that is repeated with other numbers counts once, or it would be its own prefix.
    distinct = list({_without_numbers(line): line for line in lines}.values())
    needed = 2 if len(distinct) == 2 else max(_FEWEST_LINES, _MOST_LINES * len(distinct))
    candidates = _possible_prefixes(distinct)
    for kinds in sorted(candidates, key=len, reverse=True):
        starts = candidates[kinds]
        if len(starts) >= needed and _is_a_prefix(starts):
            yield Prefix(_possible_prefixes(lines)[kinds])
            needed = len(starts) + 1  # a shorter one is of use only for further lines


def _possible_prefixes(lines: list[str]) -> dict[tuple[str, ...], list[_Start]]:
    by_kinds = defaultdict(list)
    for line in lines:
        message = _MESSAGE.search(line)
        for start in _starts(line, message.start() if message else len(line)):
            if start.kinds[-1] in _LAST_KINDS:
                by_kinds[start.kinds].append(start)
    return by_kinds


def _starts(line: str, end: int) -> Iterator[_Start]:
    """Ever longer ones, up to that position."""
    kinds: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    unpadded = line.lstrip(" ")
    padding = len(line) - len(unpadded) if unpadded[:1].isdecimal() else 0
    for token in _TOKEN.finditer(line, padding, end):
        kinds += (token.lastgroup or token[0],)
        tokens += (token[0],)
        yield _Start(kinds, tokens, line[token.end() :])


def _is_a_prefix(starts: list[_Start]) -> bool:
    """Whether lines that start alike have few names there, and different messages behind them."""
    if _is_prose(starts[0]):
        return False
    for position, kind in enumerate(starts[0].kinds):
        names = {_without_numbers(start.tokens[position]) for start in starts}
        if kind == "word" and len(names) > max(1, len(starts) // 3):
            return False
    return len({_without_numbers(start.rest) for start in starts}) > 1


def _is_prose(start: _Start) -> bool:
    kinds, tokens, _ = start
    ends_in_two_words = kinds[-4:] == ("word", "space", "word", ":") and tokens[-4].isalpha() and tokens[-2].isalpha()
    if ends_in_two_words and kinds != _SYSLOG:
        return True  # such as the loader's `calling init:`
    words = 0
    for before, kind, token in zip(("space", *kinds), kinds, tokens, strict=False):
        if kind in ("time", "stream"):
            words = 0
        elif before == "space" and token.isalpha():
            words += 1
    return words > _LONGEST_NAME


def _column(kind: str, tokens: tuple[str, ...], any_name: bool) -> _Column:
    if kind != "word":
        return _Column(_KINDS.get(kind) or re.escape(kind), is_name=kind == "stream")
    pattern = _KINDS["word"]
    if not any_name:
        shapes = Counter(re.sub(r"\d+", r"\\d{1,20}", re.escape(token)) for token in tokens)
        pattern = "(?:" + "|".join(shape for shape, lines in shapes.items() if lines > 1 or len(shapes) == 1) + ")"
    distinct = set(tokens)
    never_returns = len(list(groupby(tokens))) == len(distinct)
    is_counter = all(map(str.isdecimal, distinct)) and never_returns and len(distinct) > max(2, len(tokens) // 50)
    is_unique = len(distinct) > _NEARLY_ALL * len(tokens)
    return _Column(pattern, is_name=not (is_counter or is_unique or all(map(_CHANGING.fullmatch, distinct))))


def _without_numbers(text: str) -> str:
    return _NUMBER.sub("0", text)
