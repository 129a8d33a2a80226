"""`cudnndiag conv`."""

import sys
from typing import Any

import click

from cudnndiag.cli import flags as shared
from cudnndiag.cli import output


@click.command("conv", short_help="Run one convolution through cuDNN and diagnose it.")
@shared.convolution()
@shared.every
@click.option("--minimize", is_flag=True, help="Shrink a failure to the simplest case that fails in the same way.")
@click.option("--budget", type=shared.Seconds(), default=45.0, help="The time that --minimize may take. Default: 45.")
@click.option("--repro", type=click.Choice(["c", "torch"]), help="Print a program that shows it.")
@shared.machine(several=True)
@shared.save_log
@shared.save_errata
@shared.report
def command(**flags: Any) -> int:
    """Run one convolution through cuDNN, check its values, say why it fails, and try fixes.

    \b
    Examples:
      cudnndiag conv --shape 32,64,56,56 --dtype f16
      cudnndiag conv --shape 2,8,16,16 --filter 16,3,3,3 --pad 1 --target h200
      cudnndiag conv --shape 3,128,28,28 --filter 8,128,3,3 --pass wgrad --all --minimize
    """
    from cudnndiag import api
    from cudnndiag.model.describe import assumed_filter

    output.check_destinations(flags)
    options = shared.described(flags)
    convs = api.convolution(**options)
    report = output.guarded(
        lambda progress: api.diagnose(
            convs,
            shared.all_settings(flags),
            every=flags["every"],
            minimize=flags["budget"] if flags["minimize"] else None,
            repro=flags["repro"],
            save_log=flags["save_log"],
            progress=progress,
        )
    )
    report.notices += filter(None, [assumed_filter(options, convs[0])])
    program = next((case.repro for case in report.convolutions if case.repro), None)
    if program is None or flags["format"] != "text":
        return output.deliver(report, flags)
    # The program alone goes where the report would, so that it can be compiled as it is.
    if flags["output"] in (None, "-"):
        with output.printing(sys.stdout) as stream:
            stream.write(program)
    else:
        output.write_file(flags["output"], program)
    return output.deliver(report, flags | {"output": None}, sys.stderr)
