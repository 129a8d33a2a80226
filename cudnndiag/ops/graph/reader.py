"""Finds graphs in cuDNN's log, and offers each whole one to the other operations."""

from cudnndiag.core.subjects import Problem
from cudnndiag.graph.graph import Graph
from cudnndiag.logs.observed import Described
from cudnndiag.logs.reader import Arguments, Reader
from cudnndiag.logs.records import Record
from cudnndiag.ops.graph.records import OPERATION, logged_graph, misaligned_in, outline_of
from cudnndiag.ops.registry import readers


def _described(graph: Graph) -> Described:
    known = next(filter(None, (reader.recognise(graph) for reader in readers())), None)
    if known is None:
        return Described(graph)
    return known if known.as_logged or isinstance(known.subject, Problem) else known._replace(as_logged=graph)


class GraphReader(Reader):
    def arguments(self, record: Record) -> Arguments | None:
        if not record.function.startswith("cudnnBackend") or record.function.endswith("Internal"):
            return None
        types = [section.type for section in record.sections if section.type]
        if not any(type_.startswith(OPERATION) for type_ in types):
            return None
        # A graph that is still being put together is as much a part as a single node.
        if types[0].startswith(OPERATION) or not (record.is_execution or record.function == "cudnnBackendFinalize"):
            return Arguments(Described(outline_of(record)), "graph", is_part=True)
        graph = logged_graph(record)
        described = _described(graph) if graph else Described(outline_of(record))
        return Arguments(described, "graph", misaligned=misaligned_in(record, graph))


READER = GraphReader()
