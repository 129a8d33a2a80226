"""What was read from logs and pastes, before any of it is judged. Its size grows with the distinct things only."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cudnndiag.model.conv import Conv, Fragment, Knobs
from cudnndiag.model.errors import InputError
from cudnndiag.model.evidence import Attempt, Environment
from cudnndiag.model.finding import Finding
from cudnndiag.model.resources import table
from cudnndiag.parse.assemble import Described
from cudnndiag.parse.limits import MOST_CONVOLUTIONS, MOST_FAILURES

ALGORITHM_SEARCH = "the search for an algorithm"  # in place of a call's name
_MOST_GAPS = 20


AlarmKind = Literal["death", "exception", "error-line", "cudnn"]


class Alarm(NamedTuple):
    """A line that shows a failure: a process's end, an exception, a line logged as an error, or one about cuDNN."""

    kind: AlarmKind
    line: str


class Statement(NamedTuple):
    """A message of data/messages.toml, with the values that the text gives."""

    name: str
    values: tuple[tuple[str, str], ...] = ()


class KernelFault(NamedTuple):
    """The fault of a kernel that is not cuDNN's: an assertion, or else a bad access."""

    kernel: str | None = None
    condition: str | None = None
    place: str | None = None
    access: str | None = None


class Way(NamedTuple):
    """One way in which a convolution was run."""

    conv: Conv | Fragment
    api: str | None
    id: int | None
    knobs: Knobs = ()
    version: str | None = None


@dataclass
class Entry:
    """One distinct convolution and pass. Moments count records from the start of the reading."""

    described: Described
    executions: Counter[Way] = field(default_factory=Counter)
    accepted: int = 0  # plans and workspace queries that drew no complaint
    last_success: int = -1
    confirmed: bool = False  # whether a status, not only silence, says that its last execution succeeded
    cut_short: bool = False  # its record ends before all of it is described
    remarks: dict[str, None] = field(default_factory=dict)


@dataclass
class Failure:
    described: Described
    attempt: Attempt
    searching: bool = False  # it is what a search for an engine also logs
    from_message: bool = False  # a program reported it, so it mattered
    count: int = 0
    moment: int = 0
    process: str | None = None


def identity(conv: Conv | Fragment) -> Conv | Fragment:
    """The convolution without the choices of how to run it."""
    if isinstance(conv, Fragment):
        return conv
    groups = conv.inferred_groups if conv.well_formed else 1
    return conv.unpinned().but(
        api="both", workspace=None, alignment=None, offset=0, math="default", deterministic=False, groups=groups
    )


@dataclass
class Observed:
    environment: Environment = field(default_factory=Environment)
    versions: dict[str, None] = field(default_factory=dict)
    entries: dict[Conv | Fragment, Entry] = field(default_factory=dict)
    failures: dict[object, Failure] = field(default_factory=dict)
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)  # what a text says outright
    notices: dict[str, None] = field(default_factory=dict)
    biased: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)  # the pass, and the shape of y
    latest: Way | None = None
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
    null_gpu: bool = False
    has_arguments: bool = False

    @property
    def recognised(self) -> bool:
        read = self.records or self.entries or self.failures or self.findings or self.loaded
        stated = any(not table("messages")[each.name].get("if_failed") for each in self.statements)
        return bool(read or stated or self.cuda_errors or self.kernel_fault or "cudnn" in self.alarms)

    def entry(self, described: Described) -> Entry:
        key = identity(described.conv)
        if key not in self.entries and len(self.entries) >= MOST_CONVOLUTIONS:
            raise InputError(f"the input has over {MOST_CONVOLUTIONS:,} distinct convolutions, which is the limit.")
        return self.entries.setdefault(key, Entry(described))

    def fail(self, failure: Failure) -> None:
        attempt = failure.attempt
        key = (failure.described.conv, attempt.api, attempt.id, attempt.call, attempt.status, attempt.reason)
        # Refusals come by the dozen for each convolution of a healthy program, and one of them is enough.
        if failure.searching:
            key = (identity(failure.described.conv), attempt.api, None, None, attempt.status, None)
        if key not in self.failures and len(self.failures) >= MOST_FAILURES + 4 * len(self.entries):
            raise InputError(f"the input has over {MOST_FAILURES:,} distinct failures, which is the limit.")
        known = self.failures.setdefault(key, failure)
        known.count, known.moment = known.count + 1, failure.moment
        known.from_message |= failure.from_message
        if known.attempt.id != attempt.id and isinstance(conv := known.described.conv, Conv):
            known.described, known.attempt = (
                known.described._replace(conv=conv.unpinned()),
                replace(known.attempt, id=None),
            )

    def say(self, finding: Finding) -> None:
        key = (finding.code, finding.message)
        if key in self.findings:
            self.findings[key].count += finding.count
        elif len(self.findings) >= MOST_FAILURES:
            raise InputError(f"the input has over {MOST_FAILURES:,} distinct messages, which is the limit.")
        else:
            self.findings[key] = finding

    def state(self, name: str, /, **values: str) -> None:
        if len(self.statements) >= MOST_FAILURES:
            raise InputError(f"the input has over {MOST_FAILURES:,} distinct messages, which is the limit.")
        self.statements[Statement(name, tuple(values.items()))] += 1

    def lose(self, why: str) -> None:
        """Some input was cut short, skipped or lost, so the verdict cannot be ok. `why` is a sentence for the user."""
        if len(self.gaps) < _MOST_GAPS:
            self.gaps[why] = None

    def note_version(self, version: str | None) -> None:
        if version and len(self.versions) < 20:
            self.versions[version] = None
            self.environment.cudnn_version = self.environment.cudnn_version or version
