"""Runs the user's program so that it hardly notices: input, output, signals and the exit code pass through."""

import errno
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cudnndiag.core.errors import InputError
from cudnndiag.driver.scratch import unusable

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_NO_PROGRAM = (errno.EACCES, errno.ENOEXEC)
_WITNESS_SECONDS = 0.1
_WINDOW_SIZE_BYTES = 8
_PIECE = 1 << 16
_LAST_WORDS_SECONDS = 1.0


def _channel(destination: int) -> tuple[int, int]:
    """A terminal where the destination is one, so that the program keeps its colours and progress bars."""
    if sys.platform == "win32" or not os.isatty(destination):
        return os.pipe()
    import fcntl
    import termios
    import tty

    ours, theirs = os.openpty()
    tty.setraw(theirs)  # the real terminal translates line ends already
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(destination, termios.TIOCGWINSZ, bytes(_WINDOW_SIZE_BYTES)))
    return ours, theirs


class _Tee(threading.Thread):
    def __init__(self, source: int, destination: int, spool: Path) -> None:
        super().__init__(daemon=True)
        self.source, self.destination = source, destination
        try:
            self._spool = spool.open("wb")
        except OSError as error:
            raise unusable(error) from None
        self.writing = False
        self.spool_error: OSError | None = None
        self.destination_error: OSError | None = None

    def run(self) -> None:
        # An error is a terminal's way to end, or a reader that has gone. Closing passes the latter on to the program.
        with suppress(OSError), self._spool, open(self.source, "rb", buffering=0) as source:
            while data := source.read(_PIECE):
                self.writing = True
                self._keep(data)
                self._pass_on(data)
                self.writing = False
        self.writing = False

    def _keep(self, data: bytes) -> None:
        try:
            self._spool.write(data)
            self._spool.flush()
        except OSError as error:  # a full disk must not stop the program's output
            self.spool_error = error

    def _pass_on(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self.destination, data) :]
            except BlockingIOError:
                select.select([], [self.destination], [])
            except BrokenPipeError:
                raise
            except OSError as error:  # on its own, the program would not be killed for this
                self.destination_error = error
                return


class Program:
    def __init__(self, words: Sequence[str], variables: Mapping[str, str], folder: Path, output_to: int) -> None:
        """What it prints is also written to output.1 and output.2 in `folder`."""
        self._tees, ends = [], []
        self._folder = folder
        # One channel where both lead to the same place, or their lines would change order.
        shared = os.path.sameopenfile(output_to, 2)
        for number, destination in [(1, output_to), (2, 2)][: 1 if shared else 2]:
            ours, theirs = _channel(destination)
            self._tees.append(_Tee(ours, destination, folder / f"output.{number}"))
            ends.append(theirs)
        try:
            # Descriptors that we inherited, such as make's job server, are the program's too.
            self._process = subprocess.Popen(words, stdout=ends[0], stderr=ends[-1], env=variables, close_fds=False)
        except OSError as error:
            hint = " Name its interpreter, as in `-- python train.py`." if error.errno in _NO_PROGRAM else ""
            raise InputError(f"{words[0]} cannot be run: {error.strerror}.{hint}") from None
        finally:
            for tee, end in zip(self._tees, ends, strict=True):
                os.close(end)
                tee.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def spool_error(self) -> OSError | None:
        """Why some of its output is missing from the folder."""
        return next((tee.spool_error for tee in self._tees if tee.spool_error), None)

    @property
    def destination_error(self) -> OSError | None:
        """Why some of its output did not reach the user."""
        return next((tee.destination_error for tee in self._tees if tee.destination_error), None)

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
            if tee.is_alive():  # without a reader, that process would die of its next write
                with suppress(OSError):
                    subprocess.Popen(["cat"], stdin=tee.source, stdout=tee.destination, stderr=subprocess.DEVNULL)
        return code

    @contextmanager
    def receiving_signals(self) -> Iterator[None]:
        witness = _Witness(self._folder)

        def forward(number: int, frame: object) -> None:
            if not witness.saw(number):
                self._process.send_signal(number)

        numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
        previous = {number: signal.signal(number, forward) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            witness.dismiss()


class _Witness:
    """A signal to the whole process group, as from Ctrl-C or a CI system, has reached the program already.

    Sending it again could interrupt the program's handler. An idle process in the group shows which kind it was.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder  # where a core file would be removed
        self._summon()

    def _summon(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, cwd=self._folder
            )

    def saw(self, number: int) -> bool:
        if self._process is None:
            return number == signal.SIGINT  # as on Windows, whose console sends it to every process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_WITNESS_SECONDS)
        seen = self._process.returncode == -number
        self.dismiss()
        self._summon()
        return seen

    def dismiss(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
