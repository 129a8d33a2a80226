"""Reads a GPU's name as people and drivers write it."""

import re
from functools import cache
from typing import NamedTuple

from cudnndiag.core.gpus.cards import Card, Memory, cards, memory_of, memory_of_slice, memory_shown

# The first architecture is the one predicted for, but the name can mean a card of any.
_GENERATIONS = {"volta": (70,), "turing": (75,), "ampere": (80, 86, 87), "ada": (89,), "adalovelace": (89,)}
_GENERATIONS |= {"hopper": (90,), "blackwell": (100, 103, 110, 120, 121)}
_CAPABILITY = re.compile(r"(?:sm|compute|cc|computecapability)?(\d{2,3})[af]?(?:ptx)?")
_GIGABYTES = re.compile(r"(?<![a-z0-9])(\d{1,3})(?: ?gi?b|g)\b")
_MEBIBYTES = re.compile(r"(?<![a-z0-9])([1-9]\d{2,5}) ?mi?b\b")
# A MIG instance, as in "MIG 3g.40gb", or a virtual GPU, as in "A10-8Q" and "A100D-2-20C".
_SLICE = re.compile(r"\bmig (?:\dc\.)?\dg\.(\d{1,3})gb\S*|(?:(?<=\d)(?:d?x?|xm|l))?(?: \d)? (\d{1,3})[qc](?:me)?\s*$")
# Words that say nothing of the architecture or the memory.
_FILLERS = re.compile(
    r"nvidia|geforce|tesla|jetson|generation|\(nvgpu\)|developer kit|\bpg509 2\d\d\b"
    r"|\b(?:gpu|grid|sxm\d?|hbm\de?|dgxs|fhhl|sff|oem|active|ac|lc|ls|with|design)\b"
)
_EDITIONS = re.compile(r"(?<=.)(?:blackwell|server|workstation|edition)")
_LAPTOP = re.compile(r"(?:laptop|mobile|maxq)+")
_VARIANTS = re.compile(r"(?:ti|super|d|nvl|laptop|embedded){1,5}")


class Named(NamedTuple):
    sm: int  # whether or not there is a profile of it
    card: str | None  # None for an architecture
    size: str | None  # as in "80GB", where the name leaves only one
    memory: Memory


def _key(name: str) -> str:
    # Without its RTX, an A1000 or A400 is more likely a slip for an A100 or A40.
    return re.sub(r"rtx(?!a1000|a400(?!0))|gtx", "", re.sub(r"[\s_.,+-]", "", name.lower()))


@cache
def _cards_by_key() -> dict[str, Card]:
    return {_key(card.name): card for card in cards()}


def card_names() -> list[str]:
    return [card.name for card in cards()]


def gpu_named(name: str) -> Named | None:
    words = _FILLERS.sub(" ", re.sub(r"[_-]", " ", name[:200].lower()))
    words, mebibytes = _take(_MEBIBYTES, words)
    words, of_slice = _take(_SLICE, words)
    # In a card's own name, as in "GH200 480GB", a size need not be the GPU's.
    words, gigabytes = (words, None) if _key(words) in _cards_by_key() else _take(_GIGABYTES, words)
    key = _EDITIONS.sub("", _key(words))
    card = _card(key)
    architectures = (card.sm,) if card else _architectures(key.replace("agx", ""))
    if not architectures:
        return None
    sm, card_name = architectures[0], card.name if card else None
    if of_slice:
        return Named(sm, card_name, f"{of_slice}GB slice", memory_of_slice(of_slice))
    if mebibytes:
        return Named(sm, card_name, f"{mebibytes}MiB", memory_shown(sm, mebibytes))
    if gigabytes is None and card and len(card.sizes) == 1 and not card.name.endswith("GB"):
        (gigabytes,) = card.sizes
    possible = [card] if card and card.sizes else [each for each in cards() if each.sm in architectures] or cards()
    return Named(sm, card_name, f"{gigabytes}GB" if gigabytes else None, memory_of(possible, gigabytes))


def _architectures(key: str) -> tuple[int, ...]:
    capability = _CAPABILITY.fullmatch(key)
    return (int(capability[1]),) if capability else _GENERATIONS.get(key, ())


def _take(size: re.Pattern[str], words: str) -> tuple[str, int | None]:
    """The words without that kind of size, and its number."""
    match = size.search(words)
    number = int(next(filter(None, match.groups()))) if match else 0
    return size.sub(" ", words), number or None


def _card(key: str) -> Card | None:
    """A variant that is not listed has the architecture of its base model, and no known size."""
    known = _cards_by_key()
    plain = _LAPTOP.sub("laptop", re.sub("pcie|agx", "", key))
    if card := known.get(key) or known.get(plain):
        return card
    # Some models exist only for laptops, and are listed so.
    bases = {listed.removesuffix("laptop"): card for listed, card in known.items()} | known
    fitting = [base for base in bases if plain.startswith(base) and _VARIANTS.fullmatch(plain.removeprefix(base))]
    if not fitting:
        return None
    base = max(fitting, key=len)
    return Card(f"{bases[base].name.removesuffix(' Laptop')} {plain.removeprefix(base).title()}", bases[base].sm, {})
