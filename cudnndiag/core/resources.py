"""The data files that ship with the package."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

from cudnndiag.core.kinds import KINDS

DATA = Path(__file__).parent.parent / "data"


def parse_toml(text: str) -> dict[str, Any]:
    # Imported late, since the worker never needs it.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    document: dict[str, Any] = tomllib.loads(text)
    return document


def data_of(operation: str) -> Path:
    return DATA.parent / "ops" / operation / "data"


@cache
def table(name: str) -> dict[str, Any]:
    """The shared file of that name, followed by those that operations keep."""
    joined: dict[str, Any] = {}
    for folder in (DATA, *map(data_of, KINDS)):
        if (file := folder / f"{name}.toml").exists():
            for key, value in parse_toml(file.read_text(encoding="utf-8")).items():
                joined[key] = joined.get(key, []) + value if isinstance(value, list) else value
    return joined
