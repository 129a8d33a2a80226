"""A worker for the first GPU, started before the command is parsed, so that its context is made meanwhile."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cudnndiag.probe.child import Child, new_folder

DEVICE = 0
_unclaimed: list[Child] = []


@contextmanager
def head_start() -> Iterator[None]:
    folder = child = None
    try:
        with suppress(OSError):  # it happens again when the command starts its worker, and is reported then
            folder = new_folder()
            child = Child(folder, "early", "serve", DEVICE)
            _unclaimed.append(child)
        yield
    finally:
        if unneeded := claim():
            unneeded.kill()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        if folder and child and folder.exists():  # Windows and NFS keep the open files of a child that is still ending
            child.kill()
            shutil.rmtree(folder, ignore_errors=True)


def claim() -> Child | None:
    """The caller ends it. Its files stay until the head start's block ends."""
    try:
        return _unclaimed.pop()
    except IndexError:
        return None
