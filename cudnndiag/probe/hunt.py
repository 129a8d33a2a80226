"""Searches for convolutions that cuDNN gets wrong: every engine on random cases, in several workers at once."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from threading import Lock

from cudnndiag.model import simplify
from cudnndiag.model.conv import Conv
from cudnndiag.model.draw import draw
from cudnndiag.model.evidence import FAULTS, Case
from cudnndiag.model.finding import Finding, merged
from cudnndiag.model.report import Progress, Report, no_progress
from cudnndiag.model.settings import Settings
from cudnndiag.model.words import plural
from cudnndiag.probe.examine import blamed, report_on
from cudnndiag.probe.fixes import Prover
from cudnndiag.probe.minimize import Shrinker, add_result
from cudnndiag.probe.session import Session
from cudnndiag.rules.diagnose import findings_of
from cudnndiag.rules.dtype import FIRST_WITH_BF16
from cudnndiag.rules.numerics import kind_of

_SEARCH_SHARE = 0.7  # of the budget, once there is something to shrink in the rest
_LEAST_SHRINK_SECONDS = 5.0
_MOST_JOBS = 8
_WORKSPACE_LIMIT = 1 << 30
_MEMORY_PER_JOB = 3 << 30


@dataclass
class _Group:
    """The failures of one kind, by one engine in one pass."""

    example: Case
    count: int = 0
    shrinker: Shrinker | None = None


@dataclass
class _Hunt:
    seed: int
    near: Sequence[Conv]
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
        if session.failure:  # a further worker that found no memory; the others go on
            return
        has_bf16 = (session.environment.sm or 0) >= FIRST_WITH_BF16
        while self.spent < self.seconds * (_SEARCH_SHARE if self.groups else 1):
            number = next(self.numbers)
            if self.most_cases is not None and number >= self.most_cases:
                return
            conv = draw(self.seed, number, self.near, self.fixed, has_bf16)
            self._note(
                conv, session.run(conv.but(workspace_limit=conv.workspace_limit or _WORKSPACE_LIMIT), every=True)
            )

    def _note(self, conv: Conv, case: Case) -> None:
        with self.lock:
            self.cases += 1
            self.verified += sum(attempt.verified for attempt in case.attempts)
            for attempt in case.having(*FAULTS):
                pinned = conv.through(str(attempt.api), attempt.id, attempt.knobs)
                example = Case(pinned, [attempt], "failed", executions=1)
                key = (conv.pass_, attempt.api or "", attempt.id or 0, attempt.step or "", kind_of(attempt))
                group = self.groups.setdefault(key, _Group(example))
                group.count += 1
                if isinstance(group.example.conv, Conv) and simplify.elements(conv) < simplify.elements(
                    group.example.conv
                ):
                    group.example = example

    def shrink(self, session: Session, groups: list[_Group]) -> None:
        for position, group in enumerate(groups):
            seconds = max(self.seconds - self.spent, _LEAST_SHRINK_SECONDS) / (len(groups) - position)
            group.shrinker = Shrinker(session, group.example, seconds, no_progress)
            group.shrinker.shrink()


def _default_jobs(session: Session) -> int:
    """Compiling engines takes most of the time, and that is the CPU's work."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(_MOST_JOBS, cores, (session.environment.memory_free or 0) // _MEMORY_PER_JOB))


def _await(futures: list[Future[None]], tick: Callable[[], None]) -> None:
    while wait(futures, timeout=0.2).not_done:
        tick()
    for future in futures:
        future.result()


def hunt(
    settings: Settings,
    seconds: float,
    seed: int,
    near: Sequence[Conv] = (),
    fixed: Mapping[str, object] | None = None,
    jobs: int | None = None,
    most_cases: int | None = None,
    progress: Progress = no_progress,
) -> Report:
    state = _Hunt(seed, near, fixed or {}, seconds, most_cases)
    with ExitStack() as cleanup:
        first = cleanup.enter_context(Session(settings))
        if first.failure or not first.on_gpu:
            report = report_on(first, [], [], "undetermined")
            report.notices, report.summary = (
                [],
                report.summary or "there is no GPU, and only running shows wrong values",
            )
            return report
        sessions = [
            first,
            *(cleanup.enter_context(Session(settings)) for _ in range((jobs or _default_jobs(first)) - 1)),
        ]
        pool = cleanup.enter_context(ThreadPoolExecutor(len(sessions)))
        for session in sessions:
            cleanup.callback(session.worker.stop)  # before the pool waits for its threads

        def tick() -> None:
            progress(
                f"{plural(state.cases, 'case')}, {plural(len(state.groups), 'kind')} of failure", state.spent, seconds
            )

        interrupted = False
        try:
            _await([pool.submit(state.search, session) for session in sessions], tick)
            usable = [session for session in sessions if not session.failure]
            groups = list(state.groups.values())
            _await([pool.submit(state.shrink, each, groups[at :: len(usable)]) for at, each in enumerate(usable)], tick)
        except KeyboardInterrupt:
            interrupted = True
            for session in sessions:
                session.worker.stop()
            pool.shutdown()
        return _report(first, state, interrupted)


def _report(session: Session, state: _Hunt, interrupted: bool) -> Report:
    groups = [state.groups[key] for key in sorted(state.groups, key=str)]
    cases = [group.example for group in groups]
    findings: list[Finding] = findings_of(cases, session.environment)
    if not interrupted:
        Prover(session).prove(findings, cases)
    verdict = "failed" if groups else "ok" if state.verified and not interrupted else "undetermined"
    report = report_on(session, cases, findings, verdict)
    for index, group in enumerate(groups):
        finding = next(each for each in findings if each.convolutions[0] == index)
        finding.count = group.count
        if group.shrinker:
            add_result(report, finding, group.shrinker, session.settings.words())
    report.findings, report.interrupted = (
        merged(findings) if interrupted else blamed(merged(findings), session),
        interrupted,
    )
    effort = f"{plural(state.verified, 'right result')}, {state.spent:.0f} s, seed {state.seed}"
    done = f"{plural(state.cases, 'convolution')} ({effort})"
    found = f"{plural(len(groups), 'kind')} of failure" if groups else "no failure"
    report.summary = f"{'interrupted; ' * interrupted}{found} in {done}"
    return report
