"""What was seen: the environment, and each attempt at a convolution. Live runs and logs give the same kinds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cudnndiag.model.algorithms import algorithm_name
from cudnndiag.model.conv import PASSES, Conv, Fragment, Knobs
from cudnndiag.model.tensor import Shape

FAULTS = ("wrong", "crashed", "timeout")
RUNS = ("ok", "predicted")
# As an attempt's call, these mean that no engine was offered.
ENGINE_SEARCH = "cudnnBackendGetAttribute"
PYTORCH_ENGINE_SEARCH = "PyTorch's search for an engine"


@dataclass
class Environment:
    cudnn_version: str | None = None
    gpu: str | None = None
    sm: int | None = None  # compute capability, 90 for 9.0
    cuda_version: str | None = None  # the CUDA that cuDNN was built with
    driver_version: str | None = None  # the newest CUDA that the driver serves
    memory_total: int | None = None
    memory_free: int | None = None
    target: str | None = None
    target_approximate: bool | None = None
    libraries: list[str] = field(default_factory=list)  # as the process's own mappings show them


class Stray(NamedTuple):
    """Bytes that changed outside the result."""

    place: str
    bytes: int
    offset: int  # of the first, from the start of that buffer


class Example(NamedTuple):
    position: Shape
    got: float | None  # None for NaN and infinities, which JSON cannot hold
    expected: float


@dataclass(frozen=True)
class Check:
    """A result compared with the reference. Each bad element is counted once."""

    elements: int
    seed: int = 0  # of the inputs
    informative: bool = True
    wrong: int = 0
    unwritten: int = 0
    nan: int = 0
    all_zero: bool = False
    max_error: float = 0.0
    peak: float = 0.0  # the largest reference value
    tolerance: float = 0.0
    bounds: tuple[Shape, Shape] | None = None  # the lowest and highest bad index on each axis
    example: Example | None = None
    strays: tuple[Stray, ...] = ()
    varies: bool | None = None  # None: run only once

    @property
    def bad(self) -> int:
        return self.wrong + self.unwritten + self.nan

    @property
    def damaged(self) -> bool:
        return bool(self.bad or self.strays)


class Shortage(NamedTuple):
    of: str  # "tensors" or "workspace" against free memory; "passed" or "limit" against the user's size
    needed: int
    available: int


@dataclass(frozen=True)
class Attempt:
    api: str | None
    outcome: str
    id: int | None = None
    cudnn_version: str | None = None
    status: str | None = None
    call: str | None = None
    reason: str | None = None
    by: str = "cudnn"  # "rules" where cuDNN could not be asked; "worker" where the process died or hung
    step: str | None = None  # "bias-gradient" for that call; None for the convolution
    knobs: Knobs = ()
    notes: tuple[str, ...] = ()
    workspace: int | None = None
    time_ms: float | None = None
    picked: bool = False  # the one that a framework would take: the first to run that PyTorch does not block
    first_choice: bool = False  # the first to run in the heuristics' order
    blocked: bool = False  # by PyTorch's built-in rules
    check: Check | None = None
    unchecked: str | None = None  # why the values prove nothing
    shortage: Shortage | None = None
    trace: str = ""
    logged: bool = False  # seen in a log, not made here

    @property
    def verified(self) -> bool:
        return self.outcome == "ok" and self.check is not None and self.unchecked is None

    @property
    def deterministic(self) -> bool:
        return "NONDETERMINISTIC" not in self.notes and not (self.check and self.check.varies)

    def label(self, pass_: str | None) -> str:
        if self.step:
            return f"the {self.step.replace('-', ' ')}"
        if self.id is None:
            return f"the {self.api} API" if self.api else "cuDNN"
        if self.api != "legacy":
            return f"engine {self.id}"
        name = algorithm_name(pass_, self.id) if pass_ else str(self.id)
        return f"algorithm {self.id}" + ("" if name.isdecimal() else f" ({name})")


@dataclass
class Case:
    """One convolution and pass, with all that was seen of it."""

    conv: Conv | Fragment
    attempts: list[Attempt] = field(default_factory=list)
    verdict: str = "undetermined"
    name: str | None = None
    expected: str | None = None
    as_expected: bool | None = None
    in_baseline: bool = False  # it did not do as expected, and did no better in the baseline
    executions: int = 0
    assumed: tuple[str, ...] = ()  # fields of `conv` that a text did not give
    command: str | None = None
    repro: str | None = None
    minimized: bool = False
    replay: str | None = None
    seconds: float | None = None

    @property
    def passes(self) -> list[Conv]:
        """What to run for it: nothing for a fragment, and every pass where a text does not give one."""
        if not isinstance(self.conv, Conv):
            return []
        return [self.conv.but(pass_=name) for name in PASSES] if "pass_" in self.assumed else [self.conv]

    def having(self, *outcomes: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome in outcomes]

    @property
    def working(self) -> list[Attempt]:
        """The attempts in which the convolution itself ran, or is predicted to."""
        return [attempt for attempt in self.having(*RUNS) if not attempt.step]
