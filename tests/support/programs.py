"""Runs small PyTorch programs under `run`, with its hook."""

import sys
import textwrap

from cudnndiag import Settings
from cudnndiag.commands.run import diagnose_watched
from cudnndiag.core.results.diagnosis import no_progress
from cudnndiag.live.replay import Depth
from cudnndiag.watch.watching import HookSettings, watch

OPENING = "import torch, torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0)\n"


def written(folder, source, name="train.py"):
    path = folder / name
    path.write_text(OPENING + textwrap.dedent(source).lstrip("\n"))
    return path


def line_of(path, text):
    return next(number for number, line in enumerate(path.read_text().splitlines(), start=1) if text in line)


def under_run(path, *launcher, **hook):
    """What was watched, and its report."""
    watched = watch([sys.executable, *launcher, str(path)], 2, None, HookSettings(**hook))
    return watched, diagnose_watched(watched, Settings(target="h200"), Depth.USED_ENGINES, no_progress)


def places(watched):
    return [where for site in watched.observed.hooked.sites.values() for _, where in site.places]
