"""Text that is kept in JSON: notebooks, the entries of container and cloud logs, and strings with escapes."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from cudnndiag.logs.input.limits import LONGEST_DOCUMENT
from cudnndiag.logs.lines.signs import has_sign

_DOCUMENT = re.compile(r'\s*(?:\[\s*\{\s*"|\[\s*"|\{\s*\n\s*"|\{\s*"(?:cells|metadata|nbformat|events|entries)")')
_NOTEBOOK = re.compile(r'"cell_type": ?"')
_SOURCE = re.compile(r'^( {1,12})"source": \[\n(?:\1 [^\n]*(?:\n|\Z))*', re.MULTILINE)
_BRACED_LINE = re.compile(r"\n(\{.*)")
_SPACE = re.compile(r"\s*")
_ENOUGH_TO_TELL = 64
_SLICE = 1 << 18
_TEXT_FIELDS = ("log", "message", "textPayload", "msg", "MESSAGE", "@message", "Message", "body", "text", "line")
_WRITER_FIELD = re.compile(
    r"(?i)@?_?(?:stream|log_?stream(?:_?name)?|(?:pod|container|host|node|instance|task)_?(?:name|id)?|rank|pid)"
)
_WRITER_OF_REMARKS = ("remarks",)
_ERROR_FIELD = re.compile(r"(?i)err|exc|stack|trace")
_TIME_FIELDS = ("timestamp", "@timestamp", "time")
_MOST_NESTING = 6
_DOCKER_PART = 16_000  # Docker splits a line after 16 KiB
_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([nrt"'/\\]))""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}
_LITERAL = re.compile(r"""\s*("?[\w.]{1,40}"?\s?[=:(]\s?)?b?(["'])(.*)\2[\s,)\]]{0,20}""")
# In a Windows path, and in the frontend's graph, a backslash and an n end no line.
_NOT_A_STRING = re.compile(r'\b[A-Za-z]:\\(?![\\n])|(?<!\\)\\(?:nvidia|cudnn|bin|lib)|"context"')


class Document:
    """Holds back a stream that starts as JSON over many lines, and hands on the text in it. Others pass through."""

    def __init__(self, label: str, lose: Callable[[str], None]) -> None:
        self._label, self._lose = label, lose
        self._held: list[str] | None = []
        self._size = 0

    def feed(self, text: str) -> Iterator[str]:
        if self._held is None:
            yield text
            return
        self._held.append(text)
        earlier, self._size = self._size, self._size + len(text)
        can_tell = earlier < _ENOUGH_TO_TELL <= self._size
        if self._size > LONGEST_DOCUMENT or (can_tell and not _DOCUMENT.match("".join(self._held))):
            held, self._held = self._held, None
            yield from held

    def finish(self) -> Iterator[str]:
        text, self._held = "".join(self._held or ()), None
        for part in self._parts(text) if _DOCUMENT.match(text) else [text]:
            for start in range(0, len(part), _SLICE):
                yield part[start : start + _SLICE]

    def _parts(self, text: str) -> Iterator[str]:
        position = 0
        while (start := _after_space(text, position)) < len(text):
            try:
                value, position = json.JSONDecoder().raw_decode(text, start)
            except (ValueError, RecursionError):
                rest = text[start:]
                if _DOCUMENT.match(rest) and (_NOTEBOOK.search(rest) or any(f'"{n}":' in rest for n in _TEXT_FIELDS)):
                    self._lose(f"The JSON in {self._label} is cut short or damaged; it was read line by line.")
                yield _SOURCE.sub("", rest)
                return
            if not isinstance(value, dict | list):
                yield text[start:]
                return
            yield _encodable(_text_of_document(value) or text[start:position] + "\n")


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _text_of_document(value: dict[str, Any] | list[Any]) -> str | None:
    """A notebook's output, or one line for each entry of a log. None for other JSON, which a reader may know."""
    if isinstance(value, dict):
        if isinstance(cells := value.get("cells"), list):
            return "".join(map(_output_of, _objects(cells))) + "\n"
        if _message_of(value) is not None:
            return json.dumps(value) + "\n"
        lists = [each for each in value.values() if any(_message_of(entry) for entry in _objects(each))]
        if not lists:
            return None
        others = {name: each for name, each in value.items() if each is not lists[0]}
        return "".join(f"{each}\n" for each in _remarks(others, "")) + (_text_of_document(lists[0]) or "")
    if all(isinstance(each, str) for each in value):
        return "".join(map(_ended, value))
    entries = _objects(value)
    if len(entries) < len(value) or all(_message_of(entry) is None for entry in entries):
        return None
    times = [next((str(entry[name]) for name in _TIME_FIELDS if name in entry), "") for entry in entries]
    if times[0] != times[-1] and times == sorted(times, key=lambda time: (len(time), time), reverse=True):
        entries.reverse()  # cloud consoles export the newest first
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _ended(text: str) -> str:
    return text if text.endswith("\n") else text + "\n"


def _joined(value: Any, separator: str = "") -> str:
    return separator.join(map(str, value)) if isinstance(value, list) else str(value or "")


def _output_of(cell: dict[str, Any]) -> str:
    """The cell's source is left out: code that names an error is no failure."""
    streams: dict[str, list[str]] = {}  # a kernel flushes a stream at any point of a line
    results = []
    for output in _objects(cell.get("outputs")):
        if "text" in output:
            streams.setdefault(str(output.get("name")), []).append(_joined(output["text"]))
        elif "ename" in output:
            traceback, message = _joined(output.get("traceback"), "\n"), _joined(output.get("evalue"))
            results.append(traceback)
            if message.strip() not in traceback:
                results.append(f"{output['ename']}:\n{message}")
            # The exception may have any name, and the cell has failed all the same.
            results.insert(len(results) - 1, "Traceback (most recent call last):")
        elif isinstance(data := output.get("data"), dict):
            results.append(_joined(data.get("text/plain")))
    return "".join(map(_ended, [*map("".join, streams.values()), *results]))


def _message_of(entry: dict[str, Any], depth: int = 0) -> str | None:
    for name in _TEXT_FIELDS:
        if isinstance(message := entry.get(name), str):
            return message
    nested = (_message_of(each, depth + 1) for each in entry.values() if isinstance(each, dict) and depth < 2)
    return next((message for message in nested if message is not None), None)


def _fields(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield name, value
    elif depth >= _MOST_NESTING:
        yield name, json.dumps(value)
    else:
        for inner_name, each in value.items() if isinstance(value, dict) else ((name, each) for each in value):
            yield from _fields(each, inner_name, depth + 1)


def _remarks(entry: dict[str, Any], message: str) -> Iterator[str]:
    """What an entry says beside its message, such as the traceback that a logger keeps in a field of its own."""
    for name, value in _fields(entry):
        if not isinstance(value, str) or value == message or _WRITER_FIELD.fullmatch(name):
            continue
        if "\n" in value or _ERROR_FIELD.search(name) or has_sign(value):
            yield value


class JsonLines:
    """A log with one JSON object, an entry, on each line."""

    def __init__(self) -> None:
        self._keeps_line_ends = False  # then a message without one is the first part of a line
        self._first_names: tuple[Hashable, ...] | None = None
        self._writer: tuple[Hashable, ...] = ()  # of the latest entry; the first writer goes without its names

    def by_writer(self, text: str) -> dict[tuple[Hashable, ...], str]:
        """Nothing until an entry has come. From then on a line that is none goes with the entry before it."""
        if self._first_names is None and not any(map(is_entry, _BRACED_LINE.findall("\n" + text))):
            return {}
        lines = text.removesuffix("\n").split("\n")
        entries = [_object_in(line) for line in lines]
        self._keeps_line_ends |= any(str(entry.get("log")).endswith("\n") for entry in entries)
        parts: dict[tuple[Hashable, ...], list[str]] = defaultdict(list)
        remarks: dict[str, None] = {}
        for line, entry in zip(lines, entries, strict=True):
            message = _message_of(entry)
            if message is None:
                parts[self._writer].append(line + "\n")
                continue
            names = tuple(value for name, value in _fields(entry) if _WRITER_FIELD.fullmatch(name))
            if self._first_names is None:
                self._first_names = names
            self._writer = () if names == self._first_names else (names,)
            may_be_a_part = "log" in entry and (self._keeps_line_ends or len(message) > _DOCKER_PART)
            parts[self._writer].append(message if may_be_a_part else _ended(message))
            remarks.update(dict.fromkeys(_remarks(entry, message)))
        if remarks:
            parts[_WRITER_OF_REMARKS] = list(map(_ended, remarks))
        return {writer: _encodable("".join(own)) for writer, own in parts.items()}


def is_entry(line: str) -> bool:
    return line.startswith("{") and _message_of(_object_in(line)) is not None


def _object_in(line: str) -> dict[str, Any]:
    """Empty where the line is none, or is the frontend's graph."""
    if not line.startswith("{") or '"context"' in line[:40]:
        return {}
    try:
        entry: dict[str, Any] = json.loads(line.rstrip(", "), strict=False)
    except (ValueError, RecursionError):
        return {}
    return entry


def _encodable(text: str) -> str:
    """An escape can name half of a surrogate pair, which no report could be written with."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def unescaped(line: str) -> str:
    """A string whose line ends are written as escapes, spread over its lines again."""
    if _NOT_A_STRING.search(line):
        return line
    if literal := _LITERAL.fullmatch(line):
        line = (f"{literal[1]}\n" if literal[1] else "") + literal[3]
    return _encodable(_ESCAPE.sub(_character, line)).removesuffix("\n")


def _character(escape: re.Match[str]) -> str:
    return _ESCAPED.get(escape[3], escape[3]) if escape[3] else chr(int(escape[1] or escape[2], 16))
