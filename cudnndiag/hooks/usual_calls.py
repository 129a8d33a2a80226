"""Only holds on to a convolution or a batch norm that comes as usual. It is looked at if its result is not finite."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .call_sites import CallSites, HookedCall
from .nan_trail import NanTrail
from .operators import Operator
from .peaks import BACKWARD, FORWARD, Held, Moment, Peaks, highest
from .route import Route, Stop
from .sampling import Sampler

_MOST_REMEMBERED = 100_000


class WaitingCall(NamedTuple):
    """One whose measures have not been read yet."""

    made: HookedCall
    results: Any
    operands: Held
    outputs: Held
    is_due: bool  # for a comparison
    stop: Stop | None = None


class _Usual(NamedTuple):
    call: HookedCall  # without its arguments
    turn: Hashable  # by which the sampler knows it
    series: Hashable
    names: Sequence[str]  # of its operands
    positions: Sequence[int]  # of those among its arguments
    outputs: Sequence[int]  # of those that are judged among its results, if it has several
    weight: int  # its position


class UsualCalls:
    def __init__(
        self,
        route: Route,
        sites: CallSites,
        peaks: Peaks,
        trail: NanTrail,
        sampler: Sampler,
        read_closely: Callable[[WaitingCall, list[float], Moment], None],
    ) -> None:
        self._route, self._sites, self._peaks, self._trail, self._sampler = route, sites, peaks, trail, sampler
        self._read_closely = read_closely
        self._by_weight: dict[int, Stop | None] = {}  # by its address: the last forward call that had it

    def stop_of(self, operator: Operator, key: Hashable, weight: Any) -> Stop | None:
        if operator.backward:  # it is given the very weight that its forward pass had
            forward = self._by_weight.get(weight.data_ptr())
            return forward and (
                forward.onward.get((operator.name, key)) or self._route.branch(forward, (operator.name, key))
            )
        if len(self._by_weight) >= _MOST_REMEMBERED:
            self._by_weight.clear()
        stop = self._by_weight[weight.data_ptr()] = self._route.arrive((operator.name, key))
        return stop

    def learn(self, waiting: WaitingCall, turn: Hashable, series: Hashable) -> None:
        """From a call that was looked at closely, and had finite results and operands that stayed as they were."""
        call, stop, results = waiting.made, waiting.stop, waiting.results
        if stop and call.place and (call.depth or call.operator.backward):
            order, names = list(call.arguments), list(waiting.operands.tensors)
            judged = set(map(id, waiting.outputs.tensors.values()))
            outputs = (
                [place for place, each in enumerate(results) if id(each) in judged] if type(results) is tuple else []
            )
            positions = [order.index(name) for name in names]
            usual = _Usual(call._replace(arguments={}), turn, series, names, positions, outputs, order.index("weight"))
            stop.learn(usual, not waiting.outputs.is_whole)

    def hold(
        self, stop: Stop, name: Callable[[Any], Any], arguments: tuple[Any, ...], results: Any
    ) -> HookedCall | None:
        """Gives the call back if it must be looked at now. `name` makes a dictionary of the arguments."""
        usual: _Usual = stop.usual
        call = usual.call
        if not call.operator.backward:
            self._sites.link(call, arguments[usual.weight])
        outputs = [results[place] for place in usual.outputs] or [results]
        tensors = [arguments[place] for place in usual.positions] + outputs
        try:
            versions = [each._version for each in tensors]
        except (AttributeError, RuntimeError):  # one is missing this time, or was made in inference mode
            return call._replace(arguments=name(arguments))
        if self._sampler.is_due(usual.turn):
            return call._replace(arguments=name(arguments))
        self._sampler.calls += 1
        if self._trail.is_open:
            reader = partial(self._read, stop, usual, name, arguments, results, tensors, versions)
            self._peaks.add_later(
                BACKWARD if call.operator.backward else FORWARD, outputs, tensors[0], reader, stop.is_changed_later
            )
        return None

    def _read(
        self,
        stop: Stop,
        usual: _Usual,
        name: Callable[[Any], Any],
        arguments: tuple[Any, ...],
        results: Any,
        tensors: list[Any],
        versions: list[int],
        peaks: list[float],
        moment: Moment,
    ) -> None:
        peak, count, was_measured_at_once = highest(peaks), len(usual.names), stop.is_changed_later
        if (now := [each._version for each in tensors]) != versions:
            stop.is_changed_later |= now[count:] != versions[count:]
            if now[:count] != versions[:count]:
                stop.usual, stop.looks = None, 0
        if math.isfinite(peak):
            self._trail.saw_finite(usual.call)
            self._trail.record(usual.series, peak, moment)
        elif was_measured_at_once or now[count:] == versions[count:]:  # or else a later call may have spoiled it
            operands = Held.since(dict(zip(usual.names, tensors)), versions)
            outputs = Held.since(dict(enumerate(tensors[count:])), versions[count:])
            call = usual.call._replace(arguments=name(arguments))
            self._read_closely(WaitingCall(call, results, operands, outputs, False), peaks, moment)
