"""Waits until the program has imported PyTorch, and tells how its Python ended."""

from __future__ import annotations

import atexit
import os
import sys
from importlib import import_module
from typing import Any


class _Waiting:
    """A finder that finds nothing itself. It only learns when the module `torch` has been run."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch":
            return None
        finders: list[Any] = sys.meta_path
        others = (finder for finder in finders if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        loader = spec.loader if spec else None
        if loader is None or isinstance(loader, type) or not hasattr(loader, "__dict__"):
            return spec
        run = loader.exec_module

        def run_and_attach(module: object) -> None:
            run(module)
            if getattr(module, "__name__", None) == "torch":
                vars(loader).pop("exec_module", None)
                self._attach(module)

        vars(loader)["exec_module"] = run_and_attach
        return spec

    def _attach(self, torch: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            try:
                import_module(".interception", __package__).attach(torch, self._folder)
            except Exception:  # our files may be gone, if the program has outlived `run`
                return


def _note(folder: str, line: str) -> None:
    try:
        with open(os.path.join(folder, f"notes.{os.getpid()}"), "a") as file:
            file.write(line + "\n")
    except OSError:
        return


def _note_ending(folder: str) -> None:
    """A shell can hide the exit code and the output, and a traceback looks the same if its exception was caught."""
    # An interactive session and pytest keep the last exception that they caught in the same place.
    error = None if hasattr(sys, "ps1") or "_pytest" in sys.modules else getattr(sys, "last_value", None)
    if error is None:
        _note(folder, '{"note": "finished"}')
    else:
        import json  # only now, so that a program's own module of that name is found as it always is

        _note(folder, json.dumps({"note": "died", "of": f"{type(error).__name__}: {str(error)[:4000]}"}))


def await_pytorch(folder: str) -> None:
    _note(folder, f'{{"note": "started", "by": "{os.getppid()}"}}')
    atexit.register(_note_ending, folder)
    sys.meta_path.insert(0, _Waiting(folder))
