"""The data files that ship with the package."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent.parent / "data"


def parse_toml(text: str) -> dict[str, Any]:
    # Imported late, since the worker never needs it.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    document: dict[str, Any] = tomllib.loads(text)
    return document


@cache
def table(name: str) -> dict[str, Any]:
    return parse_toml((DATA / f"{name}.toml").read_text(encoding="utf-8"))
