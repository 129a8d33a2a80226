"""`cudnndiag check`."""

import os
from functools import partial
from typing import Any

import click

from cudnndiag.cli import flags as shared
from cudnndiag.cli import output
from cudnndiag.core.errors import InputError


@click.command("check", short_help="Run a suite of layers or an ONNX model, for CI.")
@click.argument("suite", required=False, type=shared.FILE)
@click.option(
    "--input-shape", metavar="NAME=SIZES", multiple=True, help="Sizes that an ONNX model leaves open; repeatable."
)
@click.option("--emit-suite", type=shared.FILE, help="Write the layers as a suite.")
@shared.every
@shared.speed
@shared.budget
@click.option("--baseline", type=shared.FILE, help="An earlier JSON report: fail only on what got worse.")
@shared.machine(several=True)
@shared.save_log
@shared.save_errata
@shared.report
def command(suite: str | None, **flags: Any) -> int:
    """Run and verify the layers of SUITE, which is a TOML file or an ONNX model, or else a built-in suite.

    Where GITHUB_STEP_SUMMARY is set, a Markdown summary is added to that file.

    \b
    Examples:
      cudnndiag check --format junit --output cudnn.xml
      cudnndiag check layers.toml --target h200
      cudnndiag check model.onnx --input-shape images=8,3,224,224
      cudnndiag check --all --cudnn old/lib --cudnn new/lib
    """
    from cudnndiag import api
    from cudnndiag.commands.destinations import overwrites
    from cudnndiag.core.files.atomic import append_whole
    from cudnndiag.models.inputs import files_of, read_shapes

    # An input's name may hold "=", and sizes never do.
    shapes = read_shapes(each.rpartition("=")[::2] for each in flags["input_shape"])
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    inputs = [*files_of(suite), flags["baseline"]] if summary or output.destinations(flags) else []
    output.check_destinations(flags, inputs)
    if summary and overwrites(summary, output.all_inputs(flags, inputs)):
        raise InputError(f"GITHUB_STEP_SUMMARY names {summary}, a file that this command reads.")
    settings, keywords = shared.all_settings(flags), shared.keywords(flags, "emit_suite", "baseline")
    report = output.guarded(partial(api.check, suite, settings, input_shapes=shapes, **keywords))
    if summary:
        try:
            append_whole(summary, report.render("markdown").encode())
        except OSError as error:
            output.complain(f"GITHUB_STEP_SUMMARY could not be written: {error.strerror}.")
    return output.deliver(report, flags)
