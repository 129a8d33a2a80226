"""Numbers each distinct layer, and tells `run` of it and of every place that it is called from."""

from __future__ import annotations

import hashlib
import json
from typing import Any, NamedTuple

from .notes import Notes
from .operators import Arguments, Operator
from .places import Place, Places

_MOST_REMEMBERED = 100_000


class Call(NamedTuple):
    operator: Operator
    arguments: Arguments
    site: str
    place: Place | None  # None for a backward pass whose forward pass is not known
    is_new: bool

    @property
    def wanted(self) -> list[str]:
        """The passes that this call stands for."""
        if not self.operator.backward:
            return ["fwd"]
        mask = self.arguments.get("output_mask")
        if not mask:
            return ["bwd"]
        return [name for name, wanted in zip(("dgrad", "wgrad"), mask) if wanted]


class Sites:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._seen: set[object] = set()
        self._by_operand: dict[tuple[str, int], Place] = {}

    def call(self, operator: Operator, arguments: Arguments, places: Places) -> Call:
        options = operator.describe(arguments)
        site = hashlib.sha256(json.dumps([operator.operation, options]).encode()).hexdigest()[:12]
        if self._is_new(site):
            self._notes.write("site", site=site, operation=operator.operation, options=options)
        # The backward pass is given the very tensors that the forward pass had.
        weight = arguments.get("weight") if operator.family else None
        operand: Any = weight if weight is not None else arguments.get("query", arguments.get("input"))
        link = (site, 0 if operand is None else operand.data_ptr())
        if operator.backward:
            return Call(operator, arguments, site, self._by_operand.get(link), False)
        place = places.here(weight)
        if len(self._by_operand) >= _MOST_REMEMBERED:
            self._by_operand.clear()
        self._by_operand[link] = place
        if is_new := self._is_new((site, place)):
            self._notes.write("place", site=site, where=place)
        return Call(operator, arguments, site, place, is_new)

    def _is_new(self, key: object) -> bool:
        if key in self._seen:
            return False
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._seen.add(key)
        return True
