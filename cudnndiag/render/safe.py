"""Makes any text fit to show and to share: no terminal escapes, secret, home folder, user, host or GPU serial."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from cudnndiag.core.words import shorten
from cudnndiag.render.personal_names import command_without_names, without_names
from cudnndiag.render.secrets import without_secrets

if TYPE_CHECKING:
    from cudnndiag.core.results.diagnosis import Conclusion

_case_names: ContextVar[re.Pattern[str] | None] = ContextVar("case_names", default=None)
# Control characters, the bidirectional overrides, and what XML and UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@contextmanager
def keeping_case_names(report: "Conclusion") -> Iterator[None]:
    """The user chose them, and a CI system knows its tests by them, however much one looks like an address."""
    names = {form for case in report.cases if case.name for form in (case.name, shorten(case.name, 100))}
    at_risk = sorted((name for name in names if _anonymous(name) != name), key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, at_risk))})(?![\w/])") if at_risk else None
    before = _case_names.set(pattern)
    try:
        yield
    finally:
        _case_names.reset(before)


def safe(text: str) -> str:
    names = _case_names.get()
    pieces = names.split(text) if names else [text]
    pieces[::2] = map(_anonymous, pieces[::2])
    return printable("".join(pieces))


def _anonymous(text: str) -> str:
    return without_names(without_secrets(text))


def safe_command(command: str) -> str:
    return printable(command_without_names(without_secrets(command)))


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def safe_line(text: str) -> str:
    """Also keeps a text from starting lines of its own."""
    return safe(text).replace("\n", " ")
