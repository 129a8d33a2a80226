"""Puts the hook where the program's Python will find it, and collects what it wrote."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cudnndiag.logs.hook_notes import Hooked, read_notes
from cudnndiag.watch.python_path import StandIn


class HookSettings(NamedTuple):
    verify: bool = False
    save_tensors: str | None = None


def install_hook(
    folder: Path, settings: HookSettings, stand_in: StandIn, variables: Mapping[str, str]
) -> dict[str, str]:
    """Gives the variables that lead to it. The copy means that the program's Python needs no cudnndiag."""
    source = Path(__file__).parents[1] / "hooks"
    shutil.copytree(
        source, folder / "_cudnndiag_hook", ignore=shutil.ignore_patterns("__pycache__"), copy_function=shutil.copyfile
    )
    shutil.copyfile(source / "sitecustomize.py", folder / "sitecustomize.py")
    save_in = settings.save_tensors and os.path.abspath(settings.save_tensors)
    (folder / "settings.json").write_text(json.dumps(settings._replace(save_tensors=save_in)._asdict()))
    for name, entries in stand_in._asdict().items():
        (folder / name).write_bytes(b"".join(os.fsencode(entry) + b"\n" for entry in entries))
    (folder / "_cudnndiag_hook").chmod(0o700)  # an installation may be read-only, and the copy must be removable
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), variables.get("PYTHONPATH")]))}


def collect_notes(folder: Path, hooked: Hooked) -> None:
    for file in sorted(folder.glob("notes.*")):
        with file.open("rb") as lines:
            read_notes(lines, file.suffix[1:], hooked)
