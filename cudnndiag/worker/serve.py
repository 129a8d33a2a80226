"""The worker's main loop: JSON requests on standard input, JSON events on standard output, one a line.

The first request holds the settings, and is answered by `ready`. Every later one is answered by events up to `done`.
"""

import json
import os
import queue
import sys
import threading
import traceback
from contextlib import ExitStack
from typing import NoReturn

from cudnndiag.install.mapped import mapped_libraries
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.job import Event, Job, Machine, RuinedError
from cudnndiag.worker.library import RefusalError
from cudnndiag.worker.startup import StartupError, start


class _Channel:
    def __init__(self) -> None:
        # cuDNN prints loader errors on standard output, so the events move to a descriptor of their own.
        self._replies = os.fdopen(os.dup(1), "w", encoding="ascii")
        os.dup2(2, 1)
        self._trace = os.environ.get("CUDNNDIAG_TRACE")
        self.requests: queue.SimpleQueue[Event] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> NoReturn:
        """In a thread, so that the process ends with its parent even while cuDNN hangs."""
        for line in sys.stdin:
            self.requests.put(json.loads(line))
        os._exit(0)

    def emit(self, event: Event) -> None:
        if self._trace and os.path.exists(self._trace):
            event["trace_at"] = os.path.getsize(self._trace)
        self._replies.write(json.dumps(event) + "\n")
        self._replies.flush()


def _answer(machine: Machine, request: Event, channel: _Channel) -> Event:
    if request["request"] == "run":
        Job(machine, request, channel.emit).run()
        return {}
    if request["request"] == "libraries":
        return {"libraries": mapped_libraries()}
    with ExitStack() as cleanup:
        try:
            return {"device": Backend(machine.cudnn, cleanup).describe_real_device()}
        except RefusalError as refusal:
            return {"refused": str(refusal)}


def _serve(channel: _Channel) -> None:
    facts: Event = {}
    try:
        machine = start(channel.requests.get(), facts, ExitStack())
    except StartupError as error:
        channel.emit({"event": "ready", "facts": facts, "failure": error.failure})
        return
    channel.emit({"event": "ready", "facts": facts})
    while machine:
        channel.emit({"event": "done", **_answer(machine, channel.requests.get(), channel)})


def main() -> NoReturn:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is a result here, and must leave no core file
    channel = _Channel()
    try:
        _serve(channel)
    except RuinedError:
        channel.emit({"event": "done", "ruined": True})
    except Exception:
        channel.emit({"event": "bug", "traceback": traceback.format_exc()})
    os._exit(0)
