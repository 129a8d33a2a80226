"""The entry point. Commands import their machinery only when they run, which keeps --help quick."""

import os
import signal
import sys
from typing import NoReturn

import click

from cudnndiag import __version__
from cudnndiag.cli import check, conv, doctor, explain, hunt, log, output, run
from cudnndiag.model.errors import InputError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="cudnndiag")
def cli() -> None:
    """Find out why a cuDNN convolution fails or gives wrong numbers, and get a fix that was seen to work.

    Exit codes: 0 ok, 1 failed, 2 bad usage or input, 3 undetermined.
    """


for module in (conv, log, run, doctor, check, hunt, explain):
    cli.add_command(module.command)


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt


def _dispatch() -> int:
    try:
        return int(cli.main(prog_name="cudnndiag", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return output.BAD_USAGE
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "cudnndiag"
        return output.complain(f"{error.format_message()} ({command} --help has examples)")
    except InputError as error:
        return output.complain(str(error))
    except click.Abort:
        return output.INTERRUPTED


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
    code = _dispatch()
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)
