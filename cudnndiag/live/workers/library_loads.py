"""Loads an installation's libraries in a child, one at a time, and keeps what each one said."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cudnndiag.live.workers.child import Child
from cudnndiag.live.workers.connection import LEAST_START_SECONDS
from cudnndiag.live.workers.scratch import scratch_folder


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
