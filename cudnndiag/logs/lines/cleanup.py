"""Undoes what terminals, CI systems, editors and bug trackers do to text."""

import re
from collections.abc import Callable

from cudnndiag.logs.lines.wraps import unwrapped

_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|\u241b)\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
)
_CHARACTERS = str.maketrans(
    dict.fromkeys("\0\ufeff\u200b\x1a\x08")
    # The last is a byte that was no UTF-8. Of those only a code page's no-break space matters to a reader.
    | dict.fromkeys("\xa0\u2007\u202f\u2003\t\ufffd", " ")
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
    # The source file of a failed check stays, since Caffe names its layer nowhere else.
    r"|[IWEF]\d{4,8} [\d:.]{8,24} +\d+ [\w./]{1,100}:\d+\](?! Check failed)) ?"
)
_MOST_PREFIXES = 12
_ERROR_LEVELS = ("ERROR", "CRITICAL", "FATAL", "E0", "E1", "E2", "F0", "F1", "F2")
_ERROR_LEVEL = re.compile(r"\b(?:ERROR|CRITICAL|FATAL|[EF](?:20\d\d)?[01]\d{3} [\d:.]{8})")
# Windows PowerShell puts the command's name before the first line of standard error, and this record behind it.
_POWERSHELL_RECORD = re.compile(
    r"^(?:[^\s:]{1,260} : )((?:.{0,1000}\n){1,20}?).{1,400}: ?\d{1,9} ?\n(?:\+ .{0,400}\n){1,8}"
    r" {0,8}\+ CategoryInfo .{0,400}\n(?:.{0,400}\n){0,4}?"
    r" {0,8}\+ FullyQualifiedErrorId ?: NativeCommandError\w{0,10} ?\n(?: ?\n)?",
    re.MULTILINE,
)
_OF_A_RECORD = re.compile(r"\b[iweIWE]!|CuDNN \(v|: type=")


def plain(text: str) -> str:
    """Without colour codes, entities and unusual spaces, and with one kind of line end."""
    if not text.isascii() or any(character in text for character in "\x1b^\\"):
        text = _ESCAPES.sub("", text)
    if not text.isascii() or any(character in text for character in "\0\x1a\x08\t"):
        text = text.translate(_CHARACTERS)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "&" in text:
        for entity, character in _ENTITIES.items():
            text = text.replace(entity, character)
    return text


def without_powershell_records(text: str) -> str:
    return _POWERSHELL_RECORD.sub(r"\1", text) if "NativeCommandError" in text else text


def whole_lines(text: str, has_prefix: Callable[[str], object] = _PREFIX.match) -> list[str]:
    """The lines of a plain text as they were before it was wrapped."""
    lines = text.split("\n")
    if all(line.endswith(" ") for line in lines if line):
        lines = [line[:-1] for line in lines]
    return unwrapped(lines, has_prefix)


def lines_of(text: str) -> list[str]:
    """The lines of a plain text, without the marks and prefixes that are known even where few lines have them."""
    lines = whole_lines(text)
    by_writer: dict[str | None, list[str]] = {}
    for line in lines:
        writer, rest = without_prefixes(line)
        by_writer.setdefault(writer, []).append(rest)
    bare = [line for own in by_writer.values() for line in own]
    # Text can be wrapped before it is quoted, or after.
    if bare != lines and len(lines) > text.count("\n"):
        bare = unwrapped(bare, _PREFIX.match)
    return [line.rstrip() for line in bare]


def without_prefixes(line: str) -> tuple[str | None, str]:
    writer, position = None, 0
    for _ in range(_MOST_PREFIXES):
        prefix = _PREFIX.match(line, position)
        if prefix is None:
            break
        writer, position = prefix[1] or writer, prefix.end()
    return writer, line[position:]


def lines_logged_as_errors(text: str) -> str:
    if not any(level in text for level in _ERROR_LEVELS) or not _ERROR_LEVEL.search(text):
        return ""
    lines = whole_lines(plain(text))
    return "\n".join(line for line in lines if _ERROR_LEVEL.search(line, 0, 200) and not _OF_A_RECORD.search(line))
