"""`cudnndiag doctor`."""

from functools import partial
from typing import Any

import click

from cudnndiag.cli import flags as shared
from cudnndiag.cli import output


@click.command("doctor", short_help="Check the cuDNN installation, and say how to repair it.")
@click.option("--save-device", type=shared.FILE, help="Write this GPU's description, for --target.")
@click.option("--thorough", is_flag=True, help="Hash every file of the wheel, also the large ones that look untouched.")
@shared.machine()
@shared.save_log
@shared.report
def command(**flags: Any) -> int:
    """Say which cuDNN would load, what is broken in it, and how to repair that. It changes nothing.

    \b
    Examples:
      cudnndiag doctor
      cudnndiag doctor --python .venv/bin/python
    """
    from cudnndiag.commands.destinations import with_saved_log
    from cudnndiag.commands.doctor import examine_installation

    output.check_destinations(flags)
    settings = shared.one_setting(flags)
    examine = partial(examine_installation, settings, flags["thorough"], flags["save_device"])
    report = output.guarded(lambda progress: with_saved_log(flags["save_log"], [], flags["force"], examine))
    return output.deliver(report, flags)
