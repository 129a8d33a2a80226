"""`cudnndiag run`."""

from contextlib import ExitStack
from typing import Any

import click

from cudnndiag.cli import flags as shared
from cudnndiag.cli import log, output
from cudnndiag.model.errors import InputError

_STANDARD_OUTPUT, _STANDARD_ERROR = 1, 2


@click.command(
    "run",
    short_help="Run a program with cuDNN's logging on, then diagnose it.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--replay", is_flag=True, help="Replay and verify every convolution, not only those that failed.")
@log.emit_suite
@shared.machine()
@shared.save_log
@shared.report
def command(program: tuple[str, ...], **flags: Any) -> int:
    """Run PROGRAM with cuDNN's logging on, diagnose the logs with its output, and replay what failed.

    Input, output and signals pass through, and so does an exit code other than 0. With --format json or junit and no
    --output, the program's standard output goes to standard error. The logs take about 128 MB of disk at most for
    each running process, unless --save-log keeps them.

    \b
    Example:
      cudnndiag run -- python train.py --epochs 1
    """
    from cudnndiag.probe.session import check_settings
    from cudnndiag.probe.watch import diagnose_watched, watch

    output.check_destinations(flags)
    settings = shared.one_setting(flags)
    check_settings(settings)
    report_on_output = flags["format"] in ("json", "junit") and flags["output"] in (None, "-")
    with ExitStack() as cleanup:
        copy = cleanup.enter_context(open(flags["save_log"], "wb", buffering=0)) if flags["save_log"] else None
        watched = watch(program, _STANDARD_ERROR if report_on_output else _STANDARD_OUTPUT, copy)
    try:
        report = output.guarded(lambda progress: diagnose_watched(watched, settings, flags["replay"], progress))
        log.write_suite(report, flags["emit_suite"])
        code = output.deliver(report, flags)
    except InputError as error:
        code = output.complain(str(error))
    return watched.exit_code or code
