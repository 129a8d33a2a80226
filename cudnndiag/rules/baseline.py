"""An earlier JSON report, against which `check` fails only on what got worse."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from cudnndiag.model.command import command_of
from cudnndiag.model.conv import Conv
from cudnndiag.model.errors import InputError
from cudnndiag.model.evidence import FAULTS, RUNS, Case
from cudnndiag.model.report import SCHEMA_VERSION

# These flags say where a convolution ran, which is what a comparison varies. They end a command.
_WHERE = re.compile(r" --(?:cudnn|python|target|device) .*", re.DOTALL)


class _Before(NamedTuple):
    verdict: str
    faults: frozenset[tuple[str | None, int | None, str]]
    ran: bool


class Baseline:
    def __init__(self, path: str | Path) -> None:
        try:
            report = json.loads(Path(path).read_bytes())
            version = report["schema_version"]
            if version > SCHEMA_VERSION:
                raise InputError(f"{path} has schema_version {version}, which is newer than this cudnndiag reads.")
            self._before = {
                _WHERE.sub("", case["command"] or ""): _Before(
                    case["verdict"],
                    frozenset(
                        (each["api"], each["id"], each["outcome"])
                        for each in case["attempts"]
                        if each["outcome"] in FAULTS
                    ),
                    any(each["outcome"] in RUNS + FAULTS for each in case["attempts"]),
                )
                for case in report["convolutions"]
            }
        except OSError as error:
            raise InputError(f"--baseline {path} cannot be read: {error.strerror}.") from None
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"--baseline {path} is no report from `check --format json` ({error!r:.80}).") from None

    def excuses(self, case: Case) -> bool:
        """Whether the case failed there too. Another engine or kind of fault, or no longer running, is worse."""
        assert isinstance(case.conv, Conv)
        before = self._before.get(command_of([case.conv]))
        faults = {(attempt.api, attempt.id, attempt.outcome) for attempt in case.having(*FAULTS)}
        if before is None or (before.ran and not case.having(*RUNS, *FAULTS)):
            return False
        return before.verdict == case.verdict == "failed" and faults <= before.faults
