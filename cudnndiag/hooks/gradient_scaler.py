"""Follows a gradient scaler. It lets gradients overflow now and then, and so hides those that are never finite."""

from __future__ import annotations

import gc
import re
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from .call_sites import HookedCall
from .notes import Notes

_SCALER = re.compile(r"(?i)(?:Grad|Loss)_?Scale")
_SCALE_ATTRIBUTES = ("_scale", "cur_scale", "_loss_scale", "loss_scale")
_MOST_SEARCHES = 4
# A scaler that starts at 2^16 reaches this after 30 steps on end that it had to skip.
_LEAST_SCALE = 2.0**-14
# Steps on end that are not finite. A high scale that is still falling excuses more.
_SUSPICIOUS, _TOO_MANY, _TOO_MANY_AT_ANY_SCALE = 10, 32, 500
_PASSES = object()  # in place of an optimizer, where backward passes are counted


class ScalerWatcher:
    """PyTorch's scaler shows each optimizer's steps. With any other, backward passes are counted in their place."""

    def __init__(self, torch: Any, notes: Notes) -> None:
        self._torch, self._notes = torch, notes
        self._scalers: list[Any] = []
        self._searches = 0
        self._in_backward = self._spoiled = self._sees_steps = self._is_skipping = False
        self._streaks: dict[Hashable, list[float | None]] = {}  # the scale at each step that was not finite
        self._first: dict[str, object] = {}  # the layer at which such a step was first seen
        self.stalled = False

    def handles(self, call: HookedCall) -> bool:
        """Whether a scaler will skip the step in which this call overflows."""
        if call.operator.backward and not self._scalers:
            self._search()
        return call.operator.backward and bool(self._scalers)

    def observe(self, call: HookedCall, finite: bool) -> None:
        if not call.operator.backward:
            # Checkpointing runs forward passes within a backward pass.
            if self._in_backward and self._torch._C._current_graph_task_id() < 0:
                self._in_backward = False
                if not self._sees_steps:
                    self._count(_PASSES, self._spoiled)
            return
        self._spoiled &= self._in_backward
        self._in_backward = True
        if not finite and not self._spoiled and self.handles(call):
            self._spoiled = True
            self._first = self._first or {"site": call.site, "results": call.wanted, "where": call.place}
            self._notes.once("scaled")

    def observe_step(self, gradients: list[Any], found_inf: Any) -> None:
        """After the scaler's own look at the gradients of one optimizer."""
        if not self._sees_steps:
            self._sees_steps, self._streaks = True, {}
            self._search()
        if gradients and not (found_inf.is_cuda and self._torch.cuda.is_current_stream_capturing()):
            self._count((len(gradients), gradients[0].shape, gradients[-1].shape), bool(found_inf.item()))

    def _count(self, whose: Hashable, skipped: bool) -> None:
        scale = min(filter(None, map(_scale_of, self._scalers)), default=None)
        if skipped:
            self._notes.once("scaled")
            self._streaks.setdefault(whose, []).append(scale)
        elif self._streaks.pop(whose, None) and not self._streaks:
            self._first = {}
        streak = max(self._streaks.values(), key=len, default=[])
        if self._is_skipping != (len(streak) >= _SUSPICIOUS):
            self._is_skipping = not self._is_skipping
            self._notes.write("skipping", ongoing=self._is_skipping)
        # Under gradient accumulation the scale stands still for many backward passes.
        is_stuck = whose is not _PASSES and len(streak) >= _TOO_MANY and streak[-_TOO_MANY] == scale
        is_low = scale is not None and scale <= 1
        has_run_out = skipped and scale is not None and scale <= _LEAST_SCALE
        most = _TOO_MANY if is_stuck or is_low else _TOO_MANY_AT_ANY_SCALE
        if not self.stalled and (len(streak) >= most or has_run_out):
            self.stalled = True
            self._notes.write("stalled", **{"site": "", **self._first}, steps=len(streak), scale=scale)

    def _search(self) -> None:
        if self._searches < _MOST_SEARCHES:
            self._searches += 1
            objects = gc.get_objects()
            named = (kind for kind in set(map(type, objects)) if _SCALER.search(kind.__name__))
            kinds = {kind for kind in named if hasattr(kind, "update") or hasattr(kind, "update_scale")}
            self._scalers = [each for each in objects if type(each) in kinds and _scale_of(each) is not None]


def _scale_of(scaler: Any) -> float | None:
    """None for a scaler that is not in use."""
    state = getattr(scaler, "__dict__", {})
    if not state.get("_enabled", True):
        return None
    for name in _SCALE_ATTRIBUTES:
        with suppress(KeyError, TypeError, ValueError):
            return float(state[name])
    return None
