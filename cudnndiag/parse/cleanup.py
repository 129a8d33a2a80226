"""Undoes what terminals, CI systems, editors and bug trackers do to text."""

import re
from itertools import takewhile

_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|\u241b)\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
)
_CHARACTERS = str.maketrans(
    dict.fromkeys("\0\ufeff\u200b\x1a\x08")
    | dict.fromkeys("\xa0\u2007\u202f\u2003\t", " ")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2013\u2212", "-")
)
_ENTITIES = {"&gt;": ">", "&lt;": "<", "&quot;": '"', "&nbsp;": " ", "&amp;": "&"}
# Who wrote the line, where several write to one stream.
_WRITER = (
    r"\[(?:rank ?|default)\d+\]:?|\[\d+,\d+\]<std\w+>:"
    r"|\([\w.]+ pid=\d+[^)]{0,40}\)|[\w.-]{1,60} +\|(?= |$)|\d{1,4}:(?= |$)"
)
_LEVEL = r"(?:[ -]{1,3}\[?(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\]?:?(?: -)?(?: [\w.]{1,60}:\d+\])?)?"
_PREFIX = re.compile(
    rf" {{0,8}}(?:({_WRITER})|[>#\u2502\u250c\u2514]|//|E(?=   )"
    rf"|\[?(?:\d{{4}}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d[.,\d]{{0,12}}Z?\]?:?{_LEVEL}"
    r"|[IWEF]\d{4} [\d:.]{8,20} +\d+ [\w./]{1,100}:\d+\]) ?"
)
_MOST_PREFIXES = 12
_DIGITS = str.maketrans("123456789", "0" * 9)
_USUAL_WIDTHS = (72, 76, 78, 79, 80, 100, 120, 132)
_STARTS_AFRESH = re.compile(r" *(?:[iweIWE]!|\w+: (?:type|location)=|Time: |Process=|$)")


def lines_of(text: str) -> list[str]:
    text = _ESCAPES.sub("", text).translate(_CHARACTERS).replace("\r\n", "\n").replace("\r", "\n")
    if "&" in text:
        for entity, character in _ENTITIES.items():
            text = text.replace(entity, character)
    lines = text.split("\n")
    if all(line.endswith(" ") for line in lines if line):
        lines = [line[:-1] for line in lines]
    if _without_common_prefix(lines) is lines:
        lines = _unwrapped(lines)
    by_writer: dict[str | None, list[str]] = {}
    for line in lines:
        writer, rest = _without_prefixes(line)
        by_writer.setdefault(writer, []).append(rest)
    bare = _without_common_prefix([line for own in by_writer.values() for line in own])
    # Text can be wrapped before it is quoted, or after.
    return [line.rstrip() for line in (bare if bare == lines else _unwrapped(bare))]


def _without_prefixes(line: str) -> tuple[str | None, str]:
    writer, position = None, 0
    for _ in range(_MOST_PREFIXES):
        prefix = _PREFIX.match(line, position)
        if prefix is None:
            break
        writer, position = prefix[1] or writer, prefix.end()
    return writer, line[position:]


def _without_common_prefix(lines: list[str]) -> list[str]:
    """For a logger whose format we do not know: what every line starts with, its digits aside."""
    starts = [line[:200].translate(_DIGITS) for line in lines if line]
    first, last = min(starts, default=""), max(starts, default="")
    shared = "".join(ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False)))
    common = re.match(r".*[\]|:>)-](?= |$)", shared) if len(set(starts)) > 1 else None
    return [line[common.end() + 1 :] for line in lines] if common and "cudnn" not in common[0].lower() else lines


def _unwrapped(lines: list[str]) -> list[str]:
    """A hard wrap leaves no mark, except that the longest lines are all equally long."""
    width = max(map(len, lines), default=0)
    if not 40 <= width <= 250:
        return lines
    full = {line for line in lines if len(line) == width}
    if len(full) < 2 and width not in _USUAL_WIDTHS:
        return lines
    joined: list[str] = []
    last = 0
    for line in lines:
        # One short of the width: the wrap fell on a space, which was then stripped.
        if last in (width, width - 1) and not _STARTS_AFRESH.match(line) and not _PREFIX.match(line):
            joined[-1] += " " * (width - last) + line
        else:
            joined.append(line)
        last = len(line)
    return joined
