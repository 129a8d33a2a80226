"""Writes a file whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """What is written takes the file's place only if the block ends well. Raises `OSError`."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device cannot be replaced
        with open(path, "wb") as stream:
            yield stream
        return
    final = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(final), f".cudnndiag-{os.urandom(6).hex()}.part")
    try:
        with open(partial, "xb") as stream:
            with suppress(OSError):
                os.chmod(partial, stat.S_IMODE(os.stat(final).st_mode))
            yield stream
        os.replace(partial, final)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
