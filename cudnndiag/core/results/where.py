"""Where in the user's program an operation is."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cudnndiag.core.words import listing, shorten

_MOST_NAMED = 3
_ABSOLUTE = re.compile(r"[/~]|[A-Za-z]:[/\\]|\\\\")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_BELOW_A_HOME = re.compile(
    r"(?:~|/root|/home/(?:[a-z]{1,2}/(?=[^/]+/))?[^/]+|(?:[A-Za-z]:)?[/\\]Users[/\\][^/\\]+)[/\\]"
)
# Folders of the system, of containers and of hosted notebooks, below which no user has one.
_IMPERSONAL = re.compile(r"/(?:usr|lib\w{0,2}|etc|dev|proc|sys|app|content|kaggle|pytorch|opt/(?:ml|conda|pytorch))/")
_PART = r"[\w.+@=-]{1,200}"
_PATH_IN_TEXT = re.compile(
    r"""(?<=["'])(?:/[^/"'\n]{1,200}/|[A-Za-z]:\\)[^"'\n]{1,500}(?=["'])"""
    rf"|(?<![\w.:/~>-])/(?:Users/{_PART}(?: {_PART}){{1,3}}/|{_PART}/){{1,40}}{_PART}"
    rf"(?:(?: [A-Z][a-z]{{1,30}}){{1,2}}$)?"
)
_OF_AN_INSTALLATION = re.compile(r"(?i)(?:\.so[.\d]*|\.dll|[/\\](?:lib|lib64|bin)/?)$")
_FILE = re.compile(r"\.(?:py[cxi]?|ipynb|jl|sh|rs|cu|c[cp]{0,2}|hp{0,2}|txt|log|json|ya?ml|pt|pth|onnx|png|jpe?g)\.?$")


class Where(NamedTuple):
    module: str | None = None  # its path in the model, or the name of its node
    file: str | None = None
    line: int | None = None
    rank: int | None = None

    def shown(self) -> "Where":
        return self._replace(file=self.file and short_path(self.file))


def short_path(path: str) -> str:
    """What a reader needs of it. Any folder of a path may be named after a person, and nothing tells which."""
    if not _ABSOLUTE.match(path) or _IMPERSONAL.match(path):
        return path
    if start := _INSTALLED.match(path) or _BELOW_A_HOME.match(path):
        return path[start.end() :]
    return file_name(path)


def with_short_paths(text: str) -> str:
    """For a program's own words. A library keeps its folder, which tells one installation from another."""

    def shortened(path: re.Match[str]) -> str:
        short = path[0] if _OF_AN_INSTALLATION.search(path[0]) else short_path(path[0])
        if short == path[0]:
            return short
        return f".../{short}" if _FILE.search(short) else "<path>"

    return _PATH_IN_TEXT.sub(shortened, text)


def where_text(places: Sequence[Where]) -> str:
    """As in "layer1.0.conv1, train.py:17, rank 0". Empty where nothing is known."""
    modules = _some(place.module for place in places)
    modules = f"module {modules}" if modules[:1].isdecimal() else modules  # as nn.Sequential names them
    lines = _some(place.file and short_path(place.file) + (f":{place.line}" if place.line else "") for place in places)
    ranks = sorted({place.rank for place in places if place.rank is not None})
    of_ranks = f"{'ranks' if ranks[1:] else 'rank'} {_some(map(str, ranks))}" if ranks else ""
    return ", ".join(filter(None, (modules, lines, of_ranks)))


def file_name(path: str) -> str:
    """Of a path from any system, whose folders may name people."""
    return path.replace("\\", "/").rpartition("/")[2]


def _some(names: Iterable[str | None]) -> str:
    distinct = [shorten(name, 120) for name in dict.fromkeys(names) if name]
    more = [f"{len(distinct) - _MOST_NAMED:,} more"] if len(distinct) > _MOST_NAMED else []
    return listing(distinct[:_MOST_NAMED] + more)
