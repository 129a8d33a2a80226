"""Reads a GPU's name as people and `nvidia-smi` write it."""

import re
from typing import NamedTuple

from cudnndiag.core.resources import table

_GENERATIONS = {"volta": "sm70", "turing": "sm75", "ampere": "sm80", "ada": "sm89", "adalovelace": "sm89"}
_GENERATIONS |= {"hopper": "sm90", "blackwell": "sm100"}
_CAPABILITY = re.compile(r"(?:sm|compute|cc|computecapability)?(\d{2,3})[af]?(?:ptx)?")
_MEMORY = re.compile(r"(?<![a-z0-9])(\d{1,3}) ?gi?b\b")
# Words that say nothing of the architecture.
_BRANDS = re.compile(r"nvidia|geforce|tesla|jetson|agx|\bgpu\b|generation|\bsxm\d?\b|\bhbm\de?\b")
_VARIANTS = re.compile(r"(?:ti|super|d|pcie|nvl|laptop|mobile|maxq|blackwell|server|workstation|edition){0,5}")


class Named(NamedTuple):
    architecture: str  # such as "sm86", whether or not there is a profile of it
    card: str | None = None
    gigabytes: int | None = None
    is_usual_model: bool = True


def _key(name: str) -> str:
    return re.sub(r"[\s_.+-]|rtx|gtx", "", name.lower())


def card_names() -> list[str]:
    return [card for cards in table("cards").values() for card in cards]


def gpu_named(name: str) -> Named | None:
    words = _BRANDS.sub(" ", re.sub(r"[_-]", " ", name[:200].lower()))
    memory = _MEMORY.search(words)
    key = _key(_MEMORY.sub(" ", words))
    if capability := _CAPABILITY.fullmatch(key):
        return Named(f"sm{capability[1]}")
    if key in _GENERATIONS:
        return Named(_GENERATIONS[key])
    fitting = [
        (card, architecture, usual)
        for architecture, cards in table("cards").items()
        for card, usual in cards.items()
        if key.startswith(_key(card)) and _VARIANTS.fullmatch(key.removeprefix(_key(card)))
    ]
    if not fitting:
        return None
    card, architecture, usual = max(fitting, key=lambda each: len(each[0]))
    gigabytes = int(memory[1]) if memory else usual
    return Named(architecture, card, gigabytes, key == _key(card) and gigabytes == usual)
