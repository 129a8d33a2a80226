"""What is bisected, a suite or a program, and how it behaves with one cuDNN."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from cudnndiag.commands.bisect.lineup import AtHand
from cudnndiag.commands.run import diagnosis_of_watched
from cudnndiag.core.progress import no_progress
from cudnndiag.core.results.bisection import CANNOT_RUN_HERE, Behaviour, Observation
from cudnndiag.core.results.diagnosis import Diagnosis
from cudnndiag.core.results.evidence import FAULTS, Case
from cudnndiag.core.results.finding import Finding, errors_in
from cudnndiag.core.results.timing import LEAST_GAIN_MS, milliseconds
from cudnndiag.core.results.verdict import verdict_of
from cudnndiag.core.settings import Settings
from cudnndiag.core.subjects import Problem
from cudnndiag.core.suites import Suite
from cudnndiag.core.words import listing
from cudnndiag.install.programs import ProgramFacts
from cudnndiag.live.launch import obstacle_to_predicting
from cudnndiag.live.replay import Depth
from cudnndiag.live.session import Session
from cudnndiag.live.speed.measure import time_in_turns
from cudnndiag.ops.registry import has_reference, operation_of
from cudnndiag.render.secrets import without_secrets
from cudnndiag.rules.attempts.diagnose import diagnose
from cudnndiag.rules.programs.suspects import OF_VALUES
from cudnndiag.watch.endings import ending_of
from cudnndiag.watch.repeatable_input import RepeatableInput
from cudnndiag.watch.swap import Swap
from cudnndiag.watch.watching import HookSettings, Watched, watch

_OF_FAULTS = {"wrong": "gives wrong values", "crashed": "crashes", "timeout": "hangs"}
_STANDARD_ERROR = 2
_NOISE_OF_A_PROGRAM_MS = 200


class Criteria(NamedTuple):
    """The flags that make more count as bad."""

    verify: bool
    every: bool
    speed: bool
    limit: float | None = None  # the seconds after which a program counts as hung


class Question(NamedTuple):
    """One pass, as it is put to every release."""

    title: str
    problem: Problem
    every: bool


class Workload(Protocol):
    def obstacle(self, number: tuple[int, ...]) -> str | None:
        """Why that version cannot answer."""

    def observe(self, cudnn: AtHand, keys: Collection[str]) -> Observation:
        """With any `keys`, only those need be run."""

    def title(self, key: str) -> str: ...

    def question(self, key: str, cudnn: AtHand) -> Question | None:
        """The pass that failed with that cuDNN."""

    def diagnosis(self, cudnn: AtHand) -> Diagnosis | None:
        """Of its last run with that cuDNN."""


def question_of(name: str | None, problem: Problem, every: bool) -> Question:
    """An engine's number means another kernel in another release, so every engine is asked in its place."""
    operation = operation_of(problem)
    title = f"the {operation.pass_title(problem)} of {name or operation.wording.outline(problem)}"
    if problem.engine is not None:
        return Question(title, problem.through("graph"), True)
    return Question(title, problem, every and problem.pinned is None)


def behaviour_of(case: Case, session: Session) -> Behaviour:
    if faults := case.having(*FAULTS):
        # An engine that is wrong on one run may crash on the next.
        return Behaviour("fails", _OF_FAULTS[faults[0].outcome], "hang" if faults[0].outcome == "timeout" else "values")
    if case.verdict == "ok":
        return Behaviour("works", "gives the right values" if session.on_gpu else "is predicted to run")
    if case.working and session.on_gpu and not has_reference(case.conv):
        return Behaviour("works", "runs (values not checked)")
    cause = next(iter(diagnose(case, session.environment)), None)
    if case.verdict == "undetermined" or (cause and cause.category == "env"):
        return Behaviour("unknown", f"could not be judged: {cause.message}" if cause else "could not be judged")
    if cause and cause.category == "alloc":
        return Behaviour("fails", "lacks memory", "memory")
    return Behaviour("fails", "is refused" if session.on_gpu else "is predicted to be refused", "refusal")


class SuiteWorkload:
    def __init__(self, suite: Suite, settings: Settings, criteria: Criteria) -> None:
        """What the suite expects of a case is left aside, since it was written down for one release."""
        passes = ((layer.name, problem) for layer in suite.layers for problem in layer.problems)
        self._questions = {str(at): question_of(*each, criteria.every) for at, each in enumerate(passes)}
        self._settings, self._speed = settings, criteria.speed

    def obstacle(self, number: tuple[int, ...]) -> str | None:
        return obstacle_to_predicting(number, self._settings)

    def observe(self, cudnn: AtHand, keys: Collection[str]) -> Observation:
        asked = {key: each for key, each in self._questions.items() if key in keys or not keys}
        with Session(replace(self._settings, cudnn=cudnn.name)) as session:
            if session.failure:
                return dict.fromkeys(
                    asked, Behaviour("unknown", f"cannot run: {session.failure.message}", CANNOT_RUN_HERE)
                )
            return {key: self._behaviour(question, session) for key, question in asked.items()}

    def _behaviour(self, question: Question, session: Session) -> Behaviour:
        seen = behaviour_of(session.run(question.problem, question.every), session)
        timing = time_in_turns([(session, question.problem)])[0] if self._speed and seen.kind == "works" else None
        if timing is None:
            return seen
        noise = max(LEAST_GAIN_MS, 4 * timing.spread_ms)
        return Behaviour("works", f"takes {milliseconds(timing.median_ms)}", "", timing.median_ms, noise)

    def title(self, key: str) -> str:
        return self._questions[key].title

    def question(self, key: str, cudnn: AtHand) -> Question:
        return self._questions[key]

    def diagnosis(self, cudnn: AtHand) -> None:
        return None


class ProgramWorkload:
    def __init__(self, words: Sequence[str], facts: ProgramFacts, settings: Settings, criteria: Criteria) -> None:
        self._words, self._facts, self._settings, self._criteria = words, facts, settings, criteria
        self._diagnoses: dict[str, Diagnosis] = {}
        self._given = RepeatableInput(words)

    def obstacle(self, number: tuple[int, ...]) -> str | None:
        majors = self._facts.majors
        if majors and number[0] not in majors:
            return f"the program needs cuDNN {listing(sorted(majors), 'or')}, and cannot load cuDNN {number[0]}"
        return None

    def observe(self, cudnn: AtHand, keys: Collection[str]) -> Observation:
        swap = Swap(cudnn.copy, cudnn.name, self._facts)
        hook, limit = HookSettings(self._criteria.verify), self._criteria.limit
        watched = watch(self._words, _STANDARD_ERROR, None, hook, swap, self._given.for_a_run(), limit)
        if watched.was_signalled:
            raise KeyboardInterrupt
        depth = Depth.EVERY_ENGINE if self._criteria.every else Depth.USED_ENGINES
        diagnosis = self._diagnoses[cudnn.version] = diagnosis_of_watched(watched, self._settings, depth, no_progress)
        if diagnosis.interrupted:
            raise KeyboardInterrupt
        if watched.timed_out:
            diagnosis.findings = []  # they would explain our own signal
        return {"program": self._behaviour(watched, diagnosis)}

    def _behaviour(self, watched: Watched, diagnosis: Diagnosis) -> Behaviour:
        verdict = verdict_of(diagnosis)
        if diagnosis.basis.voided_by:
            return Behaviour("unknown", f"could not be judged: {diagnosis.basis.voided_by.message}")
        if watched.timed_out:
            return Behaviour("fails", f"hangs, and was ended after {self._criteria.limit:g} s", "hang")
        if errors := errors_in(diagnosis.findings):
            return Behaviour("fails", f"fails: {errors[0].message}", _fault_of(errors[0]))
        if watched.code or verdict == "failed":
            ending = ending_of(watched)
            return Behaviour("fails", without_secrets(ending.words), ending.key)
        own = diagnosis.own_values
        if self._criteria.verify and verdict != "ok" and not (own and own.complete):
            return Behaviour("unknown", "could not be judged: its values were not all verified")
        if self._criteria.speed:
            time_ms = 1000 * watched.seconds
            return Behaviour("works", f"takes {milliseconds(time_ms)}", "", time_ms, _NOISE_OF_A_PROGRAM_MS)
        return Behaviour("works", "exits with 0")

    def title(self, key: str) -> str:
        return "the program"

    def question(self, key: str, cudnn: AtHand) -> Question | None:
        errors = errors_in(self.diagnosis(cudnn).findings)[:1]
        cases = [case for finding in errors for case in finding.cases if case.to_replay]
        if not cases:
            return None
        return question_of(None, cases[0].to_replay[0], every=errors[0].code in OF_VALUES)

    def diagnosis(self, cudnn: AtHand) -> Diagnosis:
        return self._diagnoses[cudnn.version]


def _fault_of(finding: Finding) -> str:
    """Without engines and the finer statuses, which change between releases."""
    operations = [(case.conv.kind, case.conv.pass_) for case in finding.cases[:1]]
    if finding.code in OF_VALUES:
        return f"values {operations}"
    status = "_".join((finding.status or "").split("_")[:4]) if finding.category == "undetermined" else ""
    return f"{finding.code} {status} {operations}"
