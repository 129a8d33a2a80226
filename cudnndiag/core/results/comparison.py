"""What differs between two cuDNN installations on one suite."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.timing import Timing

Kind = Literal["newly-wrong", "newly-refused", "new-known-fault", "slower", "fixed", "gone-known-fault", "faster"]
KINDS: tuple[Kind, ...] = get_args(Kind)  # the gravest first


class Change(NamedTuple):
    kind: Kind
    detail: str
    case: Case | None = None  # None for a known fault, which is the version's
    times: tuple[Timing, Timing] | None = None  # before and after


@dataclass
class Comparison:
    before: str
    after: str
    changes: list[Change] = field(default_factory=list)
    compared: int = 0  # passes
    not_compared: int = 0  # passes of which one side, or both, established nothing
    timed: int = 0
    total_ms: tuple[float, float] | None = None  # of the passes that were timed on both
