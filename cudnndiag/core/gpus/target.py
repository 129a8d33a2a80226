"""Described devices, for asking cuDNN about a GPU that is not there."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from cudnndiag.core.errors import InputError, did_you_mean
from cudnndiag.core.files.kinds import DEVICE, refuse_other_kind
from cudnndiag.core.gpus.gpu_names import card_names, gpu_named
from cudnndiag.core.resources import DATA, table
from cudnndiag.core.words import listing, shorten

RECORDED = ("h100", "h200")
DEFAULT_TARGET = "h100"
_RECORDED_CARDS = {"H100": "h100", "H100 80GB": "h100", "H200 141GB": "h200"}
_MOST_BYTES = 1 << 20


class Target(NamedTuple):
    name: str
    description: dict[str, Any]  # cuDNN's DEVICEPROP JSON, with the most memory that the name can mean
    least_memory: int | None = None  # None where the GPU itself was described

    @property
    def approximate(self) -> bool:
        return self.least_memory is not None


def target_names() -> list[str]:
    return [*RECORDED, *table("architectures")]


def is_target_file(name: str) -> bool:
    """A file goes before a loosely spelled name, and never before one of `target_names`."""
    return name.lower().replace("_", "") not in target_names() and os.path.isfile(name)


def load_target(name: str) -> Target:
    if is_target_file(name):
        return Target(Path(name).name, _from_file(Path(name)))
    if name in RECORDED:
        return Target(name, _recorded(name))
    named, profiles = gpu_named(name), table("architectures")
    if named is None or f"sm{named.sm}" not in profiles:
        hint = "" if named else did_you_mean(name, [*target_names(), *card_names()])
        raise InputError(
            f"--target takes a GPU's name, such as H100, A100 or 'RTX 4090'; one of {listing(profiles)}; or a file "
            f"from `doctor --save-device`. {shorten(name, 120)!r} is none of them.{hint}"
        )
    architecture = f"sm{named.sm}"
    title = " ".join(filter(None, (named.card or architecture, named.size)))
    if recorded := _RECORDED_CARDS.get(title):
        return Target(recorded, _recorded(recorded))
    profile = dict(profiles[architecture])
    like = profile.pop("like")
    profile |= {"deviceName": title if named.card else f"{title}, like {like}", "totalGlobalMem": named.memory.most}
    key = (named.card or architecture).lower().replace(" ", "")
    return Target(key, _recorded(DEFAULT_TARGET) | profile, named.memory.least)


def _recorded(name: str) -> dict[str, Any]:
    description: dict[str, Any] = json.loads((DATA / "devices" / f"{name}.json").read_bytes())
    return description


def _from_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            description = json.loads(file.read(_MOST_BYTES))
    except OSError as error:
        raise InputError(f"--target {path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        refuse_other_kind(path, DEVICE)
        raise InputError(f"{path} is no device description from `doctor --save-device`: it is not JSON.") from None
    model = _recorded(DEFAULT_TARGET)
    # Older cuDNN does not write the bus width, newer cuDNN insists on one, and no verdict depends on it.
    described = {"memoryBusWidth": model["memoryBusWidth"]} | (description if isinstance(description, dict) else {})
    for key, value in model.items():
        if type(described.get(key)) is not type(value):
            refuse_other_kind(path, DEVICE)
            raise InputError(f"{path} is no device description from `doctor --save-device`: it lacks a valid {key}.")
    return described
