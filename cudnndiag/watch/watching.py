"""Runs a program with cuDNN's logging on, and gathers its logs, its output and the notes of the hook."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from cudnndiag.core.words import listing
from cudnndiag.install import locate
from cudnndiag.live.workers.child import logging_variables
from cudnndiag.live.workers.scratch import scratch_folder, unusable, write_error
from cudnndiag.logs.observed import Observed
from cudnndiag.rules.programs.exits import Processes
from cudnndiag.watch.hook import HookSettings, collect_notes, install_hook
from cudnndiag.watch.left_behind import still_logging
from cudnndiag.watch.mappings import Mappings
from cudnndiag.watch.program import Program
from cudnndiag.watch.scripts import may_lose_an_exit_code, shell_code_of
from cudnndiag.watch.search_path import stand_in
from cudnndiag.watch.spool import Spool, note_loss

_POLL_SECONDS = 0.02
# A short program can load cuDNN and end between two ordinary looks.
_EARLY_POLL_SECONDS, _EARLY_SECONDS = 0.001, 3
_LOG = "cudnn"
_HOOK = ".hook"


@dataclass
class Watched:
    words: Sequence[str]
    hooks: bool = True
    processes: Processes = field(default_factory=lambda: Processes("", set(), False, ""))
    code: int = 0  # negative for a signal
    was_signalled: bool = False  # someone wants it, and so us, to end
    ended_by_ctrl_c: bool = False
    observed: Observed = field(default_factory=Observed)
    mappings: Mappings = field(default_factory=Mappings)
    fault: Exception | None = None  # of ours, while the program ran
    copied: bool = False  # whether there was anything to put into the copy of the log
    copy_error: OSError | None = None  # why the copy of the log is incomplete
    output_error: OSError | None = None  # why some of the program's output did not reach the user

    @property
    def libraries(self) -> set[str]:
        return {file for files in self.mappings.by_process.values() for file in files}

    @property
    def exit_code(self) -> int:
        return 128 - self.code if self.code < 0 else self.code


def _pause(running_for: float) -> float:
    return _EARLY_POLL_SECONDS if running_for < _EARLY_SECONDS else _POLL_SECONDS


def watch(words: Sequence[str], output_to: int, copy: BinaryIO | None, hook: HookSettings | None = None) -> Watched:
    watched = Watched(words, hook is not None)
    watched.observed.hooked.verifying = bool(hook and hook.verify)
    spools: dict[str, Spool] = {}
    with scratch_folder() as folder:
        variables = os.environ | logging_variables(folder / _LOG, per_process=True)
        if Path(words[0]).name.startswith("julia"):
            variables.setdefault("JULIA_DEBUG", "CUDNN,cuDNN")  # Julia takes the log over, and prints it only so
        shell_code = shell_code_of(words)
        if hook and (entries := stand_in(shell_code, variables)):
            try:
                variables |= install_hook(folder / _HOOK, hook, entries, variables)
            except OSError as error:
                raise unusable(error) from None
        elif hook:
            watched.observed.hooked.blind["launch-script"] = ""

        def discover() -> None:
            note_loss(watched.observed, write_error(folder))
            for file in sorted(set(locate.files_in(folder)) - spools.keys()):
                kind, _, number = file.partition(".")
                if kind == _LOG:
                    watched.mappings.follow(number)
                if kind:  # hidden files are the folder's own
                    spools[file] = Spool(folder / file, watched.observed, copy if kind == _LOG else None)

        program = Program(words, variables, folder, output_to)
        with program.receiving_signals():
            try:
                watched.mappings.follow(str(program.pid))
                busy, started = False, time.monotonic()
                while not program.finished(0 if busy else _pause(time.monotonic() - started)):
                    watched.mappings.look()
                    discover()
                    busy = any([spool.advance() for spool in spools.values()])  # noqa: C419, each must advance
            except Exception as error:  # the program runs on, whatever becomes of us
                watched.fault = error
            watched.code = program.wait()
        watched.was_signalled, watched.ended_by_ctrl_c = program.was_signalled, program.ended_by_ctrl_c
        note_loss(watched.observed, program.spool_error)
        watched.output_error = program.destination_error
        try:
            if not program.was_signalled and (processes := still_logging(folder / _LOG)):
                watched.observed.lose(
                    f"The program left work running that uses cuDNN (process {listing(processes[:5])}), and the rest "
                    "of its log is lost. Make the program wait for it."
                )
            collect_notes(folder / _HOOK, watched.observed.hooked)
            discover()
            deadline = time.monotonic() + program.seconds_to_read
            # The logs first, so that the program's messages find the calls that they are about.
            for file, spool in sorted(spools.items()):
                kind, _, number = file.partition(".")
                size_limit = watched.mappings.size_limits.get(number) if kind == _LOG else None
                spool.finish(kind == _LOG, size_limit, deadline)
                watched.copy_error = watched.copy_error or spool.copy_error
                watched.copied |= spool.copied
            logging = {file.partition(".")[2] for file in spools if file.startswith(_LOG)}
            last_lines = " ".join(spool.last_line for file, spool in spools.items() if not file.startswith(_LOG))
            watched.processes = Processes(str(program.pid), logging, may_lose_an_exit_code(shell_code), last_lines)
        except Exception as error:  # the program's exit code must still get through
            watched.fault = error
    return watched
