"""Waits until the program has imported PyTorch."""

from __future__ import annotations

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
        loader = spec and spec.loader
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


def await_pytorch(folder: str) -> None:
    sys.meta_path.insert(0, _Waiting(folder))
