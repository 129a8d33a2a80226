"""What was seen: the environment, and each attempt at an operation. Live runs and logs give the same kinds."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from cudnndiag.core.cudnn.engine_names import algorithm_name
from cudnndiag.core.results.timing import Timing
from cudnndiag.core.results.where import Where
from cudnndiag.core.subjects import Knobs, Problem, Subject
from cudnndiag.core.tensor import Shape
from cudnndiag.core.words import plural, shorten

Verdict = Literal["ok", "failed", "undetermined"]
Outcome = Literal["ok", "predicted", "refused", "wrong", "crashed", "timeout", "skipped"]
FAULTS: tuple[Outcome, ...] = ("wrong", "crashed", "timeout")
RUNS: tuple[Outcome, ...] = ("ok", "predicted")
# As an attempt's call, these mean that no engine was offered.
ENGINE_SEARCH = "cudnnBackendGetAttribute"
PYTORCH_ENGINE_SEARCH = "PyTorch's search for an engine"
ALGORITHM_SEARCH = "the search for an algorithm"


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
    driver_release: str | None = None  # the driver's own version, such as 580.95.05
    operating_system: str | None = None
    frameworks: dict[str, str] = field(default_factory=dict)  # their versions, by name
    memory_least: int | None = None  # for an approximate target, whose `memory_total` is the most that it can have
    caller: str | None = None  # the framework or language that a text shows to have called cuDNN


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
    # Where an operation has several results: those with bad elements. The bounds and example are of the first.
    damaged_tensors: tuple[str, ...] = ()
    # Where each element has a tolerance of its own, `tolerance` is the widest, and this the largest share of one used.
    tolerance_used: float | None = None
    sampled: float | None = None  # the share of the elements that was compared, where there were too many
    left_out: tuple[str, ...] = ()  # results of which no element was compared

    @property
    def bad(self) -> int:
        return self.wrong + self.unwritten + self.nan

    @property
    def damaged(self) -> bool:
        return bool(self.bad or self.strays)


class Shortage(NamedTuple):
    # The first two are held against the free memory, and the rest against a size that the user gave.
    of: Literal["tensors", "workspace", "passed", "limit"]
    needed: int
    available: int


@dataclass(frozen=True)
class Attempt:
    api: str | None
    outcome: Outcome
    id: int | None = None
    cudnn_version: str | None = None
    status: str | None = None
    call: str | None = None
    reason: str | None = None
    # "rules" where cuDNN could not be asked, and "worker" where the process died or hung.
    by: Literal["cudnn", "rules", "worker"] = "cudnn"
    step: str | None = None  # a call beside the operation itself, such as "bias-gradient"
    knobs: Knobs = ()
    notes: tuple[str, ...] = ()
    workspace: int | None = None
    time_ms: float | None = None
    picked: bool = False  # the one that a framework would take: the first to run that PyTorch does not block
    first_choice: bool = False  # the first to run in the heuristics' order
    blocked: bool = False  # by PyTorch's built-in rules
    check: Check | None = None
    unchecked: str | None = None  # why the values prove nothing
    lacks_kernels: bool = False  # they prove nothing because our own kernels could not be compiled
    shortage: Shortage | None = None
    trace: str = field(default="", repr=False)
    logged: bool = False  # seen in a log, not made here
    pasted: bool = False  # seen in a program's message, and not in cuDNN's own log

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


class Suspect(NamedTuple):
    """A logged execution that meets the condition of a known fault, and whose values nobody has compared."""

    attempt: Attempt
    needs_odd_values: bool  # the fault shows only on inputs that few programs have


class Replay(Enum):
    """What came of running a logged operation again. Each value is its words in a report."""

    VERIFIED = "verified"
    RAN = "ran here, values not checked"
    UNVERIFIED = "could not be verified here"
    FAILS = "fails here"
    FAILS_ON_ODD_VALUES = "fails here on extreme inputs"
    REPRODUCED = "reproduced"
    NOT_REPRODUCED = "not reproduced here"
    FAILS_DIFFERENTLY = "fails here in another way"
    PREDICTED_TO_RUN = "predicted to run here"
    PREDICTED_TO_FAIL = "predicted to fail here"
    NOT_PREDICTED = "not predicted"


@dataclass
class Case:
    """One operation and pass, with all that was seen of it."""

    conv: Subject  # its operation, of any kind
    attempts: list[Attempt] = field(default_factory=list)
    verdict: Verdict = "undetermined"
    name: str | None = None
    expected: str | None = None
    as_expected: bool | None = None
    in_baseline: bool = False  # it did not do as expected, and did no better in the baseline
    executions: int = 0
    assumed: tuple[str, ...] = ()  # fields of the subject that a text did not give
    context: tuple[str, ...] = ()  # flags that its command needs to meet the same cuDNN and GPU
    repro: str | None = None
    repro_language: str | None = None
    minimized: bool = False
    suspects: list[Suspect] = field(default_factory=list)  # all that keeps it from being ok
    replayed: Replay | None = None
    replay_remark: str | None = None
    seconds: float | None = None
    where: list[Where] = field(default_factory=list)
    as_logged: Problem | None = None  # what a replay runs, where the subject is only a part or a likeness of it
    timing: Timing | None = None  # of what a framework would use, under --speed
    timing_counts: int = 1  # how often: its executions in a program, or its places in a model
    # These are worded when the report is concluded.
    key: str = ""
    command: str | None = None
    outline: str = ""
    pass_name: str = ""

    def __repr__(self) -> str:
        what = "  ".join(filter(None, (self.name and shorten(self.name, 80), self.outline, self.pass_name)))
        return f"<Case {self.verdict}: {shorten(what, 200)} ({plural(len(self.attempts), 'attempt')})>"

    @property
    def passes(self) -> list[Problem]:
        return self.conv.passes(self.assumed)

    @property
    def to_replay(self) -> list[Problem]:
        return [self.as_logged] if self.as_logged else self.passes

    @property
    def replay(self) -> str | None:
        if self.replayed is None:
            return None
        return self.replayed.value + (f" ({self.replay_remark})" if self.replay_remark else "")

    def having(self, *outcomes: Outcome) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome in outcomes]

    @property
    def working(self) -> list[Attempt]:
        """The attempts in which the operation itself ran, or is predicted to."""
        return [attempt for attempt in self.having(*RUNS) if not attempt.step]
