"""Searches for problems that cuDNN gets wrong: every engine on random cases, in several workers at once."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random
from threading import Lock

from cudnndiag.commands.conclude import conclude
from cudnndiag.core.kinds import WITH_COMMANDS
from cudnndiag.core.progress import Progress, no_progress
from cudnndiag.core.results.diagnosis import Diagnosis, NothingDone, OfHunt
from cudnndiag.core.results.evidence import FAULTS, Case, Environment
from cudnndiag.core.results.finding import merged
from cudnndiag.core.settings import Settings
from cudnndiag.core.subjects import LayerPass, Problem
from cudnndiag.core.words import plural
from cudnndiag.live.examine import blamed, diagnosis_in
from cudnndiag.live.launch import has_gpu, names_a_version
from cudnndiag.live.pool import pool_of, usual_jobs
from cudnndiag.live.prover import Prover
from cudnndiag.live.session import Session
from cudnndiag.live.shrinker import Shrinker, add_result
from cudnndiag.ops.registry import operation_of_kind, samples_of, simplifier_of
from cudnndiag.render.report import Report
from cudnndiag.rules.attempts.diagnose import findings_of
from cudnndiag.rules.attempts.numerics import kind_of

_SEARCH_SHARE = 0.7  # of the budget, once there is something to shrink in the rest
_LEAST_SHRINK_SECONDS = 5.0
_PROOF_SECONDS = 15.0
_WORKSPACE_LIMIT = 1 << 30
_TRIES_NEAR = 50


@dataclass
class _Group:
    """The failures of one kind, by one engine in one pass."""

    example: Case  # the smallest so far
    bytes: int
    count: int = 0
    shrinker: Shrinker | None = None


@dataclass
class _Hunt:
    kind: str
    seed: int
    near: Sequence[LayerPass]
    fixed: Mapping[str, object]
    seconds: float
    most_cases: int | None
    started: float = field(default_factory=time.monotonic)
    groups: dict[tuple[object, ...], _Group] = field(default_factory=dict)
    cases: int = 0
    verified: int = 0
    numbers: "count[int]" = field(default_factory=count)
    lock: Lock = field(default_factory=Lock)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    def search(self, session: Session) -> None:
        while self.spent < self.seconds * (_SEARCH_SHARE if self.groups and self.kind in WITH_COMMANDS else 1):
            number = next(self.numbers)
            if self.most_cases is not None and number >= self.most_cases:
                return
            problem = draw(self.kind, self.seed, number, self.near, self.fixed, session.environment)
            limit = problem.workspace_limit or _WORKSPACE_LIMIT
            limited = problem.but(workspace_limit=limit) if isinstance(problem, LayerPass) else problem
            self._note(problem, session.run(limited, every=True))

    def _note(self, problem: Problem, case: Case) -> None:
        with self.lock:
            self.cases += 1
            self.verified += sum(attempt.verified for attempt in case.attempts)
            for attempt in case.having(*FAULTS):
                pinned = problem.through(str(attempt.api), attempt.id, attempt.knobs)
                example = Case(pinned, [attempt], "failed", executions=1)
                engine = attempt.api or "", attempt.id or 0, attempt.step or ""
                operation = problem.pass_ or " ".join(attempt.check.damaged_tensors if attempt.check else ())
                key = problem.kind, operation, *engine, kind_of(attempt)
                group = self.groups.setdefault(key, _Group(example, problem.bytes))
                group.count += 1
                if problem.bytes < group.bytes:
                    group.example, group.bytes = example, problem.bytes

    def shrink(self, session: Session, jobs: int) -> None:
        while True:
            with self.lock:
                # A graph has no sizes to lower, so the smallest that was drawn stands for its kind.
                layers = (group for group in self.groups.values() if isinstance(group.example.conv, LayerPass))
                waiting = [group for group in layers if group.shrinker is None]
                if not waiting:
                    return
                rounds = -(-len(waiting) // jobs)
                seconds = max(self.seconds - self.spent, _LEAST_SHRINK_SECONDS) / rounds
                shrinker = waiting[0].shrinker = Shrinker(session, waiting[0].example, seconds, no_progress)
            shrinker.shrink()


def hunt(
    settings: Settings,
    seconds: float,
    seed: int,
    near: Sequence[LayerPass] = (),
    fixed: Mapping[str, object] | None = None,
    jobs: int | None = None,
    most_cases: int | None = None,
    progress: Progress = no_progress,
    kind: str = WITH_COMMANDS[0],
) -> Report:
    state = _Hunt(near[0].kind if near else kind, seed, near, fixed or {}, seconds, most_cases)
    return conclude(_diagnosis(state, settings, jobs, progress))


def _diagnosis(state: _Hunt, settings: Settings, jobs: int | None, progress: Progress) -> Diagnosis:
    def tick() -> None:
        found = f"{plural(state.cases, 'case')}, {plural(len(state.groups), 'kind')} of failure"
        progress(found, state.spent, state.seconds)

    if names_a_version(settings) and not has_gpu(settings):
        settings = replace(settings, cudnn=None)  # saying so needs no download
    with Session(settings) as session:
        if session.failure or not session.on_gpu:
            return replace(diagnosis_in(session, NothingDone.NO_GPU_TO_HUNT_ON, [], []), notices=[])
        size = jobs or usual_jobs(session)
        try:
            with pool_of(session, size) as workers:
                workers.work(state.search, tick)
                workers.work(lambda each: state.shrink(each, size), tick)
        except KeyboardInterrupt:
            return _results(session, state, interrupted=True)
        return _results(session, state, interrupted=False)


def _results(session: Session, state: _Hunt, interrupted: bool) -> Diagnosis:
    groups = [state.groups[key] for key in sorted(state.groups, key=str)]
    cases = [group.example for group in groups]
    findings = findings_of(cases, session.environment)
    try:
        if not interrupted:
            Prover(session, _PROOF_SECONDS).prove(findings)
    except KeyboardInterrupt:
        interrupted = True
        session.worker.stop()
    topic = OfHunt(operation_of_kind(state.kind).wording.noun, state.cases, len(groups), state.spent, state.seed)
    diagnosis = diagnosis_in(session, topic, cases, findings)
    diagnosis.basis.compared = state.verified
    for group in groups:
        finding = next(each for each in findings if each.cases[0] is group.example)
        finding.count = group.count
        if group.shrinker:
            add_result(diagnosis, finding, group.shrinker, session.settings.words())
    diagnosis.findings = merged(findings) if interrupted else blamed(merged(findings), session)
    diagnosis.interrupted = interrupted
    return diagnosis


def draw(
    kind: str, seed: int, number: int, near: Sequence[LayerPass], fixed: Mapping[str, object], environment: Environment
) -> Problem:
    """`fixed` are options that every case keeps. With `near`, those problems come first, and then changes to them."""
    # It depends only on the seed and the number, so that any worker draws the same ones.
    random = Random(f"{seed}/{number}")
    if near:
        return near[number].unpinned() if number < len(near) else _near(random, random.choice(near))
    return samples_of(kind).random_problem(random, fixed, environment)


def _near(random: Random, problem: LayerPass) -> LayerPass:
    sizes = simplifier_of(problem.kind).sizes(problem)
    for _ in range(_TRIES_NEAR):
        changed = problem.unpinned()
        for size in random.sample(sizes, random.randint(1, 3)):
            value, step = size.get(changed), size.step
            choices = value - step, value + step, value // 2 // step * step, value * 2, size.simplest
            changed = size.set(changed, max(size.simplest, random.choice(choices)))
        if changed.well_formed:
            return changed
    return problem.unpinned()
