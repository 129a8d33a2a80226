"""A worker for the first GPU, started before the command is parsed, so that its context is made meanwhile."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from cudnndiag.core.errors import InputError
from cudnndiag.live.workers.child import Child
from cudnndiag.live.workers.scratch import scratch_folder

DEVICE = 0
_unclaimed: list[Child] = []


@contextmanager
def head_start() -> Iterator[None]:
    with ExitStack() as cleanup:
        # An error happens again when the command starts its worker, and is reported then.
        with suppress(OSError, InputError):
            child = Child(cleanup.enter_context(scratch_folder()), "early", "serve", DEVICE)
            cleanup.callback(child.kill)
            cleanup.callback(_unclaimed.clear)
            _unclaimed.append(child)
        yield


def claim() -> Child | None:
    """The caller ends it. Its files stay until the head start's block ends."""
    try:
        return _unclaimed.pop()
    except IndexError:
        return None
