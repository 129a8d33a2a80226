"""Runs the user's program so that it hardly notices: input, output, signals and the exit code pass through."""

import errno
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cudnndiag.model.errors import InputError

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_PIECE = 1 << 16
_LAST_WORDS_SECONDS = 1.0


def _channel(destination: int) -> tuple[int, int]:
    """A terminal where the destination is one, so that the program keeps its colours and progress bars."""
    if sys.platform == "win32" or not os.isatty(destination):
        return os.pipe()
    import termios
    import tty

    ours, theirs = os.openpty()
    tty.setraw(theirs)  # the real terminal translates line ends already
    termios.tcsetwinsize(theirs, termios.tcgetwinsize(destination))
    return ours, theirs


class _Tee(threading.Thread):
    def __init__(self, source: int, destination: int, spool: Path) -> None:
        super().__init__(daemon=True)
        self._source, self._destination = source, destination
        self._spool = spool.open("wb", buffering=0)
        self.writing = False

    def run(self) -> None:
        # An error is a terminal's way to end, or a closed destination. Closing passes the latter on to the program.
        with suppress(OSError), self._spool, open(self._source, "rb", buffering=0) as source:
            while data := source.read(_PIECE):
                self.writing = True
                with suppress(OSError):  # a full disk must not stop the program's output
                    self._spool.write(data)
                while data:
                    data = data[os.write(self._destination, data) :]
                self.writing = False
        self.writing = False


class Program:
    def __init__(self, words: Sequence[str], variables: Mapping[str, str], folder: Path, output_to: int) -> None:
        """What it prints is also written to output.1 and output.2 in `folder`."""
        self._tees, ends = [], []
        for number, destination in ((1, output_to), (2, 2)):
            ours, theirs = _channel(destination)
            self._tees.append(_Tee(ours, destination, folder / f"output.{number}"))
            ends.append(theirs)
        try:
            # Descriptors that we inherited, such as make's job server, are the program's too.
            self._process = subprocess.Popen(words, stdout=ends[0], stderr=ends[1], env=variables, close_fds=False)
        except OSError as error:
            hint = " Name its interpreter, as in `-- python train.py`." if error.errno != errno.ENOENT else ""
            raise InputError(f"{words[0]} cannot be run: {error.strerror}.{hint}") from None
        finally:
            for tee, end in zip(self._tees, ends, strict=True):
                os.close(end)
                tee.start()

    def finished(self, seconds: float = 0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def wait(self) -> int:
        """Its exit code, or minus the signal that ended it."""
        code = self._process.wait()
        for tee in self._tees:
            # A process that it left behind may hold the pipe open for ever; a slow reader of ours is waited for.
            tee.join(_LAST_WORDS_SECONDS)
            while tee.is_alive() and tee.writing:
                tee.join(_LAST_WORDS_SECONDS)
        return code

    @contextmanager
    def receiving_signals(self) -> Iterator[None]:
        def forward(number: int, frame: object) -> None:
            # A terminal sends the keyboard's signals to the program itself.
            if not (signal.Signals(number).name in _FROM_KEYBOARD and _in_foreground()):
                self._process.send_signal(number)

        numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
        previous = {number: signal.signal(number, forward) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
