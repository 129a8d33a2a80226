"""A worker's end of the protocol: JSON requests on standard input, JSON events on standard output, one a line."""

import json
import os
import queue
import sys
import threading
from typing import Any, NoReturn

from cudnndiag.core.protocol import Event


class Channel:
    def __init__(self) -> None:
        if sys.platform != "win32":
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort must leave no core file
        # cuDNN prints loader errors on standard output, so the events move to a descriptor of their own.
        self._replies = os.fdopen(os.dup(1), "w", encoding="ascii")
        os.dup2(2, 1)
        self._trace = os.environ.get("CUDNNDIAG_TRACE")
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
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
