"""Becomes the `sitecustomize` of every Python that the program starts. Even Python 2 must be able to read it."""

import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start():  # type: () -> None
    try:
        if sys.version_info >= (3, 9):  # noqa: UP036, the program's Python may be older than ours
            __import__("_cudnndiag_hook.arrival").arrival.await_pytorch(FOLDER)
    except Exception:  # a fault of ours costs only the names
        pass
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    # The user's own takes our place. If there is none, `site` expects the ImportError and says nothing.
    ours = sys.modules.pop("sitecustomize")
    _kept.append(ours)  # Python 2 empties a module that nothing refers to
    __import__("sitecustomize")


_kept = []  # type: list[object]
if __name__ == "sitecustomize":
    _start()
