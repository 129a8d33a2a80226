"""Spreads comparisons with the reference over a whole run, within a share of its time."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable

from .notes import Notes

_SHARE_OF_THE_TIME = 0.03
_LEAST_PASSED_OVER = 100
_MOST_IN_A_ROUND = 10_000
_GROWTH_BETWEEN_NOTES = 1.02  # so that a program that is killed has told nearly all, in few lines


class Sampler:
    """It goes round the program's layers, so that each has its turn however rarely it runs."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._free_from = 0.0
        self._had_their_turn: set[Hashable] = set()
        self._passed_over = self._told = 0
        self.calls = self.compared = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._count_anew)

    def _count_anew(self) -> None:
        self.calls = self.compared = self._told = 0

    def is_due(self, layer: Hashable) -> bool:
        """Whether it would have its turn now."""
        if time.monotonic() < self._free_from:
            return False
        if layer in self._had_their_turn:
            self._passed_over += 1
            return self._passed_over >= _LEAST_PASSED_OVER + 2 * len(self._had_their_turn)
        return True

    def has_its_turn(self, layer: Hashable) -> bool:
        if not self.is_due(layer):
            return False
        if layer in self._had_their_turn or len(self._had_their_turn) >= _MOST_IN_A_ROUND:
            self._had_their_turn.clear()
        self._had_their_turn.add(layer)
        self._passed_over = 0
        return True

    def charge(self, seconds: float) -> None:
        self._free_from = time.monotonic() + seconds * (1 / _SHARE_OF_THE_TIME - 1)

    def tell(self, is_last: bool) -> None:
        if self.calls > self._told * (1 if is_last else _GROWTH_BETWEEN_NOTES):
            self._told = self.calls
            self._notes.write("tally", calls=self.calls, compared=self.compared)
