"""Tries the candidates of each finding, and keeps those that work."""

import time
from collections.abc import Iterable
from dataclasses import replace

from cudnndiag.model.command import command_of
from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import FAULTS, Attempt, Case
from cudnndiag.model.finding import Candidate, Finding, Fix
from cudnndiag.model.words import size
from cudnndiag.probe.session import Session
from cudnndiag.rules import algo, errata
from cudnndiag.rules.changes import with_api, with_attempt, with_dtype, with_other_layout
from cudnndiag.rules.numerics import ENGINE_FAULTS
from cudnndiag.rules.obstacles import single_changes
from cudnndiag.rules.offers import MOST_FIXES, fix_from, grouped

_PROOFS = ("executed", "predicted", "untested")
_WORKSPACE_CODES = ("workspace-too-small", "workspace-too-large")


class Prover:
    def __init__(self, session: Session, seconds: float | None = None) -> None:
        """No trial starts once `seconds` have passed, since trials of a hang would each wait out the timeout."""
        self._session = session
        self._deadline = time.monotonic() + (seconds or max(60.0, session.settings.timeout))
        self._trials: dict[tuple[Conv, bool], Case] = {}

    def prove(self, findings: Iterable[Finding], cases: list[Case]) -> None:
        for finding in findings:
            if finding.severity != "note":
                self._prove(finding, [cases[index] for index in finding.convolutions])
            finding.candidates = []

    def _trial(self, conv: Conv, every: bool = False) -> Case:
        if (conv, every) not in self._trials:
            late = time.monotonic() > self._deadline
            self._trials[conv, every] = Case(conv) if late else self._session.run(conv, every, timed=every)
        return self._trials[conv, every]

    def _proof(self, conv: Conv) -> str | None:
        case = self._trial(conv)
        if case.having(*FAULTS) or not case.working:
            return None
        if any(attempt.verified for attempt in case.working):
            return "executed"
        asked = any(attempt.outcome == "predicted" and attempt.by == "cudnn" for attempt in case.working)
        return "predicted" if asked else "untested"

    def _prove(self, finding: Finding, cases: list[Case]) -> None:
        session = self._session
        convs = [case.conv for case in cases if isinstance(case.conv, Conv)]
        if finding.code in ENGINE_FAULTS and convs:
            self._replace_engine(finding, convs[0], cases[0])
        elif finding.code in _WORKSPACE_CODES:
            finding.candidates[:0] = [each for conv in convs if conv.pinned is not None for each in self._leanest(conv)]
        self._offer(finding, convs, MOST_FIXES)
        if finding.code == "undetermined" and convs:
            self._narrow_down(finding, convs[0], cases[0])
        elif finding.candidates and not finding.fixes and finding.severity == "error":
            # The pinned algorithm or engine may not take the mended convolution; failing that, any change will do.
            unpinned = [
                replace(each, summary=f"{each.summary}, and let cuDNN choose how to run it", conv=each.conv.unpinned())
                for each in finding.candidates
                if each.conv.pinned is not None
            ]
            finding.candidates = unpinned + [
                each for conv in convs for each in single_changes(conv, session.environment.sm)
            ]
            self._offer(finding, convs, 1)
            if not finding.fixes:
                finding.details.append("No fix is offered, since none that was tried ran: there may be a second fault.")

    def _offer(self, finding: Finding, convs: list[Conv], most: int) -> None:
        for group in grouped(finding, convs, self._session.environment.sm):
            if len(finding.fixes) >= most:
                break
            proof = self._weakest_proof(group)
            if proof and not (proof == "untested" and finding.code == "undetermined"):
                finding.fixes.append(fix_from(group, proof, self._session.settings.words()))

    def _weakest_proof(self, group: list[Candidate]) -> str | None:
        proofs = []
        for candidate in group:
            proof = self._proof(candidate.conv)
            # Where nothing can be asked, a candidate that breaks no rule is still worth showing.
            trial = self._trial(candidate.conv)
            unknown = trial.verdict == "undetermined" and trial.attempts and not self._session.on_gpu
            if proof is None and not unknown:
                return None
            proofs.append(proof or "untested")
        return max(proofs, key=_PROOFS.index)

    def _narrow_down(self, finding: Finding, conv: Conv, case: Case) -> None:
        """Say what the trials showed, for a refusal that no rule explains."""
        if conv.pinned is not None and self._proof(conv.unpinned()) in ("executed", "predicted"):
            known = algo.pinned_refusal(conv, case.attempts[0])
            finding.code, finding.message, finding.details = known.code, known.message, known.details
            del finding.fixes[1:]
        elif finding.fixes:
            runs = "made it run" if self._session.on_gpu else "is predicted to make it run"
            finding.details = [f"Of single changes, each one below {runs}."]
        else:
            finding.details.append("No single change that was tried made it run.")

    def _alternatives(self, conv: Conv, api: str) -> list[Attempt]:
        survey = self._trial(conv.through(api), every=True)
        return [attempt for attempt in survey.working if attempt.id is not None]

    def _leanest(self, conv: Conv) -> list[Candidate]:
        fitting = [each for each in self._alternatives(conv, conv.api) if each.workspace is not None]
        best = min(fitting, key=lambda attempt: (attempt.workspace, attempt.time_ms or 0), default=None)
        return [with_attempt(conv, best, f", which needs {size(best.workspace or 0)}")] if best else []

    def _replace_engine(self, finding: Finding, conv: Conv, case: Case) -> None:
        bad = finding.culprit
        if bad is None or bad.id is None or bad.api is None:
            finding.candidates = single_changes(conv, self._session.environment.sm)
            return
        already = [attempt for attempt in case.working if attempt.api == bad.api and attempt.time_ms is not None]
        right = [attempt for attempt in already or self._alternatives(conv, bad.api) if attempt.verified]
        best = min((each for each in right if each.id != bad.id), key=lambda each: each.time_ms or 0, default=None)
        if best is None:
            unpinned = conv.unpinned()
            if already or self._trial(conv.through(bad.api), every=True).attempts:  # or else the time had run out
                finding.details.append(f"Nothing else in the {bad.api} API is seen to give the right values here.")
            types = dict.fromkeys((conv.dtype, conv.w_dtype, "f32"))
            other_api = with_api(conv, "graph" if bad.api == "legacy" else "legacy")
            finding.candidates = [
                other_api,
                with_other_layout(unpinned),
                *(with_dtype(unpinned, name) for name in types),
            ]
            return
        cost = f"{best.time_ms:.3g} ms and {size(best.workspace or 0)} of workspace"
        if bad.time_ms:
            cost += f", against {bad.time_ms:.3g} ms and {size(bad.workspace or 0)}"
        candidate = with_attempt(conv, best, f", the fastest right one: {cost}")
        fix = Fix(
            candidate.summary,
            command_of([candidate.conv], self._session.settings.words()),
            "executed",
            cudnn_call=candidate.cudnn_call,
        )
        finding.fixes.append(_with_errata(fix, conv, bad.id) if bad.api == "graph" and not conv.activation else fix)


def _with_errata(fix: Fix, conv: Conv, engine: int) -> Fix:
    pytorch = (
        f"block engine {engine} for every shape: add --save-errata FILE, and set CUDNN_ERRATA_JSON_FILE to that file. "
        "It replaces PyTorch's own rules, so it repeats them."
    )
    return replace(fix, pytorch=pytorch, errata=errata.blocking(conv.pass_, engine))
