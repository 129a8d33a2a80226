"""GPUs that are not there: which card a name means, the memory that it can have, and its description for cuDNN."""

import json
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cudnndiag.core.errors import InputError, did_you_mean
from cudnndiag.core.files.file_kinds import DEVICE, refuse_other_kind
from cudnndiag.core.resources import DATA, table
from cudnndiag.core.words import listing, shorten

_SHARING_SYSTEM_MEMORY = (87, 110, 121)  # Orin, Thor and GB10
# ECC takes a sixteenth of GDDR memory: a T4 of 16 GB shows 15,360 MiB.
_LEFT_BY_ECC = 15 / 16
# A margin for the system's own use of shared memory, and for the overhead of a virtual GPU or a MIG instance.
_LEFT_OF_A_SHARE = 3 / 4
# The driver keeps some of what nvidia-smi shows: 450 MiB on a T4, and 1,100 MiB on a GH200. These two cover that.
_RESERVED_BYTES = 512 << 20
_RESERVED_SHARE = 0.01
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
RECORDED = ("h100", "h200")
DEFAULT_TARGET = "h100"
_RECORDED_CARDS = {"H100": "h100", "H100 80GB": "h100", "H200 141GB": "h200"}
_MOST_BYTES = 1 << 20


class Memory(NamedTuple):
    """The least and the most bytes that a name can mean."""

    least: int
    most: int


class Card(NamedTuple):
    name: str
    sm: int
    sizes: dict[int, int | None]  # for the GB on each model's label, the MiB that it was seen to have


@cache
def cards() -> list[Card]:
    return [
        Card(name, int(architecture.removeprefix("sm")), _sizes(entry.get("gb", []), entry.get("mib", {})))
        for architecture, entries in table("cards")["cards"].items()
        for name, entry in entries.items()
    ]


def _sizes(labels: list[int], seen: dict[str, int]) -> dict[int, int | None]:
    return {label: seen.get(str(label)) for label in labels}


def shares_system_memory(sm: int | None) -> bool:
    return sm in _SHARING_SYSTEM_MEMORY


def memory_shown(sm: int, mebibytes: int) -> Memory:
    """For a total as nvidia-smi shows it."""
    return _memory(mebibytes << 20, _LEFT_OF_A_SHARE if shares_system_memory(sm) else 1)


def memory_of_slice(gigabytes: int) -> Memory:
    return _memory(gigabytes << 30, _LEFT_OF_A_SHARE)


def memory_of(possible: list[Card], gigabytes: int | None) -> Memory:
    """For a GPU that is one of these cards, and may have been named with a size."""
    models = [(label, _of_model(card.sm, label, seen)) for card in possible for label, seen in card.sizes.items()]
    of_any = _spanning(memory for _, memory in models)
    if gigabytes is None:
        return of_any
    if matching := [memory for label, memory in models if label == gigabytes]:
        return _spanning(matching)
    if gigabytes > max(label for label, _ in models):
        # It may be a modified card, or the number may count a CPU's memory or several GPUs.
        return Memory(of_any.least, gigabytes << 30)
    return _of_model(possible[0].sm, gigabytes, None)


def _of_model(sm: int, label: int, seen: int | None) -> Memory:
    if seen:
        return memory_shown(sm, seen)
    return _memory(label << 30, _LEFT_OF_A_SHARE if shares_system_memory(sm) else _LEFT_BY_ECC)


def _memory(most: int, share_left: float) -> Memory:
    return Memory(max(0, int(most * (share_left - _RESERVED_SHARE)) - _RESERVED_BYTES), most)


def _spanning(memories: Iterable[Memory]) -> Memory:
    leasts, mosts = zip(*memories, strict=True)
    return Memory(min(leasts), max(mosts))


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
    return os.path.isfile(name) and name.lower().replace("_", "") not in target_names()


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
