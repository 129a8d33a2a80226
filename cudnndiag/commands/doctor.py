"""The whole of `doctor`: the installation, its surroundings, and a convolution through each API."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cudnndiag.core.files.atomic import replacing
from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.finding import Finding, merged
from cudnndiag.core.results.report import Report
from cudnndiag.core.results.verdict import conclude
from cudnndiag.core.settings import Settings, words_of
from cudnndiag.core.words import listing, plural
from cudnndiag.install import elf, linker, locate
from cudnndiag.install.survey import Survey
from cudnndiag.live.checkup import FOLLOW_ONS, Examination
from cudnndiag.live.examine import report_on
from cudnndiag.live.session import Session
from cudnndiag.live.workers.library_loads import loader
from cudnndiag.ops.registry import WITH_COMMANDS, layer_named
from cudnndiag.rules.attempts.diagnose import findings_of
from cudnndiag.rules.installations import start_failures, surroundings

_WHY = {
    "--cudnn": "it was named",
    "LD_PRELOAD": "LD_PRELOAD comes before everything",
    linker.SEARCH_VARIABLE: f"its folder is on {linker.SEARCH_VARIABLE}",
    "wheel": "it is the interpreter's own, and no variable puts another first",
    "conda": "it is the conda environment's own, and no variable puts another first",
    "system": "the interpreter has none of its own",
}


def examine_installation(settings: Settings, thorough: bool, save_device: str | None, save_log: str | None) -> Report:
    command = " ".join(["cudnndiag doctor", *["--thorough"] * thorough, *words_of([settings])])
    with Session(settings) as session, loader(settings.timeout) as libraries:
        examination = Examination(session, libraries)
        others: list[Survey] = []
        cases: list[Case] = []

        def copies() -> Iterable[Finding]:
            own = session.copy and session.copy.folder.resolve()
            others.extend(
                Survey(copy, session.python) for copy in locate.copies(session.python) if copy.folder.resolve() != own
            )
            return (
                surroundings.shadowing(examination.survey, others)
                if examination.survey
                else [start_failures.no_cudnn(session.python, session.environment)]
            )

        def start() -> Iterable[Finding]:
            if failure := session.failure:
                covered = failure.code == "no-cudnn" or (examination.errors and failure.code in FOLLOW_ONS)
                covered = covered or any(
                    each.code == failure.code == "unsupported-gpu" for each in examination.findings
                )
                failure.fixes = [fix for fix in failure.fixes if fix is not start_failures.RUN_DOCTOR]
                return [] if covered else [failure]
            if session.on_gpu or settings.target:
                return surroundings.little_memory(session.environment)
            return [
                surroundings.no_driver(Path("/proc/driver/nvidia/version").exists() and Path("/dev/nvidiactl").exists())
            ]

        def smoke() -> Iterable[Finding]:
            cases.extend(
                session.run(problem, traced=True)
                for name in WITH_COMMANDS
                for problem in layer_named(name).smoke_test(session.environment)
            )
            found = findings_of(cases, session.environment)
            return [each for each in found if not examination.errors or each.severity != "error"]

        try:
            examination.check("which copy loads", copies)
            examination.files(thorough)
            examination.frameworks()
            examination.check("starting cuDNN", start)
            if session.copy and not session.failure and (session.on_gpu or settings.target):
                examination.check("a convolution through each API", smoke)
        except KeyboardInterrupt:
            return _interrupted(session, examination, command)
        environment = replace(session.environment, cudnn_version=examination.inventory.version)
        if not session.on_gpu and not settings.target:
            environment = replace(
                environment, gpu=None, sm=None, memory_total=None, target=None, target_approximate=None
            )
        examination.check("environment variables", surroundings.variables)
        examination.check("known faults", lambda: surroundings.known_faults(environment))
        examination.name_holders(examination.findings)
        report = report_on(session, cases, []) if cases else Report("undetermined", "rules", "")
        environment.libraries = session.environment.libraries
        report.environment, report.command = environment, command
        session.save_trace(save_log)
        if save_device:
            _save_device(session, save_device, report)
    return _concluded(report, examination, others, session.on_gpu)


def _interrupted(session: Session, examination: Examination, command: str) -> Report:
    finished = listing(str(check["check"]) for check in examination.checks)
    summary = f"interrupted after checking {finished}" if finished else "interrupted before anything was checked"
    report = Report("undetermined", "rules", summary, command=command, interrupted=True)
    report.findings, report.sections = merged(examination.findings), {"checks": examination.checks}
    if session.started:
        report.environment = session.environment
    return conclude(report)


def _save_device(session: Session, path: str, report: Report) -> None:
    answer = session.worker.ask("device") if session.on_gpu and not session.failure else {}
    if "device" in answer:
        with replacing(path) as file:
            file.write(json.dumps(answer["device"], indent=1, sort_keys=True).encode() + b"\n")
        report.notices.append(f"The GPU's description is in {path}; --target {path} uses it.")
        return
    why = (
        "this cuDNN cannot describe a device (9.10 and later can)"
        if "refused" in answer
        else "cuDNN is not running on a GPU here"
    )
    report.notices.append(f"{path} was not written: {why}.")
    report.basis.gaps.append(report.notices[-1])


def _concluded(report: Report, examination: Examination, others: list[Survey], on_gpu: bool) -> Report:
    report.findings = merged(examination.findings)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    crashed = any(finding.code == "tool-fault" for finding in report.findings)
    conclude(report)
    if errors:
        report.summary = errors[0].message + (f", and {plural(len(errors) - 1, 'more error')}" if errors[1:] else "")
    elif report.verdict == "ok":
        report.summary = (
            f"the installation is whole, and both APIs {'gave the right values' if on_gpu else 'are predicted to run'}"
        )
    else:
        report.summary = "no fault was found, but " + (
            "a check crashed" if crashed else "not all could be checked" if report.cases else "nothing was executed"
        )
    if on_gpu:
        report.evidence = "executed"
    surveys = [*filter(None, [examination.survey]), *others]
    inventory = examination.inventory
    report.sections = {
        "installations": [
            {
                "version": each.version,
                "source": each.copy.source,
                "folder": str(each.copy.folder),
                "loads": each is examination.survey,
                "why": _why(each) if each is examination.survey else None if each.copy.loadable else "only if named",
            }
            for each in surveys
        ],
        "libraries": [
            {"name": part.name, "state": part.state, "version": part.version, "folder": _folder(part.file)}
            for part in (*inventory.parts, *inventory.dependencies.values())
        ],
        "checks": examination.checks,
    }
    return report


def _why(survey: Survey) -> str | None:
    copy = survey.copy
    if copy.linked_by and copy.folder.resolve() in elf.links(copy.linked_by).rpath:
        return f"PyTorch's RPATH leads to it, ahead of {linker.SEARCH_VARIABLE}"
    if copy.source in ("conda", "system") and copy.folder.resolve() in elf.links(survey.python.program).rpath:
        return f"the interpreter's RPATH leads to it, ahead of {linker.SEARCH_VARIABLE}"
    return _WHY.get(copy.source)


def _folder(file: Path | None) -> str | None:
    return None if file is None else str(file.parent) if file.is_absolute() else "(the loader's search path)"
