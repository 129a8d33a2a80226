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


class Planner(Protocol):
    def offers(self, every: bool) -> Iterator[Offer]:
        """In the order in which a framework would try them. An engine may come again with other knobs."""
