"""`cudnndiag hunt`."""

import os
from itertools import count
from typing import TYPE_CHECKING, Any

import click

from cudnndiag.cli import flags as shared
from cudnndiag.cli import output

if TYPE_CHECKING:
    from cudnndiag.model.report import Report

_OF_A_SHAPE = ("shape", "filter", "out-channels", "kernel", "pad", "stride", "dilation", "groups", "transposed")
_OF_ANY = ("dtype", "compute", "layout", "pass", "api")


def _write_suite(report: "Report", flags: shared.Flags) -> int:
    """Returns an exit code, which is 0 unless it cannot be written."""
    from cudnndiag.model.destinations import overwrites
    from cudnndiag.model.suite import Layer, suite_text

    layers = [
        Layer(f"{finding.code}-{number}" + "-smallest" * case.minimized, case.passes)
        for number, finding in enumerate((each for each in report.findings if each.severity == "error"), start=1)
        for case in (report.convolutions[index] for index in finding.convolutions)
    ]
    if not layers:
        return 0
    names = (f"cudnndiag-hunt{f'-{number}' * (number > 1)}.toml" for number in count(1))
    taken = output.destinations(flags).values()
    free = (name for name in names if not os.path.lexists(name) and not overwrites(name, taken))
    path = flags["emit_suite"] or next(free)
    if code := output.write_beside(report, path, suite_text(layers)):
        return code
    report.notices.append(f"The failures are in {path}, which `cudnndiag check` runs.")
    return 0


@click.command("hunt", short_help="Search for convolutions that cuDNN gets wrong.")
@click.argument("suite", required=False, type=click.Path(dir_okay=False))
@click.option("--budget", type=shared.Seconds(), default=60.0, help="The time to search and shrink. Default: 60.")
@click.option("--seed", type=int, default=0, help="Chooses the cases. Default: 0.")
@click.option(
    "--cases", type=click.IntRange(min=1), metavar="N", help="Stop after this many, to repeat a hunt exactly."
)
@click.option("--jobs", type=click.IntRange(1, 64), metavar="N", help="Workers on the GPU. Default: up to 8.")
@click.option(
    "--emit-suite", type=click.Path(dir_okay=False), help="Where the failures go. Default: cudnndiag-hunt.toml."
)
@shared.convolution(*_OF_A_SHAPE, *_OF_ANY)
@shared.machine(target=False)
@shared.save_errata
@shared.report
def command(suite: str | None, **flags: Any) -> int:
    """Run every algorithm and engine on random convolutions, verify them, and shrink what goes wrong.

    With --shape or a SUITE it stays near those convolutions. Without, --dtype, --compute, --layout, --pass and --api
    hold for every case. It needs a GPU.

    \b
    Examples:
      cudnndiag hunt --budget 120
      cudnndiag hunt --shape 8,128,28,28 --stride 2 --dtype bf16
    """
    from cudnndiag.model.describe import describe
    from cudnndiag.model.options import read_options
    from cudnndiag.model.settings import words_of
    from cudnndiag.model.suite import load_suite
    from cudnndiag.probe.hunt import hunt

    output.check_destinations(flags, [suite])
    options, settings = shared.described(flags), shared.one_setting(flags)
    read_options(options)
    if suite and options:
        raise click.UsageError("Give either a suite or flags that describe a convolution.")
    near = [conv for layer in load_suite(suite) for conv in layer.convs] if suite else []
    near += describe(options) if options.keys() & set(_OF_A_SHAPE) else []
    report = output.guarded(
        lambda progress: hunt(
            settings, flags["budget"], flags["seed"], near, options, flags["jobs"], flags["cases"], progress
        )
    )
    if not suite and not options:
        report.command = " ".join(
            [f"cudnndiag hunt --budget {flags['budget']:g} --seed {flags['seed']}", *words_of([settings])]
        )
    unsaved = _write_suite(report, flags)
    code = output.deliver(report, flags)
    return unsaved or code
