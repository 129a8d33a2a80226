"""Only holds on to the call of a module that comes as usual. It is looked at if its output is not finite."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import Any

from .held import FORWARD, Held, Kept, Moment, Usual
from .measures import highest
from .nan_trail import Ended, NanTrail
from .peaks import Peaks
from .route import Stop


@dataclass
class UsualModule(Usual):
    """A call of a module inside a model."""

    module: weakref.ref[Any]
    is_simple: bool  # it has one tensor for its input, and one for its output
    are_all: tuple[bool, bool]  # as `Held` has it, of its inputs and of its outputs


def _form_of(ended: Ended) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[bool, bool]]:
    """The names of its inputs and of its outputs, and whether those are all that it has."""
    return tuple(ended.inputs.tensors), tuple(ended.outputs.tensors), (ended.inputs.are_all, ended.outputs.are_all)


class UsualModules:
    def __init__(self, torch: Any, peaks: Peaks, trail: NanTrail) -> None:
        self._relu, self._peaks, self._trail = torch.nn.ReLU, peaks, trail
        self._rectified: dict[int, int] = {}  # by `id`: the version that a ReLU in place has left a tensor with

    def learn(self, stop: Stop, ended: Ended, has_keywords: bool) -> None:
        inputs, outputs, are_all = _form_of(ended)
        is_simple = not has_keywords and (inputs, outputs) == ((0,), ("output",))
        history = self._trail.history((ended.place, "output"))
        common = stop, FORWARD, ended.place, ended.depth, history, inputs, outputs, self._read
        stop.learn(UsualModule(*common, weakref.ref(ended.module), is_simple, are_all), not self._tells(ended.outputs))

    def saw(self, module: Any, arguments: tuple[Any, ...], output: Any) -> None:
        """Of any call whose output is about to be held."""
        if type(module) is self._relu and arguments and output is arguments[0] and not output.is_inference():
            self._rectified[id(output)] = output._version

    def forget(self) -> None:
        """What was held has been read."""
        self._rectified.clear()

    def hold(self, stop: Stop, ended: Ended) -> bool:
        """Says whether the call is as usual."""
        usual = stop.usual
        is_the_module = usual and usual.module() is ended.module
        if not is_the_module or (usual.inputs, usual.outputs, usual.are_all) != _form_of(ended):
            return False
        inputs, outputs = (tuple(each.tensors.values()) for each in (ended.inputs, ended.outputs))
        return self._peaks.hold(usual, ended.module, inputs, outputs)

    def _tells(self, outputs: Held) -> bool:
        """Whether they still show what the module gave. A ReLU in place hides only minus infinity."""
        if outputs.is_whole:
            return True
        pairs = zip(outputs.tensors.values(), outputs.stamps)
        return all(self._rectified.get(id(each)) == version + 1 == each._version for each, (version, _) in pairs)

    def _read(self, usual: UsualModule, kept: Kept, peaks: list[float], moment: Moment) -> None:
        is_known = kept.was_measured_at_once or self._tells(kept.outputs)  # or else a later call may have spoiled it
        usual.stop.is_changed_later |= not is_known
        if self._trail.is_open and (is_known or math.isfinite(highest(peaks))):
            kept.inputs.are_all, kept.outputs.are_all = usual.are_all
            ended = Ended(kept.detail, usual.place, usual.depth, kept.inputs, kept.outputs, False, peaks)
            self._trail.module_ended(ended, moment)
