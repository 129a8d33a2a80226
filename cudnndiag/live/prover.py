"""Tries the candidates of each finding, and keeps those that work."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from cudnndiag.core.results.evidence import Attempt, Case
from cudnndiag.core.results.finding import Candidate, Finding, Fix, Proof
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import size
from cudnndiag.live.session import Session
from cudnndiag.ops.registry import has_reference, operation_of
from cudnndiag.rules.attempts.diagnose import pinned_refusal
from cudnndiag.rules.attempts.numerics import ENGINE_FAULTS
from cudnndiag.rules.offers import MOST_FIXES, add_ways_out, fix_from, grouped, single_changes, with_attempt

_PROOFS = get_args(Proof)
_WORKSPACE_CODES = ("workspace-too-small", "workspace-too-large")
_MEMORY_CODES = ("out-of-memory", "workspace-too-large", "memory-unknown")


def _unverified_engines(problem: Problem, ran: list[Attempt]) -> list[Fix]:
    """For a graph without a reference, of which running is all that can be shown."""
    best = min(ran, key=lambda attempt: attempt.time_ms or 0, default=None)
    return [fix_from([with_attempt(problem, best, ", which ran here, values not checked")], "untested")] if best else []


class Prover:
    def __init__(self, session: Session, seconds: float | None = None) -> None:
        """No trial starts once `seconds` have passed, since trials of a hang would each wait out the timeout."""
        self._session = session
        self._deadline = time.monotonic() + (seconds or max(60.0, session.settings.timeout))
        self._trials: dict[tuple[Problem, bool], Case] = {}

    def prove(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.severity != "note":
                self._prove(finding)
            finding.candidates = []
            add_ways_out(finding)

    def _trial(self, problem: Problem, every: bool = False) -> Case:
        if (problem, every) not in self._trials:
            late = time.monotonic() > self._deadline
            self._trials[problem, every] = Case(problem) if late else self._session.run(problem, every, timed=every)
        return self._trials[problem, every]

    def _proof(self, problem: Problem) -> Proof | None:
        case = self._trial(problem)
        if case.verdict == "failed" or not case.working:
            return None
        if any(attempt.verified for attempt in case.working):
            return "executed"
        asked = any(attempt.outcome == "predicted" and attempt.by == "cudnn" for attempt in case.working)
        return "predicted" if asked else "untested"

    def _prove(self, finding: Finding) -> None:
        environment = self._session.environment
        problems = [case.conv for case in finding.cases if isinstance(case.conv, Problem)]
        if finding.code in ENGINE_FAULTS and problems:
            self._replace_engine(finding, problems[0], finding.cases[0])
        elif finding.code in _WORKSPACE_CODES:
            pinned = [problem for problem in problems if problem.pinned is not None]
            finding.candidates[:0] = [each for problem in pinned for each in self._leanest(problem)]
        self._offer(finding, problems, MOST_FIXES)
        if finding.code == "undetermined" and problems:
            self._narrow_down(finding, problems[0], finding.cases[0])
        elif finding.candidates and not finding.fixes and finding.severity == "error":
            # The pinned algorithm or engine may not take the mended problem; failing that, any change will do.
            freely = "and let cuDNN choose how to run it"
            finding.candidates = [
                replace(each, summary=f"{each.summary}, {freely}", problem=each.problem.unpinned())
                for each in finding.candidates
                if each.problem.pinned is not None
            ]
            finding.candidates += [each for problem in problems for each in single_changes(problem, environment)]
            self._offer(finding, problems, 1)
            if not finding.fixes:
                finding.details.append(
                    "No fix is offered, since none that was tried worked: there may be a second fault."
                )

    def _offer(self, finding: Finding, problems: list[Problem], most: int) -> None:
        for group in grouped(finding, problems, self._session.environment):
            if len(finding.fixes) >= most:
                break
            if finding.code in _MEMORY_CODES and any(self._may_not_fit(each.problem) for each in group):
                continue
            proof = self._weakest_proof(group)
            if proof and not (proof == "untested" and finding.code == "undetermined"):
                finding.fixes.append(fix_from(group, proof, self._session.settings.words()))

    def _may_not_fit(self, problem: Problem) -> bool:
        trial = self._trial(problem)
        return not trial.working and any(attempt.shortage for attempt in trial.attempts)

    def _weakest_proof(self, group: list[Candidate]) -> Proof | None:
        proofs: list[Proof] = []
        for candidate in group:
            proof = self._proof(candidate.problem)
            # Where nothing can be asked, a candidate that breaks no rule is still worth showing.
            trial = self._trial(candidate.problem)
            unknown = trial.verdict == "undetermined" and trial.attempts and not self._session.on_gpu
            if proof is None and not unknown:
                return None
            proofs.append(proof or "untested")
        return max(proofs, key=_PROOFS.index)

    def _narrow_down(self, finding: Finding, problem: Problem, case: Case) -> None:
        """Say what the trials showed, for a refusal that no rule explains."""
        if problem.pinned is not None and self._is_taken(problem.unpinned()):
            known = pinned_refusal(problem, case.attempts[0])
            finding.code, finding.message, finding.details = known.code, known.message, known.details
            del finding.fixes[1:]
        elif finding.fixes:
            runs = "made it run" if self._session.on_gpu else "is predicted to make it run"
            finding.details = [f"Changes were tried one at a time, and each one below {runs}."]
        else:
            finding.details.append("No single change that was tried made it run.")

    def _is_taken(self, problem: Problem) -> bool:
        """By cuDNN itself. On a GPU that shows also where the values cannot be checked."""
        proof = self._proof(problem)
        return proof is not None and (proof != "untested" or self._session.on_gpu)

    def _alternatives(self, problem: Problem, api: str) -> list[Attempt]:
        survey = self._trial(problem.through(api), every=True)
        return [attempt for attempt in survey.working if attempt.id is not None]

    def _leanest(self, problem: Problem) -> list[Candidate]:
        fitting = [each for each in self._alternatives(problem, problem.api) if each.workspace is not None]
        best = min(fitting, key=lambda attempt: (attempt.workspace, attempt.time_ms or 0), default=None)
        return [with_attempt(problem, best, f", which needs {size(best.workspace or 0)}")] if best else []

    def _replace_engine(self, finding: Finding, problem: Problem, case: Case) -> None:
        operation, bad = operation_of(problem), finding.culprit
        if bad is None or bad.id is None or bad.api is None:
            finding.candidates = single_changes(problem, self._session.environment)
            return
        already = [attempt for attempt in case.working if attempt.api == bad.api and attempt.time_ms is not None]
        others = already or self._alternatives(problem, bad.api)
        if not has_reference(problem):
            finding.fixes += _unverified_engines(problem, [each for each in others if each.id != bad.id])
            return
        right = [attempt for attempt in others if attempt.verified]
        best = min((each for each in right if each.id != bad.id), key=lambda each: each.time_ms or 0, default=None)
        if best is None:
            if already or self._trial(problem.through(bad.api), every=True).attempts:  # or else the time had run out
                finding.details.append(f"Nothing else in the {bad.api} API gave the right values here.")
            finding.candidates = operation.fixes.remedies(problem, finding)
            return
        cost = f"{best.time_ms:.3g} ms and {size(best.workspace or 0)} of workspace"
        if bad.time_ms:
            cost += f", against {bad.time_ms:.3g} ms and {size(bad.workspace or 0)}"
        candidate = with_attempt(problem, best, f", the fastest right one: {cost}")
        fix = fix_from([candidate], "executed", self._session.settings.words())
        if operation.engine_choice:
            finding.fixes.append(operation.engine_choice.blocking(problem, bad, fix))
        else:  # naming an engine is then no help to a framework's user
            finding.fixes.append(fix)
            finding.candidates = operation.fixes.remedies(problem, finding)
