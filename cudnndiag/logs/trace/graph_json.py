"""Finds the JSON in which cuDNN logs a whole graph. It follows the graph's text, as a record of its own."""

import re

from cudnndiag.logs.trace.records import Record, record_at

_LOOK_AHEAD = 1 << 20
_MOST_REMEMBERED = 4096
_START = "! CuDNN (v"
# Every field but a scalar's value, which only an execution has.
_OF_THE_GRAPH = re.compile(r" (?!value:)\w{1,80}: type=\w{1,80}; val=([^;\n]{0,400});")


class NotYetError(Exception):
    """The thread's next record is in text that has not come yet."""


class GraphJsonFinder:
    def __init__(self) -> None:
        self._by_graph: dict[int, str] = {}

    def earlier(self, record: Record) -> str:
        """The JSON from when the record's graph was built. A plan, or a call that failed early, has no other."""
        return self._by_graph.get(_fingerprint(record), "")

    def of(self, record: Record, text: str, position: int, more_comes: bool) -> str:
        """For the record at that position. Raises `NotYetError`."""
        builds = "descriptor: type=CUDNN_BACKEND_OPERATIONGRAPH" in record.text[:200]
        following = _following(record, text, position, more_comes) if builds or record.is_execution else None
        if following is None or following.function != f"{record.function}GraphVisualize":
            return self.earlier(record)
        graph_json = following.text.rpartition("! Time: ")[0]
        if builds:
            if len(self._by_graph) >= _MOST_REMEMBERED:
                del self._by_graph[next(iter(self._by_graph))]
            self._by_graph[_fingerprint(record)] = graph_json
        return graph_json


def _following(record: Record, text: str, position: int, more_comes: bool) -> Record | None:
    limit = position + _LOOK_AHEAD
    while (position := text.find(_START, position + len(_START), limit)) > 0:
        following = record_at(text, position - 1)
        if following and following.level == "I" and following.owner == record.owner:
            return following
    if more_comes and len(text) < limit:
        raise NotYetError
    return None


def _fingerprint(record: Record) -> int:
    """Of the graph's nodes, which every record about it repeats at some depth, and not always in one order."""
    _, *nodes = record.text.partition("engine_id: ")[0].split("type=CUDNN_BACKEND_OPERATION_")
    return hash(frozenset(tuple(_OF_THE_GRAPH.findall(node)) for node in nodes))
