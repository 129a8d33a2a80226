"""From the attempts at one operation to its verdict and findings. Live runs and logs both come through here."""

from collections.abc import Iterable
from dataclasses import replace

from cudnndiag.core.cudnn.reasons import tells
from cudnndiag.core.cudnn.status import is_kind
from cudnndiag.core.results.evidence import (
    ALGORITHM_SEARCH,
    ENGINE_SEARCH,
    FAULTS,
    PYTORCH_ENGINE_SEARCH,
    Attempt,
    Case,
    Environment,
    Verdict,
)
from cudnndiag.core.results.finding import Finding, Severity
from cudnndiag.core.subjects import Problem, Subject, Unknown
from cudnndiag.core.words import shorten, with_article
from cudnndiag.ops.registry import operation_of, runnable
from cudnndiag.rules.attempts import alloc, known_faults, numerics, refusals
from cudnndiag.rules.attempts.causes import stage_of, usual_causes
from cudnndiag.rules.attempts.engine_choice import ruled_out
from cudnndiag.rules.fixes.candidates import single_changes
from cudnndiag.rules.texts.statements import loader_failure

# A rule about the configuration can explain these statuses, and no others.
_REFUSALS = ("BAD_PARAM", "NOT_SUPPORTED", "INVALID_VALUE", "ARCH_MISMATCH")
_OF_NO_ENGINE = "Usual causes: a full GPU; a type that cuDNN does not take; a broken installation."
_OF_NO_ALGORITHM = (
    "Usual causes: a full GPU; a workspace limit that is too low; a type that cuDNN does not take; "
    "a broken installation."
)


def verdict_of(case: Case) -> Verdict:
    if case.having(*FAULTS):
        return "failed"
    if case.working and isinstance(case.subject, Problem) and runnable(case.subject).pitfalls(case.subject):
        return "failed"
    if case.working:
        return "ok" if any(attempt.unchecked is None for attempt in case.working) else "undetermined"
    unknown = any(attempt.by == "rules" for attempt in case.having("skipped"))
    return "undetermined" if unknown or not case.attempts else "failed"


def diagnose(case: Case, environment: Environment) -> list[Finding]:
    problem = case.subject
    if not isinstance(problem, Problem):
        return _of_a_part(case, environment)
    faults = [_fault(problem, attempt) for attempt in case.having(*FAULTS)]
    if faults or case.working:
        findings = faults + _one_api_only(problem, case, environment)
        findings += [numerics.unchecked(attempt) for attempt in case.working if attempt.unchecked][:1]
    elif case.verdict == "failed":
        findings = _refusals(problem, case.attempts, environment)
    else:
        findings = _doubts(problem, [each for each in case.having("skipped") if each.by == "rules"], environment)
    advice = runnable(problem).advice(case, problem, findings, environment)
    advice += known_faults.matches(problem, case.attempts, environment)
    covered = {finding.code for finding in findings if finding.severity == "error"}
    if any(finding.severity == "error" for finding in advice):  # the other faults only follow from it
        for finding in findings:
            finding.candidates = []
        if findings:
            advice[0].cite_as(findings[0])
    return findings + [finding for finding in advice if finding.code not in covered]


def _doubts(problem: Problem, skipped: list[Attempt], environment: Environment) -> list[Finding]:
    findings = [
        Finding("not-predicted", f"the {attempt.api} API's answer is not known: {attempt.reason}", severity="warning")
        for attempt in skipped
        if not attempt.shortage
    ]
    if short := [(attempt.shortage, attempt) for attempt in skipped if attempt.shortage]:
        shortage, attempt = min(short, key=lambda pair: pair[0].needed)
        findings.append(alloc.explain(problem, attempt, shortage, environment))
    return findings


def _fault(problem: Problem, attempt: Attempt) -> Finding:
    unloaded = loader_failure(attempt.reason or "") if attempt.outcome != "wrong" else None
    finding = unloaded or runnable(problem).cause_of_fault(problem, attempt)
    return finding.citing(attempt) if finding else numerics.fault(problem, attempt)


def _one_api_only(problem: Problem, case: Case, environment: Environment) -> list[Finding]:
    running = {attempt.api for attempt in case.working + case.having(*FAULTS)}
    notes = []
    for api in {attempt.api for attempt in case.having("refused")} - running:
        refused = [attempt for attempt in case.attempts if attempt.api == api]
        for finding in _refusals(problem.through(str(api)) if problem.api == "both" else problem, refused, environment):
            other = "graph" if api == "legacy" else "legacy"
            if finding.code == "undetermined":
                finding = replace(finding, code="one-api-only", message=f"the {api} API refuses it", details=[])
            details = [*finding.details, f"The {other} API accepts it, so this matters only to users of the {api} API."]
            severity: Severity = "warning" if finding.category == "env" else "note"
            notes.append(replace(finding, severity=severity, details=details, candidates=[]))
    return notes


def _refusals(problem: Problem, attempts: list[Attempt], environment: Environment) -> list[Finding]:
    # The graph API first: it refuses less, so what stops it is the more basic fault.
    apis = sorted({attempt.api or "graph" for attempt in attempts})
    by_api = [
        _explain(problem, [attempt for attempt in attempts if (attempt.api or "graph") == api], environment)
        for api in apis
    ]
    leading, *others = by_api
    for finding in leading:
        twin = next((other for findings in others for other in findings if other.code == finding.code), None)
        if twin and tells(twin.reason) and not tells(finding.reason):
            finding.cite_as(twin)
    # What only the legacy API minds does not explain why the graph API refuses too.
    return leading


def _explain(problem: Problem, attempts: list[Attempt], environment: Environment) -> list[Finding]:
    """Why one API did not run it. Never empty."""
    attempt = next((each for each in attempts if each.outcome == "refused"), attempts[0])
    environment = replace(environment, cudnn_version=attempt.cudnn_version or environment.cudnn_version)
    found = runnable(problem).obstacles(problem, attempt.api or "graph", environment)
    short = [(shortage, each) for each in attempts if (shortage := alloc.shortage_of(problem, each))]
    if short and problem.well_formed:
        shortage, attempt = min(short, key=lambda pair: pair[0].needed)
        return [alloc.explain(problem, attempt, shortage, environment).citing(attempt)]
    if excluded := [each for each in attempts if each.outcome == "skipped"]:
        return [ruled_out(problem, excluded)]
    plain = refusals.self_explaining(attempt.status, attempt.reason) or alloc.workspace_reason(problem, attempt)
    if plain and not (plain.code == "unsupported-gpu" and (found or problem.pinned is not None)):
        return [plain.citing(attempt)]
    refusal = attempt.status is None or is_kind(attempt.status, *_REFUSALS)
    if not found and (cause := runnable(problem).cause_of_refusal(problem, attempt)):
        found = [cause]
    # An index that overflows can end in any status.
    if found and (refusal or not problem.well_formed or found[0].category == "limit"):
        return [found[0].citing(attempt), *found[1:]]
    if is_kind(attempt.status, "BAD_PARAM_MISALIGNED"):
        return [Finding("misaligned-pointer", "a pointer is less aligned than its tensor declares").citing(attempt)]
    what = "refuses" if attempt.status and refusal else "fails on"
    what = "offers no engine for" if attempt.call == ENGINE_SEARCH else what
    if tells(attempt.reason):
        finding = Finding("undetermined", f"cuDNN {what} it, for the reason that it gives below")
    else:
        causes = usual_causes(attempt.status, attempt.call, sizes_checked=True)
        finding = Finding("undetermined", f"cuDNN {what} it, and gives no reason", causes)
    finding.candidates = single_changes(problem, environment)
    return [finding.citing(attempt)]


def _of_a_part(case: Case, environment: Environment) -> list[Finding]:
    """For a subject that cannot be run."""
    attempt = next(iter(case.having("refused", *FAULTS)), None)
    if attempt is None:
        return []
    subject = case.subject
    found = operation_of(subject).explain(subject, attempt, environment)
    if is_kind(attempt.status, "NOT_SUPPORTED") and stage_of(attempt.call) == "tensor" and not subject.has_sizes:
        found = found or [refusals.refused_descriptor(str(attempt.call))]
    finding = (
        refusals.self_explaining(attempt.status, attempt.reason)
        or next(iter(found), None)
        or refusals.from_reason(attempt.reason)
        or _unexplained(subject, attempt)
    )
    return [finding.citing(attempt), *found[1:]]


def _unexplained(subject: Subject, attempt: Attempt) -> Finding:
    noun = with_article(operation_of(Unknown() if subject.is_blank else subject).noun)
    if attempt.outcome == "wrong":
        return Finding("wrong-result", f"{with_article(operation_of(subject).noun)} gave wrong values")
    if attempt.call == PYTORCH_ENGINE_SEARCH:
        return Finding("undetermined", "PyTorch found no engine, and hides why each one failed", [_OF_NO_ENGINE])
    if attempt.call == ALGORITHM_SEARCH:
        return Finding("undetermined", "the framework found no algorithm for a convolution", [_OF_NO_ALGORITHM])
    what = "the search for an engine" if attempt.call == ENGINE_SEARCH else attempt.call or noun
    if tells(attempt.reason):
        return Finding("undetermined", f"{what} failed: {shorten(str(attempt.reason), 200)}")
    causes = usual_causes(attempt.status, attempt.call)
    return Finding("undetermined", f"{what} failed, and the text shows too little to say why", causes)


def findings_of(cases: Iterable[Case], environment: Environment) -> list[Finding]:
    """The findings of these cases, each pointing at its own."""
    return [replace(finding, cases=[case]) for case in cases for finding in diagnose(case, environment)]
