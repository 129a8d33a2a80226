"""A worker for the first GPU, started before the command is parsed, so that its context is made meanwhile."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cudnndiag.probe.child import Child, new_folder

DEVICE = 0
_unclaimed: list[Child] = []


@contextmanager
def head_start() -> Iterator[None]:
    folder = None
    try:
        with suppress(OSError):  # it happens again when the command starts its worker, and is reported then
            folder = new_folder()
            _unclaimed.append(Child(folder, "early", "serve", DEVICE))
        yield
    finally:
        if child := claim():
            child.kill()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def claim() -> Child | None:
    """The caller ends it. Its files stay until the head start's block ends."""
    try:
        return _unclaimed.pop()
    except IndexError:
        return None
