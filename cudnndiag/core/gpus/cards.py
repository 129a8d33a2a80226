"""The cards of data/cards.toml, and how much memory CUDA can have on one."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from cudnndiag.core.resources import table

_SHARING_SYSTEM_MEMORY = (87, 110, 121)  # Orin, Thor and GB10
# ECC takes a sixteenth of GDDR memory: a T4 of 16 GB shows 15,360 MiB.
_LEFT_BY_ECC = 15 / 16
# A margin for the system's own use of shared memory, and for the overhead of a virtual GPU or a MIG instance.
_LEFT_OF_A_SHARE = 3 / 4
# The driver keeps some of what nvidia-smi shows: 450 MiB on a T4, and 1,100 MiB on a GH200. These two cover that.
_RESERVED_BYTES = 512 << 20
_RESERVED_SHARE = 0.01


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
