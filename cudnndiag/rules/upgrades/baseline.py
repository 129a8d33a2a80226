"""An earlier JSON report, against which `check` fails only on what got worse."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cudnndiag.core.errors import InputError
from cudnndiag.core.files.kinds import REPORT, refuse_other_kind
from cudnndiag.core.results.evidence import FAULTS, RUNS, Case, Environment
from cudnndiag.core.results.report import SCHEMA_VERSION
from cudnndiag.core.results.timing import Timing
from cudnndiag.core.subjects import Problem
from cudnndiag.ops.command_lines import problems_in
from cudnndiag.ops.registry import OPERATIONS, WITH_COMMANDS
from cudnndiag.rules.attempts.diagnose import diagnose


class _Before(NamedTuple):
    verdict: str
    faults: frozenset[tuple[str | None, int | None, str]]
    ran: bool
    timing: Timing | None
    codes: frozenset[str]  # of its findings
    refusals: frozenset[tuple[str | None, bool]]  # each status, and whether memory was short


def _before(case: dict[str, Any], codes: frozenset[str]) -> _Before:
    attempts = case["attempts"]
    faults = frozenset((each["api"], each["id"], each["outcome"]) for each in attempts if each["outcome"] in FAULTS)
    timing = Timing.from_json(case["timing"]) if case.get("timing") else None
    ran = any(each["outcome"] in RUNS + FAULTS for each in attempts)
    refusals = frozenset((each["status"], bool(each.get("shortage"))) for each in attempts)
    return _Before(case["verdict"], faults, ran, timing if timing and timing.median_ms > 0 else None, codes, refusals)


def _cases_in(report: dict[str, Any]) -> Iterator[tuple[Problem, _Before]]:
    for key in (OPERATIONS[name].key for name in WITH_COMMANDS):
        codes: dict[int, set[str]] = {}
        for finding in report.get("findings", ()):
            for position in finding.get(key, ()):
                codes.setdefault(position, set()).add(finding["code"])
        for position, case in enumerate(report.get(key, ())):
            for problem in problems_in(case["command"]) if case["command"] else ():
                yield problem, _before(case, frozenset(codes.get(position, ())))


class Baseline:
    """Cases are matched by the problem that their command describes, however a release spells that command."""

    def __init__(self, path: str | Path) -> None:
        try:
            report = json.loads(Path(path).read_bytes())
            version = report["schema_version"]
            if version > SCHEMA_VERSION:
                raise InputError(f"{path} has schema_version {version}, which is newer than this cudnndiag reads.")
            self._before = dict(_cases_in(report))
            self._gpu = report.get("environment", {}).get("gpu")
        except OSError as error:
            raise InputError(f"--baseline {path} cannot be read: {error.strerror}.") from None
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            refuse_other_kind(path, REPORT, "a report from `check --format json`")
            raise InputError(f"--baseline {path} is no report from `check --format json`.") from None

    def _of(self, case: Case) -> _Before | None:
        return self._before.get(problems_in(case.command)[0]) if case.command else None

    def timing_of(self, case: Case) -> Timing | None:
        before = self._of(case)
        return before.timing if before else None

    def why_times_differ(self, here: Environment) -> str | None:
        """Why its times say nothing of this machine's, if that is so."""
        if not any(before.timing for before in self._before.values()):
            return "it has no times, since it was made without --speed"
        if self._gpu != here.gpu:
            return f"it is from {self._gpu or 'an unknown GPU'}, and this GPU is {here.gpu}"
        return None

    def excuses(self, case: Case, environment: Environment) -> bool:
        """Whether the case failed there too. Another engine, kind of fault or cause, or no longer running, is worse."""
        before = self._of(case)
        if before is None or not before.verdict == case.verdict == "failed":
            return False
        if faults := {(attempt.api, attempt.id, attempt.outcome) for attempt in case.having(*FAULTS)}:
            return faults <= before.faults
        if before.ran and not case.having(*RUNS):
            return False
        codes = {finding.code for finding in diagnose(case, environment) if finding.severity == "error"}
        if "undetermined" not in codes | before.codes:
            return codes <= before.codes
        # Where one side could name no cause, cuDNN's own answers are all that the two have in common.
        return {(each.status, bool(each.shortage)) for each in case.having("refused")} <= before.refusals
