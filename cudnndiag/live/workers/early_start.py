"""A worker for the first GPU, started before the command is parsed, so that its context is made meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cudnndiag.core.errors import InputError
from cudnndiag.live.workers.child import Child
from cudnndiag.live.workers.scratch import new_folder, remove_folder

DEVICE = 0
_unclaimed: list[Child] = []


@contextmanager
def head_start() -> Iterator[None]:
    folder = child = None
    try:
        # An error happens again when the command starts its worker, and is reported then.
        with suppress(OSError, InputError):
            folder = new_folder()
            child = Child(folder, "early", "serve", DEVICE)
            _unclaimed.append(child)
        yield
    finally:
        _unclaimed.clear()
        if child:
            child.kill()
        if folder:
            remove_folder(folder)


def claim() -> Child | None:
    """The caller ends it. Its files stay until the head start's block ends."""
    try:
        return _unclaimed.pop()
    except IndexError:
        return None
