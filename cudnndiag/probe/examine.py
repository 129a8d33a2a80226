"""Runs convolutions in a session, and turns what happened into a report."""

from collections.abc import Sequence
from os import PathLike

from cudnndiag.install.mapped import ENGINE_PARTS, engine_parts_in
from cudnndiag.model.command import command_of
from cudnndiag.model.conv import PASS_NAMES, Conv
from cudnndiag.model.evidence import FAULTS, Case
from cudnndiag.model.finding import Finding, merged
from cudnndiag.model.report import Report, worst
from cudnndiag.model.status import version_tuple
from cudnndiag.model.verdict import conclude
from cudnndiag.model.words import listing
from cudnndiag.probe.fixes import Prover
from cudnndiag.probe.session import Session
from cudnndiag.rules.diagnose import findings_of


def examine(
    session: Session,
    convs: Sequence[Conv],
    every: bool = False,
    save_log: str | PathLike[str] | None = None,
    append: bool = False,
) -> Report:
    if session.failure:
        cases = [Case(conv) for conv in convs]
    else:
        cases = [session.run(conv, every, timed=every, traced=True) for conv in convs]
    session.save_trace(save_log, append)  # before the trials of fixes, which are not the user's convolution
    findings = [] if session.failure else blamed(merged(findings_of(cases, session.environment)), session)
    Prover(session).prove(findings, cases)
    report = report_on(session, cases, findings)
    report.summary = report.summary or summary_of(cases, session.on_gpu)
    report.every_attempt = every
    return report


def blamed(findings: list[Finding], session: Session, of_program: bool = False) -> list[Finding]:
    """The findings, with the installation's own in their place where it is at fault."""
    suspect = [
        finding
        for finding in findings
        if ((finding.category == "env" or finding.code == "gpu-full") and finding.severity != "note")
        or (finding.category == "undetermined" and finding.severity == "error")
    ]
    if not suspect and (of_program or not _lacks_engines(session)):
        return findings
    from cudnndiag.probe.installation import with_installation  # its imports would slow every healthy run

    return with_installation(findings, suspect, session, of_program)


def _lacks_engines(session: Session) -> bool:
    """No call fails for it, but other engines run than in a whole installation, and some give wrong values."""
    session.note_libraries()
    return set() < engine_parts_in(session.environment.libraries) < ENGINE_PARTS


def report_on(session: Session, cases: list[Case], findings: list[Finding]) -> Report:
    """Adds what the session knows: the kind of evidence, its limits, and a broken environment."""
    environment = session.environment
    for case in cases:
        if isinstance(case.conv, Conv):
            case.command = command_of([case.conv], session.settings.words())
    by_cudnn = any(attempt.by != "rules" for case in cases for attempt in case.attempts)
    evidence = "executed" if session.on_gpu else "predicted" if by_cudnn else "rules"
    report = Report("undetermined", evidence, "", environment, cases, findings)
    report.basis.target_named = session.settings.target is not None
    if session.failure:
        report.summary = "nothing could be run, for a reason outside the convolution"
        report.findings = blamed([session.failure], session)
        return conclude(report)
    session.note_libraries()
    if not session.on_gpu:
        report.notices = _without_gpu(session, cases)
    if not session.on_gpu and session.settings.target is None:
        for case in cases:  # a job that has lost its GPU must not pass
            case.verdict = worst([case.verdict, "undetermined"])
    return conclude(report)


def _without_gpu(session: Session, cases: list[Case]) -> list[str]:
    environment = session.environment
    why = "" if session.settings.target else "there is no NVIDIA driver, so "
    device = f"{'an approximate profile' if environment.target_approximate else 'a description'} of {environment.gpu}"
    if environment.cudnn_version is None:
        return [f"Nothing was executed: no cuDNN was found, so the rules alone answer, for {device}."]
    notices = [f"Nothing was executed: {why}cuDNN {environment.cudnn_version} was asked about {device}."]
    ruled = sorted({str(attempt.api) for case in cases for attempt in case.attempts if attempt.by == "rules"})
    if "graph" in ruled and version_tuple(environment.cudnn_version) < (9, 10):
        notices = [
            f"Nothing was executed, and cuDNN {environment.cudnn_version} can only check descriptors without a GPU."
        ]
    if "legacy" in ruled:
        notices.append("The legacy API cannot be asked without a GPU: past its descriptors, rules answer for it.")
    if session.settings.target is None:
        notices.append("A prediction counts as ok only for a --target that you name, such as --target h100.")
    return notices


def summary_of(cases: Sequence[Case], executed: bool) -> str:
    def passes(chosen: list[Case]) -> str:
        names = [PASS_NAMES[case.conv.layer_pass] for case in chosen if isinstance(case.conv, Conv)]
        if len(set(names)) < len(names):
            return f"{len(names)} of {len(cases)} passes"
        return "all three passes" if len(names) == len(PASS_NAMES) else "the " + listing(names)

    if faulty := [case for case in cases if case.having(*FAULTS)]:
        outcomes = {attempt.outcome for case in faulty for attempt in case.having(*FAULTS)}
        what = {"wrong": "wrong values", "crashed": "a crash", "timeout": "a hang"}
        seen = listing(words for outcome, words in what.items() if outcome in outcomes)
        return f"{seen} {'' if executed else 'predicted '}in {passes(faulty)}"
    if refused := [case for case in cases if case.verdict == "failed"]:
        if len(refused) == len(cases) == len(PASS_NAMES):
            return f"none of the three passes {'ran' if executed else 'would run'}"
        return f"{passes(refused)} {'did' if executed else 'would'} not run"
    if unknown := [case for case in cases if not case.working]:
        return f"it is not known whether {passes(unknown)} would run"
    if not executed:
        return f"predicted to run: {passes(list(cases))}"
    if all(case.verdict == "ok" for case in cases):
        return f"{passes(list(cases))} ran and gave the right values"
    return f"{passes(list(cases))} ran, but values were not checked"
