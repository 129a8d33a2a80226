"""The innermost frame of the user's own code, in the traceback that belongs to one error."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_EXCEPTION = re.compile(r"[\s|]{0,20}(?:[\w.]{0,200}(?:Error|Exception|Exhausted|Fail)\w{0,20}(?::|$)|Node: ')")
# Exceptions whose message goes on for some lines.
_GOES_ON = re.compile(r":$|(?:Xla|Jax)RuntimeError|tensorflow\.|onnxruntime|You can try to repro|^\s{0,20}Node: '")
_LONGEST_MESSAGE = 12  # lines
_START = re.compile(r"\(most recent call last\)")
_CHAIN = re.compile(r"was the direct cause of the following|During handling of the above")
_CAUSED = re.compile(r"was the direct cause of the following")
_FRAME = re.compile(
    r"[\s|]{0,20}(?:File \"([^\"]{1,500})\", line (\d{1,9})"
    r"|(?:Cell|Input) (In ?\[\d{1,9}\]),(?: line (\d{1,9})| in )"
    r"|File (\S[^\"]{0,500}?):(\d{1,9})(?:, in |$)"
    r"|(<ipython-input-[\w-]{1,60}>|\S{1,500}\.py) in [\w<])"
)
_ARROW = re.compile(r"\s{0,20}-{0,10}> {0,8}(\d{1,9})\b")
_SOURCE = re.compile(r"\s|$|-{0,10}> {0,8}\d|\d{1,9}(?: |$)|[~^]{1,500}$|\(\.\.\.\)|\[(?:\.\.\.|Previous)|\|")
_NOT_THE_USERS = re.compile(
    r"(?:site|dist)-packages[/\\]|[/\\]lib(?:64)?[/\\]python[\d.]{1,5}t?[/\\]|[/\\]Lib[/\\]|/bin/[^/.]{1,60}$"
    r"|^<(?!stdin>|string>|ipython-input|python-input)|torchinductor_|__autograph_generated"
    r"|(?:^|[/\\])(?:torch[/\\](?:nn|autograd|amp|cuda|utils|distributed|_\w{1,40})|jax[/\\]_src)\b"
)
_JULIA_FRAME = re.compile(
    r"(?:\) at|^\s{0,20}\[\d{1,4}\] .{1,200} at|^\s{0,20}@(?: [\w.]{1,100})?) (\S{1,500}):(\d{1,9})\b"
)
_JULIA_ROW = re.compile(r"\s{0,20}(?:\[\d{1,4}\] |@ |\.\.\.|\u22ee|---)")
_OF_JULIA = re.compile(
    r"[/\\](?:packages|stdlib|artifacts)[/\\]|[/\\]julia[/\\]base[/\\]|^\.[/\\](?!REPL\[|In\[)|^none$"
)


class StackFrame(NamedTuple):
    file: str
    line: int | None
    row: int  # of the text


def is_users(file: str) -> bool:
    return not _NOT_THE_USERS.search(file)


def users_frame(lines: Sequence[str], row: int, is_exception: bool = False) -> StackFrame | None:
    """For the error in that row. `is_exception` says that it is one, though it may not look so."""
    header = _header(lines, row)
    if header is None and not is_exception:
        return _of_julia(lines, row)
    header = row if header is None else header
    frames, top = _above(lines, header)
    # A program that raises an error anew, quoting it, has its own line in the later traceback.
    cause = _cause_above(lines, top)
    if cause is not None and (said := lines[cause].partition(": ")[2]) and said in lines[row]:
        return _innermost(_above(lines, cause)[0]) or _innermost(frames)
    return _innermost(frames) or (_of_consequence(lines, row) if frames else _of_julia(lines, row))


def _header(lines: Sequence[str], row: int) -> int | None:
    for above in range(row, max(row - _LONGEST_MESSAGE, -1), -1):
        if _EXCEPTION.match(lines[above]):
            return above if above == row or _GOES_ON.search(lines[above]) else None
        if _FRAME.match(lines[above]):
            break
    return None


def _above(lines: Sequence[str], header: int) -> tuple[list[StackFrame], int]:
    """The frames above an exception, innermost first, and the row in which their traceback starts."""
    frames: list[StackFrame] = []
    arrow, row = None, header
    for row in range(header - 1, -1, -1):
        line = lines[row]
        if _START.search(line) or _EXCEPTION.match(line):
            break
        if frame := _FRAME.match(line):
            file, number = frame[1] or frame[3] or frame[5] or frame[7], frame[2] or frame[4] or frame[6] or arrow
            frames.append(StackFrame(file, int(number) if number else None, row))
            arrow = None
        elif pointed := _ARROW.match(line):
            arrow = pointed[1]
        elif not _SOURCE.match(line) and not (row and _FRAME.match(lines[row - 1])):  # indentation may be lost
            break
    return frames, row


def _innermost(frames: Sequence[StackFrame]) -> StackFrame | None:
    # <string> is the program of `python -c`, but further in it is code that a library made.
    own = (
        frame
        for depth, frame in enumerate(frames)
        if is_users(frame.file) and (frame.file != "<string>" or _is_the_program(frames, depth))
    )
    return next(own, None)


def _is_the_program(frames: Sequence[StackFrame], depth: int) -> bool:
    """Whether no file of the user's lies further out, and the frame is not multiprocessing's own start."""
    outer = [frame.file for frame in frames[depth:]]
    is_spawned = any("multiprocessing" in frame.file for frame in frames[-2:])
    return (
        outer[-1] == "<string>" and not is_spawned and all(file == "<string>" or not is_users(file) for file in outer)
    )


def _cause_above(lines: Sequence[str], top: int) -> int | None:
    rows = range(top - 1, max(top - _LONGEST_MESSAGE, -1), -1)
    if not any(_CHAIN.search(lines[row]) for row in rows[:2]):
        return None
    return next((row for row in rows if _EXCEPTION.match(lines[row])), None)


def _of_consequence(lines: Sequence[str], row: int) -> StackFrame | None:
    """A library caught the error and raised another from it, so only the later traceback reaches the user's code."""
    following = next((later for later in range(row + 1, len(lines)) if _EXCEPTION.match(lines[later])), None)
    if following is None:
        return None
    frames, top = _above(lines, following)
    return _innermost(frames) if any(map(_CAUSED.search, lines[max(top - 2, row) : top])) else None


def _of_julia(lines: Sequence[str], row: int) -> StackFrame | None:
    """Its frames follow the error, innermost first."""
    rows = range(row + 1, len(lines))
    start = next((each for each in rows[:3] if lines[each].strip() == "Stacktrace:"), None)
    if start is None or any(line.startswith("ERROR") for line in lines[row + 1 : start]):
        return None
    for below in range(start + 1, len(lines)):
        if not _JULIA_ROW.match(lines[below]):
            break
        if (frame := _JULIA_FRAME.search(lines[below][-700:])) and not _OF_JULIA.search(frame[1]):
            return StackFrame(frame[1], int(frame[2]), below)
    return None
