"""The data files that ship with the package."""

from functools import cache
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent.parent / "data"


@cache
def table(name: str) -> dict[str, Any]:
    import tomllib  # the worker never needs it

    return tomllib.loads((DATA / f"{name}.toml").read_text(encoding="utf-8"))
