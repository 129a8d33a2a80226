"""From the attempts at one convolution to its verdict and findings. Live runs and logs both come through here."""

from collections.abc import Iterable
from dataclasses import replace

from cudnndiag.model.conv import Conv, Fragment
from cudnndiag.model.evidence import ENGINE_SEARCH, FAULTS, PYTORCH_ENGINE_SEARCH, Attempt, Case, Environment
from cudnndiag.model.finding import Finding
from cudnndiag.model.reasons import tells
from cudnndiag.model.status import is_kind
from cudnndiag.model.words import shorten
from cudnndiag.parse.loader import loader_failure
from cudnndiag.parse.observed import ALGORITHM_SEARCH
from cudnndiag.rules import algo, alloc, dims, dtype, known_faults, layout, numerics, order, status
from cudnndiag.rules.causes import stage_of, usual_causes
from cudnndiag.rules.obstacles import obstacles, single_changes

# A rule about the configuration can explain these statuses, and no others.
_REFUSALS = ("BAD_PARAM", "NOT_SUPPORTED", "INVALID_VALUE", "ARCH_MISMATCH")
_OF_NO_ENGINE = "Usual causes: a full GPU; a type that cuDNN does not take; a broken installation."
_OF_NO_ALGORITHM = (
    "Usual causes: a full GPU; a workspace limit that is too low; a type that cuDNN does not take; "
    "a broken installation."
)


def verdict_of(case: Case) -> str:
    if case.having(*FAULTS):
        return "failed"
    if case.working:
        return "ok" if any(attempt.unchecked is None for attempt in case.working) else "undetermined"
    unknown = any(attempt.by == "rules" for attempt in case.having("skipped"))
    return "undetermined" if unknown or not case.attempts else "failed"


def diagnose(case: Case, environment: Environment) -> list[Finding]:
    conv = case.conv
    if isinstance(conv, Fragment):
        return _of_fragment(conv, case)
    faults = [_fault(conv, attempt) for attempt in case.having(*FAULTS)]
    if faults or case.working:
        findings = faults + _one_api_only(conv, case, environment)
        findings += [numerics.unchecked(attempt) for attempt in case.working if attempt.unchecked][:1]
    elif case.verdict == "failed":
        findings = _refusals(conv, case.attempts, environment)
    else:
        findings = [
            Finding(
                "not-predicted", f"the {attempt.api} API's answer is not known: {attempt.reason}", severity="warning"
            )
            for attempt in case.having("skipped")
            if attempt.by == "rules"
        ]
    advice = [*order.misordered(conv), *known_faults.matches(conv, case.attempts, environment)]
    if conv.well_formed:
        advice += [*dims.inferred_groups(conv), *dtype.true_half(conv)]
    covered = {finding.code for finding in findings if finding.severity == "error"}
    if any(finding.severity == "error" for finding in advice):  # the other faults only follow from the order
        for finding in findings:
            finding.candidates = []
        if findings:
            advice[0].cite_as(findings[0])
    if "channel-mismatch" in covered:
        covered.add("groups-inferred")
    return findings + [finding for finding in advice if finding.code not in covered]


def _fault(conv: Conv, attempt: Attempt) -> Finding:
    if attempt.outcome == "wrong":
        finding = next(numerics.wrong_scale_type(conv), None)
        if finding and attempt.check and attempt.check.all_zero:
            finding.details.append("The result is all zeros.")
    else:
        finding = loader_failure(attempt.reason or "") or next(layout.misaligned(conv, "legacy"), None)
        if attempt.logged and attempt.api == "legacy":
            finding = finding or next(layout.too_large(conv), None)
    return finding.citing(attempt) if finding else numerics.fault(conv, attempt)


def _one_api_only(conv: Conv, case: Case, environment: Environment) -> list[Finding]:
    running = {attempt.api for attempt in case.working + case.having(*FAULTS)}
    notes = []
    for api in {attempt.api for attempt in case.having("refused")} - running:
        refused = [attempt for attempt in case.attempts if attempt.api == api]
        for finding in _refusals(conv.through(str(api)) if conv.api == "both" else conv, refused, environment):
            other = "graph" if api == "legacy" else "legacy"
            if finding.code == "undetermined":
                finding = replace(finding, code="one-api-only", message=f"the {api} API refuses it", details=[])
            details = [*finding.details, f"The {other} API accepts it, so this matters only to users of the {api} API."]
            severity = "warning" if finding.category == "env" else "note"
            notes.append(replace(finding, severity=severity, details=details, candidates=[]))
    return notes


def _refusals(conv: Conv, attempts: list[Attempt], environment: Environment) -> list[Finding]:
    # The graph API first: it refuses less, so what stops it is the more basic fault.
    apis = sorted({attempt.api or "graph" for attempt in attempts})
    by_api = [
        _explain(conv, [attempt for attempt in attempts if (attempt.api or "graph") == api], environment)
        for api in apis
    ]
    leading, *others = by_api
    for finding in leading:
        twin = next((other for findings in others for other in findings if other.code == finding.code), None)
        if twin and tells(twin.reason) and not tells(finding.reason):
            finding.cite_as(twin)
    # What only the legacy API minds does not explain why the graph API refuses too.
    return leading


def _explain(conv: Conv, attempts: list[Attempt], environment: Environment) -> list[Finding]:
    """Why one API did not run it. Never empty."""
    attempt = next((each for each in attempts if each.outcome == "refused"), attempts[0])
    found = obstacles(conv, attempt.api or "graph", environment.sm, attempt.cudnn_version or environment.cudnn_version)
    short = [(shortage, each) for each in attempts if (shortage := alloc.shortage_of(conv, each))]
    if short and conv.well_formed:
        shortage, attempt = min(short, key=lambda pair: pair[0].needed)
        return [alloc.explain(conv, attempt, shortage).citing(attempt)]
    if excluded := [each for each in attempts if each.outcome == "skipped"]:
        return [algo.ruled_out(conv, excluded)]
    plain = status.self_explaining(attempt.status, attempt.reason) or alloc.workspace_reason(conv, attempt)
    if plain and not (plain.code == "unsupported-gpu" and (found or conv.pinned is not None)):
        return [plain.citing(attempt)]
    refusal = attempt.status is None or is_kind(attempt.status, *_REFUSALS)
    if not found and "groupCount" in (attempt.reason or "") and conv.inferred_groups != conv.groups:
        found = [dims.channel_mismatch(conv)]  # the calls that compute y's size do not infer groups
    # An index that overflows can end in any status.
    if found and (refusal or not conv.well_formed or found[0].category == "limit"):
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
    finding.candidates = single_changes(conv, environment.sm)
    return [finding.citing(attempt)]


def _of_fragment(fragment: Fragment, case: Case) -> list[Finding]:
    attempt = next(iter(case.having("refused", *FAULTS)), None)
    found = dims.impossible(fragment) or list(layout.bad_strides(fragment))
    if attempt is None:
        return found
    if attempt.api == "legacy" and is_kind(attempt.status, "NOT_SUPPORTED"):
        found = found or list(layout.too_large(fragment))
    if is_kind(attempt.status, "NOT_SUPPORTED") and stage_of(attempt.call) == "tensor" and fragment.x is None:
        found = found or [layout.refused_descriptor(str(attempt.call))]
    finding = (
        status.self_explaining(attempt.status, attempt.reason)
        or next(iter(found), None)
        or status.from_reason(attempt.reason)
        or _unexplained_fragment(fragment, attempt)
    )
    return [finding.citing(attempt), *found[1:]]


def _unexplained_fragment(fragment: Fragment, attempt: Attempt) -> Finding:
    if attempt.outcome == "wrong":
        return Finding("wrong-result", "a convolution gave wrong values")
    if attempt.call == PYTORCH_ENGINE_SEARCH:
        return Finding("undetermined", "PyTorch found no engine, and hides why each one failed", [_OF_NO_ENGINE])
    if attempt.call == ALGORITHM_SEARCH:
        return Finding("undetermined", "the framework found no algorithm for a convolution", [_OF_NO_ALGORITHM])
    subject = attempt.call or ("a convolution" if fragment != Fragment() else "a call to cuDNN")
    if attempt.call == ENGINE_SEARCH:
        subject = "the search for an engine"
    if tells(attempt.reason):
        return Finding("undetermined", f"{subject} failed: {shorten(str(attempt.reason), 200)}")
    causes = usual_causes(attempt.status, attempt.call)
    return Finding("undetermined", f"{subject} failed, and the text shows too little to say why", causes)


def findings_of(cases: list[Case], environment: Environment, indices: Iterable[int] | None = None) -> list[Finding]:
    """The findings of these cases, each pointing at its own."""
    findings = []
    for index in range(len(cases)) if indices is None else indices:
        for finding in diagnose(cases[index], environment):
            finding.convolutions = [index]
            findings.append(finding)
    return findings
