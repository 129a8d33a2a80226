"""The parent's end of the worker protocol. Whatever befalls the child becomes an event, and the next gets a new one."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Literal

from cudnndiag.core.protocol import Event, Measured, RawOutcome, Run, Start
from cudnndiag.live.workers.child import EARLY_DEVICE, Child, claim_early_child
from cudnndiag.live.workers.scratch import scratch_folder

_MOST_TRACE_READ = 1 << 21
# Loading a gigabyte of libraries from a cold disk is slow, and is not the hang that --timeout is for.
LEAST_START_SECONDS = 60


class ToolError(Exception):
    """A fault of cudnndiag itself."""


class StoppedError(Exception):
    """The worker was stopped, so its silence says nothing of cuDNN."""


class Worker:
    def __init__(self, settings: Start, timeout: float) -> None:
        self._settings, self.timeout = settings, timeout
        self._cleanup = ExitStack()
        self._folder = self._cleanup.enter_context(scratch_folder())
        self._traces: list[Path] = []
        self._child: Child | None = None
        self._ready: Event | None = None
        self._stopped = False
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        if self._stopped:
            raise StoppedError
        device = None if self._settings["target_named"] else self._settings["device"]
        claimed = claim_early_child() if device == EARLY_DEVICE else None
        self._child = claimed or Child(self._folder, f"worker{len(self._traces)}", "serve", device)
        self._ready = None
        self._traces.append(self._child.trace)
        self._child.send(self._settings)

    def _receive(self, timeout: float) -> Event:
        child = self._child
        assert child
        event = child.receive(timeout)
        if self._stopped:
            raise StoppedError
        if event["event"] == "bug":
            raise ToolError(event["traceback"])
        if event["event"] in ("died", "timeout") and (output := child.output()):
            event["how"] += f", after printing: {output}"
        return event

    def ready(self) -> Event:
        """What the child found at its start: `facts`, and a `failure` if it cannot work."""
        if self._child is None:
            self._start()
        if self._ready is None:
            self._ready = self._await_start()
        return self._ready

    def _await_start(self) -> Event:
        loading_ahead = False
        while (event := self._receive(max(self.timeout, LEAST_START_SECONDS)))["event"] == "ahead":
            loading_ahead = event["loading"]
        if event["event"] == "died" and loading_ahead:  # see `load_ahead` in worker/startup.py
            self._settings = self._settings | {"load_ahead": False}
            self._traces.pop().unlink(missing_ok=True)
            self._retire()
            self._start()
            return self._await_start()
        if event["event"] != "ready":
            return {"event": "ready", "facts": {}, "failure": {"stage": "crash", "message": event["how"]}}
        if "failure" in event and self._child:
            event["failure"]["output"] = self._child.output()
        return event

    def ask(self, request: Literal["libraries", "device", "processes"]) -> dict[str, Any]:
        """A question that has a single answer. Empty where the child is in no state to give it."""
        if self._stopped or self._child is None or "failure" in self.ready():
            return {}
        self._child.send({"request": request})
        event = self._receive(self.timeout)
        if event["event"] != "done":
            self._retire()
            return {}
        return event["answer"]

    def attempts(self, request: Run) -> list[Measured]:
        """Every attempt of one request, through as many children as it takes."""
        attempts: list[Measured] = []
        while True:
            alive = self._exchange(request, attempts)
            settled = [event["id"] for event in attempts if "id" in event and event["outcome"] != "refused"]
            if alive or not request["every"] or not attempts or "id" not in attempts[-1]:
                return attempts
            request = request.copy()
            request["skip"] = settled

    def _exchange(self, request: Run, attempts: list[Measured]) -> bool:
        if failure := self.ready().get("failure"):
            self._retire()
            attempts.append(
                {"outcome": "crashed", "by": "worker", "reason": f"no new worker started: {failure['message']}"}
            )
            return False
        child = self._child
        assert child
        child.send(request)
        current: Measured = {}
        start = 0
        while (event := self._receive(self.timeout))["event"] not in ("done", "died", "timeout"):
            if event["event"] == "begin":
                current, start = event["attempt"], event.get("trace_at", 0)
            elif event["event"] == "planned":
                current = current | event["attempt"]
            else:
                attempt = current | event["attempt"]
                attempts.append(self._with_trace(child, attempt, start, event.get("trace_at"), request["traced"]))
        if event["event"] != "done":
            outcome: RawOutcome = "crashed" if event["event"] == "died" else "timeout"
            lost: Measured = {"outcome": outcome, "by": "worker", "reason": event["how"]}
            attempts.append(self._with_trace(child, current | lost, start, None, request["traced"]))
        elif not event.get("ruined"):
            return True
        self._retire()
        return False

    def _with_trace(self, child: Child, attempt: Measured, start: int, end: int | None, traced: bool) -> Measured:
        check = attempt.get("check", {})
        damaged = bool(check) and any(check[key] for key in ("wrong", "unwritten", "nan", "strays"))
        if attempt["outcome"] in ("refused", "crashed", "timeout") or damaged:
            from cudnndiag.logs.trace.tracebacks import failure_in  # a healthy run needs no reader of logs

            trace = child.trace_between(start, end, _MOST_TRACE_READ) if traced else ""
            attempt |= failure_in(trace, attempt)
        return attempt

    def save_trace(self, destination: BinaryIO) -> None:
        for path in self._traces:
            path.parent.stat()  # a child may have logged nothing, but a log that went with its folder is an error
            if path.exists():
                with path.open("rb") as trace:
                    shutil.copyfileobj(trace, destination)

    def _retire(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None

    def stop(self) -> None:
        """Ends the child for good, in the middle of whatever it does. Another thread may call this."""
        self._stopped = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        self.stop()
        self._cleanup.close()
