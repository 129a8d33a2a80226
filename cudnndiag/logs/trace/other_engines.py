"""Autotuning logs one graph again with each of dozens of engines. The graph is read once, and then only the engine."""

import re
from functools import lru_cache

from cudnndiag.core.subjects import Knobs, Problem
from cudnndiag.logs.observed import Entry
from cudnndiag.logs.reader import Arguments
from cudnndiag.logs.trace.records import Record, chosen_knobs

_MOST_REMEMBERED = 256
_START = "engine_id: type=int; val="
# The engine's number, its knobs and its notes. Any other line ends it, and so belongs to what must be the same.
_ENGINE = re.compile(
    _START + r"(\d{1,9});\n((?:i! {1,80}(?:(?:knobDesc|numericalNotes|behaviorNotes): type=cudnnBackendDescriptor_t"
    r"|CUDNN_(?:KNOB_TYPE|NUMERICAL_NOTE|BEHAVIOR_NOTE)_)[^\n]{1,200}\n){0,200})"
)
_KNOB = re.compile(r" (CUDNN_KNOB_TYPE_\w{1,80}): type=[\w ]{1,40}; \w{1,20}=(.{0,40});")


class OtherEngines:
    """`text` is that of the record, without what changes from one call to the next."""

    def __init__(self) -> None:
        self._by_rest: dict[tuple[str, str], tuple[Problem, Arguments, Entry]] = {}

    def remember(self, record: Record, text: str, arguments: Arguments, entry: Entry) -> None:
        problem, _, as_logged = arguments.described
        # A drawing, and the graph that is made of it, can differ where the text does not.
        if not isinstance(problem, Problem) or as_logged or record.drawing_was_read or arguments.api != "graph":
            return
        if (engine := _engine_in(text)) and int(engine[1]) == arguments.id == problem.pinned:
            if len(self._by_rest) >= _MOST_REMEMBERED:
                self._by_rest.clear()
            self._by_rest[_around(engine)] = problem, arguments, entry

    def arguments(self, text: str) -> tuple[Arguments, Entry] | None:
        engine = _engine_in(text)
        if engine is None or (known := self._by_rest.get(_around(engine))) is None:
            return None
        problem, arguments, entry = known
        number, knobs = int(engine[1]), _knobs_in(engine[2])
        described = arguments.described._replace(subject=problem.through("graph", number, knobs))
        return arguments._replace(described=described, id=number, knobs=knobs), entry


@lru_cache(maxsize=_MOST_REMEMBERED)
def _knobs_in(lines: str) -> Knobs:
    return chosen_knobs(dict(reversed(_KNOB.findall(lines))))


def _engine_in(text: str) -> re.Match[str] | None:
    return _ENGINE.match(text, max(text.find(_START), 0))


def _around(engine: re.Match[str]) -> tuple[str, str]:
    return engine.string[: engine.start()], engine.string[engine.end() :]
