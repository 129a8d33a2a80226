"""Passes a program's output on, and keeps a copy.

It runs as a process of its own, so that it never waits for the reader, and needs only the standard library.
"""

import mmap
import os
import select
import signal
import sys

# The bytes of the state that it shares with its parent. An error is given by its number.
WRITING, SPOOL_ERROR, DESTINATION_ERROR, STATE_BYTES = range(4)
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PIECE = 1 << 20


def copy(source: int, destination: int, spool: int, state: mmap.mmap) -> None:
    """An error is a terminal's way to end, or a reader that has gone. Closing passes the latter on to the program."""
    parent = os.getppid()
    try:
        while data := os.read(source, _PIECE):
            state[WRITING] = True
            # A process that the program left behind may print long after the last reader of the copy has gone.
            if os.getppid() == parent and os.fstat(spool).st_nlink:
                _write(spool, data, state, SPOOL_ERROR)
            _write(destination, data, state, DESTINATION_ERROR)
            state[WRITING] = False
    except OSError:
        state[WRITING] = False
    finally:
        os.close(source)
        os.close(spool)


def _write(descriptor: int, data: bytes, state: mmap.mmap, error_at: int) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise
        except OSError as error:  # on its own, the program would not be killed for a full disk
            state[error_at] = min(error.errno or 1, 255)
            return


if __name__ == "__main__":
    for name in SIGNALS:  # a scheduler signals every process of a job, and the program's last words must get through
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    copy(0, 1, int(sys.argv[1]), mmap.mmap(int(sys.argv[2]), STATE_BYTES))
