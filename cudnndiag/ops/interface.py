"""What an operation gives the parent process: `OPERATION`, in its module `operation`. Every part has a default.

`core/subjects.py` says what its subjects tell of themselves, `logs/reader.py` what it gives the readers of text, and
`worker/task.py` what it gives the child. `assumed` names the fields of a subject that a text did not give.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from cudnndiag.core.faults.conditions import Traits
from cudnndiag.core.results.evidence import Attempt, Case, Environment
from cudnndiag.core.results.finding import Alternative, Candidate, Finding, Fix
from cudnndiag.core.subjects import LayerPass, Problem, Subject
from cudnndiag.core.suites import Layer
from cudnndiag.core.words import with_article

S = TypeVar("S", bound=Subject)
P = TypeVar("P", bound=Problem)


class Wording(Generic[S]):
    """How a report shows it."""

    noun = "call to cuDNN"
    unit = "call"  # one entry of its list in a report
    title = "Calls"
    pass_titles: ClassVar[Mapping[str, str]] = {}  # by `pass_name`, as in "wrong values in the forward pass"
    all_passes = no_pass = ""  # as in "all three passes ran" and "none of the three passes ran"
    step_calls: ClassVar[Mapping[str, str]] = {}  # cuDNN's function for each further step that its task takes

    def outline(self, subject: S, assumed: Collection[str] = ()) -> str:
        """Its sizes and types in one line, the same for each of its passes. Empty if none is known."""
        return ""

    def what_failed(self, subject: S) -> str:
        return with_article(self.noun)

    def pass_name(self, subject: S, assumed: Collection[str] = ()) -> str:
        return subject.pass_ or ""

    def to_json(self, subject: S, assumed: Collection[str] = ()) -> dict[str, Any]:
        return {}

    def assumptions(self, subject: S) -> str:
        """What a replay takes for values that a log does not have, as in "full sequence lengths"."""
        return ""


class Rules(Generic[S, P]):
    """Why it fails. Rules explain what cuDNN did, and never overrule it. The most basic finding comes first."""

    def obstacles(self, problem: P, api: str, environment: Environment) -> list[Finding]:
        """What is known to stop it."""
        return []

    def has_reference(self, problem: P) -> bool:
        """Whether its values can be checked. Otherwise running is all that can be shown of it."""
        return True

    def pitfalls(self, problem: P) -> list[Finding]:
        """What cuDNN accepts and then gets wrong by the caller's fault."""
        return []

    def explain(self, subject: S, attempt: Attempt, environment: Environment) -> list[Finding]:
        """The cause of one failed attempt, where no obstacle gives it and the engine is not to blame."""
        return []

    def advice(self, case: Case, problem: P, found: Sequence[Finding], environment: Environment) -> list[Finding]:
        """What to say whether it ran or not. An error among these is the root of the findings so far."""
        return []

    def unlogged_refusals(self, subject: S, environment: Environment) -> list[Finding]:
        """What must have stopped a logged call for which the log shows no status."""
        return []

    def faults_of_execution(self, problem: P) -> list[Finding]:
        """What the arguments of a logged execution show to be wrong, though it returned SUCCESS."""
        return []

    def traits(self, subject: S) -> Traits | None:
        """What the conditions of its data/known_faults.toml ask about. None where too little is known."""
        return None

    def engine_of(self, subject: S, attempt: Attempt) -> int | None:
        """By the numbers of that table. None where the attempt does not show it."""
        return attempt.id


class Predictions(Generic[P]):
    """The outcome of an attempt, where cuDNN's own answer is missing or is not the whole truth."""

    notice: str | None = None  # for a report in which rules answered in place of a GPU

    def without_asking(self, problem: P, api: str, environment: Environment, on_gpu: bool) -> Attempt | None:
        """Where cuDNN must not be asked at all."""
        return None

    def by_rules(self, problem: P, api: str, environment: Environment) -> Attempt:
        """Where cuDNN cannot be asked."""
        reason = "this cuDNN cannot answer for it without a GPU"
        return Attempt(api, "skipped", problem.pinned, environment.cudnn_version, by="rules", reason=reason)

    def amended(self, problem: P, attempt: Attempt) -> Attempt:
        """cuDNN's answer for a described device, with what that kind of query cannot see."""
        return attempt


class Fixes(Generic[S, P]):
    """What may mend it. Candidates are tried before they are offered."""

    def variations(self, problem: P) -> list[Candidate]:
        """Single changes to try on a failure that no rule explains."""
        return []

    def remedies(self, problem: P, finding: Finding) -> list[Candidate]:
        """Changes to try on a finding of the shared rules: too little memory, no engine left, or a faulty engine."""
        return self.variations(problem) if finding.culprit else []

    def with_batch(self, problem: P, batch: int) -> list[Candidate]:
        return []

    def ways_out(self, subject: S, finding: Finding) -> list[Fix]:
        """Fixes that cannot be tried here, such as a framework's switch. They follow those that were."""
        return []


class InputSizes(NamedTuple):
    """A problem in two parts: what the model fixes for all passes of a layer, and the sizes that its input sets."""

    layer: Hashable
    sizes: dict[str, int]  # by the names that a message gives them
    # Given the padding in words, the multiple for each size that keeps changing, and whether autotuning is on.
    against_replanning: Callable[[str, Mapping[str, int], bool], list[Fix]]
    growing: str | None = None  # the size that generating a sequence raises with each call


class Speed(Generic[P]):
    """What may make it faster."""

    def alternatives(self, problem: P, environment: Environment) -> list[Alternative]:
        """Changes to the layer that are worth timing. The problem is not pinned."""
        return []

    def input_sizes(self, problem: P) -> InputSizes | None:
        return None


class EngineChoice(Protocol):
    """How frameworks choose its engine, and how their users can steer that. A module can serve as one."""

    def is_blocked(self, problem: Any, attempt: Attempt, environment: Environment, /) -> bool:
        """Whether PyTorch passes over this engine."""

    def blocking(self, problem: Any, culprit: Attempt, fix: Fix, /) -> Fix:
        """The fix that names a right engine, with how to keep a framework from the wrong one."""

    def tuning(
        self, problem: Any, pinning: Candidate, used: Attempt, faster: Attempt, rank: int | None, /
    ) -> Candidate:
        """The candidate that pins a faster engine, with how a framework gets there. `rank` is the heuristics'."""


@dataclass(frozen=True)
class Operation:
    wording: Wording[Any] = field(default_factory=Wording)
    rules: Rules[Any, Any] = field(default_factory=Rules)
    predictions: Predictions[Any] = field(default_factory=Predictions)
    fixes: Fixes[Any, Any] = field(default_factory=Fixes)
    speed: Speed[Any] = field(default_factory=Speed)
    engine_choice: EngineChoice | None = None  # None where a framework's user has no say in it
    # The passes of a layer as `hooks/operators.py` describes it. It may raise `InputError`.
    hooked: Callable[[Mapping[str, Any]], Sequence[Subject]] = lambda description: ()

    def is_blocked(self, problem: Problem, attempt: Attempt, environment: Environment) -> bool:
        return self.engine_choice is not None and self.engine_choice.is_blocked(problem, attempt, environment)

    def pass_title(self, subject: Subject) -> str:
        return self.wording.pass_titles.get(self.wording.pass_name(subject), self.wording.noun)


class Samples(Protocol):
    """The module `samples` of an operation. Only one that has a command needs the last two functions."""

    def random_problem(self, random: Random, fixed: Mapping[str, object], environment: Environment) -> Problem:
        """A small valid one for `hunt`, which keeps the `fixed` options."""

    def built_in_suite(self, environment: Environment) -> list[Layer]:
        """What `check` runs by default."""

    def smoke_test(self, environment: Environment) -> list[LayerPass]:
        """What `doctor` runs."""


class Size(NamedTuple):
    """One number of a problem that the shrinker can lower."""

    name: str
    simplest: int
    get: Callable[[Any], int]
    set: Callable[[Any, int], Any]
    paired: bool = False  # it must agree with another, so it can reach its simplest and still be half of a fault
    step: int = 1  # only its multiples are valid


class Simplifier(Protocol):
    """The module `simplify` of an operation that has a command."""

    def sizes(self, problem: LayerPass) -> list[Size]:
        """Those that save the most come first."""

    def plainer(self, problem: LayerPass) -> dict[str, LayerPass]:
        """The problem with one setting at its default, by the setting's name. Only those that are not already."""

    def swapped(self, problem: LayerPass) -> dict[str, LayerPass]:
        """Settings of which no value is simpler than another, each with another value."""
