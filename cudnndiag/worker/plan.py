"""What the two APIs have in common: a planner offers ways to run a problem, and a way builds into a plan."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

from cudnndiag.core.subjects import Knobs

Pointers = Mapping[str, int]  # addresses, by the operation's own names for its tensors


class Plan(NamedTuple):
    workspace: int
    execute: Callable[[Pointers, int, int], None]  # pointers, workspace address, workspace size


class Offer(NamedTuple):
    id: int
    knobs: Knobs
    notes: tuple[str, ...]
    build: Callable[[], Plan]
    excluded: str | None = None  # why the problem's settings rule it out
    last_resort: bool = False  # frameworks take it only if nothing else runs, so it is not surveyed for speed
    blocked: bool = False  # some framework would go on to the next one


class Planner(Protocol):
    needs_gpu: bool  # to offer anything

    def offers(self, every: bool) -> Iterator[Offer]:
        """In the order in which a framework would try them. An engine may come again with other knobs."""
