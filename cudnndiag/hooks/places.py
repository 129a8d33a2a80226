"""Finds the module and the user's line that a call comes from."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import Any, NamedTuple, cast

from .compiled_code import CompiledCode, Layer, weight_of

_OURS = os.path.dirname(os.path.abspath(__file__))
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
# Inductor names a file by a hash, in a folder that the user may choose.
_GENERATED = re.compile(r"[/\\]c[a-z2-7]{51}\.py$|<eval_with_key>|[/\\]torch[/\\]_inductor[/\\]")
# Attributes by which wrappers hold the user's model.
_WRAPPED_AS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_MOST_REMEMBERED = 10_000  # a program can generate code without end
# Whose a file is. An enum's members take too long to look up.
_OF_THE_COMPILER, _OF_PYTORCH, _OF_A_PACKAGE, _OF_THE_USER, _OF_PYTHON_OR_US = range(1, 6)


class Place(NamedTuple):
    module: str | None
    file: str | None
    line: int | None
    rank: int | None


class Stack(NamedTuple):
    calls: list[FrameType]  # of the modules that are running, the innermost first
    line: FrameType | None  # the user's
    generated: FrameType | None  # if compiled code made the call


def _author_of(file: str) -> int:
    """Where PyTorch counts as any package."""
    if _GENERATED.search(file):
        return _OF_THE_COMPILER
    if any(folder in file for folder in _INSTALLED):
        return _OF_A_PACKAGE
    return _OF_PYTHON_OR_US if file.startswith((_OURS, _STANDARD, "<frozen")) else _OF_THE_USER


def line_of_the_user() -> tuple[str | None, int | None]:
    """The innermost that is running, for a program without PyTorch."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if _author_of(file := frame.f_code.co_filename) is _OF_THE_USER:
            return file.removeprefix(os.path.join(os.getcwd(), "")), line
    return None, None


class PlaceFinder:
    """`--verify` asks for every module's place in every step, so a frame's variables and line are read only at need."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._pytorch = torch, os.path.dirname(torch.__file__) + os.sep
        self._start = os.path.join(os.getcwd(), "")
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._authors: dict[str, int] = {}
        self._places: dict[object, Place] = {}
        self._distributed: Any = torch.distributed if torch.distributed.is_available() else None
        self._compiled = CompiledCode(torch)
        self.saw_compiled_code = False

    def stack(self) -> Stack:
        frames: list[FrameType] = []
        frame = sys._getframe().f_back
        while frame:
            frames.append(frame)
            frame = frame.f_back
        return self._walk(frames)

    def innermost_call(self) -> FrameType:
        """Of a module, from within a hook of that module."""
        frame: Any = sys._getframe()
        while frame.f_code.co_name != "_call_impl":
            frame = frame.f_back
        return cast(FrameType, frame)

    def place_of(self, stack: Stack, weight: Any = None) -> Place:
        return self._place(stack, stack.line.f_lineno if stack.line else None, weight)

    def of_traceback(self, raised: TracebackType) -> Place:
        lines = dict(traceback.walk_tb(raised))
        stack = self._walk(reversed(lines))
        return self._place(stack, lines[stack.line] if stack.line else None, None)

    def _place(self, stack: Stack, number: int | None, weight: Any) -> Place:
        file = stack.line.f_code.co_filename if stack.line else None
        self.saw_compiled_code |= bool(stack.generated)
        innermost = stack.calls[0].f_locals["self"] if stack.calls else None
        if not stack.generated:
            module = self._path(innermost, stack.calls[1:]) if stack.calls else None
        elif (layer := self._compiled.layer_of(stack.generated, weight, id(innermost))) and layer.module() is not None:
            module = self._path(layer.module(), stack.calls) if stack.calls or not layer.path else layer.path
            file, number = self._line_of(layer) or (file, number)
        else:
            module = self._owner(stack.calls, weight)
        key = module, file, number, self._has_ranks()
        if key not in self._places:
            if len(self._places) >= _MOST_REMEMBERED:
                self._places.clear()
            self._places[key] = Place(module, file and file.removeprefix(self._start), number, self.rank())
        return self._places[key]

    def _has_ranks(self) -> bool:
        return bool(self._distributed and self._distributed.is_initialized())

    def rank(self) -> int | None:
        if self._has_ranks():
            return int(self._distributed.get_rank())
        for name in _RANK_VARIABLES:
            if os.environ.get(name, "").isdecimal():
                return int(os.environ[name])
        return None

    def _walk(self, frames: Iterable[FrameType]) -> Stack:
        calls: list[FrameType] = []
        own = installed = generated = None
        known_author = self._authors.get
        for frame in frames:
            code = frame.f_code
            author = known_author(code.co_filename) or self._learn_author(code.co_filename)
            if author is _OF_PYTORCH:
                if code.co_name == "_call_impl":
                    calls.append(frame)
            elif author is _OF_THE_USER:
                own = own or frame
            elif author is _OF_A_PACKAGE:
                installed = installed or frame
            elif author is _OF_THE_COMPILER and not calls:
                generated = generated or frame
        return Stack(calls, own or installed, generated)

    def _learn_author(self, file: str) -> int:
        author = _author_of(file)
        if author is not _OF_THE_COMPILER and file.startswith(self._pytorch):
            author = _OF_PYTORCH
        if len(self._authors) >= _MOST_REMEMBERED:
            self._authors.clear()
        self._authors[file] = author
        return author

    def _path(self, innermost: Any, around: list[FrameType]) -> str:
        """The first model that a module is seen in names it, since checkpointing later runs a part on its own."""
        # No other frames' variables are read, since that would keep their tensors alive.
        for call in reversed(around):
            if self._known(innermost):
                break
            for path, module in self._named(call.f_locals["self"]):
                if path and not self._known(module):
                    self._remember(module, path)
            # A model within its wrapper has no path, and must not be searched for again in each step.
            if self._unwrapped(call.f_locals["self"]) is self._unwrapped(innermost):
                self._remember(innermost, type(self._unwrapped(innermost)).__name__)
        return self._known(innermost) or type(self._unwrapped(innermost)).__name__

    def _line_of(self, layer: Layer) -> tuple[str, int] | None:
        return next((each for each in layer.lines if self._learn_author(each[0]) is _OF_THE_USER), None)

    def _owner(self, calls: list[FrameType], weight: Any) -> str | None:
        """Code that cannot be traced back may still pass a module's own weight."""
        if not calls or weight is None:
            return None
        for path, module in self._named(calls[-1].f_locals["self"]):
            if (own := weight_of(self._torch, module)) is not None and own.data_ptr() == weight.data_ptr():
                return path or type(module).__name__
        return None

    def parameter_in(self, models: Iterable[Any], identity: int) -> tuple[str, str] | None:
        """The name of its module, and its own name there."""
        for model in models:
            for path, module in self._named(model):
                for name, each in module._parameters.items():
                    if id(each) == identity:
                        return self._known(module) or path or type(module).__name__, name
        return None

    def _unwrapped(self, root: Any) -> Any:
        parallel = (self._torch.nn.parallel.DistributedDataParallel, self._torch.nn.DataParallel)
        while isinstance(root, parallel) or "_orig_mod" in root._modules:
            root = root.module if isinstance(root, parallel) else root._orig_mod
        return root

    def _named(self, root: Any) -> list[tuple[str, Any]]:
        return [
            (".".join(part for part in path.split(".") if part not in _WRAPPED_AS), module)
            for path, module in self._unwrapped(root).named_modules()
        ]

    def _known(self, module: Any) -> str | None:
        known = self._paths.get(id(module))
        return known[1] if known else None

    def _remember(self, module: Any, path: str) -> None:
        key = id(module)
        self._paths[key] = (weakref.ref(module, lambda _: self._paths.pop(key, None)), path)
