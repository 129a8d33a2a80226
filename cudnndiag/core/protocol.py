"""What the parent and a worker say to each other, as lines of JSON. A tuple arrives as a list."""

from typing import Any, Literal, TypedDict

from cudnndiag.core.subjects import Knobs

Stage = Literal["driver", "device", "memory", "library", "handle", "target", "crash"]
# `ran` still has to be judged. `built` is a plan for a described GPU, and `accepted` means descriptors only.
RawOutcome = Literal["ran", "built", "accepted", "refused", "skipped", "crashed", "timeout"]
CONVERSION = "conversion"  # in place of an API: copy the problem's input and output to the other layout


class Start(TypedDict):
    """The first request."""

    library: str | None
    preload: list[str]
    companions: list[str]
    load_ahead: bool
    device: int
    target: dict[str, Any]
    target_named: bool
    least_memory: int | None  # of an approximate target


class _Run(TypedDict):
    request: Literal["run"]
    operation: str
    problem: dict[str, Any]
    api: str
    every: bool
    timed: bool
    traced: bool


class Run(_Run, total=False):
    skip: list[int | None]  # what an earlier worker has settled before it died
    samples: int  # time each attempt up to so often, and do not check its values
    survey_seconds: float  # with `every` and `samples`: take each set of knobs too, and start none after this time


class Question(TypedDict):
    request: Literal["libraries", "device", "processes"]


class Facts(TypedDict, total=False):
    gpu: str
    sm: int
    real_gpu: bool
    memory_total: int
    memory_free: int
    driver_version: str
    cudnn_version: str
    cuda_version: str
    libraries: list[str]


class StartFailure(TypedDict, total=False):
    stage: Stage
    message: str
    status: str | None
    call: str | None
    output: str


class Measured(TypedDict, total=False):
    """One attempt, as far as it has got. The fields are those of `Attempt`."""

    outcome: RawOutcome
    id: int | None
    knobs: Knobs
    notes: tuple[str, ...]
    step: str
    by: Literal["worker"]
    call: str | None
    status: str | None
    reason: str | None
    no_engine: bool
    workspace: int
    shortage: tuple[str, int, int]
    check: dict[str, Any]
    unchecked: str | None
    lacks_kernels: bool
    time_ms: float
    times_ms: list[float]
    rank: int  # in a survey: how many the heuristics put before it
    trace: str


class _Event(TypedDict):
    # The parent makes up `died` and `timeout` when a child is gone.
    event: Literal["ahead", "ready", "begin", "planned", "attempt", "done", "bug", "died", "timeout"]


class Event(_Event, total=False):
    trace_at: int  # the size of cuDNN's log at that moment
    loading: bool
    facts: Facts
    failure: StartFailure
    attempt: Measured
    answer: dict[str, Any]
    ruined: bool
    traceback: str
    how: str
