"""Examines an installation. Each check stands alone: one that crashes is a finding, and the others go on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cudnndiag.core.errors import InputError
from cudnndiag.core.results.finding import Finding, errors_in, merged, tool_fault
from cudnndiag.install import wheels
from cudnndiag.install.inventory import Inventory, take_inventory
from cudnndiag.install.parts import Survey
from cudnndiag.live.session import Session
from cudnndiag.live.workers.child import Child
from cudnndiag.live.workers.connection import LEAST_START_SECONDS
from cudnndiag.live.workers.scratch import scratch_folder
from cudnndiag.rules.installations import broken_files, surroundings

# What a damaged installation makes of the worker's start. The files' own findings say it better.
FOLLOW_ONS = ("missing-library", "broken-library", "mixed-installation", "missing-dependency", "startup-failed")
_OF_A_LACK = ("missing-library", "broken-library", "missing-dependency")  # these fail even what ran


class Loader:
    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder, self._timeout = folder, max(timeout, LEAST_START_SECONDS)
        self._child = Child(folder, "loads", "loadcheck")
        self._succeeded: list[dict[str, Any]] = []

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """The answer has `error` where it failed, also where it took the child with it."""
        self._child.send(request)
        event = self._child.receive(self._timeout)
        if event["event"] == "done":
            if request["request"] != "gpus" and "error" not in event["answer"]:
                self._succeeded.append(request)
            return event["answer"]
        error = " ".join(f"{event['how']} {self._child.output()[-300:]}".split())
        self._child = Child(self._folder, "loads", "loadcheck")
        for earlier in self._succeeded:  # later parts build on them
            self._child.send(earlier)
            self._child.receive(self._timeout)
        return {"error": error}

    def close(self) -> None:
        self._child.kill()


@contextmanager
def loader(timeout: float) -> Iterator[Loader]:
    with scratch_folder() as folder, closing(Loader(folder, timeout)) as opened:
        yield opened


class Checkup:
    def __init__(self, session: Session, libraries: Loader, needs_nvrtc: bool = False) -> None:
        self._session, self._libraries, self._needs_nvrtc = session, libraries, needs_nvrtc
        self.survey = Survey(session.copy, session.python) if session.copy else None
        self.inventory = Inventory()
        self.findings: list[Finding] = []
        self.checks: list[dict[str, Any]] = []

    def check(self, name: str, find: Callable[[], Iterable[Finding]]) -> None:
        try:
            found = list(find())
        except InputError:
            raise
        except Exception as error:
            found = [tool_fault(f"the check of {name} failed", error)]
        results = ["crashed" if finding.code == "tool-fault" else finding.severity for finding in found]
        result = min(results, key=("crashed", "error", "warning", "note").index, default="ok")
        self.checks.append({"check": name, "result": result})
        self.findings += found

    def files(self, thorough: bool = False) -> None:
        survey = self.survey
        if survey is None:
            return

        def parts() -> Iterable[Finding]:
            self.inventory = take_inventory(survey, self._libraries.ask)
            return broken_files.parts(survey, self.inventory)

        def records() -> Iterable[Finding]:
            if len(survey.wheels) == 1:
                changes = wheels.changed_files(survey.wheels[0], thorough)
                return broken_files.modified(survey, survey.wheels[0], changes, self.inventory)
            return broken_files.wheel_conflict(survey, self._requirements(), self.inventory.cuda)

        self.check("cuDNN's parts", parts)
        self.check("cuBLASLt and NVRTC", lambda: broken_files.dependencies(survey, self.inventory, self._needs_nvrtc))
        self.check("the wheel's record", records)
        if self._session.on_gpu or self._session.settings.target:
            self.check(
                "the driver and the GPU",
                lambda: surroundings.hardware(survey, self.inventory, self._session.environment),
            )

    def frameworks(self) -> None:
        if survey := self.survey:
            self.check("the frameworks", lambda: surroundings.frameworks(survey, self.inventory, self._requirements()))

    def _requirements(self) -> list[wheels.CudnnRequirement]:
        return wheels.cudnn_requirements(self._session.python.folders)

    def name_holders(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.code == "gpu-full":
                finding.details += surroundings.memory_holders(self._libraries.ask({"request": "gpus"}).get("gpus", []))

    @property
    def errors(self) -> list[Finding]:
        return errors_in(self.findings)


def with_installation(
    findings: list[Finding], suspect: list[Finding], session: Session, needs_nvrtc: bool, of_program: bool
) -> list[Finding]:
    """Where the installation is at fault: its own findings, in place of the suspect ones that follow from them."""
    with loader(session.settings.timeout) as libraries:
        checkup = Checkup(session, libraries, needs_nvrtc)
        checkup.name_holders(suspect)
        checkup.files()
        if of_program:
            checkup.frameworks()
    if not checkup.errors:
        return findings
    replaced = [each for each in suspect if each.code in FOLLOW_ONS or each.category == "undetermined"]
    ran = not errors_in(suspect)
    causes = merged(checkup.errors)
    for cause in causes:
        cause.severity = "warning" if ran and cause.code not in _OF_A_LACK else "error"
        cause.cases = [case for finding in replaced for case in finding.cases]
    if replaced:
        causes[0].cite_as(replaced[0])
    return merged(causes + [finding for finding in findings if not any(finding is each for each in replaced)])
