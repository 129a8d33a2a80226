"""`cudnndiag check`."""

import os
from typing import Any

import click

from cudnndiag.cli import flags as shared
from cudnndiag.cli import output
from cudnndiag.core.errors import InputError


@click.command("check", short_help="Run a suite of convolutions, for CI.")
@click.argument("suite", required=False, type=click.Path(dir_okay=False))
@shared.every
@click.option(
    "--baseline", type=click.Path(dir_okay=False), help="An earlier JSON report: fail only on what got worse."
)
@shared.machine(several=True)
@shared.save_log
@shared.save_errata
@shared.report
def command(suite: str | None, **flags: Any) -> int:
    """Run and verify the convolutions of a TOML SUITE, or a built-in suite of real layers.

    Where GITHUB_STEP_SUMMARY is set, a Markdown summary is added to that file.

    \b
    Examples:
      cudnndiag check --format junit --output cudnn.xml
      cudnndiag check layers.toml --target h200
      cudnndiag check --all --cudnn old/lib --cudnn new/lib
    """
    from cudnndiag import api
    from cudnndiag.commands.destinations import overwrites
    from cudnndiag.core.files import append_whole

    inputs = [suite, flags["baseline"]]
    output.check_destinations(flags, inputs)
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and overwrites(summary, output.all_inputs(flags, inputs)):
        raise InputError(f"GITHUB_STEP_SUMMARY names {summary}, a file that this command reads.")
    report = output.guarded(
        lambda progress: api.check(
            suite,
            shared.all_settings(flags),
            every=flags["every"],
            baseline=flags["baseline"],
            save_log=flags["save_log"],
            progress=progress,
        )
    )
    if summary:
        try:
            append_whole(summary, report.render("markdown").encode())
        except OSError as error:
            output.complain(f"GITHUB_STEP_SUMMARY could not be written: {error.strerror}.")
    return output.deliver(report, flags)
