"""The process's entry point: its signals and streams, and a head start for the worker."""

import gc
import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

INTERRUPTED = 130
_GPU_COMMANDS = ("conv", "check", "hunt", "doctor")
_NOT_THE_FIRST_GPU = ("--target", "--device", "--help", "-h")


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt


def _head_start(words: list[str]) -> AbstractContextManager[None]:
    """Guesses from the bare words, since importing what parses them is the time to be saved."""
    if not words or words[0] not in _GPU_COMMANDS or any(word.startswith(_NOT_THE_FIRST_GPU) for word in words):
        return nullcontext()
    from cudnndiag.probe.early import head_start

    return head_start()


def main() -> NoReturn:
    # A CI system cancels a job with SIGTERM, and the child and its files must go then too.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), _interrupt)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115, it lives as long as the process
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _head_start(sys.argv[1:]):
            from cudnndiag.cli.main import dispatch

            code = dispatch()
    except KeyboardInterrupt:
        code = INTERRUPTED
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # spares the interpreter's exit a walk over every object
    sys.exit(code)
