"""Suites: TOML files of `[[conv]]` tables whose keys are the flags of `conv`, with `name` and `expect`."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cudnndiag.model.command import layers_of, options_of
from cudnndiag.model.conv import Conv
from cudnndiag.model.describe import describe
from cudnndiag.model.errors import InputError, did_you_mean
from cudnndiag.model.options import OPTIONS
from cudnndiag.model.resources import parse_toml, table
from cudnndiag.model.words import shorten

_OWN_KEYS = ("name", "expect")


class Layer(NamedTuple):
    name: str | None
    convs: Sequence[Conv]
    expect: str = "ok"


def load_suite(path: str | Path) -> list[Layer]:
    try:
        raw = Path(path).read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}); save it as UTF-8.") from None
    return parse_suite(text, str(path))


def parse_suite(text: str, label: str) -> list[Layer]:
    try:
        document = parse_toml(re.sub(r"\r\n?", "\n", text))
    except (ValueError, RecursionError) as error:
        odd = (
            " It holds no-break spaces or curly quotes, as from a web page."
            if re.search("[\xa0\u201c\u201d]", text)
            else ""
        )
        raise InputError(f"{label} is not valid TOML: {error}.{odd}") from None
    for key in document.keys() - {"conv"}:
        raise InputError(f"{label} has {shorten(key, 60)!r} outside any [[conv]] table.{did_you_mean(key, ['conv'])}")
    tables = document.get("conv")
    if not isinstance(tables, list) or not tables or not all(isinstance(each, dict) for each in tables):
        raise InputError(f"{label} has no [[conv]] table (two brackets), so it would pass by running nothing.")
    return [_layer(each, position, label) for position, each in enumerate(tables, start=1)]


def _layer(entry: dict[str, Any], position: int, label: str) -> Layer:
    name, expect = entry.get("name"), entry.get("expect", "ok")
    where = f"{label}, case {position}" + (f" ({shorten(str(name), 60)!r})" if name is not None else "")
    for key in entry:
        if key not in _OWN_KEYS and key.replace("_", "-") not in OPTIONS:
            hint = did_you_mean(key, [*OPTIONS, *_OWN_KEYS])
            raise InputError(f"{where}: there is no key {shorten(key, 60)!r}.{hint}")
    if not isinstance(name, str | None):
        raise InputError(f'{where}: name takes a text in quotes (example: name = "stem").')
    if expect not in ("ok", "failed") and (not isinstance(expect, str) or expect not in table("findings")):
        hint = did_you_mean(str(expect), ["ok", "failed", *table("findings")])
        raise InputError(
            f'{where}: expect takes "ok", "failed" or a finding\'s code, not {shorten(repr(expect), 60)}.{hint}'
        )
    try:
        return Layer(name, describe({key: value for key, value in entry.items() if key not in _OWN_KEYS}), expect)
    except InputError as error:
        raise InputError(f"{where}: {_in_suite_terms(str(error))}") from None


def _in_suite_terms(message: str) -> str:
    def as_key(match: re.Match[str]) -> str:
        value = match[2]
        numbers = re.fullmatch(r"[\d.]+(,\d+)*", value or "")
        shown = (
            "true" if not value else f"[{value}]" if numbers and "," in value else value if numbers else f'"{value}"'
        )
        return f"{match[1]} = {shown}"

    message, marker, example = message.partition("(example: ")
    return re.sub(r"--(?=[a-z])", "", message) + marker + re.sub(r"--([a-z-]+)(?: ([^-\s)][^\s)]*))?", as_key, example)


def suite_text(layers: Iterable[Layer]) -> str:
    tables = []
    for layer in layers:
        for convs in layers_of(layer.convs):
            keys = {"name": layer.name} | options_of(convs) | {"expect": layer.expect if layer.expect != "ok" else None}
            # JSON's texts, numbers and lists are valid TOML.
            lines = [
                f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items() if value is not None
            ]
            tables.append("\n".join(["[[conv]]", *lines]) + "\n")
    return "\n".join(tables)
