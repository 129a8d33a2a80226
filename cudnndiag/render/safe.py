"""Makes any text fit to show and to share: no terminal escapes, secret, home folder, user, host or GPU serial."""

import getpass
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from cudnndiag.core.words import shorten
from cudnndiag.render.secrets import without_secrets

if TYPE_CHECKING:
    from cudnndiag.core.report import Report

_case_names: ContextVar[re.Pattern[str] | None] = ContextVar("case_names", default=None)
# Control characters, the bidirectional overrides, and what XML and UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PRIVATE = (
    (re.compile(r"(?<![\w.~-])(?:/(?:home|Users)/[^/\s'\"]+|/root(?![\w.-]))"), "~"),
    (re.compile(r"/(home|Users)/[^/\s'\"]+"), r"/\1/<user>"),
    (re.compile(r"\b[a-z_][\w.-]{0,40}@[a-zA-Z][\w.-]{0,80}"), "<user>@<host>"),
    (re.compile(r"(?i)\b[a-z]:[\\/]+Users[\\/]+[^\\/\n'\"]+"), "~"),
    (re.compile(r"(?i)\b(host(?:name)?=)[^\s;,]+"), r"\1<host>"),
    (re.compile(r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*"), r"\1-<serial>"),
)


@cache
def _own_names() -> list[tuple[re.Pattern[str], str]]:
    patterns = []
    home = os.path.expanduser("~").rstrip("/\\")
    if len(home) > 1:
        patterns.append((rf"(?<![\w.~-]){re.escape(home)}(?![\w.-])", "~"))
    try:
        user = getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        user = ""
    host = socket.gethostname()
    # Names can be ordinary words, so they go only where they stand as names.
    if user:
        patterns.append((rf"(?<=[/\\-]){re.escape(user)}(?=[/\\])|\b{re.escape(user)}(?=@)", "<user>"))
    if host:
        ordinary = host.isalpha() or len(host) < 5
        patterns.append((rf"(?<=@){re.escape(host)}\b" if ordinary else rf"\b{re.escape(host)}\b", "<host>"))
    return [(re.compile(pattern), replacement) for pattern, replacement in patterns]


@contextmanager
def keeping_case_names(report: "Report") -> Iterator[None]:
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
    text = without_secrets(text)
    for pattern, replacement in (*_PRIVATE, *_own_names()):
        text = pattern.sub(replacement, text)
    return text


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def safe_line(text: str) -> str:
    """Also keeps a text from starting lines of its own."""
    return safe(text).replace("\n", " ")
