"""What was read from logs and pastes, before any of it is judged. Its size grows with the distinct things only."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cudnndiag.core.errors import InputError
from cudnndiag.core.resources import table
from cudnndiag.core.results.evidence import Attempt, Environment
from cudnndiag.core.results.setup import Setup
from cudnndiag.core.results.where import Where
from cudnndiag.core.subjects import Knobs, Problem, Subject, Unknown
from cudnndiag.logs.engine_searches import Planning
from cudnndiag.logs.hook_notes import Hooked
from cudnndiag.logs.input.limits import MOST_FAILURES, MOST_OPERATIONS

_MOST_GAPS = 20
_MOST_PLACES = 64  # of one failure or message


AlarmKind = Literal["death", "gpu-fault", "exception", "error-line", "cudnn", "talk", "told-failure", "failed-check"]


class Alarm(NamedTuple):
    """A line that shows a failure: a process's end, a GPU's fault, an exception, an error, or one about cuDNN.

    The last two kinds are people's sentences: of an error in cuDNN, and of a crash, a hang or wrong values.
    """

    kind: AlarmKind
    line: str


class Statement(NamedTuple):
    """A row of data/messages.toml or data/complaints.toml, with the values that the text gives."""

    name: str
    values: tuple[tuple[str, str], ...] = ()


class KernelFault(NamedTuple):
    """The fault of a kernel that is not cuDNN's: an assertion, or else a bad access."""

    kernel: str | None = None
    condition: str | None = None
    place: str | None = None
    access: str | None = None


class Described(NamedTuple):
    subject: Subject = Unknown()
    assumed: tuple[str, ...] = ()  # fields that the text did not give
    as_logged: Problem | None = None  # see `Case`


class Misaligned(NamedTuple):
    """A pointer of a logged execution that is less aligned than its tensor declares."""

    uid: int
    dtype: str
    shape: tuple[int, ...]
    declared: int
    offset: int
    tolerated: bool  # it is a scalar or a list of lengths, and is aligned to its element


class Recovery(NamedTuple):
    """A traceback of a call that went on to succeed."""

    status: str
    reason: str
    trace: str
    lines: int


class Execution(NamedTuple):
    """An operation with the engine or algorithm that ran it."""

    subject: Subject
    api: str | None
    id: int | None
    knobs: Knobs = ()
    version: str | None = None
    as_logged: Problem | None = None
    assumed: tuple[str, ...] | None = None  # where it may know more than its plan


@dataclass
class Entry:
    """One distinct operation and pass. Moments count records from the start of the reading."""

    described: Described
    executions: Counter[Execution] = field(default_factory=Counter)
    accepted: int = 0  # plans and workspace queries that drew no complaint
    last_success: int = -1
    confirmed: bool = False  # whether a status, not only silence, says that its last execution succeeded
    cut_short: bool = False  # its record ends before all of it is described
    remarks: dict[str, None] = field(default_factory=dict)
    misaligned: dict[Misaligned, Described] = field(default_factory=dict)  # each with the execution that had it
    where: list[Where] = field(default_factory=list)
    planning: dict[str, Planning] = field(default_factory=dict)  # by process

    def as_run(self) -> Problem:
        """After autotuning, the way that ran most, or last, is the one that was chosen."""
        ran = +self.executions
        problem = max(reversed(ran), key=ran.__getitem__).subject if ran else self.described.subject
        assert isinstance(problem, Problem)
        return problem


@dataclass
class Failure:
    described: Described
    attempt: Attempt
    searching: bool = False  # it is what a search for an engine also logs
    from_message: bool = False  # a program reported it, so it mattered
    count: int = 0
    moment: int = 0
    process: str | None = None
    where: list[Where] = field(default_factory=list)


def add_places(known: list[Where], more: Iterable[Where]) -> None:
    known[:] = list(dict.fromkeys([*known, *more]))[:_MOST_PLACES]


def nowhere(message: tuple[int, int] | str) -> list[Where]:
    return []


def identity(subject: Subject) -> Subject:
    return Unknown() if subject.is_blank else subject.identity()


@dataclass
class Printed:
    """The versions in a text that come from a program, and not from a person's memory."""

    packages: set[str] = field(default_factory=set)  # those of the setup's listed ones
    present: dict[str, str] = field(default_factory=dict)  # the "cudnn" and "cuda" whose files show
    built_for: dict[str, str] = field(default_factory=dict)  # the same, that the framework asks for


@dataclass
class Observed:
    environment: Environment = field(default_factory=Environment)
    setup: Setup = field(default_factory=Setup)
    printed: Printed = field(default_factory=Printed)
    versions: dict[str, None] = field(default_factory=dict)
    entries: dict[Subject, Entry] = field(default_factory=dict)
    failures: dict[object, Failure] = field(default_factory=dict)
    recoveries: dict[str, Recovery] = field(default_factory=dict)  # the first of each function
    unloaded: dict[str, None] = field(default_factory=dict)  # what cuDNN said of libraries that it went on without
    notices: dict[str, None] = field(default_factory=dict)
    interrupted: bool = False
    marks: set[Hashable] = field(default_factory=set)
    latest: Execution | None = None
    last_execution: dict[str | None, int] = field(default_factory=dict)  # its moment, by process
    moment: int = 0
    records: int = 0
    dropped: int = 0
    statements: Counter[Statement] = field(default_factory=Counter)
    alarms: dict[AlarmKind, Alarm] = field(default_factory=dict)  # the last of each kind
    cuda_errors: Counter[str] = field(default_factory=Counter)
    kernel_fault: KernelFault | None = None  # the first
    loaded: list[dict[str, str]] = field(default_factory=list)  # for each process, the folder of each file of cuDNN
    harmless_work: bool = False  # a harmless message shows cuDNN at work
    gaps: dict[str, None] = field(default_factory=dict)  # why the input was not read whole
    hooked: Hooked = field(default_factory=Hooked)
    device: int | None = None  # the first GPU that a record names
    null_gpu: bool = False
    has_arguments: bool = False
    complaint: Statement | None = None
    has_traceback: bool = False  # of Python
    has_uncaught_exception: bool = False
    nan_loss: str | None = None  # the first line that shows a loss that is not finite
    nan_gradient: str | None = None  # the last that shows a gradient's norm, if that is NaN
    places: dict[Statement | str, list[Where]] = field(default_factory=dict)  # of statements and of CUDA's errors
    # For a message of the text that is being read, given by its span or its words.
    places_of: Callable[[tuple[int, int] | str], list[Where]] = field(default_factory=lambda: nowhere, compare=False)

    @property
    def recognised(self) -> bool:
        read = self.records or self.entries or self.failures or self.loaded or self.nan_loss or self.nan_gradient
        stated = any(not table("messages")[each.name].get("if_failed") for each in self.statements)
        alarmed = self.alarms.keys() & {"cudnn", "gpu-fault", "talk"} or (
            self.setup.calls and ("told-failure" in self.alarms or "wrong_values" in self.setup.hints)
        )
        return bool(read or stated or self.complaint or self.cuda_errors or self.kernel_fault or alarmed)

    @property
    def states_an_error(self) -> bool:
        entries = (table("messages")[statement.name] for statement in self.statements)
        return any(entry.get("severity", "error") == "error" and not entry.get("if_failed") for entry in entries)

    def copy(self) -> "Observed":
        """With entries and failures of its own. Rules draw their conclusions on a copy, and never edit the evidence."""
        entries = {
            key: replace(entry, executions=entry.executions.copy(), remarks=dict(entry.remarks))
            for key, entry in self.entries.items()
        }
        failures = {key: replace(failure, where=list(failure.where)) for key, failure in self.failures.items()}
        return replace(self, entries=entries, failures=failures)

    def entry(self, described: Described) -> Entry:
        key = identity(described.subject)
        if key not in self.entries and len(self.entries) >= MOST_OPERATIONS:
            raise InputError(f"the input has over {MOST_OPERATIONS:,} distinct operations, which is the limit.")
        return self.entries.setdefault(key, Entry(described))

    def fail(self, failure: Failure) -> Failure:
        attempt = failure.attempt
        key = (failure.described.subject, attempt.api, attempt.id, attempt.call, attempt.status, attempt.reason)
        # Refusals come by the dozen for each convolution of a healthy program, and one of them is enough.
        if failure.searching:
            key = (identity(failure.described.subject), attempt.api, None, None, attempt.status, None)
        if key not in self.failures and len(self.failures) >= MOST_FAILURES + 4 * len(self.entries):
            raise InputError(f"the input has over {MOST_FAILURES:,} distinct failures, which is the limit.")
        known = self.failures.setdefault(key, failure)
        known.count, known.moment = known.count + 1, failure.moment
        known.from_message |= failure.from_message
        if failure.where:
            add_places(known.where, failure.where)
        if known.attempt.id != attempt.id and isinstance(problem := known.described.subject, Problem):
            known.described, known.attempt = (
                known.described._replace(subject=problem.unpinned()),
                replace(known.attempt, id=None),
            )
        return known

    def state(self, name: str, span: tuple[int, int] | None = None, /, **values: str) -> None:
        if len(self.statements) >= MOST_FAILURES:
            raise InputError(f"the input has over {MOST_FAILURES:,} distinct messages, which is the limit.")
        statement = Statement(name, tuple(values.items()))
        self.statements[statement] += 1
        if span:
            add_places(self.places.setdefault(statement, []), self.places_of(span))

    def lose(self, why: str) -> None:
        """Some input was cut short, skipped or lost, so the verdict cannot be ok. `why` is a sentence for the user."""
        if len(self.gaps) < _MOST_GAPS:
            self.gaps[why] = None

    def note_version(self, version: str | None) -> None:
        if version and len(self.versions) < 20:
            self.versions[version] = None
            self.environment.cudnn_version = self.environment.cudnn_version or version
