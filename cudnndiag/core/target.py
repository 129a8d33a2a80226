"""Described devices, for asking cuDNN about a GPU that is not there."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from cudnndiag.core.errors import InputError, did_you_mean
from cudnndiag.core.resources import DATA, table
from cudnndiag.core.words import listing

RECORDED = ("h100", "h200")
DEFAULT_TARGET = "h100"
_MOST_BYTES = 1 << 20


class Target(NamedTuple):
    name: str
    description: dict[str, Any]  # cuDNN's DEVICEPROP JSON
    approximate: bool = False


def target_names() -> list[str]:
    return [*RECORDED, *table("architectures")]


def load_target(name: str) -> Target:
    key = name.lower().replace("_", "")
    if key in RECORDED:
        return Target(key, _recorded(key))
    if key in table("architectures"):
        profile = dict(table("architectures")[key])
        label = f"{key}, like {profile.pop('like')}"
        return Target(key, _recorded(DEFAULT_TARGET) | profile | {"deviceName": label}, approximate=True)
    if not Path(name).is_file():
        names = target_names()
        raise InputError(
            f"--target takes {listing(names, 'or')}, or a file from `doctor --save-device`; "
            f"{name!r} is none of them.{did_you_mean(name, names)}"
        )
    return Target(Path(name).name, _from_file(Path(name)))


def _recorded(name: str) -> dict[str, Any]:
    description: dict[str, Any] = json.loads((DATA / "devices" / f"{name}.json").read_bytes())
    return description


def _from_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            description = json.loads(file.read(_MOST_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is no device description from `doctor --save-device`: {error}.") from None
    model = _recorded(DEFAULT_TARGET)
    # Older cuDNN does not write the bus width, newer cuDNN insists on one, and no verdict depends on it.
    described = {"memoryBusWidth": model["memoryBusWidth"]} | (description if isinstance(description, dict) else {})
    for key, value in model.items():
        if type(described.get(key)) is not type(value):
            raise InputError(f"{path} is no device description from `doctor --save-device`: it lacks a valid {key}.")
    return described
