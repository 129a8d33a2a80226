"""What an operation gives the parent process. Each class asks for more than the one before, and has defaults.

`logs/reader.py` says what it gives the readers of text, and `worker/task.py` what it gives the child.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from random import Random
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from cudnndiag.core.results.evidence import Attempt, Case, Check, Environment
from cudnndiag.core.results.finding import Alternative, Candidate, Finding, Fix
from cudnndiag.core.subjects import Problem, Subject
from cudnndiag.core.tensor import Tensor
from cudnndiag.ops.suite import Layer

S = TypeVar("S", bound=Subject)
P = TypeVar("P", bound=Problem)


class InputSizes(NamedTuple):
    """A problem in two parts: what the model fixes for all passes of a layer, and the sizes that its input sets."""

    layer: Hashable
    sizes: dict[str, int]  # by the names that a message gives them
    growing: str | None = None  # the one that generating a sequence raises with each call


class Operation(Generic[S]):
    """One that is read from texts and explained. `assumed` names the fields that a text did not give."""

    noun = "call to cuDNN"
    unit = "call"  # one entry of its list in a report
    title = "Calls"

    def identity(self, subject: S) -> Subject:
        """The subject without the choices of how to run it. Equal identities share an entry in a report."""
        return subject

    def outline(self, subject: S, assumed: Collection[str] = ()) -> str:
        """Its sizes and types in one line, the same for each of its passes. Empty if none is known."""
        return ""

    def pass_name(self, subject: S, assumed: Collection[str] = ()) -> str:
        return subject.pass_ or ""

    def to_json(self, subject: S, assumed: Collection[str] = ()) -> dict[str, Any]:
        return {}

    def problems(self, subject: S, assumed: Collection[str] = ()) -> list[Problem]:
        """What to run for it."""
        return [subject] if isinstance(subject, Problem) else []

    def explain(self, subject: S, attempt: Attempt, environment: Environment) -> list[Finding]:
        """The causes of a failure whose subject is no `Problem`, the most basic first."""
        return []

    def unlogged_faults(self, subject: S, confirmed: bool, environment: Environment) -> list[Finding]:
        """What must have stopped it although no error is logged. `confirmed` means that a status says it ran."""
        return []

    def completed_by(self, subject: S, marks: Collection[Hashable]) -> Subject:
        """The subject with what other calls of the same log add to it. Its reader left those marks."""
        return subject

    def owner(self, part: S, others: Iterable[Subject]) -> Problem | None:
        """Which of the log's subjects a refused descriptor belongs to."""
        return None

    def may_be(self, logged: S, said: Subject) -> bool:
        """Whether a message without sizes, about `said`, can be about this logged subject, which is no `Problem`."""
        return False

    def hooked(self, description: Mapping[str, Any]) -> list[Subject]:
        """The passes of a layer as `hooks/operators.py` describes it."""
        return []

    def layer_of(self, subject: S) -> Hashable:
        """What a logged pass and a hooked layer have in common if they are the same. None if it cannot be told."""
        return None

    def in_users_terms(self, logged: S, layers: Sequence[Subject]) -> Subject:
        """The logged pass as the layers that made it would say it."""
        return logged

    def ways_out(self, subject: S, finding: Finding) -> list[Fix]:
        """Fixes that cannot be tried here, such as a framework's switch. They follow those that were."""
        return []


class RunnableOperation(Operation[S], Generic[S, P]):
    """One that can also be run, as a `Problem`."""

    step_calls: ClassVar[Mapping[str, str]] = {}  # cuDNN's function for each step that its task takes
    engine_can_be_chosen = True  # a framework's user can avoid one engine, so naming a right one is fix enough
    rules_notice: str | None = None  # for a report in which rules answered in place of a GPU
    checks_values = True  # whether it has a reference
    needs_nvrtc = False  # all of its engines are compiled at run time

    def assumptions(self, problem: P) -> str:
        """What a run takes for values that a log does not have, as in "full sequence lengths"."""
        return ""

    def pass_title(self, problem: P) -> str:
        """As in "wrong values in the forward pass"."""
        return self.noun

    def result_name(self, problem: P, check: Check) -> str:
        return next(iter(check.damaged_tensors), "result")

    def obstacles(self, problem: P, api: str, environment: Environment) -> list[Finding]:
        """What is known to stop it, the most basic first. They explain a refusal, and never overrule cuDNN."""
        return []

    def pitfalls(self, problem: P) -> list[Finding]:
        """What cuDNN accepts and then gets wrong by the caller's fault."""
        return []

    def variations(self, problem: P) -> list[Candidate]:
        """Single changes to try on a failure that no rule explains."""
        return []

    def answer_unasked(self, problem: P, api: str, environment: Environment, on_gpu: bool) -> Attempt | None:
        """The outcome where cuDNN must not be asked at all."""
        return None

    def by_rules(self, problem: P, api: str, environment: Environment) -> Attempt:
        """The outcome where cuDNN cannot be asked."""
        reason = "this cuDNN cannot answer for it without a GPU"
        return Attempt(api, "skipped", problem.pinned, environment.cudnn_version, by="rules", reason=reason)

    def amended(self, problem: P, attempt: Attempt) -> Attempt:
        """cuDNN's answer for a described device, with what that kind of query cannot see."""
        return attempt

    def is_blocked(self, problem: P, attempt: Attempt, environment: Environment) -> bool:
        """Whether PyTorch passes over this engine."""
        return False

    def why_uninformative(self, problem: P) -> str:
        return "the right result is nearly all zeros"

    def cause_of_fault(self, problem: P, attempt: Attempt) -> Finding | None:
        """Where wrong values or a crash are not the engine's fault."""
        return None

    def cause_of_refusal(self, problem: P, attempt: Attempt) -> Finding | None:
        """From cuDNN's reason, where there is no obstacle."""
        return None

    def advice(self, case: Case, problem: P, found: Sequence[Finding], environment: Environment) -> list[Finding]:
        """What to say whether it ran or not. An error among these is the root of the findings so far."""
        return []

    def faults_of_execution(self, problem: P) -> list[Finding]:
        """What the arguments of a logged execution show to be wrong, though it returned SUCCESS."""
        return []

    def input_sizes(self, problem: P) -> InputSizes | None:
        return None

    def against_replanning(self, padding: str, multiples: Mapping[str, int], tuned: bool) -> list[Fix]:
        """For sizes that keep changing. `padding` says in words to pad each to its multiple."""
        return [Fix(padding)]

    def has_known_fault(self, subject: S, fault: Mapping[str, Any], attempt: Attempt) -> bool:
        """For a row of its own data/known_faults.toml that applies to this version and GPU."""
        return False

    def out_of_memory(self, problem: P, finding: Finding, available: int) -> None:
        """Adds details and candidates, for tensors that must fit in `available` bytes."""

    def scaled_down(self, problem: P, share: float) -> list[Candidate]:
        """Changes that need only this share of the workspace."""
        return []

    def relaxations(self, problem: P) -> list[Candidate]:
        """Changes to settings that rule out every engine."""
        return []

    def detours(self, problem: P, culprit: Attempt) -> list[Candidate]:
        """Changes to try where no other engine gives the right values."""
        return self.variations(problem)

    def blocking(self, problem: P, culprit: Attempt, fix: Fix) -> Fix:
        """The fix that names a right engine, with how to keep a framework from the wrong one."""
        return fix

    def timed_part(self, problem: P) -> P:
        """The problem without what frameworks do with kernels of their own."""
        return problem

    def alternatives(self, problem: P, environment: Environment) -> list[Alternative]:
        """Changes to the layer that are worth timing. The problem is not pinned."""
        return []

    def tuning(self, problem: P, candidate: Candidate, used: Attempt, faster: Attempt, rank: int | None) -> Candidate:
        """The candidate that pins a faster engine, with how a framework gets there. `rank` is the heuristics'."""
        return candidate

    def pinning(self, problem: P, attempt: Attempt) -> str:
        """How a caller of cuDNN chooses this engine."""
        return f"take the heuristics' result whose CUDNN_ATTR_ENGINE_GLOBAL_INDEX is {attempt.id}"


class Size(NamedTuple):
    """One number of a problem that the shrinker can lower."""

    name: str
    simplest: int
    get: Callable[[Any], int]
    set: Callable[[Any, int], Any]
    paired: bool = False  # it must agree with another, so it can reach its simplest and still be half of a fault
    step: int = 1  # only its multiples are valid


class LayerOperation(RunnableOperation[S, P], ABC):
    """One that users also describe with flags, so that it has a command, suites, shrinking and hunting."""

    passes_in_all: int
    all_passes: str  # as in "all three passes ran"
    no_pass: str  # as in "none of the three passes ran"

    @abstractmethod
    def elements(self, problem: P) -> int: ...

    @abstractmethod
    def sizes(self, problem: P) -> list[Size]:
        """Those that save the most come first."""

    @abstractmethod
    def plainer(self, problem: P) -> dict[str, P]:
        """The problem with one setting at its default, by the setting's name. Only those that are not already."""

    @abstractmethod
    def swapped(self, problem: P) -> dict[str, P]:
        """Settings of which no value is simpler than another, each with another value."""

    @abstractmethod
    def random_problem(self, random: Random, fixed: Mapping[str, object], environment: Environment) -> P:
        """A small valid one, which keeps the `fixed` options."""

    @abstractmethod
    def built_in_suite(self, environment: Environment) -> list[Layer]: ...

    @abstractmethod
    def smoke_test(self, environment: Environment) -> list[P]:
        """What `doctor` runs."""

    @abstractmethod
    def program(self, language: str, problem: P, attempt: Attempt, about: list[str]) -> str:
        """A repro in "c" or "torch". `about` are the lines of its opening comment."""

    def kept_by_pytorch(self, problem: P, environment: Environment) -> list[str]:
        """Why the environment's PyTorch would use another kernel, as far as the problem shows it."""
        return []

    def faults_of_view(self, name: str, tensor: Tensor, offset: int) -> list[Finding]:
        """What is wrong with an input as a framework passes it, `offset` bytes after an aligned address."""
        return []

    def builds_slowly(self, problem: P) -> bool:
        """Whether cuDNN is likely to compile an engine for it, so that several workers should start with it."""
        return False
