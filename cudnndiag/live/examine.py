"""Runs problems in a session, and turns what happened into a report."""

from collections.abc import Callable, Sequence
from os import PathLike

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.results.evidence import FAULTS, Case
from cudnndiag.core.results.finding import Finding, merged
from cudnndiag.core.results.report import Aside, Evidence, Report, worst
from cudnndiag.core.results.verdict import conclude
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import listing, plural
from cudnndiag.install import elf, locate, parts
from cudnndiag.install.mapped import ENGINE_PARTS, engine_parts_in
from cudnndiag.live.prover import Prover
from cudnndiag.live.session import Session
from cudnndiag.ops.registry import layer_named, operation_of, runnable
from cudnndiag.rules.attempts.diagnose import findings_of
from cudnndiag.rules.fixes.offers import offer_untested


def examine(
    session: Session,
    problems: Sequence[Problem],
    every: bool = False,
    save_log: str | PathLike[str] | None = None,
    append: bool = False,
) -> Report:
    done: list[Case] = []
    runs = [] if session.failure else problems
    try:
        done.extend(session.run(problem, every, timed=every, traced=True) for problem in runs)
        session.save_trace(save_log, append)  # before the trials of fixes, which are not the user's own calls
        findings = [] if session.failure else blamed(merged(findings_of(done, session.environment)), session, done)
        Prover(session).prove(findings)
    except KeyboardInterrupt:
        return _interrupted(session, problems, done, every)
    cases = done or [Case(problem) for problem in problems]
    for case, problem in zip(cases, problems, strict=True):
        case.name = problem.layer_name
    report = report_on(session, cases, findings)
    report.summary = report.summary or summary_of(cases, session.on_gpu)
    report.every_attempt = every
    return report


def _interrupted(session: Session, problems: Sequence[Problem], done: list[Case], every: bool) -> Report:
    session.worker.stop()
    findings = merged(findings_of(done, session.environment))
    for finding in findings:
        if finding.severity != "note":
            offer_untested(finding, [], session.environment, session.settings.words())
    report = report_on(session, done + [Case(problem) for problem in problems[len(done) :]], findings)
    so_far = f": {summary_of(done, session.on_gpu)}" if done else ""
    report.summary = f"interrupted after {len(done)} of {plural(len(problems), 'pass')}{so_far}"
    report.interrupted, report.every_attempt = True, every
    return conclude(report)


def each_in_turn(sessions: Sequence[Session], work: Callable[[Session], Report]) -> list[Report]:
    """After an interrupt, the reports that there are."""
    reports: list[Report] = []
    try:
        for session in sessions:
            reports.append(work(session))
            if reports[-1].interrupted:
                break
    except KeyboardInterrupt:
        if not reports:
            raise
        reports[-1].interrupted = True
        conclude(reports[-1])
    return reports


def blamed(
    findings: list[Finding], session: Session, cases: Sequence[Case] = (), of_program: bool = False
) -> list[Finding]:
    """The findings, with the installation's own in their place where it is at fault."""
    suspect = [
        finding
        for finding in findings
        if ((finding.category == "env" or finding.code == "gpu-full") and finding.severity != "note")
        or (finding.category == "undetermined" and finding.severity == "error")
    ]
    needs_nvrtc = any(runnable(each.subject).needs_nvrtc for each in cases if isinstance(each.subject, Problem))
    if not suspect and (of_program or _looks_whole(session, needs_nvrtc)):
        return findings
    from cudnndiag.live.checkup import with_installation  # its imports would slow every healthy run

    return with_installation(findings, suspect, session, needs_nvrtc, of_program)


def _looks_whole(session: Session, needs_nvrtc: bool) -> bool:
    """Without a part no call need fail, but other engines then run, and a prediction never opens some parts at all."""
    if session.copy is None:
        return True
    session.note_libraries()
    if set() < engine_parts_in(session.environment.libraries) < ENGINE_PARTS or not parts.lie_beside(session.copy):
        return False
    if session.on_gpu or not needs_nvrtc:
        return True
    companions = locate.companions_beside(session.copy) + locate.companions(session.copy, session.python)
    return any("nvrtc" in file.name and not elf.damage(file) for file in companions)


def report_on(session: Session, cases: list[Case], findings: list[Finding]) -> Report:
    """Adds what the session knows: the kind of evidence, its limits, and a broken environment."""
    environment = session.environment
    for case in cases:
        case.context = tuple(session.settings.words())
    by_cudnn = any(attempt.by != "rules" for case in cases for attempt in case.attempts)
    evidence: Evidence = "executed" if session.on_gpu else "predicted" if by_cudnn else "rules"
    report = Report("undetermined", evidence, "", environment, cases, findings)
    report.basis.target_named = session.settings.target is not None
    if session.failure:
        report.summary = f"nothing could be run, for a reason outside the {_noun(cases)}"
        of_target = session.settings.target and session.failure.code == "unsupported-gpu"
        report.findings = [session.failure] if of_target else blamed([session.failure], session)
        return conclude(report)
    session.note_libraries()
    if not session.on_gpu:
        report.notices = _without_gpu(session, cases)
    if not session.on_gpu and session.settings.target is None:
        for case in cases:  # a job that has lost its GPU must not pass
            case.verdict = worst([case.verdict, "undetermined"])
    overruling = (each for each in findings if each.bars_ok or (each.category, each.severity) == ("env", "error"))
    if all(case.verdict != "failed" for case in cases) and (finding := next(overruling, None)):
        report.summary = finding.message
    return conclude(report)


def _without_gpu(session: Session, cases: list[Case]) -> list[str]:
    environment = session.environment
    why = "" if session.settings.target else "there is no NVIDIA driver, so "
    device = f"{'an approximate profile' if environment.target_approximate else 'a description'} of {environment.gpu}"
    if environment.cudnn_version is None:
        return [f"Nothing was executed: no cuDNN was found, so this is only what our own rules say for {device}."]
    notices = [f"Nothing was executed: {why}cuDNN {environment.cudnn_version} was asked about {device}."]
    ruled = sorted({str(attempt.api) for case in cases for attempt in case.attempts if attempt.by == "rules"})
    own = {runnable(case.subject).rules_notice for case in cases if isinstance(case.subject, Problem)}
    if own and None not in own:
        notices = [
            f"Nothing was executed: {why}this is a prediction for cuDNN {environment.cudnn_version} on {device}."
        ]
    elif "graph" in ruled and version_tuple(environment.cudnn_version) < (9, 10):
        notices = [
            f"Nothing was executed, and cuDNN {environment.cudnn_version} can only check descriptors without a GPU."
        ]
    notices += map(Aside, filter(None, own))
    if "legacy" in ruled:
        notices.append(
            Aside("Without a GPU, the legacy API only checks the descriptors. Our own rules predict the rest.")
        )
    if session.settings.target is None:
        notices.append("A prediction counts as ok only for a --target that you name, such as --target h100.")
    return notices


def _noun(cases: Sequence[Case]) -> str:
    nouns = {operation_of(case.subject).noun for case in cases}
    return nouns.pop() if len(nouns) == 1 else "operation"


def summary_of(cases: Sequence[Case], executed: bool) -> str:
    operation = layer_named(cases[0].subject.kind)

    def passes(chosen: list[Case]) -> str:
        if len({case.subject.kind for case in cases}) > 1:
            return f"{len(chosen)} of {len(cases)} passes"
        names = [operation.pass_title(case.subject) for case in chosen]
        if len(set(names)) < len(names):
            return f"{len(names)} of {len(cases)} passes"
        return operation.all_passes if len(names) == operation.passes_in_all else "the " + listing(names)

    if faulty := [case for case in cases if case.having(*FAULTS)]:
        outcomes = {attempt.outcome for case in faulty for attempt in case.having(*FAULTS)}
        what = {"wrong": "wrong values", "crashed": "a crash", "timeout": "a hang"}
        seen = listing(words for outcome, words in what.items() if outcome in outcomes)
        return f"{seen} {'' if executed else 'predicted '}in {passes(faulty)}"
    if misdescribed := [case for case in cases if case.verdict == "failed" and case.working]:
        return f"cuDNN {'computed' if executed else 'would compute'} another layer in {passes(misdescribed)}"
    if refused := [case for case in cases if case.verdict == "failed"]:
        if len(refused) == len(cases) == operation.passes_in_all:
            return f"{operation.no_pass} {'ran' if executed else 'would run'}"
        return f"{passes(refused)} {'did' if executed else 'would'} not run"
    if unknown := [case for case in cases if not case.working]:
        return f"it is not known whether {passes(unknown)} would run"
    if not executed:
        return f"predicted to run: {passes(list(cases))}"
    if all(case.verdict == "ok" for case in cases):
        return f"{passes(list(cases))} ran and gave the right values"
    return f"{passes(list(cases))} ran, but values were not checked"
