"""Searches for problems that cuDNN gets wrong: every engine on random cases, in several workers at once."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from threading import Lock

from cudnndiag.core.results.evidence import FAULTS, Case
from cudnndiag.core.results.finding import Finding, merged
from cudnndiag.core.results.report import Progress, Report, no_progress
from cudnndiag.core.results.verdict import conclude
from cudnndiag.core.settings import Settings
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import plural
from cudnndiag.live.examine import blamed, report_on
from cudnndiag.live.prover import Prover
from cudnndiag.live.random_cases import draw
from cudnndiag.live.session import Session
from cudnndiag.live.shrinking.shrinker import Shrinker, add_result
from cudnndiag.live.workers.pool import pool_of, usual_jobs
from cudnndiag.ops.registry import WITH_COMMANDS, layer_named
from cudnndiag.rules.attempts.diagnose import findings_of
from cudnndiag.rules.attempts.numerics import kind_of

_SEARCH_SHARE = 0.7  # of the budget, once there is something to shrink in the rest
_LEAST_SHRINK_SECONDS = 5.0
_PROOF_SECONDS = 15.0
_WORKSPACE_LIMIT = 1 << 30


@dataclass
class _Group:
    """The failures of one kind, by one engine in one pass."""

    example: Case
    count: int = 0
    shrinker: Shrinker | None = None


@dataclass
class _Hunt:
    kind: str
    seed: int
    near: Sequence[Problem]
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
        while self.spent < self.seconds * (_SEARCH_SHARE if self.groups else 1):
            number = next(self.numbers)
            if self.most_cases is not None and number >= self.most_cases:
                return
            problem = draw(self.kind, self.seed, number, self.near, self.fixed, session.environment)
            limited = problem.but(workspace_limit=problem.workspace_limit or _WORKSPACE_LIMIT)
            self._note(problem, session.run(limited, every=True))

    def _note(self, problem: Problem, case: Case) -> None:
        with self.lock:
            self.cases += 1
            self.verified += sum(attempt.verified for attempt in case.attempts)
            for attempt in case.having(*FAULTS):
                pinned = problem.through(str(attempt.api), attempt.id, attempt.knobs)
                example = Case(pinned, [attempt], "failed", executions=1)
                key = (
                    problem.kind,
                    problem.pass_,
                    attempt.api or "",
                    attempt.id or 0,
                    attempt.step or "",
                    kind_of(attempt),
                )
                group = self.groups.setdefault(key, _Group(example))
                group.count += 1
                elements = layer_named(problem.kind).elements
                if elements(problem) < elements(group.example.subject):
                    group.example = example

    def shrink(self, session: Session, jobs: int) -> None:
        while True:
            with self.lock:
                waiting = [group for group in self.groups.values() if group.shrinker is None]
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
    near: Sequence[Problem] = (),
    fixed: Mapping[str, object] | None = None,
    jobs: int | None = None,
    most_cases: int | None = None,
    progress: Progress = no_progress,
    kind: str = WITH_COMMANDS[0],
) -> Report:
    state = _Hunt(near[0].kind if near else kind, seed, near, fixed or {}, seconds, most_cases)

    def tick() -> None:
        progress(f"{plural(state.cases, 'case')}, {plural(len(state.groups), 'kind')} of failure", state.spent, seconds)

    with Session(settings) as session:
        if session.failure or not session.on_gpu:
            report = report_on(session, [], [])
            report.notices = []
            report.summary = report.summary or "there is no GPU, and only running shows wrong values"
            return report
        size = jobs or usual_jobs(session)
        try:
            with pool_of(session, size) as workers:
                workers.work(state.search, tick)
                workers.work(lambda each: state.shrink(each, size), tick)
        except KeyboardInterrupt:
            return _report(session, state, interrupted=True)
        return _report(session, state, interrupted=False)


def _report(session: Session, state: _Hunt, interrupted: bool) -> Report:
    groups = [state.groups[key] for key in sorted(state.groups, key=str)]
    cases = [group.example for group in groups]
    findings: list[Finding] = findings_of(cases, session.environment)
    try:
        if not interrupted:
            Prover(session, _PROOF_SECONDS).prove(findings)
    except KeyboardInterrupt:
        interrupted = True
        session.worker.stop()
    report = report_on(session, cases, findings)
    report.basis.compared = state.verified
    for group in groups:
        finding = next(each for each in findings if each.cases[0] is group.example)
        finding.count = group.count
        if group.shrinker:
            add_result(report, finding, group.shrinker, session.settings.words())
    report.findings, report.interrupted = (
        merged(findings) if interrupted else blamed(merged(findings), session),
        interrupted,
    )
    effort = f"{plural(state.verified, 'right result')}, {state.spent:.0f} s, seed {state.seed}"
    done = f"{plural(state.cases, layer_named(state.kind).noun)} ({effort})"
    found = f"{plural(len(groups), 'kind')} of failure" if groups else "no failure"
    report.summary = f"{'interrupted; ' * interrupted}{found} in {done}"
    return conclude(report)
