"""Runs a program with cuDNN's logging on, and diagnoses its logs together with its output."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from cudnndiag.install import locate
from cudnndiag.install.mapped import mapped_libraries
from cudnndiag.model.finding import Finding
from cudnndiag.model.report import Progress, Report
from cudnndiag.model.settings import Settings
from cudnndiag.parse.observed import Observed
from cudnndiag.probe.child import logging_variables, signal_name
from cudnndiag.probe.examine import blamed
from cudnndiag.probe.program import Program
from cudnndiag.probe.replay import replay
from cudnndiag.probe.session import Session
from cudnndiag.probe.spool import Spool
from cudnndiag.rules.logged import report_of
from cudnndiag.rules.next_steps import add_next_steps

_POLL_SECONDS = 0.02
_LOG = "cudnn"
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")


@dataclass
class Watched:
    words: Sequence[str]
    code: int = 0  # negative for a signal
    observed: Observed = field(default_factory=Observed)
    libraries: set[str] = field(default_factory=set)
    fault: Exception | None = None  # of ours, while the program ran

    @property
    def exit_code(self) -> int:
        return 128 - self.code if self.code < 0 else self.code


def watch(words: Sequence[str], output_to: int, copy: BinaryIO | None) -> Watched:
    watched = Watched(words)
    spools: dict[str, Spool] = {}
    with tempfile.TemporaryDirectory(prefix="cudnndiag-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        variables = os.environ | logging_variables(folder / _LOG, per_process=True)
        if Path(words[0]).name.startswith("julia"):
            variables.setdefault("JULIA_DEBUG", "CUDNN,cuDNN")  # Julia takes the log over, and prints it only so

        def discover() -> None:
            for file in sorted(set(os.listdir(folder)) - spools.keys()):
                kind, _, number = file.partition(".")
                if kind == _LOG:
                    watched.libraries.update(mapped_libraries(number))
                spools[file] = Spool(folder / file, watched.observed, copy if kind == _LOG else None)

        program = Program(words, variables, folder, output_to)
        with program.receiving_signals():
            try:
                busy = False
                while not program.finished(0 if busy else _POLL_SECONDS):
                    discover()
                    busy = any([spool.advance() for spool in spools.values()])  # noqa: C419, each must advance
            except Exception as error:  # the program runs on, whatever becomes of us
                watched.fault = error
            watched.code = program.wait()
        with suppress(OSError):
            discover()
        # The logs first, so that the program's messages find the calls that they are about.
        for _, spool in sorted(spools.items()):
            spool.finish()
    return watched


def _its_settings(watched: Watched, settings: Settings) -> Settings:
    """The cuDNN that the program loaded, unless the user named another."""
    if settings.cudnn or settings.python:
        return settings
    python = watched.words[0] if _PYTHON.fullmatch(Path(watched.words[0]).name) else None
    # The parts do the work, and the search path may have taken them from elsewhere than the dispatcher.
    parts = sorted((file for file in watched.libraries if "libcudnn" in file), key=lambda file: "libcudnn." in file)
    folder = next((Path(file).parent for file in parts if locate.dispatcher_in(Path(file).parent)), None)
    usual = locate.default_copy(locate.interpreter(python))
    if folder and usual and usual.folder.resolve() == folder:
        folder = None  # printed commands need not name it, and it loads as the program loaded it
    own = python is None or shutil.which(python) == sys.executable
    return replace(settings, cudnn=str(folder) if folder else None, python=None if own else python)


def _forgive_messages(observed: Observed) -> None:
    """A program that finished survived the errors that it printed. Wrong values and cuDNN's own log still count."""
    printed = [
        finding.message for finding in observed.findings.values() if finding.severity == "error" and not finding.call
    ]
    observed.findings = {key: each for key, each in observed.findings.items() if each.message not in printed}
    for key, failure in list(observed.failures.items()):
        if failure.from_message and failure.attempt.outcome != "wrong":
            printed.append(failure.attempt.status or failure.attempt.trace.partition("\n")[0][:200])
            del observed.failures[key]
    if printed:
        message = "the program printed an error, and then finished"
        observed.say(Finding("survived-error", message, list(dict.fromkeys(printed))[:5], "warning"))


def diagnose_watched(watched: Watched, settings: Settings, replay_all: bool, progress: Progress) -> Report:
    if watched.fault:
        raise watched.fault
    if watched.code == 0:
        _forgive_messages(watched.observed)
    report = report_of(watched.observed, of_program=True)
    report.environment.libraries = sorted(watched.libraries)
    report.command = f"cudnndiag run -- {shlex.join(watched.words)}"
    replayable = any(case.passes and (replay_all or case.verdict != "ok") for case in report.convolutions)
    if replayable or report.verdict == "failed":
        with Session(_its_settings(watched, settings)) as session:
            if replayable:
                replay(report, session, progress, only_failing=not replay_all)
            leading, report.findings = report.findings[:1], blamed(report.findings, session, of_program=True)
            if report.verdict == "failed" and report.findings[:1] != leading:
                report.summary = report.findings[0].message
    if watched.code:
        how = f"was ended by {signal_name(-watched.code)}" if watched.code < 0 else f"exited with {watched.code}"
        report.notices.insert(0, f"The program {how}.")
        if report.verdict == "ok":
            report.verdict, report.summary = "undetermined", f"the program {how}, but no call to cuDNN is seen to fail"
            message = f"the program {how}, for a reason that neither cuDNN's log nor its output shows"
            report.findings.insert(0, Finding("program-failed", message, severity="warning"))
    add_next_steps(report)
    return report
