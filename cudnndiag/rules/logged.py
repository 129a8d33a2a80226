"""From what was read in logs and pastes to a report, by the same rules as for a live run."""

from collections import Counter
from dataclasses import replace

from cudnndiag.model.command import command_of
from cudnndiag.model.conv import Conv, Fragment
from cudnndiag.model.evidence import Attempt, Case, Environment
from cudnndiag.model.finding import Finding, merged
from cudnndiag.model.report import Report
from cudnndiag.model.status import SUCCESS, version_tuple
from cudnndiag.model.words import listing, plural
from cudnndiag.parse.observed import Entry, Failure, Observed
from cudnndiag.rules import dims, numerics
from cudnndiag.rules.attribution import as_run, failures_by_subject, overcome
from cudnndiag.rules.diagnose import diagnose
from cudnndiag.rules.earlier_fault import take_earlier_fault
from cudnndiag.rules.log_verdict import conclude_log
from cudnndiag.rules.messages import stated
from cudnndiag.rules.offers import offer_untested

_FEW_RECORDS = 50  # a paste, whose reader sees every line
_MOST_ATTEMPTS = 200


def report_of(observed: Observed, of_program: bool = False, ending: str | None = None) -> Report:
    """`ending` says how a program ended, if not with 0."""
    earlier = take_earlier_fault(observed)
    by_subject = failures_by_subject(observed)
    cases: list[Case] = []
    findings = [*filter(None, [earlier]), *observed.findings.values(), *_cuda_errors(observed)]
    searched = 0
    for key in dict.fromkeys([*observed.entries, *by_subject]):
        entry, failures = observed.entries.get(key), by_subject.get(key, [])
        telling = [failure for failure in failures if not overcome(failure, entry, observed)]
        searched += sum(each.count for each in failures if each not in telling and each.searching)
        if entry is None and not telling:
            continue
        case, own = _judged(entry, telling, failures, observed)
        if case.conv != Fragment():
            for finding in own:
                finding.convolutions = [len(cases)]
            cases.append(case)
        findings += own
    findings = merged(stated(observed, findings) + _notes(observed, searched, findings))
    for finding in findings:
        offer_untested(
            finding,
            [conv for index in finding.convolutions for conv in cases[index].passes],
            observed.environment.sm,
        )
    return conclude_log(_report(observed, cases, findings), observed, of_program, ending)


def _cuda_errors(observed: Observed) -> list[Finding]:
    details = "CUDA reports faults late, so the kernel may be any that ran before, cuDNN's or not."
    return [
        Finding("undetermined", f"CUDA reported: {words}", [details], count=count)
        for words, count in observed.cuda_errors.items()
    ]


def _executed(entry: Entry | None) -> list[Attempt]:
    ways: Counter[tuple[str | None, int | None, str | None]] = Counter()
    knobs = {}
    for way, count in (+entry.executions).items() if entry else ():
        ways[way.api, way.id, way.version] += count
        knobs[way.api, way.id, way.version] = way.knobs
    returned = SUCCESS if entry and entry.confirmed else None
    return [
        Attempt(api, "ok", number, version, returned, knobs=knobs[api, number, version], logged=True)
        for (api, number, version), _ in ways.most_common(_MOST_ATTEMPTS)
    ]


def _judged(
    entry: Entry | None, telling: list[Failure], failures: list[Failure], observed: Observed
) -> tuple[Case, list[Finding]]:
    environment, executed = observed.environment, _executed(entry)
    # The one to explain: a crash before a refusal, a plain failure before a search, and the graph API's before others.
    telling.sort(
        key=lambda each: (
            each.attempt.outcome == "refused",
            each.searching and not each.from_message,
            each.attempt.api != "graph",
        )
    )
    described = telling[0].described if telling else entry.described if entry else failures[0].described
    conv = described.conv
    if isinstance(conv, Conv):
        conv = _with_bias(conv if telling or entry is None else as_run(entry), observed)
    if (
        isinstance(conv, Conv)
        and len({failure.attempt.id for failure in telling if failure.attempt.api == conv.api}) > 1
    ):
        conv = conv.unpinned()
    case = Case(conv, assumed=described.assumed, executions=sum((+entry.executions).values()) if entry else 0)
    case.command = command_of(case.passes) if isinstance(conv, Conv) else None
    if telling:
        case.attempts, case.verdict = [failure.attempt for failure in telling[:_MOST_ATTEMPTS]], "failed"
        findings = _of_failure(case, telling, observed)
    else:
        apis = {attempt.api for attempt in executed}
        refused = [failure.attempt for failure in failures if executed and failure.attempt.api not in apis]
        case.attempts, case.verdict = refused + executed, "ok"
        findings = _of_silence(case, entry, environment)
        if entry and entry.cut_short and not executed and case.verdict == "ok":
            case.verdict = "undetermined"
    if telling:
        case.attempts += executed
    for finding in findings:
        finding.details += list(entry.remarks) if entry and finding.severity != "note" else []
    return case, findings


def _with_bias(conv: Conv, observed: Observed) -> Conv:
    return conv.but(bias=True) if (conv.pass_, conv.y) in observed.biased and conv.api == "legacy" else conv


def _of_failure(case: Case, telling: list[Failure], observed: Observed) -> list[Finding]:
    subjects = [Case(case.conv, [failure.attempt], "failed") for failure in telling[:_MOST_ATTEMPTS]]
    # Without sizes, failures of different calls have nothing to do with each other.
    apart = isinstance(case.conv, Fragment) and case.conv.x is None
    groups = (
        zip(subjects, ([failure] for failure in telling), strict=False) if apart else [(_first_only(case), telling)]
    )
    findings, certain = [], False
    for subject, failures in groups:
        for finding in diagnose(subject, observed.environment):
            if finding.severity == "error":
                finding.count = sum(failure.count for failure in failures)
                if all(each.searching and not each.from_message for each in failures) and _may_have_gone_on(
                    finding, failures, observed
                ):
                    finding.severity = "warning"
                    finding.details.insert(0, "The log does not show whether the program then found another way.")
                certain |= finding.severity == "error"
            findings.append(finding)
    case.verdict = "failed" if certain else "undetermined"
    return findings


def _first_only(case: Case) -> Case:
    """Where every engine crashed or the context was ruined, the first crash is the news."""
    return replace(case, attempts=case.attempts[:1]) if case.attempts[0].outcome != "refused" else case


def _may_have_gone_on(finding: Finding, failures: list[Failure], observed: Observed) -> bool:
    went_on = all(observed.last_execution.get(each.process, -1) > each.moment for each in failures)
    return went_on or finding.category == "undetermined"


def _of_silence(case: Case, entry: Entry | None, environment: Environment) -> list[Finding]:
    """The rules apply also where no error was logged: early versions log none, and errors can be switched off."""
    conv = case.conv
    if not isinstance(conv, Conv):
        found = dims.impossible(conv)
    elif entry and entry.confirmed:
        found = []
    else:
        found = dims.impossible(conv)
        before_9 = version_tuple(environment.cudnn_version or "9") < (9,)
        if not found and conv.api == "legacy" and conv.inferred_groups != conv.groups and before_9:
            found = [dims.channel_mismatch(conv)]
        for finding in found:
            finding.details.append("The log shows no status for this call.")
    if found:
        case.verdict, case.attempts = "failed", [replace(each, outcome="refused", by="rules") for each in case.attempts]
        case.executions = 0
        return found
    if not isinstance(conv, Conv):
        return []
    findings = diagnose(case, environment) + (list(numerics.zero_alpha(conv)) if case.executions else [])
    if any(finding.severity == "error" for finding in findings):
        case.verdict = "failed"
    return findings


def _notes(observed: Observed, searched: int, findings: list[Finding]) -> list[Finding]:
    notes = []
    if searched:
        message = "refusals on the way to an algorithm or engine, which are normal"
        notes.append(Finding("engine-search", message, severity="note", count=searched))
    failed_with_null = any(finding.severity == "error" and "GPU=NULL" in finding.trace for finding in findings)
    blames_gpu = any(finding.code == "no-device" for finding in findings)
    if observed.null_gpu and not blames_gpu and (failed_with_null or observed.records < _FEW_RECORDS):
        message = "GPU=NULL only means that a record was written without a handle, not that there is no GPU"
        notes.append(Finding("gpu-null", message, severity="note"))
    return notes


def _report(observed: Observed, cases: list[Case], findings: list[Finding]) -> Report:
    report = Report(
        "undetermined", "log", "", observed.environment, cases, findings, [*observed.gaps, *observed.notices]
    )
    if len(observed.versions) > 1:
        report.notices.append(f"The input comes from several versions of cuDNN: {listing(observed.versions)}.")
    if observed.dropped:
        mixed = plural(observed.dropped, "record")
        report.notices.append(f"{mixed} left out, which two writers had mixed up: put %i in CUDNN_LOGDEST_DBG.")
    return report
