"""Runs a suite in one session, and holds each case against what was expected of it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from operator import length_hint

from cudnndiag.core.kinds import WITH_COMMANDS
from cudnndiag.core.progress import Progress
from cudnndiag.core.results.diagnosis import Diagnosis, NothingDone, OfSuite
from cudnndiag.core.results.evidence import FAULTS, Case, Replay
from cudnndiag.core.results.finding import Finding, errors_in, merged
from cudnndiag.core.results.verdict import counts_as, worst
from cudnndiag.core.subjects import Problem
from cudnndiag.core.suites import Layer
from cudnndiag.live.examine import blamed, diagnosis_in
from cudnndiag.live.pool import pool_of, usual_jobs
from cudnndiag.live.prover import Prover
from cudnndiag.live.session import NAME_A_TARGET, Session
from cudnndiag.ops.logged_graphs import likeness_of
from cudnndiag.ops.registry import has_reference, operation_of, samples_of
from cudnndiag.rules.attempts import known_faults
from cudnndiag.rules.attempts.diagnose import findings_of
from cudnndiag.rules.offers import offer_untested
from cudnndiag.rules.upgrades.baseline import Baseline

# Tracing and proving cost many times a run, and of a thousand failures the first ones tell the story.
_MOST_INVESTIGATED = 20
_MOST_JOBS = 5  # more gain nothing, since the driver makes and frees their contexts one at a time


class _SuiteRun:
    def __init__(self, session: Session, every: bool, baseline: Baseline | None, trace_all: bool) -> None:
        self._session, self._every, self._baseline, self._trace_all = session, every, baseline, trace_all
        self._investigated = 0

    def case(self, session: Session, problem: Problem, layer: Layer) -> Case:
        started = time.monotonic()
        case = session.run(problem, self._every, traced=self._trace_all)
        surprise = case.verdict == "failed" and layer.expect == "ok" and not self._is_excused(case)
        if surprise and not self._trace_all and not case.having("timeout") and self._investigated < _MOST_INVESTIGATED:
            self._investigated += 1
            traced = session.run(problem, self._every, timed=self._every, traced=True)
            case = traced if traced.verdict == "failed" else case  # a failure that comes and goes is still one
        if case.having("ok") and not case.having(*FAULTS) and not has_reference(problem):
            case.replayed = Replay.RAN
            case.replay_remark = f"assuming {operation_of(problem).wording.assumptions(problem)}"
        case.name, case.expected, case.seconds = layer.name, layer.expect, time.monotonic() - started
        return case

    def _is_excused(self, case: Case) -> bool:
        return self._baseline is not None and self._baseline.excuses(case, self._session.environment)

    def judge(self, layer: Layer, own: list[Case]) -> list[Finding]:
        if layer.places:
            for case, problem in zip(own, layer.problems, strict=True):
                case.where = list(layer.places[problem])
        findings = findings_of([case for case in own if case.attempts], self._session.environment)
        findings += [finding for case in own for finding in self._faults_of_likeness(case)]
        if layer.expect == "ok":
            for case in own:
                case.as_expected = None if case.verdict == "undetermined" else case.verdict == "ok"
        else:
            findings += self._against_expectation(layer, own, findings)
        for case in own:
            case.in_baseline = case.as_expected is False and self._is_excused(case)
        for finding in findings:
            case = finding.cases[0]
            foreseen = case.as_expected and (finding.severity == "error" or finding.code == layer.expect)
            if foreseen or (case.in_baseline and finding.severity != "note"):
                finding.severity = "note"
                finding.details.append("This is as the suite expects." if foreseen else "The baseline has this too.")
        return findings

    def _faults_of_likeness(self, case: Case) -> list[Finding]:
        """A graph that is an attention with more in it still has attention's known faults."""
        likeness = likeness_of(case.conv) if case.attempts and isinstance(case.conv, Problem) else None
        found = known_faults.matches(replace(case, conv=likeness), self._session.environment) if likeness else ()
        return [replace(finding, cases=[case]) for finding in found]

    def _against_expectation(self, layer: Layer, own: list[Case], findings: list[Finding]) -> list[Finding]:
        """A layer fails, or shows a code, if any of its passes does."""
        verdict = worst(case.verdict for case in own)
        met = verdict == "failed" if layer.expect == "failed" else any(each.code == layer.expect for each in findings)
        # Expecting a warning does not excuse a failure of another kind.
        if met and layer.expect != "failed" and verdict == "failed":
            met = any(each.code == layer.expect for each in errors_in(findings))
        # Wrong values, a crash or a hang are excused only by their own code, and a hang not even by "failed".
        for case in own:
            named = any(each.code == layer.expect and each.concerns(case) for each in findings)
            unexcused = case.having("timeout") if layer.expect == "failed" else case.having(*FAULTS)
            met = met and (named or not unexcused)
        if not met and verdict == "undetermined":
            return []
        for case in own:
            case.as_expected = met
        if met:
            return []
        shown = next((each.code for each in errors_in(findings)), "no failure")
        wanted = "a failure" if layer.expect == "failed" else layer.expect
        return [Finding("unexpected-result", f"the suite expects {wanted}, but there is {shown}", cases=list(own))]


def _run_all(
    run: _SuiteRun, session: Session, layers: Sequence[Layer], results: list[list[Case]], jobs: int, progress: Progress
) -> bool:
    """Fills `results` as it goes, and says whether it got to the end."""
    places = [(row, column) for row, layer in enumerate(layers) for column in range(len(layer.problems))]
    if jobs > 1:  # those that compile engines should not be left for last
        slow = [layer.problems[0].builds_slowly for layer in layers]
        places.sort(key=lambda place: not slow[place[0]])
    waiting = iter(places)

    def job(own: Session) -> None:
        for row, column in waiting:  # one iterator, which the workers share
            results[row][column] = run.case(own, layers[row].problems[column], layers[row])

    try:
        with pool_of(session, jobs) as workers:
            workers.work(job, lambda: progress("checking", len(places) - length_hint(waiting), len(places)))
    except KeyboardInterrupt:
        return False
    return True


def run_suite(
    session: Session,
    layers: Sequence[Layer] | None,
    every: bool,
    baseline: Baseline | None,
    progress: Progress,
    trace_all: bool = False,
) -> Diagnosis:
    possible = not session.failure and (session.on_gpu or session.settings.target is not None)
    jobs = min(usual_jobs(session), _MOST_JOBS) if layers is None and not trace_all else 1
    if layers is None:
        layers = [layer for name in WITH_COMMANDS for layer in samples_of(name).built_in_suite(session.environment)]
    run = _SuiteRun(session, every, baseline, trace_all)
    results = [
        [Case(problem, name=layer.name, expected=layer.expect) for problem in layer.problems] for layer in layers
    ]
    interrupted = possible and not _run_all(run, session, layers, results, jobs, progress)
    cases = [case for own in results for case in own]
    findings = merged([each for layer, own in zip(layers, results, strict=True) for each in run.judge(layer, own)])
    try:
        if not interrupted:
            findings = blamed(findings, session, cases)
            Prover(session).prove(errors_in(findings)[:_MOST_INVESTIGATED])
    except KeyboardInterrupt:
        interrupted = True
        session.worker.stop()
    for finding in findings:
        if finding.severity != "note" and not finding.fixes:
            offer_untested(finding, [], session.environment, session.settings.words())
    diagnosis = diagnosis_in(session, _tally(cases), cases, findings)
    diagnosis.interrupted, diagnosis.every_attempt = interrupted, every
    if not possible and not session.failure:
        diagnosis.notices = [f"There is no NVIDIA driver. {NAME_A_TARGET}"]
        diagnosis.topic = NothingDone.NO_DRIVER
    return diagnosis


def _tally(cases: list[Case]) -> OfSuite:
    return OfSuite(
        as_expected=sum(bool(case.as_expected) for case in cases),
        not_as_expected=sum(counts_as(case) == "failed" for case in cases),
        in_baseline=sum(case.in_baseline for case in cases),
        undetermined=sum(case.as_expected is None and bool(case.attempts) for case in cases),
        not_run=sum(not case.attempts for case in cases),
    )
