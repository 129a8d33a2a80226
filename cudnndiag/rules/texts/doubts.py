"""The doubts that a text leaves, and the summary of its report."""

from cudnndiag.core.cudnn.reasons import tells
from cudnndiag.core.results.evidence import counted
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.results.report import Report
from cudnndiag.core.results.verdict import conclude
from cudnndiag.logs.observed import Alarm, AlarmKind, Observed

# A recovered error or a rejected plan shows cuDNN at work, as an execution does.
_OF_WORK = ("recovered-error",)
_GRAVEST_FIRST: tuple[AlarmKind, ...] = ("cudnn", "gpu-fault", "death", "exception", "error-line")


def conclude_log(report: Report, observed: Observed, of_program: bool, ending: str | None) -> Report:
    findings, cases = report.findings, report.cases
    executed = [case for case in cases if case.executions]
    # A harmless message is ok as a paste, but says nothing of a whole program.
    harmless = observed.harmless_work or (bool(cases) and any(each.code in _OF_WORK for each in findings))
    report.basis.gaps = list(observed.gaps)
    report.basis.shows_work = bool(executed) or observed.latest is not None or (harmless and not of_program)
    if errors := [finding for finding in findings if finding.severity == "error"]:
        unknown = errors[0].code == "undetermined" and not tells(errors[0].reason)
        report.summary = "the text shows a failure, but not its cause" if unknown else errors[0].message
    elif ending and report.basis.shows_work:
        report.summary = f"{ending}, but no call to cuDNN is seen to fail"
        quoted = [observed.alarms[kind].line for kind in _GRAVEST_FIRST if kind in observed.alarms][:1]
        findings.insert(0, Finding("program-failed", f"{ending}, and cuDNN's log does not show why", quoted, "warning"))
    elif not ending and (alarm := _alarm(observed, findings, of_program)):
        if alarm.kind == "cudnn":
            report.summary = "the text shows an error that names cuDNN, in words that cudnndiag does not know"
        else:
            report.summary = "the text shows an error, and does not show whether cuDNN caused it"
        findings.insert(0, Finding("unread-error", report.summary, [alarm.line], "warning"))
    elif observed.gaps:
        report.summary = "no failure is shown, but not all of the input could be read"
    elif doubt := next(
        (each for each in findings if each.category == "undetermined" and each.severity != "note"), None
    ):
        refusal = doubt.code == "undetermined"
        report.summary = (
            "cuDNN refused something, and the log does not show if it mattered" if refusal else doubt.message
        )
    elif any(case.verdict == "undetermined" and not case.suspects for case in cases):
        report.summary = "cuDNN refused something, and the log does not show if it mattered"
    elif doubts := [finding for finding in findings if finding.bars_ok]:
        report.summary = min(doubts, key=lambda finding: finding.code == "known-fault").message
    elif executed:
        report.summary = f"{counted(executed)} executed, and no failure is shown (values not checked)"
    elif observed.latest is not None:
        report.summary = f"{counted(cases)} seen, and no failure is shown (values not checked)"
    elif report.basis.shows_work:
        report.summary = "this message reports no failure"
    else:
        report.summary = "no failure is shown, but cuDNN is not seen to run anything either"
        findings.insert(0, _nothing_logged(observed, bool(cases), of_program))
    return conclude(report)


def _alarm(observed: Observed, findings: list[Finding], of_program: bool) -> Alarm | None:
    kinds = _GRAVEST_FIRST
    if of_program:
        # Its exit code says more than a line that it logs. A wrapper script can hide the end of a child, though.
        survived = any(finding.code == "survived-error" for finding in findings)
        kinds = ("gpu-fault", "death") if survived else ("gpu-fault", "death", "exception")
    return next((observed.alarms[kind] for kind in kinds if kind in observed.alarms), None)


def _nothing_logged(observed: Observed, described: bool, of_program: bool) -> Finding:
    if described:
        message = "an operation is described, but the text does not show it being executed"
        details = ["If the program failed, its own error output has the cause. Give that to this command too."]
    elif observed.records == 0 and not of_program:
        message = "the text holds no record of cuDNN's log"
        details = ["`cudnndiag run -- PROGRAM` shows whether cuDNN works in the program."]
    elif observed.records == 0:
        message = "cuDNN logged nothing"
        details = [
            "The program may not use cuDNN: no such layer, no GPU, or torch.backends.cudnn.enabled = False.",
            "A container, ssh or a job launcher may have dropped the variables. Set CUDNN_LOGLEVEL_DBG=3 and "
            "CUDNN_LOGDEST_DBG=cudnn.%i.log where the program really runs, and give that file to `cudnndiag log`.",
            "A program that takes the log over with a callback must print it: in Julia, set JULIA_DEBUG=CUDNN,cuDNN.",
        ]
    elif observed.has_arguments:
        message = "cuDNN was started, but was given nothing to run"
        details = ["If the program failed, its own error output has the cause. Give that to this command too."]
    else:
        message, details = "the log has no arguments", ["Log with CUDNN_LOGLEVEL_DBG=3, as `cudnndiag run` does."]
    return Finding("nothing-logged", message, details, severity="warning")
