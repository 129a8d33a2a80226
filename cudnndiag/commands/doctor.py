"""The whole of `doctor`: the installation, its surroundings, and a convolution through each API."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cudnndiag.commands.conclude import conclude
from cudnndiag.core.files.atomic import replacing
from cudnndiag.core.kinds import WITH_COMMANDS
from cudnndiag.core.results.diagnosis import Diagnosis, OfInstallation
from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.finding import Finding, merged
from cudnndiag.core.settings import Settings, words_of
from cudnndiag.core.words import switches
from cudnndiag.install import elf, linker, locate
from cudnndiag.install.parts import Survey
from cudnndiag.live.checkup import FOLLOW_ONS, Checkup, loader
from cudnndiag.live.examine import diagnosis_in
from cudnndiag.live.session import Session
from cudnndiag.ops.registry import samples_of
from cudnndiag.render.report import Report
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
    diagnosis = _diagnosis(settings, thorough, save_device, save_log)
    diagnosis.command = " ".join(["cudnndiag doctor", *switches({"--thorough": thorough}), *words_of([settings])])
    return conclude(diagnosis)


def _diagnosis(settings: Settings, thorough: bool, save_device: str | None, save_log: str | None) -> Diagnosis:
    with Session(settings) as session, loader(settings.timeout) as libraries:
        checkup = Checkup(session, libraries)
        others: list[Survey] = []
        cases: list[Case] = []

        def copies() -> Iterable[Finding]:
            own = session.copy and session.copy.folder.resolve()
            others.extend(
                Survey(copy, session.python) for copy in locate.copies(session.python) if copy.folder.resolve() != own
            )
            if checkup.survey:
                return surroundings.shadowing(checkup.survey, others)
            return [start_failures.no_cudnn(session.python, session.environment)]

        def start() -> Iterable[Finding]:
            if failure := session.failure:
                covered = failure.code == "no-cudnn" or (checkup.errors and failure.code in FOLLOW_ONS)
                covered = covered or any(each.code == failure.code == "unsupported-gpu" for each in checkup.findings)
                failure.fixes = [fix for fix in failure.fixes if fix is not start_failures.RUN_DOCTOR]
                return [] if covered else [failure]
            if session.on_gpu or settings.target:
                return surroundings.little_memory(session.environment)
            has_kernel_module = Path("/proc/driver/nvidia/version").exists() and Path("/dev/nvidiactl").exists()
            return [surroundings.no_driver(has_kernel_module)]

        def smoke() -> Iterable[Finding]:
            cases.extend(
                session.run(problem, traced=True)
                for name in WITH_COMMANDS
                for problem in samples_of(name).smoke_test(session.environment)
            )
            found = findings_of(cases, session.environment)
            return [each for each in found if not checkup.errors or each.severity != "error"]

        try:
            checkup.check("which copy loads", copies)
            checkup.files(thorough)
            checkup.frameworks()
            checkup.check("starting cuDNN", start)
            if session.copy and not session.failure and (session.on_gpu or settings.target):
                checkup.check("a convolution through each API", smoke)
        except KeyboardInterrupt:
            return _interrupted(session, checkup)
        environment = replace(session.environment, cudnn_version=checkup.inventory.version)
        if not session.on_gpu and not settings.target:
            environment = replace(
                environment, gpu=None, sm=None, memory_total=None, target=None, target_approximate=None
            )
        checkup.check("environment variables", surroundings.variables)
        checkup.check("known faults", lambda: surroundings.known_faults(environment))
        checkup.name_holders(checkup.findings)
        diagnosis = diagnosis_in(session, _topic(checkup), cases, []) if cases else Diagnosis(_topic(checkup))
        environment.libraries = session.environment.libraries
        diagnosis.environment, diagnosis.findings = environment, merged(checkup.findings)
        if session.on_gpu:
            diagnosis.evidence = "executed"
        session.save_trace(save_log)
        if save_device:
            _save_device(session, save_device, diagnosis)
    diagnosis.sections = _sections(checkup, others)
    return diagnosis


def _topic(checkup: Checkup) -> OfInstallation:
    return OfInstallation(tuple(check["check"] for check in checkup.checks))


def _interrupted(session: Session, checkup: Checkup) -> Diagnosis:
    diagnosis = Diagnosis(_topic(checkup), findings=merged(checkup.findings), interrupted=True)
    diagnosis.sections = {"checks": checkup.checks}
    if session.started:
        diagnosis.environment = session.environment
    return diagnosis


def _save_device(session: Session, path: str, diagnosis: Diagnosis) -> None:
    answer = session.worker.ask("device") if session.on_gpu and not session.failure else {}
    if "device" in answer:
        with replacing(path) as file:
            file.write(json.dumps(answer["device"], indent=1, sort_keys=True).encode() + b"\n")
        diagnosis.notices.append(f"The GPU's description is in {path}; --target {path} uses it.")
        return
    if "refused" in answer:
        why = "this cuDNN cannot describe a device (9.10 and later can)"
    else:
        why = "cuDNN is not running on a GPU here"
    diagnosis.notices.append(f"{path} was not written: {why}.")
    diagnosis.basis.incomplete = True


def _sections(checkup: Checkup, others: list[Survey]) -> dict[str, list[dict[str, Any]]]:
    surveys = [*filter(None, [checkup.survey]), *others]
    inventory = checkup.inventory
    return {
        "installations": [
            {
                "version": each.version,
                "source": each.copy.source,
                "folder": str(each.copy.folder),
                "loads": each is checkup.survey,
                "why": _why(each, each is checkup.survey),
            }
            for each in surveys
        ],
        "libraries": [
            {"name": part.name, "state": part.state, "version": part.version, "folder": _folder(part.file)}
            for part in (*inventory.parts, *inventory.dependencies.values())
        ],
        "checks": checkup.checks,
    }


def _why(survey: Survey, loads: bool) -> str | None:
    copy = survey.copy
    if not loads:
        return None if copy.loadable else "only if named"
    if copy.linked_by and copy.folder.resolve() in elf.links(copy.linked_by).rpath:
        return f"PyTorch's RPATH leads to it, ahead of {linker.SEARCH_VARIABLE}"
    if copy.source in ("conda", "system") and copy.folder.resolve() in elf.links(survey.python.program).rpath:
        return f"the interpreter's RPATH leads to it, ahead of {linker.SEARCH_VARIABLE}"
    return _WHY.get(copy.source)


def _folder(file: Path | None) -> str | None:
    if file is None:
        return None
    return str(file.parent) if file.is_absolute() else "(the loader's search path)"
