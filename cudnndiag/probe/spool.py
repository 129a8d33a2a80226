"""Reads files while a program writes them, and gives their disk space back, so that a long run needs little.

The program writes to ordinary files and never waits for us. If it gets too far ahead, the backlog is dropped.
"""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from cudnndiag.model.errors import InputError
from cudnndiag.parse.observed import Observed
from cudnndiag.parse.reading import Stream
from cudnndiag.parse.source import CHUNK, decoder

MOST_BACKLOG = 128 << 20  # for each file
_RELEASE_STEP = 4 << 20
_LEAST_RELEASE = 1 << 14  # what an idle process's file may keep
_KEPT_ON_DROP = 8 << 20  # the newest part is where a failure would be
_PUNCH_HOLE_KEEP_SIZE = 0x03


def _punch(descriptor: int, length: int) -> bool:
    """Frees the start of a file without moving the writer's position."""
    if sys.platform != "linux":
        return False
    fallocate = ctypes.CDLL(None).fallocate
    return bool(fallocate(descriptor, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(length)) == 0)


class Spool:
    def __init__(self, path: Path, observed: Observed, copy: BinaryIO | None = None) -> None:
        self._path = path
        self._observed, self._copy = observed, copy
        self._stream: Stream | None = Stream(observed, path.name)
        self._decoder = decoder()
        self._read = self._released = 0
        self._uncopied = b""

    def advance(self) -> bool:
        """Takes one step, and says whether there was anything to read."""
        size = self._path.stat().st_size
        if size <= self._read <= self._released + _LEAST_RELEASE:
            return False
        # Opened for each step, since a launcher can start more processes than we may have open files.
        with self._path.open("r+b", buffering=0) as file:
            if size - self._read > MOST_BACKLOG:
                self._observed.lose("The program logged faster than it could be read, so parts were skipped.")
                self._read = size - min(_KEPT_ON_DROP, MOST_BACKLOG // 2)
                self._feed(b"\n\n")
            file.seek(self._read)
            data = file.read(CHUNK)
            self._read += len(data)
            self._feed(data)
            if not data or self._read - self._released >= _RELEASE_STEP:
                self._release(file)
        return bool(data)

    def _release(self, file: BinaryIO) -> None:
        if _punch(file.fileno(), self._read):
            self._released = self._read
        elif self._read - self._released >= MOST_BACKLOG // 2:
            # Without holes, emptying the file frees it too: the writer goes on at its old position.
            rest = file.read(MOST_BACKLOG)
            with suppress(OSError):
                file.truncate(0)
            self._feed(rest)
            self._released = self._read = self._read + len(rest)

    def _feed(self, data: bytes) -> None:
        if self._copy:
            # Whole records only, since several processes share the copy.
            whole, blank, self._uncopied = (self._uncopied + data.replace(b"\0", b"")).rpartition(b"\n\n\n")
            self._save(whole + blank)
        if self._stream and data:
            try:
                self._stream.feed(self._decoder.decode(data))
            except InputError as limit:
                # The program runs on whatever we think of its log, and its file must still be emptied.
                self._observed.lose(f"Reading stopped early: {limit}")
                self._stream = None

    def _save(self, data: bytes) -> None:
        try:
            if self._copy:
                self._copy.write(data)
        except OSError as error:
            self._observed.notices[f"The saved log is incomplete: {error.strerror}."] = None
            self._copy = None

    def finish(self) -> None:
        # Only up to the present end, since a process that the program left behind may write on.
        end = self._path.stat().st_size
        while self._read < end and self.advance():
            pass
        self._save(self._uncopied)
        if self._stream:
            with suppress(InputError):
                self._stream.finish()
