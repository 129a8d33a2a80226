"""The worker's main loop.

The first request holds the settings, and is answered by events up to `ready`; every later one by events up to `done`.
"""

import os
import traceback
from contextlib import ExitStack
from typing import Any, NoReturn

from cudnndiag.core.protocol import Facts, Question, Run
from cudnndiag.install.mapped import mapped_libraries
from cudnndiag.ops.registry import part_of
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.channel import Channel
from cudnndiag.worker.job import Job, RuinedError
from cudnndiag.worker.library import RefusalError
from cudnndiag.worker.startup import StartupError, start
from cudnndiag.worker.task import Machine


def _answer(machine: Machine, request: Run | Question, channel: Channel) -> dict[str, Any]:
    if request["request"] == "run":
        Job(machine, part_of(request["operation"], "device.task", "TASK"), request, channel.emit).run()
        return {}
    if request["request"] == "libraries":
        return {"libraries": mapped_libraries()}
    if request["request"] == "processes":
        return {"processes": machine.gpu.processes() if machine.gpu else None}
    with ExitStack() as cleanup:
        try:
            return {"device": Backend(machine.cudnn, cleanup).describe_real_device()}
        except RefusalError as refusal:
            return {"refused": str(refusal)}


def _serve(channel: Channel) -> None:
    facts: Facts = {}
    try:
        machine = start(channel.requests.get(), facts, ExitStack(), channel.emit)
    except StartupError as error:
        channel.emit({"event": "ready", "facts": facts, "failure": error.failure})
        return
    channel.emit({"event": "ready", "facts": facts})
    while machine:
        channel.emit({"event": "done", "answer": _answer(machine, channel.requests.get(), channel)})


def main() -> NoReturn:
    channel = Channel()
    try:
        _serve(channel)
    except RuinedError:
        channel.emit({"event": "done", "ruined": True})
    except Exception:
        channel.emit({"event": "bug", "traceback": traceback.format_exc()})
    os._exit(0)
